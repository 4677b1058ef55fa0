"""Linen modules, NNX modules and plain functions as a `Model`."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.errors import InvalidRngError, ModifyScopeVariableError

from bvdjax.estimators.readout import Readout
from bvdjax.models.model import (
    Model,
    Variables,
    as_computed,
    call_switches,
    is_key,
    last_layer,
    switches,
)
from bvdjax.models.networks import Network


def from_linen(module: nn.Module, *, layer: str | None = None) -> Model:
    """A Linen module whose output is that of an `nn.Dense`.

    Dropout and BatchNorm are switched by a call argument or a field named `train`, `training`,
    `is_train`, `is_training`, `deterministic` or `use_running_average`.

    Args:
        layer: The path of that dense layer, as in `"head/Dense_0"`. By default the last one called.
    """
    fields = {f.name for f in dataclasses.fields(module)} - set(
        call_switches(module.__call__, True)
    )

    def call(method: str, training: bool, *args: Any, **kwargs: Any) -> Any:
        mode: dict[str, Any] = switches(fields, training)
        switched = module.clone(**mode)
        return getattr(switched, method)(
            *args, **call_switches(module.__call__, training), **kwargs
        )

    def init(key: jax.Array, x: jax.Array) -> Variables:
        variables = call("init", False, key, x)
        # What `sow` collects, in tuples, grows with every call and is no state.
        leaves = functools.partial(jax.tree.leaves, is_leaf=lambda node: type(node) is tuple)
        sown = [k for k, v in variables.items() if all(type(a) is tuple for a in leaves(v))]
        return {name: tree for name, tree in variables.items() if name not in sown}

    def apply(variables: Variables, x: jax.Array, key: jax.Array) -> tuple[jax.Array, Variables]:
        state = [name for name in variables if name != "params"]
        # Flax serves every stream that is not named, dropout included, from "params".
        outputs, changed = call("apply", True, variables, x, rngs=key, mutable=state)
        return outputs, {**variables, **changed}

    def readout(variables: Variables, x: jax.Array) -> tuple[jax.Array, Readout]:
        if isinstance(module, Network):
            own: Any = module.apply(variables, x, method="readout")
            return own.outputs(), own
        seen: dict[str, Readout] = {}

        def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            result, dense = method(*args, **kwargs), context.module
            if isinstance(dense, nn.Dense | nn.DenseGeneral) and context.method_name == "__call__":
                params, path = nn.unbox(dense.variables["params"]), "/".join(dense.path)
                seen.pop(path, None)
                hidden = args[0] if args else kwargs["inputs"]
                seen[path] = as_computed(hidden, params["kernel"], params.get("bias"), result)
            return result

        try:
            with nn.intercept_methods(watch):
                return call("apply", False, variables, x), last_layer(seen, layer)
        except (InvalidRngError, ModifyScopeVariableError) as error:
            raise ValueError(
                "The model draws random numbers or changes its state when it is evaluated. Give "
                "__call__ an argument `train`, and switch its dropout and BatchNorm by that."
            ) from error

    def adopt(trained: Any) -> Variables:
        if hasattr(trained, "params"):  # a TrainState
            stats = getattr(trained, "batch_stats", None)
            return adopt(trained.params) | ({"batch_stats": stats} if stats else {})
        is_variables = isinstance(trained, Mapping) and "params" in trained
        return dict(trained) if is_variables else {"params": trained}

    model = Model(init, apply, readout, adopt)
    if isinstance(module, Network):
        return dataclasses.replace(
            model, rowwise=True, trusted=True, rate_scale=module.rate_scale, dtype=module.dtype
        )
    return model


def from_nnx(module: Any, *, layer: str | None = None) -> Model:
    """An NNX module whose output is that of an `nnx.Linear`.

    Args:
        module: A module, whose weights every trial starts from, or a function from `nnx.Rngs` to
            a module, which also allows an initialisation per trial.
        layer: The path of that linear layer, as in `"head"`. By default the last one called.
    """
    from flax import nnx

    def build(key: Any) -> Any:
        return module if isinstance(module, nnx.Module) else module(nnx.Rngs(key))

    graph, streams, *_ = nnx.split(build(0), nnx.RngState, ...)
    seen: dict[str, Readout] = {}
    paths: dict[int, str] = {}

    class Watched(nnx.Linear):
        def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
            result = super().__call__(inputs, *args, **kwargs)
            if path := paths.get(id(self)):  # copies under nnx.scan or nnx.remat are not the last
                seen.pop(path, None)
                bias = self.bias[...] if self.use_bias and self.bias is not None else None
                seen[path] = as_computed(inputs, self.kernel[...], bias, result)
            return result

    def adopt(trained: Any) -> Variables:
        if isinstance(trained, dict):
            return trained
        parts: Any = nnx.split(trained, nnx.Param, nnx.RngState, ...)
        return {"params": parts[1], "state": parts[3]}

    def merged(variables: Variables, streams: Any) -> Any:
        return nnx.merge(graph, variables["params"], streams, variables["state"], copy=True)

    def apply(variables: Variables, x: jax.Array, key: jax.Array) -> tuple[jax.Array, Variables]:
        leaves, tree = jax.tree.flatten(streams)
        reseeded = [
            jax.random.split(jax.random.fold_in(key, i), leaf.shape) if is_key(leaf) else leaf
            for i, leaf in enumerate(leaves)
        ]
        network = merged(variables, jax.tree.unflatten(tree, reseeded))
        network.train()
        arguments: dict[str, Any] = call_switches(network.__call__, True)
        if "rngs" in inspect.signature(network.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(key)
        return network(x, **arguments), adopt(network)

    def readout(variables: Variables, x: jax.Array) -> tuple[jax.Array, Readout]:
        network = merged(variables, streams)
        network.eval()
        paths.clear()
        for path, part in nnx.iter_graph(network):
            if type(part) is nnx.Linear:
                paths[id(part)] = "/".join(map(str, path)) or "."
                object.__setattr__(part, "__class__", Watched)
        seen.clear()
        return network(x, **call_switches(network.__call__, False)), last_layer(seen, layer)

    return Model(lambda key, x: adopt(build(key)), apply, readout, adopt)


def from_function(
    apply: Callable[[Any, jax.Array], jax.Array],
    readout: Callable[[Any, jax.Array], tuple[jax.Array, ...]],
    init: Callable[[jax.Array, jax.Array], Any] | None = None,
) -> Model:
    """A model written as plain functions of its parameters.

    Args:
        apply: `(params, x)` to the outputs.
        readout: `(params, x)` to the last layer's `(hidden, kernel)` or `(hidden, kernel, bias)`.
        init: `(key, x)` to the parameters. Only `train` and `sweep` need it.
    """

    def start(key: jax.Array, x: jax.Array) -> Variables:
        if init is None:
            raise ValueError("To train this model, pass from_function(..., init=) as well.")
        return {"params": init(key, x)}

    return Model(
        start,
        lambda v, x, key: (apply(v["params"], x), v),
        lambda v, x: (apply(v["params"], x), Readout(*readout(v["params"], x))),
        lambda params: {"params": params},
    )


def is_model(model: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # whoever has an NNX module has imported it
    return isinstance(model, Model | nn.Module) or bool(nnx and isinstance(model, nnx.Module))


def as_model(model: Any, loss: Any = None) -> Model:
    if not is_model(model):
        raise ValueError(
            f"The model is a {type(model).__name__}. Pass a Flax module, or what from_linen, "
            "from_nnx or from_function returns."
        )
    if isinstance(model, Model):
        return model
    return from_linen(model) if isinstance(model, nn.Module) else from_nnx(model)
