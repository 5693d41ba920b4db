"""Result files: one small JSON file per finished run, which tables and figures are built from. See docs/formats.md."""

import json
import math
import re
from pathlib import Path
from typing import Any

import checkpoint
import evaluate
import journal
import prepare
import system
from checkpoint import FORMAT_VERSION
from extras.options import Config
from source import short_hash
from system import InputError

_DEFAULTS = vars(Config())

Record = dict[str, Any]
Rows = dict[str, list[Record]]  # a row's name -> one record per seed


def write(path: Path, record: Record) -> None:
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.7g}"))
    rounded |= {"config": record["config"], "changes": record["changes"], "format_version": FORMAT_VERSION}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items()]
    system.write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _read_json(path: Path, remedy: str) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if record.get("format_version", 1) <= FORMAT_VERSION and record["config"] and record["val_bpb"]:
            return checkpoint.upgrade(record, path)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or not a result file; {remedy}") from error
    raise InputError(f"{path} has format {record['format_version']}, newer than this code reads; upgrade")


def read(path: Path) -> Record:
    record = _read_json(path, "move or delete it")
    if "fingerprint" not in record:
        raise InputError(f"{path} is a run's own result.json; write a result file with reproduce.py --record")
    return _completed(record)


def of_run(path: Path) -> Record:
    """What a run's folder tells without evaluating anything. An unfinished run has a "step" and no "val_bpb"."""
    if not path.is_dir():
        raise InputError(f"{path} is not a run's folder; give one that train.py wrote")
    if (path / "result.json").exists():
        state = checkpoint.read(checkpoint.locate(path))
        record = _read_json(path / "result.json", f"delete it, and write it again with: {journal.resume_command(path)}")
    else:
        state = checkpoint.read(path / "ckpt.pt")
        record = state["stats"] | {name: state[name] for name in ("config", "in_use", "step")}
    record["config"]["out_dir"] = str(path)
    evaluations = [row for row in checkpoint.read_log(path) if "train_bpb" in row and "val_bpb" in row]
    curve = [{name: value for name, value in row.items() if math.isfinite(value)} for row in evaluations]  # for JSON
    return _completed(record | {"seed": record["config"]["seed"], "fingerprint": state["fingerprint"], "curve": curve})


def _completed(record: Record) -> Record:
    """With defaults for the options that were added since, and without any removed ones that it never used."""
    kept = [*_DEFAULTS, *record["in_use"]]
    record["config"] = _DEFAULTS | {name: value for name, value in record["config"].items() if name in kept}
    return record | {"experiment": experiment_hash(record)}


def _options(record: Record) -> dict[str, Any]:
    """The config options that make the experiment. Defaults are left out, so that a new option changes nothing."""
    config, ignored = record["config"], Config.PLACE + Config.HOW
    return {name: value for name, value in config.items() if value != _DEFAULTS.get(name) and name not in ignored}


def experiment_hash(record: Record) -> str:
    """Of what was asked for, but for the seed: the options, the data, and any starting model or change on resuming."""
    asked = _options(record) | dict.fromkeys(record["by_clock"], "by the clock")
    shared = {name: value for name, value in sorted(asked.items()) if name not in ("seed", *Config.HOW)}
    return short_hash([shared, record["fingerprint"], record["fine_tuned_from"], record["changes"]])


def alike(a: Record, b: Record) -> bool:
    """Whether two runs are seeds of one experiment. The same --minutes can give models of different shapes."""
    shape = [*Config.marked("shapes_model"), "block_size"]
    same_shape = all(a["config"][name] == b["config"][name] for name in shape)
    return same_shape and (a["experiment"], a["code"]) == (b["experiment"], b["code"])


def differences(some: list[Record]) -> dict[str, list[str]]:
    """Each thing in which these runs differ, with its value in each."""
    names = sorted({name for record in some for name in _options(record)})
    found = {name: [str(record["config"].get(name, "-")) for record in some] for name in names}
    found["fine_tuned_from"] = [record["fine_tuned_from"] or "-" for record in some]
    change = "{what} from {from} to {to} at step {step}".format_map
    found["changed on resuming"] = [", ".join(map(change, record["changes"])) or "-" for record in some]
    found["data"] = [record["fingerprint"][:8] for record in some]
    found["code"] = [record["code"] or "unknown" for record in some]
    return {what: values for what, values in found.items() if len(set(values)) > 1}


def view(record: Record, scores: Record) -> Record:
    """The run, with other scores of it in place of its own."""
    own = ("val_bpb", "val_net", "val_stretch", "test_", "train_bpb", "as_post")
    return {key: value for key, value in record.items() if not key.startswith(own)} | scores


def as_post(record: Record) -> Record:
    """The run with its scores at the post's context and stride, if it has them."""
    return view(record, record["as_post"]) if "as_post" in record else record


def is_as_post(record: Record) -> bool:
    """Whether its scores compare with the post's."""
    same_text = prepare.has_the_posts_val(record["dataset"], record["val_bytes"])
    return same_text and record["stride"] == record["context"] == evaluate.POST_CONTEXT


def belongs(record: Record, row: list[Record]) -> bool:
    """Whether a run is a further seed of this row. An unfinished run stays alone."""
    return all(alike(record, run) and record["seed"] != run["seed"] and "step" not in record | run for run in row)


def add(rows: Rows, name: str, record: Record) -> str:
    """Returns the row's name. Runs that are not alike are never pooled: the later's row gets a *."""
    while not belongs(record, rows.setdefault(name, [])):
        name += "*"
    rows[name].append(record)
    return name


def row_of(path: Path) -> str:
    """The row that a result file's name puts it in."""
    return re.sub(r"-seed\d+$", "", path.stem)


def load(path: Path) -> Rows:
    """A folder's ROW-seedN.json files by row."""
    rows: Rows = {}
    for name, file in sorted((row_of(file), file) for file in path.glob("*.json")):
        add(rows, name, read(file))
    return rows
