"""Stored runs of each release open, grow and resume. Never regenerate those in `runs/`."""

import json
import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest

import bvdjax
from bvdjax.cli.main import main
from bvdjax.training import rates

RUNS = Path(__file__).parent / "runs"
TINY = {"widths": [3], "trials": 3, "epochs": 6, "warmup": 1, "record": [2], "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*begun under another JAX")


def copied(name, tmp_path):
    return shutil.copytree(RUNS / name, tmp_path / name)


def mark_checkpoints(out):
    """Leave a mark that only resuming can carry through to the results."""
    for file in out.glob("checkpoints/*/*.npz"):
        np.savez(file, **dict(np.load(file)) | {"state.outcome.diverged": np.True_})


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in RUNS.glob("*/run.json")), ids=lambda path: path.name
)
def test_a_stored_run_opens_whole(folder):
    head, run = json.loads((folder / "run.json").read_text()), bvdjax.load_run(folder)
    for field in "kind", "name", "recipe", "data", "environments":
        assert getattr(run, field) == head[field]
    for table in head["tables"]:
        pd.testing.assert_frame_equal(run.to_pandas(table), pd.read_csv(folder / f"{table}.csv"))
    assert run.name in repr(run)


def test_format_1_resumes_from_its_checkpoints_and_gains_an_axis(tmp_path):
    out = copied("format_1", tmp_path)
    old = bvdjax.load_run(out).to_pandas()
    mark_checkpoints(out)
    with pytest.warns(match="3 of 3 trials diverged"):
        run = bvdjax.sweep("digits", out=out, over={"seed": [0, 1]}, **TINY)
    table = run.to_pandas()
    assert table[["width", "seed", "diverged"]].values.tolist() == [[2, 0, 0], [3, 0, 3], [3, 1, 0]]
    pd.testing.assert_frame_equal(table[old.columns][:1], old)
    assert table.risk[1] == pytest.approx(bvdjax.sweep(**TINY).to_pandas().risk[0], rel=1e-4)
    assert json.loads((out / "run.json").read_text())["format"] == 2
    assert all(path.exists() for path in bvdjax.plots.save_figures(run))
    with pytest.raises(ValueError, match="no weights for width 2"):
        run.trials(width=2)


def test_format_1_grows_under_the_defaults_that_it_began_with(tmp_path):
    out = copied("format_1_finished", tmp_path)
    old = bvdjax.load_run(out)
    x = np.random.RandomState(0).normal(size=(90, 3)).astype("float32")
    y = x[:, 0] * x[:, 1]
    pd.read_csv(out / "results.csv")[:1].to_csv(out / "results.csv", index=False)
    call = {
        "data": (x[:60], y[:60], x[60:], y[60:]),
        "loss": "squared_error",
        "trials": 3,
        "epochs": 30,
    }
    run = bvdjax.sweep(out=out, widths=[4, 8], progress=False, **call)
    assert run.to_pandas().rows[1] == 54  # 90%, where a new run would take half
    for term in "risk", "variance", "diversity":
        np.testing.assert_allclose(run.to_pandas()[term], old.to_pandas()[term], rtol=1e-3)
    with pytest.raises(ValueError, match=r"subsample is 0\.9 there and 0\.5 here"):
        bvdjax.sweep(out=out, widths=[4], subsample=0.5, **call)


def test_format_1_keeps_a_presets_rate_and_its_default_folder(tmp_path, monkeypatch):
    """The heads are those that 0.2 wrote for these commands, and the risks those that it got."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bvdjax.plots.save_figures", lambda *_: [])
    monkeypatch.setattr(rates, "choose_rate", lambda *_: pytest.fail("It looked for another rate."))
    shutil.copytree(RUNS / "format_1_commands", "runs")
    shutil.move("runs/t.csv", "t.csv")
    small = ["double-descent", "--widths=4", "--trials=2", "--epochs=4"]
    main([*small, "--preset=digits", "--parameterization=standard"])
    main([*small, "--preset=digits", "--dataset=t.csv", "--target=c"])
    main([*small, "--dataset=t.csv", "--target=y", "--subsample=0.9", "--seed=1"])
    risks = [bvdjax.load_run(run).to_pandas().risk[0] for run in sorted(tmp_path.glob("runs/*"))]
    assert risks == pytest.approx([0.6963, 2.489, 0.3682], rel=1e-3)


class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        h = nn.Dense(self.width)(x.reshape(len(x), -1))
        return nn.Dense(10)(nn.tanh(nn.BatchNorm(use_running_average=not train)(h)))


def test_format_1_with_your_own_code_resumes_once_you_vouch_for_it(tmp_path):
    def call(rate=0.01, **more):
        more |= {"widths": [2, 3], "trials": 2, "epochs": 4, "out": out, "progress": False}
        return bvdjax.sweep(dataset="digits", model=Net, optimizer=optax.adam(rate), **more)

    out = copied("format_1_own_model", tmp_path)
    mark_checkpoints(out)
    with pytest.raises(ValueError, match="pass same_code=True once"):
        call()
    with pytest.warns(match="2 of 2 trials diverged"):
        table = call(same_code=True).to_pandas()
    unbroken = pd.read_csv(RUNS / "format_1_own_model_unbroken.csv")
    # A bias before BatchNorm has only rounding for a gradient, which Adam turns into whole steps.
    np.testing.assert_allclose(table.risk, unbroken.risk, rtol=1e-2)
    assert table.largest_loss[0] == pytest.approx(unbroken.largest_loss[0])
    assert call().to_pandas().equals(table)
    with pytest.raises(ValueError, match="optimizer is not what it was"):
        call(rate=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The MNIST figure is left out")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("random-features", ["--dimension=16"]),
        ("triple-descent", ["--dimension=9", "--psi1=3", "--network_points=0", "--data_dir=none"]),
    ],
)
def test_format_1_studies_of_random_features_resume(name, flags, tmp_path):
    out = copied(f"format_1_{name.replace('-', '_')}", tmp_path)
    whole = pd.read_csv(out / "results.csv")
    whole[whole["size"] != whole["size"].min()].to_csv(out / "results.csv", index=False)
    main([name, "--points=3", "--repeats=2", *flags, f"--out={out}"])
    pd.testing.assert_frame_equal(bvdjax.load_run(out).to_pandas(), whole, rtol=1e-3, atol=1e-6)


def test_format_2_weights_give_the_stored_results():
    run, data = bvdjax.load_run(RUNS / "format_2"), bvdjax.load_dataset("digits")
    again = run.evaluate(data.x_test, data.y_test)
    for column in "seed", "risk", "diversity", "test_error":
        np.testing.assert_allclose(again[column], run.to_pandas()[column], rtol=1e-4)


def test_a_setting_that_a_stored_run_lacks_takes_its_default(tmp_path):
    bvdjax.sweep(out=tmp_path, **TINY)
    head = json.loads((tmp_path / "run.json").read_text())
    del head["recipe"]["weight_decay"], head["measured"]
    (tmp_path / "run.json").write_text(json.dumps(head))
    assert len(bvdjax.sweep(out=tmp_path, **TINY).to_pandas()) == 1
    with pytest.raises(ValueError, match=r"weight_decay is 0\.0 there and 0\.1 here"):
        bvdjax.sweep(out=tmp_path, weight_decay=0.1, **TINY)


def test_newer_and_damaged_runs_are_refused(tmp_path):
    out = copied("format_1", tmp_path)
    text = (out / "results.csv").read_text()
    (out / "results.csv").write_text(text[:-60])
    with pytest.raises(ValueError, match=r"results\.csv is damaged"):
        bvdjax.load_run(out)
    (out / "run.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        bvdjax.load_run(out)
    (out / "run.json").write_text('{"format"')
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        bvdjax.load_run(out)
