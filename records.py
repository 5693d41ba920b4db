"""Records: one small JSON file per finished run, which tables and figures are built from. See docs/formats.md."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from cli import InputError, write_atomically
from settings import experiment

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


def recipe(record: Record, *but: str) -> object:
    """What runs must share to count as the same experiment: the text, and every key but the seed and these."""
    return experiment(record["config"] | dict.fromkeys(["seed", *but])), record["fingerprint"]


def load(folder: Path) -> Rows:
    rows: Rows = defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        record, name = read(path), path.stem.rpartition("-seed")[0]
        while rows[name] and recipe(rows[name][0]) != recipe(record):  # only some seeds were redone after an edit
            name += "*"
        rows[name].append(record)
    return dict(rows)
