"""Which parts of a text another text already holds, by its letters and digits alone, in any case.

A text is remembered as sorted hashes: one for each line, and one for a sample of its passages. Their content picks
the sample, so a passage is found again wherever it stands.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from dataset import Works

_LINE = re.compile(r".{0,200}\n|.{1,200}\Z|.{1,200}(?=\s)|.{1,200}")  # a long one counts as several
_NOT_A_WORD = re.compile(r"[\W_]+")
_PASSAGE = 40  # letters and digits; a match this long is not chance
_SAMPLED_BELOW = 2**64 // 16  # so one passage in 16
_STRETCH = 80  # characters; a shorter match is a turn of phrase, and a shorter gap between two is chance
_BATCH = 2000  # lines, which bounds memory
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse

Hashes = np.ndarray  # of uint64


def _essence(line: str) -> str:
    """What editions agree on: the letters and digits. A line that is mostly symbols, as in a drawing, keeps those."""
    marks = "".join(unicodedata.normalize("NFKC", line).casefold().split())
    letters = _NOT_A_WORD.sub("", marks)
    return letters if 2 * len(letters) >= len(marks) else marks


def _batches(texts: Iterable[str]) -> Iterator[tuple[np.ndarray, Hashes, np.ndarray, Hashes]]:
    """The lines' bounds and hashes, and the sampled passages' starts and hashes."""
    lines = (match[0] for text in texts for match in _LINE.finditer(text))
    while batch := list(map(_essence, itertools.islice(lines, _BATCH))):
        codes = np.frombuffer(f"\0{''.join(batch)}".encode("utf-32-le"), np.uint32)
        up, down = (np.full(len(codes), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
        sums = (codes * up).cumsum()  # a stretch's polynomial hash is a difference of two, shifted down
        bounds = np.cumsum([0, *map(len, batch)])
        passages = _stirred((sums[_PASSAGE:] - sums[:-_PASSAGE]) * down[:-_PASSAGE])
        starts = np.flatnonzero(passages < _SAMPLED_BELOW)
        yield bounds, _stirred(np.diff(sums[bounds]) * down[bounds[:-1]]), starts, passages[starts]


def _stirred(hashes: Hashes) -> Hashes:
    return (hashes ^ (hashes >> np.uint64(32))) * np.uint64(_BASE)


def remember(texts: Iterable[str]) -> Hashes:
    return union(union([lines, passages]) for _, lines, _, passages in _batches(texts))


def union(parts: Iterable[Hashes]) -> Hashes:
    hashes = np.concatenate([np.zeros(1, np.uint64), *parts])
    hashes.sort()  # np.unique takes more time and memory
    return hashes[np.append(True, hashes[1:] != hashes[:-1])]


def _known(seen: Hashes, works: Works) -> Iterator[tuple[int, int]]:
    """For each line, how many of its characters are known, and how many it has."""

    def found(hashes: Hashes) -> np.ndarray:
        return seen[seen.searchsorted(hashes, side="right") - 1] == hashes

    for bounds, lines, starts, passages in _batches(text for _, text in works):
        hit, ends = found(passages), starts + _PASSAGE
        ends[:-1] = np.maximum(ends[:-1], starts[1:] * hit[1:])  # two hits in a row vouch for what lies between
        opened, closed = (np.bincount(at[hit] + 1, minlength=bounds[-1] + 2) for at in (starts, ends))
        covered = np.diff(((opened - closed).cumsum() > 0).cumsum()[bounds])
        sizes = np.diff(bounds)
        yield from zip(np.where(found(lines), sizes, covered).tolist(), sizes.tolist(), strict=True)


def share(seen: Hashes, works: Works) -> float:
    known, size = np.fromiter(_known(seen, works), (int, 2)).sum(axis=0)
    return float(known / max(size, 1))


def sift(seen: Hashes, works: Works) -> tuple[Works, Works]:
    """The passages that have been seen, and the new ones. A document that has grown is cut between lines."""
    counts, old, new = _known(seen, works), Works(), Works()
    for title, text in works:
        lines = [(line, *next(counts)) for line in _LINE.findall(text)]
        enough = max(1, min(_STRETCH, sum(size for *_, size in lines) / 2))
        runs = [list(run) for _, run in itertools.groupby(lines, lambda line: line[1] > 0 or line[2] == 0)]
        marked = [(sum(known for _, known, _ in run) >= enough, line) for run in runs for line in run]
        for is_old, group in itertools.groupby(marked, lambda pair: pair[0]):
            part = [line for _, line in group]
            whole = len(part) == len(lines)
            is_gap = not whole and sum(size for *_, size in part) < _STRETCH
            name = title if whole else f"{title}, part {len(old) + len(new) + 1}"
            (old if is_old or is_gap else new).append((name, "".join(line for line, *_ in part)))
    return old, new
