"""From documents to train, val and test: by their files' names, or else sized by bytes."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dataset import SPLITS, Splits, Works
from extras.corpus import seen
from extras.corpus.reading import MOST_LOST, Numbers, Source, some, total_bytes
from system import InputError, say

_WORD = "(?:(?P<train>train)|(?P<test>test)|(?P<val>val(?:id|idation)?|dev))"
_NAMED = rf"(?:^|[/.]){_WORD}(?:$|[/.])"  # as in dev/a.txt or wiki.test.tokens
_LOOSELY_NAMED = rf"(?<![^\W\d_]){_WORD}(?![^\W\d_])"  # as in test_data.txt
_SHARE = 0.05  # of the bytes, for val and for test. What they get is always between half and twice this
_MOST_LISTED = 10_000  # documents of train; beyond this, meta.json lists its files, which bounds memory
_CHANCE = 0.05  # the share of held-out text that a run may know by chance
_WHOLE = 500  # bytes; a run does not know a whole document of this size by chance


# ---- By name ----


def _by_name(names: Iterable[str], pattern: str) -> dict[str, str]:
    """The split of each file whose name has this pattern."""
    return {name: str(match.lastgroup) for name in names if (match := re.search(pattern, name.lower()))}


def _by_flag(source: Source, **paths: list[str]) -> dict[str, str]:
    """The split of each file that --val and --test name, or whose folder they name."""
    where: dict[str, str] = {}
    for split in paths:
        for given in paths[split]:
            inside = source.root / given  # the path may start in the input folder, or in the working directory
            place = (inside if inside.exists() else Path(given)).resolve()
            found = [name for name in source.files if (source.root / name).resolve().is_relative_to(place)]
            if {where.setdefault(name, split) for name in found} != {split}:
                raise InputError(
                    f"{given} is not a file or folder of text in {source.root}, or is in both --val and --test; give "
                    f"--{split} another"
                )
    return where


def assign(source: Source, val: list[str], test: list[str]) -> tuple[dict[str, Numbers], list[str]]:
    """Each split's documents: all are in train unless their file is named. And the splits that are yet to be filled."""
    named = _by_name(source.files, _NAMED)
    # Many a title has such a word in it, so those count only if most of the files have one, and some are for train.
    loose = _by_name(source.files, _LOOSELY_NAMED)
    if "train" in loose.values() and 2 * len(loose) > len(source.files):
        named = loose | named
    if not source.is_folder or set(named.values()) == {"train"}:
        named = {}
    flagged = _by_flag(source, val=val, test=test)
    others = [name for name in source.files if name not in named and name not in flagged]

    # Names can look like splits by chance, as with a story called train.txt or a folder of notes called dev. If they
    # would leave out much of the text, or hold out most of it, the user must choose.
    came_split = "train" in named.values()
    is_doubtful = source.share(others) + source.lost_share > MOST_LOST if came_split else source.share(named) > 0.5
    if is_doubtful:
        if not flagged:
            outcome = f"{some(others)} would be left out" if came_split else "nothing is named train"
            raise InputError(
                f"much of {source.path} would not be trained on: {some(named)} are named like splits, and "
                f"{outcome}; choose what to hold out with --val PATH, which trains on all the rest, or rename or "
                "move those files"
            )
        named = {}
        came_split = False
    where = named | flagged

    if came_split:  # its splits are kept byte for byte
        source.skipped["files not named for a split, which a folder train/ would include"] = others
        for name in others:
            del source.files[name]
    else:
        source.drop_copies(where)
    say(source.account())
    if named:
        say("by name: " + some([f"{name} is {split}" for name, split in where.items()]))
    splits = {}
    for split in SPLITS:
        files = [numbers for name, numbers in source.files.items() if where.get(name, "train") == split]
        splits[split] = np.concatenate([np.empty(0, np.int32), *files])
        if not len(splits[split]) and (files or split == "train"):
            raise InputError(f"--val and --test, or files' names, leave {split} no text of its own; name other files")
    # A corpus that came without a test split is left without one. A missing val is taken from train.
    wanted = [split for split in (["val"] if came_split else ["test", "val"]) if split not in where.values()]
    return splits, wanted


# ---- By size ----


def _cut(text: str, size: int, line_end: str = r"(?<=[^\n]\n)") -> tuple[str, str]:
    """Cut off the last `size` bytes, or up to a quarter less: after a line, or else at a space, or else a letter.

    The places of the cuts must not change, or a run could not get its dataset back. A single text is not cut after a
    blank line, and a folder's document may be.
    """
    length = len(text.encode()[-size:].decode(errors="ignore"))
    at = len(text) - length
    for boundary in line_end, r"(?= )", r"(?=\w)":
        if found := re.compile(boundary).search(text, at, at + length // 4):
            at = found.start()
            break
    return text[:at], text[at:]


def _take(source: Source, free: Numbers, size: int, whole: int) -> tuple[Numbers, Numbers]:
    """What is left, and about `size` bytes: random whole documents if some fit, or else the end of the largest.

    The documents numbered below `whole` are whole, and a later one is what an earlier cut has left.
    """
    sizes = source.sizes(free)
    for most in 4 / 3 * size, 2 * size:
        picked = []
        total = 0
        for i in np.random.RandomState(0).permutation(len(free)):  # unlike Generator, the same in every NumPy
            if total < size and total + sizes[i] <= most and free[i] < whole:
                picked.append(i)
                total += sizes[i]
        if total >= size / 2:
            return np.delete(free, picked), free[sorted(picked)]
    largest = free[sizes.argmax()]
    head, tail = (source.add(source.title(largest), part) for part in _cut(source.text([largest]), size, r"(?<=\n)"))
    return np.where(free == largest, head, free), np.array([tail])


def fill(
    source: Source, given: dict[str, Numbers], wanted: list[str], shuffle: bool, known: seen.Hashes | None
) -> Splits:
    """Move text from train to the `wanted` splits. None of it is `known`: what a run has trained on."""
    free = given["train"]  # what may be held out
    old = Works()  # what may not
    total = source.sizes(*given.values()).sum()
    size = int(_SHARE * total)
    name = source.path.resolve().name
    if shuffle:
        lines = source.text(free).removesuffix("\n").split("\n")
        np.random.RandomState(0).shuffle(lines)
        free = np.array([source.add(name, line + "\n") for line in lines])
    if wanted and known is not None:
        old, new = seen.sift(known, [(source.title(number), source.text([number])) for number in free])
        if old and total_bytes(new) < 4 * min(size, 200):  # a line or two
            raise InputError(
                f"only {total_bytes(new):,} bytes of {source.path} are new to that run, which is too little for a "
                "val; add more text, or leave out --tokenizer_from and train from scratch"
            )
        free = np.array([source.add(*work) for work in new])
    if shuffle:  # from here on, the shuffled list is one text
        free = np.array([source.add(name, source.text(free))])
    size = min(size, source.sizes(free).sum() // 4)  # there may be little left to choose from
    if wanted and size < 2:
        raise InputError(f"{source.path} is too short to split three ways; give more text")

    if len(free) == 1 and len(wanted) == 2 and not old:  # a single text is cut at 90%, and what remains in half
        train, rest = _cut(source.text(free), total // 10)
        parts = train, *_cut(rest, len(rest.encode()) // 2)
        return {split: [(source.title(free[0]), part)] for split, part in zip(SPLITS, parts, strict=True)}
    held_out = dict(given)
    whole = len(source.names)
    for split in wanted:
        free, held_out[split] = _take(source, free, size, whole)
    train_works = old + source.works(free, by_file=len(free) > _MOST_LISTED)
    return {"train": train_works, "val": source.works(held_out["val"]), "test": source.works(held_out["test"])}


def refuse_known(held_out: Works, known: seen.Hashes, run: str, remedy: str) -> None:
    """For text that somebody else chose to hold out."""
    old, _ = seen.sift(known, held_out)
    whole = set(held_out).intersection(work for work in old if total_bytes([work]) >= _WHOLE)
    if whole or total_bytes(old) > _CHANCE * total_bytes(held_out):
        titles = some(title.partition(", part ")[0] for title, _ in old)
        raise InputError(f"{run} has trained on {total_bytes(old):,} bytes of the held-out text ({titles}); {remedy}")
