"""Double descent of random features: the variance terms through the peak, and what removes it.

usage: bvdjax random-features [--activation=relu] [--noise=1] [--ridge=1e-4] [--out=DIR] ...

Lines are the exact high-dimensional limit and points are simulations. The same command resumes
a run that was stopped, or redraws a finished one.
"""

import dataclasses

from bvdjax.cli import flags
from bvdjax.random_features.recipes import WidthSweep
from bvdjax.training.settings import setting


@dataclasses.dataclass(frozen=True)
class Options:
    out: str | None = setting(None, "The run's folder. By default under runs/, named by the flags.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, __doc__, Options, WidthSweep)
    out = given.pop("out", None)
    recipe = WidthSweep(**given)
    changes = dict(vars(recipe).items() - vars(WidthSweep()).items())

    from bvdjax.plots.random_features import save_figures
    from bvdjax.random_features.studies import sweep_widths

    run = sweep_widths(recipe, out or flags.default_folder("random_features", changes))
    save_figures(run)
    print(f"Results and figures are in {run.directory}")
