"""Fitting a user's arrays to a model, before any time is spent on them."""

import math
from collections.abc import Mapping

import jax
import numpy as np

from bvdjax import checks
from bvdjax.estimators.arguments import checked_targets, checked_weights
from bvdjax.estimators.losses import Loss, ZeroOne, get_loss
from bvdjax.models.model import Model
from bvdjax.types import Array, ArrayLike, Inputs, Variables


def network_loss(loss: str | Loss | None) -> Loss:
    """The loss that `loss` names, if a network can be trained on it."""
    if loss is None or isinstance(get_loss(loss), ZeroOne):
        raise ValueError(
            f"loss is {loss!r}. A network needs squared_error, cross_entropy, poisson or a Bregman."
        )
    return get_loss(loss)


def inputs(x: Inputs) -> Inputs:
    """`x` as finite NumPy arrays with equally many rows, in 32 bits where the values allow it.

    A tuple or a mapping holds several inputs. A list is one array.
    """
    x = _as_arrays("x", x)
    lengths = [len(array) for array in jax.tree.leaves(x)]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"The arrays in x have {lengths} rows. A tuple or a dict holds the model's arguments, "
            "so give each of them one row for each example."
        )
    return x


def _as_arrays(name: str, x: Inputs) -> Inputs:
    if isinstance(x, Mapping):
        return {key: _as_arrays(f"{name}[{key!r}]", part) for key, part in x.items()}
    if isinstance(x, tuple):
        parts = [_as_arrays(f"{name}[{index}]", part) for index, part in enumerate(x)]
        return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
    if x is None and name != "x":  # an optional argument that is left out
        return None
    array = checks.as_numpy(name, x)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"{name} has shape {array.shape}. Pass at least one example along its first axis."
        )
    if array.dtype.itemsize == 8 and array.dtype.kind in "iuf":
        array = _in_32_bits(name, array)
    checks.finite(name, array)
    return array


def _in_32_bits(name: str, array: np.ndarray) -> np.ndarray:
    """Results are then the same whether or not JAX is in 64-bit mode."""
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    narrow = array.astype(np.int32)
    if np.array_equal(narrow, array):
        return narrow
    if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return array
    raise ValueError(
        f"{name} holds whole numbers from {array.min()} to {array.max()}, which do not fit in 32 "
        "bits. Number identifiers from 0, or convert quantities to floats."
    )


def count(x: Inputs) -> int:
    """The number of rows."""
    return jax.tree.leaves(x)[0].shape[0]


def take(x: Inputs, rows: Array | slice) -> Inputs:
    """The given rows of every array."""
    return jax.tree.map(lambda array: array[rows], x)


def shapes(x: Inputs, rows: int) -> Inputs:
    """The shapes and dtypes of a batch of `rows` rows."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)


def output_shape(
    model: Model, variables: Variables, x: Inputs, depth: int = 1
) -> tuple[tuple[int, ...], int, int]:
    """The token axes (usually none), the members at `depth`, and the outputs."""
    layout = model.layout(variables, x, depth)
    return layout.tokens, layout.members, layout.outputs


def has_readout(model: Model, variables: Variables, x: Inputs) -> bool:
    """Whether `model.readout` serves. If not, `model.members` gives the last layer's members."""
    return model.layout(variables, x).has_readout


def targets(
    y: ArrayLike,
    weights: ArrayLike | None,
    loss: Loss,
    rows: int,
    tokens: tuple[int, ...],
    outputs: int,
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
    total = math.prod(lead)
    weights = checked_weights("weights", weights.repeat(total // weights.size), total)
    y = checked_targets("y", y.reshape(total, *y.shape[len(lead) :]), loss, outputs, weights)
    return y.reshape(rows, total // rows, -1), np.reshape(weights, (rows, -1))
