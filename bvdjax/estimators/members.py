"""Walking through the members of an array or a `Readout`, a few at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.arithmetic import slabs
from bvdjax.estimators.losses import Loss, Slabs, ZeroOne
from bvdjax.estimators.readout import Readout


def members_first(predictions: Any, back: bool = False) -> Any:
    """The axes as `[member, output, trial, example]`, less those that an array does not have."""

    def turned(a: Any, *axes: int) -> Any:
        return a.transpose(np.argsort(axes) if back else axes)

    if isinstance(predictions, Readout):
        hidden, kernel, bias = predictions
        return Readout(turned(hidden, 2, 0, 1), turned(kernel, 1, 2, 0), bias)
    return turned(predictions, 1, 3, 0, 2)


class Walk(NamedTuple):
    shares: jax.Array  # [member], summing to one
    most: int  # members at once
    loss: Loss

    def mean(
        self, function: Callable[[Any], Any], parts: Any, note: Callable[..., Any] | None = None
    ) -> tuple[Any, Any]:
        """The mean of `function` over members, and `note` of its value at each of them.

        Args:
            function: From one member's part to a pytree of arrays.
            parts: A pytree with members on the first axis.
        """
        count, each = len(self.shares), jax.jit(jax.vmap(function))
        # A divisor needs no padding, which would copy the parts.
        size = next((n for n in range(self.most, self.most // 4, -1) if count % n == 0), self.most)
        spare = -count % size  # so many members come twice, with half their share each time
        shares = self.shares.at[:spare].multiply(0.5)

        def batched(a: jax.Array) -> jax.Array:
            return jnp.concatenate([a, a[:spare]]).reshape(-1, size, *a.shape[1:])

        @jax.checkpoint
        def step(totals: Any, batch: tuple[jax.Array, Any]) -> tuple[Any, Any]:
            def add(total: jax.Array, values: jax.Array) -> jax.Array:
                return total + self.loss.arithmetic.sum(jax.vmap(jnp.multiply)(batch[0], values))

            values = each(batch[1])
            return jax.tree.map(add, totals, values), note and jax.tree.map(jax.vmap(note), values)

        batches = jax.tree.map(batched, (shares, parts))
        shapes = each.eval_shape(jax.tree.map(lambda a: a[0], batches[1]))
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), shapes)
        totals, notes = lax.scan(step, zeros, batches)
        return totals, jax.tree.map(lambda a: a.ravel()[:count], notes)


class Members(NamedTuple):
    """Predictions in the layout `[output, trial, example]`, built a member at a time."""

    parts: Any  # a pytree with members on the first axis
    expand: Callable[[Any], tuple[Slabs, jax.Array]]  # a part -> that member, and its centroid
    combiner: jax.Array
    origin: jax.Array | int  # already taken from the predictions; to be taken from the targets


def from_array(predictions: jax.Array, walk: Walk, dtype: Any) -> Members:
    z, loss = members_first(predictions), walk.loss
    first = z[0, :, :1].astype(dtype)

    def centred(one: jax.Array) -> jax.Array:
        return one.astype(dtype) - loss.offset(one, first)

    def expand(one: jax.Array) -> tuple[Slabs, jax.Array]:
        one = loss.arithmetic.stored(centred(one))
        return slabs(one), loss.mean(one, 1)

    if isinstance(loss, ZeroOne):
        return Members(z, expand, loss.mean(z.astype(dtype), 0, walk.shares)[0], 0)
    return Members(z, expand, walk.mean(centred, z)[0], loss.origin(first))


def from_readout(readout: Readout, walk: Walk, dtype: Any) -> Members:
    (trials, count, _), loss = readout.kernel.shape, walk.loss
    parts, bias, origin = members_first(readout)[:2], None, 0
    if readout.bias is not None:
        bias = readout.bias.astype(dtype).T[..., None]
        bias, origin = bias - loss.offset(bias, bias[:, :1]), loss.origin(bias[:, :1])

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


def grouped(problem: Problem, loss: Loss, dtype: Any) -> Problem:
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
