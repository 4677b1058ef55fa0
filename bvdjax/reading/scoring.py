"""Pairing a reader's members with their targets, ready for the estimators."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bvdjax import checks
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.losses import CrossEntropy, Loss
from bvdjax.estimators.terms import TERMS
from bvdjax.models import examples
from bvdjax.reading.batches import FORMS, IGNORED_LABEL, TestBatch, TestSet, count_rows
from bvdjax.reading.reader import Members, Reader, flattened, trial_output_shape
from bvdjax.types import ArrayLike

MOST_TARGET_VALUES = 2**24  # in a piece, where labels become one-hot rows


class Piece(NamedTuple):
    """Some rows of a test set, with their tokens on one axis of examples."""

    members: Members
    targets: np.ndarray
    truth: np.ndarray | None
    weights: np.ndarray
    tokens: int

    def add_to(self, estimate: Estimate) -> None:
        """Hand these examples to an estimate."""
        estimate.add(
            self.members, self.targets, truth=self.truth, weights=self.weights, tokens=self.tokens
        )


class Scoring:
    """One pass through a test set.

    Attributes:
        pieces: Every example in order, a few rows at a time. The first piece is read at once.
        expected_examples: The size of the test set, judged by its first batch. It is None for an
            iterable with no length.
    """

    def __init__(self, reader: Reader, test_set: TestSet, loss: Loss, depth: int) -> None:
        self._reader, self._test_set, self._loss = reader, test_set, loss
        self._depth = checks.whole("depth", depth)
        if loss.votes and depth != 1:
            raise ValueError(
                f"Under {loss.name} each network casts one vote, so it has no layers to choose "
                "from. Leave out depth=, or pass loss='cross_entropy'."
            )
        self.expected_examples: int | None = None
        self._is_listed: list[np.ndarray] = []
        self._has_weight = False
        pieces = self._pieces()
        self.pieces = itertools.chain([next(pieces)], pieces)

    def _pieces(self) -> Iterator[Piece]:
        for batch in self._test_set.batches:
            yield from self._pieces_of(batch)
        if not self._is_listed:
            raise ValueError("There are no batches. A generator can be gone through only once.")
        if not self._has_weight:
            raise ValueError(
                f"No example counts: each has weight 0 or the label {IGNORED_LABEL}. Check the "
                "weights and the labels."
            )

    def without_padding[Result: Decomposition](self, result: Result, *more_terms: str) -> Result:
        """Drop the tokens that have no label from a result that has terms per example."""
        is_listed = np.concatenate(self._is_listed)
        terms = {name: getattr(result, name)[is_listed] for name in (*TERMS, *more_terms)}
        return dataclasses.replace(result, **terms)

    def _pieces_of(self, batch: TestBatch) -> Iterator[Piece]:
        if batch.y is None:
            raise ValueError(f'x has the keys {list(batch.x)}, and no "labels". Pass y=. {FORMS}')
        targets, first = None, 0
        for members, (rows, *tokens, outputs) in self._read(batch):
            if targets is None:  # only now, so that a fault in the model is not blamed on them
                targets = _Targets(batch, self._loss, tuple(tokens), outputs)
                self._note(targets)
            step = rows
            if targets.is_encoded:
                step = max(1, MOST_TARGET_VALUES // math.prod([*tokens, outputs]))
            for start in range(0, rows, step):
                stop = min(start + step, rows)
                part = flattened(members, slice(start, stop))
                yield targets.piece(part, slice(first + start, first + stop))
            first += rows

    def _note(self, targets: "_Targets") -> None:
        if self._test_set.length and not self._is_listed:
            self.expected_examples = self._test_set.length * targets.weights.size
        self._is_listed.append(targets.is_listed.ravel())
        self._has_weight |= bool(targets.weights.any())

    def _read(self, batch: TestBatch) -> Iterator[tuple[Members, tuple[int, ...]]]:
        """The members on some rows at a time, and the shape of a trial's outputs there."""
        if not self._loss.votes:
            for members in self._reader.members(batch.x, self._depth):
                yield members, trial_output_shape(members)
            return
        for outputs in self._reader.outputs(batch.x):
            checks.finite("The model's output", outputs)
            if not self._is_listed:
                self._check_scores(outputs, batch)
            # Each trial is one member, whose only output is its vote.
            yield outputs.argmax(-1)[:, None, ..., None], outputs.shape[1:]

    def _check_scores(self, outputs: np.ndarray, batch: TestBatch) -> None:
        if outputs.shape[-1] == 1:
            raise ValueError(
                f"{self._loss.name} needs an output for each class, but the model has one, which "
                "is not read as a binary logit. Pass a loss for values, such as "
                "loss='squared_error'."
            )
        if outputs.shape[-1] == 2 and not outputs[..., 0].any():
            # One output z is being read as the logits (0, z), which is wrong if it is a
            # probability in a form that was not recognised. Reading the members refuses that.
            next(self._reader.members(batch.x))


class _Targets:
    """A batch's checked targets `[row, token, output or label]` and weights `[row, token]`."""

    def __init__(self, batch: TestBatch, loss: Loss, tokens: tuple[int, ...], outputs: int) -> None:
        self._votes, self._outputs = loss.votes, outputs
        self._shape = (count_rows(batch.x), *tokens)
        y = checks.as_numpy("y", batch.y)
        has_labels = outputs > 1 and y.shape in (self._shape, (*self._shape, 1))
        self.is_encoded = has_labels and loss.quadratic and y.dtype.kind in "biu"
        self._loss = CrossEntropy() if loss.votes or self.is_encoded else loss

        is_labelled = np.ones(self._shape, bool)
        if has_labels and self._loss.takes_labels and y.dtype.kind in "if":
            is_labelled = y.reshape(self._shape) != IGNORED_LABEL
        self._token_weights = self._per_token(batch.weights) * is_labelled
        # Terms per example line up with the weights, if the user gave some.
        self.is_listed = is_labelled if batch.weights is None else np.ones_like(is_labelled)
        self.weights = self._token_weights.reshape(len(is_labelled), -1)
        self._y = self._fitted(y)
        self._truth = None if batch.truth is None else checks.as_numpy("truth", batch.truth)
        if self._truth is not None:
            self._truth = self._fitted(self._truth, loss)

    def _per_token(self, weights: ArrayLike) -> np.ndarray:
        if weights is None:
            return np.ones(self._shape)
        weights = checks.as_numpy("weights", weights)
        if weights.shape not in (self._shape, self._shape[:1]):
            raise ValueError(f"weights has shape {weights.shape}. Pass the shape {self._shape}.")
        checks.finite("weights", weights)
        return weights.repeat(math.prod(self._shape) // weights.size).reshape(self._shape) * 1.0

    def _fitted(self, y: np.ndarray, loss: Loss | None = None) -> np.ndarray:
        loss, (rows, *tokens) = loss or self._loss, self._shape
        if not self.weights.any():  # nothing counts, so any valid targets will do
            return np.zeros((*self.weights.shape, 1 if loss.takes_labels else self._outputs), int)
        if self._votes and y.shape == (*self._shape, self._outputs):
            y = y.argmax(-1)
        return examples.targets(y, self._token_weights, loss, rows, (*tokens,), self._outputs)[0]

    def piece(self, members: Members, rows: slice) -> Piece:
        """The piece that has these members on these rows."""
        weights = self.weights[rows]
        y = self._y[rows].reshape(weights.size, -1)
        truth = None if self._truth is None else self._truth[rows].reshape(weights.size, -1)
        if self.is_encoded:
            y = (y == np.arange(self._outputs)).astype(np.float32)
        if self._votes:
            members, y = np.asarray(members)[..., 0], y[:, 0]
        return Piece(members, y, truth, weights.ravel(), weights.shape[1])
