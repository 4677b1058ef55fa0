"""Keeping the convolutions of users' models fast inside a training loop on a CPU.

XLA has a fast CPU convolution for one order of axes, and transposes others into it, but only
outside loops. A gradient's convolutions have other orders, and in a loop run 25 times slower. So
we transpose them ourselves, in the traced program.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax import lax


def with_fast_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with every convolution in it done on channels-last operands."""

    @functools.wraps(function)
    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jax.extend.core.jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(jaxpr: Any) -> Any:
    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:  # one that is closed over its constants
        return jaxpr.replace(jaxpr=_rewrite(jaxpr.jaxpr))
    eqns = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.conv_general_dilated_p:
            call = jax.jit(functools.partial(_convolve, eqn.params))
            (new,) = jax.make_jaxpr(call)(*(operand.aval for operand in eqn.invars)).eqns
            eqns.append(new.replace(invars=eqn.invars, outvars=eqn.outvars))
        else:
            inner = {k: _rewrite(v) for k, v in eqn.params.items() if hasattr(v, "eqns")}
            if "branches" in eqn.params:
                inner["branches"] = tuple(map(_rewrite, eqn.params["branches"]))
            eqns.append(eqn.replace(params=eqn.params | inner))
    return jaxpr.replace(eqns=eqns)


def _convolve(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    given, last = params["dimension_numbers"], x.ndim - 1
    image = (0, last, *range(1, last))
    wanted = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    x, kernel = (
        a.transpose(np.array(old)[np.argsort(new)])
        for a, old, new in zip((x, kernel), given, wanted)
    )
    out = lax.conv_general_dilated_p.bind(x, kernel, **params | {"dimension_numbers": wanted})
    return out.transpose(np.array(image)[np.argsort(given.out_spec)])
