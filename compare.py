"""Compare runs: what differs between them, a table of their scores, and their curves in one picture.

    python compare.py RUN RUN ...      # run folders or result files
    compare.runs(run, other_run)       # the same from Python

Runs that differ only in their seed make one row. A row is compared with the first, unless a row before it is its own
earlier version or is named baseline. The table and the picture are those of reproduce.py.
"""

import difflib
import re
import textwrap
from pathlib import Path
from typing import Any

import system  # isort: skip (first, since it says how to install any missing package)
import source
from checkpoint import Run
from extras.analysis import records, report
from extras.analysis.records import Record, Rows
from journal import save_picture
from system import InputError, say

_MOST_LINES = 100  # shown of the differences between two runs' code
_SEED = r"-seed\d+(\.json|-(cpu|full)-[\w+-]*)?$"  # what reproduce.py appends to a row's name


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


def _path(run: Run | str | Path) -> Path:
    """A run's folder, or a result file."""
    path = run.path if isinstance(run, Run) else Path(run)
    return path.parent if path.name in ("best.pt", "ckpt.pt", "result.json") else path


def _short_names(paths: list[Path]) -> list[str]:
    """As little of each path as keeps it distinct, and without its seed."""
    parts = [Path(re.sub(_SEED, "", str(path.resolve()))).parts for path in paths]
    names = []
    for own in parts:
        length = 1
        while any(other != own and other[-length:] == own[-length:] for other in parts):
            length += 1
        names.append("/".join(own[-length:]))
    return names


def runs(*given: Run | str | Path, control: str = "", csv: Path | None = None) -> Any:
    """Print how runs, run folders or result files compare, and write any CSV file. Returns their curves' figure."""
    paths = list(dict.fromkeys(map(_path, given)))
    if len(paths) < 2:
        raise InputError("there is only one run here; give two or more to compare")
    found = {str(path): records.read(path) if path.suffix == ".json" else records.of_run(path) for path in paths}
    rows: Rows = {}
    for path, name, record in zip(paths, _short_names(paths), found.values(), strict=True):
        if "step" in record:
            name += f" (unfinished, at step {record['step']})"
        row = records.add(rows, next((row for row in rows if records.belongs(record, rows[row])), name), record)
        if control and path == _path(control):
            control = row

    (first, (original, *_)), *others = rows.items()
    for name, seeds in others:
        varied = records.differences([seeds[0], original])
        listed = ", ".join(f"{what}={own} ({firsts})" for what, (own, firsts) in varied.items())
        say(
            textwrap.fill(
                f"{name} against {first}: {listed or 'nothing is known to differ'}", 120, subsequent_indent="    "
            )
        )
    say("")
    by_code: dict[str, str] = {}
    for name, record in found.items():
        by_code.setdefault(record["code"], name)
    unedited, *edited = by_code.values()
    for name in edited:
        _print_edits(unedited, name, found)

    shown = report.as_shown(rows)
    if finished := {name: seeds for name, seeds in shown.items() if "step" not in seeds[0]}:
        tables = report.lines(finished, control and report.find(control, finished))
        say(report.summary(*tables, for_terminal=True))
        say("\nA gap below 0 is better, and one seed's can be luck. reproduce.py trains several seeds of each config.")
        if csv:
            report.write_csv(*tables, csv)
            say(f"the table is in {csv}")
    return report.curves(shown, ("val", "train"))


def main(argv: list[str] | None = None) -> None:
    parser = system.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run's folder, or a result file")
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the picture (default: %(default)s)")
    parser.add_argument(
        "--control", default="", metavar="ROW", help="take every gap from this run, or row of the table"
    )
    args = parser.parse_intermixed_args(argv)
    if args.out.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out must end in .png, .svg or .pdf, not {args.out}")
    csv = args.out.with_name(f"{args.out.stem}-table.csv")
    save_picture(runs(*args.runs, control=args.control, csv=csv), args.out)
    say(f"the curves are in {args.out}")


if __name__ == "__main__":
    system.as_command(main)
