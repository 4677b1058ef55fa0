"""How the trials are drawn and trained. Imports no JAX, so that `--help` is quick."""

import dataclasses
import math
from typing import Any, Self

from bvdjax import checks

SOURCES = ("data", "init", "order", "noise")


def setting(default: Any, help: str) -> Any:
    """A field with the sentence that describes it, which is also its flag's help."""
    return dataclasses.field(default=default, metadata={"help": help})


def duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{seconds / size:.0f} {name}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """The settings that `train` and `sweep` take by name."""

    loss: Any = setting(None, "squared_error, cross_entropy or poisson.")
    trials: int = setting(50, "Trained copies of each network.")
    epochs: int = setting(100, "Passes over each trial's subset.")
    batch_size: int = setting(128, "Rows per step. The subset's size or more means full batch.")
    learning_rate: float | None = setting(
        None, "Of SGD; the mean field multiplies it by the width. Unset: from the data, or 0.01."
    )
    momentum: float = setting(0.9, "Of SGD, in PyTorch's form.")
    warmup: int = setting(0, "Epochs over which the rate rises linearly.")
    decay_every: int = setting(0, "Epochs between cuts of 1% to the rate after warm-up; 0: none.")
    subsample: float = setting(0.9, "The size of each trial's subset, as a share of the rows.")
    sampling: str = setting("subsample", "subsample (no repeats), bootstrap or disjoint.")
    corruption: float = setting(0.0, "The share of training labels that get another class.")
    label_noise: float = setting(0.0, "Standard deviation of noise added to regression targets.")
    seed: int = setting(0, "Decides every random draw.")
    share: tuple[str, ...] = setting(
        ("init", "noise"), "What all trials have in common, of: data, init, order, noise."
    )
    keep: str = setting("best", "Which epoch's weights count: best (lowest train loss) or last.")
    record: tuple[int, ...] = setting((), "Epochs at which to decompose the risk as well.")

    def __post_init__(self) -> None:
        self._set(
            **{n: checks.whole(n, getattr(self, n)) for n in ("trials", "epochs", "batch_size")},
            **{n: checks.whole(n, getattr(self, n), 0) for n in ("warmup", "decay_every", "seed")},
            momentum=checks.between("momentum", self.momentum, 0, 1),
            subsample=checks.between("subsample", self.subsample, 0, 1, "(]"),
            corruption=checks.between("corruption", self.corruption, 0, 1, "[]"),
            label_noise=checks.between("label_noise", self.label_noise, 0),
            share=tuple(sorted({self.share} if isinstance(self.share, str) else set(self.share))),
            record=checks.wholes("record", self.record, 0),
        )
        if (rate := self.learning_rate) is not None:
            self._set(learning_rate=checks.between("learning_rate", rate, 0, math.inf, "()"))
        checks.one_of("sampling", self.sampling, ("subsample", "bootstrap", "disjoint"))
        checks.one_of("rule to keep", self.keep, ("best", "last"))
        for source in self.share:
            checks.one_of("source", source, SOURCES)
        if self.record and self.record[-1] > self.epochs:
            raise ValueError(f"record has epoch {self.record[-1]}. Keep it within {self.epochs}.")

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        for name in changes:
            checks.one_of("setting", name, (field.name for field in dataclasses.fields(self)))
        return dataclasses.replace(self, **changes)
