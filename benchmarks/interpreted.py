"""CIFAR-10 through the real Hopper kernel, in JAX's GPU interpreter, beside the portable path.

usage: python -m benchmarks.interpreted [DATA_DIR]
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

from jax._src.pallas.mosaic_gpu.interpret import params

from bvdjax.models import fused, pooling


@contextlib.contextmanager
def interpreted_kernel(detect_races: bool = False) -> Iterator[None]:
    """Have every thread take this CPU for a Hopper GPU, and interpret the kernel."""
    params.set_gpu_interpret_mode(
        params.InterpretGPUParams(detect_races=detect_races, out_of_bounds_reads="uninitialized")
    )
    try:
        with (
            mock.patch.object(fused, "PLATFORM", "cpu"),
            mock.patch.object(pooling, "has_kernel", lambda: True),
        ):
            yield
    finally:
        params.set_gpu_interpret_mode(None)
