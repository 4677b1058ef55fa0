import os

import numpy as np
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
