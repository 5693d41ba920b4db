"""The tokenizer, and the token files: data/NAME/ holds train.bin, val.bin and test.bin (uint16), and meta.json."""

import base64
import contextlib
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tiktoken

from system import InputError, command, not_ours, write_atomically

FORMAT_VERSION = 1
ROOT = Path("data")
SPLITS = ("train", "val", "test")
FILES = ("train.bin", "val.bin", "test.bin", "meta.json")
_LOCK_SECONDS = 60  # far longer than it takes to write a dataset's files
_CHUNK = 2**17  # tokens to measure at a time, which bounds memory
_SEGMENT = 1024  # tokens in each segment of spread()

Works = list[tuple[str, str]]  # documents, as (title, text)
Splits = dict[str, Works]  # the documents of train, val and test
Json = dict[str, Any]


def pieces(text: str) -> Iterator[str]:
    """tiktoken and rustbpe choke on one huge word or run of spaces, so they get a text in pieces.

    A piece ends between a word and the space or line end after it, which changes no token. Only 4,096 characters
    without such a place force a cut elsewhere.
    """
    return map(re.Match.group, re.finditer(r"(?s).{1,4096}\Z|.{1,4096}(?<=\S)(?=[ \n])|.{1,4096}", text))


class Tokenizer:
    """Byte-level BPE with no special tokens. prepare.py learns it."""

    def __init__(self, spec: Json) -> None:
        """`spec` is kept in datasets and checkpoints. It has a split pattern, and the tokens by id, in base64."""
        self.spec = spec
        ranks = {base64.b64decode(token): i for i, token in enumerate(spec["tokens"])}
        self.encoding = tiktoken.Encoding("bpe", pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens={})
        self.by_id = list(ranks)  # each token's bytes
        self.vocab_size = len(ranks)
        self.token_bytes = np.array([len(token) for token in ranks])  # each token's length

    def encode(self, text: str) -> np.ndarray:
        return np.fromiter(chain.from_iterable(map(self.encoding.encode_ordinary, pieces(text))), np.uint16)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.encoding.decode(list(map(int, tokens)))


# ---- Writing ----


def _describe(split: str, tokens: np.ndarray, works: list[Json], tokenizer: Tokenizer) -> Json:
    """A split's fields in meta.json, from its tokens and the title and bytes of each of its documents."""
    bounds = np.cumsum([0] + [work["bytes"] for work in works])
    # A document starts at the token that holds its first byte, and that token may begin in the document before.
    starts = np.zeros_like(bounds)
    size = 0
    for i in range(0, len(tokens), _CHUNK):
        token_ends = size + tokenizer.token_bytes[tokens[i : i + _CHUNK]].cumsum()
        starts += token_ends.searchsorted(bounds, side="right")
        size = int(token_ends[-1])
    if size != bounds[-1]:
        raise ValueError(f"{split}.bin does not hold the documents that meta.json lists")
    return {
        f"{split}_bytes": size,
        f"{split}_tokens": len(tokens),
        f"{split}_sha256": hashlib.sha256(tokens.data).hexdigest(),
        f"{split}_works": [work | {"start": start} for work, start in zip(works, starts.tolist(), strict=False)],
    }


def join(works: Works) -> str:
    """The text of a split, which is encoded as one string."""
    return "".join(text for _, text in works)


def fingerprint(meta: Json) -> str:
    """A hash of all of the tokens and the tokenizer, by which a run knows its dataset again."""
    checksums = [meta[f"{split}_sha256"] for split in SPLITS]
    return hashlib.sha256(json.dumps([*checksums, meta["tokenizer"]], sort_keys=True).encode()).hexdigest()


def is_ours(folder: Path) -> bool:
    """Our meta.json vouches for the token files beside it. nanoGPT's datasets have files of the same names."""
    try:
        return json.loads((folder / "meta.json").read_bytes()).keys() >= {"format_version", "tokenizer"}
    except (OSError, ValueError, AttributeError):
        return False


def _lock(folder: Path) -> contextlib.AbstractContextManager:
    """Held while a dataset's files are written or opened. The lock is a file's existence, which works on any disk."""
    lock = filelock.SoftFileLock(folder / ".in-use", is_singleton=True)  # so that its holder can take it again
    with contextlib.suppress(OSError):  # a folder that we may only read needs none
        while True:
            try:
                return lock.acquire(_LOCK_SECONDS)
            except filelock.Timeout:  # its holder was killed
                os.remove(lock.lock_file)
    return contextlib.nullcontext()


def make_room(name: str) -> None:
    """Refuse a folder in which a file of the user's would be replaced."""
    folder = ROOT / name
    taken = [folder / file for file in FILES if os.path.lexists(folder / file)]
    exists(name)  # waits for any other process that is moving those files in
    if taken and not is_ours(folder):
        raise not_ours(taken[0], "give another name with --dataset")


def write(name: str, splits: Splits, tokenizer: Tokenizer) -> Json:
    """Store a dataset. Whenever this is cut off, the next reader finds all of the old one or all of the new."""
    meta = {"format_version": FORMAT_VERSION, "vocab_size": tokenizer.vocab_size, "tokenizer": tokenizer.spec}
    contents = {}
    for split in SPLITS:
        works = [{"title": title, "bytes": len(text.encode())} for title, text in splits[split]]
        tokens = tokenizer.encode(join(splits[split]))
        meta |= _describe(split, tokens, works, tokenizer)
        contents[f"{split}.bin"] = tokens.tobytes()
    contents["meta.json"] = json.dumps(meta).encode()  # indenting would take far more memory
    with _lock(ROOT / name):
        make_room(name)
        # Staged inside the dataset's folder, so that deleting the folder deletes every copy of the text.
        for file in FILES:
            write_atomically(ROOT / name / ".ready" / file, contents[file])
        exists(name)
    return meta


# ---- Reading ----


def exists(name: str, root: Path = ROOT) -> bool:
    """Whether a dataset is there. It first moves in a new one that is whole, or deletes one that was cut off."""
    if name != Path(name).name or name.startswith(".") or not name:
        raise InputError(f"a dataset's name is a plain folder name under data/, not {name!r}")
    folder = root / name
    ready = folder / ".ready"
    if ready.exists():
        with _lock(folder):
            try:
                for file in FILES:  # meta.json is the last to be written, and the last to be moved
                    if (ready / "meta.json").exists() and (ready / file).exists():
                        os.replace(ready / file, folder / file)
            except PermissionError:  # Windows does not replace a file that is open
                if file == "train.bin":  # nothing has moved yet, so the old dataset can stay
                    os.remove(ready / "meta.json")
                raise InputError(
                    f"cannot replace {folder / file}: it is read-only, or open in a run or another program. "
                    "Close that program and try again, or choose another --dataset"
                ) from None
            shutil.rmtree(ready, ignore_errors=True)
    return (folder / "meta.json").exists()


class Dataset:
    """An open dataset. It holds its files open, so preparing it again does not disturb a run in progress."""

    def __init__(self, name: str, root: Path = ROOT) -> None:
        self.name = name
        self.root = root
        folder = root / name
        if not exists(name, root):
            remedy = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name)
            raise InputError(f"there is no dataset in {folder}; make it with: {remedy}")
        try:
            with _lock(folder):  # so that all four files are of one dataset
                self.meta = json.loads((folder / "meta.json").read_bytes())
                if self.meta["format_version"] > FORMAT_VERSION:
                    raise ValueError("its format is newer than this code reads, so upgrade layershuffle")
                self._files = {split: open(folder / f"{split}.bin", "rb") for split in SPLITS}
            self.tokenizer = Tokenizer(self.meta["tokenizer"])
            # Bits per byte are divided by the counts in meta.json, so work them all out again from the tokens.
            found = {"vocab_size": self.tokenizer.vocab_size}
            for split, file in self._files.items():
                tokens = np.frombuffer(file.read(), np.uint16)
                found |= _describe(split, tokens, self.meta[f"{split}_works"], self.tokenizer)
            for field in found:
                if self.meta[field] != found[field]:
                    raise ValueError(f"{field} in meta.json does not match the tokens")
        except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
            raise InputError(
                f"the dataset in {folder} is damaged, or cannot be read ({error}); move or delete its .bin files and "
                "meta.json and run prepare.py again, or give another --dataset"
            ) from error
        self.fingerprint = fingerprint(self.meta)
        self._encoded: dict[str, np.ndarray] = {}

    def encode_with(self, tokenizer: Tokenizer) -> None:
        """From here on, give the same text in another tokenizer's tokens. The files stay as they are."""
        for split in SPLITS:
            tokens = self._encoded[split] = tokenizer.encode(self.tokenizer.decode(self.tokens(split)))
            self.meta |= _describe(split, tokens, self.meta[f"{split}_works"], tokenizer)
        self.meta["tokenizer"] = tokenizer.spec
        self.tokenizer, self.fingerprint = tokenizer, fingerprint(self.meta)

    def tokens(self, split: str) -> np.ndarray:
        """A new mapping on each call, because one that is kept would come to hold the whole file in memory."""
        if not self.meta[f"{split}_tokens"]:
            raise InputError(f"the dataset {self.name} has no {split} split; evaluate val, or another text")
        return self._encoded[split] if split in self._encoded else np.memmap(self._files[split], np.uint16, mode="r")


def reopen(name: str, fingerprint: str, roots: list[Path]) -> Dataset:
    """A run's dataset, from the first of these data folders in which it still has this fingerprint."""
    problem = f"there is no dataset in data/{name}"
    for root in roots:
        if exists(name, root):
            data = Dataset(name, root)
            if data.fingerprint == fingerprint:
                return data
            problem = f"data/{name} has changed since this run trained on it"
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name, "--tokenizer_from", "RUN")
    raise InputError(
        f"{problem}; make it with its old flags and text: {again} (a built-in text takes no --input, and "
        "SHAKESPEARE_SOURCE names an earlier edition). evaluate.py --input FILE needs no dataset"
    )


def random_windows(tokens: np.ndarray, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, length) of int64, each row from a uniformly drawn place."""
    starts = rng.integers(len(tokens) - length + 1, size=count)
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[starts].astype(np.int64)


def spread(tokens: np.ndarray, count: int) -> np.ndarray:
    """A fixed sample of `count` tokens (0 is all of them): equal segments, evenly spaced over the text."""
    if not 0 < count < len(tokens):
        return tokens
    n = math.ceil(count / _SEGMENT)
    segments = []
    for i in range(n):
        skipped = (len(tokens) - count) * (2 * i + 1) // (2 * n)  # tokens left out before this segment
        segments.append(tokens[skipped + count * i // n : skipped + count * (i + 1) // n])
    return np.concatenate(segments)
