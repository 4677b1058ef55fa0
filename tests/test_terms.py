import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import slow

import bvdjax
from bvdjax import Readout


@pytest.fixture
def readout(rng):
    return Readout(*(rng.normal(size=s).astype("f") for s in [(3, 5, 4), (3, 4, 3), (3, 3)]))


def test_terms_under_jit_and_vmap(rng):
    z, y = rng.normal(size=(2, 3, 4, 5, 3)).astype("f"), rng.integers(3, size=(2, 5))
    both = jax.jit(jax.vmap(lambda z, y: bvdjax.terms(z, y, loss="cross_entropy")))(z, y)
    assert both.risk.dtype == jnp.float32
    for i in range(2):
        one = jax.tree.map(lambda term, i=i: term[i], both)
        oracle.assert_terms(one, z[i], y[i], "cross_entropy", rtol=1e-4)


def test_zero_one_under_jit(rng):
    votes, y = rng.integers(3, size=(4, 4, 9)), rng.integers(3, size=9)
    traced = jax.jit(lambda z, y: bvdjax.terms(z, y, loss="zero_one"))(votes, y)
    for name, value in vars(traced).items():
        assert value == pytest.approx(
            getattr(bvdjax.decompose(votes, y, "zero_one"), name), abs=1e-6
        )


@pytest.mark.parametrize("loss", [slow("squared_error"), "cross_entropy", slow("poisson")])
@pytest.mark.parametrize("dense", [False, True])
def test_gradients_match_finite_differences(rng, readout, loss, dense):
    hidden = np.maximum(readout.hidden, 0) / 4  # dead units tie all of their logits
    direction = rng.normal(size=hidden.shape).astype("f")

    def predictions(step):
        moved = Readout(hidden + step * direction, readout.kernel)
        return moved.subpredictors() if dense else moved

    def exact(step):
        z = Readout(hidden.astype(float) + step * direction.astype(float), readout.kernel)
        return oracle.per_example(z.subpredictors(), np.eye(5, 3), loss)["diversity"].mean()

    slope = jax.grad(jax.jit(lambda step: bvdjax.diversity(predictions(step), loss=loss)))(0.0)
    assert slope == pytest.approx((exact(1e-6) - exact(-1e-6)) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("classes", [3, slow(17), slow(20)])
def test_second_derivatives_where_logits_tie(classes):
    def diversity(step):  # two members, either side of a uniform combiner
        return bvdjax.diversity(jnp.stack([step, -step])[None, :, None], loss="cross_entropy")

    hessian = jax.jit(jax.hessian(diversity))(jnp.zeros(classes))
    np.testing.assert_allclose(hessian, np.eye(classes) / classes - 1 / classes**2, atol=1e-6)


def test_an_overflow_is_infinite_when_the_members_do_not_divide_evenly():
    z = np.zeros((2, 37, 1000), "f")
    z[0, 0, 0] = 100
    assert bvdjax.diversity(z, loss="poisson") == np.inf


def test_diversity_refuses_a_single_logit():
    with pytest.raises(ValueError, match=r"\(0, z\)"):
        bvdjax.diversity(np.arange(12.0).reshape(2, 2, 3, 1), loss="cross_entropy")


def test_a_traced_label_out_of_range_is_nan(readout):
    risk = jax.jit(lambda y: bvdjax.terms(readout, y, loss="cross_entropy").risk)
    assert np.isfinite(risk(np.array([0, 1, 2, 0, 1])))
    assert np.isnan(risk(np.array([1, 2, 3, 1, 2])))


def test_decompose_under_jit_points_to_terms(readout):
    with pytest.raises(ValueError, match=r"bvdjax\.terms"):
        jax.jit(lambda r: bvdjax.decompose(r, np.zeros(5, int), "cross_entropy"))(readout)


def test_the_gradient_never_holds_the_results_tensor():
    trials, examples, members, outputs = 4, 512, 512, 64
    shapes = Readout(
        jax.ShapeDtypeStruct((trials, examples, members), "f"),
        jax.ShapeDtypeStruct((trials, members, outputs), "f"),
    )
    gradient = jax.jit(jax.grad(lambda r: bvdjax.diversity(r, loss="cross_entropy")))
    scratch = gradient.lower(shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * trials * examples * members * outputs / 8
