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
import prepare
from checkpoint import TRAINED, Run, Stored
from dataset import Tokenizer
from extras.corpus import seen, splitting
from system import InputError, command, warn

OVERLAP = "the two texts overlap, so fine-tune on another, or train on this one from scratch"
_CHUNK = 2**20  # tokens to decode at a time, which bounds memory


def arrays(text: Stored, roots: list[Path]) -> dict[str, np.ndarray]:
    """A text's "tokens", from its kept file or else its dataset. They are missing if neither is there."""
    loaded = dict(text.get("arrays", {}))
    for root in roots if "file" in text else []:
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
            with np.load(root / TRAINED / Path(text["file"]).name) as kept:
                loaded = dict(kept)
                break
    if "tokens" not in loaded and "dataset" in text:
        with contextlib.suppress(InputError):
            data = dataset.reopen(text["dataset"], text["fingerprint"], roots)
            loaded["tokens"] = dataset.spread(data.tokens("train"), text["train_tokens"])
    return loaded


def how_to_restore(text: Stored, run: Path) -> str:
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", text["dataset"], "--tokenizer_from", run)
    copy = f"copy data/{TRAINED}/{text['file']} here from where it was trained, or " if "file" in text else ""
    return f"{copy}prepare the same text again: {again} (a built-in text takes only --dataset)"


def found(texts: list[Stored], roots: list[Path], descendants: tuple[str, ...] = ()) -> list[Stored]:
    """The texts, each with its arrays if they can be found. One that names a run stands for that run's texts."""
    listed = []
    for text in texts:
        run = text.get("run", "")
        if run and run not in descendants and checkpoint.is_checkpoint(path := checkpoint.locate(run)):
            state = checkpoint.read(path)
            earlier = found(state["texts"], checkpoint.data_roots(path, state), (*descendants, run))
            listed += [other | {"counted": False} for other in earlier]
        elif loaded := arrays(text, roots):
            listed.append(text | {"arrays": loaded, "counted": text["counted"] and "tokens" in loaded})
        else:
            listed.append(text | {"counted": False})
    return listed


def _tokens(text: Stored, roots: list[Path], tokenizer: Tokenizer) -> np.ndarray:
    """Of one of the texts from found(). A built-in one is prepared, if it has to be."""
    if "tokens" in text.get("arrays", {}):
        return text["arrays"]["tokens"]
    if text.get("dataset") not in prepare.BUILT_IN:
        raise InputError("it was not found")
    data = prepare.reopen(text["dataset"], text["fingerprint"], roots, tokenizer)
    return dataset.spread(data.tokens("train"), text["train_tokens"])


def history(*checkpoints: tuple[Stored, Path]) -> tuple[seen.Hashes, bool]:
    """The hashes of all that these have trained on, and whether all of it was found. This says so if it was not."""
    hashes = []
    is_whole = True
    for state, path in checkpoints:
        roots, tokenizer = checkpoint.data_roots(path, state), Tokenizer(state["tokenizer"])
        for text in found(state["texts"], roots):
            try:
                tokens = _tokens(text, roots, tokenizer)
                hashes.append(seen.remember(map(tokenizer.decode, np.array_split(tokens, 1 + len(tokens) // _CHUNK))))
                if "hashes" in text.get("arrays", {}):  # they stood for the runs before this one too
                    raise InputError("version 0.3 kept only hashes of what its starting model had trained on")
            except InputError as error:
                name = text.get("run") or f"{path} ({text['dataset']})"
                warn(f"note: overlap with the training text of {name} could not be checked: {error}")
                is_whole = False
    return seen.union(hashes), is_whole


def report_overlap(runs: list[Run], texts: dict[str, str]) -> float | None:
    """Say how much of these texts the runs trained on. Returns that share, or None if it is not known."""
    known, is_whole = history(*((vars(run.facts), run.path) for run in runs))
    share = seen.share(known, list(texts.items()))
    if share or is_whole:
        caveat = ", so this score is better than it would be on new text" if share > 0.1 else ""
        warn(f"{share:.0%} of this text is also in the model's training text{caveat}")
    return share if is_whole else None


def refuse_for_fine_tuning(data: dataset.Dataset, saved: Stored, parent: str) -> None:
    """Refuse a dataset that holds out what the checkpoint has trained on, and then one with another tokenizer."""
    if data.fingerprint == saved["fingerprint"]:
        return
    held_out = []
    for split in "val", "test":
        if works := data.meta[f"{split}_works"]:
            text = io.BytesIO(data.tokenizer.decode(data.tokens(split)).encode())
            held_out += [(work["title"], text.read(work["bytes"]).decode()) for work in works]
    is_built_in = data.name in prepare.BUILT_IN
    source = ["--dataset", data.name] if is_built_in else ["--input", "FILE_OR_DIR", "--dataset", "NEW_NAME"]
    again = command("prepare", *source, "--tokenizer_from", parent)
    remedy = f"give --dataset the name of what this command writes: {again}"
    known, _ = history((saved, checkpoint.locate(parent)))
    splitting.refuse_known(held_out, known, parent, OVERLAP if is_built_in else remedy)
    if saved["tokenizer"] != data.tokenizer.spec:
        raise InputError(f"data/{data.name} has another tokenizer than the checkpoint; {remedy}")
