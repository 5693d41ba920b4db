"""The format of data/NAME/: train.bin, val.bin and test.bin (uint16 tokens), and meta.json."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from cli import InputError, command
from tokenizer import Tokenizer

FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
FILES = [f"{split}.bin" for split in SPLITS] + ["meta.json"]
STRETCH = 1024  # tokens in each stretch of a slice

Works = list[tuple[str, str]]  # (title, text)


def folder(name: str) -> Path:
    if name != Path(name).name or name.startswith(".") or not name:
        raise InputError(f"a dataset's name is a plain folder name under data/, not {name!r}")
    return Path("data") / name


def encode(works: Works, tokenizer: Tokenizer) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Encode works as one string, and list each one's title, size in bytes and first token."""
    tokens = tokenizer.encode("".join(text for _, text in works))
    sizes = [len(text.encode()) for _, text in works]
    token_ends = tokenizer.token_bytes.astype(np.uint32)[tokens].cumsum(dtype=np.uint32)
    starts = token_ends.searchsorted(np.cumsum([0, *sizes[:-1]], dtype=np.uint32), side="right").tolist()
    return tokens, [{"title": w[0], "bytes": n, "start": s} for w, n, s in zip(works, sizes, starts, strict=True)]


def write(name: str, splits: dict[str, Works], tokenizer: Tokenizer) -> dict[str, Any]:
    """Store a dataset. Whenever this is cut off, the next reader finds all of the old one or all of the new."""
    path, staging = folder(name), Path("data") / f".staging-{uuid.uuid4().hex}"
    meta: dict[str, Any] = {"format_version": FORMAT_VERSION, "vocab_size": tokenizer.vocab_size}
    staging.mkdir(parents=True)
    try:
        for split in SPLITS:
            tokens, works = encode(splits[split], tokenizer)
            if len(tokens) < 2:
                raise InputError(f"the text is too short: its {split} part has under 2 tokens; give more text")
            (staging / f"{split}.bin").write_bytes(tokens.data)
            meta[f"{split}_bytes"], meta[f"{split}_tokens"] = sum(work["bytes"] for work in works), len(tokens)
            meta[f"{split}_sha256"], meta[f"{split}_works"] = hashlib.sha256(tokens.data).hexdigest(), works
        meta["tokenizer"] = tokenizer.spec
        (staging / "meta.json").write_text(json.dumps(meta, indent=1))
        path.mkdir(exist_ok=True)
        move_in(path)
        shutil.move(staging, path / ".ready")  # from here on, the new dataset counts
        move_in(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return meta


def move_in(path: Path) -> None:
    """Finish a write, ours or one that was cut off. The user's other files in the folder stay."""
    if (path / ".ready").exists():
        for file in FILES:
            with contextlib.suppress(FileNotFoundError):
                os.replace(path / ".ready" / file, path / file)
        shutil.rmtree(path / ".ready", ignore_errors=True)


def exists(name: str) -> bool:
    move_in(folder(name))
    return (folder(name) / "meta.json").exists()


class Dataset:
    """An open dataset. It holds its files, so preparing again does not disturb a run in progress."""

    def __init__(self, name: str) -> None:
        path = folder(name)
        if not exists(name):
            remedy = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name)
            raise InputError(f"there is no dataset in {path}; make it with: {remedy}")
        self.name = name
        try:
            self.meta = json.loads((path / "meta.json").read_bytes())
            if (version := self.meta["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, newer than this code reads; upgrade layershuffle")
            self.tokenizer = Tokenizer(self.meta["tokenizer"])
            self.files = {split: open(path / f"{split}.bin", "rb") for split in SPLITS}
            for split, file in self.files.items():
                digest = hashlib.sha256()
                while chunk := file.read(2**20):
                    digest.update(chunk)
                if digest.hexdigest() != self.meta[f"{split}_sha256"]:
                    raise ValueError(f"{split}.bin does not match its checksum")
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise InputError(f"the dataset in {path} is damaged ({error}); run prepare.py for it again") from error
        identity = [self.meta[f"{split}_sha256"] for split in SPLITS] + [self.tokenizer.spec]
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def tokens(self, split: str) -> np.ndarray:
        """A new mapping on each call: one that is kept would come to hold the whole file in memory."""
        return np.memmap(self.files[split], np.uint16, mode="r")


def random_windows(tokens: np.ndarray, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, length) of int64, each row from a uniformly drawn place."""
    starts = rng.integers(len(tokens) - length + 1, size=count)
    return tokens[starts[:, None] + np.arange(length)].astype(np.int64)


@functools.lru_cache(maxsize=2)
def shuffled_starts(size: int, step: int, seed: int, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(np.arange(0, size, step)) + rng.integers(step)


def epoch_windows(tokens: np.ndarray, length: int, numbers: range, seed: int) -> np.ndarray:
    """These rows of an endless series. Each epoch cuts the text, as a ring, at new places, and shuffles the pieces."""
    step = length - 1  # a window's last token is only a target, so the next piece begins with it
    count = -(-len(tokens) // step)
    starts = np.array([shuffled_starts(len(tokens), step, seed, n // count)[n % count] for n in numbers])
    return tokens[(starts[:, None] + np.arange(length)) % len(tokens)].astype(np.int64)


def spread(tokens: np.ndarray, count: int) -> np.ndarray:
    """A fixed slice of `count` tokens (0 is all): equal stretches, evenly spaced over the text."""
    if not 0 < count < len(tokens):
        return tokens
    n = -(-count // STRETCH)
    stretches = []
    for i in range(n):
        start, end = count * i // n, count * (i + 1) // n
        skipped = (len(tokens) - count) * (2 * i + 1) // (2 * n)
        stretches.append(tokens[skipped + start : skipped + end])
    return np.concatenate(stretches)
