"""From raw arrays, such as an NPZ file's, to a `Dataset` that a default recipe can train on."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bvdjax.data import prepare, targets
from bvdjax.data.dataset import Dataset
from bvdjax.data.prepare import Pair

if TYPE_CHECKING:
    from bvdjax.estimators.losses import Loss

_SMALLEST_IMAGE = 8  # pixels a side


def read_npz(path: Path, *wanted: Sequence[str]) -> list[np.ndarray]:
    """The arrays under the first of the `wanted` lists of names that the file holds in full."""
    remedy = f"Write it with numpy.savez, holding {', '.join(wanted[0])} as numbers or strings."
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as npz:
            keys = {key.lower(): key for key in npz}
            names = next((names for names in wanted if set(names) <= set(keys)), wanted[0])
            return [npz[keys[name]] for name in names]
    except KeyError as error:
        raise ValueError(f"{path} has no {error} among {list(keys.values())}. {remedy}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not plain arrays ({error}). {remedy}") from None


def from_arrays(train: Pair, test: Pair, new_test: Pair | None, loss: "Loss | None") -> Dataset:
    """Scale the inputs and encode the targets of `(x, y)` pairs.

    `new_test`, if given, replaces `test`. The classes are still those of `train` and `test`.
    """
    (x_train, y_train), (_, y_held_out) = _checked(train, test)
    encoding = targets.choose_encoding("y", y_train, y_held_out, loss)
    _, (x_test, y_test) = _checked(train, new_test or test)
    (x_train, x_test), note = _scale(x_train, x_test)
    return Dataset(
        x_train,
        encoding.apply(y_train),
        x_test,
        encoding.apply(y_test),
        encoding.loss,
        notes=(*encoding.notes, f"x: {note}"),
        target_scale=encoding.scale,
    )


def _checked(train: Pair, test: Pair) -> tuple[Pair, Pair]:
    """Both pairs, with a lone column of targets flattened and bytes decoded."""
    ys = [y[:, 0] if y.shape[1:] == (1,) else y for _, y in (train, test)]
    ys = [np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y for y in ys]
    # A Dataset checks shapes and finiteness, but takes only numbers.
    numeric = [np.zeros(y.shape) for y in ys] if all(y.dtype.kind == "U" for y in ys) else ys
    Dataset(train[0], numeric[0], test[0], numeric[1])
    if ys[0].ndim > 2 or train[0].ndim > 4:
        raise ValueError(
            f"The inputs have shape {train[0].shape} and the targets {ys[0].shape}, but may have "
            "at most four axes and two. For other shapes, build a bvdjax.Dataset in Python."
        )
    return (train[0], ys[0]), (test[0], ys[1])


def _scale(train: np.ndarray, test: np.ndarray) -> tuple[Pair, str]:
    """Standardise the inputs, pixels together and other features one by one, and say how."""
    if train.ndim <= 2:
        train, test = (x.reshape(len(x), -1) for x in (train, test))
        # Scaling pixels one by one would blow up those that are nearly always blank.
        if train.min() == 0 and train.max() in (1, 255) and _share_one_range(train):
            train, test = prepare.standardise(train[..., None], test[..., None])
            together = "columns that share one range, standardised together"
            return (train[..., 0], test[..., 0]), together
        return prepare.standardise(train, test), "each column standardised"

    if train.ndim == 3 and _are_grey_images(train):
        train, test = train[..., None], test[..., None]
    elif _channels_lead(train):
        train, test = np.moveaxis(train, 1, -1), np.moveaxis(test, 1, -1)
    if train.ndim == 3:
        note = f"sequences of (time, features) = {train.shape[1:]}, standardised per feature"
    else:
        note = f"images of (height, width, channels) = {train.shape[1:]}, standardised per channel"
    return prepare.standardise(train, test), note


def _spans(x: np.ndarray) -> np.ndarray:
    """The range of each entry of the last axis, as a share of the range of them all."""
    columns = x.reshape(-1, x.shape[-1])
    lows, highs = columns.min(0).astype(float), columns.max(0).astype(float)
    return (highs - lows) / (highs.max() - lows.min() or 1)


def _has_faint_feature(x: np.ndarray, share: float) -> bool:
    """Whether an entry of the last axis spans less than this share, and is no border of an image.

    A pixel near the border may hardly ever leave the background, which is black or white.
    """
    spans = _spans(x)
    faint = x.reshape(-1, len(spans))[:, (spans < share) & (spans > 0)]
    return bool((((faint == x.min()) | (faint == x.max())).mean(0) <= 0.5).any())


def _share_one_range(x: np.ndarray) -> bool:
    """Whether the entries of the last axis cover much the same values, as pixels do."""
    spans = _spans(x)
    if x[0].size < _SMALLEST_IMAGE**2:
        return bool(((spans >= 0.5) | (spans == 0)).all())
    return bool(np.median(spans) >= 0.25) and not _has_faint_feature(x, 0.1)


def _are_grey_images(x: np.ndarray) -> bool:
    """Whether `[example, a, b]` is images, and not sequences of features."""
    _, height, width = x.shape
    if height == width >= 2 * _SMALLEST_IMAGE:
        return not (_has_faint_feature(x, 0.01) or _has_faint_feature(x.swapaxes(1, 2), 0.01))
    is_wide = width == height or width >= max(_SMALLEST_IMAGE, height / 3)
    return is_wide and _share_one_range(x) and _share_one_range(x.swapaxes(1, 2))


def _channels_lead(x: np.ndarray) -> bool:
    """Whether images' channels, or sequences' features, are on axis 1 and not on the last."""
    first, last = x.shape[1], x.shape[-1]
    if x.ndim == 3:
        return first <= last and _share_one_range(x) and not _share_one_range(x.swapaxes(1, 2))
    # A last axis of up to 4 is the channels, and failing that a first one of 1 or 3. Otherwise two
    # axes of one length are a square's sides, or else the shorter end is the channels.
    middle = x.shape[2]
    if last <= 4:
        return False
    return first in (1, 3) or (first != middle and (middle == last or first < last))
