"""A run's results as a person reads them: each term with its standard error, and a key."""

import html
import math
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from bvdjax.sweeps.store import Run

NETWORK = {"ensemble_bias": "bias", "ensemble_variance": "variance"}
UNITS = ("bias", "variance", "diversity")
KEY = (
    "The network: risk = bias + variance. Its hidden units, or other members: risk = bias + "
    "variance - diversity,\nwhere each term may far exceed the risk. ± is one standard error."
)


def as_text(run: "Run") -> str:
    return "\n".join([run.name, readable(run).to_string(index=False), *notes(run)])


def as_html(run: "Run") -> str:
    lines = "".join(f"<p>{html.escape(line)}</p>" for line in notes(run))
    return f"<p>{html.escape(run.name)}</p>{readable(run).to_html(index=False)}{lines}"


def readable(run: "Run") -> pd.DataFrame:
    results = run.tables.get("results", pd.DataFrame())
    return shown(results, run.axes) if "risk" in results else results


def shown(results: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """The main columns of a table of results, as text."""
    table = {axis: results[axis].astype(str) for axis in axes}
    if "test_error" in results:
        accuracy = 100 * (1 - results.test_error), 100 * results.test_error_se
        table["accuracy %"] = list(map(_with_error, *accuracy))
    if "rmse" in results:
        table["RMSE"] = list(map(_with_error, results.rmse, results.rmse_se))
    titles = {"risk": "risk"} | {column: f"network's {term}" for column, term in NETWORK.items()}
    titles |= {"disagreement": "disagreement"} if "disagreement" in results else {}
    for column, title in (titles | {term: f"units' {term}" for term in UNITS}).items():
        table[title] = list(map(_with_error, results[column], results[f"{column}_se"]))
    if "diverged" in results and results.diverged.any():
        table["diverged"] = results.diverged
    return pd.DataFrame(table)


def notes(run: "Run") -> list[str]:
    results = run.tables.get("results", pd.DataFrame())
    if "risk" not in results:
        return []
    lines = [KEY]
    if "constant_risk" in results and results.constant_risk.nunique() == 1:
        row = results.dropna(subset="constant_risk").iloc[0]
        line = f"The best constant has a risk of {row.constant_risk:.3g}"
        if "constant_error" in row:
            line += f" and an accuracy of {1 - row.constant_error:.1%}"
        if "rmse" in row and row.risk > 0:
            rmse = row.rmse * math.sqrt(row.constant_risk / row.risk)
            line += f" and an RMSE of {rmse:,.{_decimals(rmse, 3)}f}, in the target's own units"
        lines.append(line + ".")
    return lines


def _with_error(value: float, error: float) -> str:
    """The value to the digits that its error leaves meaningful, as in `1.21 ± 0.04`."""
    if not (math.isfinite(value) and 1e-4 < abs(value) < 1e9 and 0 < error < math.inf):
        return f"{value:.3g}" + (f" ± {error:.1g}" if error > 0 else "")
    decimals = max(_decimals(value, 2), min(_decimals(error, 2), _decimals(value, 4)))
    return f"{value:,.{decimals}f} ± {error:,.{decimals}f}"


def _decimals(value: float, digits: int) -> int:
    """Decimal places that show so many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
