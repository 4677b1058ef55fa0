"""From a name or a file to a `Dataset`."""

from pathlib import Path

from bvdjax import checks
from bvdjax.data import paper
from bvdjax.data.dataset import Dataset

DATASETS = ("digits", "mnist", "fashion_mnist", "cifar10", "california_housing")


def load_dataset(
    name: str | Path,
    *,
    data_dir: str | Path | None = None,
    target: str | None = None,
    loss: str | None = None,
) -> Dataset:
    """Load a dataset, split and scaled for training."""
    name, folder = str(name), Path(data_dir).expanduser() if data_dir else None
    checks.one_of("dataset", name, DATASETS)
    if name == "digits":
        return paper.digits()
    if name.endswith("mnist"):
        return paper.mnist(name, folder)
    return getattr(paper, name)(folder)
