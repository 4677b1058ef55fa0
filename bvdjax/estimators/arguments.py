"""Checking what users hand to the estimators, and bringing it into one form.

Shapes are always checked. Values are checked unless they are traced.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import checks
from bvdjax.estimators.losses import Loss, ZeroOne, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.types import Array, ArrayLike


class Shape(NamedTuple):
    trials: int
    members: int
    examples: int
    outputs: int


class Problem(NamedTuple):
    """Checked arguments: a pytree of arrays."""

    predictions: "Readout | Array"  # an array is [trial, member, example, output]
    targets: "Array | None"  # [example, output], or labels [example, 1]; None for diversity alone
    truth: "Array | None"  # like targets
    example_weights: Array  # [example], on any scale
    member_weights: "Array | None"  # [member], summing to one; None for equal weights
    grouping: "Array | None"  # [group, member], true where the member is in the group

    @property
    def shape(self) -> Shape:
        return shape_of(self.predictions)

    @property
    def readout(self) -> Readout:
        """The predictions, for code that serves only a `Readout`."""
        assert isinstance(self.predictions, Readout)
        return self.predictions


def shape_of(predictions: "Readout | Array") -> Shape:
    if isinstance(predictions, Readout):
        trials, members, outputs = predictions.kernel.shape
        return Shape(trials, members, predictions.hidden.shape[1], outputs)
    return Shape(*predictions.shape)


def select_examples(predictions: "Readout | Array", index: "slice | Array") -> "Readout | Array":
    """The predictions for some examples, in the order of `index`."""
    if isinstance(predictions, Readout):
        return predictions._replace(hidden=_indexed(predictions.hidden, 1, index))
    return _indexed(predictions, 2, index)


def _indexed(array: Array, axis: int, index: "slice | Array") -> Array:
    array = jnp.asarray(array) if isinstance(index, jax.Array) else array
    return array[(slice(None),) * axis + (index,)]


def unpadded(weights: Array) -> Array:
    """Each example's own index, or for padding (weight 0) that of an example that counts.

    Padding may hold anything, such as NaN or the label -100, so it is replaced before any use.
    """
    xp = np if isinstance(weights, np.ndarray) else jnp
    return xp.where(weights > 0, np.arange(len(weights)), weights.argmax())


def make_problem(
    predictions: ArrayLike,
    targets: ArrayLike,
    loss: str | Loss,
    *,
    truth: ArrayLike = None,
    example_weights: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
) -> tuple[Problem, Loss]:
    """The arguments of `decompose`, checked, and the loss, fitted to their labels."""
    loss = get_loss(loss)
    if loss.votes and (isinstance(predictions, Readout) or targets is None or truth is not None):
        raise ValueError(
            "zero_one takes an array of voted labels and their targets, and no truth. A "
            "network's output is not its units' vote: use cross_entropy on a Readout."
        )
    if isinstance(predictions, Readout):
        predictions = checked_readout(predictions)
    else:
        predictions = _checked_array(predictions, loss)
    shape = shape_of(predictions)
    if 0 in shape:
        raise ValueError(f"predictions is empty: {shape}. Pass at least one of each.")
    weights = checked_weights("example_weights", example_weights, shape.examples)
    if isinstance(loss, ZeroOne):
        predictions, targets, loss = _encode_labels(predictions, targets, weights, loss)
    if member_weights is not None:
        member_weights = checked_weights("member_weights", member_weights, shape.members)
        member_weights = member_weights / member_weights.sum()
    loss.check_outputs(shape.outputs)
    if targets is not None:
        targets = checked_targets("targets", targets, loss, shape.outputs, weights)
    if truth is not None:
        truth = checked_targets("truth", truth, loss, shape.outputs, weights)
    grouping = None if groups is None else _grouping(groups, shape.members, loss)
    return Problem(predictions, targets, truth, weights, member_weights, grouping), loss


def checked_readout(readout: Readout) -> Readout:
    hidden, kernel = _as_array("hidden", readout.hidden), _as_array("kernel", readout.kernel)
    bias = None if readout.bias is None else _as_array("bias", readout.bias)
    fits = hidden.ndim == kernel.ndim == 3 and hidden.shape[::2] == kernel.shape[:2]
    if not fits or (bias is not None and bias.shape != kernel.shape[::2]):
        raise ValueError(
            f"The Readout has hidden {hidden.shape}, kernel {kernel.shape} and bias "
            f"{getattr(bias, 'shape', None)}, but needs (trials, examples, members), (trials, "
            "members, outputs) and (trials, outputs). PyTorch's weight must be transposed."
        )
    return Readout(hidden, kernel, bias)


def checked_weights(what: str, weights: ArrayLike, count: int) -> Array:
    """`count` weights as floats, which are all 1 if none were given."""
    if weights is None:
        return np.ones(count)
    weights = _on_host(what, weights)
    if weights.shape != (count,):
        raise ValueError(f"{what} has shape {weights.shape}. Pass one weight each: ({count},).")
    if not isinstance(weights, np.ndarray):
        return weights * 1.0
    checks.finite(what, weights)
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(f"{what} must be non-negative and not all zero. Use 0 to leave one out.")
    return weights.astype(np.float64)


def checked_targets(what: str, y: ArrayLike, loss: Loss, outputs: int, weights: Array) -> Array:
    """Targets `[example, output]` or labels `[example, 1]`, with valid ones in the padding."""
    loss.check_outputs(outputs)
    return loss.targets(_without_padding(what, y, weights), outputs, what)


def _without_padding(what: str, y: ArrayLike, weights: Array) -> Array:
    y = _on_host(what, y)
    if y.ndim not in (1, 2) or len(y) != len(weights):
        raise ValueError(
            f"{what} has shape {y.shape}, but there are {len(weights)} examples. The axes of "
            "predictions are (trials, members, examples[, outputs]); for one model per trial, "
            "pass predictions[:, None]."
        )
    return _indexed(y, 0, unpadded(weights))


def _as_array(what: str, value: ArrayLike) -> Array:
    """JAX's own arrays and tracers stay JAX's; anything else becomes NumPy."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], jax.Array):
        value = jnp.stack(value)
    if not isinstance(value, jax.Array):
        return checks.as_numpy(what, value)
    # JAX cannot tell how to gather or scan an array that is split over a mesh's explicit axes.
    if jax.sharding.get_abstract_mesh().explicit_axes and any(jax.typeof(value).sharding.spec):
        return jax.sharding.reshard(value, jax.P())
    return value


def _on_host(what: str, value: ArrayLike) -> Array:
    """Tracers stay tracers; anything else becomes NumPy."""
    is_traced = isinstance(value, jax.core.Tracer)
    return _as_array(what, value) if is_traced else checks.as_numpy(what, value)


def _checked_array(predictions: ArrayLike, loss: Loss) -> Array:
    """`[trial, member, example, output]`, where a label counts as one output."""
    z = _as_array("predictions", predictions)
    takes_logits = loss.takes_labels and not loss.votes
    if loss.votes:
        ranks, last_axis = [3], ""
    elif takes_logits:
        ranks, last_axis = [4], ", classes"
    else:
        ranks, last_axis = [3, 4], "[, outputs]"
    if z.ndim not in ranks:
        raise ValueError(
            f"predictions has shape {z.shape}, but {loss.name} needs (trials, members, "
            f"examples{last_axis}). For one model per trial, pass predictions[:, None]; for one "
            "trial, predictions[None]."
        )
    if z.dtype.kind not in "biufV" and not loss.votes:  # V is bfloat16
        raise ValueError(f"predictions holds {z.dtype} values. Convert them to numbers.")
    if takes_logits and _look_like_probabilities(z):
        raise ValueError(
            f"predictions look like probabilities, but {loss.name} takes logits. Pass their "
            "logarithm. If your ensemble averages probabilities, as a forest does, use "
            "squared_error against one-hot targets."
        )
    return z if z.ndim == 4 else z[..., None]


def _look_like_probabilities(z: Array) -> bool:
    if isinstance(z, jax.core.Tracer) or z.size == 0 or z.shape[3] == 1:
        return False
    with jax.ensure_compile_time_eval():
        sample = np.asarray(z[:8, :8, :: max(1, z.shape[2] // 64)], np.float64)
    return bool(sample.min() >= 0 and np.abs(sample.sum(-1) - 1).max() < 0.01)


def _encode_labels(
    predictions: ArrayLike, targets: ArrayLike, weights: Array, loss: ZeroOne
) -> tuple[Array, Array, ZeroOne]:
    """Labels of any kind as 0..classes-1, in the same order. Traced ones stay as they are."""
    predictions = _on_host("predictions", predictions)
    targets = _without_padding("targets", targets, weights)
    if not (isinstance(predictions, np.ndarray) and isinstance(targets, np.ndarray)):
        return predictions, targets, loss
    if not weights.all():
        predictions = predictions[:, :, unpadded(weights)]
    if (predictions.dtype.kind in "OUS") != (targets.dtype.kind in "OUS"):
        raise ValueError("Only one of predictions and targets holds text. Label both alike.")
    if predictions.dtype.kind == "f" and (predictions % 1).any():
        raise ValueError("zero_one takes class labels, but predictions holds scores. Take argmax.")
    labels = np.union1d(np.unique(predictions), targets)
    # With more labels than voters the count saves nothing, and each new one would be compiled for.
    few = len(labels) < max(predictions.shape[:2])
    loss = dataclasses.replace(loss, classes=len(labels) if few else None)
    if labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels))):
        return predictions, targets, loss
    return np.searchsorted(labels, predictions), np.searchsorted(labels, targets), loss


def _grouping(groups: ArrayLike, members: int, loss: Loss) -> np.ndarray:
    if loss.votes:
        raise ValueError(f"Groups would change the vote under {loss.name}. Leave out groups=.")
    if np.ndim(groups) == 0:
        if checks.whole("groups", groups) > members:
            raise ValueError(f"groups is {groups}. Ask for at most the {members} members.")
        groups = np.arange(members) * groups // members
    groups = checks.as_numpy("groups", groups)
    if groups.shape != (members,):
        raise ValueError(f"groups has shape {groups.shape}. Pass a count, or {members} labels.")
    return np.unique(groups)[:, None] == groups
