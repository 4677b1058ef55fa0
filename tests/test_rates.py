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
        (30 * X, SIGNAL, "squared_error"),
    ],
)
def test_every_trial_learns_on_any_scale(model, x, y, loss):
    trainer = trainer_of(model, x, y, loss)
    outcome = trainer.run(Checkpoints(), id)
    assert not outcome.diverged.any()
    assert outcome.train_loss.max() < 0.25 * trainer.draws.constant_loss


def test_small_targets_get_a_higher_rate_even_if_the_guess_learns():
    def pilot(tried, max_step):
        return [1e-5 / rate if rate < 2 else math.inf for rate in tried]

    guess = rates.Choice(0.1, 0.0)
    assert rates.choose_rate(guess, 1e-3, pilot).rate == 1
    assert rates.choose_rate(guess, 1.0, pilot).rate == 0.1


def test_counts_in_the_hundreds_with_outlying_inputs_are_learnt():
    """Without clipping, every rate either diverges on the outliers or is too slow."""
    x = np.random.default_rng(1).standard_t(2, size=X.shape).astype("f")
    counts = np.random.default_rng(2).poisson(300 * np.exp(np.clip(0.5 * x[:, 0], -1, 1)))
    trainer = trainer_of(USERS, x, counts, "poisson")
    outcome = trainer.run(Checkpoints(), id)
    assert not outcome.diverged.any()
    assert outcome.train_loss.max() < 0.25 * trainer.draws.constant_loss


def test_max_step_bounds_a_step():
    training = Training(
        loss="squared_error", trials=1, steps=1, batch_size=999, learning_rate=1.0, max_step=0.02
    )
    trainer = Trainer(USERS, X, 1e12 * SIGNAL, training.replace(record=[0, 1]))
    recorded = jax.tree.leaves(trainer.run(Checkpoints(), id).recorded)
    before, after = np.concatenate([leaf.reshape(2, -1) for leaf in recorded], 1)
    assert np.linalg.norm(after - before) == pytest.approx(0.02 * np.linalg.norm(before), rel=1e-4)


def test_a_guess_that_trains_is_kept():
    trainer = trainer_of(USERS, X, SIGNAL, "squared_error")
    trainer.run(Checkpoints(), id)
    assert (trainer.training.learning_rate, trainer.training.max_step) == (0.01, None)


@pytest.mark.slow
def test_backing_off_survives_chunking_and_a_resume(tmp_path):
    """The first trial, which is the pilot, lacks a row on which the second one diverges."""
    x = X.copy()
    x[bvdjax.subsets(400, 2)[1, 0]] *= 60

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
    assert broken.training == together.training == unbroken.training
    assert unbroken.training.max_step
    given_rate = Trainer(USERS, x, SIGNAL, unbroken.training).run(Checkpoints(), id)
    np.testing.assert_allclose(given_rate.train_loss, expected.train_loss, rtol=0.05)


@given(
    st.lists(st.floats(0.01, 3) | st.just(math.inf), min_size=60, max_size=60), st.integers(2, 50)
)
def test_the_choice_is_the_same_however_many_pilots_run_at_once(losses, at_once):
    def loss_at(rate):
        return losses[round(-2 * math.log10(rate)) + 8]

    one, many = (
        rates.choose_rate(
            rates.Choice(1.0, 0.0), 1.0, lambda tried, _, n=n: [loss_at(rate) for rate in tried[:n]]
        )
        for n in (1, at_once)
    )
    assert one == many
    assert loss_at(one.rate) <= loss_at(1.0)


def test_a_sweep_learns_tiny_and_distant_targets_as_well_as_ordinary_ones():
    y = SIGNAL + 0.2 * np.random.default_rng(1).normal(size=len(X))

    def risk(scale, offset):
        targets = scale * y + offset
        data = X[:300], targets[:300], X[300:], targets[300:]
        run = bvdjax.sweep(data=data, loss="squared_error", widths=[16], trials=2, progress=False)
        trials = run.trials(width=16)  # read back from the disk
        errors = np.square(trials.predict(X[300:])[..., 0] - targets[300:])
        assert run.tables["results"].risk[0] == pytest.approx(errors.mean(), rel=0.01)
        return errors.mean() / scale**2

    assert max(risk(1e-3, 0), risk(1, 1e4)) < 1.5 * risk(1, 0) < 0.2 * y.var()
