"""Tables from the records in OUT/records/SCALE/, written between the markers in OUT/results.md."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from extras.analysis import figures, pairing, records
from extras.analysis.records import Record, Rows
from support import files

END = "<!-- end -->"
SCALES = ("cpu", "full")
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


def table(lines: list[dict[str, str]], for_terminal: bool = False) -> str:
    """In Markdown, or in aligned columns. A column that is empty in every line is left out."""
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    body = [[line.get(column, "") for column in columns] for line in lines]
    if not for_terminal:
        return "\n".join("| " + " | ".join(cells) + " |" for cells in [columns, ["---"] * len(columns), *body])
    widths = [max(map(len, column)) for column in zip(columns, *body, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in [columns, *body])


def machines(rows: Rows) -> str:
    names = defaultdict(list)
    for name, seeds in rows.items():
        for machine in sorted({f"{r['hardware']}, torch {r['torch']}" for r in seeds}):
            names[machine].append(f"`{name}`")
    return "".join(f"\n\nRun on {machine}: {', '.join(some)}." for machine, some in names.items())


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


def _parts(name: str) -> tuple[str, str, int]:
    """A row's name as its config files, its flags, and its version: loop+dropout=0.1~2."""
    match = re.fullmatch(r"([^+]*?)(\+.*?)?(?:~(\d+))?\**", name)
    assert match
    return match[1], match[2] or "", int(match[3] or 0)


def _stem(name: str) -> str:
    return _parts(name)[0]


def load(out: Path, scale: str) -> Rows:
    """The post's rows, and then any others. A score is at the post's context and stride wherever there is one."""
    found: Rows = {}
    for name, seeds in records.load(out / "records" / scale).items():
        found[name] = seeds
        if mixed := [records.view(r, r["ensemble"]) for r in seeds if "ensemble" in r]:
            found[f"ensemble-{name}".replace(f"-{ENSEMBLE_OF}", "")] = mixed
    if scale == "full":  # this is the post's table, so show what is lacking
        found |= {name: [] for name in ROWS.keys() - map(_stem, found)}
    place = {name: i for i, name in enumerate(ROWS)}
    in_order = sorted(found, key=lambda name: place.get(_stem(name), len(place)))
    return {name: list(map(records.as_post, found[name])) for name in in_order}


def _shared_code(seeds: list[Record]) -> str:
    """The part of the code's hash that leaves out what the row's own config files add."""
    return seeds[0]["code"].partition("+")[0]


def _control(name: str, rows: Rows) -> str:
    """The baseline, or else the first row: if possible, one with the same code, flags and further config files."""
    stem, flags, version = _parts(name)
    twin = "-".join(["baseline", *stem.split("-")[1:]]), flags

    def unlikeness(other: str) -> tuple[int, ...]:
        other_stem, other_flags, other_version = _parts(other)
        other_code = _shared_code(rows[other]) != _shared_code(rows[name])
        is_twin = (other_stem, other_flags) == twin != (stem, flags)
        is_plain = (other_stem, other_flags) == ("baseline", "")
        return (
            not other_stem.startswith("baseline"),
            other_code,
            not is_twin,
            not is_plain,
            abs(other_version - version),
        )

    return min((other for other in rows if rows[other]), key=unlikeness)


def _gap(name: str, other: str, rows: Rows) -> str:
    """The paired difference between two rows, or nothing if the other is missing or the same."""
    if other == name or not rows.get(other):
        return ""
    return pairing.gap(rows[name], rows[other]) + ("" if other == "baseline" else f" from `{other}`")


def cells(name: str, rows: Rows) -> dict[str, str]:
    seeds, (stem, flags, version) = rows[name], _parts(name)
    post = ROWS.get(stem) if all(map(records.is_as_post, seeds)) else None
    if not seeds:
        return {"row": f"`{name}`", "val bpb": "not run", "the post's val": f"{post:.4f}" if post else ""}
    first, control = seeds[0], _control(name, rows)
    depths = "/".join(str(len(record["order"])) for record in seeds)
    previous = stem + flags + (f"~{version - 1}" if version > 1 else "")
    return {
        "row": f"`{name}`" + (" †" if any(record.get("reused") for record in seeds) else ""),
        "code": _shared_code(seeds) if len({_shared_code(row) for row in rows.values() if row} - {""}) > 1 else "",
        "seeds": str(len(seeds)),
        "parameters": f"{first['parameters']:,}",
        "block passes": f"{np.mean([record['block_passes'] for record in seeds]):,.0f}",
        "minutes": f"{np.mean([minutes(record) for record in seeds]):.1f}",
        "evaluated as": f"ensemble of {len(first['orders'])}" if "orders" in first else f"static, depth {depths}",
        "context, stride": f"{first['context']}, {first['stride']}",
        **{f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in ("train", "val", "test")},
        "val, net alone": pairing.mean_and_spread(seeds, "val_net_bpb") if "val_net_bpb" in first else "",
        "val − baseline [95%]": _gap(name, control, rows),
        "95% over text": pairing.over_text(seeds, rows[control]) if control != name else "",
        "val − previous version": _gap(name, previous, rows),
        "the post's val": f"{post:.4f}" if post else "",
        "val − the post's": f"{np.mean([record['val_bpb'] for record in seeds]) - post:+.4f}" if post else "",
    }


def blocks(out: Path) -> dict[str, str]:
    """The text that belongs between each pair of markers."""
    found = {}
    for scale in SCALES:
        rows = load(out, scale)
        lines = [cells(name, rows) for name in rows]
        columns = {name: "" for line in sorted(lines, key=len, reverse=True) for name in line}  # as in a full row
        text = table([columns | line for line in lines])
        if "†" in text:
            text += "\n\n† Kept by `--reuse`, although the code has changed since it was trained."
        if any(line.get("code") for line in lines):
            text += "\n\n**The rows were trained by different code.** `compare.py` on their result files shows how."
        found[f"table {scale}"] = text + machines(rows) if rows else f"Scale {scale}: not run."
        found[f"figures {scale}"] = "\n\n".join(f"![{n}](figures/{scale}-{n}.png)" for n in figures.plan(rows))
    return found


def fill(page: str, found: dict[str, str]) -> str:
    for name, text in found.items():
        before, start, rest = page.partition(f"<!-- {name} -->")
        if start:
            page = f"{before}{start}\n{text}\n{END}{rest.split(END, 1)[-1]}"
    return page


def refuse_foreign(out: Path) -> None:
    if (page := out / "results.md").exists() and b"<!-- table cpu -->" not in page.read_bytes():
        raise files.not_ours(page, "give another --out")


def write(out: Path) -> None:
    refuse_foreign(out)
    found, page = blocks(out), out / "results.md"
    sections = (f"\n## Scale: {s}\n\n<!-- table {s} -->{END}\n\n<!-- figures {s} -->{END}\n" for s in SCALES)
    text = page.read_text("utf-8") if page.exists() else "# Results\n" + "".join(sections)
    files.write_atomically(page, fill(text, found).encode())
    for scale in SCALES:
        if any((rows := load(out, scale)).values()):
            print(f"\nScale: {scale}\n\n{found[f'table {scale}']}\n")
            figures.draw(rows, out / "figures", scale)
    print(f"wrote {page}, and its figures in {out / 'figures'}")


def benchmark(result: dict[str, Any]) -> str:
    lines = [
        {name: row[name] for name in ("scale", "program", "path")}
        | {
            "batch": str(row["batch_size"]),
            "tokens/s": f"{row['tokens_per_s']:,.0f}",
            "ratio": f"{row['ratio']:.2f}",
            "of matmul peak": f"{row['share_of_peak']:.0%}",
            "peak memory": f"{row['peak_memory_gb']:.2f} GB" if row["peak_memory_gb"] else "not measured",
            "start-up": f"{row['startup_s']:.0f} s",
        }
        for row in result["rows"]
    ]
    peak = f"matmul peak {result['matmul_peak_gflops']:,.0f} GFLOP/s"
    text = f"{table(lines)}\n\n{result['hardware']}; {peak}; torch {result['torch']}."
    if "speedup" in result:
        text += (
            f"\nAt scale {result['scale']}, shuffle's speedup is {result['speedup']:.2f}, "
            f"and the rescaler adds {result['rescaler_overhead']:.0%} to a step of the baseline."
        )
    return text
