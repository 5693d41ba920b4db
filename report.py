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
from records import Record, Rows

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
    row = {"row": f"`{name}`", "val bpb": "not run", "the post's val": f"{ROWS[name]:.4f}" if name in ROWS else ""}
    if not seeds:
        return row
    depths = "/".join(str(len(record["order"])) for record in seeds)
    # A row run with flags is held against the baseline with the same flags, if there is one.
    twin = "baseline" + name[len(name.partition("+")[0]) :]
    against = twin if rows.get(twin) and twin != name else "baseline"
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
        "val − baseline [95%]": f"{gap} from `{against}`" if gap and against != "baseline" else gap,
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


def blocks(out: Path) -> dict[str, str]:
    """The text that belongs between each pair of markers."""
    scores = ["val bpb", "test bpb", "val − baseline [95%]"]
    costs = ["row", "seeds", "parameters", "block passes", "minutes", "scored as", "stride", "train bpb"]
    found = {}
    for scale in SCALES:
        rows = load(out, scale)
        lines = [cells(name, rows) for name in rows]
        found[f"headline {scale}"] = compare.table(lines, ["row", "seeds", *scores, "the post's val"])
        found[f"table {scale}"] = compare.table(lines, [*costs, *scores, "95% over text", "the post's val"])
        found[f"table {scale}"] += compare.machines(rows)
        found[f"figures {scale}"] = "\n\n".join(f"![{name}](figures/{scale}-{name}.png)" for name in figures.plan(rows))
        found |= verdict.Study(out, scale).blocks()
    for path in out.glob("records/bench-*.json"):
        found[path.stem] = bench.table(json.loads(path.read_bytes()))
    results = [json.loads(path.read_bytes()) for path in sorted(out.glob("records/run-*.json"))]
    return found | ablation.blocks(out) | {"whole runs": compare.table([whole_run(result) for result in results])}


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
    for path in [*DOCS.glob("*.md"), HERE / "README.md"] if out.resolve() == DOCS else [page]:
        path.write_text(fill(path.read_text("utf-8"), found), "utf-8")
    for scale in SCALES:
        verdict.Study(out, scale).draw(out / "figures")
        if any((rows := load(out, scale)).values()):
            figures.draw(rows, out / "figures", scale)
            print(f"\nScale: {scale}\n\n{found[f'table {scale}']}\n")
    print(f"wrote {page}, and its figures in {out / 'figures'}")
