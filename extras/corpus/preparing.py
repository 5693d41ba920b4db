"""What prepare.py does for --input and --tokenizer_from: choose the splits, and say how much they overlap."""

import argparse
import hashlib
from collections.abc import Callable

import numpy as np

from extras.corpus import reading, seen, splitting
from extras.corpus.splitting import Splits
from support import dataset
from support.cli import InputError
from support.dataset import Works
from support.tokenizer import WHOLE_WORD_PATTERN, Tokenizer

_BYTES_PER_MERGE = 300  # of train
_SHOWN_LINES = 6
_NOISY_BELOW = 10_000  # bytes of val
_LEAKY_ABOVE = 0.2  # share of val or test that is also in train

Splitter = Callable[[np.ndarray | None], Splits]  # is given the hashes of any text that it must not hold out


def choose(args: argparse.Namespace, name: str, built_in: Splits) -> tuple[Splits, Tokenizer | None]:
    """The splits to store as the dataset `name`, and the tokenizer of the run to be fine-tuned, if there is one.

    `built_in` is the splits of a built-in text, and is empty with --input.
    """
    split_text: Splitter = (lambda known: built_in) if built_in else _read(args)
    splits, tokenizer = split_text(None), None
    if args.tokenizer_from:
        splits, tokenizer = _for_fine_tuning(args.tokenizer_from, name, splits, split_text)
    _show_start(splits["train"])
    _report_overlap("the training text", seen.remember(text for _, text in splits["train"]), splits)
    if (val_bytes := reading.total_bytes(splits["val"])) < _NOISY_BELOW:
        print(f"note: val is only {val_bytes:,} bytes, so its score is noisy")
    return splits, tokenizer


def default_tokenizer(splits: Splits, largest: int) -> tuple[int, str]:
    """A vocabulary size and a split pattern. The size grows with the text, since rare tokens cannot be learned."""
    merges = reading.total_bytes(splits["train"]) // _BYTES_PER_MERGE
    return min(256 + merges, largest), WHOLE_WORD_PATTERN


def _read(args: argparse.Namespace) -> Splitter:
    if (args.val or args.test) and (args.shuffle or not args.input.is_dir()):
        raise InputError("--val and --test name files in a folder; give that folder as --input, without --shuffle")
    source = reading.Source(args.input, args.encoding, args.field, args.raw)
    given, came_split = splitting.assign(source, args.val, args.test)
    # A corpus that came without a test split is left without one.
    wanted = [split for split in (["val"] if came_split else ["test", "val"]) if not given[split]]
    if not wanted:
        return lambda known: given
    if came_split:
        print("no file is named for val, so it is taken from train")
    return lambda known: splitting.fill(source, given, wanted, args.shuffle, known)


def _for_fine_tuning(run: str, name: str, splits: Splits, split_text: Splitter) -> tuple[Splits, Tokenizer]:
    """Splits that hold out nothing that the run or its parents trained on, and the run's tokenizer."""
    # These two import torch, which takes seconds.
    from extras.corpus import lineage
    from support import stored

    state = stored.read(stored.locate(run))
    tokenizer = Tokenizer(state["tokenizer"])
    checksums = [
        hashlib.sha256(dataset.encode(splits[split], tokenizer)[0].data).hexdigest() for split in dataset.SPLITS
    ]
    if dataset.fingerprint(checksums, tokenizer) == state["fingerprint"]:
        print(f"this is the text that {run} was trained on, and it is split as it was then")
        return splits, tokenizer

    parent = lineage.of_run(run)
    splits = split_text(parent.hashes)
    splitting.refuse_known(splits["val"] + splits["test"], parent.hashes, run, "hold out other text")
    if len(parent.hashes) > 1:  # even the hashes of no text include that of an empty line
        _report_overlap(f"what {run} was trained on", parent.hashes, splits)
    if parent.unread:
        print(f"the training text of {', '.join(parent.unread)} was not found, so overlap could not be checked")
    if name == state["config"]["dataset"]:
        print(f"data/{name} will no longer be what {run} was trained on; evaluate.py --input still evaluates that run")
    return splits, tokenizer


def _show_start(train: Works) -> None:
    """One look at the text catches most misreadings. The lines are quoted, so that white space shows."""
    start = "".join(text[:1000] for _, text in train[:_SHOWN_LINES])
    print("the training text starts:")
    for line in start.lstrip().splitlines(keepends=True)[:_SHOWN_LINES]:
        print(f"  {line[:100]!r}")


def _report_overlap(what: str, known: np.ndarray, splits: Splits) -> None:
    shares = {split: seen.share(known, splits[split]) for split in ("val", "test") if splits[split]}
    amounts = " and ".join(f"{share:.0%} of {split}" for split, share in shares.items())
    if max(shares.values()) > _LEAKY_ABOVE:
        print(f"note: {what} also holds {amounts}, so scores will look better than they are; remove the repeats")
    else:
        print(f"{what} also holds {amounts}")
