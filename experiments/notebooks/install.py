"""Install the clone that holds this file into the running notebook, keeping its accelerator.

A plain `pip install` goes wrong in Colab twice. It upgrades JAX and leaves the old CUDA plugin or
libtpu behind, so that JAX falls back to the CPU. And it upgrades NumPy, which the kernel has
already imported, so that the next import fails with an obscure error. This file brings the plugin
along, and asks for a restart. It imports nothing that pip might replace.
"""

import importlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
CUDA_EXTRAS = ("cuda13", "cuda12")
REPLACED = "BVDJAX_REPLACED_PACKAGES"  # an environment variable, which lasts until the restart


def accelerator() -> str:
    """What this runtime has, by JAX's name for it: "gpu", "tpu" or "cpu"."""
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
        if listing.returncode == 0:
            return "gpu"
    if {"TPU_ACCELERATOR_TYPE", "COLAB_TPU_1VM"} & set(os.environ) or Path("/dev/accel0").exists():
        return "tpu"
    return "cpu"


def version(package: str) -> str | None:
    """The version that is installed now, if any."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def jax_requirement(platform: str) -> str:
    """JAX with the extra for `platform`. A CUDA plugin that is there already suits the driver."""
    if platform == "gpu":
        installed = (extra for extra in CUDA_EXTRAS if version(f"jax-{extra}-plugin"))
        return f"jax[{next(installed, 'cuda13')}]"
    return "jax[tpu]" if platform == "tpu" else "jax"


def imported_packages() -> dict[str, str | None]:
    """The version of each package that this process has imported."""
    owners = metadata.packages_distributions()
    return {name: version(name) for module in list(sys.modules) for name in owners.get(module, ())}


def pip(*arguments: str) -> None:
    """Run pip for this interpreter, and show its output only if it fails."""
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    importlib.invalidate_caches()
    if finished.returncode:
        raise RuntimeError(f"pip failed:\n{finished.stdout}{finished.stderr}")


def install(platform: str) -> None:
    """Install bvdjax and JAX, and stop if that replaced a package that is already imported."""
    imported = imported_packages()
    pip("install", str(SOURCE), jax_requirement(platform))
    for extra in CUDA_EXTRAS:  # JAX prints a long traceback for a plugin of another version
        if version(f"jax-{extra}-plugin") not in (None, version("jaxlib")):
            pip("uninstall", "--yes", f"jax-{extra}-plugin", f"jax-{extra}-pjrt")
    if replaced := [name for name, loaded in imported.items() if version(name) != loaded]:
        os.environ[REPLACED] = ", ".join(replaced)
    if REPLACED in os.environ:
        raise RuntimeError(
            "bvdjax is installed, and Python must restart once. Choose Runtime > Restart session "
            f"and run all. (It had already imported older versions of {os.environ[REPLACED]}.)"
        )


def require(platform: str) -> None:
    """Stop with the cause unless JAX computes on `platform`."""
    import jax

    from bvdjax import devices

    if platform != "cpu" and jax.default_backend() != platform:
        cause = devices.why_gpu_is_unused() or (
            f"JAX {jax.__version__} is running on the {jax.default_backend().upper()}, with "
            f"JAX_PLATFORMS set to {jax.config.jax_platforms} and libtpu at {version('libtpu')}."
        )
        raise RuntimeError(
            f"This runtime's {platform.upper()} is lost. {cause} To start afresh, choose "
            "Runtime > Disconnect and delete runtime."
        )
    print(f"bvdjax is ready, with JAX {jax.__version__} on {devices.describe()}.")


if __name__ == "__main__":
    print("Installing bvdjax. This takes a minute or two.")
    install(accelerator())
    require(accelerator())
