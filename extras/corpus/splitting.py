"""From documents to train, val and test: by their files' names, or else sized by bytes."""

import re
from bisect import bisect_left
from pathlib import Path

import numpy as np

from extras.corpus import seen
from extras.corpus.reading import Source, some, total_bytes, utf8_size
from support.cli import InputError
from support.dataset import SPLITS, Works

_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(["val", "valid", "validation", "dev"], "val")
_SPLIT_WORD = re.compile(rf"(?<![^\W\d_])(?:{'|'.join(_NAMES)})(?![^\W\d_])")
_FEW = 5  # files, such as a README and a licence
_CHANCE, _WORK = 0.05, 500  # a share of held-out text, and the bytes of a whole work, that a run may know by chance
_SHARE = 0.05  # of the bytes, for val and for test
_TOLERANCE = 1 / 3  # of that share, by which either may miss it so as to keep works or lines whole
_LINE = 200  # bytes; to miss by an ordinary line is always fine

Splits = dict[str, Works]


def _cut_at_lines(title: str, text: str) -> Splits | None:
    """Train runs to the first line end past 90%, and val to the first past half of the rest."""
    raw = text.encode()
    # The ends of lines that are not empty and have something after them, so that no part is empty.
    ends = [match.end() for match in re.finditer(rb"(?s)[^\n]\n(?=..)", raw)]
    if len(ends) < 2:
        return None
    i = bisect_left(ends, 0.90 * len(raw), hi=len(ends) - 2)
    j = bisect_left(ends, (ends[i] + len(raw)) / 2, lo=i + 1, hi=len(ends) - 1)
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
    sizes = [utf8_size(text) for _, text in works]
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


def _by_name(names: list[str]) -> dict[str, str]:
    """The split of each file that is named for one, or is in a folder that is.

    wiki.test.tokens is. test_data.txt is only beside a train_data.txt, where most files are named so.
    """
    where, alike = {}, {}
    for name in names:
        *folders, file = name.lower().split("/")
        if words := [word for word in [*folders, *file.split(".")] if word in _NAMES]:
            where[name] = _NAMES[words[0]]
        elif match := _SPLIT_WORD.search(name.lower()):
            alike[name] = _NAMES[match[0]], re.sub(r"\d+", "", _SPLIT_WORD.sub("", name.lower(), 1))
    patterns = {pattern for split, pattern in alike.values() if split == "train"}
    loose = {name: split for name, (split, pattern) in alike.items() if pattern in patterns}
    if len(names) - len(where) - len(loose) <= max(_FEW, len(loose)):
        where |= loose
    return where if set(where.values()) - {"train"} else {}


def _by_flag(source: Source, val: list[str], test: list[str]) -> dict[str, str]:
    """The split of each file that --val and --test name, or whose folder they name."""
    where: dict[str, str] = {}
    for split, paths in ("val", val), ("test", test):
        for given in paths:
            inside = source.root / given  # the path may start in the input folder, or in the working directory
            place = (inside if inside.exists() else Path(given)).resolve()
            found = [name for name in source.files if (source.root / name).resolve().is_relative_to(place)]
            if not found:
                raise InputError(
                    f"{given} is not a file or folder of text in {source.root}; give --{split} one that is"
                )
            if any(where.setdefault(name, split) != split for name in found):
                raise InputError(f"{given} is in both --val and --test; choose one")
    return where


def assign(source: Source, val: list[str], test: list[str]) -> tuple[Splits, bool]:
    """The documents, in train unless their file is named for another split. And whether the corpus came split."""
    sizes = {name: total_bytes(works) for name, works in source.files.items() if works}
    named = _by_name(list(sizes)) if source.is_folder else {}
    flagged = _by_flag(source, val, test)
    came_split = "train" in named.values()
    if not came_split and sum(sizes[name] for name in named) > sum(sizes.values()) / 2:
        # A folder called dev or test that holds most of the text is more likely a topic than a split.
        if not flagged:
            raise InputError(
                f"nothing in {source.path} is named train, and most of its text is named like val or test "
                f"({some(list(named))}); choose what to hold out with --val PATH, or rename those to train on them"
            )
        named = {}
    where = named | flagged

    if not came_split:
        source.drop_copies(where)
    elif len(others := [name for name in sizes if name not in where]) <= max(_FEW, len(where)):
        for name in others:
            del source.files[name]
            source.skipped["files not named for a split, which a folder train/ would include"].append(name)
    splits: Splits = {split: [] for split in SPLITS}
    for name, works in source.files.items():
        splits[where.get(name, "train")] += works
    print(source.account())
    if named:
        print("by name: " + some([f"{name} is {split}" for name, split in where.items()], most=12))
    for split in "train", *where.values():
        if not splits[split]:
            raise InputError(f"--val and --test, or files' names, leave {split} no text of its own; name other files")
    return splits, came_split


def fill(source: Source, given: Splits, wanted: list[str], shuffle: bool, known: np.ndarray | None) -> Splits:
    """Move text from train to the `wanted` splits. None of it is `known`: what a run has trained on."""
    splits, name, old = dict(given), source.path.resolve().name, Works()
    free, size = splits["train"], int(_SHARE * sum(map(total_bytes, splits.values())))
    if listed := shuffle and not source.taken:  # rows are held out at random as it is
        lines = [f"{line}\n" for _, text in free for line in text.removesuffix("\n").split("\n")]
        np.random.RandomState(0).shuffle(lines)
        free = [(name, line) for line in lines]
    if known is not None:
        old, free = seen.sift(known, free)
        if old and total_bytes(free) // 4 < min(size, _LINE):
            raise InputError(
                f"only {total_bytes(free):,} bytes of {source.path} are new to that run, which is too little for a "
                "val; add more text, or leave out --tokenizer_from and train from scratch"
            )
    if listed:
        old, free = ([(name, "".join(line for _, line in part))] if part else [] for part in (old, free))
    if len(free) == 1 and len(wanted) == 2 and not old and (parts := _cut_at_lines(*free[0])):
        if all(abs(total_bytes(parts[split]) - size) <= max(_TOLERANCE * size, _LINE) for split in wanted):
            return parts
    size = min(size, total_bytes(free) // 4)  # there may be little left to choose from
    may_cut = len(free) < len(SPLITS) or (not source.taken and size > _LINE)
    if size == 0:
        raise InputError(f"{source.path} is too short, and has too few lines to split three ways; give more text")
    for split in wanted:
        free, splits[split] = _take(free, size, may_cut)
    return splits | {"train": old + free}


def refuse_known(held_out: Works, known: np.ndarray, run: str, remedy: str) -> None:
    """For text that somebody else chose to hold out."""
    old, _ = seen.sift(known, held_out)
    whole = set(held_out).intersection(work for work in old if utf8_size(work[1]) >= _WORK)
    if whole or total_bytes(old) > _CHANCE * total_bytes(held_out):
        titles = some(list(dict.fromkeys(title.partition(", part ")[0] for title, _ in old)))
        raise InputError(f"{run} has trained on {total_bytes(old):,} bytes of the held-out text ({titles}); {remedy}")
