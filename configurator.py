"""Config files and --key=value flags, checked against the fields of a dataclass.

A config file is Python that assigns to keys. It sees the values so far; helper names start with _.
"""

import difflib
import math
import types
from dataclasses import field, fields
from pathlib import Path
from typing import Any, TypeVar

from cli import HERE, InputError

T = TypeVar("T")


def key(default: T, meaning: str, low: float = -math.inf, below: float = math.inf) -> T:
    """A field with its line for --help and, for a number, the range low <= value < below."""
    return field(default=default, metadata={"meaning": meaning, "low": low, "below": below})


def describe(schema: type) -> str:
    return "\n".join(f"  {f'--{f.name}={f.default}':<26} {f.metadata['meaning']}" for f in fields(schema))


def convert(schema: type, name: str, value: Any, where: str) -> Any:
    """The value in its key's type. Text is parsed, as it comes from a flag."""
    known = {f.name: f for f in fields(schema)}
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
        raise InputError(f"unknown key {name!r} in {where}; {hint}")
    kind: type = type(known[name].default)
    low, below = known[name].metadata["low"], known[name].metadata["below"]
    try:
        if isinstance(value, str):
            value = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
        elif kind is float and type(value) is int:
            value = float(value)
    except (KeyError, ValueError):
        pass  # still text, so refused below
    if type(value) is not kind:
        expected = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}[kind]
        raise InputError(f"{name} in {where} must be {expected}, not {value!r}")
    if kind in (int, float) and not low <= value < below:
        limit = f"at least {low}" + (f" and below {below}" if below < math.inf else ", and finite")
        raise InputError(f"{name} in {where} must be {limit}, not {value}")
    return value


def parse_args(schema: type, argv: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """Split a command line into config files and typed flags."""
    files, flags = [], {}
    for arg in argv:
        if arg.startswith("--"):
            name, equals, text = arg[2:].partition("=")
            if not equals and not isinstance(getattr(schema, name, False), bool):
                raise InputError(f"{arg} needs a value: write {arg}=VALUE")
            flags[name] = convert(schema, name, text if equals else True, "the flags")
        elif found := [path for path in (Path(arg), HERE / arg) if path.is_file()]:
            files.append(found[0])
        else:
            bundled = ", ".join(sorted(path.name for path in HERE.glob("config/*.py")))
            raise InputError(f"there is no config file {arg}; flags are --key=value, and config/ holds {bundled}")
    return files, flags


def apply_file(schema: type, path: Path, values: dict[str, Any]) -> dict[str, Any]:
    scope = dict(values)
    try:
        exec(compile(path.read_bytes(), path, "exec"), scope)
    except Exception as error:
        raise InputError(f"config file {path} failed: {type(error).__name__}: {error}") from error
    return {
        name: convert(schema, name, value, str(path))
        for name, value in scope.items()
        if not (name.startswith("_") or isinstance(value, types.ModuleType) or callable(value))
    }
