"""Reading and writing checkpoints. They hold only tensors and plain values, so they load with weights_only=True.

A checkpoint never holds training text. Its `texts` refer to files under data/.trained/ (see docs/formats.md).
"""

import contextlib
import hashlib
import io
import math
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from model import GPT
from settings import Config
from support import dataset, files, hardware, migrate, scoring
from support.cli import InputError, command
from support.migrate import FORMAT_VERSION, Stored

TRAINED = ".trained"  # in a data folder
_CHECKED_TOKENS = 128
_ROUNDING_NATS = 1e-2  # by which devices may differ on one token; TF32 alone accounts for 2e-3


def to_bytes(state: Stored) -> bytes:
    buffer = io.BytesIO()
    torch.save(state | {"format_version": FORMAT_VERSION}, buffer)
    return buffer.getvalue()


def locate(run: str | Path) -> Path:
    """A folder stands for its best.pt, or its ckpt.pt until there is one."""
    path = Path(run).expanduser()
    if not path.is_dir():
        return path
    return path / "best.pt" if (path / "best.pt").exists() else path / "ckpt.pt"


def newest() -> Path:
    """The run that was saved last, here or under runs/."""
    found = [*Path().glob("*/ckpt.pt"), *Path().glob("runs/**/ckpt.pt")]
    if not found:
        raise InputError(f"there is no run in runs/; name one, or train one: {command('train', 'config/shuffle.py')}")
    folder = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    print(f"using the newest run, {folder}", file=sys.stderr)
    return folder


def _load(path: Path) -> Stored:
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}; give a folder that train.py wrote, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        int(state["format_version"]), state["tokenizer"]  # which nanoGPT's checkpoints lack
    except Exception as error:
        raise InputError(f"{path} is damaged, or not a layershuffle checkpoint; use another copy") from error
    return state


def is_checkpoint(path: Path) -> bool:
    try:
        return bool(_load(path))
    except InputError:
        return False


def read(path: Path, strict: bool = True) -> Stored:
    """A checkpoint in today's format. If `strict`, refuse one that used an option which this code lacks."""
    state = _load(path)
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer version; upgrade, or {_how_to_open(path, state)}")
    state = migrate.upgrade(state, path)
    config = full_config(state)
    if strict and (unknown := ", ".join(sorted(config.keys() - vars(Config()).keys()))):
        raise InputError(f"{path} has config options that this code lacks ({unknown}); {_how_to_open(path, state)}")
    return state | {"config": config}


def full_config(state: Stored) -> dict[str, Any]:
    """A stored config, with defaults for options added since, and without removed options that it never used."""
    defaults = vars(Config())
    return defaults | {name: value for name, value in state["config"].items() if name in [*defaults, *state["in_use"]]}


def _how_to_open(path: Path, state: Stored) -> str:
    if (code := path.with_name("source")).joinpath("sample.py").exists():
        return f"use the code that trained it: {command('sample', path.parent, code=code)}"
    if (commit := state.get("commit", "unknown")) != "unknown":
        edits = ", with the edits that it had" if commit.endswith("-dirty") else ""
        return f"use the code that trained it: git checkout {commit.removesuffix('-dirty')}{edits}"
    return "use the code that trained it, which is source/ in its run's folder"


def load_weights(model: GPT, state: Stored, path: Path) -> None:
    try:
        model.load_state_dict(state["model"])
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip(" \t.")
        raise InputError(f"{path} does not fit this model ({cause}); {_how_to_open(path, state)}") from error


def load_for_evaluation(model: GPT, state: Stored, path: Path) -> bool:
    """Load the weights and any n-gram. Returns whether today's code gives the losses that they had when saved."""
    load_weights(model, state, path)
    if state["config"]["ngram"]:
        from extras.recipe import ngram

        ngram.mix_in(model, state["texts"], data_roots(path, state), path)
    if "check" not in state or model.config.block_size != state["config"]["block_size"]:
        return True
    gap_nats = np.abs(fixed_losses(model) - state["check"]).max(axis=1).min()  # with or without the n-gram
    if gap_nats > _ROUNDING_NATS:
        print(
            f"warning: today's code gives {path} another loss than it had when it was saved, by up to {gap_nats:.3f} "
            "nats a token, so it will score differently. The model has been edited since, or a config file patched "
            f"it. To avoid this, {_how_to_open(path, state)}",
            file=sys.stderr,
        )
    return bool(gap_nats <= _ROUNDING_NATS)


def fixed_losses(model: GPT) -> np.ndarray:
    """The loss on each of a few fixed tokens, some of which recur. The last row is that of the net alone."""
    config = model.config
    steps = np.arange(min(config.block_size, _CHECKED_TOKENS) + 1)
    tokens = (97 + 41 * (steps * (steps + 1) // 2 % 53)) % config.vocab_size
    with hardware.fixed_randomness(model.wte.weight.device):
        bits = scoring.bits_and_net_bits(model, tokens, list(range(config.n_layer)), config.block_size, check=False)
    return bits[:, 1:] * math.log(2)


def is_finished(path: Path, state: Stored) -> bool:
    """Whether the run has ended and chosen its checkpoint. If not, say so."""
    folder, finished = path.parent, state["finished"]
    if path.name in ("best.pt", "ckpt.pt") and (folder / "ckpt.pt").exists():  # it is still in its run's folder
        finished = (folder / "result.json").exists() and (folder / "best.pt").exists()
    if not finished:
        weights = f"{path.name} is from step {state['step']} of {state['config']['max_iters']}"
        print(f"note: the run in {folder} is unfinished; {weights}", file=sys.stderr)
    return finished


def data_roots(path: Path, state: Stored) -> list[Path]:
    """Where a checkpoint's data/ may be: in the working directory, where it was during training, or further up."""
    path = path.resolve()
    return [dataset.ROOT, path.parent / state["data"], *(parent / dataset.ROOT for parent in path.parents)]


def keep_text(text: Stored, root: Path) -> Stored:
    """Move a text's `arrays` to a file under data/, named for its content. Returns what a checkpoint may hold."""
    if "arrays" not in text:
        return text
    buffer = io.BytesIO()
    np.savez(buffer, **text["arrays"])
    path = root / TRAINED / f"{hashlib.sha256(buffer.getbuffer()).hexdigest()[:16]}.npz"
    with contextlib.suppress(OSError):  # where data/ is read-only, the dataset itself will serve
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            files.write_atomically(path, buffer.getvalue())
    return {name: value for name, value in text.items() if name != "arrays"} | {"file": path.name}
