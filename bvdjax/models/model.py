"""The one interface through which every model is trained and read out."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from bvdjax.estimators.readout import Readout

Variables = dict[str, Any]  # "params" are trained; anything else is state, such as BatchNorm's

# Names by which models are told that they are training, and the value that says so.
SWITCHES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True)
class Model:
    """A model that ends in a dense layer. Made by `from_linen`, `from_nnx` or `from_function`.

    Attributes:
        init: `(key, x)` to variables.
        apply: `(variables, x, key)` to the outputs and the new variables, in training mode.
        readout: `(variables, x)` to the outputs and one trial's `Readout`, in evaluation mode.
        adopt: One trial's parameters, in the form that its user has them, to variables.
        rowwise: Whether each row's output is a fixed function of that row alone. Then a batch may
            be split, or padded with rows of no weight.
        trusted: Whether the readout gives the outputs by construction, and so needs no check.
        rate_scale: Multiplies the learning rate of the paper's optimiser.
        dtype: What floating-point inputs are stored as.
    """

    init: Callable[[jax.Array, jax.Array], Variables]
    apply: Callable[[Variables, jax.Array, jax.Array], tuple[jax.Array, Variables]]
    readout: Callable[[Variables, jax.Array], tuple[jax.Array, Readout]]
    adopt: Callable[[Any], Variables]
    rowwise: bool = False
    trusted: bool = False
    rate_scale: float = 1
    dtype: Any = jnp.float32

    def evaluate(self, variables: Variables, x: Any) -> jax.Array:
        """The outputs in evaluation mode, `[row, *tokens, output]`."""
        outputs, readout = self.readout(variables, x)
        return outputs.reshape(*readout.hidden.shape[:-1], -1)


def check_head(model: Model, variables: Variables, x: Any) -> None:
    """Refuse a model whose readout does not give its outputs on the batch `x`."""
    with jax.default_matmul_precision("highest"):
        if not model.trusted and jax.jit(lambda *a: misfit(*model.readout(*a)))(variables, x) > 1:
            raise ValueError(MISFIT)


def as_computed(hidden: jax.Array, kernel: jax.Array, bias: Any, result: jax.Array) -> Readout:
    """A dense layer's operands in the dtype that it computed in, which its result shows."""
    return jax.tree.map(lambda a: a.astype(result.dtype), Readout(hidden, kernel, bias))


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def switches(names: Collection[str], training: bool) -> dict[str, bool]:
    return {name: on == training for name, on in SWITCHES.items() if name in names}


def call_switches(function: Callable[..., Any], training: bool) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        like_one = re.search("train|eval|infer|test|determin|dropout", name)
        if like_one and isinstance(parameter.default, bool) and not switches(parameters, True):
            raise ValueError(
                f"The model's argument {name} would never be switched, in training or after it. "
                f"Name it one of: {', '.join(SWITCHES)}."
            )
    return switches(parameters, training)


def last_layer(seen: dict[str, Readout], layer: str | None) -> Readout:
    """The named one of the dense layers that a forward pass called, or else the last."""
    if layer is None and seen:
        return next(reversed(seen.values()))
    if layer not in seen:
        raise ValueError(
            f"The model called no dense layer{f' named {layer!r}' if layer else ''}; it called "
            f"{list(seen)}. Name one of those as layer=, or describe the model with from_function."
        )
    return seen[layer]


def misfit(outputs: Any, readout: Readout) -> jax.Array:
    """How far one trial's readout is from its outputs, where 1 is more than rounding explains."""
    hidden, kernel, _ = readout
    if hidden.ndim < 2 or kernel.ndim != 2 or hidden.shape[-1] != len(kernel):
        raise ValueError(
            f"The readout has hidden {hidden.shape} and kernel {kernel.shape}, but needs "
            "(examples, ..., members) and (members, outputs). Transpose the kernel if need be."
        )
    shape = (*hidden.shape[:-1], kernel.shape[1])
    if getattr(outputs, "shape", None) not in (shape, shape[:-1] if shape[-1] == 1 else shape):
        raise ValueError(
            f"The last dense layer gives shape {shape}, but the model returns "
            f"{getattr(outputs, 'shape', type(outputs).__name__)}. Return that layer's output "
            "alone, and do any pooling before it; or name the right layer with layer=."
        )
    eps = max(jnp.finfo(jnp.result_type(a, jnp.bfloat16)).eps for a in (outputs, hidden, kernel))
    readout = jax.tree.map(lambda a: a.astype(jnp.float32), readout)
    readout = readout._replace(hidden=readout.hidden.reshape(-1, len(kernel)))
    scale = jax.tree.map(jnp.abs, readout).outputs().max()
    gap = jnp.abs(readout.outputs() - outputs.reshape(-1, shape[-1])).max()
    return gap / (max(4 * float(eps), 1e-4) * scale + 1e-30)


MISFIT = (
    "The last dense layer does not reproduce the model's output, so something follows it: a "
    "softmax, a scale or a skip connection. Make the model return that layer's raw output, name "
    "the right layer with layer=, or describe the model with from_function."
)
