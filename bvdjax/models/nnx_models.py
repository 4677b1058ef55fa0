"""Flax NNX modules as a `Model`. NNX is imported on use, since some JAX versions lack it."""

import dataclasses
from collections.abc import Callable

import jax

from bvdjax.models.cache import with_shared_edition
from bvdjax.models.calls import arguments_for, builders_parameters, parameters_of
from bvdjax.models.model import Model, is_key
from bvdjax.models.outputs import Choice
from bvdjax.models.switches import USUAL, Modes, Switches
from bvdjax.types import Inputs, PyTree, UserModel, Variables


def from_nnx(
    module: UserModel,
    *,
    layer: str | None = None,
    output: Choice = None,
    switches: Switches | None = None,
) -> Model:
    """An NNX module, with options. Without any, the module itself can be passed instead.

    It is switched by `.train()` and `.eval()`, and an argument `rngs` is supplied. The caller's
    module is left as it is.

    Args:
        module: A module, whose weights every trial starts from, or a function from `nnx.Rngs` to
            a module, which also allows an initialisation for each trial.
        layer: The path of the last linear layer, as in `"head"`. By default the last one.
        output: As for `from_linen`.
        switches: As for `from_linen`. An attribute is set in every submodule that has it.

    Returns:
        What `train`, `sweep` and `decompose_model` take as their model.

    Example:
        >>> import bvdjax
        >>> from flax import nnx
        >>> model = bvdjax.from_nnx(lambda rngs: nnx.Linear(4, 3, rngs=rngs))
    """
    from flax import nnx

    if isinstance(module, nnx.Module):
        model = _adapt(None, nnx.split(module), switches)
    else:
        model = _adapt(module, None, switches)
    return dataclasses.replace(model, layer=layer, output=output)


@with_shared_edition
def _adapt(
    builder: Callable[..., UserModel] | None, parts: PyTree, switches: Switches | None
) -> Model:
    from flax import nnx
    from flax.nnx.traversals import flatten_mapping

    def build(key: jax.Array | int) -> UserModel:
        if builder is None:
            return nnx.merge(*parts, copy=True)
        by_name = "rngs" in builders_parameters(builder)
        return builder(rngs=nnx.Rngs(key)) if by_name else builder(nnx.Rngs(key))

    def split(network: UserModel) -> tuple[PyTree, ...]:
        nnx.pop(network, nnx.Intermediate, nnx.Perturbation)  # they have the shape of one batch
        return nnx.split(network, nnx.Param, nnx.RngState, ...)

    def submodules(network: UserModel) -> list[UserModel]:
        return [part for _, part in nnx.iter_graph(network) if isinstance(part, nnx.Module)]

    template = build(0)
    graph, _, streams, _ = split(template)
    parameters = parameters_of(template.__call__)
    own = {name: value for name, value in vars(template).items() if not name.startswith("_")}
    fields = {
        name: value
        for part in submodules(template)
        for name, value in vars(part).items()
        if name in (switches or {})
        or (isinstance(value, bool) and (name in own or USUAL.get(name) == (True, False)))
    }

    def holding(weights: PyTree) -> UserModel:
        """A copy of the module with the weights of a `State`, or of its pure dict."""
        network = nnx.clone(template)
        _, params, _, state = split(network)
        weights = nnx.to_pure_dict(weights) if isinstance(weights, nnx.State) else weights
        given = flatten_mapping(weights) if isinstance(weights, dict) else {}
        for path, _ in (*nnx.to_flat_state(params), *nnx.to_flat_state(state)):
            if path not in given:
                raise ValueError(
                    f"A trial's parameters lack {'/'.join(map(str, path))}. Pass its module, or "
                    "nnx.state(module), which also holds BatchNorm's statistics."
                )
        nnx.update(network, weights)
        return network

    def adopt(trained: PyTree) -> Variables:
        if isinstance(trained, dict) and trained.keys() == {"params", "state"}:
            return trained
        is_module = isinstance(trained, nnx.Module)
        _, params, _, state = split(nnx.clone(trained) if is_module else holding(trained))
        return {"params": params, "state": state}

    def call(
        variables: Variables, x: Inputs, key: jax.Array, training: bool, values: dict[str, object]
    ) -> tuple[PyTree, Variables]:
        leaves, tree = jax.tree.flatten(streams)
        reseeded = [
            jax.random.split(jax.random.fold_in(key, i), leaf.shape) if is_key(leaf) else leaf
            for i, leaf in enumerate(leaves)
        ]
        states = variables["params"], jax.tree.unflatten(tree, reseeded), variables["state"]
        network = nnx.merge(graph, *states, copy=True)
        (network.train if training else network.eval)()
        for part in submodules(network):
            for name in values.keys() & fields.keys() & vars(part).keys():
                setattr(part, name, values[name])
        given = {k: v for k, v in values.items() if k in parameters or k not in fields}

        def key_for(name: str) -> object:
            return nnx.Rngs(key) if name == "rngs" else key

        args, kwargs = arguments_for(parameters, x, given, key_for, training)
        returned = network(*args, **kwargs)
        return returned, adopt(network) if training else variables

    return Model(lambda key, x: adopt(build(key)), Modes(call, parameters, fields, switches), adopt)
