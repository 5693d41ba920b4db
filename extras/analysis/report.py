"""Tables and curves of several runs, and OUT/results.md, which shows those of the result files in OUT/records/."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

import system
from extras.analysis import pairing, records
from extras.analysis.records import Record, Rows
from journal import save_picture

if TYPE_CHECKING:  # the tables do not need matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

HEADER = "<!-- reproduce.py writes this page, and replaces it each time. -->"
ENSEMBLE_OF = "shuffle_5m"
ROWS = {  # in the order in which they run, the most telling first, with the post's val bpb
    "baseline": 1.6054,
    "shuffle": 1.5779,
    "baseline_decay": None,  # the control that the post lacks; at full scale only
    "loop": 1.5842,
    "spectral": 1.6103,
    "shuffle_5m": 1.5551,
    "ensemble": 1.5449,
    "loop_2layer": 1.6223,
    "shared_ffn": 1.6200,
}

Line = dict[str, str]  # of a table, by column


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
    """A row's name as Markdown code, in which links and HTML are only text."""
    return "`" + re.sub(r"[`\\\s]", "_", name) + "`"


def _band(ax: "Axes", x: ArrayLike, by_seed: list, number: int) -> "Line2D":
    """Draw the mean over seeds, and a band from the lowest to the highest. `by_seed` has a list for each x."""
    colour, style = f"C{number}", ["-", "--", ":"][number // 10 % 3]  # there are ten colours
    ax.fill_between(x, list(map(min, by_seed)), list(map(max, by_seed)), color=colour, alpha=0.2, lw=0)
    ax.grid(alpha=0.25)
    return ax.plot(x, list(map(np.mean, by_seed)), color=colour, ls=style, marker=".", ms=4)[0]


def curves(rows: Rows, splits: tuple[str, ...] = ("val",)) -> "Figure":
    """Each row's curve against steps and against blocks run, with a pair of panels for each split."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 0.8 + 3.4 * len(splits)), layout="constrained")
    grid = figure.subplots(len(splits), 2, sharey="row", squeeze=False)
    lines = {}
    for split, (by_step, by_blocks) in zip(splits, grid, strict=True):
        key, late_scores = f"{split}_bpb", []
        for number, (name, seeds) in enumerate(rows.items()):
            logs = [{point["step"]: point[key] for point in r["curve"] if key in point} for r in seeds]
            steps = np.array(min(map(list, logs), key=lambda own: own[-1:]))  # timed seeds end at different steps
            scores = [[np.interp(step, list(log), list(log.values())) for log in logs] for step in steps]
            depth = np.mean([r["block_passes"] / max(1, r.get("step", r["config"]["max_iters"])) for r in seeds])
            _band(by_blocks, steps * depth, scores, number)
            lines[system.printable(name).replace("$", r"\$")] = _band(by_step, steps, scores, number)  # $ is a formula
            late_scores += map(max, scores[(len(scores) - 1) // 2 :])
        if late_scores:  # the first half of a curve may run off the top
            low, high = by_step.dataLim.ymin, max(late_scores)
            margin = 0.05 * (high - low) or 0.01
            by_step.set_ylim(low - margin, high + margin)
        by_step.set(xlabel="steps", ylabel=f"{split} bits per byte, during training")
        by_blocks.set(xlabel="blocks run (steps × mean depth)")
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    return figure


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


def _parts(name: str) -> tuple[str, str, int]:
    """A row's name as its config files, its flags, and its version: loop+dropout=0.1~2."""
    match = re.fullmatch(r"(?s)([^+]*?)(\+.*?)?(?:~(\d+))?\**", name)
    assert match
    return match[1], match[2] or "", int(match[3] or 0)


def load(out: Path, scale: str) -> Rows:
    """The post's rows, and then any others. A score is at the post's context and stride wherever there is one."""
    found: Rows = {}
    for name, seeds in records.load(out / "records" / scale).items():
        found[name] = seeds = list(map(records.as_post, seeds))
        if mixed := [records.view(r, r["ensemble"]) | {"single": r} for r in seeds if "ensemble" in r]:
            found[f"ensemble-{name}".replace(f"-{ENSEMBLE_OF}", "")] = mixed
    place = {name: i for i, name in enumerate(ROWS)}
    return {name: found[name] for name in sorted(found, key=lambda name: place.get(_parts(name)[0], len(place)))}


def _shared_code(seeds: list[Record]) -> str:
    """The part of the code's hash that leaves out what the row's own config files add."""
    return seeds[0]["code"].partition("+")[0]


def _control(name: str, rows: Rows) -> str:
    """The baseline, or else the first row: if possible, one with the same code, flags and further config files."""
    stem, flags, version = _parts(name)
    twin = "-".join(["baseline", *stem.split("-")[1:]]), flags

    def unlikeness(other: str) -> tuple[int, ...]:
        other_stem, other_flags, other_version = _parts(other)
        is_twin = (other_stem, other_flags) == twin != (stem, flags)
        is_earlier_version = (other_stem, other_flags) == (stem, flags) and other_version < version
        return (
            not other_stem.startswith("baseline"),
            other == name and version > 0,
            stem.startswith("baseline") and not is_earlier_version,  # an edited baseline's control is the unedited one
            _shared_code(rows[other]) != _shared_code(rows[name]),
            not is_twin,
            (other_stem, other_flags) != ("baseline", ""),
            abs(other_version - version),
        )

    return min(rows, key=unlikeness)


def _gap(name: str, rows: Rows) -> str:
    seeds, control = rows[name], _control(name, rows)
    if "single" in seeds[0]:  # an ensemble is compared with the same weights in their own order
        gaps = pairing.ensemble_gaps(seeds)
        interval = pairing.over_seeds(gaps) if gaps[1:] else pairing.over_text(seeds[0], seeds[0]["single"])
        return (
            pairing.show(float(np.mean(gaps)), interval) + " from its one order" + ("" if gaps[1:] else ", over text")
        )
    if control == name:
        return ""
    return pairing.gap(seeds, rows[control]) + ("" if control == "baseline" else f", against {quoted(control)}")


def _scores(name: str, rows: Rows) -> Line:
    seeds = rows[name]
    post = ROWS.get(_parts(name)[0]) if all(map(records.is_as_post, seeds)) else None
    return {
        "row": quoted(name) + (" †" if any(record.get("reused") for record in seeds) else ""),
        "seeds": str(len(seeds)),
        **{f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in ("train", "val", "test")},
        "val, net alone": pairing.mean_and_spread(seeds, "val_net_bpb") if "val_net_bpb" in seeds[0] else "",
        "val − baseline [95%]": _gap(name, rows),
        "the post's val": f"{post:.4f}" if post else "",
    }


def _method(name: str, seeds: list[Record]) -> Line:
    """How a row was trained and evaluated."""
    first = seeds[0]
    depths = "/".join(str(len(record["order"])) for record in seeds)
    return {
        "row": quoted(name),
        "code": _shared_code(seeds),
        "parameters": f"{first['parameters']:,}",
        "block passes": f"{np.mean([record['block_passes'] for record in seeds]):,.0f}",
        "minutes": f"{np.mean(list(map(minutes, seeds))):.1f}",
        "evaluated as": f"ensemble of {len(first['orders'])}" if "orders" in first else f"static, depth {depths}",
        "context, stride": f"{first['context']}, {first['stride']}",
        "hardware": " or ".join(sorted({f"{record['hardware']}, torch {record['torch']}" for record in seeds})),
    }


def summary(rows: Rows) -> str:
    """One scale's scores, and then a table of how they were obtained. What all rows share is listed once."""
    parts = [table([_scores(name, rows) for name in rows])]
    if "†" in parts[0]:
        parts.append("† Kept by `--reuse`, although the code has changed since it was trained.")
    methods = [_method(name, seeds) for name, seeds in rows.items()]
    if len({method["code"] for method in methods} - {""}) > 1:
        parts.append("**The rows were trained by different code.** `compare.py` on their result files shows how.")
    shared = {column: cell for column, cell in methods[0].items() if all(cell == m[column] for m in methods)}
    if methods[1:]:
        parts.append(table([method | dict.fromkeys(shared, "") for method in methods]))
    parts.append("\n".join(f"- {column}: {system.printable(cell)}" for column, cell in shared.items() if cell))
    return "\n\n".join(parts)


def make_room(out: Path) -> None:
    page = out / "results.md"
    content = page.read_bytes() if page.exists() else HEADER.encode()
    if b"<!-- table cpu -->" in content:  # a release once wrote only between such markers, and kept the user's notes
        page.rename(system.unused_name(out / "results.md.old"))
    elif HEADER.encode() not in content:
        raise system.not_ours(page, "give another --out")


def write(out: Path) -> None:
    make_room(out)
    page = f"{HEADER}\n# Results\n"
    for scale in "cpu", "full":
        if rows := load(out, scale):
            section, picture = f"\n## Scale: {scale}\n\n{summary(rows)}\n", f"figures/{scale}-curves.png"
            system.say(section)
            page += f"{section}\n![curves]({picture})\n"
            trained = {name: seeds for name, seeds in rows.items() if "single" not in seeds[0]}
            save_picture(curves(trained, ("val", "train")), out / picture)
    system.write_atomically(out / "results.md", page.encode())
    system.say(f"wrote {out / 'results.md'}")
