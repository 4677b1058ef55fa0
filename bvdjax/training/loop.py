"""Training one trial, as a pure function. `vmap` makes it many."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from bvdjax import devices
from bvdjax.estimators.losses import Loss
from bvdjax.models.model import Model, Variables, is_key
from bvdjax.training.cpu_convolutions import channels_last
from bvdjax.training.schedule import shuffled
from bvdjax.training.settings import Training

BLOW_UP = 10  # a loss that ends this many times above its first, and a constant's, has diverged


class Outcome(NamedTuple):
    """What is left of a trial when it is done."""

    variables: Variables  # those of the kept epoch
    train_loss: Any
    epoch: Any
    diverged: Any
    recorded: Variables  # with a leading axis over `Training.record`


class State(NamedTuple):
    outcome: Outcome  # so far
    variables: Variables
    optimizer: Any
    first_loss: Any


class Batch(NamedTuple):
    rows: jax.Array
    y: jax.Array
    weights: jax.Array


def as_key(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def storable(tree: Any) -> Any:
    """The tree with its random keys as plain arrays."""
    return jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, tree)


def _finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree["params"])]).all()


def _choose(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


@dataclasses.dataclass(frozen=True)
class Loop:
    """Everything about training that is fixed at compile time.

    Attributes:
        piece: The most rows in one forward pass. Larger batches add up their pieces' gradients.
    """

    model: Model
    loss: Loss
    optimizer: optax.GradientTransformationExtraArgs
    training: Training
    full_batch: bool
    piece: int
    constant_loss: float

    @property
    def passes(self) -> int:
        """A full batch's loss belongs to the weights before its update: the last need a pass."""
        return self.training.epochs + self.full_batch

    def start(self, key: jax.Array, x: jax.Array) -> State:
        variables = self.model.init(as_key(key), x)
        slots = len(self.training.record)
        recorded = jax.tree.map(lambda a: jnp.broadcast_to(a, (slots, *a.shape)), variables)
        outcome = Outcome(variables, jnp.float32(jnp.inf), jnp.int32(0), jnp.bool(False), recorded)
        optimizer = storable(self.optimizer.init(variables["params"]))
        return State(outcome, variables, optimizer, jnp.float32(jnp.nan))

    def advance(self, state: State, subset: Any, x: jax.Array, span: jax.Array) -> State:
        """Run the passes from `span[0]` up to `span[1]`."""
        data = Batch(subset.get("rows", jnp.arange(len(x))), subset["y"], subset["weights"])

        def one_pass(epoch: jax.Array, state: State) -> State:
            key = jax.random.fold_in(as_key(subset["key"]), epoch)
            if self.full_batch:
                after, loss = self._step(state, data, x, key)
                return self._judge(after, state.variables, loss, epoch)
            after, loss = self._epoch(state, data, x, key)
            loss = jnp.where(_finite(after.variables), loss, jnp.nan)
            return self._judge(after, after.variables, loss, epoch + 1)

        state = lax.fori_loop(span[0], span[1], one_pass, state)
        now = jnp.array(self.training.record, jnp.int32) == span[1]
        usable = _finite(state.variables) & ~state.outcome.diverged
        latest = _choose(usable, state.variables, state.outcome.variables)
        recorded = jax.vmap(_choose, (0, None, 0))(now, latest, state.outcome.recorded)
        return state._replace(outcome=state.outcome._replace(recorded=recorded))

    def _judge(self, state: State, variables: Variables, loss: jax.Array, epoch: Any) -> State:
        """Keep these weights if they are the best so far, and notice divergence."""
        old, finite = state.outcome, jnp.isfinite(loss)
        better = loss < old.train_loss if self.training.keep == "best" else finite
        ceiling = BLOW_UP * jnp.maximum(state.first_loss, self.constant_loss)
        blown_up = (epoch == self.training.epochs) & (loss > ceiling)
        new = _choose(better, old._replace(variables=variables, train_loss=loss, epoch=epoch), old)
        return state._replace(outcome=new._replace(diverged=old.diverged | ~finite | blown_up))

    def _epoch(self, state: State, data: Batch, x: jax.Array, key: jax.Array) -> tuple[State, Any]:
        size, count = self.training.batch_size, len(data.rows)
        order = shuffled(key, count)

        def step(state: State, at: tuple[Any, jax.Array]) -> tuple[State, jax.Array]:
            batch = jax.tree.map(lambda a: a[at[1]], data)
            state, loss = self._step(state, batch, x, jax.random.fold_in(key, at[0] + 2**16))
            return state, loss * batch.weights.sum()

        whole = count // size
        batches = jnp.arange(whole, dtype=jnp.int32), order[: whole * size].reshape(whole, size)
        state, losses = lax.scan(step, state, batches)
        total = losses.sum()
        if count % size:  # traced at its true size, since padding would leak through BatchNorm
            state, last = step(state, (whole, order[whole * size :]))
            total += last
        return state, total / data.weights.sum()

    def _step(self, state: State, batch: Batch, x: jax.Array, key: jax.Array) -> tuple[State, Any]:
        total = batch.weights.sum()
        batch = batch._replace(weights=batch.weights / jnp.where(total > 0, total, 1))

        def objective(params: Any, batch: Batch) -> tuple[jax.Array, Variables]:
            inputs = x.at[batch.rows].get(mode="promise_in_bounds")
            z, variables = self.model.apply({**state.variables, "params": params}, inputs, key)
            weights = batch.weights.ravel()
            z = z.reshape(len(weights), -1).T.astype(jnp.float32)
            errors = self.loss.error_from(batch.y.reshape(len(weights), -1).T)([z])
            return (errors * weights).sum(), variables

        params, gradient = state.variables["params"], jax.value_and_grad(objective, has_aux=True)
        if devices.on_cpu() and not self.model.rowwise:
            gradient = channels_last(gradient)
        if len(batch.rows) <= self.piece:
            (loss, variables), grads = gradient(params, batch)
        else:

            def add(sums: Any, piece: Batch) -> tuple[Any, None]:
                (loss, _), grads = gradient(params, piece)
                return jax.tree.map(jnp.add, sums, (loss, grads)), None

            zero = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
            (loss, grads), _ = lax.scan(add, zero, _pieces(batch, self.piece))
            variables = state.variables

        optimizer = jax.tree.map(
            lambda like, a: jax.random.wrap_key_data(a) if is_key(like) else a,
            jax.eval_shape(self.optimizer.init, params),
            state.optimizer,
        )
        updates, optimizer = self.optimizer.update(
            grads,
            optimizer,
            params,
            value=loss,
            grad=grads,
            value_fn=lambda p: objective(p, batch)[0],
        )
        variables = {**variables, "params": optax.apply_updates(params, updates)}
        first_loss = jnp.where(jnp.isnan(state.first_loss) & (total > 0), loss, state.first_loss)
        return State(state.outcome, variables, storable(optimizer), first_loss), loss


def _pieces(batch: Batch, most: int) -> Batch:
    """The batch in equal pieces of at most `most` rows, filled up with rows of no weight."""
    count = math.ceil(len(batch.rows) / most)

    def cut(a: jax.Array, mode: str) -> jax.Array:
        a = jnp.pad(a, [(0, -len(a) % count)] + [(0, 0)] * (a.ndim - 1), mode=mode)
        return a.reshape(count, -1, *a.shape[1:])

    return Batch(cut(batch.rows, "edge"), cut(batch.y, "edge"), cut(batch.weights, "constant"))
