"""3 x 3 convolution as patches times a matrix.

Under `vmap` over weights, `lax.conv` becomes a grouped convolution, which is slow and on large
activations fails to compile. This form becomes a batched matrix product.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax import devices

OFFSETS = [(i, j) for i in range(3) for j in range(3)]


@jax.custom_vjp
def patches(images: jax.Array) -> jax.Array:
    """`[image, height, width, c]` to `[image, height - 2, width - 2, 9 c]`."""
    rows, columns = images.shape[1] - 2, images.shape[2] - 2
    # A CPU gathers whole vectors twice as fast as it joins slices. The indices have 32 bits.
    if devices.on_cpu() and images.shape[3] % 8 == 0 and images.size < 2**31:
        return _gathered(images).reshape(len(images), rows, columns, -1)
    return jnp.concatenate([images[:, i : i + rows, j : j + columns] for i, j in OFFSETS], -1)


def _gathered(images: jax.Array) -> jax.Array:
    """Each window's three rows, which are runs of three pixels in memory."""
    count, height, width, channels = images.shape
    pixels = jnp.arange(0, images.size, channels, jnp.int32).reshape(count, height, width)
    starts = jnp.stack([pixels[:, i : i + height - 2, :-2] for i in range(3)], -1).reshape(-1, 1)
    runs = lax.GatherDimensionNumbers((1,), (), (0,))
    return lax.gather(images.ravel(), starts, runs, (3 * channels,), mode="promise_in_bounds")


def _unpatch(_: None, g: jax.Array) -> tuple[jax.Array]:
    """The gradient as one fused sum in float32, where autodiff would add nine rounded copies."""
    parts = (
        jnp.pad(part, ((0, 0), (i, 2 - i), (j, 2 - j), (0, 0))).astype(jnp.float32)
        for (i, j), part in zip(OFFSETS, jnp.split(g, 9, -1))
    )
    return (sum(parts, jnp.zeros((), jnp.float32)).astype(g.dtype),)


patches.defvjp(lambda images: (patches(images), None), _unpatch)


def windows_times(windows: jax.Array, weights: jax.Array) -> jax.Array:
    precision = "highest" if windows.dtype == jnp.float32 else None
    flat = windows.reshape(-1, windows.shape[-1])
    if devices.on_cpu() and weights.shape[1] < 32:  # gives the gradient the longer rows
        weights = lax.optimization_barrier(weights.T).T
    product = jnp.matmul(flat, weights.astype(windows.dtype), precision=precision)
    return product.reshape(*windows.shape[:-1], -1)


def convolve(images: jax.Array, weights: jax.Array) -> jax.Array:
    """An unpadded convolution with `weights[9 c, filter]`."""
    spare = 0 if devices.on_cpu() else -len(weights) % 8  # tensor cores take multiples of 8
    windows = jnp.pad(patches(images), [(0, 0)] * 3 + [(0, spare)])
    return windows_times(windows, jnp.pad(weights, [(0, spare), (0, 0)]))
