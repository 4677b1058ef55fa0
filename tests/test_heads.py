"""Heads of every kind, against members worked out in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import bvdjax
from bvdjax.models.adapters import as_model

normal = np.random.default_rng(0).normal
X = normal(size=(7, 4, 2)).astype("f")
SHAPES = {"u": (2, 5), "w": (5, 3), "b": (3,), "a": (5, 2), "c": (2, 3), "t": (4, 5, 3)}
P = {name: normal(size=shape).astype("f") for name, shape in SHAPES.items()}
H, W, B = np.tanh(X @ P["u"]), P["w"], P["b"]
MASK = (X[..., :1] > 0) + 0.0


def split(hidden, kernel, bias=0):
    """`[member, row, *tokens, output]`."""
    return np.moveaxis(hidden.shape[-1] * hidden[..., None] * kernel, -2, 0) + bias


def model_with(head, loss=None, **options):
    model = bvdjax.from_function(lambda p, x: head(p, jnp.tanh(x @ p["u"]), x), **options)
    return as_model(model, loss)


def dense(p, h, x=None):
    return h @ p["w"] + p["b"]


def conv(h, kernel):
    return lax.conv_general_dilated(h, kernel, [1], "VALID", None, None, ("NWC", "WIO", "NWC"))


def scanned(p, h, x):
    return lax.scan(lambda _, step: (None, dense(p, step)), None, h.swapaxes(0, 1))[1].swapaxes(
        0, 1
    )


def binary(z):
    return np.concatenate([0 * z, z], -1)


PLAIN, POOLED, FIRST = split(H, W, B), split(H.mean(1), W, B), split(H, W[:, :1], B[:1])
READOUTS = {
    "per token": (dense, PLAIN),
    "remat": (jax.checkpoint(dense), PLAIN),
    "jit": (jax.jit(dense), PLAIN),
    "tied": (lambda p, h, x: h @ p["u"].T, split(H, P["u"].T)),
    "weights first": (lambda p, h, x: jax.vmap(lambda v: p["w"].T @ v + p["b"])(h.mean(1)), POOLED),
    "two axes": (
        lambda p, h, x: jnp.einsum("ntm,tmc->nc", h, p["t"]),
        split(H.reshape(7, 20), P["t"].reshape(20, 3)),
    ),
    "flattened": (lambda p, h, x: dense(p, h.reshape(-1, 5)).reshape(-1, 4, 3), PLAIN),
    "lora": (
        lambda p, h, x: dense(p, h) + 2 * (h @ p["a"]) @ p["c"],
        split(H, W + 2 * P["a"] @ P["c"], B),
    ),
    "conv, pool": (lambda p, h, x: (conv(h, p["w"][None]) + p["b"]).mean(1), POOLED),
    "avg_pool": (lambda p, h, x: nn.avg_pool(dense(p, h), (4,))[:, 0], POOLED),
    "last token": (lambda p, h, x: dense(p, h)[:, -1], PLAIN[:, :, -1]),
    "temperature": (lambda p, h, x: dense(p, h) / 0.5 * p["b"] - 1, PLAIN * 2 * B - 1),
    "squeezed": (lambda p, h, x: dense(p, h)[..., 0], FIRST),
    "split": (lambda p, h, x: jnp.split(dense(p, h), 3, -1)[0], FIRST),
    "two heads": (
        lambda p, h, x: jnp.concatenate([dense(p, h), h @ p["a"]], -1),
        np.concatenate([PLAIN, split(H, P["a"])], -1),
    ),
    "wide and deep": (
        lambda p, h, x: dense(p, h) + x @ p["c"],
        split(np.concatenate([H, X], -1), np.concatenate([W, P["c"]]), B),
    ),
    "python loop": (lambda p, h, x: jnp.stack([dense(p, h[:, t]) for t in range(4)], 1), PLAIN),
    "scan": (scanned, PLAIN),
    "value head": (lambda p, h, x: (dense(p, h), h @ p["a"][:, :1]), PLAIN),
    "dict": (lambda p, h, x: {"units": h, "logits": dense(p, h)}, PLAIN),
}
OTHERS = {
    "kernel by position": (lambda p, h, x: jnp.einsum("ntm,tmc->ntc", h, p["t"]), split(H, P["t"])),
    "bias by position": (lambda p, h, x: dense(p, h) + p["t"][:, 0], PLAIN + P["t"][:, 0]),
    "window": (lambda p, h, x: conv(h, p["t"])[:, 0], split(H, P["t"]).sum(2)),
    "mask": (lambda p, h, x: (dense(p, h) * (x[..., :1] > 0)).sum(1), (PLAIN * MASK).sum(2)),
    "offset": (lambda p, h, x: dense(p, h) + x[..., :1], PLAIN + X[..., :1]),
}
LOGITS = {
    "log_softmax": (lambda p, h, x: nn.log_softmax(dense(p, h)), PLAIN),
    "softmax": (lambda p, h, x: nn.softmax(dense(p, h)), PLAIN),
    "log of softmax": (lambda p, h, x: jnp.log(nn.softmax(dense(p, h))), PLAIN),
    "binary": (lambda p, h, x: dense(p, h)[..., 0], binary(FIRST)),
    "sigmoid": (lambda p, h, x: nn.sigmoid(dense(p, h)[..., :1]), binary(FIRST)),
}


@pytest.mark.parametrize("name", [*READOUTS, *OTHERS, *LOGITS])
def test_members(name):
    head, expected = (READOUTS | OTHERS | LOGITS)[name]
    model, variables = model_with(head, "cross_entropy" if name in LOGITS else None), {"params": P}
    assert model.layout(variables, X).has_readout == (name not in OTHERS)

    @jax.jit
    def run(variables, x):
        return *model.members(variables, x, 1), model.apply(variables, x, jax.random.key(0))[0]

    z, members, in_training = run(variables, X)
    assert members.shape == expected.shape
    np.testing.assert_allclose(members, expected, atol=1e-4)
    np.testing.assert_allclose([z, in_training], [expected.mean(0)] * 2, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda p, h, x: jnp.tanh(dense(p, h)), "tanh follows"),
        (lambda p, h, x: nn.softmax(dense(p, h)), "a softmax follows"),
        (lambda p, h, x: nn.log_softmax(dense(p, h)), "loss='cross_entropy'"),
        (lambda p, h, x: dense(p, h).max(1), "max-pool"),
        (lambda p, h, x: dense(p, h) + h[..., :3], "skip connection"),
        (lambda p, h, x: dense(p, h).mean(0), "returns the shape"),
        (lambda p, h, x: (h, dense(p, h)), "Pass output="),
        (lambda p, h, x: (h @ p["a"][:, :1], dense(p, h)), "Pass output="),
        (lambda p, h, x: (e := h @ p["a"], e @ p["c"]), "Pass output="),
    ],
)
def test_refusals_name_their_cause(head, message):
    with pytest.raises(ValueError, match=message):
        model_with(head).layout({"params": P}, X)


@pytest.mark.parametrize("output", [1, -1, lambda returned: returned[1]])
def test_choosing_an_output(output):
    model = model_with(lambda p, h, x: (h, dense(p, h)), output=output)
    np.testing.assert_allclose(model.evaluate({"params": P}, X), PLAIN.mean(0), atol=1e-5)


def test_a_large_head_costs_no_more_than_its_product():
    model = as_model(lambda table, x: jnp.tanh(table[x]) @ table.T / 2)
    table, x = jax.ShapeDtypeStruct((50257, 768), "f"), jax.ShapeDtypeStruct((2, 8), "int32")
    readout, plain = (
        jax.jit(f).lower({"params": table}, x).cost_analysis()["flops"]
        for f in (model.readout, model.evaluate)
    )
    assert readout < 1.2 * plain


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([2, 8]))
def test_earlier_units_are_sums_over_paths(seed, outputs):
    draw = np.random.default_rng(seed).normal
    x, a, b, c, bias = (draw(size=s).astype("f") for s in [(6, 3), (3, 4), (4, 5), (5, outputs), 5])
    h = np.maximum(x @ a, 0)
    jacobian = np.einsum("jk,nk,kc->njc", b, h @ b + bias > 0, c)
    z = np.maximum(h @ b + bias, 0) @ c
    expected = split(h, jacobian, z - np.einsum("nj,njc->nc", h, jacobian))

    def lora(p, x):
        h = nn.relu(x @ p[0])
        return lax.stop_gradient(nn.relu(h @ p[1] / 2 + (h @ jnp.eye(4)) @ p[1] / 2 + p[3])) @ p[2]

    members = jax.jit(as_model(lora).members, static_argnums=2)({"params": (a, b, c, bias)}, x, 2)
    np.testing.assert_allclose(members[1], expected, atol=1e-4)


def test_depth_in_built_in_networks():
    x, y = X.reshape(7, 8), np.arange(7) % 3
    net = bvdjax.MLP(width=5, outputs=3, inner=(4,))
    trials, expected = [jax.jit(net.init)(jax.random.key(seed), x) for seed in range(2)], []
    for variables in trials:
        a, b, c = (np.asarray(variables["params"][k]) for k in ("inner_0", "units", "output"))
        h = np.maximum(x @ a, 0)
        expected.append(split(h, np.einsum("jk,nk,kc->njc", b, h @ b > 0, c)))
    result = bvdjax.decompose_model(net, trials, x, y, "cross_entropy", depth=2)
    oracle.assert_terms(result, expected, y, "cross_entropy", rtol=1e-4)
    with pytest.raises(ValueError, match="depth=3 or less"):
        bvdjax.decompose_model(net, trials, x, y, "cross_entropy", depth=4)

    cnn, images = as_model(bvdjax.CNN(width=4, outputs=3)), normal(size=(2, 6, 6, 1)).astype("f")
    z, members = jax.jit(lambda: cnn.members(cnn.init(jax.random.key(0), images), images, 2))()
    assert members.shape == (16, 2, 3)
    np.testing.assert_allclose(members.mean(0), z, atol=1e-4)


def test_a_head_without_a_readout_is_decomposed_all_the_same():
    def apply(p, x):
        return jnp.einsum("ntm,tmc->ntc", jnp.tanh(x @ p["u"]), p["t"])

    y, trials = np.arange(28).reshape(7, 4) % 3, [P, P | {"t": P["t"][::-1]}]
    result = bvdjax.decompose_model(apply, trials, X, y, "cross_entropy")
    expected = [split(H, p["t"]).reshape(5, 28, 3) for p in trials]
    oracle.assert_terms(result, expected, y.ravel(), "cross_entropy", rtol=1e-4)
