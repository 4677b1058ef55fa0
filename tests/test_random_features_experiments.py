"""The teacher-student networks, and a tiny run and resume of each experiment."""

import functools
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bvdjax import train
from bvdjax.cli.main import main
from bvdjax.plots import style
from bvdjax.random_features import limit, networks, studies, teacher_student
from bvdjax.sweeps.store import load_run
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer


@pytest.fixture(autouse=True)
def png_only(monkeypatch):
    monkeypatch.setattr(style, "save", functools.partial(style.save, formats=["png"]))


def figures(folder):
    return {path.stem for path in folder.glob("*.png")}


@pytest.fixture
def calls(monkeypatch):
    """Each call that `teacher_student` makes to `train`, with what it returned."""
    seen = []

    def spy(*arguments, **settings):
        seen.append((arguments, settings, train(*arguments, **settings)))
        return seen[-1][-1]

    monkeypatch.setattr(networks, "train", spy)
    return seen


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_students_train_in_full_float32_on_accelerators(calls, platform):
    teacher_student(samples=9, width=3, depth=2, inputs=4, members=2, repeats=1, steps=[1])
    ((arguments, settings, _),) = calls
    options = {name: settings.pop(name) for name in ("optimizer", "grid")}
    del settings["progress"]
    program = Trainer(*arguments, Training(**settings), **options).lowered(platform).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 3 + 5  # forward, and backward to every layer
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_students_follow_momentum_descent_written_out_by_hand(calls):
    snapshots = teacher_student(
        samples=150, width=3, inputs=6, noise=0, weight_decay=0.05, members=2, steps=(5, 20)
    )
    (((model, x, y), settings, trials),) = calls
    untrained = train(model, x, y, **settings | {"optimizer": optax.sgd(0.0)})
    assert_allclose(np.sum(x**2, axis=1), 6, rtol=1e-5)

    start = [np.asarray(a[1], float) for layer in untrained.variables["params"] for a in layer]
    assert 0.7 < abs(start[0]).max() * 6**0.5 <= 1
    weights, velocity = start, [0] * 4
    for _ in range(20):
        w, b, a, c = weights
        hidden = np.tanh(x @ w + b)
        outer = 2 * (hidden @ a + c - y) / len(x)
        inner = outer @ a.T * (1 - hidden**2)
        gradient = x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)
        velocity = [0.9 * v + g + 0.05 * p for v, g, p in zip(velocity, gradient, weights)]
        weights = [p - 0.01 * v for p, v in zip(weights, velocity)]
    trained = [a[1] for layer in trials.variables["params"] for a in layer]
    for ours, by_hand in zip(trained, weights):
        assert_allclose(ours, by_hand, atol=1e-5)
    assert (snapshots.test_error.shape, snapshots.parameters) == ((1, 2), 6 * 3 + 3)
    assert (snapshots.ensemble_error < snapshots.test_error).all()


def test_at_n_equal_p_the_peak_forms_late_and_ensembling_cuts_it():
    snapshots = teacher_student(samples=260, width=10, inputs=25, steps=(37, 1000), repeats=2)
    (early, late), ensemble = snapshots.test_error.mean(0), snapshots.ensemble_error.mean(0)[1]
    assert snapshots.parameters == 260
    assert late > 5 * early
    assert ensemble < 0.7 * late


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"steps": (9, 3)}, "rising"), ({"members": 1}, "members is 1"), ({"noise": -1}, "noise is")],
)
def test_bad_networks(bad, message):
    with pytest.raises(ValueError, match=message):
        teacher_student(samples=5, **bad)


def test_random_features_runs_and_resumes(tmp_path, monkeypatch, capsys):
    flags = ["--dimension=8", "--psi2=2", "--points=2", "--repeats=4", f"--out={tmp_path}"]
    main(["random-features", *flags])
    assert figures(tmp_path) == {"variances", "ensembles", "diversity"}
    whole = load_run(tmp_path).to_pandas()
    row = whole.set_index(["size", "curve"]).loc[2, "K = 2"]
    assert_allclose(row.test_error, limit("relu", 2 / 8, 2, 1e-4, 1, 1, 2).test_error, rtol=0.3)

    whole[whole["size"] == 2].to_csv(tmp_path / "results.csv", index=False)
    monkeypatch.setattr(studies, "draw_readout", None)  # its table is complete
    studies.sweep_widths(studies.WidthSweep(**load_run(tmp_path).recipe), tmp_path)
    pd.testing.assert_frame_equal(load_run(tmp_path).to_pandas(), whole)

    with pytest.raises(SystemExit):
        main(["random-features", *flags, "--noise=2"])
    assert "noise is 1.0 there and 2.0 here" in capsys.readouterr().err


@pytest.mark.slow
def test_triple_descent_runs_without_mnist_and_adds_it_later(tmp_path, monkeypatch):
    settings = {"dimension": 4, "psi1": 2.0, "points": 2, "repeats": 2}
    settings |= {"network_points": 1, "width": 2}
    with pytest.warns(UserWarning, match="MNIST figure is left out.*train-images.*--data_dir"):
        before = studies.sweep_samples(studies.SampleSweep(**settings), tmp_path, str(tmp_path))
    assert set(before.to_pandas().series) == {"gaussian"}

    images = types.SimpleNamespace(x_train=np.random.default_rng(0).random((1100, 28, 28, 1)))
    monkeypatch.setattr(studies, "load_dataset", lambda *_, **__: images)

    main(["triple-descent", f"--out={tmp_path}", *(f"--{k}={v}" for k, v in settings.items())])
    views = {"samplewise", "phase_space", "remedies", "spectra", "dynamics", "mnist"}
    assert figures(tmp_path) == views
    after = load_run(tmp_path).to_pandas()
    assert set(after.series) == {"gaussian", "mnist"}
    pd.testing.assert_frame_equal(after[after.series == "gaussian"], before.to_pandas())
    students = load_run(tmp_path).to_pandas("networks")
    assert set(students.series) == {"tanh", "tanh regularised", "relu", "mnist"}
    assert (students.parameters == 2 * (4 + 1)).all()
    assert (students.ensemble_error <= students.test_error).all()


@pytest.mark.parametrize(
    ("command", "flag", "message"),
    [
        ("random-features", "--activation=gelu", "Unknown activation"),
        ("random-features", "--ridge=0", "ridge is 0"),
        ("triple-descent", "--dimension=50", "Give a square"),
        ("triple-descent", "--steps=9,3", "rising order"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_stored(command, flag, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([command, flag, f"--out={tmp_path}"])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "experiments.triple_descent", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert "--data_dir" in done.stdout
    assert " jax\n" not in done.stderr
