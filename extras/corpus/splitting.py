"""From documents to train, val and test: by their files' names, or else sized by bytes."""

import math
import re
from pathlib import Path

import numpy as np

import system
from dataset import SPLITS, Splits, Works
from extras.corpus import seen
from extras.corpus.reading import Documents, Source, some, total_bytes
from system import InputError

_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(["val", "valid", "validation", "dev"], "val")
_SPLIT_WORD = re.compile(r"(?<![^\W\d_])(?:train|test|val|valid|validation|dev)(?![^\W\d_])")
_FEW = 5  # files, such as a README and a licence
_CHANCE = 0.05  # the share of held-out text that a run may know by chance
_WHOLE = 500  # bytes; a run does not know a whole document of this size by chance
_SHARE = 0.05  # of the bytes, for val and for test. What they get is always between half and twice this
_TOLERANCE = 1 / 3  # of that share, by which a random choice or a cut may miss it
_LINE_END = re.compile(rb"(?s)[^\n]\n(?=..)|\Z")  # of a line that is not empty and has something after it


# ---- By name ----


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


def assign(source: Source, val: list[str], test: list[str]) -> tuple[dict[str, np.ndarray], bool]:
    """Each split's documents: all are in train unless their file is named. And whether the corpus came split."""
    named = _by_name(list(source.files)) if source.is_folder else {}
    flagged = _by_flag(source, val, test)
    others = [name for name in source.files if name not in named and name not in flagged]
    # Names can look like splits by chance, as with a story called the_train.txt, or a folder of notes called dev.
    if "train" in named.values():
        is_doubtful = source.would_lose_much(source.size(others))
        doubt = f"over 5% of the text would be left out, since it is not named for a split ({some(others)})"
    else:
        is_doubtful = source.size(named) > source.size(source.files) / 2
        doubt = "nothing is named train, so most of the text would be held out"
    if is_doubtful:
        if not flagged:
            raise InputError(
                f"some files in {source.path} are named like splits ({some(list(named))}), but {doubt}; choose what "
                "to hold out with --val PATH, which trains on all the rest, or rename files, or move them out"
            )
        named = {}
    where = named | flagged

    came_split = "train" in named.values()
    if came_split:  # its splits are kept byte for byte
        for name in others:
            del source.files[name]
            source.skipped["files not named for a split, which a folder train/ would include"].append(name)
    else:
        source.drop_copies(where)
    system.say("\n".join(source.account()))
    if named:
        system.say("by name: " + some([f"{name} is {split}" for name, split in where.items()], most=12))
    splits = {}
    for split in SPLITS:
        files = [numbers for name, numbers in source.files.items() if where.get(name, "train") == split]
        splits[split] = np.concatenate([np.arange(0), *files])
        if not len(splits[split]) and split in ("train", *where.values()):
            raise InputError(f"--val and --test, or files' names, leave {split} no text of its own; name other files")
    return splits, came_split


# ---- By size ----


def _fits(actual: int, size: int) -> bool:
    return size / 2 <= actual <= 2 * size


def _cut_at_lines(title: str, text: str, size: int) -> Splits | None:
    """Train runs to the first line end past 90%, and val to the first past half of the rest, if that fits."""
    raw = text.encode()

    def line_end(place: float) -> int:
        return next(_LINE_END.finditer(raw, math.ceil(place) - 2)).end()

    val_start = line_end(0.9 * len(raw))
    test_start = line_end((val_start + len(raw)) / 2)
    parts = raw[:val_start], raw[val_start:test_start], raw[test_start:]
    if not all(_fits(len(part), size) for part in parts[1:]):
        return None
    return {split: [(title, part.decode())] for split, part in zip(SPLITS, parts, strict=True)}


def _start_of_tail(text: str, size: int) -> int:
    """Where about the last `size` bytes begin: at a line end if one is near, else at a space, else at a letter."""
    length = len(text[-size:].encode()[-size:].decode(errors="ignore"))
    at = len(text) - length
    for boundary in r"(?<=\n)", r"(?= )", r"(?=\w)":
        if found := re.compile(boundary).search(text, at, at + int(_TOLERANCE * length)):
            return found.start()
    return at


def _take(documents: Documents, free: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """What is left, and about `size` bytes: whole documents if any fit, or else the end of the largest."""
    sizes = documents.sizes(free)
    is_picked = np.zeros(len(free), bool)
    total = 0
    for i in np.random.RandomState(0).permutation(len(free)):  # unlike Generator, the same in every NumPy
        if total + sizes[i] <= (1 + _TOLERANCE) * size:
            is_picked[i] = True
            total += sizes[i]
        if total >= size:
            break
    if not _fits(total, size):  # the small documents are too few, so try the one that is nearest in size
        is_picked = np.arange(len(free)) == abs(np.log(sizes / size)).argmin()
    if _fits(sizes[is_picked].sum(), size):
        return free[~is_picked], free[is_picked]
    largest = free[sizes.argmax()]
    [(title, text)] = documents.works([largest])
    cut = _start_of_tail(text, size)
    head, tail = documents.add([(title, text[:cut]), (title, text[cut:])])
    return np.where(free == largest, head, free), np.array([tail])


def fill(
    source: Source, given: dict[str, np.ndarray], wanted: list[str], shuffle: bool, known: np.ndarray | None
) -> Splits:
    """Move text from train to the `wanted` splits. None of it is `known`: what a run has trained on."""
    documents = source.documents
    numbers = dict(given)
    free = given["train"]  # what may be held out
    old = Works()  # what may not
    size = int(_SHARE * source.size(source.files))
    if wanted and shuffle:
        lines = documents.text(free).removesuffix("\n").split("\n")
        np.random.RandomState(0).shuffle(lines)
        name = source.path.resolve().name
        free = documents.add(((name, line) for line in lines), ending=b"\n")
    if wanted and known is not None:
        old, new = seen.sift(known, [(documents.titles[number], documents.text([number])) for number in free])
        if old and total_bytes(new) // 4 < min(size, 200):  # a line or two
            raise InputError(
                f"only {total_bytes(new):,} bytes of {source.path} are new to that run, which is too little for a "
                "val; add more text, or leave out --tokenizer_from and train from scratch"
            )
        free = documents.add(new)
    if wanted and shuffle:  # from here on, the shuffled list is one text
        free = documents.add([(name, documents.text(free))])
    if len(free) == 1 and len(wanted) == 2 and not old:
        if parts := _cut_at_lines(*documents.works(free)[0], size):
            return parts
    size = min(size, documents.sizes(free).sum() // 4)  # there may be little left to choose from
    for split in wanted:
        if size == 0:
            raise InputError(f"{source.path} is too short to split three ways; give more text")
        free, numbers[split] = _take(documents, free, size)
    numbers["train"] = np.append(documents.add(old), free)
    return {split: documents.works(numbers[split]) for split in SPLITS}


def refuse_known(held_out: Works, known: np.ndarray, run: str, remedy: str) -> None:
    """For text that somebody else chose to hold out."""
    old, _ = seen.sift(known, held_out)
    whole = set(held_out).intersection(work for work in old if total_bytes([work]) >= _WHOLE)
    if whole or total_bytes(old) > _CHANCE * total_bytes(held_out):
        titles = some(list(dict.fromkeys(title.partition(", part ")[0] for title, _ in old)))
        raise InputError(f"{run} has trained on {total_bytes(old):,} bytes of the held-out text ({titles}); {remedy}")
