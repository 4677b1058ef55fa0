"""Time bvdjax beside its baselines, on whatever device is present. Training needs PyTorch.

usage: python -m benchmarks.run [--suites=training,estimators,rest] [--presets=NAME] [--widths=8,64]
"""

import dataclasses
import os

from bvdjax import checks
from bvdjax.cli import flags

SUITES = ("training", "estimators", "rest", "overhead", "precision")


@dataclasses.dataclass(frozen=True)
class Options:
    suites: tuple[str, ...] = flags.setting(SUITES[:3], f"Some of: {', '.join(SUITES)}.")
    presets: tuple[str, ...] = flags.setting((), "For training, overhead and precision.")
    widths: tuple[int, ...] = flags.setting((), "For training and precision.")
    data_dir: str | None = flags.setting(None, "The real datasets. Also times their loading.")


@flags.plain_errors()
def main() -> None:
    options = Options(**flags.parse(None, __doc__, Options))
    for suite in options.suites:
        checks.one_of("suite", suite, SUITES)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    from benchmarks import estimators, overhead, precision, rest
    from bvdjax import devices
    from bvdjax.sweeps.store import environment

    print(environment(devices.describe()))
    if "overhead" in options.suites:  # first, while its commands can have the device to themselves
        overhead.run(options.presets, options.data_dir)
    if "estimators" in options.suites:
        estimators.run()
    if "rest" in options.suites:
        rest.run(options.data_dir)
    if "precision" in options.suites:
        precision.run(options.presets, options.widths, options.data_dir)
    if "training" in options.suites:
        from benchmarks import training

        training.run(options.presets, options.widths)


if __name__ == "__main__":
    main()
