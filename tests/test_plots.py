"""The plots show the numbers that they are given, and tell apart what is different."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose, assert_array_equal

import bvdjax
from bvdjax import plots
from bvdjax.plots import style

ROOT = Path(__file__).parents[1]
VIEWS = plots.bias_variance, plots.bias_variance_diversity, plots.residual, plots.error
TERMS = {"bias_variance", "bias_variance_diversity", "residual"}


def grid(**axes):
    """A table with a row for each combination, whose terms obey both identities."""
    table = pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))
    a, b, c, d = np.random.default_rng(len(table)).uniform(0.1, 1, (4, len(table)))
    terms = {"risk": a + b, "ensemble_bias": a, "ensemble_variance": b, "bias": a + 9 * c}
    terms |= {"variance": b + d, "diversity": 9 * c + d, "residual": a - d}
    return table.assign(trials=4, test_error=a / 2, train_error=a / 9, risk_se=0.05, **terms)


@dataclasses.dataclass
class MadeUpRun:
    """What the plots ask of a run, for grids that would take long to train."""

    axes: list
    tables: dict
    name: str = "made_up"
    recipe: dict = dataclasses.field(default_factory=lambda: {"loss": "cross_entropy"})
    directory: Path | None = None

    def to_pandas(self, table="results"):
        return self.tables[table].copy()


def run_of(record=(), **axes):
    history = {"history": grid(**axes, epoch=record)} if record else {}
    return MadeUpRun(list(axes), {"results": grid(**axes), **history})


def stored(name):
    return bvdjax.load_run(ROOT / "figures/paper" / name)


def new_axes():
    return plots.panels()[1][0]


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def look(line):
    return to_hex(line.get_color()), line.get_linestyle(), line.get_marker()


def ticks(labels):
    return [label.get_text() for label in labels]


@pytest.fixture
def ax():
    return new_axes()


@pytest.fixture
def saved(monkeypatch):
    """The figures that would be written, by name. Rendering them all would take long."""
    figures = {}
    monkeypatch.setattr(style, "save", lambda figure, path: figures.update({path: figure}) or [])
    return figures


def test_the_networks_terms_and_the_units_differ_in_name_and_colour():
    run = stored("digits")
    table = run.to_pandas()
    network, units = (view(run, new_axes()) for view in VIEWS[:2])
    for term in "bias", "variance":
        whole, parts = lines(network)[f"network's {term}"], lines(units)[f"units' {term}"]
        assert_array_equal(whole.get_xydata(), table[["width", f"ensemble_{term}"]])
        assert_array_equal(parts.get_xydata(), table[["width", term]])
    assert len({look(line)[0] for line in [*network.lines, *units.lines]}) == 6
    assert network.get_title() == "The network: risk = bias + variance\ndigits"
    assert (network.get_ylabel(), units.get_yscale()) == ("cross-entropy", "log")


def test_a_band_is_one_standard_error(ax):
    table = pd.DataFrame({"n": [2, 1], "gap": [0.1, 3], "gap_se": [0.5, 1]})
    corners = plots.curve(table, "gap", ax).collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(corners, axis=0), [[1, 2], [1, 4], [2, -0.4], [2, 0.6]])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("together", [True, False])
def test_runs_on_one_axes_are_told_apart(view, together, ax):
    tables = {name: grid(width=[2, 8]).assign(residual=-1) for name in "abc"}
    if together:
        view(tables, ax)
    else:
        for name, table in tables.items():
            view(table, ax, label=name)
    assert len({look(line) for line in ax.lines}) == len(ax.lines) >= 6
    assert set("abc") < set(legend(ax))


def test_runs_of_one_name_are_named_by_folder_or_setting_or_number():
    def names(*changes):
        runs = [dataclasses.replace(run_of(width=[2, 8]), **change) for change in changes]
        return legend(plots.curve(runs, "risk", new_axes()))

    assert names({"directory": Path("x/a")}, {"directory": Path("x/b")}) == ["a", "b"]
    assert names({"recipe": {"seed": 0}}, {"recipe": {"seed": 1}}) == ["seed = 0", "seed = 1"]
    assert names({}, {}) == ["made_up 1", "made_up 2"]


def test_a_cleared_axes_starts_afresh(ax):
    plots.error(grid(width=[2, 8]), ax, label="old").clear()
    assert legend(plots.error(grid(depth=[1, 2]), ax)) == ["test error", "training error"]


@settings(max_examples=12)
@given(st.permutations(range(12)), st.booleans(), st.sampled_from(["width", "parameters", "rows"]))
def test_a_grid_gives_lines_by_its_other_axis_in_any_row_order(order, as_run, x):
    table = grid(width=[2, 8, 32], subsample=[0.1, 0.2, 0.4, 0.8]).iloc[order]
    table = table.assign(parameters=75 * table.width, rows=1000 * table.subsample)
    data = MadeUpRun(["width", "subsample"], {"results": table}) if as_run else table
    other = "width" if x == "rows" else "subsample"
    drawn = lines(plots.curve(data, "risk", new_axes(), x=x))
    assert len(drawn) == table[other].nunique()
    for value, rows in table.sort_values(x).groupby(other):
        assert_array_equal(drawn[f"{other} = {value}: risk"].get_xydata(), rows[[x, "risk"]])


def test_joined_tables_are_not_joined_into_one_line(ax):
    mlp, cnn = grid(width=[2, 8]).assign(model="mlp"), grid(width=[3, 9]).assign(model="cnn")
    assert legend(plots.curve(pd.concat([mlp, cnn]), "risk", ax)) == ["model = mlp", "model = cnn"]


def test_a_third_axis_is_selected_or_refused(ax):
    table = grid(width=[2, 8], decay=[0, 0.1], act=["relu", "tanh"])
    with pytest.raises(ValueError, match=r"act is relu, tanh\. .*act='relu'"):
        plots.error(table, ax)
    plots.curve(table, "risk", ax, act="tanh", decay=0.1)
    assert_array_equal(ax.lines[0].get_ydata(), table.risk[[3, 7]])
    assert ax.get_title() == "Risk\nact = tanh, decay = 0.1"
    assert len(plots.curve(table, "risk", new_axes(), by=["decay", "act"]).lines) == 4


@pytest.mark.parametrize(
    ("values", "scale", "labels"),
    [
        ([0, 1e-4, 1e-2], "symlog", ["0", "0.0001", "0.01"]),
        ([0, 0.2, 0.5], "linear", ["0", "0.2", "0.5"]),
        ([-1, 1, 100], "linear", ["-1", "100"]),
        ([0], "linear", ["0"]),
        ([1, 10, 100], "log", ["1", "10", "100"]),
        (["sgd", "adam"], "linear", ["sgd", "adam"]),
        ([False, True], "linear", ["False", "True"]),
        ([16, None, 2], "linear", ["2", "16", "None"]),
        ([(8,), (8, 8)], "linear", ["(8,)", "(8, 8)"]),
    ],
)
def test_every_point_of_any_axis_is_in_view(values, scale, labels, ax):
    plots.residual(grid(setting=values), ax)
    assert (ax.get_xscale(), ticks(ax.get_xticklabels())) == (scale, labels)
    (left, right), x = ax.get_xlim(), lines(ax)["risk"].get_xdata()
    assert len(set(x)) == len(values)
    assert left < min(x) <= max(x) < right


def test_names_keep_their_places_across_calls(ax):
    plots.curve(grid(act=["relu", "tanh"]), "risk", ax)
    plots.curve(pd.DataFrame({"act": ["gelu", "relu"], "risk": [7, 5]}), "risk", ax)
    assert ticks(ax.get_xticklabels()) == ["relu", "tanh", "gelu"]
    assert ax.lines[1].get_xydata().tolist() == [[0, 5], [2, 7]]


def test_the_residual_shows_its_size_and_sign_and_users_text_stays_text(ax):
    table = grid(width=[2, 8, 32]).assign(residual=[1.0, -2.0, -3.0], diverged=[0, 2, 0])
    name = r"cost_$ 5% \frac $x"
    run = MadeUpRun(["width"], {"results": table}, name)
    assert plots.residual(run, ax) is ax
    assert_array_equal(lines(ax)["|residual|"].get_ydata(), [1, 2, 3])
    assert_array_equal(lines(ax)["residual > 0"].get_xdata(), [2])
    assert_allclose(lines(ax)["sign change"].get_xdata(), 4)
    assert_array_equal(lines(ax)["2 trials diverged"].get_xdata(), [8])
    assert ax.get_title().endswith(name.replace("$", r"\$"))

    figure, (left, right) = plots.panels(1, 2)
    odd = grid(**{name: [name, "b"], name + "2": [name, "c"]}).rename(columns={"risk": name + "3"})
    plots.curve(odd, name + "3", left, label=name)
    plots.heat_map(odd, name + "3", right, label=name)
    plots.caption(figure, run, odd)
    figure.draw_without_rendering()  # fails on text that is read as mathematics


def test_two_calls_share_one_twin_axis(ax):
    for name in "california_housing", "california_housing_low":
        plots.residual(stored(name), ax, twin=True)
    _, twin = ax.figure.axes
    assert list(lines(twin)) == ["california_housing: risk", "california_housing_low: risk"]


def test_negative_effects_are_not_hidden_by_a_logarithm(ax):
    plots.bias_variance_diversity(grid(width=[2, 8]).assign(variance=[-0.1, 0.2]), ax)
    assert ax.get_ylim()[0] < -0.1


def test_the_history_shows_epoch_zero_and_ignores_rounding_error(ax):
    run = run_of(width=[2, 8], record=[0, 1, 10, 1000])
    table = run.tables["history"]
    table.loc[table.epoch == 0, "variance"] = 1e-17
    plots.history(run, ax)
    assert_array_equal(lines(ax)["risk"].get_ydata(), table.risk[table.width == 8])
    assert (ax.get_xscale(), ax.get_yscale()) == ("symlog", "log")
    assert -1 < ax.get_xlim()[0] < 0
    assert 0.01 < ax.get_ylim()[0] < table.risk.min()
    assert plots.curve(run, "variance", new_axes(), x="epoch", log=True).get_ylim()[0] > 0.01
    assert plots.history(run, new_axes(), width=2).get_title().endswith("made_up, width = 2")
    assert legend(plots.error(run, new_axes(), x="epoch"))[:2] == ["width = 2", "width = 8"]


def test_a_heat_map_puts_each_value_in_its_cell(ax):
    table = grid(width=[32, 2, 8], decay=[0.1, 0]).drop(index=3)
    cells = plots.heat_map(table, ax=ax).collections[0].get_array().filled(np.nan)
    assert_array_equal(cells, table.pivot(index="decay", columns="width", values="test_error"))
    assert ticks(ax.get_xticklabels()) == ["2", "8", "32"]
    assert (ticks(ax.get_yticklabels()), ax.get_ylabel()) == (["0", "0.1"], "decay")


def test_a_heat_map_of_the_history_and_of_several_runs(ax):
    run = run_of(width=[2, 8], record=[0, 5, 50])
    cells = plots.heat_map(run, "risk", ax, y="epoch").collections[0].get_array()
    assert_array_equal(cells, run.to_pandas("history").risk.to_numpy().reshape(2, 3).T)
    stacked = plots.heat_map([stored("digits"), stored("mnist_clean_low")], ax=new_axes())
    assert ticks(stacked.get_yticklabels()) == ["digits", "mnist_clean_low"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: plots.curve(t, "rsk"), "no values of 'rsk'. It has: width, "),
        (lambda t: plots.error(stored("california_housing")), "no values of 'test_error'"),
        (lambda t: plots.error(t.assign(parameters=np.nan), x="parameters"), "of 'parameters'"),
        (lambda t: plots.error(t, by="depth"), "no values of 'depth'"),
        (lambda t: plots.error(t, widht=2), "Did you mean 'width'"),
        (lambda t: plots.error(t, width=3), "no width 3. Choose from: 2, 8"),
        (lambda t: plots.error(pd.concat([t, t])), "several rows for one width"),
        (lambda t: plots.error(t[:0]), "no rows"),
        (lambda t: plots.error([]), "nothing to draw"),
        (lambda t: plots.error("runs/digits"), "load_run"),
        (lambda t: plots.error([t, t], label="a"), "one for each"),
        (lambda t: plots.error([t, grid(depth=[1, 2])]), "no axis that all"),
        (lambda t: plots.curve(t.assign(note="a"), "note", new_axes()), "not hold numbers"),
        (lambda t: plots.heat_map(t), "needs two axes"),
        (lambda t: plots.save_figures(t), "directory="),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(grid(width=[2, 8]))


def changed(run, **columns):
    return dataclasses.replace(run, tables={k: v.assign(**columns) for k, v in run.tables.items()})


@pytest.mark.parametrize(
    ("run", "names"),
    [
        (run_of(width=[4]), {*TERMS, "error"}),
        (run_of(), {*TERMS, "error"}),
        (changed(run_of(max_depth=[2, None]), bias=np.nan, variance=np.nan, risk_se=np.nan),
         {"bias_variance", "error"}),
        (changed(run_of(width=[2, 8]), risk=np.nan, test_error=np.nan), set()),
        (changed(run_of(width=[2, 8], decay=[0, 1]), test_error=np.nan), {*TERMS, "heat_map"}),
        (run_of(width=[2, 8], decay=[0, 1], act=["a", "b"], record=[0, 9]),
         {*TERMS, "error", "heat_map", "history", "history_error", "history_heat_map"}),
    ],
    ids=["one point", "no axes", "no members", "all diverged", "regression", "three axes"],
)  # fmt: skip
def test_save_figures_draws_what_the_data_allows(run, names, saved):
    plots.save_figures(run, "figures")
    assert {path.name for path in saved} == names


def test_every_point_of_three_axes_is_drawn_once(saved):
    table = grid(width=[2, 8], decay=[0, 1], act=["a", "b", "c"])
    plots.save_figures(table[["width", "decay", "act", "test_error"]], ".")
    drawn = [y for ax in saved[Path("error")].axes for line in ax.lines for y in line.get_ydata()]
    assert sorted(drawn) == sorted(table.test_error)


def test_a_comparison_leaves_each_runs_own_figures_alone(saved):
    plots.save_figures([stored("mnist_clean_low"), stored("mnist_corrupt_low")])
    figure = saved[
        ROOT.resolve() / "figures/paper/mnist_clean_low-vs-mnist_corrupt_low/bias_variance"
    ]
    assert [ax.get_title() for ax in figure.axes] == [
        "Risk",
        "Network's bias",
        "Network's variance",
    ]
    assert legend(figure.axes[0]) == ["mnist_clean_low", "mnist_corrupt_low"]
    assert figure.get_supxlabel().splitlines()[1] == (
        "mnist_corrupt_low: 5 trials; 1000 epochs; width 5, 10, 50, 100, 500; 2 CPU cores"
    )


def test_the_files_of_a_format_1_run(tmp_path):
    paths = plots.save_figures(bvdjax.load_run(ROOT / "tests/runs/format_1"), tmp_path)
    assert {path.stem for path in paths} == {*TERMS, "history"}
    assert {path.read_bytes()[:4] for path in paths} == {b"\x89PNG", b"%PDF"}
