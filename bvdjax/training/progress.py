"""One progress bar over all the training that is to come, weighted by its cost."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from tqdm import tqdm

from bvdjax import devices
from bvdjax.training import hosts
from bvdjax.training.settings import duration
from bvdjax.training.speed import product_rate
from bvdjax.training.trainer import Trainer


class Progress:
    def __init__(self, trainers: Mapping[str, Trainer], show: bool) -> None:
        self._work = {name: trainer.work for name, trainer in trainers.items()}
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
