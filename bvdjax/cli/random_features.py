"""The two commands on random features."""

import dataclasses
from pathlib import Path
from typing import Any

from bvdjax.cli import flags
from bvdjax.random_features.recipes import SampleSweep, WidthSweep
from bvdjax.training.settings import setting

DOUBLE = """
Double descent of random features: the variance terms through the peak, and what removes it.

usage: bvdjax random-features [--activation=relu] [--noise=1] [--ridge=1e-4] [--out=DIR] ...

Lines are the exact high-dimensional limit and points are simulations. The same command resumes
a run that was stopped, or redraws a finished one.
"""
TRIPLE = """
Triple descent: a linear peak at N = D and a nonlinear one at N = P, in features and networks.

usage: bvdjax triple-descent [--activation=tanh] [--noise=5] [--data_dir=DIR] [--out=DIR] ...

One figure needs MNIST, and is left out if that can be neither read nor downloaded. The same
command resumes a run that was stopped, adds what is missing, or redraws a finished one.
"""


@dataclasses.dataclass(frozen=True)
class Options:
    out: str | None = setting(None, "The run's folder. By default under runs/, named by the flags.")


@dataclasses.dataclass(frozen=True)
class MnistOptions(Options):
    data_dir: str | None = setting(None, "Read MNIST from this folder instead of downloading.")


def _recipe_and_folder[Sweep: (WidthSweep, SampleSweep)](
    name: str, kind: type[Sweep], given: dict[str, Any]
) -> tuple[Sweep, Path]:
    out, recipe = given.pop("out", None), kind(**given)
    changes = dict(vars(recipe).items() - vars(kind()).items())
    return recipe, Path(out or flags.default_folder(name, changes))


@flags.plain_errors()
def double_descent(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, DOUBLE, Options, WidthSweep)
    recipe, out = _recipe_and_folder("random_features", WidthSweep, given)

    from bvdjax.plots.random_features import save_figures
    from bvdjax.random_features.studies import sweep_widths

    save_figures(sweep_widths(recipe, out))
    print(f"Results and figures are in {out}")


@flags.plain_errors()
def triple_descent(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, TRIPLE, MnistOptions, SampleSweep)
    data_dir = given.pop("data_dir", None)
    recipe, out = _recipe_and_folder("triple_descent", SampleSweep, given)

    from bvdjax.plots.triple_descent import save_figures
    from bvdjax.random_features.studies import sweep_samples

    save_figures(sweep_samples(recipe, out, data_dir))
    print(f"Results and figures are in {out}")
