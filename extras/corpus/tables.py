"""From a table to documents: the cells that stand in the named columns, in the rows that fit the header."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from system import InputError

_UNSPLIT = "\uffff"  # the delimiter for a table of one column: a character that text does not use
_HEAD_LINES = 200  # in which the header is looked for
_NOTE_LINES = 10  # a longer block above an empty row is a table of its own
# A delimiter with no space after it, except as in 1,000, or one that follows an id or an address. Prose has few.
_SPLIT_LINE = rb"(?m)(?:[\t|;,](?!(?<=\d,)\d{3}\b)\S|^(?=\S*[\d@])\S*[,;] ).*"

Row = list[str]
_BROKEN = Row()  # stands for a row with a quote that is not closed, or not doubled


def _rows(content: bytes, **options: Any) -> Iterator[tuple[int, Row]]:
    """Each row, with the number of lines above it."""
    csv.field_size_limit(1_000_000_000)
    reader = csv.reader(map(bytes.decode, io.BytesIO(content)), **options)
    while True:
        line = reader.line_num
        try:
            yield line, next(reader)
        except csv.Error:
            yield line, _BROKEN
        except StopIteration:
            return


def _names(cells: Row) -> dict[str, int]:
    """A row as a header: each name, and its column, from 1. Files that were joined keep their byte-order marks."""
    return {name: i for i, cell in enumerate(cells, 1) if (name := cell.strip().strip('"\ufeff').casefold())}


def _find_header(content: bytes, fields: list[str]) -> tuple[int, str, Row]:
    """The number of lines above the header, which are a title, and its delimiter and cells.

    It is the first row that holds the fields. If there is none, the one most like a header is given, to word an error.
    """
    lines = list(itertools.islice(io.BytesIO(content), _HEAD_LINES))
    head = b"".join(lines)
    # A name that stands alone may be the title of a wider table, whose rows must never pass for a single column.
    unquoted = re.sub(rb'"[^"]*"', b"x", head)
    is_wide = 3 * len(re.findall(_SPLIT_LINE, unquoted)) > unquoted.count(b"\n")
    candidates = [((1, 0), 0, "", Row())]  # the last resort, for a file with no rows
    for delimiter in "\t|;," + _UNSPLIT:
        for line, cells in _rows(head, delimiter=delimiter):
            names = _names(cells)
            count = len(names.keys() & fields)
            merit = len(names) > 1 if count else sum(map(str.isidentifier, names))
            if names and (len(cells) > 1 or (delimiter == _UNSPLIT and not is_wide)):
                candidates.append(((-count, -merit), line, delimiter, cells))
    rank, line, delimiter, cells = min(candidates)
    # A few notes may hold the fields too. Then the last row that does is the header, if an empty row is just above it.
    last_line, last = max((row[1], row[3]) for row in candidates if row[0] == rank and row[2] == delimiter)
    if _names(last) != _names(cells) and last_line < _NOTE_LINES and not lines[last_line - 1].strip(b" \t|;,\n"):
        return last_line, delimiter, last
    return line, delimiter, cells


def read(content: bytes, fields: list[str], skip: Callable) -> Iterator[Row]:
    """The header's names, and then each row's cells in the named columns. skip() is told of rows that do not fit."""
    title_lines, delimiter, cells = _find_header(content, fields)
    header = _names(cells)
    yield list(header)

    table = content.split(b"\n", title_lines)[-1]
    rows = functools.partial(_rows, delimiter=delimiter, strict=True, skipinitialspace=cells[-1].startswith(" "))
    columns = [i for field in fields for i, cell in enumerate(cells) if field in _names([cell])]
    width = max(header.values())

    def fits(cells: Row) -> bool:
        """Empty cells past the header's last name are padding. A row that is too short may be a piece of another."""
        return len(cells) >= width and not "".join(cells[width:]).strip()

    # Unix tools and people write tables with no quoting, in which a quotation mark is part of the text. So the lines
    # that hold one are read both ways. Quoting is given up only if it is broken, and fewer rows misfit without it.
    with_quotes = re.sub(rb'(?m)^[^"\n]*$\n?', b"", table)
    quoted_misfits = [cells for _, cells in rows(with_quotes) if not fits(cells)]
    bare_misfit_count = sum(not fits(cells) for _, cells in rows(with_quotes, quotechar=None))
    bare_lead = len(quoted_misfits) - bare_misfit_count  # in rows
    is_bare = bare_lead > 0 and _BROKEN in quoted_misfits

    above = ""  # the text of the previous row
    for line, cells in rows(table, quotechar=None if is_bare else '"'):
        line += title_lines + 1
        joined = "".join(cells).strip()
        # If the lines fit as well without quoting, a cell that spans them may have taken in other rows' columns.
        if cells is _BROKEN or (bare_lead >= 0 and width > 1 and "\n" in joined):
            raise InputError(
                f"line {line} has a quote that is not doubled, or not closed on that line, so it is unclear where the "
                "row ends; mend the quote, put the cell on one line, or give --raw"
            )
        names = _names(cells)
        if joined and names != header:  # tables that were joined repeat their header, which is not read
            # Another header may put the text in another column, so a row that could be one stops the file.
            shared = names.keys() & header
            if fits(cells):
                texts = [cells[i] for i in columns if cells[i]]
                yield texts
                if shared.isdisjoint(fields):  # a header that calls the text something else
                    is_header = len(shared) > 1 and all(map(str.isidentifier, texts))
                else:  # below an empty row, what passed for the header may have been a note
                    is_header = len(shared) > 1 or not above
            else:
                remedy = "add the missing cells" if len(cells) < width else "put quotes round cells with a delimiter"
                reason = f"rows that do not fit the header's {width} cells; {remedy}, or give --raw for plain text"
                skip(reason, len(joined.encode()), f" line {line} has {len(cells)}")
                is_header = bool(shared)  # a header runs into the row above if that file had no final line end
            if is_header:
                raise InputError(
                    f"line {line} holds a column's name, and may be another header; give each table a file of its own "
                    "with no notes or empty rows, or else mend that line"
                )
        above = joined
