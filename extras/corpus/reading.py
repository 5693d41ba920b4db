"""From a file or folder to its documents, with an account of what was read and what was skipped."""

import hashlib
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Container
from pathlib import Path

from extras.corpus import fields, formats
from support import dataset
from support.cli import InputError
from support.dataset import Works

MAX_BYTES = 500_000_000
_HEAD = 65_536  # the bytes that tell whether a file is binary
_COMPRESSED = "compressed files, which must be unpacked first"
_NOT_TEXT = {  # why a file is skipped, by its suffix
    **dict.fromkeys(".gz .tgz .zip .bz2 .xz .zst .lz4 .7z .rar .tar".split(), _COMPRESSED),
    **dict.fromkeys(
        ".pdf .doc .docx .odt .rtf .epub .mobi .pptx .xls .xlsx .ods .parquet .arrow".split(),
        "files that must first be saved as plain text or CSV",
    ),
}
# A file with one of these suffixes is meant as text, so if it cannot be decoded that is an error and not a skip.
_TEXT = (".txt", ".md", *formats.TABLE_SUFFIXES, *formats.JSON_SUFFIXES)

# Project Gutenberg's wrapping. Each part is bounded, so that any other text in the same file stays.
_HEADER = re.compile(
    r"(?ms)(?:\A.{,80}?"  # the stump of a header
    r"|(?:^|\ufeff)[* ]*(?i:(?:The )?Project Gutenberg(?:['’]s| e-?book| e-?text))"  # or its first words
    r"(?:(?!^[ \t]*\*\*\* ?END"  # and what follows, unless another book ends there
    r"|(?:^|\ufeff)[* ]*(?i:(?:The )?Project Gutenberg(?:['’]s| e-?book| e-?text))).){,5000}?"  # or a header begins
    r")?^[ \t]*\*\*\* ?START OF TH\w+ PROJECT GUTENBERG[^\n]*\n?"  # up to the START line
)
_FOOTER = re.compile(
    r"(?ms)(?:^(?i:End of (?:the |this )?Project Gutenberg).{,200}?)?"  # a closing line, in older books
    r"^[ \t]*\*\*\* ?END OF TH\w+ PROJECT GUTENBERG[^\n]*\n?"  # the END line
    r"(?:(?:(?:(?!END OF TH\w+ PROJECT).){,40000}?END:? FULL LICENSE[ *]*"  # this book's licence, to its last line
    r"|(?:(?!END OF TH\w+ PROJECT).){,30000}?about\s+new\s+eBooks\.(?:.{,5000}GUTINDEX\.ALL\S*)?"  # or its last words
    r"|(?:.{,300}?Gutenberg[^\n]{,80}$)+"  # or, in another wording, as far as it keeps naming the project
    r"|.{,80}\Z)"  # or the stump of one
    r"(?:\s*\n)?)?"
)


def utf8_size(text: str) -> int:
    return len(text.encode())


def total_bytes(works: Works) -> int:
    return sum(utf8_size(text) for _, text in works)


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
        f"{path}, line {line} has a NUL or a byte that is not {encoding} text; convert that file to {encoding} or, "
        "if all of your files share another encoding, give it as --encoding, such as cp1252 or utf-16"
    )


def body(text: str) -> str:
    """The text without Project Gutenberg's headers and licences. Whatever stands beside a book stays."""
    if "PROJECT GUTENBERG" not in text:  # far quicker than the patterns
        return text
    return "".join(_FOOTER.sub("", book) for book in _HEADER.split(text))


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _why_skip(name: str, path: Path, encoding: str) -> str | None:
    """Why a file that was found in a folder is not read, if it is not."""
    suffix = path.suffix.lower()
    if "/." in f"/{name}" or path.name == "desktop.ini":
        return "hidden files"
    if not path.is_file():
        return "links to folders and special files"
    if path.name in dataset.FILES and dataset.is_ours(path):
        return "files that prepare.py wrote"
    if suffix in _NOT_TEXT or suffix in _TEXT:
        return _NOT_TEXT.get(suffix)
    with open(path, "rb") as file:
        head = file.read(_HEAD).decode(encoding, errors="replace")
    return "binary files, or UTF-16 text that must be saved as UTF-8" if "\0" in head else None


class Source:
    """A file or a folder, read. A plain file is one document, and so is each row of a table or record of JSON."""

    def __init__(self, path: Path, encoding: str, asked: list[str], raw: bool) -> None:
        """`asked` is the values of --field."""
        self.path, self.is_folder = path, path.is_dir()
        self.root = path if self.is_folder else path.parent
        self.files: dict[str, Works] = {}  # by their names under the root
        self.taken: dict[str, str] = {}  # for each table or JSON file, the flags that would choose its fields
        self.letters: Counter[fields.Field] = Counter()  # in each field, over all of the files
        self.taken_letters = 0  # in the fields that were taken
        self.unmatched = set(asked)  # the values of --field that no file has had yet
        self.skipped: dict[str, list[str]] = defaultdict(list)  # names, by the reason

        try:
            "".encode(encoding)
        except LookupError as error:
            raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from error
        for name in self._text_files(encoding):
            try:
                works = self._documents(name, _decode(self.root / name, encoding), asked, raw)
            except RecursionError:
                raise InputError(f"{self.root / name} is nested too deeply; flatten it, or give --raw") from None
            self.files[name] = [(title, text) for title, text in works if text.strip()]
            empty = [title for title, text in works if not text.strip()] if self.files[name] else [name]
            self.skipped["empty records, and files with no text"] += empty
        if self.unmatched and self.files:
            choices = fields.as_flags(fields.with_text(self.letters))
            remedy = f"the text is in {choices}" if choices else "leave out --field"
            raise InputError(f"{path} has no field named {min(self.unmatched)!r}; {remedy}")
        if not any(self.files.values()):
            problem = (
                f"{path} has no text to read; give plain text, a table or JSON with words in it, or a folder of them"
            )
            raise InputError("\n".join([problem, *self._skips()]))
        self.separator = self._end_records()

    def _text_files(self, encoding: str) -> list[str]:
        """The names of the files to read, in the same order on every system. The others are noted as skipped."""
        paths = self.root.rglob("*") if self.is_folder else [self.path]
        found = [path.relative_to(self.root).as_posix() for path in paths if path.is_symlink() or not path.is_dir()]
        names: list[str] = []
        sizes: Counter[str | None] = Counter()  # in bytes, by the reason for skipping
        for name in sorted(found, key=os.fsencode):
            path = self.root / name
            reason = _why_skip(name, path, encoding) if self.is_folder else _NOT_TEXT.get(path.suffix.lower())
            sizes[reason] += path.stat().st_size if path.is_file() else 0
            (self.skipped[reason] if reason else names).append(name)
        self.bytes_read = sizes[None]
        if self.bytes_read > MAX_BYTES:
            raise InputError(
                f"the input is {self.bytes_read:,} bytes and the limit is {MAX_BYTES:,}; give a part of it"
            )
        if names and sizes[_COMPRESSED] > self.bytes_read:  # as with shards beside a README
            compressed = some(self.skipped[_COMPRESSED])
            raise InputError(f"most of {self.path} is compressed ({compressed}); unpack those files, or move them out")
        return names

    def _documents(self, name: str, text: str, asked: list[str], raw: bool) -> Works:
        must_have_fields = bool(asked) and not self.is_folder
        data = None if raw or not text.strip() else formats.parse(text, self.root / name, asked, must_have_fields)
        if data is None:
            if (book := body(text)) != text:
                self.skipped["Project Gutenberg's header and licence"].append(name)
            return [(name, book)]
        works = []
        for number, record in enumerate(fields.documents(data, self._choose_fields(name, data, asked)), 1):
            title = f"{name}, record {number}"
            if re.search(r"[\ud800-\udfff]", record):
                raise InputError(f"{title} has a \\u escape for half of a character; mend or remove that record")
            works.append((title, re.sub(r"\r\n?", "\n", record)))
        return works

    def _choose_fields(self, name: str, data: object, asked: list[str]) -> list[fields.Field]:
        """Those that --field names or, in a file that has none of them, the one with nearly all of the words."""
        path, letters = self.root / name, fields.survey(data, asked)
        chosen = []
        for given in asked:
            if found := fields.matching(letters, given, path):
                chosen += found
                self.unmatched.discard(given)
        if not chosen and (self.is_folder or not asked):
            chosen = fields.main_field(letters, path)
        self.taken[name] = fields.as_flags(chosen)
        self.letters.update(letters)
        self.taken_letters += sum(letters[field] for field in chosen)
        return chosen

    def _end_records(self) -> str:
        """Put a separator after each row and record, and return it: a line of the fewest tabs that no document has.

        It is white space, which seen.py ignores, so it is never taken for overlap and hides none.
        """
        tabs = "\t"
        while any(f"\n{tabs}\n" in f"\n{text}\n" for works in self.files.values() for _, text in works):
            tabs += "\t"
        separator = f"\n{tabs}\n"
        for name in self.taken:
            self.files[name] = [(title, text.removesuffix("\n") + separator) for title, text in self.files[name]]
        return separator

    def drop_copies(self, held_out: Container[str] = ()) -> None:
        """Of several copies or links, keep the one in a held-out file, or else the one with the shortest name."""
        digests = set()
        by_preference = sorted(
            self.files, key=lambda name: (name not in held_out, (self.root / name).is_symlink(), len(name))
        )
        for name in by_preference:
            kept = []
            for title, text in self.files[name]:
                if (digest := hashlib.sha256(text.strip().encode()).digest()) in digests:
                    self.skipped["copies and links"].append(title)
                else:
                    digests.add(digest)
                    # In a folder, one file must not run into the next.
                    kept.append((title, text.removesuffix("\n") + "\n" if self.is_folder else text))
            self.files[name] = kept

    def account(self) -> str:
        """What was kept and skipped, and how tables and JSON were read."""
        kept_bytes = sum(map(total_bytes, self.files.values()))
        lines = [f"read {self.bytes_read:,} bytes, which give {kept_bytes:,} bytes of text"]
        if self.taken:
            choices = [f"{flags} of {name}" for name, flags in self.taken.items() if flags]
            typed = repr(self.separator)  # in quotes, with \n and \t, as a shell and --stop take it
            lines.append(f"took {some(choices)}")
            lines.append(f"each record ends with the separator {typed}; sample.py --stop {typed} stops there")
        if self.taken_letters < self.letters.total() / 2:
            choices_with_text = fields.as_flags(fields.with_text(self.letters))
            lines.append(f"note: that leaves out most of the words; all of the text is in {choices_with_text}")
        return "\n".join(lines + self._skips())

    def _skips(self) -> list[str]:
        return [f"skipped {what} ({len(names):,}): {some(names)}" for what, names in self.skipped.items() if names]


def files_to_score(paths: list[Path], encoding: str, fields: list[str], raw: bool) -> dict[str, str]:
    """The text of each file of evaluate.py's --input, by its name. It is the text that prepare.py would split."""
    texts = {}
    for path in paths:
        source = Source(path, encoding, fields, raw)
        source.drop_copies()
        print(source.account(), file=sys.stderr)  # stdout may be JSON
        for name, works in source.files.items():
            if works:
                texts[str(source.root / name)] = "".join(text for _, text in works)
    return texts
