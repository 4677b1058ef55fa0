"""The numerical operations that the losses are written in.

Many take `Slabs`: an array with the outputs on its first axis, cut along that axis into a list of
equal parts. One slab always works. Several are combined element by element, which XLA fuses into
one loop over examples, and runs several times faster than a reduction.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.types import PyTree

type Slabs = list[jax.Array]

MOST_SLABS = 16
SMALL_STEP = 0.1  # the range of `exp_excess`


def slabs(z: jax.Array, axis: int = 0) -> Slabs:
    """`z` in as many equal parts along an axis as one fused loop should combine."""
    count = max(n for n in range(1, MOST_SLABS + 1) if z.shape[axis] % n == 0)
    return list(jnp.split(z, count, axis))


def slabs_like(z: jax.Array, other: Slabs) -> Slabs:
    return list(jnp.split(z, len(other)))


def smaller_and_larger(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The smaller and the larger. At a tie `jnp.maximum` would mix their derivatives."""
    swap = lax.gt(a, b)
    return lax.select(swap, b, a), lax.select(swap, a, b)


@jax.jit
def below(x: jax.Array, top: jax.Array) -> jax.Array:
    """`x - top`, where `top` is the maximum of `x`: exactly 0 at that maximum.

    If `x` is a product, CPUs and GPUs would fuse a plain subtraction with it, and so miss the
    rounding that `top` has had.
    """
    return smaller_and_larger(x, jnp.broadcast_to(top, x.shape))[0] - top


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Horner's rule on the even and the odd powers, which a core can work on side by side."""
    square = x * x

    def horner(coefficients: Sequence[float]) -> jax.Array | float:
        head, *tail = coefficients
        return head + square * horner(tail) if tail else head

    return horner(coefficients[::2]) + x * horner(coefficients[1::2])


def exp_excess(x: jax.Array) -> jax.Array:
    """`exp(x) - 1 - x` for `|x| < SMALL_STEP`, by its series, since the difference would cancel."""
    return polynomial([1 / math.factorial(k) for k in range(2, 12)], x) * x * x


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """JAX's own operations. `cpu.CpuFloat64` replaces some of them by faster ones."""

    def exp(self, x: jax.Array) -> jax.Array:
        """The exponential of numbers up to 0."""
        return jnp.exp(x)

    def max(self, x: jax.Array) -> jax.Array:
        """The maximum over the first axis. It need not notice a NaN."""
        return jnp.max(x, axis=0)

    def sum(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return jnp.sum(x, axis=axis)

    def stored(self, value: PyTree) -> PyTree:
        """`value` itself, marked as too expensive to compute again at each of its uses."""
        return value

    def total(self, parts: Iterable[jax.Array]) -> jax.Array:
        """The sum over outputs of an array in slabs."""
        return self.sum(functools.reduce(jnp.add, parts))

    def log_sum_exp(self, z: Slabs) -> tuple[jax.Array, jax.Array]:
        """The log-sum-exp over outputs as `top + rest`, each part with a small relative error."""
        # The largest output adds exactly 1 to the sum. Leaving it out keeps the others' digits.
        leaders, others = z[0], []
        for part in z[1:]:
            other, leaders = smaller_and_larger(leaders, part)
            others.append(other)
        if len(leaders) == 1:
            top = self.stored(leaders[0])
            excess = self.total(self.exp(part - top) for part in others)
        else:
            top = lax.stop_gradient(self.max(leaders))
            lead = below(leaders, top)
            is_top = (lead == 0).astype(top.dtype)
            excess = self.total([self.exp(lead) - is_top, *(self.exp(a - top) for a in others)])
            excess += self.sum(is_top) - 1  # outputs that tie for the top
        return top, self.stored(jnp.log1p(self.stored(excess)))

    def log_softmax(self, z: Slabs) -> tuple[Slabs, jax.Array]:
        """The log-probabilities as `shifted - log_sum`, each part with a small relative error."""
        top, log_sum = self.log_sum_exp(z)
        return [below(part, top) for part in z], log_sum

    def exponentials(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The maximum over outputs, and `exp(z - maximum)`."""
        top = self.max(z)
        return top, self.exp(z - top)
