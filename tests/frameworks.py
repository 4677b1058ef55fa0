"""Importing the libraries that bvdjax works with, but does not depend on.

A test is skipped if its library is missing. If `OPTIONAL_FRAMEWORKS` is set, only the libraries
that it lists may be missing, and a test that needs any other one fails. CI sets it.
"""

import importlib
import os

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")


def load(name):
    """The module of this name."""
    if name in os.environ.get("OPTIONAL_FRAMEWORKS", name).split():
        # Flax NNX can be installed and yet not import, which is no ModuleNotFoundError.
        return pytest.importorskip(name, exc_type=ImportError)
    return importlib.import_module(name)


def can_load(name):
    """Whether `load` would go on, rather than skip the test."""
    try:
        load(name)
    except pytest.skip.Exception:
        return False
    return True
