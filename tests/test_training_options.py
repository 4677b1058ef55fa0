"""Users' models, optimisers and additions, against plain loops."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bvdjax
from bvdjax.training import placement
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.settings import Training
from bvdjax.training.state import as_key
from bvdjax.training.trainer import Trainer

X, HELD_OUT = np.random.default_rng(3).normal(size=(2, 24, 4)).astype("f")
Y = np.arange(24) % 3
SGD = optax.sgd(0.1, 0.9)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(nn.tanh(nn.Dense(5, name="body")(x)))


def trainer_of(model=None, x=X, *, settings=None, **options):
    rate = {} if "optimizer" in options else {"learning_rate": 0.1}
    training = Training(loss="cross_entropy", trials=2, epochs=8, keep="last", **rate)
    return Trainer(model or Net(), x, Y, training.replace(**settings or {}), **options)


def run(trainer, checkpoints=None):
    return trainer.run(checkpoints or Checkpoints(), lambda report: None)


@jax.jit
def loss_of(params, x, y):
    logits = Net().apply({"params": params}, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def first_params(trainer):
    return jax.jit(Net().init)(as_key(trainer.draws.key("init", 0)), X)["params"]


def plain_loop(trainer, optimizer, objective=loss_of, start=lambda p: p, fast=lambda p: p):
    """The second trial's (params, optimiser state) after 0, 1, ... full-batch steps."""
    rows = trainer.draws.rows(1)

    @jax.jit
    def step(params, state):
        grads = jax.grad(objective)(fast(params), X[rows], Y[rows])
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = start(first_params(trainer))
    history = [(params, optimizer.init(params))]
    for _ in range(trainer.updates):
        history.append(step(*history[-1]))
    return history


def assert_params(stacked, index, expected):
    for got, want in zip(*map(jax.tree.leaves, (stacked["params"], expected)), strict=True):
        np.testing.assert_allclose(got[index], want, atol=2e-5)


@pytest.mark.slow
def test_augment_changes_the_inputs_of_every_step():
    trainer = trainer_of(augment=lambda key, x: 2.0 * x[:, ::-1])
    history = plain_loop(trainer, SGD, lambda p, x, y: loss_of(p, 2 * x[:, ::-1], y))
    assert_params(run(trainer).variables, 1, history[-1][0])


@pytest.mark.slow
def test_augment_gets_a_new_key_for_every_trial_and_step():
    keys = []

    def augment(key, x):
        jax.debug.callback(lambda data: keys.append(tuple(data.tolist())), jax.random.key_data(key))
        return x

    run(trainer_of(augment=augment, settings={"batch_size": 5, "epochs": 2}))
    jax.effects_barrier()
    assert len(set(keys)) == len(keys) == 2 * 2 * 3


def test_a_diversity_penalty_is_minimised_but_is_no_part_of_the_training_loss():
    def objective(params, x, y):
        hidden = jnp.tanh(x @ params["body"]["kernel"] + params["body"]["bias"])
        members = 5 * hidden[:, :, None] * params["head"]["kernel"] + params["head"]["bias"]
        log_p = jax.nn.log_softmax(members.mean(1, keepdims=True))
        diversity = (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(members))).sum(2).mean()
        return loss_of(params, x, y) + 0.3 * diversity + 0.01 * (params["head"]["bias"] ** 2).sum()

    def penalty(params, readout):
        diversity = bvdjax.diversity(readout, loss="cross_entropy")
        return 0.3 * diversity + 0.01 * (params["head"]["bias"] ** 2).sum()

    trainer = trainer_of(penalty=penalty)
    outcome, rows = run(trainer), trainer.draws.rows(1)
    expected = plain_loop(trainer, SGD, objective)[-1][0]
    assert_params(outcome.variables, 1, expected)
    assert outcome.train_loss[1] == pytest.approx(
        float(loss_of(expected, X[rows], Y[rows])), rel=1e-5
    )


@pytest.mark.parametrize("patience", [pytest.param(None, marks=pytest.mark.slow), 2])
def test_validation_keeps_each_trials_best_weights(patience):
    x, weights = X + 0.8 * HELD_OUT, np.arange(24) < 17  # more rows than a forward pass takes
    settings = {"epochs": 40, "keep": "best", "patience": patience, "record": [1, 40]}
    trainer = trainer_of(validation=(x, Y, weights), settings=settings)
    history = [params for params, _ in plain_loop(trainer, SGD)]
    losses = [loss_of(params, x[:17], Y[:17]) for params in history]
    best = 0
    for epoch, loss in enumerate(losses):
        if not patience or epoch - best <= patience:
            best = epoch if loss < losses[best] else best
    assert 1 < best < 30
    outcome = run(trainer)
    assert outcome.epoch[1] == best
    assert_params(outcome.variables, 1, history[best])
    assert_params(outcome.recorded, (1, 0), history[1])
    assert_params(outcome.recorded, (1, 1), history[best if patience else 40])


@pytest.mark.slow
def test_patience_ends_the_work_and_does_not_depend_on_the_neighbours():
    settings = {"trials": 3, "epochs": 10**9, "keep": "best", "patience": 3, "batch_size": 6}
    outcomes = []
    for chunk in (1, 3):
        trainer = trainer_of(validation=(X + 0.8 * HELD_OUT, Y), settings=settings)
        trainer.layout = placement.Layout(chunk, 6, 1)
        outcomes.append(run(trainer))
    assert len(set(outcomes[0].epoch)) > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *outcomes)


@pytest.mark.parametrize("frozen", ["body", lambda path: not path.startswith("head/")])
def test_frozen_parameters_are_neither_moved_nor_copied(frozen, tmp_path):
    trainer = trainer_of(frozen=frozen, settings={"weight_decay": 0.2, "record": [3]})
    checkpoints = Checkpoints(tmp_path)
    outcome = run(trainer, checkpoints)
    parts = {"head": optax.chain(optax.add_decayed_weights(0.2), SGD), "body": optax.set_to_zero()}
    history = plain_loop(trainer, optax.partition(parts, {"head": "head", "body": "body"}))
    assert_params(outcome.variables, 1, history[-1][0])
    assert_params(outcome.recorded, (1, 0), history[3][0])
    assert outcome.variables["params"]["body"]["kernel"].strides[0] == 0
    assert outcome.recorded["params"]["body"]["kernel"].strides[0] == 0
    checkpoints.flush()
    with np.load(tmp_path / "trial-1.npz") as saved:
        assert [name for name in saved if "head" in name]
        assert not [name for name in saved if "body" in name]
    assert "x4x5xf32" not in trainer.lowered().as_text()  # no trial axis before the body's kernel


def test_a_schedule_free_optimiser_is_judged_kept_and_recorded_at_its_average():
    inner = optax.contrib.schedule_free_sgd(1.0, b1=0.5)
    optimizer = optax.chain(optax.clip(10.0), inner)
    trainer = trainer_of(optimizer=optimizer, settings={"record": [3]})
    outcome, rows = run(trainer), trainer.draws.rows(1)
    history = plain_loop(trainer, optimizer)
    third, last = (
        optax.contrib.schedule_free_eval_params(state[1], params)
        for params, state in (history[3], history[-1])
    )
    assert_params(outcome.variables, 1, last)
    assert_params(outcome.recorded, (1, 0), third)
    assert outcome.train_loss[1] == pytest.approx(float(loss_of(last, X[rows], Y[rows])), rel=1e-5)


def test_lookahead_gives_its_slow_weights():
    optimizer = optax.lookahead(optax.sgd(0.5), 3, 0.5)
    trainer = trainer_of(optimizer=optimizer)
    history = plain_loop(
        trainer, optimizer, start=optax.LookaheadParams.init_synced, fast=lambda pair: pair.fast
    )
    assert_params(run(trainer).variables, 1, history[-1][0].slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.noisy_sgd(0.1, key=0),
        optax.MultiSteps(optax.sgd(1.0), 2),
        optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.1, 20)),
        optax.contrib.sophia(0.02),
        optax.lookahead(optax.adam(0.1), 2, 0.5),
        optax.partition(
            {"body": optax.contrib.schedule_free_adamw(0.1), "head": SGD},
            {"body": "body", "head": "head"},
        ),
    ],
)
def test_unusual_optimisers_train_on_minibatches(optimizer):
    trainer = trainer_of(optimizer=optimizer, settings={"batch_size": 6})
    outcome, rows = run(trainer), trainer.draws.rows(0)
    trained = jax.tree.map(lambda a: a[0], outcome.variables["params"])
    assert loss_of(trained, X[rows], Y[rows]) < loss_of(first_params(trainer), X[rows], Y[rows])


@pytest.mark.slow
def test_float64_weights_train_inside_a_scope():
    model = nn.Sequential([nn.Dense(5, param_dtype=float), nn.tanh, nn.Dense(3, param_dtype=float)])
    with jax.enable_x64(True):
        outcome = run(trainer_of(model, settings={"batch_size": 5, "record": [0]}))
    first, last = (jax.tree.leaves(tree)[-1] for tree in (outcome.recorded, outcome.variables))
    assert last.dtype == np.float64
    assert np.abs(last - first[:, 0]).max() > 0.01


def test_a_callers_scopes_reach_the_thread_that_compiles_ahead():
    model = nn.Sequential([nn.Dense(5, param_dtype=float), nn.tanh, nn.Dense(3, param_dtype=float)])
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        trainer = trainer_of(model)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(trainer.prepare).result()
        outcome = run(trainer)
        products = [line for line in trainer.lowered().as_text().splitlines() if "dot_gen" in line]
    assert jax.tree.leaves(outcome.variables)[0].dtype == np.float64
    assert products
    assert all("HIGHEST" in line for line in products)


def test_inputs_may_be_a_dict():
    class Halves(Net):
        def __call__(self, left, right):
            return super().__call__(jnp.concatenate([left, right], 1))

    x = {"left": X[:, :1], "right": X[:, 1:]}
    trainer = trainer_of(Halves(), x, augment=lambda key, x: x | {"left": -x["left"]})
    history = plain_loop(trainer, SGD, lambda p, x, y: loss_of(p, x * np.array([-1, 1, 1, 1]), y))
    assert_params(run(trainer).variables, 1, history[-1][0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "bod"}, "'bod', which begins no parameter's path. They are: body/bias"),
        ({"frozen": ["body", "head"]}, "every parameter"),
        ({"frozen": lambda path: False}, "true of no parameter"),
        ({"augment": lambda key, x: (x, Y)}, "Return the inputs alone"),
        ({"augment": lambda key, x: np.flip(np.asarray(x))}, "augment= runs inside jit"),
        ({"penalty": lambda params, readout: readout.hidden}, "Return one number"),
        ({"penalty": 0.1}, "Pass a function"),
        ({"validation": 0.1}, r"must be \(x, y\)"),
        ({"validation": (X, Y)}, "Leave out keep='last'"),
        ({"validation": (X[:, :2], Y), "settings": {"keep": "best"}}, "must have x's"),
    ],
)
def test_bad_options_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(**options).lowered()


@contextlib.contextmanager
def compilations():
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_other_numbers_compile_nothing():
    with compilations() as first:
        run(trainer_of(x=X[:, :3]))
    changes = {"momentum": 0.5, "weight_decay": 0.1, "corruption": 0.1, "seed": 4, "epochs": 3}
    changes |= {"learning_rate": None, "warmup": 2, "decay_every": 1, "steps": 5, "trials": 5}
    with compilations() as second:
        run(trainer_of(x=X[:, 1:], settings=changes))
    assert first
    assert second == []


def test_a_users_numbers_compile_nothing_and_are_never_stale():
    knobs = {"scale": 1.0, "form": jnp.tanh}

    def augment(key, x):
        return knobs["scale"] * knobs["form"](x)

    def check(optimizer):
        trainer = trainer_of(optimizer=optimizer, augment=augment)
        with compilations() as names:
            outcome = run(trainer)
        history = plain_loop(trainer, optimizer, lambda p, x, y: loss_of(p, augment(None, x), y))
        assert_params(outcome.variables, 1, history[-1][0])
        return names

    check(optax.adamw(0.01, weight_decay=0.1))
    knobs["scale"] = 3.0
    assert check(optax.adamw(0.05, b1=0.8, weight_decay=0.3)) == []
    table = np.arange(4, dtype="f")
    for entries in (table, -table):  # which differ only in an array inside a nested program
        knobs["form"] = jax.jit(lambda x, entries=entries: x + entries)
        check(SGD)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.remat(nn.Conv)(4, (3, 3))(x))
        return nn.Dense(3)(nn.Conv(4, (3, 3))(x).mean((1, 2)))


def test_convolutions_are_not_grouped_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(bvdjax.devices, "on_cpu", lambda: False)
    trainer = trainer_of(Convolutional(), np.zeros((24, 6, 6, 2), "f"), settings={"trials": 6})
    text = trainer.lowered("cuda").as_text()
    convolutions = text.count("stablehlo.convolution")
    assert convolutions >= 5
    assert text.count("batch_group_count = 1 : i64, feature_group_count = 1 :") == convolutions
    assert trainer_of(settings={"trials": 6}).layout.chunk == 6  # others still train together
