"""The result that users see: the terms, their errors, and how they print."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from bvdjax import checks
from bvdjax.estimators.terms import TERMS, Terms
from bvdjax.estimators.uncertainty import ONE_TRIAL_TERMS, Uncertainty
from bvdjax.progress import counted

if TYPE_CHECKING:
    import pandas as pd

LEGEND = (
    "The network as a whole: risk = ensemble_bias + ensemble_variance. "
    "Its units (the members): risk = bias + variance - diversity."
)
ONE_TRIAL_LEGEND = (
    "risk is the network's, and diversity its units'. Bias and variance need several trials."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Decomposition(Terms):
    """The `Terms` as floats or NumPy arrays, with their errors. `decompose` returns it.

    Attributes:
        standard_error: `Terms` holding the error of each mean, over trials and test rows. It is
            widened for skewed losses and for few trials, so that the value plus or minus 1.96 of
            it is a 95% band. NaN where there are too few trials: risk and diversity need two, and
            the rest need three, or two pairs.
        loss: The loss's name.
        trials: The number of trials.
        members: The number of members, after any grouping.
        examples: The number of examples with a weight above 0.
        pairs: Whether the variances were taken within pairs of trials.

    Example:
        >>> import bvdjax, numpy as np
        >>> predictions = np.random.default_rng(0).normal(size=(20, 5, 100))
        >>> result = bvdjax.decompose(predictions, np.zeros(100), "squared_error")
        >>> round(result.risk, 2), round(result.standard_error.risk, 2)
        (0.19, 0.01)
    """

    standard_error: Terms
    loss: str
    trials: int
    members: int
    examples: int
    pairs: bool
    _means: dict[str, float]
    _uncertainties: dict[str, Uncertainty]
    _caveat: str

    def interval(self, level: float = 0.95) -> tuple[Terms, Terms]:
        """A confidence interval for each term's mean, which is longer on the side of its tail.

        Args:
            level: The chance that an interval should cover its term.

        Returns:
            The lower ends and the upper ends.

        Example:
            >>> import bvdjax, numpy as np
            >>> predictions = np.random.default_rng(0).normal(size=(20, 5, 100))
            >>> low, high = bvdjax.decompose(predictions, np.zeros(100), "squared_error").interval()
            >>> low.risk < 1 / 5 < high.risk
            True
        """
        level = checks.between("level", level, 0, 1, "()")
        low, high = {}, {}
        for name, mean in self._means.items():
            below, above = self._uncertainties[name].reach(level)
            low[name], high[name] = mean - below, mean + above
        return Terms(**low), Terms(**high)

    def to_pandas(self) -> "pd.DataFrame":
        """The terms as a table.

        Returns:
            A row per term, with the columns `value` and `standard_error`. For arrays of terms, a
            row per example or member, with a column per term.

        Example:
            >>> import bvdjax
            >>> result = bvdjax.decompose([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], "squared_error")
            >>> float(result.to_pandas().loc["risk", "value"])
            10.0
        """
        import pandas as pd

        values = {name: getattr(self, name) for name in TERMS}
        if np.ndim(self.risk):
            return pd.DataFrame(values)
        errors = dataclasses.asdict(self.standard_error)
        return pd.DataFrame({"value": values, "standard_error": errors})

    def _title(self) -> str:
        trials = counted(self.trials, "trial") + (" (variances within pairs)" if self.pairs else "")
        members, examples = counted(self.members, "member"), counted(self.examples, "example")
        return f"{self.loss}: {trials}, {members}, {examples}"

    def _shown(self) -> tuple["pd.DataFrame", str]:
        """The table to print, without what one trial cannot measure, and the line below it."""
        if self.trials > 1:
            return self.to_pandas(), f"{LEGEND} {self._caveat}".strip()
        unmeasured = [name for name in TERMS if name not in ONE_TRIAL_TERMS]
        axis = "columns" if np.ndim(self.risk) else "index"
        return self.to_pandas().drop(unmeasured, axis=axis), ONE_TRIAL_LEGEND

    def __repr__(self) -> str:
        table, legend = self._shown()
        return f"{self._title()}\n{table}\n{legend}"

    def _repr_html_(self) -> str:
        table, legend = self._shown()
        return f"<p>{self._title()}</p>{table.to_html(max_rows=20)}<p>{legend}</p>"
