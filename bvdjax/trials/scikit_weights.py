"""The fitted estimators of all trials, and how they are stored and read back."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from bvdjax.estimators.losses import Loss
from bvdjax.reading import scikit_members, scikit_targets
from bvdjax.reading.batches import TestSet
from bvdjax.reading.reader import Reader
from bvdjax.reading.scikit_models import ScikitReader, reader_for
from bvdjax.reading.scikit_outputs import Classes, Estimator, Table, expected_targets, predictor
from bvdjax.trials.archive import Archive
from bvdjax.trials.trials import Unstorable
from bvdjax.types import ArrayLike


@dataclasses.dataclass(frozen=True)
class FittedEstimators:
    """What `JaxWeights` is to a JAX model, for scikit-learn estimators.

    Attributes:
        variables: Each trial's fitted estimator.
        classes: A classifier's labels, in the order of the outputs.
        loss: The trials' own loss, which decides the scale of the outputs.
        probe: A few training rows, on which a stored estimator must predict what it once did.
    """

    variables: list[Estimator]
    classes: Classes | None
    loss: Loss
    probe: Table

    def at(self, record: int) -> Self:
        raise ValueError("An estimator has no recorded epochs. Leave out epoch=.")

    def reader(self, order: Sequence[int] | None = None) -> Reader:
        return ScikitReader(self._ordered(order), self.classes, self.loss)

    def reading(
        self, test_set: TestSet, loss: Loss, order: Sequence[int] | None = None
    ) -> tuple[Reader, TestSet]:
        """A reader for any loss, and the test set with its labels numbered."""
        return reader_for(self._ordered(order), self.classes, loss, test_set)

    def targets(self, y: ArrayLike, weights: ArrayLike, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A test set's checked targets and weights."""
        return scikit_targets.estimator_targets(y, weights, self.loss, rows, self.classes)

    def _ordered(self, order: Sequence[int] | None) -> list[Estimator]:
        return self.variables if order is None else [self.variables[trial] for trial in order]

    def archived(self) -> Archive:
        from bvdjax.trials import scikit_storage  # skops takes a while to import

        first = self.variables[0]
        try:
            arrays = {"probe": scikit_storage.dump_rows(self.probe)}
            arrays["outputs"] = fine_outputs(
                first, scikit_storage.load_rows(arrays["probe"]), self.classes
            )
            description = {"library": "scikit-learn", "labels": self.classes}
            for trial, model in enumerate(self.variables):
                arrays[f"estimators/{trial}"] = scikit_storage.dumps(model)
                if trial == 0:  # what cannot be read back is not stored
                    self.from_archive(Archive(description, arrays), first, self.loss)
        except Exception as error:  # an estimator's own code runs here, and may raise anything
            raise Unstorable(
                f"{type(first).__name__} cannot be stored without a pickle ({error}). To keep it, "
                "pass trials.variables to joblib.dump."
            ) from error
        return Archive(description, arrays)

    @classmethod
    def from_archive(cls, archive: Archive, given: Estimator | None, loss: Loss | None) -> Self:
        from bvdjax.trials import scikit_storage

        stored, classes = archive.section("estimators"), archive.description["labels"]
        models = [scikit_storage.loads(stored[str(trial)], given) for trial in range(len(stored))]
        probe, then = scikit_storage.load_rows(archive.arrays["probe"]), archive.arrays["outputs"]
        now = fine_outputs(models[0], scikit_storage.load_rows(archive.arrays["probe"]), classes)
        if not np.allclose(now, then, 1e-6, 1e-4 * np.ptp(then), equal_nan=True):
            raise ValueError(
                "model is not the one that was trained: with its classes and functions the stored "
                "estimators predict something else. Pass that model."
            )
        return cls(models, classes, scikit_targets.estimator_loss(loss), probe)


def fine_outputs(model: Estimator, x: Table, classes: Classes | None) -> np.ndarray:
    """The predictions that tell most about a model: its probabilities, if it has any."""
    return expected_targets(model, x, classes, voting=not hasattr(model, "predict_proba"))


def count_parameters(model: Estimator) -> float:
    """The weights of a linear model or network, or the leaves of trees. NaN for other models."""
    model = predictor(model)
    if hasattr(model, "tree_"):
        return model.tree_.n_leaves
    if isinstance(model, scikit_members.NETWORKS):
        return sum(map(np.size, [*model.coefs_, *model.intercepts_]))
    if isinstance(model, scikit_members.HISTOGRAM_BOOSTED):
        return sum(tree.get_n_leaf_nodes() for stage in model._predictors for tree in stage)
    if isinstance(parts := getattr(model, "estimators_", None), list | np.ndarray):
        return sum(map(count_parameters, parts.flat if isinstance(parts, np.ndarray) else parts))
    if hasattr(model, "coef_") and hasattr(model, "intercept_"):
        intercepts = np.size(model.intercept_) if getattr(model, "fit_intercept", True) else 0
        return np.size(model.coef_) + intercepts
    return np.nan
