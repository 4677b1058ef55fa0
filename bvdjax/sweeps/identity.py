"""What a run stores to recognise its recipe, a user's own model and optimiser included."""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bvdjax import devices
from bvdjax.estimators.losses import LOSSES
from bvdjax.models.networks import Network
from bvdjax.sweeps.recipe import NETWORK_SETTINGS
from bvdjax.sweeps.store import Run, environment
from bvdjax.training.loop import storable
from bvdjax.training.trainer import Trainer
from bvdjax.trials.train import SGD_SETTINGS

TRACERS = ("jax", "flax", "optax")  # the libraries whose versions change a traced program
NETWORK_TRACERS = ("bvdjax", "device")  # what also does, if it has a built-in network inside


def stored_recipe(
    trainer: Callable[[int], Trainer],
    width: int,
    earlier: Run | None,
    own_model: bool,
    own_optimizer: bool,
) -> dict[str, Any]:
    """The recipe as JSON, with fingerprints for the fields that the user's code replaces."""
    recipe: Any = trainer(width).loop.training
    unused = NETWORK_SETTINGS * own_model + SGD_SETTINGS * own_optimizer
    stored = {
        f.name: getattr(recipe, f.name) for f in dataclasses.fields(recipe) if f.name not in unused
    }
    stored["loss"] = getattr(recipe.loss, "name", recipe.loss)
    stored["dataset"] = Path(recipe.dataset).name  # the digest says whether it is the same file
    before = earlier.recipe if earlier else {}
    width = before.get("fingerprint_width", width)
    found = _fingerprints(trainer(width), own_model, own_optimizer)
    then, now = earlier.environments[0] if earlier else {}, environment(devices.describe())
    changed = {name for name in TRACERS + NETWORK_TRACERS if then.get(name) != now.get(name)}
    doubtful = [name for name in found if before.get(name, found[name]) != found[name]]
    if not changed & set(TRACERS):
        doubtful = [n for n in doubtful if n == "model" and changed and _wraps(trainer(width))]
    if earlier and doubtful:
        warnings.warn(
            f"{earlier.directory} was begun under other library versions or hardware, so a change "
            f"to your {' or '.join(doubtful)} cannot be ruled out. If you made one, use a new "
            "folder.",
            stacklevel=2,
        )
        found |= {name: before[name] for name in doubtful}
    return stored | found | ({"fingerprint_width": width} if found else {})


def _wraps(trainer: Trainer) -> bool:
    """Whether the model is the user's code around a built-in network."""
    modules = []

    def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        modules.append(context.module)
        return method(*args, **kwargs)

    model, x, key = trainer.loop.model, jnp.zeros_like(trainer.x[:2]), jax.random.key(0)
    with nn.intercept_methods(watch):
        jax.eval_shape(lambda: model.apply(model.init(key, x), x, key))
    return not trainer.network and any(isinstance(module, Network) for module in modules)


def _fingerprints(trainer: Trainer, own_model: bool, own_optimizer: bool) -> dict[str, str]:
    """A hash of the program that each piece of the user's code traces to.

    Code has no settings to compare, and its `repr` misses what a closure holds.
    """
    loop, x = trainer.loop, jnp.zeros_like(trainer.x[:2])

    def model(key: jax.Array) -> Any:
        variables = loop.model.init(key, x)
        return loop.model.apply(variables, x, key), loop.model.readout(variables, x)

    def optimizer(params: Any, count: jax.Array) -> Any:
        extra = {"value": count, "grad": params, "value_fn": lambda params: count}
        return loop.optimizer.update(params, loop.optimizer.init(params), params, **extra)

    key, found = jax.random.key(0), {}
    if own_model:
        found["model"] = trainer.network or _hash(model, key)
    if own_optimizer:
        params = jax.eval_shape(loop.model.init, key, x)["params"]
        found["optimizer"] = _hash(optimizer, params, jnp.float32(0))
    if loop.loss.name not in LOSSES:
        z = jnp.zeros((trainer.outputs, 1), jnp.float32)
        found["potential"] = _hash(lambda z: loop.loss.divergence_from(z)([z]), z)
    return found


def _hash(function: Callable[..., Any], *arguments: Any) -> str:
    traced = jax.jit(function).trace(*arguments)
    sha = hashlib.sha256(traced.lower(lowering_platforms=("cpu",)).as_text().encode())
    for constant in storable(traced.jaxpr.consts):  # the text leaves out large arrays
        sha.update(np.asarray(constant).tobytes())
    return sha.hexdigest()[:16]
