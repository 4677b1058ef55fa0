"""The one estimator: each term of appendix B.1, by trial, by member and by example."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.losses import Loss, Measure, ZeroOne
from bvdjax.estimators.members import Walk, from_array, from_readout, grouped
from bvdjax.estimators.readout import Readout


class Margins(NamedTuple):
    """One term averaged over the other axes. Examples enter as a weighted sum, so blocks add."""

    by_trial: Any
    by_member: Any
    by_example: Any


def margins(
    problem: Problem, loss: Loss, dtype: Any, room: int, per_member: bool = False
) -> dict[str, Margins]:
    """Each term's margins, computed in `dtype` with about `room` predictions in memory at once.

    Without `per_member`, every member is given the mean of them all, which is cheaper.
    """
    problem = jax.tree.map(jnp.asarray, problem)
    if problem.grouping is not None:
        problem = grouped(problem, loss, dtype)
    trials, count, examples, outputs = problem.shape
    weights = problem.example_weights.astype(dtype)
    shares = jnp.ones(count, dtype) / count
    if problem.member_weights is not None:
        shares = problem.member_weights.astype(dtype)
    walk = Walk(shares, max(1, min(count, room // (trials * examples * outputs))), loss)
    view = from_readout if isinstance(problem.predictions, Readout) else from_array
    members = view(problem.predictions, walk, dtype)

    def target(y: jax.Array) -> jax.Array:
        y = y.T[:, None]
        return y.astype(dtype) - members.origin if jnp.issubdtype(y.dtype, jnp.floating) else y

    y = problem.targets if problem.truth is None else problem.truth
    error = None if y is None else loss.error_from(target(y))

    def gap_from(centre: jax.Array, fine: bool = False) -> Measure:
        if isinstance(loss, ZeroOne) and error:
            return lambda z: error(z) - error([centre])
        return loss.fine_divergence_from(centre) if fine else loss.divergence_from(centre)

    centre = loss.mean(members.combiner, 1)
    from_combiner, from_centre = gap_from(members.combiner), gap_from(centre, fine=True)

    def one_member(part: Any) -> dict[str, jax.Array]:
        """Tables `[trial, example]`, with a single row where the trials have it in common."""
        z, centroid = members.expand(part)
        tables = {"diversity": from_combiner(z)}
        if error:
            tables["variance"] = gap_from(centroid)(z)
            tables["bias"] = error([centroid])
            tables["disparity"] = from_centre([centroid])
        return tables

    def by_trial(table: jax.Array) -> jax.Array:
        return jnp.broadcast_to((table * weights).sum(1), trials)

    def overall(table: jax.Array) -> jax.Array:
        return by_trial(table).mean()

    tables, by_member = walk.mean(one_member, members.parts, overall if per_member else None)
    if error:
        noise = jnp.zeros((1, examples), dtype)
        if problem.truth is not None:
            best = loss.link(target(problem.truth), centre)
            noise = loss.error_from(target(problem.targets))([best])
        tables["noise"], tables["risk"] = noise, noise + error([members.combiner])
        tables["ensemble_bias"] = error([centre])
        tables["ensemble_variance"] = tables["disagreement"] = from_centre([members.combiner])
        if isinstance(loss, ZeroOne):
            tables["disagreement"] = loss.error_from(centre)([members.combiner])
    result = {
        name: Margins(
            by_trial(table),
            (by_member or {}).get(name, jnp.full(count, overall(table))),
            table.mean(0),
        )
        for name, table in tables.items()
    }
    if error:
        result["residual"] = jax.tree.map(jnp.subtract, result["bias"], result["diversity"])
    return result
