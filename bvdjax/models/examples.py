"""Fitting a user's arrays to a model, before any time is spent on them."""

import math
from typing import Any

import jax
import numpy as np

from bvdjax import checks
from bvdjax.estimators.arguments import checked_targets, checked_weights
from bvdjax.estimators.losses import Loss, ZeroOne, get_loss
from bvdjax.models.model import Model, Variables


def network_loss(loss: Any) -> Loss:
    if loss is None or isinstance(get_loss(loss), ZeroOne):
        raise ValueError(
            f"loss is {loss!r}. A network needs squared_error, cross_entropy, poisson or a Bregman."
        )
    return get_loss(loss)


def inputs(x: Any) -> np.ndarray:
    """`x` in 32 bits at most, whether or not JAX is in 64-bit mode."""
    x = checks.as_numpy("x", x)
    if x.ndim == 0 or len(x) == 0:
        raise ValueError(f"x has shape {x.shape}. Pass at least one example along its first axis.")
    if x.dtype.itemsize == 8 and x.dtype.kind in "iuf":
        x = x.astype(np.float32 if x.dtype.kind == "f" else np.int32)
    checks.finite("x", x)
    return x


def output_shape(
    model: Model, variables: Variables, x: np.ndarray
) -> tuple[tuple[int, ...], int, int]:
    """The token axes (usually none), the members and the outputs of the model's readout."""
    _, readout = jax.eval_shape(model.readout, variables, x[:2])
    return readout.hidden.shape[1:-1], readout.hidden.shape[-1], readout.kernel.shape[-1]


def targets(
    y: Any, weights: Any, loss: Loss, rows: int, tokens: tuple[int, ...], outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Checked targets `[row, token, output or label]` and weights `[row, token]`."""
    y, lead = checks.as_numpy("y", y), (rows, *tokens)
    if y.shape[: len(lead)] != lead or y.ndim > len(lead) + 1:
        raise ValueError(
            f"y has shape {y.shape}, but the model's outputs have shape {(*lead, outputs)}. Pass "
            "one target for each of them, or one label for each row of logits."
        )
    weights = np.ones(rows) if weights is None else checks.as_numpy("weights", weights)
    if weights.shape not in (lead, lead[:1]):
        raise ValueError(f"weights has shape {weights.shape}. Pass the shape {lead}.")
    count = math.prod(lead)
    weights = checked_weights("weights", weights.repeat(count // weights.size), count)
    y = checked_targets("y", y.reshape(count, *y.shape[len(lead) :]), loss, outputs, weights)
    return y.reshape(rows, count // rows, -1), weights.reshape(rows, -1)
