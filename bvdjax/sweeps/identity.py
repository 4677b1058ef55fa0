"""Whether a call of `sweep` is the run that a folder holds, and adding its points to that run."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bvdjax import checks, devices
from bvdjax.sweeps.builders import REQUIRED
from bvdjax.sweeps.folder import RunFolder, differences
from bvdjax.sweeps.formats import FORMAT_1_ONLY, Json, Manifest, data_key
from bvdjax.sweeps.own_code import recognise_code
from bvdjax.sweeps.points import Axes, Cell, cell, comparable, is_at, is_plain, point_at
from bvdjax.sweeps.recipe import DATA_SETTINGS, Recipe, preset
from bvdjax.sweeps.study import CODE_AXES, Plan, Study
from bvdjax.trials.jobs import SGD_SETTINGS

LEFT_TO_US = (None, "auto")
FOUND_RATE = "found for the data"


def as_it_began(
    recipe: Recipe, pinned: Json, given: Collection[str], swept: Collection[str], named: bool
) -> Recipe:
    """The recipe, with a stored run's values for what this call leaves open.

    Args:
        given, swept: The settings that the call gives a value, and those in its `over`.
        named: Whether it names a preset or a recipe, whose values then count as given.
    """

    def is_open(name: str) -> bool:
        value = getattr(recipe, name)
        # Pinning a preset's own rate keeps it from being taken for a guess.
        if value in (*LEFT_TO_US, pinned[name]):
            return True
        if name in given or not named or recipe.preset is None:
            return name not in given and not named
        is_presets_own = value == getattr(preset(recipe.preset.name), name)
        is_dropped = name in recipe.preset.tuned and not is_presets_own  # as on your own data
        return is_dropped or (name == "widths" and is_presets_own)

    return recipe.replace(**{n: pinned[n] for n in pinned if n not in swept and is_open(n)})


def open_run(
    folder: RunFolder,
    name: str,
    study: Study,
    axes: Axes,
    plans: Sequence[tuple[dict[str, Cell], Plan]],
    same_code: bool,
) -> list[str]:
    """Create the run or check it, enter the planned points in it, and return their names.

    Args:
        plans: Each point's cells and plan.
    """
    new = _manifest(name, study, axes, [plan for _, plan in plans])
    with folder.opening(new, devices.describe()) as manifest:
        manifest.recipe = {k: v for k, v in manifest.recipe.items() if k not in FORMAT_1_ONLY}
        folder.refuse(_differences(manifest, new))
        # An axis that only one side sweeps has a single value on the other.
        now, then = (
            [_settled(plan) for _, plan in plans],
            [p.get("settled") for p in manifest.points],
        )
        here = {a: _fixed_value(study, new, now, a) for a in manifest.axes if a not in axes}
        there = {a: _fixed_value(study, manifest, then, a) for a in axes if a not in manifest.axes}
        entries = [
            _entry(folder, manifest, there, cells | _cells(here), plan.values | here, settled)
            for (cells, plan), settled in zip(plans, now)
        ]
        by_name = {entry["name"]: plan for entry, (_, plan) in zip(entries, plans)}
        recognise_code(folder, manifest, study, axes, by_name, same_code)
        for axis, value in there.items():  # only now, when nothing can be refused any more
            folder.add_axis(manifest, axis, value)
        _extend(manifest, new, entries)
    return list(by_name)


def _settled(plan: Plan) -> Json:
    """What may differ between two points with the same cells, in calls whose recipes agree."""
    recipe = _as_json(plan.recipe)
    settled = {name: recipe[name] for name in ("loss", "sampling", "subsample", "corruption")}
    settled["the data's digest"] = plan.data.digest[:12]
    if "learning_rate" not in plan.unused:
        settled["learning_rate"] = FOUND_RATE if plan.finds_rate else recipe["learning_rate"]
    return settled


def _entry(
    folder: RunFolder,
    manifest: Manifest,
    new_axes: Json,
    cells: dict[str, Cell],
    values: Json,
    settled: Json,
) -> Json:
    """A point's entry in the manifest. A stored point must be unchanged, and keeps its name.

    Args:
        new_axes: The stored points' value on each axis that the run is about to gain.
    """
    plain = {axis: value for axis, value in values.items() if is_plain(value)}
    point = point_at(cells)
    stored = next((p for p in manifest.points if is_at(p["cells"] | _cells(new_axes), cells)), None)
    if stored is None:
        return {"name": point.name, "cells": cells, "values": plain, "settled": settled}

    def spelt_out(side: Json) -> dict[str, str]:
        return {a: comparable(cell(side[a])) if a in side else "your own code" for a in cells}

    stored_plain = stored["values"] | {a: v for a, v in new_axes.items() if is_plain(v)}
    then, now = spelt_out(stored_plain), spelt_out(plain)
    reasons = differences(then, now) or differences(stored.get("settled", settled), settled)
    folder.refuse([f"at {point}, {reason}" for reason in reasons])
    return stored


def _extend(manifest: Manifest, new: Manifest, entries: Sequence[Json]) -> None:
    stored = {point["name"] for point in manifest.points}
    manifest.points += [entry for entry in entries if entry["name"] not in stored]
    manifest.digests |= new.digests
    manifest.code = sorted({*manifest.code, *new.code})
    for setting in set(manifest.automatic) & set(new.automatic):
        if manifest.recipe.get(setting) != new.recipe.get(setting):
            manifest.recipe[setting] = None  # it now varies from point to point
    if "width" in manifest.axes:
        manifest.recipe["widths"] = sorted({point["cells"]["width"] for point in manifest.points})


def _manifest(name: str, study: Study, axes: Axes, plans: Sequence[Plan]) -> Manifest:
    """The manifest of a new run of this study."""
    asked, settled = _as_json(study.recipe), [_as_json(plan.recipe) for plan in plans]
    recipe, automatic = {}, []
    for setting, value in asked.items():
        may_be_used = setting in SGD_SETTINGS and "optimizer" in axes
        if setting == "widths" or (all(setting in p.unused for p in plans) and not may_be_used):
            continue
        if setting in axes:
            value = None
        elif value in LEFT_TO_US:
            automatic.append(setting)
            alike = all(other[setting] == settled[0][setting] for other in settled)
            value = settled[0][setting] if alike else None
        recipe[setting] = value

    data = plans[0].data
    about_data = {field: getattr(data, field) for field in ("name", "source", "digest", "notes")}
    if study.data is None:
        about_data["path"] = plans[0].recipe.dataset
    arguments = {k: v for k, v in study.arguments.items() if k not in CODE_AXES} | study.options
    by_hardware = "precision" in automatic and recipe["precision"]
    digests = {}
    for settings, plan in zip(settled, plans):
        # Files on an axis may share a name, so they go by their paths.
        dataset = plan.values.get("dataset", settings["dataset"])
        digests[data_key(settings | {"dataset": dataset})] = plan.data.digest
    return Manifest(
        kind="double_descent",
        name=name or data.name,
        recipe=recipe,
        data=about_data,
        axes=list(axes),
        automatic=automatic,
        pinned={"precision": recipe["precision"]} if by_hardware else {},
        code=sorted({code for plan in plans for code in plan.code}),
        arguments={argument: _summed_up(value) for argument, value in arguments.items()},
        digests=digests,
    )


def _as_json(recipe: Recipe) -> Json:
    settings = recipe.settings()
    settings["loss"] = getattr(recipe.loss, "name", recipe.loss)
    settings["dataset"] = Path(recipe.dataset).name  # the digest says whether it is the same file
    return json.loads(json.dumps(settings))


def _summed_up(value: object) -> object:
    """An argument as JSON, or as a digest if it holds arrays."""
    if isinstance(value, Mapping) and all(map(np.isscalar, value.values())):
        return [[key, int(count)] for key, count in value.items()]  # a grid, whose order counts
    if np.isscalar(value):
        return np.asarray(value).item()
    sha = hashlib.sha256()
    for leaf in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, list)):
        array = checks.as_numpy("An argument", leaf)
        sha.update(str(array.shape).encode() + np.ascontiguousarray(array).tobytes())
    return sha.hexdigest()[:16]


def _differences(old: Manifest, new: Manifest) -> list[str]:
    free = {"widths", *old.axes, *new.axes} | (set(old.automatic) & set(new.automatic))
    code = [set(manifest.code) - free for manifest in (old, new)]
    if code[0] != code[1]:
        there, here = (", ".join(sorted(names)) or "none" for names in code)
        return [f"your own code is {there} there and {here} here"]
    before, after = (
        {k: v for k, v in manifest.recipe.items() if k not in free} for manifest in (old, new)
    )
    reasons = differences(before, after, _as_json(Recipe()))
    reasons += differences(old.arguments, new.arguments)
    if {"loss", *DATA_SETTINGS} & {*old.axes, *new.axes}:
        other_data = any(old.digests.get(key, now) != now for key, now in new.digests.items())
    else:
        other_data = not reasons and {*old.digests.values()} != {*new.digests.values()}
    if other_data:
        reasons.append("data is not the same there as here")
    return reasons


def _fixed_value(
    study: Study, manifest: Manifest, settled: Sequence[Json | None], axis: str
) -> object:
    """The value that the points of `manifest`, which does not sweep this axis, have on it.

    Args:
        settled: What was settled for each of them, which format 1 did not record.
    """
    value: object = REQUIRED
    if axis in CODE_AXES:
        value = REQUIRED if axis in manifest.code else None
    elif study.builder and study.is_keyword(axis):
        value = study.builder.keywords().get(axis, REQUIRED)
    elif any(one and one.get(axis) == FOUND_RATE for one in settled):
        value = None
    elif axis == "dataset":
        value = manifest.data.get("path", manifest.recipe[axis])
    elif axis in _as_json(Recipe()):
        value = manifest.recipe.get(axis, getattr(Recipe(), axis))
    if value is REQUIRED or cell(value) is None:
        raise ValueError(
            f"Only one of this call and the run in its folder sweeps {axis}, and the other's value "
            "for it is unknown. Sweep it in both, or choose another folder with out=."
        )
    return value


def _cells(values: Mapping[str, object]) -> dict[str, Any]:
    return {axis: cell(value) for axis, value in values.items()}
