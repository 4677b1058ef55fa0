"""What one trial minimises on one batch, and its gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bvdjax.estimators.losses import Loss
from bvdjax.estimators.readout import Readout
from bvdjax.models.jaxprs import equations
from bvdjax.models.model import Model
from bvdjax.training.freezing import Partition
from bvdjax.training.programs import with_numbers_as_data
from bvdjax.training.state import Assignment, Batch, Shared
from bvdjax.types import Array, Inputs, PyTree, Variables

type Augment = Callable[[jax.Array, Inputs], Inputs]
type Penalty = Callable[[PyTree, Readout], jax.Array]

AUGMENT_STREAM = 2**31  # folded into a step's key, which the model gets as it is


class Losses(NamedTuple):
    """A batch's mean loss."""

    data: Array
    total: Array  # with the penalty


NO_LOSS = Losses(np.zeros((), np.float32), np.zeros((), np.float32))


@dataclasses.dataclass(frozen=True)
class Objective:
    """The model, its loss and the user's additions. Variables hold no frozen parameters here.

    Attributes:
        piece: The most rows in one forward pass. A larger batch adds up its pieces.
    """

    model: Model
    loss: Loss
    partition: Partition
    augment: Augment | None
    penalty: Penalty | None
    piece: int

    @property
    def rowwise(self) -> bool:
        """Whether a batch's objective is a sum over its rows, and so may be split or padded."""
        return self.model.rowwise and self.augment is None and self.penalty is None

    def value(
        self, variables: Variables, batch: Batch, shared: Shared, key: jax.Array
    ) -> tuple[Losses, Variables]:
        """The losses in training mode, and the variables with the state that this leaves."""
        of_part = functools.partial(self._forward, variables, shared=shared, key=key)
        return self._summed(of_part, NO_LOSS, variables, batch)

    def gradient(
        self, variables: Variables, batch: Batch, shared: Shared, key: jax.Array
    ) -> tuple[tuple[Losses, PyTree], Variables]:
        """The same, with the total loss's gradient beside the losses."""

        def total(params: PyTree, part: Batch) -> tuple[Array, tuple[Losses, Variables]]:
            losses, after = self._forward({**variables, "params": params}, part, shared, key)
            return losses.total, (losses, after)

        def of_part(part: Batch) -> tuple[tuple[Losses, PyTree], Variables]:
            grads, (losses, after) = jax.grad(total, has_aux=True)(variables["params"], part)
            return (losses, grads), after

        zero = NO_LOSS, jax.tree.map(jnp.zeros_like, variables["params"])
        return self._summed(of_part, zero, variables, batch)

    def validation_loss(self, variables: Variables, shared: Shared) -> Array:
        """The mean loss on the validation set, in evaluation mode."""
        assert shared.validation is not None
        (x, batch), whole = shared.validation, self.partition.merge(variables, shared.frozen)

        def of_part(part: Batch) -> Array:
            return self._data_loss(self.model.evaluate(whole, _gather(x, part.rows)), part)

        return lax.map(of_part, _pieces(_normalised(batch), self.piece)).sum()

    def convolves(self, variables: Variables, assignment: Assignment, shared: Shared) -> bool:
        """Whether the model or the user's additions call `lax.conv`. Shapes are enough."""

        def forward(variables: Variables, assignment: Assignment, shared: Shared) -> PyTree:
            batch = jax.tree.map(lambda a: a[: self.piece], assignment.subset())
            return self.value(variables, batch, shared, jax.random.key(0))

        traced = jax.make_jaxpr(forward)(variables, assignment, shared)
        return any(step.primitive is lax.conv_general_dilated_p for step in equations(traced))

    def _summed(
        self,
        function: Callable[[Batch], tuple[PyTree, Variables]],
        zero: PyTree,
        variables: Variables,
        batch: Batch,
    ) -> tuple[PyTree, Variables]:
        """Add the function's first result up over the batch's pieces."""
        batch = _normalised(batch)
        if len(batch.rows) <= self.piece:
            return function(batch)

        def add(sums: PyTree, part: Batch) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, sums, function(part)[0]), None

        # Only a rowwise model is split, and it has no state to change.
        return lax.scan(add, zero, _pieces(batch, self.piece))[0], variables

    def _forward(
        self, variables: Variables, batch: Batch, shared: Shared, key: jax.Array
    ) -> tuple[Losses, Variables]:
        x, whole = _gather(shared.x, batch.rows), self.partition.merge(variables, shared.frozen)
        if self.augment is not None:
            x = self._augmented(x, jax.random.fold_in(key, AUGMENT_STREAM))
        if self.penalty is None:
            outputs, after = self.model.apply(whole, x, key)
            extra: Array = jnp.float32(0)
        else:
            outputs, after, readout = self.model.apply_with_readout(whole, x, key)
            extra = self._penalty(whole["params"], readout)
        loss = self._data_loss(outputs, batch)
        return Losses(loss, loss + extra), {**after, "params": variables["params"]}

    def _data_loss(self, outputs: Array, batch: Batch) -> Array:
        weights = batch.weights.ravel()
        z, y = (jnp.reshape(a, (len(weights), -1)).T for a in (outputs, batch.y))
        return (self.loss.error_from(y)([z.astype(jnp.float32)]) * weights).sum()

    def _augmented(self, x: Inputs, key: jax.Array) -> Inputs:
        assert self.augment is not None
        augmented = _call_traced("augment", self.augment, key, x)
        before, after = (jax.tree.map(lambda a: jnp.shape(a)[:1], tree) for tree in (x, augmented))
        if before != after:
            raise ValueError(
                f"augment= was given {jax.tree.map(jnp.shape, x)} and returned "
                f"{jax.tree.map(jnp.shape, augmented)}. Return the inputs alone, row for row."
            )
        return augmented

    def _penalty(self, params: PyTree, readout: Readout) -> Array:
        assert self.penalty is not None
        readout = readout._replace(hidden=readout.hidden.reshape(-1, readout.hidden.shape[-1]))
        one_trial = jax.tree.map(lambda a: a[None], readout)
        value = _call_traced("penalty", self.penalty, params, one_trial)
        if not isinstance(value, jax.Array | float | int) or jnp.size(value) != 1:
            raise ValueError(
                f"penalty= returned {jax.tree.map(jnp.shape, value)}. Return one number."
            )
        return jnp.reshape(value, ()).astype(jnp.float32)


def _call_traced(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    try:
        return with_numbers_as_data(function)(*arguments)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            f"{name}= runs inside jit, where arrays have no values yet. Write it with jax.numpy "
            "and jax.random, and with jnp.where in place of if."
        ) from error


def _gather(x: Inputs, rows: Array) -> Inputs:
    return jax.tree.map(lambda a: a.at[rows].get(mode="promise_in_bounds"), x)


def _normalised(batch: Batch) -> Batch:
    total = batch.weights.sum()
    return batch._replace(weights=batch.weights / jnp.where(total > 0, total, 1))


def _pieces(batch: Batch, most: int) -> Batch:
    """The batch in equal pieces of at most `most` rows, filled up with rows of no weight."""
    count = math.ceil(len(batch.rows) / most)

    def cut(a: Array, mode: str) -> jax.Array:
        a = jnp.pad(a, [(0, -len(a) % count)] + [(0, 0)] * (a.ndim - 1), mode=mode)
        return a.reshape(count, -1, *a.shape[1:])

    return Batch(cut(batch.rows, "edge"), cut(batch.y, "edge"), cut(batch.weights, "constant"))
