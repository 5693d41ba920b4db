"""The table and the figure of several runs, and OUT/results.md, which shows those of the result files in OUT/records/.

A row's name is its config files, then any flags, then its version if it was edited: loop-scarce+dropout=0.1~2.
"""

import csv
import io
import operator
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import system
from extras.analysis import pairing, records
from extras.analysis.records import Record, Rows
from journal import save_picture
from system import InputError, say

if TYPE_CHECKING:  # the tables do not need matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HEADER = "<!-- reproduce.py writes this page, and replaces it each time. -->"
FIRST_ROW = "records/first-row.txt"  # the one that was named first, so that --report gives the same table
ENSEMBLE_OF = "shuffle_5m"
ROWS = {  # in the order in which they run, the most telling first, with the post's val bpb
    "baseline": 1.6054,
    "shuffle": 1.5779,
    "baseline_tuned": None,  # the post lacks the four tuned rows, which run by default at full scale only
    "shuffle_tuned": None,
    "baseline_long": None,
    "loop": 1.5842,
    "loop_tuned": None,
    "spectral": 1.6103,
    "shuffle_5m": 1.5551,
    "ensemble": 1.5449,
    "loop_2layer": 1.6223,
    "shared_ffn": 1.6200,
}

_BASELINE, _TUNED_BASELINE = r"baseline\b", r"baseline_tuned\b"
_TUNED = r"(?!baseline_tuned)\w+_tuned\b|baseline_long\b"  # rows whose control is the tuned baseline
_FLAG = re.compile(r"\+[^+~*]*")  # in a row's name
_PARTS = re.compile(r"(?s)(.*?)(?: ± (\S+)| \[(\S+), (\S+)\])?(?: \((\w+ seeds?)\))?\Z")  # of a cell

Line = dict[str, str]  # of a table, by column
Points = dict[Any, list[float]]  # of a curve: each seed's score, by x
Series = list[tuple[str, Points]]  # with their names


def table(lines: list[Line], for_terminal: bool = False) -> str:
    """In Markdown, or in aligned columns. A column that is empty in every line is left out."""
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    cells = [columns, *([line.get(column, "") for column in columns] for line in lines)]
    # A cell may hold a file's name, and that must not start a line, a column or a terminal's command.
    cells = [[system.printable(cell).replace("\n", r"\n") for cell in row] for row in cells]
    if for_terminal:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    cells.insert(1, ["---"] * len(columns))
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells)


def quoted(name: str) -> str:
    """A name between backticks. Markdown then takes no link or HTML from it, and a spreadsheet no formula or date."""
    return "`" + re.sub(r"[`\\\s]", "_", system.printable(name)) + "`"


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


# ---- Rows ----


def _configs(name: str) -> str:
    return re.split("[+~*]", name)[0]


def _shared_flags(rows: Collection[str]) -> list[str]:
    return sorted(set.intersection(*(set(_FLAG.findall(name)) for name in rows)))


def _shortened(name: str, rows: Collection[str]) -> str:
    return _FLAG.sub(lambda flag: "" if flag[0] in _shared_flags(rows) else flag[0], name)


def as_shown(rows: Rows) -> Rows:
    """At the post's context and stride wherever all seeds have that score, and with a row for each ensemble."""
    found: Rows = {}
    for name, seeds in rows.items():
        as_post = all("as_post" in r for r in seeds)
        found[name] = [records.as_post(r) | {"own_bpb": r["val_bpb"]} for r in seeds] if as_post else seeds
        if mixed := [records.view(r, r["ensemble"]) | {"single": records.as_post(r)} for r in seeds if "ensemble" in r]:
            found[f"ensemble-{name}".replace(f"-{ENSEMBLE_OF}", "")] = mixed
    return found


def load(out: Path, scale: str) -> Rows:
    """The baselines, the row that was named first, the post's rows and any others. Numbers in names are in order."""
    found = records.load(out / "records" / scale)
    first = _configs((out / FIRST_ROW).read_text("utf-8")) if (out / FIRST_ROW).exists() else ""

    def place(name: str) -> tuple[int, int, str]:
        configs, padded = _configs(name), re.sub(r"(?<=[=~])\d+", lambda number: number[0].zfill(20), name)
        leading = [re.match(_BASELINE, name), re.match(_TUNED_BASELINE, name), configs == first, True]
        return list(map(bool, leading)).index(True), [*ROWS, configs].index(configs), padded

    return as_shown({name: found[name] for name in sorted(found, key=place)})


def find(control: str, names: Collection[str]) -> str:
    """The one row that has this name, with or without the flags that all share, or else this first config file."""
    same = {name for name in names if control in (name, _shortened(name, names))}
    matches = same or {name for name in names if name.startswith((f"{control}-", f"{control}+"))}
    if len(matches) != 1:
        raise InputError(f"--control {control} does not name one row; choose from {', '.join(sorted({*names}))}")
    return matches.pop()


def _default_control(name: str, rows: Rows) -> str:
    """Its own last version, or else the baseline that differs least, or else the first row."""
    names = list(rows)
    above = names[: names.index(name)]
    if versions := [row for row in above if name.startswith(row.partition("~")[0] + "~")]:
        return versions[-1]
    like_the_first = [row for row in above if _configs(row) == _configs(names[0])]  # its versions and swept values
    controls = [row for row in above if re.match(_BASELINE, row)] or like_the_first or [name]
    if re.match(_TUNED, name):
        controls = [row for row in names if re.match(_TUNED_BASELINE, row)] or controls
    own = rows[name][0]  # its code's hash begins with the baseline's if only its config file adds to that code
    return min(
        controls,
        key=lambda row: (len(records.differences([own, rows[row][0]])), rows[row][0]["code"] not in own["code"]),
    )


# ---- The table ----


def _score(seeds: list[Record], key: str) -> str:
    return pairing.mean_and_spread(seeds, key) if any(key in record for record in seeds) else ""


def _scores(name: str, rows: Rows, control: str) -> Line:
    seeds, gap, against = rows[name], "", ""
    if "single" in seeds[0]:  # an ensemble is compared with the same weights in their own order
        gap = pairing.mean_gap([r["val_bpb"] - r["single"]["val_bpb"] for r in seeds], len(seeds))
        against = "its one order"
    elif control != name:
        gap, against = pairing.gap(seeds, rows[control]), quoted(_shortened(control, rows))
    post = all(map(records.is_as_post, seeds)) and ROWS.get(_configs(name))
    return {
        "row": quoted(_shortened(name, rows)) + (" †" if any(record.get("reused") for record in seeds) else ""),
        "seeds": str(len(seeds)),
        **{f"{split} bpb": _score(seeds, f"{split}_bpb") for split in ("train", "val", "test")},
        "val, net alone": _score(seeds, "val_net_bpb"),
        "val gap [95%]": gap,
        "control": against,
        "the post's val": f"{post:.4f}" if post else "",
    }


def _method(name: str, rows: Rows) -> Line:
    """How a row was trained and evaluated."""
    seeds, first = rows[name], rows[name][0]
    depths = [str(len(record["order"])) for record in seeds]
    depth = depths[0] if len(set(depths)) == 1 else f"{', '.join(depths)} (one for each seed)"
    flags = "".join(_shared_flags(rows))
    return {
        "row": quoted(_shortened(name, rows)),
        "context, stride": f"{first['context']}, {first['stride']}",
        "val at its own context and stride": _score(seeds, "own_bpb"),
        "evaluated as": f"ensemble of {len(first['orders'])}" if "orders" in first else f"static, depth {depth}",
        "parameters": str(first["parameters"]),
        "blocks run": f"{np.mean([record['block_passes'] for record in seeds]):.0f}",
        "minutes": f"{np.mean(list(map(minutes, seeds))):.1f}",
        "flags": flags and quoted(flags),
        "code": quoted(first["code"] or "unknown"),
        "trained with": " or ".join(sorted({f"torch {r['torch']} on {r['hardware']}" for r in seeds})),
    }


def lines(rows: Rows, control: str = "") -> tuple[list[Line], list[Line]]:
    """Each row's scores with its gap from the control, which is a name in `rows`, and how they were obtained."""
    scores = [_scores(name, rows, control or _default_control(name, rows)) for name in rows]
    return scores, [_method(name, rows) for name in rows]


def summary(scores: list[Line], methods: list[Line], for_terminal: bool = False) -> str:
    """Both tables. What all rows share is listed once."""
    parts = [table(scores, for_terminal)]
    if "†" in parts[0]:
        parts.append("† Kept by `--reuse`, although the code has changed since it was trained.")
    shared = {column: cell for column, cell in methods[0].items() if all(cell == m[column] for m in methods)}
    if methods[1:]:
        parts.append(table([method | dict.fromkeys(shared, "") for method in methods], for_terminal))
    parts.append("\n".join(f"- {column}: {system.printable(cell)}" for column, cell in shared.items() if cell))
    return "\n\n".join(parts)


def write_csv(scores: list[Line], methods: list[Line], path: Path) -> None:
    """Both tables as one, with each spread and interval in columns of its own, so that a number is read as one."""
    found, columns = list(map(operator.or_, scores, methods)), []
    for name in found[0]:
        parts = [_PARTS.findall(line[name])[0] for line in found]
        for suffix, *cells in zip(["", " sd", " low", " high", " note"], *parts, strict=True):
            if any(cells):
                columns.append([name + suffix, *cells])
    csv.writer(text := io.StringIO()).writerows(zip(*columns, strict=True))
    system.write_atomically(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the mark to read UTF-8


# ---- The figure ----


def _draw(ax: "Axes", series: Series) -> None:
    """Each series' mean over seeds, in a band from the lowest seed to the highest."""
    for number, (name, points) in enumerate(series):
        x, scores = list(points), points.values()
        # To matplotlib, $ begins a formula, and a label that begins with _ is hidden.
        label = " " + system.printable(name).replace("$", r"\$")
        style = ".-" if number < 10 else "x--"  # there are ten colours
        ax.plot(x, list(map(np.mean, scores)), style, color=f"C{number}", label=label)
        ax.fill_between(x, list(map(min, scores)), list(map(max, scores)), color=f"C{number}", alpha=0.2, lw=0)
    ax.grid(alpha=0.25)


def _curve(seeds: list[Record], key: str, in_blocks: int) -> Points:
    """Each evaluation that all seeds had, at its mean step, since timed seeds differ in their steps."""
    depth = np.mean([r["block_passes"] / (r.get("step") or r["config"]["max_iters"]) for r in seeds])
    logs = [[point for point in record["curve"] if key in point] for record in seeds]
    return {
        np.mean([point["step"] for point in points]) * (depth if in_blocks else 1): [point[key] for point in points]
        for points in zip(*logs, strict=False)
    }


def _sweeps(rows: Rows) -> dict[str, Series]:
    """For each option, the rows of one code whose names differ only in its value."""
    groups: dict[tuple, Points] = defaultdict(dict)
    for name, seeds in rows.items():
        for flag, option in re.findall(r"(\+(\w+)=[^+~*]*)", name):
            group = groups[option, name.replace(flag, ""), seeds[0]["code"]]
            group[seeds[0]["config"].get(option)] = [record.get("val_bpb", np.nan) for record in seeds]
    found = defaultdict(list)
    for (option, name, _), points in groups.items():
        if len(points) > 1:  # as text, the values are evenly spaced, which also suits a geometric sweep
            found[option].append((name, {str(value): points[value] for value in sorted(points)}))
    return found


def curves(rows: Rows, splits: tuple[str, ...] = ("val",)) -> "Figure":
    """Each row's curve against steps and against blocks run, for each split, and each sweep's scores by its value."""
    from matplotlib.figure import Figure

    rows = {_shortened(name, rows): seeds for name, seeds in rows.items() if "single" not in seeds[0]}
    sweeps = _sweeps(rows)
    height = len(splits) + len(sweeps)
    inches = 9.5 + max(map(len, rows)) / 12, max(4, len(rows) / 4) * height  # with room for the legend
    figure = Figure(figsize=inches, layout="constrained")
    grid = figure.add_gridspec(height, 2)
    for number, split in enumerate(splits):
        ylabel = f"{split} bits per byte, during training"
        for in_blocks, xlabel in enumerate(["steps", "blocks run (steps × mean depth)"]):
            ax = figure.add_subplot(grid[number, in_blocks], xlabel=xlabel, ylabel=ylabel)
            series = [(name, _curve(seeds, f"{split}_bpb", in_blocks)) for name, seeds in rows.items()]
            _draw(ax, series)
            # The first half of a curve may run off the top.
            late = [max(scores) for _, points in series for scores in list(points.values())[(len(points) - 1) // 2 :]]
            low, high = ax.dataLim.ymin, max(late, default=0)
            if (margin := (high - low) / 20) > 0:
                ax.set_ylim(low - margin, high + margin)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for number, option in enumerate(sweeps, len(splits)):
        ax = figure.add_subplot(grid[number, :], xlabel=option, ylabel="val bits per byte, as in the table")
        _draw(ax, sweeps[option])
        ax.legend()
    return figure


# ---- The page ----


def make_room(out: Path) -> None:
    page = out / "results.md"
    if page.exists() and HEADER.encode() not in page.read_bytes():
        raise system.not_ours(page, "give another --out")


def write(out: Path, control: str, with_test: bool) -> None:
    """The page and its tables, and only then the pictures."""
    make_room(out)
    page, scales = f"{HEADER}\n# Results\n", {scale: rows for scale in ("cpu", "full") if (rows := load(out, scale))}
    for scale, rows in scales.items():
        say(f"\nScale: {scale}\n")
        if control and control not in rows:  # it may be still to come, or of the other scale
            say(f"note: {control} has no finished run at this scale, so it is not the control")
        scores, methods = lines(rows, control if control in rows else "")
        if not with_test:
            scores = [line | {"test bpb": ""} for line in scores]
        say(summary(scores, methods, for_terminal=True) + "\n")
        page += f"\n## Scale: {scale}\n\n{summary(scores, methods)}\n\n![curves](figures/{scale}-curves.png)\n"
        write_csv(scores, methods, out / f"tables/{scale}.csv")
    system.write_atomically(out / "results.md", page.encode())
    say(f"wrote {out / 'results.md'}, and its tables as CSV in {out / 'tables'}")
    try:
        for scale, rows in scales.items():
            save_picture(curves(rows, ("val", "train")), out / f"figures/{scale}-curves.png")
    except Exception as error:  # whatever matplotlib raises, the results stand
        say(f"note: the figures could not be drawn ({system.first_line(error)}); --report tries again")
