"""Parsing: JSON into lists, objects and strings, and a table into a list of objects, one for each row."""

import csv
import itertools
import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.cli import InputError

TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_JSON_START = re.compile(r"[^\s,\ufeff]")  # of the next value; files that were joined keep their BOMs

_UNSPLIT = "\x1f"  # the delimiter for a table of one column: a character that text does not use
_HEAD_ROWS, _TITLE_ROWS = 100, 10  # that tell a table's layout, and that may stand above its header
# A column's name is blank, or has a letter and at most four words in 40 characters, and does not end as a sentence.
_NAME = re.compile(r"\s*|(?=.*[^\W\d_])(?=.{,40}$) *\S+(?: +\S+){,3}(?<![!。])(?<![^\W\d]{4}\.) *")


def parse(text: str, path: Path, asked: list[str], must: bool) -> Any:
    """The file's data, or None for plain text. If it `must` have fields, any other file is taken for a table."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and _STARTS_AS_JSON.match(text)):
        values = list(_json_values(text, path))
        return values[0] if len(values) == 1 else values
    return list(_table_rows(text, path, asked)) if suffix in TABLE_SUFFIXES or must else None


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """The one value of a JSON file, or the many of JSON Lines. Numbers stay as they are written, as in a table."""
    decoder, at = json.JSONDecoder(strict=False, parse_int=str, parse_float=str), 0
    while start := _JSON_START.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = 1 + text.count("\n", 0, start.start())
            raise InputError(
                f"{path}: the JSON that starts on line {line} is broken ({error}); mend it, or give --raw"
            ) from error
        yield value


def _table_rows(text: str, path: Path, asked: list[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(2**31 - 1)
    text = re.sub(r"\Asep=.\n", "\n", text)  # a hint for Excel; the blank line keeps the line numbers
    delimiter, header_line, header = _layout(text, path, asked)
    space_follows_delimiter = any(name.startswith(" ") for name in header[1:])
    try:
        rows = list(_cells(text, path, delimiter, strict=True, skipinitialspace=space_follows_delimiter))
    except InputError:
        # Unix tools write a TSV, and people write a list, with no quoting: a quotation mark is part of the text.
        if delimiter not in ("\t", _UNSPLIT) or re.search(r'""|^"[^"\t\n]*"\t', text, re.M):
            raise
        rows = list(_cells(text, path, delimiter, quoting=csv.QUOTE_NONE))
    names = [name.strip() or f"column {i}" for i, name in enumerate(header, 1)]
    names = [name if names.count(name) == 1 else f"{name} {i}" for i, name in enumerate(names, 1)]
    width = _width(header)
    for line, cells in rows:
        if line > header_line and cells != header:  # tables that were joined repeat their header
            if not _width(cells) <= width <= len(cells):
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells, and the header on line {header_line} has "
                    f"{len(header)}; mend that row, with quotes round any cell that holds a {delimiter!r} or a line end"
                )
            yield dict(zip(names, cells, strict=False))


def _cells(text: str, path: Path, delimiter: str, **options: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=delimiter, **options), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a quote that is not closed, or not doubled ({error}); mend it, or give --raw"
        ) from error


def _width(cells: list[str]) -> int:
    """The number of cells, less any empty ones at the end."""
    return max(i for i, cell in enumerate(cells, 1) if cell.strip())


def _layout(text: str, path: Path, asked: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's line and names.

    For each delimiter, the header is a row that --field names, or else the first row that is as wide as most, since
    a title is narrower. That row must look like a header: it holds names, which their columns do not repeat.
    """
    wanted = {name.strip().casefold() for name in asked}
    # A first line heads a single column, and is no title, if it is one word with a row straight below it, or if that
    # row has a space after its comma, as prose does.
    starts_as_list = bool(re.match(r'\s*"?\w+"?\n.|.+\n.*[,;] ', text))
    layouts = []
    for delimiter in f"{_UNSPLIT},;\t|":
        head = list(itertools.islice(_cells(text, path, delimiter), _HEAD_ROWS))
        usual_width = statistics.median_high([_width(cells) for _, cells in head] or [0])
        is_unsplit = delimiter == _UNSPLIT
        wide_rows = [(line, cells) for line, cells in head[:_TITLE_ROWS] if _width(cells) >= usual_width]
        for i, (line, cells) in enumerate(wide_rows):
            is_named = any(cell.strip().casefold() in wanted for cell in cells)
            has_names = all(map(_NAME.fullmatch, cells))
            is_repeated = any(set(cells) & set(other) - {""} for _, other in head if other != cells)
            splits_right = not re.search("[,;\t|]", cells[0]) if is_unsplit else len(cells) > 1
            if is_named or (i == 0 and has_names and splits_right and not is_repeated):
                rank = is_named, is_unsplit and starts_as_list, _width(cells)
                layouts.append((rank, delimiter, line, cells))
    if not layouts:
        first_line = text.lstrip()[:80].partition("\n")[0]
        raise InputError(
            f"{path} seems to have no header, since it starts {first_line!r}; add a first line that names the "
            "columns, or give --raw to take the file as it stands. If it has a header, name a column with --field"
        )
    return max(layouts, key=lambda layout: layout[0])[1:]  # the first of any that tie
