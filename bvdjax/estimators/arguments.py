"""Checking what users hand to the estimators, and bringing it into one form.

Shapes are always checked. Values are checked unless they are traced.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from bvdjax import checks
from bvdjax.estimators.losses import CrossEntropy, Loss, ZeroOne, get_loss
from bvdjax.estimators.readout import Readout


class Shape(NamedTuple):
    trials: int
    members: int
    examples: int
    outputs: int


class Problem(NamedTuple):
    """Checked arguments: a pytree of arrays."""

    predictions: Any  # a Readout, or [trial, member, example, output]
    targets: Any  # [example, output], or labels [example, 1]; None for diversity alone
    truth: Any  # like targets, or None
    example_weights: Any  # [example], on any scale
    member_weights: Any  # [member], summing to one, or None for equal weights
    grouping: Any  # [group, member], true where the member is in the group, or None

    @property
    def shape(self) -> Shape:
        if isinstance(self.predictions, Readout):
            trials, members, outputs = self.predictions.kernel.shape
            return Shape(trials, members, self.predictions.hidden.shape[1], outputs)
        return Shape(*self.predictions.shape)


def as_array(what: str, value: Any) -> Any:
    """JAX's own arrays and tracers as they are; anything else as NumPy."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], jax.Array):
        return jax.numpy.stack(value)
    return value if isinstance(value, jax.Array) else checks.as_numpy(what, value)


def on_host(what: str, value: Any) -> Any:
    return value if isinstance(value, jax.core.Tracer) else checks.as_numpy(what, value)


def checked(
    predictions: Any,
    targets: Any,
    loss: str | Loss,
    *,
    truth: Any = None,
    example_weights: Any = None,
    member_weights: Any = None,
    groups: Any = None,
) -> tuple[Problem, Loss]:
    loss = get_loss(loss)
    if isinstance(loss, ZeroOne):
        if isinstance(predictions, Readout) or targets is None or truth is not None:
            raise ValueError(
                "zero_one takes an array of voted labels and their targets, and no truth. A "
                "network's output is not its units' vote: use cross_entropy on a Readout."
            )
        predictions, targets, loss = _encode_labels(predictions, targets, loss)
    if isinstance(predictions, Readout):
        predictions = checked_readout(predictions)
    else:
        predictions = _checked_array(as_array("predictions", predictions), loss)
    shape = Problem(predictions, *[None] * 5).shape
    if 0 in shape:
        raise ValueError(f"predictions is empty: {shape}. Pass at least one of each.")
    weights = checked_weights("example_weights", example_weights, shape.examples)
    if member_weights is not None:
        member_weights = checked_weights("member_weights", member_weights, shape.members)
        member_weights = member_weights / member_weights.sum()
    problem = Problem(
        predictions,
        checked_targets("targets", targets, loss, shape.outputs, weights),
        checked_targets("truth", truth, loss, shape.outputs, weights),
        weights,
        member_weights,
        None if groups is None else _grouping(groups, shape.members, loss),
    )
    return problem, loss


def checked_readout(readout: Readout) -> Readout:
    hidden, kernel = as_array("hidden", readout.hidden), as_array("kernel", readout.kernel)
    bias = None if readout.bias is None else as_array("bias", readout.bias)
    fits = hidden.ndim == kernel.ndim == 3 and hidden.shape[::2] == kernel.shape[:2]
    if not fits or (bias is not None and bias.shape != kernel.shape[::2]):
        raise ValueError(
            f"The Readout has hidden {hidden.shape}, kernel {kernel.shape} and bias "
            f"{getattr(bias, 'shape', None)}, but needs (trials, examples, members), (trials, "
            "members, outputs) and (trials, outputs). PyTorch's weight must be transposed."
        )
    return Readout(hidden, kernel, bias)


def checked_weights(what: str, weights: Any, count: int) -> Any:
    if weights is None:
        return np.ones(count)
    weights = on_host(what, weights)
    if weights.shape != (count,):
        raise ValueError(f"{what} has shape {weights.shape}. Pass one weight each: ({count},).")
    if not isinstance(weights, np.ndarray):
        return weights * 1.0
    checks.finite(what, weights)
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError(f"{what} must be non-negative and not all zero. Use 0 to leave one out.")
    return weights.astype(np.float64)


def checked_targets(what: str, y: Any, loss: Loss, outputs: int, weights: Any) -> Any:
    loss.check_outputs(outputs)
    if y is None:
        return None
    y = on_host(what, y)
    if y.ndim not in (1, 2) or len(y) != len(weights):
        raise ValueError(
            f"{what} has shape {y.shape}, but there are {len(weights)} examples. The axes of "
            "predictions are (trials, members, examples[, outputs]); for one model per trial, "
            "pass predictions[:, None]."
        )
    # Padding may hold anything, such as -100. It borrows the target of an example that counts.
    xp = np if isinstance(y, np.ndarray) and isinstance(weights, np.ndarray) else jax.numpy
    y = xp.asarray(y)[xp.where(weights > 0, np.arange(len(y)), weights.argmax())]
    return loss.targets(y, outputs, what)


def _checked_array(z: Any, loss: Loss) -> Any:
    last = {CrossEntropy: ", classes", ZeroOne: ""}.get(type(loss), "[, outputs]")
    if z.ndim not in {CrossEntropy: (4,), ZeroOne: (3,)}.get(type(loss), (3, 4)):
        raise ValueError(
            f"predictions has shape {z.shape}, but {loss.name} needs (trials, members, "
            f"examples{last}). For one model per trial, pass predictions[:, None]; for one "
            "trial, predictions[None]."
        )
    if z.dtype.kind not in "biufV":
        raise ValueError(f"predictions holds {z.dtype} values. Convert them to numbers.")
    if isinstance(loss, CrossEntropy) and not isinstance(z, jax.core.Tracer) and z.shape[3] > 1:
        with jax.ensure_compile_time_eval():
            sample = np.asarray(z[:8, :8, :: max(1, z.shape[2] // 64)], np.float64)
        if sample.size and sample.min() >= 0 and np.abs(sample.sum(-1) - 1).max() < 0.01:
            raise ValueError(
                "predictions look like probabilities, but cross_entropy takes logits. Pass their "
                "logarithm. If your ensemble averages probabilities, as a forest does, use "
                "squared_error against one-hot targets."
            )
    return z if z.ndim == 4 else z[..., None]


def _encode_labels(predictions: Any, targets: Any, loss: ZeroOne) -> tuple[Any, Any, ZeroOne]:
    """Labels of any kind as 0..classes-1, in the same order."""
    predictions, targets = on_host("predictions", predictions), on_host("targets", targets)
    if not (isinstance(predictions, np.ndarray) and isinstance(targets, np.ndarray)):
        return predictions, targets, loss
    if (predictions.dtype.kind in "OUS") != (targets.dtype.kind in "OUS"):
        raise ValueError("Only one of predictions and targets holds text. Label both alike.")
    if predictions.dtype.kind == "f" and (predictions % 1).any():
        raise ValueError("zero_one takes class labels, but predictions holds scores. Take argmax.")
    labels = np.union1d(np.unique(predictions), targets)
    loss = dataclasses.replace(loss, classes=len(labels))
    if labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels))):
        return predictions, targets, loss
    return np.searchsorted(labels, predictions), np.searchsorted(labels, targets), loss


def _grouping(groups: Any, members: int, loss: Loss) -> np.ndarray:
    if isinstance(loss, ZeroOne):
        raise ValueError("groups would change the vote under zero_one. Leave groups out.")
    if np.ndim(groups) == 0:
        if checks.whole("groups", groups) > members:
            raise ValueError(f"groups is {groups}. Ask for at most the {members} members.")
        groups = np.arange(members) * groups // members
    groups = checks.as_numpy("groups", groups)
    if groups.shape != (members,):
        raise ValueError(f"groups has shape {groups.shape}. Pass a count, or {members} labels.")
    return np.unique(groups)[:, None] == groups
