"""One forward pass of a model, traced, with its prediction and its linear layers found."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bvdjax.estimators.readout import Readout
from bvdjax.models import factors, layers, outputs
from bvdjax.models.program import ModelGraph, Value
from bvdjax.types import Inputs, PyTree, Variables

# `(variables, x, key, training)` to all that the model returns, and the new variables.
type Forward = Callable[[Variables, Inputs, jax.Array, bool], tuple[PyTree, Variables]]

DIRECTIONS = 16  # how many derivatives of a row are taken at once


class MemberLayout(NamedTuple):
    """What a model's members look like, whatever its weights and the number of rows.

    Attributes:
        tokens: The axes between the rows and the outputs.
        members: How many there are.
        outputs: How many each example has. A single logit counts as two.
        has_readout: Whether they are one kernel and one bias applied to units.
        unrolled: Whether the model's loops must be unrolled to reach them.
    """

    tokens: tuple[int, ...]
    members: int
    outputs: int
    has_readout: bool = True
    unrolled: bool = False


@dataclasses.dataclass
class Trace:
    """A traced forward pass.

    Attributes:
        program: The whole pass.
        output: The prediction, or the logits behind it.
        variables: The variables after the pass, as values of the program.
        normalised: Whether a softmax was taken off the prediction, whose last axis is then classes.
        path: Where the user says that the head's weights are.
    """

    program: ModelGraph
    output: Value
    variables: PyTree
    normalised: bool
    path: str | None

    @functools.cached_property
    def head(self) -> layers.Layer:
        return layers.find_head(self.output, self.path)

    def layout(self, depth: int) -> MemberLayout:
        """The layout of the members at `depth`, with a single logit as one output."""
        members = sum(units.size for units in layers.units_at(self.output, self.head, depth))
        shape = self.output.shape if len(self.output.shape) > 1 else (*self.output.shape, 1)

        def readout() -> Readout:
            nonlocal shape
            zeros = {v: jnp.zeros(v.shape, v.aval.dtype) for v in factors.operands(self.head)}
            parts = factors.factorise(self.head, self.output, zeros)
            if not self.normalised and factors.shares_kernel_along_last_axis(parts):
                shape = (*self.output.shape, 1)
            return factors.as_readout(parts, shape)

        try:
            columns = jax.eval_shape(readout).hidden.shape[-1]
        except factors.NoReadout:
            columns = math.inf
        # Fewer columns than units means one head called for each token. More are a low-rank path
        # that could not be merged, which would count its units twice.
        has_readout = depth == 1 and columns <= members
        return MemberLayout(
            shape[1:-1], columns if has_readout else members, shape[-1], has_readout
        )

    def with_readout(self, shape: tuple[int, ...]) -> tuple[jax.Array, Variables, Readout]:
        """Run the pass, whose outputs have this shape."""
        needed = factors.operands(self.head)
        z, variables, arrays = self.program.run((self.output, self.variables, needed))
        parts = factors.factorise(self.head, self.output, dict(zip(needed, arrays)))
        readout = factors.as_readout(parts, shape)
        # The units' dtype tells whoever checks the readout how much rounding to expect.
        dtypes = [step.outputs[0].aval.dtype for step in (*self.head.products, *self.head.tail)]
        coarsest = max(dtypes, key=lambda dtype: jnp.finfo(dtype).eps)
        return z, variables, readout._replace(hidden=readout.hidden.astype(coarsest))

    def members(self, depth: int) -> jax.Array:
        """`[member, *output's shape]`: `m h_j J_j + (z - J h)`, for `m` units `h` and `J = dz/dh`.

        `h_j J_j` is the derivative by a factor on unit `j`. It is taken backwards if there are
        fewer outputs than units, and so this is meant for one row at a time.
        """
        layer = layers.units_at(self.output, self.head, depth)
        ones = jnp.ones(sum(units.size for units in layer), jnp.float32)

        def scaled(factor: jax.Array) -> jax.Array:
            scales, start = {}, 0
            for value, axes in layer:
                shape = [size if axis in axes else 1 for axis, size in enumerate(value.shape)]
                scales[value] = factor[start : start + math.prod(shape)].reshape(shape)
                start += math.prod(shape)
            z = self.program.run_scaled(self.output, scales).ravel()
            return z.astype(jnp.promote_types(z.dtype, jnp.float32))

        size = math.prod(self.output.shape)
        if size < len(ones):
            z, pull_back = jax.vjp(scaled, ones)
            shares = _along_each_axis(lambda direction: pull_back(direction)[0], z).T
        else:
            z, push_forward = jax.linearize(scaled, ones)
            shares = _along_each_axis(push_forward, ones)
        return (len(ones) * shares + (z - shares.sum(0))).reshape(-1, *self.output.shape)


def _along_each_axis(linear: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    def along(index: jax.Array) -> jax.Array:
        return linear(jax.nn.one_hot(index, len(like), dtype=like.dtype))

    return lax.map(along, jnp.arange(len(like)), batch_size=min(DIRECTIONS, len(like)))


def trace(
    forward: Callable[[Variables, Inputs, jax.Array], tuple[PyTree, Variables]],
    arguments: tuple[Variables, Inputs, jax.Array],
    choice: outputs.Choice,
    logits: bool,
    path: str | None,
) -> Trace:
    """Trace a pass, pick its prediction by `choice`, and go back to its `logits` if asked to."""

    def picked(variables: Variables, x: Inputs, key: jax.Array) -> tuple[PyTree, Variables]:
        returned, variables = forward(variables, x, key)
        return choice(returned) if callable(choice) else returned, variables

    program = ModelGraph(picked, *arguments)
    returned, variables = program.results
    prediction = outputs.choose_prediction(returned, None if callable(choice) else choice)
    rows = jax.tree.leaves(arguments[1])[0].shape[0]
    if prediction.shape[:1] != (rows,) and rows > 1:  # a lone row may have been squeezed away
        raise ValueError(
            f"For {rows} rows the model returns the shape {prediction.shape}. Make it return "
            "[row, output] or [row, token, output], or pass its adapter an output= that does."
        )
    output = outputs.logits_behind(prediction) if logits else prediction
    is_softmax = output is not prediction and not layers.uncast(prediction).made_by("logistic")
    return Trace(program, output, variables, is_softmax, path)
