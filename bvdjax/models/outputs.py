"""Which of the things that a model returns is its prediction, and which logits lie behind it."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from bvdjax.models import layers
from bvdjax.models.program import Value, steps_behind
from bvdjax.types import PyTree

# A position, a key or an attribute's name, or a function of all that the model returns.
type Choice = int | str | Callable[[PyTree], jax.Array] | None

_HOW = "to from_linen, from_nnx, from_equinox, from_keras or from_function"


def choose_prediction(returned: PyTree, choice: int | str | None) -> Value:
    """The prediction among the values that a model returns."""
    if isinstance(returned, Value):
        return returned
    if isinstance(returned, tuple | list):
        entries = dict(enumerate(returned)) | dict(zip(getattr(returned, "_fields", ()), returned))
        choice = choice + len(returned) if isinstance(choice, int) and choice < 0 else choice
    else:
        entries = dict(
            returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
        )
    arrays = {name: entry for name, entry in entries.items() if isinstance(entry, Value)}
    chosen = _default(arrays, entries) if choice is None else choice
    if chosen not in arrays:
        shapes = ", ".join(f"{name!r} of shape {value.shape}" for name, value in arrays.items())
        problem = "it is not clear which is" if choice is None else f"{choice!r} is not there as"
        raise ValueError(
            f"The model returns a {type(returned).__name__} with {shapes or 'no array'}, and "
            f"{problem} the prediction. Pass output= {_HOW}: an index, a key, or a function that "
            "picks it."
        )
    return arrays[chosen]


def _default(
    arrays: dict[int | str, Value], entries: Mapping[int | str, PyTree]
) -> int | str | None:
    """The entry "logits", the only entry, or a first one that no other has a better claim than."""
    if "logits" in arrays:
        return "logits"
    if len(entries) == 1:
        return next(iter(entries))
    if 0 not in arrays or not _is_prediction(first := arrays[0]):
        return None
    behind_first = steps_behind([first])
    for other in filter(_is_prediction, arrays.values()):
        if other is first or other.origin.step in behind_first:
            continue
        between = set(steps_behind([other])) - set(behind_first)
        reads_first = any(first.origin is v.origin for step in between for v in step.inputs)
        is_embedding = reads_first and any(map(layers.is_product, between))
        is_value_head = _columns(first) == 1 < _columns(other)
        if is_embedding or is_value_head:
            return None
    return 0


def _is_prediction(value: Value) -> bool:
    """Whether it could be one: it comes from a linear layer, or from a loop that may hold one."""
    if not value.shape or not jnp.issubdtype(value.aval.dtype, jnp.floating):
        return False
    obstacles = layers.last_layer(logits_behind(value)).obstacles
    return all(obstacle.made_by("scan") for obstacle in obstacles)


def _columns(value: Value) -> int:
    return value.shape[-1] if len(value.shape) > 1 else 1


def logits_behind(value: Value) -> Value:
    """The input of a final softmax, log_softmax, log of a softmax or single sigmoid.

    Cross-entropy is the same from there, and is exact where probabilities would round to 0.
    """
    plain = layers.uncast(value)
    if _columns(value) == 1:
        sigmoid = plain.made_by("logistic")
        return sigmoid.inputs[0] if sigmoid else value
    if step := plain.made_by("log"):
        logits = _softmax_input(step.inputs[0])
    else:
        logits = _softmax_input(plain) or _unshifted(plain)
    return (_unshifted(logits) or logits) if logits else value


def _softmax_input(value: Value) -> Value | None:
    division = layers.uncast(value).made_by("div")
    if division is None or not _summarises(*division.inputs):
        return None
    total = layers.uncast(division.inputs[1])
    while step := total.made_by(*layers.RESHAPES):
        total = layers.uncast(step.inputs[0])
    exp = layers.uncast(division.inputs[0]).made_by("exp")
    return exp.inputs[0] if exp and total.made_by("reduce_sum") else None


def _unshifted(value: Value) -> Value | None:
    """`z`, if `value` is `z` less one number for each example that is computed from `z`."""
    step = layers.uncast(value).made_by("sub")
    return step.inputs[0] if step and _summarises(*step.inputs) else None


def _summarises(array: Value, summary: Value) -> bool:
    """Whether `summary` is computed from `array`, and has one number for each of its last axes."""
    is_shaped_so = summary.shape == (*array.shape[:-1], 1)
    return is_shaped_so and layers.uncast(array).origin.step in steps_behind([summary])
