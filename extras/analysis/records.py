"""Result files: one small JSON file per finished run, which tables and figures are built from. See docs/formats.md."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from settings import HOW_KEYS, PLACE_KEYS, Config, in_use
from support import files, folder, log, migrate, scoring, stored
from support.cli import HERE, InputError
from support.migrate import FORMAT_VERSION
from support.source import short_hash

# With the text, these make a setting in which the methods are compared.
_SETTING = "scale train_tokens block_size eval_context n_layer n_embd batch_size max_iters".split()

Record = dict[str, Any]
Rows = dict[str, list[Record]]  # a row's name -> one record per seed


def write(path: Path, record: Record) -> None:
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.7g}"))
    rounded |= {"config": record["config"], "changes": record["changes"], "format_version": FORMAT_VERSION}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] <= FORMAT_VERSION:
            return _completed(migrate.upgrade(record, path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or not a result file; move or delete it") from error
    raise InputError(f"{path} has format {record['format_version']}, newer than this code reads; upgrade")


def of_run(path: Path) -> Record:
    """What a run's folder tells without evaluating anything. An unfinished run has a "step" and no "val_bpb"."""
    if not path.is_dir():
        raise InputError(f"{path} is not a run's folder; give one that train.py wrote")
    if (result := path / "result.json").exists():
        state = stored.read(stored.locate(path), strict=False)
        try:
            record = migrate.upgrade(json.loads(result.read_bytes()), result)
        except (ValueError, KeyError) as error:
            remedy = f"delete it, and write it again with: {folder.resume_command(path)}"
            raise InputError(f"{result} is damaged; {remedy}") from error
    else:
        state = stored.read(path / "ckpt.pt", strict=False)
        record = state["stats"] | {name: state[name] for name in ("config", "in_use", "step")}
    record["config"]["out_dir"] = str(path)
    evaluations = [row for row in log.read(path) if "train_bpb" in row and "val_bpb" in row]
    curve = [{name: value for name, value in row.items() if math.isfinite(value)} for row in evaluations]  # for JSON
    return _completed(record | {"seed": record["config"]["seed"], "fingerprint": state["fingerprint"], "curve": curve})


def _completed(record: Record) -> Record:
    record["config"] = stored.full_config(record)
    return record | {"experiment": experiment_hash(record)}


def options(record: Record) -> dict[str, Any]:
    """The config options that make the experiment. Defaults are left out, so that a new option changes nothing."""
    values = in_use(record["config"]) | dict.fromkeys(record["by_clock"], "by the clock")
    return {name: value for name, value in sorted(values.items()) if name not in PLACE_KEYS + HOW_KEYS}


def experiment_hash(record: Record) -> str:
    """Of what an experiment's seeds share: the options, the data, and any starting model or change on resuming."""
    shared = {name: value for name, value in options(record).items() if name != "seed"}
    return short_hash([shared, record["fingerprint"], record["fine_tuned_from"], record["changes"]])


def alike(a: Record, b: Record) -> bool:
    """Whether two runs differ in their seed at most."""
    return (a["experiment"], a["code"]) == (b["experiment"], b["code"])


def differences(some: list[Record]) -> dict[str, list[str]]:
    """Each thing in which these runs differ, with its value in each."""
    configs = [options(record) for record in some]
    found = {name: [str(c.get(name, getattr(Config, name, "-"))) for c in configs] for c in configs for name in c}
    found["fine_tuned_from"] = [record["fine_tuned_from"] or "-" for record in some]
    found["changed on resuming"] = [", ".join(map(_change, record["changes"])) or "-" for record in some]
    found["data"] = [record["fingerprint"][:8] for record in some]
    found["code"] = [record["code"] or "unknown" for record in some]
    return {what: values for what, values in found.items() if len(set(values)) > 1}


def _change(event: dict[str, Any]) -> str:
    return f"{event['what']} from {event['from']} to {event['to']} at step {event['step']}"


def view(record: Record, scores: Record) -> Record:
    """The run, with other scores of it in place of its own."""
    own = ("val_bpb", "val_net", "val_stretch", "test_", "train_bpb", "as_post")
    return {key: value for key, value in record.items() if not key.startswith(own)} | scores


def as_post(record: Record) -> Record:
    """The run with its scores at the post's context and stride, if it has them."""
    return view(record, record["as_post"]) if "as_post" in record else record


def is_as_post(record: Record) -> bool:
    """Whether its scores compare with the post's."""
    same_text = scoring.compares_with_post(record["dataset"], record["context"], record["val_bytes"])
    return same_text and record["stride"] == record["context"] == scoring.POST_CONTEXT


def load(path: Path) -> Rows:
    """A folder's ROW-seedN.json files by row. Runs that are not alike are never pooled: the later's row gets a *."""
    rows: Rows = defaultdict(list)
    for name, file in sorted((re.sub(r"-seed\d+$", "", file.stem), file) for file in path.glob("*.json")):
        record = read(file)
        while not all(alike(record, other) and record["seed"] != other["seed"] for other in rows[name]):
            name += "*"
        rows[name].append(record)
    return dict(rows)


def recorded_baseline(result: Record) -> str:
    """A sentence with the score that docs/records/ has for the baseline in this run's setting, if it has one."""

    def setting(record: Record) -> list[object]:
        return [record["fingerprint"], *(record["config"][name] for name in _SETTING)]

    tables = "cpu", "cpu/scarce", "full"  # of docs/results.md
    recorded = [read(path) for table in tables for path in HERE.glob(f"docs/records/{table}/baseline-seed*.json")]
    if not (scores := [record["val_bpb"] for record in recorded if setting(record) == setting(result)]):
        return ""
    seeds = (
        f"the mean of {len(scores)} seeds, from {min(scores):.4f} to {max(scores):.4f}" if scores[1:] else "one seed"
    )
    return f"the baseline's recorded score for this text, model size and steps: {np.mean(scores):.4f} ({seeds})"
