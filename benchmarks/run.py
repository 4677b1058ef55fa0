"""Time bvdjax beside its baselines, on whatever device is present.

usage: python -m benchmarks.run [--suites=training,estimators,rest] [--presets=NAME] [--widths=8,64]

Each suite is a module of this folder with a function `run`, and its docstring says what it needs.
"""

import dataclasses
import importlib
import inspect
import os
from pathlib import Path

from bvdjax import checks
from bvdjax.cli import flags

# Found by reading, because importing a suite may need PyTorch or set up the device.
SUITES = tuple(
    path.stem
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if any(line.startswith("def run(") for line in path.read_text("utf-8").splitlines())
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags. Each but the first goes to the suites that have an argument of its name."""

    suites: tuple[str, ...] = flags.setting(
        ("training", "estimators", "rest"), f"Some of: {', '.join(SUITES)}."
    )
    presets: tuple[str, ...] = flags.setting((), "For the suites that run presets.")
    widths: tuple[int, ...] = flags.setting((), "For the suites that run presets.")
    trials: int | None = flags.setting(None, "For precision.")
    epochs: int | None = flags.setting(None, "For precision.")
    full: bool = flags.setting(False, "Add the large cases, where a suite has some.")
    data_dir: str | None = flags.setting(None, "The real datasets. Also times their loading.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    """Run the suites that `argv` asks for."""
    given = flags.parse(argv, __doc__, Options)
    options = Options(**given)
    for suite in options.suites:
        checks.one_of("suite", suite, SUITES)
    # PyTorch, and the commands that a suite starts, share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from bvdjax.check.report import machine

    print(*machine(), sep="\n")
    # The overhead's commands come first, while the device's memory is still free.
    for suite in sorted(options.suites, key=lambda suite: suite != "overhead"):
        run = importlib.import_module(f"benchmarks.{suite}").run
        wanted = [
            name
            for name, parameter in inspect.signature(run).parameters.items()
            if name in given or parameter.default is parameter.empty
        ]
        run(**{name: getattr(options, name) for name in wanted})


if __name__ == "__main__":
    main()
