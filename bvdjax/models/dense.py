"""Dense layers, with derivatives arranged to pass over the hidden layer few times.

The tuned forms compute with examples on the last axis, where trials that share their inputs stack
into the rows of one large product. The transposes between two layers cancel when compiled.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from bvdjax import devices
from bvdjax.models import tuning


def full_precision(operand: jax.Array) -> str | None:
    """Keeps an accelerator from rounding float32 operands, as it would by default."""
    return "highest" if operand.dtype == jnp.float32 else None


def product(spec: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`einsum` at the operands' full precision."""
    return jnp.einsum(spec, a, b, precision=full_precision(a), preferred_element_type=dtype)


def relu_layer(inputs: jax.Array, weights: jax.Array, first: bool) -> jax.Array:
    """`relu(inputs[example, d] @ weights[d, unit])`. Unless `first`, inputs are such a layer's."""
    if not tuning.enabled():
        return jax.nn.relu(product("nd,dm->nm", inputs, weights))
    on_tensor_cores = inputs.dtype == jnp.bfloat16 and devices.capability() >= 8
    relu = _relu_with_stored_mask if on_tensor_cores else jax.nn.relu
    if first:  # a transpose that nothing cancels would make a CPU multiply bfloat16 in float32
        return relu(product("dm,nd->mn", weights, inputs)).T
    return relu(product("dm,dn->mn", weights, inputs.T)).T


def output_layer(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
    """`hidden[example, unit] @ kernel[unit, output]`, in float32."""
    if not tuning.enabled():
        return product("nm,mc->nc", hidden.astype(jnp.float32), kernel.astype(jnp.float32))
    return product("mc,mn->cn", kernel, hidden.T, jnp.float32).T


@jax.custom_jvp
def _relu_with_stored_mask(z: jax.Array) -> jax.Array:
    """A GPU applies a stored mask inside the next layer's backward product.

    A mask that is computed where it is used costs a pass of its own over the gradient.
    """
    return jax.nn.relu(z)


_relu_with_stored_mask.defjvps(lambda dz, _, z: jnp.where(lax.optimization_barrier(z > 0), dz, 0))


@jax.custom_jvp
def single_output(inputs: jax.Array, weights: jax.Array, kernel: jax.Array) -> jax.Array:
    """`relu(inputs @ weights) @ kernel[unit]` in float32, `[example]`.

    With M the ReLU's mask, this is the sum over d of `inputs * (M @ (weights * kernel).T)`. Both
    gradients thus follow from one product with M, and the hidden layer's own is never formed.
    """
    return _output_and_mask(inputs, weights, kernel)[0]


def _output_and_mask(
    inputs: jax.Array, weights: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    z = product("nd,dm->nm", inputs, weights)
    mask = (z > 0).astype(z.dtype)
    # Written as a matrix times a vector, this makes a CPU's whole step three times as long.
    return (z * mask * kernel.astype(jnp.float32)).sum(1), mask


def _single_output_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inputs, weights, kernel = primals
    output, mask = _output_and_mask(*primals)

    def through_mask(paths: jax.Array, inputs: jax.Array) -> jax.Array:
        return (product("dm,nm->dn", paths, mask, jnp.float32) * inputs.T).sum(0)

    d_inputs, d_weights, d_kernel = (
        jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent
        for primal, tangent in zip(primals, tangents)
    )
    d_output = through_mask(d_weights * kernel + weights * d_kernel, inputs)
    if not isinstance(tangents[0], SymbolicZero):  # only a deeper network pays for this product
        d_output += through_mask(weights * kernel, d_inputs)
    return output, d_output


single_output.defjvp(_single_output_jvp, symbolic_zeros=True)
