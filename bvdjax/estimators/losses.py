"""Losses, in their natural coordinates: values, logits or log-rates.

In those coordinates every centroid is a mean, so a loss only has to supply its divergence.

Losses take their arguments as `Slabs`: an array with the outputs on its first axis, cut along that
axis into a list of equal parts. One slab always works. Several are combined element by element,
which XLA fuses into one loop over examples, and runs several times faster than a reduction.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from scipy import special

from bvdjax import checks, devices
from bvdjax.estimators.arithmetic import CPU_FLOAT64, PLAIN, Arithmetic, ordered, polynomial

Slabs = list[jax.Array]
Measure = Callable[[Slabs], jax.Array]

NEAR = 0.1


def _like(z: jax.Array, other: Slabs) -> Slabs:
    return list(jnp.split(z, len(other)))


def _class_shares(labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(labels.ravel(), return_inverse=True)[1], shares)


def _exp_excess(x: jax.Array) -> jax.Array:
    """`exp(x) - 1 - x` for `|x| < NEAR`, by its series, since the difference would cancel."""
    return polynomial([1 / math.factorial(k) for k in range(2, 12)], x) * x * x


@dataclasses.dataclass(frozen=True)
class Loss:
    """A Bregman loss. Methods return a function, so that work on the fixed side is done once."""

    name: ClassVar[str]
    separable: ClassVar[bool] = False  # whether it is a sum of one loss per output
    takes_labels: ClassVar[bool] = False  # whether its targets are classes
    takes_counts: ClassVar[bool] = False  # whether its targets are counts, which cannot be scaled
    votes: ClassVar[bool] = False  # whether predictions are labels, which are combined by a vote
    quadratic: ClassVar[bool] = False  # whether it is the squared distance to the target
    _cpu_float64: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    @property
    def arithmetic(self) -> Arithmetic:
        return CPU_FLOAT64 if self._cpu_float64 else PLAIN

    def for_cpu_float64(self) -> Self:
        return dataclasses.replace(self, _cpu_float64=True)

    def _sum(self, parts: Iterable[jax.Array]) -> jax.Array:
        return self.arithmetic.sum(functools.reduce(jnp.add, parts))

    def error_from(self, y: jax.Array) -> Measure:
        """The loss of predictions against the targets `y`, `[output, ..., example]`."""
        raise NotImplementedError

    def divergence_from(self, centre: jax.Array) -> Measure:
        """The loss of predictions against another prediction, which stands in for the target."""
        raise NotImplementedError

    def fine_divergence_from(self, centre: jax.Array) -> Measure:
        """The same at greater cost, for averages, which lie closer together than members do."""
        return self.divergence_from(centre)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        """The prediction whose loss against `y` is zero. `near` is any valid prediction."""
        raise NotImplementedError

    def mean(self, z: jax.Array, axis: int, weights: jax.Array | None = None) -> jax.Array:
        """The centroid of `z` along an axis (Definition 1). `weights` sum to one."""
        if weights is None:
            return jnp.expand_dims(self.arithmetic.sum(z, axis=axis), axis) / z.shape[axis]
        weights = jnp.expand_dims(weights, [a for a in range(z.ndim) if a != axis])
        return (z * weights).sum(axis, keepdims=True)

    def origin(self, first: jax.Array) -> Any:
        """What to take from the targets. `first` is one prediction, `[output, 1, example]`."""
        return 0

    def offset(self, z: jax.Array, first: jax.Array) -> Any:
        """What to take from `z`, so that no term changes but a large offset eats no digits."""
        return self.origin(first)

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
        with jax.enable_x64(True), jax.default_device(devices.float64_devices()[0]):
            targets = jnp.asarray(y.T, jnp.float64)
            mean = (targets @ shares)[:, None]
            best = jnp.broadcast_to(self.link(mean, jnp.zeros_like(mean)), targets.shape)
            return float(self.error_from(targets)([best]) @ shares)

    def check_outputs(self, outputs: int) -> None:
        """Refuse a number of outputs that the loss means nothing for."""

    def targets(self, y: Any, outputs: int, what: str = "targets") -> Any:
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

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return (shares @ (y - shares @ y) ** 2).sum()

    def error_from(self, y: jax.Array) -> Measure:
        return lambda z: self._sum((a - b) ** 2 for a, b in zip(_like(y, z), z))

    def divergence_from(self, centre: jax.Array) -> Measure:
        return self.error_from(centre)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        return y

    def origin(self, first: jax.Array) -> jax.Array:
        return lax.stop_gradient(first)


class CrossEntropy(Loss):
    """`KL(y || softmax(z))` in nats, which for a class label is the cross-entropy."""

    name = "cross_entropy"
    takes_labels = True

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

    def _log_softmax(self, z: Slabs) -> tuple[Slabs, jax.Array]:
        """The log-probabilities as `shifted - log_sum`, each part with a small relative error."""
        do = self.arithmetic
        # The largest class adds exactly 1 to the sum. Leaving it out keeps the others' digits.
        leaders, others = z[0], []
        for part in z[1:]:
            other, leaders = ordered(leaders, part)
            others.append(other)
        if len(leaders) == 1:
            top = do.stored(leaders[0])
            rest = self._sum(do.exp(part - top) for part in others)
        else:
            top = lax.stop_gradient(do.max(leaders))
            lead = do.below(leaders, top)
            is_top = (lead == 0).astype(top.dtype)
            rest = self._sum([do.exp(lead) - is_top, *(do.exp(part - top) for part in others)])
            rest += do.sum(is_top) - 1
        return [do.below(part, top) for part in z], do.stored(do.log1p(do.stored(rest)))

    def _kl(self, p: jax.Array, entropy: jax.Array, z: Slabs) -> jax.Array:
        shifted, log_sum = self._log_softmax(z)
        return log_sum - self._sum(a * b for a, b in zip(_like(p, z), shifted)) - entropy

    def error_from(self, y: jax.Array) -> Measure:
        if jnp.issubdtype(y.dtype, jnp.floating):
            return functools.partial(self._kl, y, -xlogy(y, y).sum(0))

        def from_labels(z: Slabs) -> jax.Array:
            classes, dtype = sum(map(len, z)), z[0].dtype
            invalid = jnp.where((y[0] >= 0) & (y[0] < classes), 0, jnp.nan).astype(dtype)
            return self._kl(jax.nn.one_hot(y[0], classes, dtype=dtype, axis=0), invalid, z)

        return from_labels

    def _softmax(self, centre: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The probabilities and their entropy."""
        (shifted,), log_sum = self._log_softmax([centre])
        p = self.arithmetic.stored(self.arithmetic.exp(shifted - log_sum))
        return p, log_sum - self._sum([p * shifted])

    def divergence_from(self, centre: jax.Array) -> Measure:
        return functools.partial(self._kl, *self._softmax(centre))

    def fine_divergence_from(self, centre: jax.Array) -> Measure:
        p, entropy = self._softmax(centre)

        def measure(z: Slabs) -> jax.Array:
            step = jnp.concatenate(z) - centre
            step -= self._sum([p * step])
            near = self.arithmetic.max(jnp.abs(step)) < NEAR
            close = self.arithmetic.log1p(self._sum([p * _exp_excess(jnp.where(near, step, 0))]))
            return jnp.where(near, close, self._kl(p, entropy, z))

        return measure

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        if not jnp.issubdtype(y.dtype, jnp.floating):
            y = jax.nn.one_hot(y[0], len(near), dtype=near.dtype, axis=0)
        return jnp.log(jnp.maximum(y, jnp.finfo(y.dtype).tiny))

    def offset(self, z: jax.Array, first: jax.Array) -> jax.Array:
        return lax.stop_gradient(self.arithmetic.max(z))

    def targets(self, y: Any, outputs: int, what: str = "targets") -> Any:
        """Labels as integers `[example, 1]`, or soft targets as floats `[example, class]`."""
        remedy = f"Encode them as 0..{outputs - 1}, with np.unique(labels, return_inverse=True)[1]."
        concrete = isinstance(y, np.ndarray)
        if concrete and y.dtype.kind in "OUS":
            raise ValueError(f"{what} holds text labels such as {str(y.flat[0])!r}. {remedy}")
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

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return (shares @ special.kl_div(y, shares @ y)).sum()

    def _from(self, rate: jax.Array, log_rate: jax.Array, z: Slabs) -> jax.Array:
        def one(rate: jax.Array, log_rate: jax.Array, z: jax.Array) -> jax.Array:
            step = z - log_rate
            near = (rate > 0) & (jnp.abs(step) < NEAR)
            close = rate * _exp_excess(jnp.where(near, step, 0))
            return jnp.where(near, close, jnp.exp(z) - rate * (1 + step))

        return self._sum(map(one, _like(rate, z), _like(log_rate, z), z))

    def error_from(self, y: jax.Array) -> Measure:
        return functools.partial(self._from, y, self.link(y, y))

    def divergence_from(self, centre: jax.Array) -> Measure:
        return functools.partial(self._from, jnp.exp(centre), centre)

    def link(self, y: jax.Array, near: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(y, jnp.finfo(y.dtype).tiny))

    def targets(self, y: Any, outputs: int, what: str = "targets") -> Any:
        y = super().targets(y, outputs, what)
        if isinstance(y, np.ndarray) and y.min() < 0:
            raise ValueError(f"{what} holds {y.min()}, but poisson needs counts. Do not centre it.")
        return y


@dataclasses.dataclass(frozen=True)
class ZeroOne(Loss):
    """1 for a wrong label. It has no divergence: centroids are votes, and terms are effects."""

    name = "zero_one"
    takes_labels = votes = True
    ties: str = "lowest"
    classes: int | None = None  # set when the labels are known to be 0..classes-1

    def __post_init__(self) -> None:
        checks.one_of("rule for ties", self.ties, ("lowest", "highest"))

    def _constant_loss(self, y: np.ndarray, shares: np.ndarray) -> float:
        return 1 - _class_shares(y, shares).max()

    def for_cpu_float64(self) -> Self:
        return self  # JAX 0.10 cannot compile those forms' barriers inside a vote's small loop

    def error_from(self, y: jax.Array) -> Measure:
        return lambda z: (z[0][0] != y[0]).astype(z[0].dtype)

    def mean(self, z: jax.Array, axis: int, weights: jax.Array | None = None) -> jax.Array:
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


LOSSES = {loss.name: loss for loss in (SquaredError(), CrossEntropy(), Poisson(), ZeroOne())}


def get_loss(loss: str | Loss) -> Loss:
    if isinstance(loss, Loss):
        return loss
    checks.one_of("loss", loss, LOSSES)
    return LOSSES[loss]
