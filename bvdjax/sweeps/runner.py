"""Working through a run's points, beside any other jobs that share its folder."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import filelock

from bvdjax.sweeps.folder import RunFolder
from bvdjax.sweeps.points import Point
from bvdjax.training import hosts


def work_through(
    folder: RunFolder,
    table: str,
    points: Sequence[Point],
    work: Callable[[Point], None],
    *,
    say: Callable[[str], None],
    threads: int = 1,
) -> None:
    """Return once every point has its rows in the table.

    Args:
        work: Computes a point and stores its rows. Only the job that locks the point calls it.
        say: Hears when this job is left waiting for another.
        threads: Points in work at once.
    """

    def claim(point: Point, wait: bool, held: ExitStack) -> str:
        try:
            held.enter_context(folder.locked(f"{table}-{point.name}", wait))
        except filelock.Timeout:
            return "taken"
        return "finished" if folder.finished(table, [point]) else "mine"

    def attempt(point: Point, wait: bool = False) -> str:
        with ExitStack() as held:
            status = hosts.by_leader(functools.partial(claim, point, wait, held))
            if status == "mine":
                work(point)
        return status

    if threads == 1:  # in this thread, which Ctrl-C reaches
        statuses = [attempt(point) for point in points]
    else:
        with ThreadPoolExecutor(threads) as pool:
            statuses = list(pool.map(attempt, points))
    for point, status in zip(points, statuses):
        if status == "taken":
            say(f"Another process has {point}; this one waits for it.")
            attempt(point, wait=True)
