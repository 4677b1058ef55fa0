"""How many trials and rows to work on at once, and on which devices."""

import math
from typing import NamedTuple

import jax

from bvdjax import devices
from bvdjax.models.cost import Cost

CACHE = 2**20  # bytes of saved activations that keep a CPU core's work near its cache
WORKING = 4  # a step's peak memory, as a multiple of the activations saved for its gradient


class Layout(NamedTuple):
    """How the work is cut up. No trial's result depends on it, beyond rounding."""

    chunk: int  # trials that one device trains at once
    piece: int  # rows in one forward pass
    threads: int  # chunks in flight

    def halved(self, rowwise: bool) -> "Layout | None":
        """A layout that needs half the memory, if there is one."""
        if self.threads > 1:
            return self._replace(threads=math.ceil(self.threads / 2))
        if self.chunk > 1:
            return self._replace(chunk=math.ceil(self.chunk / 2))
        if rowwise and self.piece > 1:
            return self._replace(piece=math.ceil(self.piece / 2))
        return None


def layout(
    cost: Cost, *, state: int, data: int, rows: int, trials: int, rowwise: bool, masked: bool
) -> Layout:
    """Fit the work to the machine: to a CPU's cache, or to an accelerator's memory.

    Args:
        state: Bytes of one trial's state and subset.
        data: Bytes of the inputs, which every device holds.
        rows: The batch size.
        trials: How many this process trains.
        masked: Whether the trials share their inputs.
    """
    free, count = devices.free_memory(), jax.local_device_count()
    # A state is held before a stretch, during it, after it, and by a save that is under way.
    room, fixed, per_row = 0.8 * free - data, 4 * state, WORKING * cost.activations
    piece, chunk, threads = rows, math.ceil(trials / count), 1
    if devices.on_cpu():
        threads = min(devices.cores(), trials) if count == 1 else 1
        # Narrow trials that share their inputs gain from one wide product. Others run alone.
        chunk = min(math.ceil(chunk / threads), CACHE // 2 // cost.weights + 1) if masked else 1
        cached = max(CACHE, 2 * cost.weights) // cost.activations + 1
        if cost.activations <= CACHE // 16:  # rows are the innermost axis, which must not be short
            cached = max(cached, 128)
        if rowwise and rows > 1.5 * cached:
            piece = cached
    if rowwise:
        piece = max(1, min(piece, int((room - fixed) // per_row)))
    fits = int(room // (fixed + piece * per_row))
    if room < state + piece * cost.activations:
        raise ValueError(
            f"One trial needs {(data + state + piece * cost.activations) / 1e9:.3g} GB, but the "
            f"device has {free / 1e9:.3g} GB free. Use a narrower network or a smaller batch_size=."
        )
    threads = max(1, min(threads, fits))
    most, share = max(1, min(chunk, fits // threads)), math.ceil(trials / (count * threads))
    return Layout(_even_chunk(share, min(most, share)), piece, threads)


def _even_chunk(trials: int, most: int) -> int:
    """A chunk size of at most `most`. One that divides the trials saves compiling a last chunk."""
    divisor = next(size for size in range(most, 0, -1) if trials % size == 0)
    return divisor if 2 * divisor >= most else math.ceil(trials / math.ceil(trials / most))
