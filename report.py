"""Tables from the records in OUT/records/SCALE/, written between the markers in OUT/results.md."""

import json
from pathlib import Path

import numpy as np

import ablation
import bench
import compare
import figures
import records
import verdict
from cli import HERE
from explain import views
from ladder import chart
from records import Record, Rows
from settings import HOW_KEYS

DOCS = HERE / "docs"
END = "<!-- end -->"
SCALES = ("cpu", "full")
SECTIONS = ("table", "figures", "study")
ENSEMBLE_OF = "shuffle_5m"
ROWS = {  # the post's val bpb
    "baseline": 1.6054,
    "spectral": 1.6103,
    "loop": 1.5842,
    "shuffle": 1.5779,
    "shuffle_5m": 1.5551,
    "ensemble": 1.5449,
    "loop_2layer": 1.6223,
    "shared_ffn": 1.6200,
}


def load(out: Path, scale: str) -> Rows:
    """The post's rows in its order, run or not, and then any others."""
    rows: Rows = {name: [] for name in ROWS}
    for name, seeds in records.load(out / "records" / scale).items():
        rows[name] = seeds
        if mixed := [r | {"train_bpb": None} | r["ensemble"] for r in seeds if "ensemble" in r]:
            rows[name.replace(ENSEMBLE_OF, "ensemble")] = mixed
    return rows


def cells(name: str, rows: Rows) -> dict[str, str]:
    seeds = rows[name]
    labels = compare._labels(rows)
    row = {"row": compare._marked(labels.get(name, name), seeds), "val bpb": "not run"}
    row["the post's val"] = f"{ROWS[name]:.4f}" if name in ROWS else ""
    if not seeds:
        return row
    depths = "/".join(str(len(record["order"])) for record in seeds)
    # A row run with flags is held against the baseline with the same flags, if there is one.
    twin = "baseline" + name[len(name.partition("+")[0]) :]
    choices = [twin, "baseline", *rows] if twin != name else ["baseline", *rows]
    against = next(choice for choice in choices if rows.get(choice))
    other = [] if against == name else rows[against]
    gaps = compare.gaps(seeds, other)
    gap = f"{np.mean(gaps):+.4f} {compare.over_seeds(gaps)}" if gaps else ""
    return row | {
        "seeds": str(len(seeds)),
        "parameters": f"{seeds[0]['parameters']:,}",
        "block passes": f"{np.mean([record['block_passes'] for record in seeds]):,.0f}",
        "minutes": f"{np.mean([compare.minutes(record) for record in seeds]):.1f}",
        "scored as": f"ensemble of {len(seeds[0]['orders'])}" if "orders" in seeds[0] else f"static, depth {depths}",
        "stride": str(seeds[0]["stride"]),
        **{f"{split} bpb": compare.mean_and_spread(seeds, f"{split}_bpb") for split in ("train", "val", "test")},
        "val − baseline [95%]": f"{gap} from `{labels[against]}`" if gap and labels[against] != "baseline" else gap,
        "95% over text": compare.over_text(seeds, other),
    }


def whole_run(result: Record) -> dict[str, str]:
    return {
        "command": f"`{result['command']}`",
        "hardware": result["hardware"],
        "val bpb": f"{result['val_bpb']:.4f}",
        "minutes": f"{compare.minutes(result):.1f}",
        "of which scoring": f"{result['eval_seconds'] / result['seconds']:.0%}",
    }


def _speedups(result: Record) -> dict[str, str]:
    line = {"hardware": result["hardware"]}
    for row in result["rows"]:
        if (row["program"], row["path"]) == ("shuffle", "default"):
            line[f"scale {row['scale']}"] = f"{row['tokens_per_s']:,.0f} ({row['ratio']:.2f}x)"
    return line | {"rescaler": f"{result['rescaler_overhead']:+.0%}"}


def _explained(out: Path) -> str:
    """What evaluate.py --explain shows of a few runs, side by side."""
    rows, lines = records.load(out / "records/cpu/explain"), []
    for name, seeds in rows.items():
        probe = seeds[0]["probe"]
        own = probe["own_order"]
        line = {"run": f"`{name}`", "bpb": f"{own:.4f}"}
        for kind, part in probe["copying"].items():
            line[f"{kind} ({part['share']:.0%})"] = f"{part['bpb']:.4f}"
        line["in random order"] = f"{np.mean(probe['permuted']) - own:+.4f}"
        line["without a block"] = f"{np.mean(probe['left_out']) - own:+.4f}"
        lines.append(line | {"likeness": f"{views._pair_likeness(probe).mean():.2f}"})
    return compare.table(lines) + compare.machines(rows)


def _labelled(rows: Rows) -> Rows:
    labels = compare._labels(rows)
    return {labels.get(name, name): seeds for name, seeds in rows.items()}


def _shared_flags(rows: Rows) -> str:
    """The flags that the rows' names leave out, since all have the same value."""
    runs = {name: seeds[0] for name, seeds in rows.items() if seeds}
    varied = records._differences(list(runs.values()))
    flags = {key: r["config"][key] for name, r in runs.items() for key in compare._flags(name, r) if key not in varied}
    shared = " ".join(f"{key}={value}" for key, value in flags.items() if key not in HOW_KEYS)
    return f"\n\nEvery row has `{shared}`." if shared else ""


def _scale_blocks(out: Path, scale: str) -> dict[str, str]:
    rows = load(out, scale)
    if not any(rows.values()):
        return {"headline": f"Scale {scale}: not run.", "table": f"Scale {scale}: not run.", "figures": ""}
    scores = ["val bpb", "test bpb", "val − baseline [95%]"]
    costs = ["row", "seeds", "parameters", "block passes", "minutes", "scored as", "stride", "train bpb"]
    lines = [cells(name, rows) for name in rows if rows[name] or out.resolve() == DOCS]  # ours show what is lacking
    post = ["the post's val"] if any(line["the post's val"] for line in lines) else []
    labelled = _labelled(rows)
    notes = _shared_flags(rows) + compare._caveats(labelled)
    table = compare.table(lines, [*costs, *scores, "95% over text", *post])
    return {
        "headline": compare.table(lines, ["row", "seeds", *scores, *post]) + notes,
        "table": table + notes + compare.machines(labelled),
        "figures": "\n\n".join(f"![{name}](figures/{scale}-{name}.png)" for name in figures.plan(labelled)),
    }


def blocks(out: Path) -> dict[str, str]:
    """The text that belongs between each pair of markers."""
    found: dict[str, str] = {}
    for scale in SCALES:
        found |= {f"{name} {scale}": text for name, text in _scale_blocks(out, scale).items()}
        found |= verdict.Study(out, scale).blocks()
    benches = {path.stem: json.loads(path.read_bytes()) for path in sorted(out.glob("records/bench-*.json"))}
    found |= {name: bench.table(result) for name, result in benches.items()}
    found["speedups"] = compare.table([_speedups(result) for result in benches.values()])
    found["explained"] = _explained(out)
    results = [json.loads(path.read_bytes()) for path in sorted(out.glob("records/run-*.json"))]
    return found | ablation.blocks(out) | {"whole runs": compare.table([whole_run(result) for result in results])}


def _appendices(found: dict[str, str]) -> dict[Path, str]:
    """The long tables of our docs, as a page beside the records of each."""
    benches = "\n\n".join(text for name, text in found.items() if name.startswith("bench-"))
    pages = {
        "records": ("The benchmark", "speed.md", benches),
        "records/cpu/search": ("The search for the record", "record.md", found["search"]),
    }
    for scale in SCALES:
        if (DOCS / "records" / scale / "study").is_dir():
            pages[f"records/{scale}/study"] = f"The study, at scale {scale}", "results.md", found[f"study {scale}"]
    texts = {}
    for folder, (title, page, tables) in pages.items():
        docs = "/".join(".." for _ in folder.split("/"))
        source = f"`python reproduce.py --report` writes this page from the records. See [{page}]({docs}/{page})."
        tables = tables.replace("](figures/", f"]({docs}/figures/")
        texts[DOCS / folder / "README.md"] = f"# {title}\n\n{source}\n\n{tables}\n"
    return texts


def fill(page: str, found: dict[str, str]) -> str:
    for name, text in found.items():
        before, start, rest = page.partition(f"<!-- {name} -->")
        if start:
            page = f"{before}{start}\n{text}\n{END}{rest.split(END, 1)[-1]}"
    return page


def write(out: Path) -> None:
    found, page = blocks(out), out / "results.md"
    if not page.exists():
        markers = "\n## Scale: {0}\n" + "".join(f"\n<!-- {name} {{0}} -->{END}\n" for name in SECTIONS)
        page.write_text("# Results\n" + "".join(markers.format(scale) for scale in SCALES))
    ours = out.resolve() == DOCS
    for path in [*DOCS.glob("*.md"), HERE / "README.md"] if ours else [page]:
        path.write_text(fill(path.read_text("utf-8"), found), "utf-8")
    if ours:
        for path, text in _appendices(found).items():
            path.write_text(text, "utf-8")
    for scale in SCALES:
        verdict.Study(out, scale).draw(out / "figures")
        if any((rows := load(out, scale)).values()):
            figures.draw(_labelled(rows), out / "figures", scale)
            print(f"\nScale: {scale}\n\n{found[f'table {scale}']}\n")
    chart._write(out, ROWS["shuffle"] - ROWS["baseline"])
    print(f"wrote {page}, and its figures in {out / 'figures'}")
