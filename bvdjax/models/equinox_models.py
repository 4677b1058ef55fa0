"""Equinox modules as a `Model`."""

import copy
import dataclasses
from collections.abc import Callable

import jax

from bvdjax.models import examples
from bvdjax.models.cache import with_shared_edition
from bvdjax.models.calls import arguments_for, builders_parameters, parameters_of, unbound_axis
from bvdjax.models.model import Model
from bvdjax.models.outputs import Choice
from bvdjax.models.switches import Modes, Switches
from bvdjax.types import Inputs, PyTree, UserModel, Variables


def from_equinox(
    module: UserModel,
    *,
    layer: str | None = None,
    output: Choice = None,
    switches: Switches | None = None,
    batched: bool = False,
) -> Model:
    """An Equinox module, with options. Without any, the module itself can be passed instead.

    It is switched by `eqx.nn.inference_mode`, and its arguments `key` and `state` are supplied.
    Its floating-point arrays are trained: `variables["params"]` is the module with only those.

    Args:
        module: A module or a pair `(module, state)`, whose weights every trial starts from, or a
            function from a key to either, which also allows an initialisation for each trial.
        layer: The path of the last linear layer, as in `"layers/2"`. By default the last one.
        output: As for `from_linen`.
        switches: As for `from_linen`.
        batched: Whether the module takes a whole batch. By default it takes one example.

    Returns:
        What `train`, `sweep` and `decompose_model` take as their model.

    Example:
        >>> import bvdjax
        >>> import equinox as eqx
        >>> model = bvdjax.from_equinox(lambda key: eqx.nn.MLP(4, 3, 8, 1, key=key))
    """
    return dataclasses.replace(_adapt(module, switches, batched), layer=layer, output=output)


@with_shared_edition
def _adapt(source: UserModel, switches: Switches | None, batched: bool) -> Model:
    import equinox as eqx

    def build(key: jax.Array) -> UserModel:
        if isinstance(source, tuple | eqx.Module):
            return source
        return source(key=key) if "key" in builders_parameters(source) else source(key)

    def split(network: UserModel) -> tuple[PyTree, ...]:
        """The arrays to train, the other arrays, all that is no array, and the state."""
        if not isinstance(network, tuple):
            network = eqx.nn.make_with_state(lambda: network)()
        params, rest = eqx.partition(network[0], eqx.is_inexact_array)
        return params, *eqx.partition(rest, eqx.is_array), network[1]

    params, buffers, static, state = split(build(jax.random.key(0)))
    module = eqx.combine(params, buffers, static)
    params_tree, state_tree = jax.tree.structure(params), jax.tree.structure((buffers, state))
    is_stateful = bool(jax.tree.leaves(state))
    parameters = parameters_of(module.__call__)
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    rows_axis: list[str] = []  # what BatchNorm calls the axis of examples, once it has said so

    def variables_of(network: UserModel) -> Variables:
        params, buffers, _, state = split(network)
        # Modules built apart may differ in their static parts, so all take those of the first.
        return {
            "params": jax.tree.unflatten(params_tree, jax.tree.leaves(params)),
            "state": jax.tree.leaves((buffers, state)),
        }

    def adopt(trained: PyTree) -> Variables:
        if is_stateful and isinstance(trained, eqx.Module):
            raise ValueError(
                "The model has state, such as BatchNorm's. Pass (module, state) pairs."
            )
        return trained if isinstance(trained, dict) else variables_of(trained)

    def call(
        variables: Variables, x: Inputs, key: jax.Array, training: bool, values: dict[str, object]
    ) -> tuple[PyTree, Variables]:
        buffers, _ = jax.tree.unflatten(state_tree, variables["state"])
        network = eqx.combine(variables["params"], buffers, static)
        network = copy.copy(eqx.nn.inference_mode(network, not training))
        for name in values.keys() & fields.keys():
            object.__setattr__(network, name, values[name])
        given = {k: v for k, v in values.items() if k in parameters or k not in fields}

        def of_example(x: Inputs, key: jax.Array) -> tuple[PyTree, PyTree]:
            _, state = jax.tree.unflatten(state_tree, variables["state"])
            more = {"state": state} if is_stateful else {}
            args, kwargs = arguments_for(parameters, x, given | more, lambda name: key, training)
            returned = network(*args, **kwargs)
            if not is_stateful:
                return returned, state
            (state,) = [part for part in returned if isinstance(part, eqx.nn.State)]
            rest = tuple(part for part in returned if part is not state)
            return rest[0] if len(rest) == 1 else rest, state

        returned, state = (of_example if batched else _over_rows(of_example, rows_axis))(x, key)
        changed = {**variables, "state": jax.tree.leaves((buffers, state))}
        return returned, changed if training else variables

    modes = Modes(call, parameters, fields, switches)
    return Model(lambda key, x: variables_of(build(key)), modes, adopt)


def _over_rows(
    of_example: Callable[[Inputs, jax.Array], tuple[PyTree, PyTree]], axis: list[str]
) -> Callable[[Inputs, jax.Array], tuple[PyTree, PyTree]]:
    """Map over a batch. The first axis name that the model uses, kept in `axis`, is the batch's."""

    def of_batch(x: Inputs, key: jax.Array) -> tuple[PyTree, PyTree]:
        mapped = jax.vmap(of_example, out_axes=(0, None), axis_name=axis[0] if axis else None)
        try:
            return mapped(x, jax.random.split(key, examples.count(x)))
        except NameError as error:
            if axis or (name := unbound_axis(error)) is None:
                raise
            axis.append(name)
        return of_batch(x, key)

    return of_batch
