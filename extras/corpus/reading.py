"""From a file or folder to its documents, with an account of what was read and what was skipped."""

import argparse
import itertools
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np

import dataset
import system
from dataset import Works
from extras.corpus import fields, formats
from system import InputError

MAX_BYTES = 500_000_000
_NUMBERED = 10_000  # records that get a title of their own; meta.json lists the later ones of a file as one document

# Why a file is skipped, by a pattern for its name; the first that matches counts. A remedy marks those that may well
# hold prose.
_SKIPPED = [
    (r"(^|/)(\.(_|git|hg|svn|venv|ipynb_|obsidian|trash|\w*_cache|staging)|~\$|desktop\.ini$)", "hidden files", ""),
    (r"(^|/)\..*\.(txt|md|csv|tsv|jsonl)$", "hidden text files", "take the dot off their names, or their folders'"),
    (r"(^|/)\.", "hidden files", ""),
    (r"\.(t?gz|zip|bz2|xz|zst|lz4|7z|rar|tar)$", "compressed files", "unpack them"),
    (
        r"\.(pdf|djvu|docx?|od[tsp]|rtf|pages|wpd|epub|mobi|azw3?|pptx?|xls[xmb]?|numbers|parquet|arrow|feather)$",
        "files in other formats",
        "save them as plain text or CSV",
    ),
]
# A file with one of these names is meant as text, so if it cannot be decoded that is an error and not a skip.
_TEXT = re.compile(r"(?i)\.(txt|md|csv|tsv|tab|json|jsonl|ndjson)$")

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


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read --input, which prepare.py and evaluate.py share."""
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--field",
        action="append",
        default=[],
        help="the column or JSON field with the text, such as lyrics or post.body; give it again to join several "
        "(default: the one with nearly all of the words)",
    )
    how.add_argument("--raw", action="store_true", help="take tables and JSON as they stand, markup and all")


def total_bytes(works: Works) -> int:
    return sum(len(text.encode()) for _, text in works)


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _why_skip(name: str, path: Path) -> tuple[str, str] | None:
    """Why a file is not read, if it is not, and how to get any prose that it may hold."""
    for pattern, reason, remedy in _SKIPPED:
        if re.search(pattern, name.lower()):
            return reason, remedy
    if path.is_dir():
        return "links to folders", "put a copy of the folder in the link's place"
    if not path.is_file() or (path.name in dataset.FILES and dataset.is_ours(path.parent)):
        return "special files, and files that prepare.py wrote", ""
    with open(path, "rb") as file:
        head = file.read(4096)
    # A tenth of random bytes are control characters. Text has next to none, even if it has a stray NUL.
    is_binary = 20 * len(re.findall(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]", head)) > len(head)
    return ("binary files", "") if is_binary and not _TEXT.search(name) and not formats.WIDE.match(head) else None


class Documents:
    """Titles and texts, by number. The texts share one buffer, since a string for each short row would triple it."""

    def __init__(self) -> None:
        self.titles: list[str] = []
        self.hashes = array("q")  # by which copies are found
        self.bounds = array("q", [0])
        self.buffer = bytearray()  # UTF-8, in which the byte 0xff stands for the separator's tabs
        self.tabs = b"\t"

    def add(self, works: Iterable[tuple[str, str]], ending: bytes = b"") -> np.ndarray:
        """Returns their numbers."""
        first = len(self.titles)
        for title, text in works:
            self.titles.append(title)
            self.hashes.append(hash(text.strip()))
            self.buffer += text.encode() + ending
            self.bounds.append(len(self.buffer))
        return np.arange(first, len(self.titles))

    def sizes(self, numbers: np.ndarray) -> np.ndarray:
        bounds = np.asarray(self.bounds)
        return bounds[numbers + 1] - bounds[numbers]

    def text(self, numbers: Iterable[int]) -> str:
        joined = bytearray()
        for number in numbers:
            joined += self.buffer[self.bounds[number] : self.bounds[number + 1]]
        return joined.replace(b"\xff", self.tabs).decode()

    def works(self, numbers: Iterable[int]) -> Works:
        """Neighbours with the same title become one."""
        return [(title, self.text(group)) for title, group in itertools.groupby(numbers, self.titles.__getitem__)]


class Source:
    """A file or a folder, read. A plain file is one document, and so is each row of a table or record of JSON."""

    def __init__(self, path: Path, encoding: str, asked: list[str], raw: bool) -> None:
        """`asked` is the values of --field."""
        self.is_folder = path.is_dir()
        self.path = path
        self.root = path if self.is_folder else path.parent
        self.documents = Documents()
        self.files: dict[str, np.ndarray] = {}  # the numbers of each one's documents, by its name under the root
        self.taken: dict[str, str] = {}  # for each table or JSON file, the flags that would choose its fields
        self.letters: Counter[fields.Field] = Counter()  # in each field, over all of the files
        self.taken_letters = 0  # in the fields that were taken
        self.unmatched = set(asked)  # the values of --field that no file has had yet
        self.skipped: dict[str, list[str]] = defaultdict(list)  # names, by the reason
        self.lost: dict[str, float] = {}  # about how many bytes of prose are left out unasked, by what to say of them

        try:
            "".encode(encoding)
        except LookupError as error:
            raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from error
        names, unreadable = self._list_files()
        self.bytes_read = sum((self.root / name).stat().st_size for name in names)
        if self.bytes_read > MAX_BYTES:
            raise InputError(f"the input is {self.bytes_read:,} bytes and the limit is {MAX_BYTES:,}; give a part")
        for name in names:
            try:
                self._read(name, formats.read(self.root / name, encoding), asked, raw)
            except InputError as error:
                raise InputError(f"{self.root / name}: {error}") from None
            except RecursionError:
                raise InputError(f"{self.root / name} is nested too deeply; flatten it, or give --raw") from None
            except UnicodeEncodeError:
                title = self.documents.titles[-1]
                raise InputError(f"{title} has a \\u escape for half of a character; mend or remove it") from None

        # Nobody knows how much prose an unreadable file holds, so it counts as an average file at the least.
        average = max(1, len(self.documents.buffer) / max(1, len(self.files)))
        for (reason, remedy), skipped in unreadable.items():
            self.skipped[reason] += skipped
            if remedy:
                size = sum(max(average, (self.root / name).stat().st_size) for name in skipped)
                self.lost[f"{len(skipped)} {reason} ({some(skipped)}): {remedy}, or move them out"] = size
        if self.would_lose_much():
            raise InputError("\n  ".join([f"over 5% of {path} would be left out:", *self.lost]))
        if self.unmatched and names:
            choices = fields.as_flags(fields.with_text(self.letters))
            remedy = f"the text is in {choices}" if choices else "leave out --field"
            raise InputError(f"{path} has no field named {min(self.unmatched)!r}; {remedy}")
        if self.letters and not self.files:
            raise InputError(
                f"{path} has no text in any column or field that was taken, only numbers, ids or categories; choose "
                f"among {fields.as_flags(list(self.letters)[:20])}, or give --raw to take it as it stands"
            )
        if not self.files:
            problem = f"{path} has no text to read; give plain text, a table or JSON with words in it, or a folder"
            raise InputError("\n".join([problem, *self._skips()]))
        # The separator is a line of the fewest tabs that no document has. It is white space, which seen.py ignores,
        # so it is never taken for overlap and hides none.
        while b"\n%b\n" % self.documents.tabs in b"\n%b\n" % self.documents.buffer:
            self.documents.tabs += b"\t"

    def would_lose_much(self, more_bytes: int = 0) -> bool:
        """Whether too much of the prose is left out unasked, if so many more bytes are."""
        lost = sum(self.lost.values())
        return lost + more_bytes > fields.MOST_LOST * (lost + len(self.documents.buffer))

    def _list_files(self) -> tuple[list[str], dict[tuple[str, str], list[str]]]:
        """The names of the files to read, in the same order on every system, and of the others, by _why_skip()."""
        paths = self.root.rglob("*") if self.is_folder else [self.path]
        found = [path.relative_to(self.root).as_posix() for path in paths if path.is_symlink() or not path.is_dir()]
        names = []
        others = defaultdict(list)
        for name in sorted(found, key=os.fsencode):
            why = _why_skip(name, self.root / name)
            # A file that was asked for by name is read even if it is hidden or seems binary.
            if why and (self.is_folder or why[0] in ("compressed files", "files in other formats")):
                others[why].append(name)
            else:
                names.append(name)
        return names, others

    def _read(self, name: str, content: bytes, asked: list[str], raw: bool) -> None:
        must_have_fields = bool(asked) and not self.is_folder
        is_plain = raw or not content.strip()
        batches = None if is_plain else formats.parse(content, Path(name).suffix.lower(), asked, must_have_fields)
        if batches is None:
            text = content.decode()
            if "PROJECT GUTENBERG" in text:  # far quicker than the patterns
                book = "".join(_FOOTER.sub("", book) for book in _HEADER.split(text))
                if book != text:
                    self.skipped["Project Gutenberg's header and licence"].append(name)
                text = book
            numbers = self.documents.add([(name, text)] if text.strip() else [])
        else:
            numbers = self._read_records(name, batches, asked)
        if len(numbers):
            self.files[name] = numbers
        else:
            self.skipped["empty files, and files with no text"].append(name)

    def _read_records(self, name: str, batches: formats.Batches, asked: list[str]) -> np.ndarray:
        """Take the fields that --field names or, in a file with none of them, the one with nearly all of the words."""
        letters: Counter[fields.Field] = Counter()
        for batch in batches():
            letters.update(fields.survey(batch, asked))
        chosen = []
        for given in asked:
            if found := fields.matching(letters, given):
                chosen += found
                self.unmatched.discard(given)
        if not chosen and (self.is_folder or not asked):
            chosen = fields.main_field(letters)
            if chosen and letters[chosen[0]] < 0.99 * letters.total():  # or else it is not worth a pass
                apart = sum((fields.survey(fields.elsewhere(batch, chosen[0]), []) for batch in batches()), Counter())
                # A field that often stands beside the text is a column even in the records that have no text.
                lost = [field for field in apart if apart[field] >= 0.8 * letters[field]]
                if lost:
                    main = fields.as_flags(chosen)
                    advice = f"add {main} {fields.as_flags(lost[:20])} to take it, or only {main} to leave it"
                    self.lost[f"the text in other fields of {name}: {advice}"] = sum(map(apart.__getitem__, lost))
        self.taken[name] = fields.as_flags(chosen)
        self.letters.update(letters)
        self.taken_letters += sum(letters[field] for field in chosen)
        records = (record for batch in batches() for record in fields.documents(batch, chosen))
        return self.documents.add(self._titled(name, records), ending=b"\n\xff\n")

    def _titled(self, name: str, records: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Those that have text, with LF line ends."""
        later = f"{name}, later records"
        for number, record in enumerate(records, 1):
            title = f"{name}, record {number}" if len(self.documents.titles) < _NUMBERED else later
            if record.strip():
                yield title, record.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
            else:
                self.skipped["records with no text"].append(title)

    def drop_copies(self, held_out: Container[str] = ()) -> None:
        """Of several copies or links, keep the one in a held-out file, or else the one with the shortest name."""
        by_preference = sorted(
            self.files, key=lambda name: (name not in held_out, (self.root / name).is_symlink(), len(name))
        )
        numbers = np.concatenate([self.files[name] for name in by_preference])
        _, firsts = np.unique(np.asarray(self.documents.hashes)[numbers], return_index=True)
        is_kept = np.zeros(len(numbers), bool)
        is_kept[numbers[firsts]] = True
        self.skipped["copies and links"] += itertools.compress(self.documents.titles, ~is_kept)
        for name, numbers in self.files.items():
            self.files[name] = numbers[is_kept[numbers]]
            if self.is_folder and name not in self.taken:  # one file must not run into the next
                for title, text in self.documents.works(self.files[name]):
                    if not text.endswith("\n"):
                        self.files[name] = self.documents.add([(title, text)], ending=b"\n")

    def size(self, names: Iterable[str]) -> int:
        """The bytes of text in these files."""
        return sum(self.documents.sizes(self.files[name]).sum() for name in names)

    def account(self) -> list[str]:
        """What was kept and skipped, and how tables and JSON were read."""
        lines = [f"read {self.bytes_read:,} bytes, which give {self.size(self.files):,} bytes of text"]
        if self.taken:
            typed = repr(f"\n{self.documents.tabs.decode()}\n")  # in quotes, as a shell and --stop take it
            lines.append("took " + some([f"{flags} of {name}" for name, flags in self.taken.items() if flags]))
            lines.append(f"each record ends with the separator {typed}; sample.py --stop {typed} stops there")
        if self.taken_letters < self.letters.total() / 2:
            choices = fields.as_flags(fields.with_text(self.letters))
            lines.append(f"note: that leaves out most of the words; all of the text is in {choices}")
        return lines + self._skips()

    def _skips(self) -> list[str]:
        return [f"skipped {what} ({len(names):,}): {some(names)}" for what, names in self.skipped.items() if names]


def files_to_score(paths: list[Path], encoding: str, fields: list[str], raw: bool) -> dict[str, str]:
    """The text of each file of evaluate.py's --input, by its name. It is the text that prepare.py would split."""
    texts = {}
    for path in paths:
        source = Source(path, encoding, fields, raw)
        source.drop_copies()
        system.warn("\n".join(source.account()))  # standard output may be JSON
        for name, numbers in source.files.items():
            if len(numbers):
                texts[str(source.root / name)] = source.documents.text(numbers)
    return texts
