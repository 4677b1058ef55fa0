"""The Hopper kernel: on a GPU, in JAX's GPU interpreter, and lowered. Also the code around it."""

import threading

import commands
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import bvdjax
from benchmarks.interpreted import interpreted_kernel
from bvdjax.models import fused, hopper, pooling

needs_hopper = pytest.mark.skipif(not pooling.has_kernel(), reason="needs a Hopper GPU")


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Programs hold the kernel. Lowered for this CPU, they take its formulas."""
    monkeypatch.setattr(pooling, "has_kernel", lambda: True)
    pooling.kernel_works.cache_clear()
    yield
    pooling.kernel_works.cache_clear()


def operands(rng, *leading, images=3, positions=9, units=5):
    windows = rng.normal(size=(*leading, images, positions, 144)).astype(jnp.bfloat16)
    weights = rng.normal(size=(*leading, 144, units)).astype(jnp.bfloat16).astype("f")
    return windows, weights


def oracle(windows, weights):
    products = jnp.matmul(windows.astype("f"), weights, precision="highest")
    return jnp.maximum(products, 0).mean(1)


def gradients(path):
    return jax.value_and_grad(lambda p, w: jnp.log1p(path(p, w)).sum(), (0, 1))


def assert_agrees_with_the_oracle(transform, *arrays):
    ours, expected = (jax.jit(transform(path))(*arrays) for path in (pooling.pooled_relu, oracle))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, "f"), np.asarray(b, "f")
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) < 0.01 * np.linalg.norm(b)


def assert_small(errors):
    assert errors["value"] < 1e-4
    assert all(error < pooling.TOLERANCE for error in errors.values())


def over_one_device(function, check_vma):
    mesh = jax.make_mesh((1,), ("trial",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = PartitionSpec("trial")
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)


def nested_vmap(path):
    """Over two axes of windows, the inner of which shares its weights."""
    return lambda p, w: jax.vmap(jax.vmap(gradients(path), (0, None)))(
        jnp.stack([p, -p, 2 * p], 1), w
    )


def linearized(path):
    return jax.vmap(lambda p, w: jax.linearize(path, p, w)[1](p[::-1], w[::-1]))


def hessian_times_vector(path):
    return jax.vmap(lambda p, w: jax.jvp(lambda w: gradients(path)(p, w)[1][1], (w,), (w[::-1],)))


TRANSFORMS = {
    "evaluation": jax.vmap,
    "gradient": lambda path: jax.vmap(gradients(path)),
    "gradient of a vmap": lambda path: gradients(jax.vmap(path)),
    "nested vmap": nested_vmap,
    "linearize": linearized,
    "second order": hessian_times_vector,
    "remat": lambda path: jax.vmap(gradients(jax.checkpoint(path))),
    "shard_map": lambda path: over_one_device(jax.vmap(gradients(path)), check_vma=False),
}


@pytest.fixture
def trusted(as_on_hopper, monkeypatch):
    monkeypatch.setattr(pooling, "kernel_errors", lambda: {"value": 0.0})


@pytest.mark.usefixtures("trusted")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_gives_the_right_result_and_lowers_to_the_kernel(rng, name):
    arrays = operands(rng, 2)
    assert_agrees_with_the_oracle(TRANSFORMS[name], *arrays)
    traced = jax.jit(TRANSFORMS[name](pooling.pooled_relu)).trace(*arrays)
    assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    if name not in ("linearize", "second order"):  # these have no use for a kernel's results
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.usefixtures("trusted")
def test_a_shard_map_that_checks_what_varies_gets_the_right_result(rng):
    def transform(path):
        return over_one_device(jax.vmap(gradients(path)), check_vma=True)

    assert_agrees_with_the_oracle(transform, *operands(rng, 2))


@pytest.mark.usefixtures("trusted")
@pytest.mark.parametrize(("positions", "units"), [(1, 1), (48, 8), (64, 12_000)])
def test_few_positions_and_many_units(rng, positions, units):
    arrays = operands(rng, images=1, positions=positions, units=units)
    assert_agrees_with_the_oracle(gradients, abs(arrays[0]), arrays[1] + 1)
    traced = jax.jit(gradients(pooling.pooled_relu)).trace(*arrays)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


class Wrapped(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.relu(bvdjax.CNN(width=6, outputs=4, dtype=jnp.bfloat16)(x)))


@pytest.mark.usefixtures("trusted")
def test_a_users_model_that_holds_the_cnn_trains_as_on_the_portable_path(rng, monkeypatch):
    x, y = rng.normal(size=(24, 6, 6, 1)).astype("f"), np.arange(24) % 3

    def risk():
        jax.clear_caches()
        trials = bvdjax.train(Wrapped(), x, y, loss="cross_entropy", trials=2, epochs=2)
        return trials.decompose(x, y).risk

    with_kernel = risk()
    monkeypatch.setattr(pooling, "has_kernel", lambda: False)
    assert with_kernel == pytest.approx(risk(), rel=0.01)


def swapped_units(windows, weights):
    return oracle(windows, weights[:, ::-1])


def not_a_number(windows, weights):
    return oracle(windows, weights) * jnp.nan


@pytest.mark.usefixtures("as_on_hopper")
@pytest.mark.parametrize(
    ("owner", "name", "value", "complaint"),
    [
        (fused, "PLATFORM", jax.default_backend(), "kernel failed"),  # no CPU compiles it
        (fused, "pooled_relu", swapped_units, "kernel disagrees"),
        (fused, "pooled_relu", not_a_number, "kernel disagrees"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(
    rng, monkeypatch, owner, name, value, complaint
):
    if name == "PLATFORM" and value != "cpu":
        pytest.skip("needs a device that cannot compile the kernel")
    monkeypatch.setattr(owner, name, value)
    jax.clear_caches()
    with pytest.warns(RuntimeWarning, match=complaint) as caught:
        for transform in TRANSFORMS["shard_map"], TRANSFORMS["evaluation"]:
            assert_agrees_with_the_oracle(transform, *operands(rng, 2))
    jax.clear_caches()
    assert len(caught) == 1


@pytest.mark.usefixtures("as_on_hopper")
def test_a_self_test_that_never_ends_gives_way(rng, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(pooling, "kernel_errors", released.wait)
    monkeypatch.setattr(pooling, "SELF_TEST_SECONDS", 0.01)
    with pytest.warns(RuntimeWarning, match="TimeoutError"):
        assert_agrees_with_the_oracle(jax.vmap, *operands(rng, 2))
    released.set()


def test_a_kernel_that_blocks_the_gpu_ends_the_process_with_the_way_out():
    code = """
import threading, jax.numpy as jnp
from bvdjax.models import pooling
pooling.SELF_TEST_SECONDS = pooling.ANSWER_SECONDS = 0.01
pooling.kernel_errors = jnp.ones = lambda *arguments: threading.Event().wait()
pooling.kernel_works()
"""
    assert "BVDJAX_KERNEL=0" in commands.finish(commands.start(code), 1)


def test_the_kernel_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(pooling.devices, "capability", lambda: 9.0)
    monkeypatch.delenv("BVDJAX_KERNEL", raising=False)
    assert pooling.has_kernel()
    monkeypatch.setenv("BVDJAX_KERNEL", "0")
    assert not pooling.has_kernel()


@pytest.mark.usefixtures("as_on_hopper")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_first_use_inside_a_trace_takes_a_sound_kernel(rng):
    program = jax.make_jaxpr(TRANSFORMS["shard_map"](pooling.pooled_relu))(*operands(rng, 2))
    assert "platform_index" in str(program)


@pytest.mark.parametrize(
    "sizes",
    [
        (3, 9, 5, 1),
        pytest.param((5, 200, 140, 1), marks=pytest.mark.slow),
        pytest.param((17, 48, 3, 2), marks=pytest.mark.slow),
    ],
)
def test_the_interpreted_kernel_has_no_races_and_matches_the_portable_path(sizes):
    with interpreted_kernel(detect_races=True):
        assert_small(pooling.kernel_errors(*sizes))


@pytest.mark.slow
@pytest.mark.usefixtures("trusted")
def test_the_interpreted_kernel_under_nested_vmap_and_in_groups_of_units(rng, monkeypatch):
    monkeypatch.setattr(hopper, "MOST_UNITS", 128)
    with interpreted_kernel():
        assert_agrees_with_the_oracle(nested_vmap, *operands(rng, 1, units=130))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    "sizes", [(), (32, 784, 256), (7, 784, 8), (17, 256, 200), (3, 9, 5), (2, 48, 12_000)]
)
def test_the_kernel_on_a_gpu_matches_the_portable_path(sizes):
    assert_small(pooling.kernel_errors(*sizes))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_on_a_gpu(rng, name):
    assert pooling.kernel_works()
    assert_agrees_with_the_oracle(TRANSFORMS[name], *operands(rng, 2))
