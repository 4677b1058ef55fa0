"""The estimator: each term of appendix B.1, by trial, by member and by example."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.arithmetic import Slabs
from bvdjax.estimators.losses import Divergence, Loss
from bvdjax.estimators.members import Walk, from_array, from_readout, grouped, member_shares
from bvdjax.estimators.readout import Readout
from bvdjax.types import Array

# How many predictions to hold at once: what suits a core's cache, and what fills an accelerator.
ROOM = {"cpu": 2**14, "accelerator": 2**24}

# Under pairs, each variance has a companion: the variance between a trial and the next one. The
# last trial's next is the first. Rows 0, 2, 4... are the pairs; the other rows cross two pairs.
NEIGHBOURS = {"variance": "neighbours", "ensemble_variance": "ensemble_neighbours"}

# Terms by name, as `[trial, example]`. A term that the trials have in common has a single row.
type Tables = dict[str, jax.Array]


class StaticOptions(NamedTuple):
    """What a compiled estimator is specialised to, besides its loss and its shapes."""

    room: int  # predictions in memory at once
    pairs: bool = False  # whether to compute `NEIGHBOURS`
    per_member: bool = False  # without it each member gets the mean of all, which is cheaper


class Margins(NamedTuple):
    """One term averaged over the other axes. Examples enter as a weighted sum, so blocks add."""

    by_trial: Array
    by_member: Array
    by_example: Array


def margins(
    problem: Problem, loss: Loss, dtype: DTypeLike, options: StaticOptions
) -> dict[str, Margins]:
    """Each term's margins, computed in `dtype` from every prediction of every member."""
    problem = jax.tree.map(jnp.asarray, problem)
    if problem.grouping is not None:
        problem = grouped(problem, loss, dtype)
    trials, count, examples, outputs = problem.shape
    most = max(1, min(count, options.room // (trials * examples * outputs)))
    walk = Walk(member_shares(problem, dtype), most, loss)
    if isinstance(problem.predictions, Readout):
        members = from_readout(problem.predictions, walk, dtype)
    else:
        members = from_array(problem.predictions, walk, dtype)

    if problem.targets is None:
        from_combiner = loss.divergence_from(members.combiner)
        diversity = walk.mean(lambda part: from_combiner(members.expand(part)[0]), members.parts)[0]
        return to_margins({"diversity": diversity}, {}, problem)

    ensemble = Ensemble(members.combiner, problem, members.origin, loss)
    from_combiner = ensemble.divergence_from(members.combiner)

    def one_member(part: tuple[jax.Array, ...]) -> Tables:
        z, centroid = members.expand(part)
        from_centroid = ensemble.divergence_from(centroid)
        tables = {
            "diversity": from_combiner(z),
            "variance": from_centroid(z),
            "bias": ensemble.error([centroid]),
            "disparity": ensemble.from_centre([centroid]),
        }
        if options.pairs and not loss.votes:
            tables["neighbours"] = ensemble.neighbours(z, from_centroid)
        return tables

    note = sum_over_examples(problem, dtype) if options.per_member else None
    tables, by_member = walk.mean(one_member, members.parts, note)
    return to_margins(tables | ensemble.tables(options.pairs), by_member or {}, problem)


class Ensemble:
    """The terms that need only the combiner, `[output, trial, example]`, and the targets.

    Attributes:
        target: What the biases are measured from: the truth if it is known, or else the targets.
        error: The loss against `target`.
        centre: The combiner's centroid.
        from_centre: The divergence from it.
    """

    def __init__(
        self, combiner: jax.Array, problem: Problem, origin: jax.Array | int, loss: Loss
    ) -> None:
        def laid_out(y: "Array | None") -> jax.Array:
            columns = jnp.asarray(y).T[:, None]
            are_labels = not jnp.issubdtype(columns.dtype, jnp.floating)
            return columns if are_labels else columns.astype(combiner.dtype) - origin

        self.combiner, self.loss = combiner, loss
        self.noisy = None if problem.truth is None else laid_out(problem.targets)
        self.target = laid_out(problem.targets if problem.truth is None else problem.truth)
        self.error = loss.error_from(self.target)
        self.trials = combiner.shape[1]
        self.centre = combiner if self.trials == 1 else loss.mean(combiner, 1)
        self.from_centre = self.divergence_from(self.centre, fine=True)

    def divergence_from(self, centre: jax.Array, fine: bool = False) -> Divergence:
        """The loss's divergence. A vote has none, and takes the effect on the error instead."""
        if self.loss.votes:
            return lambda z: self.error(z) - self.error([centre])
        return self.loss.fine_divergence_from(centre) if fine else self.loss.divergence_from(centre)

    def tables(self, pairs: bool) -> Tables:
        loss, combiner = self.loss, [self.combiner]
        noise = variance = jnp.zeros_like(self.centre[0])
        if self.noisy is not None:
            noise = loss.error_from(self.noisy)([loss.link(self.target, self.centre)])
        if self.trials > 1:
            variance = self.from_centre(combiner)
        tables = {
            "noise": noise,
            "risk": noise + self.error(combiner),
            "ensemble_bias": self.error([self.centre]),
            "ensemble_variance": variance,
            "disagreement": loss.error_from(self.centre)(combiner) if loss.votes else variance,
        }
        if pairs and loss.votes:  # whether each trial disagrees with the next
            following = jnp.roll(self.combiner, -1, 1)
            tables["ensemble_neighbours"] = loss.error_from(following)(combiner)
        elif pairs:
            tables["ensemble_neighbours"] = self.neighbours(combiner, self.from_centre)
        return tables

    def neighbours(self, z: Slabs, from_centroid: Divergence) -> jax.Array:
        """Two trials' variance is their mean divergence from any point, less their midpoint's."""
        stored = self.loss.arithmetic.stored
        midpoints = stored([with_next(slab, 1) for slab in stored(z)])
        return with_next(stored(from_centroid(z))) - from_centroid(midpoints)


def with_next(a: jax.Array, axis: int = 0) -> jax.Array:
    """The mean of each trial's value and the next trial's."""
    return (a + jnp.roll(a, -1, axis)) / 2


def sum_over_examples(problem: Problem, dtype: DTypeLike) -> Callable[[jax.Array], jax.Array]:
    """From a table to its weighted sums `[trial]`."""
    weights = problem.example_weights.astype(dtype)
    return lambda table: jnp.broadcast_to((table * weights).sum(1), problem.shape.trials)


def paired_rows[AnyArray: Array](table: AnyArray) -> AnyArray:
    """Of a table of `NEIGHBOURS`, the row of each complete pair."""
    return cast(AnyArray, table[:-1:2])


def to_margins(tables: Tables, by_member: Tables, problem: Problem) -> dict[str, Margins]:
    """The tables' margins. `by_member` has sums `[member, trial]` where members differ."""
    terms = {}
    for name, table in tables.items():
        by_trial = sum_over_examples(problem, table.dtype)(table)
        members = by_member[name].T if name in by_member else by_trial[:, None]
        if name in NEIGHBOURS.values():
            members, table = paired_rows(members), paired_rows(table)
        members = jnp.broadcast_to(members.mean(0), problem.shape.members)
        terms[name] = Margins(by_trial, members, table.mean(0))
    if "bias" in terms:
        terms["residual"] = jax.tree.map(jnp.subtract, terms["bias"], terms["diversity"])
    return terms
