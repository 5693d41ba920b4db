"""From a table to documents: the cells that stand in the named columns, in the rows that fit the header."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from system import InputError

_UNSPLIT = "\uffff"  # the delimiter for a table of one column: a character that text does not use
_HEAD_LINES = 200  # in which the header is looked for
# A delimiter with no space after it, except as in 1,000, or one that follows an id or an address. Prose has few.
_SPLIT_LINE = rb"(?m)(?:[\t|;,](?!(?<=\d,)\d{3}\b)\S|^(?=\S*[\d@])\S*[,;] ).*"
_QUOTED = rb'"(?:"|(?<![^\n]")[^"\t\n]*"\t)'  # a doubled quote, or quotes round a row's first cell
# The group is a quote that opens a cell and does not end it, or would take in the cells of a later row.
_STRAY = rb'(?<![^\t\n])(?:"(?:[^"\t]*|[^"\n]*)"(?![^\t\n])|("))'
_MISFITS = "rows that do not fit the header, which you must mend, with quotes round any cell that holds a delimiter"

Row = list[str]


def _rows(content: bytes, delimiter: str, first_line: int = 1, **options: Any) -> Iterator[tuple[int, Row]]:
    """Each row that is not empty, from this line on, with the line that it starts on."""
    csv.field_size_limit(10**9)
    lines = map(bytes.decode, itertools.islice(io.BytesIO(content), first_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, **options)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise InputError(
            f"line {line} has a quote that is not closed, or not doubled; mend it, or give --raw"
        ) from None


def _name(cell: str) -> str:
    return cell.strip().strip('"').casefold()


def read(content: bytes, names: list[str], skip: Callable) -> Iterator[Row]:
    """The header's names, and then each row's cells in the named columns. skip() is told of rows that do not fit.

    The header is the first row that holds the names, and what stands above it is a title. If there is no such row, the
    one that looks most like a header is given, to word an error.
    """
    head = b"".join(itertools.islice(io.BytesIO(content), _HEAD_LINES))
    # A name that stands alone may be the title of a wider table, whose rows must never pass for a single column.
    unquoted = re.sub(rb'"[^"]*"', b"x", head)
    is_wide = 3 * len(re.findall(_SPLIT_LINE, unquoted)) > unquoted.count(b"\n")
    candidates = [(1, 0, 0, "", Row(), "")]  # the last resort, for a file with no rows
    for delimiter in "\t|;," + _UNSPLIT:
        for line, cells in _rows(head, delimiter):
            filled = list(filter(None, map(_name, cells)))
            count = len(set(names) & set(filled))
            merit = len(filled) > 1 if count else sum(map(str.isidentifier, filled))
            if len(cells) > 1 or (delimiter == _UNSPLIT and not is_wide):
                candidates.append((-count, -merit, line, delimiter, filled, cells[-1]))
    *_, line, delimiter, filled, last_cell = min(candidates)
    yield filled

    # Unix tools write a TSV, and people write a list, with no quoting: a quotation mark is part of the text.
    is_bare = delimiter in ("\t", _UNSPLIT) and not re.search(_QUOTED, content) and any(re.findall(_STRAY, content))
    quote = None if is_bare else '"'
    rows = _rows(content, delimiter, line, quotechar=quote, strict=True, skipinitialspace=last_cell.startswith(" "))
    _, header = next(rows)
    columns = [i for name in names for i, cell in enumerate(header) if _name(cell) == name]
    width = max(i for i, cell in enumerate(header, 1) if cell.strip())  # a spreadsheet pads rows with empty cells
    for line, cells in rows:
        # Tables that were joined repeat their header. If it has changed, the text may now be in another column.
        if cells != header and len(set(map(_name, cells)).intersection(filled)) > 1:
            raise InputError(f"line {line} is another header; give each table a file of its own")
        if not width <= len(cells) <= len(header) or "".join(cells[width:]).strip():
            skip(_MISFITS, len(delimiter.join(cells).encode()), f" line {line}")
        elif cells != header:
            yield [cells[i] for i in columns if cells[i]]
