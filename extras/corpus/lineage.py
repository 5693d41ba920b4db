"""What a run and the runs before it have trained on, so that none of it is taken for held-out text.

A checkpoint lists those texts, and their tokens are kept under data/.trained/ (see stored.keep_text).
"""

from __future__ import annotations

import contextlib
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from extras.corpus import seen, splitting
from extras.corpus.seen import History
from support import dataset, stored
from support.cli import InputError, command, say
from support.migrate import Stored
from support.tokenizer import Tokenizer
from support.validation import Validation

if TYPE_CHECKING:
    from checkpoint import Run
    from support.journal import Stats
    from train import Training

_CHUNK = 2**20  # tokens


def arrays(text: Stored, roots: list[Path]) -> dict[str, np.ndarray]:
    """A text's "tokens", from its kept file or else its dataset, and any "hashes". Empty if neither is there."""
    found = dict(text.get("arrays", {}))
    for root in roots if "file" in text else []:
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
            with np.load(root / stored.TRAINED / Path(text["file"]).name) as kept:
                found = dict(kept)
                break
    if "tokens" not in found and "dataset" in text:
        with contextlib.suppress(InputError):
            data = dataset.reopen(text["dataset"], text["fingerprint"], roots)
            found["tokens"] = dataset.spread(data.tokens("train"), text["train_tokens"])
    return found


def how_to_restore(text: Stored, run: Path) -> str:
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", text["dataset"], "--tokenizer_from", run)
    copy = f"copy data/{stored.TRAINED}/{text['file']} here from where it was trained, or " if "file" in text else ""
    return f"{copy}prepare the same text again: {again} (a built-in text takes only --dataset)"


def _found(texts: list[Stored], roots: list[Path], descendants: tuple[str, ...] = ()) -> list[Stored]:
    """The texts, each with its arrays if they can be found. One that names a run stands for that run's texts."""
    found = []
    for text in texts:
        run = text.get("run", "")
        if run and run not in descendants and stored.is_checkpoint(path := stored.locate(run)):
            state = stored.read(path, strict=False)
            earlier = _found(state["texts"], stored.data_roots(path, state), (*descendants, run))
            found += [other | {"counted": False} for other in earlier]
        elif loaded := arrays(text, roots):
            found.append(text | {"arrays": loaded, "counted": text["counted"] and "tokens" in loaded})
        else:
            found.append(text | {"counted": False})
    return found


def _history(texts: list[Stored], tokenizer: Tokenizer, name: object) -> History:
    """The hashes of what _found gave."""
    hashes, unread = [], []
    for text in texts:
        if "arrays" not in text:
            unread.append(text.get("run") or f"{name} ({text['dataset']})")
        elif "hashes" in text["arrays"]:
            hashes.append(text["arrays"]["hashes"])
        else:
            hashes.append(seen.remember(decode_lines(tokenizer, text["arrays"]["tokens"])))
    return History(seen.union(hashes), unread)


def of_run(run: str) -> History:
    state = stored.read(path := stored.locate(run), strict=False)
    return _history(_found(state["texts"], stored.data_roots(path, state)), Tokenizer(state["tokenizer"]), run)


def _unchecked(history: History) -> str:
    return f"the training text of {', '.join(history.unread)} was not found, so overlap with it could not be checked"


def report_overlap(runs: list[Run], texts: dict[str, str]) -> float | None:
    """Say how much of these texts the runs trained on. Returns that share, or None if it is not known."""
    found = [_history(_found(run.texts, run.roots), run.tokenizer, run.path) for run in runs]
    history = History(seen.union(each.hashes for each in found), [name for each in found for name in each.unread])
    share = float(seen.share(history.hashes, list(texts.items())))
    if share or not history.unread:
        warning = ", so this score is better than it would be on new text" if share > 0.1 else ""
        print(f"{share:.0%} of this text is also in the model's training text{warning}", file=sys.stderr)
    if history.unread:
        print(f"note: {_unchecked(history)}", file=sys.stderr)
    return None if history.unread else share


def start_fine_tuning(training: Training, saved: Stored, stats: Stats) -> list[Stored]:
    """Take a checkpoint's weights, provided that it has not trained on the held-out text. Returns its texts."""
    cfg, data, parent = training.cfg, training.data, training.cfg.init_from
    stored.is_finished(path := stored.locate(parent), saved)
    stored.load_weights(training.model, saved, path)
    stored.load_for_evaluation(training.ema, saved, path)

    texts = _found(saved["texts"], stored.data_roots(path, saved))
    if data.fingerprint != saved["fingerprint"]:
        history = _history(texts, data.tokenizer, parent)
        held_out = [work for split in ("val", "test") if data.meta[f"{split}_tokens"] for work in works(data, split)]
        remedy = f"run prepare.py for {data.name} again with --tokenizer_from {parent}"
        splitting.refuse_known(held_out, history.hashes, parent, remedy)
        if history.unread:
            say(f"note: {_unchecked(history)}")

    before = Validation(cfg, data, saved["order"]).final(training.ema, saved["order"])
    stats.fine_tuned_from, stats.parent = parent, {"order": saved["order"], "val_bpb": before["val_bpb"]}
    return texts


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
