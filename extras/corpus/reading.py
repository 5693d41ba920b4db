"""From a file or folder to its documents, with an account of every byte."""

import argparse
import codecs
import io
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from extras.corpus import formats
from support import dataset
from support.cli import InputError
from support.dataset import Works

MAX_BYTES = 500_000_000
_OTHER_ENCODING = "mend it or, if the whole file is in another encoding, give that as --encoding"
_HEAD = 65_536  # the bytes that tell whether a file is binary
_PACKED = re.compile(rb"\x1f\x8b|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", re.S)
START, END = (re.compile(rf"^[ \t]*\*\*\* ?{w} OF TH\w+ PROJECT GUTENBERG.*\n?", re.M) for w in ("START", "END"))
_LONGEST_HEADER = 5000
_HEADER = re.compile(  # where it begins, before a START line
    r"(?:^|\ufeff)[* ]*(?:The )?Project Gutenberg(?:['’]s| e-?book| e-?text)"
    r"|\A.{,80}\Z",  # or the stump of one
    re.I | re.M | re.S,
)
_LAST_LINE = re.compile(r"^End of (?:the |this )?Project Gutenberg.{,200}\Z", re.I | re.M | re.S)  # before END
_LICENCE = re.compile(  # all of it, after an END line
    r"\A(?:.{,40000}?END:? FULL LICENSE[ *]*"  # its last line
    r"|.{,30000}?about\s+new\s+eBooks\.(?:.{,5000}GUTINDEX\.ALL\S*)?"  # or its last words
    r"|(?:.{,300}?Gutenberg[^\n]{,80}$)+"  # or, in another wording, as far as it keeps naming the project
    r"|.{,80}\Z)"  # or the stump of one
    r"(?:\s*\n)?",
    re.M | re.S,
)


def utf8_size(text: str) -> int:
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


def decode(raw: bytes, name: object, encoding: str = "utf-8", remedy: str = _OTHER_ENCODING) -> str:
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
        raise InputError(
            f"{name} is {kind} (line {line} has {fault}); {'give plain text' if kind == 'binary' else remedy}"
        )
    raise InputError(f"{name}, line {line}: {fault} after {before[-20:]!r} is not {encoding} text; {remedy}")


def body(text: str) -> str:
    """The text without Project Gutenberg's headers and licences. Whatever stands beside a book stays."""
    parts, kept = START.split(text), []
    for i, part in enumerate(parts, 1):
        stretches = END.split(part)
        last = stretches[-1]
        if i < len(parts) and (headers := list(_HEADER.finditer(last, max(0, len(last) - _LONGEST_HEADER)))):
            stretches[-1] = last[: headers[-1].start()]
        if len(stretches) > 1:
            stretches[0] = _LAST_LINE.sub("", stretches[0])
        kept += [stretches[0], *(_LICENCE.sub("", after_end) for after_end in stretches[1:])]
    return "".join(kept)


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class Source:
    """A file or a folder, read. A plain file is one document, and so is each row of a table or of JSON."""

    def __init__(self, path: Path, encoding: str = "utf-8", field: str | None = None, raw: bool = False) -> None:
        self.path, self.root = path, path if path.is_dir() else path.parent
        self.files: dict[str, Works] = {}  # by their names under the root
        self.fields: dict[str, list[str]] = defaultdict(list)  # the files that each was taken from
        self.bytes_read = 0
        self.gone: Counter[str] = Counter()
        self.skipped: dict[str, list[str]] = defaultdict(list)

        decode(b"", path, encoding)  # refuses an unknown encoding
        names = self._text_files(encoding) if path.is_dir() else [path.name]
        if (total := sum((self.root / name).stat().st_size for name in names)) > MAX_BYTES:
            raise InputError(f"the input is {total:,} bytes and the limit is {MAX_BYTES:,}; give a part of it")
        self.bytes_read += total
        for name in names:
            try:
                text = decode((self.root / name).read_bytes(), self.root / name, encoding)
            except InputError:
                self._blame_the_odd_file(name, names, encoding)
                raise
            self.files[name] = []
            for title, document in self._documents(name, text, field, raw):
                if document.strip():
                    self.files[name].append((title, document))
                else:
                    self.skip(title, utf8_size(document), "empty")
        if not any(self.files.values()):
            lack = f"has no text in a field {field!r}" if field else "is empty, or has too few lines of text"
            raise InputError(f"{path} {lack}; give a text file, a table or JSON, or a folder of them")

    def _text_files(self, encoding: str) -> list[str]:
        """Those under the folder, in the same order on every system."""
        paths = [path for path in self.root.rglob("*") if path.is_symlink() or not path.is_dir()]
        names = []
        for name in sorted((path.relative_to(self.root).as_posix() for path in paths), key=os.fsencode):
            path = self.root / name
            reason: str | None
            if any(part.startswith(".") for part in name.split("/")) or path.name == "desktop.ini":
                reason = "hidden"
            elif not path.is_file():
                reason = "not a file, nor a link to one"
            elif path.name in dataset.FILES and dataset.is_ours(path):
                reason = "written by prepare.py"
            else:
                with open(path, "rb") as file:
                    reason = _not_text(file.read(_HEAD), encoding)
            if reason and not reason.startswith("UTF"):
                length = path.stat().st_size if path.is_file() else 0
                self.bytes_read += length
                self.skip(name, length, reason)
            else:
                names.append(name)
        return names

    def _blame_the_odd_file(self, name: str, names: list[str], encoding: str) -> None:
        """Where another --encoding would garble the files that are right as they are, advise against it."""
        raw = (self.root / name).read_bytes()
        for other in names:
            try:
                text = decode((self.root / other).read_bytes(), other, encoding)
            except InputError:
                continue
            if _not_text(raw, encoding) or not text.isascii():
                remedy = f"this file differs from others here, such as {other}, so convert it: save it as {encoding}"
                decode(raw, self.root / name, encoding, remedy)

    def _documents(self, name: str, text: str, field: str | None, raw: bool) -> Works:
        path, alone = self.root / name, not self.path.is_dir()
        parse = None if raw or not text.strip() else formats.parser(path, text, must=alone and field is not None)
        if parse:
            taken, rows = formats.documents(list(parse(text, path, field)), path, field)
            self.fields[taken].append(name)
            self.gone["dropped as markup and other fields"] += utf8_size(text) - sum(utf8_size(row) for _, row in rows)
            return [(f"{name}, line {line}", row if row.endswith("\n") else row + "\n") for line, row in rows]
        if field is not None:
            self.skip(name, utf8_size(text), "not a table or JSON")
            return []
        self.gone["dropped as Gutenberg's header and licence"] += utf8_size(text) - utf8_size(book := body(text))
        return [(name, book)]

    def skip(self, name: str, length: int, reason: str) -> None:
        self.gone["skipped"] += length
        self.skipped[reason].append(name)

    def account(self, kept: int) -> str:
        """Where each byte went, given how many were kept."""
        parts = [f"{length:,} {fate}" for fate, length in self.gone.items() if length]
        if change := kept + self.gone.total() - self.bytes_read:
            parts.append(f"{abs(change):,} {'added' if change > 0 else 'dropped'} in line ends and encoding")
        lines = [f"read {self.bytes_read:,} bytes: " + ", ".join([*parts, f"{kept:,} kept"])]
        lines += [f"took the field {field!r} of {some(names)}" for field, names in self.fields.items() if field]
        if self.skipped:
            lines.append("skipped " + "; ".join(f"{why}: {some(names)}" for why, names in self.skipped.items()))
        return "\n".join(lines)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read --input."""
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--field", help="the column or field that holds the text (default: the only one with text)")
    how.add_argument("--raw", action="store_true", help="take tables and JSON as they stand, markup and all")
