"""The PyTorch route beside its bare forward pass. It needs PyTorch."""

import copy
import functools

import torch
from torch import nn

import bvdjax
from benchmarks.measure import show, timed

TRIALS = 3


def _convolutions() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b, stride in [(3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)]
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def _tagger() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.Embedding(1000, 128), layer, copy.deepcopy(layer), nn.Linear(128, 10))


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))


@torch.no_grad()
def _forward(models: list[nn.Module], x: torch.Tensor) -> list[torch.Tensor]:
    return [model(batch).cpu() for model in models for batch in x.split(128)]


def run() -> None:
    """Print the time of `decompose_model` as a multiple of the models' forward passes."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cases = {
        "convolutions": (_convolutions, torch.randn(512, 3, 32, 32), torch.randint(10, (512,))),
        "transformer": (_tagger, torch.randint(1000, (128, 64)), torch.randint(10, (128, 64))),
        "perceptron": (_perceptron, torch.randn(4096, 784), torch.randint(10, (4096,))),
    }
    rows = []
    for name, (build, x, y) in cases.items():
        models, x = [build().to(device).eval() for _ in range(TRIALS)], x.to(device)
        states = [model.state_dict() for model in models]
        bare = timed(functools.partial(_forward, models, x), repeats=2)
        route = functools.partial(bvdjax.decompose_model, models[0], states, x, y, progress=False)
        row = {"model": name, "forward s": bare.seconds}
        for loss in "zero_one", "cross_entropy":
            seconds = timed(functools.partial(route, loss), repeats=2).seconds
            row[f"{loss} / forward"] = seconds / bare.seconds
        rows.append(row)
    show(f"decompose_model on {TRIALS} PyTorch trials ({device})", rows)
