"""Tables of each member's log-sum-exp, whose cost does not grow with the number of examples.

In one trial, a member predicts `h * a + b` for a single activation `h`, so its log-sum-exp is a
smooth curve in `h`. As a function of the position `u = asinh(h * range(a))`, the curve has about
the same detail everywhere. The axis of `u` is cut into cells. Each cell that the examples reach is
halved until a Chebyshev series fits every piece of it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.potentials import LastLayer
from bvdjax.estimators.workers import Workers
from bvdjax.progress import Bar

# The nodes take in both ends of a piece, so that no sharp bend can hide beyond the outermost.
NODES = chebyshev.chebpts2(24)
TO_SERIES = np.linalg.inv(chebyshev.chebvander(NODES, len(NODES) - 1))
TOLERANCE = 1e-12  # for a series' last two coefficients, relative to the curve's size
CELL = 2.0  # its width in u
FINEST = CELL / 2**30  # the narrowest piece, and the unit in which keys count
KEYS_PER_CURVE = 2**40  # enough for every finite u
# How many exponentials one call takes, and how many of them are in memory at once.
CALL = {"cpu": 2**21, "accelerator": 2**27}
AT_ONCE = {"cpu": 2**14, "accelerator": 2**25}
LOOKUP = 2**13  # activations looked up at once, to stay in the cache


class Pieces(NamedTuple):
    """Stretches of curves. Curve `member * trials + trial` is that member's in that trial."""

    curve: np.ndarray
    start: np.ndarray
    width: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Pieces":
        return Pieces(*(column[index] for column in self))

    def halves(self) -> "Pieces":
        first = self._replace(width=self.width / 2)
        return _joined([first, first._replace(start=first.start + first.width)])

    def rounding(self, values: np.ndarray) -> np.ndarray:
        """How far rounding a position moves `values[piece, node]`. No halving fits them closer."""
        steepest = np.abs(np.diff(values) / np.diff(NODES)).max(1) * 2 / self.width
        return 2 * np.finfo(float).eps * (np.abs(self.start) + CELL) * steepest


def _joined(parts: list[Pieces]) -> Pieces:
    return Pieces(*map(np.concatenate, zip(*parts)))


def _keys(curve: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Whole numbers that sort by curve, and then by position."""
    return curve * KEYS_PER_CURVE + np.floor(position / FINEST).astype(np.int64)


def _log_sum_exps(
    layer: LastLayer, curves: jax.Array, activations: jax.Array, loss: Loss, at_once: int
) -> jax.Array:
    """The exact values of `curves` at `activations[curve, node]`, `at_once` curves at a time."""

    def one_curve(arguments: tuple[jax.Array, jax.Array]) -> jax.Array:
        curve, h = arguments
        member, trial = jnp.divmod(curve, len(layer.bias))
        a, b = loss.arithmetic.stored((layer.kernel[trial, member], layer.bias[trial]))
        top, exponentials = loss.arithmetic.exponentials(a[:, None] * h + b[:, None])
        return top + jnp.log(loss.arithmetic.sum(exponentials))

    return lax.map(one_curve, (curves, activations), batch_size=at_once if at_once > 1 else None)


def _ranges(kernel: jax.Array) -> jax.Array:
    ranges = jnp.ptp(kernel, axis=2).T.ravel()
    return jnp.where((ranges > 0) & (ranges < jnp.inf), ranges, 1)


class Curves:
    """The tables of one last layer, which grow to cover the activations that they are shown."""

    def __init__(self, layer: LastLayer, loss: Loss, workers: Workers) -> None:
        self._layer, self._loss, self._workers = layer, loss, workers
        self._scales = np.asarray(workers.run(_ranges, layer.kernel))
        per_piece = len(NODES) * layer.bias.shape[1]
        self._at_once = max(1, AT_ONCE[workers.kind] // per_piece)
        self._per_call = self._at_once * max(1, CALL[workers.kind] // per_piece // self._at_once)
        self._cells = np.empty(0, np.int64)  # the keys of the cells that have been tabulated
        self._pieces = Pieces(np.empty(0, np.int64), np.empty(0), np.empty(0))
        self._keys, self._series = np.empty(0, np.int64), np.empty((len(NODES), 0))

    def cover(self, lowest: np.ndarray, highest: np.ndarray, progress: bool) -> None:
        """Tabulate what is missing between these finite activations, `[trial, member]`."""
        first, last = (
            np.floor(np.arcsinh(end.T.ravel() * self._scales) / CELL) for end in (lowest, highest)
        )
        cells = np.arange(first.min(), last.max() + 1)
        curve, cell = np.nonzero((first[:, None] <= cells) & (cells <= last[:, None]))
        wanted = Pieces(curve, cells[cell] * CELL, np.full(len(cell), CELL))
        missing = wanted.take(~np.isin(_keys(wanted.curve, wanted.start), self._cells))
        if not (count := len(missing.curve)):
            return
        size = min(16 * self._per_call, math.ceil(count / self._workers.count))
        tasks = [missing.take(slice(start, start + size)) for start in range(0, count, size)]
        pieces, series = [self._pieces], [self._series]
        with Bar(len(tasks), "Tabulating the units", progress) as bar:
            for new_pieces, new_series in self._workers.map(self._tabulate, tasks):
                pieces += new_pieces
                series += new_series
                bar.advance(1)
        unsorted = _joined(pieces)
        keys = _keys(unsorted.curve, unsorted.start)
        order = np.argsort(keys)
        self._pieces, self._keys = unsorted.take(order), keys[order]
        self._series = np.concatenate(series, axis=1).take(order, axis=1)
        self._cells = np.concatenate([self._cells, _keys(missing.curve, missing.start)])

    def _tabulate(self, waiting: Pieces) -> tuple[list[Pieces], list[np.ndarray]]:
        """Pieces that make up these cells, and their series `[coefficient, piece]`."""
        pieces, fits = [], []
        while len(waiting.curve):
            trying = waiting.take(slice(self._per_call))
            waiting = waiting.take(slice(self._per_call, None))
            values = self._at_nodes(trying)
            series = np.einsum("kn,pn->kp", TO_SERIES, values)
            allowed = TOLERANCE * np.maximum(1, np.abs(values).mean(1)) + trying.rounding(values)
            rough = (np.abs(series[-2:]).sum(0) > allowed) & (trying.width > FINEST)
            pieces.append(trying.take(~rough))
            fits.append(series[:, ~rough])
            waiting = _joined([waiting, trying.take(rough).halves()])
        return pieces, fits

    def _at_nodes(self, pieces: Pieces) -> np.ndarray:
        """The exact values `[piece, node]`. Every call has one shape, and so one compilation."""
        count = len(pieces.curve)
        curve, start, width = pieces.take(np.arange(self._per_call) % count)
        positions = start[:, None] + width[:, None] * (NODES + 1) / 2
        activations = np.sinh(positions) / self._scales[curve, None]
        values = self._workers.run(
            _log_sum_exps, self._layer, curve, activations, loss=self._loss, at_once=self._at_once
        )
        return np.asarray(values)[:count]

    def look_up(self, hidden: np.ndarray) -> np.ndarray:
        """The log-sum-exps `[member, trial, example]` at `hidden[trial, example, member]`."""
        trials, examples, members = hidden.shape
        activations = hidden.transpose(2, 0, 1).reshape(-1, examples)
        values, step = np.empty(activations.shape), max(1, LOOKUP // examples)
        for first in range(0, len(values), step):
            curves = np.arange(first, min(first + step, len(values)))
            positions = np.arcsinh(activations[curves] * self._scales[curves, None])
            values[curves] = self._at(curves[:, None], positions)
        return values.reshape(members, trials, examples)

    def _at(self, curves: np.ndarray, positions: np.ndarray) -> np.ndarray:
        finite = np.isfinite(positions)
        keys = _keys(curves, np.where(finite, positions, 0))
        piece = np.searchsorted(self._keys, keys, side="right") - 1
        x = 2 * (positions - self._pieces.start[piece]) / self._pieces.width[piece] - 1
        return chebyshev.chebval(x, self._series.take(piece, axis=1), tensor=False)
