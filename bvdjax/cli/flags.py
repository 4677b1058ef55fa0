"""What every command shares: flags from a dataclass's fields, `--help`, and one-line errors."""

import contextlib
import dataclasses
import sys
import textwrap
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from absl import flags

from bvdjax import checks
from bvdjax.training.settings import setting as setting


def parse(
    argv: Sequence[str] | None, about: str, *settings: type, epilogue: str = ""
) -> dict[str, Any]:
    """The flags that were given, by name. Each field of the `settings` dataclasses is a flag.

    A field's help is its `metadata["help"]`. Tuples are written with commas.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    hints = {name: hint for kind in settings for name, hint in typing.get_type_hints(kind).items()}
    helps = {f.name: f.metadata["help"] for kind in settings for f in dataclasses.fields(kind)}
    if {"-h", "--help"} & set(argv):
        indent = " " * (max(map(len, helps)) + 6)
        lines = (
            textwrap.fill(f"  --{name}".ljust(len(indent)) + text, 100, subsequent_indent=indent)
            for name, text in helps.items()
        )
        print(about.strip(), "\nFlags:", *lines, *([f"\n{epilogue}"] if epilogue else []), sep="\n")
        raise SystemExit(0)
    values = flags.FlagValues()  # our own, since a host program may have flags of the same names
    for name, text in helps.items():
        define: Any = flags.DEFINE_bool if hints[name] is bool else flags.DEFINE_string
        define(name, None, text, flag_values=values)
    try:
        _, *stray = values(["bvdjax", *argv])
    except flags.UnrecognizedFlagError as error:
        checks.one_of("flag", f"--{error.flagname}", (f"--{name}" for name in helps))
        raise
    except flags.Error as error:
        raise ValueError(f"{error}. See --help.") from None
    if stray:
        raise ValueError(f"Unexpected argument {stray[0]!r}. Write flags as --widths=8,64.")
    return {n: _convert(n, values[n].value, hints[n]) for n in helps if values[n].present}


def _convert(name: str, text: Any, hint: Any) -> Any:
    kind = next((k for k in (*typing.get_args(hint), hint) if k in (int, float, bool)), str)
    try:
        if typing.get_origin(hint) is tuple:
            return tuple(kind(part.strip()) for part in text.split(",") if part.strip())
        return kind(text)
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise ValueError(f"--{name} is {text!r}, but takes {wanted}. See --help.") from None


def default_folder(name: str, changes: Mapping[str, Any]) -> Path:
    """`runs/NAME`, with what was changed, so that two recipes never meet in one folder."""
    parts = [name]
    for field, value in sorted(changes.items()):
        parts.append(f"{field}={','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return Path("runs", quote("-".join(parts), safe="=,"))


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn refusals, warnings and Ctrl-C into one line each. Also usable as a decorator."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)  # type: ignore[assignment]
        try:
            yield
        except (ValueError, OSError, MemoryError) as error:
            print("error:", *str(error).split(), file=sys.stderr)
            raise SystemExit(1) from None
        except KeyboardInterrupt:
            print("\nStopped. Run the same command to resume.", file=sys.stderr)
            raise SystemExit(130) from None
