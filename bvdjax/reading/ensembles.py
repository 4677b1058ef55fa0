"""Deep ensembles, whose members are whole networks."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bvdjax import checks
from bvdjax.estimators.decomposition import Decomposition
from bvdjax.estimators.estimate import Estimate
from bvdjax.estimators.losses import Loss, get_loss
from bvdjax.estimators.readout import Readout
from bvdjax.reading.batches import as_test_set
from bvdjax.reading.reader import Members, Reader, flattened, trial_output_shape
from bvdjax.reading.scoring import Piece, Scoring
from bvdjax.types import ArrayLike, Inputs

if TYPE_CHECKING:
    import pandas as pd

MOST_OUTPUT_VALUES = 2**24  # of all networks at once


@dataclasses.dataclass(frozen=True, repr=False)
class EnsembleDecomposition(Decomposition):
    """The terms of deep ensembles. A trial is an ensemble, and its members are whole networks.

    `diversity` is therefore the diversity between the networks.

    Attributes:
        within: The diversity of each network's units about that network's own output. It is an
            array under `per_example`, and NaN under `zero_one`, where units cast no votes.
        within_standard_error: The standard error of the mean of `within`.

    Example:
        >>> import bvdjax, jax, numpy as np
        >>> x, net = np.linspace(-1, 1, 20)[:, None], bvdjax.MLP(width=4, outputs=1)
        >>> seeds = [net.init(jax.random.key(seed), x) for seed in range(4)]
        >>> result = bvdjax.decompose_model(net, seeds, x, x, "squared_error", ensemble=2)
        >>> result.trials, result.members, result.between + result.within == result.unit_diversity
        (2, 2, True)
    """

    within: float | np.ndarray = dataclasses.field(kw_only=True)
    within_standard_error: float = dataclasses.field(kw_only=True)

    @property
    def between(self) -> float | np.ndarray:
        """The diversity of the networks about their ensemble's output, which is `diversity`."""
        return self.diversity

    @property
    def unit_diversity(self) -> float | np.ndarray:
        """The diversity of all of an ensemble's units about its output: `between + within`."""
        return self.between + self.within

    def to_pandas(self) -> "pd.DataFrame":
        """The table of a `Decomposition`, with `between` and `within` added."""
        table = super().to_pandas()
        if np.ndim(self.risk):
            return table.assign(between=self.between, within=self.within)
        table.loc["between"] = table.loc["diversity"]
        table.loc["within"] = {"value": self.within, "standard_error": self.within_standard_error}
        return table


def decompose_ensembles(
    reader: Reader,
    x: Inputs,
    y: ArrayLike,
    loss: str | Loss,
    size: int,
    *,
    weights: ArrayLike = None,
    truth: ArrayLike = None,
    member_weights: ArrayLike = None,
    groups: ArrayLike = None,
    per_example: bool = False,
    per_member: bool = False,
    unbiased: bool = False,
    pairs: bool = False,
    depth: int = 1,
    progress: bool = True,
) -> EnsembleDecomposition:
    """Decompose ensembles of `size` consecutive trials each. The options are `decompose_model`'s.

    An ensemble averages its networks' outputs, which under `cross_entropy` are logits. Under
    `zero_one` it takes their majority vote.
    """
    loss = get_loss(loss)
    if reader.trials % checks.whole("ensemble", size):
        raise ValueError(
            f"The {reader.trials} networks do not make whole ensembles of {size}. Pass an "
            "ensemble= that divides their number."
        )
    if member_weights is not None or groups is not None:
        raise ValueError(
            "An ensemble's networks count equally, and one by one. Leave out member_weights= and "
            "groups=, or leave out ensemble=."
        )
    scoring = Scoring(reader, as_test_set(x, y, weights, truth), loss, depth)
    expected = scoring.expected_examples
    ensembles = Estimate(
        loss,
        per_example=per_example,
        per_member=per_member,
        unbiased=unbiased,
        pairs=pairs,
        expected_examples=expected,
        progress=progress and loss.votes,
    )
    networks = Estimate(
        loss, per_example=per_example, expected_examples=expected, progress=progress
    )
    for piece in scoring.pieces:
        if not loss.votes:
            piece.add_to(networks)
        for part in _whole_networks(piece, loss):
            by_ensemble = np.asarray(part.members).reshape(-1, size, *np.shape(part.members)[1:])
            part._replace(members=by_ensemble).add_to(ensembles)

    terms = ensembles.result()
    within, error = (np.full_like(terms.risk, np.nan) if per_example else np.nan), np.nan
    if not loss.votes:
        units = networks.result()
        within, error = units.diversity, units.standard_error.diversity
    result = EnsembleDecomposition(**vars(terms), within=within, within_standard_error=error)
    return scoring.without_padding(result, "within") if per_example else result


def _whole_networks(piece: Piece, loss: Loss) -> Iterator[Piece]:
    """The piece in parts, with each network's outputs `[network, example, ...]` as its members."""
    if loss.votes:
        yield piece._replace(members=np.asarray(piece.members)[:, 0])
        return
    examples, outputs = trial_output_shape(piece.members)
    networks = len(piece.members.hidden if isinstance(piece.members, Readout) else piece.members)
    step = piece.tokens * max(1, MOST_OUTPUT_VALUES // (networks * piece.tokens * outputs))
    for start in range(0, examples, step):
        part = slice(start, start + step)
        truth = None if piece.truth is None else piece.truth[part]
        means = _means(flattened(piece.members, part))
        yield Piece(means, piece.targets[part], truth, piece.weights[part], piece.tokens)


def _means(members: Members) -> np.ndarray:
    """Each network's outputs in float64, so that the two diversities add up to the last digits."""
    if not isinstance(members, Readout):
        return np.asarray(members).mean(1, dtype=np.float64)
    factors = zip(np.asarray(members.hidden), np.asarray(members.kernel))
    outputs = np.stack([hidden.astype(float) @ kernel.astype(float) for hidden, kernel in factors])
    return outputs if members.bias is None else outputs + np.asarray(members.bias, float)[:, None]
