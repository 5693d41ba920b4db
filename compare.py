"""Compare runs: what differs between them, their scores with paired intervals, and their curves in one picture.

    python compare.py RUN RUN ...      # run folders, or records; each is held against the first

Runs that differ only in their seed are also pooled, for an interval over seeds.
"""

import difflib
from pathlib import Path

from extras.analysis import figures, pairing, records
from extras.analysis.records import Record, Rows
from support import cli, source

_MOST_LINES = 60  # shown of each file's differences


def _against(record: Record, first: Record) -> dict[str, str]:
    """One run's scores and its gap from the first, or why there is none."""
    if "val_bpb" not in record:
        return {"note": f"unfinished, at step {record['step']} of {record['config']['max_iters']}"}
    line = {f"{split} bpb": f"{record[f'{split}_bpb']:.4f}" for split in ("train", "val")}
    line["steps"] = f"{record['config']['max_iters']:,}"
    if record is first:
        return line
    if reason := pairing.why_not(record, first):
        return line | {"note": reason}
    if record["seed"] != first["seed"]:
        line["note"] = "another seed, whose luck is part of the gap"
    row = [record | {"seed": first["seed"]}]  # stretches of text pair up, whatever the seeds
    return line | {
        "val gap": pairing.spread(pairing.gaps(row, [first]), "+"),
        "95% over text": pairing.over_text(row, [first]),
    }


def _pooled(runs: dict[str, Record]) -> list[dict[str, str]]:
    """A line for each experiment, over its seeds. A second run of the same seed adds nothing, and is left out."""
    rows: Rows = {}
    for name, record in runs.items():
        row = next((row for row in rows.values() if records.alike(record, row[0])), None)
        if row is None:
            rows[name] = [record]
        elif record["seed"] not in [other["seed"] for other in row]:
            row.append(record)
    if all(len(row) == 1 for row in rows.values()):
        return []
    lines, first = [], next(iter(rows.values()))
    for name, row in rows.items():
        line = {"runs like": name, "seeds": ",".join(str(r["seed"]) for r in row)}
        line["val bpb"] = pairing.mean_and_spread(row, "val_bpb")
        if row is not first:
            line["val gap [95% over shared seeds]"] = pairing.gap(row, first)
        lines.append(line)
    return lines


def _print_table(lines: list[dict[str, str]]) -> None:
    columns = sorted(dict.fromkeys(column for line in lines for column in line), key=lambda column: column == "note")
    cells = [columns, *([line.get(column, "") for column in columns] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()


def _print_edits(runs: dict[str, Record]) -> None:
    """The lines in which each version of a file differs from the first."""
    for file, digests in records.edited(list(runs.values())).items():
        texts: dict[str, tuple[str, str | None]] = {}  # by digest: a run that had it, and its text
        for (name, record), digest in zip(runs.items(), digests, strict=True):
            if digest and texts.get(digest, ("", None))[1] is None:
                texts[digest] = name, source.find(file, digest, Path(record["config"]["out_dir"]))
        (first, old), *others = texts.values()
        for name, new in others:
            if old is None or new is None:
                print(f"{file} differs, but no copy of it was found for {first if old is None else name}.\n")
                continue
            names = f"{file} of {first}", f"{file} of {name}"
            lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), *names, n=1, lineterm=""))
            more = [f"... and {len(lines) - _MOST_LINES} more lines"] if len(lines) > _MOST_LINES else []
            print("\n".join([*lines[:_MOST_LINES], *more, ""]))


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run's folder, or a record")
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the picture (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)
    runs = {str(path): records.read(path) if path.suffix == ".json" else records.of_run(path) for path in args.runs}
    if len(runs) < 2:
        raise cli.InputError("there is only one run here; give two or more to compare")
    if args.out.suffix not in (".png", ".svg", ".pdf"):
        raise cli.InputError(f"--out must end in .png, .svg or .pdf, not {args.out}")

    if varied := records.differences(list(runs.values())):
        _print_table([{"what differs": what} | dict(zip(runs, values, strict=True)) for what, values in varied.items()])
    else:
        print("No key, data or code is known to differ.\n")
    if unknown := [name for name, record in runs.items() if not record.get("code")]:
        print(f"The code cannot be compared for {', '.join(unknown)}: no digest was kept.\n")
    _print_edits(runs)

    finished = {name: record for name, record in runs.items() if "val_bpb" in record}
    first = next(iter(finished or runs))
    lines = [{"run": name} | _against(record, runs[first]) for name, record in runs.items()]
    _print_table(lines)
    if pooled := _pooled(finished):
        _print_table(pooled)
    if any("val gap" in line for line in lines):
        print(f"Gaps are from {first}, and below 0 is better. An interval over text says nothing of other seeds.")
    figures.draw_runs(runs, args.out)
    print(f"the curves are in {args.out}")


if __name__ == "__main__":
    cli.run(main)
