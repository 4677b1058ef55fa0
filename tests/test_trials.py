"""Saving trials, and the questions that they answer."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import bvdjax

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
SMALL = {"loss": "cross_entropy", "epochs": 3, "progress": False}


class Net(nn.Module):
    width: int = 400
    activation: object = nn.relu

    @nn.compact
    def __call__(self, a, b):
        h = nn.Dense(self.width, name="body", param_dtype=jnp.bfloat16, dtype=jnp.float32)(a * b)
        return nn.Dense(2)(self.activation(h[:, :4]))


def test_saved_trials_come_back_whole_and_frozen_weights_are_stored_once(tmp_path):
    x, path = {"a": X, "b": X[:, :1]}, tmp_path / "trials.npz"
    options = {"trials": 40, "record": [1], "frozen": ["body"], "optimizer": optax.adam(0.1)}
    trials = bvdjax.train(Net(), x, Y, **options, **SMALL)
    trials.save(path)
    assert path.stat().st_size < 40 * 2 * 4 * 400 / 2  # half of the frozen layer in every trial
    loaded = bvdjax.load_trials(path, Net())
    for epoch in None, 1:
        np.testing.assert_array_equal(loaded.predict(x, epoch), trials.predict(x, epoch))
    np.testing.assert_array_equal(loaded.rows(3), trials.rows(3))
    assert loaded.decompose(x, Y).variance == trials.decompose(x, Y).variance
    with pytest.raises(ValueError, match="has shape"):
        bvdjax.load_trials(path, Net(width=5))
    with pytest.raises(ValueError, match="gives other outputs"):
        bvdjax.load_trials(path, Net(activation=nn.tanh))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match="damaged"):
        bvdjax.load_trials(path, Net())


def test_a_test_frame_is_matched_by_column_name(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    net = bvdjax.MLP(width=4, outputs=2)
    bvdjax.train(net, frame, Y, trials=2, learning_rate=0.1, **SMALL).save(tmp_path / "t.npz")
    trials = bvdjax.load_trials(tmp_path / "t.npz")
    np.testing.assert_array_equal(trials.predict(frame[["c", "a", "b"]]), trials.predict(X))


def test_a_source_of_the_grid_makes_deep_ensembles():
    net, grid = bvdjax.MLP(width=4, outputs=1), {"init": 3, "data": 2}
    small = SMALL | {"loss": "squared_error", "learning_rate": 0.05}
    trials = bvdjax.train(net, X, X[:, 0], grid=grid, **small)
    z = trials.predict(X).reshape(3, 2, 40).astype(float)
    result = trials.decompose(X, X[:, 0], ensemble="init")
    assert result.risk == pytest.approx(((z.mean(0) - X[:, 0]) ** 2).mean(), rel=1e-5)
    assert result.diversity == pytest.approx(z.var(0).mean(), rel=1e-5)
