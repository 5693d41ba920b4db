"""From works to train, val and test, sized by bytes."""

import re
from pathlib import Path

import numpy as np

from cli import InputError
from dataset import SPLITS, Works
from own_text.reading import _size

_SHARE = 0.05  # of the bytes, for val and for test
_TOLERANCE = 1 / 3  # of that share, by which either may miss it so as to keep works or lines whole
_LINE = 200  # bytes; to miss by an ordinary line is always fine


def _cut_at_lines(title: str, text: str) -> dict[str, Works] | None:
    """Train runs to the first line end past 90%, and val to the first past half of the rest."""
    raw = text.encode()
    newline = np.frombuffer(raw, np.uint8) == ord("\n")
    ends = np.flatnonzero(~newline[:-3] & newline[1:-2]) + 2  # of lines that are not empty, so that no part is
    if len(ends) < 2:
        return None
    i = min(int(ends.searchsorted(0.90 * len(raw))), len(ends) - 2)
    j = min(max(int(ends.searchsorted((ends[i] + len(raw)) / 2)), i + 1), len(ends) - 1)
    parts = raw[: ends[i]], raw[ends[i] : ends[j]], raw[ends[j] :]
    return {split: [(title, part.decode())] for split, part in zip(SPLITS, parts, strict=True)}


def _start_of_tail(text: str, size: int) -> int:
    """Where about the last `size` bytes begin: at a line end if one is near, else at a space, else at a letter."""
    length = len(text[-size:].encode()[-size:].decode(errors="ignore"))
    at = len(text) - length
    for boundary in r"(?<=\n)", r"(?= )", r"(?=\w)":
        if found := re.compile(boundary).search(text, at, at + int(_TOLERANCE * length)):
            return found.start()
    return at


def _take(works: Works, size: int, may_cut: bool) -> tuple[Works, Works]:
    """What is left, and about `size` bytes: random whole works if some add up to that, else the end of the largest."""
    sizes = [_size(text) for _, text in works]
    picked, total = set(), 0
    for i in np.random.RandomState(0).permutation(len(works)):  # unlike Generator, the same in every NumPy
        if total < size and total + sizes[i] <= (1 + _TOLERANCE) * size:
            picked.add(i)
            total += sizes[i]
    if total < (1 - _TOLERANCE) * size:
        i = sizes.index(max(sizes))
        if (may_cut or len(works) == 1) and sizes[i] > (1 + _TOLERANCE) * size:
            title, text = works[i]
            cut = _start_of_tail(text, size)
            return [*works[:i], (title, text[:cut]), *works[i + 1 :]], [(title, text[cut:])]
        picked = {min(range(len(works)), key=lambda i: abs(sizes[i] - size))}
    return [work for i, work in enumerate(works) if i not in picked], [works[i] for i in sorted(picked)]


def _fill_splits(splits: dict[str, Works], path: Path, field: str | None, shuffle: bool) -> dict[str, Works]:
    """Move text from train to val and test, unless they have been named."""
    if shuffle and field is None:  # documents are held out at random as it is
        lines = [line for _, text in splits["train"] for line in text.removesuffix("\n").split("\n")]
        np.random.RandomState(0).shuffle(lines)
        splits["train"] = [(path.resolve().name, "\n".join(lines) + "\n")]
    size = int(_SHARE * sum(_size(text) for works in splits.values() for _, text in works))
    if sum(map(len, splits.values())) == 1 and (parts := _cut_at_lines(*splits["train"][0])):
        if all(abs(_size(parts[split][0][1]) - size) <= max(_TOLERANCE * size, _LINE) for split in ("val", "test")):
            return parts
    size = min(size, sum(_size(text) for _, text in splits["train"]) // 4)  # --val or --test may have left little
    may_cut = len(splits["train"]) < len(SPLITS) or (field is None and size > _LINE)
    if size == 0:
        raise InputError(f"{path} is too short, and has too few lines to split three ways; give more text")
    for split in "test", "val":
        if not splits[split]:
            splits["train"], splits[split] = _take(splits["train"], size, may_cut)
    return splits
