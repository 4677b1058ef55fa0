"""Print stored sweeps and draw their figures. Needs neither the data nor an accelerator.

usage: bvdjax plot --run=DIR [--run=DIR ...] [--x=parameters] [--out=DIR]
"""

import dataclasses

import bvdjax
from bvdjax.cli import flags
from bvdjax.training.settings import setting


@dataclasses.dataclass(frozen=True)
class Options:
    run: list[str] | None = setting(None, "A run's folder. Several are drawn together.")
    x: str | None = setting(None, "The column to plot against. By default the first axis.")
    out: str | None = setting(
        None,
        "Where the figures go. By default the run's folder, or for several a new one beside it.",
    )


def draw(runs: list["bvdjax.Run"], out: str | None = None, x: str | None = None) -> None:
    """Print the runs, and write their figures."""
    print(*runs, sep="\n\n")
    try:
        paths = bvdjax.plots.save_figures(runs, out, x)
    except Exception as error:
        raise ValueError(
            f"The results are safe in {runs[0].directory}, but drawing them failed: {error}"
        ) from error
    directory = paths[0].parent if paths else runs[0].directory
    what = "Results and figures" if directory == runs[0].directory else "Figures"
    print(f"{what} are in {directory}")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    options = Options(**flags.parse(argv, __doc__, Options))
    runs = [bvdjax.load_run(directory) for directory in options.run or ["."]]
    for run in runs:
        if run.kind != "double_descent":
            raise ValueError(f"{run.directory} is a {run.kind} run. Its own command redraws it.")
    draw(runs, options.out, options.x)
