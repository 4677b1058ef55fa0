"""A learning rate that bvdjax chose must train."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bvdjax
from bvdjax.training import placement, rates
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4)).astype("f")
SIGNAL = X[:, 0] + 0.5 * np.abs(X[:, 1])
COUNTS = RNG.poisson(300 * np.exp(0.5 * SIGNAL))
USERS = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(1)])
MEAN_FIELD = bvdjax.MLP(width=16, outputs=1, parameterization="mean_field", input_bias=True)


def trainer_of(model, x, y, loss, **options):
    return Trainer(model, x, y, Training(loss=loss, trials=4, epochs=150, batch_size=50), **options)


@pytest.mark.parametrize("model", [USERS, pytest.param(MEAN_FIELD, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("x", "y", "loss"),
    [
        (X, COUNTS, "poisson"),
        (X, 100 * COUNTS, "poisson"),
        (X, 1e6 * SIGNAL, "squared_error"),
        (X, 500 + 300 * SIGNAL, "squared_error"),
        (X, 0.05 * SIGNAL, "squared_error"),
        (1e3 * X, SIGNAL, "squared_error"),
    ],
)
def test_every_trial_learns_on_any_scale(model, x, y, loss):
    trainer = trainer_of(model, x, y, loss)
    outcome = trainer.run(Checkpoints(), id)
    assert not outcome.diverged.any()
    assert outcome.train_loss.max() < 0.25 * trainer.draws.constant_loss


def test_a_guess_that_trains_is_kept():
    trainer = trainer_of(USERS, X, SIGNAL, "squared_error")
    trainer.run(Checkpoints(), id)
    assert trainer.training.learning_rate == 0.01


def test_backing_off_survives_chunking_and_a_resume(tmp_path):
    """The first trial, which is the pilot, lacks a row on which the second one diverges."""
    x = X.copy()
    x[bvdjax.training.draws.subsets(400, 2)[1, 0]] *= 60

    def trainer(chunk):
        made = trainer_of(USERS, x, SIGNAL, "squared_error")
        made.layout = placement.Layout(chunk, 50, 1)
        return made

    def interrupt_in_second_attempt(report):
        shares.append(report.share)
        if shares.count(0) == 2 and report.share:
            raise KeyboardInterrupt

    unbroken, broken, together, shares = trainer(1), trainer(1), trainer(4), []
    expected = unbroken.run(Checkpoints(), id)
    assert not expected.diverged.any()
    with pytest.raises(KeyboardInterrupt):
        trainer(1).run(Checkpoints(tmp_path), interrupt_in_second_attempt)
    reports = []
    resumed = broken.run(Checkpoints(tmp_path), reports.append)
    assert reports[0].share > 0
    assert not (tmp_path / "trial-0.npz").exists()  # of the attempt that failed
    jax.tree.map(np.testing.assert_array_equal, resumed, expected)
    np.testing.assert_allclose(
        together.run(Checkpoints(), id).train_loss, expected.train_loss, rtol=0.05
    )
    rate = unbroken.training.learning_rate
    assert broken.training.learning_rate == together.training.learning_rate == rate < 0.01
    given_rate = Trainer(USERS, x, SIGNAL, unbroken.training).run(Checkpoints(), id)
    np.testing.assert_allclose(given_rate.train_loss, expected.train_loss, rtol=0.05)


@given(
    st.lists(st.floats(0.01, 3) | st.just(math.inf), min_size=60, max_size=60), st.integers(2, 50)
)
def test_the_choice_is_the_same_however_many_pilots_run_at_once(losses, at_once):
    def loss_at(rate):
        return losses[round(-2 * math.log10(rate)) + 6]

    one, many = (
        rates.choose(1.0, 1.0, lambda tried, n=n: [loss_at(rate) for rate in tried[:n]])
        for n in (1, at_once)
    )
    assert one == many
    assert loss_at(one.rate) <= loss_at(1.0)
