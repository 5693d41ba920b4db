"""Config files and flags (--key=value, or --key value), checked against the fields of a dataclass.

A config file is Python that assigns to config options. It sees the values so far; helper names start with _.
"""

import contextlib
import difflib
import importlib.util
import math
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from support.cli import HERE, INSTALLED, InputError

T = TypeVar("T")

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_NANOGPT = {  # its options that we lack, with what to use in their place
    "gradient_accumulation_steps": "multiply batch_size by it; micro_batch_size splits a batch that does not fit",
    "eval_only": "run evaluate.py",
    "eval_iters": "use eval_tokens, the amount of validation text that is evaluated during training",
    "always_save_checkpoint": "remove it; ckpt.pt is always saved, and best.pt whenever val improves",
    "min_lr": "remove it; the learning rate ends at 5% of its peak (lr_factor in train.py)",
    "decay_lr": "remove it; the learning rate always decays (lr_factor in train.py)",
    "lr_decay_iters": "use max_iters, which the learning rate decays until",
    "bias": "remove it; the model has no biases",
    "backend": "remove it; ranks use nccl on CUDA, and gloo elsewhere",
}


def key(default: T, meaning: str, low: float = -math.inf, below: float = math.inf, shapes_model: bool = False) -> T:
    """A field with its line for --help and, for a number, the range low <= value < below.

    An option that shapes the model cannot change in a resumed run, and a fine-tuning run inherits it.
    """
    return field(default=default, metadata={"meaning": meaning, "low": low, "below": below, "shape": shapes_model})


def describe(cfg: Any) -> str:
    """A line for each option, with its value in `cfg`."""
    flags = {f"--{f.name}={getattr(cfg, f.name)}": f.metadata.get("meaning", "") for f in fields(cfg)}
    return "\n".join(f"  {flag:<28} {meaning}" for flag, meaning in flags.items())


def _refuse_unknown(schema: type, names: Iterable[str], where: str) -> None:
    """One error for all of the unknown names, so that a config file from nanoGPT is mended in one go."""
    known, problems = [f.name for f in fields(schema)], []
    for name in names:
        if name in known:
            continue
        if name in _NANOGPT:
            problems.append(f"{name!r} is nanoGPT's: {_NANOGPT[name]}")
        elif close := difflib.get_close_matches(name, known, n=1):
            problems.append(f"{name!r}: did you mean {close[0]!r}?")
        else:
            problems.append(f"{name!r}: --help lists the options, and a helper's name starts with _")
    if len(problems) == 1:
        raise InputError(f"unknown config option in {where}, {problems[0]}")
    if problems:
        raise InputError("\n  ".join([f"unknown config options in {where}:", *problems]))


def _find(schema: type, name: str, where: str) -> tuple[Field, type]:
    """An option's field and type."""
    _refuse_unknown(schema, [name], where)
    known = {f.name: f for f in fields(schema)}
    kind = float if known[name].type is float else type(known[name].default)  # `x: float = 0` takes 0.5
    if kind not in _KINDS:
        raise InputError(f"the option {name} cannot be set; give it a default that is a bool, int, float or str")
    return known[name], kind


def convert(schema: type, name: str, value: Any, where: str) -> Any:
    """The value in its option's type. Text is parsed, as it comes from a flag."""
    declared, kind = _find(schema, name, where)
    low, below = declared.metadata.get("low", -math.inf), declared.metadata.get("below", math.inf)
    if isinstance(value, Path):
        value = str(value)
    elif isinstance(value, np.generic):
        value = value.item()
    try:
        if isinstance(value, str):
            value = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
        elif kind is float and type(value) is int:
            value = float(value)
    except (KeyError, ValueError):
        pass  # still text, so refused below
    if type(value) is not kind:
        raise InputError(f"{name} in {where} must be {_KINDS[kind]}, not {value!r}")
    if kind in (int, float) and not (low <= value < below and value != -math.inf):
        limit = f"at least {low}" + (f" and below {below}" if below < math.inf else ", and finite")
        raise InputError(f"{name} in {where} must be {limit}, not {value}")
    return value


def parse_args(schema: type, argv: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """Split a command line into config files and typed flags."""
    files, flags, rest = [], {}, list(argv)
    _refuse_unknown(schema, [arg[2:].partition("=")[0] for arg in argv if arg.startswith("--")], "the flags")
    while rest:
        arg = rest.pop(0)
        if arg.startswith("--"):
            name, equals, text = arg[2:].partition("=")
            if not equals:
                text = _take_value(schema, name, rest)
            flags[name] = convert(schema, name, text, "the flags")
        elif found := [path for path in (Path(arg), HERE / arg) if path.is_file()]:
            files.append(found[0])
        else:
            bundled = ", ".join(sorted(path.name for path in HERE.glob("config/*.py")))
            raise InputError(f"there is no config file {arg}; flags are --key=value, and config/ holds {bundled}")
    return files, flags


def _take_value(schema: type, name: str, rest: list[str]) -> str:
    """The value of `--key value`. A bare --key is True."""
    if _find(schema, name, "the flags")[1] is bool:
        return rest.pop(0) if rest and rest[0].lower() in ("true", "false") else "True"
    if not rest or rest[0].startswith("--"):
        raise InputError(f"--{name} needs a value: write --{name}=VALUE")
    return rest.pop(0)


@contextlib.contextmanager
def _flat_names() -> Iterator[None]:
    """Once installed, `programs` is `layershuffle.programs`. A config file may call it either."""
    prefix = "layershuffle."
    ours = {name.removeprefix(prefix): m for name, m in sys.modules.items() if name.startswith(prefix) and INSTALLED}
    theirs = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del sys.modules[name]
        sys.modules.update(theirs)


def apply_file(schema: type, path: Path, values: dict[str, Any], **helpers: Any) -> dict[str, Any]:
    """The values after the file has run. It may call the functions in `helpers`."""
    scope = values | helpers
    try:
        source = importlib.util.decode_source(path.read_bytes())
        # A run's folder keeps a file that defines its sampler, in a form that stands alone.
        scope["__source__"] = f"globals().update({values!r})  # the values so far\n{source}"
        with _flat_names():
            exec(compile(source, path, "exec"), scope)
    except InputError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f" at line {frames[-1].lineno}" if frames else ""  # a SyntaxError names its own line
        raise InputError(f"config file {path} failed{line}: {type(error).__name__}: {error}") from error
    options = {
        name: value
        for name, value in scope.items()
        if not (name.startswith("_") or isinstance(value, types.ModuleType) or callable(value))
    }
    _refuse_unknown(schema, options, str(path))
    return {name: convert(schema, name, value, str(path)) for name, value in options.items()}
