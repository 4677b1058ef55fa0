"""How the trials are drawn and trained. Imports no JAX, so that `--help` is quick."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from bvdjax import checks

if TYPE_CHECKING:
    from bvdjax.estimators.losses import Loss

SOURCES = ("data", "init", "order", "noise")
SAMPLINGS = ("halves", "subsample", "bootstrap", "disjoint")


def setting(default: object, help: str) -> Any:
    """A dataclass field with the sentence that describes it, which is also its flag's help."""
    return dataclasses.field(default=default, metadata={"help": help})


def duration(seconds: float) -> str:
    """A rough time in words, such as `3 hours`."""
    units = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{seconds / size:.0f} {name}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """The settings that `train` and `sweep` take by name. Each field carries its own description.

    Example:
        >>> from bvdjax.training.settings import Training
        >>> Training(trials=10).replace(epochs=5).settled().sampling
        'halves'
    """

    loss: "str | Loss | None" = setting(None, "squared_error, cross_entropy or poisson.")
    trials: int = setting(50, "Trained copies of each network.")
    epochs: int = setting(100, "Passes over each trial's subset.")
    steps: int | None = setting(
        None, "Train for exactly this many updates, and stretch the epochs' schedule over them."
    )
    batch_size: int = setting(128, "Rows per step. The subset's size or more means full batch.")
    learning_rate: float | None = setting(
        None, "Of SGD; the mean field multiplies it by the width. Unset: one is found that trains."
    )
    momentum: float = setting(0.9, "Of SGD, in PyTorch's form.")
    weight_decay: float = setting(
        0.0, "Of SGD: a step takes learning_rate x weight_decay of each weight, at any width."
    )
    max_step: float | None = setting(
        None,
        "Of SGD: clip the gradient so that it moves the weights by at most this share of their "
        "norm. Unset: no clipping, unless learning_rate is unset too and training needs it.",
    )
    warmup: int = setting(0, "Epochs over which the rate rises linearly.")
    decay_every: int = setting(0, "Epochs between cuts of 1% to the rate after warm-up; 0: none.")
    subsample: float | None = setting(
        None, "Each trial's share of the rows. Unset: 0.5 for halves, and otherwise 0.9."
    )
    sampling: str | None = setting(
        None,
        "halves (pairs of disjoint subsets), subsample (overlapping), bootstrap or disjoint. "
        "Unset: halves, or subsample if a trial has over half of the rows.",
    )
    corruption: float = setting(0.0, "The share of training labels that get another class.")
    label_noise: float = setting(0.0, "Standard deviation of noise added to regression targets.")
    seed: int = setting(0, "Decides every random draw.")
    share: tuple[str, ...] = setting(
        ("init", "noise"), "What all trials have in common, of: data, init, order, noise."
    )
    keep: str = setting(
        "best", "Which epoch's weights count: best (lowest validation or else train loss) or last."
    )
    patience: int | None = setting(
        None, "Stop a trial after this many epochs without a new best loss."
    )
    record: tuple[int, ...] = setting((), "Epochs at which to decompose the risk as well.")

    def __post_init__(self) -> None:
        self._set(
            **{n: checks.whole(n, getattr(self, n)) for n in ("trials", "epochs", "batch_size")},
            **{n: checks.whole(n, getattr(self, n), 0) for n in ("warmup", "decay_every", "seed")},
            momentum=checks.between("momentum", self.momentum, 0, 1),
            weight_decay=checks.between("weight_decay", self.weight_decay, 0),
            corruption=checks.between("corruption", self.corruption, 0, 1, "[]"),
            label_noise=checks.between("label_noise", self.label_noise, 0),
            share=tuple(sorted({self.share} if isinstance(self.share, str) else set(self.share))),
            record=checks.wholes("record", self.record, 0),
        )
        if self.steps is not None:
            self._set(steps=checks.whole("steps", self.steps))
        if self.patience is not None:
            self._set(patience=checks.whole("patience", self.patience))
        if (rate := self.learning_rate) is not None:
            self._set(learning_rate=checks.between("learning_rate", rate, 0, ends="()"))
        if self.max_step is not None:
            self._set(max_step=checks.between("max_step", self.max_step, 0, ends="()"))
        if self.subsample is not None:
            self._set(subsample=checks.between("subsample", self.subsample, 0, 1, "(]"))
        if self.sampling is not None:
            checks.one_of("sampling", self.sampling, SAMPLINGS)
        checks.one_of("rule to keep", self.keep, ("best", "last"))
        for source in self.share:
            checks.one_of("source", source, SOURCES)
        self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        if self.sampling == "halves" and self.subsample and self.subsample > 0.5:
            raise ValueError(
                f"Two disjoint subsets cannot each have {self.subsample} of the rows. Pass "
                "subsample=0.5 or less, or sampling='subsample'."
            )
        if self.patience and self.keep == "last":
            raise ValueError("patience= counts from the best epoch. Leave out keep='last'.")
        if self.record and self.steps is None and self.record[-1] > self.epochs:
            raise ValueError(f"record has epoch {self.record[-1]}. Keep it within {self.epochs}.")

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        for name in changes:
            checks.one_of("setting", name, (field.name for field in dataclasses.fields(self)))
        return dataclasses.replace(self, **changes)

    def settled(self) -> Self:
        """A copy in which `sampling` and `subsample` have values."""
        pairs_fit = self.subsample is None or self.subsample <= 0.5
        sampling = self.sampling or ("halves" if pairs_fit else "subsample")
        subsample = self.subsample or (0.5 if sampling == "halves" else 0.9)
        return self.replace(sampling=sampling, subsample=subsample)
