"""The float64 decomposition of predictions that the user already has."""

from typing import NoReturn

import jax
import numpy as np

from bvdjax import checks, sharding
from bvdjax.estimators.arguments import Problem, make_problem
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.losses import HUGE, Loss
from bvdjax.estimators.readout import Readout
from bvdjax.types import ArrayLike


@sharding.entry_point
def decompose(
    predictions: Readout | ArrayLike,
    targets: ArrayLike,
    loss: str | Loss,
    *,
    per_example: bool = False,
    per_member: bool = False,
    truth: ArrayLike = None,
    example_weights: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
    unbiased: bool = False,
    pairs: bool = False,
    tokens: int = 1,
    progress: bool = True,
) -> Decomposition:
    """Split the risk into bias + variance - diversity (Theorem 1), in float64.

    Args:
        predictions: `[trial, member, example]`, with a last axis of outputs if there are several,
            or a `Readout`. Logits under `cross_entropy`, where `-inf` masks a class; log-rates
            under `poisson`; class labels under `zero_one`.
        targets: `[example]` or `[example, output]`. Under `cross_entropy`, labels `0..C-1` or rows
            of probabilities.
        loss: `"squared_error"`, `"cross_entropy"`, `"poisson"`, `"zero_one"`, or a `Bregman`.
        per_example: Return each term as an array `[example]`, which is 0 where the weight is.
        per_member: Return each term as an array `[member]`.
        truth: The true conditional mean of the targets. Splits `noise` off from the bias.
        example_weights: `[example]`, on any scale. An example of weight 0 may hold anything.
        member_weights: `[member]`, on any scale. The combiner is the weighted centroid.
        groups: Merge members into this many equal groups, or by a label `[member]`.
        unbiased: Correct for the finite number of trials, by scaling the variances by
            `trials / (trials - 1)` at the biases' expense. Exact for squared error.
        pairs: Says that trials `2k` and `2k + 1` were trained on disjoint rows. The variances are
            then taken within those pairs, and are already corrected for the number of trials.
            Under `zero_one` only `disagreement` can be; the effects stay those of all the trials.
        tokens: How many consecutive examples come from one row of the test set. The standard
            errors count a row as one sample.
        progress: Show a progress bar if the work takes more than a few seconds.

    Returns:
        The terms, with their standard errors.

    Example:
        >>> import bvdjax
        >>> result = bvdjax.decompose([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], "squared_error")
        >>> result.risk, result.bias, result.variance, result.diversity
        (10.0, 10.0, 1.0, 1.0)
    """
    arrays = list(predictions) if isinstance(predictions, Readout) else [predictions]
    arrays += [targets, truth, example_weights, member_weights]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise ValueError("decompose cannot run under jit, vmap or grad. Call bvdjax.terms there.")
    if targets is None:
        raise ValueError("decompose needs targets. Without them, call diversity.")
    estimate = Estimate(
        loss,
        per_example=per_example,
        per_member=per_member,
        unbiased=unbiased,
        pairs=pairs,
        member_weights=member_weights,
        groups=groups,
        progress=progress,
    )
    estimate.add(predictions, targets, truth, example_weights, tokens)
    if not estimate.finite:
        explain_not_finite(
            *make_problem(predictions, targets, loss, example_weights=example_weights)
        )
    return estimate.result()


def explain_not_finite(problem: Problem, loss: Loss) -> NoReturn:
    """Raise the error that says why some terms of a problem are not finite."""
    z, counts = problem.predictions, np.asarray(problem.example_weights > 0)
    masks = loss.takes_labels

    def check(name: str, array: ArrayLike, ignored: ArrayLike) -> None:
        checks.finite(name, np.where(ignored, 0, array))

    if isinstance(z, Readout):
        check("hidden", z.hidden, ~counts[:, None])
        check("kernel", z.kernel, False)
        if z.bias is not None:
            check("bias", z.bias, masks & np.isneginf(z.bias))
    else:
        check("predictions", z, ~counts[:, None] | (masks & np.isneginf(z)))
    logits = z.bias if isinstance(z, Readout) else z[:, :, counts]
    if masks and logits is not None and np.min(logits) < -HUGE:
        raise ValueError(
            "A logit of -inf masks the target's class, or every class, so the loss is infinite. "
            "Give such examples the weight 0 with example_weights=."
        )
    raise ValueError(
        f"The {loss.name} loss overflowed, or left its domain. Check that predictions are in its "
        "natural coordinates (log-rates for poisson), and that it can take these targets."
    )
