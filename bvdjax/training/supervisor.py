"""Training every trial to its end, and again at a lower rate if the one we chose was too high."""

import collections
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from bvdjax import sharding
from bvdjax.models import examples
from bvdjax.training import hosts, rates
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.draws import Draws
from bvdjax.training.engine import Engine
from bvdjax.training.ledger import Ledger, Report
from bvdjax.training.loop import Loop
from bvdjax.training.programs import Program, shapes_of
from bvdjax.training.rates import Choice
from bvdjax.training.state import NEVER, Assignment, Batch, Numbers, Outcome, Shared, State
from bvdjax.types import Array, Inputs, Variables

STALLED = 0.995  # a trial has learnt nothing if its loss is over this share of a constant's


def assignment(loop: Loop, draws: Draws, trial: int, rate: float | None) -> Assignment:
    """A trial's data: gathered, or the whole pool with its mask as weights."""
    rows, y, key = draws.rows(trial), draws.labels(trial), draws.key("order", trial)
    scaled_rate = np.array((rate or 0) * loop.objective.model.rate_scale, np.float32)
    if loop.masked:
        mask = np.bincount(rows, minlength=len(y)).astype(np.float32)
        return Assignment(None, y, draws.weights * mask[:, None], key, scaled_rate)
    return Assignment(rows.astype(np.int32), y[rows], draws.weights[rows], key, scaled_rate)


class Supervisor:
    """Finds the rate, trains every trial, and starts again if the rate fails.

    It exists only while training runs, since it holds the first weights and the devices' data.

    Args:
        start: `Loop.start`, as a program.
    """

    def __init__(
        self,
        engine: Engine,
        draws: Draws,
        start: Program,
        numbers: Numbers,
        x: Inputs,
        validation: tuple[Inputs, Batch] | None,
    ) -> None:
        self._engine, self._loop, self._draws, self._numbers = engine, engine.loop, draws, numbers
        self._start, self._sample = start, examples.take(x, slice(2))
        self._mine = hosts.my_trials(draws.trials)
        self._first_state, frozen = self._started(0)
        self._data = Shared(x, frozen, validation)
        self._starts_apart = draws.index("init", draws.trials - 1) > 0
        if self._starts_apart:
            first, last = self._first_state.variables, self._initial(draws.trials - 1).variables
            if jax.tree.all(jax.tree.map(np.array_equal, first, last)):
                raise ValueError(
                    "The trials should start apart, but the model's init ignores its key. For "
                    "NNX, pass from_nnx a function from nnx.Rngs to the module."
                )

    def first_variables(self) -> Variables:
        """The first trial's variables before training."""
        return self._loop.objective.partition.merge(self._first_state.variables, self._data.frozen)

    def train(
        self,
        first: Choice,
        back_off: bool,
        checkpoints: Checkpoints,
        report: Callable[[Report], object],
    ) -> tuple[Outcome, Choice]:
        """All trials' outcomes, and the rate that gave them.

        Whether a rate fails depends only on how each trial fares, so the answer is the same however
        the trials are chunked, shared among hosts or interrupted.

        Args:
            first: The rate to train at, or with `back_off` the guess from which to find one.
        """
        choice = first
        if back_off:
            choice = Choice(*hosts.by_leader(lambda: self._saved_or_piloted(first, checkpoints)))
        while True:
            if back_off:
                checkpoints.offer({"rate": functools.partial(jax.tree.map, np.asarray, choice)})
            is_first = (choice.rate, choice.max_step) == (first.rate, first.max_step)
            suffix = "" if is_first else f"-at-{choice.rate:g}-{choice.max_step:g}"
            ledger = self._attempt(choice, suffix, checkpoints, report)
            if not (choice.retries and hosts.anywhere(self._has_failed(ledger, choice))):
                return self._pooled(ledger), choice
            ledger.forget()
            choice = choice.after_failure()

    @functools.cached_property
    def _shared(self) -> Shared:
        return jax.device_put(self._data, sharding.shardings()[1])

    def _started(self, trial: int) -> tuple[State, list[Array]]:
        key = self._draws.key("init", trial)
        return jax.device_get(self._start(key, self._sample, self._numbers._replace(max_step=None)))

    def _initial(self, trial: int) -> State:
        is_shared = self._draws.index("init", trial) == 0
        return self._first_state if is_shared else self._started(trial)[0]

    def _saved_or_piloted(self, guess: Choice, checkpoints: Checkpoints) -> Choice:
        if saved := checkpoints.load("rate", jax.tree.map(np.asarray, guess)):
            return jax.tree.map(lambda a: a.item(), saved)

        def pilot(candidates: Sequence[float], max_step: float) -> list[float]:
            return self._engine.shrinking(lambda: self._pilot(candidates, max_step))

        return rates.choose_rate(guess, self._draws.own_constant_loss(0), pilot)

    def _numbers_for(self, max_step: float, strict: bool) -> Numbers:
        limit = np.array(max_step, np.float32) if max_step else None
        return self._numbers._replace(max_step=limit, strict=np.array(strict))

    def _pilot(self, candidates: Sequence[float], max_step: float) -> list[float]:
        """The first trial's lowest loss in a short run, at as many of the rates as fill a chunk."""
        numbers = self._numbers_for(max_step, strict=True)
        batches = math.ceil(self._draws.size / self._draws.training.batch_size)
        epochs = rates.pilot_epochs(int(numbers.epochs), batches, clipped=bool(max_step))
        updates = min(epochs * batches, int(numbers.updates))
        short = numbers._replace(
            epochs=np.array(epochs, np.int32),
            updates=np.array(updates, np.int32),
            schedule_epoch=np.array(updates / self._draws.training.epochs, np.float32),
            patience=np.array(NEVER, np.int32),
        )
        size = min(self._engine.capacity, len(self._mine))  # as in training, to share its program
        tried = list(candidates[:size])
        tried += [candidates[-1]] * (size - len(tried))  # fill the chunk
        trials = [(self._first_state, assignment(self._loop, self._draws, 0, r)) for r in tried]
        (last,) = collections.deque(self._engine.stretches(trials, self._shared, short), maxlen=1)
        diverged = np.asarray(last.states.outcome.diverged)[:size]
        return np.where(diverged, np.inf, np.asarray(last.states.lowest_loss)[:size]).tolist()

    def _attempt(
        self,
        choice: Choice,
        suffix: str,
        checkpoints: Checkpoints,
        report: Callable[[Report], object],
    ) -> Ledger:
        numbers = self._numbers_for(choice.max_step, strict=choice.retries > 0)
        passes = int(numbers.epochs) + self._loop.extra_passes
        shapes = shapes_of(self._first_state)
        ledger = Ledger(self._mine, shapes, passes, checkpoints, suffix, report)
        assign = functools.partial(assignment, self._loop, self._draws, rate=choice.rate)
        self._engine.shrinking(
            lambda: self._engine.train(ledger, self._initial, assign, self._shared, numbers)
        )
        if jax.process_count() > 1:
            checkpoints.flush()  # no signal is handled during the wait for the other hosts
        return ledger

    def _has_failed(self, ledger: Ledger, choice: Choice) -> bool:
        """Whether a trial diverged, or learnt nothing where the pilot had learnt much."""
        if ledger.diverged:
            return True
        # Another initialisation may be dead at any rate, and validation may keep the first epoch.
        if not choice.learnable or self._starts_apart or self._loop.validates:
            return False
        return any(
            outcome.train_loss > STALLED * self._draws.constant_loss
            and outcome.train_loss > STALLED * self._draws.own_constant_loss(trial) > 0
            for trial, outcome in ledger.outcomes.items()
        )

    def _pooled(self, ledger: Ledger) -> Outcome:
        """Every host's outcomes, with the frozen parameters put back as views."""
        trials, slots = self._draws.trials, len(self._numbers.record)
        outcome = hosts.pooled([ledger.outcomes[trial] for trial in self._mine], trials)

        def with_frozen(variables: Variables, *axes: int) -> Variables:
            views = [np.broadcast_to(a, (*axes, *a.shape)) for a in self._data.frozen]
            return self._loop.objective.partition.merge(variables, views)

        return outcome._replace(
            variables=with_frozen(outcome.variables, trials),
            recorded=with_frozen(outcome.recorded, trials, slots),
        )
