"""The format of data/NAME/: train.bin, val.bin and test.bin (uint16 tokens), and meta.json."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from support.cli import InputError, command
from support.files import not_ours
from support.tokenizer import Tokenizer

FORMAT_VERSION = 1
ROOT = Path("data")
SPLITS = ("train", "val", "test")
FILES = [f"{split}.bin" for split in SPLITS] + ["meta.json"]
_SEGMENT = 1024  # tokens in each segment of a slice
_CHUNK = 2**20  # tokens, or bytes of them, to take at a time, which bounds memory

Works = list[tuple[str, str]]  # (title, text)


def folder(name: str, root: Path = ROOT) -> Path:
    if name != Path(name).name or name.startswith(".") or not name:
        raise InputError(f"a dataset's name is a plain folder name under data/, not {name!r}")
    return root / name


def _starts(chunks: Iterable[np.ndarray], sizes: list[int], tokenizer: Tokenizer) -> list[int]:
    """For works of these sizes, the token that holds each one's first byte. It may begin in the work before."""
    first_bytes = np.cumsum([0, *sizes])[:-1]
    starts, total = np.zeros(len(sizes), np.int64), 0
    for tokens in chunks:
        token_ends = total + tokenizer.token_bytes[tokens].cumsum(dtype=np.int64)
        starts += token_ends.searchsorted(first_bytes, side="right")
        total = token_ends[-1]
    if total != sum(sizes):
        raise ValueError(f"works listed as {sum(sizes):,} bytes have tokens of {total:,}")
    return starts.tolist()


def encode(works: Works, tokenizer: Tokenizer) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Encode works as one string, and list each one's title, size in bytes and first token."""
    tokens = tokenizer.encode("".join(text for _, text in works))
    sizes = [len(text.encode()) for _, text in works]
    starts = _starts((tokens[i : i + _CHUNK] for i in range(0, len(tokens), _CHUNK)), sizes, tokenizer)
    return tokens, [{"title": w[0], "bytes": n, "start": s} for w, n, s in zip(works, sizes, starts, strict=True)]


def fingerprint(checksums: list[str], tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps([*checksums, tokenizer.spec], sort_keys=True).encode()).hexdigest()


def is_ours(file: Path) -> bool:
    """Whether the meta.json in this file's folder is ours. nanoGPT's datasets have token files of the same names."""
    try:
        return json.loads(file.with_name("meta.json").read_bytes()).keys() >= {"format_version", "tokenizer"}
    except (OSError, ValueError, AttributeError):
        return False


def refuse_foreign(name: str) -> None:
    move_in(path := folder(name))
    for file in FILES:
        if os.path.lexists(path / file) and not is_ours(path / file):
            raise not_ours(path / file, "give another name with --dataset")


def write(name: str, splits: dict[str, Works], tokenizer: Tokenizer) -> dict[str, Any]:
    """Store a dataset. Whenever this is cut off, the next reader finds all of the old one or all of the new."""
    path, staging = folder(name), ROOT / f".staging-{uuid.uuid4().hex}"
    meta: dict[str, Any] = {"format_version": FORMAT_VERSION, "vocab_size": tokenizer.vocab_size}
    staging.mkdir(parents=True)
    try:
        for split in SPLITS:
            tokens, works = encode(splits[split], tokenizer)
            if len(tokens) < 2 and (works or split != "test"):  # a dataset may have no test split
                raise InputError(f"the text is too short: its {split} part has under 2 tokens; give more text")
            (staging / f"{split}.bin").write_bytes(tokens.data)
            meta[f"{split}_bytes"], meta[f"{split}_tokens"] = sum(work["bytes"] for work in works), len(tokens)
            meta[f"{split}_sha256"], meta[f"{split}_works"] = hashlib.sha256(tokens.data).hexdigest(), works
        meta["tokenizer"] = tokenizer.spec
        (staging / "meta.json").write_text(json.dumps(meta, indent=1))
        path.mkdir(exist_ok=True)
        refuse_foreign(name)
        shutil.move(staging, path / ".ready")  # from here on, the new dataset counts
        move_in(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return meta


def move_in(path: Path) -> None:
    """Finish a write, ours or one that was cut off. The user's other files in the folder stay."""
    ready = path / ".ready"
    if not ready.exists():
        return
    try:
        for file in FILES:
            with contextlib.suppress(FileNotFoundError):
                os.replace(ready / file, path / file)
    except PermissionError as error:  # Windows does not replace a file that is open
        outcome = f"the rest of the new dataset waits in {ready}"
        if (ready / FILES[0]).exists():  # nothing has moved yet, so the write can be called off
            shutil.rmtree(ready.rename(path / f".staging-{uuid.uuid4().hex}"))
            outcome = "the dataset is unchanged"
        raise InputError(
            f"cannot replace {path / file}: it is read-only, or open in a run or another program; {outcome}. "
            "Close that program and try again, or choose another --dataset"
        ) from error
    shutil.rmtree(ready, ignore_errors=True)


def exists(name: str, root: Path = ROOT) -> bool:
    move_in(path := folder(name, root))
    return (path / "meta.json").exists()


class Dataset:
    """An open dataset. It holds its files, so preparing again does not disturb a run in progress."""

    def __init__(self, name: str, root: Path = ROOT) -> None:
        path = folder(name, root)
        if not exists(name, root):
            remedy = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name)
            raise InputError(f"there is no dataset in {path}; make it with: {remedy}")
        self.name, self.root = name, root
        try:
            self.meta = json.loads((path / "meta.json").read_bytes())
            if (version := self.meta["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, newer than this code reads; upgrade layershuffle")
            self.tokenizer = Tokenizer(self.meta["tokenizer"])
            self.files = {split: open(path / f"{split}.bin", "rb") for split in SPLITS}
            if self.meta["vocab_size"] != self.tokenizer.vocab_size:
                raise ValueError("vocab_size in meta.json does not match the tokenizer")
            for split in SPLITS:
                self._check(split)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
            remedy = f"move or delete {', '.join(FILES)} there and run prepare.py again, or give another --dataset"
            raise InputError(f"the dataset in {path} is damaged, or not ours ({error}); {remedy}") from error
        self.fingerprint = fingerprint([self.meta[f"{split}_sha256"] for split in SPLITS], self.tokenizer)

    def _check(self, split: str) -> None:
        """Scores are divided by meta.json's counts, so work them out again from the tokens."""
        file, digest = self.files[split], hashlib.sha256()
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
        if digest.hexdigest() != self.meta[f"{split}_sha256"]:
            raise ValueError(f"{split}.bin does not match its checksum")
        file.seek(0)
        chunks = (np.frombuffer(chunk, np.uint16) for chunk in iter(lambda: file.read(_CHUNK), b""))
        listed = self.meta[f"{split}_works"]
        sizes = [work["bytes"] for work in listed]
        starts = _starts(chunks, sizes, self.tokenizer)
        works = [work | {"title": str(work["title"]), "start": i} for work, i in zip(listed, starts, strict=True)]
        for key, value in {"works": works, "bytes": sum(sizes), "tokens": file.tell() // 2}.items():
            if self.meta[f"{split}_{key}"] != value:
                raise ValueError(f"{split}_{key} in meta.json does not match {split}.bin")

    def tokens(self, split: str) -> np.ndarray:
        """A new mapping on each call: one that is kept would come to hold the whole file in memory."""
        if not self.meta[f"{split}_tokens"]:
            raise InputError(f"the dataset {self.name} has no {split} split; evaluate val, or another text")
        return np.memmap(self.files[split], np.uint16, mode="r")


def reopen(name: str, wanted: str, roots: list[Path]) -> Dataset:
    """A run's dataset, from the first of these data folders in which it still has the `wanted` fingerprint."""
    problem = f"there is no dataset in data/{name}"
    for root in roots:
        if exists(name, root):
            if (data := Dataset(name, root)).fingerprint == wanted:
                return data
            problem = f"data/{name} has changed since this run trained on it"
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name, "--tokenizer_from", "RUN")
    raise InputError(f"{problem}; make it with its old flags and text: {again} (evaluate.py --input FILE needs none)")


def random_windows(tokens: np.ndarray, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, length) of int64, each row from a uniformly drawn place."""
    starts = rng.integers(len(tokens) - length + 1, size=count)
    return tokens[starts[:, None] + np.arange(length)].astype(np.int64)


def spread(tokens: np.ndarray, count: int) -> np.ndarray:
    """A fixed slice of `count` tokens (0 is all): equal segments, evenly spaced over the text."""
    if not 0 < count < len(tokens):
        return tokens
    n = math.ceil(count / _SEGMENT)
    segments = []
    for i in range(n):
        start, end = count * i // n, count * (i + 1) // n
        skipped = (len(tokens) - count) * (2 * i + 1) // (2 * n)
        segments.append(tokens[skipped + start : skipped + end])
    return np.concatenate(segments)
