"""`sweep`: `train` and `Trials.decompose` at every point of a grid, stored as they go."""

import dataclasses
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import optax
import pandas as pd

from bvdjax import checks, devices, sharding
from bvdjax.data.dataset import Dataset
from bvdjax.progress import Bar
from bvdjax.sweeps import identity
from bvdjax.sweeps.builders import Builder
from bvdjax.sweeps.columns import Measure
from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.formats import Json, Manifest, read_manifest
from bvdjax.sweeps.opening import opening_lines
from bvdjax.sweeps.points import Axes, Cell, Point, combinations, stored_values
from bvdjax.sweeps.recipe import SETTINGS, Recipe
from bvdjax.sweeps.runner import work_through
from bvdjax.sweeps.stages import Stages
from bvdjax.sweeps.store import Run, WeightsLocation, load_run
from bvdjax.sweeps.study import CODE_AXES, Plan, Study, as_dataset, base_recipe
from bvdjax.training import hosts
from bvdjax.training.signals import sigterm_as_interrupt
from bvdjax.trials.jobs import Callback
from bvdjax.types import ArrayLike, UserModel

TRAIN_ARGUMENTS = (*CODE_AXES, "grid", "validation")
DECOMPOSE_OPTIONS = (
    *("depth", "ensemble", "groups", "member_weights", "pairs"),
    *("per_example", "per_member", "truth", "unbiased"),
)
OPTION_DEFAULTS = {"depth": 1, "per_example": False, "per_member": False, "unbiased": False}


@sharding.entry_point
def sweep(
    recipe: str | Recipe | None = None,
    *,
    over: Mapping[str, Iterable[object]] | None = None,
    out: str | Path | None = None,
    model: UserModel = None,
    optimizer: optax.GradientTransformation | None = None,
    data: Dataset | tuple[ArrayLike, ...] | None = None,
    data_dir: str | Path | None = None,
    measure: Measure | None = None,
    callback: Callback | None = None,
    name: str | None = None,
    keep_weights: bool = True,
    checkpoint_dir: str | Path | None = None,
    save_every: float = 30,
    same_code: bool = False,
    progress: bool = True,
    **keywords: Any,
) -> Run:
    """Train all trials at each point of a grid, and decompose their test risk.

    Args:
        recipe: A preset's name or a `Recipe`. By default the dataset's preset, if it has one.
        over: More axes beside the widths, each with its values. An axis is a setting, a keyword of
            `model`, or `optimizer`, `augment`, `penalty` or `frozen`. Values that are code need
            names: `{"optimizer": {"adam": ..., "sgd": ...}}`.
        out: The folder to store the run in. The same call resumes it, and new points add to it.
            With `None`, the weights last only as long as the result does.
        model: In place of the recipe's network: a function from the width, and any keywords that
            are swept, to your model; a model with no width; or a scikit-learn estimator.
        optimizer: Any Optax optimiser, in place of the recipe's SGD.
        data: A `Dataset` or `(x_train, y_train, x_test, y_test)`, in place of the recipe's.
        data_dir: Where the recipe's dataset lies, if it is not to be downloaded.
        measure: From `(trials, data)` or `(trials, data, point)` to a dict of more columns. Each
            call of `sweep` computes it again from the kept weights.
        callback: Hears a dict for each new row, and as training goes on. Its `"event"` is
            `"results"`, `"history"` or `"progress"`.
        name: What figures call the run.
        keep_weights: Whether to store each point's weights, for `Run.trials` and `Run.evaluate`.
        checkpoint_dir: Where to save unfinished work. By default inside `out`.
        save_every: The least time between saves of unfinished work, in seconds.
        same_code: Vouch that your model and optimiser are those that the run in `out` began with.
        progress: Whether to say what is being done.
        keywords: Settings, such as `widths`, `trials` or `loss`; the other arguments of `train`,
            such as `augment`; and the options of `Trials.decompose`, such as `groups`.

    Returns:
        The run, with every point that its folder holds.

    Example:
        >>> import bvdjax
        >>> over = {"subsample": [0.25, 0.5]}
        >>> run = bvdjax.sweep("digits", widths=[4], over=over, trials=2, epochs=2, progress=False)
        >>> run.to_pandas().rows.tolist()
        [300, 600]
    """
    for keyword in keywords:
        checks.one_of("setting", keyword, (*SETTINGS, *TRAIN_ARGUMENTS, *DECOMPOSE_OPTIONS))
    checks.between("save_every", save_every, 0)
    keywords["optimizer"], over, data = optimizer, over or {}, as_dataset(data)
    if not isinstance(over, Mapping):
        raise ValueError('over= must be a dict, as in {"subsample": [0.25, 0.5]}.')
    # Spelling out a default does not make another run.
    keywords |= {k: None for k, default in OPTION_DEFAULTS.items() if keywords.get(k) == default}
    changes = {k: v for k, v in keywords.items() if k in SETTINGS}
    scratch = tempfile.TemporaryDirectory(prefix="bvdjax-") if out is None else None
    folder = RunFolder(scratch.name if scratch else str(out))

    base = base_recipe(recipe, data, changes, over)
    pinned = hosts.by_leader(lambda: getattr(folder.manifest(), "pinned", {}))
    study = Study(
        identity.as_it_began(base, pinned, changes, over, named=recipe is not None),
        given=set(changes),
        data=data,
        data_dir=data_dir,
        builder=None if model is None else Builder(model),
        arguments={k: v for k, v in keywords.items() if k in TRAIN_ARGUMENTS and v is not None},
        options={k: v for k, v in keywords.items() if k in DECOMPOSE_OPTIONS and v is not None},
    )
    axes = study.axes(over)
    # Every refusal comes before anything is written.
    plans = [(cells, study.plan(_values(axes, cells))) for cells in combinations(axes)]
    name = name or (base.preset.name if recipe is not None and base.preset else "")
    names = hosts.by_leader(lambda: identity.open_run(folder, name, study, axes, plans, same_code))
    manifest = Manifest(**hosts.by_leader(lambda: vars(read_manifest(folder.directory))))

    stages = Stages(
        folder,
        manifest.tag,
        study.options,
        measure,
        callback,
        keep_weights,
        Path(checkpoint_dir or folder.directory / "checkpoints").expanduser(),
        save_every,
        show=progress and hosts.is_leader(),
    )
    with sigterm_as_interrupt():
        place = "a temporary folder" if scratch else str(folder.directory / "weights")
        _work(stages, manifest, study, axes, dict(zip(names, (plan for _, plan in plans))), place)

    run = _finished_run(folder)
    location = WeightsLocation(
        folder.directory.resolve(), manifest.points, model, axes, base.loss, scratch
    )
    return dataclasses.replace(
        run, directory=None if scratch else run.directory, _location=location
    )


def _values(axes: Axes, cells: Mapping[str, Cell]) -> dict[str, object]:
    return {axis: axes[axis][written] for axis, written in cells.items()}


def _work(
    stages: Stages, manifest: Manifest, study: Study, axes: Axes, plans: dict[str, Plan], place: str
) -> None:
    folder = stages.folder
    points = {entry["name"]: Point(entry["name"], entry["cells"]) for entry in manifest.points}
    done = hosts.by_leader(lambda: [p.name for p in folder.finished("results", [*points.values()])])
    todo = [(points[name], plan) for name, plan in plans.items() if name not in done]
    if stages.measure:
        finished = []
        for entry in manifest.points:
            if entry["name"] in done and (values := stored_values(entry, axes)) is not None:
                finished.append(
                    (points[entry["name"]], plans.get(entry["name"]) or study.plan(values))
                )
        hosts.by_leader(lambda: stages.measure_again(finished))
    if not todo:
        return
    hosts.by_leader(lambda: stages.require_room(todo))
    if stages.show:
        left = [plan for _, plan in todo]
        for line in opening_lines(left, len(plans), place if stages.keep_weights else None):
            stages.say(line)

    compilers = ThreadPoolExecutor(1 if devices.on_cpu() else min(devices.cores(), 8))
    with Bar(sum(plan.job.work for _, plan in todo), "", stages.show) as bar, compilers:
        for _, plan in todo:
            compilers.submit(plan.job.prepare)  # while earlier points train
        try:
            work_through(
                folder,
                "results",
                [point for point, _ in todo],
                lambda point: stages.run(point, plans[point.name], bar),
                say=stages.say,
            )
        finally:
            compilers.shutdown(cancel_futures=True)


def _finished_run(folder: RunFolder) -> Run:
    """The run as the first host has stored it, which the others may have no way to read."""
    if jax.process_count() == 1:
        return load_run(folder.directory)

    def as_json() -> Json:
        run = load_run(folder.directory)
        tables = {name: table.to_dict("list") for name, table in run.tables.items()}
        return vars(run) | {"directory": None, "tables": tables, "_location": None}

    fields = hosts.by_leader(as_json)
    fields["tables"] = {name: pd.DataFrame(table) for name, table in fields["tables"].items()}
    return dataclasses.replace(Run(**fields), directory=folder.directory)
