"""How far each term may lie from its value on unlimited trials and test examples."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import special

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import Margins, paired_rows
from bvdjax.estimators.terms import TERMS

ONE_TRIAL_TERMS = ("risk", "diversity", "noise")  # which each trial has on its own
USUAL_LEVEL = 0.95
MOST_WIDENING = 3.0


class Uncertainty(NamedTuple):
    """The sampling error of one term.

    Attributes:
        deviation: The plain estimate of its standard deviation.
        freedom: The degrees of freedom of that estimate.
        skew: The skewness of the term's error, from -1 to 1.
    """

    deviation: float
    freedom: float
    skew: float

    def reach(self, level: float) -> tuple[float, float]:
        """How far below and above the value an interval at this level reaches.

        A sample that misses a long tail has both a low mean and a low deviation, so the tail's side
        needs more room than Student's t gives. The linear term is Cornish and Fisher's at 95%. The
        square was calibrated on trained networks, since such a sample understates its skew too.
        """
        short = float(special.stdtrit(self.freedom, (1 + level) / 2)) * self.deviation
        long = short * min(1 + 0.75 * abs(self.skew) + 4 * self.skew**2, MOST_WIDENING)
        return (short, long) if self.skew > 0 else (long, short)

    def standard_error(self) -> float:
        """An error such that the value plus or minus 1.96 errors covers the 95% interval."""
        return max(self.reach(USUAL_LEVEL)) / NormalDist().inv_cdf((1 + USUAL_LEVEL) / 2)


UNKNOWN = Uncertainty(np.nan, np.nan, 0.0)


def replicates(terms: dict[str, Margins], loss: Loss, pairs: bool) -> dict[str, np.ndarray]:
    """For each term, independent values whose spread is that which the trials cause.

    There is one for each trial or, under `pairs`, for each complete pair. A term that has too few
    of them is left out.
    """
    values = {name: np.asarray(terms[name].by_trial) for name in TERMS}
    trials = len(values["risk"])
    if trials < (4 if pairs else 3):
        return {name: values[name] for name in ONE_TRIAL_TERMS if trials > 1}
    variances = {name: values[name] for name in ("variance", "ensemble_variance")}
    if pairs:
        values = {name: paired_rows((a + np.roll(a, -1)) / 2) for name, a in values.items()}
    if loss.votes:
        return values
    for name, variance in variances.items():
        # Without pairs, a trial helps to place the centroid that it is measured from. That shrinks
        # the spread, which is restored here to that of the jackknife's pseudo-values.
        values[name] = paired_rows(variance) if pairs else variance * (trials - 1) / (trials - 2)
    # A bias has no value of its own in a trial, but the identities give each trial's pull on it.
    values["residual"] = values["risk"] - values["variance"]
    values["bias"] = values["residual"] + values["diversity"]
    values["ensemble_bias"] = values["risk"] - values["ensemble_variance"]
    values["disparity"] = values["bias"] - values["ensemble_bias"]
    values["disagreement"] = values["ensemble_variance"]
    return values


def uncertainty(
    replicates: np.ndarray, by_example: np.ndarray, shares: np.ndarray, rows: np.ndarray
) -> Uncertainty:
    """Trials and rows of the test set as two independent samples, whose errors add in quadrature.

    Args:
        replicates: The term's independent values over trials.
        by_example: The term for each example.
        shares: The examples' weights, which sum to one.
        rows: The row of each example. A row's tokens count as one sample.
    """
    row_shares = np.bincount(rows, shares)
    concentration = row_shares @ row_shares  # 1 / rows, when they weigh the same
    if np.count_nonzero(row_shares) < 2 or concentration >= 1:
        return UNKNOWN
    row_pulls = np.bincount(rows, shares * (by_example - by_example @ shares))
    over_rows = row_pulls @ row_pulls / (1 - concentration)
    trial_pulls = (replicates - replicates.mean()) / len(replicates)
    over_trials = replicates.var(ddof=1) / len(replicates)
    total = over_rows + over_trials
    if total == 0:
        return Uncertainty(0.0, np.inf, 0.0)
    deviation = float(np.sqrt(total))
    # Welch and Satterthwaite's rule for the degrees of freedom of a sum.
    doubt = (over_rows / total) ** 2 / (1 / concentration - 1)
    doubt += (over_trials / total) ** 2 / (len(replicates) - 1)
    # The trials' skew counts half, since Student's t has already widened their part.
    skew = ((row_pulls / deviation) ** 3).sum() + ((trial_pulls / deviation) ** 3).sum() / 2
    return Uncertainty(deviation, float(1 / doubt), float(skew))
