"""What a model takes in operations and memory, read off its traced program."""

import math
from typing import Any, NamedTuple

import jax

from bvdjax.models import examples
from bvdjax.models.model import Model, Variables


class Cost(NamedTuple):
    """What one trial's training takes."""

    flops: float  # per row
    activations: int  # bytes per row, saved for the gradient
    weights: int  # bytes


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cost(model: Model, variables: Variables, x: Any) -> Cost:
    """Read off a traced gradient, as the growth from 16 rows to 32. Nothing is run."""

    def saved(variables: Variables, x: jax.Array) -> Any:
        def outputs(params: Any) -> jax.Array:
            return model.apply({**variables, "params": params}, x, jax.random.key(0))[0]

        z, pull_back = jax.vjp(outputs, variables["params"])
        pull_back(z)  # traced for the sake of its operations
        return jax.tree.leaves(pull_back)

    small, large = (jax.make_jaxpr(saved)(variables, examples.shapes(x, rows)) for rows in (16, 32))
    activations = (nbytes(large.out_avals) - nbytes(small.out_avals)) // 16
    return Cost((_flops(large) - _flops(small)) / 16, max(activations, 1), nbytes(variables))


def _flops(jaxpr: Any) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        total += sum(_flops(inner) for inner in eqn.params.values() if hasattr(inner, "eqns"))
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            weights, axes = eqn.invars[1].aval, eqn.params["dimension_numbers"]
            if eqn.primitive.name == "dot_general":
                depth = math.prod(weights.shape[axis] for axis in axes[0][1])
            else:
                depth = weights.size // weights.shape[axes.rhs_spec[0]]
            total += 2 * eqn.outvars[0].aval.size * depth
    return total
