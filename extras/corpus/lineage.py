"""What a run and the runs before it have trained on, so that none of it is taken for held-out text.

A checkpoint lists those texts, and their tokens are kept under data/.trained/ (see checkpoint.keep_text).
"""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import checkpoint
import dataset
from checkpoint import TRAINED, Run, Stored
from dataset import Tokenizer
from extras.corpus import seen, splitting
from extras.corpus.seen import History
from system import InputError, command, warn

_CHUNK = 2**20  # tokens


def arrays(text: Stored, roots: list[Path]) -> dict[str, np.ndarray]:
    """A text's "tokens", from its kept file or else its dataset, and any "hashes". Empty if neither is there."""
    found = dict(text.get("arrays", {}))
    for root in roots if "file" in text else []:
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
            with np.load(root / TRAINED / Path(text["file"]).name) as kept:
                found = dict(kept)
                break
    if "tokens" not in found and "dataset" in text:
        with contextlib.suppress(InputError):
            data = dataset.reopen(text["dataset"], text["fingerprint"], roots)
            found["tokens"] = dataset.spread(data.tokens("train"), text["train_tokens"])
    return found


def how_to_restore(text: Stored, run: Path) -> str:
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", text["dataset"], "--tokenizer_from", run)
    copy = f"copy data/{TRAINED}/{text['file']} here from where it was trained, or " if "file" in text else ""
    return f"{copy}prepare the same text again: {again} (a built-in text takes only --dataset)"


def _found(texts: list[Stored], roots: list[Path], descendants: tuple[str, ...] = ()) -> list[Stored]:
    """The texts, each with its arrays if they can be found. One that names a run stands for that run's texts."""
    found = []
    for text in texts:
        run = text.get("run", "")
        if run and run not in descendants and checkpoint.is_checkpoint(path := checkpoint.locate(run)):
            state = checkpoint.read(path)
            earlier = _found(state["texts"], checkpoint.data_roots(path, state), (*descendants, run))
            found += [other | {"counted": False} for other in earlier]
        elif loaded := arrays(text, roots):
            found.append(text | {"arrays": loaded, "counted": text["counted"] and "tokens" in loaded})
        else:
            found.append(text | {"counted": False})
    return found


def _history(state: Stored, path: Path) -> History:
    """The hashes of all that a checkpoint has trained on. This says so if some of that cannot be found."""
    hashes, unread = [], []
    for text in _found(state["texts"], checkpoint.data_roots(path, state)):
        if "arrays" not in text:
            unread.append(text.get("run") or f"{path} ({text['dataset']})")
        elif "hashes" in text["arrays"]:
            hashes.append(text["arrays"]["hashes"])
        else:
            hashes.append(seen.remember(decode_lines(Tokenizer(state["tokenizer"]), text["arrays"]["tokens"])))
    if unread:
        warn(f"note: the training text of {', '.join(unread)} was not found, so overlap with it could not be checked")
    return History(seen.union(hashes), unread)


def of_run(run: str) -> History:
    return _history(checkpoint.read(path := checkpoint.locate(run)), path)


def report_overlap(runs: list[Run], texts: dict[str, str]) -> float | None:
    """Say how much of these texts the runs trained on. Returns that share, or None if it is not known."""
    hashes, unread = zip(*(_history(run.facts, run.path) for run in runs), strict=True)
    share = float(seen.share(seen.union(hashes), list(texts.items())))
    if share or not any(unread):
        caveat = ", so this score is better than it would be on new text" if share > 0.1 else ""
        warn(f"{share:.0%} of this text is also in the model's training text{caveat}")
    return None if any(unread) else share


def inherit(saved: Stored, path: Path, data: dataset.Dataset, parent: str) -> list[Stored]:
    """The texts of a checkpoint that is to be fine-tuned on `data`, provided that none of them is held out there."""
    if data.fingerprint != saved["fingerprint"]:
        held_out = [work for split in ("val", "test") if data.meta[f"{split}_tokens"] for work in works(data, split)]
        remedy = f"run prepare.py for {data.name} again with --tokenizer_from {parent}"
        splitting.refuse_known(held_out, _history(saved, path).hashes, parent, remedy)
    return _found(saved["texts"], checkpoint.data_roots(path, saved))


def works(data: dataset.Dataset, split: str) -> dataset.Works:
    """A split's documents, as text again."""
    raw, found, start = "".join(decode_lines(data.tokenizer, data.tokens(split))).encode(), [], 0
    for work in data.meta[f"{split}_works"]:
        found.append((work["title"], raw[start : start + work["bytes"]].decode(errors="ignore")))
        start += work["bytes"]
    return found


def decode_lines(tokenizer: Tokenizer, tokens: np.ndarray) -> Iterator[str]:
    """A long text in pieces, which bounds memory. They end at line ends, where it has any."""
    rest = b""
    for start in range(0, len(tokens), _CHUNK):
        raw = rest + tokenizer.encoding.decode_bytes(tokens[start : start + _CHUNK].tolist())
        end = raw.rfind(b"\n") + 1 or len(raw)
        yield raw[:end].decode(errors="ignore")
        rest = raw[end:]
    yield rest.decode(errors="ignore")
