"""From a name or a file to a `Dataset`."""

from collections.abc import Sequence
from pathlib import Path

from bvdjax import checks
from bvdjax.data import arrays, paper, tables, targets, tfds
from bvdjax.data.dataset import Dataset

DATASETS = ("digits", "mnist1d", "mnist", "fashion_mnist", "cifar10", "california_housing")
_SUFFIXES = (".csv", ".tsv", ".npz")


def load_dataset(
    name: str | Path,
    *,
    data_dir: str | Path | None = None,
    target: str | None = None,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    loss: str | None = None,
) -> Dataset:
    """Load a dataset, split and scaled for training. Its `notes` say how.

    Args:
        name: One of `DATASETS`, `tfds:NAME`, or the path of a `.csv`, `.tsv` or `.npz` file.
        data_dir: A folder to read named datasets from. Without it they download into a cache.
        target: The column of a table, or the feature of a TFDS dataset, to predict.
        loss: `cross_entropy`, `squared_error` or `poisson`. By default the targets decide
            between the first two.

    Returns:
        float32 inputs, images as `[example, height, width, channel]`. Targets are int32 labels
        from 0 under cross-entropy, and float32 otherwise. The split is always the same.

    Example:
        >>> load_dataset("digits").x_train.shape
        (1200, 8, 8, 1)
    """
    name, folder = str(name), Path(data_dir).expanduser() if data_dir else None
    if loss is not None:
        checks.one_of("loss", loss, ("cross_entropy", "squared_error", "poisson"))
    if name.startswith("tfds:"):
        return tfds.from_tfds(name.removeprefix("tfds:"), folder, target, loss)
    suffix = Path(name).suffix.lower()
    if suffix not in _SUFFIXES:
        checks.one_of("dataset", name, (*DATASETS, "tfds:NAME", *(f"FILE{s}" for s in _SUFFIXES)))
    if target and suffix not in (".csv", ".tsv") and name != "california_housing":
        raise ValueError(f"{name} has no columns to choose from. Leave out --target.")
    try:
        if suffix:
            return _file(Path(name).expanduser(), target, loss)
        if name == "california_housing":
            return paper.california_housing(folder, target, loss)
        if name == "mnist1d":
            return targets.under(paper.mnist1d(), loss)
        if name.endswith("mnist"):
            return targets.under(paper.mnist(name, folder), loss)
        return targets.under(paper.digits() if name == "digits" else paper.cifar10(folder), loss)
    except OSError as error:
        path = error.filename or name
        raise ValueError(f"Cannot read {path} ({error.strerror}). Check the path.") from error


def _file(path: Path, target: str | None, loss: str | None) -> Dataset:
    if path.suffix.lower() == ".npz":
        return arrays.from_npz(path, loss)
    try:
        return tables.from_csv(path.read_text("utf-8-sig"), path.stem, path.name, target, loss)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
