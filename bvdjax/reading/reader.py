"""The one interface through which trained models of any library are evaluated."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from bvdjax.estimators.readout import Readout
from bvdjax.types import Array, Inputs

# The members' predictions on some rows: an array `[trial, member, row, *tokens, output]`, or a
# `Readout` whose `hidden` is `[trial, row, *tokens, member]`. Most models have no token axes.
type Members = Readout | Array

LARGE_HEAD = 2**20  # weights
LARGE_HEAD_CHECK_PERIOD = 16  # batches


class Reader(Protocol):
    """Trained trials of one model. It need not be traceable.

    Each method checks `x`, as the user passed it, and goes through its rows in order. The reader
    chooses how many rows to yield at a time, and adds none.
    """

    @property
    def trials(self) -> int:
        """How many trials there are."""

    def outputs(self, x: Inputs) -> Iterator[np.ndarray]:
        """The models' own outputs, `[trial, row, *tokens, output]`."""

    def members(self, x: Inputs, depth: int = 1) -> Iterator[Members]:
        """The members whose mean is those outputs. `depth` counts linear layers from the end."""


def trial_output_shape(members: Members) -> tuple[int, ...]:
    """The shape of one trial's outputs, `(rows, *tokens, outputs)`."""
    if isinstance(members, Readout):
        return (*members.hidden.shape[1:-1], members.kernel.shape[-1])
    return members.shape[2:]


def flattened(members: Members, rows: slice = slice(None)) -> Members:
    """These rows, with their tokens on one axis of examples, as the estimators take them."""
    if isinstance(members, Readout):
        trials, *_, units = members.hidden.shape
        return members._replace(hidden=members.hidden[:, rows].reshape(trials, -1, units))
    return members[:, :, rows].reshape(*members.shape[:2], -1, members.shape[-1])


def is_checked(batch: int, head_weights: int) -> bool:
    """Whether to compare the readout with the model's outputs on the batch of this number.

    The comparison is all that the outputs are needed for, and a language model's last layer costs
    as much as the rest of it. So a large one is compared only now and then.
    """
    return head_weights <= LARGE_HEAD or batch % LARGE_HEAD_CHECK_PERIOD == 0
