"""Compare runs: what differs between them, their scores with paired intervals, and their curves in one picture.

    python compare.py RUN RUN ...      # run folders, or records; each is held against the first

Runs that differ only in their seed are also pooled, for an interval over seeds.
"""

import argparse
import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

import cli
import figures
import records
from records import Record, Rows

RESAMPLES = 10_000
_ANGLES = 200_000  # points in the integral of Student's t


def table(lines: list[dict[str, str]], columns: list[str] | None = None) -> str:
    columns = columns or list(dict.fromkeys(column for line in lines for column in line))
    body = [[line.get(column, "") for column in columns] for line in lines]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [columns, ["---"] * len(columns), *body])


def machines(rows: Rows) -> str:
    names = defaultdict(list)
    for name, seeds in rows.items():
        for machine in sorted({f"{r['hardware']}, torch {r['torch']}" for r in seeds}):
            names[machine].append(f"`{name}`")
    return "".join(f"\n\nRun on {machine}: {', '.join(some)}." for machine, some in names.items())


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


def spread(values: list[float], sign: str = "") -> str:
    return f"{np.mean(values):{sign}.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "")


def mean_and_spread(row: list[Record], key: str) -> str:
    values = [record[key] for record in row if record.get(key) is not None]
    return spread(values) if values else "not scored"


def pairs(row: list[Record], other: list[Record]) -> list[tuple[Record, Record]]:
    """The runs of two rows that share a seed, a text and a stride."""
    return [(a, b) for a in row for b in other if all(a[key] == b[key] for key in ("seed", "fingerprint", "stride"))]


def _scored_pairs(row: list[Record], other: list[Record], split: str) -> list[tuple[Record, Record]]:
    return [(a, b) for a, b in pairs(row, other) if f"{split}_bpb" in a and f"{split}_bpb" in b]


def t_quantile(df: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(df) tan(angle), its density is cos(angle)^(df - 1)."""
    angles = (np.arange(_ANGLES) + 0.5) * (math.pi / 2 / _ANGLES)
    mass = np.cumsum(np.cos(angles) ** (df - 1))
    return math.sqrt(df) * math.tan(angles[mass.searchsorted(0.95 * mass[-1])])


def gaps(row: list[Record], other: list[Record], split: str = "val") -> list[float]:
    """The row's bpb less the other's, seed by seed."""
    return [a[f"{split}_bpb"] - b[f"{split}_bpb"] for a, b in _scored_pairs(row, other, split)]


def over_seeds(values: list[float]) -> str:
    """A 95% t interval for the mean."""
    if len(values) < 2:
        return "(one seed)"
    mean, half = np.mean(values), t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return f"[{mean - half:+.4f}, {mean + half:+.4f}]"


def bootstrap(row: list[Record], other: list[Record], split: str = "val") -> tuple[float, float]:
    """A 95% interval for the mean gap, from resampling stretches of the text. The seeds stay fixed."""
    key = f"{split}_stretch_bits"
    both = [(a, b) for a, b in pairs(row, other) if key in a and key in b]
    parts = np.mean([np.subtract(a[key], b[key]) / a[f"{split}_bytes"] for a, b in both], axis=0)
    resampled = np.random.default_rng(0).choice(parts, (RESAMPLES, len(parts))).sum(axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return low, high


def over_text(row: list[Record], other: list[Record], split: str = "val") -> str:
    return "[{:+.4f}, {:+.4f}]".format(*bootstrap(row, other, split)) if gaps(row, other, split) else ""


# Naming the rows of a table


def _labels(rows: Rows) -> dict[str, str]:
    """For each row that has runs: its config file's name, and what else sets it apart from the others."""
    # A row's seeds are alike, but some may be too old to have digests.
    runs = {name: max(seeds, key=lambda record: "code" in record) for name, seeds in rows.items() if seeds}
    stems = {name: name.partition("+")[0].rstrip("*") for name in runs}
    varied = records._differences(list(runs.values()))
    labels: dict[str, str] = {}
    for i, (name, record) in enumerate(runs.items()):
        namesakes = [runs[other] for other in runs if stems[other] == stems[name]]
        telling = {*_flags(name, record), *records._differences(namesakes), "resumed_with"} - {"seed"}
        if "dataset" in telling:
            telling.discard("data")
        parts = [f"{what}={values[i]}" for what, values in varied.items() if what in telling and values[i] != "-"]
        labels[name] = " ".join([stems[name], *parts])
        while list(labels.values()).count(labels[name]) > 1:
            labels[name] += "*"
    return labels


def _flags(name: str, record: Record) -> list[str]:
    """The keys that a row was given as flags."""
    keys = re.findall(r"(\w+)=", f"{name} {record.get('command', '')}")
    return [key for key in dict.fromkeys(keys) if key in record["config"] and key not in ("seed", "scale")]


def _marked(label: str, seeds: list[Record]) -> str:
    return f"`{label}` †" if any(record.get("outdated") for record in seeds) else f"`{label}`"


def _caveats(rows: Rows) -> str:
    """What a reader must know about the code behind a table's rows."""
    notes = []
    if outdated := {file for seeds in rows.values() for r in seeds for file in r.get("outdated", [])}:
        notes.append(f"† Trained before a change to {', '.join(sorted(outdated))}.")
    users: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # file -> digest -> rows
    for name, seeds in rows.items():
        if len({bool(record.get("code")) for record in seeds}) > 1:
            notes.append(f"Some seeds of `{name}` kept no digest of their code, and are taken as unchanged.")
        for record in seeds:
            for file, digest in record.get("code", {}).items():
                if file == "programs.py":  # each sampler has a digest of its own
                    file = f"{file} (for {records._program(record)})"
                users[file][digest].add(f"`{name}`")
    for file, versions in users.items():
        if len(versions) > 1:
            groups = "; another, ".join(", ".join(sorted(names)) for names in versions.values())
            notes.append(f"**The rows differ in {file}.** One version trained {groups}.")
    return "".join(f"\n\n{note}" for note in notes)


# The command


def _against(record: Record, first: Record) -> dict[str, str]:
    """One run's scores and its gap from the first, or why there is none."""
    if "val_bpb" not in record:
        return {"note": f"unfinished, at step {record['step']} of {record['config']['max_iters']}"}
    line = {f"{split} bpb": f"{record[f'{split}_bpb']:.4f}" for split in ("train", "val")}
    if record is first:
        return line
    if record["fingerprint"] != first["fingerprint"]:
        return line | {"note": "not paired: another text or tokenizer"}
    if record["stride"] != first["stride"]:
        return line | {"note": f"not paired: stride {record['stride']} against {first['stride']}"}
    if record["seed"] != first["seed"]:
        line["note"] = "another seed, whose luck is part of the gap"
    row = [record | {"seed": first["seed"]}]  # stretches of text pair up, whatever the seeds
    return line | {"val gap": spread(gaps(row, [first]), "+"), "95% over text": over_text(row, [first])}


def _pooled(runs: dict[str, Record]) -> list[dict[str, str]]:
    """A line for each experiment, over its seeds. A second run of the same seed adds nothing, and is left out."""
    rows: Rows = {}
    for name, record in runs.items():
        row = next((row for row in rows.values() if records._belongs(record, row)), None)
        if row is None:
            rows[name] = [record]
        elif record["seed"] not in [other["seed"] for other in row]:
            row.append(record)
    if all(len(row) == 1 for row in rows.values()):
        return []
    lines, first = [], next(iter(rows.values()))
    for name, row in rows.items():
        line = {"runs like": name, "seeds": ",".join(str(r["seed"]) for r in row)}
        line["val bpb"] = mean_and_spread(row, "val_bpb")
        if row is not first:
            found = gaps(row, first)
            line["val gap"] = f"{np.mean(found):+.4f}" if found else "not paired"
            line["95% over shared seeds"] = over_seeds(found) if found else ""
        lines.append(line)
    return lines


def _print_table(lines: list[dict[str, str]]) -> None:
    columns = sorted(dict.fromkeys(column for line in lines for column in line), key=lambda column: column == "note")
    cells = [columns, *([line.get(column, "") for column in columns] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run's folder, or a record")
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the picture (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)
    runs = {str(path): records.read(path) if path.suffix == ".json" else records._of_run(path) for path in args.runs}
    if len(runs) < 2:
        raise cli.InputError("there is only one run here; give two or more to compare")
    if args.out.suffix not in (".png", ".svg", ".pdf"):
        raise cli.InputError(f"--out must end in .png, .svg or .pdf, not {args.out}")

    if varied := records._differences(list(runs.values())):
        _print_table([{"what differs": what} | dict(zip(runs, values, strict=True)) for what, values in varied.items()])
    else:
        print("No key, data or code is known to differ.\n")
    if unknown := [name for name, record in runs.items() if not record.get("code")]:
        print(f"The code cannot be compared for {', '.join(unknown)}: no digest was kept.\n")

    finished = {name: record for name, record in runs.items() if "val_bpb" in record}
    first = next(iter(finished or runs))
    lines = [{"run": name} | _against(record, runs[first]) for name, record in runs.items()]
    _print_table(lines)
    if pooled := _pooled(finished):
        _print_table(pooled)
    if any("val gap" in line for line in lines):
        print(f"Gaps are from {first}, and below 0 is better. An interval over text says nothing of other seeds.")
    figures._draw_runs(runs, args.out)
    print(f"the curves are in {args.out}")


if __name__ == "__main__":
    cli.run(main)
