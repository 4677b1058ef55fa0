"""From a name, a file or a DataFrame to a `Dataset`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bvdjax import checks
from bvdjax.data import archives, arrays, builtin, targets, tfds
from bvdjax.data.dataset import Dataset
from bvdjax.data.prepare import Pair
from bvdjax.types import ArrayLike

if TYPE_CHECKING:
    import pandas as pd

    from bvdjax.estimators.losses import Loss

type DataSource = str | Path | pd.DataFrame
type TestData = DataSource | tuple[ArrayLike, ArrayLike] | None
type Names = str | int | Iterable[str | int]

_HOUSING = "california_housing"
DATASETS = (*builtin.SETS, _HOUSING)
_TEXT = (".csv", ".tsv", ".txt", ".tab", ".dat", ".data", ".test", ".gz")
_TABLES = (*_TEXT, ".xlsx", ".xlsm", ".xls", ".parquet")


def load_dataset(
    name: DataSource,
    *,
    data_dir: str | Path | None = None,
    target: str | int | None = None,
    drop: Names = (),
    categorical: Names = (),
    numeric: Names = (),
    loss: "str | Loss | None" = None,
    test: TestData = None,
) -> Dataset:
    """Load a dataset, split and scaled for training. Its `notes` say how.

    Args:
        name: `"digits"`, `"mnist1d"`, `"mnist"`, `"fashion_mnist"`, `"cifar10"`,
            `"california_housing"`, `"tfds:NAME"`, a DataFrame, or the path of a table (CSV,
            Excel or Parquet) or of an `.npz` file.
        data_dir: A folder to read named datasets from. Without it they download into a cache.
        target: The column of a table, or the feature of a TFDS dataset, to predict. In a file
            with no header, columns are numbered from 0, and -1 is the last.
        drop: Columns of a table to leave out.
        categorical: Columns of a table in which each different text is a category, whatever it
            looks like.
        numeric: Columns of a table to keep as numbers, though they look like row numbers or IDs.
        loss: Such as `"cross_entropy"`, `"squared_error"` or `"poisson"`. By default the targets
            decide between the first two.
        test: Rows to test on, in place of the usual ones: a file, a DataFrame or `(x, y)`, in the
            raw units of `name`. They are prepared as its rows are, and do not affect training.

    Returns:
        A `Dataset` of float32 inputs: `[example, feature]` from a table, images as
        `[example, height, width, channel]` and sequences as `[example, time, feature]`. Targets
        are int32 labels from 0 under cross-entropy, and float32 otherwise. The split is always
        the same.

    Example:
        >>> import bvdjax
        >>> bvdjax.load_dataset("digits").x_train.shape
        (1200, 8, 8, 1)
    """
    from bvdjax.estimators.losses import get_loss  # This imports JAX, which is slow.

    chosen = None if loss is None else get_loss(loss)
    folder = Path(data_dir).expanduser() if data_dir else None
    column = None if target in (None, "") else str(target)
    overrides = _overrides(drop=drop, categorical=categorical, numeric=numeric)
    source = str(name) if isinstance(name, str | Path) else name
    try:
        if _is_table(source):
            return _table(source, folder, column, overrides, chosen, test)
        if not source.startswith("tfds:") and not source.lower().endswith(".npz"):
            files = (f"FILE{suffix}" for suffix in (".csv", ".xlsx", ".parquet", ".npz"))
            checks.one_of("dataset", source, (*DATASETS, "tfds:NAME", *files))
        if overrides:
            raise ValueError(
                f"{source} is not a table. Leave out drop=, categorical= and numeric=."
            )
        if source.startswith("tfds:"):
            return tfds.load(source.removeprefix("tfds:"), folder, column, chosen, _pair(test))
        if column:
            raise ValueError(f"{source} has no columns to choose from. Leave out target=.")
        if source in builtin.SETS:
            return targets.for_loss(builtin.load(source, folder, _pair(test)), chosen)
        return _npz(Path(source).expanduser(), chosen, _pair(test))
    except OSError as error:
        path = error.filename or name
        raise ValueError(f"Cannot read {path} ({error.strerror}). Check the path.") from error


def _overrides(**arguments: Names) -> dict[str, str]:
    """For each column that is named, the argument that names it."""
    overrides: dict[str, str] = {}
    for argument, names in arguments.items():
        for name in map(str, [names] if isinstance(names, str | int) else names):
            if overrides.setdefault(name, argument) not in (argument, "drop"):
                raise ValueError(f"Name {name!r} in categorical= or in numeric=, not in both.")
    return overrides


def _is_table(source: DataSource) -> bool:
    if isinstance(source, str | Path):
        return source == _HOUSING or Path(source).suffix.lower() in _TABLES
    if not hasattr(source, "iloc") or source.ndim != 2:
        raise ValueError(
            f"Cannot load a {type(source).__name__}. Pass a name, a path or a pandas DataFrame; "
            "for arrays, build a bvdjax.Dataset."
        )
    return True


def _table(
    source: DataSource,
    data_dir: Path | None,
    target: str | None,
    overrides: dict[str, str],
    loss: "Loss | None",
    test: TestData,
) -> Dataset:
    from bvdjax.data import sheets, tables  # These import pandas, which is slow.

    if not isinstance(source, str):
        sheet, name, origin = sheets.read(source, target), "table", "a DataFrame"
    elif source == _HOUSING:
        target, name, origin = target or "median_house_value", source, archives.URLS[source]
        sheet = sheets.from_text(archives.read(source, data_dir)[0].decode(), target)
    else:
        path = Path(source).expanduser()
        sheet, origin = sheets.read(path, target), path.name
        name = Path(path.name.removesuffix(".gz")).stem

    if isinstance(test, tuple) and hasattr(test[0], "assign"):
        test = test[0].assign(**{str(target): checks.as_numpy("y", test[1]).ravel()})
    if test is not None and (isinstance(test, tuple) or not _is_table(test)):
        raise ValueError(f"{name} is a table. Pass test= a table or a DataFrame with its columns.")
    if isinstance(test, str | Path):
        test = Path(test).expanduser()
    test_sheet = None if test is None else sheets.read(test, target)
    data = tables.from_sheet(sheet, test_sheet, target, overrides, loss)
    return replace(data, name=name, source=origin)


def _npz(path: Path, loss: "Loss | None", new_test: Pair | None) -> Dataset:
    x, y, x_test, y_test = arrays.read_npz(path, ("x_train", "y_train", "x_test", "y_test"))
    data = arrays.from_arrays((x, y), (x_test, y_test), new_test, loss)
    return replace(data, name=path.stem, source=path.name)


def _pair(test: TestData) -> Pair | None:
    """The `(x, y)` that the `test` argument gives for a dataset that is not a table."""
    if test is None:
        return None
    if isinstance(test, str | Path) and str(test).lower().endswith(".npz"):
        test = arrays.read_npz(Path(test).expanduser(), ("x_test", "y_test"), ("x", "y"))
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise ValueError("This dataset is not a table. Pass test= an .npz file or (x, y).")
    return checks.as_numpy("x_test", test[0]), checks.as_numpy("y_test", test[1])
