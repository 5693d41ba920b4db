"""Turn text into tokens under data/NAME/, split three ways.

    python prepare.py                                  # Shakespeare, with whole plays held out
    python prepare.py --dataset pydoc                  # Python's own manual; needs no network
    python prepare.py --input book.txt --dataset book  # 90% / 5% / 5%, cut at line ends
    python prepare.py --input novels/ --dataset novels --val emma.txt --test persuasion.txt

SHAKESPEARE_SOURCE, a path or URL, replaces the Project Gutenberg address.
"""

import argparse
import contextlib
import hashlib
import http.client
import io
import itertools
import os
import re
import sys
import urllib.request
from pathlib import Path

import numpy as np

import cli
import dataset
from cli import InputError
from dataset import SPLITS, Works
from tokenizer import GPT2_PATTERN, GPT4_PATTERN, MAX_VOCAB, Tokenizer

URL = "https://www.gutenberg.org/cache/epub/100/pg100.txt"
HELD_OUT = {
    "val": ["AS YOU LIKE IT", "THE TRAGEDY OF JULIUS CAESAR"],
    "test": ["THE TRAGEDY OF MACBETH", "TWELFTH NIGHT; OR, WHAT YOU WILL"],
}
REFERENCE_SHA256 = {"val": "64b1a3f149bbab30", "test": "281aa0092d368e23"}
MAX_BYTES = 500_000_000
VOCAB_SIZE = 2048
START, END = (re.compile(rf"^[ \t]*\*\*\* ?{w} OF TH\w+ PROJECT GUTENBERG.*\n?", re.M) for w in ("START", "END"))


class DownloadError(InputError):
    status = 3  # on which run.sh turns to pydoc


def decode(raw: bytes, name: object, encoding: str = "utf-8") -> str:
    """The text, with LF line ends and no BOM."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read().removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from error
    except UnicodeError as error:
        raise InputError(
            f"{name} is binary, or text that is not {encoding}; for text, give its --encoding, such as cp1252 or utf-16"
        ) from error
    if "\0" in text:
        raise InputError(f"{name} is binary (it holds NUL bytes); give a text file, or --encoding if it is UTF-16")
    return text


def body(text: str) -> str:
    """What stands between Project Gutenberg's START and END lines, for each book, if the text has them."""
    return "".join(END.split(book)[0] for book in START.split(text)[1:] or [text])


def read_files(paths: list[Path], encoding: str) -> list[str]:
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise InputError(f"the input is {size:,} bytes and the limit is {MAX_BYTES:,}; give a part of it")
    texts = [body(decode(path.read_bytes(), path, encoding)) for path in paths]
    for path, text in zip(paths, texts, strict=True):
        if not text:
            raise InputError(f"{path} is empty; give only files with text in them")
    return texts


def fetch_shakespeare() -> str:
    source = os.environ.get("SHAKESPEARE_SOURCE") or URL
    remedies = f"try again, set SHAKESPEARE_SOURCE to the path or URL of a copy of {URL}, or use --dataset=pydoc"
    try:
        if "://" in source:
            with urllib.request.urlopen(source, timeout=30) as response:
                raw = response.read()
        else:
            raw = Path(source).read_bytes()
        text = decode(raw, "it")
        if not (START.search(text) and END.search(text)):
            raise ValueError("it is cut off, or not the book: a START or END line is missing")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(f"could not get Shakespeare from {source} ({error}); {remedies}") from error
    return body(text)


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
    if len(free) <= (not val) + (not test):
        raise InputError("too few files: train, val and test each need one; add files, or give one file as --input")
    picks = [free[len(free) * (i + 1) // (2 * n + 1)] for i in range(2 * n)]
    return hold_out(works, val or picks[::2], test or picks[1::2])


def shakespeare() -> dict[str, Works]:
    splits = hold_out(cut_into_works(fetch_shakespeare()), **HELD_OUT)
    for split, expected in REFERENCE_SHA256.items():
        if not hashlib.sha256("".join(text for _, text in splits[split]).encode()).hexdigest().startswith(expected):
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


BUILT_IN = {"shakespeare": shakespeare, "pydoc": pydoc, "shakespeare_gpt4_4096": shakespeare}
TOKENIZERS = {"shakespeare_gpt4_4096": (4096, GPT4_PATTERN)}  # any other dataset gets the post's


def split_file(path: Path, encoding: str) -> dict[str, Works]:
    raw = read_files([path], encoding)[0].encode()
    newline = np.frombuffer(raw, np.uint8) == ord("\n")
    ends = np.flatnonzero(~newline[:-3] & newline[1:-2]) + 2  # of lines that are not empty, so that no part is
    if len(ends) < 2:
        raise InputError(f"{path} has too few lines; it is split at line ends, and train, val and test each need some")
    i = min(int(ends.searchsorted(0.90 * len(raw))), len(ends) - 2)
    j = min(max(int(ends.searchsorted((ends[i] + len(raw)) / 2)), i + 1), len(ends) - 1)
    parts = raw[: ends[i]], raw[ends[i] : ends[j]], raw[ends[j] :]
    return {split: [(path.name, part.decode())] for split, part in zip(SPLITS, parts, strict=True)}


def split_folder(root: Path, encoding: str, val: list[str], test: list[str]) -> dict[str, Works]:
    found = sorted((path.relative_to(root) for path in root.rglob("*") if path.is_file()), key=os.fsencode)
    names = [path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)]
    spellings = {(root / name).resolve(): name for name in names}

    def named(given: str) -> str:
        for path in root / given, Path(given):
            if path.resolve() in spellings:
                return spellings[path.resolve()]
        raise InputError(f"{given} is not a file in {root}; --val and --test name files there")

    val, test = [named(given) for given in val], [named(given) for given in test]
    if both := set(val) & set(test):
        raise InputError(f"{both.pop()} is in both --val and --test; choose one")
    texts = read_files([root / name for name in names], encoding)
    return hold_out_evenly(list(zip(names, texts, strict=True)), val, test)


def store(
    name: str, splits: dict[str, Works], vocab_size: int | None = None, tokenizer: Tokenizer | None = None
) -> None:
    if tokenizer is None:
        usual, pattern = TOKENIZERS.get(name, (VOCAB_SIZE, GPT2_PATTERN))
        vocab_size = vocab_size or usual
        tokenizer = Tokenizer.learn("".join(text for _, text in splits["train"]), vocab_size, pattern)
        if tokenizer.vocab_size < vocab_size:
            print(f"note: the text fills a vocabulary of only {tokenizer.vocab_size}, not {vocab_size}; using that")
    meta = dataset.write(name, splits, tokenizer)
    print(f"wrote {dataset.folder(name)}, with a vocabulary of {tokenizer.vocab_size}")
    for split, works in splits.items():
        titles = "; ".join(title for title, _ in works) if len(works) < 5 else f"{len(works)} works"
        print(f"  {split:<5} {meta[f'{split}_bytes']:>11,} bytes {meta[f'{split}_tokens']:>11,} tokens  {titles}")


def ensure(name: str) -> None:
    """Prepare a built-in dataset that is not there yet."""
    if name in BUILT_IN and not dataset.exists(name):
        with contextlib.redirect_stdout(sys.stderr):  # the caller's output may be JSON
            store(name, BUILT_IN[name]())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", type=Path, help=f"a text file, or a folder of them; up to {MAX_BYTES // 10**6} MB")
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help=f"256 is plain bytes (default: {VOCAB_SIZE}, or a built-in's)")
    parser.add_argument("--tokenizer_from", metavar="RUN", help="use this run's tokenizer, so as to fine-tune it")
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    for split in "val", "test":
        parser.add_argument(f"--{split}", nargs="+", default=[], metavar="FILE", help=f"the folder's files for {split}")
    args = parser.parse_args(argv)

    name = args.dataset or (args.input.resolve().stem if args.input else "shakespeare")
    dataset.folder(name)  # refuses a bad name before any work
    if args.vocab_size is not None and not 256 <= args.vocab_size <= MAX_VOCAB:
        raise InputError(f"--vocab_size must be from 256 (the bytes) to {MAX_VOCAB} (tokens are stored as uint16)")
    if (name in BUILT_IN) == bool(args.input):
        raise InputError(f"{', '.join(BUILT_IN)} are built in; any other --dataset, and only those, takes --input")
    tokenizer = None
    if args.tokenizer_from:
        import checkpoint  # here, because it brings torch with it

        tokenizer = checkpoint.load_run(args.tokenizer_from).tokenizer

    if args.input and args.input.is_dir():
        splits = split_folder(args.input, args.encoding, args.val, args.test)
    elif args.val or args.test:
        raise InputError("--val and --test name files in a folder; give that folder as --input")
    elif args.input:
        splits = split_file(args.input, args.encoding)
    else:
        splits = BUILT_IN[name]()
    store(name, splits, args.vocab_size, tokenizer)


if __name__ == "__main__":
    cli.run(main)
