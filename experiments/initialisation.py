"""What changes when trials do not share their initial weights? Digits with corrupt labels.

usage: python -m experiments.initialisation [--trials=N] [--widths=8,32] [--redraw]
"""

from experiments.conventions import conventions
from experiments.hypotheses import NOISY, SEEDS, overview
from experiments.options import Options, command

SHARED = {"share": [("init", "noise"), ("noise",)]}


@command
def main(options: Options) -> None:
    recipe = NOISY.replace(widths=(8, 16, 32, 128))
    run = options.run("initialisation", recipe, over=SHARED | SEEDS, measure=conventions)
    options.save(overview(run, seed=0), "initialisation", run)


if __name__ == "__main__":
    main()
