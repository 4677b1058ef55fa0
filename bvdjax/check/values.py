"""Small problems, solved on the device and by hand. Each function returns the relative error."""

import warnings
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bvdjax.check import by_hand
from bvdjax.estimators.decompose import decompose
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.terms import terms
from bvdjax.models import pooling
from bvdjax.models.networks import CNN, MLP
from bvdjax.trials.train import Trials, train

TRIALS, ROWS, CLASSES = 3, 60, 4
STEPS, RATE, MOMENTUM = 4, 0.05, 0.9
CNN_LAYERS = ("inner_0", "units", "output")
TERMS = ("risk", "bias", "variance", "diversity")


def relative_error(actual: np.ndarray | jax.Array, expected: np.ndarray) -> float:
    """The norm of the difference, as a share of the expected norm. NaN counts as infinite."""
    error = np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
    return float(error) if np.isfinite(error) else np.inf


def mlp_training(dtype: DTypeLike) -> float:
    """The built-in MLP in full batches, on one input matrix that the trials share."""
    model = MLP(width=70, outputs=CLASSES, dtype=dtype)
    return _training_error(model, ("units", "output"), by_hand.mlp_gradients, (33,), subsample=0.9)


def cnn_training(dtype: DTypeLike) -> float:
    """The built-in CNN, each trial on rows of its own. On Hopper, bfloat16 takes the kernel."""
    model = CNN(width=20, outputs=CLASSES, dtype=dtype)
    return _training_error(model, CNN_LAYERS, by_hand.cnn_gradients, (12, 11, 3), subsample=0.5)


class OwnCNN(nn.Module):
    """The built-in CNN as a user would write it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for name, filters in ("inner_0", 16), ("units", 20):
            x = nn.relu(nn.Conv(filters, (3, 3), padding="VALID", use_bias=False, name=name)(x))
        return nn.Dense(CLASSES, use_bias=False, name="output")(x.mean(axis=(1, 2)))


def own_model_training() -> float:
    """A Flax model with convolutions, at JAX's default precision."""
    return _training_error(OwnCNN(), CNN_LAYERS, by_hand.cnn_gradients, (12, 11, 3), subsample=0.5)


def _examples(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = np.arange(ROWS) % CLASSES
    x = rng.normal(size=(ROWS, *shape)) + rng.normal(size=(CLASSES, *shape))[labels]
    return x.astype(np.float32), labels


def _train(model: nn.Module, x: np.ndarray, y: np.ndarray, rate: float, subsample: float) -> Trials:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no better than a constant")  # as after so few steps
        return train(
            model,
            x,
            y,
            loss="cross_entropy",
            trials=TRIALS,
            epochs=STEPS,
            batch_size=ROWS,
            learning_rate=rate,
            momentum=MOMENTUM,
            sampling="subsample",
            subsample=subsample,
            keep="last",
            progress=False,
        )


def _training_error(
    model: nn.Module,
    layers: tuple[str, ...],
    gradients: Callable[[by_hand.Weights, np.ndarray, np.ndarray], by_hand.Weights],
    shape: tuple[int, ...],
    subsample: float,
) -> float:
    """The largest error, over trials and layers, in how far a few steps of SGD move the weights."""

    def matrices(trials: Trials, trial: int) -> by_hand.Weights:
        arrays = (jax.tree.leaves(trials.variables["params"][name])[0][trial] for name in layers)
        return [np.asarray(array, np.float64).reshape(-1, array.shape[-1]) for array in arrays]

    x, labels = _examples(shape)
    untrained = _train(model, x, labels, 1e-30, subsample)  # a rate too small to move a weight
    trained = _train(model, x, labels, RATE, subsample)
    errors = []
    for trial in range(TRIALS):
        rows, start = trained.rows(trial), matrices(untrained, trial)
        weights, velocities = start, [np.zeros_like(matrix) for matrix in start]
        for _ in range(STEPS):
            slopes = gradients(weights, x[rows].astype(np.float64), labels[rows])
            velocities = [
                MOMENTUM * velocity + slope for velocity, slope in zip(velocities, slopes)
            ]
            weights = [matrix - RATE * velocity for matrix, velocity in zip(weights, velocities)]
        for first, actual, expected in zip(start, matrices(trained, trial), weights):
            errors.append(relative_error(actual - first, expected - first))
    return max(errors)


def trained_network_terms() -> float:
    """The whole way from a trained MLP's weights to its terms."""
    x, labels = _examples((33,))
    trials = _train(MLP(width=70, outputs=CLASSES), x, labels, RATE, subsample=0.9)
    params = trials.variables["params"]
    hidden = np.maximum(x.astype(np.float64) @ np.asarray(params["units"]), 0)
    members = by_hand.unit_predictions(hidden, np.asarray(params["output"]))
    expected = by_hand.terms(members, np.eye(CLASSES)[labels], "cross_entropy")
    return _terms_error(trials.decompose(x, labels), expected)


def estimator_error(loss: str) -> float:
    """`decompose`, in float64, from a last layer and from an array."""
    readout, members, targets = _ensemble()
    expected = by_hand.terms(members, targets, loss)
    return max(_terms_error(decompose(z, targets, loss), expected) for z in (readout, members))


def traced_estimator_error() -> float:
    """`terms` under `jit`, in float32, which is how a TPU computes it too."""
    readout, members, targets = _ensemble()
    result = jax.jit(lambda z: terms(z, targets, loss="cross_entropy"))(readout)
    return _terms_error(result, by_hand.terms(members, targets, "cross_entropy"))


def _ensemble() -> tuple[Readout, np.ndarray, np.ndarray]:
    """A last layer, its units' predictions, and one-hot targets, which suit every loss."""
    rng, trials, examples, members = np.random.default_rng(0), 5, 301, 37
    hidden = rng.normal(size=(trials, examples, members)).clip(0)
    kernel = rng.normal(size=(trials, members, CLASSES)) / members
    targets = np.eye(CLASSES)[rng.integers(CLASSES, size=examples)]
    return Readout(hidden, kernel), by_hand.unit_predictions(hidden, kernel), targets


def _terms_error(result: object, expected: np.ndarray) -> float:
    return max(relative_error(getattr(result, name), value) for name, value in zip(TERMS, expected))


def kernel_error(images: int, positions: int, units: int) -> float:
    """The Hopper kernel's value and both of its gradients."""
    rng = np.random.default_rng(0)
    # Numbers that bfloat16 holds exactly, so that both sides switch the same ReLUs off.
    windows = rng.normal(size=(images, positions, 144)).clip(0).astype(jnp.bfloat16)
    weights = rng.normal(size=(144, units)).astype(jnp.bfloat16).astype(np.float32)
    d_pooled = rng.normal(size=(images, units)).astype(np.float32)

    @jax.jit
    def on_device(windows: jax.Array, weights: jax.Array) -> list[jax.Array]:
        pooled, pull_back = jax.vjp(pooling.fused, windows, weights)
        return [pooled, *pull_back(d_pooled)]

    exact = windows.astype(np.float64), weights.astype(np.float64)
    expected = by_hand.pooled_relu(*exact), *by_hand.pooled_relu_gradients(*exact, d_pooled)
    return max(map(relative_error, on_device(windows, weights), expected))
