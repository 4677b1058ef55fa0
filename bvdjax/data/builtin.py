"""The built-in sets of images and signals, each with ten classes."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bvdjax.data import archives, prepare
from bvdjax.data.dataset import Dataset
from bvdjax.data.prepare import Pair

type Splits = tuple[Pair, Pair]  # (x, y) to train on and to test on, as published


def _digits(name: str, data_dir: Path | None) -> Splits:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    train, test = prepare.split(len(x), 1200, len(x) - 1200)
    images = x.reshape(-1, 8, 8, 1)
    return (images[train], y[train]), (images[test], y[test])


def _mnist1d(name: str, data_dir: Path | None) -> Splits:
    """Greydanus and Kobak's signals, from their own seeded generator."""
    from mnist1d.data import make_dataset

    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        made = make_dataset()  # reseeds both global generators
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return (made["x"][..., None], made["y"]), (made["x_test"][..., None], made["y_test"])


def _mnist(name: str, data_dir: Path | None) -> Splits:
    """MNIST or Fashion-MNIST, from IDX files: a header of 16 or 8 bytes, then a byte per value."""
    parts = [np.frombuffer(part, np.uint8) for part in archives.read(name, data_dir)]
    train, test = ((x[16:].reshape(-1, 28, 28, 1), y[8:]) for x, y in (parts[:2], parts[2:]))
    return train, test


def _cifar10(name: str, data_dir: Path | None) -> Splits:
    """CIFAR-10, from records of a label byte and three planes of 32 x 32 bytes."""
    *batches, last = archives.read(name, data_dir)
    records = [
        np.frombuffer(part, np.uint8).reshape(-1, 3073) for part in (b"".join(batches), last)
    ]
    train, test = (
        (r[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), r[:, 0]) for r in records
    )
    return train, test


def _divide_by(divisor: int) -> Callable[[np.ndarray, np.ndarray], Pair]:
    def scale(train: np.ndarray, test: np.ndarray) -> Pair:
        return train.astype(np.float32) / divisor, test.astype(np.float32) / divisor

    return scale


# For each name: its reader, the scaling of its inputs, and a note on that.
SETS = {
    "digits": (_digits, prepare.standardise, "standardised, all pixels together"),
    "mnist1d": (_mnist1d, _divide_by(1), "standardised by its authors"),
    "mnist": (_mnist, _divide_by(255), "pixels / 255"),
    "fashion_mnist": (_mnist, _divide_by(255), "pixels / 255"),
    "cifar10": (_cifar10, prepare.standardise, "standardised per channel"),
}
_SOURCES = {"digits": "scikit-learn", "mnist1d": "the mnist1d package"}


def load(name: str, data_dir: Path | None, new_test: Pair | None) -> Dataset:
    """One of `SETS`. `new_test` is raw `(x, y)` in place of its own test set."""
    reader, scale, scaling = SETS[name]
    (x_train, y_train), test = reader(name, data_dir)
    x_test, y_test = new_test or test
    if x_test.ndim == x_train.ndim - 1:  # no channel axis
        x_test = x_test[..., None]
    Dataset(x_train, y_train, x_test, y_test)  # checks a new test set before it is scaled
    if not np.isin(y_test, range(10)).all():
        raise ValueError(f"The labels of {name} are 0 to 9. Give the test data the same.")
    x_train, x_test = scale(x_train, x_test)
    notes = (f"loss: cross_entropy, since {name} has 10 classes", f"x: {scaling}")
    source = _SOURCES.get(name) or archives.URLS[name]
    y_train, y_test = y_train.astype(np.int32), y_test.astype(np.int32)
    return Dataset(x_train, y_train, x_test, y_test, "cross_entropy", name, source, notes)
