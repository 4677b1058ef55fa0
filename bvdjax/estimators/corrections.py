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
TRIALS_TO_CALIBRATE = 20  # With fewer, `_calibration` makes up only part of the shortfall.


def unbiased_variances(terms: dict[str, Margins]) -> dict[str, Margins]:
    """The terms after Bessel's correction of both variances."""
    trials = len(terms["risk"].by_trial)
    for name in TRADES:
        terms = _replaced(terms, name, _scaled(terms[name], trials / (trials - 1)))
    return terms


def within_pairs(terms: dict[str, Margins], loss: Loss) -> dict[str, Margins]:
    """The terms with both variances taken within pairs, and corrected for two trials.

    A variance's `by_trial` is then that of its `NEIGHBOURS`, so only its `paired_rows` count.

    Two trials that differ cannot hold a vote, so a vote's effects stay those of all the trials.
    Its `disagreement` is scaled by how much more often a pair disagrees than any two trials do.
    """
    if loss.votes:
        disagreeing = terms["ensemble_neighbours"].by_trial
        excess = _ratio(paired_rows(disagreeing).mean(), _of_any_two(disagreeing))
        return terms | {"disagreement": _scaled(terms["disagreement"], excess)}
    for name, neighbours in NEIGHBOURS.items():
        better = _scaled(terms[neighbours], 2)
        if not loss.quadratic:
            better = _scaled(better, _calibration(terms[name], terms[neighbours]))
            better = _within_the_bias(better, terms[name], terms[name.replace("variance", "bias")])
        terms = _replaced(terms, name, better)
    return terms


def caveat_of_pairs(loss: Loss, trials: int) -> str:
    """A sentence on where `within_pairs` falls short, or "" if it does not."""
    if loss.votes:
        return (
            "A vote's variances span all the trials, which overlap, so they are too small and the "
            "biases too large. Only disagreement is taken within pairs."
        )
    if loss.quadratic or trials >= TRIALS_TO_CALIBRATE:
        return ""
    return (
        f"With fewer than {TRIALS_TO_CALIBRATE} trials, variances within pairs are approximate "
        "under this loss, beyond their standard errors: cross-entropy's can be up to half too low."
    )


def _calibration(variance: Margins, neighbours: Margins) -> Array:
    """How much more spread all the trials show than two at a time do, beyond the squared error's.

    Under squared error, the variance of `T` trials is `2 (T - 1) / T` times the mean variance of
    two of them, so this is 1. Where a loss grows more slowly than a square, as cross-entropy does,
    two trials show less than that, and by nearly the same share whether or not their rows overlap.
    """
    trials = len(variance.by_trial)
    if_squared = 2 * (trials - 1) / trials * _of_any_two(neighbours.by_trial)
    return _ratio(variance.by_trial.mean(), if_squared).clip(1 / MOST_CALIBRATION, MOST_CALIBRATION)


def _within_the_bias(better: Margins, variance: Margins, bias: Margins) -> Margins:
    """`better`, held back so that what it adds to `variance` never uses up the whole of `bias`.

    The gain is an extrapolation, which overshoots where the bias that pays for it is small, as when
    wide networks memorise wrong labels. A gain that is small beside the bias is left nearly whole.
    """
    wanted, shown = paired_rows(better.by_trial).mean(), variance.by_trial.mean()
    gain = wanted - shown
    allowed = gain / (1 + _ratio(gain, bias.by_trial.mean()) ** 2) ** 0.5
    return _scaled(better, _ratio(shown + allowed, wanted))


def _of_any_two(neighbours: Array) -> Array:
    """The mean over all ways to choose two trials, from each trial's value with the next one."""
    trials, paired = len(neighbours), paired_rows(neighbours)
    crossed = (neighbours.sum() - paired.sum()) / (trials - len(paired))
    share_paired = len(paired) / math.comb(trials, 2)
    return share_paired * paired.mean() + (1 - share_paired) * crossed


def _ratio(a: Array, b: Array) -> Array:
    """`a / b`, where `b` is 0 only if `a` is too."""
    return a / (b + (b == 0))


def _scaled(term: Margins, factor: "Array | float") -> Margins:
    return Margins(*(margin * factor for margin in term))


def _replaced(terms: dict[str, Margins], variance: str, better: Margins) -> dict[str, Margins]:
    gains = [new - old for new, old in zip(better, terms[variance])]
    traded = {
        name: Margins(*(margin + sign * gain for margin, gain in zip(terms[name], gains)))
        for name, sign in TRADES[variance].items()
    }
    return terms | traded | {variance: better}
