"""The right answers, by the textbook formulas in float64 NumPy. Uses neither JAX nor bvdjax."""

from collections.abc import Callable

import numpy as np
from scipy.special import kl_div, softmax

type Weights = list[np.ndarray]  # a network's matrices, first layer first
OFFSETS = [(down, right) for down in range(3) for right in range(3)]

# For each loss: the mean that a prediction stands for, and the divergence between two means.
LOSSES: dict[str, tuple[Callable[..., np.ndarray], Callable[..., np.ndarray]]] = {
    "squared_error": (lambda z: z, lambda p, q: (p - q) ** 2),
    "cross_entropy": (lambda z: softmax(z, axis=-1), kl_div),
    "poisson": (np.exp, kl_div),
}


def terms(members: np.ndarray, targets: np.ndarray, loss: str) -> np.ndarray:
    """Risk, bias, variance and diversity of `[trial, member, example, output]` (Theorem 1).

    `targets` is `[example, output]`, and one-hot for classes.
    """
    to_mean, divergence = LOSSES[loss]
    members = members.astype(np.float64)
    each = to_mean(members)
    centroids = to_mean(members.mean(axis=0, keepdims=True))
    combiners = to_mean(members.mean(axis=1, keepdims=True))
    pairs = (targets, combiners), (targets, centroids), (centroids, each), (combiners, each)
    return np.array([divergence(p, q).sum(axis=-1).mean() for p, q in pairs])


def unit_predictions(hidden: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """`[trial, member, example, output]` from a last layer's inputs and weights."""
    return hidden.shape[-1] * np.einsum("tnm,tmc->tmnc", hidden, kernel, dtype=np.float64)


def mlp_gradients(weights: Weights, x: np.ndarray, labels: np.ndarray) -> Weights:
    """The cross-entropy's gradient for one hidden layer of ReLUs."""
    first, last = weights
    hidden = np.maximum(x @ first, 0)
    d_logits = _logit_gradient(hidden @ last, labels)
    return [x.T @ (d_logits @ last.T * (hidden > 0)), hidden.T @ d_logits]


def cnn_gradients(weights: Weights, images: np.ndarray, labels: np.ndarray) -> Weights:
    """The cross-entropy's gradient for two 3 x 3 convolutions, a mean pool and a dense layer."""
    first, second, last = weights
    image_windows = _windows(images)
    features = np.maximum(image_windows @ first, 0)
    windows = _windows(features)
    count, height, width, _ = windows.shape
    windows = windows.reshape(count, height * width, -1)
    hidden = pooled_relu(windows, second)
    d_logits = _logit_gradient(hidden @ last, labels)
    d_windows, d_second = pooled_relu_gradients(windows, second, d_logits @ last.T)
    d_windows = d_windows.reshape(count, height, width, len(OFFSETS), -1)
    d_features = np.zeros_like(features)
    for index, (down, right) in enumerate(OFFSETS):
        d_features[:, down : down + height, right : right + width] += d_windows[:, :, :, index]
    d_first = np.einsum("nhwd,nhwf->df", image_windows, d_features * (features > 0))
    return [d_first, d_second, hidden.T @ d_logits]


def pooled_relu(windows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[image, unit]`, from `windows[image, position, depth]` and `weights[depth, unit]`."""
    return np.maximum(windows @ weights, 0).mean(axis=1)


def pooled_relu_gradients(
    windows: np.ndarray, weights: np.ndarray, d_pooled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of `sum(d_pooled * pooled_relu(windows, weights))`."""
    d_units = (windows @ weights > 0) * d_pooled[:, None] / windows.shape[1]
    return d_units @ weights.T, np.tensordot(windows, d_units, axes=((0, 1), (0, 1)))


def _logit_gradient(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (softmax(logits, axis=-1) - np.eye(logits.shape[1])[labels]) / len(labels)


def _windows(images: np.ndarray) -> np.ndarray:
    height, width = images.shape[1] - 2, images.shape[2] - 2
    shifted = [images[:, down : down + height, right : right + width] for down, right in OFFSETS]
    return np.concatenate(shifted, axis=-1)
