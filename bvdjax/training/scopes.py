"""Carrying JAX's settings into other threads, which a caller's `with` block does not reach."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# Those that decide what a traced function computes, or whether it can be traced.
SETTINGS: tuple[Any, ...] = (  # JAX does not export their type
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


class Scope:
    """The settings of the thread that made it, as they were then."""

    def __init__(self) -> None:
        self._values = [setting.value for setting in SETTINGS]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which this thread has those settings."""
        with contextlib.ExitStack() as stack:
            for setting, value in zip(SETTINGS, self._values):
                stack.enter_context(setting(value))
            yield
