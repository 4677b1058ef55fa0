"""One progress bar over all the training that is to come, weighted by its cost."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from tqdm import tqdm

from bvdjax import devices
from bvdjax.training import hosts
from bvdjax.training.settings import duration
from bvdjax.training.trainer import Trainer

FLOPS_PER_BYTE = 25  # the elementwise work on a byte of activations, in a matrix product's flops
FLOPS_PER_ROW = 4000  # likewise for shuffling a row, gathering it and taking its loss


def work(trainer: Trainer) -> float:
    """Roughly what training costs, in the floating-point operations of a matrix product."""
    per_row = trainer.cost.flops + FLOPS_PER_BYTE * trainer.cost.activations + FLOPS_PER_ROW
    rows = len(trainer.x) if trainer.masked else trainer.draws.size
    return per_row * rows * trainer.loop.passes * len(trainer.mine)


def product_rate(size: int = 768, dtype: Any = jnp.float32) -> float:
    """The measured floating-point operations per second of a square matrix product."""
    a, multiply, best = jnp.ones((size, size), dtype), jax.jit(jnp.matmul), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        multiply(a, a).block_until_ready()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


class Progress:
    def __init__(self, trainers: Mapping[str, Trainer], show: bool) -> None:
        self._work = {name: work(trainer) for name, trainer in trainers.items()}
        self._show = show and hosts.is_leader() and bool(trainers)
        self._bar: Any = tqdm(
            total=sum(self._work.values()),
            disable=not self._show,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left",
            mininterval=0.5 if sys.stderr.isatty() else 10,
            miniters=0,
            smoothing=0.05,
            delay=2,
            leave=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()

    def say(self, line: str) -> None:
        if self._show:
            tqdm.write(line, sys.stderr)

    def warn_if_long(self, remedy: str) -> None:
        total = sum(self._work.values())
        if self._show and devices.on_cpu() and (seconds := total / product_rate()) > 120:
            self.say(f"On {devices.describe()} this takes about {duration(seconds)}. {remedy}")

    def reporter(self, name: str) -> Callable[[float], None]:
        """A function to call with the share of `name` that is done."""
        self._bar.set_description_str(name, refresh=False)
        last = None

        def report(news: Any) -> None:
            nonlocal last
            share = news.share
            if last is None:  # done before a resume, so it says nothing about the speed
                self._bar.total -= share * self._work[name]
            else:
                step = max(share - last, 0) * self._work[name]
                self._bar.update(min(step, self._bar.total - self._bar.n))
            last = max(share, last or 0)

        return report
