"""Double and triple descent in the random-features model: the exact limit, and simulations."""

import importlib
from typing import TYPE_CHECKING, Any

from bvdjax.random_features.activations import coefficients
from bvdjax.random_features.spectra import eigenvalues, spectrum
from bvdjax.random_features.terms import Terms
from bvdjax.random_features.theory import best_ridge, limit

if TYPE_CHECKING:
    from bvdjax.random_features.networks import teacher_student
    from bvdjax.random_features.simulation import draw_readout, simulate

__all__ = [
    "Terms",
    "best_ridge",
    "coefficients",
    "draw_readout",
    "eigenvalues",
    "limit",
    "simulate",
    "spectrum",
    "teacher_student",
]

# These need JAX, which the limit does not, so they load on first use.
_LAZY = {"draw_readout": "simulation", "simulate": "simulation", "teacher_student": "networks"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
