"""Faster forms, on a CPU, of the convolutions and pools in users' models.

They replace equations of the traced training program, in which gradients are already convolutions
like any other. Each is there because XLA's own form made a whole model's step much slower.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from bvdjax.models import jaxprs
from bvdjax.types import PyTree

FEW_IMAGES = 16
MOST_TAPS = 49  # positions of a window, each of which becomes an operation of its own

type Params = dict[str, Any]  # of an equation


def with_cpu_forms(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, with the same results up to rounding."""

    @functools.wraps(function)
    def rewritten(*arguments: PyTree) -> PyTree:
        traced = jax.jit(function).trace(*arguments)
        jaxpr = _rewritten(jaxprs.expanded(traced))
        results = core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return rewritten


def _rewritten(value: Any) -> Any:
    """A traced program with its equations replaced. Any other value stays as it is."""
    if type(value) is tuple:  # such as the branches of a cond
        return tuple(map(_rewritten, value))
    if not isinstance(value, core.Jaxpr):
        return value
    return value.replace(eqns=[_replaced(equation) for equation in value.eqns])


def _replaced(equation: core.JaxprEqn) -> core.JaxprEqn:
    params = equation.params
    form: Callable[..., jax.Array]
    if equation.primitive is lax.conv_general_dilated_p:
        form = _convolution
    elif (
        equation.primitive is lax.select_and_scatter_add_p
        and params["select_prim"] is lax.ge_p
        and math.prod(params["window_dimensions"]) <= MOST_TAPS
    ):
        form = _max_pool_gradient
    else:
        return equation.replace(params={name: _rewritten(v) for name, v in params.items()})
    call = jax.jit(functools.partial(form, params))
    (new,) = jax.make_jaxpr(call)(*(operand.aval for operand in equation.invars)).eqns
    return new.replace(invars=equation.invars, outvars=equation.outvars)


def _convolution(params: Params, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Any convolution, done with the channels last.

    XLA is fast for that order of axes, and transposes others into it, but only outside loops. A
    gradient's convolutions have other orders, and in a loop run 25 times slower.
    """
    given, last = params["dimension_numbers"], x.ndim - 1
    result = jax.eval_shape(functools.partial(lax.conv_general_dilated_p.bind, **params), x, kernel)
    image_axes = (0, last, *range(1, last))
    wanted = lax.ConvDimensionNumbers(image_axes, (last, last - 1, *range(last - 1)), image_axes)
    params = params | {"dimension_numbers": wanted}
    x = x.transpose(np.array(given.lhs_spec)[np.argsort(wanted.lhs_spec)])
    kernel = kernel.transpose(np.array(given.rhs_spec)[np.argsort(wanted.rhs_spec)])
    positions = [result.shape[axis] for axis in given.out_spec[2:]]
    taps, filters = kernel.shape[:-2], kernel.shape[-1]
    shape = result.shape[given.out_spec[0]], *positions, filters
    is_kernel_gradient = given.lhs_spec[0] != 0  # where the channels stand in for the batch

    if 1 < params["feature_group_count"] == x.shape[-1] == filters and math.prod(taps) <= MOST_TAPS:
        out = _depthwise(params, x, kernel, positions)
    elif 1 < params["batch_group_count"] == len(x) == filters and math.prod(positions) <= MOST_TAPS:
        out = _depthwise_kernel_gradient(params, x, kernel, positions)
    elif is_kernel_gradient and params["feature_group_count"] == 1:
        out = _kernel_gradient(params, x, kernel, shape)
    elif _gains_from_pairs(params, kernel, positions):
        out = _in_pairs(params, x, kernel).reshape(shape)
    else:
        out = lax.conv_general_dilated_p.bind(x, kernel, **params)
    return out.astype(result.dtype).transpose(np.array(image_axes)[np.argsort(given.out_spec)])


def _kernel_gradient(
    params: Params, x: jax.Array, cotangent: jax.Array, shape: Sequence[int]
) -> jax.Array:
    """A sum over a few images at a time, whose transposes and windows then stay in the cache.

    Here `x` is `[channel, ..., image]`, and the cotangent is `[..., image, filter]`.
    """
    unpadded = {"padding": ((0, 0),) * (x.ndim - 2), "lhs_dilation": (1,) * (x.ndim - 2)}
    count = max(1, min(math.ceil(x.shape[-1] / FEW_IMAGES), x.size // math.prod(shape)))

    def cut(images: jax.Array) -> jax.Array:
        images = jnp.pad(images, [(0, -len(images) % count)] + [(0, 0)] * (x.ndim - 1))
        return images.reshape(count, -1, *images.shape[1:])

    def add_block(total: jax.Array, block: PyTree) -> tuple[jax.Array, None]:
        images, cotangents = _padded(params, block[0]), block[1]
        operands = images.swapaxes(0, -1), jnp.moveaxis(cotangents, 0, -2)
        return total + lax.conv_general_dilated_p.bind(*operands, **params | unpadded), None

    blocks = cut(x.swapaxes(0, -1)), cut(jnp.moveaxis(cotangent, -2, 0))
    return lax.scan(add_block, jnp.zeros(shape, jnp.result_type(x, jnp.float32)), blocks)[0]


def _gains_from_pairs(params: Params, kernel: jax.Array, positions: Sequence[int]) -> bool:
    if not positions or positions[-1] % 2:
        return False
    groups = params["feature_group_count"] * params["batch_group_count"]
    is_plain = groups == params["window_strides"][-1] == params["rhs_dilation"][-1] == 1
    width, channels, filters = kernel.shape[-3:]
    return is_plain and filters < 32 and (channels < 8 or width >= 5)


def _in_pairs(params: Params, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Two neighbouring outputs at once, as twice the filters. Too few leave vector lanes idle."""
    untouched = [(0, 0)] * (kernel.ndim - 3)
    shifted = [jnp.pad(kernel, [*untouched, ends, (0, 0), (0, 0)]) for ends in ((0, 1), (1, 0))]
    strides = {"window_strides": (*params["window_strides"][:-1], 2)}
    return lax.conv_general_dilated_p.bind(x, jnp.concatenate(shifted, -1), **params | strides)


def _depthwise(
    params: Params, x: jax.Array, kernel: jax.Array, positions: Sequence[int]
) -> jax.Array:
    """A sum of shifted copies of the images, each times one weight for each channel."""
    x = _padded(params, x).astype(jnp.result_type(x, jnp.float32))
    size, steps = [len(x), *positions], [1, *params["window_strides"]]
    terms = (
        _block(x, [0, *np.multiply(tap, params["rhs_dilation"])], steps, size) * kernel[tap][0]
        for tap in np.ndindex(kernel.shape[:-2])
    )
    return functools.reduce(operator.add, terms)


def _depthwise_kernel_gradient(
    params: Params, x: jax.Array, cotangent: jax.Array, taps: Sequence[int]
) -> jax.Array:
    """Here `x` is `[channel, ..., image]`, and the cotangent is `[..., image, channel]`."""
    images = _padded(params, x.swapaxes(0, -1))
    cotangents = jnp.moveaxis(cotangent, -2, 0).astype(jnp.result_type(x, jnp.float32))
    starts = [np.multiply(tap, params["window_strides"]).tolist() for tap in np.ndindex(*taps)]

    def add_image(sums: list[jax.Array], pair: PyTree) -> tuple[list[jax.Array], None]:
        image, cotangent = pair
        blocks = [_block(image, at, params["rhs_dilation"], cotangent.shape[:-1]) for at in starts]
        return [total + block * cotangent for total, block in zip(sums, blocks)], None

    zeros = [jnp.zeros_like(cotangents[0])] * len(starts)
    sums, _ = lax.scan(add_image, zeros, (images, cotangents))
    return jnp.stack([total.reshape(-1, len(x)).sum(0) for total in sums]).reshape(1, *taps, -1)


def _max_pool_gradient(params: Params, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    """Each window's cotangent goes to the first of its largest entries."""
    window, strides = params["window_dimensions"], params["window_strides"]
    taps = list(np.ndindex(*window))
    padded = lax.pad(
        x, jnp.array(-np.inf, x.dtype), [(low, high, 0) for low, high in params["padding"]]
    )
    largest = _block(padded, taps[0], strides, cotangent.shape)
    winner = jnp.zeros(cotangent.shape, jnp.int32)
    for index, tap in enumerate(taps[1:], 1):
        entry = _block(padded, tap, strides, cotangent.shape)
        winner, largest = jnp.where(entry > largest, index, winner), jnp.maximum(entry, largest)

    # Cut the window into tiles the size of its stride. One tile of every window covers the input
    # without overlap, so it is laid out by a broadcast, with each axis split in two.
    tiles = [math.ceil(size / stride) for size, stride in zip(window, strides)]
    indices = np.full(np.multiply(tiles, strides), -1, np.int32)
    indices[tuple(map(slice, window))] = np.arange(len(taps)).reshape(window)
    across, within = tuple(range(0, 2 * x.ndim, 2)), tuple(range(1, 2 * x.ndim, 2))
    margins = [(count - 1, count - 1) for count in tiles]
    size = [windows + count - 1 for windows, count in zip(cotangent.shape, tiles)]
    stored = lax.optimization_barrier([jnp.pad(a, margins) for a in (winner, cotangent)])
    gradient = jnp.zeros((), x.dtype)
    for tile in np.ndindex(*tiles):
        start, corner = np.subtract(tiles, tile) - 1, np.multiply(tile, strides)
        winner, cotangent = (
            jnp.expand_dims(_block(a, start.tolist(), [1] * x.ndim, size), within) for a in stored
        )
        tile_indices = np.expand_dims(indices[tuple(map(slice, corner, corner + strides))], across)
        gradient += jnp.where(winner == tile_indices, cotangent, 0)
    gradient = lax.optimization_barrier(gradient).reshape(np.multiply(size, strides))
    borders = [
        (-low, wanted + low - got, 0)
        for (low, _), wanted, got in zip(params["padding"], x.shape, gradient.shape)
    ]
    return lax.pad(gradient, jnp.zeros((), x.dtype), borders)


def _padded(params: Params, images: jax.Array) -> jax.Array:
    """With a convolution's padding and dilation, and stored, so that no reader does that again."""
    borders = [(*ends, step - 1) for ends, step in zip(params["padding"], params["lhs_dilation"])]
    padded = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *borders, (0, 0, 0)])
    return lax.optimization_barrier(padded)


def _block(
    x: jax.Array, start: Sequence[int], step: Sequence[int], size: Sequence[int]
) -> jax.Array:
    """A strided block of the leading axes."""
    for axis, (first, stride, count) in enumerate(zip(start, step, size)):
        if count < x.shape[axis]:
            x = lax.slice_in_dim(x, int(first), int(first) + (count - 1) * stride + 1, stride, axis)
    return x
