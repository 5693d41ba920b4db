"""Compare runs: what differs between them, their scores, and their curves in one picture.

    python compare.py RUN RUN ...      # run folders or result files; each is compared with the first
    compare.runs(run, other_run)       # the same from Python

Runs that differ only in their seed are also pooled, for an interval over seeds.
"""

import difflib
from pathlib import Path
from typing import Any

import source
import system
from checkpoint import Run
from extras.analysis import pairing, records, report
from extras.analysis.records import Record, Rows
from journal import save_picture
from system import InputError, say

_MOST_LINES = 100  # shown of the differences between two runs' code


def _against(record: Record, first: Record) -> dict[str, str]:
    """One run's scores and its gap from the first, or why there is none."""
    if "val_bpb" not in record:
        return {"note": f"unfinished, at step {record['step']} of {record['config']['max_iters']}"}
    line = {f"{split} bpb": f"{record[f'{split}_bpb']:.4f}" for split in ("train", "val")}
    line["val, net alone"] = f"{record['val_net_bpb']:.4f}" if "val_net_bpb" in record else ""
    line["steps"] = f"{record['config']['max_iters']:,}"
    if record is first:
        return line
    if reason := pairing.why_not(record, first):
        return line | {"note": reason}
    line["val gap"] = f"{record['val_bpb'] - first['val_bpb']:+.4f}"
    line["note"] = "one seed" if record["seed"] == first["seed"] else "another seed, whose luck is part of the gap"
    return line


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
    columns = sorted(dict.fromkeys(name for line in lines for name in line), key=lambda name: name == "note")
    say(report.table([dict.fromkeys(columns, "") | line for line in lines], for_terminal=True) + "\n")


def _code(name: str, record: Record) -> Path | None:
    """The copy in the run's folder. Another run may have taken the folder that a result file names."""
    folder = Path(record["config"]["out_dir"])
    if (folder / "source").is_dir() and (Path(name).is_dir() or records.alike(record, records.of_run(folder))):
        return folder / "source"
    return None


def _print_edits(first: str, second: str, runs: dict[str, Record]) -> None:
    """The lines in which two runs' copies of the code differ."""
    old, new = (source.read(code) if (code := _code(name, runs[name])) else {} for name in (first, second))
    if not (old and new):
        return say(f"The code of {second} differs, but no copy was found for {second if old else first}.\n")
    lines: list[str] = []
    for file in sorted(old | new, key=lambda name: (name not in old or name not in new, "/" in name)):
        # What a config file of only one run sets is in the table of options, unless it also defines a sampler.
        both = old.get(file, b"") + new.get(file, b"")
        only_sets_options = file.startswith("config/") and not (file in old and file in new) and b"sampler" not in both
        if not only_sets_options and source.digest(old.get(file, b"")) != source.digest(new.get(file, b"")):
            before, after = (copy.get(file, b"").decode(errors="replace").splitlines() for copy in (old, new))
            lines += difflib.unified_diff(before, after, f"{file} of {first}", f"{file} of {second}", n=1, lineterm="")
    more = [f"... and {len(lines) - _MOST_LINES} more lines"] if len(lines) > _MOST_LINES else []
    say("\n".join([*lines[:_MOST_LINES], *more, ""]))


def _print_more_seeds(runs: dict[str, Record]) -> None:
    """The commands for three seeds of each. They use each run's copy of the code, and so keep any edit between them."""
    say("A gap between single runs can be luck. For three seeds of each, and an interval:")
    commands, folders = [], []
    for name, record in runs.items():
        code = _code(name, record)
        if not code or "arguments" not in record:
            return say("  " + system.command("reproduce", "CONFIG.py", "OTHER_CONFIG.py", "--seeds", "1,2,3"))
        arguments = []
        for i, word in enumerate(record["arguments"]):
            copies = [code / "config" / f"{number}{Path(word).name}" for number in (f"{i}-", "")]
            arguments.append(word if word.startswith("--") else next(filter(Path.exists, copies), word))
        folders.append(name)
        has_seed = [] if record["changes"] else [record["seed"]]  # a run that changed on resuming is like no other
        for seed in sorted({1, 2, 3}.difference(has_seed)):
            folders.append(f"{code.parent}-seed{seed}")
            commands.append(
                system.command("train", *arguments, f"--seed={seed}", f"--out_dir={folders[-1]}", code=code)
            )
    say("\n".join(f"  {command}" for command in [*dict.fromkeys(commands), system.command("compare", *folders)]))


def _path(run: Run | str | Path) -> Path:
    """A run's folder, or a result file."""
    path = run.path if isinstance(run, Run) else Path(run)
    return path.parent if path.name in ("best.pt", "ckpt.pt", "result.json") else path


def runs(*given: Run | str | Path) -> Any:
    """Print how runs, run folders or result files compare with the first of them. Returns their curves' figure."""
    paths = [_path(run) for run in given]
    found = {str(path): records.read(path) if path.suffix == ".json" else records.of_run(path) for path in paths}
    if len(found) < 2:
        raise InputError("there is only one run here; give two or more to compare")

    if varied := records.differences(list(found.values())):
        _print_table(
            [{"what differs": what} | dict(zip(found, values, strict=True)) for what, values in varied.items()]
        )
    else:
        say("No config option, data or code is known to differ.\n")
    by_code: dict[str, str] = {}
    for name, record in found.items():
        by_code.setdefault(record["code"], name)
    original, *edited = by_code.values()
    for name in edited:
        _print_edits(original, name, found)

    finished = {name: record for name, record in found.items() if "val_bpb" in record}
    first = next(iter(finished or found))
    lines = [{"run": name} | _against(record, found[first]) for name, record in found.items()]
    _print_table(lines)
    if pooled := _pooled(finished):
        _print_table(pooled)
    if any("val gap" in line for line in lines):
        say(f"Gaps are from {first}, and below 0 is better.")
        if not pooled:
            _print_more_seeds(finished)
    return report.curves({name if name in finished else f"{name} (unfinished)": [r] for name, r in found.items()})


def main(argv: list[str] | None = None) -> None:
    parser = system.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run's folder, or a result file")
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the picture (default: %(default)s)")
    args = parser.parse_intermixed_args(argv)
    if args.out.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out must end in .png, .svg or .pdf, not {args.out}")
    save_picture(runs(*args.runs), args.out)
    say(f"the curves are in {args.out}")


if __name__ == "__main__":
    system.run(main)
