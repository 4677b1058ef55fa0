"""Writes settings.md from the fields of `Recipe`. Run it as `python docs/settings_table.py`."""

import dataclasses
from pathlib import Path

from bvdjax.sweeps.recipe import GENERAL, PRESETS, SETTINGS, Recipe
from bvdjax.training.settings import Training

INTRODUCTION = """\
<!-- Written by settings_table.py -->
# Settings

Each setting is a keyword of `sweep`, a flag of the command, and a possible [axis](sweeps.md). Those
with a default under `train` are keywords of `train` too. A preset has [its own values](#presets).

| Setting | Default in `train` | In `sweep`, on your data | Meaning |
|---|---|---|---|
"""
PRESET_COLUMNS = ("subsample", "corruption", "learning_rate", "batch_size", "epochs")


def written(value: object) -> str:
    if value in (None, "", ()):
        return "unset"
    return f"`{','.join(map(str, value)) if isinstance(value, tuple) else value}`"


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def page() -> str:
    text, in_train = INTRODUCTION, vars(Training())
    for field in dataclasses.fields(Recipe):
        if (name := field.name) in SETTINGS:
            default = written(in_train[name]) if name in in_train else ""
            general = "" if name == "dataset" else written(getattr(GENERAL, name))
            text += table_row(f"`{name}`", default, general, field.metadata["help"])
    text += "\n## Presets\n\n`bvdjax.preset(name)` shows all of a preset's settings.\n\n"
    text += table_row("Preset", "What it is", *(f"`{name}`" for name in PRESET_COLUMNS))
    text += table_row(*["---"] * (2 + len(PRESET_COLUMNS)))
    for name, (recipe, about, _) in PRESETS.items():
        text += table_row(f"`{name}`", about, *(getattr(recipe, c) for c in PRESET_COLUMNS))
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
