"""From parsed JSON to documents: the strings in the named fields, put together record by record.

A field is a path of keys. Lists do not appear in it, and `*` stands for every key of an object. So in
{"posts": [{"replies": {"a17": {"body": "Hi"}}}]}, the text is in the field posts.replies.*.body. A row, which is a
list of values inside a list, has the keys 0, 1 and so on. Strings that stand under no key are in the field ''.
"""

import itertools
import re
from collections import Counter
from typing import Any

_MOST_LINES = 100  # in a list of lines that is one document, such as a poem
_SPEAKERS = {"role", "from", "speaker"}
_MID_SENTENCE = re.compile(r"^[ ,.:;]| $")  # how a span of formatted text tends to begin or end


class Reader:
    """A path here is in lower case, and has a dot after each key."""

    def __init__(self, fields: list[str], counts: Counter) -> None:
        """Reading adds to `counts` the number of strings in every field that it meets, named or not."""
        self.paths = [field and f"{field}." for field in fields]
        self.lines = "\n".join(["", *self.paths])  # one search of this finds the first path that has a given start
        self.counts = counts

    def documents(self, value: Any, path: str = "", is_column: bool = False) -> list[str]:
        """The text of each record. The records are the items of the first list, or `*`, on the way to the text."""
        if isinstance(value, list) and not _is_one_record(value, path, is_column):
            return [self._text(record, path) for record in _items(value)]
        if not isinstance(value, dict):  # a single string, conversation or poem
            return [self._text(value, path)]
        children = self._children(value, path)
        lengths = [len(child) for child, field in children if field in self.paths and isinstance(child, list)]
        is_table = len(set(lengths)) < len(lengths)  # named lists of the same length are columns
        texts = (self.documents(*child, is_table) for child in children)
        columns = list(filter(any, texts))
        if len(set(map(len, columns))) == 1:  # one record, or a table that is stored column by column
            return ["\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
        return list(itertools.chain(*columns))

    def _children(self, value: dict[str, Any], path: str) -> list[tuple[Any, str]]:
        """An object's values and their paths, in the order in which the fields were named."""
        if f"\n{path}*." in self.lines:
            return [(list(value.values()), f"{path}*.")]
        children = [(child, f"{path}{key}.".casefold()) for key, child in value.items()]
        return sorted(children, key=lambda child: self.lines.find(f"\n{child[1]}"))

    def _text(self, value: Any, path: str) -> str:
        """The named strings of one record, one to a line."""
        match value:
            case str():
                self.counts[path[:-1]] += 1
                # An object in a field of strings is a span of formatted text, whose words are under "text".
                return value if path in self.paths or path.removesuffix("text.") in self.paths else ""
            case dict():
                return "\n".join(filter(None, itertools.starmap(self._text, self._children(value, path))))
            case list():
                pieces = [text for item in _items(value) if (text := self._text(item, path))]
                # Spans make up one line. They are objects with no speaker, among strings or cut in mid-sentence.
                has_spans = any(isinstance(item, dict) and _SPEAKERS.isdisjoint(item) for item in value)
                cut_count = sum(map(bool, map(_MID_SENTENCE.search, pieces)))
                is_one_line = has_spans and (str in map(type, value) or 3 * cut_count >= len(pieces))
                return ("" if is_one_line else "\n").join(pieces)
        return ""


def _items(values: list[Any]) -> list[Any]:
    """A row becomes an object, so that its values are read only if they are named."""
    return [dict(enumerate(item)) if isinstance(item, list) and str in map(type, item) else item for item in values]


def _is_one_record(items: list[Any], path: str, is_column: bool) -> bool:
    """A conversation is one, and so is a short list of lines under a key. A column, or the values under `*`, is not."""
    if all(isinstance(item, str) and "\n" not in item for item in items):
        return len(items) < _MOST_LINES and path[-2:] not in ("", "*.") and not is_column
    # A list of {"speaker": ..., "text": ...} may be unrelated speeches.
    return all(
        isinstance(item, dict) and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})
        for item in items
    )
