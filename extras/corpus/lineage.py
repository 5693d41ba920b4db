"""What a run and its parents have trained on, so that fine-tuning holds none of it out."""

import contextlib
import io
import zipfile
from pathlib import Path

import numpy as np

from extras.corpus import seen
from extras.corpus.seen import History
from support import dataset, files, folder, stored
from support.cli import InputError


def of_data(data: dataset.Dataset, parent: History | None) -> History:
    own = seen.remember(data.texts("train"))
    return History(seen.union([own, parent.hashes]), parent.unread) if parent else History(own, [])


def save(history: History, fingerprint: str, path: Path) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, hashes=history.hashes, unread=np.array(history.unread, str), fingerprint=fingerprint)
    files.write_atomically(path, buffer.getvalue())


def of_run(run: str, descendants: tuple[Path, ...] = ()) -> History:
    """From the run's folder. An older run has no such file, so one is made while its datasets are still there."""
    path, nothing = stored.locate(run), History(seen.union([]), [run])
    if path in descendants or not stored.is_checkpoint(path):
        return nothing
    state, kept = stored.read(path, strict=False), path.with_name(folder.SEEN)
    with contextlib.suppress(OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile), np.load(kept) as found:
        if found["fingerprint"] == state["fingerprint"]:
            return History(found["hashes"], found["unread"].tolist())

    last = path.with_name("ckpt.pt")
    stats = stored.read(last, strict=False)["stats"] if stored.is_checkpoint(last) else {}
    start = stats.get("fine_tuned_from") or state["config"]["init_from"]
    parent = None if start in ("scratch", "resume") else of_run(start, (*descendants, path))
    try:
        history = of_data(dataset.reopen(state["config"]["dataset"], state["fingerprint"]), parent)
    except InputError:
        return History(parent.hashes, [run, *parent.unread]) if parent else nothing
    if stats and not kept.exists() and not history.unread:
        with contextlib.suppress(OSError):
            save(history, state["fingerprint"], kept)
    return history
