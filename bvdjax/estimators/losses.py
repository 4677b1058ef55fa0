"""Losses, in their natural coordinates: values, logits or log-rates.

In those coordinates every centroid is a mean, so a loss only has to supply its divergence. Arrays
have the outputs on their first axis and the examples on their last; predictions come as `Slabs`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from scipy import special

from bvdjax import checks, devices
from bvdjax.estimators.arithmetic import SMALL_STEP, Arithmetic, Slabs, exp_excess, slabs_like
from bvdjax.types import Array

# From predictions `[output, ..., example]` to their loss `[..., example]` against a fixed target.
type Divergence = Callable[[Slabs], jax.Array]

# Stands in for a logit of -inf, which would give 0 * inf. Any mean that includes it still lies
# below `-HUGE`, which no real logit does.
MASKED, HUGE = -1e30, 1e18


@dataclasses.dataclass(frozen=True)
class Loss:
    """A Bregman loss. A new one is a subclass with a `name` and the next three methods.

    Two of them return a function, so that the work on the fixed side is done once. A loss with
    parameters is a frozen dataclass, since equal losses share their compiled code.
    """

    name: ClassVar[str]
    separable: ClassVar[bool] = False  # whether it is a sum of one loss per output
    takes_labels: ClassVar[bool] = False  # whether its targets are classes
    takes_counts: ClassVar[bool] = False  # whether its targets are counts, which cannot be scaled
    votes: ClassVar[bool] = False  # whether predictions are labels, which are combined by a vote
    quadratic: ClassVar[bool] = False  # whether it is the squared distance to the target
    arithmetic: Arithmetic = dataclasses.field(default=Arithmetic(), kw_only=True, repr=False)

    def error_from(self, y: jax.Array) -> Divergence:
        """The loss of predictions against the targets `y`."""
        raise NotImplementedError

    def divergence_from(self, centre: jax.Array) -> Divergence:
        """The loss of predictions against another prediction, which stands in for the target."""
        raise NotImplementedError

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        """The prediction whose loss against `y` is zero. `near` is any valid prediction."""
        raise NotImplementedError

    def fine_divergence_from(self, centre: jax.Array) -> Divergence:
        """`divergence_from` at greater cost, for averages, which lie closer than members do."""
        return self.divergence_from(centre)

    @property
    def setting(self) -> "str | Loss":
        """What a `Dataset` or a recipe holds for it: a built-in loss's name, or else the loss."""
        return self.name if self.name in LOSSES else self

    def using(self, arithmetic: Arithmetic) -> Self:
        return dataclasses.replace(self, arithmetic=arithmetic)

    def mean(self, z: jax.Array, axis: int, weights: jax.Array | None = None) -> jax.Array:
        """The centroid of `z` along an axis (Definition 1). `weights` sum to one."""
        if weights is None:
            return jnp.expand_dims(self.arithmetic.sum(z, axis), axis) / z.shape[axis]
        weights = jnp.expand_dims(weights, [a for a in range(z.ndim) if a != axis])
        return (z * weights).sum(axis, keepdims=True)

    def made_finite(self, z: jax.Array) -> jax.Array:
        """`z`, with a finite stand-in for any infinity that is a valid prediction."""
        return z

    def origin(self, first: jax.Array) -> jax.Array | int:
        """What to subtract from the targets. `first` is one prediction, `[output, 1, example]`."""
        return 0

    def centred(self, z: jax.Array, first: jax.Array) -> jax.Array:
        """`z` moved so that no term changes, and a large offset costs no precision."""
        return z - self.origin(first)

    def constant_loss(self, y: np.ndarray, weights: np.ndarray | None = None) -> float:
        """The mean loss of the best constant prediction.

        Args:
            y: Labels or values `[example]`, or `[example, output]`.
            weights: `[example]`, on any scale. Where it is 0, `y` may hold anything.
        """
        weights = np.ones(len(y)) if weights is None else np.asarray(weights, np.float64)
        y = np.asarray(y).reshape(len(y), -1)[weights > 0]
        return float(self._constant_loss(y, weights[weights > 0] / weights.sum()))

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        """Under every Bregman loss the best constant predicts the targets' mean."""
        with devices.float64_on_host():
            targets = jnp.asarray(y.T, jnp.float64)
            mean = (targets @ shares)[:, None]
            best = jnp.broadcast_to(self.link(mean, jnp.zeros_like(mean)), targets.shape)
            return float(self.error_from(targets)([best]) @ shares)

    def check_outputs(self, outputs: int) -> None:
        """Refuse a number of outputs that the loss means nothing for."""

    def targets(self, y: Array, outputs: int, what: str = "targets") -> Array:
        """`y` as `[example, output]`. Its values are checked too, unless it is traced."""
        if y.shape[1:] != (outputs,) and not (y.ndim == 1 and outputs == 1):
            raise ValueError(
                f"{what} has shape {y.shape}, but there are {outputs} outputs per example. "
                f"Under {self.name}, pass the shape {(len(y), outputs)}; one-hot encode labels."
            )
        if isinstance(y, np.ndarray):
            checks.finite(what, y)
        return y.reshape(len(y), outputs) * 1.0


class SquaredError(Loss):
    """`(y - z)^2`, summed over outputs."""

    name = "squared_error"
    separable = quadratic = True

    def error_from(self, y: jax.Array) -> Divergence:
        return lambda z: self.arithmetic.total((a - b) ** 2 for a, b in zip(slabs_like(y, z), z))

    def divergence_from(self, centre: jax.Array) -> Divergence:
        return self.error_from(centre)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        return y

    def origin(self, first: jax.Array) -> jax.Array:
        return lax.stop_gradient(first)

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return (shares @ (y - shares @ y) ** 2).sum()


class CrossEntropy(Loss):
    """`KL(y || softmax(z))` in nats, which for a class label is the cross-entropy."""

    name = "cross_entropy"
    takes_labels = True

    def error_from(self, y: jax.Array) -> Divergence:
        def error(z: Slabs) -> jax.Array:
            classes, dtype = sum(map(len, z)), z[0].dtype
            if jnp.issubdtype(y.dtype, jnp.floating):
                entropy = -xlogy(y, y).sum(0)
            else:  # a traced label that is out of range gives NaN
                entropy = jnp.where((y[0] >= 0) & (y[0] < classes), 0, jnp.nan).astype(dtype)
            kl = self._kl(self.probabilities(y, classes, dtype), entropy, z)
            return jnp.where(kl > HUGE, jnp.inf, kl)  # the target is a masked class

        return error

    def divergence_from(self, centre: jax.Array) -> Divergence:
        return functools.partial(self._kl, *self.softmax(centre))

    def fine_divergence_from(self, centre: jax.Array) -> Divergence:
        """For a small `step` with `E_p step = 0`, the divergence is `log E_p exp(step)`."""
        p, entropy = self.softmax(centre)
        total = self.arithmetic.total

        def divergence(z: Slabs) -> jax.Array:
            logits = jnp.concatenate(z)
            step = logits - centre
            step = jnp.where(logits < -HUGE, 0, step - total([p * step]))
            small = self.arithmetic.max(jnp.abs(step)) < SMALL_STEP
            series = jnp.log1p(total([p * exp_excess(jnp.where(small, step, 0))]))
            return jnp.where(small, series, self._kl(p, entropy, z))

        return divergence

    def _kl(self, p: jax.Array, entropy: jax.Array, z: Slabs) -> jax.Array:
        shifted, log_sum = self.arithmetic.log_softmax(z)
        expected = self.arithmetic.total(a * b for a, b in zip(slabs_like(p, z), shifted))
        return log_sum - expected - entropy

    def softmax(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The probabilities and their entropy."""
        (shifted,), log_sum = self.arithmetic.log_softmax([z])
        p = self.arithmetic.stored(self.arithmetic.exp(shifted - log_sum))
        return p, log_sum - self.arithmetic.total([p * shifted])

    def probabilities(self, y: jax.Array, classes: int, dtype: np.dtype) -> jax.Array:
        """Soft targets as they are, and labels one-hot."""
        if jnp.issubdtype(y.dtype, jnp.floating):
            return y
        return jax.nn.one_hot(y[0], classes, dtype=dtype, axis=0)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        return _log(self.probabilities(y, len(near), near.dtype))

    def made_finite(self, z: jax.Array) -> jax.Array:
        return jnp.where(z < MASKED, MASKED, z)

    def centred(self, z: jax.Array, first: jax.Array) -> jax.Array:
        top = lax.stop_gradient(self.arithmetic.max(z))
        return self.made_finite(z - top)  # NaN, as it should be, if every class is masked

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        if y.shape[1] == 1:
            return special.entr(_class_shares(y, shares)).sum()
        return (special.entr(shares @ y) - shares @ special.entr(y)).sum()

    def check_outputs(self, outputs: int) -> None:
        if outputs < 2:
            raise ValueError(
                "cross_entropy needs a logit per class, but there is one output. For a binary "
                "logit z, use the two logits (0, z)."
            )

    def targets(self, y: Array, outputs: int, what: str = "targets") -> Array:
        """Labels as integers `[example, 1]`, or soft targets as floats `[example, class]`."""
        remedy = f"Encode them as 0..{outputs - 1}, with np.unique(labels, return_inverse=True)[1]."
        concrete = isinstance(y, np.ndarray)
        if concrete and y.dtype.kind in "OUS":
            raise ValueError(f"{what} holds text labels such as {str(y.ravel()[0])!r}. {remedy}")
        if y.size != len(y):
            y = super().targets(y, outputs, what)
            if concrete and (y.min() < 0 or np.abs(y.sum(1) - 1).max() > 1e-3):
                raise ValueError(
                    f"The rows of {what} are not probabilities. Pass class labels, or soft targets "
                    "that are non-negative and sum to one."
                )
            y = y.astype(np.float64) if concrete else y
            return y / y.sum(1, keepdims=True)
        if concrete and (bad := y[~np.isin(y, np.arange(outputs))]).size:
            raise ValueError(
                f"{what} holds the label {bad[0]}, but there are {outputs} classes. {remedy}"
            )
        return y.reshape(-1, 1).astype(np.int32)


class Poisson(Loss):
    """`y log(y / rate) - y + rate`, half the deviance, where predictions are log-rates."""

    name = "poisson"
    separable = takes_counts = True

    def error_from(self, y: jax.Array) -> Divergence:
        return functools.partial(self._deviance, y, _log(y))

    def divergence_from(self, centre: jax.Array) -> Divergence:
        return functools.partial(self._deviance, jnp.exp(centre), centre)

    def _deviance(self, rate: jax.Array, log_rate: jax.Array, z: Slabs) -> jax.Array:
        def one(rate: jax.Array, log_rate: jax.Array, z: jax.Array) -> jax.Array:
            step = z - log_rate
            small = (rate > 0) & (jnp.abs(step) < SMALL_STEP)
            series = rate * exp_excess(jnp.where(small, step, 0))
            return jnp.where(small, series, jnp.exp(z) - rate * (1 + step))

        return self.arithmetic.total(map(one, slabs_like(rate, z), slabs_like(log_rate, z), z))

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        return _log(y)

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return (shares @ special.kl_div(y, shares @ y)).sum()

    def targets(self, y: Array, outputs: int, what: str = "targets") -> Array:
        y = super().targets(y, outputs, what)
        if isinstance(y, np.ndarray) and y.min() < 0:
            raise ValueError(f"{what} holds {y.min()}, but poisson needs counts. Do not centre it.")
        return y


@dataclasses.dataclass(frozen=True)
class ZeroOne(Loss):
    """1 for a wrong label. It has no divergence: centroids are votes, and terms are effects.

    Args:
        ties: Which label wins a tied vote, the `"lowest"` or the `"highest"`.
        classes: Says that the labels are `0..classes-1`, which speeds up a vote under `jit`.

    Example:
        >>> import bvdjax
        >>> votes = [[["cat"], ["dog"]]] * 2  # [trial, member, example]
        >>> bvdjax.decompose(votes, ["dog"], bvdjax.ZeroOne(ties="highest")).risk
        0.0
    """

    name = "zero_one"
    takes_labels = votes = True
    ties: str = "lowest"
    classes: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("rule for ties", self.ties, ("lowest", "highest"))

    def error_from(self, y: jax.Array) -> Divergence:
        return lambda z: (z[0][0] != y[0]).astype(z[0].dtype)

    def mean(self, z: jax.Array, axis: int, weights: jax.Array | None = None) -> jax.Array:
        """The label with the greatest share of the votes."""
        candidates = jnp.moveaxis(z, axis, 0)
        if self.classes is not None and self.classes < len(candidates):
            shape = (self.classes, *candidates.shape[1:])
            candidates = lax.broadcasted_iota(z.dtype, shape, 0)
        candidates = jnp.expand_dims(candidates, axis + 1)
        share = lax.map(lambda c: Loss.mean(self, (z == c) * 1.0, axis, weights), candidates)
        wins = share >= share.max(0) * (1 - 16 * jnp.finfo(share.dtype).eps)
        if self.ties == "lowest":
            return jnp.where(wins, candidates, jnp.inf).min(0)
        return jnp.where(wins, candidates, -jnp.inf).max(0)

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return 1 - _class_shares(y, shares).max()


def _log(y: jax.Array) -> jax.Array:
    """The logarithm, kept finite at 0."""
    return jnp.log(jnp.maximum(y, jnp.finfo(y.dtype).tiny))


def _class_shares(labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(labels.ravel(), return_inverse=True)[1], shares)


LOSSES = {loss.name: loss for loss in (SquaredError(), CrossEntropy(), Poisson(), ZeroOne())}


def get_loss(loss: str | Loss) -> Loss:
    """A built-in loss by its name, or a `Loss` as it is."""
    if not isinstance(loss, Loss):
        checks.one_of("loss", loss, LOSSES)
        return LOSSES[loss]
    # Stored runs know a built-in loss by its name alone.
    if not hasattr(loss, "name") or type(LOSSES.get(loss.name, loss)) is not type(loss):
        raise ValueError(f"{type(loss).__name__} needs a name of its own. Set `name` in the class.")
    return loss
