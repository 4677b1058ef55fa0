"""How far each trial has come, kept in step with its checkpoint and with the user."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bvdjax.training.checkpoints import Checkpoints, Fetch
from bvdjax.training.state import Outcome, State
from bvdjax.types import PyTree


class Report(NamedTuple):
    """News of training, which comes every second or two.

    Trials train a chunk at a time, so `epoch` starts over with each chunk.

    Attributes:
        share: How much of the work is done. It returns to 0 if the rate has to be lowered.
        epoch: How many epochs the chunk has trained. 0 before any has.
        train_loss: The mean over the chunk's trials in that epoch. NaN before any has trained.
    """

    share: float
    epoch: int
    train_loss: float


class Ledger:
    """The record of one attempt at training.

    Args:
        trials: Those of this process.
        shapes: Of one trial's state.
        total: The passes in a finished trial.
        checkpoints: Where trials are saved.
        suffix: Tells this attempt's checkpoints from those at another rate.
        report: Hears of progress, from one thread at a time.

    Attributes:
        passes: How many each trial has made.
        resumed: The saved states of trials that have yet to be taken up again.
        outcomes: Those of the finished trials.
        diverged: Whether any trial has.
    """

    def __init__(
        self,
        trials: Sequence[int],
        shapes: State,
        total: int,
        checkpoints: Checkpoints,
        suffix: str,
        report: Callable[[Report], object],
    ) -> None:
        self.total, self.checkpoints = total, checkpoints
        self._shapes, self._report, self._lock = shapes, report, threading.Lock()
        self._names = {trial: f"trial-{trial}{suffix}" for trial in trials}
        self.passes = dict.fromkeys(trials, 0)
        self.resumed: dict[int, State] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.diverged = False

    def load(self) -> None:
        """Put every unfinished trial back where its checkpoint has it."""
        running = {"passes": np.int32(0), "state": self._shapes}
        running_in_format_1 = running | {"state": self._shapes._replace(lowest_loss=None)}
        templates = running, running_in_format_1, {"outcome": self._shapes.outcome}
        for trial in self._unfinished():
            saved = self.checkpoints.load(self._names[trial], *templates) or {}
            if "outcome" in saved:
                self.outcomes[trial], self.passes[trial] = saved["outcome"], self.total
                self.diverged |= bool(saved["outcome"].diverged)
            elif "state" in saved:
                state = saved["state"]
                if state.lowest_loss is None:
                    state = state._replace(lowest_loss=state.outcome.train_loss)
                self.resumed[trial], self.passes[trial] = state, int(saved["passes"])
        self._report(Report(self._share(), 0, math.nan))

    def chunks(self, size: int) -> list[list[int]]:
        """The unfinished trials, furthest first, in chunks whose trials have come equally far."""
        waiting = sorted(self._unfinished(), key=lambda trial: -self.passes[trial])
        groups = [list(group) for _, group in itertools.groupby(waiting, self.passes.get)]
        return [group[i : i + size] for group in groups for i in range(0, len(group), size)]

    def note(self, trials: list[int], states: State, passes: int, epoch: int, loss: float) -> None:
        """These trials, the first rows of `states`, have now made this many passes."""
        saves: dict[str, Fetch] = {}
        for row, trial in enumerate(trials):
            if passes == self.total:
                self.outcomes[trial] = _row(states.outcome, row)
                saves[self._names[trial]] = functools.partial(dict, outcome=self.outcomes[trial])
            else:
                saves[self._names[trial]] = functools.partial(_running, states, row, passes)
        self.checkpoints.offer(saves)
        with self._lock:
            self.diverged |= bool(np.asarray(states.outcome.diverged).any())
            self.passes.update(dict.fromkeys(trials, passes))
            self._report(Report(self._share(), epoch, loss))

    def forget(self) -> None:
        """Delete this attempt's checkpoints."""
        self.checkpoints.offer(dict.fromkeys(self._names.values()))

    def _unfinished(self) -> list[int]:
        return [trial for trial in self.passes if trial not in self.outcomes]

    def _share(self) -> float:
        return sum(self.passes.values()) / (len(self.passes) * self.total)


def _row(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda a: np.asarray(a)[index].copy(), tree)


def _running(states: State, row: int, passes: int) -> PyTree:
    return {"passes": np.int32(passes), "state": _row(states, row)}
