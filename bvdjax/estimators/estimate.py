"""The float64 decomposition of a test set that arrives in batches."""

import contextlib

import numpy as np

from bvdjax import checks
from bvdjax.estimators import corrections
from bvdjax.estimators.arguments import Problem, make_problem
from bvdjax.estimators.blocks import Blocks
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.margins import Margins
from bvdjax.estimators.methods import ROWS
from bvdjax.estimators.readout import Readout
from bvdjax.estimators.terms import TERMS, Terms
from bvdjax.estimators.uncertainty import UNKNOWN, replicates, uncertainty
from bvdjax.progress import Bar
from bvdjax.types import ArrayLike


class Estimate:
    """Accumulates the terms over batches of examples, so that no batch need be kept.

    Args:
        loss: As for `decompose`, as are the options that are not listed here.
        expected_examples: About how many examples all the batches have. It helps to choose the
            method, and gives one progress bar for the whole, in place of one for each batch.

    Example:
        >>> estimate = Estimate("squared_error")
        >>> for target in 0.0, 1.0:
        ...     estimate.add([[[1.0], [3.0]], [[3.0], [5.0]]], [target])
        >>> estimate.result().risk
        7.5
    """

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
        self.loss = get_loss(loss)
        if per_example and per_member:
            raise ValueError("Pass per_example= or per_member=, not both.")
        if unbiased and self.loss.votes:
            raise ValueError(f"{self.loss.name} has no such correction. Leave out unbiased=.")
        self._per_example, self._per_member = per_example, per_member
        self._unbiased, self._pairs = unbiased, pairs
        self._member_weights, self._groups = member_weights, groups
        self._expected, self._progress = expected_examples, progress
        self._blocks = Blocks(per_member, progress)
        self._open_bars, self._bar = contextlib.ExitStack(), Bar(None, "", show=False)
        self._layout: tuple[int, int, int] | None = None  # trials, members and outputs
        # Sums over all the examples so far, with `ROWS` on their first axis.
        self._by_trial = self._by_member = np.zeros((len(ROWS), 1))
        # For each batch.
        self._by_example: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self._row_lengths: list[np.ndarray] = []
        self._examples = 0

    def add(
        self,
        members: Readout | ArrayLike,
        targets: ArrayLike,
        truth: ArrayLike = None,
        weights: ArrayLike = None,
        tokens: int = 1,
    ) -> None:
        """Take in one batch, of any size. Its weights may all be 0.

        Args:
            members: A `Readout`, or `[trial, member, example[, output]]`.
            targets: `[example]` or `[example, output]`.
            truth: Like `targets`: their true conditional mean.
            weights: `[example]`, on one scale for all the batches.
            tokens: How many consecutive examples make up one row of the test set.
        """
        weights = weights if weights is None else checks.as_numpy("example_weights", weights)
        problem, loss = None, self.loss
        if weights is None or weights.ndim != 1 or weights.any():
            problem, loss = make_problem(
                members,
                targets,
                self.loss,
                truth=truth,
                example_weights=weights,
                member_weights=self._member_weights,
                groups=self._groups,
            )
            self._check_layout(problem)
            weights = problem.example_weights
        if len(weights) % checks.whole("tokens", tokens):
            raise ValueError(
                f"{len(weights)} examples do not make whole rows of {tokens} tokens. Pass tokens= "
                "the length of every row, and give padding the weight 0."
            )
        if not self._examples or self._expected is None:
            self._open_bars.close()
            bar = Bar(self._expected or len(weights), "Decomposing", self._progress)
            self._bar = self._open_bars.enter_context(bar)
        self._examples += len(weights)
        self._bar.skip(len(weights) - int(np.count_nonzero(weights)))
        by_example = np.zeros((len(ROWS), len(weights)))
        if problem is not None:
            self._compute(problem, loss, by_example)
        self._by_example.append(by_example)
        self._weights.append(weights)
        self._row_lengths.append(np.full(len(weights) // tokens, tokens))

    def _check_layout(self, problem: Problem) -> None:
        trials, members, _, outputs = problem.shape
        if self._unbiased and trials == 1:
            raise ValueError("One trial has no variance to correct. Leave out unbiased=.")
        if self._layout not in (None, (trials, members, outputs)):
            raise ValueError(
                f"This batch has {trials} trials, {members} members and {outputs} outputs, but the "
                f"first had {self._layout}. Pass the same members in every batch."
            )
        self._layout = trials, members, outputs

    @np.errstate(invalid="ignore", over="ignore")
    def _compute(self, problem: Problem, loss: Loss, by_example: np.ndarray) -> None:
        """Add a batch to the sums, and fill in its terms `by_example`."""
        pairs = self._pairs and problem.shape.trials > 1
        in_all = max(self._expected or 0, self._examples)
        for examples, block in self._blocks.margins(problem, loss, pairs, in_all):
            self._by_trial = self._by_trial + block.by_trial
            self._by_member = self._by_member + block.by_member
            by_example[:, examples] = block.by_example
            self._bar.advance(len(examples))

    @property
    def finite(self) -> bool:
        """Whether every term of every example so far is finite."""
        return all(np.isfinite(batch).all() for batch in self._by_example)

    @np.errstate(invalid="ignore", over="ignore")
    def result(self) -> Decomposition:
        """The decomposition of all the examples so far. It warns if some terms are not finite."""
        self._open_bars.close()
        if self._layout is None:
            raise ValueError("No example has a weight above 0. Pass at least one that has.")
        trials, weights = self._layout[0], np.concatenate(self._weights)
        self._warn(trials)
        total, by_example = weights.sum(), np.concatenate(self._by_example, axis=1)
        margins = map(Margins, self._by_trial / total, self._by_member / total, by_example)
        terms = dict(zip(ROWS, margins))
        pairs = self._pairs and trials > 1
        if pairs:
            terms = corrections.within_pairs(terms, self.loss)
        elif self._unbiased:
            terms = corrections.unbiased_variances(terms)

        shares, lengths = weights / total, np.concatenate(self._row_lengths)
        rows = np.arange(len(lengths)).repeat(lengths)
        errors = dict.fromkeys(TERMS, UNKNOWN)
        for name, values in replicates(terms, self.loss, pairs).items():
            errors[name] = uncertainty(values, np.asarray(terms[name].by_example), shares, rows)
        means = {name: float(terms[name].by_example @ weights / total) for name in TERMS}
        return Decomposition(
            **(self._arrays(terms) or means),
            standard_error=Terms(**{name: errors[name].standard_error() for name in TERMS}),
            loss=self.loss.name,
            trials=trials,
            members=self._by_member.shape[1],
            examples=int(np.count_nonzero(weights)),
            pairs=pairs and not self.loss.votes,
            _means=means,
            _uncertainties=errors,
            _caveat=corrections.caveat_of_pairs(self.loss, trials) if pairs else "",
        )

    def _arrays(self, terms: dict[str, Margins]) -> dict[str, ArrayLike]:
        """The terms by example or by member, if either was asked for."""
        if self._per_example:
            return {name: terms[name].by_example for name in TERMS}
        if self._per_member:
            return {name: terms[name].by_member for name in TERMS}
        return {}

    def _warn(self, trials: int) -> None:
        if not self.finite:  # no error, as the other terms hold and may have taken hours
            checks.warn(
                f"Some units' {self.loss.name} loss overflows or leaves its domain, so some terms "
                "are not finite. Merge the units with groups=, or use a narrower network."
            )
        if trials == 1:
            checks.warn(
                "With one trial the variances are zero by construction, and are counted as bias. "
                "Train on several subsets to measure them."
            )
