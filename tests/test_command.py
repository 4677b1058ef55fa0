import random
import signal
import time

import commands
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import bvdjax
from bvdjax import plots
from bvdjax.cli import double_descent
from bvdjax.cli.main import main

FLAGS = ["--widths=3", "--trials=3", "--epochs=150", "--batch_size=256"]
# Saves after every epoch, and dawdles in each write, which is where most kills then land.
EAGER = """
import os, signal, time
from bvdjax.training import checkpoints, trainer
from bvdjax.cli.double_descent import main
signal.signal(signal.SIGINT, signal.default_int_handler)
checkpoints.INTERVAL = trainer.STRETCH = 0
os.fsync = lambda file: time.sleep(0.005)
main()
"""


def numbers(folder):
    return pd.read_csv(folder / "results.csv").drop(columns="seconds")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    main(["double-descent", *FLAGS, f"--out={out}"])
    return out


def saves(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("checkpoints/*/*.npz")}


def test_stopped_at_random_moments_then_resumed_equals_the_unbroken_run(unbroken, tmp_path):
    moments = random.Random(0)
    for sign, status in (signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGKILL, -9):
        before, process = saves(tmp_path), commands.start(EAGER, *FLAGS, f"--out={tmp_path}")
        while saves(tmp_path) == before and process.poll() is None:
            time.sleep(0.02)
        time.sleep(moments.uniform(0, 0.3))
        process.send_signal(sign)
        output = commands.finish(process, status)
        assert "damaged" not in output
        assert "Traceback" not in output
        assert ("Run the same command to resume" in output) == (sign == signal.SIGINT)
    assert not (tmp_path / "results.csv").exists()

    # Two commands at once finish it. Only one trains the width; the other waits.
    both = [commands.start(EAGER, *FLAGS, f"--out={tmp_path}") for _ in range(2)]
    assert sum("width 3: risk" in commands.finish(process) for process in both) == 1
    assert numbers(tmp_path).equals(numbers(unbroken))


def test_the_command_writes_the_three_views(unbroken, capsys):
    for view in "bias_variance", "bias_variance_diversity", "residual":
        assert (unbroken / f"{view}.png").read_bytes().startswith(b"\x89PNG")
        assert (unbroken / f"{view}.pdf").read_bytes().startswith(b"%PDF")
    main(["plot", f"--run={unbroken}"])
    assert f"{numbers(unbroken).risk[0]:.4g}" in capsys.readouterr().out


def test_a_failure_in_plotting_loses_no_results(unbroken, monkeypatch, capsys):
    monkeypatch.setattr(plots, "save_figures", lambda run: 1 / 0)
    with pytest.raises(SystemExit):
        double_descent.main([*FLAGS, f"--out={unbroken}"])
    printed = capsys.readouterr()
    assert "results are safe" in printed.err
    assert f"{numbers(unbroken).risk[0]:.4g}" in printed.out


def test_plots_show_the_stored_numbers_and_literal_names(unbroken):
    run = bvdjax.load_run(unbroken)
    table = pd.concat([run.to_pandas()] * 3, ignore_index=True)
    table = table.assign(width=[2, 8, 32], residual=[1.0, -2.0, -3.0], diverged=[0, 2, 0])
    name = r"cost_$ 5% \frac $x"
    run = bvdjax.Run(**vars(run) | {"name": name, "tables": {"results": table}})
    figure, (ax,) = plots.panels()
    assert plots.residual(run, ax) is ax
    plots.caption(figure, run)
    figure.draw_without_rendering()  # fails on text that is read as mathematics
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_array_equal(lines["|residual|"].get_ydata(), [1, 2, 3])
    assert lines["sign change"].get_xdata()[0] == 4
    assert list(lines["2 trials diverged"].get_xdata()) == [8]
    assert Text()._preprocess_math(ax.get_title()) == (name, False)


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
        ("--trials=five", "takes whole numbers"),
        ("--trials", "Missing value"),
        ("--widths=8,-1", "at least 1"),
        ("--widths=", "widths is empty"),
        ("--subsample=90", "(0, 1]"),
        ("--subsample=1e-9", "leaves none"),
        ("--learning_rate=nan", "must be a number"),
        ("--parameterization=meanfield", "Did you mean 'mean_field'"),
        ("--widths=100000000000", "GB free"),
        ("--loss=zero_one", "A network needs"),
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
    with pytest.raises(SystemExit):
        main(["double-descent", "--widths=8", "--epochs=100000000", f"--out={tmp_path}"])
    assert "days. Shrink it with --trials, --widths or --epochs" in capsys.readouterr().err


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
    assert all(f"--{name}" in output for name in vars(bvdjax.Recipe()))
