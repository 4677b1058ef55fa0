"""Train many trials at each width, split their risk into bias + variance - diversity, and plot it.

usage: bvdjax double-descent [--preset=NAME] [--dataset=NAME] [--widths=8,64] [--trials=N] ...

With no flags it runs digits. --dataset alone picks the preset of that name. Any other flag
overrides one field of the preset. The same command resumes a run that was stopped.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import bvdjax
from bvdjax import checks
from bvdjax.cli import flags
from bvdjax.cli.plot import draw
from bvdjax.sweeps.formats import Json, has_manifest, read_manifest
from bvdjax.sweeps.recipe import PRESETS, SETTINGS, Recipe, preset
from bvdjax.training.settings import duration, setting

CPU_RATE = 1e11  # operations a second that two cores sustain in training


@dataclasses.dataclass(frozen=True)
class Options:
    preset: str | None = setting(None, "One of the presets below.")
    over: list[str] | None = setting(
        None, "Sweep a setting beside the widths, as in --over=subsample=0.25,0.5."
    )
    data_dir: str | None = setting(None, "Read datasets from this folder instead of downloading.")
    out: str | None = setting(None, "The run's folder. By default under runs/, named by the flags.")
    keep_weights: bool = setting(True, "Keep the weights, for `bvdjax evaluate`. On by default.")
    checkpoint_dir: str | None = setting(
        None, "Save unfinished work here, not in the run's folder."
    )
    save_every: float = setting(30, "The least seconds between saves of unfinished work; 30.")
    distributed: bool = setting(False, "Join the other hosts of a Slurm, MPI or TPU pod job.")


def _presets() -> str:
    lines = ["\nPresets, with their floating-point operations and rough time on two CPU cores:"]
    for name, (_, about, operations) in PRESETS.items():
        lines.append(f"  {name:28} {operations:.1e} {duration(operations / CPU_RATE):>11}  {about}")
    return "\n".join(lines)


def parse_axes(texts: Collection[str]) -> dict[str, list[Any]]:
    """`over`, from flags such as `subsample=0.25,0.5`. A list within one value is joined by `+`."""
    over: dict[str, list[Any]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        name = "widths" if name == "width" else name
        checks.one_of("setting for --over", name, SETTINGS)
        parser, parts = flags.parser_for(Recipe, name), [v.strip() for v in values.split(",") if v]
        unset = () if isinstance(getattr(Recipe, name), tuple) else None
        if name == "widths":
            parser = flags.parser_for(Recipe, "trials")
        elif unset == ():
            parts = [part.replace("+", ",") for part in parts]
        try:
            parsed = [unset if part == "None" else parser.parse(part) for part in parts]
        except ValueError as error:
            raise ValueError(f"Cannot read --over={text} ({error}). See --help.") from None
        over.setdefault(name, []).extend(parsed)
    return over


def folder(name: str | None, given: Json, over: dict[str, list[Any]], data_dir: str | None) -> Path:
    """Where a run is stored by default: named by its preset and by how it departs from it.

    Args:
        given: The settings that have flags.
    """
    recipe = preset(name, **given)
    base = preset(name) if name else preset(dataset=recipe.dataset)
    others = tuple(sorted(set(over) - {"widths"}))

    def named(recipe: Recipe, base: Recipe) -> Path:
        changes = {k: v for k, v in recipe.settings().items() if v != getattr(base, k)}
        changes = {k: v for k, v in changes.items() if k != "widths"}
        stem = name or Path(recipe.dataset.replace(":", "-")).stem
        return flags.default_folder(stem, changes | ({"over": others} if others else {}))

    path, in_format_1 = named(recipe, base), named(*_as_in_format_1(base, given))
    if has_manifest(in_format_1) and read_manifest(in_format_1).began_in_format_1:
        path = in_format_1
    if not has_manifest(path):
        return path
    manifest = read_manifest(path)
    if Path(recipe.dataset).suffix or Path(manifest.recipe["dataset"] or "").suffix:
        from bvdjax.sweeps.study import dataset_of  # other data may have the same stem

        first_point = recipe.replace(**{axis: values[0] for axis, values in over.items() if values})
        digest = dataset_of(first_point, data_dir).digest
        if digest not in manifest.digests.values():
            return path.with_name(f"{path.name}-{digest[:8]}")
    return path


def _as_in_format_1(base: Recipe, given: Json) -> tuple[Recipe, Recipe]:
    """The recipe and its base as they were when format 1 named a folder after their differences."""
    rate = base.replace(loss=given.get("loss")).learning_rate  # only a loss unset a preset's rate
    base = base.replace(sampling=base.sampling or "subsample").settled()
    subsample = {"subsample": None} if given.get("sampling") == "halves" else {}  # which is new
    return dataclasses.replace(base, **{"learning_rate": rate, **subsample, **given}), base


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, __doc__, Options, Recipe, epilogue=_presets())
    options = Options(**{k: given.pop(k) for k in vars(Options()) if k in given})
    over = parse_axes(options.over or ())
    if options.distributed:
        bvdjax.join_hosts()
    run = bvdjax.sweep(
        options.preset,
        over=over,
        out=options.out or folder(options.preset, given, over, options.data_dir),
        data_dir=options.data_dir,
        keep_weights=options.keep_weights,
        checkpoint_dir=options.checkpoint_dir,
        save_every=options.save_every,
        **given,
    )

    from bvdjax.training import hosts

    if hosts.is_leader():
        draw([run])
