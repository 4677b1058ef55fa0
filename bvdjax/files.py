"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make the folder, and explain any failure to write in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ValueError(
            f"Cannot write in {folder} ({error.strerror}). What was stored is safe: fix that and "
            "run the same command, or choose another folder."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a scratch file that replaces `path` once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
