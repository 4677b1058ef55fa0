"""The one estimator: each term of appendix B.1, by trial, by member and by example."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.losses import Loss, Measure, Slabs, ZeroOne, slabs
from bvdjax.estimators.readout import Readout

einsum = functools.partial(jnp.einsum, precision="highest")


class Margins(NamedTuple):
    """One term averaged over the other axes. Examples enter as a weighted sum, so blocks add."""

    by_trial: Any
    by_member: Any
    by_example: Any


class _Members(NamedTuple):
    """Predictions in the layout `[output, trial, example]`, built a member at a time."""

    parts: Any  # a pytree with members on the first axis
    expand: Callable[[Any], tuple[Slabs, jax.Array]]  # a part -> that member, and its centroid
    combiner: jax.Array
    origin: jax.Array | int  # already taken from the predictions; to be taken from the targets


def margins(problem: Problem, loss: Loss, dtype: Any, room: int) -> dict[str, Margins]:
    """Each term's margins, computed in `dtype` with about `room` predictions in memory at once."""
    problem = jax.tree.map(jnp.asarray, problem)
    if problem.grouping is not None:
        problem = _grouped(problem, loss, dtype)
    trials, count, examples, outputs = problem.shape
    weights = problem.example_weights.astype(dtype)
    shares = jnp.ones(count, dtype) / count
    if problem.member_weights is not None:
        shares = problem.member_weights.astype(dtype)
    view = _from_readout if isinstance(problem.predictions, Readout) else _from_array
    members = view(problem.predictions, shares, loss, dtype)

    def target(y: jax.Array) -> jax.Array:
        y = y.T[:, None]
        return y.astype(dtype) - members.origin if jnp.issubdtype(y.dtype, jnp.floating) else y

    def sums(table: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.broadcast_to((table * weights).sum(1), trials), table.mean(0)

    y = problem.targets if problem.truth is None else problem.truth
    error = None if y is None else loss.error_from(target(y))

    def gap_from(centre: jax.Array, fine: bool = False) -> Measure:
        if isinstance(loss, ZeroOne) and error:
            return lambda z: error(z) - error([centre])
        return loss.fine_divergence_from(centre) if fine else loss.divergence_from(centre)

    centre = loss.mean(members.combiner, 1)
    from_combiner, from_centre = gap_from(members.combiner), gap_from(centre, fine=True)

    @jax.checkpoint
    def one_member(part: Any) -> dict[str, tuple[jax.Array, jax.Array]]:
        z, centroid = members.expand(part)
        tables = {"diversity": from_combiner(z)}
        if error:
            tables["variance"] = gap_from(centroid)(z)
            tables["bias"] = error([centroid])
            tables["disparity"] = from_centre([centroid])
        return {name: sums(table) for name, table in tables.items()}

    at_once = min(count, room // (trials * examples * outputs))
    # A divisor leaves no remainder, which would be copied and compiled on its own.
    at_once = next((n for n in range(at_once, at_once // 4, -1) if count % n == 0), at_once)
    each = lax.map(one_member, members.parts, batch_size=at_once if at_once > 1 else None)
    result = {
        name: Margins(
            einsum("m,mt->t", shares, by_trial),
            by_trial.mean(1),
            einsum("m,mn->n", shares, by_example),
        )
        for name, (by_trial, by_example) in each.items()
    }
    if not error:
        return result

    noise = jnp.zeros((1, examples), dtype)
    if problem.truth is not None:
        best = loss.link(target(problem.truth), centre)
        noise = loss.error_from(target(problem.targets))([best])
    whole = {
        "noise": noise,
        "risk": noise + error([members.combiner]),
        "ensemble_bias": error([centre]),
        "ensemble_variance": from_centre([members.combiner]),
    }
    whole["disagreement"] = whole["ensemble_variance"]
    if isinstance(loss, ZeroOne):
        whole["disagreement"] = loss.error_from(centre)([members.combiner])
    for name, table in whole.items():
        by_trial, by_example = sums(table)
        result[name] = Margins(by_trial, jnp.full(len(shares), by_trial.mean()), by_example)
    result["residual"] = jax.tree.map(jnp.subtract, result["bias"], result["diversity"])
    return result


def _from_array(z: jax.Array, shares: jax.Array, loss: Loss, dtype: Any) -> _Members:
    z = z.transpose(1, 3, 0, 2)
    first = z[0, :, :1].astype(dtype)
    # Cut into slabs before the loop over members. Cut inside it, XLA does not vectorise them.
    parts = jax.vmap(lambda one: (slabs(one), loss.offset(one, first)))(z)

    def centred(part: tuple[Slabs, jax.Array]) -> Slabs:
        cut, offset = part[0], part[1].astype(dtype)
        offsets = slabs(offset) if offset.ndim == first.ndim else [offset] * len(cut)
        return [a.astype(dtype) - b for a, b in zip(cut, offsets)]

    def expand(part: Any) -> tuple[Slabs, jax.Array]:
        one = centred(part)
        return one, jnp.concatenate([loss.mean(a, 1) for a in one])

    def add(total: Slabs, member: tuple[jax.Array, Any]) -> tuple[Slabs, None]:
        return [a + member[0] * b for a, b in zip(total, centred(member[1]))], None

    if isinstance(loss, ZeroOne):
        combiner = loss.mean(z.astype(dtype), 0, shares)[0]
    else:  # a member at a time, since a centred copy of them all would leave the cache
        zeros = slabs(jnp.zeros(z.shape[1:], dtype))
        combiner = jnp.concatenate(lax.scan(add, zeros, (shares, parts))[0])
    return _Members(parts, expand, combiner, loss.origin(first))


def _from_readout(readout: Readout, shares: jax.Array, loss: Loss, dtype: Any) -> _Members:
    trials, count, _ = readout.kernel.shape
    kernel = readout.kernel.astype(dtype) * count
    bias, origin = None, 0
    if readout.bias is not None:
        bias = readout.bias.astype(dtype).T[..., None]
        bias, origin = bias - loss.offset(bias, bias[:, :1]), loss.origin(bias[:, :1])

    def expand(part: tuple[jax.Array, jax.Array]) -> tuple[Slabs, jax.Array]:
        hidden, kernel = part[0].astype(dtype), part[1]
        z = [row[..., None] * hidden for row in slabs(kernel)]
        centroid = einsum("ct,tn->cn", kernel, hidden)[:, None] / trials
        if bias is None:
            return z, centroid
        return [a + b for a, b in zip(z, slabs(bias))], centroid + bias.mean(1, keepdims=True)

    combiner = einsum("tnm,tmc->ctn", readout.hidden.astype(dtype), kernel * shares[:, None])
    parts = readout.hidden.transpose(2, 0, 1), kernel.transpose(1, 2, 0)
    return _Members(parts, expand, combiner if bias is None else combiner + bias, origin)


def _grouped(problem: Problem, loss: Loss, dtype: Any) -> Problem:
    """Each group as one member: its members' mean, with the sum of their weights."""
    count, groups = problem.shape.members, len(problem.grouping)
    shares = 1 / count if problem.member_weights is None else problem.member_weights
    table = problem.grouping.astype(dtype) * shares
    totals, index = table.sum(1), (problem.grouping * jnp.arange(groups)[:, None]).sum(0)
    sizes = problem.grouping.sum(1).astype(dtype)
    # A group without weight still needs valid predictions, so it gets its plain mean.
    filled = jnp.where(totals > 0, totals, 1)[index]
    within = jnp.where(totals[index] > 0, table.sum(0) / filled, 1 / sizes[index])

    def one_trial(z: Any) -> jax.Array:
        z = jax.tree.map(lambda a: a.astype(dtype), z)
        z = z.subpredictors() if isinstance(z, Readout) else z
        return jax.ops.segment_sum(z * within[:, None, None], index, groups)

    predictions = lax.map(jax.checkpoint(one_trial), problem.predictions)
    return problem._replace(predictions=predictions, member_weights=totals, grouping=None)
