"""A sweep's points, columns and kept weights."""

import errno
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline

import bvdjax
from bvdjax.estimators.terms import TERMS
from bvdjax.sweeps import points, tables
from bvdjax.training import trainer
from bvdjax.trials import behaviour

TINY = {"widths": [4], "trials": 3, "epochs": 6, "warmup": 1, "record": [2], "progress": False}
SHARES = {"subsample": [0.25, 0.5]}
DIGITS = bvdjax.load_dataset("digits")
TEST = DIGITS.x_test, DIGITS.y_test


def numbers(run, table="results"):
    return run.to_pandas(table).drop(columns=["seconds", "device"], errors="ignore")


def outputs(trials, x):
    """The mean-field MLP in NumPy."""
    weights = trials.variables["params"]
    hidden = np.maximum(x.reshape(len(x), -1) @ weights["units"].astype(float), 0)
    return hidden @ weights["output"] / hidden.shape[-1]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return bvdjax.sweep("digits", over=SHARES, out=tmp_path_factory.mktemp("grid"), **TINY)


@pytest.fixture
def copy(grid, tmp_path):
    return shutil.copytree(grid.directory, tmp_path / "copy")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "run", lambda *_: pytest.fail("It trained again."))


def test_a_point_is_what_train_and_decompose_give(grid):
    settings = {
        "trials": 3,
        "epochs": 6,
        "warmup": 1,
        "batch_size": 600,
        "learning_rate": 0.15,
        "decay_every": 5,
    }
    settings |= {
        "subsample": 0.25,
        "sampling": "subsample",
        "corruption": 0.2,
        "loss": "cross_entropy",
    }
    net = bvdjax.MLP(width=4, outputs=10, parameterization="mean_field")
    trials = bvdjax.train(net, DIGITS.x_train, DIGITS.y_train, **settings)
    result = bvdjax.decompose(trials.readout(DIGITS.x_test), DIGITS.y_test, "cross_entropy")
    row = pd.read_csv(grid.directory / "results.csv").iloc[0]
    for name in set(TERMS) - {"noise", "disagreement"}:
        assert row[name] == pytest.approx(getattr(result, name), rel=1e-4)
        assert row[f"{name}_se"] == pytest.approx(getattr(result.standard_error, name), rel=1e-4)
    assert grid.axes == ["width", "subsample"]
    assert grid.recipe["subsample"] is None
    assert {"device", "jax", "flax", "optax"} <= set(grid.environments[0])
    files = {path.name for path in grid.directory.iterdir()}
    assert files == {".locks", "history.csv", "results.csv", "run.json", "weights"}


def test_errors_and_sizes_are_those_of_the_kept_weights(tmp_path):
    run = bvdjax.sweep("digits", corruption=0, **TINY)
    for table, trials in ("results", run.trials()), ("history", run.trials().at(2)):
        row, z = run.to_pandas(table).iloc[0], outputs(trials, DIGITS.x_train)
        own = [(z[t, trials.rows(t)], DIGITS.y_train[trials.rows(t)]) for t in range(3)]
        wrong = outputs(trials, DIGITS.x_test).argmax(2) != DIGITS.y_test
        assert row.test_error == pytest.approx(wrong.mean())
        assert row.train_error == pytest.approx(np.mean([z.argmax(1) != y for z, y in own]))
        assert (row.parameters, row.rows) == (64 * 4 + 4 * 10, 600)
    losses = [-log_softmax(z, 1)[np.arange(600), y] for z, y in own]
    assert row.train_loss == pytest.approx(np.mean(losses), rel=1e-5)
    shares = np.bincount(DIGITS.y_test) / 597
    assert run.to_pandas().constant_error[0] == pytest.approx(1 - shares.max())
    assert run.to_pandas().constant_risk[0] == pytest.approx(-shares @ np.log(shares))


def test_points_and_axes_are_added_to_a_folder(grid, tmp_path):
    alone = bvdjax.sweep("digits", out=tmp_path, **TINY)
    grown = bvdjax.sweep("digits", out=tmp_path, over=SHARES, **TINY)
    for table in "results", "history":
        pd.testing.assert_frame_equal(numbers(grown, table), numbers(grid, table))
    assert grown.to_pandas().seconds[1] == alone.to_pandas().seconds[0]  # it was not trained again
    assert len(grown.trials(subsample=0.5).rows(0)) == 600
    more = bvdjax.sweep("digits", out=tmp_path, subsample=0.125, **TINY)
    assert more.to_pandas().rows.tolist() == [150, 300, 600]


def test_other_settings_options_and_data_are_refused(copy):
    before = (copy / "run.json").read_text()
    with pytest.raises(ValueError, match="seed is 0 there and 1 here"):
        bvdjax.sweep("digits", out=copy, seed=1, over={"momentum": [0.5]}, **TINY)
    with pytest.raises(ValueError, match="groups is None there and 2 here"):
        bvdjax.sweep("digits", out=copy, groups=2, **TINY)
    other = bvdjax.Dataset(DIGITS.x_train + 1, DIGITS.y_train, *TEST, DIGITS.loss, "digits")
    with pytest.raises(ValueError, match="data is not the same"):
        bvdjax.sweep("digits", out=copy, data=other, **TINY)
    assert (copy / "run.json").read_text() == before


def test_a_loaded_run_answers_new_questions_without_training(grid, no_training):
    run, x, y = bvdjax.load_run(grid.directory), DIGITS.x_train[:50], DIGITS.y_train[:50]
    z = outputs(run.trials(width=4, subsample=0.5), x)
    table = run.evaluate(x, y, groups=1)
    assert table.subsample.tolist() == [0.25, 0.5]
    assert table.risk[1] == pytest.approx(-log_softmax(z, 2)[:, np.arange(50), y].mean(), rel=1e-5)
    assert table.variance[1] == pytest.approx(table.ensemble_variance[1])
    each = run.evaluate(x, y, loss="zero_one", per_example=True, at={"subsample": 0.5})
    np.testing.assert_allclose(each.risk, (z.argmax(2) != y).mean(0))
    with pytest.raises(ValueError, match="several values of subsample"):
        run.trials(width=4)
    with pytest.raises(ValueError, match=r"Choose from \[0.25, 0.5\]"):
        run.trials(subsample=0.3)


def test_measure_knows_its_point_and_is_computed_again(copy, no_training):
    def call(measure):
        return bvdjax.sweep("digits", out=copy, over=SHARES, measure=measure, **TINY)

    run = call(lambda trials, data, point: {"a": point["subsample"], "b": point.get("epoch", 0)})
    assert run.to_pandas().a.tolist() == [0.25, 0.5]
    assert run.to_pandas("history").b.tolist() == [2, 2]
    edited = call(lambda trials, data: {"a": len(trials.rows(0))}).to_pandas()
    assert edited.a.tolist() == [300, 600]
    assert "b" not in edited
    with pytest.raises(ValueError, match="column 'risk'"):
        call(lambda trials, data: {"risk": 0})


def test_a_column_of_your_own_survives_and_a_deleted_row_is_redone(grid, copy, no_training):
    table = pd.read_csv(copy / "results.csv").assign(remark=["007", None]).iloc[:1]
    table.to_csv(copy / "results.csv", index=False)
    run = bvdjax.sweep("digits", out=copy, over=SHARES, **TINY)
    pd.testing.assert_frame_equal(numbers(run).drop(columns="remark"), numbers(grid))
    assert [row["remark"] for row in tables.read_rows(copy / "results.csv")] == ["007", ""]


def test_options_callback_and_dropped_weights(tmp_path):
    events = []
    options = {"groups": 2, "per_member": True, "per_example": True, "callback": events.append}
    run = bvdjax.sweep("digits", out=tmp_path, keep_weights=False, **options, **TINY)
    row = run.to_pandas().iloc[0]
    assert len(run.to_pandas("members")) == 2
    assert run.to_pandas("members").variance.mean() == pytest.approx(row.variance)
    assert run.to_pandas("examples").risk.mean() == pytest.approx(row.risk)
    *progress, history, result = events
    assert {event["event"] for event in progress} == {"progress"}
    assert max(event["share"] for event in progress) == 1
    assert (history["event"], history["epoch"]) == ("history", 2)
    assert (result["event"], result["width"], result["risk"]) == ("results", 4, row.risk)
    with pytest.raises(ValueError, match="no weights for width 4"):
        run.trials()


class Net(nn.Module):
    width: int
    activation: object = nn.relu
    shift: float = 0.0

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(self.activation(nn.Dense(self.width)(x) + self.shift))


X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
OWN = {
    "data": (X, X[:, 0], X, X[:, 0]),
    "loss": "squared_error",
    "trials": 2,
    "epochs": 3,
    "progress": False,
}


def test_a_keyword_of_your_model_and_your_optimiser_are_axes(tmp_path):
    optimizers = {"slow": optax.sgd(0.01), "fast": optax.sgd(0.1)}
    over = {"activation": [nn.relu, nn.tanh], "optimizer": optimizers}
    run = bvdjax.sweep(model=Net, widths=[3], over=over, out=tmp_path, **OWN)
    alone = bvdjax.sweep(
        model=lambda width: Net(width, nn.tanh), widths=[3], optimizer=optimizers["fast"], **OWN
    )
    table = run.to_pandas().set_index(["activation", "optimizer"])
    assert table.risk.nunique() == 4
    assert table.risk["tanh", "fast"] == alone.to_pandas().risk[0]
    np.testing.assert_allclose(run.evaluate(X, X[:, 0]).risk, table.risk)

    loaded, point = bvdjax.load_run(tmp_path), {"activation": "tanh", "optimizer": "fast"}
    trials = loaded.trials(model=Net, activation=nn.tanh, optimizer="fast")
    np.testing.assert_array_equal(trials.predict(X), alone.trials().predict(X))
    with pytest.raises(ValueError, match="Pass it as model="):
        loaded.trials(**point)
    with pytest.raises(ValueError, match="not the one that was trained"):
        loaded.trials(model=Net(3, nn.relu), **point)


def test_changed_code_is_refused_whatever_the_libraries(tmp_path):
    def call(widths=(2,), shift=0.0, late=0.5, **more):
        rate = optax.piecewise_constant_schedule(0.01, {30: late})
        return bvdjax.sweep(
            model=lambda width: Net(width, shift=shift),
            optimizer=optax.adam(rate),
            widths=widths,
            out=tmp_path,
            **OWN | {"epochs": 40} | more,
        )

    first = call().to_pandas()
    head = tmp_path / "run.json"
    head.write_text(head.read_text().replace('"optax": "', '"optax": "0.0-'))
    assert call().to_pandas().equals(first)
    with pytest.raises(ValueError, match="different run: model is not"):
        call(shift=0.01, widths=[5])
    with pytest.raises(ValueError, match="different run: optimizer is not"):
        call(late=0.45)
    with pytest.raises(ValueError, match="your own code is"):
        call(augment=lambda key, x: x)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("augment", lambda size: lambda key, x: x * size),
        ("penalty", lambda size: lambda params, readout: size * (readout.hidden**2).mean()),
        ("frozen", lambda size: [f"Dense_{int(size > 1)}"]),
        ("loss", lambda size: bvdjax.Bregman(lambda z: size * z @ z)),
    ],
)
@pytest.mark.slow
def test_each_kind_of_code_is_recognised(name, code, tmp_path):
    def call(size):
        return bvdjax.sweep(model=Net, widths=[2], out=tmp_path, **OWN | {name: code(size)})

    assert call(1.0).to_pandas().equals(call(1.0).to_pandas())
    with pytest.raises(ValueError, match=r"different run: \w+ is not"):
        call(1.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"over": {"subsampel": [0.5]}}, "Did you mean 'subsample'"),
        ({"over": {"seed": 3}}, "Give it a list"),
        ({"over": {"seed": []}}, "no values"),
        ({"over": {"seed": [1]}, "seed": 2}, "also given a value"),
        ({"over": {"optimizer": [optax.sgd(1), optax.adam(1)]}}, "Name them"),
        ({"over": {"learning_rate": [1]}, "optimizer": optax.adam(1)}, "no effect"),
        ({"over": {"bias": [1]}, "model": lambda width, bias: Net(width)}, "name of a column"),
        ({"over": {"seed": [1]}, "model": lambda width, seed: Net(width)}, "both a setting"),
        ({"recipe": DIGITS}, "Pass your data as data="),
        ({"model": Net(3)}, "takes no width"),
        ({"model": lambda width, depth: Net(width)}, "cannot be called"),
    ],
)
def test_bad_axes_are_refused_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bvdjax.sweep(out=tmp_path / "run", **OWN | arguments)
    assert not (tmp_path / "run").exists()


def test_one_cell_never_stands_for_two_values(tmp_path):
    def call(over, out=tmp_path):
        return bvdjax.sweep("digits", out=out, over=over, **TINY)

    call({"subsample": {"small": 0.25}})
    with pytest.raises(ValueError, match=r"subsample is '0\.25' there and '0\.1' here"):
        call({"subsample": {"small": 0.1}})
    with pytest.raises(ValueError, match="cannot be told apart"):
        call({"subsample": [1, 1.0]})
    assert not points.is_at({"seed": "1700000000001"}, {"seed": 1700000000002})
    assert not points.is_at({"momentum": "0.99999"}, {"momentum": 0.999999})


def test_a_rate_that_was_found_is_not_one_that_was_given(tmp_path):
    def call(**more):
        data = 300 * X, X[:, 0], 300 * X, X[:, 0]
        return bvdjax.sweep(model=Net, widths=[3], out=tmp_path, **OWN | {"data": data} | more)

    run = call()
    assert run.recipe["learning_rate"] == run.trials().settings.learning_rate < 0.01
    with pytest.raises(ValueError, match=r"'found for the data' there and 0\.01 here"):
        call(learning_rate=0.01)  # the guess that the search began with
    grown = call(over={"learning_rate": [1e-9]}).to_pandas()
    assert grown.learning_rate.tolist() == ["1e-09", "None"]


def test_other_data_is_refused_under_another_loss_or_on_an_axis(tmp_path):
    small = {"widths": [2], "trials": 2, "epochs": 1, "learning_rate": 1e-3, "progress": False}
    counts = bvdjax.Dataset(X, np.arange(40) % 2, X, np.arange(40) % 2, "poisson")
    values = bvdjax.Dataset(X, X[:, 0], X, X[:, 0], "squared_error")
    bvdjax.sweep(data=values, out=tmp_path / "one", **small)
    with pytest.raises(ValueError, match="data is not the same"):
        bvdjax.sweep(data=counts, out=tmp_path / "one", **small | {"widths": [3]})

    def write(folder, power):
        (tmp_path / folder).mkdir(exist_ok=True)
        pd.DataFrame(X**power, columns=[*"uvy"]).to_csv(tmp_path / folder / "t.csv", index=False)
        return tmp_path / folder / "t.csv"

    over = {"dataset": [write("a", 1), write("b", 2)]}
    files = {"over": over, "target": "y", "out": tmp_path / "two"}
    run = bvdjax.sweep(**files, **small)
    alone = bvdjax.sweep(dataset=tmp_path / "a" / "t.csv", target="y", **small)
    assert run.to_pandas().risk[0] == alone.to_pandas().risk[0]
    write("a", 3)
    with pytest.raises(ValueError, match="data is not the same"):
        bvdjax.sweep(**files, **small)


def test_weights_without_their_head_are_not_taken_up(copy):
    for name in "run.json", "results.csv", "history.csv":
        (copy / name).unlink()
    with pytest.raises(ValueError, match=r"weights.*of its own"):
        bvdjax.sweep("digits", out=copy, over=SHARES, seed=1, **TINY)


def test_a_table_saved_by_excel_or_pandas_keeps_its_points(tmp_path):
    over = {"weight_decay": [10**-4.5], "steps": [None, 5]}
    first = bvdjax.sweep("digits", over=over, out=tmp_path, **TINY).to_pandas()
    text = pd.read_csv(tmp_path / "results.csv").to_csv(float_format="%.6G", index=False)
    saved = f"\ufeff{text},,,\n".replace("\n", "\r\n").encode()
    (tmp_path / "results.csv").write_bytes(saved)
    run = bvdjax.sweep("digits", over=over, out=tmp_path, unbiased=False, **TINY)
    assert (tmp_path / "results.csv").read_bytes() == saved
    np.testing.assert_allclose(run.evaluate(*TEST).risk, first.risk)
    (tmp_path / "results.csv").write_text(text.splitlines(keepends=True)[0])
    assert (
        bvdjax.sweep("digits", over=over, out=tmp_path, **TINY).to_pandas().risk.equals(first.risk)
    )


def test_a_loss_axis_is_evaluated_on_labels():
    over = {"loss": ["cross_entropy", "squared_error"]}
    run = bvdjax.sweep("digits", over=over, learning_rate=0.01, **TINY)
    np.testing.assert_allclose(run.evaluate(*TEST).risk, run.to_pandas().risk)
    votes = run.evaluate(*TEST, loss="zero_one")
    np.testing.assert_allclose(votes.risk, run.to_pandas().test_error)
    z = outputs(run.trials(loss="cross_entropy"), DIGITS.x_test).argmax(2)
    most = np.max([(z == label).mean(0) for label in range(10)], axis=0)
    assert votes.disagreement[0] == pytest.approx(1 - most.mean())


def test_a_new_test_set_is_matched_by_its_column_names(tmp_path):
    table = pd.DataFrame(X, columns=[*"abc"])
    data = table, table.a, table, table.a
    run = bvdjax.sweep(widths=[3], out=tmp_path, learning_rate=0.01, **OWN | {"data": data})
    again = bvdjax.load_run(tmp_path).evaluate(table[[*"cab"]], table.a)
    assert again.risk[0] == pytest.approx(run.to_pandas().risk[0])


def warm(steps):
    return optax.adam(optax.linear_schedule(0, 1e-3, steps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (lambda v: optax.adamw(1e-3, weight_decay=v), 1e-6, 2e-6),
        (lambda v: optax.chain(optax.add_decayed_weights(v), optax.adam(1e-3)), 1e-5, 2e-5),
        (lambda v: optax.adam(1e-3, b2=v), 0.999, 0.9999),
        (lambda v: optax.adam(1e-3, eps=v), 1e-8, 1e-7),
        (warm, 100, 110),
        (lambda v: optax.MultiSteps(optax.adam(1e-3), v), 32, 64),
        (lambda v: optax.chain(optax.clip_by_global_norm(v), optax.adam(1e-3)), 5.0, 10.0),
        (lambda v: optax.stateless(lambda g, _: {"w": g["w"] * np.tri(20, k=v)}), 0, 1),
    ],
)
def test_a_small_change_to_an_optimiser_shows(make, old, new):
    def probe(value):
        shapes = {"w": jax.ShapeDtypeStruct((20, 20), np.float32)}
        return behaviour.of_optimizer(optax.with_extra_args_support(make(value)), shapes, 10**5)

    then, now = probe(old), probe(new)
    assert not all(behaviour.same(then[aspect], now[aspect]) for aspect in then)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.contrib.schedule_free_sgd(0.1), optax.lamb(0.1)])
def test_an_optimisers_rounding_is_no_change(optimizer):
    def update(gradient, state, params, **_):
        return optimizer.update(gradient, state, jax.tree.map(lambda a: a * (1 + 2e-7), params))

    def init(params):
        return optimizer.init(jax.tree.map(lambda a: a * (1 + 2e-7), params))

    then, now = (
        behaviour.of_optimizer(optax.with_extra_args_support(one), {"w": jnp.ones((3, 3))}, 1000)
        for one in (optimizer, optax.GradientTransformationExtraArgs(init, update))
    )
    assert [aspect for aspect in then if not behaviour.same(then[aspect], now[aspect])] == []


def test_an_estimators_n_jobs_is_no_change(tmp_path):
    def call(**parameters):
        model = make_pipeline(RandomForestRegressor(2, **parameters))
        common = {name: OWN[name] for name in ("data", "loss", "trials", "progress")}
        return bvdjax.sweep(model=model, over={"seed": [0]}, out=tmp_path, **common).to_pandas()

    assert call().equals(call(n_jobs=1))
    with pytest.raises(ValueError, match="max_depth"):
        call(max_depth=1)


CELLS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False))


@given(st.one_of(CELLS, st.text("ab,\"' \n=/é", min_size=1), st.lists(st.integers(1, 99))))
def test_any_value_finds_its_row_again(tmp_path_factory, value):
    path, cells = tmp_path_factory.getbasetemp() / "cells.csv", {"a": points.cell(value)}
    tables.write_rows(path, [cells | {"risk": 1}], ["a"])
    assert points.is_at(tables.read_rows(path)[0], cells)
    assert not points.is_at(tables.read_rows(path)[0], {"a": "other"})
    assert "/" not in points.point_at(cells).name


def test_one_recipe_whatever_the_way_in(tmp_path):
    small = {"widths": [4], "trials": 2, "epochs": 2, "progress": False}
    by_name = bvdjax.sweep("digits", loss="squared_error", **small)
    by_recipe = bvdjax.sweep(bvdjax.preset("digits"), loss="squared_error", **small)
    on_an_axis = bvdjax.sweep(over={"loss": ["squared_error"]}, **small)
    assert by_name.recipe == by_recipe.recipe
    assert by_name.to_pandas().risk[0] == on_an_axis.to_pandas().risk[0]

    def model(width):
        return nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(width), nn.Dense(10)])

    own = bvdjax.sweep(dataset="digits", model=model, **small).recipe
    assert (own["corruption"], own["subsample"]) == (0.2, 0.5)
    assert bvdjax.preset("digits", dataset="mine.csv").corruption == 0
    assert bvdjax.preset("digits").replace(dataset="mine.csv").learning_rate is None
    given = bvdjax.preset("digits", corruption=0.2, learning_rate=0.15).replace(dataset="mine.csv")
    assert (given.corruption, given.learning_rate) == (0.2, 0.15)


def test_the_default_rate_suits_unscaled_targets_and_another_loss():
    x, y = load_diabetes(return_X_y=True)
    small = {"widths": [16], "trials": 2, "progress": False}
    run = bvdjax.sweep(data=(x[:300], y[:300], x[300:], y[300:]), loss="squared_error", **small)
    assert run.to_pandas().risk[0] < 0.7 * y[300:].var()
    run = bvdjax.sweep("digits", loss="squared_error", **small)
    assert run.to_pandas().risk[0] < 0.7  # a constant gets 0.9


def test_labels_from_one_are_refused():
    x, y = np.eye(6), np.arange(6) % 3 + 1
    with pytest.raises(ValueError, match="Number the classes from 0"):
        bvdjax.sweep(data=(x, y, x, y), loss="cross_entropy")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_full_disk_keeps_the_work_and_a_damaged_checkpoint_is_redone(grid, tmp_path, monkeypatch):
    def fsync(_):
        if any(tmp_path.glob("weights/.*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        with pytest.raises(ValueError, match=r"No space left.*is safe"):
            bvdjax.sweep("digits", out=tmp_path, over=SHARES, **TINY)
    first, second, _ = sorted(tmp_path.glob("checkpoints/*/trial-*"))
    first.write_bytes(first.read_bytes()[:500])
    second.write_bytes(pickle.dumps(Touch(tmp_path / "executed")))
    with pytest.warns(match=r"trial-[01]\.npz is damaged"):
        resumed = bvdjax.sweep("digits", out=tmp_path, over=SHARES, **TINY)
    assert not (tmp_path / "executed").exists()
    for table in "results", "history":
        pd.testing.assert_frame_equal(numbers(resumed, table), numbers(grid, table), rtol=1e-4)


def test_folders_that_cannot_take_the_run_fail_before_training(tmp_path, monkeypatch, no_training):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ValueError, match="Cannot write"):
        bvdjax.sweep("digits", out=tmp_path / "results.csv" / "run", **TINY)
    with pytest.raises(ValueError, match="of its own"):
        bvdjax.sweep("digits", out=tmp_path, **TINY)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(ValueError, match="The weights need"):
        bvdjax.sweep("digits", out=tmp_path / "run", **TINY)

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    with pytest.raises(ValueError, match="has no flock"):
        bvdjax.sweep("digits", out=tmp_path / "other", **TINY)
