"""The format of best.pt and ckpt.pt, and the way from one back to a model.

Both hold only tensors and plain Python values, so they load with weights_only=True. Both stand
alone: "model" (the averaged weights), "config", "order", "tokenizer". ckpt.pt adds "training".
"""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import spectral
from cli import InputError, write_atomically
from dataset import Dataset
from model import GPT
from settings import Config
from tokenizer import Tokenizer

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(state | {"format_version": FORMAT_VERSION}, buffer)
    write_atomically(path, buffer.getvalue())


def locate(run: str | Path) -> Path:
    """A folder stands for its best.pt, or its ckpt.pt until there is one."""
    path = Path(run)
    return path / ("best.pt" if (path / "best.pt").exists() else "ckpt.pt") if path.is_dir() else path


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}; give a folder that train.py wrote, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        newer = state["format_version"] > FORMAT_VERSION
    except Exception as error:
        raise InputError(f"{path} is damaged, or not a layershuffle checkpoint; use another copy") from error
    if newer or state["config"].keys() - vars(Config()).keys():
        raise InputError(f"{path} was written by a newer version (format {state['format_version']}); upgrade")
    return state | {"config": vars(Config()) | state["config"]}  # a key added since then was off


def build_model(cfg: Config, vocab_size: int) -> GPT:
    model = GPT(cfg.model_config(vocab_size))
    if cfg.spectral:
        spectral.attach(model, cfg)
    return model


def open_dataset(name: str, fingerprint: str) -> Dataset:
    """A run's dataset, provided that it is still what the run trained on."""
    data = Dataset(name)
    if data.fingerprint != fingerprint:
        raise InputError(
            f"data/{name} has changed since this run trained on it; prepare it as it was, "
            "or start a new run (evaluate.py --input FILE still works)"
        )
    return data


@dataclass
class Run:
    cfg: Config
    model: GPT
    order: list[int]
    tokenizer: Tokenizer
    fingerprint: str


def load_run(run: str | Path, device: torch.device | str = "cpu") -> Run:
    state = read(locate(run))
    cfg, tokenizer = Config(**state["config"]), Tokenizer(state["tokenizer"])
    model = build_model(cfg, tokenizer.vocab_size)
    model.load_state_dict(state["model"])
    return Run(cfg, model.to(device).eval(), state["order"], tokenizer, state["fingerprint"])
