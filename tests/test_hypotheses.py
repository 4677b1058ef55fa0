"""The studies of the paper's hypotheses: tiny forms of each, and their stored results."""

import importlib
import shutil

import frameworks
import jax
import numpy as np
import pandas as pd
import pytest
from commands import ROOT

import bvdjax
from experiments import conventions, fixed_parameters, hypotheses, lazy, pretrained

STUDIES = [
    *("dropout", "earlier_layers", "fixed_parameters", "initialisation", "lazy", "lazy_sources"),
    *("optimisers", "penalty", "pretrained", "transformer"),
]


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Run a study at one width and seed, with its constants replaced, and read its table."""
    monkeypatch.setitem(hypotheses.SEEDS, "seed", [0])

    def run(name, flags=("--trials=4",), **constants):
        study = importlib.import_module(f"experiments.{name}")
        for constant, value in constants.items():
            monkeypatch.setattr(study, constant, value)
        study.main([*flags, "--widths=4", "--epochs=3", f"--out={tmp_path}"])
        assert (tmp_path / f"{name}.png").exists()
        return pd.concat(map(pd.read_csv, sorted(tmp_path.glob("*/results.csv"))))

    return run


@pytest.mark.parametrize("with_bias", [False, True])
def test_centring_keeps_the_outputs(rng, with_bias):
    bias = rng.normal(size=(2, 3)) if with_bias else None
    readout = bvdjax.Readout(rng.random((2, 9, 4)), rng.normal(size=(2, 4, 3)), bias)
    centred = conventions.centred(readout)
    np.testing.assert_allclose(centred.hidden.mean(1), 0, atol=1e-12)
    np.testing.assert_allclose(centred.outputs(), readout.outputs(), atol=1e-5)


@pytest.mark.slow
def test_only_the_unmasked_weights_matter(rng):
    net, x = fixed_parameters.Net(32, masked=True), rng.normal(size=(200, 64)).astype("float32")
    variables = jax.jit(net.init)(jax.random.key(0), x)
    assert sum(mask.sum() for mask in variables["masks"].values()) == (64 + 10) * 8
    slopes = jax.jit(jax.grad(lambda v: net.apply(v, x).sum()))(variables)["params"]
    for layer, slope in slopes.items():
        assert slope.any() and not slope[variables["masks"][f"{layer}_mask"] == 0].any()


@pytest.mark.slow
def test_the_lazy_network_starts_at_zero(rng):
    outputs, _ = jax.jit(lazy.Net(8, 100).init_with_output)(jax.random.key(0), rng.random((5, 6)))
    np.testing.assert_allclose(outputs, 0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("dropout", {"RATES": {"dropout": [0.2, 0.5]}}),
        ("fixed_parameters", {"NARROWEST": 2}),
        ("initialisation", {}),
        ("lazy", {"SCALES": {"scale": [1, 10]}}),
        ("optimisers", {"BATCH_SIZES": {"batch_size": [600]}}),
        ("penalty", {"STRENGTHS": (0.01,), "DECAYS": {"weight_decay": [0.01]}}),
        ("transformer", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conventions_change_the_terms_and_keep_the_risk(tiny, name, constants):
    table = tiny(name, **constants)
    for form in "centred", "matched":
        risk = table.eval(f"{form}_bias + {form}_variance - {form}_diversity")
        np.testing.assert_allclose(risk, table.risk, rtol=1e-4)
    np.testing.assert_allclose(table.matched_diversity, table.diversity, rtol=1e-4)
    assert not np.allclose(table.centred_diversity, table.diversity)


@pytest.mark.slow
def test_each_form_of_the_first_layer_is_the_trained_network(tiny):
    row = tiny("earlier_layers").iloc[0]
    risks = row.first_risk, row.first_centred_risk, row.first_matched_risk
    np.testing.assert_allclose(risks, row.risk, rtol=1e-4)
    assert row.first_matched_diversity == pytest.approx(row.first_diversity, rel=1e-4)
    assert row.first_centred_diversity != pytest.approx(row.first_diversity, rel=1e-2)


@pytest.mark.slow
def test_the_sources_sum_to_the_risk(tiny):
    table = tiny("lazy_sources", flags=())
    total = table.eval("squared_bias + var_sampling + var_init + var_noise")
    np.testing.assert_allclose(total, table.risk, rtol=1e-4)


@pytest.mark.slow
def test_a_language_models_units(tmp_path, monkeypatch):
    torch, transformers = frameworks.load("torch"), frameworks.load("transformers")
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=4, n_layer=1, n_head=1)
    model, folder = transformers.GPT2LMHeadModel(config).eval(), tmp_path / "model"
    model.save_pretrained(folder)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    monkeypatch.setattr(pretrained, "MODELS", (str(folder),))
    pretrained.main([f"--out={tmp_path}"])

    units = pd.read_csv(tmp_path / "pretrained/units.csv").query("text == 'debugger'")
    text = " ".join(pretrained.topics["debugger"].split())
    tokens = torch.tensor(tokenizer(text, truncation=True, max_length=1024).input_ids).view(8, 128)
    whole = bvdjax.decompose_model(model, None, {"input_ids": tokens}, loss="cross_entropy")
    assert units.risk.mean() == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-3)
    assert units.diversity.mean() == pytest.approx(whole.diversity, rel=1e-3)


@pytest.mark.parametrize("name", STUDIES)
def test_redraws_from_the_stored_results(name, tmp_path, monkeypatch):
    out, figures = shutil.copytree(ROOT / "figures/findings", tmp_path / "findings"), []
    monkeypatch.setattr(bvdjax, "sweep", None)
    monkeypatch.setattr(bvdjax.plots, "save", lambda figure, path: figures.append(figure) or [])
    importlib.import_module(f"experiments.{name}").main(["--redraw", f"--out={out}"])
    assert all(ax.lines for ax in figures[0].axes)
