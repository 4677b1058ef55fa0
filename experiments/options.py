"""The flags that the studies share, and where they keep their runs."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import bvdjax
from bvdjax.cli import flags


@dataclasses.dataclass(frozen=True)
class Options:
    trials: int | None = flags.setting(None, "Trained copies of each network.")
    widths: tuple[int, ...] = flags.setting((), "The widths to train.")
    epochs: int | None = flags.setting(None, "Passes over each trial's subset.")
    data_dir: str | None = flags.setting(None, "Read datasets from this folder, with no download.")
    out: str = flags.setting("runs", "The folder for the runs and the figure.")
    redraw: bool = flags.setting(False, "Only draw the runs stored there. Needs no data or GPU.")

    def run(self, stem: str, recipe: bvdjax.Recipe, **arguments: Any) -> bvdjax.Run:
        """Sweep the recipe as the flags change it, or pick up where an earlier sweep stopped.

        `stem` begins the folder's name. `arguments`, such as `over` and `measure`, go to `sweep`.
        """
        changes = {"trials": self.trials, "epochs": self.epochs}
        changes = {k: v for k, v in changes.items() if v not in (None, getattr(recipe, k))}
        folder = Path(self.out, flags.default_folder(stem, changes).name)
        if self.redraw:
            return bvdjax.load_run(folder)
        if self.epochs and "epochs" in changes:
            changes |= _stretched(recipe, self.epochs / recipe.epochs)
        recipe = recipe.replace(widths=self.widths or recipe.widths, **changes)
        arguments.setdefault("name", stem)
        return bvdjax.sweep(recipe, out=folder, data_dir=self.data_dir, **arguments)

    def save(self, figure: Figure, name: str, *runs: bvdjax.Run) -> None:
        """Caption the figure with its runs, write it, and print their tables."""
        bvdjax.plots.caption(figure, *runs)
        print(*runs, *bvdjax.plots.save(figure, Path(self.out, name)), sep="\n")


def _stretched(recipe: bvdjax.Recipe, factor: float) -> dict[str, Any]:
    """The recipe's `steps` and `record` for a run that is `factor` times as long."""
    return {
        "steps": recipe.steps and math.ceil(recipe.steps * factor),
        "record": sorted({epoch and max(1, round(epoch * factor)) for epoch in recipe.record}),
    }


def command(study: Callable[[Options], None]) -> Callable[..., None]:
    """Turn `main(options)` into `main(argv=None)`, whose `--help` is its module's docstring."""

    @flags.plain_errors()
    @functools.wraps(study)
    def main(argv: list[str] | None = None) -> None:
        about = sys.modules[study.__module__].__doc__ or ""
        study(Options(**flags.parse(argv, about, Options)))

    return main
