"""The float64 decomposition, streamed through blocks of examples."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bvdjax import checks, devices
from bvdjax.estimators.arguments import Problem, checked
from bvdjax.estimators.decomposition import Decomposition, summarise
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import Margins, margins
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.terms import ROOM

# The most input values in the blocks being worked on: over all cores, or on one accelerator.
BLOCK = {"cpu": 2**24, "accelerator": 2**27}
VECTOR = 16

_MARGINS = {
    kind: jax.jit(margins, static_argnums=(1, 2, 3), compiler_options=options)
    for kind, options in {"cpu": devices.ONE_CORE, "accelerator": None}.items()
}


def decompose(
    predictions: Any,
    targets: Any,
    loss: str | Loss,
    *,
    per_example: bool = False,
    per_member: bool = False,
    truth: Any = None,
    example_weights: Any = None,
    member_weights: Any = None,
    groups: Any = None,
    unbiased: bool = False,
) -> Decomposition:
    """Split the risk into bias + variance - diversity (Theorem 1), in float64.

    Args:
        predictions: `[trial, member, example]`, with a last axis of outputs if there are several,
            or a `Readout`. Logits under `cross_entropy`, log-rates under `poisson`, class labels
            under `zero_one`.
        targets: `[example]` or `[example, output]`. Under `cross_entropy`, labels `0..C-1` or rows
            of probabilities.
        loss: `"squared_error"`, `"cross_entropy"`, `"poisson"`, `"zero_one"`, or a `Bregman`.
        per_example: Return each term as an array over examples.
        per_member: Return each term as an array over members.
        truth: The true conditional mean of the targets. Splits `noise` off from the bias.
        example_weights: `[example]`, on any scale. A weight of 0 masks padding.
        member_weights: `[member]`, on any scale. The combiner is the weighted centroid.
        groups: Merge members into this many equal groups, or by a label `[member]`.
        unbiased: Correct for the finite number of trials, by scaling the variances by
            `trials / (trials - 1)` at the biases' expense. Exact for squared error.

    Example:
        >>> result = decompose([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], loss="squared_error")
        >>> result.risk, result.bias, result.variance, result.diversity
        (10.0, 10.0, 1.0, 1.0)
    """
    arguments = (predictions, targets, truth, example_weights, member_weights)
    leaves = (a for b in arguments for a in (b if isinstance(b, Readout) else [b]))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ValueError("decompose cannot run under jit, vmap or grad. Call bvdjax.terms there.")
    if targets is None:
        raise ValueError("decompose needs targets. Without them, call diversity.")
    problem, loss = checked(
        predictions,
        targets,
        loss,
        truth=truth,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    found = measure(problem, loss)
    if not all_finite(found):
        _explain_not_finite(problem, loss)
    return summarise(
        found,
        problem.example_weights,
        loss,
        per_example=per_example,
        per_member=per_member,
        unbiased=unbiased,
    )


def measure(problem: Problem, loss: Loss) -> dict[str, Margins]:
    """Each term's margins in float64, with blocks of examples shared among cores and devices."""
    examples = problem.shape.examples
    places = devices.float64_devices()
    kind = "cpu" if places[0].platform == "cpu" else "accelerator"
    sharing = devices.cores() if kind == "cpu" else 1
    workers = max(sharing, len(places))
    size = _block_size(problem, kind, sharing, workers)
    blocks = math.ceil(examples / size)

    @functools.cache
    def last_layer(place: Any) -> tuple[Any, Any]:
        return jax.device_put(tuple(problem.predictions[1:]), place)

    def one_block(index: int) -> dict[str, Margins]:
        # The last block overlaps the one before it, so that one compilation serves all.
        start, place = min(index * size, examples - size), places[index % len(places)]
        rows, repeated = slice(start, start + size), index * size - start
        with jax.enable_x64(True), jax.default_device(place):  # each thread has its own scope
            z = problem.predictions
            if isinstance(z, Readout):
                z = Readout(z.hidden[:, rows], *last_layer(place))
            else:
                z = z[:, :, rows]
            block = problem._replace(
                predictions=z,
                targets=problem.targets[rows],
                truth=None if problem.truth is None else problem.truth[rows],
                example_weights=problem.example_weights[rows] * (np.arange(size) >= repeated),
            )
            found = _MARGINS[kind](jax.device_put(block, place), loss, np.float64, ROOM[kind])
            found = jax.device_get(found)
        return {k: v._replace(by_example=v.by_example[repeated:]) for k, v in found.items()}

    with ThreadPoolExecutor(min(workers, 32)) as pool:
        return join(list(pool.map(one_block, range(blocks))))


def _block_size(problem: Problem, kind: str, sharing: int, workers: int) -> int:
    """Examples per block: few enough for the cache, but whole vectors of them if memory allows."""
    trials, members, examples, outputs = problem.shape
    stored = members if isinstance(problem.predictions, Readout) else members * outputs
    if problem.grouping is not None:
        stored += (len(problem.grouping) + members // trials) * outputs
    fits = BLOCK[kind] // (trials * stored * min(sharing, 8))
    quick = min(min(fits // 8, 512) if kind == "cpu" else fits, ROOM[kind] // (trials * outputs))
    blocks = math.ceil(examples / max(min(quick, max(examples // workers, 256)), 1))
    return max(1, min(VECTOR * math.ceil(examples / blocks / VECTOR), fits, examples))


def join(parts: Sequence[dict[str, Margins]]) -> dict[str, Margins]:
    """The margins of consecutive blocks of examples, as those of the whole."""
    return {
        name: Margins(
            sum(part[name].by_trial for part in parts),
            sum(part[name].by_member for part in parts),
            np.concatenate([part[name].by_example for part in parts]),
        )
        for name in parts[0]
    }


def all_finite(found: dict[str, Margins]) -> bool:
    return all(np.isfinite(term.by_example).all() for term in found.values())


def _explain_not_finite(problem: Problem, loss: Loss) -> None:
    z = problem.predictions
    for name, array in z._asdict().items() if isinstance(z, Readout) else [("predictions", z)]:
        if array is not None:
            checks.finite(name, np.asarray(array))
    raise ValueError(
        f"The {loss.name} loss overflowed, or left its domain. Check that predictions are in its "
        "natural coordinates (log-rates for poisson), and that it can take these targets."
    )
