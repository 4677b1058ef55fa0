"""A recipe is everything that decides a sweep's numbers. Most presets are the paper's Table 3."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from bvdjax import checks
from bvdjax.models import PARAMETERIZATIONS
from bvdjax.training.settings import Training, setting

DECADES = (5, 10, 50, 100, 500, 1000, 5000)
NETWORK_SETTINGS = ("network", "parameterization", "before", "after", "input_bias", "precision")
DATA_SETTINGS = ("dataset", "target", "drop", "categorical", "numeric")


class Origin(NamedTuple):
    """The preset that a recipe came from."""

    name: str
    tuned: frozenset[str]  # the settings that suit only its data, and that nobody has set since


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Training):
    """The training settings, with the data and the network that they apply to.

    Each field is also a keyword of `sweep` and a flag of the command. Start from `preset`.

    Example:
        >>> import bvdjax
        >>> bvdjax.preset("digits").replace(trials=5).trials
        5
    """

    dataset: str = setting("digits", "A built-in name, tfds:NAME, or a file: a table or an NPZ.")
    target: str = setting("", "The column of a table to predict.")
    drop: tuple[str, ...] = setting((), "Columns of a table to leave out.")
    categorical: tuple[str, ...] = setting((), "Columns of a table to read as categories.")
    numeric: tuple[str, ...] = setting((), "Columns of a table to keep that look like row numbers.")
    widths: tuple[int, ...] = setting(DECADES, "The widths to train.")
    network: str = setting("mlp", "mlp, cnn, or cnn_pooled (padded, with a 2 x 2 max-pool).")
    parameterization: str = setting("mean_field", "standard, mean_field or maximal_update.")
    before: tuple[int, ...] = setting((), "Widths of the MLP's layers before the swept one.")
    after: tuple[int, ...] = setting((), "Widths of the MLP's layers after the swept one.")
    input_bias: bool = setting(False, "Give the MLP's first layer a bias. The paper has none.")
    precision: str = setting(
        "auto", "float32, bfloat16, or auto: bfloat16 to classify images where hardware has it."
    )
    preset: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            dataset=str(self.dataset),
            target=str(self.target),
            drop=tuple(map(str, _several(self.drop))),
            categorical=tuple(map(str, _several(self.categorical))),
            numeric=tuple(map(str, _several(self.numeric))),
            widths=checks.wholes("widths", self.widths),
            before=tuple(checks.whole("A value of before", w) for w in _several(self.before)),
            after=tuple(checks.whole("A value of after", w) for w in _several(self.after)),
        )
        checks.one_of("network", self.network, ("mlp", "cnn", "cnn_pooled"))
        checks.one_of("parameterization", self.parameterization, PARAMETERIZATIONS)
        checks.one_of("precision", self.precision, ("auto", "float32", "bfloat16"))
        if not self.widths:
            raise ValueError("widths is empty. Give at least one.")
        if self.network != "mlp" and (self.before or self.after):
            raise ValueError("before and after add layers to the MLP. Leave them out for a CNN.")

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed.

        A preset's rate is unset under another loss, target or your own data, and its label
        corruption is set to 0 on your own data. Values that you have given are kept.
        """
        recipe = super().replace(**changes)
        if self.preset is None:
            return recipe
        original = PRESETS[self.preset.name].recipe
        tuned = {n for n in self.preset.tuned if getattr(recipe, n) == getattr(original, n)}
        tuned -= set(changes)
        own_loss = "squared_error" if original.dataset == "california_housing" else "cross_entropy"
        unsuited: dict[str, Any] = {}
        if all(recipe.dataset != other.recipe.dataset for other in PRESETS.values()):
            unsuited = {"learning_rate": None, "corruption": 0.0}
        elif getattr(recipe.loss, "name", recipe.loss) not in (None, own_loss) or recipe.target:
            unsuited = {"learning_rate": None}
        resets = {name: value for name, value in unsuited.items() if name in tuned}
        origin = Origin(self.preset.name, frozenset(tuned))
        return dataclasses.replace(recipe, preset=origin, **resets)

    def settings(self) -> dict[str, Any]:
        """Every setting by name."""
        return {name: getattr(self, name) for name in SETTINGS}


SETTINGS = tuple(field.name for field in dataclasses.fields(Recipe) if "help" in field.metadata)


def _several(values: object) -> tuple[object, ...]:
    """One value, or several, as a tuple."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return tuple(values)
    return (values,)


class Preset(NamedTuple):
    recipe: Recipe
    about: str
    operations: float  # of all the matrix products in training, to two digits


def _preset(about: str, operations: float, base: dict[str, Any], *row: Any, **more: Any) -> Preset:
    names = (
        "subsample",
        "corruption",
        "decay_every",
        "learning_rate",
        "batch_size",
        "warmup",
        "epochs",
    )
    settings: dict[str, Any] = {"sampling": "subsample"} | base
    settings |= dict(zip(names, row, strict=True)) | more
    return Preset(Recipe(**settings), about, operations)


_CIFAR = {
    "dataset": "cifar10",
    "network": "cnn",
    "parameterization": "standard",
    "widths": (8, 16, 32, 64, 128, 512, 1024, 2048, 4096),
}
_MNIST = {"dataset": "mnist"}
_DEEP = {"dataset": "mnist", "parameterization": "maximal_update", "widths": DECADES[:-1]}
_FASHION = {"dataset": "fashion_mnist"}
_HOUSING = {"dataset": "california_housing"}
_DIGITS = {"dataset": "digits", "widths": (4, 8, 16, 32, 64, 128, 256)}
_MNIST1D = {
    "dataset": "mnist1d",
    "sampling": "halves",
    "input_bias": True,
    "widths": (4, 8, 16, 24, 32, 40, 64, 128, 256, 512),
}

# The numbers follow Table 3's columns: subsample, corruption, scheduler steps, learning rate,
# batch size, warm-up epochs, epochs.
# fmt: off
_TABLE = {
    "digits": _preset("8 x 8 digits; needs no download", 2.9e12,
        _DIGITS, 0.5, 0.2, 5, 0.15, 600, 100, 600),
    "mnist1d": _preset("MNIST-1D in pairs of halves; needs no download", 1.2e13,
        _MNIST1D, 0.5, 0.15, 2, 0.5, 250, 10, 500),
    "cifar10": _preset("the CNN as the paper describes it", 1.3e18,
        _CIFAR, 0.1, 0.1, 5, 0.1, 256, 100, 1000),
    "cifar10_pooled": _preset("the same, padded and max-pooled", 4.4e17,
        _CIFAR, 0.1, 0.1, 5, 0.1, 256, 100, 1000, network="cnn_pooled"),
    "mnist": _preset("full batch, corrupt labels", 5.8e17,
        _MNIST, 0.9, 0.2, 50, 1.2, 54001, 1000, 10000),
    "mnist_corrupt_large": _preset("corrupt labels, 90% of the rows", 5.8e16,
        _MNIST, 0.9, 0.2, 5, 0.6, 4096, 100, 1000),
    "mnist_corrupt_low": _preset("corrupt labels, 10% of the rows", 6.4e15,
        _MNIST, 0.1, 0.2, 5, 0.15, 512, 100, 1000),
    "mnist_clean_large": _preset("clean labels, 90% of the rows", 1.2e16,
        _MNIST, 0.9, 0.0, 5, 0.6, 4096, 100, 200),
    "mnist_clean_low": _preset("clean labels, 10% of the rows", 1.3e15,
        _MNIST, 0.1, 0.0, 5, 0.15, 512, 100, 200),
    "mnist_standard": _preset("standard parameterization", 1.2e16,
        _MNIST, 0.9, 0.0, 5, 0.4, 4096, 100, 200, parameterization="standard"),
    "mnist_two_layer": _preset("two layers, the second one swept", 4.0e15,
        _DEEP, 0.9, 0.0, 0, 0.05, 4096, 100, 500, before=(100,)),
    "mnist_two_layer_fixed": _preset("two layers, the first one swept", 8.4e15,
        _DEEP, 0.9, 0.0, 0, 0.05, 4096, 100, 500, after=(100,)),
    "fashion_mnist": _preset("corrupt labels, 90% of the rows", 5.8e16,
        _FASHION, 0.9, 0.2, 5, 0.4, 4096, 100, 1000),
    "california_housing": _preset("regression, 90% of the rows", 4.3e14,
        _HOUSING, 0.9, 0.0, 5, 0.15, 4096, 0, 2000),
    "california_housing_low": _preset("regression, 1% of the rows", 3.6e12,
        _HOUSING, 0.01, 0.0, 0, 0.04, 4096, 0, 1500),
    "california_housing_standard": _preset("regression, standard parameterization", 2.2e14,
        _HOUSING, 0.9, 0.0, 5, 0.0007, 2048, 0, 1000, parameterization="standard"),
}
# fmt: on
_TUNED = frozenset({"learning_rate", "corruption"})
PRESETS = {
    name: row._replace(recipe=dataclasses.replace(row.recipe, preset=Origin(name, _TUNED)))
    for name, row in _TABLE.items()
}

# For data that has no preset. Without a bias, a ReLU network sees only an input's direction.
GENERAL = Recipe(
    widths=(4, 8, 16, 32, 64, 128, 256),
    epochs=200,
    batch_size=256,
    input_bias=True,
    warmup=20,
    decay_every=1,
)


def preset(name: str | None = None, **changes: Any) -> Recipe:
    """A preset with some settings changed.

    Args:
        name: A key of `PRESETS`. By default the dataset's own preset, or else general settings.
        changes: Fields of `Recipe`.

    Returns:
        A recipe for `sweep`.

    Example:
        >>> import bvdjax
        >>> bvdjax.preset("mnist_corrupt_low", trials=5).subsample
        0.1
    """
    dataset = str(changes.get("dataset", "digits"))
    if name is None and dataset not in PRESETS:
        return GENERAL.replace(**changes)
    checks.one_of("preset", name or dataset, PRESETS)
    return PRESETS[name or dataset].recipe.replace(**changes)
