"""Double and triple descent in the random-features model: the exact limit, and simulations.

Each name is imported when it is first used, so the limit and the spectra load no JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
