"""Turn text into tokens under data/NAME/, split three ways.

    python prepare.py                                  # Shakespeare, with whole plays held out
    python prepare.py --dataset pydoc                  # Python's own manual; needs no network
    python prepare.py --dataset tinyshakespeare        # nanoGPT's text and split
    python prepare.py --input book.txt --dataset book  # 90% / 5% / 5%
    python prepare.py --input novels/ --dataset novels --val emma.txt --test persuasion.txt

SHAKESPEARE_SOURCE and TINYSHAKESPEARE_SOURCE, each a path or URL, replace the addresses of the downloads.
"""

import argparse
import contextlib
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

import cli
import dataset
from cli import InputError
from dataset import SPLITS, Works
from own_text import reading, splitting
from own_text.reading import END, START, body, decode
from tokenizer import GPT2_PATTERN, GPT4_PATTERN, MAX_VOCAB, WHOLE_WORD_PATTERN, Tokenizer

MAX_BYTES = 500_000_000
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
    return _books_only(_download("Shakespeare", URL, lambda text: START.search(text) and END.search(text)))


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


def hold_out_evenly(works: Works, val: list[str], test: list[str], one_in: int = 20) -> dict[str, Works]:
    """Where no titles are given for a split, it takes one work in twenty, evenly spaced."""
    n = max(1, len(works) // one_in)
    free = [title for title, _ in works if title not in val + test]
    unnamed = [titles for titles in (val, test) if not titles]
    if len(free) <= len(unnamed):
        raise InputError("too few files: train, val and test each need one; add files, or give one file as --input")
    picks = [free[len(free) * (i + 1) // (2 * n + 1)] for i in range(2 * n)]
    return hold_out(works, val or picks[::2], test or picks[1::2])


def shakespeare() -> dict[str, Works]:
    splits = hold_out(cut_into_works(fetch_shakespeare()), **HELD_OUT)
    for split, expected in REFERENCE_SHA256.items():
        if not reading._sha256("".join(text for _, text in splits[split])).startswith(expected):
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
    return hold_out_evenly(works, [], [], one_in=8)  # most topics are short


def _tinyshakespeare() -> dict[str, Works]:
    """nanoGPT's split, which has no test."""
    text = _download("tinyshakespeare", _TINY_URL, lambda text: reading._sha256(text).startswith(_TINY_SHA256))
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
) -> None:
    """With built_in=False, the text is the user's own even if a built-in dataset has its name."""
    if tokenizer is None:
        train = "".join(text for _, text in splits["train"])
        by_length = min(VOCAB_SIZE, 256 + reading._size(train) // _BYTES_PER_MERGE)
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
    shares = {split: dataset._overlap(splits["train"], splits[split]) for split in ("val", "test") if splits[split]}
    overlap = "train also holds " + " and ".join(f"{share:.0%} of {split}" for split, share in shares.items())
    if max(shares.values()) > _LEAKY_ABOVE:
        overlap = f"note: {overlap}, so scores will look better than they are; remove the repeats"
    print(overlap)
    if meta["val_bytes"] < _NOISY_BELOW:
        print(f"note: val is only {meta['val_bytes']:,} bytes, so its score is noisy")


def ensure(name: str) -> None:
    """Prepare a built-in dataset that is not there yet."""
    if name in BUILT_IN and not dataset.exists(name):
        with contextlib.redirect_stdout(sys.stderr):  # the caller's output may be JSON
            store(name, BUILT_IN[name]())


# A text of your own: own_text/ does the work


def _books_only(text: str) -> str:
    """What stands between the START and END lines, if the text has them."""
    return "".join(END.split(book)[0] for book in START.split(text)[1:] or [text])


def read_files(paths: list[Path], encoding: str) -> list[str]:
    """One text for each path."""
    reading._check_size(paths, MAX_BYTES)
    texts = []
    for path in paths:
        whole = decode(path.read_bytes(), path, encoding)
        if not (text := body(whole)):
            raise InputError(f"{path} is empty; give only files with text in them")
        if dropped := reading._size(whole) - reading._size(text):
            print(f"note: dropped {dropped:,} bytes of Gutenberg's header and licence from {path}", file=sys.stderr)
        texts.append(text)
    return texts


def _split_input(
    path: Path, encoding: str, val: list[str], test: list[str], field: str | None = None, shuffle: bool = False
) -> dict[str, Works]:
    works = reading._read_works(path, encoding, val, test, field, MAX_BYTES)
    return splitting._fill_splits(works, path, field, shuffle)


def split_file(path: Path, encoding: str) -> dict[str, Works]:
    return _split_input(path, encoding, [], [])


def split_folder(root: Path, encoding: str, val: list[str], test: list[str]) -> dict[str, Works]:
    return _split_input(root, encoding, val, test)


def _split_as_trained(
    tokenizer: Tokenizer, fingerprint: str, path: Path, encoding: str, val: list[str], test: list[str]
) -> dict[str, Works] | None:
    """The split that version 0.1.0 made, faults and all, if that is the one with this fingerprint."""
    root = path if path.is_dir() else path.parent
    names = [name for name in reading._listing(root) if not reading._hidden(name)] if path.is_dir() else [path.name]
    names = [name for name in names if (root / name).is_file()]
    try:
        reading._check_size((root / name for name in names), MAX_BYTES)
        works = [(name, _books_only(decode((root / name).read_bytes(), name, encoding))) for name in names]
        where = reading._named(root, names, val, test)
        val, test = ([name for name in where if where[name] == split] for split in ("val", "test"))
        splits = splitting._cut_at_lines(*works[0]) if path.is_file() else hold_out_evenly(works, val, test)
    except InputError:
        return None
    return splits if splits and dataset._fingerprint_of(splits, tokenizer) == fingerprint else None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", type=Path, help=f"a text file, or a folder of them; up to {MAX_BYTES // 10**6} MB")
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help="256 is plain bytes (default: by the text's length)")
    parser.add_argument("--tokenizer_from", metavar="RUN", help="use this run's tokenizer, so as to fine-tune it")
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    parser.add_argument("--field", help="the input is JSON Lines, with each document's text in this field")
    parser.add_argument("--shuffle", action="store_true", help="the input is a list: hold out random lines")
    for split in "val", "test":
        parser.add_argument(f"--{split}", nargs="+", default=[], metavar="FILE", help=f"the folder's files for {split}")
    args = parser.parse_args(argv)

    name = args.dataset or (args.input.resolve().stem if args.input else "shakespeare")
    dataset.folder(name)  # refuses a bad name before any work
    if args.vocab_size is not None and not 256 <= args.vocab_size <= MAX_VOCAB:
        raise InputError(f"--vocab_size must be from 256 (the bytes) to {MAX_VOCAB} (tokens are stored as uint16)")
    as_it_stands = args.field is None and not args.shuffle
    if not args.input and not (name in BUILT_IN and as_it_stands):
        raise InputError(f"give the text as --input; only {', '.join(BUILT_IN)} are built in, as they are")
    if args.input and name in BUILT_IN and name != "tinyshakespeare":  # people have a file of that name
        raise InputError(f"{name} is built in, and takes no --input; give your text another name with --dataset")
    if (args.val or args.test) and (args.shuffle or not (args.input and args.input.is_dir())):
        raise InputError("--val and --test name files in a folder; give that folder as --input, without --shuffle")

    run = None
    if args.tokenizer_from:
        import checkpoint  # here, because it brings torch with it

        run = checkpoint.load_run(args.tokenizer_from)

    given = args.input, args.encoding, args.val, args.test
    if not args.input:
        splits = BUILT_IN[name]()
    elif run and as_it_stands and (old := _split_as_trained(run.tokenizer, run.fingerprint, *given)):
        print(f"this is the text that {args.tokenizer_from} was trained on, and it is split as it was then")
        splits = old
    else:
        splits = _split_input(*given, args.field, args.shuffle)
    store(name, splits, args.vocab_size, run.tokenizer if run else None, built_in=not args.input)
    if run and name == run.cfg.dataset and dataset.Dataset(name).fingerprint != run.fingerprint:
        print(f"note: this is not what {args.tokenizer_from} was trained on; for that, give the same text and flags")


if __name__ == "__main__":
    cli.run(main)
