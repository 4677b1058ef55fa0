"""Keeping frozen parameters apart from the trained ones, so that all trials share one copy."""

from collections.abc import Callable, Iterable, Sequence

import jax

from bvdjax.types import Array, PyTree, Variables

type Frozen = str | Iterable[str] | Callable[[str], bool] | None


class Partition:
    """Which of a model's parameters are frozen.

    Args:
        params: The parameters, or their shapes.
        frozen: Prefixes of paths such as `"encoder/Dense_0/kernel"`, or a function from a path to
            whether it is frozen.
    """

    def __init__(self, params: PyTree, frozen: Frozen) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(params)
        paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
        self._is_frozen = _select(paths, frozen)
        if paths and all(self._is_frozen):
            raise ValueError("frozen= names every parameter. Leave some to train.")

    def trainable(self, params: PyTree) -> PyTree:
        """The parameters, with `None` in place of the frozen ones."""
        leaves = zip(jax.tree.leaves(params), self._is_frozen, strict=True)
        return jax.tree.unflatten(self._structure, [None if frozen else a for a, frozen in leaves])

    def frozen(self, params: PyTree) -> list[Array]:
        """The frozen parameters."""
        return [leaf for leaf, frozen in zip(jax.tree.leaves(params), self._is_frozen) if frozen]

    def merge(self, variables: Variables, frozen: Sequence[Array]) -> Variables:
        """The variables with their frozen parameters put back."""
        trained, fixed = iter(jax.tree.leaves(variables["params"])), iter(frozen)
        leaves = [next(fixed if is_frozen else trained) for is_frozen in self._is_frozen]
        return {**variables, "params": jax.tree.unflatten(self._structure, leaves)}


def _select(paths: list[str], frozen: Frozen) -> list[bool]:
    listing = ", ".join(paths if len(paths) <= 12 else [*paths[:6], "...", *paths[-6:]])
    if callable(frozen):
        chosen = [bool(frozen(path)) for path in paths]
        if not any(chosen):
            raise ValueError(f"frozen= is true of no parameter. Their paths are: {listing}.")
        return chosen
    if not isinstance(frozen, Iterable | None):
        raise ValueError(f"frozen= is {frozen!r}. Pass prefixes of these paths: {listing}.")
    prefixes = [frozen] if isinstance(frozen, str) else list(frozen or ())
    for prefix in prefixes:
        if not (isinstance(prefix, str) and any(_is_under(path, prefix) for path in paths)):
            raise ValueError(
                f"frozen= has {prefix!r}, which begins no parameter's path. They are: {listing}."
            )
    return [any(_is_under(path, prefix) for prefix in prefixes) for path in paths]


def _is_under(path: str, prefix: str) -> bool:
    """Whether the path starts with these whole names, so that `Dense_1` misses `Dense_10`."""
    return f"{path}/".startswith(f"{prefix.strip('/')}/")
