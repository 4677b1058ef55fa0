"""Running float64 programs on every core of a CPU, or on every accelerator."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from bvdjax import devices
from bvdjax.estimators import cpu
from bvdjax.estimators.arithmetic import Arithmetic
from bvdjax.types import PyTree

MOST_THREADS = 32


def kind_of(device: jax.Device) -> str:
    return "cpu" if device.platform == "cpu" else "accelerator"


@functools.cache
def _compiled(function: Callable[..., PyTree], kind: str, static: tuple[str, ...]) -> Callable:
    options = devices.ONE_CORE if kind == "cpu" else None
    return jax.jit(function, static_argnames=static, compiler_options=options)


class Workers:
    """The threads and devices that compute in float64.

    Attributes:
        places: The devices.
        kind: `"cpu"` or `"accelerator"`.
        count: How many tasks run at once.
        arithmetic: The forms that suit the devices.
    """

    def __init__(self, places: list[jax.Device]) -> None:
        self.kind = kind_of(places[0])
        on_cpu = self.kind == "cpu"
        self.places = places[:1] if on_cpu else places
        self.count = min(devices.cores(), MOST_THREADS) if on_cpu else len(places)
        self.arithmetic = cpu.CpuFloat64() if on_cpu else Arithmetic()

    def run(
        self, function: Callable[..., PyTree], *arrays: PyTree, place: int = 0, **static: Hashable
    ) -> PyTree:
        """Compile `function`, once for each shape and `static`, and call it on one device."""
        with jax.enable_x64(True):  # each thread has its own scope
            arrays = jax.device_put(arrays, self.places[place])
            return _compiled(function, self.kind, tuple(static))(*arrays, **static)

    def map[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], most: int = MOST_THREADS
    ) -> Iterator[Result]:
        """The results in order, from at most `most` threads. An interruption drops the rest."""
        pool = ThreadPoolExecutor(min(self.count, most))
        try:
            yield from pool.map(function, tasks)
        finally:
            pool.shutdown(cancel_futures=True)
