"""From a file to its text, and from JSON text to its lists, objects and strings.

The errors here and in tables.py do not name the file, because reading.py puts its name before them.
"""

import json
import re
from pathlib import Path
from typing import Any

from system import InputError

# How UTF-16 and UTF-32 begin, with a byte-order mark or without. It only words an error: no encoding is ever guessed.
WIDE = re.compile(
    rb"(?P<utf_32>\xff\xfe\0\0|\0\0\xfe\xff)|(?P<utf_16>\xff\xfe|\xfe\xff)"
    rb"|(?P<utf_16_le>(?:[ -~\t\r\n]\0){4})|(?P<utf_16_be>(?:\0[ -~\t\r\n]){4})"
)
STARTS_AS_JSON = re.compile(rb'\s*(?:\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
# A first row of several cells, one of which is `text`. Tabs are so rare in prose that their row may follow a title.
# A line with a space after each comma is prose or code if it has four words in a row, ends in a stop or a colon, or
# stands above a line with no delimiter.
STARTS_AS_TABLE = re.compile(
    rb"(?im)(?:(?:.*\n){1,9}(?!.*\t\t\S))?"  # up to nine lines of title, unless the tabs below only align code,
    rb"(?=.*\S *\t+ *\S)"  # then a line with tabs between its cells,
    rb'(?:.*\t)? *"?text"? *(?:\t|$)'  # one of which is `text`
    rb"|(?: *\n)*(?=.*[|;,] *\S)"  # or the first line has another delimiter,
    rb"(?:(?=.*[|;,]\S)|(?!.*(?:\w \w+ \w+ \w|[.:]$|\n+[^|;,\n]+$)))"  # is not prose or code,
    rb'(?:.*[|;,])? *"?text"? *(?:[|;,]|$)'  # and has such a cell
)
_JSON_START = re.compile(r"[^\s,\ufeff]")  # of the next value; files that were joined keep their byte-order marks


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


def parse_json(text: str) -> Any:
    """The value of a JSON file, or a list of those of JSON Lines. Numbers stay as they are written, as in a table."""
    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
    values = []
    end = 0
    while start := _JSON_START.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = 1 + text.count("\n", 0, start.start())
            raise InputError(
                f"the JSON that starts on line {line} is broken ({error}); mend it, or give --raw"
            ) from error
        values.append(value)
    return values[0] if len(values) == 1 else values
