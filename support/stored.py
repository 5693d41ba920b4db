"""The format of best.pt and ckpt.pt. They hold only tensors and plain values, so they load with weights_only=True."""

import io
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from settings import Config
from support.cli import InputError, command

FORMAT_VERSION = 1
_CHECKED_TOKENS = 128
_ROUNDING = 2e-3  # nats, by which devices may differ on one token


def to_bytes(state: dict[str, Any]) -> bytes:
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


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}; give a folder that train.py wrote, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        int(state["format_version"]), state["tokenizer"]
    except Exception as error:
        raise InputError(f"{path} is damaged, or not a layershuffle checkpoint; use another copy") from error
    return state


def is_checkpoint(path: Path) -> bool:
    try:
        return bool(_load(path))
    except InputError:
        return False


def read(path: Path, strict: bool = True) -> dict[str, Any]:
    """If `strict`, refuse one that used a key which this code lacks."""
    state = _load(path)
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer version (format {state['format_version']}); upgrade")
    config = vars(Config()) | without_idle_keys(state)  # a key added since then was off
    if strict and (unknown := sorted(config.keys() - vars(Config()).keys())):
        raise InputError(
            f"{path} has keys that this code lacks ({', '.join(unknown)}); "
            "use the code that trained it, which is edited or newer, or add them to settings.py"
        )
    return state | {"config": config}


def without_idle_keys(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's or record's config, less the keys that this code lacks and that were at their defaults."""
    wanted = {*vars(Config()), *state.get("in_use", state["config"])}
    return {name: value for name, value in state["config"].items() if name in wanted}


def load_weights(model: Any, weights: dict[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip(" \t.")
        raise InputError(f"the checkpoint does not fit this model ({cause}); use the code and keys it had") from error


@torch.no_grad()
def check_bits(model: Any) -> list[float]:
    """A model's loss on each of a few fixed tokens, some of which recur."""
    steps = torch.arange(min(model.config.block_size, _CHECKED_TOKENS) + 1, device=model.wte.weight.device)
    tokens = (97 + 41 * (steps * (steps + 1) // 2 % 53)) % model.config.vocab_size
    return F.cross_entropy(model(tokens[None, :-1])[0][0], tokens[1:], reduction="none").tolist()


def is_faithful(path: Path, state: dict[str, Any], model: Any) -> bool:
    """Whether today's code gives these weights the losses that they had when saved. If not, say so."""
    if "check" not in state or model.config.block_size != state["config"]["block_size"]:
        return True
    then, now = torch.tensor(state["check"]), torch.tensor(check_bits(model))
    if not (faithful := torch.allclose(then, now, atol=_ROUNDING, rtol=0)):
        print(
            f"warning: today's code gives {path} another loss than it had when it was saved, by up to "
            f"{(now - then).abs().max():.3f} nats a token, so it will score differently. The model has been edited "
            f"since, or a config file patched it; {path.with_name('source')} has the code that trained it",
            file=sys.stderr,
        )
    return faithful


def is_finished(path: Path, state: dict[str, Any]) -> bool:
    """Whether the run has ended and chosen its checkpoint. If not, say so."""
    folder, last = path.parent, path.with_name("ckpt.pt")
    if path.name in ("best.pt", "ckpt.pt") and last.exists():
        finished = (folder / "result.json").exists() and (folder / "best.pt").exists()
    else:  # it has been taken out of its folder
        finished = state.get("finished", True)
    if not finished:
        weights = f"{path.name} is from step {state['step']} of {state['config']['max_iters']}"
        print(f"note: the run in {folder} is unfinished; {weights}", file=sys.stderr)
    return finished
