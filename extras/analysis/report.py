"""Tables from the records in OUT/records/SCALE/, written between the markers in OUT/results.md."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from extras.analysis import figures, pairing, records
from extras.analysis.records import Record, Rows
from extras.corpus.reading import some
from settings import HOW_KEYS
from support import files, scoring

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


def _labels(rows: Rows) -> dict[str, str]:
    """For each row that has runs: its config file's name, and what else sets it apart from the others."""
    runs = {name: seeds[0] for name, seeds in rows.items() if seeds}
    stems = {name: name.partition("+")[0].rstrip("*") for name in runs}
    varied = records.differences(list(runs.values()))
    labels: dict[str, str] = {}
    for i, (name, record) in enumerate(runs.items()):
        namesakes = [runs[other] for other in runs if stems[other] == stems[name]]
        telling = {*_flags(name, record), *records.differences(namesakes), "resumed_with"} - {"seed", "configs"}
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


def marked(label: str, seeds: list[Record]) -> str:
    return f"`{label}` †" if any(record.get("outdated") for record in seeds) else f"`{label}`"


def _caveats(rows: Rows) -> str:
    """What a reader must know about the code behind a table's rows."""
    notes = []
    if outdated := {file for seeds in rows.values() for r in seeds for file in r.get("outdated", [])}:
        notes.append(f"† Trained before a change to {some(sorted(outdated))}.")
    if edited := records.edited([seeds[0] for seeds in rows.values() if seeds]):
        notes.append(f"**The rows differ in {some(list(edited))}.** `compare.py` on their records shows how.")
    return "".join(f"\n\n{note}" for note in notes)


def _stem(name: str) -> str:
    return name.partition("+")[0].rstrip("*")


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
    return {name: [records.as_post(record) or record for record in found[name]] for name in in_order}


def _control(name: str, rows: Rows) -> str:
    """The baseline, or else the first row: if possible, one of the same code and with the same flags."""
    flags = name.rstrip("*").removeprefix(_stem(name))
    twin = "-".join(["baseline", *_stem(name).split("-")[1:]]) + flags

    def unlikeness(other: str) -> tuple[bool, ...]:
        is_twin = other.rstrip("*") == twin and twin != name.rstrip("*")
        edited = bool(records.edited([rows[name][0], rows[other][0]]))
        return not _stem(other).startswith("baseline"), edited, not is_twin, other.rstrip("*") != "baseline"

    return min((other for other in rows if rows[other]), key=unlikeness)


def cells(name: str, rows: Rows) -> dict[str, str]:
    seeds, labels, post = rows[name], _labels(rows), ROWS.get(_stem(name))
    line = {"row": marked(labels.get(name, name), seeds), "val bpb": "not run"}
    if post and all(
        r["stride"] == records.context(r) == scoring.POST_CONTEXT and records.of_the_posts_text(r) for r in seeds
    ):
        line["the post's val"] = f"{post:.4f}"
        line["val − the post's"] = f"{np.mean([r['val_bpb'] for r in seeds]) - post:+.4f}" if seeds else ""
    if not seeds:
        return line
    if (against := _control(name, rows)) != name:
        gap, other = pairing.gap(seeds, rows[against]), labels[against]
        line["val − baseline [95%]"] = gap if other == "baseline" else f"{gap} from `{other}`"
        line["95% over text"] = pairing.over_text(seeds, rows[against])
    if before := rows.get(f"{name}*"):
        line["val − before the change"] = f"{pairing.gap(seeds, before)} {pairing.over_text(seeds, before)}".strip()
    depths = "/".join(str(len(record["order"])) for record in seeds)
    return line | {
        "seeds": str(len(seeds)),
        "parameters": f"{seeds[0]['parameters']:,}",
        "block passes": f"{np.mean([record['block_passes'] for record in seeds]):,.0f}",
        "minutes": f"{np.mean([minutes(record) for record in seeds]):.1f}",
        "scored as": f"ensemble of {len(seeds[0]['orders'])}" if "orders" in seeds[0] else f"static, depth {depths}",
        "context, stride": f"{records.context(seeds[0])}, {seeds[0]['stride']}",
        **{f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in ("train", "val", "test")},
    }


def labelled(rows: Rows) -> Rows:
    labels = _labels(rows)
    return {labels.get(name, name): seeds for name, seeds in rows.items()}


def _shared_flags(rows: Rows) -> str:
    """The flags that the rows' names leave out, since all have the same value."""
    runs = {name: seeds[0] for name, seeds in rows.items() if seeds}
    varied = records.differences(list(runs.values()))
    flags = {key: r["config"][key] for name, r in runs.items() for key in _flags(name, r) if key not in varied}
    shared = " ".join(f"{key}={value}" for key, value in flags.items() if key not in HOW_KEYS)
    return f"\n\nEvery row has `{shared}`." if shared else ""


def blocks(out: Path) -> dict[str, str]:
    """The text that belongs between each pair of markers."""
    columns = ["row", "seeds", "parameters", "block passes", "minutes", "scored as", "context, stride"]
    columns += ["train bpb", "val bpb", "test bpb", "val − baseline [95%]", "95% over text"]
    columns += ["val − before the change", "the post's val", "val − the post's"]
    found = {}
    for scale in SCALES:
        rows = load(out, scale)
        lines, named = [cells(name, rows) for name in rows], labelled(rows)
        text = table(lines, [column for column in columns if any(column in line for line in lines)])
        notes = _shared_flags(rows) + _caveats(named) + machines(named)
        found[f"table {scale}"] = text + notes if rows else f"Scale {scale}: not run."
        found[f"figures {scale}"] = "\n\n".join(f"![{n}](figures/{scale}-{n}.png)" for n in figures.plan(named))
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
            figures.draw(labelled(rows), out / "figures", scale)
    print(f"wrote {page}, and its figures in {out / 'figures'}")


def benchmark(result: dict[str, Any]) -> str:
    lines = ["| scale | program | path | batch | tokens/s | ratio | of matmul peak | peak memory | start-up |"]
    lines.append("|---" * 9 + "|")
    for row in result["rows"]:
        memory = f"{row['peak_memory_gb']:.2f} GB" if row["peak_memory_gb"] else "not measured"
        lines.append(
            "| {scale} | {program} | {path} | {batch_size} | {tokens_per_s:,.0f} | {ratio:.2f} | {share_of_peak:.0%} "
            "| {memory} | {startup_s:.0f} s |".format(memory=memory, **row)
        )
    peak = f"matmul peak {result['matmul_peak_gflops']:,.0f} GFLOP/s"
    lines.append(f"\n{result['hardware']}; {peak}; torch {result['torch']}.")
    if "speedup" in result:
        lines.append(
            f"At scale {result['scale']}, shuffle's speedup is {result['speedup']:.2f}, "
            f"and the rescaler adds {result['rescaler_overhead']:.0%} to a step of the stack."
        )
    return "\n".join(lines)
