"""The main job: train and decompose at each width, storing as it goes."""

import dataclasses
import functools
import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import optax

from bvdjax import devices
from bvdjax.data.dataset import Dataset
from bvdjax.data.load import load_dataset
from bvdjax.estimators.decomposition import summarise
from bvdjax.estimators.terms import TERMS
from bvdjax.files import writing
from bvdjax.models import examples
from bvdjax.models.adapters import is_model
from bvdjax.models.networks import CNN, MLP, Network
from bvdjax.reading.evaluate import margins_of
from bvdjax.sweeps import identity
from bvdjax.sweeps.recipe import GENERAL, NETWORK_SETTINGS, Recipe, preset
from bvdjax.sweeps.store import Run, RunFolder, load_run, lock
from bvdjax.training import hosts
from bvdjax.training.checkpoints import Checkpoints
from bvdjax.training.progress import Progress
from bvdjax.training.trainer import Trainer
from bvdjax.trials.train import SGD_SETTINGS, Trials, refuse_unused

Measure = Callable[[Trials, Dataset], Mapping[str, float]]
SPARE = 10**8  # predictions that the estimator streams in a tenth of the time it takes to compile


def sweep(
    recipe: str | Recipe | None = None,
    *,
    out: str | Path | None = None,
    model: Callable[[int], Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    data: Dataset | tuple[Any, ...] | None = None,
    data_dir: str | Path | None = None,
    measure: Measure | None = None,
    name: str | None = None,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Train all trials at each width and decompose their test risk.

    Args:
        recipe: A preset's name or a `Recipe`. By default the dataset's preset, if it has one.
        out: The folder to store the run in. The same call resumes it, and new widths add to it.
            With `None`, nothing is kept.
        model: A function from a width to your own model, in place of the recipe's network.
        optimizer: Any optax optimiser, in place of the recipe's SGD.
        data: A `Dataset` or `(x_train, y_train, x_test, y_test)`, in place of the recipe's.
        data_dir: Where the recipe's dataset lies, if it is not to be downloaded.
        measure: A function of each width's `Trials` and the data, giving more columns of results.
        name: What figures call the run.
        changes: Fields of `Recipe`, such as `widths`, `trials` or `loss`.
    """
    refuse_unused(changes, NETWORK_SETTINGS if model else (), "model")
    refuse_unused(changes, SGD_SETTINGS if optimizer is not None else (), "optimizer")
    refuse_unused(changes, ("dataset", "target") if data is not None else (), "data")
    name = name or (recipe if isinstance(recipe, str) else None)
    if recipe is None and (data is not None or model is not None):
        recipe = GENERAL
    recipe = recipe.replace(**changes) if isinstance(recipe, Recipe) else preset(recipe, **changes)
    recipe, data = _with_data(recipe, data, data_dir)
    if recipe.precision == "auto":
        recipe = recipe.replace(
            precision=hosts.by_leader(functools.partial(_precision, recipe, data, out))
        )
    job = _Sweep(recipe, data, model, optimizer, measure)
    if out is not None:
        return job.run(Path(out).expanduser(), name or data.name, progress)
    with tempfile.TemporaryDirectory() as scratch:
        return dataclasses.replace(
            job.run(Path(scratch), name or data.name, progress), directory=None
        )


def _with_data(recipe: Recipe, data: Any, data_dir: str | Path | None) -> tuple[Recipe, Dataset]:
    loss = recipe.loss and examples.network_loss(recipe.loss).name
    if data is None:
        loss = "squared_error" if loss == "bregman" else loss
        data = load_dataset(
            recipe.dataset, data_dir=data_dir, target=recipe.target or None, loss=loss
        )
        return recipe.replace(loss=recipe.loss or data.loss), data
    if not isinstance(data, Dataset):
        if not isinstance(data, tuple | list) or len(data) != 4:
            raise ValueError("data must be a Dataset or (x_train, y_train, x_test, y_test).")
        data = Dataset(*data)
    recipe = recipe.replace(dataset=data.name, loss=recipe.loss or data.loss)
    return recipe, dataclasses.replace(data, loss=examples.network_loss(recipe.loss).name)


def _precision(recipe: Recipe, data: Dataset, out: str | Path | None) -> str:
    if out is not None and Path(out, "run.json").expanduser().exists():
        return load_run(out).recipe.get("precision", "float32")  # also on other hardware
    images = data.x_train.ndim == 4 and data.loss == "cross_entropy"
    return "bfloat16" if images and devices.has_bfloat16() else "float32"


def _outputs(data: Dataset) -> int:
    if data.loss != "cross_entropy":
        return data.outputs
    if data.y_train.size > len(data.y_train):  # one-hot or soft
        return data.y_train.shape[-1]
    if min(data.y_train.min(), data.y_test.min()) > 0:
        raise ValueError("No label is 0, which would add a class. Number the classes from 0.")
    return data.outputs


def network(recipe: Recipe, outputs: int, width: int) -> Network:
    """The recipe's network at one width."""
    common: dict[str, Any] = {"outputs": outputs, "parameterization": recipe.parameterization}
    common["dtype"] = "bfloat16" if recipe.precision == "bfloat16" else "float32"
    if recipe.network != "mlp":
        return CNN(width=width, pooled=recipe.network == "cnn_pooled", **common)
    layers = (*recipe.before, width, *recipe.after)
    return MLP(width=layers[-1], inner=layers[:-1], input_bias=recipe.input_bias, **common)


@dataclasses.dataclass
class _Sweep:
    recipe: Recipe
    data: Dataset
    model: Callable[[int], Any] | None
    optimizer: optax.GradientTransformation | None
    measure: Measure | None

    def __post_init__(self) -> None:
        self.x = examples.inputs(self.data.x_train)
        self.trainer = functools.cache(self._trainer)
        self.own = self.model is not None, self.optimizer is not None
        if self.model is not None and is_model(self.model):
            raise ValueError("model must be a function of the width: lambda width: Net(width).")

    def _trainer(self, width: int) -> Trainer:
        data = self.data
        model = self.model(width) if self.model else network(self.recipe, _outputs(data), width)
        trainer = Trainer(
            model,
            self.x,
            data.y_train,
            self.recipe,
            optimizer=self.optimizer,
            weights=data.weights_train,
        )
        shape = len(data.x_test), trainer.tokens, trainer.outputs
        examples.targets(data.y_test, data.weights_test, trainer.loop.loss, *shape)
        return trainer

    def run(self, out: Path, name: str, show: bool) -> Run:
        for width in self.recipe.widths:  # every refusal comes before anything is written
            self.trainer(width)

        def open_alone() -> Any:  # jobs that start together must agree on the fingerprints
            with writing(out), lock(out, "open"):
                return self._open(out, name)

        stored, todo = hosts.by_leader(open_alone)
        # Other hosts keep checkpoints on their own disks, where another recipe must not find them.
        tag = json.dumps([stored | {"widths": None}, self.data.digest], sort_keys=True)
        tag = hashlib.sha256(tag.encode()).hexdigest()[:8]
        trainers = {f"width {width}": self.trainer(width) for width in todo}
        spare_cores = 1 if devices.on_cpu() else min(devices.cores(), 8)
        with Progress(trainers, show) as bar, ThreadPoolExecutor(spare_cores) as compiler:
            for note in self.data.notes if todo else ():
                bar.say(note)
            bar.warn_if_long("Shrink it with --trials, --widths or --epochs.")
            for width in todo:
                compiler.submit(self.trainer(width).prepare)  # while earlier widths train
            queue = [(width, False) for width in todo]
            try:
                for width, wait in queue:
                    with ExitStack() as held:
                        status = hosts.by_leader(functools.partial(self._claim, width, wait, held))
                        if status == "taken":
                            bar.say(
                                f"Another process has width {width}; this one will wait for it."
                            )
                            queue.append((width, True))
                        elif status == "mine":
                            self._run_width(width, out / "checkpoints" / f"{width}-{tag}", bar)
            finally:
                compiler.shutdown(cancel_futures=True)
        return Run.from_json(hosts.by_leader(lambda: load_run(out).to_json()))

    def _open(self, out: Path, name: str) -> tuple[dict[str, Any], list[int]]:
        data, earlier = self.data, load_run(out) if (out / "run.json").exists() else None
        stored = identity.stored_recipe(self.trainer, self.recipe.widths[0], earlier, *self.own)
        if self.measure:
            stored["measure"] = getattr(self.measure, "__name__", "unnamed")
        self.folder = RunFolder(
            out,
            kind="double_descent",
            name=name,
            recipe=stored,
            device=devices.describe(),
            data={
                "name": data.name,
                "source": data.source,
                "digest": data.digest,
                "notes": data.notes,
            },
            growing=["widths"],
        )
        return stored, [width for width in self.recipe.widths if not self.folder.has(width=width)]

    def _claim(self, width: int, wait: bool, held: ExitStack) -> str:
        try:
            held.enter_context(lock(self.folder.directory, f"width-{width}").acquire(blocking=wait))
        except filelock.Timeout:
            return "taken"
        return "done" if self.folder.has(width=width) else "mine"

    def _run_width(self, width: int, folder: Path, bar: Progress) -> None:
        trainer, checkpoints, began = self.trainer(width), Checkpoints(folder), time.monotonic()
        try:
            outcome = trainer.run(checkpoints, bar.reporter(f"width {width}"))
            trials = Trials(trainer.loop.model, trainer.draws, outcome, f"At width {width}: ")
            history = [
                {"width": width, "epoch": epoch, **self._terms(trials, epoch, checkpoints)}
                for epoch in self.recipe.record
            ]
            row: dict[str, Any] = {"width": width, "trials": len(trials)}
            row |= {
                "diverged": int(trials.diverged.sum()),
                "train_loss": float(trials.train_loss.mean()),
            }
            row |= self._terms(trials, None, checkpoints)
            extra = self.measure(trials, self.data) if self.measure else {}
            if not all(
                np.asarray(v).dtype.kind in "biuf" and np.ndim(v) == 0 for v in extra.values()
            ):
                raise ValueError(f"measure returned {extra}. Return a number for each column.")
            row |= {column: float(value) for column, value in extra.items()}
            row |= {"seconds": round(time.monotonic() - began, 2), "device": devices.describe()}
            hosts.by_leader(lambda: self._store(row, history))
        except BaseException:
            checkpoints.flush()
            raise
        checkpoints.discard()
        with suppress(OSError):  # other widths may still be using it
            folder.parent.rmdir()
        bar.say(f"width {width}: risk {row['risk']:.4g}, in {row['seconds']:.0f} s")

    def _terms(self, trials: Trials, epoch: int | None, checkpoints: Checkpoints) -> dict[str, Any]:
        data, loss = self.data, examples.network_loss(self.recipe.loss)
        saved = checkpoints, f"terms-{epoch}-{jax.process_index()}"
        reader = trials.reader(data.x_test, epoch)
        spare = SPARE // (1 + len(self.recipe.record))
        found = summarise(
            *margins_of(reader, data.y_test, loss, data.weights_test, saved=saved, spare=spare),
            loss,
        )
        names = [name for name in TERMS if name not in ("noise", "disagreement")]
        errors = {f"{name}_se": getattr(found.standard_error, name) for name in names}
        return {name: getattr(found, name) for name in names} | errors

    def _store(self, row: dict[str, Any], history: list[dict[str, Any]]) -> None:
        if history:
            self.folder.put(history, ["width", "epoch"], "history")
        self.folder.put([row], ["width"])  # last, as it marks the width done
