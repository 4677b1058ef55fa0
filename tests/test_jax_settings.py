"""A user's own mesh, and JAX's flags for its coming versions, change no result."""

import functools

import commands
import flax.linen as nn
import frameworks
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import bvdjax
from bvdjax import devices
from bvdjax.estimators.terms import TERMS
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

normal = np.random.default_rng(0).normal
X, Y = normal(size=(8, 3)).astype("f"), np.arange(8) % 2
TRIALS = [
    {"a": normal(size=(3, 4)).astype("f"), "b": normal(size=(4, 2)).astype("f")} for _ in "ab"
]
MEMBERS = np.stack([4 * np.tanh(X @ t["a"]).T[..., None] * t["b"][:, None] for t in TRIALS])
NET = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(2)])
SETTINGS = {"loss": "cross_entropy", "trials": 2, "epochs": 3, "learning_rate": 0.1}


def network(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def answers(place, folder):
    """A number from each public function that uses the devices, on arrays that `place` has put."""
    x, y, members = place(X, "data"), place(Y, "data"), place(MEMBERS, None, None, "data")
    bvdjax.train(NET, x, y, **SETTINGS).save(folder / "trials.npz")
    trials = bvdjax.load_trials(folder / "trials.npz", NET)
    run = bvdjax.sweep(model=lambda width: NET, widths=[4], data=(x, y, x, y), **SETTINGS)
    loader = ((place(X[rows], "data"), Y[rows]) for rows in (slice(4), slice(4, 8)))
    traced = jax.jit(lambda z, y: bvdjax.terms(z, y, "cross_entropy", example_weights=y).bias)
    return [
        trials.decompose(x, y).diversity,
        trials.predict(x).sum(),
        trials.training_scores(x)["train_loss"],
        bvdjax.allocate(trials.readout(x), by="correlation").kernel[1, 0, 0],
        run.evaluate(x, y).variance[0],
        bvdjax.decompose_model(network, TRIALS, x, y, "cross_entropy").bias,
        bvdjax.decompose_model(network, TRIALS, loader, loss="cross_entropy").bias,
        bvdjax.decompose(members, y, "cross_entropy").bias,
        bvdjax.split_by_source(members, y, loss="cross_entropy", sources=["data", "init"]).bias,
        traced(members, y),
        jax.grad(lambda z: bvdjax.diversity(z, loss="cross_entropy"))(members).std(),
    ]


def compare_under_meshes(folder, count):
    expected = answers(lambda array, *axes: array, folder)
    for kind in AxisType.Explicit, AxisType.Auto:
        mesh = jax.make_mesh((count,), ("data",), axis_types=(kind,))
        with jax.set_mesh(mesh):
            actual = answers(lambda array, *axes: jax.device_put(array, jax.P(*axes)), folder)
            assert jax.sharding.get_mesh() == mesh
        np.testing.assert_allclose(np.array(actual), np.array(expected), rtol=1e-5)


def test_a_users_mesh_changes_no_answer(tmp_path):
    compare_under_meshes(tmp_path, 1)


@pytest.mark.slow
def test_nor_does_a_mesh_over_some_of_several_devices(tmp_path):
    code = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import test_jax_settings
test_jax_settings.compare_under_meshes(pathlib.Path(sys.argv[2]), 2)
"""
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    commands.finish(commands.start(code, commands.ROOT / "tests", tmp_path, **environment))


def equinox_module():
    return frameworks.load("equinox").nn.MLP(3, 2, 4, 1, key=jax.random.key(0))


def nnx_module():
    nnx = frameworks.load("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
    return bvdjax.from_nnx(nnx.Sequential(*layers))


def keras_module():
    keras = frameworks.load("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(2)
    return keras.Sequential([keras.Input((3,)), *layers])


@pytest.mark.slow
@pytest.mark.parametrize("build", [equinox_module, nnx_module, keras_module])
def test_a_module_whose_weights_were_made_inside_a_mesh_trains_alike(build):
    expected = bvdjax.train(build(), X, Y, **SETTINGS).predict(X)
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        actual = bvdjax.train(build(), X, Y, **SETTINGS).predict(X)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_terms_inside_a_shard_map_and_decompose_under_jit():
    def bias(function, z, y):
        return jnp.reshape(function(z, y, "cross_entropy").bias, 1)

    specs = {"in_specs": (jax.P(None, None, "data"), jax.P("data")), "out_specs": jax.P("data")}
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        arrays = jax.device_put((MEMBERS, Y), specs["in_specs"])
        traced = jax.jit(jax.shard_map(functools.partial(bias, bvdjax.terms), **specs))(*arrays)
        with pytest.raises(ValueError, match=r"bvdjax\.terms"):
            jax.jit(functools.partial(bias, bvdjax.decompose))(*arrays)
    expected = oracle.per_example(MEMBERS, Y, "cross_entropy")["bias"].mean()
    np.testing.assert_allclose(traced, expected, rtol=1e-5)


def test_a_model_that_needs_the_mesh_is_told_why_it_has_none():
    def constrained(params, x):
        return network(params, jax.lax.with_sharding_constraint(x, jax.P("data")))

    mesh = jax.make_mesh((1,), ("data",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh), pytest.raises(RuntimeError, match="no sharding constraints"):
        bvdjax.decompose_model(constrained, TRIALS, X, Y, "cross_entropy")


@pytest.fixture
def upgrade():
    """A function that turns JAX's upgrade flags on, for the rest of the test."""
    flags = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"
    before = {flag: getattr(jax.config, flag) for flag in flags}
    yield lambda: [jax.config.update(flag, True) for flag in flags]
    for flag, value in before.items():
        jax.config.update(flag, value)


def with_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def with_doubled_gradient(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: jax.vjp(function, *arguments), lambda back, g: back(2 * g))
    return wrapped


def with_named_output(function):
    return lambda params, x: checkpoint_name(function(params, x), "logits")


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, with_jvp, with_doubled_gradient, with_named_output]
)
def test_the_head_is_found_under_the_upgrade_flags(upgrade, wrap):
    upgrade()
    result = bvdjax.decompose_model(wrap(network), TRIALS, X, Y, "cross_entropy")
    oracle.assert_terms(result, MEMBERS, Y, "cross_entropy", rtol=1e-4)


def test_training_and_earlier_layers_are_the_same_under_the_upgrade_flags(upgrade):
    def terms():
        apply = jax.checkpoint(with_doubled_gradient(network))
        model = bvdjax.from_function(apply, init=lambda key, x: TRIALS[0])
        result = bvdjax.train(model, X, Y, **SETTINGS).decompose(X, Y, depth=2)
        return [getattr(result, name) for name in TERMS]

    expected = terms()
    upgrade()
    np.testing.assert_allclose(terms(), expected, rtol=1e-4)


def test_a_checkpoint_hides_no_convolution_under_the_upgrade_flags(upgrade, monkeypatch):
    """On an accelerator, vmap must not turn one into a grouped convolution."""
    upgrade()
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    layers = [nn.remat(nn.Conv)(4, (3, 3)), nn.relu, lambda x: x.mean((1, 2)), nn.Dense(2)]
    trainer = Trainer(nn.Sequential(layers), np.zeros((8, 6, 6, 2), "f"), Y, Training(**SETTINGS))
    text = trainer.lowered("cuda").as_text()
    ungrouped = text.count("batch_group_count = 1 : i64, feature_group_count = 1 :")
    assert ungrouped == text.count("stablehlo.convolution") > 0
