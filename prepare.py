"""Turn text into tokens under data/NAME/, split three ways.

    python prepare.py                                  # Shakespeare, with whole plays held out
    python prepare.py --dataset pydoc                  # Python's own manual; needs no network
    python prepare.py --dataset tinyshakespeare        # nanoGPT's text and split
    python prepare.py --input book.txt --dataset book  # 90% / 5% / 5%
    python prepare.py --input novels/ --dataset novels --val emma.txt --test persuasion.txt
    python prepare.py --input songs.csv --field lyrics # a table or JSON, with whole rows held out
    python prepare.py --input faq.json --field items.question --field items.answer

SHAKESPEARE_SOURCE and TINYSHAKESPEARE_SOURCE, each a path or URL, replace the addresses of the downloads.
"""

import contextlib
import hashlib
import http.client
import os
import re
import ssl
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import certifi

from support import cli, dataset
from support.cli import InputError
from support.dataset import SPLITS, Works
from support.tokenizer import GPT2_PATTERN, GPT4_PATTERN, MAX_VOCAB, Tokenizer

VOCAB_SIZE = 2048

Splits = dict[str, Works]  # the documents of train, val and test


# The built-in datasets

URL = "https://www.gutenberg.org/cache/epub/100/pg100.txt"
HELD_OUT = {
    "val": ["AS YOU LIKE IT", "THE TRAGEDY OF JULIUS CAESAR"],
    "test": ["THE TRAGEDY OF MACBETH", "TWELFTH NIGHT; OR, WHAT YOU WILL"],
}
REFERENCE_SHA256 = {"val": "64b1a3f149bbab30", "test": "281aa0092d368e23"}
_BOOK = re.compile(  # what lies between the two marker lines
    r"(?ms)\*\*\* ?START OF TH\w+ PROJECT GUTENBERG.*?\n(.*?)^[ \t]*\*\*\* ?END OF TH\w+ PROJECT GUTENBERG"
)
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
        text = re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig"))
        if not is_whole(text):
            raise ValueError("it is cut off, or another text")
    except (OSError, ValueError, http.client.HTTPException) as error:
        remedies = f"try again, set {variable} to the path or URL of a copy of {url}, or use --dataset=pydoc"
        raise DownloadError(f"could not get {name} from {source} ({error}); {remedies}") from error
    return text


def fetch_shakespeare() -> str:
    """The book, without Project Gutenberg's header and licence."""
    return _BOOK.findall(_download("Shakespeare", URL, _BOOK.search))[0]


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cut_into_works(book: str) -> Works:
    """Find each title of the contents list again as a heading. A work takes the blank lines before it."""
    contents, rest = re.split(r"(?s)Contents\s+(.*?)\n\n\s*", book, maxsplit=1)[1:]
    titles = re.split(r"\s*\n\s*", contents)
    texts = []
    for title in titles[1:]:
        text, rest = re.split(rf"(?m)(?=^\s*{re.escape(title)} *$)", rest, maxsplit=1)
        texts.append(text)
    return list(zip(titles, [*texts, rest], strict=True))


def hold_out(works: Works, val: list[str], test: list[str]) -> Splits:
    where = dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
    return {split: [work for work in works if where.get(work[0], "train") == split] for split in SPLITS}


def shakespeare() -> Splits:
    book = fetch_shakespeare()
    try:
        splits = hold_out(cut_into_works(book), **HELD_OUT)
    except ValueError as error:  # there is no contents list, or a title in it has no heading
        raise InputError(f"cannot find the works in this edition; use a copy of {URL}") from error
    for split, expected in REFERENCE_SHA256.items():
        if len(splits[split]) != len(HELD_OUT[split]):
            raise InputError(f"this edition lacks one of {HELD_OUT[split]}; use a copy of {URL}")
        if _checksum("".join(text for _, text in splits[split])) != expected:
            print(f"note: this edition's {split} text differs from the reference, so its scores will too")
    return splits


def pydoc() -> Splits:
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


def _tinyshakespeare() -> Splits:
    """nanoGPT's split, which has no test."""
    text = _download("tinyshakespeare", _TINY_URL, lambda text: _checksum(text) == _TINY_SHA256)
    cut = int(0.9 * len(text))
    return {"train": [("input.txt", text[:cut])], "val": [("input.txt", text[cut:])], "test": []}


BUILT_IN = {  # what makes each one's splits, and its tokenizer's vocabulary size and split pattern
    "shakespeare": (shakespeare, VOCAB_SIZE, GPT2_PATTERN),  # the post's
    "pydoc": (pydoc, VOCAB_SIZE, GPT2_PATTERN),
    "shakespeare_gpt4_4096": (shakespeare, 4096, GPT4_PATTERN),
    "tinyshakespeare": (_tinyshakespeare, VOCAB_SIZE, GPT4_PATTERN),
}
# These names always mean the built-in text. Many people have a tinyshakespeare.txt of their own to give as --input.
RESERVED = BUILT_IN.keys() - {"tinyshakespeare"}


# Storing


def store(name: str, splits: Splits, vocab_size: int, pattern: str, tokenizer: Tokenizer | None = None) -> None:
    """Write data/NAME/. Unless a tokenizer is given, one is learned from train alone."""
    if tokenizer is None:
        tokenizer = Tokenizer.learn("".join(text for _, text in splits["train"]), vocab_size, pattern)
        if tokenizer.vocab_size < vocab_size:
            print(f"note: the text fills a vocabulary of only {tokenizer.vocab_size}, not {vocab_size}; using that")
    verb = "replaced" if dataset.exists(name) else "wrote"
    meta = dataset.write(name, splits, tokenizer)
    print(f"{verb} {dataset.folder(name)}, with a vocabulary of {tokenizer.vocab_size}")
    for split, works in splits.items():
        titles = "; ".join(title for title, _ in works) if len(works) < 5 else f"{len(works)} documents"
        print(f"  {split:<5} {meta[f'{split}_bytes']:>11,} bytes {meta[f'{split}_tokens']:>11,} tokens  {titles}")


def ensure(name: str) -> None:
    """Prepare a built-in dataset that is not there yet."""
    while name in BUILT_IN and not dataset.exists(name):
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with contextlib.redirect_stdout(sys.stderr):  # the caller's output may be JSON
                main(["--dataset", name])
        else:  # under torchrun, one process on each machine prepares; if it fails, torchrun stops the others
            time.sleep(0.1)


def reopen(name: str, fingerprint: str, roots: list[Path]) -> dataset.Dataset:
    """A run's dataset. A built-in one is prepared again only if none of these data folders has it."""
    if not any(dataset.exists(name, root) for root in roots):
        ensure(name)
    return dataset.reopen(name, fingerprint, roots)


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", type=Path, help="a text, a table or JSON, or a folder of them; up to 500 MB")
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help="256 is plain bytes (default: by the text's length)")
    parser.add_argument("--tokenizer_from", metavar="RUN", help="use this run's tokenizer, so as to fine-tune it")
    cli.add_reading_flags(parser)
    parser.add_argument("--shuffle", action="store_true", help="the input is a list: hold out random lines")
    parser.add_argument("--val", nargs="+", default=[], metavar="FILE", help="files or subfolders for val")
    parser.add_argument("--test", nargs="+", default=[], metavar="FILE", help="files or subfolders for test")
    args = parser.parse_args(argv)

    name = args.dataset or (args.input.resolve().stem if args.input else "shakespeare")
    if args.vocab_size is not None and not 256 <= args.vocab_size <= MAX_VOCAB:
        raise InputError(f"--vocab_size must be from 256 (the bytes) to {MAX_VOCAB} (tokens are stored as uint16)")
    if not args.input and (name not in BUILT_IN or args.field or args.shuffle or args.val or args.test):
        raise InputError(
            f"give the text as --input; only {', '.join(BUILT_IN)} are built in, and their splits are fixed"
        )
    if args.input and name in RESERVED:
        raise InputError(f"{name} is built in, and takes no --input; give your text another name with --dataset")
    dataset.refuse_foreign(name)  # before the slow part

    splits: Splits = {}
    tokenizer = None
    if not args.input:
        make_splits, vocab_size, pattern = BUILT_IN[name]
        splits = make_splits()
    if args.input or args.tokenizer_from:
        from extras.corpus import preparing

        splits, tokenizer = preparing.choose(args, name, splits)
    if args.input:
        vocab_size, pattern = preparing.default_tokenizer(splits, VOCAB_SIZE)
    store(name, splits, args.vocab_size or vocab_size, pattern, tokenizer)


if __name__ == "__main__":
    cli.run(main)
