"""Records: one small JSON file per finished run, which tables and figures are built from. See docs/formats.md."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from settings import TIMED_KEYS, Config, experiment
from support import files, folder, log, scoring, stored
from support.cli import InputError

FORMAT_VERSION = 1
_MOST_FILES = 3  # that are named as differing

Record = dict[str, Any]
Rows = dict[str, list[Record]]  # a row's name -> one record per seed


def refuse_foreign(path: Path) -> None:
    try:
        if path.exists():
            read(path)
    except InputError:
        raise files.not_ours(path, "name another file") from None


def write(path: Path, record: Record) -> None:
    refuse_foreign(path)
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.7g}"))
    rounded |= {"config": record["config"], "format_version": FORMAT_VERSION}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
        record["config"] = stored.without_idle_keys(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or not a record; move or delete it") from error
    if newer:
        raise InputError(f"{path} has format {record['format_version']}, newer than this code reads; upgrade")
    return record


def of_run(path: Path) -> Record:
    """What a run's folder tells without scoring anything. An unfinished run has a "step" and no "val_bpb"."""
    if not path.is_dir():
        raise InputError(f"{path} is not a run's folder; give one that train.py wrote")
    if (path / "result.json").exists():
        state = stored.read(stored.locate(path), strict=False)
        try:
            record = json.loads((path / "result.json").read_bytes())
        except ValueError as error:
            remedy = f"delete it, and write it again with: {folder.resume_command(path)}"
            raise InputError(f"{path / 'result.json'} is damaged; {remedy}") from error
    else:
        state = stored.read(path / "ckpt.pt", strict=False)
        record = state["stats"] | {"config": state["config"], "step": state["step"]}
    config = stored.without_idle_keys(record) | {"out_dir": str(path)}
    curve = [row for row in log.read(path) if "train_bpb" in row and "val_bpb" in row]
    return record | {"config": config, "seed": config["seed"], "fingerprint": state["fingerprint"], "curve": curve}


def context(record: Record) -> int:
    """The most tokens behind a prediction in its scores."""
    return record.get("context") or record["config"].get("block_size", Config.block_size)


def view(record: Record, scores: Record) -> Record:
    """The run, with other scores of it in place of its own."""
    own = ("val_bpb", "val_stretch", "test_", "train_bpb", "as_post")
    return {key: value for key, value in record.items() if not key.startswith(own)} | scores


def of_the_posts_text(record: Record) -> bool:
    return scoring.compares_with_post(record["dataset"], scoring.POST_CONTEXT, record["val_bytes"])


def as_post(record: Record) -> Record | None:
    """Its scores at the post's context and stride, if it has them."""
    if "as_post" in record:
        return view(record, record["as_post"])
    cfg, size = vars(Config()) | record["config"], scoring.POST_CONTEXT
    # An older run has that of val all the same, if it chose among loops at this stride.
    loops, rest = divmod(len(record["order"]), cfg["n_layer"])
    stacked = cfg["program"] in ("stack", "loop", "shuffle") and not (rest or cfg["eval_order"])
    if stacked and cfg["block_size"] == size and record.get("val_bpb_by_loops") and of_the_posts_text(record):
        return view(record, {"val_bpb": record["val_bpb_by_loops"][loops - 1], "stride": size, "context": size})
    return None


def keys(record: Record) -> dict[str, Any]:
    """The keys that make it the experiment that it is. An older record's command tells which ones the clock set."""
    command = record.get("command") or " ".join(f"--{name}" for name in TIMED_KEYS[1:])
    timed = [name for name in TIMED_KEYS if record["config"].get("minutes") and f"--{name}" not in command]
    return experiment(record["config"], record.get("by_clock", timed))


def code(record: Record) -> dict[str, str]:
    """Its digests. An older record's digest of programs.py was of its own sampler alone."""
    found = dict(record.get("code", {}))
    if "trainer.py" in found and "programs.py" in found:
        found[f"programs.py ({record['config']['program']})"] = found.pop("programs.py")
    return found


def recipe(record: Record, *but: str) -> object:
    """What runs must share to be the same experiment: the text, every key but the seed and these, and their past."""
    shared = {name: value for name, value in keys(record).items() if name not in ("seed", *but)}
    return shared, record["fingerprint"], record.get("changes") or [], record.get("fine_tuned_from") or ""


def alike(a: Record, b: Record) -> bool:
    """Whether two runs differ in their seed at most."""
    return recipe(a) == recipe(b) and code(a) == code(b)


def edited(some: list[Record]) -> dict[str, list[str | None]]:
    """Each file of which these runs had different versions, with its digest in each."""
    codes = [code(record) for record in some]
    versions = {name: [digests.get(name) for digests in codes] for digests in codes for name in digests}
    return {name: found for name, found in versions.items() if len(set(found) - {None}) > 1}


def _letters(digests: list[str | None]) -> list[str]:
    """A letter in place of each digest, the same for equal ones."""
    seen = list(dict.fromkeys(filter(None, digests)))
    return [chr(ord("A") + seen.index(digest)) if digest else "-" for digest in digests]


def differences(some: list[Record]) -> dict[str, list[str]]:
    """Each key, file or event in which these runs differ, with its value in each."""
    found, settings = {}, [keys(record) for record in some]
    for key in dict.fromkeys(key for values in settings for key in values):
        found[key] = [str(values.get(key, getattr(Config, key, "-"))) for values in settings]
    found["fine_tuned_from"] = [r.get("fine_tuned_from") or "-" for r in some]
    found["resumed_with"] = [", ".join(map(change, r.get("changes", []))) or "-" for r in some]
    found["data"] = _letters([r["fingerprint"] for r in some])
    found["configs"] = [",".join(name[7:] for name in code(r) if name.startswith("config/")) or "-" for r in some]
    edits = edited(some)
    if len(edits) > 1:
        edits.pop("sampler", None)  # the digest of its draws adds nothing to that of its file
    if len(edits) > _MOST_FILES:
        edits = {"code": [repr([digests[i] for digests in edits.values()]) for i in range(len(some))]}
    found |= {name: _letters(digests) for name, digests in edits.items()}
    return {what: values for what, values in found.items() if len(set(values)) > 1}


def change(event: dict[str, Any]) -> str:
    what = "edited" if event["what"].endswith(".py") else f"from {event['from']} to {event['to']}"
    return f"{event['what']} {what} at step {event['step']}"


def earlier(path: Path) -> dict[int, Path]:
    """The records that this one has taken the place of, by their numbers."""
    name, _, seed = path.name.rpartition("-seed")
    pattern = re.compile(rf"{re.escape(name)}~(\d+)-seed{re.escape(seed)}")
    return {int(m[1]): other for other in path.parent.glob("*~*.json") if (m := pattern.fullmatch(other.name))}


def retire(path: Path) -> None:
    """Keep ROW-seedN.json as ROW~1-seedN.json, or under the next number: it is the control of whatever has changed."""
    name, _, seed = path.name.rpartition("-seed")
    path.rename(path.with_name(f"{name}~{max(earlier(path), default=0) + 1}-seed{seed}"))


def load(path: Path) -> Rows:
    """A folder's records by row. Each other version of a row, from the latest back, has one more * to its name."""
    found = []
    for file in path.glob("*.json"):
        name, number = re.fullmatch(r"(.*?)(?:~(\d+))?(?:-seed\d+)?", file.stem).groups()  # type: ignore[union-attr]
        found.append((name, -int(number) if number else -math.inf, file))
    rows: Rows = defaultdict(list)
    for name, _, file in sorted(found):
        record = read(file)
        while not all(alike(record, other) and record["seed"] != other["seed"] for other in rows[name]):
            name += "*"
        rows[name].append(record)
    return dict(rows)
