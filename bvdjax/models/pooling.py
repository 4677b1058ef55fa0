"""The CNN's last hidden layer: a fused kernel where it passes a self-test, else plain XLA."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import checks, devices
from bvdjax.models import tuning
from bvdjax.models.convolution import convolve, patches, windows_times

TOLERANCE = 0.01  # of the kernel's relative errors; bfloat16's rounding gives 0.003
# The self-test compiles two small programs. The kernel's threads wait for each other, so a fault in
# it may well show as a hang.
SELF_TEST_SECONDS = 120
ANSWER_SECONDS = 30  # for a trivial sum, which shows whether the GPU still works


def pooled_convolution(images: jax.Array, weights: jax.Array) -> jax.Array:
    """The mean over positions of `relu(convolve(images, weights))`: `[image, unit]` in float32."""
    if not tuning.enabled():
        return jax.nn.relu(convolve(images, weights)).mean((1, 2), dtype=jnp.float32)
    return pooled_relu(patches(images).reshape(len(images), -1, len(weights)), weights)


def pooled_relu(windows: jax.Array, weights: jax.Array) -> jax.Array:
    """The mean over positions of `relu(windows @ weights)`, by the best path.

    Args:
        windows: `[image, position, 144]`.
        weights: `[144, unit]`, in float32.

    Returns:
        `[image, unit]`, in float32.
    """
    # A `shard_map` that tracks which values vary over devices cannot see into a kernel.
    tracked = any(jax.typeof(a).manual_axis_type.varying for a in (windows, weights))
    if windows.dtype == jnp.bfloat16 and not tracked and has_kernel() and kernel_works():
        return fused(windows, weights)
    return portable(windows, weights)


def portable(windows: jax.Array, weights: jax.Array) -> jax.Array:
    """`pooled_relu` in plain XLA, which stores every activation."""
    return jax.nn.relu(windows_times(windows, weights)).mean(1, dtype=jnp.float32)


def fused(windows: jax.Array, weights: jax.Array) -> jax.Array:
    """`pooled_relu` by the Hopper kernel, for bfloat16 windows."""
    from bvdjax.models import fused  # importing Mosaic GPU is slow, and may fail

    return fused.pooled_relu(windows, weights)


def has_kernel() -> bool:
    """Whether the device is a Hopper GPU, and the user has not turned its kernel off."""
    return devices.capability() == 9 and os.environ.get("BVDJAX_KERNEL") != "0"


def kernel_errors(
    images: int = 5, positions: int = 200, units: int = 140, trials: int = 2
) -> dict[str, float]:
    """Run the kernel on random inputs, and compare it with the portable path in float32.

    The default sizes fill several tiles of positions and of units, the last of them in part.

    Returns:
        The relative errors of the value and of both gradients. Each should be under `TOLERANCE`.
    """
    rng = np.random.default_rng(0)
    windows = rng.normal(size=(trials, images, positions, 144)).clip(0).astype(jnp.bfloat16)
    # Weights that bfloat16 holds exactly give both paths the same mask.
    weights = rng.normal(size=(trials, 144, units)).astype(jnp.bfloat16).astype(np.float32)
    g = rng.normal(size=(trials, images, units)).astype(np.float32)

    def results(path: Callable[..., jax.Array], windows: np.ndarray) -> list[np.ndarray]:
        def one_trial(windows: jax.Array, weights: jax.Array, g: jax.Array) -> list[jax.Array]:
            value, pull_back = jax.vjp(path, windows, weights)
            return [value, *pull_back(g)]

        arrays = jax.jit(jax.vmap(one_trial))(windows, weights, g)
        return [np.asarray(a, np.float32) for a in arrays]

    names = "value", "windows' gradient", "weights' gradient"
    pairs = zip(results(fused, windows), results(portable, windows.astype(np.float32)))
    return {
        name: float(np.linalg.norm(ours - expected) / np.linalg.norm(expected))
        for name, (ours, expected) in zip(names, pairs)
    }


@functools.cache
def kernel_works() -> bool:
    """Whether the kernel runs in time and agrees with the portable path. Warns, once, if not.

    Raises:
        RuntimeError: If the kernel has left the GPU unable to run the portable path either.
    """
    try:  # The caller is usually being traced. Another thread is outside its trace.
        errors = devices.with_time_limit(kernel_errors, SELF_TEST_SECONDS)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        fault = f"failed ({type(error).__name__}: {first_line})"
    else:
        if all(size < TOLERANCE for size in errors.values()):
            return True
        fault = f"disagrees with the portable path (relative errors: {errors})"
    try:  # A kernel that hangs or crashes on a GPU takes that GPU from the whole process.
        devices.with_time_limit(_use_the_device, ANSWER_SECONDS)
    except Exception as error:
        raise RuntimeError(
            f"The Hopper kernel {fault}, and the GPU no longer answers. Start Python again with "
            "BVDJAX_KERNEL=0 in the environment, which takes the portable path. Please report "
            "this, with the output of `bvdjax check`."
        ) from error
    checks.warn(
        f"The Hopper kernel {fault}. The CNN takes the portable path, which is slower and gives "
        "the same results. Please report this, with the output of `bvdjax check`.",
        RuntimeWarning,
    )
    return False


def _use_the_device() -> float:
    return float(jnp.ones(8).sum())
