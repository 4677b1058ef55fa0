"""A model's traced program as a graph that can be searched, and run in part.

Every JAX library traces to the same primitives, so nothing here knows which one wrote the model.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax
from jax.extend import core

from bvdjax.models import jaxprs
from bvdjax.types import ArrayLike, Inputs, PyTree, Variables

# What a value may be computed from. A weight is also named by its path, as in "head/kernel".
INPUTS, KEY, WEIGHTS = "<inputs>", "<key>", "<weights>"

_PLAIN_CALLS = ("jit", "eval_jaxpr", "remat2")
_CALLS = (*_PLAIN_CALLS, "custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in the program.

    Attributes:
        aval: Its shape and dtype.
        sources: What it is computed from.
        step: What computes it. Arguments and constants have no step.
        inner: If that step is a call, the same array inside the call.
        array: The contents of an argument or a constant.
    """

    aval: jax.core.ShapedArray
    sources: frozenset[str] = frozenset()
    step: "Step | None" = None
    inner: "Value | None" = None
    array: ArrayLike = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def varies(self) -> bool:
        """Whether it depends on the model's inputs."""
        return INPUTS in self.sources

    @property
    def origin(self) -> "Value":
        """The same array where it is computed, inside any calls."""
        return self.inner.origin if self.inner else self

    def made_by(self, *primitives: str) -> "Step | None":
        """The step that computes it, if that is one of these primitives."""
        step = self.origin.step
        return step if step and step.name in primitives else None


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One primitive operation. `number` orders the steps, and `call` is the one around it."""

    equation: core.JaxprEqn
    inputs: list[Value]
    call: "Step | None"
    outputs: list[Value] = dataclasses.field(default_factory=list)
    number: int = 0

    @property
    def name(self) -> str:
        return jaxprs.name(self.equation)

    @property
    def params(self) -> dict[str, PyTree]:
        return self.equation.params

    def contains(self, *primitives: str) -> bool:
        """Whether it is one of these primitives, or a loop or a branch with one inside."""
        inside = (step for body in jaxprs.bodies(self.equation) for step in jaxprs.equations(body))
        return self.name in primitives or any(jaxprs.name(step) in primitives for step in inside)


class ModelGraph:
    """The graph of `function(variables, x, key)`, whose arguments may be shapes if it is not run.

    Attributes:
        results: What the function returns, with a `Value` in place of each array.
        jaxpr: The program as JAX traced it.
    """

    def __init__(
        self, function: Callable[..., PyTree], variables: Variables, x: Inputs, key: jax.Array
    ) -> None:
        # JAX would reuse an earlier trace of the same function, whatever has changed around it.
        trace = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)
        traced, shapes = trace(variables, x, key)
        paths = [path[1:] for path, _ in jax.tree.leaves_with_path(variables)]
        sources = [{WEIGHTS, jax.tree_util.keystr(p, simple=True, separator="/")} for p in paths]
        sources += [{INPUTS}] * len(jax.tree.leaves(x)) + [{KEY}]
        arguments = [
            Value(aval, frozenset(names), array=array)
            for aval, names, array in zip(
                traced.in_avals, sources, jax.tree.leaves((variables, x, key))
            )
        ]
        self.jaxpr = traced
        self._steps: list[Step] = []
        results = self._add(traced, arguments, None)
        self.results = jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _add(self, jaxpr: core.Jaxpr, arguments: list[Value], call: Step | None) -> list[Value]:
        """Add the steps of a jaxpr, and give its results."""
        values = dict(zip(jaxpr.invars, arguments))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts):
            values[variable] = Value(jaxprs.shape_of(variable), array=array)

        def read(atom: core.Var | core.Literal) -> Value:
            if isinstance(atom, core.Literal):
                return Value(jaxprs.shape_of(atom), array=atom.val)
            return values[atom]

        for equation in jaxpr.eqns:
            step = Step(equation, [read(atom) for atom in equation.invars], call)
            if step.name in _CALLS:
                (body,) = jaxprs.bodies(equation)
                results = self._add(body, step.inputs, step)
                step.outputs = [Value(r.aval, r.sources, step, inner=r) for r in results]
                values.update(zip(equation.outvars, step.outputs))
                if step.name in _PLAIN_CALLS:  # an array that is only handed back stays one value
                    values |= {v: r for v, r in zip(equation.outvars, results) if r in step.inputs}
            else:
                sources = frozenset().union(*(value.sources for value in step.inputs))
                if INPUTS in sources:  # only values made of weights alone keep the weights' paths
                    sources &= {INPUTS, KEY, WEIGHTS}
                step.outputs = [Value(jaxprs.shape_of(v), sources, step) for v in equation.outvars]
                values.update(zip(equation.outvars, step.outputs))
            step.number = len(self._steps)
            self._steps.append(step)
        return [read(atom) for atom in jaxpr.outvars]

    def constants(self) -> list[ArrayLike]:
        """The numbers and arrays that the steps read, other than the arguments."""
        operands = dict.fromkeys(value for step in self._steps for value in step.inputs)
        return [value.array for value in operands if not (value.step or value.sources)]

    def run(self, wanted: PyTree) -> PyTree:
        """The arrays for a pytree of values.

        A call is opened only if a wanted value lies inside. The others keep their rematerialisation
        and their own derivatives.
        """
        values = jax.tree.leaves(wanted)
        opened = _calls_around(values)
        for step in self._steps:  # such as jax.debug.print, which no value depends on
            if step.equation.effects and step not in opened and step.call in (None, *opened):
                values.append(Value(jax.core.ShapedArray((), bool), step=step))
        return jax.tree.map(_evaluate(values, opened, {}), wanted)

    def run_scaled(self, output: Value, scales: Mapping[Value, jax.Array]) -> jax.Array:
        """`output`, with some values multiplied by `scales` wherever they are used.

        Its derivatives are the function's own: they pass `stop_gradient` and ignore `custom_vjp`.
        """
        opened = {step for step in self._steps if step.name in (*_PLAIN_CALLS, "custom_vjp_call")}
        opened |= _calls_around([output, *scales])
        return _evaluate([output], opened, scales)(output)


def steps_behind(
    values: Iterable[Value], closed: Callable[[Step], bool] | None = None
) -> list[Step]:
    """The steps that compute `values`, in order. Calls are looked into unless they are `closed`."""
    steps, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.step is None or value.step in steps:
            continue
        if value.inner and not (closed and closed(value.step)):
            pending.append(value.inner)
        else:
            steps.add(value.step)
            pending += value.step.inputs
    return sorted(steps, key=lambda step: step.number)


def _calls_around(values: Iterable[Value]) -> set[Step]:
    calls = set()
    for value in values:
        step = value.step
        while step and (step := step.call):
            calls.add(step)
    return calls


def _evaluate(
    values: list[Value], opened: set[Step], scales: Mapping[Value, jax.Array]
) -> Callable[[Value], jax.Array]:
    """Run the steps behind `values`, and give the function that looks their arrays up."""
    arrays: dict[Value, jax.Array] = {}

    def read(value: Value) -> jax.Array:
        if value.inner and value.step in opened:
            array = read(value.inner)
        else:
            array = arrays[value] if value.step else value.array
        return array * scales[value].astype(array.dtype) if value in scales else array

    for step in steps_behind(values, closed=lambda call: call not in opened):
        operands, primitive = [read(value) for value in step.inputs], step.equation.primitive
        if scales and step.name == "stop_gradient":
            arrays[step.outputs[0]] = operands[0]
            continue
        with step.equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(step.params))
        arrays.update(zip(step.outputs, results if primitive.multiple_results else [results]))
    return read
