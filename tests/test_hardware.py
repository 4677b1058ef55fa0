"""A GPU that JAX does not use is reported, and the processes of a job find their GPUs."""

import json
import os
import socket
import sys

import commands
import jax
import pytest

from bvdjax import devices

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not devices.on_cpu(), reason="stands in for NVIDIA's Linux tools"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Put an `nvidia-smi` on the PATH, and the metadata of some CUDA plugins in Python's reach."""

    def equip(answer, status=0, **plugins):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        for extra, version in plugins.items():
            (folder := tmp_path / f"jax_{extra}_plugin-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: jax-{extra}-plugin\nVersion: {version}\n")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    yield equip
    jax.config.update("jax_platforms", platforms)
    devices.warn_if_gpu_unused.cache_clear()


@pytest.mark.parametrize(
    ("card", "plugins", "cause"),
    [
        ("Tesla T4, 550.54.15, 7.5", {}, 'not installed. Run: pip install "jax[cuda12]"'),
        ("NVIDIA H100, 580.82.07, 9.0", {}, 'not installed. Run: pip install "jax[cuda13]"'),
        ("Tesla V100, 580.82.07, 7.0", {}, 'not installed. Run: pip install "jax[cuda12]"'),
        ("Tesla T4, 580.82.07, [N/A]", {}, 'not installed. Run: pip install "jax[cuda12]"'),
        ("Tesla T4, 580.82.07, 7.5", {"cuda12": "0.7.2"}, f"0.7.2, but JAX is {jax.__version__}"),
        ("Tesla T4, 550.54.15, 7.5", {"cuda13": jax.__version__}, "needs driver 580"),
        ("Tesla T4, 515.65.01, 7.5", {"cuda12": jax.__version__}, "driver 525 or later"),
        ("Tesla T4, 550.54.15, 7.5", {"cuda12": jax.__version__}, "LD_LIBRARY_PATH"),
    ],
)
def test_an_unused_gpu_gets_its_cause(machine, card, plugins, cause):
    machine(card, **plugins)
    assert card in devices.why_gpu_is_unused()
    assert cause in devices.why_gpu_is_unused()


def test_the_warning_comes_once(machine):
    machine("Tesla T4, 550.54.15, 7.5")
    devices.warn_if_gpu_unused.cache_clear()
    with pytest.warns(RuntimeWarning, match="JAX is running on the CPU") as caught:
        devices.warn_if_gpu_unused()
        devices.warn_if_gpu_unused()
    assert len(caught) == 1


def test_no_gpu_or_a_chosen_cpu_is_no_fault(machine, monkeypatch):
    assert devices.why_gpu_is_unused() is None
    machine("No devices were found", status=6)
    assert devices.why_gpu_is_unused() is None
    machine("Tesla T4, 550.54.15, 7.5")
    assert devices.why_gpu_is_unused()
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert devices.why_gpu_is_unused() is None
    jax.config.update("jax_platforms", "cpu")
    assert devices.why_gpu_is_unused() is None


JOIN = """
import json, jax
from bvdjax import devices
jax.config.update("jax_cpu_collectives_implementation", None)
devices.join_hosts()
devices.join_hosts()
gpus = jax.config.read("jax_cuda_visible_devices")
print(json.dumps([jax.process_index(), jax.process_count(), gpus]))
"""


@pytest.fixture
def loopback(monkeypatch):
    """Keep JAX from looking for any cluster but the test's, and from listening beyond loopback."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "KUBERNETES_", "CUDA_VISIBLE", "JAX_COORDINATOR")):
            monkeypatch.delenv(name)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_COORDINATOR_PORT", str(port))
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", f"127.0.0.1:{port}")


def slurm(rank, hosts, **more):
    job = {"JOB_ID": 7, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "STEP_NUM_NODES": hosts}
    job |= {"PROCID": rank, "LOCALID": rank if hosts == 1 else 0}
    return {f"SLURM_{name}": str(value) for name, value in job.items()} | more


def open_mpi(rank, hosts):
    job = {"SIZE": 2, "RANK": rank, "LOCAL_SIZE": 2 // hosts}
    job |= {"LOCAL_RANK": rank if hosts == 1 else 0}
    launcher = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in job.items()} | launcher


@pytest.mark.parametrize(
    ("environments", "gpus"),
    [
        ([slurm(0, hosts=2), slurm(1, hosts=2, CUDA_VISIBLE_DEVICES="0,1,2,3")], ["all", "all"]),
        pytest.param(
            [slurm(0, hosts=1), slurm(1, hosts=1, CUDA_VISIBLE_DEVICES="0,1")],
            ["0", "1"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [slurm(0, 1, SLURM_GPUS_PER_TASK="2"), slurm(1, 1, CUDA_VISIBLE_DEVICES="1")],
            ["all", "all"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [open_mpi(0, hosts=2), open_mpi(1, hosts=2) | {"JAX_LOCAL_DEVICE_IDS": "2,3"}],
            ["all", "2,3"],
            marks=pytest.mark.slow,
        ),
        pytest.param([open_mpi(0, 1), open_mpi(1, 1)], ["0", "1"], marks=pytest.mark.slow),
    ],
)
def test_each_process_of_a_job_gets_its_gpus(loopback, environments, gpus):
    processes = [commands.start(JOIN, **environment) for environment in environments]
    for rank, process in enumerate(processes):
        assert json.dumps([rank, 2, gpus[rank]]) in commands.finish(process)


def test_outside_a_job_there_is_nothing_to_join(loopback):
    assert "Start the command with srun or mpirun" in commands.finish(commands.start(JOIN), 1)


def test_a_single_core_is_named_in_the_singular(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert devices.describe() == "1 CPU core"
