"""From a file or folder to its documents, with an account of what was read and what was skipped."""

import argparse
import itertools
import re
import shlex
from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import numpy as np

import dataset
from dataset import Works
from extras.corpus import fields, formats, tables
from system import InputError, warn

MAX_BYTES = 500_000_000
MOST_LOST = 0.05  # of the prose, that may be left out without asking

_CLUTTER = "hidden files"
# The names of files that are not read, and what to say of them. All but clutter may well hold prose.
_SKIPPED = {
    r"/(\.(_|git|hg|svn|venv|ipynb_|obsidian|trash|\w*_cache)|~\$|desktop\.ini$)": _CLUTTER,  # of tools and systems
    r"/\..*\.(txt|text|md|markdown|rst|tex|org|html?|csv|tsv|jsonl)$": (
        "hidden text files, which you must rename without the dot"
    ),
    r"/\.": _CLUTTER,
    r"\.(t?gz|zip|bz2|xz|zst|lz4|7z|rar|tar)$": "compressed files, which you must unpack",
    r"\.(pdf|djvu|xps|docx?|od[tsp]|rtf|pages|wp[ds]|one|msg|epub|mobi|azw3?|lit|chm|pptx?|xls[xmb]?|numbers"
    r"|parquet|arrow|feather|avro|sqlite3?|pkl)$": "files that you must save as plain text or CSV",
    r"/$": "links to folders, which you must replace with copies",
}
# A file with one of these names is meant as text, so if it cannot be decoded that is an error and not a skip.
_TEXT = r"\.(txt|md|csv|tsv|tab|json|jsonl|ndjson)$"
# A binary file has control characters at its start, as an image does before any pages of text, or else a great many.
# Text has next to none, even if it has a stray NUL.
_BINARY = re.compile(
    rb"(?:[^\0-\x08\x0e-\x1a\x1c-\x1f]{,64}[\0-\x08\x0e-\x1a\x1c-\x1f]){2}"
    rb"|(?:[^\0-\x08\x0e-\x1a\x1c-\x1f]*[\0-\x08\x0e-\x1a\x1c-\x1f]){200}"
)
_ID = r"(?<![^.])(?=[^.]*\d)[^. ]*(?=\.\S)"  # a key on a path that has a digit, for which an error offers `*`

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

Numbers = np.ndarray  # of some of a Source's documents


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read --input, which prepare.py and evaluate.py share."""
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--field",
        action="append",
        default=[],
        help="the column or JSON field with the text, such as lyrics or post.body; give it again to join several "
        "(default: text)",
    )
    how.add_argument("--raw", action="store_true", help="take tables and JSON as they stand, markup and all")


def total_bytes(works: Works) -> int:
    return sum(len(text.encode()) for _, text in works)


def some(names: Iterable[str]) -> str:
    """The first few of these, each once."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if names[6:] else "")


def _why_skip(name: str, path: Path, in_folder: bool) -> str | None:
    """Why a file is not read, if it is not. One that the user gave alone may be hidden, or a pipe."""
    name = (f"/{name}" if in_folder else path.suffix).lower() + "/" * path.is_dir()
    for pattern, reason in _SKIPPED.items():
        if re.search(pattern, name):
            return reason
    if not path.is_file():
        return "missing and special files" if in_folder else None
    if path.name in dataset.FILES and dataset.is_ours(path.parent):
        return "files that prepare.py wrote"
    with open(path, "rb") as file:
        head = file.read(4096)
    return "binary files" if _BINARY.match(head) and not (re.search(_TEXT, name) or formats.WIDE.match(head)) else None


class Source:
    """A file or a folder, read. A plain file is one document, and so is each row of a table or record of JSON.

    Documents are known by their numbers. Their texts share one buffer and their titles are made on demand, since
    strings for each short row would take several times the room.
    """

    def __init__(self, path: Path, encoding: str, asked: list[str], raw: bool) -> None:
        """`asked` is the values of --field."""
        self.path = path
        self.is_folder = path.is_dir()
        self.root = path if self.is_folder else path.parent
        self.names: list[str] = []  # of each document's file
        self.records = array("i")  # each document's place in its table or JSON, or 0
        self.bounds = array("q", [1])  # in the buffer, where a line end precedes the first document
        self.buffer = bytearray(b"\n")  # UTF-8, in which the byte 0xff stands for the separator's tabs
        self.files: dict[str, Sequence[int]] = {}  # each one's documents, by its name under the root
        self.fields = [name.casefold() for name in asked or ["text"]]
        self.choices = Counter[str]()  # every field that was met, and how often
        self.skipped: dict[str, list[str]] = defaultdict(list)  # names, by the reason

        self._list_files()
        for name in self.file_bytes:
            first = len(self.names)
            try:
                self._read(name, formats.read(self.root / name, encoding), asked, raw)
            except InputError as error:
                raise InputError(f"{self.root / name}: {error}") from None
            except RecursionError:
                raise InputError(f"{name} is nested too deeply; flatten it, or give --raw") from None
            except UnicodeEncodeError:
                raise InputError(f"{self.title(-1)} has a \\u escape for half of a character; mend it") from None
            if numbers := range(first, len(self.names)):
                self.files[name] = numbers

        # The separator is a line of the fewest tabs that no document has. It is white space, which seen.py ignores,
        # so it is never taken for overlap and hides none.
        self.tabs = b"\t"
        while b"\n%b\n" % self.tabs in self.buffer:
            self.tabs += b"\t"

        missing = [field for field in self.fields if field not in self.choices]
        if missing and (asked or (self.choices and not self.files)):
            problem = (
                f"{path} has no text in a field named {missing[0]!r}; give one or more of the flags below, or --raw to "
                "take it as it stands. A table needs a header that names its columns, and quotes round any cell that "
                "holds a delimiter. Plain text takes no --field"
            )
        elif self.lost_share > MOST_LOST:
            problem = f"{self.lost_share:.0%} of {path} would be left out; do as these lines say, or move it out"
        elif not self.files:
            problem = f"{path} has no text"
        else:
            return
        commonest = dict.fromkeys(re.sub(_ID, "*", field) for field, _ in self.choices.most_common(50))
        raise InputError(
            self._with_skips(problem) + "".join(f"\nit has --field={shlex.quote(key)}" for key in commonest)
        )

    def _list_files(self) -> None:
        """Find the files to read, in the same order on every system. The others are noted as skipped."""
        paths = self.root.rglob("*") if self.is_folder else [self.path]
        self.file_bytes = Counter[str]()  # of the files to read
        lost = []  # the sizes of the files that may hold prose, but cannot be read
        for path in sorted(paths, key=Path.as_posix):
            if path.is_dir() and not path.is_symlink():
                continue
            name = path.relative_to(self.root).as_posix()
            if reason := _why_skip(name, path, self.is_folder):
                self.skipped[reason].append(name)
            else:
                self.file_bytes[name] = path.stat().st_size
            if reason != _CLUTTER and reason in _SKIPPED.values():  # it may be a link to a folder
                lost.append(sum(file.stat().st_size for file in [path, *path.rglob("*")]))
        self.total = total = self.file_bytes.total()
        if total > MAX_BYTES:
            raise InputError(f"the input is {total:,} bytes and the limit is {MAX_BYTES:,}; give a part of it")
        # How much prose such a file holds is not known, so both their size and their number count.
        self.lost_share = max(sum(lost) / (sum(lost) + total or 1), len(lost) / (len(lost) + len(self.file_bytes) or 1))

    def share(self, names: Iterable[str]) -> float:
        """These files' share of the bytes that were read."""
        return sum(self.file_bytes[name] for name in names) / self.total

    def _read(self, name: str, content: bytes, asked: list[str], raw: bool) -> None:
        """Add the named fields of a table or JSON, or else the file as plain text."""

        def skip(reason: str, size: float = 0, place: str = "") -> None:
            """`size` is the bytes that may have been prose."""
            self.skipped[reason].append(name + place)
            self.lost_share += size / max(self.total, len(content), 1)

        is_table = not raw and (re.search(r"(?i)\.(csv|tsv|tab)$", name) or formats.STARTS_AS_TABLE.match(content))
        is_json = not raw and (re.search(r"(?i)\.(jsonl?|ndjson)$", name) or formats.STARTS_AS_JSON.match(content))
        names = Counter[str]()  # of this file's fields
        texts: Iterable[str]
        if is_json:
            texts = records = fields.Reader(self.fields, names).documents(formats.parse_json(content.decode()))
        elif is_table or asked:
            rows = tables.read(content, self.fields, skip)
            names.update(next(rows))
            texts = map("\n".join, rows)
        self.choices.update(names)
        if names.keys() & self.fields:
            for record, text in enumerate(texts, 1):
                if text.strip():
                    self.add(name, text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n"), record)
                else:
                    # A record of JSON that lacks the field may have its text under another key.
                    size = len(content) / len(records) if is_json and not asked and names["text"] < len(records) else 0
                    skip("records with no text, of which --field allows any number", size)
        elif is_table or is_json:
            skip("tables and JSON without the field", len(content))
        else:
            text = content.decode()
            if re.search(r"OF TH\w+ PROJECT GUTENBERG", text):  # far quicker than the patterns
                text = "".join(_FOOTER.sub("", part) for part in _HEADER.split(text))
                skip("Project Gutenberg's header and licence")
            if text.strip():
                self.add(name, text)
            else:
                skip("empty files")

    def add(self, name: str, text: str, record: int = 0) -> int:
        """Keep a document, and return its number. A record is followed by the separator."""
        self.names.append(name)
        self.records.append(record)
        self.buffer += text.encode() + (b"\n\xff\n" if record else b"")
        self.bounds.append(len(self.buffer))
        return len(self.names) - 1

    def title(self, number: int) -> str:
        record = self.records[number]
        return self.names[number] + (f", record {record}" if record else "")

    def text(self, numbers: Iterable[int]) -> str:
        joined = bytearray()
        for number in numbers:
            joined += self.buffer[self.bounds[number] : self.bounds[number + 1]]
        return joined.replace(b"\xff", self.tabs).decode()

    def works(self, numbers: Iterable[int], by_file: bool = False) -> Works:
        """Neighbours with the same title become one."""
        groups = itertools.groupby(numbers, self.names.__getitem__ if by_file else self.title)
        return [(title, self.text(group)) for title, group in groups]

    def sizes(self, *numbers: Numbers) -> np.ndarray:
        """In bytes."""
        return np.diff(self.bounds)[np.concatenate(numbers)]

    def drop_copies(self, held_out: Container[str] = ()) -> None:
        """Of several copies or links, keep the one in a held-out file, or else the one with the shortest name."""
        by_preference = sorted(
            self.files, key=lambda name: (name not in held_out, (self.root / name).is_symlink(), len(name))
        )
        hashes = set()
        for name in by_preference:
            kept = array("i")
            for number in self.files[name]:
                text = self.text([number])
                if (digest := hash(text.strip())) in hashes:
                    self.skipped["copies and links"].append(name)
                elif self.is_folder and not text.endswith("\n"):  # one file must not run into the next
                    kept.append(self.add(name, text + "\n"))
                else:
                    kept.append(number)
                hashes.add(digest)
            self.files[name] = kept

    def account(self) -> str:
        """What was read and skipped, and how records end."""
        report = f"read {self.total:,} bytes"
        if any(self.records):
            separator = f"\n{self.tabs.decode()}\n"  # shown in quotes, as a shell and --stop take it
            report += f"\neach record ends with the separator {separator!r}; sample.py --stop {separator!r} stops there"
        return self._with_skips(report)

    def _with_skips(self, report: str) -> str:
        """Add a line for each reason, which counts the files or records that were skipped and names their files."""
        for reason, names in self.skipped.items():
            if names:
                report += f"\nskipped {reason} ({len(names):,}): {some(names)}"
        return report


def files_to_score(paths: list[Path], encoding: str, fields: list[str], raw: bool) -> dict[str, str]:
    """The text of each file of evaluate.py's --input, by its name. It is the text that prepare.py would split."""
    texts = {}
    for path in paths:
        source = Source(path, encoding, fields, raw)
        source.drop_copies()
        warn(source.account())  # standard output may be JSON
        for name, numbers in source.files.items():
            if numbers:
                texts[str(source.root / name)] = source.text(numbers)
    return texts
