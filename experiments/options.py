"""The flags that the studies share, and where they keep their runs."""

import dataclasses
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import bvdjax
from bvdjax.cli.flags import default_folder, setting


@dataclasses.dataclass(frozen=True)
class Options:
    trials: int | None = setting(None, "Trained copies of each network.")
    widths: tuple[int, ...] = setting((), "The widths to train.")
    epochs: int | None = setting(None, "Passes over each trial's subset.")
    data_dir: str | None = setting(None, "Read datasets from this folder instead of downloading.")
    out: str = setting("runs", "The folder for the runs and the figure.")
    redraw: bool = setting(False, "Only draw the runs stored there. Needs no data or accelerator.")

    def run(self, name: str, recipe: bvdjax.Recipe, **arguments: Any) -> bvdjax.Run:
        """Sweep the recipe as the flags change it, or pick up where an earlier sweep stopped."""
        changes = {"trials": self.trials, "epochs": self.epochs}
        changes = {k: v for k, v in changes.items() if v not in (None, getattr(recipe, k))}
        folder = Path(self.out, default_folder(name, changes).name)
        if self.redraw:
            return bvdjax.load_run(folder)
        recipe = recipe.replace(widths=self.widths or recipe.widths, **changes)
        return bvdjax.sweep(recipe, out=folder, name=name, data_dir=self.data_dir, **arguments)

    def save(self, figure: Figure, name: str, *runs: bvdjax.Run) -> None:
        bvdjax.plots.caption(figure, *runs)
        print(*runs, *bvdjax.plots.save(figure, Path(self.out, name)), sep="\n")
