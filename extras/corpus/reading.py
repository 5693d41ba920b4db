"""From a file or folder to its documents, with an account of every byte."""

import os
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from extras.corpus import formats
from support import dataset
from support.cli import InputError
from support.dataset import Works

MAX_BYTES = 500_000_000
_HEAD = 65_536  # the bytes that tell whether a file is binary
_COMPRESSED = "compressed (unpack them first)"
_NOT_TEXT = {  # why a file is skipped, by its suffix
    **dict.fromkeys(".gz .tgz .zip .bz2 .xz .zst .lz4 .7z .rar .tar".split(), _COMPRESSED),
    **dict.fromkeys(".pdf .doc .docx .odt .rtf .epub .mobi .pptx".split(), "not plain text (save them as .txt)"),
    **dict.fromkeys(".xls .xlsx .ods .parquet .arrow".split(), "binary tables (save them as .csv)"),
}
# A file with one of these suffixes is meant as text, so if it cannot be decoded that is an error and not a skip.
_TEXT = (".txt", ".md", *formats.TABLE_SUFFIXES, *formats.JSON_SUFFIXES)

# Project Gutenberg's wrapping
_START, _END = (re.compile(rf"^[ \t]*\*\*\* ?{w} OF TH\w+ PROJECT GUTENBERG.*\n?", re.M) for w in ("START", "END"))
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


def _decode(path: Path, encoding: str) -> str:
    """The file's text, with LF line ends and no BOM."""
    try:
        text = path.read_text(encoding)
        if "\0" not in text:
            return text.removeprefix("\ufeff")
        before = text.partition("\0")[0]
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, errors="replace")
    except UnicodeError:  # UTF-16 without a BOM
        before = ""
    line = 1 + len(re.findall(r"\r\n?|\n", before))
    raise InputError(
        f"{path}, line {line} is not {encoding} text; convert that file to {encoding} or, if all of your files "
        "share another encoding, give it as --encoding, such as cp1252 or utf-16"
    )


def body(text: str) -> str:
    """The text without Project Gutenberg's headers and licences. Whatever stands beside a book stays."""
    parts, kept = _START.split(text), []
    for i, part in enumerate(parts, 1):
        stretches = _END.split(part)
        last = stretches[-1]
        if i < len(parts) and (headers := list(_HEADER.finditer(last, max(0, len(last) - _LONGEST_HEADER)))):
            stretches[-1] = last[: headers[-1].start()]
        if len(stretches) > 1:
            stretches[0] = _LAST_LINE.sub("", stretches[0])
        kept += [stretches[0], *(_LICENCE.sub("", after_end) for after_end in stretches[1:])]
    return "".join(kept)


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _why_skip(name: str, path: Path, encoding: str) -> str | None:
    """Why a file that was found in a folder is not read, if it is not."""
    suffix = path.suffix.lower()
    if "/." in f"/{name}" or path.name == "desktop.ini":
        return "hidden"
    if not path.is_file():
        return "links to folders, or special files"
    if path.name in dataset.FILES and dataset.is_ours(path):
        return "written by prepare.py"
    if suffix in _NOT_TEXT or suffix in _TEXT:
        return _NOT_TEXT.get(suffix)
    with open(path, "rb") as file:
        head = file.read(_HEAD).decode(encoding, errors="replace")
    return "binary (if they are text in UTF-16, save them as UTF-8)" if "\0" in head else None


class Source:
    """A file or a folder, read. A plain file is one document, and so is each row of a table or of JSON."""

    def __init__(self, path: Path, encoding: str = "utf-8", field: str | None = None, raw: bool = False) -> None:
        self.path, self.root = path, path if path.is_dir() else path.parent
        self.files: dict[str, Works] = {}  # by their names under the root
        self.fields: dict[str, list[str]] = defaultdict(list)  # the files that each was taken from
        self.bytes_read = 0
        self.gone: Counter[str] = Counter()
        self.skipped: dict[str, list[str]] = defaultdict(list)

        try:
            "".encode(encoding)
        except LookupError as error:
            raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from error
        if not path.exists():
            raise InputError(f"there is no file or folder {path}; check the path given as --input")
        names = self._text_files(encoding)
        if (total := sum((self.root / name).stat().st_size for name in names)) > MAX_BYTES:
            raise InputError(f"the input is {total:,} bytes and the limit is {MAX_BYTES:,}; give a part of it")
        self.bytes_read += total
        for name in names:
            text = _decode(self.root / name, encoding)
            self.files[name] = []
            for title, document in self._documents(name, text, field, raw):
                if document.strip():
                    self.files[name].append((title, document))
                else:
                    self.skip(title, utf8_size(document), "empty")
        if not any(self.files.values()):
            raise InputError("\n".join([f"{path} has no text to read", *self._skips()]))

    def _text_files(self, encoding: str) -> list[str]:
        """The names of the files to read, in the same order on every system. The others are noted as skipped."""
        in_folder = self.path.is_dir()
        paths = self.root.rglob("*") if in_folder else [self.path]
        found = [path.relative_to(self.root).as_posix() for path in paths if path.is_symlink() or not path.is_dir()]
        names = []
        for name in sorted(found, key=os.fsencode):
            path = self.root / name
            reason = _why_skip(name, path, encoding) if in_folder else _NOT_TEXT.get(path.suffix.lower())
            if reason:
                length = path.stat().st_size if path.is_file() else 0
                self.bytes_read += length
                self.skip(name, length, reason)
            else:
                names.append(name)
        return names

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
        return "\n".join(lines + self._skips())

    def _skips(self) -> list[str]:
        return [f"skipped {len(names):,} as {why}: {some(names)}" for why, names in self.skipped.items()]


def files_to_score(paths: list[Path], encoding: str, fields: str | None, raw: bool) -> dict[str, str]:
    """The text of each file of evaluate.py's --input, by its name."""
    texts = {}
    for path in paths:
        source = Source(path, encoding, fields, raw)
        kept_bytes = 0
        for name, works in source.files.items():
            if text := "".join(text for _, text in works):
                texts[str(source.root / name)] = text
                kept_bytes += utf8_size(text)
        if source.gone.total():
            print(source.account(kept_bytes), file=sys.stderr)  # stdout may be JSON
    return texts
