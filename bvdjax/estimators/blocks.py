"""The margins in float64, streamed through blocks of examples on every core or device."""

import functools
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import devices
from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import Margins, margins
from bvdjax.estimators.members import members_first
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.terms import ROOM, TERMS

# The most input values in the blocks being worked on: over all cores, or on one accelerator.
BLOCK = {"cpu": 2**24, "accelerator": 2**27}
VECTOR = 16


def _laid_out(block: Problem, kind: str, back: bool = False) -> Problem:
    """On a CPU, the copy that `device_put` makes anyway is the fastest way to transpose."""
    if kind != "cpu" or block.grouping is not None:
        return block
    return block._replace(predictions=members_first(block.predictions, back))


def _stacked(block: Problem, loss: Loss, kind: str, per_member: bool) -> Margins:
    """One block's margins with `TERMS` on the first axis, since each array fetched takes time."""
    block = _laid_out(block, kind, back=True)  # which cancels the estimator's own transpose
    loss = loss.for_cpu_float64() if kind == "cpu" else loss
    found = margins(block, loss, np.float64, ROOM[kind], per_member)
    return jax.tree.map(lambda *rows: jnp.stack(rows), *(found[name] for name in TERMS))


# Older versions of XLA drop the barriers of `Arithmetic.stored` before they fuse, unless told.
_CPU_OPTIONS = {name: f"{passes},cse_barrier_expander" for name, passes in devices.ONE_CORE.items()}
_STACKED = {
    kind: jax.jit(_stacked, static_argnums=(1, 2, 3), compiler_options=options)
    for kind, options in {"cpu": _CPU_OPTIONS, "accelerator": None}.items()
}


def _kind(place: Any) -> str:
    return "cpu" if place.platform == "cpu" else "accelerator"


def measure(problem: Problem, loss: Loss, per_member: bool) -> dict[str, Margins]:
    examples, places = problem.shape.examples, devices.float64_devices()
    kind = _kind(places[0])
    if kind == "cpu":  # slices of NumPy arrays are views
        problem = jax.tree.map(np.asarray, problem)
    sharing = devices.cores() if kind == "cpu" else 1
    workers = max(sharing, len(places))
    size = _block_size(problem, kind, sharing, workers)

    @functools.cache
    def last_layer(place: Any) -> tuple[Any, Any]:
        return jax.device_put(_laid_out(problem, kind).predictions[1:], place)

    def one_block(index: int) -> dict[str, Margins]:
        # The last block overlaps the one before it, so that one compilation serves all.
        start, place = min(index * size, examples - size), places[index % len(places)]
        rows, repeated = slice(start, start + size), index * size - start
        with jax.enable_x64(True), jax.default_device(place):  # each thread has its own scope
            block = _laid_out(_block(problem, rows, repeated, loss), kind)
            if isinstance(z := block.predictions, Readout):
                block = block._replace(predictions=Readout(z.hidden, *last_layer(place)))
            block = jax.device_put(block, place)
            found = jax.device_get(_STACKED[kind](block, loss, kind, per_member))
        by_example = found.by_example.reshape(len(TERMS), size, -1).sum(2)[:, repeated:]
        return dict(zip(TERMS, map(Margins, found.by_trial, found.by_member, by_example)))

    with ThreadPoolExecutor(min(workers, 32)) as pool:
        return join(pool.map(one_block, range(math.ceil(examples / size))))


def _block(problem: Problem, rows: slice, repeated: int, loss: Loss) -> Problem:
    """These examples, of which the first `repeated` get no weight."""
    z, weights = problem.predictions, problem.example_weights[rows].copy()
    y, truth = jax.tree.map(lambda a: a[rows], (problem.targets, problem.truth))
    weights[:repeated] = 0
    if isinstance(z, Readout):
        z = z._replace(hidden=z.hidden[:, rows])
    elif loss.separable:  # each output can count as an example, which saves transposing them
        z, weights = z[:, :, rows].reshape(*z.shape[:2], -1, 1), weights.repeat(z.shape[3])
        y, truth = jax.tree.map(lambda a: a.reshape(-1, 1), (y, truth))
    else:
        z = z[:, :, rows]
    return problem._replace(predictions=z, targets=y, truth=truth, example_weights=weights)


def _block_size(problem: Problem, kind: str, sharing: int, workers: int) -> int:
    """Examples per block: few enough for the cache, but whole vectors of them if memory allows."""
    trials, members, examples, outputs = problem.shape
    stored = members if isinstance(problem.predictions, Readout) else members * outputs
    if problem.grouping is not None:
        stored += (len(problem.grouping) + members // trials) * outputs
    fits = BLOCK[kind] // (trials * stored * min(sharing, 8))
    quick = min(fits, ROOM[kind] // (trials * outputs))
    if kind == "cpu":
        quick = min(fits // 4, 512, 4 * ROOM[kind] // (trials * outputs))
    blocks = math.ceil(examples / max(min(quick, max(examples // workers, 256)), 1))
    return max(1, min(VECTOR * math.ceil(examples / blocks / VECTOR), fits, examples))


def join(parts: Iterable[dict[str, Margins]]) -> dict[str, Margins]:
    """The margins of consecutive blocks of examples, as those of the whole.

    Each is let go as it comes. Kept, they would pin the freed blocks around them in the heap.
    """
    whole: dict[str, Margins] = {}
    for part in parts:
        for name, (by_trial, by_member, by_example) in part.items():
            trials, members, examples = whole.get(name, (0, 0, []))
            examples.append(by_example.copy())
            whole[name] = Margins(trials + by_trial, members + by_member, examples)
    return {k: v._replace(by_example=np.concatenate(v.by_example)) for k, v in whole.items()}


def all_finite(found: dict[str, Margins]) -> bool:
    return all(np.isfinite(term.by_example).all() for term in found.values())
