"""The Hopper kernels as one JAX function, for any sizes and under any transform.

Each kernel stands beside its formula in plain JAX. The formula serves when a program is lowered
for another platform, and gives the kernel's own derivatives. Past `pooled_relu`, all arrays have
the same leading axes, one for each `vmap`, and the names are those of `hopper.py`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bvdjax.models import hopper
from bvdjax.types import PyTree

PLATFORM = "cuda"  # where the kernels run; JAX's GPU interpreter runs them on "cpu"


def pooled_relu(windows: jax.Array, weights: jax.Array) -> jax.Array:
    """`pooling.fused`. Pads to the kernels' sizes, since zero patches and units add nothing."""
    (images, positions, _), units = windows.shape, weights.shape[1]
    extra_positions = max(-positions % hopper.POSITIONS, hopper.FEWEST_POSITIONS - positions)
    patches = jnp.pad(windows, [(0, -images % hopper.IMAGES), (0, extra_positions), (0, 0)])
    weights = jnp.pad(weights.T, [(0, -units % hopper.UNITS), (0, 0)])
    groups = [weights[at : at + hopper.MOST_UNITS] for at in range(0, units, hopper.MOST_UNITS)]
    sums = jnp.concatenate([_sums(patches, group) for group in groups], axis=1)
    return sums[:images, :units] / positions


def _einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32))


def _mask(patches: jax.Array, weights: jax.Array) -> jax.Array:
    return (_einsum("...ipd,...ud->...ipu", patches, weights) > 0).astype(patches.dtype)


def _forward_formula(patches: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    s = _einsum("...ipu,...ipd->...iud", _mask(patches, weights), patches)
    return (s * weights[..., None, :, :]).sum(-1), s.astype(patches.dtype)


def _backward_formula(patches: jax.Array, weights: jax.Array, g: jax.Array) -> jax.Array:
    scaled_mask = _mask(patches, weights) * g[..., None, :].astype(patches.dtype)
    return _einsum("...ipu,...ud->...ipd", scaled_mask, weights).astype(patches.dtype)


def _all_mapped(arrays: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """The arguments of a `vmap`, each with the mapped axis first, copied if it had none."""
    size = next(a.shape[axis] for a, axis in zip(arrays, axes) if axis is not None)
    return [batching.bdim_at_front(a, axis, size) for a, axis in zip(arrays, axes)]


def _as_function(
    kernel: Callable[..., PyTree], formula: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """A function that any number of `vmap`s turn into a single launch of `kernel`."""

    def launch(*arrays: jax.Array) -> PyTree:
        leading = arrays[0].shape[:-3]
        results = kernel(*(a.reshape(-1, *a.shape[len(leading) :]) for a in arrays))
        return jax.tree.map(lambda a: a.reshape(*leading, *a.shape[1:]), results)

    @jax.custom_batching.custom_vmap
    def mappable(*arrays: jax.Array) -> PyTree:
        return lax.platform_dependent(*arrays, default=formula, **{PLATFORM: launch})

    @mappable.def_vmap
    def _(size: int, mapped: list[bool], *arrays: jax.Array) -> PyTree:
        results = mappable(*_all_mapped(arrays, [0 if flag else None for flag in mapped]))
        return results, jax.tree.map(lambda _: True, results)

    # Under jit, the platform is that of the arguments even in an eager call.
    function = jax.custom_jvp(jax.jit(mappable))
    function.defjvp(functools.partial(jax.jvp, formula))
    return function


_forward = _as_function(hopper.forward, _forward_formula)
_backward = _as_function(hopper.backward, _backward_formula)


@jax.custom_jvp
def _sums(patches: jax.Array, weights: jax.Array) -> jax.Array:
    return _forward(patches, weights.astype(patches.dtype))[0]


@_sums.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    patches, weights = primals[0], primals[1].astype(primals[0].dtype)
    sums, s = _forward(patches, weights)
    return sums, _tangent_p.bind(patches, weights, s, *tangents)


def _tangent(
    patches: jax.Array, weights: jax.Array, s: jax.Array, d_patches: jax.Array, d_weights: jax.Array
) -> jax.Array:
    """The change in the sums, which is linear in the last two arguments."""
    d_products = _einsum("...ipd,...ud->...ipu", d_patches, weights)
    through_patches = (_mask(patches, weights) * d_products).sum(-2)
    return through_patches + (s * d_weights[..., None, :, :]).sum(-1)


def _weighted_sum(s: jax.Array, g: jax.Array) -> jax.Array:
    """The sum over images of `g * S`. Unless it is flat, XLA first stores a transposed copy."""
    *leading, images, units, depth = s.shape
    flat = s.reshape(*leading, images, units * depth) * jnp.repeat(g, depth, axis=-1)
    return flat.sum(-2).reshape(*leading, units, depth)


def _transposed_tangent(g: jax.Array, *arguments: jax.Array) -> list[jax.Array | None]:
    patches, weights, s, d_patches, d_weights = arguments
    g = ad.instantiate_zeros(g)
    by_patches = _backward(patches, weights, g) if ad.is_undefined_primal(d_patches) else None
    by_weights = _weighted_sum(s, g) if ad.is_undefined_primal(d_weights) else None
    return [None, None, None, by_patches, by_weights]


def _batched_tangent(
    _: object, arrays: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return _tangent_p.bind(*arrays), None
    return _tangent_p.bind(*_all_mapped(arrays, axes)), 0


# Only a primitive can have a transpose of its own and also work under `vmap`. A `custom_vjp` would
# rule out forward mode.
_tangent_p = Primitive("pooled_relu_tangent")
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(
    lambda patches, weights, s, *tangents: jax.core.ShapedArray(s.shape[:-1], jnp.float32)
)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
batching.fancy_primitive_batchers[_tangent_p] = _batched_tangent
ad.primitive_transposes[_tangent_p] = _transposed_tangent
ad.primitive_jvps[_tangent_p] = lambda primals, tangents: jax.jvp(
    _tangent, tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
)
