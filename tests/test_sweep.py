import errno
import json
import os
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import bvdjax
from bvdjax import devices
from bvdjax.estimators.terms import TERMS
from bvdjax.reading import evaluate
from bvdjax.sweeps.sweep import network
from bvdjax.training import checkpoints, trainer
from bvdjax.training.trainer import Trainer

TINY = {"widths": [3], "trials": 3, "epochs": 6, "warmup": 1, "record": [2], "progress": False}
FORMAT_1 = Path(__file__).parent / "runs/format_1"


def numbers(run, table="results"):
    return run.to_pandas(table).drop(columns=["seconds", "device"], errors="ignore")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return bvdjax.sweep("digits", out=tmp_path_factory.mktemp("run"), **TINY)


@pytest.fixture
def eager(monkeypatch):
    """Save after every epoch."""
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    monkeypatch.setattr(trainer, "STRETCH", 0)


def test_a_sweep_stores_what_train_and_decompose_give(unbroken):
    data, recipe = bvdjax.load_dataset("digits"), bvdjax.preset("digits")
    settings = {name: getattr(recipe, name) for name in vars(trainer.Training())}
    settings |= {k: v for k, v in TINY.items() if k != "widths"} | {"loss": "cross_entropy"}
    trials = bvdjax.train(network(recipe, 10, 3), data.x_train, data.y_train, **settings)
    result = bvdjax.decompose(trials.readout(data.x_test), data.y_test, "cross_entropy")
    row = pd.read_csv(unbroken.directory / "results.csv").iloc[0]
    for name in set(TERMS) - {"noise", "disagreement"}:
        assert row[name] == pytest.approx(getattr(result, name))
        assert row[f"{name}_se"] == pytest.approx(getattr(result.standard_error, name))
    assert unbroken.to_pandas("history").risk[0] > row.risk
    assert unbroken.data["digest"] == data.digest
    assert unbroken.recipe["precision"] == "float32"
    assert {"device", "jax", "flax", "optax"} <= set(unbroken.environments[0])
    files = {path.name for path in unbroken.directory.iterdir()}
    assert files == {".locks", "history.csv", "results.csv", "run.json"}


def test_new_widths_reuse_finished_ones_and_other_recipes_are_refused(unbroken, tmp_path):
    out = shutil.copytree(unbroken.directory, tmp_path / "run")
    more = bvdjax.sweep("digits", out=out, **TINY | {"widths": [2, 3]})
    assert more.recipe["widths"] == list(more.to_pandas().width) == [2, 3]
    assert more.to_pandas().iloc[1].equals(unbroken.to_pandas().iloc[0])  # even its seconds
    with pytest.raises(ValueError, match="seed is 0 there and 1 here"):
        bvdjax.sweep("digits", out=out, seed=1, **TINY)
    data = bvdjax.load_dataset("digits")
    other = bvdjax.Dataset(
        data.x_train + 1, data.y_train, data.x_test, data.y_test, data.loss, "digits"
    )
    with pytest.raises(ValueError, match="different run: data is"):
        bvdjax.sweep("digits", out=out, data=other, **TINY)


def test_a_change_to_your_own_model_or_optimiser_is_refused(tmp_path):
    def call(activation=nn.relu, rate=0.01, widths=(2,), shift=0):
        frozen = np.eye(8, 300, shift, np.float32)
        return bvdjax.sweep(
            model=lambda width: nn.Sequential(
                [lambda x: x @ frozen, nn.Dense(width), activation, nn.Dense(1)]
            ),
            optimizer=optax.adam(rate),
            data=(np.eye(8), np.arange(8), np.eye(8), np.arange(8)),
            loss="squared_error", widths=widths, trials=2, epochs=1, out=tmp_path, progress=False,
        )  # fmt: skip

    assert call().to_pandas().equals(call().to_pandas())
    with pytest.raises(ValueError, match="different run: model is"):
        call(activation=nn.tanh, widths=[5])
    with pytest.raises(ValueError, match="different run: optimizer is"):
        call(rate=0.02)
    with pytest.raises(ValueError, match="different run: model is"):
        call(shift=1)
    begun_under(tmp_path, bvdjax="0.0", device="1 x TPU")  # which change nothing in this model
    with pytest.raises(ValueError, match="different run: model is"):
        call(shift=1)
    begun_under(tmp_path, optax="0.0")
    with pytest.warns(match="change to your optimizer cannot be ruled out"):
        call(rate=0.02)


def begun_under(folder, **environment):
    head = json.loads((folder / "run.json").read_text())
    head["environments"][0] |= environment
    (folder / "run.json").write_text(json.dumps(head))


def test_a_model_around_a_built_in_network_resumes_where_that_traces_differently(
    tmp_path, monkeypatch
):
    def call(out, wrap, inner=()):
        return bvdjax.sweep(
            model=lambda width: wrap(bvdjax.MLP(width=width, outputs=1, inner=inner)),
            data=(np.eye(8), np.arange(8), np.eye(8), np.arange(8)),
            loss="squared_error", widths=[2], trials=2, epochs=1, out=out, progress=False,
        )  # fmt: skip

    wrapped, bare = tmp_path / "wrapped", tmp_path / "bare"
    before = call(wrapped, bvdjax.from_linen)
    call(bare, lambda network: network)
    with pytest.raises(ValueError, match="different run: model is"):
        call(wrapped, bvdjax.from_linen, inner=(3,))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    with pytest.warns(match="change to your model cannot be ruled out"):
        assert call(wrapped, bvdjax.from_linen).to_pandas().equals(before.to_pandas())
    with pytest.raises(ValueError, match="different run: model is"):
        call(bare, lambda network: network, inner=(3,))


def test_the_default_rate_suits_unscaled_targets_and_another_loss():
    x, y = load_diabetes(return_X_y=True)
    small = {"widths": [16], "trials": 2, "progress": False}
    run = bvdjax.sweep(data=(x[:300], y[:300], x[300:], y[300:]), loss="squared_error", **small)
    assert run.to_pandas().risk[0] < 0.7 * y[300:].var()
    run = bvdjax.sweep("digits", loss="squared_error", **small)
    assert run.to_pandas().risk[0] < 0.7  # a constant gets 0.9


def test_labels_from_one_are_refused():
    x, y = np.eye(6), np.arange(6) % 3 + 1
    with pytest.raises(ValueError, match="Number the classes from 0"):
        bvdjax.sweep(data=(x, y, x, y), loss="cross_entropy")


def test_a_full_disk_keeps_the_work_and_a_damaged_checkpoint_is_redone(
    unbroken, tmp_path, monkeypatch, eager
):
    def fsync(_):
        if (next(tmp_path.glob("checkpoints/*"), tmp_path) / "trial-2.npz").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        with pytest.raises(ValueError, match=r"No space left.*is safe"):
            bvdjax.sweep("digits", out=tmp_path, **TINY)
    first, second, _ = sorted(tmp_path.glob("checkpoints/*/*"))
    first.write_bytes(first.read_bytes()[:500])
    second.write_bytes(pickle.dumps(Touch(tmp_path / "executed")))
    with pytest.warns(match=r"trial-[01]\.npz is damaged"):
        resumed = bvdjax.sweep("digits", out=tmp_path, **TINY)
    assert not (tmp_path / "executed").exists()
    for table in "results", "history":
        assert numbers(resumed, table).equals(numbers(unbroken, table))


def test_work_goes_on_during_a_save_and_a_newer_value_is_not_lost(tmp_path, eager):
    begun, allowed, saves = threading.Event(), threading.Event(), checkpoints.Checkpoints(tmp_path)

    def slow():
        begun.set()
        assert allowed.wait(60)
        return {"value": np.int32(1)}

    saves.offer({"trial": slow})
    assert begun.wait(60)
    checkpoints.INTERVAL = 3600
    saves.offer({"trial": lambda: {"value": np.int32(2)}})
    assert not (tmp_path / "trial.npz").exists()
    allowed.set()
    saves.flush()
    assert np.load(tmp_path / "trial.npz")["value"] == 2


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_interrupted_estimate_resumes_without_training(unbroken, tmp_path, monkeypatch):
    monkeypatch.setitem(evaluate.BATCH, "cpu", 60_000)
    measure, calls = evaluate.measure, []

    def interrupted(*arguments):
        calls.append(arguments[0].shape.examples)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(evaluate, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bvdjax.sweep("digits", out=tmp_path, **TINY)
    monkeypatch.setattr(Trainer, "compile", lambda self: None)  # any training would now fail
    resumed = bvdjax.sweep("digits", out=tmp_path, **TINY)
    assert len(calls) == 2 * -(-597 // calls[0]) + 1
    pd.testing.assert_frame_equal(numbers(resumed), numbers(unbroken), rtol=1e-5)


def test_folders_that_cannot_take_the_run_fail_before_training(tmp_path, monkeypatch):
    endless = TINY | {"epochs": 10**9}
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ValueError, match="Cannot write"):
        bvdjax.sweep("digits", out=tmp_path / "results.csv" / "run", **endless)
    with pytest.raises(ValueError, match="of its own"):
        bvdjax.sweep("digits", out=tmp_path, **endless)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(ValueError, match="Checkpoints need"):
        bvdjax.sweep("digits", out=tmp_path / "run", **endless)


def test_format_1_opens_whole_and_resumes(tmp_path, unbroken):
    """This run stopped in the middle of width 3. Never regenerate it."""
    run = bvdjax.load_run(FORMAT_1)
    assert (run.kind, run.name, run.recipe["trials"]) == ("double_descent", "digits", 3)
    for table in "results", "history":
        pd.testing.assert_frame_equal(run.to_pandas(table), pd.read_csv(FORMAT_1 / f"{table}.csv"))
    assert len(bvdjax.plots.save_figures(run, tmp_path / "figures")) == 8

    out = shutil.copytree(FORMAT_1, tmp_path / "run")
    for file in out.glob("checkpoints/*/*.npz"):  # a mark that only resuming can carry through
        np.savez(file, **dict(np.load(file)) | {"state.outcome.diverged": np.True_})
    with pytest.warns(UserWarning):
        resumed = bvdjax.sweep("digits", out=out, **TINY).to_pandas()
    assert list(resumed.diverged) == [0, 3]
    assert resumed.risk[1] == pytest.approx(unbroken.to_pandas().risk[0], rel=1e-4)


def test_newer_and_damaged_runs_are_refused(tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "run")
    text = (out / "results.csv").read_text()
    (out / "results.csv").write_text(text[:-60])
    with pytest.raises(ValueError, match=r"results\.csv is damaged"):
        bvdjax.load_run(out)
    (out / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        bvdjax.load_run(out)
    (out / "run.json").write_text('{"format"')
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        bvdjax.load_run(out)


SHAPES = {"digits": (8, 8, 1), "cifar10": (32, 32, 3), "california_housing": (13,)}
ROWS = {"digits": 1200, "cifar10": 50000, "california_housing": 12384}


@pytest.mark.parametrize("name", bvdjax.PRESETS)
def test_each_preset_runs_in_a_tiny_form(name, rng, monkeypatch):
    recipe, _, operations = bvdjax.PRESETS[name]
    x = rng.random((200, *SHAPES.get(recipe.dataset, (28, 28, 1))), np.float32)
    regression = recipe.dataset == "california_housing"
    y, loss = (x[:, 0], "squared_error") if regression else (np.arange(200) % 10, "cross_entropy")
    data = bvdjax.Dataset(x, y, x[:10], y[:10], loss)
    run = bvdjax.sweep(name, data=data, widths=[4], trials=2, epochs=2, progress=False)
    row = run.to_pandas().iloc[0]
    assert row.variance > 0
    assert row.risk == pytest.approx(row.bias + row.variance - row.diversity)

    monkeypatch.setattr(devices, "on_cpu", lambda: False)  # where every layer is a product
    narrow, wide = (
        Trainer(network(recipe, data.outputs, width), x, y, recipe.replace(loss=loss)).cost.flops
        for width in (10, 20)
    )
    per_row = sum(narrow + (wide - narrow) * (width - 10) / 10 for width in recipe.widths)
    rows = ROWS.get(recipe.dataset, 60000) * recipe.subsample * recipe.epochs * recipe.trials
    assert operations == pytest.approx(per_row * rows, rel=0.06)  # the cost that --help lists
