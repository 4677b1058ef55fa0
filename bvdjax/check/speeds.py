"""How fast the device is at bvdjax's main jobs. Each function returns its figures in words."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bvdjax import devices
from bvdjax.estimators.decompose import decompose
from bvdjax.estimators.readout import Readout
from bvdjax.models import pooling
from bvdjax.models.networks import CNN, MLP, Network
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.speed import product_rate
from bvdjax.training.trainer import Trainer

PEAK_SECONDS = 0.2  # how long the timed training would take at the device's peak rate


def _seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The shortest time of a call, after a first one that compiles."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def matrix_product(dtype: DTypeLike) -> str:
    """A large product, which shows a device that is shared or throttled."""
    return f"{_product_rate(dtype) / 1e12:.3g} TFLOP/s"


def _product_rate(dtype: DTypeLike) -> float:
    return product_rate(1024 if devices.on_cpu() else 4096, dtype)


def mlp_step(dtype: DTypeLike) -> str:
    """A step of the MLP on inputs of MNIST's size."""
    width = 100 if devices.on_cpu() else 1000
    return _step(MLP(width=width, outputs=10, dtype=dtype), (28, 28, 1), batch_size=512)


def cnn_step(dtype: DTypeLike) -> str:
    """A step of the CNN on inputs of CIFAR-10's size."""
    width, batch_size = (32, 16) if devices.on_cpu() else (128, 256)
    return _step(CNN(width=width, outputs=10, dtype=dtype), (32, 32, 3), batch_size)


def _step(model: Network, shape: tuple[int, ...], batch_size: int) -> str:
    trials = 4 if devices.on_cpu() else 50
    step = _step_seconds(model, shape, trials, batch_size)
    return f"{1e3 * step:.3g} ms a step: {trials} trials, width {model.width}, batch {batch_size}"


def _step_seconds(model: Network, shape: tuple[int, ...], trials: int, batch_size: int) -> float:
    """The time of one whole training step of all trials, on random images of the given shape."""
    subsample, batches = 0.5, 2
    # A row passes through the main matrix product once forwards and once or twice backwards.
    products = 6 * 144 * shape[0] * shape[1] if isinstance(model, CNN) else 4 * math.prod(shape)
    epoch_operations = products * model.width * trials * batches * batch_size
    training = Training(
        loss="cross_entropy",
        trials=trials,
        epochs=math.ceil(PEAK_SECONDS * _product_rate(model.dtype) / epoch_operations),
        batch_size=batch_size,
        learning_rate=1e-3,
        subsample=subsample,
    )
    rng, rows = np.random.default_rng(0), round(batches * batch_size / subsample)
    x, labels = rng.standard_normal((rows, *shape), np.float32), rng.integers(10, size=rows)
    trainer = Trainer(model, x, labels, training)
    return _seconds(lambda: trainer.run(Checkpoints(), lambda report: None)) / trainer.updates


def time_estimator() -> str:
    """`decompose` from a last layer, under cross-entropy."""
    trials, members, examples, classes = 50, 500 if devices.capability() else 100, 2000, 10
    rng = np.random.default_rng(0)
    hidden = rng.random((trials, examples, members), np.float32)
    kernel = rng.standard_normal((trials, members, classes), np.float32) / members
    labels = rng.integers(classes, size=examples)
    taken = _seconds(lambda: decompose(Readout(hidden, kernel), labels, "cross_entropy").risk)
    return f"{taken:.3g} s: {trials} trials, {members} members, {examples} examples"


def time_kernel(images: int = 4096, positions: int = 784, units: int = 512) -> str:
    """The Hopper kernel's value and gradients, beside the portable path's."""
    windows = jax.random.uniform(jax.random.key(0), (images, positions, 144), jnp.bfloat16)
    weights = jax.random.normal(jax.random.key(1), (144, units), jnp.float32)

    def milliseconds(path: Callable[[jax.Array, jax.Array], jax.Array]) -> float:
        step = jax.jit(jax.value_and_grad(lambda *pair: (path(*pair) ** 2).sum(), argnums=(0, 1)))
        return 1e3 * _seconds(lambda: step(windows, weights), repeats=3)

    fused, portable = milliseconds(pooling.fused), milliseconds(pooling.portable)
    return f"{fused:.3g} ms, against {portable:.3g} ms on the portable path: {units} units"
