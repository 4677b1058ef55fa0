import shutil

import pytest
from commands import ROOT

import bvdjax
from experiments import (
    batches,
    epoch_wise,
    model_wise,
    sample_wise,
    unimodal_variance,
    weight_decay,
)

STUDIES = [model_wise, epoch_wise, sample_wise, weight_decay, unimodal_variance]
TINY = ["--trials=4", "--widths=8", "--epochs=5"]


def name_of(study):
    return study.__name__.split(".")[1]


def stored(name):
    return bvdjax.load_run(ROOT / "figures/findings" / name).to_pandas()


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES, ids=name_of)
def test_each_study_runs_in_a_tiny_form(study, tmp_path, monkeypatch):
    for shares in "SHARES", "KEY_SHARES":
        monkeypatch.setattr(sample_wise, shares, {"digits": (0.5,), "mnist1d": (0.5,)})
    monkeypatch.setattr(weight_decay, "DECAYS", (0.003,))
    study.main([*TINY, f"--out={tmp_path}"])
    assert (tmp_path / f"{name_of(study)}.png").exists()
    second_seed = min(tmp_path.glob("*_seed_1*"))
    row = bvdjax.load_run(second_seed).to_pandas().iloc[0]
    assert 0 < row.centred_diversity != row.diversity


@pytest.mark.slow
def test_the_small_figure_5_runs_in_a_tiny_form(tmp_path, monkeypatch, rng):
    x, y = rng.random((10000, 4)), rng.integers(2, size=10000)
    x[:, 0] = y
    sweep = bvdjax.sweep

    def on_made_up_digits(recipe, data_dir, **options):
        data = bvdjax.Dataset(x, y, x[:30], y[:30], "cross_entropy", "mnist")
        return sweep(recipe, data=data, **options)

    monkeypatch.setattr(bvdjax, "sweep", on_made_up_digits)
    batches.main(["--trials=2", "--widths=8", "--epochs=200", f"--out={tmp_path}"])
    runs = [bvdjax.load_run(file.parent) for file in sorted(tmp_path.glob("*/run.json"))]
    assert [run.recipe["steps"] for run in runs] == [20, 1200]  # --epochs scales them


@pytest.mark.parametrize("study", [*STUDIES, batches], ids=name_of)
def test_each_study_redraws_from_stored_results_alone(study, tmp_path, monkeypatch):
    folder = "paper" if study is batches else "findings"
    out = shutil.copytree(ROOT / "figures" / folder, tmp_path / folder)
    drawn = []
    monkeypatch.setattr(bvdjax, "sweep", None)
    monkeypatch.setattr(bvdjax.plots, "save", lambda figure, path: drawn.append(figure) or [])
    study.main(["--redraw", f"--out={out}"])
    (figure,) = drawn
    assert all(ax.has_data() for ax in figure.axes)


@pytest.mark.parametrize("name", ["model_wise", "model_wise_seed_1"])
def test_the_stored_test_error_peaks_where_the_page_says(name):
    error = stored(name).set_index("width").test_error
    assert error[40] > error[16] > error[512]
