"""Users' own Flax models through `train`, beside the same models in a plain PyTorch loop.

    python -m benchmarks.own_models [NAME ...]

Both sides use SGD with momentum, random inputs and all cores. PyTorch trains one model at a time.
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import torch
from torch import nn as tnn

from benchmarks.measure import show
from bvdjax import devices
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

BATCH, BATCHES, CLASSES, VOCABULARY = 64, 4, 10, 100


def _convolution(x: jax.Array, width: int, train: bool, size: int = 3, **options: int) -> jax.Array:
    x = nn.Conv(width, (size, size), use_bias=False, **options)(x)  # type: ignore[arg-type]
    return nn.BatchNorm(use_running_average=not train)(x)


def _torch_convolution(fan_in: int, width: int, size: int = 3, **options: int) -> tnn.Module:
    layer = tnn.Conv2d(fan_in, width, size, padding=size // 2, bias=False, **options)  # type: ignore[arg-type]
    return tnn.Sequential(layer, tnn.BatchNorm2d(width))


class Apply(tnn.Module):
    """A function of some modules and the input, as a module."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: tnn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, tnn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(*self.parts, x)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width, stride in ((16, 1), (32, 2)):
            x = nn.relu(_convolution(x, width, train, strides=stride))
            inner = nn.relu(_convolution(x, width, train))
            x = nn.relu(x + _convolution(inner, width, train))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def torch_resnet() -> tnn.Module:
    layers: list[tnn.Module] = []
    for fan_in, width, stride in ((3, 16, 1), (16, 32, 2)):
        inner = _torch_convolution(width, width), tnn.ReLU(), _torch_convolution(width, width)
        block = Apply(lambda inner, x: torch.relu(x + inner(x)), tnn.Sequential(*inner))
        layers += [_torch_convolution(fan_in, width, stride=stride), tnn.ReLU(), block]
    return tnn.Sequential(*layers, Apply(lambda x: x.mean((2, 3))), tnn.Linear(32, CLASSES))


class LeNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(nn.Conv(16, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.Conv(32, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
        return nn.Dense(CLASSES)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


def torch_lenet() -> tnn.Module:
    first = tnn.Conv2d(1, 16, 5), tnn.ReLU(), tnn.MaxPool2d(2)
    second = tnn.Conv2d(16, 32, 5), tnn.ReLU(), tnn.AvgPool2d(2)
    head = tnn.Flatten(), tnn.Linear(512, 128), tnn.ReLU(), tnn.Linear(128, CLASSES)
    return tnn.Sequential(*first, *second, *head)


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(_convolution(x, 32, train))
        for stride in (1, 2):
            x = nn.relu(_convolution(x, 32, train, strides=stride, feature_group_count=32))
            x = nn.relu(_convolution(x, 32, train, size=1))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def torch_mobilenet() -> tnn.Module:
    layers = [_torch_convolution(3, 32), tnn.ReLU()]
    for stride in (1, 2):
        layers += [_torch_convolution(32, 32, stride=stride, groups=32), tnn.ReLU()]
        layers += [_torch_convolution(32, 32, size=1), tnn.ReLU()]
    return tnn.Sequential(*layers, Apply(lambda x: x.mean((2, 3))), tnn.Linear(32, CLASSES))


class VGG(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (32, 64):
            x = nn.relu(nn.Conv(width, (3, 3))(x))
            x = nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


def torch_vgg() -> tnn.Module:
    layers: list[tnn.Module] = []
    for fan_in, width in ((3, 32), (32, 64)):
        layers += [tnn.Conv2d(fan_in, width, 3, padding=1), tnn.ReLU()]
        layers += [tnn.Conv2d(width, width, 3, padding=1), tnn.GroupNorm(8, width), tnn.ReLU()]
        layers += [tnn.MaxPool2d(3, 2, 1)]
    return tnn.Sequential(*layers, tnn.Flatten(), tnn.Linear(1024, CLASSES))


class TCN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(32, (1,))(x)
        for dilation in (1, 2, 4):
            x += nn.relu(nn.Conv(32, (3,), kernel_dilation=dilation)(x))
        return nn.Dense(CLASSES)(x.mean(1))


def torch_tcn() -> tnn.Module:
    layers = [tnn.Conv1d(32, 32, 3, padding=d, dilation=d) for d in (1, 2, 4)]
    blocks = [Apply(lambda layer, x: x + torch.relu(layer(x)), layer) for layer in layers]
    head = Apply(lambda x: x.mean(2)), tnn.Linear(32, CLASSES)
    return tnn.Sequential(tnn.Conv1d(8, 32, 1), *blocks, *head)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, 64)(tokens)
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            inner = nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))
            x += nn.Dense(64)(inner)
        return nn.Dense(CLASSES)(x.mean(1))


def torch_transformer() -> tnn.Module:
    blocks = [
        tnn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True)
        for _ in range(2)
    ]
    head = Apply(lambda x: x.mean(1)), tnn.Linear(64, CLASSES)
    return tnn.Sequential(tnn.Embedding(VOCABULARY, 64), *blocks, *head)


class GRU(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        states = nn.RNN(nn.GRUCell(64))(nn.Embed(VOCABULARY, 32)(tokens))
        return nn.Dense(CLASSES)(states[:, -1])  # type: ignore[call-overload]


def torch_gru() -> tnn.Module:
    last = Apply(lambda gru, x: gru(x)[0][:, -1], tnn.GRU(32, 64, batch_first=True))
    return tnn.Sequential(tnn.Embedding(VOCABULARY, 32), last, tnn.Linear(64, CLASSES))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for _ in range(2):
            x = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(256)(x)))
        return nn.Dense(CLASSES)(x)


def torch_mlp() -> tnn.Module:
    first = tnn.Linear(100, 256), tnn.ReLU(), tnn.Dropout(0.1)
    second = tnn.Linear(256, 256), tnn.ReLU(), tnn.Dropout(0.1)
    return tnn.Sequential(*first, *second, tnn.Linear(256, CLASSES))


class Case(NamedTuple):
    """One architecture, written twice."""

    flax: Callable[[], nn.Module]
    pytorch: Callable[[], tnn.Module]
    shape: tuple[int, ...]  # of one row, with any channels last
    tokens: bool = False


CASES = {
    "resnet": Case(ResNet, torch_resnet, (16, 16, 3)),
    "lenet": Case(LeNet, torch_lenet, (28, 28, 1)),
    "mobilenet": Case(MobileNet, torch_mobilenet, (16, 16, 3)),
    "vgg": Case(VGG, torch_vgg, (16, 16, 3)),
    "tcn": Case(TCN, torch_tcn, (100, 8)),
    "transformer": Case(Transformer, torch_transformer, (32,), tokens=True),
    "gru": Case(GRU, torch_gru, (32,), tokens=True),
    "mlp": Case(MLP, torch_mlp, (100,)),
}


def data(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Random inputs and labels."""
    rng, shape = np.random.default_rng(0), (BATCH * BATCHES, *case.shape)
    x = rng.integers(VOCABULARY, size=shape) if case.tokens else rng.normal(size=shape).astype("f")
    return x, rng.integers(CLASSES, size=len(x))


def pytorch_step(case: Case, seconds: float, clock: Callable[[], float]) -> float:
    """Seconds for one step of one model."""
    device = "cpu" if devices.on_cpu() else "cuda"
    x, y = (torch.as_tensor(a, device=device) for a in data(case))
    x = x.movedim(-1, 1).contiguous()
    model = case.pytorch().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def epoch() -> float:
        for rows in torch.randperm(len(x), device=device).split(BATCH):
            optimizer.zero_grad()
            loss = tnn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
        return loss.item()

    epoch()
    began, steps = clock(), 0
    while clock() - began < seconds:
        epoch()
        steps += BATCHES
    return (clock() - began) / steps


def our_step(case: Case, epochs: int, trials: int, clock: Callable[[], float]) -> float:
    """Seconds for one step of one trial, with everything but the compiling."""
    training = Training(
        loss="cross_entropy",
        trials=trials,
        epochs=epochs,
        batch_size=BATCH,
        learning_rate=1e-3,
        subsample=1,
    )
    Trainer(case.flax(), *data(case), training.replace(epochs=1)).run(Checkpoints(), id)
    trainer = Trainer(case.flax(), *data(case), training)
    trainer.prepare()
    began = clock()
    trainer.run(Checkpoints(), id)
    return (clock() - began) / (trials * trainer.updates)


def run(names: Sequence[str] = (), seconds: float = 1.0) -> None:
    """Print each architecture's step times, after training for about `seconds` on either side."""
    trials, rows = devices.cores() if devices.on_cpu() else 10, []
    for name in names or CASES:
        theirs = pytorch_step(CASES[name], seconds, time.perf_counter)
        epochs = max(2, round(2 * seconds / (theirs * BATCHES * trials)))
        ours = our_step(CASES[name], epochs, trials, time.perf_counter)
        times = {"bvdjax ms": 1e3 * ours, "PyTorch ms": 1e3 * theirs}
        rows.append({"model": name, **times, "x PyTorch": theirs / ours})
    show(f"Users' models on {devices.describe()}: one step of one trial, {BATCH} rows", rows)


if __name__ == "__main__":
    run(sys.argv[1:])
