"""A loss of the user's own is one subclass, from loading a table to resuming a sweep."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import bvdjax
from bvdjax.estimators.losses import CrossEntropy, Loss, SquaredError


@dataclasses.dataclass(frozen=True)
class Scaled(Loss):
    name = "scaled"
    factor: float

    def error_from(self, y):
        return lambda z: self.factor * ((jnp.concatenate(z) - y) ** 2).sum(0)

    divergence_from = error_from

    def link(self, y, near):
        return y


class Renamed(CrossEntropy):
    name = "renamed"


class Halved(SquaredError):
    name = "halved"

    def error_from(self, y):
        whole = super().error_from(y)
        return lambda z: whole(z) / 2


RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"x": RNG.normal(size=40), "kind": list("abca") * 10, "y": RNG.normal(size=40)}
)
SETTINGS = {"trials": 2, "epochs": 2, "progress": False}
TERMS = ["risk", "bias", "variance", "diversity"]


def test_a_table_is_loaded_trained_on_and_decomposed():
    data = bvdjax.load_dataset(TABLE, target="y", loss=Scaled(3.0))
    net = bvdjax.MLP(width=4, outputs=data.outputs)
    trials = bvdjax.train(net, data.x_train, data.y_train, loss=data.loss, **SETTINGS)
    own, plain = (
        # Within pairs, only a loss that is known to be quadratic gets the exact correction.
        trials.decompose(data.x_test, data.y_test, loss=loss, pairs=False)
        for loss in (None, "squared_error")
    )
    assert own.loss == "scaled"
    for name in TERMS:
        assert getattr(own, name) == pytest.approx(3 * getattr(plain, name))


@pytest.mark.slow
@pytest.mark.parametrize("given", ["file", "dataset"])
def test_a_sweep_under_a_loss_for_labels_matches_the_built_in_one(tmp_path, given):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)

    def results(loss):
        options = {"widths": [4], "learning_rate": 0.1, **SETTINGS}
        if given == "file":
            return bvdjax.sweep(dataset=path, target="kind", loss=loss, **options).to_pandas()
        data = bvdjax.load_dataset(path, target="kind", loss=loss)
        return bvdjax.sweep(data=data, **options).to_pandas()

    columns = [*TERMS, "test_error", "constant_risk"]
    np.testing.assert_allclose(results(Renamed())[columns], results("cross_entropy")[columns], 1e-4)


@pytest.mark.slow
def test_a_stored_sweep_resumes_only_under_the_same_loss(tmp_path):
    data = bvdjax.load_dataset(TABLE, target="y")
    options = {"widths": [4], "out": tmp_path, **SETTINGS}
    first, again = (bvdjax.sweep(data=data, loss=Scaled(3.0), **options) for _ in range(2))
    pd.testing.assert_frame_equal(first.to_pandas(), again.to_pandas())
    assert first.to_pandas().constant_risk[0] == pytest.approx(3 * data.y_test.var())
    with pytest.raises(ValueError, match="potential"):
        bvdjax.sweep(data=data, loss=Scaled(2.0), **options)


def test_a_loss_for_labels_gets_an_output_for_each_class():
    assert bvdjax.load_dataset(TABLE, target="kind", loss=Renamed()).outputs == 3
    assert bvdjax.load_dataset("digits", loss=Renamed()).outputs == 10


def test_a_subclass_does_not_get_its_parents_shortcut_for_many_outputs(rng):
    readout = bvdjax.Readout(rng.normal(size=(2, 5, 8)), rng.normal(size=(2, 8, 32)))
    y = rng.normal(size=(5, 32))
    own, plain = (bvdjax.decompose(readout, y, loss) for loss in (Halved(), "squared_error"))
    assert own.diversity == pytest.approx(plain.diversity / 2)


def test_a_subclass_cannot_pass_for_a_built_in_loss():
    class Unnamed(SquaredError):
        pass

    with pytest.raises(ValueError, match="Unnamed needs a name of its own"):
        bvdjax.load_dataset(TABLE, target="y", loss=Unnamed())
