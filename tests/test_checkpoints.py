"""Saving, stopping and resuming."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.signals import sigterm_as_interrupt
from bvdjax.training.trainer import Trainer

RELEASED = Path(__file__).parent / "reference" / "checkpoints"
X = np.random.default_rng(0).normal(size=(40, 3)).astype("f")
Y = (X.prod(1) > 0).astype(int)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        h = nn.BatchNorm(use_running_average=not train)(nn.Dense(4, use_bias=False)(x))
        return nn.Dense(2)(nn.Dropout(0.2, deterministic=not train)(nn.relu(h)))


def trainer_of(trials):
    training = Training(
        loss="cross_entropy", trials=trials, epochs=6, batch_size=18, keep="last", subsample=0.9
    )
    return Trainer(Net(), X, Y, training, optimizer=optax.adam(0.05))


def test_checkpoints_of_the_first_release_resume(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    outcomes, shares = [], []
    for stage in ("begun", "finished"):
        reports = []
        outcomes.append(trainer_of(1).run(Checkpoints(tmp_path / stage), reports.append))
        shares.append(reports[0].share)
    assert shares == [0.5, 1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *outcomes)


def test_sigterm_saves_and_the_resumed_run_equals_the_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("bvdjax.training.trainer.STRETCH", 0)
    saved, before = threading.Event(), signal.getsignal(signal.SIGTERM)

    class Announcing(Checkpoints):
        def flush(self):
            super().flush()
            saved.set()

    def terminate(report):
        if report.epoch == 2 and not saved.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            assert saved.wait(60)

    with pytest.raises(KeyboardInterrupt), sigterm_as_interrupt():
        trainer_of(1).run(Announcing(tmp_path), terminate)
    assert signal.getsignal(signal.SIGTERM) == before
    reports = []
    resumed = trainer_of(1).run(Checkpoints(tmp_path), reports.append)
    assert reports[0].share == 2 / 6
    jax.tree.map(np.testing.assert_array_equal, resumed, trainer_of(1).run(Checkpoints(), id))


def test_signals_are_left_alone_outside_the_main_thread():
    def handler_inside():
        with sigterm_as_interrupt():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() == signal.getsignal(signal.SIGTERM)


def test_nothing_waits_for_a_slow_save(tmp_path):
    begun, allowed, fetched = threading.Event(), threading.Event(), []

    def slow():
        begun.set()
        assert allowed.wait(60)
        return {"value": np.int32(-1)}

    checkpoints = Checkpoints(tmp_path, interval=0)
    checkpoints.offer({"a": slow})
    assert begun.wait(60)
    for value in range(5):
        checkpoints.offer({"a": lambda v=value: fetched.append(v) or {"value": np.int32(v)}})
    allowed.set()
    checkpoints.flush()
    assert fetched == [4]
    assert Checkpoints(tmp_path).load("a", {"value": np.int32(0)}) == {"value": 4}


def test_a_file_holds_the_leaves_alone_in_their_dtypes(tmp_path):
    tree = {"low": np.arange(3).astype(jnp.bfloat16), "nested": (np.bool(True),)}
    checkpoints = Checkpoints(tmp_path)
    checkpoints.offer({"a": lambda: tree})
    checkpoints.flush()
    with np.load(tmp_path / "a.npz") as file:
        assert sorted(file) == ["low", "nested.0"]
    loaded = Checkpoints(tmp_path).load("a", tree)
    assert loaded["low"].dtype == jnp.bfloat16
    assert loaded["low"].tolist() == [0, 1, 2]
    (tmp_path / "a.npz").write_bytes(b"half")
    with pytest.warns(UserWarning, match="is damaged"):
        assert Checkpoints(tmp_path).load("a", tree) is None
