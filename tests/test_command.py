import signal

import commands
import numpy as np
import pandas as pd
import pytest

import bvdjax
from bvdjax import plots
from bvdjax.cli import double_descent
from bvdjax.cli.main import main

FLAGS = ["--widths=4,6,8", "--trials=3", "--epochs=20", "--warmup=2", "--batch_size=256"]
FLAGS += ["--over=weight_decay=0,0.001,0.01,0.1"]
# Saves after every epoch, and stops itself with a signal once it has made so many of them.
STOPPED = """
import itertools, os, signal, sys
from bvdjax.training import trainer
from bvdjax.cli.double_descent import main
signal.signal(signal.SIGINT, signal.default_int_handler)
trainer.STRETCH, writes = 0, itertools.count(1)
sign, last, *flags = sys.argv[1:]
os.fsync = lambda file: next(writes) == int(last) and os.kill(os.getpid(), int(sign))
main(["--save_every=0", *flags])
"""


def numbers(folder):
    return pd.read_csv(folder / "results.csv").drop(columns="seconds")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    main(["double-descent", *FLAGS, f"--out={out}"])
    return out


@pytest.mark.slow
def test_a_grid_stopped_in_its_writes_then_resumed_equals_the_unbroken_one(unbroken, tmp_path):
    stops = [(signal.SIGKILL, 9, -9), (signal.SIGTERM, 11, 130), (signal.SIGINT, 6, 130)]
    for sign, write, status in [*stops, (signal.SIGKILL, 14, -9)]:
        process = commands.start(STOPPED, int(sign), write, *FLAGS, f"--out={tmp_path}")
        output = commands.finish(process, status)
        assert "damaged" not in output
        assert "Traceback" not in output
        assert ("Run the same command to resume" in output) == (status == 130)
    left = 12 - len(bvdjax.load_run(tmp_path).tables.get("results", []))
    assert left > 0

    # Two commands at once finish it, and share the points that are left.
    both = [commands.start(STOPPED, 0, 0, *FLAGS, f"--out={tmp_path}") for _ in range(2)]
    outputs = "".join(commands.finish(process) for process in both)
    assert outputs.count(", test error ") == left
    assert "\r" not in outputs
    assert "|" not in outputs  # no piece of a progress bar
    assert numbers(tmp_path).equals(numbers(unbroken))


def test_the_command_writes_the_views_and_a_heat_map(unbroken, capsys, tmp_path):
    assert len(numbers(unbroken)) == 12
    for view in "bias_variance", "bias_variance_diversity", "residual", "heat_map":
        assert (unbroken / f"{view}.png").read_bytes().startswith(b"\x89PNG")
        assert (unbroken / f"{view}.pdf").read_bytes().startswith(b"%PDF")
    other = commands.ROOT / "tests/runs/format_1_finished"
    main(["plot", f"--run={other}", f"--run={other.with_name('format_1')}", f"--out={tmp_path}"])
    printed = capsys.readouterr().out
    assert "arrays" in printed
    assert "digits" in printed
    assert (tmp_path / "bias_variance.png").exists()


def test_a_run_says_what_it_trains_on_and_how_to_read_it(tmp_path, capsys):
    main(["double-descent", "--widths=4", "--trials=3", "--epochs=2", f"--out={tmp_path}"])
    printed = capsys.readouterr()
    for phrase in "1,200 rows", "each on 600", "overlap", "corrupted: 20%", "about 1 MB":
        assert phrase in printed.err
    for phrase in "accuracy", "network's bias", "units' bias", "±", "The best constant":
        assert phrase in printed.out


def test_files_with_one_stem_get_a_folder_each_and_a_new_test_set(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    flags = ["--target=y", "--widths=4", "--trials=2", "--epochs=2"]
    for folder in "a", "b", "a":
        if not (path := tmp_path / folder / "data.csv").exists():
            path.parent.mkdir()
            pd.DataFrame(rng.normal(50, 9, (50, 3)), columns=[*"uvy"]).to_csv(path, index=False)
        main(["double-descent", f"--dataset={folder}/data.csv", *flags])
    first, _ = sorted(tmp_path.glob("runs/*"))
    stored = bvdjax.load_run(first).to_pandas()
    spread = pd.read_csv("a/data.csv").y.std()
    assert stored.rmse[0] == pytest.approx(spread * stored.risk[0] ** 0.5, rel=0.25)

    main(["evaluate", f"--run={first}", "--out=same.csv"])
    assert pd.read_csv("same.csv").risk[0] == pytest.approx(stored.risk[0])
    pd.read_csv("a/data.csv")[[*"yvu"]].assign(y=1e4).to_csv("far.csv", index=False)
    main(["evaluate", f"--run={first}", "--test=far.csv", "--per_example", "--out=far_terms.csv"])
    far = pd.read_csv("far_terms.csv")
    assert len(far) == 50
    scale = stored.rmse[0] / stored.risk[0] ** 0.5
    np.testing.assert_allclose(scale * far.risk**0.5, 1e4 - 50, rtol=0.01)


def test_columns_are_kept_and_dropped_on_an_axis(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "save_figures", lambda *_: [])
    pd.DataFrame(rng.normal(size=(50, 3)), columns=[*"uvy"]).to_csv("t.csv", index_label="No")
    flags = ["--widths=4", "--trials=2", "--epochs=2", "--learning_rate=0.01", "--out=run"]
    table = ["--dataset=t.csv", "--target=y", "--numeric=No", "--over=drop=None,u+v"]
    main(["double-descent", *table, *flags])
    main(["evaluate", "--run=run", "--out=again.csv"])
    stored = numbers(tmp_path / "run")
    assert stored.parameters[0] - stored.parameters[1] == 2 * 4  # "No" is the only input left
    np.testing.assert_allclose(pd.read_csv("again.csv").risk, stored.risk)


def test_an_axis_takes_none_and_lists():
    over = double_descent.parse_axes(["before=None,4,4+8", "steps=None,5"])
    assert over == {"before": [(), (4,), (4, 8)], "steps": [None, 5]}


def test_a_failure_in_plotting_loses_no_results(unbroken, monkeypatch, capsys):
    monkeypatch.setattr(plots, "save_figures", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        double_descent.main([*FLAGS, f"--out={unbroken}"])
    printed = capsys.readouterr()
    assert "results are safe" in printed.err
    assert "units' diversity" in printed.out


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy", "poisson"])
def test_the_default_recipe_learns_a_table(tmp_path, monkeypatch, rng, loss):
    x = rng.normal(size=(500, 2))
    radius = np.hypot(*x.T)  # which a network without a bias cannot classify by
    y = {
        "squared_error": 1e5 * radius,
        "cross_entropy": np.where(radius > 1.2, "far", "near"),
        "poisson": rng.poisson(20 * radius),
    }[loss]
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a": x[:, 0], "b": 1e3 * x[:, 1], "y": y}).to_csv("my table.csv", index=False)
    chosen = ["--loss=poisson"] if loss == "poisson" else []
    main(
        [
            "double-descent",
            "--dataset=my table.csv",
            "--target=y",
            "--widths=32",
            "--trials=2",
            *chosen,
        ]
    )
    run = bvdjax.load_run(next(tmp_path.glob("runs/*")))
    assert run.recipe["loss"] == loss
    constant = {"squared_error": 1, "cross_entropy": 0.69, "poisson": 3.9}[loss]
    assert run.to_pandas().risk[0] < 0.4 * constant


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--preset=mnsit", "Did you mean 'mnist'"),
        ("--dataset=cifar", "Did you mean 'cifar10'"),
        ("--trails=5", "Did you mean '--trials'"),
        ("--trials=five", "--trials=five"),
        ("--trials", "Missing value"),
        ("--widths=8,-1", "at least 1"),
        ("--widths=", "widths is empty"),
        ("--subsample=90", "(0, 1]"),
        ("--subsample=1e-9", "leaves none"),
        ("--learning_rate=nan", "must be a number"),
        ("--parameterization=meanfield", "Did you mean 'mean_field'"),
        ("--widths=100000000000", "GB free"),
        ("--loss=zero_one", "A network needs"),
        ("--over=subsample=a", "Cannot read --over=subsample=a"),
        ("--over=sampel=1", "Did you mean"),
        ("--label_noise=1", "--corruption"),
        ("64", "Unexpected argument"),
    ],
)
def test_bad_flags_get_one_line_and_leave_nothing(flag, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        main(["double-descent", f"--out={tmp_path / 'run'}", flag])
    error = capsys.readouterr().err
    assert stopped.value.code == 1
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_long_run_on_a_cpu_says_so_at_the_start(monkeypatch, capsys, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bvdjax.training.trainer.Trainer.run", interrupt)
    monkeypatch.setattr("bvdjax.sweeps.opening.product_rate", lambda: 1e11)
    with pytest.raises(SystemExit):
        main(["double-descent", "--widths=8", "--epochs=2000000000", f"--out={tmp_path}"])
    assert "this takes about" in capsys.readouterr().err


def test_running_out_of_memory_is_explained(monkeypatch, capsys, tmp_path):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr("bvdjax.training.trainer.Trainer.run", exhaust)
    with pytest.raises(SystemExit):
        main(["double-descent", "--widths=4", f"--out={tmp_path}"])
    assert "error: Memory ran out" in capsys.readouterr().err


def test_importing_and_help_load_nothing_heavy_and_change_nothing():
    code = """
import sys, bvdjax
from bvdjax.cli.main import main
try:
    main(["double-descent", "--help"])
except SystemExit:
    pass
assert not {"jax", "pandas", "matplotlib", "sklearn"} & set(sys.modules)
import jax
before = dict(jax.config.values)
bvdjax.decompose
assert not {"flax", "pandas"} & set(sys.modules)
[getattr(bvdjax, name) for name in bvdjax.__all__]
assert not {"flax.nnx", "tensorflow_datasets", "matplotlib.pyplot", "sklearn"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
"""
    output = commands.finish(commands.start(code))
    assert all(name in output for name in bvdjax.PRESETS)
    assert all(f"--{name}:" in output.replace("[no]", "") for name in vars(bvdjax.Recipe()))
