"""Calling a user's model with the arguments that it asks for."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter

import jax

from bvdjax.types import Inputs, PyTree

_KEY = re.compile(r"(\w+_)?(key|rngs?)")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., PyTree], skip: int = 0) -> dict[str, Parameter]:
    """A function's parameters by name, without its first `skip` ones."""
    parameters = list(inspect.signature(function).parameters.values())
    return {p.name: p for index, p in enumerate(parameters) if index >= skip or p.kind in _VARIADIC}


def builders_parameters(builder: Callable[..., PyTree]) -> dict[str, Parameter]:
    """The parameters of a function, a class or a `partial`. NNX's metaclass hides `__init__`'s."""
    partial = functools.partial(builder)
    if not isinstance(partial.func, type):
        return parameters_of(builder)
    init = inspect.getattr_static(partial.func, "__init__")
    return parameters_of(functools.partial(init, None, *partial.args, **partial.keywords))


def arguments_for(
    parameters: Mapping[str, Parameter],
    x: Inputs,
    given: Mapping[str, object],
    key_for: Callable[[str], object],
    training: bool,
) -> tuple[list[PyTree], dict[str, PyTree]]:
    """The positional and keyword arguments of one call.

    Args:
        parameters: Those of the function to call.
        x: The inputs, which go to the parameters that nothing else fills.
        given: Switches and the like, by name.
        key_for: Gives the random key for a parameter such as `key` or `rngs`.
        training: In evaluation, a key is passed only if it is required.
    """
    free = [
        p
        for p in parameters.values()
        if p.name not in given and p.kind not in _VARIADIC and not isinstance(p.default, bool)
    ]
    keys = [p for p in free if _KEY.fullmatch(p.name) and not (isinstance(x, dict) and p.name in x)]
    slots = [p for p in free if p not in keys]
    if isinstance(x, tuple) and len(slots) < len(x) <= len(free) and len(slots) > 1:
        slots, keys = free, []  # as in attention's (query, key, value)
    args, kwargs = _place_inputs(parameters, slots, x)
    kwargs |= {p.name: key_for(p.name) for p in keys if training or p.default is p.empty}
    return args, kwargs | dict(given)


def _place_inputs(
    parameters: Mapping[str, Parameter], slots: list[Parameter], x: Inputs
) -> tuple[list[PyTree], dict[str, PyTree]]:
    kinds = {parameter.kind for parameter in parameters.values()}
    required = [slot.name for slot in slots if slot.default is slot.empty]
    if isinstance(x, dict):
        unknown = [] if Parameter.VAR_KEYWORD in kinds else [k for k in x if k not in parameters]
        if not unknown and set(required) <= set(x):
            return [], dict(x)
        if len(required) != 1 or required[0] in x:
            raise _mismatch(f"has the keys {list(x)}", [slot.name for slot in slots], required)
    values = list(x) if type(x) is tuple else [x]
    if Parameter.VAR_POSITIONAL in kinds and len(values) >= len(required):
        return values, {}
    if len(values) > len(slots) and len(required) == 1:  # the model takes the tuple as it is
        values = [x]
    if not len(required) <= len(values) <= len(slots):
        raise _mismatch(f"holds {len(values)} array(s)", [slot.name for slot in slots], required)
    args, kwargs = [], {}
    for value, slot, parameter in zip(values, slots, parameters.values()):
        if slot is parameter and slot.kind != Parameter.KEYWORD_ONLY:
            args.append(value)
        else:
            kwargs[slot.name] = value
    return args, kwargs


def _mismatch(what: str, names: Collection[str], required: Collection[str]) -> ValueError:
    return ValueError(
        f"x {what}, but the model takes {list(names)}, of which it requires {list(required)}. Pass "
        "x as a tuple of arrays in that order, or as a dict with those keys. Give an argument that "
        "is no array to the model's adapter, as switches={name: (in training, in evaluation)}."
    )


def unbound_axis(error: NameError) -> str | None:
    """The name of the axis that a collective, such as BatchNorm's `pmean`, did not find."""
    match = re.search(r"unbound axis name: (.+?)(\. |$)", str(error))
    return match[1] if match else None


def with_own_axes[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """`function`, inside an axis of length 1 for each axis name that it turns out to use.

    A model written for several devices averages its statistics over them by name. Here one device
    has a trial's whole batch, and the name must never reach an axis of trials.
    """
    names: list[str] = []

    def bound(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call: Callable[[], Result] = functools.partial(function, *args, **kwargs)
        for name in names:
            call = jax.vmap(call, out_axes=None, axis_name=name, axis_size=1)
        try:
            return call()
        except NameError as error:
            if (axis := unbound_axis(error)) is None or axis in names:
                raise
            names.append(axis)
        return bound(*args, **kwargs)

    return bound
