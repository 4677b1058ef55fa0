import os

import numpy as np
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
# The tests' programs are tiny, so compiling them is most of the time. test_decompose.py, where
# the last digits matter, turns the optimiser back on.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
