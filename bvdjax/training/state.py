"""The values that go into the training loop and come out of it.

Checkpoints name their arrays after the fields of `State` and `Outcome`, so those names stay.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bvdjax.types import Array, Inputs, PyTree, Variables

NEVER = 2**30  # as a number of epochs


class Outcome(NamedTuple):
    """What is left of a trial when it is done."""

    variables: Variables  # those of the kept epoch
    train_loss: Array
    epoch: Array
    diverged: Array
    recorded: Variables  # with a leading axis over `Training.record`


class State(NamedTuple):
    """A trial in training. Its variables hold `None` in place of frozen parameters."""

    outcome: Outcome  # so far
    variables: Variables
    optimizer: PyTree
    first_loss: Array  # of the first step
    lowest_loss: Array | None  # of any epoch
    validation_loss: Array | None  # of the kept epoch, if there is a validation set


class Batch(NamedTuple):
    """Some rows of the inputs, with their targets."""

    rows: Array  # indices
    y: Array  # [row, token, output or label]
    weights: Array  # [row, token]


class Assignment(NamedTuple):
    """What one trial is given to do."""

    rows: Array | None  # None for all rows, with the weights as a mask
    y: Array
    weights: Array
    key: Array  # for the order of the rows, dropout and augmentation
    rate: Array  # SGD's at its peak, times the model's scale

    def subset(self) -> Batch:
        """All of the trial's data as one batch."""
        rows = jnp.arange(len(self.y), dtype=jnp.int32) if self.rows is None else self.rows
        return Batch(rows, self.y, self.weights)


class Shared(NamedTuple):
    """The arrays of which all trials use one copy."""

    x: Inputs
    frozen: list[Array]
    validation: tuple[Inputs, Batch] | None


class Numbers(NamedTuple):
    """The settings that are data to the compiled loop, so that changing one compiles nothing."""

    epochs: Array  # passes over the subset, of which the last may be cut short
    updates: Array
    patience: Array
    record: Array
    constant_loss: Array
    strict: Array  # whether any sign of too high a rate counts as divergence, and ends the trial
    momentum: Array
    weight_decay: Array  # the multiple of the weights that is added to their gradient
    max_step: Array | None  # None leaves clipping out of the program
    warmup: Array
    decay_every: Array
    schedule_epoch: Array  # the updates in one epoch of the rate's schedule


def as_key(data: Array) -> jax.Array:
    """The random key with this data."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
