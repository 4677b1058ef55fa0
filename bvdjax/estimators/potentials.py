"""The terms of a `Readout` with many outputs, without forming its members' predictions.

A Bregman divergence is `A(b) - A(a) - slope(a) . (b - a)` for a convex potential `A`. Over the
members the linear part averages to zero, so diversity is the members' mean potential less their
combiner's. The combiner is one matrix product. That leaves each member's potential and its
variance, for which `products.py` and `softmax.py` each have a shortcut.
"""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import (
    Ensemble,
    Margins,
    StaticOptions,
    Tables,
    sum_over_examples,
    to_margins,
)
from bvdjax.estimators.members import Walk, centred_bias, member_shares
from bvdjax.types import Array, PyTree

CHUNK = 16  # examples at a time, of a combiner that would overflow the cache


class LastLayer(NamedTuple):
    """A readout's weights in float64. Member `i` predicts `hidden * kernel[:, i] + bias`."""

    kernel: jax.Array  # [trial, member, output], already multiplied by the number of members
    bias: jax.Array  # [trial, output]
    origin: jax.Array | int  # subtracted from the bias, and still to be from the targets


def make_last_layer(kernel: Array, bias: "Array | None", loss: Loss) -> LastLayer:
    trials, members, outputs = kernel.shape
    bias = jnp.zeros((trials, outputs)) if bias is None else bias
    columns, origin = centred_bias(bias, loss, jnp.float64)
    return LastLayer(jnp.asarray(kernel, jnp.float64) * members, columns[..., 0].T, origin)


class Shortcut(Protocol):
    """What one loss knows about a block of a readout's members. It lives inside one trace.

    Attributes:
        potentials: Each member's potential, `[member, trial, example]`.
        parts: A pytree with members on its first axis, for `variances`.
        values: About how many numbers `variances` holds for one member.
        least_share: The least share of the potentials that a term, which is a difference between
            them, must reach if it is to be exact to 1e-9.
    """

    potentials: jax.Array
    parts: PyTree
    values: int
    least_share: float

    def potential(self, z: jax.Array) -> jax.Array:
        """The potential of predictions `[output, trial, example]`."""

    def slope(self, z: jax.Array) -> jax.Array:
        """The potential's gradient at predictions."""

    def target_slope(self, y: jax.Array) -> jax.Array:
        """The potential's gradient at the prediction that has no loss against the targets."""

    def variances(self, part: PyTree, pairs: bool) -> Tables:
        """One member's `variance`, and under pairs its `neighbours`."""


def margins_from_potentials(
    block: Problem, layer: LastLayer, shortcut: Shortcut, loss: Loss, options: StaticOptions
) -> tuple[dict[str, Margins], jax.Array]:
    """What `margins` gives, and whether cancellation has left too few digits of it."""
    (trials, count, _, _), shares = block.shape, member_shares(block, jnp.float64)
    over_examples = sum_over_examples(block, jnp.float64)
    hidden = jnp.asarray(block.readout.hidden, jnp.float64)
    products = loss.arithmetic.stored(loss.arithmetic.stored(hidden * shares) @ layer.kernel)

    tables = _of_combiner(products, block, layer, shortcut, loss, options)
    mean_potential = loss.arithmetic.sum(shares[:, None, None] * shortcut.potentials)
    tables["diversity"] = mean_potential - tables.pop("potential")
    tables["variance"] = jnp.zeros_like(mean_potential)
    by_member: Tables = {}
    if trials > 1:
        walk = Walk(shares, max(1, min(count, options.room // shortcut.values)), loss)
        variances, notes = walk.mean(
            lambda part: shortcut.variances(part, options.pairs),
            shortcut.parts,
            over_examples if options.per_member else None,
        )
        tables, by_member = tables | variances, notes or {}
    disparity = tables["diversity"] + tables["ensemble_variance"] - tables["variance"]
    tables["disparity"] = disparity.mean(0, keepdims=True)
    tables["bias"] = tables["ensemble_bias"] + tables["disparity"]

    if options.per_member:
        ensemble = _ensemble(products, block, layer, loss)
        of_members = jax.vmap(over_examples)(shortcut.potentials)  # [member, trial]
        of_centroids = of_members - by_member.get("variance", 0)  # once averaged over trials
        for name, potential, slope in (
            ("diversity", of_members, shortcut.slope(ensemble.combiner)),
            ("disparity", of_centroids, shortcut.slope(ensemble.centre)),
            ("bias", of_centroids, shortcut.target_slope(ensemble.target)),
        ):
            slopes = jnp.broadcast_to(slope, ensemble.combiner.shape).transpose(1, 0, 2)
            linear = (layer.kernel @ slopes).transpose(1, 0, 2) * hidden.transpose(2, 0, 1)
            own = potential - jax.vmap(over_examples)(linear)
            # The rest of the divergence is the same for all members, so their mean fixes it.
            by_member[name] = own - shares @ own + over_examples(tables[name])

    differences = ["diversity", "disparity", "variance"] if trials > 1 else ["diversity"]
    smallest = jnp.stack([over_examples(tables[name]).mean() for name in differences]).min()
    inexact = smallest < shortcut.least_share * over_examples(mean_potential).mean()
    return to_margins(tables, by_member, block), inexact


def _ensemble(products: jax.Array, block: Problem, layer: LastLayer, loss: Loss) -> Ensemble:
    """`products` is the combiner without its bias, `[trial, example, output]`."""
    combiner = loss.arithmetic.stored((products + layer.bias[:, None]).transpose(2, 0, 1))
    return Ensemble(combiner, block, layer.origin, loss)


def _of_combiner(
    products: jax.Array,
    block: Problem,
    layer: LastLayer,
    shortcut: Shortcut,
    loss: Loss,
    options: StaticOptions,
) -> Tables:
    """The ensemble's tables and the combiner's `potential`, in chunks that fit the cache."""
    examples = products.shape[1]
    size = math.gcd(examples, CHUNK) if products.size > CHUNK * options.room else examples

    def one_chunk(start: jax.Array) -> Tables:
        def cut(array: jax.Array, axis: int = 0) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, size, axis)

        targets, truth = jax.tree.map(cut, (block.targets, block.truth))
        chunk = block._replace(targets=targets, truth=truth)
        ensemble = _ensemble(cut(products, 1), chunk, layer, loss)
        return ensemble.tables(options.pairs) | {"potential": shortcut.potential(ensemble.combiner)}

    chunks = lax.map(one_chunk, jnp.arange(0, examples, size))
    return {name: a.transpose(1, 0, 2).reshape(-1, examples) for name, a in chunks.items()}
