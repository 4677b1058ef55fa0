"""The decomposition of a test set that arrives in batches."""

import warnings

import numpy as np

from bvdjax.estimators.arguments import checked
from bvdjax.estimators.blocks import all_finite, join, measure
from bvdjax.estimators.decomposition import Decomposition, summarise
from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.margins import Margins
from bvdjax.estimators.readout import Readout
from bvdjax.types import ArrayLike


class Estimate:
    """Accumulates the terms over batches of examples. The options are those of `decompose`."""

    def __init__(
        self,
        loss: str | Loss,
        *,
        per_example: bool = False,
        per_member: bool = False,
        unbiased: bool = False,
        pairs: bool = False,
        member_weights: ArrayLike = None,
        groups: ArrayLike = None,
        expected_examples: int | None = None,
        progress: bool = True,
    ) -> None:
        if per_example and per_member:
            raise ValueError("Pass per_example= or per_member=, not both.")
        self.loss, self.per_example, self.per_member = get_loss(loss), per_example, per_member
        self.unbiased, self.pairs = unbiased, pairs
        self.member_weights, self.groups = member_weights, groups
        self._margins: dict[str, Margins] = {}
        self._weights: list[np.ndarray] = []

    def add(
        self,
        members: Readout | ArrayLike,
        targets: ArrayLike,
        truth: ArrayLike = None,
        weights: ArrayLike = None,
        tokens: int = 1,
    ) -> None:
        """Take in one batch, whose examples are rows of `tokens` tokens each, flattened."""
        padding = weights is not None and not np.any(weights)
        problem, loss = checked(
            members,
            np.zeros(len(targets), int) if padding and self.loss.takes_labels else targets,
            self.loss,
            truth=None if padding else truth,
            example_weights=None if padding else weights,
            member_weights=self.member_weights,
            groups=self.groups,
        )
        problem = problem._replace(example_weights=problem.example_weights * (not padding))
        batch = measure(problem, loss, self.per_member)
        self._margins = join([self._margins, batch])
        self._weights.append(problem.example_weights)

    def result(self) -> Decomposition:
        """The decomposition of every example so far."""
        if not all_finite(self._margins):
            warnings.warn(
                f"Some units' {self.loss.name} loss overflows or leaves its domain, so some terms "
                "are not finite. Merge the units with groups=, or use a narrower network.",
                stacklevel=3,
            )
        return summarise(
            self._margins,
            np.concatenate(self._weights),
            self.loss,
            per_example=self.per_example,
            per_member=self.per_member,
            unbiased=self.unbiased,
        )
