"""Split a neural network's risk into bias + variance - diversity.

usage: bvdjax COMMAND [--help] [FLAGS]

  double-descent    train a sweep, decompose the risk and draw the figures
  evaluate          ask a stored sweep's weights another question, without training
  plot              draw stored sweeps again, alone or together
  random-features   the variance terms of random features, in theory and simulation
  triple-descent    the two peaks of random features and of small networks
  check             test and time bvdjax on the device that is present
"""

import sys

from bvdjax import checks
from bvdjax.cli import check, double_descent, evaluate, flags, plot, random_features

COMMANDS = {
    "check": check.main,
    "double-descent": double_descent.main,
    "evaluate": evaluate.main,
    "plot": plot.main,
    "random-features": random_features.double_descent,
    "triple-descent": random_features.triple_descent,
}


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(__doc__)
        return
    checks.one_of("command", command, COMMANDS)
    COMMANDS[command](rest)
