"""Test and time bvdjax on the device that is present, in about a minute.

usage: bvdjax check [--nospeeds]

Training, the estimator and, on Hopper, the fused kernel are compared with values from plain NumPy.
The exit status is 1 if anything fails. Attach the output to a bug report.
"""

import dataclasses

from bvdjax.cli import flags


@dataclasses.dataclass(frozen=True)
class Options:
    speeds: bool = flags.setting(True, "Also time training and the estimator; --nospeeds skips it.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    """Run the command with the flags in `argv`."""
    options = Options(**flags.parse(argv, __doc__, Options))
    from bvdjax.check import report  # after --help, which should not wait for JAX

    try:
        machine = report.machine()
    except RuntimeError as error:
        raise ValueError(f"JAX cannot start. {error}") from error
    print(*machine, "", sep="\n", flush=True)
    if failures := report.run(report.checks(timed=options.speeds)):
        print(f"\n{failures} failed. Please report this, with all of the output above.")
        raise SystemExit(1)
    print("\nAll checks passed.")
