import shutil

import numpy as np
import pytest
from commands import ROOT

import bvdjax
from benchmarks import estimators
from experiments import allocation, paper

TINY = ["--trials=3", "--widths=4", "--epochs=2"]


def test_allocation(tmp_path, monkeypatch, rng):
    x = rng.normal(size=(400, 13))
    housing = bvdjax.Dataset(x, x[:, 0], x[:30], x[:30, 0], "squared_error")
    sweep = bvdjax.sweep

    def on_made_up_housing(recipe, data_dir, **options):
        return sweep(recipe, data=housing, subsample=0.5, **options)

    monkeypatch.setattr(bvdjax, "sweep", on_made_up_housing)
    paper.main(["--figure=17", *TINY, f"--out={tmp_path}"])
    row = bvdjax.load_run(next(tmp_path.glob("allocation*"))).to_pandas().iloc[0]
    assert row["shuffled"] > row["variance"]
    for name in allocation.MATCHINGS:  # after two epochs the units have hardly moved
        assert row[f"optimal: {name}"] == pytest.approx(row["variance"])


def test_every_figure_redraws_from_stored_results_alone(tmp_path, monkeypatch):
    out = shutil.copytree(ROOT / "figures/paper", tmp_path / "paper")
    for name in bvdjax.PRESETS:  # any run will do to lay out a preset that is not stored
        if not (out / name).exists():
            shutil.copytree(out / "digits", out / name)
    drawn = {}
    monkeypatch.setattr(bvdjax, "sweep", None)
    monkeypatch.setattr(bvdjax.plots, "save", lambda f, path: drawn.update({path.name: f}) or [])
    for figure in [*range(1, 18), "both_cnns"]:
        paper.main([f"--figure={figure}", "--redraw", f"--out={out}"])
        assert all(ax.lines for ax in drawn[f"figure_{figure}"].axes)
    assert len({ax.get_ylim() for ax in drawn["figure_7"].axes}) == 1
    assert len(drawn["figure_14"].axes) == 4


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy", "poisson"])
def test_the_benchmarks_baseline_computes_the_same_terms(rng, loss):
    z, y = rng.normal(size=(3, 4, 6, 3)), rng.integers(3, size=(6, 3))
    y = y[:, 0] if loss == "cross_entropy" else y
    ours = bvdjax.decompose(z, y, loss)
    terms = ours.risk, ours.bias, ours.variance, ours.diversity
    np.testing.assert_allclose(estimators.dense(z, y, loss), terms)
