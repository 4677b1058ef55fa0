"""Readouts with many outputs take shortcuts, which must give what the whole tensor gives."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import slow
from scipy.special import log_softmax

from bvdjax import Readout, decompose, progress
from bvdjax.estimators import curves, methods, workers
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.terms import TERMS

MEMBERS, EXAMPLES, OUTPUTS = 8, 260, 131
LOSSES = ["cross_entropy", "squared_error"]


def case(rng, loss, trials=3, scale=1.0):
    hidden = rng.standard_t(3, size=(trials, EXAMPLES, MEMBERS))
    hidden[..., 0], hidden[..., 1] = 0, np.maximum(hidden[..., 1], 0)  # a dead unit, and a ReLU
    kernel = scale * rng.normal(size=(trials, MEMBERS, OUTPUTS)) / MEMBERS
    readout = Readout(hidden, kernel, 3 * rng.normal(size=(trials, OUTPUTS)))
    if loss == "cross_entropy":
        return readout, rng.integers(1, OUTPUTS, size=EXAMPLES)
    return readout, rng.normal(size=(EXAMPLES, OUTPUTS))


def assert_same(a, b):
    for name in TERMS:
        expected = getattr(b, name)
        scale = 1e-9 * np.abs(expected).mean() + 1e-13
        np.testing.assert_allclose(getattr(a, name), expected, 1e-9, scale, err_msg=name)


@pytest.fixture
def only_shortcuts(monkeypatch):
    """Fails a test in which a readout goes the direct way after all."""
    direct = methods.Direct.margins

    def arrays_only(self, block, place):
        assert not isinstance(block.predictions, Readout)
        return direct(self, block, place)

    monkeypatch.setattr(methods.Direct, "margins", arrays_only)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_an_example_matches_the_papers_sums(rng, loss, only_shortcuts):
    readout, y = case(rng, loss, scale=3)
    result = decompose(readout, y, loss, example_weights=np.arange(EXAMPLES) == 0)
    oracle.assert_terms(result, readout.subpredictors()[:, :, :1], y[:1], loss)


def test_long_work_reports_its_progress(rng, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_EVERY", 0)
    decompose(*case(rng, "cross_entropy"), "cross_entropy", progress=False)
    assert not capsys.readouterr().err
    decompose(*case(rng, "cross_entropy"), "cross_entropy")
    log = capsys.readouterr().err
    assert "Tabulating the units: 100%" in log
    assert "Decomposing: 100%" in log


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0.3, 3, 300]))
def test_each_example_matches_the_whole_tensor(loss, seed, scale):
    readout, y = case(np.random.default_rng(seed), loss, scale=scale)
    result = decompose(readout, y, loss, per_example=True)
    assert_same(result, decompose(readout.subpredictors(), y, loss, per_example=True))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("trials", "kind"),
    [slow(3, "cpu"), slow(2, "accelerator")],
)
def test_every_option_matches_the_whole_tensor(
    rng, loss, trials, kind, only_shortcuts, monkeypatch
):
    monkeypatch.setattr(workers, "kind_of", lambda device: kind)
    if kind == "accelerator":
        monkeypatch.setitem(methods.LEAST_CLASSES_FOR_TABLES, kind, OUTPUTS)
        monkeypatch.setitem(curves.CALL, kind, 2**18)
        monkeypatch.setitem(curves.AT_ONCE, kind, 2**16)
    readout, y = case(rng, loss, trials)
    weights = rng.random(EXAMPLES) * (rng.random(EXAMPLES) < 0.8)
    readout.hidden[:, weights == 0] = np.nan
    truth = rng.dirichlet(np.ones(OUTPUTS), EXAMPLES)
    options = {"example_weights": weights, "member_weights": rng.random(MEMBERS), "truth": truth}
    ours, whole = (
        decompose(z, y, loss, per_member=True, pairs=True, **options)
        for z in (readout, readout.subpredictors())
    )
    assert_same(ours, whole)
    assert_same(ours.standard_error, whole.standard_error)


@pytest.mark.slow
def test_one_trial_with_a_masked_class_and_ranges_that_grow(rng, only_shortcuts):
    (hidden, kernel, bias), y = case(rng, "cross_entropy", trials=1)
    hidden *= np.geomspace(0.01, 1000, EXAMPLES)[:, None]
    bias[:, 0] = -np.inf
    estimate = Estimate("cross_entropy", per_example=True, expected_examples=EXAMPLES)
    for rows in np.split(np.arange(EXAMPLES), [100, 101, 200]):
        estimate.add(Readout(hidden[:, rows], kernel.copy(), bias), y[rows])
    with pytest.warns(match="one trial"):
        result = estimate.result()
    z = Readout(hidden, kernel[..., 1:], bias[:, 1:]).subpredictors()[0]
    members, combiner = log_softmax(z, -1), log_softmax(z.mean(0), -1)
    diversity = (np.exp(combiner) * (combiner - members)).sum(-1).mean(0)
    np.testing.assert_allclose(result.diversity, diversity, 1e-9)
    np.testing.assert_allclose(result.risk, -combiner[np.arange(EXAMPLES), y - 1], 1e-9)


def test_large_biases_against_large_activations_stay_exact(rng):
    (hidden, kernel, bias), y = case(rng, "cross_entropy")
    readout = Readout(1e5 * hidden, kernel, 1e5 * bias)
    result = decompose(readout, y, "cross_entropy", per_example=True)
    assert_same(result, decompose(readout.subpredictors(), y, "cross_entropy", per_example=True))


def test_a_sharp_bend_is_seen_at_the_very_edge_of_a_cell(rng, only_shortcuts):
    (hidden, kernel, bias), y = case(rng, "cross_entropy")
    # Unit 0 lifts only class 1, which overtakes the rest just before a cell of the table ends.
    edge = np.sinh(6 * curves.CELL)
    kernel[:, 0], hidden[..., 0] = np.eye(OUTPUTS)[1] / MEMBERS, edge - rng.uniform(0, 40, EXAMPLES)
    bias[:, 1] = 30 - edge
    readout = Readout(hidden, kernel, bias)
    result = decompose(readout, y, "cross_entropy", per_example=True)
    assert_same(result, decompose(readout.subpredictors(), y, "cross_entropy", per_example=True))


def test_the_weights_of_a_masked_class_cost_no_digits(rng, only_shortcuts):
    (hidden, kernel, bias), y = case(rng, "cross_entropy")
    bias[:, 0] = -np.inf
    expected = Readout(hidden, kernel, bias).subpredictors()
    kernel[..., 0] = 1e9
    result = decompose(Readout(hidden, kernel, bias), y, "cross_entropy", per_example=True)
    assert_same(result, decompose(expected, y, "cross_entropy", per_example=True))


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_trials_that_barely_differ_keep_their_digits(rng, loss):
    readout, y = case(rng, loss)
    close = Readout(*(a[:1] + 1e-5 * a for a in readout))
    result = decompose(close, y, loss)
    assert result.variance < 1e-6 * result.diversity
    expected = decompose(close.subpredictors(), y, loss).variance
    assert result.variance == pytest.approx(expected, rel=1e-9 if loss == "squared_error" else 1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_second_call_compiles_nothing(rng, loss, caplog):
    decompose(*case(rng, loss), loss)
    jax.config.update("jax_log_compiles", True)  # for every thread
    try:
        decompose(*case(rng, loss, scale=30), loss)
        jax.jit(lambda x: x + 1)(1.0)  # shows that a compilation would be seen
    finally:
        jax.config.update("jax_log_compiles", False)
    assert caplog.text.count("Compiling") == 1


@pytest.mark.parametrize("part", Readout._fields)
def test_a_value_that_is_not_finite_is_named(rng, part):
    readout, y = case(rng, "cross_entropy")
    getattr(readout, part).flat[5] = np.nan
    with pytest.raises(ValueError, match=f"{part} holds nan"):
        decompose(readout, y, "cross_entropy")
