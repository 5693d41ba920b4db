"""Records: one small JSON file per finished run, which tables and figures are built from. See docs/formats.md."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import checkpoint
import runlog
from cli import InputError, write_atomically
from settings import Config, experiment

FORMAT_VERSION = 1

Record = dict[str, Any]
Rows = dict[str, list[Record]]  # a row's name -> one record per seed


def write(path: Path, record: Record) -> None:
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.7g}"))
    rounded |= {"config": record["config"], "format_version": FORMAT_VERSION}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not a record; delete it and run reproduce.py again") from error
    if newer:
        raise InputError(f"{path} has format {record['format_version']}, newer than this code reads; upgrade")
    return record


def _of_run(folder: Path) -> Record:
    """What a run's folder tells without scoring anything. An unfinished run has a "step" and no "val_bpb"."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run's folder; give one that train.py wrote")
    if (folder / "result.json").exists():
        state = checkpoint.read(checkpoint.locate(folder))
        try:
            record = json.loads((folder / "result.json").read_bytes())
        except ValueError as error:
            remedy = runlog.resume_command(str(folder), 1)
            raise InputError(f"{folder / 'result.json'} is damaged; write it again with: {remedy}") from error
    else:
        state = checkpoint.read(folder / "ckpt.pt")
        record = state["stats"] | {"config": state["config"], "step": state["step"]}
    curve = [row for row in runlog.read_log(folder) if "train_bpb" in row and "val_bpb" in row]
    return record | {"seed": record["config"]["seed"], "fingerprint": state["fingerprint"], "curve": curve}


def _context(record: Record) -> int:
    """The most tokens behind a prediction in its scores."""
    return record.get("context") or record["config"].get("block_size", Config.block_size)


def _is_trial(record: Record) -> bool:
    """Whether a run was left unscored on test, though its dataset has a test split."""
    return "test_bpb" not in record and record.get("test_bytes") != 0


def recipe(record: Record, *but: str) -> object:
    """What runs must share to be the same experiment: the text, every key but the seed and these, and their past."""
    keys = experiment(record["config"] | dict.fromkeys(["seed", *but]))
    return keys, record["fingerprint"], record.get("changes") or [], record.get("fine_tuned_from") or ""


def _changed_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """The files that differ between two sets of digests. A run that kept none counts as unchanged."""
    if not old or not new:
        return []
    return sorted(file for file in old | new if old.get(file) != new.get(file))


def _belongs(record: Record, row: list[Record]) -> bool:
    """Whether a run is one more seed of a row: the same recipe, trained by the same code."""
    return all(
        recipe(record) == recipe(other) and not _changed_files(record.get("code", {}), other.get("code", {}))
        for other in row
    )


def _versions(digests: list[str | None]) -> list[str]:
    """A letter in place of each digest, the same for equal ones."""
    seen = list(dict.fromkeys(filter(None, digests)))
    return [chr(ord("A") + seen.index(digest)) if digest else "-" for digest in digests]


def _differences(some: list[Record]) -> dict[str, list[str]]:
    """Each key, file or event in which these runs differ, with its value in each."""
    found = {}
    for key in dict.fromkeys(key for r in some for key in experiment(r["config"])):
        found[key] = [str(r["config"].get(key, getattr(Config, key, "-"))) for r in some]
    found["fine_tuned_from"] = [r.get("fine_tuned_from") or "-" for r in some]
    found["resumed_with"] = [", ".join(map(_change, r.get("changes", []))) or "-" for r in some]
    found["data"] = _versions([r["fingerprint"] for r in some])
    known = [r for r in some if r.get("code")]
    for file in dict.fromkeys(file for r in known for file in r["code"]):
        # Each sampler gives programs.py a digest of its own, so it tells of an edit only within one.
        peers = [(a, b) for a in known for b in known if file != "programs.py" or _program(a) == _program(b)]
        if any(a["code"].get(file) != b["code"].get(file) for a, b in peers):
            found[file] = _versions([r.get("code", {}).get(file) for r in some])
    return {what: values for what, values in found.items() if len(set(values)) > 1}


def _program(record: Record) -> str:
    return record["config"]["program"]


def _change(change: dict[str, Any]) -> str:
    what = "edited" if change["what"].endswith(".py") else f"from {change['from']} to {change['to']}"
    return f"{change['what']} {what} at step {change['step']}"


def load(folder: Path) -> Rows:
    rows: Rows = defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        record, name = read(path), path.stem.rpartition("-seed")[0]
        while not _belongs(record, rows[name]):  # only some seeds were redone after an edit
            name += "*"
        rows[name].append(record)
    return dict(rows)
