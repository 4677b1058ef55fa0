"""Keras models on the JAX backend as a `Model`."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bvdjax.models import examples
from bvdjax.models.cache import with_shared_edition
from bvdjax.models.calls import parameters_of
from bvdjax.models.model import Model
from bvdjax.models.outputs import Choice
from bvdjax.models.switches import Modes, Switches
from bvdjax.types import Inputs, PyTree, UserModel, Variables


def from_keras(
    model: UserModel,
    *,
    output: Choice = None,
    switches: Switches | None = None,
    reinitialise: bool = False,
) -> Model:
    """A Keras model, with options. Without any, the model itself can be passed instead.

    Its trainable weights are trained, and the caller's copies of them are left as they are. What
    `compile` was given, and layers' regularisers, play no part.

    Args:
        model: A Keras 3 model on the JAX backend, whose weights every trial starts from.
        output: As for `from_linen`.
        switches: Further keyword arguments of its call, as for `from_linen`.
        reinitialise: Draw the trainable weights afresh from their layers' initializers, which
            allows an initialisation for each trial.

    Returns:
        What `train`, `sweep` and `decompose_model` take as their model.

    Example:
        >>> import bvdjax, os
        >>> os.environ["KERAS_BACKEND"] = "jax"
        >>> import keras
        >>> net = keras.Sequential([keras.Input([4]), keras.layers.Dense(3)])
        >>> model = bvdjax.from_keras(net, reinitialise=True)
    """
    import keras

    if keras.backend.backend() != "jax":
        raise ValueError(
            f"Keras runs on {keras.backend.backend()}. Set the environment variable "
            "KERAS_BACKEND=jax before importing it."
        )
    adapted = _adapt(model, _variables_of(model) if model.built else None, switches, reinitialise)
    return dataclasses.replace(adapted, output=output)


def _is_seed(variable: UserModel) -> bool:
    return variable.name == "seed_generator_state"


def _variables_of(model: UserModel) -> Variables:
    return {
        "params": [variable.value for variable in model.trainable_variables],
        "state": [v.value for v in model.non_trainable_variables if not _is_seed(v)],
    }


@with_shared_edition
def _adapt(
    model: UserModel, start: Variables | None, switches: Switches | None, reinitialise: bool
) -> Model:
    import keras

    parameters = parameters_of(model.call)
    required = [
        p
        for p in parameters.values()
        if p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "training"
    ]
    takes_one_input = len(required) == 1

    def arguments(x: Inputs) -> tuple[list[PyTree], dict[str, PyTree]]:
        if takes_one_input:  # Keras's own way: several inputs come as one list or dict
            return [list(x) if isinstance(x, tuple) else x], {}
        if isinstance(x, dict):
            return [], x
        return (list(x) if isinstance(x, tuple) else [x]), {}

    def build(x: Inputs) -> None:
        """Give a model that has never been called its weights, as its first call would."""
        if not model.built:
            args, kwargs = arguments(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), x))
            with jax.core.eval_context():
                model(*args, **kwargs)

    def init(key: jax.Array, x: Inputs) -> Variables:
        build(examples.shapes(x, 1))
        variables = start or _variables_of(model)
        return {**variables, "params": _drawn_afresh(model, key)} if reinitialise else variables

    def adopt(trained: PyTree) -> Variables:
        if isinstance(trained, dict):
            return trained
        if isinstance(trained, keras.Layer):
            return _variables_of(trained)
        by_variable = dict(zip(map(id, model.weights), trained))  # from get_weights()
        return {
            "params": [by_variable[id(variable)] for variable in model.trainable_variables],
            "state": [
                by_variable.get(id(v), v.value)
                for v in model.non_trainable_variables
                if not _is_seed(v)
            ],
        }

    def call(
        variables: Variables, x: Inputs, key: jax.Array, training: bool, values: dict[str, object]
    ) -> tuple[PyTree, Variables]:
        build(examples.shapes(x, 1))
        kept, others = iter(variables["state"]), model.non_trainable_variables
        state = [
            jax.random.key_data(jax.random.fold_in(key, index)) if _is_seed(v) else next(kept)
            for index, v in enumerate(others)
        ]
        args, kwargs = arguments(x)
        returned, state = model.stateless_call(
            variables["params"], state, *args, **kwargs, **{**values, "training": training}
        )
        state = [array for array, variable in zip(state, others) if not _is_seed(variable)]
        return returned, {**variables, "state": state} if training else variables

    return Model(init, Modes(call, parameters if switches else {}, {}, switches), adopt)


def _drawn_afresh(model: UserModel, key: jax.Array) -> list[jax.Array]:
    """Each trainable weight from its layer's initializer, as `kernel` is from `kernel_initializer`.

    A weight that has none by that name keeps its value.
    """
    import keras

    class Seed(keras.random.SeedGenerator):
        def __init__(self, key: jax.Array) -> None:
            self.key = key

        def next(self, ordered: bool = True) -> jax.Array:
            return jax.random.key_data(self.key)

    initializers = {}
    for layer in model._flatten_layers():
        for variable in layer._trainable_variables:
            name = variable.name.replace("recurrent_kernel", "recurrent")
            initializers[id(variable)] = getattr(layer, f"{name}_initializer", None)
    weights = []
    for index, variable in enumerate(model.trainable_variables):
        initializer = copy.copy(initializers.get(id(variable)))
        if initializer is not None and hasattr(initializer, "seed"):
            initializer.seed = Seed(jax.random.fold_in(key, index))
            weights.append(initializer(variable.shape, variable.dtype))
        else:
            weights.append(jnp.asarray(variable.value))
    return weights
