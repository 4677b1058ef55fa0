"""The folder that holds a run: `run.json` and CSV tables. Reading one executes nothing."""

import dataclasses
import importlib.metadata
import json
import platform
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from bvdjax.files import atomic, writing

FORMAT = 1
LIBRARIES = ("bvdjax", "jax", "jaxlib", "flax", "optax", "numpy")


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A stored run.

    Attributes:
        directory: Where it is stored, or `None` if it was not.
        kind: The experiment that made it, such as `"double_descent"`.
        name: What figures call it.
        recipe: Every setting that decides its numbers.
        data: The data's source, digest and notes.
        environments: Each combination of device and library versions that worked on it.
        tables: Its CSV files by name.
    """

    directory: Path | None
    kind: str
    name: str
    recipe: dict[str, Any]
    data: dict[str, Any]
    environments: list[dict[str, str]]
    tables: dict[str, pd.DataFrame]

    @property
    def axes(self) -> list[str]:
        return ["width"]

    def to_pandas(self, table: str = "results") -> pd.DataFrame:
        """`"results"` has a row per width; `"history"` a row per width and recorded epoch."""
        if table not in self.tables:
            raise ValueError(
                f"The run {self.name} has no {table} yet; it has {list(self.tables)}. Run its "
                "command again to finish it; only a run with record= has a history."
            )
        return self.tables[table].copy()

    def to_json(self) -> dict[str, Any]:
        tables = {name: table.to_dict("list") for name, table in self.tables.items()}
        return vars(self) | {"directory": str(self.directory), "tables": tables}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Run":
        tables = {name: pd.DataFrame(table) for name, table in fields["tables"].items()}
        return dataclasses.replace(
            cls(**fields), directory=Path(fields["directory"]), tables=tables
        )

    def _summary(self) -> pd.DataFrame:
        table = self.tables.get("results", pd.DataFrame())
        shown = ["width", "trials", "diverged", "train_loss", "risk", "bias", "variance"]
        shown += ["diversity", "residual", "ensemble_bias", "ensemble_variance"]
        return table[shown] if set(shown) <= set(table) else table

    def __repr__(self) -> str:
        return (
            f"{self.name}\n{self._summary().to_string(index=False, float_format='{:.4g}'.format)}"
        )

    def _repr_html_(self) -> str:
        return self._summary().to_html(index=False, float_format="{:.4g}".format)


def load_run(directory: str | Path) -> Run:
    """Open a run, finished or not. It needs neither the data nor an accelerator."""
    directory = Path(directory).expanduser()
    head = _read_head(directory)
    tables = {name: _read_table(directory, name) for name in head["tables"]}
    fields = {key: head[key] for key in ("kind", "name", "recipe", "data", "environments")}
    return Run(directory, **fields, tables={k: v for k, v in tables.items() if v is not None})


def _read_head(directory: Path) -> dict[str, Any]:
    path = directory / "run.json"
    if not path.is_file():
        raise ValueError(f"{directory} holds no run.json. Pass the folder that a run wrote.")
    try:
        head = json.loads(path.read_text("utf-8-sig"))
        if head["format"] <= FORMAT:
            keys = "format", "kind", "name", "recipe", "data", "environments", "tables"
            return {key: head[key] for key in keys}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or start afresh.") from error
    raise ValueError(
        f"{directory} has format {head['format']}, but this bvdjax reads {FORMAT}. Upgrade it."
    )


def _read_table(directory: Path, name: str) -> pd.DataFrame | None:
    path = directory / f"{Path(name).name}.csv"
    if not path.exists():
        return None
    try:
        # Missing values are written as "nan", so an empty cell means that the file was cut short.
        table = pd.read_csv(path, keep_default_na=False, na_values="nan")
        if table.shape[1] < 2 or table.empty or table.isin([""]).any(axis=None):
            raise ValueError("it lacks cells, or its commas")
    except ValueError as error:
        raise ValueError(
            f"{path} is damaged ({error}). Restore it, or delete it to redo it."
        ) from None
    return table


def environment(device: str) -> dict[str, str]:
    found = {d.name: d.version for n in LIBRARIES for d in importlib.metadata.distributions(name=n)}
    return {"device": device, "python": platform.python_version(), **found}


def lock(directory: Path, name: str) -> filelock.BaseFileLock:
    """A lock on part of a run, which its holder gives up even when killed."""
    return filelock.FileLock(directory / ".locks" / name)


class RunFolder:
    """Creates a run's folder, or reopens it if it holds the same recipe.

    Several processes may share it: every write is atomic and made under a lock.

    Args:
        recipe: Must match the stored one, except for the lists named in `growing`, which merge.
        data: Describes the data. Its `"digest"` must match.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        kind: str,
        name: str,
        recipe: Mapping[str, Any],
        device: str,
        data: Mapping[str, Any] | None = None,
        growing: Sequence[str] = (),
    ) -> None:
        self.directory = Path(directory).expanduser()
        new = {"format": FORMAT, "kind": kind, "name": name, "recipe": recipe, "data": data or {}}
        new = json.loads(json.dumps(new | {"environments": [], "tables": []}))
        with writing(self.directory), lock(self.directory, "run"):
            exists = (self.directory / "run.json").exists()
            if not exists and (self.directory / "results.csv").exists():
                raise ValueError(
                    f"{self.directory} has a results.csv of its own. Choose another folder."
                )
            head = _read_head(self.directory) if exists else new
            self._refuse_differences(head, new, growing)
            for field in growing:
                head["recipe"][field] = sorted({*head["recipe"][field], *new["recipe"][field]})
            if (now := environment(device)) not in head["environments"]:
                if any(old.get("jax") != now["jax"] for old in head["environments"]):
                    warnings.warn(
                        f"{self.directory} was begun under another JAX, whose random draws may "
                        "differ in their last digits. run.json lists both versions.",
                        stacklevel=3,
                    )
                head["environments"].append(now)
            self._write_head(head)

    def _refuse_differences(self, old: Any, new: Any, growing: Sequence[str]) -> None:
        a, b = (
            {"kind": h["kind"], **h["recipe"], "data": h["data"].get("digest")} for h in (old, new)
        )
        differences = [
            f"{field} is {a.get(field)!r} there and {b.get(field)!r} here"
            for field in (a | b if a["kind"] == b["kind"] else ["kind"])
            if field not in growing and a.get(field) != b.get(field)
        ]
        if differences:
            raise ValueError(
                f"{self.directory} holds a different run: {'; '.join(differences)}. Match it, or "
                "choose another folder with --out."
            )

    def _write_head(self, head: Mapping[str, Any]) -> None:
        with atomic(self.directory / "run.json") as file:
            file.write(json.dumps(head, indent=1).encode() + b"\n")

    def has(self, table: str = "results", **key: Any) -> bool:
        """Whether the table has a row with these values."""
        rows = _read_table(self.directory, table)
        return rows is not None and bool((rows[list(key)] == list(key.values())).all(axis=1).any())

    def put(self, rows: Any, key: Sequence[str], table: str = "results") -> None:
        """Add rows (a DataFrame, or a list of dicts), replacing any with the same `key` columns."""
        with writing(self.directory), lock(self.directory, "run"):
            head = _read_head(self.directory)
            if table not in head["tables"]:
                self._write_head(head | {"tables": [*head["tables"], table]})
            merged = pd.concat([_read_table(self.directory, table), pd.DataFrame(rows)])
            merged = merged.drop_duplicates(list(key), keep="last").sort_values(list(key))
            with atomic(self.directory / f"{table}.csv") as file:
                merged.to_csv(file, index=False, na_rep="nan", lineterminator="\n")
