"""The switch between the built-in networks' tuned forms and their plain mathematics."""

from contextlib import AbstractContextManager

import jax

# Unlike a global variable, this is part of the key of every jit cache.
_PLAIN = jax.make_user_context(default_value=False)


def plain() -> AbstractContextManager[None]:
    """A context in which the built-in networks trace as ordinary products and convolutions.

    The tuned forms give the same numbers, but hide their products from whoever reads the program.

    Example:
        >>> with plain():
        ...     enabled()
        False
    """
    return _PLAIN(True)


def enabled() -> bool:
    """Whether the code being traced may use tuned forms."""
    return not _PLAIN.value
