"""The operations in the estimator's innermost loop, and faster forms of them for float64 on a CPU.

There XLA's own `exp` divides, its `log1p` is not vectorised, and its reductions are slow over a
leading axis. With the forms here a log-sum-exp takes under half the time, and is as exact. They are
not meant to be differentiated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial


class Arithmetic(NamedTuple):
    exp: Callable[[jax.Array], jax.Array]  # for arguments up to 0
    log1p: Callable[[jax.Array], jax.Array]  # for finite arguments
    max: Callable[[jax.Array], jax.Array]  # over the first axis; may drop a NaN
    sum: Callable[..., jax.Array]  # over the first axis, or over `axis=`
    below: Callable[[jax.Array, jax.Array], jax.Array]  # x - top, and exactly 0 where x is the top
    stored: Callable[[Any], Any]  # the identity, for values that should be computed only once


MOST_SLABS = 16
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
_ATANH = [1 / k for k in range(1, 21, 2)]  # atanh(s) / s, in powers of s^2


def slabs(z: jax.Array, axis: int = 0) -> list[jax.Array]:
    """`z` in as many equal parts along an axis as one fused loop should combine."""
    count = max(n for n in range(1, MOST_SLABS + 1) if z.shape[axis] % n == 0)
    return list(jnp.split(z, count, axis))


def ordered(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The smaller and the larger. At a tie `jnp.maximum` would mix their derivatives."""
    swap = lax.gt(a, b)
    return lax.select(swap, b, a), lax.select(swap, a, b)


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Horner's rule on the even and the odd powers, which a core can work on side by side."""
    square = x * x

    def horner(coefficients: Sequence[float]) -> Any:
        head, *tail = coefficients
        return head + square * horner(tail) if tail else head

    return horner(coefficients[::2]) + x * horner(coefficients[1::2])


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint64)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float64)


@jax.jit
def _exp(x: jax.Array) -> jax.Array:
    """`2^n 2^r`, with `n` whole. Adding `2^52` moves it into the low bits; `-BIAS` gives 0."""
    power = x * (1 / LN2)
    power = jnp.where(power < -BIAS, -BIAS, power)
    n = jnp.round(power)
    scale = _float(_bits(n + (2.0**MANTISSA + BIAS)) << MANTISSA)
    return polynomial([1, *_EXP2], power - n) * scale


@jax.jit
def _log1p(x: jax.Array) -> jax.Array:
    """`n log 2 + log((1 + x) / 2^n)`, with `2^n` so near `1 + x` that atanh's series is short."""
    exponent = _bits((1 + x) * math.sqrt(2)) >> MANTISSA
    n = _float(exponent | _bits(jnp.float64(2.0**MANTISSA))) - (2.0**MANTISSA + BIAS)
    nearest = _float(exponent << MANTISSA)
    s = (x - (nearest - 1)) / (x + (nearest + 1))
    return n * LN2 + 2 * s * polynomial(_ATANH, s * s)


@jax.jit
def _below(x: jax.Array, top: jax.Array) -> jax.Array:
    """If `x` is a product, `x - top` would be fused with it, and so miss the rounding of `top`."""
    return ordered(x, jnp.broadcast_to(top, x.shape))[0] - top


@functools.partial(jax.jit, static_argnames=("combine", "axis"))
def _fold(combine: Callable[..., jax.Array], x: jax.Array, axis: int = 0) -> jax.Array:
    """Reduce an axis slab by slab. What is left over from even slabs waits for the next round."""
    while (length := x.shape[axis]) > 1:
        spare = length % MOST_SLABS if len(slabs(x, axis)) < min(4, length) else 0
        even, rest = jnp.split(lax.optimization_barrier(x), [length - spare], axis)
        x = jnp.concatenate([functools.reduce(combine, slabs(even, axis)), rest], axis)
    return x.squeeze(axis)


PLAIN = Arithmetic(
    exp=jnp.exp,
    log1p=jnp.log1p,
    max=functools.partial(jnp.max, axis=0),
    sum=functools.partial(jnp.sum, axis=0),
    below=jnp.subtract,
    stored=lambda value: value,
)
CPU_FLOAT64 = Arithmetic(
    exp=_exp,
    log1p=_log1p,
    max=jax.jit(lambda x: lax.optimization_barrier(_fold(lambda a, b: ordered(a, b)[1], x))),
    sum=functools.partial(_fold, lax.add),
    below=_below,
    stored=lax.optimization_barrier,
)
