"""The head of a traced program as a `Readout`, whatever linear steps follow its product.

The product is kept as two factors, the units and the kernel, and each later step is applied to
the factor that it concerns: a pool to the units, a temperature or a low-rank update to the kernel.
So a readout costs no more than copying the kernel.

Every array here has the axes of the value that it helps to make, with length 1 where it does not
vary along one ("thin"), and then an axis of members.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax.estimators.readout import Readout
from bvdjax.models import layers
from bvdjax.models.layers import Layer, is_activation
from bvdjax.models.program import Step, Value


class NoReadout(ValueError):
    """The head is linear, but is not one kernel and one bias for all examples."""

    def __init__(self) -> None:
        super().__init__(
            "The model's last layer is not one kernel and one bias for all examples: they differ "
            "by position, a window or a mask follows them, or an input is added. So it has no "
            "Readout. decompose works all the same; for a Readout, end with a dense layer."
        )


class Branch(NamedTuple):
    """Stands for `(hidden * kernel).sum(-1)`. Branches with equal `units` have equal `hidden`."""

    units: Hashable
    hidden: jax.Array
    kernel: jax.Array

    def with_hidden(self, hidden: jax.Array) -> "Branch":
        return Branch(object(), hidden, self.kernel)


class Factors(NamedTuple):
    """Stands for the sum of its branches and its bias."""

    branches: list[Branch]
    bias: jax.Array | None


def operands(head: Layer) -> list[Value]:
    """The values whose arrays `factorise` needs."""
    values = [value for product in head.products for value in product.inputs]
    return values + [v for step in head.tail for v in step.inputs if not is_activation(v)]


def factorise(head: Layer, output: Value, arrays: Mapping[Value, jax.Array]) -> Factors:
    """The factors of `output`, in float32 or wider."""
    arrays = {value: _widened(array) for value, array in arrays.items()}
    known = {step.outputs[0]: _first_product(step, arrays) for step in head.products}
    for step in head.tail:
        if any(value.varies and not is_activation(value) for value in step.inputs):
            raise NoReadout
        parts = [
            known[value.origin] if is_activation(value) else _constant(value, step, arrays[value])
            for value in step.inputs
        ]
        if step.name == "split":
            axis, ends = step.params["axis"], np.cumsum([0, *step.params["sizes"]])
            for value, start, stop in zip(step.outputs, ends, ends[1:]):
                known[value] = _sliced(parts[0], {axis: slice(start, stop)})
        elif step.name in layers.PRODUCTS:
            known[step.outputs[0]] = _next_product(step, parts, arrays)
        else:
            known[step.outputs[0]] = _after(step, parts)
    return known[output.origin]


def shares_kernel_along_last_axis(factors: Factors) -> bool:
    """Whether the last axis holds tokens, as when a single output per token has been squeezed."""
    return all(b.hidden.shape[-2] > 1 and b.kernel.shape[-2] == 1 for b in factors.branches)


def as_readout(factors: Factors, shape: tuple[int, ...]) -> Readout:
    """The readout of outputs of shape `[row, *tokens, output]`, whose last axis may be new."""
    (branches, bias), rank = factors, len(shape)
    if branches[0].hidden.ndim == rank:
        branches, bias = _moved(factors, lambda a: a[..., None, :])
    shared = [branch.kernel for branch in branches] + ([] if bias is None else [bias])
    if any(branch.hidden.shape[-2] > 1 for branch in branches) or not all(
        _is_thin(a, range(rank - 1)) for a in shared
    ):
        raise NoReadout
    hidden = [_full(b.hidden, shape, range(rank - 1))[..., 0, :] for b in branches]
    columns = [_full(a, shape, [rank - 1]).reshape(shape[-1], -1).T for a in shared]
    kernel = jnp.concatenate(columns[: len(branches)])
    return Readout(jnp.concatenate(hidden, -1), kernel, None if bias is None else columns[-1][0])


def _after(step: Step, parts: list[Factors]) -> Factors:
    """The factors of a step's result, from those of its operands."""
    name, params, first = step.name, step.params, parts[0]
    before, after = step.inputs[0].shape, step.outputs[0].shape
    if name in layers.IDENTITIES and len(parts) == 1:
        return first
    if name in ("add", "sub"):
        return _sum([first, parts[1] if name == "add" else _negated(parts[1])])
    if name == "neg":
        return _negated(first)
    if name in ("mul", "div"):
        active, constant = parts if first.branches else reversed(parts)
        scale = constant.bias
        assert scale is not None
        return _scaled(active, scale if name == "mul" else 1 / scale)
    if name == "transpose":
        return _transposed(first, params["permutation"])
    is_reshape = name in layers.RESHAPES and math.prod(before) == math.prod(after)
    if is_reshape and not (name == "reshape" and params["dimensions"]):
        return _reshaped(first, before, after)
    if name == "slice":
        strides = params["strides"] or [1] * len(before)
        cuts = map(slice, params["start_indices"], params["limit_indices"], strides)
        return _sliced(first, {a: cut for a, cut in enumerate(cuts) if before[a] != after[a]})
    if name == "reduce_sum":
        kept = tuple(1 if axis in params["axes"] else size for axis, size in enumerate(before))
        return _reshaped(_pooled(first, before, params["axes"]), kept, after)
    if name == "reduce_window_sum" and not np.any(params["padding"]):
        axes = [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
        whole = tuple(1 if axis in axes else size for axis, size in enumerate(before))
        if after == whole and all(params["window_dimensions"][a] == before[a] for a in axes):
            return _pooled(first, before, axes)
    if name == "concatenate":
        return _joined(step, parts, [value.shape for value in step.inputs], params["dimension"])
    if name == "stack":
        shape = (*before[: params["axis"]], 1, *before[params["axis"] :])
        parts = [_reshaped(part, before, shape) for part in parts]
        return _joined(step, parts, [shape] * len(parts), params["axis"])
    raise NoReadout


def _widened(array: jax.Array) -> jax.Array:
    array = jnp.asarray(array)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def _is_thin(array: jax.Array, axes: Sequence[int]) -> bool:
    return all(array.shape[axis] == 1 for axis in axes)


def _full(array: jax.Array, shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """The array with its full length on these axes."""
    return jnp.broadcast_to(
        array, [shape[a] if a in axes else n for a, n in enumerate(array.shape)]
    )


def _constant(value: Value, step: Step, array: jax.Array) -> Factors:
    """An operand that does not depend on the inputs, as a bias that is as thin as can be."""
    if not value.shape and step.name != "stack":
        return Factors([], array.reshape([1] * (len(step.outputs[0].shape) + 1)))
    varying = _varying_axes(value)
    cuts = tuple(slice(None if axis in varying else 1) for axis in range(array.ndim))
    return Factors([], array[cuts][..., None])


def _varying_axes(value: Value) -> list[int]:
    if step := layers.uncast(value).made_by("broadcast_in_dim"):
        return [step.params["broadcast_dimensions"][a] for a in _varying_axes(step.inputs[0])]
    return [axis for axis, size in enumerate(value.shape) if size > 1]


def _aligned(array: jax.Array, product: Step, side: int) -> jax.Array:
    """An operand with the axes of the product's result, one summed axis, and any that it adds."""
    numbers, params = product.params["dimension_numbers"], product.params
    if product.name == "dot_general":
        in_units_order = np.argsort(numbers[0][layers.varying_side(product)])
        summed, axes = [numbers[0][side][i] for i in in_units_order], list(numbers[1][side])
        for each, operand in enumerate(product.inputs):
            used = (*numbers[0][each], *numbers[1][each])
            axes += [
                a if each == side else None for a in range(len(operand.shape)) if a not in used
            ]
    else:
        window = [product.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:]]
        groups = params["feature_group_count"], params["batch_group_count"]
        spread = (*window, *groups, *params["window_strides"], *params["lhs_dilation"])
        if max(spread) > 1 or np.any(params["padding"]):
            raise NoReadout
        outer, channels, *spatial = numbers[side]
        in_spec_order = [None, outer, *spatial] if side else [outer, None, *spatial]
        summed, axes = [channels], [in_spec_order[i] for i in np.argsort(numbers.out_spec)]
    added = range(len(product.inputs[side].shape), array.ndim)
    shape = [1 if axis is None else array.shape[axis] for axis in axes]
    array = array.transpose(*(axis for axis in axes if axis is not None), *summed, *added)
    return array.reshape(*shape, -1, *array.shape[added.start :])


def _first_product(product: Step, arrays: Mapping[Value, jax.Array]) -> Factors:
    side, numbers = layers.varying_side(product), product.params["dimension_numbers"]
    hidden, kernel = (_aligned(arrays[product.inputs[s]], product, s) for s in (side, 1 - side))
    order = tuple(numbers[1][side]) if product.name == "dot_general" else numbers
    return Factors([Branch((layers.units_of(product), order), hidden, kernel)], None)


def _next_product(
    product: Step, parts: list[Factors], arrays: Mapping[Value, jax.Array]
) -> Factors:
    """A product that follows another, as LoRA's second one does, multiplies the kernel."""
    side, summed = layers.varying_side(product), layers.units_of(product).axes
    (branches, bias), shape = parts[side], product.inputs[side].shape
    weights = _aligned(arrays[product.inputs[1 - side]], product, 1 - side)
    has_batch_axes = product.name == "dot_general" and product.params["dimension_numbers"][1][0]
    if has_batch_axes or not all(_is_thin(branch.hidden, summed) for branch in branches):
        raise NoReadout

    def times_weights(array: jax.Array) -> jax.Array:
        array = _aligned(_full(array, shape, summed), product, side)
        return jnp.einsum("...km,...k->...m", array, weights, precision="highest")

    branches = [
        Branch(units, _aligned(hidden, product, side)[..., 0, :], times_weights(kernel))
        for units, hidden, kernel in branches
    ]
    return Factors(branches, None if bias is None else times_weights(bias))


def _sum(parts: list[Factors]) -> Factors:
    branches: dict[Hashable, Branch] = {}
    for branch in (branch for part in parts for branch in part.branches):
        key = branch.units, branch.hidden.shape
        if key in branches:
            branch = branch._replace(kernel=branches[key].kernel + branch.kernel)
        branches[key] = branch
    biases = [part.bias for part in parts if part.bias is not None]
    return Factors(list(branches.values()), functools.reduce(jnp.add, biases) if biases else None)


def _negated(factors: Factors) -> Factors:
    return _scaled(factors, jnp.float32(-1))


def _scaled(factors: Factors, scale: jax.Array) -> Factors:
    axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
    branches = [
        branch.with_hidden(branch.hidden * scale)
        if axes and all(branch.hidden.shape[axis] > 1 for axis in axes)
        else branch._replace(kernel=branch.kernel * scale)
        for branch in factors.branches
    ]
    return Factors(branches, None if factors.bias is None else factors.bias * scale)


def _moved(
    factors: Factors,
    move: Callable[[jax.Array], jax.Array],
    changes: Callable[[jax.Array], bool] = lambda hidden: False,
) -> Factors:
    """Move the entries of every array. `changes` says whether that reorders or drops units."""
    branches = [
        Branch(object() if changes(hidden) else units, move(hidden), move(kernel))
        for units, hidden, kernel in factors.branches
    ]
    return Factors(branches, None if factors.bias is None else move(factors.bias))


def _transposed(factors: Factors, order: Sequence[int]) -> Factors:
    def changes(hidden: jax.Array) -> bool:
        long_axes = [axis for axis in order if hidden.shape[axis] > 1]
        return long_axes != sorted(long_axes)

    return _moved(factors, lambda array: array.transpose(*order, len(order)), changes)


def _sliced(factors: Factors, cuts: dict[int, slice]) -> Factors:
    def cut(array: jax.Array) -> jax.Array:
        applied = {axis: part for axis, part in cuts.items() if array.shape[axis] > 1}
        return array[tuple(applied.get(axis, slice(None)) for axis in range(array.ndim))]

    return _moved(factors, cut, lambda hidden: not _is_thin(hidden, list(cuts)))


def _reshaped(factors: Factors, before: Sequence[int], after: Sequence[int]) -> Factors:
    # The shapes fall into groups of axes that hold the same entries, and end at the same strides.
    ends = [np.cumprod(shape, dtype=int) for shape in (before, after)]
    old_groups, new_groups = (
        np.searchsorted(np.intersect1d(ends[0], ends[1]), end) for end in ends
    )

    def reshape(array: jax.Array) -> jax.Array:
        varying = {group for group, size in zip(old_groups, array.shape) if size > 1}
        array = _full(array, before, [a for a, group in enumerate(old_groups) if group in varying])
        shape = [size if group in varying else 1 for group, size in zip(new_groups, after)]
        return array.reshape(*shape, array.shape[-1])

    return _moved(factors, reshape)


def _pooled(factors: Factors, shape: Sequence[int], axes: Sequence[int]) -> Factors:
    """The sum over some axes, which keep a length of 1."""
    axes, count = tuple(axes), math.prod(shape[axis] for axis in axes)
    branches = []
    for branch in factors.branches:
        if any(branch.hidden.shape[a] > 1 and branch.kernel.shape[a] > 1 for a in axes):
            raise NoReadout
        if not _is_thin(branch.hidden, axes):
            branch = branch.with_hidden(branch.hidden.mean(axes, keepdims=True))
        branches.append(branch._replace(kernel=count * branch.kernel.mean(axes, keepdims=True)))
    bias = factors.bias
    return Factors(branches, None if bias is None else count * bias.mean(axes, keepdims=True))


def _joined(step: Step, parts: list[Factors], shapes: list[tuple[int, ...]], axis: int) -> Factors:
    """Concatenated outputs: of one head that was called for each token, or of several heads."""
    branches, bias = parts[0]
    shared = [branch.kernel for branch in branches] + ([] if bias is None else [bias])
    if branches and all(_is_thin(a, [axis]) for a in shared) and layers.is_one_layer(step.inputs):
        joined = []
        for index, branch in enumerate(branches):
            calls = [_full(p.branches[index].hidden, s, [axis]) for p, s in zip(parts, shapes)]
            joined.append(branch.with_hidden(jnp.concatenate(calls, axis)))
        return Factors(joined, bias)

    padded, ends = [], np.cumsum([shape[axis] for shape in shapes])
    for (branches, bias), shape, end in zip(parts, shapes, ends):
        if not all(_is_thin(branch.hidden, [axis]) for branch in branches):
            raise NoReadout
        widths = [(0, 0)] * (len(shape) + 1)
        widths[axis] = end - shape[axis], ends[-1] - end
        branches = [
            b._replace(kernel=jnp.pad(_full(b.kernel, shape, [axis]), widths)) for b in branches
        ]
        bias = None if bias is None else jnp.pad(_full(bias, shape, [axis]), widths)
        padded.append(Factors(branches, bias))
    return _sum(padded)
