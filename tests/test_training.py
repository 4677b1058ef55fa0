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
from bvdjax.training import placement, schedule
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.loop import as_key
from bvdjax.training.settings import Training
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
)
SHUFFLED = jax.jit(schedule.shuffled, static_argnums=1)


def run(trainer):
    return trainer.run(Checkpoints(), lambda share: None)


def alone(trainer, trial):
    """One trial by the paper's recipe, in NumPy with hand-derived gradients."""
    t, draws = trainer.loop.training, trainer.draws
    rows = draws.rows(trial)
    x, y = X[rows].astype(float), np.eye(3)[draws.labels(trial)[rows, 0, 0]]
    start = MODEL.init(as_key(draws.key("init", trial)), X)["params"]
    w, velocity = [np.asarray(start[name], float) for name in ("units", "output")], [0, 0]
    full, candidates = t.batch_size >= len(rows), []
    for epoch in range(t.epochs + full):
        rate = 6 * t.learning_rate * min((epoch + 1) / t.warmup, 1)
        rate *= 0.99 ** (max(epoch - t.warmup, 0) // t.decay_every)
        key = jax.random.fold_in(as_key(draws.key("order", trial)), epoch)
        order, total, before = np.asarray(SHUFFLED(key, len(rows))), 0, w
        for first in range(0, len(rows), t.batch_size):
            batch = order[first : first + t.batch_size]
            hidden = np.maximum(x[batch] @ w[0], 0)
            log_p = log_softmax(hidden @ w[1] / 6, 1)
            total -= (y[batch] * log_p).sum() / len(rows)
            dz = (np.exp(log_p) - y[batch]) / len(batch) / 6
            grads = x[batch].T @ (dz @ w[1].T * (hidden > 0)), hidden.T @ dz
            velocity = [0.9 * v + g for v, g in zip(velocity, grads)]
            w = [a - rate * v for a, v in zip(w, velocity)]
        candidates.append((total, epoch + (not full), before if full else w))
    return min(candidates, key=lambda candidate: candidate[0])


@pytest.mark.parametrize(
    ("settings", "layout", "masked"),
    [
        ({"batch_size": 16}, (3, 16, 1), False),  # with a short last batch
        ({"batch_size": 16, "share": ()}, (2, 5, 2), False),  # chunks and pieces that do not divide
        ({"batch_size": 99}, (3, 40, 1), True),
        ({"batch_size": 99, "sampling": "bootstrap", "learning_rate": 4.0}, (2, 7, 1), True),
        ({"batch_size": 99, "subsample": 0.3, "sampling": "disjoint"}, (1, 12, 2), False),
    ],
)
def test_a_vmapped_trial_equals_that_trial_trained_alone(settings, layout, masked):
    trainer = Trainer(MODEL, X, Y, BASE.replace(**settings))
    trainer.layout = placement.Layout(*layout)
    assert trainer.masked == masked
    outcome = run(trainer)
    for trial in range(3):
        loss, epoch, weights = alone(trainer, trial)
        assert outcome.epoch[trial] == epoch
        assert outcome.train_loss[trial] == pytest.approx(loss, rel=1e-3)
        for name, expected in zip(("units", "output"), weights):
            np.testing.assert_allclose(
                outcome.variables["params"][name][trial], expected, atol=3e-3
            )
    if "learning_rate" in settings:
        assert outcome.epoch.min() < 9  # so the rule had a choice to make


def test_recorded_epochs_equal_shorter_runs_and_x64_changes_nothing():
    settings = {"loss": "cross_entropy", "trials": 2, "keep": "last", "progress": False}
    long = bvdjax.train(MODEL, X, Y, epochs=5, record=[0, 2, 5], **settings)
    with jax.enable_x64(True):
        short = bvdjax.train(MODEL, X.astype(float), Y, epochs=2, **settings)
        predictions = short.predict(X)
    np.testing.assert_allclose(long.predict(X, epoch=2), predictions, atol=1e-6)
    history = long.history(X, Y).set_index("epoch")
    assert history.variance[0] == pytest.approx(0, abs=1e-12)  # one initialisation
    assert history.risk[5] == long.decompose(X, Y).risk


def test_diverged_trials_are_counted_and_keep_their_best_weights():
    model = bvdjax.MLP(width=6, outputs=1)
    with pytest.warns(match="3 of 3 trials diverged"):
        trials = bvdjax.train(
            model,
            X,
            Y,
            loss="squared_error",
            trials=3,
            epochs=30,
            learning_rate=50.0,
            record=[30],
            progress=False,
        )
    assert trials.diverged.all()
    assert np.isfinite(trials.predict(X)).all()
    assert np.isfinite(trials.history(X, Y).risk).all()


def test_a_lucky_first_batch_is_no_sign_of_divergence():
    y = 50.0 * (np.arange(40) == 0)
    with pytest.warns(match="no better than a constant"):
        trials = bvdjax.train(
            bvdjax.MLP(width=2, outputs=1), X, y, loss="squared_error", trials=4, epochs=2,
            batch_size=4, learning_rate=1e-6, subsample=1, progress=False,
        )  # fmt: skip
    assert not trials.diverged.any()
    assert trials._draws.constant_loss == pytest.approx(y.var())


def test_units_that_overflow_do_not_cost_the_risk():
    kernel = np.array([[800.0], [-800.0]])  # the two units cancel
    model = bvdjax.from_function(lambda w, x: x @ w, lambda w, x: (x, w))
    with pytest.warns(match="not finite"):
        result = bvdjax.decompose_model(
            model, [kernel] * 2, np.ones((3, 2)), np.zeros(3), "poisson"
        )
    assert (result.risk, result.diversity) == (1, np.inf)


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_shrinks_the_chunks(monkeypatch, error):
    trainer = Trainer(MODEL, X, Y, BASE)
    trainer.layout, compile_it = placement.Layout(3, 40, 1), trainer.compile

    def small_device():
        if trainer.layout.chunk > 1:
            raise error("RESOURCE_EXHAUSTED: Out of memory")
        return compile_it()

    monkeypatch.setattr(trainer, "compile", small_device)
    expected = [alone(trainer, trial)[0] for trial in range(3)]
    np.testing.assert_allclose(run(trainer).train_loss, expected, rtol=1e-3)


@pytest.mark.parametrize(("name", "shape"), [("cifar10", (32, 32, 3)), ("mnist", (28, 28, 1))])
def test_the_widest_networks_fit_a_16_gb_accelerator(monkeypatch, name, shape):
    """In float32 on the portable path, by XLA's own account of the program's memory."""
    from bvdjax import devices
    from bvdjax.sweeps.sweep import network

    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "free_memory", lambda: 12e9)  # JAX claims three quarters
    recipe, rows = bvdjax.preset(name, loss="cross_entropy"), 50000 if name == "cifar10" else 60000
    x = np.broadcast_to(np.float32(0), (rows, *shape))
    trainer = Trainer(network(recipe, 10, recipe.widths[-1]), x, np.arange(rows) % 10, recipe)
    memory = trainer.compile().memory_analysis()
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert 1e9 < used < 12e9


@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs(), optax.noisy_sgd(0.1, key=0), optax.MultiSteps(optax.sgd(1.0), 2)]
)
def test_optimisers_that_need_the_loss_or_hold_keys(optimizer):
    trials = bvdjax.train(
        MODEL, X, Y, loss="cross_entropy", optimizer=optimizer, trials=2, epochs=5, progress=False
    )
    assert (trials.kept_epoch > 0).all()


def test_a_grid_splits_variance_by_source():
    trials = bvdjax.train(
        MODEL, X, np.eye(3)[Y], loss="squared_error", epochs=5, progress=False,
        grid={"data": 2, "init": 3, "order": 2},
    )  # fmt: skip
    variances = trials.split_by_source(X, np.eye(3)[Y], symmetric=True).variances
    assert variances["init"] > 1e-3
    assert all(abs(v) < 1e-12 for name, v in variances.items() if "order" in name)  # a full batch
    np.testing.assert_array_equal(trials.rows(0), trials.rows(5))
    assert set(trials.rows(0)) != set(trials.rows(6))


@given(
    seed=st.integers(0, 99),
    share=st.floats(0, 1),
    sampling=st.sampled_from(["subsample", "bootstrap", "disjoint"]),
)
def test_draws(seed, share, sampling):
    training = BASE.replace(seed=seed, corruption=share, sampling=sampling, subsample=0.3)
    draws = Draws(training, Y.reshape(40, 1, 1), np.ones((40, 1)), 3)
    assert (draws.labels(0).ravel() != Y).sum() == round(share * 40)
    np.testing.assert_array_equal(draws.labels(0), draws.labels(2))
    subsets = [draws.rows(trial) for trial in range(3)]
    assert [len(rows) for rows in subsets] == [12] * 3
    assert sampling == "bootstrap" or len(set(subsets[0])) == 12
    assert sampling != "disjoint" or len(np.unique(subsets)) == 36
    more = Draws(training.replace(trials=2), draws.y, draws.weights, 3)
    np.testing.assert_array_equal(more.rows(1), subsets[1])


def test_the_shuffle_is_uniform():
    keys = jax.random.split(jax.random.key(0), 6000)
    _, counts = np.unique(
        jax.vmap(lambda k: schedule.shuffled(k, 5))(keys), axis=0, return_counts=True
    )
    assert len(counts) == math.factorial(5)
    assert chisquare(counts).pvalue > 1e-3
    long = np.asarray(schedule.shuffled(keys[0], 54000))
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
        ({"y": Y + 1}, "label 3"),
        ({"y": Y[:-1]}, "y has shape"),
        ({"x": X * np.nan}, "x holds nan"),
        ({"label_noise": 1}, "needs squared_error"),
        ({"y": X[:, :3], "loss": "squared_error", "corruption": 0.1}, "needs class labels"),
        ({"optimizer": optax.adam(1e-3), "learning_rate": 1.0}, "no effect"),
        ({"optimizer": optax.adam}, "optax optimiser"),
        ({"model": len}, "Pass a Flax module"),
        ({"model": bvdjax.MLP(width=10**11, outputs=3)}, "GB free"),
    ],
)
def test_bad_input_is_refused_before_training(changes, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.train(**{"model": MODEL, "x": X, "y": Y, "loss": "cross_entropy"} | changes)
