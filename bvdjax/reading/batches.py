"""A test set, in any of the forms that users have it, as a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

from bvdjax import sharding
from bvdjax.types import ArrayLike, Inputs

IGNORED_LABEL = -100  # PyTorch's and Hugging Face's mark for padding
FORMS = 'A batch is (x, y), (x, y, weights), or a dict of the model\'s inputs and "labels".'


class TestBatch(NamedTuple):
    """Some rows of a test set, not yet checked. `y` is None if the user gave no labels."""

    x: Inputs
    y: ArrayLike
    weights: ArrayLike = None
    truth: ArrayLike = None


class TestSet(NamedTuple):
    """Batches that can be gone through once, and how many there are if that is known."""

    batches: Iterator[TestBatch]
    length: int | None


def as_test_set(x: Inputs, y: ArrayLike, weights: ArrayLike, truth: ArrayLike) -> TestSet:
    """Arrays as one batch, or an iterable `x` as its batches, which are fetched when needed."""
    if isinstance(x, TestSet):
        return x
    if isinstance(x, Mapping):
        batch = _from_dict(x)
        return TestSet(iter([TestBatch(batch.x, batch.y if y is None else y, weights, truth)]), 1)
    if y is not None:
        if isinstance(x, Iterator) or hasattr(x, "batch_sampler"):  # the latter is a DataLoader
            raise ValueError(f"x is a stream of batches, so leave out y=. {FORMS}")
        return TestSet(iter([TestBatch(x, y, weights, truth)]), 1)
    if hasattr(x, "shape") or not isinstance(x, Iterable):
        raise ValueError(f"The targets are missing. Pass y=, or an iterable of batches. {FORMS}")
    if weights is not None or truth is not None:
        raise ValueError(
            "weights= and truth= go with arrays x and y, not with an iterable of batches. Give "
            "each batch its weights, as (x, y, weights)."
        )
    return TestSet(map(_from_item, sharding.in_callers_mesh(x)), _length(x))


def count_rows(x: Inputs) -> int:
    """The length of the first array among the inputs, or 0 if there is none."""
    if isinstance(x, Mapping | tuple):
        counts = map(count_rows, x.values() if isinstance(x, Mapping) else x)
        return next(filter(None, counts), 0)
    if getattr(x, "shape", ()):
        return x.shape[0]
    return len(x) if isinstance(x, list) else 0


def _length(batches: Iterable[object]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader has a length only if its dataset has one
        return None


def _from_dict(batch: Mapping[str, ArrayLike]) -> TestBatch:
    x = dict(batch)
    labels = x.pop("labels", None)
    return TestBatch(x, labels)


def _from_item(item: object) -> TestBatch:
    if isinstance(item, Mapping):
        return _from_dict(item)
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        size = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
        raise ValueError(
            f"Without y=, x must yield batches, but it gave a {type(item).__name__}{size}. {FORMS}"
        )
    x = item[0]
    if isinstance(x, list) and all(hasattr(part, "detach") for part in x):
        x = tuple(x)  # a DataLoader turns a tuple of inputs into a list of tensors
    return TestBatch(dict(x) if isinstance(x, Mapping) else x, *item[1:])
