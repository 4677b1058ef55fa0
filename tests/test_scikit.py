"""scikit-learn estimators, against their own predictions, the paper's sums and mlxtend."""

import io
import json
import os
import zipfile

import frameworks
import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special
from sklearn import datasets, ensemble, linear_model, metrics, neural_network, svm
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import bvdjax
from bvdjax.reading import scikit_models
from bvdjax.trials import scikit_fitting

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_iris, _species = datasets.load_iris(return_X_y=True)
_order = np.random.default_rng(0).permutation(150)
X, X_TEST = np.split(_iris[_order], [120])
LABELS, LABELS_TEST = np.split(_species[_order], [120])
NAMES = np.array(["setosa", "versicolor", "virginica"])
TEXT, TEXT_TEST = NAMES[LABELS], NAMES[LABELS_TEST]
Y, Y_TEST = X[:, 0] * X[:, 3] + LABELS, X_TEST[:, 0] * X_TEST[:, 3] + LABELS_TEST
DATA = X, Y, X_TEST, Y_TEST


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setattr(scikit_fitting, "WORTH_STARTING_WORKERS", np.inf)


def train(model, y=Y, loss="squared_error", x=X, **more):
    more = more if "grid" in more else {"trials": 4} | more
    return bvdjax.train(model, x, y, loss=loss, **more)


def assert_squared_terms(result, members, y):
    """Against the definitions, for members `[trial, member, example, output]` of paired trials."""
    members = np.reshape(members, (*np.shape(members)[:3], -1))
    own, y = members.mean(1), y.reshape(len(y), -1)
    risk = ((own - y) ** 2).sum(-1).mean()
    diversity = ((members - own[:, None]) ** 2).sum(-1).mean()
    variance = ((members[::2] - members[1::2]) ** 2).sum(-1).mean() / 2
    assert result.members == members.shape[1]
    np.testing.assert_allclose(
        [result.risk, result.diversity, result.variance, result.bias],
        [risk, diversity, variance, risk + diversity - variance],
        rtol=1e-8,
        atol=1e-12,
    )


def assert_cross_entropy_terms(result, trials, logits, y):
    """The model's own log loss, and the diversity of members `[trial, member, example, class]`."""
    own = np.array([model.predict_proba(X_TEST) for model in trials.variables])
    members = special.log_softmax(logits, axis=-1)
    diversity = (own[:, None] * (np.log(own)[:, None] - members)).sum(-1).mean()
    risk = np.mean([metrics.log_loss(y, p) for p in own])
    np.testing.assert_allclose([result.risk, result.diversity], [risk, diversity], rtol=1e-6)


def test_a_bag_is_its_estimators_on_their_own_features():
    bag = ensemble.BaggingRegressor(n_estimators=3, max_features=2)
    trials = train(bag)
    members = [
        [tree.predict(X_TEST[:, f]) for tree, f in zip(b.estimators_, b.estimators_features_)]
        for b in trials.variables
    ]
    assert_squared_terms(trials.decompose(X_TEST, Y_TEST), members, Y_TEST)
    features = [b.estimators_features_ for b in trials.variables]
    np.testing.assert_array_equal(features[0], features[3])
    assert not hasattr(bag, "estimators_") and bag.random_state is None


@pytest.mark.parametrize("kind", [ensemble.RandomForestClassifier, ensemble.BaggingClassifier])
def test_averaged_probabilities_with_text_labels_and_a_class_that_trials_lack(kind, monkeypatch):
    monkeypatch.setattr(scikit_models, "MOST_VALUES", 4 * 3 * 4 * 16)  # two ragged batches
    y, y_test = np.array(["rare", *TEXT[1:]]), np.array(["rare", *TEXT_TEST[1:]])
    classes = sorted(set(y))
    trials = train(kind(n_estimators=3, max_features=1.0), y)
    assert trials.classes == classes and sum("rare" in m.classes_ for m in trials.variables) == 2
    members = np.zeros((4, 3, 30, 4))
    for t, model in enumerate(trials.variables):
        for m, tree in enumerate(model.estimators_):
            columns = np.searchsorted(classes, model.classes_[tree.classes_.astype(int)])
            members[t, m][:, columns] = tree.predict_proba(X_TEST)
    assert_squared_terms(
        trials.decompose(X_TEST, y_test), members, 1.0 * (y_test[:, None] == classes)
    )
    np.testing.assert_allclose(trials.predict(X_TEST), members.mean(1))
    with pytest.raises(ValueError, match=r"no training row of the class 'rare'.*squared_error"):
        trials.decompose(X_TEST, y_test, loss="cross_entropy")


def test_boosting_stages_include_the_initial_model_and_may_stop_early():
    model = ensemble.GradientBoostingRegressor(
        n_estimators=30, n_iter_no_change=1, learning_rate=0.5, init=linear_model.Ridge()
    )
    trials = train(model)
    counts = [len(m.estimators_) for m in trials.variables]
    assert len(set(counts)) > 1
    members = np.zeros((4, max(counts), 30))
    for t, m in enumerate(trials.variables):
        members[t, : counts[t]] = [max(counts) * 0.5 * s.predict(X_TEST) for (s,) in m.estimators_]
        members[t] += m.init_.predict(X_TEST.astype(np.float32))
    assert_squared_terms(trials.decompose(X_TEST, Y_TEST), members, Y_TEST)


@pytest.mark.parametrize("y, y_test", [(LABELS, LABELS_TEST), (LABELS == 1, LABELS_TEST == 1)])
def test_boosted_classifiers_add_up_in_logits_only(y, y_test):
    model = ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5)
    trials, members = train(model, y, "cross_entropy"), []
    for t, fitted in enumerate(trials.variables):
        prior = np.log(np.bincount(y[trials.rows(t)]))
        stages = [np.tile(prior, (30, 1)), *np.log(list(fitted.staged_predict_proba(X_TEST)))]
        members.append(prior + 3 * np.diff(stages, axis=0))
    assert_cross_entropy_terms(trials.decompose(X_TEST, y_test), trials, members, y_test)
    own = [[m.predict_proba(X_TEST)] for m in trials.variables]
    brier = trials.decompose(X_TEST, y_test, loss="squared_error")
    assert_squared_terms(brier, own, np.eye(len(prior))[y_test * 1])


def test_adaboost_is_its_weighted_votes():
    trials = train(ensemble.AdaBoostClassifier(n_estimators=3), LABELS, "cross_entropy")
    # A stage scores 1 for its vote and -1/2 for the other classes; the sum is halved.
    members = [
        [
            3 * weight / m.estimator_weights_.sum() * 0.75 * np.eye(3)[stump.predict(X_TEST)]
            for stump, weight in zip(m.estimators_, m.estimator_weights_)
        ]
        for m in trials.variables
    ]
    assert_cross_entropy_terms(trials.decompose(X_TEST, LABELS_TEST), trials, members, LABELS_TEST)


def test_poisson_boosting_adds_up_in_log_rates():
    trials = train(ensemble.HistGradientBoostingRegressor("poisson", max_iter=3), loss="poisson")
    result = trials.decompose(X_TEST, Y_TEST)
    own = [metrics.mean_poisson_deviance(Y_TEST, m.predict(X_TEST)) / 2 for m in trials.variables]
    assert result.members == 3 and result.risk == pytest.approx(np.mean(own))
    assert trials.decompose(X_TEST, Y_TEST, loss="squared_error").members == 1


def test_an_mlp_in_a_pipeline_is_its_last_hidden_units():
    network = neural_network.MLPClassifier((5, 3), activation="tanh", max_iter=20)
    trials, members = train(make_pipeline(StandardScaler(), network), TEXT, "cross_entropy"), []
    for scaler, mlp in trials.variables:
        (w1, w2, w3), (b1, b2, b3) = mlp.coefs_, mlp.intercepts_
        hidden = np.tanh(np.tanh(scaler.transform(X_TEST) @ w1 + b1) @ w2 + b2)
        members.append([3 * np.outer(hidden[:, i], w3[i]) + b3 for i in range(3)])
    assert_cross_entropy_terms(trials.decompose(X_TEST, TEXT_TEST), trials, members, TEXT_TEST)
    assert trials.readout(X_TEST).hidden.shape == (4, 30, 3)
    assert trials.parameters == 25 + 18 + 12


class ClippedForest(ensemble.RandomForestRegressor):
    def predict(self, X):
        return np.minimum(super().predict(X), 10)


VOTERS = [("line", linear_model.Ridge()), ("tree", DecisionTreeRegressor())]


def test_a_committee_is_its_voters():
    trials = train(ensemble.VotingRegressor(VOTERS))
    members = [m.transform(X_TEST).T for m in trials.variables]
    assert_squared_terms(trials.decompose(X_TEST, Y_TEST), members, Y_TEST)


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsRegressor(),
        ClippedForest(3),
        ensemble.AdaBoostRegressor(n_estimators=3),
        ensemble.VotingRegressor(VOTERS, weights=[1, 2]),
        ensemble.StackingRegressor(VOTERS, cv=2),
        make_pipeline(StandardScaler(copy=False), linear_model.Ridge()),
    ],
)
def test_any_other_model_is_its_own_one_member(model):
    trials, x_test = train(model), X_TEST.copy()
    own = [[m.predict(X_TEST.copy())] for m in trials.variables]
    assert_squared_terms(trials.decompose(x_test, Y_TEST), own, Y_TEST)
    np.testing.assert_array_equal(x_test, X_TEST)


def test_cross_entropy_takes_exact_logits_where_probabilities_round_to_zero():
    trials = train(GaussianNB(), LABELS, "cross_entropy")
    far, wrong = 30 * X_TEST, np.zeros(30, int)
    assert trials.variables[0].predict_proba(far)[:, 0].max() == 0
    own = -np.mean([m.predict_log_proba(far)[:, 0] for m in trials.variables])
    assert trials.decompose(far, wrong).risk == pytest.approx(own)


def test_a_forest_is_refused_under_cross_entropy_with_advice_that_works():
    trials = train(ensemble.RandomForestClassifier(3), LABELS, "cross_entropy")
    with pytest.raises(ValueError, match=r"probability of 0.*loss='squared_error'"):
        trials.decompose(X_TEST, LABELS_TEST)
    assert trials.decompose(X_TEST, LABELS_TEST, loss="squared_error").members == 3


def test_zero_one_is_the_error_of_predict_even_on_a_label_never_seen():
    trials, y_test = train(svm.LinearSVC(), TEXT, "zero_one"), np.array(["new", *TEXT_TEST[1:]])
    errors = [1 - m.score(X_TEST, y_test) for m in trials.variables]
    assert trials.decompose(X_TEST, y_test).risk == pytest.approx(np.mean(errors))
    batches = [(X_TEST[:20], y_test[:20]), (X_TEST[20:], y_test[20:])]
    assert trials.decompose(batches).risk == pytest.approx(np.mean(errors))
    own = [
        1 - m.score(X[trials.rows(t)], TEXT[trials.rows(t)]) for t, m in enumerate(trials.variables)
    ]
    np.testing.assert_allclose(trials.train_loss, own)
    assert trials.training_scores(X)["train_error"] == pytest.approx(np.mean(own))


@pytest.mark.parametrize(
    "model, y, y_test, loss, theirs",
    [
        (DecisionTreeRegressor(random_state=0), Y, Y_TEST, "squared_error", "mse"),
        (
            DecisionTreeClassifier(max_depth=1, random_state=0),
            LABELS,
            LABELS_TEST,
            "zero_one",
            "0-1_loss",
        ),
    ],
)
def test_fitted_estimators_give_the_terms_of_mlxtend(model, y, y_test, loss, theirs):
    evaluate = frameworks.load("mlxtend.evaluate")
    expected = evaluate.bias_variance_decomp(clone(model), X, y, X_TEST, y_test, theirs, 7, 1)
    rng = np.random.RandomState(1)
    samples = [rng.choice(120, 120) for _ in range(7)]
    fitted = [clone(model).fit(X[rows], y[rows]) for rows in samples]
    result = bvdjax.decompose_model(model, fitted, X_TEST, y_test, loss)
    # Under the 0/1 loss their variance is the disagreement, and ours is its effect on the error.
    variance = result.disagreement if loss == "zero_one" else result.variance
    np.testing.assert_allclose([result.risk, result.bias, variance], expected)


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from(["halves", "bootstrap"]), st.booleans())
def test_each_trial_is_a_plain_fit_on_its_rows_and_weights(seed, sampling, binary):
    weights = np.random.default_rng(seed).integers(0, 2 if binary else 4, 120)
    model = make_pipeline(linear_model.Ridge())
    y = np.where(weights > 0, Y, np.nan) + 1e6
    trials = train(model, y, seed=seed, sampling=sampling, weights=weights)
    for t, rows in enumerate(bvdjax.subsets(120, 4, sampling=sampling, seed=seed)):
        plain = linear_model.Ridge().fit(X[rows], Y[rows] + 1e6, weights[rows])
        np.testing.assert_allclose(trials.predict(X_TEST)[t, :, 0], plain.predict(X_TEST), 1e-12)
        errors = (plain.predict(X[rows]) - Y[rows] - 1e6) ** 2
        assert trials.train_loss[t] == pytest.approx(np.average(errors, weights=weights[rows]))


def test_corruption_is_the_same_under_every_loss():
    options = {"corruption": 0.25, "subsample": 1, "trials": 1}
    x = np.arange(120)[:, None]
    fitted = [
        train(DecisionTreeClassifier(), TEXT, loss, x, **options).variables[0].predict(x)
        for loss in ("squared_error", "zero_one")
    ]
    assert (fitted[0] != TEXT).sum() == 30 and (fitted[0] == fitted[1]).all()


def test_random_states_follow_the_seed_and_the_grid():
    def states(model, **options):
        return [m.random_state for m in train(model, **options).variables]

    tree = DecisionTreeRegressor(max_features=1)
    assert len(set(states(tree))) == 1 and states(tree) == states(tree) != states(tree, seed=1)
    assert len(set(states(tree, share=()))) == 4
    assert states(DecisionTreeRegressor(random_state=7)) == [7] * 4
    trials = train(tree, grid={"data": 2, "init": 2})
    z = np.array([m.predict(X_TEST) for m in trials.variables]).reshape(2, 2, 30, 1)
    expected = bvdjax.split_by_source(z, Y_TEST, loss="squared_error", sources=["data", "init"])
    assert repr(trials.split_by_source(X_TEST, Y_TEST)) == repr(expected)
    result = trials.decompose(X_TEST, Y_TEST, ensemble="init")
    assert result.between == pytest.approx(z.var(1).mean())


def table(x, labels):
    frame = pd.DataFrame({"length": x[:, 0], "width": x[:, 3], "name": NAMES[labels]})
    return frame.assign(width=frame.width.where(frame.length < 7))


def table_model(function=lambda x: x**2):
    columns = make_column_transformer(
        (OneHotEncoder(), ["name"]), (FunctionTransformer(function), ["length", "width"])
    )
    return make_pipeline(columns, ensemble.RandomForestRegressor(3))


@pytest.mark.slow
def test_workers_give_the_same_trials_and_their_warnings_once(monkeypatch):
    network = neural_network.MLPRegressor(hidden_layer_sizes=(2,), max_iter=2)
    search = GridSearchCV(network, {"alpha": [0, 1]}, cv=KFold(2, shuffle=True))
    model = make_pipeline(FunctionTransformer(lambda x: x / 2), search)
    alone = train(model)
    monkeypatch.setattr(scikit_fitting, "MANY_ROWS", 0)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    with pytest.warns(ConvergenceWarning, match="In 4 of 4 trials") as caught:
        shared = train(model)
    assert len(caught) == 1
    for a, b in zip(alone.variables, shared.variables):
        assert a[-1].best_score_ == pytest.approx(b[-1].best_score_)
    np.testing.assert_allclose(shared.predict(X_TEST), alone.predict(X_TEST))


def test_sparse_matrices_and_raw_texts():
    trials = train(ensemble.ExtraTreesRegressor(3), x=sparse.coo_matrix(X))
    members = [[tree.predict(X_TEST) for tree in m.estimators_] for m in trials.variables]
    assert_squared_terms(trials.decompose(sparse.csc_array(X_TEST), Y_TEST), members, Y_TEST)
    texts = [f"a {name} flower" for name in TEXT]
    model = make_pipeline(CountVectorizer(), MultinomialNB())
    assert train(model, TEXT, "zero_one", texts).decompose(texts, TEXT).risk == 0


@pytest.mark.parametrize(
    "model, y, options, message",
    [
        (svm.SVR(), Y, {"epochs": 3}, "epochs= has no effect|epochs has no effect"),
        (svm.SVR(), Y, {"validation": (X, Y)}, "validation= has no effect"),
        (svm.SVR(), Y, {"loss": "cross_entropy"}, "is a regressor"),
        (svm.SVR(), Y, {"loss": bvdjax.Bregman(sum)}, "needs one of these"),
        (svm.SVR(), Y[:5], {}, "x has 120 rows"),
        (svm.SVR(C=-1), Y, {}, "'C' parameter"),
        (svm.SVR(kernel="precomputed"), Y, {}, "precomputed"),
        (svm.SVR(), Y, {"grid": {"init": 2}}, "no random_state"),
        (svm.SVR(), Y, {"grid": {"order": 2}}, "in place of 'order'"),
        (svm.SVR, Y, {}, "Pass an instance"),
        (svm.SVC(), TEXT, {}, "no predict_proba.*zero_one"),
        (GaussianNB(), Y, {}, "all whole numbers"),
        (GaussianNB(), [None, *TEXT[1:]], {}, "gaps"),
        (GaussianNB(), TEXT, {"label_noise": 1}, "corruption="),
        (StandardScaler(), Y, {}, "predicts no target"),
        (KNeighborsRegressor(), Y, {"weights": Y}, "takes no sample_weight"),
    ],
)
def test_refusals(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        train(model, y, **options)


def test_labels_of_another_kind_are_refused():
    with pytest.raises(ValueError, match="Label both alike"):
        train(GaussianNB(), TEXT).decompose(X_TEST, LABELS_TEST)


def test_saved_trials_need_and_check_the_users_functions(tmp_path):
    x, x_test, path = table(X, LABELS), table(X_TEST, LABELS_TEST), tmp_path / "trials.npz"
    trials = train(table_model(), x=x)
    trials.save(path)
    loaded = bvdjax.load_trials(path, table_model())
    own = [m.predict(x_test) for m in trials.variables]
    np.testing.assert_allclose(loaded.predict(x_test.iloc[:, ::-1])[..., 0], own)
    assert loaded.decompose(x_test, Y_TEST).members == 3
    with pytest.raises(ValueError, match="Pass the estimator that was trained"):
        bvdjax.load_trials(path)
    with pytest.raises(ValueError, match="not the one that was trained"):
        bvdjax.load_trials(path, table_model(lambda x: x))


@pytest.mark.parametrize("foreign", [os.getcwd, np.load, datasets.load_iris, ClippedForest()])
def test_a_file_that_names_other_code_is_not_loaded(foreign, tmp_path):
    path = tmp_path / "trials.npz"
    trials = train(linear_model.Ridge(), trials=2)
    trials.save(path)
    with np.load(path) as file:
        arrays = dict(file)
    assert zipfile.is_zipfile(io.BytesIO(arrays["estimators/0"].tobytes()))
    trials.variables[0].extra = foreign
    arrays["estimators/0"] = np.frombuffer(skops.io.dumps(trials.variables[0]), np.uint8)
    description = json.loads(arrays["description"].item())
    description["layouts"]["estimators/0"][1] = arrays["estimators/0"].shape
    np.savez(path, **arrays | {"description": json.dumps(description)})
    with pytest.raises(ValueError, match="neither scikit-learn's nor a part of model="):
        bvdjax.load_trials(path, linear_model.Ridge())


def sweep(model, out, data=DATA, loss="squared_error", **more):
    return bvdjax.sweep(
        model=model, out=out, data=data, loss=loss, trials=4, progress=False, **more
    )


def test_a_sweep_varies_parameters_and_keeps_its_models(tmp_path):
    model, data = ensemble.RandomForestClassifier(3), (X, TEXT, X_TEST, TEXT_TEST)
    sweep(model, tmp_path, data, over={"max_depth": [1]})
    events = []
    run = sweep(model, tmp_path, data, over={"max_depth": [1, None]}, callback=events.append)
    assert {event["max_depth"] for event in events} == {"None"}
    trials = train(clone(model).set_params(max_depth=1), TEXT)
    row = run.to_pandas().iloc[0]
    assert row.diversity == pytest.approx(trials.decompose(X_TEST, TEXT_TEST).diversity)
    errors = [1 - m.score(X_TEST, TEXT_TEST) for m in trials.variables]
    assert row.test_error == pytest.approx(np.mean(errors)) and row.parameters == 6
    again = bvdjax.load_run(tmp_path).evaluate(X_TEST, TEXT_TEST)
    np.testing.assert_allclose(again.risk, run.to_pandas().risk)
    with pytest.raises(ValueError, match=r"different run.*n_estimators"):
        sweep(ensemble.RandomForestClassifier(4), tmp_path, data, over={"max_depth": [2]})
    with pytest.raises(ValueError, match="data is not the same"):
        sweep(model, tmp_path, (X, TEXT[::-1], X_TEST, TEXT_TEST), over={"max_depth": [1]})


@pytest.mark.slow
def test_a_sweep_recognises_functions_by_what_they_do(tmp_path):
    data = table(X, LABELS), pd.Series(Y), table(X_TEST, LABELS_TEST), Y_TEST
    over = {"randomforestregressor__max_depth": [3]}
    first = sweep(table_model(), tmp_path, data, over=over)
    same = sweep(table_model(lambda values: values * values), tmp_path, data, over=over)
    pd.testing.assert_frame_equal(first.to_pandas(), same.to_pandas())
    assert first.to_pandas().risk[0] == pytest.approx(same.evaluate(*data[2:]).risk[0])
    with pytest.raises(ValueError, match=r"different run.*predictions"):
        sweep(table_model(lambda x: np.cos(3 * x)), tmp_path, data, over=over)


def test_an_interrupted_point_keeps_its_finished_trials(tmp_path):
    def interrupt(event):
        if event["share"] == 0.5:
            raise KeyboardInterrupt

    model, over = ensemble.GradientBoostingRegressor(n_estimators=3), {"learning_rate": [0.3]}
    with pytest.raises(KeyboardInterrupt):
        sweep(model, tmp_path, over=over, callback=interrupt)
    events = []
    run = sweep(model, tmp_path, over=over, callback=events.append)
    assert [event["share"] for event in events if event["event"] == "progress"] == [0.75, 1]
    unbroken = train(clone(model).set_params(learning_rate=0.3))
    np.testing.assert_array_equal(run.trials().predict(X_TEST), unbroken.predict(X_TEST))
    np.testing.assert_array_equal(run.trials().train_loss, unbroken.train_loss)


class Interpolator(RegressorMixin, BaseEstimator):
    """It keeps a closure, which only a pickle could store."""

    def __init__(self, column=0):
        self.column = column

    def fit(self, x, y):
        order = x[:, self.column].argsort()
        self.curve_ = lambda at: np.interp(at, x[order, self.column], y[order])
        return self

    def predict(self, x):
        return self.curve_(x[:, self.column])


def test_an_estimator_that_cannot_be_stored_keeps_its_results(tmp_path):
    trials = train(Interpolator())
    with pytest.raises(ValueError, match="cannot be stored without a pickle"):
        trials.save(tmp_path / "trials.npz")
    with pytest.warns(UserWarning, match="cannot be stored without a pickle"):
        run = sweep(Interpolator(), tmp_path, over={"column": [0]})
    assert run.to_pandas().risk[0] == pytest.approx(trials.decompose(X_TEST, Y_TEST).risk)


def test_a_zero_one_sweep_measures_again_from_its_kept_models(tmp_path):
    def measure(trials, data):
        return {"vectors": len(trials.variables[0].support_)}

    options = {"data": (X, TEXT, X_TEST, TEXT_TEST), "loss": "zero_one", "over": {"C": [1]}}
    sweep(svm.SVC(), tmp_path, **options)
    row = sweep(svm.SVC(), tmp_path, measure=measure, **options).to_pandas().iloc[0]
    rows = bvdjax.subsets(120)[0]
    assert row.vectors == len(svm.SVC().fit(X[rows], TEXT[rows]).support_)
    assert row.risk == row.test_error


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {
            "model": lambda width: neural_network.MLPClassifier((width,), max_iter=20),
            "widths": [2, 8],
        },
        {"model": svm.SVC(), "over": {"C": [0.1, 1]}, "loss": "zero_one"},
        {
            "model": DecisionTreeClassifier(),
            "over": {"max_depth": [2, None]},
            "loss": "squared_error",
        },
    ],
)
def test_sweeps_of_a_named_dataset_reach_their_figures(options, tmp_path):
    run, data = (
        bvdjax.sweep("digits", trials=4, out=tmp_path, **options),
        bvdjax.load_dataset("digits"),
    )
    assert all(path.stat().st_size for path in bvdjax.plots.save_figures(run) or [None])
    again = run.evaluate(data.x_test, data.y_test)
    np.testing.assert_allclose(again.test_error, run.to_pandas().test_error)


def test_a_sweep_does_not_choose_cross_entropy_for_a_forest(tmp_path):
    with pytest.raises(ValueError, match="loss='squared_error'"):
        bvdjax.sweep(
            "digits", model=DecisionTreeClassifier(), over={"max_depth": [1]}, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "library, name", [("xgboost", "XGBClassifier"), ("lightgbm", "LGBMClassifier")]
)
def test_other_libraries_estimators(library, name, tmp_path):
    model = getattr(frameworks.load(library), name)(n_estimators=3)
    trials = train(model, LABELS, "cross_entropy")
    trials.save(tmp_path / "trials.npz")
    result = bvdjax.load_trials(tmp_path / "trials.npz", model).decompose(X_TEST, LABELS_TEST)
    own = [metrics.log_loss(LABELS_TEST, m.predict_proba(X_TEST)) for m in trials.variables]
    assert result.risk == pytest.approx(np.mean(own), rel=1e-5)
