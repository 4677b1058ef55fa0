"""The paper's four datasets, and scikit-learn's digits."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bvdjax.data import archives, prepare, tables
from bvdjax.data.dataset import Dataset


def digits() -> Dataset:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    train, test = prepare.split(len(x), 1200, len(x) - 1200)
    images = x.reshape(-1, 8, 8, 1)
    xs = prepare.standardise(images[train], images[test])
    return _images("digits", xs, [y[train], y[test]], "standardised, all pixels together")


def mnist(name: str, data_dir: Path | None) -> Dataset:
    """MNIST or Fashion-MNIST, from IDX files: a header of 16 or 8 bytes, then a byte per value."""
    parts = [np.frombuffer(part, np.uint8) for part in archives.read(name, data_dir)]
    xs = [part[16:].reshape(-1, 28, 28, 1) / np.float32(255) for part in parts[::2]]
    return _images(name, xs, [part[8:] for part in parts[1::2]], "pixels / 255")


def mnist1d() -> Dataset:
    """Greydanus and Kobak's signals, with their split, from their own seeded generator."""
    from mnist1d.data import make_dataset

    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        signals = make_dataset()  # reseeds both global generators
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    xs = [signals[key][..., None].astype(np.float32) for key in ("x", "x_test")]
    return _images("mnist1d", xs, [signals["y"], signals["y_test"]], "standardised by its authors")


def cifar10(data_dir: Path | None) -> Dataset:
    """CIFAR-10, from records of a label byte and three planes of 32 x 32 bytes."""
    *train, test = archives.read("cifar10", data_dir)
    records = [np.frombuffer(part, np.uint8).reshape(-1, 3073) for part in (b"".join(train), test)]
    pixels = (r[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) for r in records)
    xs = prepare.standardise(*pixels)
    return _images("cifar10", xs, [r[:, 0] for r in records], "standardised per channel")


def california_housing(data_dir: Path | None, target: str | None, loss: str | None) -> Dataset:
    name = "california_housing"
    text = archives.read(name, data_dir)[0].decode()
    return tables.from_csv(text, name, archives.URLS[name], target or "median_house_value", loss)


def _images(name: str, xs: Sequence[np.ndarray], ys: list[np.ndarray], scaling: str) -> Dataset:
    y_train, y_test = (y.astype(np.int32) for y in ys)
    notes = (f"loss: cross_entropy, since {name} has 10 classes", f"x: {scaling}")
    source = archives.URLS.get(name, "mnist1d" if name == "mnist1d" else "scikit-learn")
    return Dataset(xs[0], y_train, xs[1], y_test, "cross_entropy", name, source, notes)
