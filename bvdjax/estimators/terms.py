"""The terms of the decomposition, and the traceable functions that return them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from bvdjax.estimators import corrections
from bvdjax.estimators.arguments import Problem, make_problem, select_examples, unpadded
from bvdjax.estimators.losses import Loss
from bvdjax.estimators.margins import ROOM, StaticOptions, margins
from bvdjax.estimators.readout import Readout
from bvdjax.types import ArrayLike

# A float, or an array from NumPy or JAX, depending on the function and its options.
type Term = ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """`risk = noise + bias + variance - diversity` (Theorem 1), and the terms around it.

    `ensemble_bias` and `ensemble_variance` describe the network as a whole. `bias`, `variance` and
    `diversity` describe its units, the members.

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

    Example:
        >>> import bvdjax
        >>> t = bvdjax.terms([[[1.0], [3.0]], [[3.0], [5.0]]], [0.0], "squared_error")
        >>> float(t.risk), float(t.bias + t.variance - t.diversity)
        (10.0, 10.0)
    """

    risk: Term
    bias: Term
    variance: Term
    diversity: Term
    residual: Term
    ensemble_bias: Term
    ensemble_variance: Term
    disparity: Term
    noise: Term
    disagreement: Term


TERMS = tuple(field.name for field in dataclasses.fields(Terms))


def terms(
    predictions: Readout | ArrayLike,
    targets: ArrayLike,
    loss: str | Loss,
    *,
    per_example: bool = False,
    truth: ArrayLike = None,
    example_weights: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
    pairs: bool = False,
) -> Terms:
    """What `decompose` returns, as JAX arrays: safe under `jit`, `vmap` and `grad`.

    It computes in the dtype of `predictions` (float32, unless JAX is in 64-bit mode), a few members
    at a time, and has no standard errors. A traced label that is out of range gives NaN.

    Args:
        predictions: `[trial, member, example[, output]]`, or a `Readout`.
        targets: `[example]` or `[example, output]`.
        loss: A loss's name, or a `Bregman`.
        per_example: Return each term as an array `[example]`, which is 0 where the weight is.
        truth: The true conditional mean of the targets. Splits `noise` off from the bias.
        example_weights: `[example]`, on any scale. An example of weight 0 may hold anything.
        member_weights: `[member]`, on any scale.
        groups: Merge members into this many equal groups, or by a label `[member]`.
        pairs: Take the variances within the pairs of trials `2k` and `2k + 1`.

    Returns:
        The terms, as a pytree.

    Example:
        >>> import bvdjax, jax, jax.numpy as jnp
        >>> risk = lambda z: bvdjax.terms(z, jnp.zeros(1), "squared_error").risk
        >>> jax.grad(risk)(jnp.array([[[1.0], [3.0]]])).ravel().tolist()
        [2.0, 2.0]
    """
    if targets is None:
        raise ValueError("terms needs targets. Without them, call diversity.")
    problem, loss = make_problem(
        predictions,
        targets,
        loss,
        truth=truth,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    pairs = pairs and problem.shape.trials > 1
    values = _values(problem, loss, per_example, example_weights is not None, pairs)
    return Terms(**{name: values[name] for name in TERMS})


def diversity(
    predictions: Readout | ArrayLike,
    targets: ArrayLike = None,
    *,
    loss: str | Loss,
    per_example: bool = False,
    example_weights: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
) -> jax.Array:
    """Mean divergence of the members from their combiner (Theorem 1, last term).

    Traceable like `terms`. As a regulariser, add it: `risk - diversity` has no lower bound, since
    two units that cancel raise diversity for free.

    Args:
        predictions: `[trial, member, example[, output]]`, or a `Readout`.
        targets: `[example]`. Only `zero_one` needs them.
        loss: Chooses the divergence, and with it the combiner.
        per_example: Return an array `[example]`, which is 0 where the weight is.
        example_weights: `[example]`, on any scale. An example of weight 0 may hold anything.
        member_weights: `[member]`, on any scale.
        groups: Merge members into this many equal groups, or by a label `[member]`.

    Returns:
        A scalar, or an array `[example]`.

    Example:
        >>> import bvdjax, jax.numpy as jnp
        >>> float(bvdjax.diversity(jnp.array([[[1.0], [3.0]]]), loss="squared_error"))
        1.0
    """
    problem, loss = make_problem(
        predictions,
        targets,
        loss,
        example_weights=example_weights,
        member_weights=member_weights,
        groups=groups,
    )
    return _values(problem, loss, per_example, example_weights is not None, False)["diversity"]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _values(
    problem: Problem, loss: Loss, per_example: bool, may_be_padded: bool, pairs: bool
) -> dict[str, jax.Array]:
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(problem.predictions))
    shares = (problem.example_weights / problem.example_weights.sum()).astype(dtype)
    if may_be_padded:
        problem = problem._replace(
            predictions=select_examples(problem.predictions, unpadded(shares))
        )
    options = StaticOptions(ROOM["cpu" if jax.default_backend() == "cpu" else "accelerator"], pairs)
    by_name = margins(problem, loss, dtype, options)
    if pairs:
        by_name = corrections.within_pairs(by_name, loss)
    tables = {name: jnp.where(shares == 0, 0, term.by_example) for name, term in by_name.items()}
    return tables if per_example else {name: (a * shares).sum() for name, a in tables.items()}
