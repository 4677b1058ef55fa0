"""Trials against the same training written out by hand."""

import math

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import chisquare

import bvdjax
from bvdjax.models.cost import Cost
from bvdjax.training import placement
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws, subsets
from bvdjax.training.settings import Training
from bvdjax.training.shuffling import shuffled
from bvdjax.training.state import as_key
from bvdjax.training.trainer import Trainer

X = np.random.default_rng(0).normal(size=(40, 5)).astype("f")
Y = np.arange(40) % 3
MODEL = bvdjax.MLP(width=6, outputs=3, parameterization="mean_field")
BASE = Training(
    loss="cross_entropy",
    trials=3,
    epochs=9,
    learning_rate=0.3,
    warmup=3,
    decay_every=2,
    corruption=0.2,
    subsample=0.9,
)
SHUFFLED = jax.jit(shuffled, static_argnums=1)


def run(trainer, layout=None):
    if layout:
        trainer.layout = placement.Layout(*layout)
    return trainer.run(Checkpoints(), lambda report: None)


def alone(trainer, trial):
    """One trial by the paper's recipe, in NumPy: each epoch's (loss, epoch, weights)."""
    t, draws = trainer.training, trainer.draws
    rows = draws.rows(trial)
    x, y = X[rows].astype(float), np.eye(3)[draws.labels(trial)[rows, 0, 0]]
    start = MODEL.init(as_key(draws.key("init", trial)), X)["params"]
    w, velocity = [np.asarray(start[name], float) for name in ("units", "output")], [0, 0]
    full, batches = t.batch_size >= len(rows), math.ceil(len(rows) / t.batch_size)
    steps, step, epochs = t.steps or t.epochs * batches, 0, []
    for epoch in range(math.ceil(steps / batches) + full):
        key = jax.random.fold_in(as_key(draws.key("order", trial)), epoch)
        order, losses, before = np.asarray(SHUFFLED(key, len(rows))), [], w
        for first in range(0, len(rows), t.batch_size)[: steps + full - step]:
            scheduled = math.floor((step + 0.5) * t.epochs / steps)
            rate = t.learning_rate * min((scheduled + 1) / t.warmup, 1)
            rate *= 0.99 ** (max(scheduled - t.warmup, 0) // t.decay_every)
            batch = order[first : first + t.batch_size]
            hidden = np.maximum(x[batch] @ w[0], 0)
            log_p = log_softmax(hidden @ w[1] / 6, 1)
            losses += list(-(y[batch] * log_p).sum(1))
            dz = (np.exp(log_p) - y[batch]) / len(batch) / 6
            grads = x[batch].T @ (dz @ w[1].T * (hidden > 0)), hidden.T @ dz
            velocity = [
                t.momentum * v + 6 * g + t.weight_decay * a for v, g, a in zip(velocity, grads, w)
            ]
            w, step = [a - rate * v for a, v in zip(w, velocity)], step + 1
        epochs.append((np.mean(losses), epoch + (not full), before if full else w))
    return epochs


def assert_kept(outcome, trial, loss, epoch, weights):
    assert outcome.epoch[trial] == epoch
    assert outcome.train_loss[trial] == pytest.approx(loss, rel=1e-3)
    for name, expected in zip(("units", "output"), weights):
        np.testing.assert_allclose(outcome.variables["params"][name][trial], expected, atol=3e-3)


@pytest.mark.parametrize(
    ("settings", "layout", "masked"),
    [
        ({"batch_size": 16}, (3, 16, 1), False),  # with a short last batch
        ({"batch_size": 16, "weight_decay": 0.1, "momentum": 0.5}, (3, 16, 1), False),
        ({"batch_size": 99}, (3, 40, 1), True),
        ({"batch_size": 99, "steps": 4}, (3, 40, 1), True),
        ({"batch_size": 99, "sampling": "bootstrap", "learning_rate": 4.0}, (3, 40, 1), True),
        ({"batch_size": 99, "subsample": 0.3, "share": ()}, (2, 5, 2), False),  # nothing divides
    ],
)
def test_a_trial_equals_that_trial_trained_alone(settings, layout, masked):
    trainer = Trainer(MODEL, X, Y, BASE.replace(**settings))
    assert trainer.masked == masked
    outcome = run(trainer, layout)
    for trial in range(3):
        assert_kept(outcome, trial, *min(alone(trainer, trial), key=lambda epoch: epoch[0]))
    if "learning_rate" in settings:
        assert outcome.epoch.min() < 9  # so the rule had a choice to make


@pytest.mark.parametrize("steps", [1, 7, 8, 9, 50])  # three batches an epoch, the last one short
def test_steps_gives_exactly_that_many_updates_under_a_stretched_schedule(steps):
    trainer = Trainer(MODEL, X, Y, BASE.replace(batch_size=16, steps=steps, keep="last"))
    assert trainer.updates == steps
    assert_kept(run(trainer, (3, 16, 1)), 1, *alone(trainer, 1)[-1])


@pytest.mark.slow
@pytest.mark.parametrize("parameterization", ["standard", "mean_field", "maximal_update"])
@pytest.mark.parametrize("width", [2, 50])
def test_weight_decay_takes_the_same_share_at_any_width(parameterization, width):
    model = bvdjax.MLP(width=width, outputs=3, inner=(4,), parameterization=parameterization)
    training = Training(
        loss="cross_entropy", trials=1, epochs=1, learning_rate=0.1, weight_decay=0.5, record=(0, 1)
    )
    recorded = run(Trainer(model, 0 * X, Y, training)).recorded  # inputs of 0 give no gradient
    for ((before, after),) in jax.tree.leaves(recorded):
        np.testing.assert_allclose(after, 0.95 * before, rtol=1e-5)


@pytest.mark.slow
def test_recorded_epochs_equal_shorter_runs_and_x64_changes_nothing():
    training = BASE.replace(trials=1, keep="last", decay_every=0, subsample=0.5)
    long = run(Trainer(MODEL, X, Y, training.replace(epochs=5, record=[0, 2, 5])))
    with jax.enable_x64(True):
        short = run(Trainer(MODEL, X.astype(float), Y, training.replace(epochs=2)))
    for name, recorded in long.recorded["params"].items():
        np.testing.assert_allclose(recorded[:, 1], short.variables["params"][name], atol=1e-6)
        np.testing.assert_array_equal(recorded[:, 2], long.variables["params"][name])


def test_a_rate_that_the_user_gave_stays_and_diverged_trials_keep_their_best_weights():
    training = Training(loss="squared_error", trials=2, epochs=30, learning_rate=50.0, record=[30])
    trainer = Trainer(bvdjax.MLP(width=6, outputs=1), X, Y, training)
    outcome = run(trainer)
    assert trainer.training.learning_rate == 50
    assert outcome.diverged.all()
    assert all(np.isfinite(a).all() for a in jax.tree.leaves((outcome.variables, outcome.recorded)))


@pytest.mark.slow
def test_a_lucky_first_batch_is_no_sign_of_divergence():
    y = 50.0 * (np.arange(40) == 0)
    training = Training(
        loss="squared_error", trials=4, epochs=2, batch_size=4, learning_rate=1e-6, subsample=1
    )
    trainer = Trainer(bvdjax.MLP(width=2, outputs=1), X, y, training)
    assert not run(trainer).diverged.any()
    assert trainer.draws.constant_loss == pytest.approx(y.var())


def test_reports_give_the_share_the_epoch_and_its_loss():
    trainer, reports = Trainer(MODEL, X, Y, BASE.replace(batch_size=16)), []
    trainer.layout = placement.Layout(3, 16, 1)
    trainer.run(Checkpoints(), reports.append)
    assert (reports[0].share, reports[-1].share, reports[-1].epoch) == (0, 1, 9)
    for report in reports[1:]:
        expected = np.mean([alone(trainer, trial)[report.epoch - 1][0] for trial in range(3)])
        assert report.train_loss == pytest.approx(expected, rel=1e-3)


def on_a_device_that_holds(monkeypatch, trials, error):
    """Make every larger chunk fail as XLA does. Returns the sizes of the chunks that are tried."""
    put, sizes = jax.device_put, []

    def small_device(tree, *arguments, **options):
        if isinstance(tree, tuple) and hasattr(tree[0], "outcome"):
            sizes.append(len(tree[0].outcome.epoch))
            if sizes[-1] > trials:
                raise error("RESOURCE_EXHAUSTED: Out of memory")
        return put(tree, *arguments, **options)

    monkeypatch.setattr(jax, "device_put", small_device)
    return sizes


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_shrinks_the_chunks(monkeypatch, error):
    on_a_device_that_holds(monkeypatch, 1, error)
    trainer = Trainer(MODEL, X, Y, BASE.replace(batch_size=99, subsample=0.3))
    outcome = run(trainer, (2, 5, 1))
    assert trainer.layout.chunk == 1
    assert_kept(outcome, 2, *min(alone(trainer, 2), key=lambda epoch: epoch[0]))


def test_running_out_of_memory_for_good_is_explained(monkeypatch):
    on_a_device_that_holds(monkeypatch, 0, MemoryError)
    with pytest.raises(ValueError, match=r"ran out of memory.*batch_size="):
        run(Trainer(MODEL, X, Y, BASE.replace(batch_size=99, subsample=0.3)), (1, 1, 1))


@given(trials=st.integers(1, 200), room=st.integers(1, 64))
def test_chunks_fit_and_are_not_needlessly_small(trials, room):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement.devices, "on_cpu", lambda: False)
        patch.setattr(placement.devices, "free_memory", lambda: (room + 0.5) * 4004 / 0.8)
        options = {"state": 1000, "data": 0, "rows": 1, "rowwise": False, "masked": False}
        chunk = placement.layout(Cost(1, 1, 1), trials=trials, **options).chunk
    assert min(room, trials) / 2 <= chunk <= min(room, trials)
    assert trials != 50 or room != 7 or chunk == 5


def test_no_chunk_is_padded(monkeypatch):
    sizes = on_a_device_that_holds(monkeypatch, 99, MemoryError)
    trainer = Trainer(MODEL, X, Y, BASE.replace(trials=5, batch_size=99, subsample=0.3))
    trainer.layout = placement.Layout(2, 5, 1)
    trainer.run(Checkpoints(), id)
    assert sizes == [2, 2, 1]


@given(
    seed=st.integers(0, 99),
    share=st.floats(0, 1),
    sampling=st.sampled_from(["halves", "subsample", "bootstrap", "disjoint"]),
)
def test_draws(seed, share, sampling):
    training = BASE.replace(seed=seed, corruption=share, sampling=sampling, subsample=0.3)
    draws = Draws(training, Y.reshape(40, 1, 1), np.ones((40, 1)), 3)
    assert (draws.labels(0).ravel() != Y).sum() == round(share * 40)
    np.testing.assert_array_equal(draws.labels(0), draws.labels(2))
    rows = np.array([draws.rows(trial) for trial in range(3)])
    assert rows.shape == (3, 12)
    assert sampling == "bootstrap" or len(set(rows[0])) == 12
    assert sampling != "disjoint" or len(np.unique(rows)) == 36
    assert draws.pairs == (sampling == "halves")
    fewer = subsets(40, 2, subsample=0.3, sampling=sampling, seed=seed)
    np.testing.assert_array_equal(fewer, rows[:2])


@given(rows=st.integers(40, 99), trials=st.integers(3, 9))
def test_halves_are_complementary_and_differ_from_pair_to_pair(rows, trials):
    drawn = subsets(rows, trials)
    assert drawn.shape == (trials, rows // 2)
    for first, second in zip(drawn[::2], drawn[1::2]):
        assert len({*first, *second}) == rows - rows % 2
    assert len(np.unique(drawn, axis=0)) == trials


@pytest.mark.parametrize(
    ("sampling", "rows"),
    [
        ("subsample", [1, 3, 4, 5, 11]),
        ("bootstrap", [2, 6, 9, 16, 18]),
        ("disjoint", [3, 14, 15, 17, 18]),
    ],
)
def test_draws_are_those_of_the_first_release(sampling, rows):
    assert subsets(20, 3, subsample=0.25, sampling=sampling, seed=7)[2].tolist() == rows


@pytest.mark.parametrize(
    ("changes", "grid", "pairs"),
    [
        ({}, None, True),
        ({}, {"data": 4}, True),
        ({}, {"init": 2, "data": 2}, False),  # disjoint, but blind to the initialisation
        ({}, {"data": 2, "init": 2}, False),
        ({"share": ("data",)}, None, False),
        ({"trials": 1}, None, False),
    ],
)
def test_pairs_only_where_they_hold_all_the_variance(changes, grid, pairs):
    training = Training(loss="cross_entropy", **changes)
    assert Draws(training, Y.reshape(40, 1, 1), np.ones((40, 1)), 3, grid).pairs == pairs


@pytest.mark.parametrize(
    ("given_settings", "settled"),
    [
        ({}, ("halves", 0.5)),
        ({"subsample": 0.1}, ("halves", 0.1)),
        ({"subsample": 0.6}, ("subsample", 0.6)),
        ({"sampling": "bootstrap"}, ("bootstrap", 0.9)),
    ],
)
def test_sampling_and_subsample_settle_each_other(given_settings, settled):
    training = Training(**given_settings).settled()
    assert (training.sampling, training.subsample) == settled


def test_the_shuffle_is_uniform():
    keys = jax.random.split(jax.random.key(0), 6000)
    orders = jax.jit(jax.vmap(lambda key: shuffled(key, 5)))(keys)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == math.factorial(5)
    assert chisquare(counts).pvalue > 1e-3
    long = np.asarray(SHUFFLED(keys[0], 54000))
    np.testing.assert_array_equal(np.sort(long), np.arange(54000))
    assert abs(np.corrcoef(long[1:], long[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"loss": None}, "loss is None"),
        ({"trials": 0}, "at least 1"),
        ({"subsample": 0.001}, "leaves none"),
        ({"sampling": "disjoint"}, "do not fit"),
        ({"sampling": "halves", "subsample": 0.6}, "cannot each have"),
        ({"steps": 3, "record": [4]}, "end in epoch 3"),
        ({"patience": 2, "keep": "last"}, "Leave out keep"),
        ({"y": Y + 1}, "label 3"),
        ({"y": Y[:-1]}, "y has shape"),
        ({"x": X * np.nan}, "x holds nan"),
        ({"label_noise": 1}, "needs squared_error"),
        ({"y": X[:, :3], "loss": "squared_error", "corruption": 0.1}, "needs class labels"),
        ({"optimizer": optax.adam(1e-3), "weight_decay": 0.1}, "weight_decay"),
        ({"optimizer": optax.adam}, "optax optimiser"),
        ({"model": bvdjax.MLP(width=10**11, outputs=3)}, "GB free"),
    ],
)
def test_bad_input_is_refused_before_training(changes, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.train(**{"model": MODEL, "x": X, "y": Y, "loss": "cross_entropy"} | changes)
