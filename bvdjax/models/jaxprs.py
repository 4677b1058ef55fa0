"""Looking inside the programs that JAX traces, which it calls jaxprs.

JAX is moving `jax.checkpoint` and custom derivatives to "high primitives", for now behind flags
such as `jax_remat3`. These hide their bodies from `jaxprs_in_params`. The functions here give the
same answers with the flags on or off.
"""

from collections.abc import Iterator
from typing import cast

import jax
from jax.experimental.hijax import HiPrim
from jax.extend import core

# The primitive that each high one replaces. Any other is a call with derivatives of its own.
_REPLACES = {
    "RematTraced": "remat2",
    "CheckpointName": "name",
    "CustomVJPTraced": "custom_vjp_call",
}


def name(equation: core.JaxprEqn) -> str:
    """Return the name of an equation's primitive, such as `"dot_general"`."""
    if high := _high_primitive(equation):
        return _REPLACES.get(type(high).__name__, "custom_jvp_call")
    return equation.primitive.name


def bodies(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    """Return the programs inside a call, a loop or a branch. Other equations have none."""
    if high := _high_primitive(equation):
        return [jax.make_jaxpr(lambda *arguments: high.expand(*arguments))(*high.in_avals)]
    return list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation of a program, however deeply it is nested."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from equations(body)


def expanded(traced: jax.stages.Traced) -> core.Jaxpr:
    """Return a program with no high primitives. Do not differentiate it: their rules are gone."""
    return traced.lojax.jaxpr


def shape_of(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    """Return the shape and dtype of an equation's operand or result."""
    return cast(jax.core.ShapedArray, atom.aval)


def _high_primitive(equation: core.JaxprEqn) -> HiPrim | None:
    return equation.params["_prim"] if equation.primitive.name == "call_hi_primitive" else None
