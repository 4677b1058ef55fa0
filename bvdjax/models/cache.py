"""Making equal models equal, so that a second call finds its programs for evaluation compiled.

A user's model may read anything, such as a global that has changed since the last call. So it is
adapted afresh every time, and equals an earlier one only while it traces to the same program.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from bvdjax import sharding
from bvdjax.models.model import Edition, Model


@dataclasses.dataclass
class _Entry:
    call: list[object]  # an adapter, and its arguments' structure and leaves
    edition: Edition


_ENTRIES: collections.deque[_Entry] = collections.deque(maxlen=32)


def with_shared_edition[**Arguments](
    adapter: Callable[Arguments, Model],
) -> Callable[Arguments, Model]:
    """`adapter`, giving equal models for equal arguments. These are pytrees, and need no hash.

    Arrays count by shape and dtype alone, since weights are arguments of the compiled programs.
    """

    @sharding.entry_point
    @functools.wraps(adapter)
    def sharing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        # A model closes over its first weights, which would tie it to the mesh they were made in.
        args, kwargs = jax.tree.map(sharding.off_mesh, (args, kwargs))
        model = adapter(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        call = [adapter, tree, *map(_without_contents, leaves)]
        for entry in list(_ENTRIES):
            if all(map(_equal, call, entry.call)):
                return dataclasses.replace(model, edition=entry.edition)
        _ENTRIES.append(_Entry(call, model.edition))
        return model

    return sharing


def up_to_date(model: Model) -> Model:
    """`model`, in a new edition if it no longer computes what its edition first did."""
    if _is_unchanged(model):
        return model
    edition = Edition()
    for entry in list(_ENTRIES):
        if entry.edition is model.edition:
            entry.edition = edition
    return dataclasses.replace(model, edition=edition)


def _is_unchanged(model: Model) -> bool:
    shapes = model.edition.shapes
    try:
        return shapes is None or model.digest(*shapes) == model.edition.digest
    except Exception:  # it now takes other weights or inputs; a true fault shows when it is used
        return False


def _without_contents(leaf: object) -> object:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray | jax.Array) else leaf


def _equal(new: object, old: object) -> bool:
    try:
        return new is old or (type(new) is type(old) and bool(new == old))
    except (ValueError, TypeError):  # it holds arrays, which compare entry by entry
        return False
