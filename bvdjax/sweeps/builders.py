"""The model at a point of a sweep: the recipe's own network, or what the user's `model=` gives."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping

import numpy as np

from bvdjax import checks
from bvdjax.models.adapters import is_model
from bvdjax.models.networks import CNN, MLP, Network
from bvdjax.reading.evaluate import is_estimator
from bvdjax.sweeps.recipe import Recipe
from bvdjax.types import UserModel

REQUIRED = inspect.Parameter.empty
# A network's outputs are rescaled if the targets' standard deviation is under LEAST_SPREAD, or if
# their mean is over MOST_OFFSET deviations from 0.
LEAST_SPREAD = 0.25
MOST_OFFSET = 5


def network(recipe: Recipe, outputs: int, width: int) -> Network:
    """The recipe's network at one width."""
    kind = recipe.parameterization
    dtype = "bfloat16" if recipe.precision == "bfloat16" else "float32"
    if recipe.network != "mlp":
        pooled = recipe.network == "cnn_pooled"
        return CNN(width=width, pooled=pooled, outputs=outputs, parameterization=kind, dtype=dtype)
    widths = (*recipe.before, width, *recipe.after)
    return MLP(
        width=widths[-1],
        inner=widths[:-1],
        input_bias=recipe.input_bias,
        outputs=outputs,
        parameterization=kind,
        dtype=dtype,
    )


def in_units_of(y: np.ndarray, weights: np.ndarray | None, model: Network) -> Network:
    """The network with outputs on the targets' scale, if no rate would bring them there."""
    y = (y if weights is None else y[weights > 0]).reshape(-1, model.outputs).astype(np.float64)
    means, spread = y.mean(axis=0), float(np.sqrt(y.var(axis=0).mean()))
    is_reachable = spread >= LEAST_SPREAD and np.abs(means).max() <= MOST_OFFSET * spread
    if is_reachable or spread == 0 or checks.is_one_hot(y):
        return model
    return model.clone(output_scale=spread, output_offsets=tuple(means.tolist()))


@dataclasses.dataclass(frozen=True)
class Builder:
    """A sweep's `model=`: a function that returns a model, a scikit-learn estimator, or a model."""

    given: UserModel

    def __post_init__(self) -> None:
        if not (self.is_fixed or is_estimator(self.given) or callable(self.given)):
            raise ValueError(
                f"model is a {type(self.given).__name__}. Pass a function of the width that "
                "returns your model: lambda width: Net(width)."
            )

    @property
    def is_fixed(self) -> bool:
        """Whether it is one JAX model, the same at every point."""
        given = self.given
        return not (inspect.isfunction(given) or is_estimator(given)) and is_model(given)

    def keywords(self) -> dict[str, object]:
        """The keywords that it names, with their defaults or `REQUIRED`."""
        if is_estimator(self.given):
            return self.given.get_params()
        return {p.name: p.default for p in self._parameters() if p.kind != p.VAR_KEYWORD}

    def takes_any_keyword(self) -> bool:
        return any(p.kind == p.VAR_KEYWORD for p in self._parameters())

    def takes_width(self, swept: Collection[str]) -> bool:
        """The width is its argument of that name, or else its first, unless `over` has that."""
        names = [p.name for p in self._parameters() if p.kind != p.VAR_KEYWORD]
        return "width" in names or bool(names and names[0] not in swept)

    def build(self, values: Mapping[str, object]) -> UserModel:
        if is_estimator(self.given):
            from sklearn.base import clone

            return clone(self.given).set_params(**values)
        if self.is_fixed:
            return self.given
        keywords = dict(values)
        by_name = any(p.name == "width" and p.kind != p.POSITIONAL_ONLY for p in self._parameters())
        first = [keywords.pop("width")] if "width" in keywords and not by_name else []
        try:
            inspect.signature(self.given).bind(*first, **keywords)
        except TypeError as error:
            raise ValueError(
                f"model cannot be called with {dict(values)}: {error}. Give each of its other "
                "arguments a default, or an entry in over."
            ) from None
        return self.given(*first, **keywords)

    def _parameters(self) -> list[inspect.Parameter]:
        if self.is_fixed or is_estimator(self.given):
            return []
        return list(inspect.signature(self.given).parameters.values())
