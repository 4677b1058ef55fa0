"""Work in progress, saved often enough that a kill loses under a minute of it."""

import shutil
import threading
import time
import warnings
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bvdjax.files import atomic, writing

INTERVAL = 30.0  # seconds between saves
Trees = dict[str, Callable[[], Any]]  # by name; only called if a save falls due


class Checkpoints:
    """Named pytrees in a folder, one NPZ file each. With no folder they are kept in memory.

    Saves run beside training, since an accelerator's trials can take gigabytes.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._unsaved: Trees = {}
        self._saved_at = time.monotonic()
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def require(self, size: int) -> None:
        """Fail now, rather than hours in, if `size` bytes will not fit."""
        if self.folder is not None:
            with writing(self.folder):
                held = sum(file.stat().st_size for file in self.folder.glob("*.npz"))
            if (free := shutil.disk_usage(self.folder).free) < size - held:
                raise ValueError(
                    f"Checkpoints need {size / 1e6:.0f} MB, but {self.folder} has {free / 1e6:.0f} "
                    "MB free. Make room, or choose another folder."
                )

    def offer(self, trees: Trees) -> None:
        """Note newer values. If a save is due, begin it, and report a failure of the one before."""
        with self._lock:
            self._unsaved |= trees
            due = time.monotonic() - self._saved_at >= INTERVAL
            if not (due and self.folder):
                return
            self._saved_at, before = time.monotonic(), self._saving
        if before:
            before.result()
        self._saving = self._writer.submit(self._save)

    def flush(self) -> None:
        if self.folder:
            self._writer.submit(self._save).result()

    def discard(self) -> None:
        """Delete the folder, once nothing is writing in it."""
        self._writer.shutdown(cancel_futures=True)
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _save(self) -> None:
        with self._lock:  # all from one moment, so that a chunk's trials resume together
            trees = dict(self._unsaved)
        for name, tree in trees.items():
            path = self._path(name)
            with writing(path.parent), atomic(path) as file:
                np.savez(file, allow_pickle=False, **_named(tree()))
            with self._lock:
                if self._unsaved[name] is tree:
                    del self._unsaved[name]

    def load(self, name: str, *shapes: Any) -> Any:
        """The latest value, as whichever of `shapes` has its leaves. `None` if there is none."""
        if tree := self._unsaved.get(name):
            return tree()
        if self.folder is None or not self._path(name).exists():
            return None
        try:
            with np.load(self._path(name)) as file:
                arrays = dict(file)
            like = next(like for like in shapes if _named(like).keys() == arrays.keys())
            # NumPy stores bfloat16 as raw bytes, so the dtype comes from the template.
            leaves = [arrays[path].view(leaf.dtype) for path, leaf in _named(like).items()]
            return jax.tree.unflatten(jax.tree.structure(like), leaves)
        except (zipfile.BadZipFile, EOFError, ValueError, StopIteration):
            warnings.warn(f"{self._path(name)} is damaged, so its work is redone.", stacklevel=2)
            return None

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{name}.npz"


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
