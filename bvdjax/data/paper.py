"""The paper's four datasets, and scikit-learn's digits."""

import io
from pathlib import Path

import numpy as np

from bvdjax.data import archives, prepare
from bvdjax.data.dataset import Dataset


def digits() -> Dataset:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    train, test = prepare.split(len(x), 1200, len(x) - 1200)
    a, b = (z.reshape(-1, 8, 8, 1) for z in prepare.standardise(x[train], x[test]))
    y = y.astype(np.int32)
    return Dataset(a, y[train], b, y[test], "cross_entropy", "digits", "scikit-learn")


def mnist(name: str, data_dir: Path | None) -> Dataset:
    parts = archives.read(name, data_dir)
    x = [
        np.frombuffer(p, np.uint8, offset=16).reshape(-1, 28, 28, 1) / np.float32(255)
        for p in parts[::2]
    ]
    y = [np.frombuffer(p, np.uint8, offset=8).astype(np.int32) for p in parts[1::2]]
    return Dataset(x[0], y[0], x[1], y[1], "cross_entropy", name, archives.URLS[name])


def cifar10(data_dir: Path | None) -> Dataset:
    *train, test = archives.read("cifar10", data_dir)
    records = [np.frombuffer(p, np.uint8).reshape(-1, 3073) for p in (b"".join(train), test)]
    x = prepare.standardise(
        *(r[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) for r in records)
    )
    y = [r[:, 0].astype(np.int32) for r in records]
    return Dataset(x[0], y[0], x[1], y[1], "cross_entropy", "cifar10", archives.URLS["cifar10"])


def california_housing(data_dir: Path | None) -> Dataset:
    import pandas as pd

    name = "california_housing"
    table = pd.read_csv(io.BytesIO(archives.read(name, data_dir)[0]))
    train, test = prepare.split(len(table), len(table) * 6 // 10, len(table) * 3 // 10)
    y = table.pop("median_house_value").to_numpy()
    hot = pd.get_dummies(table.pop("ocean_proximity")).to_numpy(np.float32)
    a, b = prepare.standardise(table.to_numpy()[train], table.to_numpy()[test])
    c, d = prepare.standardise(y[train], y[test])
    return Dataset(
        np.hstack([a, hot[train]]),
        c,
        np.hstack([b, hot[test]]),
        d,
        "squared_error",
        name,
        archives.URLS[name],
    )
