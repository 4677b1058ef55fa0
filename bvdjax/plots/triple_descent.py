"""Triple descent. Solid lines are the limit; points are simulated, with error bars."""

import functools
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bvdjax.plots import style
from bvdjax.plots.random_features import SYMMETRIC, Sweep
from bvdjax.plots.style import BLACK, BLUE, ORANGE, RED, SKY
from bvdjax.random_features.activations import coefficients
from bvdjax.random_features.spectra import spectrum
from bvdjax.random_features.theory import limit
from bvdjax.sweeps.store import Run

RATIOS = np.logspace(-1.5, 2.5, 200)
GREY: dict[str, Any] = {"fontsize": 7, "color": "0.35"}
REMEDIES = {"vanilla": BLACK, "ensembled": BLUE, "regularised": RED}


def samplewise(sweep: Sweep) -> Figure:
    """The two peaks against the noise and the linearity, and the terms that make them."""
    figure, (left, middle, right) = style.panels(1, 3)
    sweep.frame(left, "The linear peak needs noise")
    for curve, colour in ("vanilla", BLACK), ("quieter", BLUE), ("noiseless", SKY):
        sweep.draw(left, curve, f"noise {sweep.curves[curve]['noise']:g}", colour)
    terms = {"test_error": ("test error", BLACK)} | dict(list(SYMMETRIC.items())[:3])
    sweep.terms(middle, "vanilla", "Each peak has its own variance", terms)
    middle.set_ylim(2e-3, 10 * middle.get_ylim()[1])  # room for the legend
    sweep.frame(right, "From even (r = 0) to linear (r = 1) activations")
    shares = 0, 0.5, 0.8, 0.95, 1
    for r, colour in zip(shares, _shades(len(shares))):
        terms_at_r = limit(functools.partial(_blend, r), **sweep.curves["vanilla"])
        right.plot(sweep.x, terms_at_r.test_error, color=colour, label=f"r = {r:g}")
    for ax in figure.axes:
        _peaks(ax, sweep.recipe.psi1)
    return figure


def phase_space(sweep: Sweep) -> Figure:
    """The test error over (N/D, P/D), by noise and activation."""
    figure, axes = style.panels(3, 4, sharex=True, sharey=True)
    figure.set_size_inches(11.5, 8)
    for row, curve in zip(axes.reshape(3, 4), ("noiseless", "quieter", "vanilla")):
        for ax, activation in zip(row, ("linear", "tanh", "relu", "abs")):
            r, noise = coefficients(activation).linearity, sweep.curves[curve]["noise"]
            title = f"{activation} (r = {r:.2f}), noise {noise:g}"
            mesh = _phase(ax, activation, sweep.curves[curve], title)
            ax.label_outer()
    figure.colorbar(mesh, ax=axes, label="test error", extend="both", shrink=0.6)
    return figure


def remedies(sweep: Sweep) -> Figure:
    """Ensembling and regularising lower the nonlinear peak, and leave the linear one."""
    figure, axes = style.panels(2, 3)
    ridge = sweep.curves["regularised"]["ridge"]
    labels = "vanilla", "ensembled, K = 10", rf"regularised, $\lambda$ = {ridge:g}"
    for top, bottom, label, (curve, colour) in zip(axes, axes[3:], labels, REMEDIES.items()):
        mesh = _phase(top, sweep.recipe.activation, sweep.curves[curve], label)
        top.axhline(sweep.recipe.psi1, color="white", linestyle="--", linewidth=0.8)
        sweep.frame(bottom, "along the dashed line")
        bottom.plot(sweep.x, sweep.theory("vanilla").test_error, color="0.8")
        sweep.draw(bottom, curve, "", colour)
        bottom.sharey(axes[3])
        _peaks(bottom, sweep.recipe.psi1)
    figure.colorbar(mesh, ax=axes[:3], label="test error", extend="both")
    return figure


def spectra(sweep: Sweep) -> Figure:
    """Sampled and limiting spectra, and their gaps."""
    table = sweep.run.to_pandas("spectra")
    psi1, dimension = sweep.recipe.psi1, sweep.recipe.dimension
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
        sweep.frame(last, f"{name}: the gaps", "lowest edge")
        last.plot(ratios, [law.gap for law in laws], color=BLACK, label="all eigenvalues")
        last.plot(ratios, [law.linear_gap for law in laws], "--", color=BLUE, label="linear part")
        last.set_ylim(1e-4, 1e3)
        _peaks(last, psi1)
    return figure


def dynamics(sweep: Sweep) -> Figure:
    """The nonlinear peak forms late, in random features and in networks."""
    figure, (left, middle, right) = style.panels(1, 3)
    _flow(sweep, left, "gaussian", "Random features, gradient flow")
    _snapshots(sweep, middle, "tanh", "Tanh networks")
    sweep.frame(right, "Tanh networks, last step")
    for (label, colour), series, term in zip(
        REMEDIES.items(), ("tanh", "tanh", "tanh regularised"), ("test", "ensemble", "test")
    ):
        rows = sweep.rows(sweep.recipe.steps[-1], series, "networks")
        sweep.points(right, rows, f"{term}_error", color=colour, label=label, linestyle=":")
    _peaks(right, rows.parameters.max() / sweep.unit)
    right.set(yscale="linear", ylim=middle.get_ylim())
    return figure


def mnist(sweep: Sweep) -> Figure:
    """On real inputs the peaks merge into one, which moves during training."""
    figure, (left, middle, right) = style.panels(1, 3)
    _flow(sweep, left, "mnist", "Random features, MNIST inputs")
    _snapshots(sweep, middle, "relu", "ReLU networks, Gaussian inputs")
    _snapshots(sweep, right, "mnist", "ReLU networks, MNIST inputs")
    return figure


def save_figures(run: Run) -> list[Path]:
    """Write each view that the run has the tables for, as PNG and PDF, into its folder."""
    sweep = Sweep(run)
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
    figures = ((v(sweep), v.__name__, text.format(**run.recipe)) for v, text in captions.items())
    return [path for figure in figures for path in sweep.save(*figure)]


def _blend(r: float, t: np.ndarray) -> np.ndarray:
    """An activation of variance 1 and linearity r."""
    return np.sqrt(r) * t + np.sqrt((1 - r) / coefficients("abs").eta) * abs(t)


def _shades(count: int) -> Any:
    return matplotlib.colormaps["viridis"](np.linspace(0.85, 0, count))


def _peaks(ax: Axes, psi1: float) -> None:
    """Mark N = D and N = P."""
    for x, label in (1, "N = D"), (psi1, "N = P"):
        ax.axvline(x, color="0.6", linewidth=0.6, zorder=0)
        ax.text(1.06 * x, 0.015, label, transform=ax.get_xaxis_transform(), **GREY)


def _phase(ax: Axes, activation: str, curve: dict[str, Any], title: str) -> Any:
    error = limit(activation, **curve | {"psi1": RATIOS[:, None], "psi2": RATIOS}).test_error
    ax.set(xscale="log", yscale="log", xlabel="samples, N/D", ylabel="features, P/D", title=title)
    scale = LogNorm(0.03, 30)
    return ax.pcolormesh(RATIOS, RATIOS, error, norm=scale, cmap="magma", rasterized=True)


def _flow(sweep: Sweep, ax: Axes, series: str, title: str) -> None:
    sweep.frame(ax, title)
    times = {name: curve["time"] for name, curve in sweep.curves.items() if "time" in curve}
    for (name, time), colour in zip(times.items(), _shades(len(times))):
        rows, label = sweep.rows(name, series), f"time {time:,.0f}"
        sweep.points(ax, rows, "test_error", color=colour, label=label, linestyle=":")
    _peaks(ax, sweep.recipe.psi1)


def _snapshots(sweep: Sweep, ax: Axes, series: str, title: str) -> None:
    sweep.frame(ax, title)
    for step, colour in zip(sweep.recipe.steps, _shades(len(sweep.recipe.steps))):
        rows = sweep.rows(step, series, "networks")
        sweep.points(ax, rows, "test_error", color=colour, label=f"step {step}", linestyle=":")
    ax.set_yscale("linear")
    ax.set_ylim(np.multiply([-0.07, 1.25], ax.get_ylim()[1]).tolist())  # room for labels
    _peaks(ax, rows.parameters.max() / sweep.unit)
