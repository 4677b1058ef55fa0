"""`Run`: a stored run as its user sees it. Opening one needs no JAX, and executes nothing."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

from bvdjax.sweeps import summary
from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.formats import Json, read_manifest
from bvdjax.sweeps.points import Axes, is_same_cell
from bvdjax.sweeps.tables import read_frame
from bvdjax.types import ArrayLike, Inputs, UserModel

if TYPE_CHECKING:
    from bvdjax.estimators.losses import Loss
    from bvdjax.sweeps.kept import KeptWeights
    from bvdjax.trials.trials import Trials


@dataclasses.dataclass(frozen=True)
class WeightsLocation:
    """Where a run's weights lie, and what its `sweep` was given that a file cannot hold."""

    directory: Path
    points: list[Json]
    model: UserModel = None
    axes: Axes = dataclasses.field(default_factory=dict)
    loss: "str | Loss | None" = None
    scratch: TemporaryDirectory[str] | None = None  # deleted with the last run that refers to it


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A stored run, as `sweep` and `load_run` return it.

    Attributes:
        directory: Where it is stored, or `None` if it was not.
        kind: The experiment that made it, such as `"double_descent"`.
        name: What figures call it.
        recipe: Every setting that decides its numbers. One that varies by point is `None`.
        data: The data's source, digest and notes.
        environments: Each combination of device and library versions that worked on it.
        tables: Its CSV files by name.
        axes: What it sweeps, such as `["width", "subsample"]`. Each is a column of every table.

    Example:
        >>> import bvdjax
        >>> run = bvdjax.sweep("digits", widths=[4], trials=2, epochs=2, progress=False)
        >>> run.axes, len(run.trials(width=4))
        (['width'], 2)
    """

    directory: Path | None
    kind: str
    name: str
    recipe: Json
    data: Json
    environments: list[dict[str, str]]
    tables: dict[str, pd.DataFrame]
    axes: list[str] = dataclasses.field(default_factory=lambda: ["width"])
    _location: WeightsLocation | None = None

    def to_pandas(self, table: str = "results") -> pd.DataFrame:
        """`"results"` has a row per point; `"history"` a row per point and recorded epoch."""
        if table not in self.tables:
            raise ValueError(
                f"The run {self.name} has no {table} yet; it has {list(self.tables)}. Run its "
                "command again to finish it; only a run that records epochs has a history."
            )
        return self.tables[table].copy()

    def trials(self, model: UserModel = None, **point: object) -> "Trials":
        """One point's trials, from the kept weights.

        Args:
            model: What `sweep` was given as `model=`, if this run was loaded and has your own.
            point: The value on each axis that has several, as in `width=8`.

        Returns:
            The trials as `train` would have returned them.
        """
        kept = self._kept(model)
        return kept.trials(kept.the_point(point), point)

    def evaluate(
        self,
        x: Inputs,
        y: ArrayLike = None,
        *,
        model: UserModel = None,
        at: Mapping[str, object] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Decompose the risk of every finished point on a test set. Nothing is trained or stored.

        Args:
            x, y: The test set, scaled as the training set was.
            model: As in `trials`.
            at: Only the points with these values, as in `{"width": 8}`.
            options: Those of `Trials.decompose`, such as `loss`, `groups`, `depth` or `epoch`.

        Returns:
            A row per point, with the axes, the terms and the test error. With `per_example` or
            `per_member`, a row per point and example or member.
        """
        return self._kept(model).evaluate(x, y, at or {}, options)

    def _kept(self, model: UserModel) -> "KeptWeights":
        from bvdjax.sweeps.kept import KeptWeights

        if self._location is None or self.kind != "double_descent":
            raise ValueError(f"{self.name} has no trained networks. Use a run that sweep made.")
        location = self._location
        if model is not None:
            location = dataclasses.replace(location, model=model)
        return KeptWeights(location, self.tables.get("results", pd.DataFrame()), self.recipe)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)


def load_run(directory: str | Path) -> Run:
    """Open a run of any release, finished or not. It needs neither the data nor an accelerator.

    Args:
        directory: The folder that was `out=` of `sweep`, or that the command wrote.

    Returns:
        The run, with its tables read. Its weights are read when they are asked for.

    Example:
        >>> import bvdjax
        >>> _ = bvdjax.sweep("digits", widths=[4], trials=2, epochs=2, out="tiny", progress=False)
        >>> bvdjax.load_run("tiny").to_pandas().width.tolist()
        [4]
    """
    folder = RunFolder(directory)
    manifest = read_manifest(folder.directory)
    tables = {n: read_frame(folder.table(n)) for n in manifest.tables if folder.table(n).exists()}
    tables = {name: table for name, table in tables.items() if len(table)}
    location = WeightsLocation(folder.directory.resolve(), manifest.points)
    recipe, results = dict(manifest.recipe), tables.get("results", {})
    if recipe.get("learning_rate") and "learning_rate" in results:  # the manifest may hold a guess
        rates = set(results["learning_rate"].fillna(recipe["learning_rate"]))
        if not all(is_same_cell(rate, recipe["learning_rate"]) for rate in rates):
            recipe["learning_rate"] = rates.pop() if len(rates) == 1 else None
    described = manifest.kind, manifest.name, recipe, manifest.data, manifest.environments
    return Run(folder.directory, *described, tables, manifest.axes, location)
