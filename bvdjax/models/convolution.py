"""3 x 3 convolution as patches times a matrix.

Under `vmap` over weights, `lax.conv` becomes a grouped convolution, which is slow and on large
activations fails to compile. This form becomes a batched matrix product.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.models import tuning
from bvdjax.models.dense import full_precision, product


def patches(images: jax.Array) -> jax.Array:
    """`[image, height, width, c]` to `[image, height - 2, width - 2, 9 c]`."""
    rows, columns = images.shape[1] - 2, images.shape[2] - 2
    exact = images.astype(jnp.float32)  # so that the gradient's nine parts are added in float32
    views = [exact[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
    return jnp.concatenate([view.astype(images.dtype) for view in views], axis=-1)


def windows_times(windows: jax.Array, weights: jax.Array) -> jax.Array:
    """`windows[..., d] @ weights[d, filter]`, in the windows' dtype."""
    flat = windows.reshape(-1, windows.shape[-1])
    return product("nd,df->nf", flat, weights.astype(flat.dtype)).reshape(*windows.shape[:-1], -1)


def convolve(images: jax.Array, weights: jax.Array) -> jax.Array:
    """An unpadded convolution with `weights[9 c, filter]`."""
    if not tuning.enabled():
        filters = weights.reshape(3, 3, images.shape[-1], -1).astype(images.dtype)
        return lax.conv_general_dilated(
            images,
            filters,
            window_strides=(1, 1),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=full_precision(images),
        )
    padding = -len(weights) % 8  # tensor cores take multiples of 8
    windows = jnp.pad(patches(images), [(0, 0), (0, 0), (0, 0), (0, padding)])
    return windows_times(windows, jnp.pad(weights, [(0, padding), (0, 0)]))
