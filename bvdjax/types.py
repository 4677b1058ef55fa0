"""Names for the kinds of value that pass between the layers. Imports no JAX."""

from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    import jax

# An array on the host or on a device, possibly traced.
Array: TypeAlias = Union[np.ndarray, "jax.Array"]

# What a user may pass for an array: one from NumPy, JAX, PyTorch or pandas, or nested lists.
ArrayLike: TypeAlias = Any

# Arrays, or their shapes, in nested tuples, lists and dicts.
PyTree: TypeAlias = Any

# A model's inputs, with rows on the first axis of every array: one array, a tuple of positional
# arguments, or a dict of keyword arguments.
Inputs: TypeAlias = PyTree

# One trial's weights. "params" are trained; anything else is state, such as BatchNorm's.
Variables: TypeAlias = dict[str, PyTree]

# A model as its user has it, from any library.
UserModel: TypeAlias = Any
