"""Matching hidden units across trials (appendix C.7).

The order of a trial's units changes neither its output nor diversity, but it decides which units
share a centroid, and so trades bias for variance.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import checks, sharding
from bvdjax.estimators.arguments import checked_readout
from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.types import ArrayLike

SIMILARITIES = ("correlation", "loss", "weights", "first_layer", "shuffle")


@sharding.entry_point
def allocate(
    readout: Readout,
    *,
    by: str,
    prototype: str = "first",
    method: str = "greedy",
    loss: str | Loss | None = None,
    incoming: ArrayLike = None,
    seed: int = 0,
) -> Readout:
    """The same networks, with each trial's units reordered to match a prototype's.

    Args:
        readout: The trials' last layers, on the examples to match on.
        by: `"correlation"` or `"loss"` between the units' predictions; the cosine of all their
            `"weights"` or of their `"first_layer"` weights; or `"shuffle"`, a random control.
        prototype: `"first"` for trial 0, or `"mean"` for the mean of the trials placed so far.
        method: `"greedy"` takes the best remaining pair each time, as the paper does.
            `"optimal"` maximises the total similarity.
        loss: Needed when `by="loss"`.
        incoming: The weights into each unit, `[trial, ..., member]`, for the two cosines.
        seed: For `"shuffle"`.

    Returns:
        A `Readout` of NumPy arrays with the same shapes and the same outputs.

    Example:
        >>> import bvdjax, numpy as np
        >>> hidden = np.random.default_rng(0).normal(size=(20, 3))
        >>> reversed_copy = bvdjax.Readout(np.stack([hidden, hidden[:, ::-1]]), np.ones((2, 3, 1)))
        >>> matched = bvdjax.allocate(reversed_copy, by="correlation")
        >>> np.array_equal(*matched.hidden)
        True
    """
    checks.one_of("similarity", by, SIMILARITIES)
    checks.one_of("prototype", prototype, ("first", "mean"))
    checks.one_of("method", method, ("greedy", "optimal"))
    hidden, kernel, bias = jax.device_get(checked_readout(readout))
    trials, members, _ = kernel.shape
    divergence = get_loss(loss) if by == "loss" and loss is not None else None
    if by == "loss" and (divergence is None or divergence.votes):
        raise ValueError('by="loss" needs loss= as well, and one other than zero_one.')
    if by in ("weights", "first_layer"):
        incoming = checks.as_numpy("incoming", incoming)
        if incoming.ndim < 3 or (len(incoming), incoming.shape[-1]) != (trials, members):
            raise ValueError(
                f'by="{by}" needs incoming=, the input weights: ({trials}, ..., {members}).'
            )

    def features(trial: int) -> np.ndarray:
        """What describes each unit, as `[output, member, example or weight]`."""
        if by in ("correlation", "loss"):
            offset = None  # a correlation over examples does not see the bias
            if divergence and bias is not None:
                offset = np.asarray(divergence.made_finite(bias[trial]))
            z = Readout(hidden[trial], kernel[trial], offset).subpredictors()
            return np.transpose(z, (2, 0, 1))
        weights = incoming[trial].reshape(-1, members).T
        return (np.hstack([weights, kernel[trial]]) if by == "weights" else weights)[None]

    orders = np.tile(np.arange(members), (trials, 1))
    if by == "shuffle":
        orders = np.random.default_rng(seed).permuted(orders, axis=1)
    else:
        reference = features(0)
        for trial in range(1, trials):
            units = features(trial)
            similarity = np.array(_similarity(reference, units, divergence, by == "correlation"))
            checks.finite(f"The similarity of trial {trial}'s units", similarity)
            orders[trial] = _greedy(similarity) if method == "greedy" else _optimal(similarity)
            if prototype == "mean":
                reference = reference + (units[:, orders[trial]] - reference) / (trial + 1)
    return Readout(
        np.stack([h.take(order, axis=1) for h, order in zip(hidden, orders)]),
        np.take_along_axis(kernel, orders[..., None], axis=1),
        bias,
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _similarity(a: jax.Array, b: jax.Array, loss: Loss | None, centre: bool) -> jax.Array:
    """`[unit of a, unit of b]`, by one matrix product."""
    inner = functools.partial(jnp.einsum, "cin,cjn->ij", precision="highest")
    if loss is None:
        if centre:
            a, b = a - a.mean(2, keepdims=True), b - b.mean(2, keepdims=True)
        norms = [jnp.sqrt((z**2).sum((0, 2))) for z in (a, b)]
        scale = jnp.outer(norms[0], norms[1])
        return inner(a, b) / jnp.where(scale > 0, scale, 1)
    # Through any third point o: D(a, b) = D(a, o) + D(o, b) + (b - o) . grad_o D(a, o).
    o = a.mean(1, keepdims=True)
    to_o, pull_back = jax.vjp(lambda z: loss.divergence_from(a)([z]), jnp.broadcast_to(o, a.shape))
    (slope,) = pull_back(jnp.ones_like(to_o))
    return -(to_o.sum(1)[:, None] + loss.divergence_from(o)([b]).sum(1) + inner(slope, b - o))


def _optimal(similarity: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(similarity, maximize=True)[1]


def _greedy(similarity: np.ndarray) -> np.ndarray:
    """Each row's column, taking the best remaining pair each time.

    A row and a column that prefer each other are bound to be paired. So go from a row to its best
    free column, from there to that column's best free row, and so on, until two prefer each other.
    That takes three passes over the matrix at most, which is far quicker than sorting it.
    """
    count = len(similarity)
    by_column = similarity.T.copy()
    # Added to the scores: -inf once a row or a column has been paired.
    row_penalty, column_penalty = np.zeros((2, count), similarity.dtype)
    column_of = np.full(count, -1)
    for first_row in range(count):
        path = [first_row] if column_of[first_row] < 0 else []  # a row, a column, a row...
        while path:
            at_row = len(path) % 2 == 1
            if at_row:
                scores = similarity[path[-1]] + column_penalty
            else:
                scores = by_column[path[-1]] + row_penalty
            best = int(scores.argmax())
            if len(path) == 1 or scores[best] > scores[path[-2]]:
                path.append(best)
                continue
            last, previous = path.pop(), path.pop()
            row, column = (last, previous) if at_row else (previous, last)
            column_of[row] = column
            row_penalty[row] = column_penalty[column] = -np.inf
    return column_of
