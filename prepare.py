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

import base64
import contextlib
import hashlib
import http.client
import math
import os
import re
import ssl
import sys
import textwrap
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import system  # isort: skip (first, since it says how to install any missing package)
import certifi

import dataset
from dataset import SPLITS, Dataset, Splits, Tokenizer, Works
from system import InputError

VOCAB_SIZE = 2048  # the post's
GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
GPT4_PATTERN = (  # keeps line ends with the punctuation before them, which saves many tokens on verse
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)

# Project Gutenberg's main site blocks data centres and asks programs to use its mirrors, so an official one is first.
URLS = ["https://gutenberg.pglaf.org/cache/epub/100/pg100.txt", "https://www.gutenberg.org/cache/epub/100/pg100.txt"]
VAL_PLAYS = ["AS YOU LIKE IT", "THE TRAGEDY OF JULIUS CAESAR"]
TEST_PLAYS = ["THE TRAGEDY OF MACBETH", "TWELFTH NIGHT; OR, WHAT YOU WILL"]
_SHAKESPEARES = "shakespeare", "shakespeare_gpt4_4096"
# Of the text of each split, in the edition that the post used.
REFERENCE_SHA256 = {"train": "b2259ed2ff8cf74f", "val": "64b1a3f149bbab30", "test": "281aa0092d368e23"}
# The second group is what lies between the two marker lines. A lookahead never backtracks, so only the first START
# line is tried, and a copy with no END line is refused after one pass.
_BOOK = re.compile(
    r"(?ms)\A(?=(.*?\*\*\* ?START OF TH\w+ PROJECT GUTENBERG[^\n]*.))\1"
    r"(.*?)^[ \t]*\*\*\* ?END OF TH\w+ PROJECT GUTENBERG"
)
TINY_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
TINY_SHA256 = "86c4e6aa9db7c042"


# ---- The built-in texts ----


class DownloadError(InputError):
    status = 3  # on which run.sh turns to pydoc


def _download(variable: str, urls: list[str], is_whole: Callable[[str], object]) -> str:
    """The text, from the first of these addresses that has all of it. The environment variable replaces them."""
    copy = os.getenv(variable)
    failures = []
    for source in [copy] if copy else urls:
        try:
            if "://" in source:
                context = ssl.create_default_context()
                context.load_verify_locations(certifi.where())  # python.org's Python for macOS has no certificates
                raw = urllib.request.urlopen(source, timeout=30, context=context).read()
            else:
                raw = Path(source).read_bytes()
            text = re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig"))
            if is_whole(text):
                return text
            raise ValueError("it is cut off, or another text")
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{source} ({error})")
    raise DownloadError(
        f"could not get {' or '.join(failures)}; try again, or set {variable} to the path or URL of a copy of "
        f"{urls[0]} (to train with no download, give --dataset=pydoc)"
    )


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _hold_out(works: Works, val: list[str], test: list[str]) -> Splits:
    """Split documents by their titles."""
    where = dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
    return {split: [work for work in works if where.get(work[0], "train") == split] for split in SPLITS}


def _shakespeare() -> Splits:
    """Each title of the contents list is found again as a heading. A work takes the blank lines before it."""
    book = _BOOK.split(_download("SHAKESPEARE_SOURCE", URLS, _BOOK.search))[2]
    try:
        # Each pattern tries a run of white space only from its start, or a long run would take quadratic time.
        *_, contents, rest = re.split(r"(?s)\A(?=(.*?Contents\s+))\1(.*?)\n\n\s*", book)
        titles = re.split(r"(?<!\s)\s*?\n\s*", contents)
        texts = []
        for title in titles[1:]:
            text, end, rest = re.split(rf"(?m)(?<!\s)([^\S\n]*\n)(?=\s*{re.escape(title)} *$)", rest, maxsplit=1)
            texts.append(text + end)
        if set(VAL_PLAYS + TEST_PLAYS) - set(titles):
            raise ValueError
    except ValueError:  # the contents list, a heading or a held-out play is missing
        raise InputError(f"cannot find all of the works in this edition; use a copy of {URLS[0]}") from None
    return _hold_out(list(zip(titles, [*texts, rest], strict=True)), VAL_PLAYS, TEST_PLAYS)


def _pydoc() -> Splits:
    """The topics quote each other at length, so each paragraph is kept only where it first appears."""
    from pydoc_data.topics import topics

    seen = {""}
    works = []
    for title, text in sorted(topics.items()):
        kept = ""
        for paragraph in re.split(r"\n\s*\n", text):
            if (words := " ".join(paragraph.split())) not in seen:
                seen.add(words)
                kept += paragraph.strip("\n") + "\n\n"
        if kept:
            works.append((title, kept))
    n = len(works) // 8 * 2  # topics to hold out, evenly spaced
    picks = [works[len(works) * (i + 1) // (n + 1)][0] for i in range(n)]
    return _hold_out(works, picks[::2], picks[1::2])


def _tinyshakespeare() -> Splits:
    """nanoGPT's split, which has no test."""
    text = _download("TINYSHAKESPEARE_SOURCE", [TINY_URL], lambda text: _checksum(text) == TINY_SHA256)
    cut = int(0.9 * len(text))
    return {"train": [("input.txt", text[:cut])], "val": [("input.txt", text[cut:])], "test": []}


BUILT_IN = {  # what makes each one's splits, and its tokenizer's vocabulary size and split pattern
    "shakespeare": (_shakespeare, VOCAB_SIZE, GPT2_PATTERN),  # the post's
    "pydoc": (_pydoc, VOCAB_SIZE, GPT2_PATTERN),
    "shakespeare_gpt4_4096": (_shakespeare, 4096, GPT4_PATTERN),
    "tinyshakespeare": (_tinyshakespeare, VOCAB_SIZE, GPT4_PATTERN),
}
# These names always mean the built-in text. Many people have a tinyshakespeare.txt of their own to give as --input.
RESERVED = BUILT_IN.keys() - {"tinyshakespeare"}


# ---- Editions. Project Gutenberg keeps correcting its books, and a corrected comma does not move a score. ----


def has_the_posts_val(name: str, val_bytes: int) -> bool:
    """The part of is_the_posts_text() that a result file can answer."""
    return name in _SHAKESPEARES and math.isclose(val_bytes, 245_850, rel_tol=0.001)


def is_the_posts_text(data: Dataset) -> bool:
    """Whether scores on this dataset can be compared with the post's: its train and val sizes are within 0.1%."""
    has_the_posts_train = math.isclose(data.meta["train_bytes"], 4_952_024, rel_tol=0.001)
    return has_the_posts_train and has_the_posts_val(data.name, data.meta["val_bytes"])


def held_out_plays(data: Dataset) -> list[str]:
    """A checkpoint keeps these, since another edition stands in for its own only if it holds out the same."""
    works = data.meta["val_works"] + data.meta["test_works"]
    return [work["title"] for work in works if data.name in _SHAKESPEARES]


def note_edition(data: Dataset) -> None:
    """Say so if this is Shakespeare, but not byte for byte the text that the post used."""
    if data.name in _SHAKESPEARES:
        for split, expected in REFERENCE_SHA256.items():
            if _checksum(data.tokenizer.decode(data.tokens(split))) != expected:
                outcome = "are still" if is_the_posts_text(data) else "are not"
                return system.warn(
                    f"note: this edition of Shakespeare differs from the post's, first in {split}. Scores are "
                    f"compared with the post's if the sizes agree within 0.1%, so these {outcome} compared"
                )


# ---- Storing ----


def learn_tokenizer(pieces: Iterator[str], vocab_size: int, pattern: str) -> Tokenizer:
    """Learn BPE merges from pieces of the training text. A short text may give fewer tokens than are asked for."""
    import rustbpe  # here, so that a machine without it can still train on prepared data

    if not 256 <= vocab_size <= 65_536:
        raise InputError("--vocab_size must be from 256 (the bytes) to 65536 (tokens are stored as uint16)")
    bpe = rustbpe.Tokenizer()
    bpe.train_from_iterator(pieces, vocab_size, pattern=pattern)
    # Two merges may spell the same bytes, and then the first is kept.
    tokens = dict.fromkeys(bytes(token) for token, _ in sorted(bpe.get_mergeable_ranks(), key=lambda pair: pair[1]))
    if len(tokens) < vocab_size:
        system.say(f"note: the text fills a vocabulary of only {len(tokens)}, not {vocab_size}; using that")
    return Tokenizer({"pattern": pattern, "tokens": [base64.b64encode(token).decode() for token in tokens]})


def store(name: str, splits: Splits, tokenizer: Tokenizer) -> None:
    verb = "replaced" if dataset.exists(name) else "wrote"
    meta = dataset.write(name, splits, tokenizer)
    system.say(f"{verb} {dataset.ROOT / name}, with a vocabulary of {tokenizer.vocab_size}")
    for split, works in splits.items():
        titles = textwrap.shorten("; ".join(title for title, _ in works), 70)
        system.say(f"  {split:<5} {meta[f'{split}_bytes']:>11,} bytes {meta[f'{split}_tokens']:>11,} tokens  {titles}")


def ensure(name: str) -> None:
    """Prepare a built-in dataset that is not there yet. Several processes may do so at once, as under torchrun."""
    if name in BUILT_IN and not dataset.exists(name):
        with contextlib.redirect_stdout(sys.stderr):  # the caller's output may be JSON
            main(["--dataset", name])


def reopen(name: str, fingerprint: str, roots: list[Path], tokenizer: Tokenizer | None = None) -> Dataset:
    """A run's dataset, from the first of these data folders in which it still has this fingerprint.

    A built-in one is prepared if none of them has it. Given the run's tokenizer, any edition of Shakespeare will do,
    since all hold out the same plays. (Another version of pydoc may hold out topics that the run trained on.)
    """
    if not any(dataset.exists(name, root) for root in roots):
        ensure(name)
    try:
        return dataset.reopen(name, fingerprint, roots)
    except InputError:
        if not (tokenizer and name in _SHAKESPEARES):
            raise
    ensure(name)
    data = Dataset(name)
    data.encode_with(tokenizer)
    if data.fingerprint != fingerprint:
        system.warn(f"note: data/{name} is not the edition that this model trained on, and stands in for it")
    return data


def main(argv: list[str] | None = None) -> None:
    parser = system.parser(__doc__)
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help="256 is plain bytes (default: by the text's length)")
    if system.asks_for_extras(parser, argv):  # your own text, or a run's tokenizer
        from extras.corpus import preparing

        return preparing.main(parser, argv)
    args = parser.parse_args(argv)
    name = args.dataset or "shakespeare"
    if name not in BUILT_IN:
        raise InputError(f"give the text as --input; only {', '.join(BUILT_IN)} are built in")
    make_splits, vocab_size, pattern = BUILT_IN[name]
    splits = make_splits()
    vocab_size = args.vocab_size or vocab_size
    store(name, splits, learn_tokenizer(dataset.pieces(dataset.join(splits["train"])), vocab_size, pattern))
    note_edition(Dataset(name))


if __name__ == "__main__":
    system.as_command(main)
