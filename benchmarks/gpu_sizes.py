"""Time a few steps on this device, and choose the largest experiments that fit the time given."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import bvdjax

PRESETS = ("mnist", "cifar10", "mnist_corrupt_large", "fashion_mnist")  # most valuable first
PRECISION_WIDTHS, PRECISION_TRIALS, PRECISION_RUNS = (16, 128), 5, 6
TRIAL_COUNTS = (50, 20, 10, 5)
AROUND_A_WIDTH = 12  # seconds to compile, estimate and save; a guess


class Cost(NamedTuple):
    """Seconds for an epoch of one trial, as a straight line in the width."""

    fixed: float
    per_unit: float

    def seconds(self, widths: tuple[int, ...], trials: int, epochs: int) -> float:
        """For a whole sweep."""
        one_epoch = sum(self.fixed + self.per_unit * width for width in widths)
        return trials * epochs * one_epoch + AROUND_A_WIDTH * len(widths)


class Size(NamedTuple):
    """How much of a preset to run."""

    widths: tuple[int, ...]
    trials: int
    epochs: int


TINY = Size(widths=(4, 8), trials=2, epochs=1)


def largest(name: str, cost: Cost, seconds: float) -> Size:
    """The preset with its own epochs, giving up trials first and then the widest networks."""
    recipe = bvdjax.preset(name)
    sizes = [Size(recipe.widths, trials, recipe.epochs) for trials in TRIAL_COUNTS]
    for count in range(len(recipe.widths) - 1, 1, -1):
        sizes.append(Size(recipe.widths[:count], TRIAL_COUNTS[-1], recipe.epochs))
    return next((size for size in sizes if cost.seconds(*size) <= seconds), sizes[-1])


def figure_sizes(costs: dict[str, Cost], seconds: float) -> dict[str, Size]:
    """Share `seconds` equally among the presets. What a cheap one leaves goes to dearer ones."""

    def in_full(name: str) -> float:
        return costs[name].seconds(*largest(name, costs[name], math.inf))

    sizes: dict[str, Size] = {}
    for name in sorted(PRESETS, key=in_full):
        sizes[name] = largest(name, costs[name], seconds / (len(PRESETS) - len(sizes)))
        seconds -= costs[name].seconds(*sizes[name])
    return sizes


def precision_size(cost: Cost, seconds: float) -> Size:
    """As many of CIFAR-10's epochs as each run of the precision check can have, and at least 20."""
    for epochs in bvdjax.preset("cifar10").epochs, 500, 200, 100, 50, 20:
        size = Size(PRECISION_WIDTHS, PRECISION_TRIALS, epochs)
        if PRECISION_RUNS * cost.seconds(*size) <= seconds:
            break
    return size


def measure(name: str, widths: tuple[int, int], trials: int, **changes: str) -> Cost:
    """The cost of a preset, from its steps on made-up data at two widths."""
    from benchmarks import presets  # only the step that measures should load JAX

    recipe = presets.recipe_of(name).replace(trials=trials, **changes)
    steps = presets.steps_per_epoch(presets.trainer_of(recipe, widths[0]))
    narrow, wide = (presets.step_seconds(recipe, width) * steps / trials for width in widths)
    per_unit = max(wide - narrow, 0) / (widths[1] - widths[0])
    return Cost(max(narrow - per_unit * widths[0], 0), per_unit)


def write_plan(file: str, precision_seconds: float, figure_seconds: float, tiny: bool) -> None:
    """Measure the costs, and store the size of each experiment in `file`."""
    widths, trials = ((4, 8), 2) if tiny else ((10, 1000), 10)
    costs = {name: measure(name, widths, trials) for name in PRESETS if name != "fashion_mnist"}
    costs["fashion_mnist"] = costs["mnist_corrupt_large"]  # their shapes are the same
    sizes = figure_sizes(costs, figure_seconds)
    widths, trials = (widths, trials) if tiny else (PRECISION_WIDTHS, PRECISION_TRIALS)
    costs["precision"] = measure("cifar10", widths, trials, precision="float32")
    sizes["precision"] = precision_size(costs["precision"], precision_seconds)
    for name, size in sizes.items():
        runs = PRECISION_RUNS if name == "precision" else 1
        print(f"{name}: {size}, in about {runs * costs[name].seconds(*size) / 60:.1f} minutes")
    Path(file).write_text(json.dumps(dict.fromkeys(sizes, TINY) if tiny else sizes))


def read_plan(file: Path) -> dict[str, Size]:
    """What `write_plan` stored."""
    stored = json.loads(file.read_text())
    return {name: Size(tuple(widths), *rest) for name, (widths, *rest) in stored.items()}
