"""Work in progress, saved often enough that a kill loses little of it."""

import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from bvdjax import checks
from bvdjax.files import atomic, writing
from bvdjax.types import PyTree

# A function that fetches a value, and is only called if a save falls due. None deletes the value.
type Fetch = Callable[[], PyTree] | None


class Checkpoints:
    """Named pytrees in a folder, one NPZ file each.

    Saves run beside training, which never waits for one: slow storage only makes them rarer.

    Args:
        folder: Where to save. With `None` the values are only kept in memory.
        interval: Seconds from the end of one save to the start of the next.
    """

    def __init__(self, folder: Path | None = None, interval: float = 30) -> None:
        self.folder, self.interval = folder, interval
        self._unsaved: dict[str, Fetch] = {}
        self._saved_at = time.monotonic()
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def require(self, size: int) -> None:
        """Fail now, rather than hours in, if `size` bytes will not fit."""
        if self.folder is None:
            return
        with writing(self.folder):
            held = sum(file.stat().st_size for file in self.folder.glob("*.npz"))
        if (free := shutil.disk_usage(self.folder).free) < size - held:
            raise ValueError(
                f"Checkpoints need {size / 1e6:.0f} MB, but {self.folder} has {free / 1e6:.0f} "
                "MB free. Make room, or choose another folder."
            )

    def offer(self, values: Mapping[str, Fetch]) -> None:
        """Note newer values, and begin a save if one is due. Raises if the last save failed."""
        with self._lock:
            self._unsaved |= values
            if self._saving is not None:
                if not self._saving.done():
                    return
                finished, self._saving = self._saving, None
                finished.result()
            if self.folder and time.monotonic() - self._saved_at >= self.interval:
                self._saving = self._writer.submit(self._save)

    def flush(self) -> None:
        """Save everything that was offered, and wait until it is on the disk."""
        if self.folder:
            self._writer.submit(self._save).result()

    def discard(self) -> None:
        """Delete the folder, once nothing is writing in it."""
        self._writer.shutdown(cancel_futures=True)
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def load(self, name: str, *templates: PyTree) -> PyTree:
        """The latest value, shaped as whichever template has its leaves, or else `None`."""
        with self._lock:
            is_unsaved, fetch = name in self._unsaved, self._unsaved.get(name)
        if is_unsaved:
            return fetch() if fetch else None
        if self.folder is None or not self._path(name).exists():
            return None
        try:
            with np.load(self._path(name)) as file:
                arrays = dict(file)
            template = next(t for t in templates if _by_path(t).keys() == arrays.keys())
            # NumPy stores bfloat16 as raw bytes, so the dtype comes from the template.
            leaves = [arrays[path].view(leaf.dtype) for path, leaf in _by_path(template).items()]
            return jax.tree.unflatten(jax.tree.structure(template), leaves)
        except (zipfile.BadZipFile, EOFError, ValueError, StopIteration):
            checks.warn(f"{self._path(name)} is damaged, so its work is redone.")
            return None

    def _save(self) -> None:
        with self._lock:  # all from one moment, so that a chunk's trials resume together
            values = dict(self._unsaved)
        for name, fetch in values.items():
            self._write(self._path(name), fetch)
            with self._lock:
                if self._unsaved[name] is fetch:
                    del self._unsaved[name]
        self._saved_at = time.monotonic()

    def _write(self, path: Path, fetch: Fetch) -> None:
        with writing(path.parent):
            if fetch is None:
                path.unlink(missing_ok=True)
            else:
                with atomic(path) as file:
                    np.savez(file, **_by_path(fetch()))

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{name}.npz"


def _by_path(tree: PyTree) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
