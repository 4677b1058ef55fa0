"""Progress on standard error: a bar for a person who is watching, and whole lines in a log."""

import sys
import time
from types import TracebackType
from typing import Self

from tqdm import tqdm

DELAY = 2.0  # seconds before a bar appears, so that quick work shows none
LOG_EVERY = 60.0  # seconds between lines when the output is piped


def _is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def counted(number: int | str, noun: str) -> str:
    """A number with its noun, such as `1 trial` or `3 trials`."""
    return f"{number} {noun}" if str(number) == "1" else f"{number} {noun}s"


def say(line: str) -> None:
    """Print a line without breaking any bar."""
    tqdm.write(line, sys.stderr)


class Bar:
    """A context in which `total` units of work get done.

    Attributes:
        label: What is being worked on. It may be changed on the way.
    """

    def __init__(self, total: float | None, label: str, show: bool = True) -> None:
        self.total, self.label, self._done = total, label, 0.0
        self._began = self._logged = time.monotonic()
        self._logs = show and not _is_watched()
        known = "{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
        self._bar = tqdm(
            total=total,
            disable=not (show and _is_watched()),
            bar_format=known if total else "{desc} {n:.0f} done, {elapsed} spent",
            mininterval=0.5,
            miniters=0,
            smoothing=0.05,
            delay=DELAY,
            leave=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._bar.close()

    def skip(self, work: float) -> None:
        """Take out work that was done earlier or elsewhere, and so says nothing about the speed."""
        if self.total is not None:
            self.total = self._bar.total = max(self.total - work, self._done)

    def advance(self, work: float) -> None:
        if self.total is not None:
            work = min(work, self.total - self._done)
        self._done += work
        self._bar.set_description_str(self.label, refresh=False)
        self._bar.update(work)
        if self._logs and time.monotonic() - self._logged >= LOG_EVERY:
            self._logged = time.monotonic()
            done = f"{self._done / self.total:.0%}" if self.total else f"{self._done:.0f}"
            spent = tqdm.format_interval(self._logged - self._began)
            say(f"{self.label}: {done} done after {spent}")
