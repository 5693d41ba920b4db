"""From a file to its contents: plain text, or the lists, objects and strings of JSON. A table's rows become objects.

The errors here and in fields.py do not name the file, because reading.py puts its name before them.
"""

import csv
import io
import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from system import InputError

# How UTF-16 and UTF-32 begin, with a byte-order mark or without. It only words an error: no encoding is ever guessed.
WIDE = re.compile(
    rb"(?P<utf_32>\xff\xfe\0\0|\0\0\xfe\xff)|(?P<utf_16>\xff\xfe|\xfe\xff)"
    rb"|(?P<utf_16_le>(?:[ -~\t\r\n]\0){4})|(?P<utf_16_be>(?:\0[ -~\t\r\n]){4})"
)
_STARTS_AS_JSON = re.compile(rb'\s*(?:\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_JSON_START = re.compile(r"[^\s,\ufeff]")  # of the next value; files that were joined keep their byte-order marks

_UNSPLIT = "\x1f"  # the delimiter for a table of one column: a character that text does not use
_DELIMITERS = "\x1f\t|;,"  # where two fit equally well, the earlier is taken
# A column's name is blank, or has a letter and at most four words in 40 characters. It is not an email address, and
# does not end as a sentence does.
_NAME = re.compile(r"\s*|(?=.*[^\W\d_])(?!.*\w@\w)(?=.{,40}$) *\S+(?: +\S+){,3}(?<![!。])(?<![^\W\d]{4}\.) *")
_NO_HEADER = (
    "there seems to be no header; add a first line that names the columns, or give --raw to take the file as it "
    "stands. If it has a header, name a column with --field"
)

Row = list[str]
Batches = Callable[[], Iterable[Any]]


def read(path: Path, encoding: str) -> bytes:
    """The file's text as UTF-8, with LF line ends and no byte-order mark.

    It is kept as bytes, because one emoji makes a Python string take four bytes for every character.
    """
    try:
        with open(path, encoding=encoding) as file:
            content = b"".join(map(str.encode, iter(lambda: file.read(2**20), "")))
        if b"\0" not in content:
            return content.removeprefix(b"\xef\xbb\xbf")
        culprit = "\0"
        problem = "holds a NUL byte; remove every NUL, in an editor or with: tr -d '\\000' < FILE > NEW_FILE"
    except LookupError:
        raise InputError(f"unknown --encoding {encoding!r}; try one such as cp1252 or utf-16") from None
    except UnicodeError:
        culprit = "\ufffd"  # which stands for what cannot be decoded
        problem = (
            f"is not {encoding} text; save the file as UTF-8 or, if all of your files share another encoding, give "
            "it, as in --encoding=cp1252 for Windows in Western Europe and America"
        )
    content = path.read_bytes()
    if wide := WIDE.match(content):
        actual = str(wide.lastgroup).replace("_", "-")
        if actual != encoding.lower():
            raise InputError(f"it is not {encoding} text; save it as UTF-8, or give --encoding={actual}")
    before, _, _ = content.decode(encoding, "replace").partition(culprit)
    line = len(re.split(r"\r\n?|\n", before))
    raise InputError(f"line {line} {problem}")


def parse(content: bytes, name: str, asked: list[str], must: bool) -> Batches | None:
    """A function that gives the file's data in batches, or None for plain text.

    If the file `must` have fields, plain text is taken for a table. Rows take many times the room of their file, so
    a table is parsed again on each call, and never held whole.
    """

    def batches_of_rows() -> Iterator[Any]:
        rows = _table(content, asked)
        return iter(lambda: list(itertools.islice(rows, 2000)), [])

    is_table = re.search(r"(?i)\.(csv|tsv|tab)$", name)
    if re.search(r"(?i)\.(jsonl?|ndjson)$", name) or (not is_table and _STARTS_AS_JSON.match(content)):
        values = list(_json_values(content.decode()))
        return lambda: values if len(values) == 1 else [values]
    return batches_of_rows if is_table or must else None


def _json_values(text: str) -> Iterator[Any]:
    """The one value of a JSON file, or the many of JSON Lines. Numbers stay as they are written, as in a table."""
    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
    end = 0
    while start := _JSON_START.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = 1 + text.count("\n", 0, start.start())
            raise InputError(
                f"the JSON that starts on line {line} is broken ({error}); mend it, or give --raw"
            ) from error
        yield value


def _width(cells: Row) -> int:
    """The number of cells, less the empty ones with which a spreadsheet pads a row."""
    return max(i for i, cell in enumerate(cells, 1) if cell.strip())


def _are_names(cells: Row) -> bool:
    return all(map(_NAME.fullmatch, cells))


def _rows(content: bytes, delimiter: str, first_line: int = 1, **options: Any) -> Iterator[tuple[int, Row]]:
    """Each row that is not empty, from this line on, with the line that it starts on."""
    lines = map(bytes.decode, itertools.islice(io.BytesIO(content), first_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, **options)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {line} has a quote that is not closed, or not doubled; mend it, or give --raw"
        ) from error


def _regularity(rows: Iterable[Row]) -> float:
    """The share of the rows that have the commonest number of cells above one."""
    lengths = list(map(len, rows))
    return max((lengths.count(length) / len(lengths) for length in lengths if length > 1), default=0)


def _find_header(content: bytes, asked: list[str]) -> tuple[str, int]:
    """A table's delimiter, and the line of its header.

    The delimiter is the one under which nearly all rows have the same number of cells, above one. The header is the
    first row of that width, and what stands above it is a title. With no such delimiter, there is one column.
    """
    samples = {
        delimiter: dict(itertools.islice(_rows(content, delimiter, skipinitialspace=True), 200))
        for delimiter in _DELIMITERS
    }
    # --field settles it: the header is the widest row that has such a name.
    wanted = {name.strip().casefold() for name in asked}
    widths = {
        (delimiter, line): _width(cells)
        for delimiter in samples
        for line, cells in samples[delimiter].items()
        if any(cell.strip().casefold() in wanted for cell in cells)
    }
    if widths:
        return max(widths, key=widths.__getitem__)

    delimiter = max(samples, key=lambda delimiter: _regularity(samples[delimiter].values()))
    rows = samples[delimiter]
    if not rows:
        raise InputError(_NO_HEADER)
    # A spreadsheet pads a title to the full length, so a row of the table must also fill as many cells as most do.
    filled, length = (max(2, statistics.median_high(map(size, rows.values()))) for size in (_width, len))
    start = next((line for line in rows if filled <= _width(rows[line]) <= length), min(rows))
    below = [cells for line, cells in rows.items() if line > start and cells != rows[start]]
    # However short the table is, it may have a footer and a few lines of title.
    is_split = sum(len(cells) == 1 for cells in below) <= 1 + len(below) / 10 and len(rows) <= 10 + 2 * len(below)
    # A header holds names, which its columns do not repeat. It stands above `start` if most rows have stray
    # delimiters. Those are errors to be mended, and do not make it a table of one column.
    line = max((line for line in rows if line <= start and _are_names(rows[line])), default=0)
    header = rows.get(line, [])
    is_repeated = any(a == b != "" for cells in below for a, b in zip(header, cells, strict=False))
    # "Lee, Ann" and "Wu, Bo", below "name", are a list in one column.
    is_list = line > 1 and len(header) == 2 and ", ".join(header).encode() in content and all(map(_are_names, below))
    if is_split and not is_list:
        if len(header) > 1 and not is_repeated:
            return delimiter, line
        # A table with no header must not pass for one column, email addresses and all. Its rows are regular or, if
        # its text lacks quotes, they start with an id or a label where prose would start with a clause.
        if _width(rows[start]) > 1 and (_regularity(below) >= 0.9 or all(" " not in cells[0] for cells in below)):
            raise InputError(_NO_HEADER)

    rows = samples[_UNSPLIT]
    names = [line for line in rows if _are_names(rows[line]) and set(_DELIMITERS).isdisjoint(rows[line][0])]
    # A title can be told from the header only if none of the many rows below them looks like a name.
    if names and names[-1] <= min(4, len(rows) / 10):
        return _UNSPLIT, names[-1]
    if min(rows) in names:
        return _UNSPLIT, names[0]
    raise InputError(_NO_HEADER)


def _table(content: bytes, asked: list[str]) -> Iterator[dict[str, str]]:
    """The rows below the header. The title is not parsed, so it may hold any quotes."""
    csv.field_size_limit(2**31 - 1)
    if re.match(rb"sep=.\n", content):  # a hint for Excel; its line end stays, and so do the line numbers
        content = content[5:]
    delimiter, header_line = _find_header(content, asked)
    _, header = next(_rows(content, delimiter, header_line))
    options: dict[str, Any] = {"strict": True, "skipinitialspace": header[-1].startswith(" ")}
    # Unix tools write a TSV, and people write a list, with no quoting: a quotation mark is part of the text.
    if delimiter in ("\t", _UNSPLIT) and not re.search(rb'"(?:"|(?<![^\n]")[^"\t\n]*"\t)', content):
        try:
            all(_rows(content, delimiter, header_line, **options))
        except InputError:
            options = {"quoting": csv.QUOTE_NONE}
    rows = _rows(content, delimiter, header_line, **options)
    _, header = next(rows)
    names = [name.strip() or f"column {i}" for i, name in enumerate(header, 1)]
    names = [name if names.count(name) == 1 else f"{name} {i}" for i, name in enumerate(names, 1)]
    width = _width(header)
    for line, cells in rows:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"line {line} has {len(cells)} cells, and the header on line {header_line} has {width}; delete that "
                f"row or mend it, with quotes round any cell that holds a {delimiter!r} or a line end. If that is not "
                "the header, name a column with --field"
            )
        if cells != header:  # tables that were joined repeat their header
            yield dict(zip(names, cells, strict=False))
