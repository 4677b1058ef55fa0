"""Print a stored sweep and draw its figures again. Needs neither the data nor an accelerator.

usage: bvdjax plot --run=DIR
"""

import dataclasses

import bvdjax
from bvdjax.cli import flags
from bvdjax.cli.double_descent import report
from bvdjax.training.settings import setting


@dataclasses.dataclass(frozen=True)
class Options:
    run: str = setting(".", "The run's folder.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    run = bvdjax.load_run(Options(**flags.parse(argv, __doc__, Options)).run)
    if run.kind != "double_descent":
        raise ValueError(f"This is a {run.kind} run. Its own command redraws it, given --out.")
    report(run)
