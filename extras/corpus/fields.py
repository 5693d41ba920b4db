"""From the rows of a table, or parsed JSON, to documents: which fields hold the text, and how it is put together.

A field is a path of keys. Lists do not appear in it, and `*` stands for every key of an object that is keyed by ids.
So in {"posts": [{"replies": {"a17": {"body": "Hi"}}}]}, the text is in the field posts.replies.*.body.
"""

import fnmatch
import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from system import InputError

MOST_LOST = 0.05  # of the prose, that may be left out without asking
_NEARLY_ALL = 0.8  # a field with this share of the words is taken without asking
_MANY_KEYS = 20  # in one object; more than this, if they seldom recur, are ids
_MOST_LINES = 100  # in a list of lines that is one document, such as a poem
_ROLES, _CONTENTS = ("role", "from", "speaker"), {"content", "value", "text"}  # the keys of a chat's turn
_LABEL = re.compile(r"\s*[!-~]*\s*")  # one word of ASCII: a class, a name, an id or a link
_WORD = re.compile(r"\s*[A-Za-z][A-Za-z'.,;!?-]*\s*")  # a label that is no id, date or address
_MID_SENTENCE = re.compile(r"^[ ,.:;]| $")  # how a span of formatted text tends to begin or end

Field = tuple[str, ...]
Fields = list[Field]
Letters = Counter[Field]  # how many each field holds, in the file's order


def as_flags(fields: Fields) -> str:
    """What to type in a shell to choose these fields."""
    return " ".join(f"--field={shlex.quote('.'.join(field))}" for field in fields)


# ---- Finding the fields ----


def survey(batches: Iterable[Any], asked: list[str]) -> tuple[Letters, set[Field]]:
    """The letters of each field that holds strings, and which of those fields are columns.

    A column holds one string in nearly every record, and most are not empty. A field that is mostly empty may hold
    the text of just those records that have none in the main field.
    """
    named_keys = set(".".join(asked).split("."))
    letters = Letters()
    columns = set()

    def visit(values: list[Any], field: Field) -> None:
        """`values` is all that a batch has at this field."""
        items = list(values)
        children = defaultdict(list)
        for item in items:
            if isinstance(item, list):
                items += item  # a list adds no key to the path, so this loop goes on to its items
            elif isinstance(item, dict):
                for key, child in item.items():
                    children[key].append(child)
        kinds = Counter(map(type, items))
        if kinds[str]:
            letters[field] += _count_letters([_text(value, [()]) for value in values])
            children.pop("text", None)  # an object among strings is a formatted span, which was just counted
        everything = list(itertools.chain(*children.values()))
        if named_keys.isdisjoint(children) and _are_ids(list(children), everything):
            return visit(everything, (*field, "*"))
        for key, child_values in children.items():
            string_count = Counter(map(type, child_values))[str]
            if string_count >= 0.9 * kinds[dict] and string_count > max(1, 2 * child_values.count("")):
                columns.add((*field, key))
            visit(child_values, (*field, key))

    for batch in batches:
        visit([batch], ())
    return letters, columns


def _are_ids(keys: list[str], values: list[Any]) -> bool:
    """Whether keys are ids and not names: they are numbers, or many that seldom recur, or hold objects of one shape."""
    if "".join(keys).isdigit() or len(keys) > max(_MANY_KEYS, len(values) / 2):
        return len({type(value) for value in values if value}) == 1
    return len(keys) > 2 and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)


def _count_letters(texts: list[str]) -> int:
    """Letters and not words, since some scripts have no spaces.

    A label is seldom the text, unless there is nothing else. So it counts once, at a quarter, and an id not at all.
    Nor do categories count, which are a few short values that keep recurring, such as the names of cities.
    """
    distinct = set(texts) - {""}
    if len(distinct) < min(100, len(texts) / 4) and max(map(len, distinct), default=0) < 20:
        return 0
    prose = "".join(itertools.filterfalse(_LABEL.fullmatch, texts))
    labels = "".join(filter(_WORD.fullmatch, distinct))
    return sum(map(str.isalpha, prose)) + (len(labels) + 3) // 4


# ---- Choosing among them ----


def matching(letters: Letters, columns: set[Field], asked: str) -> Fields:
    """The fields that one --field means. It may give just a part of a path, and in any case of letters."""
    pattern = asked.strip().casefold()
    whole = []
    partial = Letters()
    for field in letters:
        name = ".".join(field)
        if name == asked:
            return [field]
        if fnmatch.fnmatchcase(name.casefold(), pattern):
            whole.append(field)
        elif f".{pattern}." in f".{name.casefold()}.":
            partial[field] = letters[field]
    return whole or main_field(partial, columns)[0]


def main_field(letters: Letters, columns: set[Field]) -> tuple[Fields, float]:
    """The field with nearly all of the words, if there are any words, and the share of the prose that it leaves out.

    The columns beside that field are not prose. Any other field may be: records with their text under another key, a
    second list, or the replies to a post.
    """
    total = letters.total()
    if not total:
        return [], 0
    [(largest, count)] = letters.most_common(1)
    prose = total - sum(letters[field] for field in columns - {largest} if field[:-1] == largest[:-1])
    lost_share = (prose - count - 10) / prose  # a stray label is no loss
    if count >= _NEARLY_ALL * total and lost_share <= MOST_LOST:
        return [largest], max(0, lost_share)
    raise InputError(
        f"there is text in several fields; add {suggest(letters)} to join them in that order, or only those that you "
        "want, or give --raw to take the file as it stands"
    )


def suggest(letters: Letters) -> str:
    """The flags for the fields that have at least a twentieth of the letters of the largest, in the file's order."""
    most = max(letters.values(), default=0)
    return as_flags([field for field in letters if 20 * letters[field] >= most][:50])


# ---- Putting their text together ----


def documents(value: Any, fields: Fields) -> list[str]:
    """The text of each record. The records are the items of the first list, or object of ids, on the fields' paths."""
    if isinstance(value, list) and not all(map(_is_chat_turn, value)):
        return [_text(record, fields) for record in value]
    if not isinstance(value, dict):  # a single string or conversation
        return [_text(value, fields)]
    # A short list of lines is a part of one record. The values under `*` are not such a list, however short.
    columns = [
        [_text(child, rests)] if _is_lines(child) and child in value.values() else documents(child, rests)
        for child, rests in _children(value, fields)
    ]
    if len(set(map(len, columns))) == 1:  # one record, or a table that is stored column by column
        return ["\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
    return list(itertools.chain(*columns))


def _is_chat_turn(item: Any) -> bool:
    """A list of these is one conversation. A list of {"speaker": ..., "text": ...} may be unrelated speeches."""
    return isinstance(item, dict) and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})


def _is_lines(value: Any) -> bool:
    is_short_list = isinstance(value, list) and len(value) < _MOST_LINES
    return is_short_list and all(isinstance(item, str) and "\n" not in item for item in value)


def _children(value: dict[str, Any], fields: Fields) -> Iterator[tuple[Any, Fields]]:
    """Each part of an object that the fields lead into, with the rest of their paths.

    Fields that begin alike go together, so that qas.question and qas.answer alternate. A path that ends at an object
    has met a formatted span, whose words are under "text".
    """
    for key, group in itertools.groupby(fields, lambda field: field[0] if field else "text"):
        child = list(value.values()) if key == "*" else value.get(key)
        yield child, [field[1:] for field in group]


def _text(value: Any, fields: Fields) -> str:
    """The strings at these fields of one record, one to a line."""
    if isinstance(value, str):
        return value if () in fields else ""
    if isinstance(value, dict):
        return "\n".join(filter(None, itertools.starmap(_text, _children(value, fields))))
    if not isinstance(value, list):
        return ""
    pieces = [_after_role(item, text) for item in value if (text := _text(item, fields))]
    # Spans of formatted text make up one line. They are objects among strings, or objects cut in mid-sentence.
    kinds = set(map(type, value))
    cut_count = sum(bool(_MID_SENTENCE.search(piece)) for piece in pieces)
    are_spans = dict in kinds and (str in kinds or 3 * cut_count >= len(pieces))
    return ("" if are_spans else "\n").join(pieces)


def _after_role(item: Any, text: str) -> str:
    """A chat's turn is written after the name of who speaks."""
    if isinstance(item, dict) and _CONTENTS & item.keys():
        for key in _ROLES:
            if isinstance(item.get(key), str):
                return f"{item[key]}: {text.rstrip(' ')}"
    return text
