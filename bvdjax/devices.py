"""What the machine offers: devices, cores, memory and other hosts."""

import contextlib
import functools
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import jax
import psutil

from bvdjax import checks

ROOT = Path("/")  # where `proc` and `sys` are
JOIN_SECONDS = 3600  # how long a host waits for the others to start

# Compiler options for CPU programs that we already run on every core. XLA would split their small
# loops among the cores again, which makes some of them ten times slower.
ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def on_cpu() -> bool:
    """Whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def host_devices() -> list[jax.Device]:
    """The host's CPU as JAX's devices. There are none if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:
        return []


def float64_devices() -> list[jax.Device]:
    """Where to compute in float64. A TPU has no hardware for it, so its host does the work."""
    if jax.default_backend() != "tpu":
        return jax.local_devices()
    if not host_devices():
        raise ValueError(
            "A TPU has no float64, so bvdjax needs the CPU too. Set JAX_PLATFORMS=tpu,cpu."
        )
    return host_devices()


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Compute in float64 on the CPU, or on the accelerator if JAX may not use the CPU.

    This suits work that passes over host arrays once, and so would gain nothing from a GPU.
    """
    with jax.enable_x64(True), jax.default_device((host_devices() or float64_devices())[0]):
        yield


def capability() -> float:
    """The compute capability of an NVIDIA GPU (9.0 is Hopper), or 0 on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def has_bfloat16() -> bool:
    """Whether the accelerator multiplies bfloat16 matrices in hardware."""
    return jax.default_backend() == "tpu" or capability() >= 8


def describe() -> str:
    """For example `8 x TPU v5 lite`, or `2 CPU cores`."""
    if on_cpu():
        return "1 CPU core" if cores() == 1 else f"{cores()} CPU cores"
    return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}"


def cores() -> int:
    """The cores that this process may use, within the limits of its container or Slurm job."""
    count = os.process_cpu_count() or 1
    for group in _control_groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no quota is written "max" or "-1"
                count = min(count, math.ceil(int(quota) / int(period)))
    return count


def host_memory() -> int:
    """Bytes that the host can still hand out, within the limits of a container or Slurm job."""
    available = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        version_2 = _words(group / "memory.max") + _words(group / "memory.current")
        version_1 = _words(group / "memory.limit_in_bytes")
        version_1 += _words(group / "memory.usage_in_bytes")
        match version_2 or version_1:
            case [limit, used] if limit.isdigit():  # no limit is written "max"
                available = min(available, int(limit) - int(used) + _cached_files(group))
    return max(available, 0)


def free_memory() -> int:
    """Bytes that one local device can still hand out."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and stats.get("bytes_limit", 0) > 0:  # an allocator without a pool has no limit
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return host_memory() // jax.local_device_count()


def require_host_memory(size: int) -> None:
    """Refuse `size` bytes of trained weights unless they fit twice, as stacking them needs."""
    if 2 * size > (available := host_memory()):
        raise ValueError(
            f"The trials' weights need {2 * size / 1e9:.3g} GB, but this process has "
            f"{available / 1e9:.3g} GB of the host's memory left. Use fewer trials, fewer recorded "
            "epochs or a narrower network, or give the job more memory."
        )


def out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that the host or a device ran out of memory."""
    # XLA's own allocator says the first. The CUDA driver, cuBLAS and cuDNN say the others.
    signs = "RESOURCE_EXHAUSTED|out.of.memory|_ALLOC_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(signs, str(error), re.IGNORECASE))


def with_time_limit[Result](function: Callable[[], Result], seconds: float) -> Result:
    """Call `function` in another thread, and raise `TimeoutError` if it has not ended in time.

    Work on a device cannot be interrupted, so a late thread is left behind. It does not keep Python
    from exiting, as a thread of a pool would.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"It did not end within {seconds:g} seconds.")
    return outcome.result()


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's Linux control group and of those around it.

    Any of them may hold the limit: Slurm sets it on the job, above the step and the task. A
    container sees its own group at the top, and then the folders below do not exist.
    """
    folders = []
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        if not controllers:  # version 2, in which all controllers share one tree
            tree = ROOT / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = ROOT / "sys/fs/cgroup" / controller
        else:
            continue
        folders += [tree / level for level in (group, *group.parents)]
    return folders


def _cached_files(group: Path) -> int:
    """Bytes of files that count as a group's memory, but that Linux drops before its limit."""
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], words[1::2]))
    # Version 1 counts the groups inside this one only under "total_".
    names = "active_file", "inactive_file"
    return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in names)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # each system has only some of these files
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def why_gpu_is_unused() -> str | None:
    """The cause and the remedy, if JAX fell back to the CPU beside an NVIDIA GPU.

    Returns:
        None if JAX uses an accelerator, if there is no GPU, or if the user chose the CPU.
    """
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not on_cpu() or hidden or jax.config.jax_platforms == "cpu":
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):  # no driver, or no GPU for this job
        return None
    if not cards.strip():
        return None
    card = cards.splitlines()[0]
    return f"JAX is running on the CPU, and not on the NVIDIA GPU ({card}). {_cuda_fault(card)}"


def _cuda_fault(card: str) -> str:
    """Why JAX cannot use a card, given as `Tesla T4, 550.54.15, 7.5`, and what to do."""
    if sys.platform == "win32":
        return "JAX has no CUDA build for Windows. Run it under WSL2."
    best = "cuda12"
    if numbers := re.search(r", (\d+)[\d.]*, (\d+\.\d+)$", card):
        driver, compute_capability = int(numbers[1]), float(numbers[2])
        if driver < 525:
            return "JAX needs NVIDIA's driver 525 or later. Update the driver."
        if driver >= 580 and compute_capability >= 7.5:
            best = "cuda13"
    plugins = {
        extra: plugin.version
        for extra in ("cuda12", "cuda13")
        for plugin in importlib.metadata.distributions(name=f"jax-{extra}-plugin")
    }
    if not plugins:
        return f'Its CUDA plugin is not installed. Run: pip install "jax[{best}]"'
    if "cuda13" in plugins and best == "cuda12":
        return (
            "Its CUDA 13 plugin needs driver 580 and compute capability 7.5. Run: pip "
            'uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install "jax[cuda12]"'
        )
    if len(plugins) > 1:
        return (
            "Its plugins for CUDA 12 and CUDA 13 are both installed, and they clash. Run: pip "
            "uninstall jax-cuda12-plugin jax-cuda12-pjrt"
        )
    extra, version = plugins.popitem()
    if version != jax.__version__:
        return (
            f"Its CUDA plugin is version {version}, but JAX is {jax.__version__}. "
            f'Run: pip install "jax[{extra}]"'
        )
    return (
        "Its CUDA plugin did not start, and JAX's log above says why. Often LD_LIBRARY_PATH "
        "leads to another CUDA: unset it. If the plugin was just installed, restart Python."
    )


@functools.cache
def warn_if_gpu_unused() -> None:
    """Warn, once in a process, if JAX fell back to the CPU beside an NVIDIA GPU."""
    if cause := why_gpu_is_unused():
        checks.warn(cause, RuntimeWarning)


def join_hosts() -> None:
    """Join the other processes of a Slurm, Open MPI or TPU pod job. Call it before using JAX.

    A process uses all the GPUs that it sees if it is alone on its host, if Slurm gave it GPUs of
    its own, or if it sees fewer GPUs than its host has processes. Otherwise it takes the one GPU of
    its local rank. Hosts may start up to an hour apart.

    Example:
        >>> import bvdjax
        >>> bvdjax.join_hosts()  # doctest: +SKIP
    """
    if jax.distributed.is_initialized():
        return
    # JAX's preemption service would swallow SIGTERM, on which a run saves its work and stops.
    jax.config.update("jax_enable_preemption_service", False)
    # Given None, JAX keeps only the GPU of the process's local rank. Given no ids, it keeps all.
    keep_all = _has_gpus_to_itself() and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    try:
        jax.distributed.initialize(
            local_device_ids=[] if keep_all else None, initialization_timeout=JOIN_SECONDS
        )
    except ValueError as error:
        raise ValueError(
            f"There is no job to join ({error}) Start the command with srun or mpirun, or on "
            "each host of a TPU pod."
        ) from error
    # The hosts list their devices to each other at JAX's first use, and wait only two minutes for
    # that. Now they are in step; after loading their data they may not be.
    jax.devices()


def _has_gpus_to_itself() -> bool:
    """Whether this process is alone on its host, or sees only GPUs that are meant for it."""
    environ = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environ:
        on_this_host = float(environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    elif "SLURM_GPUS_PER_TASK" in environ:
        return True
    else:
        tasks, hosts = environ.get("SLURM_NTASKS", 1), environ.get("SLURM_STEP_NUM_NODES", 1)
        on_this_host = int(tasks) / int(hosts)
    if on_this_host <= 1:
        return True
    # Processes that share their GPUs see at least one for each of them.
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and len(visible.split(",")) < on_this_host
