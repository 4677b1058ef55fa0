"""Make the most of a borrowed GPU: tests, timings, the precision check and the paper's big figures.

usage: python -m benchmarks.gpu [--minutes=30] [--data_dir=DIR] [--pause_after=9] [--tiny]

The steps come most valuable first, and none runs for ten minutes. The same command resumes. --out
gets report.txt, with every step's output, and paper/, whose files belong in figures/paper/.
Rehearse with --tiny on a CPU first. It needs pytest and PyTorch.
"""

import dataclasses
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks import gpu_sizes
from benchmarks.gpu_sizes import Size
from benchmarks.gpu_steps import ROOT, Journal, Paused, Step
from bvdjax import checks
from bvdjax.cli import flags

# The shares of the time by which the timings, and then the precision check, have to end.
TIMINGS_END, PRECISION_END = 0.45, 0.6
RESERVED = 0.05  # the share of the time that is kept for each figure's sweep
DRAWING_SECONDS = 40
TIMINGS = [  # each preset's extremes come first
    ("cifar10", (8, 512, 4096)),
    ("mnist", (5, 1000, 5000)),
    ("california_housing", (5, 100, 5000)),
    ("cifar10", (16, 32, 64)),
    ("cifar10", (128, 1024, 2048)),
    ("mnist", (10, 50, 100, 500)),
    ("california_housing", (10, 50, 500, 1000)),
]
FIGURES = {
    1: ("mnist", "cifar10"),
    3: ("mnist", "cifar10"),
    5: ("mnist_corrupt_large", "mnist"),
    9: ("fashion_mnist",),
    10: ("fashion_mnist",),
}
BVDJAX = ["-c", "from bvdjax.cli.main import main; main()"]  # works without an install
SUITE = ["-m", "benchmarks.run"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags."""

    minutes: float = flags.setting(30, "The GPU time that there is, over all calls.")
    pause_after: float = flags.setting(math.inf, "Minutes after which this call saves and ends.")
    data_dir: str | None = flags.setting(None, "Read datasets from here instead of downloading.")
    out: str | None = flags.setting(None, "For the few small results. Unset: results/ in --work.")
    work: str | None = flags.setting(
        None, "For weights and logs. Unset: runs/gpu or runs/gpu-tiny."
    )
    retry: bool = flags.setting(False, "Run again the steps that failed.")
    tiny: bool = flags.setting(False, "Rehearse every kind of step in a tiny form, as on a CPU.")

    @property
    def data(self) -> list[str]:
        """The flag that passes the datasets on to a step, which runs in another folder."""
        return [f"--data_dir={Path(self.data_dir).expanduser().resolve()}"] if self.data_dir else []


def _commas(widths: tuple[int, ...]) -> str:
    return ",".join(map(str, widths))


def _size_flags(size: Size) -> list[str]:
    return [
        f"--widths={_commas(size.widths)}",
        f"--trials={size.trials}",
        f"--epochs={size.epochs}",
    ]


def proofs() -> list[Step]:
    """What shows that the results on this GPU are right."""
    # Only the files that have such tests, since importing the others would take GPU time.
    files = [
        file for file in ROOT.glob("tests/*.py") if "pytest.mark.gpu" in file.read_text("utf-8")
    ]
    tests = ["-m", "pytest", "-q", "-m", "gpu", *map(str, sorted(files))]
    return [Step("check", [*BVDJAX, "check"]), Step("gpu-tests", tests)]


def timings(tiny: bool) -> list[Step]:
    """Training beside tuned PyTorch, whose compiling takes most of the time, and the estimator."""
    steps = []
    for name, widths in [(name, widths[:1]) for name, widths in TIMINGS[:3]] if tiny else TIMINGS:
        arguments = ["--suites=training", f"--presets={name}", f"--widths={_commas(widths)}"]
        steps.append(Step(f"time-{name}-{_commas(widths)}", [*SUITE, *arguments], needs=180))
    estimators = [*SUITE, "--suites=estimators", "--nofull" if tiny else "--full"]
    steps.insert(3, Step("time-estimators", estimators, needs=120))
    return steps


def sizing(precision_seconds: float, figure_seconds: float, tiny: bool) -> Step:
    """The step that writes plan.json, with the sizes that fit those times on this device."""
    call = f"write_plan('plan.json', {precision_seconds:.0f}, {figure_seconds:.0f}, {tiny})"
    return Step("sizes", ["-c", f"from benchmarks.gpu_sizes import write_plan; {call}"], needs=90)


def precision(size: Size, options: Options) -> Step:
    """Whether bfloat16 moves CIFAR-10's terms by less than a seed does."""
    arguments = [*SUITE, "--suites=precision", "--presets=cifar10", *_size_flags(size)]
    return Step("precision", [*arguments, *options.data], needs=60, resumable=True)


def training(name: str, size: Size, options: Options) -> Step:
    """The sweep of one preset."""
    arguments = [*BVDJAX, "double-descent", f"--preset={name}", f"--out=paper/{name}"]
    return Step(f"train-{name}", [*arguments, *_size_flags(size), *options.data], resumable=True)


def drawing(figure: int) -> Step:
    """One figure, from the widths that are finished."""
    arguments = ["-m", "experiments.paper", f"--figure={figure}", "--redraw", "--out=paper"]
    return Step(f"figure-{figure}", arguments, needs=0)


def run_steps(journal: Journal, options: Options) -> None:
    """Run what is left of the steps, each kind within its share of the time."""
    budget, end = journal.budget, journal.budget - DRAWING_SECONDS
    for step in proofs():
        journal.run(step, until=budget)
    for step in timings(options.tiny):
        journal.run(step, until=TIMINGS_END * budget)

    for_precision = (PRECISION_END - TIMINGS_END) * budget
    for_figures = 0.85 * (end - journal.spent - for_precision)  # the rest allows for misjudging
    journal.run(sizing(for_precision, for_figures, options.tiny), until=end)
    if journal.statuses["sizes"] != "done":
        return
    sizes = gpu_sizes.read_plan(journal.folder / "plan.json")
    journal.run(precision(sizes["precision"], options), until=PRECISION_END * budget)
    sweeps = [training(name, sizes[name], options) for name in gpu_sizes.PRESETS]
    for index, step in enumerate(sweeps):  # one that was misjudged must not starve the later ones
        journal.run(step, until=end - RESERVED * budget * len(sweeps[index + 1 :]))
    for step in sweeps:
        if journal.statuses[step.name] == "unfinished":
            journal.run(step, until=end)
    for figure, names in FIGURES.items():
        if all((journal.folder / "paper" / name / "results.csv").exists() for name in names):
            journal.statuses.pop(f"figure-{figure}", None)  # there may be more widths by now
            journal.run(drawing(figure), until=math.inf)


def collect(journal: Journal, out: Path) -> None:
    """Copy the small results to `out`, which may be a new folder at each call."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.txt").write_text(journal.report(), "utf-8")
    for pattern in "paper/figure_*.png", "paper/*/results.csv", "paper/*/run.json":
        for file in journal.folder.glob(pattern):
            copy = out / file.relative_to(journal.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def require_gpu() -> None:
    """Ask in another process, because JAX would keep most of the GPU's memory for this one."""
    code = "from bvdjax import devices as d; exit(d.why_gpu_is_unused() or d.on_cpu())"
    answer = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    if answer.returncode:
        raise ValueError(f"JAX has no GPU. {answer.stderr[-1000:]} To rehearse, pass --tiny.")


@flags.plain_errors()
def main(argv: list[str] | None = None) -> None:
    """Run the command with the flags in `argv`."""
    options = Options(**flags.parse(argv, __doc__, Options))
    checks.between("--minutes", options.minutes, 2)
    if options.pause_after < 2:
        raise ValueError("--pause_after leaves no time for a step. Give at least 2 minutes.")
    if not options.tiny:
        require_gpu()
    work = Path(options.work or ("runs/gpu-tiny" if options.tiny else "runs/gpu")).resolve()
    out = Path(options.out or work / "results")
    journal = Journal(work, 60 * options.minutes, 60 * options.pause_after, options.retry)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_steps(journal, options)
    except Paused:
        print("Paused. Run the same command to go on.")
    finally:
        collect(journal, out)
        print(f"The results so far are in {out}")
    if failed := [name for name, status in journal.statuses.items() if status == "failed"]:
        raise ValueError(f"These steps failed: {', '.join(failed)}. See {out / 'report.txt'}.")


if __name__ == "__main__":
    main()
