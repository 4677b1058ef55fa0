"""The folder that holds a run. Processes may share it: every write is atomic, and under a lock."""

import importlib.metadata
import json
import platform
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from bvdjax import checks
from bvdjax.files import writing
from bvdjax.sweeps import tables
from bvdjax.sweeps.formats import Json, Manifest, has_manifest, read_manifest, write_manifest
from bvdjax.sweeps.points import Cell, Point, cell, is_at, is_plain
from bvdjax.sweeps.tables import Row

LIBRARIES = ("bvdjax", "jax", "jaxlib", "flax", "optax", "numpy")


def environment(device: str) -> dict[str, str]:
    installed = (d for name in LIBRARIES for d in importlib.metadata.distributions(name=name))
    versions = {distribution.name: distribution.version for distribution in installed}
    return {"device": device, "python": platform.python_version(), **versions}


class RunFolder:
    """A run's files. Making this object touches none of them."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser()

    def manifest(self) -> Manifest | None:
        return read_manifest(self.directory) if has_manifest(self.directory) else None

    def table(self, name: str) -> Path:
        return self.directory / f"{Path(name).name}.csv"

    def weights(self, point: Point) -> Path:
        return self.directory / "weights" / f"{Path(point.name).name}.npz"

    @contextmanager
    def locked(self, name: str = "run", wait: bool = True) -> Iterator[None]:
        """Hold a lock on part of the run, which is given up even if the process is killed.

        Raises:
            filelock.Timeout: If another process has it, and `wait` is false.
        """
        lock = filelock.FileLock(self.directory / ".locks" / name)
        with writing(self.directory / ".locks"):
            _require_flock(self.directory / ".locks")
        with lock.acquire(blocking=wait):
            yield

    @contextmanager
    def opening(self, new: Manifest, device: str) -> Iterator[Manifest]:
        """The stored manifest, or else `new`, to check and extend. It is then written back."""
        # Look for these files first: a job that starts now writes the manifest before them.
        strays = [
            self.table("results"),
            self.table("history"),
            *self.directory.glob("weights/*.npz"),
        ]
        if (stray := next(filter(Path.exists, strays), None)) and not has_manifest(self.directory):
            raise ValueError(
                f"{self.directory} has a {stray.relative_to(self.directory)} of its own, but no "
                "run.json. Choose another folder with out=."
            )
        with self.locked():
            manifest = self.manifest() or new
            if manifest.kind != new.kind:
                self.refuse([f"kind is {manifest.kind!r} there and {new.kind!r} here"])
            yield manifest
            if (now := environment(device)) not in manifest.environments:
                if any(old.get("jax") != now["jax"] for old in manifest.environments):
                    checks.warn(
                        f"{self.directory} was begun under another JAX, whose random draws may "
                        "differ in their last digits. run.json lists both versions."
                    )
                manifest.environments.append(now)
            with writing(self.directory):
                write_manifest(self.directory, manifest)

    def refuse(self, reasons: Sequence[str]) -> None:
        """Raise, if there is any reason why this call is not the stored run."""
        if reasons:
            raise ValueError(
                f"{self.directory} holds a different run: {'; '.join(reasons)}. Match it, or "
                "choose another folder with out=."
            )

    def add_axis(self, manifest: Manifest, axis: str, value: object) -> None:
        """Give the stored points and rows their value on a new axis. Call it while `opening`."""
        manifest.axes.append(axis)
        for point in manifest.points:
            point["cells"][axis] = cell(value)
            if is_plain(value):
                point["values"][axis] = value
        if axis in manifest.recipe:
            manifest.recipe[axis] = None
        for name in manifest.tables:
            if rows := tables.read_rows(self.table(name)):
                with writing(self.directory):
                    tables.write_rows(
                        self.table(name), ({**r, axis: cell(value)} for r in rows), manifest.axes
                    )

    def finished(self, table: str, points: Sequence[Point]) -> list[Point]:
        """Those of the points that have rows in the table."""
        manifest, rows = read_manifest(self.directory), tables.read_rows(self.table(table))
        if rows and (missing := set(manifest.axes) - set(rows[0])):
            raise ValueError(
                f"{self.table(table)} is damaged: it lacks the column {missing.pop()}. Restore it, "
                "or delete it to redo it."
            )
        return [point for point in points if any(is_at(r, _cells(manifest, point)) for r in rows)]

    def put(
        self, table: str, point: Point, rows: Sequence[Row], measured: Collection[str] | None = None
    ) -> None:
        """Store a point's rows. Where it has as many already, their other columns are kept.

        Args:
            measured: Which columns came from `measure`. They replace all that did before.
        """
        with self.locked(), writing(self.directory):
            manifest, path = read_manifest(self.directory), self.table(table)
            cells, stored = _cells(manifest, point), tables.read_rows(path)
            before: Sequence[Row] = [row for row in stored if is_at(row, cells)]
            if len(before) != len(rows):
                before = [{}] * len(rows)
            outdated = {} if measured is None else dict.fromkeys(manifest.measured, "")
            merged: list[Row] = [row for row in stored if not is_at(row, cells)]
            merged += [{**old, **outdated, **new, **cells} for old, new in zip(before, rows)]
            empty = {c for c in outdated if all(row.get(c, "") == "" for row in merged)}
            manifest.measured = list(dict.fromkeys([*manifest.measured, *(measured or ())]))
            manifest.tables = list(dict.fromkeys([*manifest.tables, table]))
            write_manifest(self.directory, manifest)
            kept = ({c: value for c, value in row.items() if c not in empty} for row in merged)
            tables.write_rows(path, kept, manifest.axes)


def differences(old: Json, new: Json, defaults: Json | None = None) -> list[str]:
    """A phrase for each setting that differs. One that either lacks has its default there."""
    old, new = (json.loads(json.dumps(side)) for side in (old, new))
    names, defaults = list(old | new), json.loads(json.dumps(defaults or {}))
    old, new = defaults | old, defaults | new
    return [
        f"{name} is {old.get(name)!r} there and {new.get(name)!r} here"
        for name in names
        if old.get(name) != new.get(name)
    ]


def _cells(manifest: Manifest, point: Point) -> dict[str, Cell]:
    """The point's cells as the manifest has them, since another job may have added an axis."""
    return next((p["cells"] for p in manifest.points if p["name"] == point.name), point.cells)


def _require_flock(folder: Path) -> None:
    """Without flock, filelock turns to locks that outlive a killed job and block it."""
    if platform.system() == "Windows":
        return
    import fcntl

    with (folder / "probe").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
        except OSError as error:
            raise ValueError(
                f"The file system of {folder.parent} has no flock ({error.strerror}), which keeps "
                "jobs from overwriting each other. Choose a folder on another one with out=, or "
                "have it mounted with flock."
            ) from error
