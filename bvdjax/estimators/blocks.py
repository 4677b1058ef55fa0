"""Cutting batches of examples into blocks of one size, and computing them side by side."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from bvdjax import devices
from bvdjax.estimators.arguments import Problem, select_examples
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import ROOM, Margins, StaticOptions
from bvdjax.estimators.methods import Direct, fastest_method
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.workers import Workers

VECTOR = 16  # examples in a block come in multiples of this, if memory allows
WORTH_A_THREAD = 256  # examples
KERNEL_BYTES = 24  # for each weight: as it came, in float64, and a working copy


class Blocks:
    """Computes batch after batch, keeping what they share: tables, weights and a compilation.

    If memory runs out, it halves the blocks. If that is not enough, it moves to the host.
    """

    def __init__(self, per_member: bool, progress: bool) -> None:
        self._per_member, self._progress = per_member, progress
        self._workers: Workers | None = None
        self._method: Direct | None = None
        self._size, self._has_shrunk = 0, False

    def margins(
        self, problem: Problem, loss: Loss, pairs: bool, examples_in_all: int
    ) -> Iterator[tuple[np.ndarray, Margins]]:
        """Each block's examples and stacked margins. Examples of weight 0 are never looked at."""
        left = np.flatnonzero(problem.example_weights)
        while len(left):
            try:
                for examples, stacked in self._attempt(problem, loss, pairs, examples_in_all, left):
                    left = left[len(examples) :]
                    yield examples, stacked
            except (MemoryError, RuntimeError, ValueError) as error:
                if not devices.out_of_memory(error):
                    raise
                self._use_less_memory(error)

    def _attempt(
        self, problem: Problem, loss: Loss, pairs: bool, examples_in_all: int, wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Margins]]:
        """Compute the `wanted` examples, in order, in blocks of the present size."""
        workers = self._workers = self._workers or _workers_for(problem)
        if workers.kind == "cpu":  # slices of NumPy arrays are views
            problem = jax.tree.map(np.asarray, problem)
        method = self._method_for(problem, loss, pairs, examples_in_all, workers)
        method.prepare(problem, self._progress)
        # Another size means another compilation, so the size changes only for a clear gain.
        best_size = block_size(problem.shape.examples, *method.block_sizes(problem), workers.count)
        if best_size > 2 * self._size and not self._has_shrunk:
            self._size = best_size
        size = self._size

        def one_block(index: int) -> tuple[np.ndarray, Margins]:
            examples = wanted[index * size : (index + 1) * size]
            stacked = method.margins(_block(problem, examples, size), index % len(workers.places))
            return examples, stacked._replace(by_example=stacked.by_example[:, : len(examples)])

        return workers.map(one_block, range(math.ceil(len(wanted) / size)), method.threads)

    def _method_for(
        self, problem: Problem, loss: Loss, pairs: bool, examples: int, workers: Workers
    ) -> Direct:
        fastest = fastest_method(problem, loss, examples, workers.kind)
        if type(self._method) is not fastest:
            self._forget_method()
        if self._method is None or not self._method.suits(problem, loss):
            options = StaticOptions(ROOM[workers.kind], pairs, self._per_member)
            self._method = fastest(problem, loss, options, workers)
        return self._method

    def _forget_method(self) -> None:
        self._method, self._size, self._has_shrunk = None, 0, False

    def _use_less_memory(self, error: Exception) -> None:
        if self._method and self._size > 1:
            # With the same room, a smaller block would take on more members at once.
            options = self._method.options
            self._method.options = options._replace(room=max(1, options.room // 2))
            self._size, self._has_shrunk = self._size // 2, True
        elif self._workers and self._workers.kind != "cpu" and devices.host_devices():
            self._workers = Workers(devices.host_devices())
            self._forget_method()
        else:
            raise ValueError(
                "The estimator ran out of memory, even on one example at a time. Free the memory "
                "that other arrays or programs hold, or pass fewer trials. If JAX_PLATFORMS is "
                "set, add cpu to it, so that the host can take over from a full GPU."
            ) from error


def _workers_for(problem: Problem) -> Workers:
    """The devices that have float64, or the host if a readout's kernel would crowd them."""
    z = problem.predictions
    crowds = isinstance(z, Readout) and KERNEL_BYTES * z.kernel.size > devices.free_memory()
    host = devices.host_devices()
    return Workers(host if crowds and host else devices.float64_devices())


def block_size(examples: int, quickest: int, most: int, workers: int) -> int:
    """A size near `quickest` that gives every worker a block, and leaves the last nearly full."""
    aim = max(1, min(quickest, max(examples // workers, WORTH_A_THREAD)))
    even = examples / math.ceil(examples / aim)
    size = min(VECTOR * math.ceil(even / VECTOR), most)
    return size - size % VECTOR if size >= VECTOR else max(1, size)


def _block(problem: Problem, examples: np.ndarray, size: int) -> Problem:
    """These examples, filled up to `size` with copies that have no weight."""
    filling = (0, size - len(examples))
    index: np.ndarray | slice = np.pad(examples, filling, mode="edge")
    if len(examples) == size == examples[-1] + 1 - examples[0]:  # consecutive, so need no copy
        index = slice(examples[0], examples[-1] + 1)
    targets, truth = jax.tree.map(lambda y: y[index], (problem.targets, problem.truth))
    with jax.enable_x64(True):
        predictions = select_examples(problem.predictions, index)
    weights = np.pad(problem.example_weights[examples], filling)
    return problem._replace(
        predictions=predictions, targets=targets, truth=truth, example_weights=weights
    )
