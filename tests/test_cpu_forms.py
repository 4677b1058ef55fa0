"""The CPU's forms of convolutions and pools equal XLA's own, in value and gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from bvdjax.training.cpu_forms import with_cpu_forms


def assert_same_value_and_gradients(function, *arrays):
    def value_and_gradients(*arrays):
        value, pull_back = jax.vjp(jax.jit(function), *arrays)
        return value, *pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

    def both(*arrays):
        return with_cpu_forms(value_and_gradients)(*arrays), value_and_gradients(*arrays)

    for got, expected in zip(*jax.jit(both)(*arrays), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-4)


def check_convolution(size, taps, channels, filters, groups, channels_first, **options):
    rng, spatial = np.random.default_rng(0), "HW"[: len(size)]
    x = rng.normal(size=(19, channels, *size) if channels_first else (19, *size, channels))
    kernel = rng.normal(size=(*taps, channels // groups, filters))
    axes = f"NC{spatial}" if channels_first else f"N{spatial}C"
    options |= {"feature_group_count": groups, "dimension_numbers": (axes, f"{spatial}IO", axes)}
    assert_same_value_and_gradients(
        lambda x, kernel: lax.conv_general_dilated(x, kernel, **options), x, kernel
    )


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "strides"),
    [(3, 4, 1, (1, 1)), (4, 4, 4, (2, 1)), (2, 4, 2, (1, 2))],
)
def test_plain_depthwise_and_grouped_convolutions(channels, filters, groups, strides):
    options = {"window_strides": strides, "padding": "SAME"}
    check_convolution((7, 6), (3, 2), channels, filters, groups, False, **options)


def tuples(low, high, count):
    return st.tuples(*[st.integers(low, high)] * count)


@pytest.mark.slow
@settings(max_examples=50)
@given(st.data(), st.integers(1, 2), st.sampled_from([(3, 4, 1), (3, 3, 3), (2, 4, 2), (4, 2, 2)]))
def test_any_convolution(data, axes, widths):
    check_convolution(
        data.draw(tuples(6, 9, axes)),
        data.draw(tuples(1, 3, axes)),
        *widths,
        channels_first=data.draw(st.booleans()),
        window_strides=data.draw(tuples(1, 3, axes)),
        padding=[data.draw(tuples(0, 2, 2)) for _ in range(axes)],
        lhs_dilation=data.draw(tuples(1, 2, axes)),
        rhs_dilation=data.draw(tuples(1, 2, axes)),
    )


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 2), "SAME"), ((2, 3), (3, 1), ((1, 0), (1, 2)))],
)
def test_max_pools_with_ties(rng, window, strides, padding):
    x = rng.integers(-3, 0, size=(2, 7, 6, 3)).astype("f")
    assert_same_value_and_gradients(lambda x: nn.max_pool(x, window, strides, padding), x)
