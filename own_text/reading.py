"""From a file or folder to its works, with an account of every byte."""

import codecs
import hashlib
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import dataset
from cli import InputError
from dataset import SPLITS, Works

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


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _check_size(paths: Iterable[Path], limit: int) -> None:
    if (size := sum(path.stat().st_size for path in paths)) > limit:
        raise InputError(f"the input is {size:,} bytes and the limit is {limit:,}; give a part of it")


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


def _read_works(
    path: Path,
    encoding: str,
    val: list[str],
    test: list[str],
    field: str | None,
    limit: int,
) -> dict[str, Works]:
    """The files, or their documents, each once. All are in train but those that --val and --test name."""
    account, in_folder = _Account(), path.is_dir()
    root = path if in_folder else path.parent
    names = _text_files(root, encoding, account) if in_folder else [path.name]
    _check_size((root / name for name in names), limit)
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
