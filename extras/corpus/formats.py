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
# A row of several cells, one of which is `text`. It comes first or, if it cannot be prose, below a short title.
STARTS_AS_TABLE = re.compile(
    rb"(?im)(?:(?: *\n)*(?!from |import )(?=.*[\t|;,] *\S)"  # the first line, unless it imports a name `text`,
    rb"|(?:.*\n){1,9}(?=(?!.*\t\t\S).*\S *\t+ *\S"  # or a later one with tabs that do more than align code,
    rb'|[\w"]+(?:[|;,][\w"][\w" ]*)+[|;,]*$))'  # or with names and no space after a delimiter
    rb'(?:.*[\t|;,])? *"?text"? *(?:[\t|;,]|$)'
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
