"""The presets' trainers on made-up data of the right shapes, as a sweep builds them here."""

import functools
import math
from typing import NamedTuple

import numpy as np

import bvdjax
from benchmarks.measure import timed
from bvdjax import devices
from bvdjax.sweeps.builders import network
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.speed import product_rate
from bvdjax.training.trainer import Trainer

SECONDS = 1.0  # to train for, when timing a step


class Sizes(NamedTuple):
    example: tuple[int, ...]
    train: int
    test: int
    outputs: int


SIZES = {
    "digits": Sizes((8, 8, 1), 1200, 597, 10),
    "mnist1d": Sizes((40, 1), 4000, 1000, 10),
    "mnist": Sizes((28, 28, 1), 60000, 10000, 10),
    "fashion_mnist": Sizes((28, 28, 1), 60000, 10000, 10),
    "cifar10": Sizes((32, 32, 3), 50000, 10000, 10),
    "california_housing": Sizes((13,), 12384, 6192, 1),
}


def recipe_of(name: str) -> bvdjax.Recipe:
    """A preset with the loss and precision that it gets on this device, and a safe rate."""
    recipe = bvdjax.preset(name)
    sizes = SIZES[recipe.dataset]
    images = len(sizes.example) == 3
    return recipe.replace(
        loss="cross_entropy" if sizes.outputs > 1 else "squared_error",
        precision="bfloat16" if images and devices.has_bfloat16() else "float32",
        learning_rate=1e-4,
    )


@functools.lru_cache(maxsize=1)
def _made_up(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sizes.train, *sizes.example), np.float32)
    return x, rng.integers(max(sizes.outputs, 2), size=sizes.train)


def trainer_of(recipe: bvdjax.Recipe, width: int) -> Trainer:
    """The recipe's trainer at one width."""
    sizes = SIZES[recipe.dataset]
    return Trainer(network(recipe, sizes.outputs, width), *_made_up(sizes), recipe)


def steps_per_epoch(trainer: Trainer) -> float:
    """In whole batches, since counting an epoch's short last step as one would flatter us."""
    return max(trainer.draws.size / trainer.training.batch_size, 1)


def step_seconds(recipe: bvdjax.Recipe, width: int) -> float:
    """The measured time of one step of all trials: what about `SECONDS` more of training add."""
    trainer, trials = trainer_of(recipe, width), recipe.trials
    if devices.on_cpu() and not trainer.masked:  # each core trains one trial after another
        trials = min(devices.cores(), trials)
    rate = product_rate(2048 if devices.on_cpu() else 8192, recipe.precision)
    one_epoch = trainer.work / rate / recipe.epochs * trials / recipe.trials
    more = min(math.ceil(SECONDS / one_epoch), 20_000)

    def seconds(epochs: int) -> float:
        trainer = trainer_of(recipe.replace(trials=trials, epochs=epochs), width)
        trainer.prepare()
        return timed(lambda: trainer.run(Checkpoints(), lambda report: None), repeats=1).seconds

    short, long = seconds(1), seconds(1 + more)
    # A busy machine can spoil the difference. The whole run, start included, is an upper bound.
    per_epoch = (long - short) / more if long > 1.5 * short else long / (1 + more)
    return per_epoch / steps_per_epoch(trainer) * recipe.trials / trials
