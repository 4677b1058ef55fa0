"""Training trials epoch by epoch, as pure functions."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from bvdjax.training.objective import Objective
from bvdjax.training.optimizers import Updater, paper_sgd
from bvdjax.training.shuffling import shuffled
from bvdjax.training.state import Assignment, Batch, Numbers, Outcome, Shared, State, as_key
from bvdjax.types import Array, Inputs, PyTree, Variables

BLOW_UP = 10  # a loss this many times above its first, and above a constant's, has diverged
STEP_STREAM = 2**16  # added to a step's number before it is folded into the epoch's key


@dataclasses.dataclass(frozen=True)
class Loop:
    """Everything about training that shapes the compiled program.

    A pass is an epoch. A full batch's loss is that of the weights before the update, so full-batch
    training makes one more pass, to get the loss of the last weights.

    Attributes:
        updater: The user's optimiser, or `None` for the paper's SGD.
        batch_size: `None` for a full batch.
        masked: Whether every trial passes over all rows, and weighs those of others by 0.
        cuts_short: Whether the last epoch may end before its last batch.
    """

    objective: Objective
    updater: Updater | None
    batch_size: int | None
    masked: bool
    cuts_short: bool
    keeps_best: bool
    validates: bool

    @property
    def extra_passes(self) -> int:
        """How many more passes there are than epochs."""
        return 1 if self.batch_size is None else 0

    def start(self, key: Array, x: Inputs, numbers: Numbers) -> tuple[State, list[Array]]:
        """One trial's first state, and its frozen parameters."""
        partition, whole = self.objective.partition, self.objective.model.init(as_key(key), x)
        params = partition.trainable(whole["params"])
        variables, slots = {**whole, "params": params}, len(numbers.record)
        recorded = jax.tree.map(lambda a: jnp.broadcast_to(a, (slots, *a.shape)), variables)
        worst = jnp.float32(jnp.inf)
        state = State(
            Outcome(variables, worst, jnp.int32(0), jnp.bool(False), recorded),
            variables,
            (self.updater or paper_sgd(jnp.float32(0), numbers)).init(params),
            first_loss=jnp.float32(jnp.nan),
            lowest_loss=worst,
            validation_loss=worst if self.validates else None,
        )
        return state, partition.frozen(whole["params"])

    def advance(
        self, states: State, assignments: Assignment, shared: Shared, numbers: Numbers, span: Array
    ) -> tuple[State, Array, Array]:
        """Run a chunk's passes from `span[0]` up to `span[1]`, or until all its trials stop.

        Returns:
            For each trial: its state, its latest training loss, and whether it has stopped.
        """
        # A trial axis of one would keep XLA from folding a gradient's transposes into its products,
        # and would make convolutions grouped ones.
        alone = len(assignments.key) == 1
        if alone:
            states, assignments = jax.tree.map(lambda a: a[0], (states, assignments))

        def each(method: Callable[..., PyTree], states: State, passes: Array) -> PyTree:
            def one(state: State, assignment: Assignment) -> PyTree:
                return method(_Trial(self, assignment, shared, numbers), state, passes)

            return (one if alone else jax.vmap(one))(states, assignments)

        def goes_on(carry: tuple[Array, State, Array]) -> Array:
            passes, states, _ = carry
            return (passes < span[1]) & ~self.has_stopped(states, passes, numbers).all()

        def one_pass(carry: tuple[Array, State, Array]) -> PyTree:
            passes, states, _ = carry
            return passes + 1, *each(_Trial.one_pass, states, passes)

        first = span[0], states, states.outcome.train_loss
        _, states, losses = lax.while_loop(goes_on, one_pass, first)
        if len(numbers.record):
            states = each(_Trial.record, states, span[1])
        results = states, losses, self.has_stopped(states, span[1], numbers)
        return jax.tree.map(lambda a: a[None], results) if alone else results

    def has_stopped(self, state: State, passes: Array, numbers: Numbers) -> Array:
        """Whether the outcome is final before its time. Once true, it stays true."""
        waited = passes - self.extra_passes - state.outcome.epoch
        return (waited >= numbers.patience) | (numbers.strict & state.outcome.diverged)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One trial's part in the loop, while that is being traced."""

    loop: Loop
    assignment: Assignment
    shared: Shared
    numbers: Numbers

    def one_pass(self, state: State, passes: Array) -> tuple[State, Array]:
        """Train for the epoch that follows `passes` others, and judge the weights."""
        if self.loop.batch_size is None:
            after, loss = self._step(state, self.assignment.subset(), self._key(passes))
            judged, epoch = state, passes
        else:
            limit = None
            if self.loop.cuts_short:
                batches = math.ceil(len(self.assignment.subset().rows) / self.loop.batch_size)
                limit = self.numbers.updates - passes * batches
            after, loss = self._over_batches(self._step, state, self._key(passes), limit)
            loss = jnp.where(_is_finite(after.variables), loss, jnp.nan)
            judged, epoch = after, passes + 1
        variables = judged.variables
        if self._has_evaluation_weights:
            variables, loss = self._at_evaluation_weights(judged, epoch)
        going = ~self.loop.has_stopped(state, passes, self.numbers)
        return self._judge(after, variables, loss, epoch, going), loss

    def record(self, state: State, passes: Array) -> State:
        """Record the weights if that is due. A trial that has ended records those that it kept."""
        variables, outcome = state.variables, state.outcome
        if self._has_evaluation_weights:
            variables, _ = self._at_evaluation_weights(state, passes)
        stopped = self.loop.has_stopped(state, passes, self.numbers)
        usable = _is_finite(variables) & ~outcome.diverged & ~stopped
        variables = _choose(usable, variables, outcome.variables)
        due = (self.numbers.record == passes) | (stopped & (self.numbers.record > passes))
        recorded = jax.vmap(_choose, (0, None, 0))(due, variables, outcome.recorded)
        return state._replace(outcome=outcome._replace(recorded=recorded))

    def _key(self, passes: Array) -> jax.Array:
        return jax.random.fold_in(as_key(self.assignment.key), passes)

    def _judge(
        self, state: State, variables: Variables, loss: Array, epoch: Array, going: Array
    ) -> State:
        """Keep these weights if they are the best so far, and notice divergence."""
        outcome = state.outcome
        if state.validation_loss is not None:
            score = self.loop.objective.validation_loss(variables, self.shared)
            better = going & (score < state.validation_loss)
            state = state._replace(validation_loss=jnp.where(better, score, state.validation_loss))
        elif self.loop.keeps_best:
            better = going & (loss < outcome.train_loss)
        else:
            better = going & jnp.isfinite(loss)
        candidate = outcome._replace(variables=variables, train_loss=loss, epoch=epoch)
        kept = _choose(better, candidate._replace(recorded={}), outcome._replace(recorded={}))
        diverges = going & self._diverges(state, loss, kept.train_loss, epoch)
        assert state.lowest_loss is not None
        return state._replace(
            outcome=kept._replace(diverged=outcome.diverged | diverges, recorded=outcome.recorded),
            lowest_loss=jnp.fmin(state.lowest_loss, loss),
        )

    def _diverges(self, state: State, loss: Array, kept_loss: Array, epoch: Array) -> Array:
        constant, strict = self.numbers.constant_loss, self.numbers.strict
        at_end, diverged = epoch == self.numbers.epochs, ~jnp.isfinite(loss)
        if self.numbers.max_step is None:
            is_judged = at_end | strict
        else:  # a spike does the weights no harm if its gradient is clipped
            is_judged, loss = at_end, kept_loss
        diverged |= is_judged & (loss > BLOW_UP * jnp.maximum(state.first_loss, constant))
        if self.loop.cuts_short:  # the last loss may be that of a single batch
            return diverged
        # It had come well below a constant's loss, and has since gone most of the way back.
        lowest = state.lowest_loss
        assert lowest is not None
        relapsed = (lowest < constant / 2) & (loss > (lowest + constant) / 2)
        return diverged | (strict & at_end & relapsed)

    @property
    def _has_evaluation_weights(self) -> bool:
        return self.loop.updater is not None and self.loop.updater.has_evaluation_weights

    def _at_evaluation_weights(self, state: State, epoch: Array) -> tuple[Variables, Array]:
        """The optimiser's evaluation weights, and their training loss.

        The pass that finds the loss also moves BatchNorm's statistics toward those weights' own.
        """
        assert self.loop.updater is not None
        params = self.loop.updater.evaluation_params(state.variables["params"], state.optimizer)
        variables = {**state.variables, "params": params}

        def forward(variables: Variables, batch: Batch, key: jax.Array) -> tuple[Variables, Array]:
            losses, variables = self.loop.objective.value(variables, batch, self.shared, key)
            return variables, losses.data

        if self.loop.batch_size is None:
            return forward(variables, self.assignment.subset(), self._key(epoch))
        return self._over_batches(forward, variables, self._key(epoch), None)

    def _over_batches(
        self,
        function: Callable[[PyTree, Batch, jax.Array], tuple[PyTree, Array]],
        carry: PyTree,
        key: jax.Array,
        limit: Array | None,
    ) -> tuple[PyTree, Array]:
        """Pass `carry` through the first `limit` batches of an epoch, and average the loss."""
        subset, size = self.assignment.subset(), self.loop.batch_size
        assert size is not None
        order = shuffled(key, len(subset.rows))
        whole, rest = divmod(len(order), size)

        def one(index: Array, positions: Array, sums: PyTree) -> PyTree:
            carry, total, weight = sums
            batch = jax.tree.map(lambda a: a[positions], subset)
            carry, loss = function(carry, batch, jax.random.fold_in(key, index + STEP_STREAM))
            return carry, total + loss * batch.weights.sum(), weight + batch.weights.sum()

        def whole_batch(index: Array, sums: PyTree) -> PyTree:
            return one(index, lax.dynamic_slice_in_dim(order, index * size, size), sums)

        count = whole if limit is None else jnp.minimum(limit, whole)
        sums = lax.fori_loop(0, count, whole_batch, (carry, jnp.float32(0), jnp.float32(0)))
        if rest:  # traced at its true size, since padding would leak through BatchNorm
            last = functools.partial(one, jnp.int32(whole), order[whole * size :])
            sums = last(sums) if limit is None else lax.cond(limit > whole, last, lambda s: s, sums)
        carry, total, weight = sums
        return carry, total / jnp.where(weight > 0, weight, 1)

    def _step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Array]:
        objective, params = self.loop.objective, state.variables["params"]
        (losses, grads), variables = objective.gradient(state.variables, batch, self.shared, key)

        def total_loss(params: PyTree) -> Array:
            moved = {**state.variables, "params": params}
            return objective.value(moved, batch, self.shared, key)[0].total

        if self.loop.updater is None:
            sgd = paper_sgd(self.assignment.rate, self.numbers)
            updates, optimizer = sgd.update(grads, state.optimizer, params)
            params = optax.apply_updates(params, updates)
        else:
            update = self.loop.updater.update
            params, optimizer = update(params, state.optimizer, grads, losses.total, total_loss)
        is_first = jnp.isnan(state.first_loss) & (batch.weights.sum() > 0)
        return state._replace(
            variables={**variables, "params": params},
            optimizer=optimizer,
            first_loss=jnp.where(is_first, losses.data, state.first_loss),
        ), losses.data


def _is_finite(variables: Variables) -> Array:
    return jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(variables["params"])]).all()


def _choose(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
