"""The estimator gives the right terms on a device that runs out of memory, or says what to do."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bvdjax
from bvdjax import devices
from bvdjax.estimators import workers
from bvdjax.estimators.arguments import Problem
from bvdjax.estimators.estimate import Estimate

rng = np.random.default_rng(0)
Z, Y = rng.normal(size=(2, 3, 40, 2)), rng.normal(size=(40, 2))
EXPECTED = oracle.per_example(Z, Y, "squared_error")
FULL = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")


def fill_up(monkeypatch, is_full):
    """Fail each call for which `is_full(kind of device, examples in the block)`."""
    run = workers.Workers.run

    def limited(self, function, *arrays, **options):
        examples = len(arrays[0].example_weights) if isinstance(arrays[0], Problem) else 0
        if is_full(self.kind, examples):
            raise FULL
        return run(self, function, *arrays, **options)

    monkeypatch.setattr(workers.Workers, "run", limited)


def pretend_a_gpu(monkeypatch):
    """The first device that the estimator chooses counts as an accelerator, and later ones not."""
    kinds = iter(["accelerator"])
    monkeypatch.setattr(workers, "kind_of", lambda device: next(kinds, "cpu"))


@settings(max_examples=8)
@given(failures=st.sets(st.integers(0, 7), min_size=1, max_size=3))
def test_each_example_counts_once_whichever_blocks_fail(failures):
    calls, weights = iter(range(999)), np.arange(40) % 7 * 1.0
    with pytest.MonkeyPatch.context() as patch:
        fill_up(patch, lambda kind, examples: next(calls) in failures or examples > 16)
        estimate = Estimate("squared_error", per_example=True)
        for rows in slice(25), slice(25, 40):
            estimate.add(Z[:, :, rows], Y[rows], weights=weights[rows])
    result = estimate.result()
    whole = bvdjax.decompose(Z, Y, "squared_error", example_weights=weights)
    for name, values in EXPECTED.items():
        np.testing.assert_allclose(getattr(result, name), values * (weights > 0), 1e-9, 1e-12)
    assert result.standard_error.risk == pytest.approx(whole.standard_error.risk)


def test_the_host_takes_over_from_a_full_gpu(monkeypatch):
    pretend_a_gpu(monkeypatch)
    fill_up(monkeypatch, lambda kind, examples: kind == "accelerator")
    oracle.assert_terms(bvdjax.decompose(Z, Y, "squared_error"), Z, Y, "squared_error")


def test_the_host_takes_over_if_a_wide_last_layer_does_not_fit(monkeypatch):
    pretend_a_gpu(monkeypatch)
    fill_up(monkeypatch, lambda kind, examples: kind == "accelerator")
    readout = bvdjax.Readout(rng.normal(size=(2, 3, 8)), rng.normal(size=(2, 8, 32)))
    y = rng.normal(size=(3, 32))
    result = bvdjax.decompose(readout, y, "squared_error")
    oracle.assert_terms(result, readout.subpredictors(), y, "squared_error")


def test_with_no_host_to_take_over_the_error_says_how_to_get_one(monkeypatch):
    pretend_a_gpu(monkeypatch)
    monkeypatch.setattr(devices, "host_devices", list)
    fill_up(monkeypatch, lambda kind, examples: True)
    with pytest.raises(ValueError, match=r"out of memory.*JAX_PLATFORMS"):
        bvdjax.decompose(Z, Y, "squared_error")


def test_any_other_error_is_not_tried_again(monkeypatch):
    calls = []

    def crash(kind, examples):
        calls.append(examples)
        raise jax.errors.JaxRuntimeError("INTERNAL: ptxas exited with status 139")

    fill_up(monkeypatch, crash)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ptxas"):
        bvdjax.decompose(Z, Y, "squared_error")
    assert len(calls) == 1


@pytest.mark.parametrize(
    "message",
    [
        "INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY",
        "INTERNAL: Underlying backend ran out of memory trying to instantiate command buffer",
        "UNKNOWN: CUDNN_STATUS_ALLOC_FAILED",
    ],
)
def test_cudas_own_ways_to_say_that_it_is_full(message):
    assert devices.out_of_memory(jax.errors.JaxRuntimeError(message))
