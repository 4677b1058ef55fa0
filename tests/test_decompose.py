import dataclasses
import pickle
from pathlib import Path

import frameworks
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import slow

import bvdjax
from bvdjax import Readout, decompose
from bvdjax.estimators import margins, methods, workers
from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.terms import TERMS

LOSSES = ["squared_error", "cross_entropy", "poisson"]
SHAPE = (3, 4, 6, 3)  # shared by most tests, which then share a compilation
PEERS = sorted((Path(__file__).parent / "reference/peers").glob("*.npz"))
PEER_NAMES = {
    "expected_ensemble_loss": "risk",
    "average_bias": "bias",
    "average_variance": "variance",
    "average_variance_effect": "variance",
    "diversity": "diversity",
    "diversity_effect": "diversity",
    "ensemble_bias": "ensemble_bias",
    "ensemble_variance": "ensemble_variance",
    "ensemble_variance_effect": "ensemble_variance",
    "ensemble_disagreement": "disagreement",
    "disparity": "disparity",
}


@pytest.fixture(autouse=True, scope="module")
def optimised():
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def case(rng, loss, shape=SHAPE):
    labels = rng.integers(shape[3], size=shape[2])
    return rng.normal(size=shape), labels if loss == "cross_entropy" else rng.poisson(1, shape[2:])


def assert_same(a, b, rtol=1e-10):
    for name in TERMS:
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol, 1e-13, err_msg=name)


@pytest.mark.parametrize("path", [*map(slow, PEERS[:-3]), *PEERS[-3:]], ids=lambda path: path.stem)
def test_matches_other_tools(path):
    file = np.load(path)
    loss = str(file["loss"]).replace("squared", "squared_error")
    z = np.log(file["predictions"]) if loss == "poisson" else file["predictions"]
    with pytest.warns(match="one trial") if len(z) == 1 else np.errstate():
        result = decompose(z, file["targets"], loss, per_example=True)
    ours = {theirs: getattr(result, name) for theirs, name in PEER_NAMES.items()}
    ours["expected_member_loss"] = result.bias + result.variance
    stored = [key.removesuffix("_mean") for key in file if key.endswith("_mean")]
    assert len(stored) >= 3
    for key in stored:
        np.testing.assert_allclose(ours[key], file[key], rtol=1e-9, atol=1e-11, err_msg=key)


@pytest.mark.parametrize("loss", LOSSES)
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0.01, 1, 20]))
def test_matches_the_papers_sums(loss, seed, scale):
    z, y = case(np.random.default_rng(seed), loss)
    result = decompose(z * scale, y, loss)
    oracle.assert_terms(result, z * scale, y, loss)
    size = result.bias + result.variance
    assert size - result.diversity == pytest.approx(result.risk, abs=1e-12 * size)
    assert result.residual == pytest.approx(result.bias - result.diversity, abs=1e-12 * size)


CLASSES = [3, slow(19), slow(20)]  # a slab for each, one slab for all, and slabs of two


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("kind", ["huge", "float32", "offset", "confident", "masked"])
def test_cross_entropy_stays_exact(rng, kind, classes):
    z, y = case(rng, "cross_entropy", (*SHAPE[:3], classes))
    z = {
        "huge": 1e4 * z,
        "float32": (100 * z).astype(np.float32),
        "offset": 1e8 + 1e-3 * z,
        "confident": z + 40 * np.eye(classes)[y],  # every term is about 1e-17
        "masked": z - 1e9 * np.eye(classes)[(y + 1) % classes],
    }[kind]
    oracle.assert_terms(decompose(z, y, "cross_entropy"), z, y, "cross_entropy")


@pytest.mark.parametrize("device", ["cpu", "accelerator"])
@pytest.mark.parametrize("classes", CLASSES)
def test_a_confident_readout_stays_exact(rng, monkeypatch, classes, device):
    monkeypatch.setattr("bvdjax.estimators.workers.kind_of", lambda _: device)
    hidden, y = rng.uniform(1, 1.1, size=(3, 6, 4)), np.ones(6, int)
    readout = Readout(hidden, rng.normal(size=(3, 4, classes)) / 4 + 10 * np.eye(classes)[1])
    result = decompose(readout, y, "cross_entropy")
    assert result.variance < 1e-15
    oracle.assert_terms(result, readout.subpredictors(), y, "cross_entropy")


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_no_invalid_logit_gets_through(rng, classes, bad):
    for where in range(classes):
        z, y = case(rng, "cross_entropy", (*SHAPE[:3], classes))
        z[1, 2, 3, where] = bad
        with pytest.raises(ValueError, match=rf"holds {bad} at index \(1, 2, 3, {where}\)"):
            decompose(z, y, "cross_entropy")


def test_squared_error_stays_exact_far_from_zero(rng):
    z, y = 1e8 + 1e-3 * rng.normal(size=SHAPE), 1e8 + 1e-3 * rng.normal(size=SHAPE[2:])
    oracle.assert_terms(decompose(z, y, "squared_error"), z, y, "squared_error")
    readout = Readout(rng.normal(size=(3, 6, 4)), 1e-3 * z[:, :, 0] / 1e8, z[:, 0, 0])
    moved = readout._replace(bias=readout.bias - 1e8)
    result = decompose(readout, y, "squared_error")
    oracle.assert_terms(result, moved.subpredictors(), y - 1e8, "squared_error")


def test_poisson_stays_exact_at_large_counts(rng):
    z, y = 15 + 1e-4 * rng.normal(size=SHAPE), rng.poisson(np.exp(15), SHAPE[2:])
    oracle.assert_terms(decompose(z, y, "poisson"), z, y, "poisson")


@pytest.mark.parametrize("loss", ["squared_error", slow("cross_entropy")])
@pytest.mark.parametrize("dense", [slow(False), True])
def test_streaming_matches_the_sums(rng, loss, dense, monkeypatch):
    # So little memory that there are several blocks, and members come a few at a time.
    monkeypatch.setattr(methods, "SHARING_CORES", 1)
    monkeypatch.setitem(methods.BLOCK, "cpu", 3 * 21 * (3 if dense else 1))
    monkeypatch.setitem(margins.ROOM, "cpu", 4 * 27)
    hidden, kernel, bias = (rng.normal(size=s) for s in [(3, 11, 7), (3, 7, 3), (3, 3)])
    z = 7 * np.einsum("tnm,tmc->tmnc", hidden, kernel / 2) + bias[:, None, None]
    y, weights = case(rng, loss, z.shape)[1], rng.random(11)
    expected = oracle.per_example(z, y, loss)
    predictions = z if dense else Readout(hidden, kernel / 2, bias)
    each = decompose(predictions, y, loss, per_example=True)
    mean = decompose(predictions, y, loss, example_weights=weights)
    units = decompose(predictions, y, loss, example_weights=weights, per_member=True)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(each, name), values, 1e-9)
        np.testing.assert_allclose(getattr(mean, name), np.average(values, weights=weights), 1e-9)
        np.testing.assert_allclose(getattr(units, name).mean(), getattr(mean, name), 1e-9)
    last = oracle.per_example(z[:, 6:], y, loss)["variance"]
    assert units.variance[6] == pytest.approx(np.average(last, weights=weights), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["cross_entropy", "poisson"])
def test_the_form_for_accelerators_matches_the_sums(rng, loss, monkeypatch):
    monkeypatch.setattr(workers, "kind_of", lambda device: "accelerator")
    monkeypatch.setitem(methods.BLOCK, "accelerator", 50)
    readout = Readout(*(jnp.asarray(rng.normal(size=s)) for s in [(3, 6, 4), (3, 4, 3), (3, 3)]))
    exact = Readout(*(np.asarray(a, float) for a in readout)).subpredictors()
    y, rounded = case(rng, loss)[1], readout.subpredictors()
    oracle.assert_terms(decompose(readout, y, loss), exact, y, loss)
    oracle.assert_terms(decompose(rounded, y, loss), np.asarray(rounded), y, loss)


def test_terms_per_member(rng):
    z, y = case(rng, "squared_error")
    result = decompose(z, y, "squared_error", per_member=True)
    np.testing.assert_allclose(result.variance, z.var(0).sum(-1).mean(-1))
    np.testing.assert_allclose(result.bias, ((z.mean(0) - y) ** 2).sum(-1).mean(-1))


@pytest.mark.parametrize("loss", ["squared_error", slow("cross_entropy")])
def test_member_weights(rng, loss):
    (z, y), weights = case(rng, loss), [3, 0, 1, 2]
    result = decompose(z, y, loss, member_weights=weights)
    oracle.assert_terms(result, z, y, loss, member_weights=weights)


@pytest.mark.slow
def test_groups_are_weighted_means_of_their_units(rng):
    readout = Readout(rng.normal(size=(3, 6, 4)), rng.normal(size=(3, 4, 3)))
    z, y = readout.subpredictors(), rng.integers(3, size=6)
    merged = np.stack([z[:, [0, 1, 3]].mean(1), z[:, 2]], 1)
    for predictions in readout, z:
        result = decompose(predictions, y, "cross_entropy", groups=list("aaba"))
        oracle.assert_terms(result, merged, y, "cross_entropy", member_weights=[3, 1])
    whole = decompose(readout, y, "cross_entropy", groups=1)
    assert whole.diversity == pytest.approx(0, abs=1e-14)
    assert whole.variance == pytest.approx(result.ensemble_variance)


@pytest.mark.slow
def test_soft_targets_and_noise(rng):
    z, labels = case(rng, "cross_entropy")
    truth = rng.dirichlet(np.ones(3), size=6)
    soft = decompose(z, truth, "cross_entropy")
    oracle.assert_terms(soft, z, truth, "cross_entropy")
    result = decompose(z, labels, "cross_entropy", truth=truth)
    assert result.noise == pytest.approx(-np.log(truth[np.arange(6), labels]).mean())
    assert (result.bias, result.risk) == pytest.approx((soft.bias, soft.risk + result.noise))

    z, y = case(rng, "squared_error")
    result = decompose(z + 5, y + 5, "squared_error", truth=truth + 5)
    assert result.noise == pytest.approx(((y - truth) ** 2).sum(1).mean())
    assert result.risk == pytest.approx(result.noise + result.residual + result.variance)


@pytest.mark.parametrize(
    ("loss", "potential"),
    [
        slow("squared_error", lambda z: z @ z / 4),
        slow("cross_entropy", jax.nn.logsumexp),
        slow("poisson", lambda z: jnp.exp(z).sum()),
    ],
)
def test_a_potential_gives_its_known_loss(rng, loss, potential):
    z, y = case(rng, loss)
    y = np.eye(3)[y] if loss == "cross_entropy" else y
    result = decompose(2 * z if loss == "squared_error" else z, y, bvdjax.Bregman(potential))
    oracle.assert_terms(result, z, y, loss)


@pytest.mark.slow
def test_a_potential_with_a_bounded_domain(rng):
    mean, y = rng.uniform(0.1, 5, size=(3, 4, 6)), rng.uniform(0.01, 50, size=6)
    itakura_saito = bvdjax.Bregman(lambda z: -jnp.log(-z).sum())
    ratio = y * (1 / mean).mean(1)  # the combiner is the harmonic mean
    result = decompose(-1 / mean, y, itakura_saito)
    assert result.risk == pytest.approx((ratio - np.log(ratio) - 1).mean(), rel=1e-9)
    with pytest.raises(ValueError, match="domain"):
        decompose(-1 / mean, -y, itakura_saito)


@pytest.mark.slow
def test_zero_one_takes_any_labels_weights_and_a_rule_for_ties():
    votes = np.array([[["dog"], ["cat"]]] * 2)
    assert decompose(votes, ["cat"], "zero_one").risk == 0
    assert decompose(votes, ["cat"], bvdjax.ZeroOne(ties="highest")).risk == 1
    assert decompose(votes, ["cat"], "zero_one", member_weights=[2, 1]).risk == 1
    assert decompose(np.where(votes == "cat", -1, 1), [-1], "zero_one").diversity == 0.5


def test_zero_one_on_a_single_example():
    result = decompose([[[0], [1]], [[1], [1]], [[0], [0]]], [1], "zero_one")
    assert (result.risk, result.bias) == pytest.approx((2 / 3, 1 / 2))


def test_losses_can_go_to_other_processes():
    for loss in bvdjax.ZeroOne(ties="highest"), bvdjax.Bregman(np.sum):
        assert pickle.loads(pickle.dumps(loss)) == loss


@given(seed=st.integers(0, 2**31))
def test_shuffling_members_only_trades_bias_for_variance(seed):
    rng = np.random.default_rng(seed)
    z, y = case(rng, "cross_entropy")
    a, b = (decompose(v, y, "cross_entropy") for v in (z, [rng.permutation(t) for t in z]))
    np.testing.assert_allclose(
        [b.diversity, b.bias + b.variance], [a.diversity, a.bias + a.variance]
    )


def test_the_correction_for_few_trials(rng):
    z, y = case(rng, "squared_error")
    result = decompose(z, y, "squared_error", unbiased=True)
    assert result.variance == pytest.approx(z.var(0, ddof=1).sum(-1).mean())
    assert result.ensemble_variance == pytest.approx(z.mean(1).var(0, ddof=1).sum(-1).mean())
    assert result.residual + result.variance == pytest.approx(result.risk)
    assert result.bias - result.disparity + result.ensemble_variance == pytest.approx(result.risk)
    two = decompose(z[:2], y, "squared_error").standard_error
    assert two.risk > 0
    assert np.isnan(two.variance)


def test_column_and_integer_targets_do_not_broadcast_or_truncate(rng):
    z, y = rng.normal(size=SHAPE[:3]), rng.integers(5, size=6)
    for predictions, targets in [(z, y[:, None]), (z[..., None], y), (z.tolist(), y.tolist())]:
        result = decompose(predictions, targets, "squared_error")
        oracle.assert_terms(result, z[..., None], y, "squared_error")


def test_inputs_and_the_x64_flag_are_left_alone(rng):
    z, y = case(rng, "cross_entropy")
    z.flags.writeable = y.flags.writeable = False
    result = decompose(z, y, "cross_entropy")
    assert not jax.config.jax_enable_x64
    assert type(result.risk) is float
    with pytest.raises(ValueError, match="holds nan at index"):
        decompose(z * np.nan, y, "cross_entropy")
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        assert_same(decompose(jnp.asarray(z), jnp.asarray(y), "cross_entropy"), result)


def test_pytorch_tensors(rng):
    torch = frameworks.load("torch")
    z, y = case(rng, "cross_entropy")
    z = torch.tensor(z, requires_grad=True).bfloat16()
    result = decompose(list(z), torch.tensor(y), "cross_entropy")
    oracle.assert_terms(result, z.double().detach(), y, "cross_entropy")


def test_results_print(rng):
    result = decompose(*case(rng, "poisson"), "poisson")
    assert f"{result.risk:.4f}"[:-1] in repr(result)
    assert "The network as a whole: risk = ensemble_bias" in repr(result)
    assert "<table" in result._repr_html_()
    assert result.to_pandas().loc["bias", "standard_error"] == result.standard_error.bias
    assert dataclasses.asdict(result)["trials"] == 3


def test_counts_of_one_print_in_the_singular():
    with pytest.warns(match="one trial"):
        alone = decompose([[[1.0]]], [0.0], "squared_error")
    assert repr(alone).startswith("squared_error: 1 trial, 1 member, 1 example\n")
    several = decompose(np.arange(24.0).reshape(2, 3, 4), np.zeros(4), "squared_error")
    assert repr(several).startswith("squared_error: 2 trials, 3 members, 4 examples\n")


def test_one_trial_prints_only_what_it_measures(rng):
    z, y = case(rng, "poisson")
    with pytest.warns(match="one trial"):
        lines = repr(decompose(z[:1], y, "poisson")).splitlines()
    assert [line.split()[0] for line in lines[2:-1]] == ["risk", "diversity", "noise"]


@dataclasses.dataclass(frozen=True)
class HalfSquared(Loss):
    name = "half_squared"

    def error_from(self, y):
        return lambda z: ((jnp.concatenate(z) - y) ** 2).sum(0) / 2

    divergence_from = error_from

    def link(self, y, near):
        return y


def test_a_new_loss_is_one_subclass(rng):
    z, y = case(rng, "squared_error")
    oracle.assert_terms(decompose(z * 2**0.5, y * 2**0.5, HalfSquared()), z, y, "squared_error")
    assert HalfSquared().constant_loss(y) == pytest.approx(y.var(0).sum() / 2)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_best_constant_predicts_the_mean(rng, loss):
    weights, y = rng.random(40), case(rng, loss, (1, 1, 40, 3))[1]
    mean = np.average(np.eye(3)[y] if loss == "cross_entropy" else y, 0, weights)
    constant = np.broadcast_to(mean if loss == "squared_error" else np.log(mean), (1, 1, 40, 3))
    expected = np.average(oracle.per_example(constant, y, loss)["risk"], 0, weights)
    assert get_loss(loss).constant_loss(y, weights) == pytest.approx(expected)


Z, Y = np.random.default_rng(1).normal(size=SHAPE), np.array([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize(
    ("predictions", "targets", "loss", "message"),
    [
        (Z, Y, "crossentropy", "Did you mean 'cross_entropy'"),
        (Z[:, 0], Y, "cross_entropy", r"predictions\[:, None\]"),
        (Z, Y[:5], "cross_entropy", "there are 6 examples"),
        (Z, Y + 1, "cross_entropy", "label 3.*np.unique"),
        (Z, Y % 2 * 2 - 1, "cross_entropy", "label -1"),
        (Z, Y / 2, "cross_entropy", "label 0.5"),
        (Z, Y.astype(str), "cross_entropy", "text labels"),
        (Z, Z[0, 0], "cross_entropy", "not probabilities"),
        (Z[..., :1], Y * 0, "cross_entropy", r"\(0, z\)"),
        (np.exp(Z) / np.exp(Z).sum(3, keepdims=True), Y, "cross_entropy", "like probabilities"),
        ([Z[0], Z[1, ..., :2]], Y, "cross_entropy", "class was absent"),
        (Z, Y, "squared_error", "one-hot"),
        (Z, Z[0, 0] * np.inf, "squared_error", "not finite"),
        (Z[:, :, :0], Y[:0], "cross_entropy", "empty"),
        (Z, Z[0, 0], "poisson", "needs counts"),
        (Z + 1000, abs(Z[0, 0]), "poisson", "log-rates"),
        (Z[..., 0], Y, "zero_one", "argmax"),
        (Readout(Z[..., 0], Z[..., 0]), Y, "squared_error", "transposed"),
        (Readout(Z[..., 0], Z[..., 0]), Y, "zero_one", "not its units' vote"),
    ],
)
def test_bad_input_names_its_cause(predictions, targets, loss, message):
    with pytest.raises(ValueError, match=message):
        decompose(predictions, targets, loss)
