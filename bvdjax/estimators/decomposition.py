"""From margins to the result that users see: values, standard errors, and how they print."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from bvdjax.estimators.losses import Loss, ZeroOne
from bvdjax.estimators.margins import Margins
from bvdjax.estimators.terms import TERMS, Terms

if TYPE_CHECKING:
    import pandas as pd

# Each variance, and the terms that it trades with (with their sign) when it is re-estimated.
TRADES = {
    "variance": {"bias": -1, "residual": -1, "disparity": -1},
    "ensemble_variance": {"ensemble_bias": -1, "disparity": 1, "disagreement": 1},
}


@dataclasses.dataclass(frozen=True, repr=False)
class Decomposition(Terms):
    """The `Terms` as floats or NumPy arrays, with their standard errors.

    Attributes:
        standard_error: `Terms` holding the standard error of each mean, over trials and examples.
            NaN where there are too few trials: two are needed for risk and diversity, three for
            the rest.
    """

    standard_error: Terms
    loss: str
    trials: int
    members: int
    examples: int

    def to_pandas(self) -> "pd.DataFrame":
        """A row per term; or, for arrays of terms, a row per example or member."""
        import pandas as pd

        values = {name: getattr(self, name) for name in TERMS}
        if np.ndim(self.risk):
            return pd.DataFrame(values)
        errors = dataclasses.asdict(self.standard_error)
        return pd.DataFrame({"value": values, "standard_error": errors})

    def _title(self) -> str:
        return (
            f"{self.loss}: {self.trials} trials, {self.members} members, {self.examples} examples"
        )

    def __repr__(self) -> str:
        return f"{self._title()}\n{self.to_pandas()}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title()}</p>{self.to_pandas().to_html(max_rows=12)}"


@np.errstate(invalid="ignore", over="ignore")
def summarise(
    found: dict[str, Margins],
    weights: np.ndarray,
    loss: Loss,
    *,
    per_example: bool = False,
    per_member: bool = False,
    unbiased: bool = False,
) -> Decomposition:
    if per_example and per_member:
        raise ValueError("Pass per_example or per_member, not both.")
    total = weights.sum()
    found = {k: Margins(t / total, m / total, n) for k, (t, m, n) in found.items()}
    trials, members, _ = map(len, found["risk"])
    if unbiased and (trials == 1 or isinstance(loss, ZeroOne)):
        raise ValueError("unbiased needs at least two trials and a loss other than zero_one.")
    if trials == 1:
        warnings.warn(
            "With one trial the variances are zero by construction, and are counted as bias. "
            "Train on several subsets to measure them.",
            stacklevel=4,
        )
    if not isinstance(loss, ZeroOne):
        found = _with_influences(found)
    if unbiased:
        found = _traded(found, lambda term: Margins(*(a / (trials - 1) for a in term)))

    def value(term: Margins) -> Any:
        if per_example or per_member:
            return term.by_example if per_example else term.by_member
        return float(term.by_example @ weights / total)

    def error(name: str) -> float:
        needs = 2 if name in ("risk", "diversity", "noise") else 3
        return _standard_error(found[name], weights / total) if trials >= needs else np.nan

    return Decomposition(
        **{name: value(found[name]) for name in TERMS},
        standard_error=Terms(*map(error, TERMS)),
        loss=loss.name,
        trials=trials,
        members=members,
        examples=int(np.count_nonzero(weights)),
    )


def _traded(found: dict[str, Margins], extra: Any) -> dict[str, Margins]:
    """Add `extra(variance)` to each variance, keeping the identities between the terms."""
    result = dict(found)
    for variance, others in TRADES.items():
        for name, sign in {variance: 1, **others}.items():
            result[name] = Margins(
                *(a + sign * b for a, b in zip(result[name], extra(found[variance])))
            )
    return result


def _with_influences(found: dict[str, Margins]) -> dict[str, Margins]:
    """Make `by_trial` vary as each term's jackknife pseudo-values do.

    A bias has no value of its own in a trial, but the identities give each trial's pull on it.
    A trial's divergence is measured from a centroid that it helped to place, which shrinks its
    spread by `(trials - 2) / (trials - 1)`.
    """
    t = {name: term.by_trial for name, term in found.items()}
    t["residual"] = t["risk"] - t["noise"] - t["variance"]
    t["bias"] = t["residual"] + t["diversity"]
    t["ensemble_bias"] = t["risk"] - t["noise"] - t["ensemble_variance"]
    t["disparity"] = t["bias"] - t["ensemble_bias"]
    found = {name: term._replace(by_trial=t[name]) for name, term in found.items()}
    spare = max(len(t["risk"]) - 2, 1)
    return _traded(
        found, lambda term: Margins((term.by_trial - term.by_trial.mean()) / spare, 0, 0)
    )


def _standard_error(term: Margins, shares: np.ndarray) -> float:
    """Trials and examples as two independent samples, whose errors add in quadrature."""
    concentration = shares @ shares  # 1 / examples, when the weights are equal
    if concentration >= 1:
        return np.nan
    spread = shares * (term.by_example - term.by_example @ shares)
    over_examples = spread @ spread / (1 - concentration)
    return float(np.sqrt(term.by_trial.var(ddof=1) / len(term.by_trial) + over_examples))
