import dataclasses
import functools

import flax.linen as nn
import frameworks
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from flax.training.train_state import TrainState

import bvdjax
from bvdjax.models.adapters import as_model
from bvdjax.training import placement
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

X = np.random.default_rng(0).normal(size=(23, 4)).astype("f")
Y = np.arange(23) % 3
KEYS = jax.random.split(jax.random.key(0), 3)
QUIET = {"loss": "cross_entropy", "progress": False}


class Net(nn.Module):
    after: object = None
    rate: float = 0.5

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.0)(x)
        x = nn.Dropout(self.rate, deterministic=not train)(nn.relu(nn.Dense(5)(x)))
        z = nn.Dense(3, bias_init=nn.initializers.normal(1.0), name="head")(x)
        return self.after(z) if self.after else z


def members(variables):
    """Net's subpredictors, worked out in NumPy."""
    p = jax.tree.map(np.asarray, variables["params"])
    hidden = np.maximum(X / np.sqrt(1 + 1e-5) @ p["Dense_0"]["kernel"], 0)
    return 5 * hidden.T[..., None] * p["head"]["kernel"][:, None] + p["head"]["bias"]


@pytest.fixture(scope="module")
def trained():
    return [Net().init(key, X) for key in KEYS]


def test_decompose_model_from_a_list_or_a_stack(trained):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *trained)
    for parameters in trained, stacked:
        result = bvdjax.decompose_model(Net(), parameters, X, Y, "cross_entropy")
        oracle.assert_terms(result, [members(v) for v in trained], Y, "cross_entropy", rtol=1e-5)
    with pytest.raises(ValueError, match="BatchNorm's included"):
        bvdjax.decompose_model(Net(), [v["params"] for v in trained], X, Y, "cross_entropy")
    with pytest.raises(ValueError, match="stack them"):
        bvdjax.decompose_model(Net(), trained[0], X, Y, "cross_entropy")


def test_train_states_and_a_squeezed_output():
    model = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(1), lambda z: z[:, 0]])
    params = [model.init(key, X)["params"] for key in KEYS]
    states = [TrainState.create(apply_fn=model.apply, params=p, tx=optax.sgd(1)) for p in params]
    risk = np.mean([(model.apply({"params": p}, X) - Y) ** 2 for p in params])
    result = bvdjax.decompose_model(model, states, X, Y[:, None], "squared_error")
    assert result.risk == pytest.approx(risk, rel=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Net(after=jnp.tanh), "tanh follows"),
        (bvdjax.from_linen(Net(), layer="tail"), "head/kernel"),
        (nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.Dense(3)]), "argument `train`"),
    ],
)
def test_a_model_that_is_no_readout_is_refused_before_training(model, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.train(model, X, Y, epochs=10**9, **QUIET)


def test_linen_idioms():
    class Idioms(nn.Module):
        deterministic: bool | None = None

        @nn.compact
        def __call__(self, x, deterministic=None):
            off = nn.merge_param("deterministic", self.deterministic, deterministic)
            x = nn.LayerNorm()(nn.Dropout(0.1, deterministic=off)(x))
            self.sow("notes", "x", x)
            return nn.Dense(3, dtype=jnp.bfloat16)(x).astype(jnp.float32)

    frame = pd.DataFrame(X).assign(dummy=Y == 0)
    trials = bvdjax.train(Idioms(), frame, Y, trials=2, epochs=30, subsample=0.9, **QUIET)
    assert trials.decompose(frame, Y).risk < np.log(3)
    with pytest.raises(ValueError, match="Shape x as in training"):
        trials.predict(X)


def test_batch_norm_sees_only_its_own_trials_last_batch():
    # A batch of 19 rows, and then one of a single row.
    training = Training(loss="cross_entropy", trials=3, epochs=1, batch_size=19, subsample=0.9)
    trainer = Trainer(Net(), X, Y, training)
    trainer.layout = placement.Layout(3, 19, 1)
    outcome = trainer.run(Checkpoints(), lambda share: None)
    means = outcome.variables["batch_stats"]["BatchNorm_0"]["mean"]
    for trial, mean in enumerate(means):
        assert np.isclose(X[trainer.draws.rows(trial)], mean).all(1).sum() == 1
    assert len(np.unique(means, axis=0)) > 1


def test_trials_draw_their_own_dropout_masks_unless_told_to_share():
    def spread(share):
        trials = bvdjax.train(Net(), X, Y, trials=2, epochs=2, subsample=1, share=share, **QUIET)
        return np.ptp(trials.variables["params"]["head"]["kernel"], axis=0).max()

    assert spread(("init", "noise")) > 1e-4
    with pytest.warns(match="came out the same"):
        assert spread(("init", "noise", "order")) == 0


def test_tokens_are_examples_and_padding_is_masked(rng):
    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            h = nn.Embed(5, 4)(tokens)
            h += nn.MultiHeadAttention(1)(h, mask=(tokens > 0)[:, None, None])
            return nn.Dense(5)(nn.LayerNorm()(h))

    real = np.arange(4) < rng.integers(1, 5, size=(9, 1))
    tokens = rng.integers(1, 5, size=(9, 4)) * real
    y = np.where(real, tokens, -100)
    trials = bvdjax.train(Transformer(), tokens, y, weights=real, trials=2, epochs=3, **QUIET)
    logits = jax.jit(jax.vmap(Transformer().apply, (0, None)))(trials.variables, tokens)
    risk = optax.softmax_cross_entropy(logits[:, real], np.eye(5)[y[real]]).mean()
    result = trials.decompose(tokens, y, weights=real)
    assert (result.risk, result.examples) == (pytest.approx(float(risk), rel=1e-5), real.sum())


def test_plain_functions():
    def readout(p, x):
        return jnp.tanh(x @ p[0]), p[1]

    def init(key, x):
        return jax.random.normal(key, (4, 5)), jnp.zeros((5, 3))

    model = bvdjax.from_function(lambda p, x: jnp.matmul(*readout(p, x)), readout, init)
    trials = bvdjax.train(model, X, Y, trials=2, epochs=20, **QUIET)
    first, last = trials.variables["params"]
    np.testing.assert_allclose(trials.predict(X), np.tanh(X @ first) @ last, atol=1e-5)
    assert trials.train_loss.max() < np.log(3)


@pytest.mark.slow
def test_nnx():
    nnx = frameworks.load("flax.nnx")

    class Network(nnx.Module):
        def __init__(self, rate=0.5, *, rngs):
            self.first, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

        def __call__(self, x):
            x = nnx.remat(lambda layer, x: layer(x))(self.first, x)
            return self.head(self.dropout(nnx.relu(self.norm(x))))

    own = [Network(rngs=nnx.Rngs(seed)) for seed in range(2)]
    result = bvdjax.decompose_model(own[0], own, X, Y, "cross_entropy")
    assert type(own[0].head) is nnx.Linear
    assert not own[0].dropout.deterministic  # the caller's module is as it was
    for network in own:
        network.eval()
    risks = [optax.softmax_cross_entropy_with_integer_labels(network(X), Y) for network in own]
    assert result.risk == pytest.approx(np.mean(risks), rel=1e-5)

    states = [nnx.state(network, nnx.Not(nnx.RngState)) for network in own]
    for parameters in map(nnx.state, own), states, map(nnx.to_pure_dict, states):
        same = bvdjax.decompose_model(Network, list(parameters), X, Y, "cross_entropy")
        assert same.risk == pytest.approx(np.mean(risks), rel=1e-5)
    with pytest.raises(ValueError, match="lack norm/mean"):
        bvdjax.decompose_model(own[0], [nnx.state(own[0], nnx.Param)] * 2, X, Y, "cross_entropy")

    trials = bvdjax.train(Network, X, Y, trials=2, epochs=3, subsample=1, **QUIET)
    assert trials.decompose(X, Y).variance > 0  # only their dropout masks differ
    again = bvdjax.decompose_model(own[0], trials.variables, X, Y, "cross_entropy")
    assert again.risk == trials.decompose(X, Y).risk
    assert abs(trials.variables["state"]["norm"]["mean"].get_value()).max() > 0
    with pytest.raises(ValueError, match="ignores its key"):
        bvdjax.train(own[0], X, Y, share=(), **QUIET)


def cross_entropy(logits, y=Y):
    return float(optax.softmax_cross_entropy_with_integer_labels(jnp.asarray(logits), y).mean())


def is_noisy(module):
    """Whether the outputs depend on the key in training. In evaluation they must not."""
    model = as_model(module)
    variables = jax.jit(model.init)(KEYS[0], X)
    z = jax.jit(jax.vmap(lambda key: model.apply(variables, X, key)[0]))(KEYS)
    dense = variables["params"]["Dense_0"]
    np.testing.assert_allclose(
        jax.jit(model.evaluate)(variables, X), X @ dense["kernel"], atol=1e-5
    )
    return np.ptp(z, axis=0).max() > 0


def dropped(x, off):
    return nn.Dense(3)(nn.Dropout(0.5, deterministic=off)(x))


def test_switches_are_judged_by_what_they_do():
    class Field(nn.Module):
        eval_mode: bool

        @nn.compact
        def __call__(self, x, pretrained=False):
            return dropped(x, self.eval_mode)

    class Unclear(nn.Module):
        quiet: bool = True
        mode: str = "on"

        @nn.compact
        def __call__(self, x):
            return dropped(x, self.quiet or self.mode == "off")

    class Option(nn.Module):
        use_dropout: bool = False

        @nn.compact
        def __call__(self, x, is_eval):
            return dropped(x, is_eval) if self.use_dropout else nn.Dense(3)(x)

    class Variant(nn.Module):
        dropout: bool

        @nn.compact
        def __call__(self, x):
            return dropped(x, False) if self.dropout else nn.Dense(3)(x)

    with pytest.raises(ValueError, match="To leave it so"):
        is_noisy(Variant(False))
    assert is_noisy(Variant(True))
    assert is_noisy(Field(True))
    assert is_noisy(Field(False))
    assert is_noisy(Option(True))
    assert not is_noisy(Option())
    with pytest.raises(ValueError, match=r"switches=\{'quiet': \(False, True\)\}"):
        is_noisy(Unclear())
    assert is_noisy(bvdjax.from_linen(Unclear(), switches={"quiet": (False, True)}))
    assert not is_noisy(bvdjax.from_linen(Unclear(), switches={}))
    with pytest.warns(UserWarning, match="dropout stays off"):
        assert not is_noisy(Unclear(False, "off"))
    assert is_noisy(bvdjax.from_linen(Unclear(False, "off"), switches={"mode": ("on", "off")}))


def test_a_switch_under_remat_with_static_argnums():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return dropped(x, not train)

    assert is_noisy(nn.remat(Plain, static_argnums=(2,))())


def test_evaluating_never_traces_training_mode():
    class Guarded(nn.Module):
        @nn.compact
        def __call__(self, *, rows, scale, train):
            assert not train
            return nn.Dense(3)(self.perturb("units", rows * scale))

    x = {"rows": X, "scale": X[:, :1]}
    variables = Guarded().init(KEYS[0], **x, train=False)
    result = bvdjax.decompose_model(Guarded(), [variables] * 2, x, Y, "cross_entropy")
    expected = cross_entropy(Guarded().apply(variables, **x, train=False))
    assert result.risk == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="x as a tuple"):
        bvdjax.decompose_model(Guarded(), [variables], X, Y, "cross_entropy")


def test_named_batch_statistics_cover_one_trials_batch():
    class Named(nn.Module):
        @nn.compact
        def __call__(self, x, shift, train):
            norm = nn.BatchNorm(not train, momentum=0.0, axis_name="trial")
            return nn.Dense(3)(self.perturb("units", norm(x + shift), collection="probes"))

    trials = bvdjax.train(Named(), (X, X), Y, trials=2, epochs=2, keep="last", **QUIET)
    means = [2 * X[trials.rows(trial)].mean(0) for trial in range(2)]
    stats = trials.variables["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(stats["mean"], means, atol=1e-5)


def test_a_head_that_runs_only_in_training():
    class Inception(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            z = nn.Dense(3, name="head")(x)
            return (z, nn.Dense(3, name="auxiliary")(x)) if train else z

    model = as_model(Inception())
    variables = jax.jit(model.init)(KEYS[0], X)
    z, _ = model.apply(variables, X, KEYS[1])
    np.testing.assert_allclose(z, X @ variables["params"]["head"]["kernel"], atol=1e-5)


def test_pretrained_weights_with_a_new_head(trained):
    body = {"Dense_0": trained[1]["params"]["Dense_0"]}
    params = jax.jit(bvdjax.from_linen(Net(), variables=body).init)(KEYS[0], X)["params"]
    np.testing.assert_array_equal(params["Dense_0"]["kernel"], body["Dense_0"]["kernel"])
    np.testing.assert_allclose(params["head"]["bias"], trained[0]["params"]["head"]["bias"], 1e-5)
    with pytest.raises(ValueError, match="params/body/Dense_0"):
        jax.eval_shape(bvdjax.from_linen(Net(), variables={"body": body}).init, KEYS[0], X)


def test_a_switch_in_a_configuration():
    @dataclasses.dataclass(frozen=True)
    class Config:
        deterministic: bool

    class Configured(nn.Module):
        config: Config

        @nn.compact
        def __call__(self, x):
            return dropped(x, self.config.deterministic)

    assert is_noisy(Configured(Config(True)))
    assert is_noisy(Configured(Config(False)))


def test_models_that_evaluate_alike_are_equal_and_keep_their_own_weights(trained):
    as_model(Net()).layout(trained[0], X)
    assert len({as_model(Net(), "cross_entropy"), as_model(Net(), "cross_entropy")}) == 1
    assert as_model(Net()) != as_model(Net(rate=0.1))
    models = [bvdjax.from_linen(Net(), variables=variables) for variables in trained[:2]]
    assert models[0] == models[1]
    for model, variables in zip(models, trained):
        head = jax.jit(model.init)(KEYS[2], X)["params"]["head"]
        np.testing.assert_array_equal(head["kernel"], variables["params"]["head"]["kernel"])


@pytest.mark.parametrize("adapt", [lambda apply: apply, bvdjax.from_function])
def test_a_model_is_read_as_it_is_now(adapt):
    now = {"activation": jnp.tanh, "scale": 1.0, "shift": np.zeros(4, "f")}

    def apply(kernel, x):
        return now["scale"] * now["activation"](x + now["shift"]) @ kernel

    model, kernel = adapt(apply), X[:4, :3]
    for change in {}, {"activation": jnp.sin}, {"scale": 1.001}, {"shift": X[0]}:
        now |= change
        result = bvdjax.decompose_model(model, [kernel] * 2, X, Y, "cross_entropy")
        assert result.risk == pytest.approx(cross_entropy(apply(kernel, X)), rel=1e-5)


def test_the_output_is_picked_as_it_is_now():
    def apply(kernel, x):
        return x @ kernel, 2 * x @ kernel

    def pick(outputs):
        return outputs[index]

    for index in 0, 1:
        result = bvdjax.decompose_model(apply, [X[:4, :3]] * 2, X, Y, "cross_entropy", output=pick)
        assert result.risk == pytest.approx(cross_entropy(apply(X[:4, :3], X)[index]), rel=1e-5)


def test_a_module_is_built_as_its_function_builds_it_now():
    eqx = frameworks.load("equinox")

    def build(key):
        return eqx.nn.Sequential([eqx.nn.Dropout(rate), eqx.nn.Linear(4, 3, key=key)])

    for rate in 0.0, 0.5:
        model = as_model(build)
        variables = model.init(KEYS[0], X)
        z = jax.jit(jax.vmap(model.apply, (None, None, 0)))(variables, X, KEYS)[0]
        assert (np.ptp(z, axis=0).max() > 0) == (rate > 0)


def test_a_builder_may_have_other_arguments():
    eqx = frameworks.load("equinox")
    params = as_model(functools.partial(eqx.nn.Linear, 4, 3)).init(KEYS[0], X)["params"]
    np.testing.assert_array_equal(params.weight, eqx.nn.Linear(4, 3, key=KEYS[0]).weight)


def test_whole_numbers_that_would_wrap_are_refused():
    with pytest.raises(ValueError, match="do not fit in 32 bits"):
        bvdjax.train(Net(), np.full((23, 4), 2**40), Y, **QUIET)


def test_equinox():
    eqx = frameworks.load("equinox")

    class Network(eqx.Module):
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout
        mlp: eqx.nn.MLP

        def __init__(self, key):
            self.norm = eqx.nn.BatchNorm(4, "rows", momentum=0.0, mode="ema")
            self.dropout, self.mlp = eqx.nn.Dropout(0.5), eqx.nn.MLP(4, 3, 5, 1, key=key)

        def __call__(self, x, state, *, key):
            x, state = self.norm(x, state)
            return nn.log_softmax(self.mlp(self.dropout(x, key=key))), state

    trials = bvdjax.train(Network, X, Y, trials=2, epochs=2, keep="last", share=(), **QUIET)
    means = [X[trials.rows(trial)].mean(0) for trial in range(2)]
    assert any(np.allclose(a, means, atol=1e-5) for a in trials.variables["state"] if a.ndim == 2)

    pairs, risks = [], []
    for key in KEYS[:2]:
        network, state = eqx.nn.make_with_state(Network)(key)

        def batch(network, state):
            call = jax.vmap(lambda x: network(x, state, key=KEYS[0]), 0, (0, None), "rows")
            return call(X)

        state = eqx.filter_jit(batch)(network, state)[1]
        pairs.append((network, state))
        risks.append(cross_entropy(eqx.filter_jit(batch)(eqx.nn.inference_mode(network), state)[0]))
    result = bvdjax.decompose_model(pairs[0], pairs, X, Y, "cross_entropy")
    assert result.risk == pytest.approx(np.mean(risks), rel=1e-5)


@pytest.mark.slow
def test_keras():
    keras = frameworks.load("keras")
    from bvdjax.models.adapters import from_keras

    layers = [keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dropout(0.5)]
    layers += [keras.layers.Dense(5, "relu"), keras.layers.Dense(3, "softmax")]
    network = keras.Sequential(layers)
    model = from_keras(network, reinitialise=True)
    trials = bvdjax.train(model, X, Y, trials=2, epochs=2, keep="last", share=(), **QUIET)
    means = [X[trials.rows(trial)].mean(0) for trial in range(2)]
    np.testing.assert_allclose(trials.variables["state"][0], means, atol=1e-5)
    assert np.ptp(trials.variables["params"][-2], axis=0).max() > 0.3

    risk = cross_entropy(np.log(network(X)))
    for parameters in [network] * 2, [network.get_weights()] * 2:
        result = bvdjax.decompose_model(network, parameters, X, Y, "cross_entropy")
        assert result.risk == pytest.approx(risk, rel=1e-5)
