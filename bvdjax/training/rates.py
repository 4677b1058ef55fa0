"""Finding a learning rate that trains, when the user has given none.

A first guess comes from the data. Short pilot runs of one trial then try it against the rates on a
ladder above and below it, and it is kept unless another is clearly better.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bvdjax.estimators.losses import Loss

USUAL_RATE = 0.01  # the guess for any network but the mean-field one
RUNG = math.sqrt(10)  # the ratio between neighbouring rates
RUNGS_BELOW, RUNGS_ABOVE = 48, 6
RETRIES = 6  # how often a whole run is begun again, a rung lower
CLEARLY = 0.8  # a loss is clearly better than another if it is under this share of it
LEARNT = 0.95  # a pilot has learnt if its loss is under this share of the best constant's


class Choice(NamedTuple):
    """The rate to train at.

    Attributes:
        retries: How many more times it may be lowered.
        learnable: Whether the pilot did so well that a trial which learns nothing has stalled.
    """

    rate: float
    retries: int
    learnable: bool

    def lowered(self) -> "Choice":
        """The choice after this one has failed."""
        return Choice(_rounded(self.rate / RUNG), self.retries - 1, self.learnable)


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


def pilot_epochs(epochs: int, batches: int) -> int:
    """A twentieth of the run, but at least 100 updates if it has that many."""
    return min(epochs, max(math.ceil(epochs / 20), math.ceil(100 / batches)))


def choose(
    guess: float, constant_loss: float, pilot: Callable[[Sequence[float]], Sequence[float]]
) -> Choice:
    """The guess, unless a pilot at another rate does clearly better.

    Args:
        guess: The first rate to try.
        constant_loss: That of the best constant on the pilot's rows.
        pilot: Given some rates, the last training loss at as many of the first ones as it can try
            at once, and infinity where it diverged. The choice does not depend on how many that is.
    """
    losses: dict[float, float] = {}

    def loss_at_first(rates: Sequence[float]) -> float:
        if rates[0] not in losses:
            losses.update(zip(rates, pilot(rates)))
        return losses[rates[0]]

    below = [guess] + [_rounded(guess / RUNG**rung) for rung in range(1, RUNGS_BELOW)]
    best, best_loss, misses = guess, math.inf, 0
    for rung, rate in enumerate(below):
        loss = loss_at_first(below[rung:])
        if loss < CLEARLY * best_loss:
            best, best_loss, misses = rate, loss, 0
        elif math.isfinite(best_loss):
            misses += 1
            # Units that a high rate has killed give a plateau, with better rates beyond it.
            if best_loss >= LEARNT * constant_loss:
                far_enough = misses >= 6
            else:
                far_enough = misses >= 2 or best_loss < CLEARLY * loss < math.inf
            if far_enough:
                break
    if not math.isfinite(best_loss):  # no rate helps, so the fault lies elsewhere
        return Choice(guess, retries=0, learnable=False)

    above = [_rounded(guess * RUNG**rung) for rung in range(1, RUNGS_ABOVE + 1)]
    for rung, rate in enumerate(above if best == guess else []):
        if best_loss < LEARNT * constant_loss or math.isinf(loss := loss_at_first(above[rung:])):
            break
        if loss < CLEARLY * best_loss:
            best, best_loss = rate, loss
    return Choice(best, RETRIES, learnable=best_loss < constant_loss / 2)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
