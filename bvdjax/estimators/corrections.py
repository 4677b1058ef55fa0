"""Better estimates of the variances, at the biases' expense. Works on NumPy and JAX arrays."""

import math

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import NEIGHBOURS, Margins, paired_rows
from bvdjax.types import Array

# Each variance, and the terms that move with it or against it, so that every identity holds.
TRADES = {
    "variance": {"bias": -1, "residual": -1, "disparity": -1},
    "ensemble_variance": {"ensemble_bias": -1, "disparity": 1, "disagreement": 1},
}
# A bound on `_calibration`, which is a ratio of rounding errors when all trials are the same.
MOST_CALIBRATION = 4.0


def uses_pairs(pairs: bool, loss: Loss, trials: int) -> bool:
    """Whether variances can be taken within pairs. Two trials that differ cannot hold a vote."""
    return pairs and trials > 1 and not loss.votes


def unbiased_variances(terms: dict[str, Margins]) -> dict[str, Margins]:
    """The terms after Bessel's correction of both variances."""
    trials = len(terms["risk"].by_trial)
    for name in TRADES:
        terms = _replaced(terms, name, _scaled(terms[name], trials / (trials - 1)))
    return terms


def variances_within_pairs(terms: dict[str, Margins], loss: Loss) -> dict[str, Margins]:
    """The terms with both variances taken within pairs, and corrected for two trials.

    A variance's `by_trial` is then that of its `NEIGHBOURS`, so only its `paired_rows` count.
    """
    for name, neighbours in NEIGHBOURS.items():
        calibration = 1 if loss.quadratic else _calibration(terms[name], terms[neighbours])
        terms = _replaced(terms, name, _scaled(terms[neighbours], 2 * calibration))
    return terms


def _calibration(variance: Margins, neighbours: Margins) -> "Array | float":
    """How much more spread all the trials show than two at a time do, beyond the squared error's.

    Under squared error, the variance of `T` trials is `2 (T - 1) / T` times the mean variance of
    two of them, so this is 1. Where a loss grows more slowly than a square, as cross-entropy does,
    two trials show less than that, and by nearly the same share whether or not their rows overlap.
    """
    trials, xp = len(variance.by_trial), variance.by_trial.__array_namespace__()
    if trials == 2:
        return 1.0
    paired = paired_rows(neighbours.by_trial)
    crossed = (neighbours.by_trial.sum() - paired.sum()) / (trials - len(paired))
    share_paired = len(paired) / math.comb(trials, 2)
    any_two = share_paired * paired.mean() + (1 - share_paired) * crossed
    if_squared = 2 * (trials - 1) / trials * any_two
    ratio = variance.by_trial.mean() / xp.where(if_squared > 0, if_squared, 1)
    return xp.clip(ratio, 1 / MOST_CALIBRATION, MOST_CALIBRATION)


def _scaled(term: Margins, factor: "Array | float") -> Margins:
    return Margins(*(margin * factor for margin in term))


def _replaced(terms: dict[str, Margins], variance: str, better: Margins) -> dict[str, Margins]:
    gains = [new - old for new, old in zip(better, terms[variance])]
    traded = {
        name: Margins(*(margin + sign * gain for margin, gain in zip(terms[name], gains)))
        for name, sign in TRADES[variance].items()
    }
    return terms | traded | {variance: better}
