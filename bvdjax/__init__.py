"""Split a neural network's risk into bias + variance - diversity.

Each name is imported when it is first used, so `import bvdjax` loads no JAX and changes nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
