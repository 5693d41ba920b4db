"""Turn text into tokens under data/NAME/, split three ways.

    python prepare.py                                  # Shakespeare, with whole plays held out
    python prepare.py --dataset pydoc                  # Python's own manual; needs no network
    python prepare.py --dataset tinyshakespeare        # nanoGPT's text and split
    python prepare.py --input book.txt --dataset book  # 90% / 5% / 5%
    python prepare.py --input novels/ --dataset novels --val emma.txt --test persuasion.txt
    python prepare.py --input songs.csv --field lyrics # a table or JSON, with whole rows held out

SHAKESPEARE_SOURCE and TINYSHAKESPEARE_SOURCE, each a path or URL, replace the addresses of the downloads.
"""

import argparse
import contextlib
import hashlib
import http.client
import itertools
import os
import re
import ssl
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

import certifi
import numpy as np

from extras.corpus import reading, seen, splitting
from extras.corpus.reading import END, START, decode
from support import cli, dataset
from support.cli import InputError
from support.dataset import SPLITS, Works
from support.tokenizer import GPT2_PATTERN, GPT4_PATTERN, MAX_VOCAB, WHOLE_WORD_PATTERN, Tokenizer

VOCAB_SIZE = 2048
_BYTES_PER_MERGE = 300  # of train; a short text cannot teach a model many tokens


# The built-in datasets

URL = "https://www.gutenberg.org/cache/epub/100/pg100.txt"
HELD_OUT = {
    "val": ["AS YOU LIKE IT", "THE TRAGEDY OF JULIUS CAESAR"],
    "test": ["THE TRAGEDY OF MACBETH", "TWELFTH NIGHT; OR, WHAT YOU WILL"],
}
REFERENCE_SHA256 = {"val": "64b1a3f149bbab30", "test": "281aa0092d368e23"}
_TINY_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
_TINY_SHA256 = "86c4e6aa9db7c042"


class DownloadError(InputError):
    status = 3  # on which run.sh turns to pydoc


def _download(name: str, url: str, is_whole: Callable[[str], object]) -> str:
    variable = f"{name.upper()}_SOURCE"
    source = os.environ.get(variable) or url
    try:
        if "://" in source:
            context = ssl.create_default_context()
            context.load_verify_locations(certifi.where())  # python.org's Python for macOS comes with no certificates
            with urllib.request.urlopen(source, timeout=30, context=context) as response:
                raw = response.read()
        else:
            raw = Path(source).read_bytes()
        if not is_whole(text := decode(raw, "it")):
            raise ValueError("it is cut off, or another text")
    except (OSError, ValueError, http.client.HTTPException) as error:
        remedies = f"try again, set {variable} to the path or URL of a copy of {url}, or use --dataset=pydoc"
        raise DownloadError(f"could not get {name} from {source} ({error}); {remedies}") from error
    return text


def fetch_shakespeare() -> str:
    text = _download("Shakespeare", URL, lambda text: START.search(text) and END.search(text))
    return END.split(START.split(text)[1])[0]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def cut_into_works(book: str) -> Works:
    """Find each title of the contents list again as a heading. A work takes the blank lines before it."""
    lines = book.split("\n")
    bare = [line.strip() for line in lines]
    try:
        at = next(i for i in range(bare.index("Contents") + 1, len(bare)) if bare[i])
        titles = list(itertools.takewhile(bool, bare[at:]))
        at += len(titles) - 1
        starts: list[int] = []
        for title in titles:
            start = at = bare.index(title, at + 1)
            while starts and not bare[start - 1]:
                start -= 1
            starts.append(start)
        if missing := [title for title in HELD_OUT["val"] + HELD_OUT["test"] if title not in titles]:
            raise ValueError(f"{missing[0]!r} is not in its contents")
    except (ValueError, StopIteration) as error:
        raise InputError(f"cannot find the works in this edition ({error}); use a copy of {URL}") from error
    offsets = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
    cuts = [offsets[start] for start in starts] + [len(book)]
    return [(title, book[a:b]) for title, (a, b) in zip(titles, itertools.pairwise(cuts), strict=True)]


def hold_out(works: Works, val: list[str], test: list[str]) -> dict[str, Works]:
    where = dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
    return {split: [work for work in works if where.get(work[0], "train") == split] for split in SPLITS}


def shakespeare() -> dict[str, Works]:
    splits = hold_out(cut_into_works(fetch_shakespeare()), **HELD_OUT)
    for split, expected in REFERENCE_SHA256.items():
        if not _sha256("".join(text for _, text in splits[split])).startswith(expected):
            print(f"note: this edition's {split} text differs from the reference, so its scores will too")
    return splits


def pydoc() -> dict[str, Works]:
    """The topics quote each other at length, so each paragraph is kept only where it first appears."""
    from pydoc_data.topics import topics

    seen, works = {""}, []
    for title, text in sorted(topics.items()):
        kept = ""
        for paragraph in re.split(r"\n\s*\n", text):
            if (words := " ".join(paragraph.split())) not in seen:
                seen.add(words)
                kept += paragraph.strip("\n") + "\n\n"
        if kept:
            works.append((title, kept))
    n = len(works) // 8  # topics for val, and as many for test, evenly spaced
    picks = [works[len(works) * (i + 1) // (2 * n + 1)][0] for i in range(2 * n)]
    return hold_out(works, picks[::2], picks[1::2])


def _tinyshakespeare() -> dict[str, Works]:
    """nanoGPT's split, which has no test."""
    text = _download("tinyshakespeare", _TINY_URL, lambda text: _sha256(text).startswith(_TINY_SHA256))
    cut = int(0.9 * len(text))
    return {"train": [("input.txt", text[:cut])], "val": [("input.txt", text[cut:])], "test": []}


BUILT_IN = {
    "shakespeare": shakespeare,
    "pydoc": pydoc,
    "shakespeare_gpt4_4096": shakespeare,
    "tinyshakespeare": _tinyshakespeare,
}
TOKENIZERS = {
    "shakespeare": (VOCAB_SIZE, GPT2_PATTERN),  # the post's
    "pydoc": (VOCAB_SIZE, GPT2_PATTERN),
    "shakespeare_gpt4_4096": (4096, GPT4_PATTERN),
    "tinyshakespeare": (VOCAB_SIZE, GPT4_PATTERN),
}


# Storing

_NOISY_BELOW = 10_000  # bytes of val
_LEAKY_ABOVE = 0.2  # share of val or test that is in train


def store(
    name: str,
    splits: dict[str, Works],
    vocab_size: int | None = None,
    tokenizer: Tokenizer | None = None,
    built_in: bool = True,
    parent: seen.History | None = None,
) -> None:
    """With built_in=False, the text is the user's own even if a built-in dataset has its name."""
    if tokenizer is None:
        train = "".join(text for _, text in splits["train"])
        by_length = min(VOCAB_SIZE, 256 + reading.utf8_size(train) // _BYTES_PER_MERGE)
        usual, pattern = TOKENIZERS[name] if built_in and name in TOKENIZERS else (by_length, WHOLE_WORD_PATTERN)
        vocab_size = vocab_size or usual
        tokenizer = Tokenizer.learn(train, vocab_size, pattern)
        if tokenizer.vocab_size < vocab_size:
            print(f"note: the text fills a vocabulary of only {tokenizer.vocab_size}, not {vocab_size}; using that")
    verb = "replaced" if dataset.exists(name) else "wrote"
    meta = dataset.write(name, splits, tokenizer)
    print(f"{verb} {dataset.folder(name)}, with a vocabulary of {tokenizer.vocab_size}")
    for split, works in splits.items():
        titles = "; ".join(title for title, _ in works) if len(works) < 5 else f"{len(works)} works"
        print(f"  {split:<5} {meta[f'{split}_bytes']:>11,} bytes {meta[f'{split}_tokens']:>11,} tokens  {titles}")
    held_out = {split: splits[split] for split in ("val", "test") if splits[split]}
    print(_overlap("train", seen.remember(text for _, text in splits["train"]), held_out))
    if parent and len(parent.hashes) > 1:
        print(_overlap("what that run trained on", parent.hashes, held_out))
    if parent and parent.unread:
        print(f"the training text of {', '.join(parent.unread)} could not be read, so val and test may hold some of it")
    if meta["val_bytes"] < _NOISY_BELOW:
        print(f"note: val is only {meta['val_bytes']:,} bytes, so its score is noisy")


def _overlap(what: str, known: np.ndarray, held_out: dict[str, Works]) -> str:
    shares = {split: seen.share(known, works) for split, works in held_out.items()}
    line = f"{what} also holds " + " and ".join(f"{share:.0%} of {split}" for split, share in shares.items())
    if max(shares.values()) > _LEAKY_ABOVE:
        return f"note: {line}, so scores will look better than they are; remove the repeats"
    return line


def ensure(name: str) -> None:
    """Prepare a built-in dataset that is not there yet."""
    if name in BUILT_IN and not dataset.exists(name):
        dataset.refuse_foreign(name)
        with contextlib.redirect_stdout(sys.stderr):  # the caller's output may be JSON
            store(name, BUILT_IN[name]())


def _split(args: argparse.Namespace, name: str) -> Callable[[np.ndarray | None], dict[str, Works]]:
    """Read the text. Returns what splits it, given any text that must not be held out."""
    if not args.input:
        fixed = BUILT_IN[name]()
        return lambda known: fixed
    source = reading.Source(args.input, args.encoding, args.field, args.raw)
    given, came_split = splitting.assign(source, args.val, args.test)
    wanted = [split for split in (["val"] if came_split else ["test", "val"]) if not given[split]]
    if came_split and wanted:
        print("no file is named for val, so it is taken from train")
    return lambda known: splitting.fill(source, given, wanted, args.shuffle, known) if wanted else given


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", type=Path, help="a text, a table or JSON, or a folder of them; up to 500 MB")
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help="256 is plain bytes (default: by the text's length)")
    parser.add_argument("--tokenizer_from", metavar="RUN", help="use this run's tokenizer, so as to fine-tune it")
    reading.add_flags(parser)
    parser.add_argument("--shuffle", action="store_true", help="the input is a list: hold out random lines")
    for split in "val", "test":
        parser.add_argument(
            f"--{split}", nargs="+", default=[], metavar="FILE", help=f"files or subfolders for {split}"
        )
    args = parser.parse_args(argv)

    name = args.dataset or (args.input.resolve().stem if args.input else "shakespeare")
    if args.vocab_size is not None and not 256 <= args.vocab_size <= MAX_VOCAB:
        raise InputError(f"--vocab_size must be from 256 (the bytes) to {MAX_VOCAB} (tokens are stored as uint16)")
    if not args.input and not (name in BUILT_IN and args.field is None and not args.shuffle):
        raise InputError(f"give the text as --input; only {', '.join(BUILT_IN)} are built in, as they are")
    if args.input and name in BUILT_IN and name != "tinyshakespeare":  # people have a file of that name
        raise InputError(f"{name} is built in, and takes no --input; give your text another name with --dataset")
    if (args.val or args.test) and (args.shuffle or not (args.input and args.input.is_dir())):
        raise InputError("--val and --test name files in a folder; give that folder as --input, without --shuffle")

    dataset.refuse_foreign(name)
    state = None
    if args.tokenizer_from:
        from extras.corpus import lineage  # here, because they bring torch with them
        from support import stored  # here, because they bring torch with them

        state = stored.read(stored.locate(args.tokenizer_from))
    split_text = _split(args, name)
    splits, tokenizer, parent = split_text(None), None, None
    if state:
        tokenizer = Tokenizer(state["tokenizer"])
        if dataset.fingerprint_of(splits, tokenizer) == state["fingerprint"]:
            print(f"this is the text that {args.tokenizer_from} was trained on, and it is split as it was then")
        else:
            parent = lineage.of_run(args.tokenizer_from)
            splits = split_text(parent.hashes)
            held_out = splits["val"] + splits["test"]
            splitting.refuse_known(held_out, parent.hashes, args.tokenizer_from, "hold out other text")
    store(name, splits, args.vocab_size, tokenizer, built_in=not args.input, parent=parent)
    if state and parent and name == state["config"]["dataset"]:
        print(
            f"data/{name} is no longer what {args.tokenizer_from} was trained on; evaluate.py --input still scores it"
        )


if __name__ == "__main__":
    cli.run(main)
