"""Decompose a stored sweep's risk again, from its kept weights. Nothing is trained.

usage: bvdjax evaluate --run=DIR [--test=FILE] [--loss=zero_one] [--per_example] [--out=FILE.csv]
"""

import dataclasses
from pathlib import Path

import bvdjax
from bvdjax.cli import flags
from bvdjax.files import atomic, writing
from bvdjax.sweeps.formats import read_manifest
from bvdjax.sweeps.points import Cell, is_at
from bvdjax.sweeps.recipe import DATA_SETTINGS, Recipe
from bvdjax.training.settings import setting


@dataclasses.dataclass(frozen=True)
class Options:
    run: str = setting(".", "The run's folder.")
    test: str | None = setting(
        None, "Another test set: a table or an NPZ, in the units and columns of the run's dataset."
    )
    dataset: str | None = setting(None, "Where the run's own data file is, if it has moved.")
    data_dir: str | None = setting(None, "Read datasets from this folder instead of downloading.")
    out: str | None = setting(None, "Write every column to this CSV file.")


@dataclasses.dataclass(frozen=True)
class Question:
    """The options of `Trials.decompose` that a flag can hold."""

    loss: str | None = setting(None, "Another loss. Under zero_one the risk is the test error.")
    epoch: int | None = setting(None, "A recorded epoch, in place of the kept weights.")
    depth: int = setting(1, "Take as members the inputs of this linear layer from the end.")
    groups: int | None = setting(None, "Merge the members into this many groups.")
    unbiased: bool = setting(False, "Correct the variances for the finite number of trials.")
    per_example: bool = setting(False, "A row for each test example.")
    per_member: bool = setting(False, "A row for each member.")


def _test_set(run: "bvdjax.Run", cells: dict[str, Cell], options: Options) -> "bvdjax.Dataset":
    """The test set of the points with these cells, prepared as their training set was."""
    from bvdjax.sweeps.study import dataset_of

    manifest = read_manifest(Path(options.run).expanduser())
    values = next(point["values"] for point in manifest.points if is_at(point["cells"], cells))
    settings = {name: values.get(name, run.recipe.get(name)) for name in (*DATA_SETTINGS, "loss")}
    if "dataset" not in cells:
        settings["dataset"] = options.dataset or run.data.get("path") or settings["dataset"]
    recipe = Recipe(**{name: value for name, value in settings.items() if value})
    data = dataset_of(recipe, options.data_dir)
    if data.digest not in manifest.digests.values():
        raise ValueError(
            f"{recipe.dataset} is not the data that the run trained on. Give that file as "
            "dataset=, and any other test set as test=."
        )
    return dataset_of(recipe, options.data_dir, test=options.test) if options.test else data


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    question = flags.parse(argv, __doc__, Options, Question)
    options = Options(**{k: question.pop(k) for k in vars(Options()) if k in question})
    run = bvdjax.load_run(options.run)
    has_own_model = "model" in read_manifest(Path(options.run).expanduser()).code
    if run.kind != "double_descent" or run.data["source"] == "arrays" or has_own_model:
        raise ValueError(
            f"{options.run} is not a sweep of a built-in network on data that the command can "
            "load. In Python, call bvdjax.load_run(...).evaluate(x, y)."
        )

    import pandas as pd

    from bvdjax.sweeps import summary

    data_axes = [axis for axis in run.axes if axis in (*DATA_SETTINGS, "loss")]
    parts = []
    for cells in run.to_pandas()[data_axes].drop_duplicates().to_dict("records") or [{}]:
        data = _test_set(run, cells, options)
        test_set = data.x_test, data.y_test
        parts.append(run.evaluate(*test_set, at=cells, weights=data.weights_test, **question))
    table = pd.concat(parts, ignore_index=True)
    if "risk_se" in table:
        print(summary.shown(table, run.axes).to_string(index=False), summary.KEY, sep="\n")
    else:
        print(table)
    if options.out:
        path = Path(options.out).expanduser()
        with writing(path.parent), atomic(path) as file:
            table.to_csv(file, index=False)
        print(f"Every column is in {path}")
