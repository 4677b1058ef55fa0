"""Walking through the members of an array or a `Readout`, a few at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.arithmetic import Slabs, slabs
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout
from bvdjax.types import Array, PyTree


class Walk(NamedTuple):
    """A weighted mean over members that holds only a few of them in memory."""

    shares: jax.Array  # [member], summing to one
    most: int  # members at once
    loss: Loss

    def mean(
        self,
        function: Callable[[PyTree], PyTree],
        parts: PyTree,
        note: Callable[[jax.Array], jax.Array] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """The mean of `function` over members, and what `note` keeps of each member's value.

        Args:
            function: From one member's part to a pytree of arrays.
            parts: A pytree with members on the first axis.
            note: Shrinks each of those arrays. The notes are stacked by member.
        """
        count, each = len(self.shares), jax.jit(jax.vmap(function))
        # A divisor of the count needs no padding, which would copy the parts.
        divisors = (n for n in range(self.most, self.most // 4, -1) if count % n == 0)
        size = next(divisors, self.most)
        repeated = -count % size  # so many members come twice, with half their share each time
        shares = self.shares.at[:repeated].multiply(0.5)

        def batched(a: jax.Array) -> jax.Array:
            return jnp.concatenate([a, a[:repeated]]).reshape(-1, size, *a.shape[1:])

        @jax.checkpoint
        def step(totals: PyTree, batch: tuple[jax.Array, PyTree]) -> tuple[PyTree, PyTree]:
            def add(total: jax.Array, values: jax.Array) -> jax.Array:
                return total + self.loss.arithmetic.sum(jax.vmap(jnp.multiply)(batch[0], values))

            values = each(batch[1])
            notes = jax.tree.map(jax.vmap(note), values) if note else None
            return jax.tree.map(add, totals, values), notes

        batches = jax.tree.map(batched, (shares, parts))
        shapes = each.eval_shape(jax.tree.map(lambda a: a[0], batches[1]))
        # Inside a shard_map, full_like also varies over the same devices as the values do.
        zeros = jax.tree.map(lambda a: lax.full_like(a, 0)[0], shapes)
        totals, notes = lax.scan(step, zeros, batches)
        return totals, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], notes)


def member_shares(problem: Problem, dtype: DTypeLike) -> jax.Array:
    """The members' weights, which sum to one."""
    if problem.member_weights is None:
        return jnp.ones(problem.shape.members, dtype) / problem.shape.members
    return jnp.asarray(problem.member_weights, dtype)


class Members(NamedTuple):
    """Predictions in the layout `[output, trial, example]`, built a member at a time."""

    parts: PyTree  # with members on the first axis
    expand: Callable[[PyTree], tuple[Slabs, jax.Array]]  # a part -> that member, and its centroid
    combiner: jax.Array
    origin: jax.Array | int  # subtracted from the predictions, and still to be from the targets


def from_array(predictions: Array, walk: Walk, dtype: DTypeLike) -> Members:
    z, loss = jnp.transpose(predictions, (1, 3, 0, 2)), walk.loss
    first = z[0, :, :1].astype(dtype)

    def centred(member: jax.Array) -> jax.Array:
        return loss.centred(member.astype(dtype), first)

    def expand(member: jax.Array) -> tuple[Slabs, jax.Array]:
        member = loss.arithmetic.stored(centred(member))
        return slabs(member), loss.mean(member, 1)

    if loss.votes:
        return Members(z, expand, loss.mean(z.astype(dtype), 0, walk.shares)[0], 0)
    return Members(z, expand, walk.mean(centred, z)[0], loss.origin(first))


def centred_bias(bias: Array, loss: Loss, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | int]:
    """A readout's bias as `[output, trial, 1]`, and the origin that was taken from it."""
    columns = jnp.asarray(bias, dtype).T[..., None]
    return loss.centred(columns, columns[:, :1]), loss.origin(columns[:, :1])


def from_readout(readout: Readout, walk: Walk, dtype: DTypeLike) -> Members:
    (trials, count, _), loss = readout.kernel.shape, walk.loss
    # A member's part is its activations [trial, example] and its weights [output, trial].
    parts = readout.hidden.transpose(2, 0, 1), readout.kernel.transpose(1, 2, 0)
    bias, origin = (None, 0) if readout.bias is None else centred_bias(readout.bias, loss, dtype)

    def factors(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return loss.arithmetic.stored((part[0].astype(dtype), part[1].astype(dtype) * count))

    def product(part: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden, kernel = factors(part)
        return kernel[..., None] * hidden

    def expand(part: tuple[jax.Array, jax.Array]) -> tuple[Slabs, jax.Array]:
        hidden, kernel = factors(part)
        z = [rows[..., None] * hidden for rows in slabs(kernel)]
        centroid = jnp.matmul(kernel, hidden, precision="highest")[:, None] / trials
        if bias is None:
            return z, centroid
        return [a + b for a, b in zip(z, slabs(bias))], centroid + bias.mean(1, keepdims=True)

    combiner = walk.mean(product, parts)[0]
    return Members(parts, expand, combiner if bias is None else combiner + bias, origin)


def grouped(problem: Problem, loss: Loss, dtype: DTypeLike) -> Problem:
    """Each group as one member: its members' weighted mean, with the sum of their weights."""
    membership = jnp.asarray(problem.grouping, dtype)
    groups, group_of = len(membership), lax.argmax(membership.astype(jnp.int32), 0, jnp.int32)
    shares = member_shares(problem, dtype)
    totals = (membership * shares).sum(1)
    # A group without weight still needs valid predictions, so it gets its plain mean.
    within = jnp.where(totals[group_of] > 0, shares, 1)
    within /= (membership * within).sum(1)[group_of]

    def one_trial(z: PyTree) -> jax.Array:
        z = jax.tree.map(lambda a: a.astype(dtype), z)
        z = z.subpredictors() if isinstance(z, Readout) else z
        return jax.ops.segment_sum(loss.made_finite(z) * within[:, None, None], group_of, groups)

    predictions = lax.map(jax.checkpoint(one_trial), problem.predictions)
    return problem._replace(predictions=predictions, member_weights=totals, grouping=None)
