"""Any JAX model as a `Model`: plain functions here, and each library in a file of its own."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import flax.linen as nn
import jax

from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.models.cache import up_to_date, with_shared_edition
from bvdjax.models.calls import arguments_for, builders_parameters, parameters_of
from bvdjax.models.equinox_models import from_equinox
from bvdjax.models.keras_models import from_keras
from bvdjax.models.linen_models import from_linen
from bvdjax.models.model import Model
from bvdjax.models.nnx_models import from_nnx
from bvdjax.models.outputs import Choice
from bvdjax.models.switches import Modes, Switches
from bvdjax.types import Inputs, PyTree, UserModel, Variables


@with_shared_edition
def from_function(
    apply: Callable[..., PyTree],
    readout: Callable[..., tuple[jax.Array, ...]] | None = None,
    init: Callable[[jax.Array, Inputs], PyTree] | None = None,
    *,
    output: Choice = None,
    switches: Switches | None = None,
) -> Model:
    """A model written as plain functions of its parameters.

    Args:
        apply: `(params, x)` to the outputs. It may take further inputs, a random `key`, and a
            switch such as `train`.
        readout: `(params, x)` to the last layer's `(hidden, kernel)` or `(hidden, kernel, bias)`,
            of shapes `[row, *tokens, member]`, `[member, output]` and `[output]`. By default that
            layer is found in `apply`.
        init: `(key, x)` to the parameters. Only `train` and `sweep` need it.
        output: As for `from_linen`.
        switches: As for `from_linen`.

    Returns:
        What `train`, `sweep` and `decompose_model` take as their model.

    Example:
        >>> import bvdjax, jax.numpy as jnp, numpy as np
        >>> model = bvdjax.from_function(lambda params, x: jnp.tanh(x @ params[0]) @ params[1])
        >>> params = np.ones((4, 8)), np.ones((8, 3))
        >>> model.layout(model.adopt(params), np.ones((5, 4))).members
        8
    """
    bound = apply.keywords if isinstance(apply, functools.partial) else {}
    parameters = {k: p for k, p in parameters_of(apply, skip=1).items() if k not in bound}

    def start(key: jax.Array, x: Inputs) -> Variables:
        if init is None:
            raise ValueError("To train a function, pass from_function(apply, init=) instead.")
        return {"params": init(key, x)}

    def call(
        variables: Variables, x: Inputs, key: jax.Array, training: bool, values: dict[str, object]
    ) -> tuple[PyTree, Variables]:
        args, kwargs = arguments_for(parameters, x, values, lambda name: key, training)
        return apply(variables["params"], *args, **kwargs), variables

    def last_layer(variables: Variables, x: Inputs) -> Readout:
        assert readout is not None
        takes = parameters_of(readout, skip=1)
        args, kwargs = arguments_for(takes, x, {}, lambda name: jax.random.key(0), False)
        return Readout(*readout(variables["params"], *args, **kwargs))

    return Model(
        start,
        Modes(call, parameters, {}, switches),
        lambda params: {"params": params},
        output=output,
        last_layer=None if readout is None else last_layer,
    )


def _is_instance(model: UserModel, library: str, name: str) -> bool:
    """`isinstance` without importing the library, which a user of its models has imported."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _adapter_of(model: UserModel) -> Callable[[UserModel], Model] | None:
    if isinstance(model, Model):
        return lambda model: model
    if isinstance(model, nn.Module):
        return from_linen
    if _is_instance(model, "keras", "Layer"):  # first, as it may also be an NNX module
        return from_keras
    if _is_instance(model, "flax.nnx", "Module"):
        return from_nnx
    is_pair = isinstance(model, tuple) and len(model) == 2  # a module and its state
    module = model[0] if is_pair else model
    return from_equinox if _is_instance(module, "equinox", "Module") else None


def _adapter_of_function(function: UserModel) -> Callable[[UserModel], Model] | None:
    if not callable(function) or (isinstance(function, type) and issubclass(function, nn.Module)):
        return None
    parameters = builders_parameters(function).values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    if names == ["rngs"]:
        return from_nnx
    if names == ["key"]:
        return from_equinox
    is_class = isinstance(functools.partial(function).func, type)
    return from_function if len(names) > 1 and not is_class else None


def is_model(model: UserModel) -> bool:
    """Whether it is a JAX model itself, rather than a function that may build one."""
    return _adapter_of(model) is not None


def as_model(model: UserModel, loss: str | Loss | None = None) -> Model:
    """The `Model` for a module of any JAX library, or for a function.

    Equal models give equal results, which share their compiled programs, unless what they compute
    has changed in between.

    Args:
        model: A module, a function `(params, x)`, or a function that builds a module from its one
            argument, named `rngs` for NNX or `key` for Equinox.
        loss: If it takes labels, the outputs are read as logits.
    """
    adapter = _adapter_of(model) or _adapter_of_function(model)
    if adapter is None:
        what = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise ValueError(
            f"The model is {what}. Pass a Flax, Equinox or Keras module, a function (params, x), "
            "or what from_linen, from_nnx, from_equinox, from_keras or from_function returns."
        )
    adapted = up_to_date(adapter(model))
    takes_labels = loss is not None and get_loss(loss).takes_labels
    return dataclasses.replace(adapted, logits=adapted.logits or takes_labels)
