import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import bvdjax


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy"])
def test_ordered_split(rng, loss):
    z, y = rng.normal(size=(3, 4, 5, 2)), np.eye(2)[rng.integers(2, size=5)]

    def d(a, b):
        if loss == "squared_error":
            return ((a - b) ** 2).sum(-1).mean()
        a, b = log_softmax(a, -1), log_softmax(b, -1)
        return (np.exp(a) * (a - b)).sum(-1).mean()

    split = bvdjax.split_by_source(z, y, loss=loss, sources=["data", "init"])
    inner = z.mean(1, keepdims=True)
    expected = {"data": d(inner.mean(0), inner), "init": d(inner, z)}
    assert split.variances == pytest.approx(expected)
    assert split.risk == pytest.approx(split.bias + sum(expected.values()))


def test_symmetric_split_matches_products_of_pairs_of_cells(rng):
    grid, names = (2, 3, 4), "abc"
    z, y = rng.normal(size=(*grid, 5)) + rng.normal(size=(2, 1, 4, 5)), rng.normal(size=5)
    products = {}  # by the sources that two cells share
    for one, other in itertools.product(np.ndindex(grid), repeat=2):
        shared = frozenset(n for n, i, j in zip(names, one, other) if i == j)
        products.setdefault(shared, []).append(np.mean((z[one] - y) * (z[other] - y)))

    split = bvdjax.split_by_source(z, y, loss="squared_error", sources=names, symmetric=True)
    assert len(split.variances) == 7
    assert split.bias == pytest.approx(np.mean(products[frozenset()]))
    for key, variance in split.variances.items():
        subset = set(key.split("*"))
        parts = [(-1) ** len(subset - s) * np.mean(v) for s, v in products.items() if s <= subset]
        assert variance == pytest.approx(sum(parts))


def test_splits_that_do_not_hold_are_refused(rng):
    z, y = rng.normal(size=(2, 2, 5, 3)), np.zeros(5, int)
    with pytest.raises(ValueError, match="needs squared_error"):
        bvdjax.split_by_source(z, y, loss="cross_entropy", sources="ab", symmetric=True)
    with pytest.raises(ValueError, match="two seeds"):
        bvdjax.split_by_source(z[:1], y, loss="cross_entropy", sources="ab")
