"""Several devices and several hosts give what one device gives."""

import socket

import commands
import pandas as pd
import pytest

import bvdjax

# Biases that start at zero are what lets a careless shard_map mix the trials' gradients.
SWEEP = """
import sys, jax, flax.linen as nn, numpy as np, bvdjax
def sweep(out):
    x = np.random.default_rng(0).normal(size=(640, 3))
    y = (x.prod(1) > 0).astype(int)
    return bvdjax.sweep(
        model=lambda width: nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(2)]),
        data=(x[:40], y[:40], x[40:], y[40:]), loss="cross_entropy", subsample=0.5, batch_size=8,
        widths=[4], trials=5, epochs=6, warmup=0, learning_rate=0.1, out=out, progress=False,
    )
"""


def sweep(out):
    names = {}
    exec(SWEEP, names)
    return names["sweep"](out)


def assert_equal(run, expected):
    a, b = (r.to_pandas().drop(columns=["seconds", "device"]) for r in (run, expected))
    pd.testing.assert_frame_equal(a, b, rtol=1e-4)


@pytest.fixture(scope="module")
def one_device():
    return sweep(None)


def test_five_trials_on_four_devices_and_a_resume_on_one(one_device, tmp_path):
    code = """
from bvdjax.training import checkpoints, trainer
assert jax.local_device_count() == 4
sweep(sys.argv[1])
trainer.STRETCH, offer = 0, checkpoints.Checkpoints.offer
def offer_once(self, trees):
    offer(self, trees)
    sys.exit(7)
checkpoints.Checkpoints.offer = offer_once
sweep(sys.argv[2])
"""
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    commands.finish(commands.start(SWEEP + code, whole, broken, JAX_NUM_CPU_DEVICES="4"), 7)
    assert_equal(bvdjax.load_run(whole), one_device)
    assert len(list(broken.glob("checkpoints/*/*.npz"))) == 4
    assert_equal(sweep(broken), one_device)


def test_two_hosts_with_one_writer(one_device, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]),
    cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
)
print("risk", sweep(sys.argv[3]).to_pandas().risk[0])
"""
    hosts = [commands.start(SWEEP + code, address, rank, tmp_path / str(rank)) for rank in (0, 1)]
    outputs = [commands.finish(host) for host in hosts]
    run = bvdjax.load_run(tmp_path / "0")
    assert_equal(run, one_device)
    assert all(f"risk {run.to_pandas().risk[0]}" in output for output in outputs)
    assert not list((tmp_path / "1").rglob("*"))
