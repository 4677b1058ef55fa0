"""Compile the presets for a T4, an A100 and an H100, check their memory, and model their time.

Needs `pip install ".[cuda]"` but no GPU, and takes some minutes. Nothing here is measured.
"""

import contextlib
import functools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn
from unittest import mock

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bvdjax
from benchmarks.measure import show
from benchmarks.modelled_cards import CARDS, ENVIRONMENT, Card, Program, total
from benchmarks.presets import SIZES, Sizes, recipe_of, steps_per_epoch, trainer_of
from bvdjax import devices, sharding
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.workers import Workers
from bvdjax.models import pooling
from bvdjax.models.adapters import as_model
from bvdjax.models.networks import Network
from bvdjax.reading.jax_models import JaxReader
from bvdjax.sweeps.builders import network
from bvdjax.sweeps.recipe import PRESETS
from bvdjax.types import PyTree

POOL = 0.75  # the share of a card's memory that JAX takes by default
SWEEPS = ("mnist", "california_housing", "cifar10")  # modelled at every width, on the H100


class Plan(NamedTuple):
    seconds: float
    memory: int  # bytes at the peak


def run(presets: tuple[str, ...] = ()) -> None:
    """Print the tables from a new process, since XLA reads its flags only when it starts."""
    command = [sys.executable, "-m", "benchmarks.modelled", *presets]
    if subprocess.run(command, env=os.environ | ENVIRONMENT, check=False).returncode:
        raise SystemExit("The modelled suite failed.")


@contextlib.contextmanager
def as_if_on(card: Card, kernel: bool = True) -> Iterator[None]:
    """Have bvdjax make the choices that it would make on this card, and compile for it."""
    mesh = Mesh(np.array([card.device]), ("trial",))
    shardings = NamedSharding(mesh, PartitionSpec("trial")), NamedSharding(mesh, PartitionSpec())
    jax.clear_caches()
    with (
        mock.patch.object(sharding, "shardings", lambda: shardings),
        mock.patch.object(pooling, "kernel_works", lambda: kernel),
        mock.patch.object(devices, "float64_devices", lambda: [card.device]),
        mock.patch.object(devices, "on_cpu", lambda: False),
        mock.patch.object(devices, "capability", lambda: card.capability[0]),
        mock.patch.object(devices, "free_memory", lambda: int(POOL * card.memory)),
    ):
        yield


def _memory(compiled: jax.stages.Compiled) -> int:
    plan = compiled.memory_analysis()
    assert plan is not None
    return plan.argument_size_in_bytes + plan.temp_size_in_bytes + plan.output_size_in_bytes


def step(recipe: bvdjax.Recipe, width: int, card: Card) -> Plan:
    """One training step of all trials, with its share of the work around an epoch."""
    trainer = trainer_of(recipe, width)
    compiled = trainer.lowered("cuda").compile()
    chunks = recipe.trials / trainer.layout.chunk
    seconds = total(Program(compiled, card).outer_loop()) / steps_per_epoch(trainer) * chunks
    return Plan(seconds, _memory(compiled))


class _Intercepted(BaseException):
    """A program that was about to run, and its arguments."""

    def __init__(self, lowered: jax.stages.Lowered, arguments: PyTree) -> None:
        self.compiled, self.arguments = lowered.compile(), arguments


def _first_program(action: Callable[[], object]) -> _Intercepted:
    """The first program that reading or estimating runs, compiled for the card instead."""

    def intercept(function: Callable[..., PyTree], *arguments: PyTree) -> NoReturn:
        place = sharding.shardings()[1]
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
        )
        raise _Intercepted(jax.jit(function).lower(*shapes), arguments)

    def over_devices(function: Callable[..., PyTree], **_: int) -> Callable[..., PyTree]:
        return functools.partial(intercept, function)

    def run(
        _: Workers,
        function: Callable[..., PyTree],
        *arrays: PyTree,
        place: int = 0,
        **static: object,
    ) -> NoReturn:
        with jax.enable_x64(True):
            intercept(functools.partial(function, **static), *arrays)

    try:
        with (
            mock.patch.object(jax, "device_put", lambda arrays, _: arrays),
            mock.patch.object(sharding, "over_devices", over_devices),
            mock.patch.object(Workers, "run", run),
        ):
            action()
    except _Intercepted as intercepted:
        return intercepted
    raise RuntimeError("No program was run.")


@functools.cache  # many presets differ only in how they train
def estimate(module: Network, sizes: Sizes, loss: str, trials: int, card: Card) -> Plan:
    """Reading all trials out on the test set, and the terms in float64."""
    model = as_model(module)
    x = np.zeros((sizes.test, *sizes.example), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x[:2])
    variables = jax.tree.map(lambda a: np.zeros((trials, *a.shape), a.dtype), shapes)
    reading = _first_program(lambda: next(JaxReader(model, variables).members(x)))
    hidden, kernel = (np.zeros(a.shape, a.dtype) for a in reading.compiled.out_info[:2])
    rows = hidden.shape[1]
    if len(hidden) < trials:
        raise RuntimeError("The model of time does not cover weights that are streamed.")

    y = np.zeros(rows, int if sizes.outputs > 1 else np.float32)
    terms = Estimate(loss, progress=False)
    block = _first_program(lambda: terms.add(bvdjax.Readout(hidden, kernel), y))
    blocks = math.ceil(rows / block.arguments[0].shape.examples)
    to_read, to_estimate = (total(Program(p.compiled, card).kernels()) for p in (reading, block))
    seconds = math.ceil(sizes.test / rows) * (to_read + blocks * to_estimate)
    return Plan(seconds, _memory(reading.compiled) + _memory(block.compiled))


def _widest(name: str, card: Card) -> dict[str, str | float]:
    recipe = recipe_of(name)
    width, sizes = max(recipe.widths), SIZES[recipe.dataset]
    training, module = step(recipe, width, card), network(recipe, sizes.outputs, width)
    estimating = estimate(module, sizes, str(recipe.loss), recipe.trials, card)
    return {
        "preset": name,
        "width": width,
        "step ms": 1e3 * training.seconds,
        "step's share of pool": training.memory / (POOL * card.memory),
        "estimate s": estimating.seconds,
        "estimate's share of pool": estimating.memory / (POOL * card.memory),
    }


def _sweep(name: str, kernel: bool) -> None:
    with as_if_on(CARDS["H100"], kernel):
        recipe = recipe_of(name)
        times = {str(w): 1e3 * step(recipe, w, CARDS["H100"]).seconds for w in recipe.widths}
    path = "" if kernel else ", portable path"
    show(f"{name}{path}: modelled ms for a step on an H100", [times | {"sum": sum(times.values())}])


def main(presets: list[str]) -> None:
    """The suite itself, in a process that has `ENVIRONMENT`."""
    fits = True
    for card in CARDS.values():
        with as_if_on(card):
            table = pd.DataFrame([_widest(name, card) for name in presets or PRESETS])
        show(f"{card.name}: each preset's widest network, modelled", table)
        fits &= bool((table.filter(like="pool") < 1).all(axis=None))
    for name in presets or SWEEPS:
        _sweep(name, kernel=True)
        if bvdjax.preset(name).network != "mlp":
            _sweep(name, kernel=False)
    if not fits:
        raise SystemExit("A program needs more memory than its card's pool has.")


if __name__ == "__main__":
    main(sys.argv[1:])
