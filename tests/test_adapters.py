import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from flax.training.train_state import TrainState

import bvdjax
from bvdjax.reading import evaluate
from bvdjax.training import placement
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.cpu_convolutions import channels_last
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


def test_decompose_model_from_a_list_or_a_stack(trained, monkeypatch):
    monkeypatch.setitem(evaluate.BATCH, "cpu", 1000)  # several batches, the last one short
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
        (Net(after=nn.log_softmax), "something follows it"),
        (Net(after=lambda z: 1.01 * z), "something follows it"),
        (Net(after=lambda z: z.mean(0)), "pooling before it"),
        (Net(after=lambda z: (z, z)), "returns tuple"),
        (bvdjax.from_linen(Net(), layer="tail"), "called .*'head'"),
        (nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.Dense(3)]), "argument `train`"),
    ],
)
def test_a_model_that_is_no_readout_is_refused_before_training(model, message):
    with pytest.raises(ValueError, match=message):
        bvdjax.train(model, X, Y, epochs=10**9, **QUIET)


def test_a_switch_by_another_name_is_refused():
    class Other(nn.Module):
        def __call__(self, x, eval_mode=True):
            return x

    with pytest.raises(ValueError, match="eval_mode would never be switched"):
        bvdjax.from_linen(Other())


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
    trials = bvdjax.train(Idioms(), frame, Y, trials=2, epochs=30, **QUIET)
    assert trials.decompose(frame, Y).risk < np.log(3)
    with pytest.raises(ValueError, match="Shape x as in training"):
        trials.predict(X)


def test_batch_norm_sees_only_its_own_trials_last_batch():
    training = Training(loss="cross_entropy", trials=3, epochs=1, batch_size=19)  # 19 rows, then 1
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


def test_one_compilation_serves_short_batches_and_every_stretch(caplog):
    with jax.log_compiles():
        bvdjax.train(Net(), X, Y, trials=3, epochs=4, batch_size=7, record=[1, 2], **QUIET)
    assert (
        sum(record.message.startswith("Compiling jit(advance)") for record in caplog.records) == 1
    )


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


def test_nnx():
    try:
        nnx = importlib.import_module("flax.nnx")
    except ImportError:
        pytest.skip("this Flax's NNX does not import on this JAX")

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.first, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            x = nnx.remat(lambda layer, x: layer(x))(self.first, x)
            return self.head(self.dropout(nnx.relu(self.norm(x))))

    own = [Network(nnx.Rngs(seed)) for seed in range(2)]
    result = bvdjax.decompose_model(own[0], own, X, Y, "cross_entropy")
    assert type(own[0].head) is nnx.Linear
    assert not own[0].dropout.deterministic  # the caller's module is as it was
    for network in own:
        network.eval()
    risks = [optax.softmax_cross_entropy_with_integer_labels(network(X), Y) for network in own]
    assert result.risk == pytest.approx(np.mean(risks), rel=1e-5)

    trials = bvdjax.train(bvdjax.from_nnx(Network), X, Y, trials=2, epochs=3, subsample=1, **QUIET)
    assert trials.decompose(X, Y).variance > 0  # only their dropout masks differ
    again = bvdjax.decompose_model(own[0], trials.variables, X, Y, "cross_entropy")
    assert again.risk == trials.decompose(X, Y).risk
    assert abs(trials.variables["state"]["norm"]["mean"].get_value()).max() > 0
    with pytest.raises(ValueError, match="ignores its key"):
        bvdjax.train(own[0], X, Y, share=(), **QUIET)


def test_rewritten_convolutions_keep_their_gradients(rng):
    layers = [nn.Conv(4, (3, 2), strides=2), nn.remat(nn.Conv)(4, (3, 3), feature_group_count=2)]
    model, x = nn.Sequential(layers), rng.normal(size=(3, 7, 6, 2)).astype("f")
    gradient = jax.grad(lambda variables: jnp.sin(model.apply(variables, x)).sum())
    variables, rewritten = model.init(KEYS[0], x), jax.jit(channels_last(gradient))
    expected = jax.jit(gradient)(variables)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), rewritten(variables), expected
    )
    layouts = [
        line for line in rewritten.lower(variables).as_text().split("\n") if "dim_numbers" in line
    ]
    assert layouts
    assert all("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in layouts)
