"""What a researcher would run instead: one training step of all 50 trials in PyTorch.

- `loop` is the paper's method: float32, one model at a time, with the data on the device.
- `tuned` (CUDA only) adds bfloat16, channels-last, `torch.compile` and a CUDA graph, and takes the
  better of one model at a time and all 50 stacked.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

TRIALS = 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Step(NamedTuple):
    """The sizes of one trial's training step."""

    cnn: bool
    inputs: int
    width: int
    outputs: int
    rows: int  # in a batch
    pool: int  # rows in the trial's subset; a smaller batch is gathered from them at each step


class Networks(nn.Module):
    """`groups` copies of the paper's MLP or CNN, side by side."""

    def __init__(self, step: Step, groups: int) -> None:
        super().__init__()
        cnn, inputs, width, outputs = step[:4]
        self.first: nn.Module = nn.Linear(inputs, width * groups, bias=False)
        if cnn:
            self.first = nn.Sequential(
                nn.Conv2d(3 * groups, 16 * groups, 3, groups=groups, bias=False),
                nn.ReLU(inplace=True),
                nn.Conv2d(16 * groups, width * groups, 3, groups=groups, bias=False),
            )
        self.last = nn.Parameter(torch.randn(groups, width, outputs) / width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x).relu_()
        hidden = hidden.mean((2, 3)) if hidden.ndim == 4 else hidden
        if len(self.last) == 1:
            return hidden @ self.last[0]
        return (hidden.view(len(x), len(self.last), -1).transpose(0, 1) @ self.last).flatten(0, 1)


def loop(sizes: Step) -> float:
    """Seconds per step, by the paper's method."""
    return _seconds(_step(Networks(sizes, 1), sizes.rows, sizes.pool, fast=False)) * TRIALS


def tuned(sizes: Step) -> float:
    """Seconds per step, by the faster of one model at a time and all of them stacked."""
    best = float("inf")
    for groups in 1, TRIALS:
        # Stacked MLPs share a full batch by masking, so they see the whole training set.
        size = round(sizes.rows / 0.9) if groups > 1 and sizes.rows == sizes.pool else sizes.rows
        try:
            step = _step(Networks(sizes, groups), size, size, fast=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    step()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            best = min(best, _seconds(graph.replay) * TRIALS / groups)
            del step, graph
        except RuntimeError as error:
            if groups == 1:
                raise
            print(f"PyTorch cannot stack width {sizes.width}: {str(error).splitlines()[0]}")
        torch.cuda.empty_cache()
    return best


def product_rate(size: int, bfloat16: bool) -> float:
    """Floating-point operations per second of a square matrix product."""
    a = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    out = torch.empty_like(a)
    return 2 * size**3 / _seconds(lambda: torch.mm(a, a, out=out))


def _step(model: Networks, rows: int, pool: int, fast: bool) -> Callable[[], None]:
    groups, _, outputs = model.last.shape
    shape = (
        (model.first.in_features,) if isinstance(model.first, nn.Linear) else (3 * groups, 32, 32)
    )
    x = torch.randn(pool, *shape, device=DEVICE)
    y = torch.randint(outputs, (pool * groups,), device=DEVICE)
    y = y if outputs > 1 else torch.randn(pool * groups, 1, device=DEVICE)
    model.to(DEVICE)
    if x.ndim == 4:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=torch.channels_last)
    x = x.bfloat16() if fast else x
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=fast or None)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=fast):
            z = model(x)
        return (functional.cross_entropy if outputs > 1 else functional.mse_loss)(z.float(), y)

    torch.compiler.reset()
    objective = torch.compile(loss, dynamic=False) if fast else loss

    def step() -> None:
        batch = torch.randint(pool, (rows,), device=DEVICE) if rows < pool else slice(None)
        optimizer.zero_grad(set_to_none=True)
        objective(x[batch], y[batch]).backward()
        optimizer.step()

    return step


def _seconds(step: Callable[[], object]) -> float:
    def mean(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    mean(2)
    count = max(1, int(0.3 / mean(1)))
    return sorted(mean(count) for _ in range(3))[1]
