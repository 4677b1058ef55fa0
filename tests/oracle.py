"""The sums of the paper's appendix B.1 as slow loops in 60-digit arithmetic."""

import mpmath as mp
import numpy as np
import pytest

mp.mp.dps = 60


def slow(*values):
    """A test's case that runs only with the slow tests. Each new shape costs a compilation."""
    return pytest.param(*values, marks=pytest.mark.slow)


def _prediction(z, loss):
    """From natural coordinates to values, probabilities or rates."""
    if loss == "squared_error":
        return z
    e = [mp.exp(v) for v in z]
    return e if loss == "poisson" else [v / sum(e) for v in e]


def _distance(a, b, loss):
    if loss == "squared_error":
        return sum((u - v) ** 2 for u, v in zip(a, b))
    kl = sum(u * mp.log(u / v) for u, v in zip(a, b) if u)
    return kl + sum(b) - sum(a) if loss == "poisson" else kl


def _centroid(points, weights, loss):
    """Lemmas 1 and 2: the arithmetic mean, or the (normalised) geometric mean."""
    if loss == "squared_error":
        return [mp.fdot(column, weights) for column in zip(*points)]
    return _prediction([mp.fdot(map(mp.log, column), weights) for column in zip(*points)], loss)


def per_example(z, y, loss, member_weights=None):
    """Each term for each example, from `z[trial, member, example, output]`."""
    z, y = np.asarray(z, np.float64), np.asarray(y, np.float64)
    trials, members, examples, outputs = z.shape
    if loss == "cross_entropy" and y.ndim == 1:
        y = np.eye(outputs)[y.astype(int)]
    w = [mp.mpf(float(v)) for v in (np.ones(members) if member_weights is None else member_weights)]
    w, even = [v / sum(w) for v in w], [mp.mpf(1) / trials] * trials
    pairs = [(t, m) for t in range(trials) for m in range(members)]
    rows = []
    for n in range(examples):
        target = [mp.mpf(v) for v in y[n].reshape(-1)]
        q = [[_prediction([mp.mpf(v) for v in one[n]], loss) for one in trial] for trial in z]
        combiner = [_centroid(trial, w, loss) for trial in q]
        centroid = [_centroid(member, even, loss) for member in zip(*q)]
        centre = _centroid(combiner, even, loss)

        def d(a, b):
            return _distance(a, b, loss)

        rows.append(
            {
                "risk": sum(d(target, e) for e in combiner) / trials,
                "bias": sum(v * d(target, c) for v, c in zip(w, centroid)),
                "variance": sum(w[m] * d(centroid[m], q[t][m]) for t, m in pairs) / trials,
                "diversity": sum(w[m] * d(combiner[t], q[t][m]) for t, m in pairs) / trials,
                "ensemble_bias": d(target, centre),
                "ensemble_variance": sum(d(centre, e) for e in combiner) / trials,
                "disparity": sum(v * d(centre, c) for v, c in zip(w, centroid)),
            }
        )
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


def assert_terms(result, z, y, loss, rtol=1e-9, **options):
    for name, values in per_example(z, y, loss, **options).items():
        np.testing.assert_allclose(getattr(result, name), values.mean(), rtol, 1e-50, err_msg=name)
