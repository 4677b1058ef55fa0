"""Splitting a model's variance among its sources of randomness, from a crossed grid of seeds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import checks, devices, sharding
from bvdjax.estimators.arguments import Problem, make_problem, select_examples, unpadded
from bvdjax.estimators.decompose import explain_not_finite
from bvdjax.estimators.losses import Loss
from bvdjax.types import ArrayLike


@dataclasses.dataclass(frozen=True, repr=False)
class Split:
    """`risk = bias + sum(variances.values())`, for the model as a whole.

    Attributes:
        risk: The mean loss over the whole grid.
        bias: The classical bias, noise included.
        variances: The variance from each source, or from each interaction of sources.

    Example:
        >>> import bvdjax
        >>> bvdjax.split_by_source([[1.0], [3.0]], [0.0], loss="squared_error", sources=["data"])
        risk                5
        bias                4
        variance from data  1
    """

    risk: float
    bias: float
    variances: dict[str, float]

    def __repr__(self) -> str:
        rows = {"risk": self.risk, "bias": self.bias}
        rows |= {f"variance from {name}": value for name, value in self.variances.items()}
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {value:.6g}" for name, value in rows.items())


@sharding.entry_point
def split_by_source(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    loss: str | Loss,
    sources: Sequence[str],
    symmetric: bool = False,
    example_weights: ArrayLike = None,
) -> Split:
    """Split the classical variance by source, in float64.

    The ordered split averages out the last source first, so each source is charged with its
    interactions with those before it. It holds for every Bregman loss, but is biased on a small
    grid. The symmetric split (ANOVA) is unbiased and names each interaction, as in `"data*init"`.
    It holds for squared error only, and its small terms may come out negative.

    Args:
        predictions: The model's outputs, `[seed of each source..., example[, output]]`.
        targets: `[example]` or `[example, output]`, as for `decompose`.
        loss: Any loss but `zero_one`.
        sources: A name for each leading axis of `predictions`.
        symmetric: Take the symmetric split in place of the ordered one.
        example_weights: `[example]`, on any scale. An example of weight 0 may hold anything.

    Returns:
        The risk, the bias and the variance from each source.

    Example:
        >>> import bvdjax
        >>> outputs = [[[0.0], [2.0]], [[4.0], [6.0]]]  # [data, init, example]
        >>> bvdjax.split_by_source(
        ...     outputs, [3.0], loss="squared_error", sources=["data", "init"]
        ... ).variances
        {'data': 4.0, 'init': 1.0}
    """
    z, sources = checks.as_numpy("predictions", predictions), tuple(sources)
    grid = z.shape[: len(sources)]
    if not sources or len(set(sources)) < len(sources) or z.ndim - len(grid) not in (1, 2):
        raise ValueError(
            f"predictions has shape {z.shape} and sources is {sources}. Pass an axis for each "
            "distinct source, then examples, then outputs if there are several."
        )
    if min(grid) < 2:
        raise ValueError(f"The grid is {grid}. Give every source at least two seeds.")
    cells = z.reshape(math.prod(grid), 1, *z.shape[len(grid) :])
    problem, loss = make_problem(cells, targets, loss, example_weights=example_weights)
    if loss.votes or (symmetric and not loss.quadratic):
        raise ValueError(
            f"This split does not hold under {loss.name}. The symmetric split needs squared_error; "
            "the ordered one takes any loss but zero_one."
        )
    with devices.float64_on_host():
        risk, bias, parts = jax.device_get(_split(problem, loss, grid, symmetric))
    if not np.isfinite([risk, bias, *parts]).all():
        explain_not_finite(problem, loss)
    subsets = _subsets(len(grid)) if symmetric else [(axis,) for axis in range(len(grid))]
    names = ("*".join(sources[axis] for axis in subset) for subset in subsets)
    return Split(float(risk), float(bias), dict(zip(names, map(float, parts))))


def _subsets(count: int) -> list[tuple[int, ...]]:
    """Every set of sources but the empty one, smallest first."""
    return [s for size in range(count) for s in itertools.combinations(range(count), size + 1)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _split(
    problem: Problem, loss: Loss, grid: tuple[int, ...], symmetric: bool
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """The risk, the bias and the variances."""
    cells = jnp.asarray(select_examples(problem.predictions, unpadded(problem.example_weights)))
    z = cells[:, 0].astype(np.float64).transpose(2, 0, 1)  # [output, cell, example]
    error = loss.error_from(jnp.asarray(problem.targets).T[:, None] - loss.origin(z[:, :1]))
    z = loss.centred(z, z[:, :1])

    def mean(table: jax.Array) -> jax.Array:
        return (table @ problem.example_weights).mean() / problem.example_weights.sum()

    risk, bias = mean(error([z])), mean(error([z.mean(1, keepdims=True)]))
    z, axes = z.reshape(len(z), *grid, -1), range(len(grid))

    def averaged(over: Sequence[int]) -> jax.Array:
        return z.mean([axis + 1 for axis in over], keepdims=True)

    if not symmetric:
        levels = [averaged(axes[axis:]) for axis in range(len(grid) + 1)]
        steps = itertools.pairwise(levels)
        return risk, bias, [mean(loss.divergence_from(coarse)([fine])) for coarse, fine in steps]

    # A subset's mean square estimates its own variance plus a known share of each larger one's.
    variances: dict[tuple[int, ...], jax.Array] = {}
    for subset in reversed(_subsets(len(grid))):
        effect = averaged([axis for axis in axes if axis not in subset])
        for axis in subset:
            effect = effect - effect.mean(axis + 1, keepdims=True)
        square = mean((effect**2).sum(0)) * math.prod(grid[a] / (grid[a] - 1) for a in subset)
        variances[subset] = square - sum(
            variance / math.prod(grid[axis] for axis in larger if axis not in subset)
            for larger, variance in variances.items()
            if set(larger) > set(subset)
        )
    bias -= sum(v / math.prod(grid[axis] for axis in subset) for subset, v in variances.items())
    return risk, bias, [variances[subset] for subset in _subsets(len(grid))]
