"""Several devices and several hosts give what one device gives."""

import socket

import commands
import pandas as pd
import pytest

import bvdjax

# Biases that start at zero are what lets a careless shard_map mix the trials' gradients. The
# targets are so large that the first guess at a rate fails.
SWEEP = """
import sys, jax, flax.linen as nn, numpy as np, bvdjax
def sweep(out, **options):
    x = np.random.default_rng(0).normal(size=(640, 3))
    y = 1000 * np.abs(x[:, 0])
    return bvdjax.sweep(
        model=lambda width: nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(1)]),
        data=(x[:48], y[:48], x[48:], y[48:]), loss="squared_error", batch_size=8, widths=[4],
        trials=5, epochs=6, warmup=0, out=out, progress=False, **options
    )
"""
JOIN = """
jax.distributed.initialize(
    sys.argv[1], int(sys.argv[2]), int(sys.argv[3]),
    cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
)
"""
STOP_IN_EPOCH_2 = """
import pathlib, signal, threading, time
from bvdjax.training import trainer
trainer.STRETCH = 0
def stop(news):
    if news.get("epoch") == 2:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        while not list(pathlib.Path(sys.argv[-1]).rglob("trial-*.npz")):
            time.sleep(0.01)
try:
    sweep(sys.argv[-1], callback=stop)
except KeyboardInterrupt:
    sys.exit(7)
"""


def sweep(out):
    names = {}
    exec(SWEEP, names)
    return names["sweep"](out)


def assert_equal(run, expected):
    columns = ["learning_rate", "diverged", "train_loss", "risk", "bias", "variance", "diversity"]
    pd.testing.assert_frame_equal(*(r.to_pandas()[columns] for r in (run, expected)), rtol=1e-3)


def loopback_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture(scope="module")
def one_device():
    run = sweep(None)
    assert run.to_pandas().learning_rate[0] < 0.01
    return run


def test_five_trials_on_four_devices_with_xlas_optimiser_on_and_a_resume_on_one(
    one_device, tmp_path
):
    code = SWEEP + "assert jax.local_device_count() == 4; sweep(sys.argv[1])" + STOP_IN_EPOCH_2
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    environment = {"JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    commands.finish(commands.start(code, whole, broken, **environment), 7)
    assert_equal(bvdjax.load_run(whole), one_device)
    assert len(list(broken.rglob("trial-*.npz"))) == 4
    assert_equal(sweep(broken), one_device)


@pytest.mark.slow
def test_sigterm_saves_after_jax_distributed_has_taken_the_signal(tmp_path):
    host = commands.start(SWEEP + JOIN + STOP_IN_EPOCH_2, loopback_address(), 1, 0, tmp_path)
    commands.finish(host, 7)
    assert list(tmp_path.rglob("trial-*.npz"))


@pytest.mark.slow
def test_two_hosts_of_which_one_is_late(one_device, tmp_path):
    code = """
import time
jax.devices()
time.sleep(35 * jax.process_index())  # longer than Gloo waits
print("risk", sweep(sys.argv[4]).to_pandas().risk[0])
"""
    address = loopback_address()
    hosts = [
        commands.start(SWEEP + JOIN + code, address, 2, rank, tmp_path / str(rank))
        for rank in (0, 1)
    ]
    outputs = [commands.finish(host) for host in hosts]
    run = bvdjax.load_run(tmp_path / "0")
    assert_equal(run, one_device)
    assert all(f"risk {run.to_pandas().risk[0]}" in output for output in outputs)
    assert not [path for path in (tmp_path / "1").rglob("*") if path.is_file()]
