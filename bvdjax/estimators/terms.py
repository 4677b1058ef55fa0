"""The terms of the decomposition, and the traceable functions that return them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from bvdjax.estimators.arguments import Problem, checked
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import margins

# How many predictions to hold at once: what suits a core's cache, and what fills an accelerator.
ROOM = {"cpu": 2**14, "accelerator": 2**24}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """`risk = noise + bias + variance - diversity` (Theorem 1), and the terms around it.

    Under `zero_one` the variances, diversity and disparity are effects, which may be negative.

    Attributes:
        risk: The combiner's loss, taken from its own outputs and not from the other terms.
        bias: The members' average bias. It includes the noise unless `truth` is given.
        variance: The members' average variance over trials.
        diversity: The members' average divergence from their combiner.
        residual: `bias - diversity`, signed.
        ensemble_bias: The classical bias, of the network as a whole.
        ensemble_variance: The classical variance.
        disparity: `bias - ensemble_bias`: how far the members' centroids lie from the network's.
        noise: The loss of `truth` against the targets, or zero without it.
        disagreement: The combiner's loss against its own centroid. It equals
            `ensemble_variance`, except under `zero_one`, where it is mlxtend's "variance".
    """

    risk: Any
    bias: Any
    variance: Any
    diversity: Any
    residual: Any
    ensemble_bias: Any
    ensemble_variance: Any
    disparity: Any
    noise: Any
    disagreement: Any


TERMS = tuple(field.name for field in dataclasses.fields(Terms))


def terms(
    predictions: Any,
    targets: Any,
    loss: str | Loss,
    *,
    per_example: bool = False,
    truth: Any = None,
    example_weights: Any = None,
    member_weights: Any = None,
    groups: Any = None,
) -> Terms:
    """What `decompose` returns, as JAX arrays: safe under `jit`, `vmap` and `grad`.

    It computes in the dtype of `predictions` (float32, unless JAX is in 64-bit mode), a few members
    at a time, and has no standard errors. A traced label that is out of range gives NaN.
    """
    if targets is None:
        raise ValueError("terms needs targets. Without them, call diversity.")
    problem, loss = checked(
        predictions,
        targets,
        loss,
        truth=truth,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    return Terms(**_values(problem, loss, per_example))


def diversity(
    predictions: Any,
    targets: Any = None,
    *,
    loss: str | Loss,
    per_example: bool = False,
    example_weights: Any = None,
    member_weights: Any = None,
    groups: Any = None,
) -> jax.Array:
    """Mean divergence of the members from their combiner (Theorem 1, last term).

    Needs no targets, except under `zero_one`. Traceable like `terms`. As a regulariser, add it:
    `risk - diversity` has no lower bound, since two units that cancel raise diversity for free.

    Example:
        >>> float(diversity(jnp.array([[[1.0], [3.0]]]), loss="squared_error"))
        1.0
    """
    problem, loss = checked(
        predictions,
        targets,
        loss,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    return _values(problem, loss, per_example)["diversity"]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _values(problem: Problem, loss: Loss, per_example: bool) -> dict[str, jax.Array]:
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(problem.predictions))
    room = ROOM["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    weights = (problem.example_weights / problem.example_weights.sum()).astype(dtype)
    return {
        name: term.by_example if per_example else (term.by_example * weights).sum()
        for name, term in margins(problem, loss, dtype, room).items()
    }
