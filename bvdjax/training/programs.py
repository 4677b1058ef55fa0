"""Compiling a program once, however often it is asked for.

A user's function may read anything, such as a global that has changed since the last call. So it is
traced every time, and an executable is reused only for the same traced program. The arrays that the
function closes over become arguments, and `with_numbers_as_data` does the same for its numbers.
"""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TypeIs

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bvdjax import sharding
from bvdjax.models import jaxprs
from bvdjax.models.model import is_key
from bvdjax.types import Array, PyTree

type Atom = core.Var | core.Literal

# What these operations compute. Their other parameters are rules for transformations, which are
# new objects in every trace, and of no account once a program is finished.
BODIES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class Program:
    """A traced function, which runs on all the devices of this process.

    Args:
        function: Takes `(*split, *copied)`.
        split: Shapes of the arguments that have trials on their first axis, as the results then do.
        copied: Shapes of the arguments that every device gets whole.
        options: For XLA.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        split: tuple[PyTree, ...],
        copied: tuple[PyTree, ...],
        options: Mapping[str, str | int] | None = None,
    ) -> None:
        def untraced(*arguments: PyTree) -> PyTree:  # new each time, so JAX has no trace of it
            return function(*arguments)

        by_trial, everywhere = sharding.shardings()
        jitted = (
            sharding.over_devices(untraced, len(split), len(copied)) if split else jax.jit(untraced)
        )
        traced = jitted.trace(*split, *copied)
        self.results = traced.out_info
        self._name, self._options = function.__name__, options or {}
        self._jaxpr = jaxprs.expanded(traced)
        self._shapes = jax.tree.leaves(split), jax.tree.leaves(copied)
        self._split_count = len(split)
        self._in_shardings = everywhere, by_trial, everywhere
        self._out_sharding = by_trial if split else everywhere
        self._executable: jax.stages.Compiled | None = None

    def lowered(self, platform: str | None = None) -> jax.stages.Lowered:
        """The program in XLA's terms, for this machine or for another platform."""

        def run(constants: list[Array], split: list[Array], copied: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(self._jaxpr, constants, *split, *copied)

        run.__name__ = self._name
        jitted = jax.jit(run, in_shardings=self._in_shardings, out_shardings=self._out_sharding)
        traced = jitted.trace(shapes_of(list(self._jaxpr.consts)), *shapes_of(self._shapes))
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def compile(self) -> jax.stages.Compiled:
        """The executable: from the cache, if an equal program was compiled before."""
        if self._executable is None:
            options = tuple(self._options.items())
            entry = _cache_entry((_structure(self._jaxpr), self._out_sharding, options))
            with entry.lock:
                if entry.executable is None:
                    entry.executable = self.lowered().compile(dict(options))
            self._constants = jax.device_put(list(self._jaxpr.consts), self._in_shardings[0])
            self._executable = entry.executable
        return self._executable

    def __call__(self, *arguments: PyTree) -> PyTree:
        split, copied = arguments[: self._split_count], arguments[self._split_count :]
        executable = self.compile()
        leaves = executable(self._constants, jax.tree.leaves(split), jax.tree.leaves(copied))
        return jax.tree.unflatten(jax.tree.structure(self.results), leaves)


def shapes_of(tree: PyTree, *leading: int) -> PyTree:
    """The tree's shapes and dtypes, with any further leading axes."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*leading, *a.shape), a.dtype), tree)


def with_numbers_as_data(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, reading its floating-point numbers from an array that it closes over.

    `optax.adam(0.01)` and `optax.adam(0.03)` then trace to one `Program`. Numbers inside a nested
    `jit`, loop or branch stay in the program, so that changing one of those compiles again.
    """

    def rewritten(*arguments: PyTree) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
        operands = [atom for equation in jaxpr.eqns for atom in equation.invars] + [*jaxpr.outvars]
        table = np.array([atom.val for atom in operands if _is_number(atom)], np.float32)
        numbers = iter(jnp.unstack(table) if table.size else ())
        values = dict(zip(jaxpr.constvars, jaxpr.consts))
        values |= zip(jaxpr.invars, jax.tree.leaves(arguments))

        def read(atom: Atom) -> PyTree:
            if _is_number(atom):
                return next(numbers)
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            primitive, inputs = equation.primitive, [read(atom) for atom in equation.invars]
            with equation.ctx.manager:
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            values |= zip(equation.outvars, outputs if primitive.multiple_results else [outputs])
        return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))

    return rewritten


def _is_number(atom: Atom) -> TypeIs[core.Literal]:
    aval: PyTree = atom.aval
    return isinstance(atom, core.Literal) and (aval.shape, aval.dtype) == ((), np.float32)


@dataclasses.dataclass
class _CacheEntry:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    executable: jax.stages.Compiled | None = None


@functools.lru_cache(maxsize=64)
def _cache_entry(key: Hashable) -> _CacheEntry:
    return _CacheEntry()


def _structure(jaxpr: core.Jaxpr) -> Hashable:
    """A value that is equal for two programs only if they compute the same from their inputs."""
    numbering: dict[core.Var, int] = {}

    def identify(atoms: list[Atom]) -> Hashable:
        return tuple(
            (_value(np.asarray(atom.val)), atom.aval)
            if isinstance(atom, core.Literal)
            else (numbering.setdefault(atom, len(numbering)), atom.aval)
            for atom in atoms
        )

    parts = [identify([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        params = equation.params
        if body := BODIES.get(equation.primitive.name):
            params = {body: params[body]}
        operation = equation.primitive, _value(tuple(params.items())), repr(equation.ctx)
        parts.append((operation, identify([*equation.invars, *equation.outvars])))
    return *parts, identify([*jaxpr.outvars])


def _value(value: object) -> Hashable:
    """What stands for an equation's parameter, or for an array inside a program."""
    if isinstance(value, jax.core.Tracer):  # left behind in a Pallas kernel, and also its operand
        return value.aval
    if isinstance(value, core.Jaxpr):
        return _structure(value), _value(value.consts)
    if isinstance(value, tuple | list):
        return tuple(_value(item) for item in value)
    if isinstance(value, jax.Array) and is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, float | jax.Array) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else object()  # an object() equals nothing else
