"""Supervised datasets from tensorflow-datasets, read without TensorFlow."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bvdjax import checks
from bvdjax.data import prepare, targets
from bvdjax.data.arrays import from_arrays
from bvdjax.data.dataset import Dataset
from bvdjax.data.prepare import Pair

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

    from bvdjax.estimators.losses import Loss


def load(
    name: str, data_dir: Path | None, target: str | None, loss: "Loss | None", new_test: Pair | None
) -> Dataset:
    """A `data_dir` is only read. Without one, TFDS prepares the data in its own folder."""
    from bvdjax.estimators.losses import get_loss

    with _explained(name):
        builder = _prepared(name, data_dir)
    info = builder.info
    x_key, y_key = (info.supervised_keys or ("image", "label"))[:2]
    y_key = target or y_key
    for key in x_key, y_key:
        checks.one_of(f"tfds:{name} feature", key, info.features.keys())
        if not isinstance(shape := info.features[key].shape, tuple) or None in shape:
            raise ValueError(
                f"Feature {key!r} of tfds:{name} is not an array of one fixed shape. "
                "Bring it to one, and save it as an .npz file."
            )
    names = getattr(info.features[y_key], "names", None)

    def read(split: str) -> Pair:
        with _explained(name):
            pairs = [(example[x_key], example[y_key]) for example in builder.as_data_source(split)]
        x, y = (np.array(side) for side in zip(*pairs))
        return (x[y >= 0], y[y >= 0]) if names else (x, y)  # TFDS writes -1 for a withheld label.

    train = read("train")
    for split in "test", "validation":
        if split in info.splits and len((test := read(split))[1]):
            rows = f"rows: the splits train and {split}"
            break
    else:
        x, y = train
        train, test = ((x[part], y[part]) for part in prepare.paper_split(len(y)))
        rows = "rows: 0.6 and 0.3 of the split train"

    data = from_arrays(train, test, new_test, get_loss("cross_entropy") if names else loss)
    data = replace(data, name=f"tfds:{name}", source=f"tfds:{info.full_name}", target_name=y_key)
    if not names:
        return replace(data, notes=(*data.notes, f"y: the feature {y_key!r}", rows))
    why = f"loss: cross_entropy, since {y_key!r} holds the labels {targets.listed(np.array(names))}"
    return targets.for_loss(replace(data, notes=(why, *data.notes[1:], rows)), loss)


def _prepared(name: str, data_dir: Path | None) -> "DatasetBuilder":
    import requests
    import tensorflow_datasets as tfds

    builder = tfds.builder(name, data_dir=data_dir)
    if not builder.is_prepared():
        if data_dir:
            raise FileNotFoundError(f"it is not in {data_dir}")
        # With no network, TFDS would retry for minutes. Three short tries find that out sooner.
        for url in list(builder.url_infos or ())[:1]:
            with requests.Session() as session:
                session.mount(url, requests.adapters.HTTPAdapter(max_retries=2))
                session.head(url, timeout=3)
        builder.download_and_prepare(file_format="array_record")
    return builder


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn a failure inside TFDS, where each builder has its own exceptions, into one line."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ValueError(
            f'tfds:{name} needs an extra. In your clone of bvdjax, run: pip install ".[tfds]"'
        ) from error
    try:
        yield
    except tfds.core.DatasetNotFoundError:
        near = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False))
        hint = f"Did you mean tfds:{near[0]}?" if near else "See the TFDS catalogue for names."
        raise ValueError(f"Unknown dataset tfds:{name}. {hint}") from None
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ValueError(
            f"Could not read or prepare tfds:{name} ({cause}). With a network and TensorFlow, run "
            f"`tfds build {name} --file_format=array_record --data_dir=DIR` and pass that DIR."
        ) from error
