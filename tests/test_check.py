"""`bvdjax check` passes on a sound machine, and fails when a part gives wrong values."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bvdjax import devices
from bvdjax.check import report, speeds, values
from bvdjax.cli import check
from bvdjax.models import pooling


def run_only(monkeypatch, *names):
    chosen = report.checks()
    monkeypatch.setattr(report, "checks", lambda timed: {name: chosen[name] for name in names})
    check.main([])


@pytest.mark.slow
def test_the_whole_command_passes(capsys):
    check.main([])
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert output.count("ms a step") == 2
    assert output.count("\nok ") >= 9
    assert output.endswith("All checks passed.\n")


def test_a_few_checks_pass(monkeypatch, capsys):
    run_only(monkeypatch, "device", "estimator, cross_entropy", "training, MLP, float32")
    assert capsys.readouterr().out.count("\nok ") == 3


def test_training_without_momentum_fails(monkeypatch, capsys):
    train = values.train

    def train_wrongly(*arguments, learning_rate, momentum, **settings):
        return train(*arguments, optimizer=optax.sgd(learning_rate), **settings)

    monkeypatch.setattr(values, "train", train_wrongly)
    with pytest.raises(SystemExit, match="1"):
        run_only(monkeypatch, "training, MLP, float32")
    assert "FAILED training, MLP, float32      relative error" in capsys.readouterr().out


def test_an_estimator_that_loses_precision_fails(monkeypatch, capsys):
    decompose = values.decompose

    def rounded(predictions, targets, loss):
        return decompose(jax.tree.map(np.float16, predictions), targets, loss)

    monkeypatch.setattr(values, "decompose", rounded)
    with pytest.raises(SystemExit, match="1"):
        run_only(monkeypatch, "estimator, cross_entropy")
    assert "FAILED estimator, cross_entropy    relative error" in capsys.readouterr().out


def test_a_crash_is_one_line_and_the_other_checks_still_run(monkeypatch, capsys):
    def crash(*arguments):
        raise RuntimeError("INTERNAL: ptxas exited\nwith status 139")

    monkeypatch.setattr(values, "decompose", crash)
    with pytest.raises(SystemExit, match="1"):
        run_only(monkeypatch, "estimator, poisson", "device")
    output = capsys.readouterr().out
    assert "RuntimeError at check/values.py:" in output
    assert "ptxas exited with status 139\nok     device" in output
    assert "1 failed" in output


def test_a_check_that_hangs_ends_the_report(monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(report, "CHECK_SECONDS", 0.01)
    assert report.run({"kernel": released.wait, "later": lambda: ("ok", "")}) == 1
    released.set()
    output = capsys.readouterr().out
    assert output.startswith("FAILED kernel")
    assert "later" not in output


def test_an_unused_gpu_fails(monkeypatch, capsys):
    monkeypatch.setattr(devices, "why_gpu_is_unused", lambda: "The plugin is missing.")
    with pytest.raises(SystemExit, match="1"):
        run_only(monkeypatch, "device")
    assert "The plugin is missing." in capsys.readouterr().out


def right(windows, weights):
    return pooling.portable(windows.astype(jnp.float32), weights)


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (right, "ok"),
        (lambda windows, weights: right(windows[:, 1:], weights), "FAILED"),
        (lambda windows, weights: right(jax.lax.stop_gradient(windows), weights), "FAILED"),
        (lambda windows, weights: right(windows, weights) * jnp.nan, "FAILED"),
    ],
    ids=["right", "misses a position", "wrong gradient", "not finite"],
)
def test_on_hopper_the_kernel_is_checked(monkeypatch, kernel, status):
    monkeypatch.setattr(pooling, "has_kernel", lambda: True)
    monkeypatch.setattr(pooling, "fused", kernel)
    assert report.checks()["kernel, one tile"]()[0] == status


@pytest.mark.slow
def test_what_only_an_accelerator_runs(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda: True)
    chosen = report.checks(timed=False)
    assert [chosen[f"training, {name}, bfloat16"]()[0] for name in ("MLP", "CNN")] == ["ok", "ok"]
    assert "on the portable path" in speeds.time_kernel(images=2, positions=16, units=8)


@pytest.mark.slow
def test_the_real_kernel_passes_in_the_interpreter():
    from benchmarks.interpreted import interpreted_kernel

    with interpreted_kernel():
        assert report.checks()["kernel, one tile"]()[0] == "ok"
