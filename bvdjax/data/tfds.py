"""Supervised datasets from tensorflow-datasets, read without TensorFlow."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bvdjax import checks
from bvdjax.data import prepare, targets
from bvdjax.data.arrays import from_arrays
from bvdjax.data.dataset import Dataset


def from_tfds(name: str, data_dir: Path | None, target: str | None, loss: str | None) -> Dataset:
    builder, splits = _open(name, data_dir)
    features = builder.info.features
    x_key, y_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    y_key = target or y_key
    for key in x_key, y_key:
        checks.one_of(f"feature of tfds:{name}", key, features.keys())
        shape = features[key].shape
        if not isinstance(shape, tuple) or None in shape:
            raise ValueError(
                f"Feature {key!r} of tfds:{name} is not an array of one fixed shape. "
                "Bring it to one, and save it as an .npz file."
            )
    checks.one_of(f"split of tfds:{name}", "train", splits)
    names = getattr(features[y_key], "names", None)

    def read(split: str) -> list[np.ndarray]:
        examples = [(example[x_key], example[y_key]) for example in splits[split]]
        x, y = (np.array(side) for side in zip(*examples))
        return [x[y >= 0], y[y >= 0]] if names else [x, y]  # TFDS writes -1 for a withheld label.

    x, y = read("train")
    for split in ("test", "validation"):
        if split in splits and len((held_out := read(split))[1]):
            arrays, note = [x, y, *held_out], f"rows: the splits train and {split}"
            break
    else:
        train, test = prepare.paper_split(len(y))
        arrays, note = (
            [x[train], y[train], x[test], y[test]],
            "rows: 0.6 and 0.3 of the split train",
        )

    source = f"tfds:{builder.info.full_name}"
    data = from_arrays(arrays, f"tfds:{name}", source, "cross_entropy" if names else loss)
    if not names:
        return replace(data, notes=(*data.notes, note))
    named = f"y is {y_key!r}, whose values stand for {targets.listed(np.array(names))}"
    how = f"loss: cross_entropy, since {y_key!r} holds labels"
    return targets.under(replace(data, notes=(how, *data.notes[1:], named, note)), loss)


def _open(name: str, data_dir: Path | None) -> tuple[Any, Any]:
    """The builder and its splits. A `data_dir` is only read; TFDS's own folder is filled."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ValueError(f"tfds:{name} needs an extra: pip install 'bvdjax[tfds]'.") from error
    import requests

    try:
        builder = tfds.builder(name, data_dir=data_dir)
        if not builder.is_prepared():
            if data_dir:
                raise FileNotFoundError(f"it is not in {data_dir}")
            for url in list(builder.url_infos or ())[:1]:  # TFDS itself would retry for minutes.
                requests.head(url, timeout=3)
            builder.download_and_prepare(file_format="array_record")
        return builder, builder.as_data_source()
    except Exception as error:  # Each dataset's builder fails in its own way.
        if isinstance(error, tfds.core.DatasetNotFoundError):
            known = tfds.list_builders(with_community_datasets=False)
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean tfds:{near[0]}?" if near else "See the TFDS catalogue for names."
            raise ValueError(f"Unknown dataset tfds:{name}. {hint}") from None
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(
            f"Could not read or prepare tfds:{name} ({cause}). With a network and TensorFlow, run "
            f"`tfds build {name} --file_format=array_record --data_dir=DIR` and pass that DIR."
        ) from error
