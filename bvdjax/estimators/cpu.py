"""Faster forms of the estimator's innermost operations, for float64 on a CPU.

There XLA's own `exp` divides, its reductions over a leading axis are slow, and it recomputes a
value in every loop that uses it. These forms are as exact, but are not meant to be differentiated.
docs/performance.md gives what each one earns.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

from bvdjax.estimators.arithmetic import (
    MOST_SLABS,
    Arithmetic,
    polynomial,
    slabs,
    smaller_and_larger,
)
from bvdjax.types import PyTree

LN2 = math.log(2)
MANTISSA, BIAS = 52, 1023  # a float64's bits below its exponent, and that exponent's zero

# (2^r - 1) / r on [-1/2, 1/2]: its Taylor series, shortened in the Chebyshev basis.
_EXP2 = (
    Polynomial([LN2**k / math.factorial(k) for k in range(1, 18)])
    .convert(kind=Chebyshev, domain=(-0.5, 0.5))
    .truncate(11)
    .convert(kind=Polynomial)
    .coef.tolist()
)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint64)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float64)


@jax.jit
def _exp(x: jax.Array) -> jax.Array:
    """`exp(x) = 2^n 2^r`, where `n` is whole and `|r| <= 1/2`.

    Adding `2^52` puts `n` in a float's lowest bits, from where a shift makes it an exponent. The
    lowest `n` gives the bits of 0.
    """
    power = x * (1 / LN2)
    power = jnp.where(power < -BIAS, -BIAS, power)
    n = jnp.round(power)
    scale = _float(_bits(n + (2.0**MANTISSA + BIAS)) << MANTISSA)
    return polynomial([1, *_EXP2], power - n) * scale


@functools.partial(jax.jit, static_argnames=("combine", "axis"))
def _fold(combine: Callable[..., jax.Array], x: jax.Array, axis: int = 0) -> jax.Array:
    """Reduce an axis in rounds, each of which combines its slabs element by element."""
    while (length := x.shape[axis]) > 1:
        divides_well = len(slabs(x, axis)) >= min(4, length)
        left_over = 0 if divides_well else length % MOST_SLABS  # joins the next round
        even, rest = jnp.split(lax.optimization_barrier(x), [length - left_over], axis)
        x = jnp.concatenate([functools.reduce(combine, slabs(even, axis)), rest], axis)
    return x.squeeze(axis)


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    return smaller_and_larger(a, b)[1]


class CpuFloat64(Arithmetic):
    """The operations of `Arithmetic`, in their forms for float64 on a CPU."""

    def exp(self, x: jax.Array) -> jax.Array:
        return _exp(x)

    def max(self, x: jax.Array) -> jax.Array:
        return self.stored(_fold(_larger, x))

    def sum(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return _fold(lax.add, x, axis)

    def stored(self, value: PyTree) -> PyTree:
        return lax.optimization_barrier(value)
