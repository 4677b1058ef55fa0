"""Triple descent: a linear peak at N = D and a nonlinear one at N = P, in features and networks.

usage: bvdjax triple-descent [--activation=tanh] [--noise=5] [--data_dir=DIR] [--out=DIR] ...

One figure needs MNIST, and is left out if that can be neither read nor downloaded. The same
command resumes a run that was stopped, adds what is missing, or redraws a finished one.
"""

import dataclasses

from bvdjax.cli import flags
from bvdjax.cli.random_features import Options as Stored
from bvdjax.random_features.recipes import SampleSweep
from bvdjax.training.settings import setting


@dataclasses.dataclass(frozen=True)
class Options(Stored):
    data_dir: str | None = setting(None, "Read MNIST from this folder instead of downloading.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    given = flags.parse(argv, __doc__, Options, SampleSweep)
    out, data_dir = given.pop("out", None), given.pop("data_dir", None)
    recipe = SampleSweep(**given)
    changes = dict(vars(recipe).items() - vars(SampleSweep()).items())

    from bvdjax.plots.triple_descent import save_figures
    from bvdjax.random_features.studies import sweep_samples

    run = sweep_samples(recipe, out or flags.default_folder("triple_descent", changes), data_dir)
    save_figures(run)
    print(f"Results and figures are in {run.directory}")
