"""The compiled programs that evaluate many trials of a JAX model on a batch."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from bvdjax import sharding
from bvdjax.models import examples, jaxprs
from bvdjax.models.model import Model, misfit
from bvdjax.reading.jax_weights import Chunk
from bvdjax.types import Inputs, PyTree, Variables

TRACED_ROWS = 512  # enough for a batch's activations to outweigh the weights

# What to compute for one trial: `(model, variables, x, depth)` to a tuple of values, of which the
# first has rows on its first axis.
type Reading = Callable[[Model, Variables, Inputs, int], tuple[PyTree, ...]]


def outputs(model: Model, variables: Variables, x: Inputs, depth: int) -> tuple[jax.Array]:
    """The outputs, `[row, *tokens, output]`."""
    z = model.evaluate(variables, x)
    return (z.astype(jnp.promote_types(z.dtype, jnp.float32)),)


def hidden(model: Model, variables: Variables, x: Inputs, depth: int) -> tuple[jax.Array]:
    """The input of the last layer. That layer itself is compiled away."""
    return (model.readout(variables, x)[1].hidden,)


def readout(model: Model, variables: Variables, x: Inputs, depth: int) -> tuple[PyTree, ...]:
    """The input, kernel and bias of the last layer, and its `misfit` with the outputs."""
    z, layer = model.readout(variables, x)
    return *layer, jnp.zeros(()) if model.trusted else misfit(z, layer)


def members(model: Model, variables: Variables, x: Inputs, depth: int) -> tuple[jax.Array]:
    """The members at `depth`, `[row, member, *tokens, output]`."""
    return (model.members(variables, x, depth)[1].swapaxes(0, 1),)


class Footprint(NamedTuple):
    """What one trial takes to compute."""

    shapes: tuple[PyTree, ...]  # of its values, on `TRACED_ROWS` rows
    result: int  # bytes per row, of the first value
    largest: int  # bytes per row, of the largest array on the way


class ReadingProgram:
    """A `Reading` of one model, for a chunk of trials at a time. Get one from `program`."""

    def __init__(self, reading: Reading, model: Model, structure: PyTreeDef, depth: int) -> None:
        @jax.jit
        def one_trial(variables: Variables, x: Inputs) -> tuple[PyTree, ...]:
            with jax.default_matmul_precision("highest"):
                return reading(model, variables, x, depth)

        def read_trials(numbered: PyTree, shared: PyTree, x: Inputs) -> tuple[PyTree, ...]:
            def read_trial(trial: PyTree) -> tuple[PyTree, ...]:
                _, own = trial  # the numbers give the count of trials even if all is shared
                leaves = (mine if common is None else common for mine, common in zip(own, shared))
                return one_trial(structure.unflatten(leaves), x)

            return lax.map(read_trial, numbered)

        self._one_trial = one_trial
        self._read_trials = sharding.over_devices(read_trials, split=1, copied=2)

    def __call__(self, chunk: Chunk, x: Inputs) -> tuple[PyTree, ...]:
        """The reading's values, stacked over the chunk. Raises here if memory runs out."""
        return jax.block_until_ready(self._read_trials((chunk.numbers, chunk.own), chunk.shared, x))

    def footprint(self, one_trial: Variables, x: Inputs) -> Footprint:
        """Read off the traced program, for variables of these shapes. Nothing is run."""
        traced = self._one_trial.trace(one_trial, examples.shapes(x, TRACED_ROWS))
        result = traced.out_info[0].size * traced.out_info[0].dtype.itemsize
        largest = max([result, *_sizes(traced.jaxpr)])
        return Footprint(traced.out_info, result // TRACED_ROWS, largest // TRACED_ROWS)


@functools.lru_cache(maxsize=64)
def program(reading: Reading, model: Model, structure: PyTreeDef, depth: int) -> ReadingProgram:
    """The same `ReadingProgram` for the same arguments, so that a second call compiles nothing."""
    return ReadingProgram(reading, model, structure, depth)


def _sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """The bytes of each array that a traced program makes."""
    for equation in jaxprs.equations(jaxpr):
        for value in equation.outvars:
            if isinstance(value.aval, jax.core.ShapedArray):
                yield value.aval.size * value.aval.dtype.itemsize
