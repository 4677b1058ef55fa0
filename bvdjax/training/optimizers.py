"""The paper's SGD, and what it takes to run any optax optimiser rightly."""

import dataclasses
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from bvdjax.models.model import is_key
from bvdjax.training.programs import with_numbers_as_data
from bvdjax.training.state import Numbers
from bvdjax.types import Array, PyTree


def paper_sgd(rate: Array, numbers: Numbers) -> optax.GradientTransformationExtraArgs:
    """SGD with momentum and weight decay, at a rate that is constant within each epoch."""

    def schedule(step: jax.Array) -> jax.Array:
        middle = step.astype(jnp.float32) + 0.5  # so that rounding cannot change the epoch
        epoch = (middle / numbers.schedule_epoch).astype(jnp.int32)
        warm = jnp.minimum((epoch + 1).astype(jnp.float32) / jnp.maximum(numbers.warmup, 1), 1)
        cuts = jnp.maximum(epoch - numbers.warmup, 0) // numbers.decay_every
        return rate * warm * jnp.float32(0.99) ** cuts.astype(jnp.float32)

    sgd = optax.sgd(schedule, momentum=numbers.momentum)

    def update(grads: PyTree, state: PyTree, params: PyTree, **_: object) -> tuple[PyTree, PyTree]:
        if numbers.max_step is not None:
            longest = numbers.max_step * jnp.maximum(optax.tree.norm(params), 1)
            grads = _clipped(grads, longest / rate)
        grads = optax.tree.add_scale(grads, numbers.weight_decay, params)
        updates, after = sgd.update(grads, state, params)
        return updates, optax.tree.cast_like(after, state)  # bfloat16 momentum stays bfloat16

    return optax.GradientTransformationExtraArgs(sgd.init, update)


def _clipped(grads: PyTree, most: jax.Array) -> PyTree:
    largest = jnp.maximum(optax.tree.norm(grads, "inf"), 1)  # divided out, or squares overflow
    norm = largest * optax.tree.norm(optax.tree.scale(1 / largest, grads))
    return optax.tree.scale(jnp.minimum(most / norm, 1), grads)


@dataclasses.dataclass(frozen=True)
class Updater:
    """Runs an optimiser on plain parameters, with a state that NumPy can store.

    Attributes:
        template: The shapes of the optimiser's own state.
    """

    optimizer: optax.GradientTransformationExtraArgs
    template: PyTree

    @classmethod
    def of(cls, optimizer: optax.GradientTransformation, params: PyTree) -> "Updater":
        """For any optax optimiser, and parameters of these shapes."""
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError("optimizer= must be an optax optimiser, such as optax.adam(1e-3).")
        optimizer = optax.with_extra_args_support(optimizer)
        logging.getLogger("absl").addFilter(_is_not_about_lookahead)
        if _states(jax.eval_shape(lambda p: optimizer.init(p), params), optax.LookaheadState):
            optimizer = _holding_slow_weights(optimizer)
        return cls(optimizer, jax.eval_shape(lambda p: optimizer.init(p), params))

    @property
    def has_evaluation_weights(self) -> bool:
        """Whether the weights to judge are other than those at which gradients are taken."""
        return bool(_states(self.template, optax.LookaheadState, optax.contrib.ScheduleFreeState))

    def init(self, params: PyTree) -> PyTree:
        """The optimiser's first state."""
        return _storable(with_numbers_as_data(self.optimizer.init)(params))

    def update(
        self,
        params: PyTree,
        state: PyTree,
        grads: PyTree,
        value: Array,
        objective: Callable[[PyTree], Array],
    ) -> tuple[PyTree, PyTree]:
        """The next parameters and state. Line searches and the like get the objective too."""

        def value_fn(params: PyTree, obj_fn: object = None) -> Array:
            return objective(params)  # a line search hands on the arguments that it does not know

        def step(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
            extra = {"value": value, "grad": grads, "value_fn": value_fn, "obj_fn": objective}
            return self.optimizer.update(grads, state, params, **extra)

        state = jax.tree.map(_restore_key, self.template, state)
        updates, state = with_numbers_as_data(step)(params, state)
        return optax.apply_updates(params, updates), _storable(state)

    def evaluation_params(self, params: PyTree, state: PyTree) -> PyTree:
        """Lookahead's slow weights, or the average that a schedule-free optimiser keeps."""
        if _states(state, optax.LookaheadState):
            return state["slow"]
        for inner in _states(state, optax.contrib.ScheduleFreeState):
            params = _schedule_free_average(params, inner)
        return params


def _schedule_free_average(params: PyTree, state: optax.contrib.ScheduleFreeState) -> PyTree:
    def is_masked(z: PyTree) -> bool:  # which means that another optimiser trains those weights
        return isinstance(z, optax.MaskedNode)

    def average(z: PyTree, weights: PyTree) -> PyTree:
        if is_masked(z):
            return weights
        averaged = optax.contrib.schedule_free_eval_params(state._replace(z=z), weights)
        return jnp.asarray(averaged, weights.dtype)

    return jax.tree.map(average, state.z, params, is_leaf=is_masked)


def _holding_slow_weights(
    lookahead: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Lookahead takes a pair of parameters. This takes the fast ones, and keeps the slow ones."""

    def init(params: PyTree) -> PyTree:
        return {"inner": lookahead.init(params), "slow": params}

    def update(grads: PyTree, state: PyTree, params: PyTree, **extra: PyTree) -> PyTree:
        pair = optax.LookaheadParams(fast=params, slow=state["slow"])
        updates, inner = lookahead.update(grads, state["inner"], pair, **extra)
        assert isinstance(updates, optax.LookaheadParams)
        return updates.fast, {"inner": inner, "slow": optax.apply_updates(pair.slow, updates.slow)}

    return optax.GradientTransformationExtraArgs(init, update)


def _is_not_about_lookahead(record: logging.LogRecord) -> bool:
    """Drops Lookahead's warning that it was given only the fast weights, which is intended."""
    return "only fast parameters were passed to lookahead init" not in str(record.msg)


def _states(state: PyTree, *kinds: type) -> list[PyTree]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _storable(state: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, state)


def _restore_key(like: PyTree, stored: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(stored) if is_key(like) else stored
