"""Reading JAX models: any form of test set, any loss, little memory, and other members."""

import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import bvdjax
from bvdjax import devices
from bvdjax.models.adapters import as_model
from bvdjax.reading import jax_models, jax_programs
from bvdjax.reading.evaluate import decompose_reader, predictions_of, readout_of
from bvdjax.reading.jax_models import JaxReader

X = np.random.default_rng(0).normal(size=(23, 4)).astype("f")
Y = np.arange(23) % 3
NET = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(3)])
TAGGER = nn.Sequential([nn.Embed(7, 4), nn.Dense(5), nn.tanh, nn.Dense(3)])


def dense(seed, inputs, outputs):
    rng = np.random.default_rng([seed, inputs, outputs])
    shapes = {"kernel": (inputs, outputs), "bias": outputs}
    return {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}


def trial(seed, outputs=3):
    return {"layers_0": dense(seed, 4, 5), "layers_2": dense(seed, 5, outputs)}


TRIALS = [trial(seed) for seed in range(6)]
STACKED = {"params": jax.tree.map(lambda *leaves: np.stack(leaves), *TRIALS)}


def units(trials, x=X):
    """The members `[trial, member, example, output]`, worked out in NumPy."""
    members = []
    for first, last in map(dict.values, trials):
        hidden = np.tanh(x.astype(float) @ first["kernel"] + first["bias"])
        members.append(5 * hidden.T[..., None] * last["kernel"][:, None] + last["bias"])
    return np.stack(members)


OUTPUTS = units(TRIALS).mean(1)
EXPECTED = oracle.per_example(units(TRIALS), Y, "cross_entropy")


def assert_per_example(result, expected=EXPECTED):
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(result, name), values, 1e-4, 1e-5, err_msg=name)


@settings(max_examples=4)
@given(cuts=st.sets(st.sampled_from([1, 8, 9, 22]), max_size=3))
def test_batches_of_any_sizes_give_the_terms_of_the_whole(cuts):
    batches = zip(np.split(X, sorted(cuts)), np.split(Y, sorted(cuts)))  # can be read only once
    result = bvdjax.decompose_model(NET, TRIALS, batches, loss="cross_entropy", per_example=True)
    assert_per_example(result)


def test_batches_are_fetched_one_at_a_time_and_may_weigh_nothing():
    weights, buffer = np.r_[np.zeros(8), np.arange(15) + 1.0], np.empty((8, 4), "f")

    def batches():
        for rows in slice(0, 8), slice(8, 16), slice(16, 23):
            buffer[: len(Y[rows])] = X[rows]  # which would spoil a batch that was kept for later
            yield buffer[: len(Y[rows])], np.where(weights, Y, 99)[rows], weights[rows]

    result = bvdjax.decompose_model(NET, TRIALS, batches(), loss="cross_entropy")
    assert result.examples == 15
    for name, values in EXPECTED.items():
        assert getattr(result, name) == pytest.approx(np.average(values, weights=weights), 1e-5)


def test_ragged_dicts_of_tokens_skip_their_padding(rng):
    embedding = rng.normal(size=(7, 4)).astype("f")
    trials = [
        {"layers_0": {"embedding": embedding}, "layers_1": first, "layers_3": last}
        for first, last in map(dict.values, TRIALS[:2])
    ]

    class Named(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return TAGGER.apply({"params": self.variables["params"]}, tokens)

    tokens = [rng.integers(7, size=shape) for shape in [(2, 3), (3, 2)]]
    labels = [np.where(part < 5, part % 3, -100) for part in tokens]
    batches = [{"tokens": a, "labels": b} for a, b in zip(tokens, labels)]
    result = bvdjax.decompose_model(
        Named(), trials, batches, loss="cross_entropy", per_example=True
    )
    real = np.concatenate([part[part < 5] for part in tokens])
    members = units(TRIALS[:2], embedding[real])
    assert_per_example(result, oracle.per_example(members, real % 3, "cross_entropy"))


@pytest.mark.parametrize("y", [Y, np.eye(3)[Y]], ids=["labels", "one-hot"])
def test_under_zero_one_the_risk_is_the_test_error(y):
    result = bvdjax.decompose_model(NET, TRIALS, X, y, "zero_one")
    votes = OUTPUTS.argmax(-1)
    majority = np.array([np.bincount(column).argmax() for column in votes.T])
    assert (result.members, result.risk) == (1, pytest.approx(np.mean(votes != Y)))
    assert result.bias == pytest.approx(np.mean(majority != Y))


@pytest.mark.parametrize("after", [[], [nn.sigmoid]], ids=["logit", "probability"])
def test_a_binary_logit_votes_by_its_sign(after):
    net = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(1), *after, lambda z: [0 * z, z]])
    trials = [trial(seed, 1) for seed in range(3)]
    result = bvdjax.decompose_model(net, trials, X, Y % 2, "zero_one", output=1)
    assert result.risk == pytest.approx(np.mean((units(trials).mean(1)[..., 0] > 0) != Y % 2))


def test_labels_are_one_hot_encoded_under_squared_error():
    result = bvdjax.decompose_model(NET, TRIALS, X, Y, "squared_error")
    oracle.assert_terms(result, units(TRIALS), np.eye(3)[Y], "squared_error", rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X}, "targets are missing"),
        ({"x": iter([])}, "no batches"),
        ({"x": [X]}, "gave a ndarray"),
        ({"x": iter([(X, Y)]), "y": Y}, "leave out y="),
        ({"x": [(X, Y)], "weights": Y}, "Give each batch its weights"),
        ({"x": [{"inputs": X}]}, 'no "labels"'),
        ({"x": X, "y": Y[1:]}, r"y has shape \(22,\)"),
        ({"x": X, "y": Y + 1, "loss": "zero_one"}, "holds the label 3"),
        ({"x": X, "y": Y - 1, "loss": "squared_error"}, "holds the label -1"),
        ({"x": X, "y": np.full(23, -100)}, "No example counts"),
        ({"x": X, "y": Y, "loss": None}, "Pass loss="),
        ({"x": X, "y": Y, "depth": 0}, "depth is 0"),
        ({"x": X, "y": Y, "depth": 2, "loss": "zero_one"}, "Leave out depth="),
        ({"x": X, "y": Y, "ensemble": 4}, "whole ensembles of 4"),
        ({"x": X[:, :3], "y": Y}, "Shape x as in training"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.decompose_model(NET, TRIALS, **{"loss": "cross_entropy"} | arguments)


def test_a_second_call_and_another_set_of_rows_compile_nothing(caplog):
    many = np.tile(X, (60, 1))

    def evaluate(rows):
        net = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(3)])
        bvdjax.decompose_model(net, TRIALS, X, Y, "cross_entropy")
        return predictions_of(JaxReader(as_model(net), STACKED), many[:rows])

    evaluate(600)
    with jax.log_compiles():
        outputs = evaluate(1380)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    np.testing.assert_allclose(outputs, np.tile(OUTPUTS, (1, 60, 1)), atol=1e-5)


def limit_programs(monkeypatch, most_trials, most_rows):
    """Make the device run out of memory above these sizes. Returns the sizes that did run."""
    run, sizes = jax_programs.ReadingProgram.__call__, []

    def limited(self, chunk, x):
        if len(chunk.numbers) > most_trials or len(x) > most_rows:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        sizes.append((len(chunk.numbers), len(x)))
        return run(self, chunk, x)

    monkeypatch.setattr(jax_programs.ReadingProgram, "__call__", limited)
    return sizes


def test_weights_that_do_not_fit_are_streamed(monkeypatch):
    trial_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(TRIALS[0]))
    monkeypatch.setattr(devices, "free_memory", lambda: 9 * trial_bytes)
    monkeypatch.setattr(jax_models, "STREAMED_BYTES", 1500)
    sizes = limit_programs(monkeypatch, 99, 99)
    five = jax.tree.map(lambda leaf: leaf[:5], STACKED)  # so that the last chunk is short
    readout = readout_of(JaxReader(as_model(NET), five), X)
    np.testing.assert_allclose(readout.subpredictors(), units(TRIALS[:5]), atol=1e-4)
    assert {trials for trials, _ in sizes} == {2}


def test_running_out_of_memory_halves_the_work(monkeypatch):
    sizes = limit_programs(monkeypatch, most_trials=3, most_rows=8)
    assert_per_example(bvdjax.decompose_model(NET, TRIALS, X, Y, "cross_entropy", per_example=True))
    assert sizes
    limit_programs(monkeypatch, most_trials=0, most_rows=0)
    with pytest.raises(ValueError, match="out of memory on one row of one trial"):
        bvdjax.decompose_model(NET, TRIALS, X, Y, "cross_entropy")


def test_a_shared_leaf_is_not_copied_for_each_trial():
    table = np.linspace(-1, 1, 2**22, dtype="f")  # 17 MB, and 170 GB if it were copied
    kernels = np.random.default_rng(0).normal(size=(10_000, 4, 3)).astype("f")

    def last_layer(params, x):
        return x * params["table"][-1], params["kernel"]

    model = bvdjax.from_function(lambda *arguments: jnp.matmul(*last_layer(*arguments)), last_layer)
    params = {"table": np.broadcast_to(table, (10_000, len(table))), "kernel": kernels}
    outputs = predictions_of(JaxReader(as_model(model), {"params": params}), X[:2])
    np.testing.assert_allclose(outputs, X[:2] @ kernels, atol=1e-5)


def test_a_large_head_is_read_rightly_on_batches_that_skip_it(monkeypatch):
    monkeypatch.setattr("bvdjax.reading.reader.LARGE_HEAD", 10)
    monkeypatch.setitem(jax_models.BATCH_ROWS, "cpu", 8)
    assert_per_example(bvdjax.decompose_model(NET, TRIALS, X, Y, "cross_entropy", per_example=True))


@pytest.mark.slow
def test_several_devices_share_the_trials():
    script = (
        "import jax; jax.config.update('jax_num_cpu_devices', 4); from test_reading import *;"
        "run = lambda: bvdjax.decompose_model(NET, TRIALS, X, Y, 'cross_entropy',per_example=True);"
        "assert_per_example(run()); devices.free_memory = lambda: 1000; assert_per_example(run())"
    )
    path = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, check=True
    )


def test_a_reader_may_give_plain_arrays():
    class Forest:
        trials = 6

        def members(self, x, depth=1):
            yield from np.array_split(units(TRIALS, x), 2, axis=2)

    assert_per_example(decompose_reader(Forest(), X, Y, "cross_entropy", per_example=True))


def test_depth_takes_the_units_of_an_earlier_layer():
    members = []
    for first, last in map(dict.values, TRIALS[:3]):
        hidden = np.tanh(X @ first["kernel"] + first["bias"])
        jacobian = np.einsum("ji,ni,ic->njc", first["kernel"], 1 - hidden**2, last["kernel"])
        paths = (X[..., None] * jacobian).swapaxes(0, 1)
        members.append(4 * paths + hidden @ last["kernel"] + last["bias"] - paths.sum(0))
    result = bvdjax.decompose_model(NET, TRIALS[:3], X, Y, "cross_entropy", depth=2)
    oracle.assert_terms(result, members, Y, "cross_entropy", rtol=1e-4)


def test_a_head_whose_bias_differs_by_position_has_members_too():
    shift = np.arange(6.0).reshape(2, 3)
    net = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(3), lambda z: z + shift])
    result = bvdjax.decompose_model(
        net, TRIALS, X[:8].reshape(4, 2, 4), Y[:8].reshape(4, 2), "cross_entropy"
    )
    members = units(TRIALS, X[:8]) + np.tile(shift, (4, 1))
    oracle.assert_terms(result, members, Y[:8], "cross_entropy", rtol=1e-4)


def test_an_ensembles_diversity_splits_into_between_and_within_networks():
    result = bvdjax.decompose_model(
        NET, TRIALS, X, Y, "cross_entropy", ensemble=2, per_example=True
    )
    networks = OUTPUTS.reshape(3, 2, 23, 3)
    assert_per_example(result, oracle.per_example(networks, Y, "cross_entropy"))
    all_units = oracle.per_example(units(TRIALS).reshape(3, 10, 23, 3), Y, "cross_entropy")
    np.testing.assert_allclose(result.within, EXPECTED["diversity"], 1e-4)
    np.testing.assert_allclose(result.between + result.within, all_units["diversity"], 1e-4)

    table = bvdjax.decompose_model(NET, TRIALS, X, Y, "cross_entropy", ensemble=2).to_pandas()
    risk = -log_softmax(networks.mean(1), -1)[:, range(23), Y].mean()
    expected = [risk, result.between.mean(), result.within.mean()]
    np.testing.assert_allclose(table.value[["risk", "between", "within"]], expected, 1e-5)


def test_under_zero_one_an_ensemble_takes_its_networks_majority():
    result = bvdjax.decompose_model(NET, TRIALS, X, Y, "zero_one", ensemble=3)
    votes = np.eye(3)[OUTPUTS.argmax(-1)].reshape(2, 3, 23, 3).sum(1).argmax(-1)
    assert (result.members, result.risk) == (3, pytest.approx(np.mean(votes != Y)))
    assert np.isnan(result.within)
