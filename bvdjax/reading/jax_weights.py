"""Bringing trials' weights from the host to the devices, in chunks if they do not all fit."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from bvdjax import devices, sharding
from bvdjax.types import Array, Variables

# Of a device's free memory, for one chunk. The rest is for the next chunk, for a copy of the last
# layers, and for the activations and the estimator.
WEIGHTS_SHARE = 0.25


class Chunk(NamedTuple):
    """Some trials' weights on the devices, as leaves. Each leaf is None in one of the lists."""

    trials: slice
    numbers: np.ndarray  # of the trials, with the last one repeated until the chunk is full
    own: list[jax.Array | None]  # [trial, ...]
    shared: list[jax.Array | None]  # one copy for all trials


class StackedWeights:
    """Variables with trials on their first axis.

    Attributes:
        structure: The tree that the leaves belong in.
        one_trial: The shapes of one trial's variables.
        trial_bytes: The size of the leaves that a trial does not share.
        per_device: How many trials a device holds at once.
    """

    def __init__(self, variables: Variables) -> None:
        self._leaves, self.structure = jax.tree.flatten(variables)
        lengths = {np.shape(leaf)[:1] for leaf in self._leaves}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                "The parameters have no common first axis of trials. Pass a list with each "
                "trial's variables, or stack them on axis 0."
            )
        self.trials: int = len(self._leaves[0])
        self.one_trial = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), variables
        )
        self.trial_bytes = sum(map(_trial_bytes, filter(_is_own, self._leaves)))
        shared_bytes = sum(map(_trial_bytes, self._leaves)) - self.trial_bytes
        room = WEIGHTS_SHARE * (devices.free_memory() - shared_bytes)
        self._resident: Chunk | None = None
        self._hold(int(room // max(self.trial_bytes, 1)))

    @property
    def all_fit(self) -> bool:
        """Whether there is one chunk, which then stays on the devices."""
        return self.per_device * jax.local_device_count() >= self.trials

    def halve(self) -> None:
        """Hold half as many trials at once from now on."""
        self._hold(self.per_device // 2)

    def chunks(self) -> Iterator[Chunk]:
        """Every trial, in chunks of one size."""
        size = self.per_device * jax.local_device_count()
        if self.all_fit:
            self._resident = self._resident or self._placed(0, size)
            yield self._resident
        else:
            yield from (self._placed(first, size) for first in range(0, self.trials, size))

    def variables_of(self, trial: int) -> Variables:
        """One trial's variables, on the host."""
        return jax.tree.unflatten(self.structure, [leaf[trial] for leaf in self._leaves])

    def _hold(self, most: int) -> None:
        needed = math.ceil(self.trials / jax.local_device_count())
        self.per_device = math.ceil(needed / math.ceil(needed / max(most, 1)))
        self._resident = None

    @functools.cached_property
    def _shared(self) -> list[jax.Array | None]:
        leaves = [None if _is_own(leaf) else leaf[0] for leaf in self._leaves]
        return jax.device_put(leaves, sharding.shardings()[1])

    def _placed(self, first: int, size: int) -> Chunk:
        trials = slice(first, min(first + size, self.trials))
        numbers = np.arange(first, first + size, dtype=np.int32).clip(max=self.trials - 1)
        index = trials if first + size <= self.trials else numbers  # a slice makes no copy
        own = [leaf[index] if _is_own(leaf) else None for leaf in self._leaves]
        return Chunk(trials, numbers, jax.device_put(own, sharding.shardings()[0]), self._shared)


def _is_own(leaf: Array) -> bool:
    """Whether each trial has its own value, where a view from `np.broadcast_to` has one for all."""
    return not isinstance(leaf, np.ndarray) or len(leaf) == 1 or leaf.strides[0] != 0


def _trial_bytes(leaf: Array) -> int:
    return math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
