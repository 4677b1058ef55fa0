"""A GPU that JAX does not use is reported, and the processes of a job find their GPUs."""

import json
import os
import socket
import sys
import types
from unittest import mock

import commands
import frameworks
import jax
import pytest

from bvdjax import devices

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not devices.on_cpu(), reason="stands in for NVIDIA's Linux tools"
)
BOTH = {"cuda12": "0.10.2", "cuda13": jax.__version__}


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
        ("Tesla T4, 580.82.07, 7.5", BOTH, "pip uninstall jax-cuda12-plugin"),
        ("Tesla T4, 550.54.15, 7.5", BOTH, "pip uninstall jax-cuda13-plugin"),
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
        ([open_mpi(r, 1) | {"CUDA_VISIBLE_DEVICES": str(r)} for r in (0, 1)], ["all", "all"]),
    ],
)
def test_each_process_of_a_job_gets_its_gpus(loopback, environments, gpus):
    processes = [commands.start(JOIN, **environment) for environment in environments]
    for rank, process in enumerate(processes):
        assert json.dumps([rank, 2, gpus[rank]]) in commands.finish(process)


@pytest.mark.parametrize(
    "job",
    [{"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}],
)
@pytest.mark.parametrize(("visible", "ids"), [("6,7", []), ("0,1,2,3", None)])
def test_four_processes_share_gpus_only_if_they_see_four(loopback, monkeypatch, job, visible, ids):
    """No ids keep all the visible GPUs. With None, JAX takes that of the local rank."""
    for name, value in (job | {"CUDA_VISIBLE_DEVICES": visible}).items():
        monkeypatch.setenv(name, value)
    with mock.patch("jax.distributed.initialize") as initialize, mock.patch("jax.config.update"):
        devices.join_hosts()
    assert initialize.call_args.kwargs["local_device_ids"] == ids


def test_outside_a_job_there_is_nothing_to_join(loopback):
    assert "Start the command with srun or mpirun" in commands.finish(commands.start(JOIN), 1)


def test_a_single_core_is_named_in_the_singular(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert devices.describe() == "1 CPU core"


# As under JAX_PLATFORMS=cuda, JAX has one backend, and it is not called "cpu".
STAND_IN = """
import os, sys, jax, numpy as np
from jax._src import xla_bridge
def make_client():
    print("preallocate:", os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
    return xla_bridge.make_cpu_client()
xla_bridge.register_backend_factory("standin", make_client)
jax.config.update("jax_platforms", "standin")
import bvdjax
x = np.random.default_rng(0).normal(size=(20, 2))
"""


def test_without_a_cpu_backend_the_device_does_the_hosts_work():
    code = """
from sklearn.linear_model import Ridge
trials = bvdjax.train(Ridge(), x, x[:, 0], loss="squared_error", trials=2)
rows, model = trials.rows(0), trials.variables[0]
assert np.isclose(trials.train_loss[0], np.mean((model.predict(x[rows]) - x[rows, 0]) ** 2))
bvdjax.devices.free_memory = lambda: 0  # so that the estimator would rather use the host
readout = bvdjax.Readout(np.stack([x, x]), np.ones((2, 2, 1)))
result = bvdjax.decompose(readout, x[:, 0], "squared_error")
assert np.isclose(result.risk, np.mean(x[:, 1] ** 2))
"""
    assert "preallocate: None" in commands.finish(commands.start(STAND_IN + code))


def test_a_tpu_without_its_host_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(devices, "host_devices", list)
    with pytest.raises(ValueError, match="JAX_PLATFORMS=tpu,cpu"):
        devices.float64_devices()


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [{}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}])
def test_jax_leaves_pytorch_the_gpus_memory_unless_the_user_chose(chosen):
    frameworks.load("torch")
    code = """
import torch
torch.cuda.is_initialized = lambda: True
rows = bvdjax.subsets(len(bvdjax.load_dataset("digits").x_train), trials=2)
bvdjax.decompose_model(torch.nn.Linear(2, 1), None, x, x[:, 0], "squared_error")
"""
    expected = chosen.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert f"preallocate: {expected}" in commands.finish(commands.start(STAND_IN + code, **chosen))


@pytest.mark.parametrize(
    ("stats", "free"),
    [({"bytes_in_use": 3, "bytes_limit": 10}, 7), ({"bytes_in_use": 3}, 99), (None, 99)],
)
def test_an_allocator_need_not_have_a_limit(monkeypatch, stats, free):
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(devices, "host_memory", lambda: 99 * jax.local_device_count())
    assert devices.free_memory() == free
