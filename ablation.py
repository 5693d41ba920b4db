"""The tables of docs/record.md: the record's scores, and what each change that was tried for it is worth."""

import json
from pathlib import Path

import compare
import records
from records import Record

CONFIGS = {"cpu": "record_cpu", "full": "record"}  # by scale
_RECORDS = {"record_hour": "cpu", "record_cpu": "cpu", "record": "full"}  # every config that has a row, and its scale
_TO_BEAT = {  # by dataset: others' figures
    "shakespeare_gpt4_4096": "1.5449, the post's best (an ensemble, on a GPU)",
    "tinyshakespeare": "2.120, nanoGPT's (three minutes of an A100)",
}


def flags(record: Record) -> list[str]:
    _python, _script, *words = record["command"].split()
    return [word for word in words if not word.startswith("--seed=")]


def trial_lines(trials: dict[str, Record]) -> list[dict[str, str]]:
    """A trial is held against the latest of the earlier ones whose command it extends by the fewest flags."""
    lines = []
    for name, record in trials.items():
        own = flags(record)
        line = {"trial": name.replace("_", " "), "val bpb": f"{record['val_bpb']:.4f}"}
        line |= {"minutes": f"{compare.minutes(record):.1f}"}
        earlier = [(len(flags(r)), n) for n, r in trials.items() if n < name and flags(r) == own[: len(flags(r))]]
        if earlier:
            shared, parent = max(earlier)
            line |= {
                "against": parent.partition("_")[0],
                "adds": " ".join(f"`{flag}`" for flag in own[shared:]),
                "difference": f"{record['val_bpb'] - trials[parent]['val_bpb']:+.4f}",
                "95% over text": compare.over_text([record], [trials[parent]]),
            }
        lines.append(line)
    return lines


def score_lines(name: str, seeds: list[Record]) -> list[dict[str, str]]:
    """A line for each kind of score. An adaptive one's minutes are those of scoring val."""
    if not seeds:
        return [{"run": f"`{name}`", "kind": "static", "val bpb": "not run"}]
    lines = []
    for record in seeds:
        kinds = [(record, f"{compare.minutes(record):.1f} to train")]
        if adaptive := record.get("adaptive"):
            kinds.append((adaptive, f"{adaptive['val_seconds'] / 60:.1f} to score val"))
        for scores, minutes in kinds:
            line = {"run": f"`{name}`", "kind": scores["kind"], "stride": str(scores["stride"]), "minutes": minutes}
            line["context"] = f"{records._context(record | scores):,}"
            lines.append(line | held_out(scores))
    return lines


def held_out(scores: Record) -> dict[str, str]:
    return {f"{split} bpb": compare.mean_and_spread([scores], f"{split}_bpb") for split in ("val", "test")}


def scores_table(out: Path) -> str:
    rows = {}
    for name, scale in _RECORDS.items():
        folder = out / "records" / scale  # where reproduce.py puts it
        rows[name] = (records.load(folder / "record") | records.load(folder)).get(name, [])
    lines = [line for name, seeds in rows.items() for line in score_lines(name, seeds)]
    for path in out.glob("records/ppmd.json"):
        lines.append({"run": "PPMd, for scale", "kind": "adaptive"} | held_out(json.loads(path.read_bytes())))
    columns = ["run", "kind", "context", "stride", "val bpb", "test bpb", "minutes"]
    return compare.table(lines, columns) + compare.machines(rows)


def _quick_table(out: Path) -> str:
    """config/quick.py on each text, the longest budget first. Seeds stand apart, as the clock sets their steps."""
    found = records.load(out / "records/cpu/quick")
    rows = {f"{name}-seed{record['seed']}": [record] for name, seeds in found.items() for record in seeds}
    lines = []
    for (record,) in sorted(rows.values(), key=lambda row: -row[0]["config"]["minutes"]):
        to_beat = _TO_BEAT.get(record["dataset"], "")
        for path in out.glob(f"records/ppmd-{record['dataset']}.json"):
            to_beat = f"{json.loads(path.read_bytes())['val_bpb']:.4f}, PPMd's (adaptive)"
        line = {"command": f"`{record['command']}`", "minutes": f"{compare.minutes(record):.1f}"}
        line |= {"steps": f"{record['config']['max_iters']:,}", "context": f"{records._context(record):,}"}
        lines.append(line | {"static val bpb": f"{record['val_bpb']:.4f}", "to beat": to_beat})
    return compare.table(lines) + compare.machines(rows)


def _pieces_table(out: Path) -> str:
    """The ten-minute recipe without one key, against the whole recipe at the same seed and steps."""
    whole = records.load(out / "records/cpu/quick").get("shakespeare", [])
    rows, lines = records.load(out / "records/cpu/pieces"), []
    for key, seeds in sorted(rows.items(), key=lambda row: -row[1][0]["val_bpb"]):
        line = {"without": f"`{key}`", "val bpb": compare.mean_and_spread(seeds, "val_bpb")}
        line["difference"] = compare.spread(compare.gaps(seeds, whole), "+")
        line["95% over text"] = compare.over_text(seeds, whole)
        lines.append(line | {"minutes": f"{compare.minutes(seeds[0]):.1f}"})
    return compare.table(lines) + compare.machines(rows)


def blocks(out: Path) -> dict[str, str]:
    """The text for each marker."""
    rows = records.load(out / "records/cpu/search")
    lines = trial_lines({name: seeds[0] for name, seeds in rows.items()})
    columns = ["trial", "against", "adds", "val bpb", "difference", "95% over text", "minutes"]
    numbered = {name.partition("_")[0]: seeds for name, seeds in rows.items()}
    search = compare.table(lines, columns) + compare.machines(numbered)
    return {"record": scores_table(out), "quick": _quick_table(out), "pieces": _pieces_table(out), "search": search}
