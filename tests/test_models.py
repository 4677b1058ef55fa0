import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import bvdjax
from bvdjax import devices
from bvdjax.models import pooling, tuning
from bvdjax.training.settings import Training
from bvdjax.training.trainer import Trainer

KEY = jax.random.key(0)
PARAMETERIZATIONS = ["standard", "mean_field", "maximal_update"]


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Take the forms that a GPU or TPU gets, where the CPU has its own."""
    monkeypatch.setattr(devices, "on_cpu", lambda: False)


def plain_mlp(variables, x):
    p = variables["params"]
    for name in sorted(set(p) - {"output"}):
        x = jax.nn.relu(x @ p[name])
    return x @ p["output"]


@pytest.mark.parametrize(
    ("inner", "width", "outputs"), [((70,), 5, 1), ((), 70, 1), ((5,), 70, 1), ((70,), 70, 3)]
)
def test_mlp_matches_plain_products_in_value_and_gradient(rng, inner, width, outputs):
    x = rng.normal(size=(7, 4)).astype("f")
    model = bvdjax.MLP(width=width, outputs=outputs, inner=inner)
    assert_same_value_and_gradient(model, plain_mlp, x)


@settings(max_examples=6)
@given(
    st.sampled_from([3, 64]),
    st.integers(1, 2),
    st.sampled_from([("float32", 1e-4), ("bfloat16", 0.05)]),
    st.sampled_from([0.0, 8.0]),
)
def test_tuned_derivatives_hold_in_forward_mode_and_at_second_order(
    width, outputs, precision, capability
):
    (dtype, tolerance), x = precision, np.random.default_rng(0).normal(size=(9, 4)).astype("f")
    model = bvdjax.MLP(width=width, outputs=outputs, dtype=dtype)
    variables = jax.jit(model.init)(KEY, x)

    def derivatives(method):
        def loss(variables, x):
            return jnp.square(model.apply(variables, x, method=method)).sum()

        direction = jax.tree.map(jnp.cos, (variables, x))
        both = jax.jvp(jax.value_and_grad(loss, (0, 1)), (variables, x), direction)
        return jax.tree.leaves([both, jax.jvp(loss, (variables, x), direction)])

    with mock.patch.object(devices, "capability", lambda: capability):
        tuned, plain = (jax.jit(lambda m=m: derivatives(m))() for m in ("__call__", "plain"))
    for ours, expected in zip(tuned, plain, strict=True):
        assert np.linalg.norm(ours - expected) <= tolerance * np.linalg.norm(expected)


def test_the_plain_form_shows_one_operation_for_each_layer():
    x = np.ones((2, 6, 6, 1), "f")
    for model, expected in [
        (bvdjax.MLP(width=64, outputs=1, inner=(3,)), ["dot_general"] * 3),
        (bvdjax.CNN(width=4, outputs=2), ["conv_general_dilated"] * 2 + ["dot_general"]),
    ]:
        variables, apply = jax.eval_shape(model.init, KEY, x), jax.jit(model.apply)
        apply.trace(variables, x)  # whose cached program must not be taken for the plain one
        with tuning.plain():
            names = [eqn.primitive.name for eqn in apply.trace(variables, x).jaxpr.eqns]
        assert [name for name in names if "general" in name] == expected


def assert_same_value_and_gradient(model, plain, x):
    variables = jax.jit(model.init)(KEY, x)
    with jax.default_matmul_precision("highest"):
        *ours, theirs = (
            jax.jit(jax.value_and_grad(lambda v, f=f: jnp.sin(f(v, x)).sum()))(variables)
            for f in (model.apply, functools.partial(model.apply, method="plain"), plain)
        )
    for form in ours:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), form, theirs)


@pytest.mark.parametrize("parameterization", PARAMETERIZATIONS)
def test_mlp_follows_table_1(rng, parameterization):
    x = rng.normal(size=(7, 50)).astype("f")
    model = bvdjax.MLP(width=200, outputs=30, parameterization=parameterization)
    variables = model.init(KEY, x)
    first, last = (np.asarray(variables["params"][name]) for name in ("units", "output"))
    alpha, beta, variances = {
        "standard": (1, 1, [2 / 50, 2 / 200]),
        "mean_field": (1, 1 / 200, [1, 1]),
        "maximal_update": (50**0.5, 200**-0.5, [1 / 50, 1 / 200]),
    }[parameterization]
    np.testing.assert_allclose([first.var(), last.var()], variances, rtol=0.06)
    expected = beta * np.maximum(alpha * x @ first, 0) @ last
    np.testing.assert_allclose(model.apply(variables, x), expected, atol=1e-5)


@pytest.mark.parametrize("parameterization", PARAMETERIZATIONS)
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_the_combiner_of_the_subpredictors_is_the_output(rng, parameterization, kind):
    x, common = rng.normal(size=(3, 6, 7, 2)).astype("f"), {"parameterization": parameterization}
    model = bvdjax.CNN(width=5, outputs=4, **common)
    if kind == "mlp":
        model = bvdjax.MLP(width=5, outputs=4, inner=(6, 7), **common)

    @jax.jit
    def both(x):
        variables = model.init(KEY, x)
        return model.apply(variables, x), model.apply(variables, x, method="subpredictors")

    outputs, members = map(np.asarray, both(x))
    assert members.shape == (5, 3, 4)
    assert abs(outputs).max() > 1e-3
    np.testing.assert_allclose(members.mean(0), outputs, atol=1e-5)


@pytest.mark.parametrize("pooled", [False, True])
def test_cnn_matches_lax_convolutions_in_value_and_gradient(rng, pooled):
    x = rng.normal(size=(3, 9, 8, 3)).astype("f")
    model = bvdjax.CNN(width=5, outputs=4, pooled=pooled)

    def plain(variables, x):
        def layer(h, w):
            w, padding = w.reshape(3, 3, h.shape[-1], -1), "SAME" if pooled else "VALID"
            axes = "NHWC", "HWIO", "NHWC"
            return jax.nn.relu(
                lax.conv_general_dilated(h, w, (1, 1), padding, dimension_numbers=axes)
            )

        p = variables["params"]
        h = layer(x, p["inner_0"])
        if pooled:
            h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return layer(h, p["units"]).mean((1, 2)) @ p["output"]

    assert_same_value_and_gradient(model, plain, x)


def trainer(model, size=32, chunk=3, **options):
    x, y = np.zeros((60, size, size, 3), "f"), np.arange(60) % 10
    made = Trainer(model, x, y, Training(loss="cross_entropy", trials=3, **options))
    made.layout = made.layout._replace(chunk=chunk, piece=60)
    return made


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize(("width", "pooled", "chunk"), [(8, False, 3), (200, True, 1)])
def test_hopper_is_chosen_by_itself_and_lowers_for_cuda(monkeypatch, width, pooled, chunk):
    monkeypatch.setattr(devices, "capability", lambda: 9.0)
    monkeypatch.setattr(pooling, "kernel_works", lambda: True)
    model = bvdjax.CNN(width=width, outputs=10, pooled=pooled, dtype=jnp.bfloat16)
    text = trainer(model, chunk=chunk, batch_size=25).lowered("cuda").as_text()
    assert "mosaic_gpu" in text
    assert "stablehlo.convolution" not in text


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("network", [bvdjax.MLP, bvdjax.CNN])
def test_training_lowers_for_tpu_without_float64(network):
    text = trainer(network(width=8, outputs=10, dtype=jnp.bfloat16), 8).lowered("tpu").as_text()
    assert "bf16" in text
    assert "f64" not in text


@pytest.mark.usefixtures("as_on_an_accelerator")
@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy", "poisson"])
def test_the_estimators_lower_for_tpu_at_full_precision(loss):
    model, x = bvdjax.MLP(width=8, outputs=3), np.zeros((5, 4), "f")

    def estimate(keys, y):
        readout = jax.vmap(lambda key: model.apply(model.init(key, x), x, method="readout"))(keys)
        return [bvdjax.terms(z, y, loss=loss) for z in (readout, readout.subpredictors())]

    traced = jax.jit(estimate).trace(jax.random.split(KEY), np.eye(5, 3, dtype="f"))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert "f64" not in text
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


def test_float64_goes_to_the_host_of_a_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [backend or "tpu"])
    assert devices.float64_devices() == ["cpu"]
