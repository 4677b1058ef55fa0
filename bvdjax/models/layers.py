"""Finding linear layers in a traced program: the head, and those before it.

A linear layer is a matrix product or a convolution with exactly one operand that depends on the
inputs. That operand holds the layer's units. The head is the last such layer, and all that follows
it must be linear too.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bvdjax.models.program import INPUTS, WEIGHTS, Step, Value, steps_behind

PRODUCTS = ("dot_general", "conv_general_dilated")
IDENTITIES = ("convert_element_type", "copy", "name", "sharding_constraint", "device_put")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")

# Primitives that are linear in all their operands together.
_LINEAR = (
    *IDENTITIES,
    *RESHAPES,
    *("add", "sub", "neg", "reduce_sum", "reduce_window_sum", "cumsum", "concatenate", "stack"),
    *("transpose", "slice", "split", "unstack", "rev", "pad", "tile"),
)
_FAMILIAR_NAMES = {"logistic": "a sigmoid", "max": "a relu or a clip", "reduce_max": "a max-pool"}


class InsideLoop(ValueError):
    """The layer is in the body of a loop, so it is found only if the loop is unrolled."""


class Units(NamedTuple):
    """A linear layer's input, and the axes of it that the layer sums over."""

    value: Value
    axes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.value.shape[axis] for axis in self.axes)


class Layer(NamedTuple):
    """The last linear layer before some value.

    Attributes:
        units: Its inputs. There are several if it adds up branches, or is called more than once.
        products: The products that read those units.
        tail: The linear steps from there to the value.
        obstacles: Whatever else the value depends on, other than through a linear layer.
    """

    units: list[Units]
    products: list[Step]
    tail: list[Step]
    obstacles: list[Value]


def is_activation(value: Value) -> bool:
    """Whether the network computes it. A mask or an offset comes from the inputs alone."""
    return {INPUTS, WEIGHTS} <= value.sources


def is_product(step: Step) -> bool:
    """Whether it is a matrix product or a convolution of something that varies with weights."""
    return step.name in PRODUCTS and step.inputs[0].varies != step.inputs[1].varies


def varying_side(product: Step) -> int:
    """Which operand of a product depends on the inputs."""
    return int(product.inputs[1].varies)


def uncast(value: Value) -> Value:
    """The floating-point array that `value` is a copy of, perhaps in another precision."""
    while (step := value.made_by(*IDENTITIES)) and _is_float(step.inputs[0]):
        value = step.inputs[step.outputs.index(value.origin)]
    return value


def units_of(product: Step) -> Units:
    """What a product reads."""
    side, numbers = varying_side(product), product.params["dimension_numbers"]
    axes = numbers[0][side] if product.name == "dot_general" else [numbers[side][1]]
    return Units(uncast(product.inputs[side]), tuple(sorted(map(int, axes))))


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)


def _is_linear(step: Step) -> bool:
    """Whether it is linear in its activations, if its other operands are held fixed."""
    active = [is_activation(value) for value in step.inputs]
    if step.name in ("mul", *PRODUCTS):
        return sum(active) == 1
    if step.name in ("div", "gather", "dynamic_slice"):
        return not any(active[1:])
    if step.name == "select_n":
        return not active[0]
    return step.name in _LINEAR and _is_float(step.outputs[0])


def weight_names(product: Step) -> list[str]:
    """The paths of the weights that a product multiplies by."""
    return sorted(product.inputs[1 - varying_side(product)].sources - {WEIGHTS})


def last_layer(value: Value, path: str | None = None) -> Layer:
    """Walk back from `value` through linear steps, to the last products or to those at `path`."""
    prefix = f"{path}/" if path and path != "." else ""
    products, tail, obstacles, pending = set(), set(), [], [value]
    while pending:
        value = pending.pop().origin
        step = value.step
        if step in products or step in tail:
            continue
        if step and is_product(step) and (not prefix or _has_weights_under(step, prefix)):
            products.add(step)
        elif step and _is_linear(step):
            tail.add(step)
            pending += filter(is_activation, step.inputs)
        else:
            obstacles.append(value)

    last = sorted(products, key=lambda step: step.number)
    units = []
    for product in last:
        if detour := _detour(product, last):
            first = [step for step in detour if is_product(step)][-1]
            products = (products - {product}) | {first}
            tail |= set(detour[: detour.index(first)])
        else:
            units.append(units_of(product))
    return Layer(list(dict.fromkeys(units)), _in_order(products), _in_order(tail), obstacles)


def _in_order(steps: set[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.number)


def _has_weights_under(product: Step, prefix: str) -> bool:
    return any(f"{name}/".startswith(prefix) for name in weight_names(product))


def _detour(product: Step, products: list[Step]) -> list[Step]:
    """The steps from `product` back to another one's units, if it ends a low-rank path (LoRA)."""
    others = {units_of(other).value for other in products if other is not product}
    steps, value = [product], product.inputs[varying_side(product)]
    while value not in others:
        step = value.origin.step
        if step is None or step in products or not (is_product(step) or _is_linear(step)):
            return []
        varying = [operand for operand in step.inputs if operand.varies]
        if len(varying) != 1:
            return []
        steps.append(step)
        value = varying[0]
    return steps if sum(map(is_product, steps)) > 1 else []


def find_head(output: Value, path: str | None = None) -> Layer:
    """The model's last linear layer, or a refusal that says what is in the way."""
    head = last_layer(output, path)
    if head.products and not head.obstacles:
        return head
    steps = [value.step for value in head.obstacles if value.step]
    if any(step.name == "scan" and step.contains(*PRODUCTS) for step in steps):
        raise InsideLoop("The model's last linear layer is inside a loop. Apply it after the loop.")
    if path is not None:
        names = [name for product in find_head(output).products for name in weight_names(product)]
        raise ValueError(
            f"The model's output is no linear function of a layer at {path!r}. Its last layer has "
            f"the weights {names}. Leave out layer=."
        )
    if head.products:
        raise ValueError(
            "The model's output is not linear in its last layer's units: a skip connection goes "
            "around that layer, or a log_softmax follows it. Join a skip connection to the layer's "
            "input with jnp.concatenate. For a log_softmax, pass loss='cross_entropy'."
        )
    if not steps or not any(step.contains(*PRODUCTS) for step in steps_behind([output])):
        raise ValueError(
            "The model's output comes from no matrix product or convolution of its inputs, so it "
            "has no last layer. Write that layer as hidden @ kernel."
        )
    step = steps[0]
    if step.name in ("cond", "while", "pallas_call", "shard_map") and step.contains(*PRODUCTS):
        raise ValueError(
            f"The model's last linear layer is inside a {step.name}. Apply it afterwards, or "
            "describe it with from_function(apply, readout=)."
        )
    raise ValueError(
        f"The model's output is not linear in its last layer's units, since {_describe(step)} "
        "follows that layer. Make the model return the layer's raw output: values, logits or "
        "log-rates, with any pooling before it. Only loss='cross_entropy' sees through a final "
        "softmax, log_softmax or single sigmoid."
    )


def _describe(step: Step) -> str:
    if step.name == "div" and step.inputs[0].made_by("exp"):
        return "a softmax"
    if step.name in ("mul", *PRODUCTS):
        return "a product of two activations"
    return _FAMILIAR_NAMES.get(step.name, f"the operation {step.name}")


def units_at(output: Value, head: Layer, depth: int) -> list[Units]:
    """The inputs of the linear layer that is `depth` from the end, where the head is 1.

    Products that read the same array, such as attention's query, key and value, are one layer.
    """
    if depth == 1:
        return head.units
    steps = steps_behind([output])
    counted = {*head.products, *head.tail}
    for step in steps:
        if step.name == "add" and all(map(is_activation, step.inputs)):
            counted |= {inner for inner in last_layer(step.outputs[0]).tail if is_product(inner)}
    layers = [head.units]
    for step in reversed(steps):
        if is_product(step) and step not in counted:
            if not any(units_of(step) in layer for layer in layers):
                layers.append([units_of(step)])
        elif step.name not in PRODUCTS and step.outputs[0].varies and step.contains(*PRODUCTS):
            raise (InsideLoop if step.name == "scan" else ValueError)(
                f"The linear layers before depth {len(layers)} are inside a {step.name}, where "
                f"their units cannot be reached. Pass depth={len(layers)} or less."
            )
        if len(layers) == depth:
            return layers[-1]
    raise ValueError(
        f"depth is {depth}, but the model has {len(layers)} linear layer(s) on the way to its "
        f"output. Pass depth={len(layers)} or less."
    )


def is_one_layer(values: list[Value]) -> bool:
    """Whether these values are the same weights applied to different units."""
    return len({_derivation(value) for value in values}) == 1


def _derivation(value: Value) -> Hashable:
    """How a value is computed, leaving out the units of its last linear layer."""
    value = value.origin
    step = value.step
    if step is None:
        is_number = not (value.shape or isinstance(value.array, jax.Array))
        return value.sources or (float(value.array) if is_number else id(value.array))
    if is_product(step):
        operands = [_derivation(step.inputs[1 - varying_side(step)])]
        return step.name, str(step.params), *operands
    operands = [_derivation(operand) for operand in step.inputs]
    if step.name == "concatenate" and value.varies and len(set(operands)) == 1:
        return operands[0]
    return step.name, str(step.params), step.outputs.index(value), *operands
