"""Giving equal models one `Model`, so that a second call finds its programs compiled."""

import collections
import functools
from collections.abc import Callable
from typing import ParamSpec

import jax

from bvdjax.models.model import Model

Arguments = ParamSpec("Arguments")


def cached(adapter: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
    """Remember an adapter's last few results. Its arguments are pytrees, and need no hash.

    Arrays are equal only if they are the same array, so new weights give a new `Model`.
    """
    entries: collections.deque[tuple[object, list[object], Model]] = collections.deque(maxlen=16)

    @functools.wraps(adapter)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        leaves, tree = jax.tree.flatten((args, kwargs))
        for old_tree, old_leaves, model in list(entries):
            if _equal(tree, old_tree) and all(map(_equal, leaves, old_leaves)):
                return model
        entries.append((tree, leaves, model := adapter(*args, **kwargs)))
        return model

    return remembering


def _equal(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old) or hasattr(new, "__array__"):
        return new is old
    try:
        return bool(new == old)
    except (ValueError, TypeError):  # it holds arrays, which compare entry by entry
        return False
