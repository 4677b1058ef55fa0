"""What a model takes in operations and memory, read off its traced program."""

import math
from typing import NamedTuple

import jax
from jax.extend import core

from bvdjax.models import examples
from bvdjax.models.model import Model
from bvdjax.models.tracing import DIRECTIONS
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


def evaluation_bytes(model: Model, variables: Variables, x: Inputs, depth: int = 1) -> int:
    """Roughly the bytes that reading one trial takes for each row. Training mode is not traced."""
    small, large = (
        _sizes(jax.make_jaxpr(model.evaluate)(variables, examples.shapes(x, rows)))
        for rows in (_ROWS, 2 * _ROWS)
    )
    sizes = (
        [(b - a) // _ROWS for a, b in zip(small, large)]
        if len(small) == len(large)
        else [b // (2 * _ROWS) for b in large]
    )
    live = 4 * max(1, *sizes)  # a forward pass keeps a few of its arrays at a time
    layout = model.layout(variables, x, depth)
    if layout.has_readout:
        return live
    members = 4 * layout.members * math.prod(layout.tokens) * layout.outputs
    return sum(sizes) + DIRECTIONS * live + 2 * members


def _sizes(jaxpr: core.Jaxpr) -> list[int]:
    """The bytes of every array that a program computes."""
    sizes = []
    for equation in jaxpr.eqns:
        for body in core.jaxprs_in_params(equation.params):
            sizes += _sizes(body)
        sizes += [nbytes(v.aval) for v in equation.outvars if hasattr(v.aval, "dtype")]
    return sizes


def _flops(jaxpr: core.Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += repeats * sum(map(_flops, core.jaxprs_in_params(equation.params)))
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            weights, axes = equation.invars[1].aval, equation.params["dimension_numbers"]
            if equation.primitive.name == "dot_general":
                summed = math.prod(weights.shape[axis] for axis in axes[0][1])
            else:
                summed = weights.size // weights.shape[axes.rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * summed
    return total
