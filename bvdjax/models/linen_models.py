"""Flax Linen modules as a `Model`."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from bvdjax.estimators.readout import Readout
from bvdjax.models import examples
from bvdjax.models.cache import with_shared_edition
from bvdjax.models.calls import arguments_for, parameters_of, with_own_axes
from bvdjax.models.model import Model, by_path
from bvdjax.models.networks import Network
from bvdjax.models.outputs import Choice
from bvdjax.models.switches import Modes, Switches
from bvdjax.types import Inputs, PyTree, Variables


def from_linen(
    module: nn.Module,
    *,
    layer: str | None = None,
    output: Choice = None,
    switches: Switches | None = None,
    variables: PyTree = None,
) -> Model:
    """A Linen module, with options. Without any, the module itself can be passed instead.

    Args:
        module: Its output is a linear function of its last layer's units.
        layer: The path of that layer, as in `"head/Dense_0"`. By default the last one.
        output: The index or key of the prediction, if the module returns several things, or a
            function that picks it. By default a tuple's first entry, or a dict's `"logits"`.
        switches: By the name of an argument or a field, such as `"config.mode"`, its values in
            training and in evaluation. The usual names, such as `train`, need no mention.
        variables: Weights for every trial to start from: variables, params or a `TrainState`.
            Whatever they lack, such as a new head, is initialised as usual.

    Returns:
        What `train`, `sweep` and `decompose_model` take as their model.

    Example:
        >>> import bvdjax, flax.linen as nn, jax, numpy as np
        >>> net = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3), lambda z: {"scores": z}])
        >>> model, x = bvdjax.from_linen(net, output="scores"), np.ones((5, 4), "float32")
        >>> model.layout(jax.eval_shape(net.init, jax.random.key(0), x), x).members
        8
    """
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    start = None if variables is None else _adopt(variables)
    model = (
        _network(module, start) if isinstance(module, Network) else _adapt(module, switches, start)
    )
    return dataclasses.replace(model, layer=layer, output=output)


@with_shared_edition
def _network(network: Network, start: Variables | None) -> Model:
    def one_array(x: Inputs) -> jax.Array:
        if len(arrays := jax.tree.leaves(x)) > 1:
            raise ValueError(f"x holds {len(arrays)} arrays, but MLP and CNN take one. Join them.")
        return arrays[0]

    def last_layer(variables: Variables, x: Inputs) -> Readout:
        return cast(Readout, network.apply(variables, one_array(x), method="readout"))

    return Model(
        lambda key, x: _started_from(start, dict(network.init(key, one_array(x)))),
        lambda variables, x, key, training: (network.apply(variables, one_array(x)), variables),
        _adopt,
        last_layer=last_layer,
        rowwise=True,
        trusted=True,
        rate_scale=network.rate_scale,
        dtype=network.dtype,
    )


@with_shared_edition
def _adapt(module: nn.Module, switches: Switches | None, start: Variables | None) -> Model:
    parameters = parameters_of(module.__call__)
    fields = {name: value for name, value in _fields(module).items() if name not in parameters}

    def run(
        method: str,
        first: PyTree,
        x: Inputs,
        key: jax.Array,
        training: bool,
        values: dict[str, object],
        **options: PyTree,
    ) -> PyTree:
        switched = module
        for name in values.keys() & fields.keys():
            switched = _with_field(switched, name, values[name])
        given = {name: value for name, value in values.items() if name not in fields}
        args, kwargs = arguments_for(parameters, x, given, lambda name: key, training)

        def call(bound: nn.Module) -> PyTree:
            return bound(*args, **kwargs)

        def call_by_position(bound: nn.Module) -> PyTree:
            arguments = inspect.signature(module.__call__).bind(*args, **kwargs)
            arguments.apply_defaults()
            return bound(*arguments.args, **arguments.kwargs)

        try:
            return getattr(switched, method)(first, method=call, **options)
        except (jax.errors.TracerBoolConversionError, ValueError) as error:
            if isinstance(error, ValueError) and "static_argnums" not in str(error):
                raise
        # Under nn.jit or nn.remat, static_argnums only covers a switch that is passed by position.
        return getattr(switched, method)(first, method=call_by_position, **options)

    def call(
        variables: Variables, x: Inputs, key: jax.Array, training: bool, values: dict[str, object]
    ) -> tuple[PyTree, Variables]:
        state = [name for name in variables if name != "params" and training]
        # Flax serves every stream that is not named, dropout included, from "params".
        returned, changed = run(
            "apply", variables, x, key, training, values, rngs=key, mutable=state
        )
        return returned, {**variables, **changed}

    modes = Modes(call, parameters, fields, switches)

    @with_own_axes
    def init_in_mode(key: jax.Array, x: Inputs, training: bool) -> Variables:
        return _without_notes(run("init", key, x, key, training, modes.values(training)))

    def init(key: jax.Array, x: Inputs) -> Variables:
        initialise = functools.partial(init_in_mode, training=False)
        variables = initialise(key, x)
        if modes.values(training=True):  # some layers, such as an auxiliary head, run only then
            in_training = functools.partial(init_in_mode, training=True)
            made = jax.eval_shape(in_training, key, x)
            if _named(made.get("params")).keys() > _named(variables.get("params")).keys():
                initialise, variables = in_training, in_training(key, x)
        if others := variables.keys() - {"params", "batch_stats"}:
            # What `perturb` makes, under any name, has the shape of one batch and is no state.
            larger = jax.eval_shape(initialise, key, examples.shapes(x, 2 * examples.count(x)))
            for name in others:
                if _shapes(variables[name]) != _shapes(larger[name]):
                    del variables[name]
        return _started_from(start, variables)

    return Model(init, modes, _adopt)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _named(tree: PyTree) -> dict[str, PyTree]:
    return by_path(nn.unbox(tree))


def _fields(owner: PyTree) -> dict[str, object]:
    """A module's fields, and those of a configuration in one of them, as in `"config.mode"`."""
    fields = {}
    for field in dataclasses.fields(owner):
        if isinstance(owner, nn.Module) and field.name in ("parent", "name"):
            continue
        value = fields[field.name] = getattr(owner, field.name)
        if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
            fields |= {f"{field.name}.{name}": inner for name, inner in _fields(value).items()}
    return fields


def _with_field(owner: PyTree, path: str, value: object) -> PyTree:
    name, _, rest = path.partition(".")
    change: dict[str, PyTree] = {
        name: _with_field(getattr(owner, name), rest, value) if rest else value
    }
    return (
        owner.clone(**change)
        if isinstance(owner, nn.Module)
        else dataclasses.replace(owner, **change)
    )


def _without_notes(variables: Mapping[str, PyTree]) -> Variables:
    """The variables without what `sow` (in tuples) and `perturb` collect, which is not state."""
    leaves = functools.partial(jax.tree.leaves, is_leaf=lambda node: type(node) is tuple)
    return {
        name: tree
        for name, tree in variables.items()
        if name == "params"
        or (name != "perturbations" and any(type(a) is not tuple for a in leaves(tree)))
    }


def _adopt(trained: PyTree) -> Variables:
    if isinstance(trained, nn.Module) and trained.scope is not None:
        return _adopt(trained.variables)
    if hasattr(trained, "params"):  # a TrainState
        stats = getattr(trained, "batch_stats", None)
        return _adopt(trained.params) | ({"batch_stats": stats} if stats else {})
    is_variables = isinstance(trained, Mapping) and "params" in trained
    return _without_notes(trained) if is_variables else {"params": trained}


def _started_from(start: Variables | None, fresh: Variables) -> Variables:
    """Fresh variables, with the user's own weights wherever there are any."""
    if start is None:
        return fresh
    given, needed = _named(start), _named(fresh)
    for name, array in given.items():
        if name not in needed or needed[name].shape != jnp.shape(array):
            there = f"the shape {needed[name].shape}" if name in needed else "nothing"
            raise ValueError(
                f"variables has {name} of shape {jnp.shape(array)}, but the model has {there} "
                "there. Leave it out, or nest it under the name of its module."
            )
    leaves = [jnp.asarray(given.get(name, array), array.dtype) for name, array in needed.items()]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)
