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
    """Computes batch after batch, keeping what they share: tables, weights and a compilation."""

    def __init__(self, per_member: bool, progress: bool) -> None:
        self._per_member, self._progress = per_member, progress
        self._method: Direct | None = None
        self._size = 0

    def margins(
        self, problem: Problem, loss: Loss, pairs: bool, examples_in_all: int
    ) -> Iterator[tuple[np.ndarray, Margins]]:
        """Each block's examples and stacked margins. Examples of weight 0 are never looked at."""
        workers = self._method.workers if self._method else _workers_for(problem)
        if workers.kind == "cpu":  # slices of NumPy arrays are views
            problem = jax.tree.map(np.asarray, problem)
        method = self._method_for(problem, loss, pairs, examples_in_all, workers)
        method.prepare(problem, self._progress)
        # Another size means another compilation, so the size changes only for a clear gain.
        best_size = block_size(problem.shape.examples, *method.block_sizes(problem), workers.count)
        if best_size > 2 * self._size:
            self._size = best_size
        size, counted = self._size, np.flatnonzero(problem.example_weights)

        def one_block(index: int) -> tuple[np.ndarray, Margins]:
            examples = counted[index * size : (index + 1) * size]
            stacked = method.margins(_block(problem, examples, size), index % len(workers.places))
            return examples, stacked._replace(by_example=stacked.by_example[:, : len(examples)])

        return workers.map(one_block, range(math.ceil(len(counted) / size)), method.threads)

    def _method_for(
        self, problem: Problem, loss: Loss, pairs: bool, examples: int, workers: Workers
    ) -> Direct:
        fastest = fastest_method(problem, loss, examples, workers.kind)
        if type(self._method) is not fastest:
            self._method, self._size = None, 0
        if self._method is None or not self._method.suits(problem, loss):
            options = StaticOptions(ROOM[workers.kind], pairs, self._per_member)
            self._method = fastest(problem, loss, options, workers)
        return self._method


def _workers_for(problem: Problem) -> Workers:
    """The devices that have float64, or the host if a readout's kernel would crowd them."""
    z = problem.predictions
    crowds = isinstance(z, Readout) and KERNEL_BYTES * z.kernel.size > devices.free_memory()
    return Workers(jax.local_devices(backend="cpu") if crowds else devices.float64_devices())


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
