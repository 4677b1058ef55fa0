"""Timing and memory, and the tables that report them."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import pandas as pd
import psutil


class Timing(NamedTuple):
    """What a call costs."""

    first: float  # seconds, compilation included
    seconds: float  # the best of the later calls, unless the first took over half a minute
    megabytes: float  # the most host memory that a call added


def timed(call: Callable[[], object], repeats: int = 3) -> Timing:
    """Make a call once, and then up to `repeats` more times unless it is slow."""
    process, done = psutil.Process(), threading.Event()
    sizes, times = [process.memory_info().rss], list[float]()

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    while len(times) <= repeats and sum(times[1:]) < 6 and sum(times) < 30:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    done.set()
    return Timing(times[0], min(times[1:] or times), (max(sizes) - sizes[0]) / 1e6)


def show(title: str, rows: pd.DataFrame | Sequence[Mapping[str, object]]) -> None:
    """Print a table."""
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format, na_rep="")
    print(f"\n{title}\n{table}", flush=True)
