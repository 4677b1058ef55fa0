"""How fast this machine is, for saying how long a run will take."""

import time

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def product_rate(size: int = 768, dtype: DTypeLike = jnp.float32) -> float:
    """The measured floating-point operations per second of a square matrix product."""
    matrix, best = jnp.ones((size, size), dtype), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready(jnp.matmul(matrix, matrix))
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
