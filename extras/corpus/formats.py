"""From a table or JSON to its documents: one field of each row."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from support.cli import InputError

MAX_NESTING = 100
TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_ROLES, _CONTENTS = ("role", "from", "speaker"), ("content", "value", "text")
_LETTER = re.compile(r"[^\W\d_]")
_LINK = re.compile(r"\s*\w+://\S*\s*")
_LABEL = re.compile(r"\s*[!-~]*\s*")  # an id or a class: one word of ASCII
_LONGEST_NAME = 100  # characters; a longer cell is no header
_HEAD_ROWS, _TITLE_ROWS = 100, 10  # that tell a table's layout, and that may stand above its header

Row = tuple[int, dict[str, Any]]  # its line, and its fields; a bare string or chat is the field ""
Parser = Callable[[str, Path, str | None], Iterator[Row]]


def parser(path: Path, text: str, must: bool) -> Parser | None:
    """What reads this file, or None for plain text. If it `must` have fields, any other file is taken for a table."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and _STARTS_AS_JSON.match(text)):
        return _json_rows
    return _table_rows if suffix in TABLE_SUFFIXES or must else None


def documents(rows: list[Row], path: Path, field: str | None) -> tuple[str, list[tuple[int, str]]]:
    """The field that holds the text, and each row's line and text."""
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    if field is None or names == [""]:
        fits = _text_fields(rows, names)
        if len(fits) != 1:
            found = f"several text fields ({', '.join(fits)}); name one with --field" if fits else "no text field"
            raise InputError(f"{path} has {found}; or give --raw, to take files as they stand, markup and all")
    elif len(fits := [field] if field in names else [name for name in names if _same(name, field)]) != 1:
        raise InputError(f"{path} has no one field named {field!r}; choose a --field from {names}")
    name, texts = fits[0], []
    for line, row in rows:
        if name not in row or (text := _as_text(row[name])) is None:
            raise InputError(f"{path}, line {line} has no text in {name!r}; mend it, or choose a --field from {names}")
        if re.search(r"[\ud800-\udfff]", text):
            raise InputError(f"{path}, line {line} has a \\u escape for half of a character; mend or remove that line")
        texts.append((line, re.sub(r"\r\n?", "\n", text)))
    return name, texts


def _same(name: str, field: str | None) -> bool:
    return field is not None and name.strip().casefold() == field.strip().casefold()


def _text_fields(rows: list[Row], names: list[str]) -> list[str]:
    """The fields with more than numbers and single words in them or, failing that, those with words."""
    worded, prose = set[str](), set[str]()
    for _, row in rows:
        for name in row.keys() - prose:
            if (text := _as_text(row[name])) and _LETTER.search(text) and not _LINK.fullmatch(text):
                worded.add(name)
                if not _LABEL.fullmatch(text.replace("\n", "") if isinstance(row[name], list) else text):
                    prose.add(name)
    return [name for name in names if name in (prose or worded)]


def _as_text(value: Any) -> str | None:
    """A string, or the items of a list, one to a line. A chat's turn is written after its role."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        lines = [_as_text(item) for item in value]
        return None if None in lines else "\n".join(filter(None, lines))
    if isinstance(value, dict):
        role, content = (next((value[key] for key in keys if key in value), None) for keys in (_ROLES, _CONTENTS))
        if isinstance(role, str):
            text = _as_text(content)
            return text and f"{role}: {text}"
        if "type" in value:  # a part of a turn, which may be a picture
            return _as_text(value.get("text"))
    return None


# JSON


def _json_rows(text: str, path: Path, field: str | None) -> Iterator[Row]:
    """JSON Lines, or an array, or an object that wraps one."""
    values = list(_values(text, path, 0, len(text)))
    if len(values) == 1:
        line, only = values[0]
        if isinstance(only, list) and (field or not _is_chat(only)):
            del values, only  # parsed again, for each item's line
            values = list(_values(text, path, text.index("[") + 1, text.rindex("]")))
        elif isinstance(only, dict) and not any(_same(name, field) for name in only):
            lists = [v for v in only.values() if isinstance(v, list) and v and _as_text(v) is None]
            values = [(line, item) for item in lists[0]] if len(lists) == 1 else values
    for line, value in values:
        yield line, value if isinstance(value, dict) else {"": value}


def _is_chat(items: list[Any]) -> bool:
    return all(isinstance(item, dict) and item.keys() >= {"role", "content"} for item in items)


def _values(text: str, path: Path, at: int, end: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value between two places, with the line that it starts on."""
    decoder, gap, line, counted = json.JSONDecoder(strict=False, parse_int=float), re.compile(r"[\s,\ufeff]*"), 1, 0
    while (at := gap.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            _check_nesting([value], MAX_NESTING)
        except RecursionError:
            raise InputError(f"{path}, line {line} nests past the limit of {MAX_NESTING} levels; flatten it") from None
        except json.JSONDecodeError as error:
            spans_lines = re.compile(r"[\[{]\s*\n|\[\s*[{\"]").match(text, at) and counted == gap.match(text).end()  # type: ignore[union-attr]
            where = f"{path}, line {error.lineno if spans_lines else line}"
            raise InputError(f"{where} is not whole JSON ({error.msg}); mend it, or give --raw") from error
        yield line, value


def _check_nesting(items: Any, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    for item in items:
        if isinstance(item, dict | list):
            _check_nesting(item.values() if isinstance(item, dict) else item, levels - 1)


# Tables


def _table_rows(text: str, path: Path, field: str | None) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    delimiter, header_line, header = _layout(text, path, field)
    options: dict[str, Any] = {"strict": True, "skipinitialspace": any(name[:1] == " " for name in header[1:])}
    try:
        rows = list(_cells(text, path, delimiter, **options))
    except InputError:
        if delimiter != "\t" or re.search(r'""|^"[^"\t\n]*"\t', text, re.M):
            raise
        rows = list(_cells(text, path, delimiter, quoting=csv.QUOTE_NONE))  # as Unix tools write a TSV
    names = [name.strip() or f"column {i}" for i, name in enumerate(header, 1)]
    names = [name if names.count(name) == 1 else f"{name} {i}" for i, name in enumerate(names, 1)]
    for line, cells in rows:
        if line > header_line and cells != header:
            if not _fits(cells, header):
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells, and the header on line {header_line} has "
                    f"{len(header)}; mend that row, with quotes round any cell that holds a {delimiter!r} or a line end"
                )
            yield line, dict(zip(names, cells, strict=False))


def _cells(text: str, path: Path, delimiter: str, **options: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    reader, line = csv.reader((m[0] for m in re.finditer(r".*\n|.+", text)), delimiter=delimiter, **options), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} has a quote that is not closed, or not doubled ({error})") from error


def _fits(cells: list[str], header: list[str]) -> bool:
    """Whether a row reaches the header's last name, and has nothing beyond it."""
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _layout(text: str, path: Path, field: str | None) -> tuple[str, int, list[str]]:
    """The separator, and the header's line and names: the first and widest row of names that most rows below fit."""
    found = []
    for delimiter in ",;\t":
        rows = list(itertools.islice(_cells(text, path, delimiter), _HEAD_ROWS))
        for i, (line, names) in enumerate(rows[:_TITLE_ROWS]):
            below = [_fits(cells, names) for _, cells in rows[i + 1 :]]
            fit, width = sum(below) / max(1, len(below)), sum(bool(name.strip()) for name in names[1:])
            named = any(_same(name, field) for name in names)
            wordy = all(_LETTER.search(name) and "\n" not in name for name in names if name.strip())
            unsplit = width == 0 and re.search(r"[,;\t]|^sep=", names[0])
            if named or (wordy and max(map(len, names)) <= _LONGEST_NAME and fit >= 0.5 and not unsplit):
                found.append(((named, width and fit >= 0.5, width, -i, fit), delimiter, line, names))
    if not found:
        raise InputError(f"{path} has no header above its rows; add one, or give --raw to take it as it stands")
    return max(found)[1:]
