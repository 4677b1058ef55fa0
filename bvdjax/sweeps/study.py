"""What a call of `sweep` asks for, and the one place where it is resolved into a job per point."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bvdjax import checks, devices
from bvdjax.data.dataset import Dataset
from bvdjax.data.load import TestData, load_dataset
from bvdjax.estimators.losses import LOSSES, Loss, get_loss
from bvdjax.models import examples
from bvdjax.reading.evaluate import is_estimator
from bvdjax.sweeps import columns
from bvdjax.sweeps.builders import Builder, in_units_of, network
from bvdjax.sweeps.formats import Json
from bvdjax.sweeps.given_data import GivenData
from bvdjax.sweeps.points import Axes, axis_values
from bvdjax.sweeps.recipe import (
    DATA_SETTINGS,
    GENERAL,
    NETWORK_SETTINGS,
    SETTINGS,
    Recipe,
    preset,
)
from bvdjax.trials.jobs import SGD_SETTINGS, STEP_SETTINGS, Job, make_job
from bvdjax.trials.train import refuse_unused
from bvdjax.types import ArrayLike, UserModel

CODE_AXES = ("optimizer", "augment", "penalty", "frozen")  # arguments of `train` that may be swept


class Plan(NamedTuple):
    """One point, with nothing left to choose."""

    values: dict[str, Any]  # on each axis
    recipe: Recipe
    data: Dataset
    model: UserModel
    job: Job
    code: list[str]  # which of the user's own functions it uses
    unused: set[str]  # the settings that those take the place of
    finds_rate: bool  # whether the recipe's rate is only the guess that a search starts from


def base_recipe(
    recipe: str | Recipe | None, data: Dataset | None, changes: Json, swept: Collection[str]
) -> Recipe:
    """The recipe before the axes, the same for every way of asking for it."""
    if not (recipe is None or isinstance(recipe, str | Recipe)):
        raise ValueError(
            f"The first argument is a {type(recipe).__name__}, but must be a preset's name or a "
            "Recipe. Pass your data as data=, and your model as model=."
        )
    if data is not None:
        changes = changes | {"dataset": data.name}
    if isinstance(recipe, Recipe):
        return recipe.replace(**changes)
    if recipe is None and (data is not None or "dataset" in swept):
        return GENERAL.replace(**changes)
    return preset(recipe, **changes)


def as_dataset(data: Dataset | tuple[ArrayLike, ...] | None) -> Dataset | None:
    if data is None or isinstance(data, Dataset):
        return data
    if not isinstance(data, tuple | list) or len(data) != 4:
        raise ValueError("data must be a Dataset or (x_train, y_train, x_test, y_test).")
    return GivenData(*data)


@dataclasses.dataclass
class Study:
    """The arguments of `sweep` that decide its numbers.

    Attributes:
        recipe: What all points share.
        given: The settings that the call names.
        arguments: The other arguments of `train` that it gives.
        options: The options of `Trials.decompose` that it gives.
    """

    recipe: Recipe
    given: Collection[str]
    data: Dataset | None
    data_dir: str | Path | None
    builder: Builder | None
    arguments: Json
    options: Json
    _datasets: dict[Hashable, Dataset] = dataclasses.field(default_factory=dict)

    def axes(self, over: Mapping[str, object]) -> Axes:
        """The widths, if the model has one, and then the axes of `over`."""
        over = {"width" if axis == "widths" else axis: values for axis, values in over.items()}
        for axis in over:
            self._check_axis(axis)
        if self.builder is None or self.builder.takes_width(over):
            widths = checks.wholes("widths", over.get("width", self.recipe.widths))
            over = {"width": None} | over | {"width": widths}
        elif "widths" in self.given or "width" in over or not over:
            raise ValueError(
                "model takes no width. Pass a function of the width, lambda width: Net(width); or "
                "leave out widths= and say what to vary with over=."
            )
        return {axis: axis_values(axis, values) for axis, values in over.items()}

    def _check_axis(self, axis: str) -> None:
        if ("widths" if axis == "width" else axis) in {*self.given, *self.arguments}:
            raise ValueError(f"over= sweeps {axis}, which is also given a value. Leave one out.")
        if axis == "width" or (self.builder and axis in self.builder.keywords()):
            if axis in SETTINGS and not self.is_keyword(axis):
                raise ValueError(
                    f"{axis} is both a setting and a keyword of your model. Pass as model a "
                    "lambda that hides that keyword, or gives it another name."
                )
        elif not (self.builder and self.builder.takes_any_keyword()):
            keywords = self.builder.keywords() if self.builder else {}
            checks.one_of("axis", axis, [*SETTINGS, *CODE_AXES, *keywords])
        if axis in columns.RESERVED and axis not in SETTINGS:
            raise ValueError(
                f"{axis} is the name of a column of the results. Pass as model a lambda that gives "
                "that keyword another name."
            )

    def is_keyword(self, axis: str) -> bool:
        """Whether an axis belongs to the user's model."""
        if self.builder is None or axis in CODE_AXES:
            return False
        unused = self._unused(self.builder.given, self.arguments)
        return axis not in SETTINGS or (axis in unused and axis in self.builder.keywords())

    def _unused(self, model: UserModel, arguments: Json) -> dict[str, str]:
        """The settings that have no effect, each with the argument that takes its place."""
        unused: dict[str, str] = {}
        if self.builder:
            unused |= dict.fromkeys(NETWORK_SETTINGS, "model")
        if is_estimator(model):
            unused |= dict.fromkeys(STEP_SETTINGS, "model")
        if arguments.get("optimizer") is not None:
            unused |= dict.fromkeys(SGD_SETTINGS, "optimizer")
        if arguments.get("grid"):
            unused |= dict.fromkeys(("trials", "share"), "grid")
        return unused

    def plan(self, values: Mapping[str, Any]) -> Plan:
        """Settle the loss, precision, sampling and rate at one point. Nothing is trained."""
        keywords = {axis: value for axis, value in values.items() if self.is_keyword(axis)}
        changes = {k: v for k, v in values.items() if k in SETTINGS and k not in keywords}
        arguments = self.arguments | {k: v for k, v in values.items() if k in CODE_AXES}
        if self.data is not None:
            refuse_unused({*self.given, *changes}, DATA_SETTINGS, "data")
        recipe = self.recipe.replace(**changes)
        model = self.builder.build(keywords) if self.builder else None
        if is_estimator(model):
            recipe, data = self._for_estimator(recipe, model)
        else:
            recipe, data = self._for_network(recipe)
        if self.builder is None:
            model = network(recipe, _outputs(data), values["width"])
            rate_is_ours = recipe.learning_rate is None and arguments.get("optimizer") is None
            if rate_is_ours and examples.network_loss(recipe.loss).quadratic:
                model = in_units_of(data.y_train, data.weights_train, model)
        unused = self._unused(model, arguments)
        for name in {*self.given, *changes} & set(unused):
            if unused[name] not in values:  # on an axis, some of the points may use the setting
                raise ValueError(
                    f"{name}= has no effect beside your own {unused[name]}. Leave one out."
                )
        finds_rate = "learning_rate" not in unused and self._rate_is_a_guess(recipe)
        job = make_job(
            model,
            data.x_train,
            data.y_train,
            recipe,
            weights=data.weights_train,
            columns=data.columns,
            back_off=finds_rate or None,
            **arguments,
        )
        job.targets(data.y_test, data.weights_test)
        code = ["model"] if self.builder else []
        code += [name for name in CODE_AXES if arguments.get(name) is not None]
        if recipe.loss and get_loss(recipe.loss).name not in LOSSES:
            code.append("potential")
        settled = job.draws.training
        assert isinstance(settled, Recipe)
        return Plan(dict(values), settled, data, model, job, code, set(unused), finds_rate)

    def _rate_is_a_guess(self, recipe: Recipe) -> bool:
        """Whether the rate is unset, or a preset's on another network than it was tuned for."""
        if recipe.learning_rate is None:
            return True
        if recipe.preset is None or "learning_rate" not in recipe.preset.tuned:
            return False
        original = preset(recipe.preset.name)
        names = "dataset", "network", "parameterization", "before", "after"
        return bool(self.builder) or any(getattr(recipe, n) != getattr(original, n) for n in names)

    def _for_network(self, recipe: Recipe) -> tuple[Recipe, Dataset]:
        """The recipe with its loss and precision settled, and its data."""
        loss = examples.network_loss(recipe.loss) if recipe.loss else None
        data = self._dataset(recipe, loss, for_estimator=False)
        loss = examples.network_loss(loss or data.loss)
        precision = _precision(recipe, data, loss)
        return recipe.replace(loss=recipe.loss or loss.setting, precision=precision), data

    def _for_estimator(self, recipe: Recipe, estimator: UserModel) -> tuple[Recipe, Dataset]:
        """The recipe with its loss settled and without a preset's steps, and its data."""
        from bvdjax.reading import scikit_targets  # scikit-learn takes a second to import

        loss = get_loss(recipe.loss) if recipe.loss else None
        # A classifier is given labels under every loss.
        form = LOSSES["cross_entropy"] if scikit_targets.classifies(estimator, loss) else loss
        data = self._dataset(recipe, form, for_estimator=True)
        if loss is None:
            loss = scikit_targets.estimator_loss(self.data.loss if self.data else data.loss)
            scikit_targets.check_default_loss(estimator, loss)
        no_steps = {name: getattr(Recipe, name) for name in STEP_SETTINGS}
        return recipe.replace(loss=recipe.loss or loss.setting, **no_steps), data

    def _dataset(self, recipe: Recipe, loss: Loss | None, for_estimator: bool) -> Dataset:
        """The data with its targets in the form that `loss` takes, loaded once for all points."""
        key = *(getattr(recipe, name) for name in DATA_SETTINGS), loss, for_estimator
        if key not in self._datasets:
            data = self.data
            if data is None:
                data = dataset_of(recipe.replace(loss=loss), self.data_dir)
            elif isinstance(data, GivenData):
                data = data.for_estimators() if for_estimator else data.for_networks()
            if self.data is not None and loss is not None:
                data = dataclasses.replace(data, loss=loss.setting)
            self._datasets[key] = data
        return self._datasets[key]


def dataset_of(recipe: Recipe, data_dir: str | Path | None, test: TestData = None) -> Dataset:
    """The recipe's data, with its targets in the form that its loss takes."""
    return load_dataset(
        recipe.dataset,
        data_dir=data_dir,
        target=recipe.target,
        loss=recipe.loss,
        drop=recipe.drop,
        categorical=recipe.categorical,
        numeric=recipe.numeric,
        test=test,
    )


def _precision(recipe: Recipe, data: Dataset, loss: Loss) -> str:
    if recipe.precision != "auto":
        return recipe.precision
    images = getattr(data.x_train, "ndim", None) == 4
    return "bfloat16" if images and loss.takes_labels and devices.has_bfloat16() else "float32"


def _outputs(data: Dataset) -> int:
    labels = data.loss is not None and get_loss(data.loss).takes_labels
    if labels and data.y_train.ndim == 1 and min(data.y_train.min(), data.y_test.min()) > 0:
        raise ValueError("No label is 0, which would add a class. Number the classes from 0.")
    return data.outputs
