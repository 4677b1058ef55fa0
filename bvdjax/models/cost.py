"""What a model takes in operations and memory, read off its traced program."""

import math
from typing import NamedTuple

import jax
from jax.extend import core

from bvdjax.models import examples, jaxprs
from bvdjax.models.model import Model
from bvdjax.types import Inputs, PyTree, Variables

_ROWS = 16  # costs per row are the growth from this many rows to twice as many


class Cost(NamedTuple):
    """What one trial's training takes."""

    flops: float  # per row
    activations: int  # bytes per row, saved for the gradient
    weights: int  # bytes


def nbytes(tree: PyTree) -> int:
    """The size of a pytree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cost(model: Model, variables: Variables, x: Inputs) -> Cost:
    """The cost of training, read off a traced gradient. Nothing is run."""

    def saved(variables: Variables, x: Inputs) -> list[jax.Array]:
        def outputs(params: PyTree) -> jax.Array:
            return model.apply({**variables, "params": params}, x, jax.random.key(0))[0]

        z, pull_back = jax.vjp(outputs, variables["params"])
        pull_back(z)  # traced for the sake of its operations
        return jax.tree.leaves(pull_back)

    small, large = (
        jax.make_jaxpr(saved)(variables, examples.shapes(x, rows)) for rows in (_ROWS, 2 * _ROWS)
    )
    activations = (nbytes(large.out_avals) - nbytes(small.out_avals)) // _ROWS
    return Cost((_flops(large) - _flops(small)) / _ROWS, max(activations, 1), nbytes(variables))


def _flops(jaxpr: core.Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += repeats * sum(map(_flops, jaxprs.bodies(equation)))
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            weights, result = map(jaxprs.shape_of, (equation.invars[1], equation.outvars[0]))
            axes = equation.params["dimension_numbers"]
            if equation.primitive.name == "dot_general":
                summed = math.prod(weights.shape[axis] for axis in axes[0][1])
            else:
                summed = weights.size // weights.shape[axes.rhs_spec[0]]
            total += 2 * result.size * summed
    return total
