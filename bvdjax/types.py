"""Names for the kinds of value that pass between the layers. Imports no JAX."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import jax

# An array on the host or on a device, possibly traced.
type Array = np.ndarray | jax.Array

# What a user may pass for an array: one from NumPy, JAX, PyTorch or pandas, or nested lists.
type ArrayLike = Any

# Arrays, or their shapes, in nested tuples, lists and dicts.
type PyTree = Any

# A model's inputs, with rows on the first axis of every array: one array, a tuple of positional
# arguments, or a dict of keyword arguments.
type Inputs = PyTree

# One trial's weights. "params" are trained; anything else is state, such as BatchNorm's.
type Variables = dict[str, PyTree]

# A model as its user has it, from any library.
type UserModel = Any
