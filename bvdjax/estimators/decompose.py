"""The float64 decomposition of predictions that the user already has."""

from typing import Any

import jax
import numpy as np

from bvdjax import checks
from bvdjax.estimators.arguments import Problem, checked
from bvdjax.estimators.blocks import all_finite, measure
from bvdjax.estimators.decomposition import Decomposition, summarise
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout


def decompose(
    predictions: Any,
    targets: Any,
    loss: str | Loss,
    *,
    per_example: bool = False,
    per_member: bool = False,
    truth: Any = None,
    example_weights: Any = None,
    member_weights: Any = None,
    groups: Any = None,
    unbiased: bool = False,
) -> Decomposition:
    """Split the risk into bias + variance - diversity (Theorem 1), in float64.

    Args:
        predictions: `[trial, member, example]`, with a last axis of outputs if there are several,
            or a `Readout`. Logits under `cross_entropy`, log-rates under `poisson`, class labels
            under `zero_one`.
        targets: `[example]` or `[example, output]`. Under `cross_entropy`, labels `0..C-1` or rows
            of probabilities.
        loss: `"squared_error"`, `"cross_entropy"`, `"poisson"`, `"zero_one"`, or a `Bregman`.
        per_example: Return each term as an array over examples.
        per_member: Return each term as an array over members.
        truth: The true conditional mean of the targets. Splits `noise` off from the bias.
        example_weights: `[example]`, on any scale. A weight of 0 masks padding.
        member_weights: `[member]`, on any scale. The combiner is the weighted centroid.
        groups: Merge members into this many equal groups, or by a label `[member]`.
        unbiased: Correct for the finite number of trials, by scaling the variances by
            `trials / (trials - 1)` at the biases' expense. Exact for squared error.

    Example:
        >>> result = decompose([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], loss="squared_error")
        >>> result.risk, result.bias, result.variance, result.diversity
        (10.0, 10.0, 1.0, 1.0)
    """
    arguments = (predictions, targets, truth, example_weights, member_weights)
    leaves = (a for b in arguments for a in (b if isinstance(b, Readout) else [b]))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ValueError("decompose cannot run under jit, vmap or grad. Call bvdjax.terms there.")
    if targets is None:
        raise ValueError("decompose needs targets. Without them, call diversity.")
    problem, loss = checked(
        predictions,
        targets,
        loss,
        truth=truth,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    found = measure(problem, loss, per_member)
    if not all_finite(found):
        _explain_not_finite(problem, loss)
    return summarise(
        found,
        problem.example_weights,
        loss,
        per_example=per_example,
        per_member=per_member,
        unbiased=unbiased,
    )


def _explain_not_finite(problem: Problem, loss: Loss) -> None:
    z = problem.predictions
    for name, array in z._asdict().items() if isinstance(z, Readout) else [("predictions", z)]:
        if array is not None:
            checks.finite(name, np.asarray(array))
    raise ValueError(
        f"The {loss.name} loss overflowed, or left its domain. Check that predictions are in its "
        "natural coordinates (log-rates for poisson), and that it can take these targets."
    )
