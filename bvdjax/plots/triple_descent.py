"""Triple descent. Solid lines are the limit; points are simulated, with error bars."""

import functools
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bvdjax.plots import style
from bvdjax.plots.random_features import SYMMETRIC, StoredStudy
from bvdjax.plots.style import BLACK, BLUE, ORANGE, RED, SKY
from bvdjax.random_features.activations import coefficients
from bvdjax.random_features.recipes import SampleSweep
from bvdjax.random_features.spectra import spectrum
from bvdjax.random_features.theory import limit
from bvdjax.sweeps.store import Run
from bvdjax.types import Array

RATIOS = np.logspace(-1.5, 2.5, 200)
REMEDIES = {"vanilla": BLACK, "ensembled": BLUE, "regularised": RED}


def samplewise(study: StoredStudy[SampleSweep]) -> Figure:
    """The two peaks against the noise and the linearity, and the terms that make them."""
    figure, (left, middle, right) = style.panels(1, 3)
    study.frame(left, "The linear peak needs noise")
    for curve, colour in ("vanilla", BLACK), ("quieter", BLUE), ("noiseless", SKY):
        study.draw(left, curve, f"noise {study.curves[curve]['noise']:g}", colour)
    peaking = "init*sampling*noise", "init*sampling", "sampling*noise"
    terms = {"test_error": ("test error", BLACK)} | {name: SYMMETRIC[name] for name in peaking}
    study.terms(middle, "vanilla", "Each peak has its own variance", terms)
    middle.set_ylim(2e-3, 10 * middle.get_ylim()[1])  # room for the legend
    study.frame(right, "From even (r = 0) to linear (r = 1) activations")
    shares = 0, 0.5, 0.8, 0.95, 1
    for r, colour in zip(shares, style.shades(len(shares))):
        terms_at_r = limit(functools.partial(_blend, r), **study.curves["vanilla"])
        right.plot(study.x, terms_at_r.test_error, color=colour, label=f"r = {r:g}")
    for ax in figure.axes:
        _peaks(ax, study.recipe.psi1)
    return figure


def phase_space(study: StoredStudy[SampleSweep]) -> Figure:
    """The test error over (N/D, P/D), by noise and activation."""
    figure, axes = style.panels(3, 4, sharex=True, sharey=True)
    figure.set_size_inches(11.5, 8)
    for row, curve in zip(axes.reshape(3, 4), ("noiseless", "quieter", "vanilla")):
        for ax, activation in zip(row, ("linear", "tanh", "relu", "abs")):
            r, noise = coefficients(activation).linearity, study.curves[curve]["noise"]
            title = f"{activation} (r = {r:.2f}), noise {noise:g}"
            mesh = _phase(ax, activation, study.curves[curve], title)
            ax.label_outer()
    figure.colorbar(mesh, ax=axes, label="test error", extend="both", shrink=0.6)
    return figure


def remedies(study: StoredStudy[SampleSweep]) -> Figure:
    """Ensembling and regularising lower the nonlinear peak, and leave the linear one."""
    figure, axes = style.panels(2, 3)
    ridge = study.curves["regularised"]["ridge"]
    labels = "vanilla", "ensembled, K = 10", rf"regularised, $\lambda$ = {ridge:g}"
    for top, bottom, label, (curve, colour) in zip(axes, axes[3:], labels, REMEDIES.items()):
        mesh = _phase(top, study.recipe.activation, study.curves[curve], label)
        top.axhline(study.recipe.psi1, color="white", linestyle="--", linewidth=0.8)
        study.frame(bottom, "along the dashed line")
        bottom.plot(study.x, study.theory("vanilla").test_error, color="0.8")
        study.draw(bottom, curve, "", colour)
        bottom.sharey(axes[3])
        _peaks(bottom, study.recipe.psi1)
    figure.colorbar(mesh, ax=axes[:3], label="test error", extend="both")
    return figure


def spectra(study: StoredStudy[SampleSweep]) -> Figure:
    """Sampled and limiting spectra, and their gaps."""
    table = study.run.to_pandas("spectra")
    psi1, dimension = study.recipe.psi1, study.recipe.dimension
    figure, axes = style.panels(3, table["size"].nunique() + 1)
    figure.set_size_inches(12.5, 7.5)
    x, ratios = np.logspace(-4, 2, 900), np.logspace(-1, 2, 121)
    for (*row, last), name in zip(axes.reshape(3, -1), ("abs", "tanh", "linear")):
        for ax, (size, bins) in zip(row, table[table.series == name].groupby("size")):
            base, width = 0, bins.high - bins.low
            for part, colour in ("nonlinear", ORANGE), ("linear", SKY):
                height = bins[part] / np.log10(bins.high / bins.low)
                label = f"{part} part" if ax is axes[0] else None
                ax.bar(bins.low, height, width, base, align="edge", color=colour, label=label)
                base = height
            density = spectrum(name, psi1, size / dimension).density(x)
            ax.plot(x, density * x * np.log(10) * psi1 * dimension, color=BLACK, linewidth=1)
            style.axes(ax).set(xscale="log", xlim=x[[0, -1]], xlabel="eigenvalue")
            ax.set(title=f"{name}, N/D = {size / dimension:.3g}", ylabel="eigenvalues per decade")
        laws = [spectrum(name, psi1, ratio) for ratio in ratios]
        study.frame(last, f"{name}: the gaps", "lowest edge")
        last.plot(ratios, [law.gap for law in laws], color=BLACK, label="all eigenvalues")
        last.plot(ratios, [law.linear_gap for law in laws], "--", color=BLUE, label="linear part")
        last.set_ylim(1e-4, 1e3)
        _peaks(last, psi1)
    return figure


def dynamics(study: StoredStudy[SampleSweep]) -> Figure:
    """The nonlinear peak forms late, in random features and in networks."""
    figure, (left, middle, right) = style.panels(1, 3)
    _flow(study, left, "gaussian", "Random features, gradient flow")
    _snapshots(study, middle, "tanh", "Tanh networks")
    study.frame(right, "Tanh networks, last step")
    for label, series, term in (
        ("vanilla", "tanh", "test_error"),
        ("ensembled", "tanh", "ensemble_error"),
        ("regularised", "tanh regularised", "test_error"),
    ):
        rows = study.rows(study.recipe.steps[-1], series, "networks")
        study.points(right, rows, term, REMEDIES[label], label)
    _peaks(right, rows.parameters.max() / study.unit)
    right.set(yscale="linear", ylim=middle.get_ylim())
    return figure


def mnist(study: StoredStudy[SampleSweep]) -> Figure:
    """On real inputs the peaks merge into one, which moves during training."""
    figure, (left, middle, right) = style.panels(1, 3)
    _flow(study, left, "mnist", "Random features, MNIST inputs")
    _snapshots(study, middle, "relu", "ReLU networks, Gaussian inputs")
    _snapshots(study, right, "mnist", "ReLU networks, MNIST inputs")
    return figure


def save_figures(run: Run) -> list[Path]:
    """Write each view that the run has the tables for, as PNG and PDF, into its folder."""
    study = StoredStudy(run, SampleSweep(**run.recipe))
    limits = r"Teacher variance 1, $\lambda$ = {ridge:g}."
    features = "Features: {activation}, P/D = {psi1:g}, noise variance {noise:g}. " + limits
    points = " Points: simulated at D = {dimension}, ± one standard error."
    networks = (
        "\nNetworks: 4 students, width {width}, depth {depth}, noise variance {network_noise:g}. "
    )
    networks += "Their error bars are over label noise alone, where it was drawn more than once."
    flow = features.replace(r"{ridge:g}", "0") + points + networks
    captions = {
        samplewise: features + " Lines: the limit." + points,
        phase_space: "The limit. " + limits,
        remedies: features + " Colours and lines: the limit." + points,
        spectra: "P/D = {psi1:g}. Lines: the limit. Bars: one draw at D = {dimension}.",
    }
    if "networks" in run.tables:
        captions[dynamics] = flow
        if (run.tables["networks"].series == "mnist").any():
            captions[mnist] = flow
    paths = []
    for view, caption in captions.items():
        paths += study.save(view(study), view.__name__, caption.format(**run.recipe))
    return paths


def _blend(r: float, t: Array) -> np.ndarray:
    """An activation of variance 1 and linearity r."""
    return np.sqrt(r) * np.asarray(t) + np.sqrt((1 - r) / coefficients("abs").eta) * np.abs(t)


def _peaks(ax: Axes, psi1: float) -> None:
    """Mark N = D and N = P."""
    for x, label in (1, "N = D"), (psi1, "N = P"):
        ax.axvline(x, color="0.6", linewidth=0.6, zorder=0)
        ax.text(
            1.06 * x, 0.015, label, transform=ax.get_xaxis_transform(), fontsize=7, color="0.35"
        )


def _phase(ax: Axes, activation: str, curve: dict[str, float | np.ndarray], title: str) -> QuadMesh:
    """Colour a panel by the limiting test error over N/D and P/D."""
    error = limit(activation, **curve | {"psi1": RATIOS[:, None], "psi2": RATIOS}).test_error
    ax.set(xscale="log", yscale="log", xlabel="samples, N/D", ylabel="features, P/D", title=title)
    scale = LogNorm(0.03, 30)
    return ax.pcolormesh(RATIOS, RATIOS, error, norm=scale, cmap="magma", rasterized=True)


def _flow(study: StoredStudy[SampleSweep], ax: Axes, series: str, title: str) -> None:
    """The random features' test error at each time of gradient flow."""
    study.frame(ax, title)
    times = {name: curve["time"] for name, curve in study.curves.items() if "time" in curve}
    for (name, time), colour in zip(times.items(), style.shades(len(times))):
        rows, label = study.rows(name, series), f"time {time:,.0f}"
        study.points(ax, rows, "test_error", colour, label)
    _peaks(ax, study.recipe.psi1)


def _snapshots(study: StoredStudy[SampleSweep], ax: Axes, series: str, title: str) -> None:
    """The networks' test error at each recorded step."""
    study.frame(ax, title)
    for step, colour in zip(study.recipe.steps, style.shades(len(study.recipe.steps))):
        rows = study.rows(step, series, "networks")
        study.points(ax, rows, "test_error", colour, f"step {step}")
    ax.set_yscale("linear")
    top = ax.get_ylim()[1]
    ax.set_ylim(-0.07 * top, 1.25 * top)  # room for the marks below and the legend above
    _peaks(ax, rows.parameters.max() / study.unit)
