"""Turn text into tokens under data/NAME/, split three ways.

    python prepare.py                                  # Shakespeare, with whole plays held out
    python prepare.py --dataset pydoc                  # Python's own manual; needs no network
    python prepare.py --dataset tinyshakespeare        # nanoGPT's text and split
    python prepare.py --input book.txt --dataset book  # 90% / 5% / 5%
    python prepare.py --input novels/ --dataset novels --val emma.txt --test persuasion.txt

SHAKESPEARE_SOURCE and TINYSHAKESPEARE_SOURCE, each a path or URL, replace the addresses of the downloads.
"""

import argparse
import codecs
import contextlib
import hashlib
import http.client
import io
import itertools
import json
import os
import re
import ssl
import sys
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import certifi
import numpy as np

import cli
import dataset
from cli import InputError
from dataset import SPLITS, Works
from tokenizer import GPT2_PATTERN, GPT4_PATTERN, MAX_VOCAB, WHOLE_WORD_PATTERN, Tokenizer

MAX_BYTES = 500_000_000
VOCAB_SIZE = 2048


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


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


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
    return hold_out_evenly(works, [], [], one_in=8)  # most topics are short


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


# Storing, and the command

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
        usual, pattern = TOKENIZERS[name] if built_in and name in TOKENIZERS else (VOCAB_SIZE, WHOLE_WORD_PATTERN)
        vocab_size = vocab_size or usual
        tokenizer = Tokenizer.learn("".join(text for _, text in splits["train"]), vocab_size, pattern)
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", type=Path, help=f"a text file, or a folder of them; up to {MAX_BYTES // 10**6} MB")
    parser.add_argument("--dataset", help="the name under data/ (default: the input's name, or shakespeare)")
    parser.add_argument("--vocab_size", type=int, help=f"256 is plain bytes (default: {VOCAB_SIZE}, or a built-in's)")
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


# The rest serves --input, and the method needs none of it. First, from a file to its text

_HEAD = 65_536  # the bytes that tell whether a file is binary
_PACKED = re.compile(rb"\x1f\x8b|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", re.S)
_JSON_LINES = re.compile(r'\s*\{ *".*\}[ \t]*$', re.M)
START, END = (re.compile(rf"^[ \t]*\*\*\* ?{w} OF TH\w+ PROJECT GUTENBERG.*\n?", re.M) for w in ("START", "END"))
_LONGEST_HEADER = 5000
_HEADER = re.compile(  # where it begins, before a START line
    r"(?:^|\ufeff)[* ]*(?:The )?Project Gutenberg(?:['’]s| e-?book| e-?text)"
    r"|\A.{,80}\Z",  # or the stump of one
    re.I | re.M | re.S,
)
_LICENCE = re.compile(  # all of it, after an END line
    r"\A(?:.{,30000}?about\s+new\s+eBooks\."  # its last words
    r"|(?:.{,300}?Gutenberg[^\n]{,80}$)+"  # or, in another wording, as far as it keeps naming the project
    r"|.{,80}\Z)"  # or the stump of one
    r"(?:\s*\n)?",
    re.M | re.S,
)


def _size(text: str) -> int:
    return len(text.encode())


def _not_text(raw: bytes, encoding: str) -> str | None:
    """What a file is, by its first bytes, if it is plainly not text."""
    if _PACKED.match(raw):
        return "compressed"
    head = raw[:_HEAD].decode(encoding, errors="replace")
    garbled = "\ufffd" in head[:-1] and re.search(r"[\x01-\x07\x0e-\x19]", head)
    if "\0" in head or garbled or raw.startswith(b"%PDF-"):
        return "UTF-16 or UTF-32" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "binary"
    return None


def decode(raw: bytes, name: object, encoding: str = "utf-8") -> str:
    """The text, with LF line ends and no BOM."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read().removeprefix("\ufeff")
        if "\0" not in text:
            return text
        before, fault = text[: text.index("\0")], "a NUL byte"
    except LookupError as error:
        raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from error
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, errors="replace")
        fault = f"the byte {error.object[error.start]:#04x}"
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} ({error}); give its true --encoding") from error
    line = 1 + len(re.findall(r"\r\n?|\n", before))
    kind = _not_text(raw, encoding)
    if kind == "compressed":
        raise InputError(f"{name} is compressed, or an archive; unpack it first, or save the document as plain text")
    if kind:
        raise InputError(f"{name} is {kind} (line {line} has {fault}); give plain text, or for UTF-16 its --encoding")
    raise InputError(
        f"{name}, line {line}: {fault} after {before[-20:]!r} is not {encoding} text; "
        "mend it or, if the whole file is in another encoding, give that as --encoding"
    )


def body(text: str) -> str:
    """The text without Project Gutenberg's headers and licences. Whatever stands beside a book stays."""
    parts, kept = START.split(text), []
    for i, part in enumerate(parts, 1):
        stretches = END.split(part)
        last = stretches[-1]
        if i < len(parts) and (headers := list(_HEADER.finditer(last, max(0, len(last) - _LONGEST_HEADER)))):
            stretches[-1] = last[: headers[-1].start()]
        kept += [stretches[0], *(_LICENCE.sub("", after_end) for after_end in stretches[1:])]
    return "".join(kept)


def _books_only(text: str) -> str:
    """What stands between the START and END lines, if the text has them."""
    return "".join(END.split(book)[0] for book in START.split(text)[1:] or [text])


def _check_size(paths: Iterable[Path]) -> None:
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise InputError(f"the input is {size:,} bytes and the limit is {MAX_BYTES:,}; give a part of it")


def read_files(paths: list[Path], encoding: str) -> list[str]:
    """One text for each path."""
    _check_size(paths)
    texts = []
    for path in paths:
        whole = decode(path.read_bytes(), path, encoding)
        if not (text := body(whole)):
            raise InputError(f"{path} is empty; give only files with text in them")
        if dropped := _size(whole) - _size(text):
            print(f"note: dropped {dropped:,} bytes of Gutenberg's header and licence from {path}", file=sys.stderr)
        texts.append(text)
    return texts


def _documents(text: str, name: str, field: str) -> Works:
    """One field of each line of JSON Lines."""
    works = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        title = f"{name}, line {number}"
        try:
            record = json.loads(line, strict=False)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{title} is not a JSON object; --field reads JSON Lines, one whole object on each line")
        if not isinstance(record.get(field), str):
            raise InputError(f"{title} has no text in {field!r}; mend it, or choose a --field from {list(record)}")
        if re.search(r"[\ud800-\udfff]", record[field]):
            raise InputError(f"{title} has a \\u escape for half of a character; mend or remove that line")
        works.append((title, record[field]))
    return works


# From a file or folder to train, val and test

_SHARE = 0.05  # of the bytes, for val and for test
_TOLERANCE = 1 / 3  # of that share, by which either may miss it so as to keep works or lines whole
_LINE = 200  # bytes; to miss by an ordinary line is always fine


class _Account:
    """Where each byte of the input went."""

    def __init__(self) -> None:
        self.read = 0
        self.gone: Counter[str] = Counter()
        self.skipped: dict[str, list[str]] = defaultdict(list)

    def skip(self, name: str, size: int, reason: str) -> None:
        self.gone["skipped"] += size
        self.skipped[reason].append(name)

    def show(self, kept: int) -> None:
        parts = [f"{size:,} {fate}" for fate, size in self.gone.items() if size]
        if change := kept + self.gone.total() - self.read:
            parts.append(f"{abs(change):,} {'added' if change > 0 else 'dropped'} in line ends and encoding")
        print(f"read {self.read:,} bytes: " + ", ".join([*parts, f"{kept:,} kept"]))
        if self.skipped:
            print("note: skipped " + "; ".join(f"{why}: {_some(names)}" for why, names in self.skipped.items()))


def _some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _listing(root: Path) -> list[str]:
    """All that is under a folder but subfolders, in the same order on every system."""
    paths = [path for path in root.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted((path.relative_to(root).as_posix() for path in paths), key=os.fsencode)


def _hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _text_files(root: Path, encoding: str, account: _Account) -> list[str]:
    decode(b"", root, encoding)  # refuses an unknown encoding
    names, data = [], Path("data").resolve()
    for name in _listing(root):
        path = root / name
        reason: str | None
        if _hidden(name):
            reason = "hidden"
        elif not path.is_file():
            reason = "not a file, nor a link to one"
        elif path.name in dataset.FILES and path.resolve().parent.parent == data:
            reason = "written by prepare.py"
        else:
            with open(path, "rb") as file:
                reason = _not_text(file.read(_HEAD), encoding)
        if reason:
            size = path.stat().st_size if path.is_file() else 0
            account.read += size
            account.skip(name, size, reason)
        else:
            names.append(name)
    return names


def _named(root: Path, names: list[str], val: list[str], test: list[str]) -> dict[str, str]:
    """The split of each file that --val and --test name. Of a file's several names, the last in `names` is used."""
    spellings = {(root / name).resolve(): name for name in names}
    where: dict[str, str] = {}
    for split, files in ("val", val), ("test", test):
        for given in files:
            name = spellings.get((root / given).resolve()) or spellings.get(Path(given).resolve())
            if not name:
                raise InputError(f"{given} is not a file of text in {root}; --val and --test name files there")
            if where.setdefault(name, split) != split:
                raise InputError(f"{given} is in both --val and --test; choose one")
    return where


def _read_works(path: Path, encoding: str, val: list[str], test: list[str], field: str | None) -> dict[str, Works]:
    """The files, or their documents, each once. All are in train but those that --val and --test name."""
    account, in_folder = _Account(), path.is_dir()
    root = path if in_folder else path.parent
    names = _text_files(root, encoding, account) if in_folder else [path.name]
    _check_size(root / name for name in names)
    originals_first = sorted(names, key=lambda name: ((root / name).is_symlink(), len(name)))
    where = _named(root, originals_first[::-1], val, test)
    seen, json_lines = set(), []
    works: dict[str, Works] = {name: [] for name in names}
    for name in sorted(originals_first, key=lambda name: name not in where):  # of two copies, the held-out one stays
        raw = (root / name).read_bytes()
        account.read += len(raw)
        whole = decode(raw, root / name, encoding)
        if field is None:
            found = [(name, body(whole))]
            account.gone["dropped as Gutenberg's header and licence"] += _size(whole) - _size(found[0][1])
            if _JSON_LINES.match(whole):
                json_lines.append(name)
        elif in_folder and not (name.endswith(".jsonl") or _JSON_LINES.match(whole)):
            found = []
            account.skip(name, _size(whole), "not JSON Lines")
        else:
            found = _documents(whole, name, field)
            account.gone["dropped as JSON"] += _size(whole) - sum(_size(text) for _, text in found)
        for title, text in found:
            if not text.strip():
                account.skip(title, _size(text), "empty")
            elif (digest := _sha256(text.strip())) in seen:
                account.skip(title, _size(text), "copies and links")
            else:
                seen.add(digest)
                joined = in_folder or field is not None
                works[name].append((title, text + "\n" if joined and not text.endswith("\n") else text))
    account.show(sum(_size(text) for name in names for _, text in works[name]))
    if json_lines:
        print(f"note: JSON Lines, read here braces and all: {_some(json_lines)}; --field text takes one field")
    splits = {s: [work for name in names if where.get(name, "train") == s for work in works[name]] for s in SPLITS}
    if not seen:
        raise InputError(f"{path} is empty, or has too few lines of text; give a text file, or a folder of them")
    for split in "train", *where.values():
        if not splits[split]:
            raise InputError(f"--val and --test leave {split} no file with text of its own; name other files")
    return splits


def _cut_at_lines(title: str, text: str) -> dict[str, Works] | None:
    """Train runs to the first line end past 90%, and val to the first past half of the rest."""
    raw = text.encode()
    newline = np.frombuffer(raw, np.uint8) == ord("\n")
    ends = np.flatnonzero(~newline[:-3] & newline[1:-2]) + 2  # of lines that are not empty, so that no part is
    if len(ends) < 2:
        return None
    i = min(int(ends.searchsorted(0.90 * len(raw))), len(ends) - 2)
    j = min(max(int(ends.searchsorted((ends[i] + len(raw)) / 2)), i + 1), len(ends) - 1)
    parts = raw[: ends[i]], raw[ends[i] : ends[j]], raw[ends[j] :]
    return {split: [(title, part.decode())] for split, part in zip(SPLITS, parts, strict=True)}


def _start_of_tail(text: str, size: int) -> int:
    """Where about the last `size` bytes begin: at a line end if one is near, else at a space, else at a letter."""
    length = len(text[-size:].encode()[-size:].decode(errors="ignore"))
    at = len(text) - length
    for boundary in r"(?<=\n)", r"(?= )", r"(?=\w)":
        if found := re.compile(boundary).search(text, at, at + int(_TOLERANCE * length)):
            return found.start()
    return at


def _take(works: Works, size: int, may_cut: bool) -> tuple[Works, Works]:
    """What is left, and about `size` bytes: random whole works if some add up to that, else the end of the largest."""
    sizes = [_size(text) for _, text in works]
    picked, total = set(), 0
    for i in np.random.RandomState(0).permutation(len(works)):  # unlike Generator, the same in every NumPy
        if total < size and total + sizes[i] <= (1 + _TOLERANCE) * size:
            picked.add(i)
            total += sizes[i]
    if total < (1 - _TOLERANCE) * size:
        i = sizes.index(max(sizes))
        if (may_cut or len(works) == 1) and sizes[i] > (1 + _TOLERANCE) * size:
            title, text = works[i]
            cut = _start_of_tail(text, size)
            return [*works[:i], (title, text[:cut]), *works[i + 1 :]], [(title, text[cut:])]
        picked = {min(range(len(works)), key=lambda i: abs(sizes[i] - size))}
    return [work for i, work in enumerate(works) if i not in picked], [works[i] for i in sorted(picked)]


def _split_input(
    path: Path, encoding: str, val: list[str], test: list[str], field: str | None = None, shuffle: bool = False
) -> dict[str, Works]:
    splits = _read_works(path, encoding, val, test, field)
    if shuffle and field is None:  # documents are held out at random as it is
        lines = [line for _, text in splits["train"] for line in text.removesuffix("\n").split("\n")]
        np.random.RandomState(0).shuffle(lines)
        splits["train"] = [(path.resolve().name, "\n".join(lines) + "\n")]
    size = int(_SHARE * sum(_size(text) for works in splits.values() for _, text in works))
    if sum(map(len, splits.values())) == 1 and (parts := _cut_at_lines(*splits["train"][0])):
        if all(abs(_size(parts[split][0][1]) - size) <= max(_TOLERANCE * size, _LINE) for split in ("val", "test")):
            return parts
    size = min(size, sum(_size(text) for _, text in splits["train"]) // 4)  # --val or --test may have left little
    may_cut = len(splits["train"]) < len(SPLITS) or (field is None and size > _LINE)
    if size == 0:
        raise InputError(f"{path} is too short, and has too few lines to split three ways; give more text")
    for split in "test", "val":
        if not splits[split]:
            splits["train"], splits[split] = _take(splits["train"], size, may_cut)
    return splits


def split_file(path: Path, encoding: str) -> dict[str, Works]:
    return _split_input(path, encoding, [], [])


def split_folder(root: Path, encoding: str, val: list[str], test: list[str]) -> dict[str, Works]:
    return _split_input(root, encoding, val, test)


def _split_as_trained(
    tokenizer: Tokenizer, fingerprint: str, path: Path, encoding: str, val: list[str], test: list[str]
) -> dict[str, Works] | None:
    """The split that version 0.1.0 made, faults and all, if that is the one with this fingerprint."""
    root = path if path.is_dir() else path.parent
    names = [name for name in _listing(root) if not _hidden(name)] if path.is_dir() else [path.name]
    names = [name for name in names if (root / name).is_file()]
    try:
        _check_size(root / name for name in names)
        works = [(name, _books_only(decode((root / name).read_bytes(), name, encoding))) for name in names]
        where = _named(root, names, val, test)
        val, test = ([name for name in where if where[name] == split] for split in ("val", "test"))
        splits = _cut_at_lines(*works[0]) if path.is_file() else hold_out_evenly(works, val, test)
    except InputError:
        return None
    return splits if splits and dataset._fingerprint_of(splits, tokenizer) == fingerprint else None


if __name__ == "__main__":
    cli.run(main)
