"""The order of the rows in an epoch."""

import jax
import jax.numpy as jnp
from jax import lax


def shuffled(key: jax.Array, count: int) -> jax.Array:
    """A random permutation of `count` rows, by the swap-or-not shuffle (Hoang et al., 2012).

    `jax.random.permutation` sorts, which on a CPU takes longer than a narrow network's epoch.
    Each round pairs every position with its mirror image, and swaps a pair on a hashed coin.
    """
    size = jnp.uint32(count)

    def one_round(position: jax.Array, bits: jax.Array) -> tuple[jax.Array, None]:
        mirror = bits[0] + size - position
        mirror = jnp.where(mirror >= size, mirror - size, mirror)
        coin = (jnp.maximum(position, mirror) ^ bits[1]) * jnp.uint32(0x85EBCA6B)
        coin = (coin ^ (coin >> 15)) * jnp.uint32(0xC2B2AE35)
        return jnp.where(coin >> 31 == 1, mirror, position), None

    bits = jax.random.bits(key, (32, 2), jnp.uint32)
    bits = bits.at[:, 0].set(bits[:, 0] % size)
    positions, _ = lax.scan(one_round, jnp.arange(count, dtype=jnp.uint32), bits, unroll=4)
    return positions.astype(jnp.int32)
