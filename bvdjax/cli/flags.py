"""What every command shares: flags from a dataclass's fields, `--help`, and one-line errors."""

import contextlib
import dataclasses
import re
import sys
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from absl import flags

from bvdjax import checks
from bvdjax.training.settings import setting as setting

_PARSERS: dict[type, flags.ArgumentParser[Any]] = {
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    bool: flags.BooleanParser(),
}
_flag_names: set[str] = set()  # of the commands that have been started


class _TupleParser(flags.ArgumentParser[tuple[Any, ...]]):
    """Values separated by commas."""

    def __init__(self, kind: type) -> None:
        self._each = _PARSERS.get(kind, flags.ArgumentParser())

    def parse(self, argument: str) -> tuple[Any, ...]:
        return tuple(self._each.parse(part) for part in flags.ListParser().parse(argument) if part)


def parser_for(settings: type, name: str) -> flags.ArgumentParser[Any]:
    """What reads the text of a field's flag."""
    hint = _hints(settings)[name]
    kind = next((kind for kind in (*typing.get_args(hint), hint) if kind in _PARSERS), str)
    if typing.get_origin(hint) is tuple:
        return _TupleParser(kind)
    return _PARSERS.get(kind, flags.ArgumentParser())


def _hints(settings: type) -> dict[str, Any]:
    return typing.get_type_hints(settings, localns={"Loss": str})  # a flag can only name a loss


def parse(
    argv: Sequence[str] | None, about: str, *settings: type, epilogue: str = ""
) -> dict[str, Any]:
    """The flags that were given, by name. Each `setting` of the dataclasses is a flag.

    A tuple is written with commas, and a list by repeating its flag.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    values = flags.FlagValues()  # our own, since a host program may have flags of the same names
    for kind in settings:
        for field in dataclasses.fields(kind):
            if "help" in field.metadata:
                _define(kind, field.name, field.metadata["help"], values)
    _flag_names.update(values)
    if {"-h", "--help"} & set(argv):
        print(about.strip(), values.get_help().partition(":")[2], epilogue, sep="\n")
        raise SystemExit(0)
    try:
        _, *stray = values(["bvdjax", *argv])
    except flags.UnrecognizedFlagError as error:
        checks.one_of("flag", f"--{error.flagname}", (f"--{name}" for name in values))
        raise
    except flags.Error as error:
        raise ValueError(f"{error}. See --help.") from None
    if stray:
        raise ValueError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
    return {name: values[name].value for name in values if values[name].present}


def _define(settings: type, name: str, text: str, values: flags.FlagValues) -> None:
    hint = _hints(settings)[name]
    if hint is bool:
        flags.DEFINE_bool(name, None, text, flag_values=values)
    elif list[str] in (hint, *typing.get_args(hint)):
        flags.DEFINE_multi_string(name, None, text, flag_values=values)
    else:
        flags.DEFINE(parser_for(settings, name), name, None, text, flag_values=values)


def default_folder(name: str, changes: Mapping[str, Any]) -> Path:
    """`runs/NAME`, with what was changed, so that two recipes never meet in one folder."""
    parts = [name]
    for field, value in sorted(changes.items()):
        parts.append(f"{field}={','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return Path("runs", quote("-".join(parts), safe="=,"))


def with_flags(message: object) -> str:
    """A library's message on one line, with each `name=` that has a flag written as that flag."""

    def as_flag(match: re.Match[str]) -> str:
        name, value_follows = match[1], match[2]
        if name not in _flag_names:
            return match[0]
        return f"--{name}={value_follows}" if value_follows else f"--{name}"

    return re.sub(r"(?<![^\s(])(\w+)=([^\s.,;:)]?)", as_flag, " ".join(str(message).split()))


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn refusals, warnings and Ctrl-C into one line each. Also usable as a decorator."""

    def show(message: object, *_: object, **__: object) -> None:
        print("warning:", with_flags(message), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except KeyboardInterrupt:
            print("\nStopped. Run the same command to resume.", file=sys.stderr)
            raise SystemExit(130) from None
        except Exception as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                message = (
                    "Memory ran out. What was stored is safe: free some, or ask for fewer trials "
                    "or a smaller model, and run the command again."
                )
            elif isinstance(error, ValueError | OSError) and str(error):
                message = with_flags(error)
            else:
                raise
            print("error:", message, file=sys.stderr)
            raise SystemExit(1) from None
