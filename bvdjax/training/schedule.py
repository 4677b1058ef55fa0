"""What changes from epoch to epoch: the learning rate and the order of the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bvdjax.training.settings import Training


def paper_optimizer(training: Training, steps: int, scale: float) -> optax.GradientTransformation:
    """SGD with momentum, at a rate that is constant within each epoch of `steps` steps."""
    assert training.learning_rate is not None
    peak = training.learning_rate * scale

    def rate(step: jax.Array) -> jax.Array:
        epoch = step // steps
        warm = jnp.minimum((epoch + 1).astype(jnp.float32) / max(training.warmup, 1), 1)
        every = training.decay_every or training.epochs + 1
        cuts = (jnp.maximum(epoch - training.warmup, 0) // every).astype(jnp.float32)
        return peak * warm * jnp.float32(0.99) ** cuts

    return optax.sgd(rate, momentum=training.momentum)


def mean_field_rate(x: np.ndarray, y: np.ndarray, loss: str) -> float:
    """A rate that trains the mean-field MLP on this data, well inside the edge of stability.

    The loss's curvature grows with the inputs' squared norm, and in regression with the targets.
    """
    sample = x[:: len(x) // 4096 + 1].astype(np.float64)
    curvature = 1 + (sample**2).sum() / len(sample)
    if loss != "cross_entropy":
        curvature *= max(1, float(np.sqrt(np.mean(np.square(y, dtype=np.float64)))))
    return float(f"{(3 if loss == 'cross_entropy' else 0.3) / curvature:.2g}")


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
    return lax.scan(one_round, jnp.arange(count, dtype=jnp.uint32), bits, unroll=4)[0].astype(
        jnp.int32
    )
