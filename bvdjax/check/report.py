"""Which checks suit the device, and the report that they make."""

import os
import platform
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import jax

from bvdjax import devices
from bvdjax.check import speeds, values
from bvdjax.models import pooling

PACKAGES = ("bvdjax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy")
PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
SETTINGS = ("JAX_PLATFORMS", "JAX_ENABLE_X64", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES", "BVDJAX_KERNEL")
CHECK_SECONDS = 300  # after which a check is taken to hang

# Training gets more room than rounding needs, because rounding may switch a ReLU on or off.
TRAINING_TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}

type Line = tuple[str, str]  # "ok", "FAILED" or "speed", and what was found
type Check = Callable[[], Line]


def machine() -> list[str]:
    """The lines that a bug report needs about the hardware and the software."""
    installed = (d for name in (*PACKAGES, *PLUGINS) for d in metadata.distributions(name=name))
    versions = {distribution.name: distribution.version for distribution in installed}
    runtime = " ".join(jax.devices()[0].client.platform_version.split())
    lines = [
        f"{devices.describe()} ({runtime}), {devices.free_memory() / 1e9:.1f} GB free",
        f"{platform.platform()}, Python {platform.python_version()}",
        ", ".join(f"{name} {version}" for name, version in versions.items()),
    ]
    return lines + [f"{name}={os.environ[name]}" for name in SETTINGS if name in os.environ]


def checks(timed: bool = True) -> dict[str, Check]:
    """The checks for this device, by name, in the order in which to run them."""
    dtypes = ["float32", "bfloat16"] if devices.has_bfloat16() else ["float32"]
    chosen: dict[str, Check] = {"device": _device}
    for loss in "cross_entropy", "squared_error", "poisson":
        chosen[f"estimator, {loss}"] = _within(1e-9, values.estimator_error, loss)
    chosen["estimator, under jit"] = _within(1e-3, values.traced_estimator_error)
    for dtype in dtypes:
        tolerance = TRAINING_TOLERANCE[dtype]
        chosen[f"training, MLP, {dtype}"] = _within(tolerance, values.mlp_training, dtype)
        chosen[f"training, CNN, {dtype}"] = _within(tolerance, values.cnn_training, dtype)
    # Where hardware has short floats, JAX by default rounds a user's products to them.
    tolerance = TRAINING_TOLERANCE[dtypes[-1]]
    chosen["training, a Flax CNN"] = _within(tolerance, values.own_model_training)
    chosen["terms of a trained MLP"] = _within(1e-3, values.trained_network_terms)
    if pooling.has_kernel():
        chosen["kernel, one tile"] = _within(pooling.TOLERANCE, values.kernel_error, 3, 16, 5)
        chosen["kernel, many tiles"] = _within(pooling.TOLERANCE, values.kernel_error, 17, 784, 300)
    if timed:
        dtype = dtypes[-1]
        chosen[f"matrix product, {dtype}"] = _timed(partial(speeds.matrix_product, dtype))
        chosen[f"MLP, {dtype}"] = _timed(partial(speeds.mlp_step, dtype))
        chosen[f"CNN, {dtype}"] = _timed(partial(speeds.cnn_step, dtype))
        chosen["estimator"] = _timed(speeds.time_estimator)
        if pooling.has_kernel():
            chosen["kernel"] = _timed(speeds.time_kernel)
    return chosen


def _device() -> Line:
    cause = devices.why_gpu_is_unused()
    return ("FAILED", cause) if cause else ("ok", f"JAX computes on {devices.describe()}")


def _within(tolerance: float, measure_error: Callable[..., float], *arguments: object) -> Check:
    def check() -> Line:
        error = measure_error(*arguments)
        status = "ok" if error <= tolerance else "FAILED"
        return status, f"relative error {error:.0e}, allowed {tolerance:g}"

    return check


def _timed(measure: Callable[[], str]) -> Check:
    return lambda: ("speed", measure())


def run(chosen: dict[str, Check]) -> int:
    """Print a line for each check as it ends, and return how many failed."""
    failures = 0
    for name, check in chosen.items():
        try:
            status, finding = devices.with_time_limit(check, CHECK_SECONDS)
        except TimeoutError as error:  # the later checks would wait behind it on the device
            print(f"{'FAILED':7}{name:28}{error} The other checks are left out.", flush=True)
            return failures + 1
        except Exception as error:  # one broken part must not hide the state of the others
            status, finding = "FAILED", _summary(error)
        failures += status == "FAILED"
        print(f"{status:7}{name:28}{finding}", flush=True)
    return failures


def _summary(error: Exception) -> str:
    """The error on one line, with the last place in bvdjax that it passed through."""
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(last.filename).relative_to(package)}:{last.lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:500]}"
