"""`run.json`, the manifest of a run, and the migration of older formats to the present one."""

import dataclasses
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

from bvdjax.files import atomic

FORMAT = 2

type Json = dict[str, Any]


@dataclasses.dataclass
class Manifest:
    """What `run.json` holds. A field that a stored manifest lacks takes its default.

    Attributes:
        kind, name, recipe, data, environments, axes: As in `Run`.
        tables: The names of its CSV files.
        points: Each point's `name` and `cells`, those of its `values` that JSON can hold, and
            what was `settled` for it.
        automatic: The settings that the user left to us.
        pinned: Values for settings that a later call leaves open, so that the run goes on as it
            began although the hardware or a default has changed.
        code: Which of the user's own functions it was given, such as `"model"`.
        unconfirmed: Those of them that the run has no way to recognise.
        arguments: Other arguments that decide its numbers, with arrays as digests.
        digests: A digest of the data under each choice of the settings that prepare it.
        measured: The columns that came from `measure`.
        tag: Ends the names of its checkpoint folders, so that no other run takes them up.
    """

    kind: str
    name: str
    recipe: Json
    data: Json = dataclasses.field(default_factory=dict)
    environments: list[dict[str, str]] = dataclasses.field(default_factory=list)
    tables: list[str] = dataclasses.field(default_factory=list)
    axes: list[str] = dataclasses.field(default_factory=list)
    points: list[Json] = dataclasses.field(default_factory=list)
    automatic: list[str] = dataclasses.field(default_factory=list)
    pinned: Json = dataclasses.field(default_factory=dict)
    code: list[str] = dataclasses.field(default_factory=list)
    unconfirmed: list[str] = dataclasses.field(default_factory=list)
    arguments: Json = dataclasses.field(default_factory=dict)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    measured: list[str] = dataclasses.field(default_factory=list)
    tag: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def began_in_format_1(self) -> bool:
        """Whether it was migrated, for a run without an optimiser of the user's."""
        return "learning_rate" in self.pinned


def data_key(recipe: Json) -> str:
    """Names the data that a recipe's settings give, in `Manifest.digests`."""
    lists = (",".join(recipe.get(name) or ()) for name in ("drop", "categorical", "numeric"))
    return "|".join([recipe["dataset"], recipe["target"], recipe["loss"], *lists])


def has_manifest(directory: Path) -> bool:
    return (directory / "run.json").is_file()


def read_manifest(directory: Path) -> Manifest:
    """A run's manifest in the present format. The file stays as it is."""
    path = directory / "run.json"
    if not has_manifest(directory):
        raise ValueError(f"{directory} holds no run.json. Pass the folder that a run wrote.")
    try:
        fields = json.loads(path.read_text("utf-8-sig"))
        version = fields.pop("format")
        if version <= FORMAT:
            return _from_format_1(Manifest(**fields)) if version == 1 else Manifest(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or start afresh.") from error
    raise ValueError(
        f"{directory} has format {version}, but this bvdjax reads up to {FORMAT}. Upgrade it."
    )


def write_manifest(directory: Path, manifest: Manifest) -> None:
    with atomic(directory / "run.json") as file:
        file.write(json.dumps({"format": FORMAT, **vars(manifest)}, indent=1).encode() + b"\n")


# Format 1 kept hashes of the user's code among the settings.
FORMAT_1_CODE = ("model", "optimizer", "potential")
FORMAT_1_ONLY = (*FORMAT_1_CODE, "fingerprint_width", "measure")

# What format 1 gave a user's own data or model, unless told otherwise.
_FORMAT_1_DEFAULTS: Json = {
    "epochs": 200,
    "batch_size": 256,
    "warmup": 20,
    "decay_every": 1,
    "subsample": 0.9,
    "sampling": "subsample",
    "corruption": 0.0,
    "network": "mlp",
    "parameterization": "mean_field",
    "input_bias": True,
}
_FORMAT_1_WIDTHS = {2, 4, 8, 16, 32, 64, 128, 256}


def _from_format_1(manifest: Manifest) -> Manifest:
    if manifest.kind != "double_descent":
        return dataclasses.replace(manifest, axes=["series", "size"])
    recipe, digest = manifest.recipe, manifest.data["digest"]
    pinned: Json = {name: recipe[name] for name in ("learning_rate", "precision") if name in recipe}
    pinned |= {name: old for name, old in _FORMAT_1_DEFAULTS.items() if recipe.get(name) == old}
    if Path(recipe["dataset"]).suffix or manifest.data["source"] == "arrays":
        pinned["corruption"] = recipe["corruption"]  # which a preset brought to any data
    if set(recipe["widths"]) >= _FORMAT_1_WIDTHS:
        pinned["widths"] = sorted(_FORMAT_1_WIDTHS)
    code = [name for name in FORMAT_1_CODE if name in recipe]
    tag = json.dumps([recipe | {"widths": None}, digest], sort_keys=True)
    return dataclasses.replace(
        manifest,
        axes=["width"],
        points=[
            {"name": str(width), "cells": {"width": width}, "values": {"width": width}}
            for width in recipe["widths"]
        ],
        pinned=pinned,
        code=code,
        unconfirmed=list(code),
        digests={data_key(recipe): digest},
        tag=hashlib.sha256(tag.encode()).hexdigest()[:8],
    )
