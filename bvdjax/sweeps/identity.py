"""Whether a call of `sweep` is the run that a folder holds, and adding its points to that run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bvdjax import checks, devices
from bvdjax.sweeps.builders import REQUIRED
from bvdjax.sweeps.folder import RunFolder, differences
from bvdjax.sweeps.formats import FORMAT_1_ONLY, Head, Json, data_key
from bvdjax.sweeps.own_code import recognise_code
from bvdjax.sweeps.points import Axes, Cell, cell, is_at, is_plain, point_at
from bvdjax.sweeps.recipe import Recipe, preset
from bvdjax.sweeps.study import CODE_AXES, Plan, Study

LEFT_TO_US = (None, "auto")


def as_it_began(recipe: Recipe, pinned: Json, given: Sequence[str], named: bool) -> Recipe:
    """The recipe, with a stored run's values for what this call leaves open.

    Args:
        given: The settings that the call gives or sweeps.
        named: Whether it names a preset or a recipe, whose values then count as given.
    """
    open_settings = set(pinned) - set(given)
    if named:
        unset = {name for name in pinned if getattr(recipe, name) in LEFT_TO_US}
        if recipe.preset:
            original = preset(recipe.preset.name)
            unset |= {"widths"} if recipe.widths == original.widths else set()
            unset |= {"corruption"} if recipe.corruption != original.corruption else set()
            unset -= {"corruption"} - recipe.preset.tuned
        open_settings &= unset
    return recipe.replace(**{name: pinned[name] for name in open_settings})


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
    new = _head(name, study, axes, [plan for _, plan in plans])
    with folder.opening(new, devices.describe()) as head:
        head.recipe = {k: v for k, v in head.recipe.items() if k not in FORMAT_1_ONLY}
        folder.refuse(_differences(head, new))
        # An axis that only one side sweeps has a single value on the other.
        here = {axis: _fixed_value(study, new, axis) for axis in head.axes if axis not in axes}
        there = {axis: _fixed_value(study, head, axis) for axis in axes if axis not in head.axes}
        entries = [_entry(head, there, cells | _cells(here), p.values | here) for cells, p in plans]
        by_name = {entry["name"]: plan for entry, (_, plan) in zip(entries, plans)}
        recognise_code(folder, head, study, axes, by_name, same_code)
        for axis, value in there.items():  # only now, when nothing can be refused any more
            folder.add_axis(head, axis, value)
        _extend(head, new, entries)
    return list(by_name)


def _entry(head: Head, new_axes: Json, cells: dict[str, Cell], values: Json) -> Json:
    """A point as the head lists it, under the name that it has there already, if any.

    Args:
        new_axes: The stored points' value on each axis that the run is about to gain.
    """
    names = (p["name"] for p in head.points if is_at(p["cells"] | _cells(new_axes), cells))
    plain = {axis: value for axis, value in values.items() if is_plain(value)}
    return {"name": next(names, point_at(cells).name), "cells": cells, "values": plain}


def _extend(head: Head, new: Head, entries: Sequence[Json]) -> None:
    stored = {point["name"] for point in head.points}
    head.points += [entry for entry in entries if entry["name"] not in stored]
    head.digests |= new.digests
    head.code = sorted({*head.code, *new.code})
    for setting in set(head.automatic) & set(new.automatic):
        if head.recipe.get(setting) != new.recipe.get(setting):
            head.recipe[setting] = None  # it now varies from point to point
    if "width" in head.axes:
        head.recipe["widths"] = sorted({point["cells"]["width"] for point in head.points})


def _head(name: str, study: Study, axes: Axes, plans: Sequence[Plan]) -> Head:
    """The head of a new run of this study."""
    asked, settled = _as_json(study.recipe), [_as_json(plan.recipe) for plan in plans]
    recipe, automatic = {}, []
    for setting, value in asked.items():
        if all(setting in plan.unused for plan in plans) or setting == "widths":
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
    return Head(
        kind="double_descent",
        name=name or data.name,
        recipe=recipe,
        data=about_data,
        axes=list(axes),
        automatic=automatic,
        pinned={"precision": recipe["precision"]} if by_hardware else {},
        code=sorted({code for plan in plans for code in plan.code}),
        arguments={argument: _summed_up(value) for argument, value in arguments.items()},
        digests={data_key(one): plan.data.digest for one, plan in zip(settled, plans)},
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


def _differences(old: Head, new: Head) -> list[str]:
    free = {"widths", *old.axes, *new.axes} | (set(old.automatic) & set(new.automatic))
    code = [set(head.code) - free for head in (old, new)]
    if code[0] != code[1]:
        there, here = (", ".join(sorted(names)) or "none" for names in code)
        return [f"your own code is {there} there and {here} here"]
    before, now = ({k: v for k, v in head.recipe.items() if k not in free} for head in (old, new))
    reasons = differences(before, now, _as_json(Recipe())) + differences(
        old.arguments, new.arguments
    )
    if any(old.digests.get(key, digest) != digest for key, digest in new.digests.items()):
        reasons.append("data is not the same there as here")
    return reasons


def _fixed_value(study: Study, head: Head, axis: str) -> object:
    """The value that the points of `head`, which does not sweep this axis, have on it."""
    value: object = REQUIRED
    if axis in CODE_AXES:
        value = REQUIRED if axis in head.code else None
    elif study.builder and study.is_keyword(axis):
        value = study.builder.keywords().get(axis, REQUIRED)
    elif axis == "learning_rate" and axis in head.automatic:
        value = None
    elif axis in _as_json(Recipe()):
        value = head.recipe.get(axis, getattr(Recipe(), axis))
    if value is REQUIRED or cell(value) is None:
        raise ValueError(
            f"Only one of this call and the run in its folder sweeps {axis}, and the other's value "
            "for it is unknown. Sweep it in both, or choose another folder with out=."
        )
    return value


def _cells(values: Mapping[str, object]) -> dict[str, Any]:
    return {axis: cell(value) for axis, value in values.items()}
