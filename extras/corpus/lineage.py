"""What a run and the runs before it have trained on, so that none of it is taken for held-out text.

A checkpoint lists those texts, and their tokens are kept under data/.trained/ (see checkpoint.keep_text).
"""

import contextlib
import io
import zipfile
from pathlib import Path

import numpy as np

import checkpoint
import dataset
from checkpoint import TRAINED, Run, Stored
from dataset import Tokenizer
from extras.corpus import seen, splitting
from system import InputError, command, warn

_CHUNK = 2**20  # tokens to decode at a time, which bounds memory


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


def history(*checkpoints: tuple[Stored, Path]) -> tuple[seen.Hashes, bool]:
    """The hashes of all that these have trained on, and whether all of it was found. This says so if it was not."""
    hashes = []
    is_whole = True
    for state, path in checkpoints:
        for text in _found(state["texts"], checkpoint.data_roots(path, state)):
            if "arrays" not in text:
                name = text.get("run") or f"{path} ({text['dataset']})"
                warn(f"note: the training text of {name} was not found, so overlap with it could not be checked")
                is_whole = False
            elif "hashes" in text["arrays"]:
                hashes.append(text["arrays"]["hashes"])
            else:
                tokens = text["arrays"]["tokens"]
                chunks = np.array_split(tokens, 1 + len(tokens) // _CHUNK)
                hashes.append(seen.remember(map(Tokenizer(state["tokenizer"]).decode, chunks)))
    return seen.union(hashes), is_whole


def report_overlap(runs: list[Run], texts: dict[str, str]) -> float | None:
    """Say how much of these texts the runs trained on. Returns that share, or None if it is not known."""
    known, is_whole = history(*((vars(run.facts), run.path) for run in runs))
    share = seen.share(known, list(texts.items()))
    if share or is_whole:
        caveat = ", so this score is better than it would be on new text" if share > 0.1 else ""
        warn(f"{share:.0%} of this text is also in the model's training text{caveat}")
    return share if is_whole else None


def inherit(saved: Stored, path: Path, data: dataset.Dataset, parent: str) -> list[Stored]:
    """The texts of a checkpoint that is to be fine-tuned on `data`, provided that none of them is held out there."""
    if data.fingerprint != saved["fingerprint"]:
        held_out = []
        for split in "val", "test":
            if works := data.meta[f"{split}_works"]:
                text = io.BytesIO(data.tokenizer.decode(data.tokens(split)).encode())
                held_out += [(work["title"], text.read(work["bytes"]).decode()) for work in works]
        known, _ = history((saved, path))
        remedy = f"run prepare.py for {data.name} again with --tokenizer_from {parent}"
        splitting.refuse_known(held_out, known, parent, remedy)
    return _found(saved["texts"], checkpoint.data_roots(path, saved))
