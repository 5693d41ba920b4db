"""prepare.py for your own text, and for a text on which a run is to be fine-tuned."""

import argparse
import hashlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import dataset
import prepare
from dataset import Splits, Tokenizer, Works
from extras.corpus import reading, seen, splitting
from system import InputError, say

# GPT-4's, with combining marks and the two joiners counted as letters, so that a Hindi or Persian word stays whole.
WHOLE_WORD_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{M}\p{N}]?+[\p{L}\p{M}\u200c\u200d]+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
_BYTES_PER_MERGE = 300  # of train. The vocabulary grows with the text, since rare tokens cannot be learned
_LEARN_FROM = 8_000_000  # characters; a longer text is sampled evenly, which bounds time and memory

Splitter = Callable[[seen.Hashes | None], Splits]  # is given the hashes of any text that it must not hold out


def main(parser: argparse.ArgumentParser, argv: list[str] | None) -> None:
    """`parser` is prepare.py's, with --dataset and --vocab_size."""
    parser.add_argument("--input", type=Path, help="a file of text, a table or JSON, or a folder of them; up to 500 MB")
    parser.add_argument("--tokenizer_from", metavar="RUN", help="use this run's tokenizer, so as to fine-tune it")
    reading.add_flags(parser)
    parser.add_argument("--shuffle", action="store_true", help="the input is a list: hold out random lines")
    for split in "val", "test":
        parser.add_argument(
            f"--{split}", action="extend", nargs="+", default=[], metavar="FILE", help=f"files or folders for {split}"
        )
    args = parser.parse_args(argv)

    name = args.dataset or (args.input.resolve().stem if args.input else "shakespeare")
    if args.input and name in prepare.RESERVED:
        raise InputError(f"{name} is built in, and takes no --input; give your text another name with --dataset")
    needs_input = args.field or args.raw or args.encoding != "utf-8" or args.shuffle or args.val or args.test
    if not args.input and (needs_input or not args.tokenizer_from or name not in prepare.BUILT_IN):
        raise InputError(
            f"give the text as --input; only {', '.join(prepare.BUILT_IN)} are built in, and they take no flag for "
            "reading or splitting"
        )
    dataset.make_room(name)  # before the slow part

    split_text = _splitter(args, name)
    if args.tokenizer_from:
        if args.vocab_size is not None:
            say("note: --vocab_size is not used, since the run's tokenizer is; leave out --tokenizer_from to learn one")
        name, splits, tokenizer = _for_fine_tuning(args.tokenizer_from, name, split_text, is_built_in=not args.input)
    else:
        splits = split_text(None)
        tokenizer = _learn(splits["train"], args.vocab_size)
    for split, works in splits.items():
        if works and len(tokenizer.encode(_start(works))) < 2:
            raise InputError(f"the text is too short: its {split} part has under 2 tokens; give more text")

    # One look at the text catches most misreadings. The lines are quoted, so that white space shows.
    say("the training text starts:")
    for line in _start(splits["train"]).lstrip().splitlines(keepends=True)[:6]:
        say(f"  {line[:100]!r}")
    _report_overlap("the training text", seen.remember(text for _, text in splits["train"]), splits)
    if (val_bytes := reading.total_bytes(splits["val"])) < 10_000:
        say(f"note: val is only {val_bytes:,} bytes, so its score is noisy")
    prepare.store(name, splits, tokenizer)


def _start(works: Works) -> str:
    return dataset.join(works[:6])[:5000]


def _splitter(args: argparse.Namespace, name: str) -> Splitter:
    """Read the text. Fine-tuning may have to split it twice."""
    if not args.input:
        splits = prepare.BUILT_IN[name][0]()
        return lambda known: splits
    if (args.val or args.test) and (args.shuffle or not args.input.is_dir()):
        raise InputError("--val and --test name files in a folder; give that folder as --input, without --shuffle")
    source = reading.Source(args.input, args.encoding, args.field, args.raw)
    given, wanted = splitting.assign(source, args.val, args.test)
    shuffle = args.shuffle and bool(wanted) and not any(source.records)
    if args.shuffle and not shuffle:
        say("note: --shuffle is not used, since records are held out whole and named splits are kept; leave it out")
    return lambda known: splitting.fill(source, given, wanted, shuffle, known)


def _learn(train: Works, vocab_size: int | None) -> Tokenizer:
    if vocab_size is None:
        vocab_size = min(256 + reading.total_bytes(train) // _BYTES_PER_MERGE, prepare.VOCAB_SIZE)
    text = dataset.join(train)
    sample = itertools.islice(dataset.pieces(text), 0, None, math.ceil(len(text) / _LEARN_FROM))
    return prepare.learn_tokenizer(sample, vocab_size, WHOLE_WORD_PATTERN)


def _for_fine_tuning(run: str, name: str, split_text: Splitter, is_built_in: bool) -> tuple[str, Splits, Tokenizer]:
    """The dataset's name, splits that hold out nothing that the run or its parents trained on, and its tokenizer."""
    # These import torch, which takes seconds.
    import checkpoint
    import source
    from extras.corpus import lineage

    path = checkpoint.locate(run)
    state = checkpoint.read(path)
    tokenizer = Tokenizer(state["tokenizer"])
    if is_built_in and name != state["config"]["dataset"]:  # under its own name, it keeps its own tokenizer
        name += f"_{source.short_hash(tokenizer.by_id)}"
    splits = split_text(None)
    meta: dataset.Json = {"tokenizer": tokenizer.spec}
    for split, works in splits.items():
        meta[f"{split}_sha256"] = hashlib.sha256(tokenizer.encode(dataset.join(works)).data).hexdigest()
    if dataset.fingerprint(meta) == state["fingerprint"]:
        say(f"this is the text that {run} was trained on, and it is split as it was then")
        return name, splits, tokenizer

    known, is_whole = lineage.history((state, path))
    splits = split_text(known)
    remedy = lineage.OVERLAP if is_built_in else "hold out other text"
    splitting.refuse_known(splits["val"] + splits["test"], known, run, remedy)
    if is_whole:
        _report_overlap(f"what {run} was trained on", known, splits)
    if name == state["config"]["dataset"]:
        say(f"data/{name} will no longer be what {run} was trained on; evaluate.py --input still evaluates that run")
    return name, splits, tokenizer


def _report_overlap(what: str, known: seen.Hashes, splits: Splits) -> None:
    shares = {split: seen.share(known, splits[split]) for split in ("val", "test") if splits[split]}
    amounts = " and ".join(f"{share:.0%} of {split}" for split, share in shares.items())
    advice = ", so scores will look better than they are; remove the repeats" if max(shares.values()) > 0.2 else ""
    say(f"{what} also holds {amounts}{advice}")
