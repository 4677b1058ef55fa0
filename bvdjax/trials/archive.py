"""One NPZ file of arrays and a JSON description. Nothing in it is pickled."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bvdjax.files import atomic, writing

FORMAT = 2


class Archive(NamedTuple):
    """The contents of one file: JSON, and arrays by name."""

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def section(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays named `prefix/...`, by the rest of their names."""
        return {
            name.removeprefix(f"{prefix}/"): array
            for name, array in self.arrays.items()
            if name.startswith(f"{prefix}/")
        }


def write(path: Path, archive: Archive) -> None:
    """Write the file. A broadcast axis, such as the trials of a frozen weight, is stored once."""
    layouts = {name: (a.dtype.name, a.shape) for name, a in archive.arrays.items()}
    description = {"format": FORMAT, **archive.description, "layouts": layouts}
    contents: dict[str, Any] = {
        name: array[tuple(slice(None if stride else 1) for stride in array.strides)]
        for name, array in archive.arrays.items()
    }
    with writing(path.parent), atomic(path) as file:
        np.savez(file, description=np.array(json.dumps(description)), **contents)


def read(path: Path) -> Archive:
    try:
        with np.load(path) as file:
            description = json.loads(file["description"].item())
            if description["format"] <= FORMAT:
                layouts = description["layouts"].items()
                arrays = {name: _restored(file[name], *layout) for name, layout in layouts}
                return Archive(description, arrays)
    except OSError as error:
        raise ValueError(f"Cannot read {path} ({error.strerror}). Check the path.") from error
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or was not written by Trials.save. Restore it, or delete it to "
            "train those trials again."
        ) from error
    raise ValueError(f"{path} has format {description['format']}, which is newer. Upgrade bvdjax.")


def _restored(array: np.ndarray, dtype: str, shape: list[int]) -> np.ndarray:
    array = array.view(jnp.dtype(dtype))  # NumPy stores bfloat16 as raw bytes
    return array if list(array.shape) == shape else np.broadcast_to(array, shape)
