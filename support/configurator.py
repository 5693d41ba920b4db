"""Config files and flags (--key=value, or --key value), checked against the fields of a dataclass.

A config file is Python that assigns to keys. It sees the values so far; helper names start with _.
"""

import contextlib
import difflib
import importlib.util
import math
import sys
import types
from collections.abc import Iterator
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from support.cli import CHECKOUT, HERE, InputError

T = TypeVar("T")

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_NANOGPT = {  # its keys that we lack
    "gradient_accumulation_steps": "batch_size is the whole step's here, and micro_batch_size splits it",
    "eval_only": "evaluate.py scores a run",
    "eval_iters": "there is no such key, since val is scored as a fixed text, not in random batches",
    "always_save_checkpoint": "ckpt.pt is always saved, and best.pt whenever val improves",
    "min_lr": "there is no such key: the rate ends at 5% of its peak (lr_factor in train.py)",
    "decay_lr": "there is no such key: the rate always decays (lr_factor in train.py)",
    "lr_decay_iters": "the rate decays until max_iters",
    "bias": "there is no such key, since the model has no biases",
    "backend": "there is no such key: ranks use nccl on CUDA, and gloo elsewhere",
    **dict.fromkeys(["beta1", "beta2"], "there is no such key: AdamW's betas are 0.9 and 0.95 (train.py)"),
    **dict.fromkeys(["wandb_log", "wandb_project", "wandb_run_name"], "there is no wandb; a run writes log.csv"),
}


def key(default: T, meaning: str, low: float = -math.inf, below: float = math.inf, shapes_model: bool = False) -> T:
    """A field with its line for --help and, for a number, the range low <= value < below.

    A key that shapes the model cannot change in a resumed run, and a fine-tuning run inherits it.
    """
    return field(default=default, metadata={"meaning": meaning, "low": low, "below": below, "shape": shapes_model})


def describe(schema: type) -> str:
    return "\n".join(f"  {f'--{f.name}={f.default}':<26} {f.metadata.get('meaning', '')}" for f in fields(schema))


def _find(schema: type, name: str, where: str) -> tuple[Field, type]:
    """A key's field and type."""
    known = {f.name: f for f in fields(schema)}
    if name in _NANOGPT and name not in known:
        raise InputError(f"{name!r} in {where} is nanoGPT's; {_NANOGPT[name]}")
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "--help lists the keys"
        raise InputError(f"unknown key {name!r} in {where}; {hint}")
    kind = float if known[name].type is float else type(known[name].default)  # `x: float = 0` takes 0.5
    if kind not in _KINDS:
        raise InputError(f"the key {name} cannot be set; give it a default that is a bool, int, float or str")
    return known[name], kind


def convert(schema: type, name: str, value: Any, where: str) -> Any:
    """The value in its key's type. Text is parsed, as it comes from a flag."""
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
    ours = {name.removeprefix(prefix): m for name, m in sys.modules.items() if name.startswith(prefix) and not CHECKOUT}
    theirs = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del sys.modules[name]
        sys.modules.update(theirs)


def apply_file(schema: type, path: Path, values: dict[str, Any]) -> dict[str, Any]:
    scope = dict(values)
    try:
        source = importlib.util.decode_source(path.read_bytes())
        # A run's folder keeps a file that defines its sampler, in a form that stands alone.
        scope["__source__"] = f"globals().update({values!r})  # the values so far\n{source}"
        with _flat_names():
            exec(compile(source, path, "exec"), scope)
    except Exception as error:
        raise InputError(f"config file {path} failed: {type(error).__name__}: {error}") from error
    return {
        name: convert(schema, name, value, str(path))
        for name, value in scope.items()
        if not (name.startswith("_") or isinstance(value, types.ModuleType) or callable(value))
    }
