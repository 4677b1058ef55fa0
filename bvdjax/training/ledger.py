"""How far each trial has come, kept in step with its checkpoint and the progress bar."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bvdjax.training.checkpoints import Checkpoints, Fetch
from bvdjax.training.loop import Outcome, State


class Report(NamedTuple):
    share: float
    epoch: int
    train_loss: float


@dataclasses.dataclass
class Ledger:
    trials: Sequence[int]
    shapes: State  # of one trial
    total: int  # passes in a finished trial
    checkpoints: Checkpoints
    report: Callable[[Report], Any]

    def __post_init__(self) -> None:
        self.passes = dict.fromkeys(self.trials, 0)
        self.resumed: dict[int, State | None] = {}
        self.outcomes: dict[int, Outcome] = {}

    def load(self) -> None:
        """Put every unfinished trial back where its checkpoint has it."""
        running = {"passes": np.int32(0), "state": self.shapes}
        finished = {"outcome": self.shapes.outcome}
        for trial in set(self.trials) - set(self.outcomes):
            saved = self.checkpoints.load(f"trial-{trial}", running, finished) or {}
            if "outcome" in saved:
                self.outcomes[trial], self.passes[trial] = saved["outcome"], self.total
            else:
                self.passes[trial] = int(saved.get("passes", 0))
                self.resumed[trial] = saved.get("state")
        self._report()

    def chunks(self, size: int) -> list[list[int]]:
        """The unfinished trials, furthest first, in chunks whose trials have come equally far."""
        waiting = sorted(set(self.trials) - set(self.outcomes), key=lambda t: (-self.passes[t], t))
        groups = [list(group) for _, group in itertools.groupby(waiting, self.passes.get)]
        return [group[i : i + size] for group in groups for i in range(0, len(group), size)]

    def note(self, trials: list[int], state: State, passes: int) -> None:
        """These trials, the first rows of `state`, have now made this many passes."""
        saved: dict[str, Fetch] = {}
        for row, trial in enumerate(trials):
            if passes == self.total:
                self.outcomes[trial] = _row(state.outcome, row)
                saved[f"trial-{trial}"] = functools.partial(dict, outcome=self.outcomes[trial])
            else:
                saved[f"trial-{trial}"] = functools.partial(_running, state, row, passes)
        self.checkpoints.offer(saved)
        self.passes.update(dict.fromkeys(trials, passes))
        self._report()

    def _report(self) -> None:
        share = sum(self.passes.values()) / (len(self.trials) * self.total)
        self.report(Report(share, int(share * self.total), float("nan")))


def _row(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda a: np.asarray(a)[index].copy(), tree)


def _running(state: State, row: int, passes: int) -> dict[str, Any]:
    return {"passes": np.int32(passes), "state": _row(state, row)}
