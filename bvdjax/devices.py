"""What the machine offers: devices, cores and memory."""

import os
from typing import Any

import jax
import psutil

# For CPU programs that we already run on every core. XLA would split their small loops among the
# cores again, which makes some of them ten times slower.
ONE_CORE: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use, which under Slurm is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Bytes that one local device can still hand out."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available // jax.local_device_count()


def float64_devices() -> list[Any]:
    """Where to compute in float64. A TPU has no hardware for it, so its host does the work."""
    return jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)


def capability() -> float:
    """The compute capability of an NVIDIA GPU (9.0 is Hopper), or 0 on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def has_bfloat16() -> bool:
    return jax.default_backend() == "tpu" or capability() >= 8


def describe() -> str:
    """For example `8 x TPU v5 lite`, or `2 CPU cores`."""
    if on_cpu():
        return f"{cores()} CPU cores"
    return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}"


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
    )


def require_host_memory(size: int) -> None:
    """Trained weights are collected on the host, where stacking them takes a second copy."""
    if 2 * size > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"The trials' weights need {2 * size / 1e9:.3g} GB, but the host has {free / 1e9:.3g} "
            "GB free. Use fewer trials, fewer recorded epochs or a narrower network."
        )
