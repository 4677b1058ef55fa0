"""From a file's raw arrays to a `Dataset` that a default recipe can train on."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from bvdjax.data import prepare, targets
from bvdjax.data.dataset import Dataset

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def from_npz(path: Path, loss: str | None) -> Dataset:
    remedy = f"Write it again with numpy.savez, holding {', '.join(_KEYS)} as numbers or strings."
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as npz:
            keys = {key.lower(): key for key in npz}
            arrays = [npz[keys[key]] for key in _KEYS]
    except KeyError as error:
        raise ValueError(f"{path} has no {error} among {list(keys.values())}. {remedy}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not plain arrays ({error}). {remedy}") from None
    return from_arrays(arrays, path.stem, path.name, loss)


def from_arrays(arrays: list[np.ndarray], name: str, source: str, loss: str | None) -> Dataset:
    """Scale the inputs and encode the targets. `arrays` is x_train, y_train, x_test, y_test."""
    ys = [y[:, 0] if y.shape[1:] == (1,) else y for y in arrays[1::2]]
    text = all(y.dtype.kind in "SU" for y in ys)
    ys = [np.strings.decode(y, "utf-8") if text and y.dtype.kind == "S" else y for y in ys]
    checkable = [np.zeros(y.shape) if text else y for y in ys]
    raw = Dataset(arrays[0], checkable[0], arrays[2], checkable[1], name=name, source=source)
    if ys[0].ndim > 2 or raw.x_train.ndim > 4:
        raise ValueError(
            f"{source} has inputs {raw.x_train.shape} and targets {ys[0].shape}, but may have at "
            "most four axes and two. For other shapes, build a bvdjax.Dataset in Python."
        )
    (y_train, y_test), loss, notes = targets.encode("y", ys[0], ys[1], loss)
    (x_train, x_test), note = _scale(raw.x_train, raw.x_test)
    return replace(
        raw,
        x_train=x_train,
        y_train=y_train,
        x_test=x_test,
        y_test=y_test,
        loss=loss,
        notes=(*notes, f"x: {note}"),
    )


def _scale(train: np.ndarray, test: np.ndarray) -> tuple[prepare.Pair, str]:
    if train.ndim > 2:
        a, b = (x[..., None] if x.ndim == 3 else x for x in (train, test))
        if a.shape[1] in (1, 3) and a.shape[3] > 4 and train.ndim == 4:
            a, b = (np.moveaxis(x, 1, -1) for x in (a, b))
        note = f"images of (height, width, channels) = {a.shape[1:]}, standardised per channel"
        return prepare.standardise(a, b), note
    a, b = (x.reshape(len(x), -1) for x in (train, test))
    # Scaling pixels one by one would blow up those that are nearly always blank.
    if a.min() == 0 and a.max() in (1, 255):
        a, b = prepare.standardise(a[..., None], b[..., None])
        return (a[..., 0], b[..., 0]), "columns that share one range, standardised together"
    return prepare.standardise(a, b), "each column standardised"
