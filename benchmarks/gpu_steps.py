"""Commands that run one after another within a time budget, and remember how far they got."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LONGEST = 510  # seconds that one command may run before it is told to stop
GRACE = 45  # seconds that it then has to save its work


@dataclasses.dataclass(frozen=True)
class Step:
    """One command.

    Attributes:
        name: Identifies it in the journal, and names its log.
        arguments: What follows `python`.
        needs: The seconds that must be left for it to be worth starting.
        resumable: Whether it goes on from where it was stopped.
    """

    name: str
    arguments: list[str]
    needs: float = 30
    resumable: bool = False


class Paused(Exception):
    """This call has had its time, and the next one goes on."""


class Journal:
    """Runs steps in `folder`, and keeps their logs, statuses and times there.

    Args:
        folder: Also the steps' working directory.
        budget: Seconds for all steps, over all calls.
        pause_after: Seconds for this call.
        retry: Whether to run again the steps that failed in an earlier call.
    """

    def __init__(self, folder: Path, budget: float, pause_after: float, retry: bool) -> None:
        self.folder, self.budget = folder, budget
        self._pause_at, self._started_any = time.monotonic() + pause_after, False
        self._settled = {"done"} if retry else {"done", "failed"}
        self._file = folder / "journal.json"
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        stored = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.statuses: dict[str, str] = stored.get("statuses", {})
        self.seconds: dict[str, float] = stored.get("seconds", {})

    @property
    def spent(self) -> float:
        """Seconds of the budget that are gone."""
        return sum(self.seconds.values())

    def run(self, step: Step, until: float) -> None:
        """Run a step, unless it has ended already or `until` seconds of the budget are too few."""
        if self.statuses.get(step.name) in self._settled:
            return
        self.statuses[step.name] = "unfinished"
        while self.statuses[step.name] == "unfinished" and self.spent + step.needs <= until:
            in_call = self._pause_at - time.monotonic()
            if self._started_any and in_call < step.needs:
                raise Paused
            # A step that cannot resume may overrun its share, since stopping it would waste it.
            in_budget = (until if step.resumable else max(until, self.budget)) - self.spent
            limit = min(LONGEST, in_call, in_budget)
            has_whole_call = not self._started_any
            self._start(step, limit)
            if self.statuses[step.name] == "unfinished" and not step.resumable:
                if limit == in_call and not has_whole_call:
                    raise Paused
                self.statuses[step.name] = "failed"  # it would run out of time again
        self._save()
        print(f"{step.name}: {self.statuses[step.name]}", flush=True)

    def _start(self, step: Step, limit: float) -> None:
        self._started_any, began = True, time.monotonic()
        print(f"{step.name}: running, with {(self.budget - self.spent) / 60:.1f} minutes left")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        with self._log(step.name).open("a") as log:
            print("$ python", shlex.join(step.arguments), file=log, flush=True)
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            try:
                self.statuses[step.name] = "failed" if process.wait(limit) else "done"
            except subprocess.TimeoutExpired:
                print(f"Stopped after {limit:.0f} seconds.", file=log, flush=True)
            finally:
                _stop(process)
                self.seconds[step.name] = self.seconds.get(step.name, 0) + time.monotonic() - began
                self._save()

    def _log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.txt"

    def _save(self) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"statuses": self.statuses, "seconds": self.seconds}))
        draft.replace(self._file)

    def report(self) -> str:
        """Each step's status and time, and then the end of each one's output."""
        lines = [
            f"{status:12}{self.seconds.get(name, 0):6.0f} s  {name}"
            for name, status in self.statuses.items()
        ]
        for name in self.seconds:
            output = self._log(name).read_text(errors="replace")
            lines += [f"\n== {name}", *output.splitlines()[-120:]]
        return "\n".join(lines) + "\n"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # on which a sweep saves; it does nothing to a process that has ended
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
