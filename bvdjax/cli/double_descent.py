"""Train many trials at each width, split their risk into bias + variance - diversity, and plot it.

usage: bvdjax double-descent [--preset=NAME] [--dataset=NAME] [--widths=8,64] [--trials=N] ...

With no flags it runs digits. --dataset alone picks the preset of that name. Any other flag
overrides one field of the preset. The same command resumes a run that was stopped.
"""

import dataclasses
from pathlib import Path

import bvdjax
from bvdjax.cli import flags
from bvdjax.sweeps.recipe import PRESETS, Recipe, preset
from bvdjax.training.settings import duration, setting

CPU_RATE = 1e11  # operations a second that two cores sustain in training


@dataclasses.dataclass(frozen=True)
class Options:
    preset: str | None = setting(None, "One of the presets below.")
    data_dir: str | None = setting(None, "Read datasets from this folder instead of downloading.")
    out: str | None = setting(None, "The run's folder. By default under runs/, named by the flags.")
    distributed: bool = setting(False, "Join the other hosts of a Slurm, MPI or TPU pod job.")


def _presets() -> str:
    lines = ["Presets, with their floating-point operations and rough time on two CPU cores:"]
    for name, (_, about, operations) in PRESETS.items():
        lines.append(f"  {name:28} {operations:.1e} {duration(operations / CPU_RATE):>11}  {about}")
    return "\n".join(lines)


def folder(name: str | None, recipe: Recipe) -> Path:
    """Where a recipe is stored by default: named by its preset and by how it departs from it."""
    base = preset(name) if name else preset(dataset=recipe.dataset)
    changes = {k: v for k, v in vars(recipe).items() if v != getattr(base, k) and k != "widths"}
    return flags.default_folder(name or Path(recipe.dataset.replace(":", "-")).stem, changes)


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, __doc__, Options, Recipe, epilogue=_presets())
    options = Options(**{k: given.pop(k) for k in vars(Options()) if k in given})
    recipe = preset(options.preset, **given)

    import jax

    if options.distributed:
        jax.distributed.initialize()
    out = options.out or folder(options.preset, recipe)
    run = bvdjax.sweep(recipe, out=out, data_dir=options.data_dir, name=options.preset)
    if jax.process_index() == 0:
        report(run)


def report(run: "bvdjax.Run") -> None:
    print(run)
    try:
        bvdjax.plots.save_figures(run)
    except Exception as error:
        raise ValueError(
            f"The results are safe in {run.directory}, but drawing them failed ({error}). Run the "
            "same command to draw them again."
        ) from error
    print(f"Results and figures are in {run.directory}")
