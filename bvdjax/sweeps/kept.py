"""Finding a point's kept weights in a run's folder, and evaluating them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from bvdjax import checks
from bvdjax.estimators.losses import Loss
from bvdjax.sweeps import columns
from bvdjax.sweeps.builders import Builder
from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.formats import Json
from bvdjax.sweeps.points import Axes, Point, cell, is_at, stored_values
from bvdjax.sweeps.store import WeightsLocation
from bvdjax.sweeps.study import CODE_AXES
from bvdjax.trials.trials import Trials, load_trials
from bvdjax.types import ArrayLike, Inputs, UserModel


@dataclasses.dataclass(frozen=True)
class KeptWeights:
    """The weights of a run's finished points, for `Run.trials` and `Run.evaluate`."""

    location: WeightsLocation
    results: pd.DataFrame
    recipe: Json

    def matching(self, values: Mapping[str, object]) -> list[Json]:
        """The finished points with these values, in the order of the results."""
        rows = self.results.to_dict("records")
        finished = [p for row in rows for p in self.location.points if is_at(row, p["cells"])]
        if not finished:
            raise ValueError("The run has no finished point yet. Run its command again.")
        for axis, value in values.items():
            checks.one_of("axis", axis, finished[0]["cells"])
            choices = list(dict.fromkeys(point["cells"][axis] for point in finished))
            finished = [p for p in finished if is_at(p["cells"], {axis: cell(value)})]
            if not finished:
                raise ValueError(f"No finished point has {axis} {value!r}. Choose from {choices}.")
        return finished

    def the_point(self, values: Mapping[str, object]) -> Json:
        """The one finished point with these values."""
        first, *others = self.matching(values)
        for axis, value in first["cells"].items():
            if any(other["cells"][axis] != value for other in others):
                raise ValueError(f"The run has several values of {axis}. Choose one with {axis}=.")
        return first

    def trials(self, entry: Json, given: Mapping[str, object]) -> Trials:
        """A point's trials.

        Args:
            entry: The point, as the run's manifest has it.
            given: The caller's values for it, which may be code that the manifest only names.
        """
        point = Point(entry["name"], entry["cells"])
        path = RunFolder(self.location.directory).weights(point)
        if not path.exists():
            raise ValueError(
                f"The run has no weights for {point}: it was told not to keep them, or bvdjax 0.2 "
                "or earlier trained it. Delete its row from results.csv, and run the sweep again."
            )
        trials = load_trials(path, self._model(entry, given))
        swept_losses = self.location.axes.get("loss", {})
        loss = swept_losses.get(point.cells.get("loss", ""), self.location.loss)
        if trials.settings.loss is None and isinstance(loss, Loss):  # a file holds no `Bregman`
            trials = trials.with_loss(loss)
        return dataclasses.replace(trials, point=point.cells)

    def _model(self, entry: Json, given: Mapping[str, object]) -> UserModel:
        if self.location.model is None or Builder(self.location.model).is_fixed:
            return self.location.model
        # A setting that is in effect is in the recipe, so the other axes are the model's.
        cells = {a: c for a, c in entry["cells"].items() if a not in {*self.recipe, *CODE_AXES}}
        code: Axes = {
            axis: {cells[axis]: v} for axis, v in given.items() if axis in cells and callable(v)
        }
        values = stored_values(entry | {"cells": cells}, code | self.location.axes)
        if values is None:
            raise ValueError(
                "The run only has the names of some values that your model was given. Pass "
                "run.trials the model itself, built as at that point, as model=."
            )
        return Builder(self.location.model).build(values)

    def evaluate(
        self, x: Inputs, y: ArrayLike, at: Mapping[str, object], options: Mapping[str, Any]
    ) -> pd.DataFrame:
        if y is None and iter(x) is x:
            raise ValueError("Each point reads the batches anew. Pass a list, not a generator.")
        rows = []
        for entry in self.matching(at):
            trials = self.trials(entry, at)
            if options.get("per_example") or options.get("per_member"):
                index = "example" if options.get("per_example") else "member"
                own = columns.spread_out(trials.decompose(x, y, **options), index)
            else:
                own = [columns.terms_row(trials, x, y, **options)]
            sizes = {"parameters": trials.parameters, "rows": len(trials.rows(0))}
            rows += [entry["cells"] | sizes | row for row in own]
        return pd.DataFrame(rows)
