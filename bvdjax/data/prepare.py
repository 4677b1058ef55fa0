"""What the loaders share: a fixed split, and standardising on its training part."""

import numpy as np

type Pair = tuple[np.ndarray, np.ndarray]


def split(rows: int, train: int, test: int) -> Pair:
    """Row numbers of a training set and a test set, the same on every machine and in every run."""
    order = np.random.RandomState(0).permutation(rows)  # NumPy promises never to change this stream
    return order[:train], order[rows - test :]


def paper_split(rows: int) -> Pair:
    """The paper's 0.6 to train and 0.3 to test. Its 0.1 for validation goes unused."""
    if rows < 10:
        raise ValueError(f"There are only {rows} rows with a target. Give at least 10.")
    return split(rows, rows * 6 // 10, rows * 3 // 10)


def standardise(train: np.ndarray, test: np.ndarray) -> Pair:
    """Give each entry of the last axis mean 0 and variance 1 on `train`. NaN becomes the mean."""
    columns = train.reshape(-1, train.shape[-1] if train.ndim > 1 else 1)
    if train.dtype == np.uint8:
        return _standardise_bytes(columns, train, test)
    columns = columns.astype(np.float64)
    mean, spread = np.nanmean(columns, 0), np.nanstd(columns, 0)
    spread[np.nanmin(columns, 0) == np.nanmax(columns, 0)] = np.inf  # A constant becomes 0.
    train, test = (
        np.nan_to_num((x - mean) / spread).astype(np.float32, order="C") for x in (train, test)
    )
    return train, test


def _standardise_bytes(columns: np.ndarray, train: np.ndarray, test: np.ndarray) -> Pair:
    """The same from a histogram, which spares large sets of images a float64 copy."""
    levels = np.arange(256)
    shares = np.stack([np.bincount(column, minlength=256) for column in columns.T]) / len(columns)
    mean = (shares * levels).sum(1)
    spread = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    spread[spread == 0] = np.inf
    train, test = (x.astype(np.float32, order="C") for x in (train, test))
    for x in train, test:
        x -= mean.astype(np.float32)
        x /= spread.astype(np.float32)
    return train, test
