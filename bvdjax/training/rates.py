"""Finding a learning rate that trains, when the user has given none.

A first guess comes from the data. Short pilot runs of one trial then try it against the rates on a
ladder above and below it, and it is kept unless another is clearly better. Where a few large
gradients are all that keeps the rate low, as with counts and outlying inputs, they are clipped.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bvdjax.estimators.losses import Loss

USUAL_RATE = 0.01  # the guess for any network but the mean-field one
RUNG = math.sqrt(10)  # the ratio between neighbouring rates
RUNGS_BELOW, RUNGS_ABOVE = 40, 6
RETRIES = 6  # how often a whole run is begun again
CLEARLY = 0.8  # a loss is clearly better than another if it is under this share of it
LEARNT = 0.95  # a pilot has learnt if its loss is under this share of the best constant's
SMALL_LOSS = 0.01  # a constant's loss under this means small gradients, and room for higher rates
MAX_STEP = 0.003  # of the weights' norm, where we clip
RUNGS_CLIPPED = 5

# Given some rates and a `max_step`: the lowest training loss at as many of the first rates as it
# can try at once, and infinity where it diverged.
type Pilot = Callable[[Sequence[float], float], Sequence[float]]


class Result(NamedTuple):
    """How one pilot run ended."""

    rate: float
    loss: float


class Choice(NamedTuple):
    """The rate to train at.

    Attributes:
        rate: 0 beside a user's optimiser.
        max_step: 0 for no clipping.
        retries: How many more times a failed run may be begun again.
        learnable: Whether the pilot did so well that a trial which learns nothing has stalled.
    """

    rate: float
    max_step: float
    retries: int = 0
    learnable: bool = False

    def after_failure(self) -> "Choice":
        """The next to try: this rate with clipping, and after that a lower one."""
        if not self.max_step:
            return self._replace(max_step=MAX_STEP, retries=self.retries - 1)
        return self._replace(rate=_rounded(self.rate / RUNG), retries=self.retries - 1)


def mean_field_rate(x: np.ndarray, y: np.ndarray, loss: Loss) -> float:
    """A guess for the mean-field MLP on this data, well inside the edge of stability.

    The loss's curvature grows with the inputs' squared norm, and in regression with the targets.
    """
    sample = x[:: len(x) // 4096 + 1].astype(np.float64)
    curvature = 1 + (sample**2).sum() / len(sample)
    if loss.takes_labels:
        return _rounded(3 / curvature)
    size = float(np.sqrt(np.mean(np.square(y, dtype=np.float64))))
    return _rounded(0.3 / (curvature * max(1, size)))


def pilot_epochs(epochs: int, batches: int, clipped: bool) -> int:
    """A twentieth of the run, unless that has too few updates to tell. Clipped ones need more."""
    fewest_updates = 400 if clipped else 100
    return min(epochs, max(math.ceil(epochs / 20), math.ceil(fewest_updates / batches)))


def choose_rate(guess: Choice, constant_loss: float, pilot: Pilot) -> Choice:
    """The guess, unless a pilot at another rate does clearly better.

    Args:
        guess: The first to try.
        constant_loss: That of the best constant on the pilot's rows.
        pilot: Runs the pilots. The choice does not depend on how many it runs at once.
    """

    def ladder(start: float, rungs: range, max_step: float) -> Iterator[Result]:
        waiting = [_rounded(start * RUNG**rung) if rung else start for rung in rungs]
        while waiting:
            results = [Result(*pair) for pair in zip(waiting, pilot(waiting, max_step))]
            yield from results
            waiting = waiting[len(results) :]

    learnt, max_step = LEARNT * constant_loss, guess.max_step
    below = ladder(guess.rate, range(0, -RUNGS_BELOW, -1), max_step)
    at_guess = next(below)
    best = _descend(itertools.chain([at_guess], below), learnt)
    if best is None and not max_step:  # the very first gradient may be too large for any rate
        clipped_choice = choose_rate(guess._replace(max_step=MAX_STEP), constant_loss, pilot)
        return clipped_choice if clipped_choice.retries else guess
    if best is None:  # no rate helps, so the fault lies elsewhere
        return guess
    has_small_targets = constant_loss < SMALL_LOSS
    if best == at_guess and (best.loss >= learnt or has_small_targets):
        above = ladder(guess.rate, range(1, RUNGS_ABOVE + 1), max_step)
        best = _climb(best, above, 0 if has_small_targets else learnt)
    elif math.isinf(at_guess.loss) and not max_step:
        clipped = _climb(best, ladder(best.rate, range(RUNGS_CLIPPED), MAX_STEP), 0)
        if clipped != best:
            best, max_step = clipped, MAX_STEP
    return Choice(best.rate, max_step, RETRIES, learnable=best.loss < constant_loss / 2)


def _descend(results: Iterator[Result], learnt: float) -> Result | None:
    """The best of ever lower rates, if any does not diverge."""
    best, misses = None, 0
    for result in results:
        if result.loss < (CLEARLY * best.loss if best else math.inf):
            best, misses = result, 0
        elif best:
            misses += 1
            is_slower = best.loss < CLEARLY * result.loss < math.inf
            # Units that a high rate has killed give a plateau, with better rates beyond it.
            if misses >= 6 or (best.loss < learnt and (is_slower or misses >= 2)):
                break
    return best


def _climb(best: Result, results: Iterator[Result], enough: float) -> Result:
    """The best of ever higher rates, until one diverges or has a loss under `enough`."""
    for result in results:
        if result.loss < CLEARLY * best.loss:
            best = result
        if best.loss < enough or math.isinf(result.loss):
            break
    return best


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
