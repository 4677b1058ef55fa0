"""Whether a call of `sweep` is the run that a folder holds, and adding its points to that run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bvdjax import checks, devices
from bvdjax.files import atomic, writing
from bvdjax.sweeps.builders import REQUIRED
from bvdjax.sweeps.folder import RunFolder, differences
from bvdjax.sweeps.formats import FORMAT_1_ONLY, Head, Json, data_key
from bvdjax.sweeps.points import Axes, Cell, cell, is_at, is_plain, point_at, stored_values
from bvdjax.sweeps.recipe import Recipe, preset
from bvdjax.sweeps.study import CODE_AXES, Plan, Study
from bvdjax.trials import behaviour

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
    """Create the run or check it, enter the planned points in it, and return their names."""
    new = _head(name, study, axes, [plan for _, plan in plans])
    with folder.opening(new, devices.describe()) as head:
        for retired in FORMAT_1_ONLY:
            head.recipe.pop(retired, None)
        folder.refuse(_differences(head, new))
        missing = {axis: _default(study, new, axis) for axis in head.axes if axis not in axes}
        added = {axis: _default(study, head, axis) for axis in axes if axis not in head.axes}
        before = [point["cells"] | _cells(added) for point in head.points]
        entries = []
        for cells, plan in plans:
            cells = cells | _cells(missing)
            known = [p["name"] for p, old in zip(head.points, before) if is_at(old, cells)]
            values = {
                axis: value for axis, value in (plan.values | missing).items() if is_plain(value)
            }
            entries.append(
                {"name": [*known, point_at(cells).name][0], "cells": cells, "values": values}
            )
        by_name = {entry["name"]: plan for entry, (_, plan) in zip(entries, plans)}
        _recognise_code(folder, head, study, axes, by_name, same_code)

        for axis, value in added.items():  # nothing is changed before this line
            folder.add_axis(head, axis, _cells(added)[axis])
            head.recipe |= {axis: None} if axis in head.recipe else {}
            for point in head.points:
                point["values"] |= {axis: value} if is_plain(value) else {}
        stored = {point["name"] for point in head.points}
        head.points += [entry for entry in entries if entry["name"] not in stored]
        head.digests |= new.digests
        head.code = sorted({*head.code, *new.code})
        for setting in set(head.automatic) & set(new.automatic):
            if head.recipe.get(setting) != new.recipe.get(setting):
                head.recipe[setting] = None  # it now varies from point to point
        if "width" in head.axes:
            head.recipe["widths"] = sorted({point["cells"]["width"] for point in head.points})
    return list(by_name)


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
    where = {"path": plans[0].recipe.dataset} if study.data is None else {}
    arguments = {k: v for k, v in study.arguments.items() if k not in CODE_AXES} | study.options
    return Head(
        kind="double_descent",
        name=name or data.name,
        recipe=recipe,
        data={"name": data.name, "source": data.source, "digest": data.digest, "notes": data.notes}
        | where,
        axes=list(axes),
        automatic=automatic,
        pinned={"precision": recipe["precision"]}
        if recipe.get("precision") and "precision" in automatic
        else {},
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
    recipes = [{k: v for k, v in head.recipe.items() if k not in free} for head in (old, new)]
    reasons = differences(*recipes, _as_json(Recipe())) + differences(old.arguments, new.arguments)
    if any(old.digests.get(key, digest) != digest for key, digest in new.digests.items()):
        reasons.append("data is not the same there as here")
    return reasons


def _default(study: Study, head: Head, axis: str) -> object:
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


def _recognise_code(
    folder: RunFolder,
    head: Head,
    study: Study,
    axes: Axes,
    plans: Mapping[str, Plan],
    same_code: bool,
) -> None:
    """Refuse code that no longer behaves as it did, and store how it behaves at new points."""
    if head.unconfirmed and not same_code:
        raise ValueError(
            f"{folder.directory} was begun by bvdjax 0.2 or earlier, whose record of your "
            f"{' and '.join(head.unconfirmed)} can no longer be checked. If nothing in that code "
            "has changed, pass same_code=True once. Otherwise choose another folder with out=."
        )
    if not any(plan.code for plan in plans.values()):
        return
    path = folder.directory / "behaviour.json"
    stored = json.loads(path.read_text("utf-8")) if head.points and path.exists() else {}
    plans = dict(plans)
    if not set(plans) & set(stored):  # only new points, so ask an old one too
        for point in head.points:
            if (values := stored_values(point, axes)) is not None:
                plans[point["name"]] = study.plan(values)
                break
    for name, plan in plans.items():
        now = {code: plan.job.behaviour(code) for code in plan.code}
        if name not in stored or same_code:
            stored[name] = now
        for code, aspects in now.items():
            then = stored[name].get(code, {})
            if changed := [a for a in aspects if not _same(then.get(a), aspects[a])]:
                raise ValueError(
                    f"{folder.directory} holds a different run: {code} is not what it was, as its "
                    f"{changed[0]} at {point_at(_cells(plan.values))} show. Choose another folder "
                    "with out=; or, if only a library has changed, pass same_code=True once."
                )
    head.unconfirmed = []
    with writing(folder.directory), atomic(path) as file:
        file.write(json.dumps(stored).encode())


def _same(then: behaviour.Signature | str | None, now: behaviour.Signature | str) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return behaviour.same(then, now)
    return then == now
