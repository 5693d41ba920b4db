"""Tables from the records in OUT/records/SCALE/, written between the markers in OUT/results.md."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import bench
import figures
from cli import HERE, InputError
from measure import FORMAT_VERSION
from settings import experiment

Record = dict[str, Any]
Rows = dict[str, list[Record]]  # a row's name -> one record per seed

DOCS = HERE / "docs"
END = "<!-- end -->"
SCALES = ("cpu", "full")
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


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not a record; delete it and run reproduce.py again") from error
    if newer:
        raise InputError(f"{path} has format {record['format_version']}, newer than this code reads; upgrade")
    return record


def recipe(record: Record) -> object:
    return experiment(record["config"] | {"seed": 0}), record["fingerprint"]


def load(out: Path, scale: str) -> Rows:
    """The post's rows in its order, run or not, and then any others."""
    rows: Rows = defaultdict(list, {name: [] for name in ROWS})
    for path in sorted(out.glob(f"records/{scale}/*.json")):
        record = read(path)
        name = path.stem.rpartition("-seed")[0]
        while rows[name] and recipe(rows[name][0]) != recipe(record):  # only some seeds were redone after an edit
            name += "*"
        rows[name].append(record)
        if "ensemble" in record:
            rows[name.replace(ENSEMBLE_OF, "ensemble")].append(record | {"train_bpb": None} | record["ensemble"])
    return dict(rows)


def t_quantile(df: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(df) tan(angle), its density is cos(angle)^(df - 1)."""
    angles = (np.arange(200_000) + 0.5) * (math.pi / 2 / 200_000)
    mass = np.cumsum(np.cos(angles) ** (df - 1))
    return math.sqrt(df) * math.tan(angles[mass.searchsorted(0.95 * mass[-1])])


def mean_and_spread(records: list[Record], key: str) -> str:
    values = [record[key] for record in records if record.get(key) is not None]
    if not values:
        return "not scored"
    return f"{np.mean(values):.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "")


def paired_difference(records: list[Record], baseline: list[Record]) -> str:
    """Val bpb less the baseline's of the same seed (and text and stride), with a 95% t interval."""
    base = {(r["seed"], r["fingerprint"], r["stride"]): r["val_bpb"] for r in baseline}
    gaps = [r["val_bpb"] - base[key] for r in records if (key := (r["seed"], r["fingerprint"], r["stride"])) in base]
    if not gaps or records is baseline:
        return ""
    if len(gaps) == 1:
        return f"{gaps[0]:+.4f} (one seed)"
    mean, half = np.mean(gaps), t_quantile(len(gaps) - 1) * np.std(gaps, ddof=1) / math.sqrt(len(gaps))
    return f"{mean:+.4f} [{mean - half:+.4f}, {mean + half:+.4f}]"


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


def cells(name: str, rows: Rows) -> dict[str, str]:
    records = rows[name]
    row = {"row": f"`{name}`", "val bpb": "not run", "the post's val": f"{ROWS[name]:.4f}" if name in ROWS else ""}
    if not records:
        return row
    depths = "/".join(str(len(record["order"])) for record in records)
    # A row run with flags is held against the baseline with the same flags, if there is one.
    twin = "baseline" + name[len(name.partition("+")[0]) :]
    against = twin if rows.get(twin) and twin != name else "baseline"
    gap = paired_difference(records, rows[against])
    return row | {
        "seeds": str(len(records)),
        "parameters": f"{records[0]['parameters']:,}",
        "block passes": f"{np.mean([record['block_passes'] for record in records]):,.0f}",
        "minutes": f"{np.mean([minutes(record) for record in records]):.1f}",
        "scored as": f"ensemble of {len(records[0]['orders'])}"
        if "orders" in records[0]
        else f"static, depth {depths}",
        "stride": str(records[0]["stride"]),
        **{f"{split} bpb": mean_and_spread(records, f"{split}_bpb") for split in ("train", "val", "test")},
        "val − baseline [95%]": f"{gap} from `{against}`" if gap and against != "baseline" else gap,
    }


def table(rows: Rows, columns: list[str]) -> str:
    body = [[cells(name, rows).get(column, "") for column in columns] for name in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in [columns, ["---"] * len(columns), *body])


def whole_runs(results: list[Record]) -> str:
    lines = ["| command | hardware | val bpb | minutes | of which scoring |", "|---" * 5 + "|"]
    for r in results:
        cost = f"{minutes(r):.1f} | {r['eval_seconds'] / r['seconds']:.0%}"
        lines.append(f"| `{r['command']}` | {r['hardware']} | {r['val_bpb']:.4f} | {cost} |")
    return "\n".join(lines)


def blocks(out: Path) -> dict[str, str]:
    """The text that belongs between each pair of markers."""
    scores = ["val bpb", "test bpb", "val − baseline [95%]", "the post's val"]
    costs = ["row", "seeds", "parameters", "block passes", "minutes", "scored as", "stride", "train bpb"]
    found = {"headline": table(load(out, "cpu"), ["row", "seeds", *scores])}
    for scale in SCALES:
        rows = load(out, scale)
        machines = sorted({f"{r['hardware']}, torch {r['torch']}" for records in rows.values() for r in records})
        found[f"table {scale}"] = table(rows, costs + scores) + "".join(f"\n\nRun on {name}." for name in machines)
        found[f"figures {scale}"] = "\n\n".join(f"![{name}](figures/{scale}-{name}.png)" for name in figures.plan(rows))
    for path in out.glob("records/bench-*.json"):
        found[path.stem] = bench.table(json.loads(path.read_bytes()))
    found["whole runs"] = whole_runs([json.loads(path.read_bytes()) for path in sorted(out.glob("records/run-*.json"))])
    return found


def fill(page: str, found: dict[str, str]) -> str:
    for name, text in found.items():
        before, start, rest = page.partition(f"<!-- {name} -->")
        if start:
            page = f"{before}{start}\n{text}\n{END}{rest.split(END, 1)[-1]}"
    return page


def write(out: Path) -> None:
    found, page = blocks(out), out / "results.md"
    if not page.exists():
        markers = "\n## Scale: {0}\n\n<!-- table {0} --><!-- end -->\n\n<!-- figures {0} --><!-- end -->\n"
        page.write_text("# Results\n" + "".join(markers.format(scale) for scale in SCALES))
    for path in [*DOCS.glob("*.md"), HERE / "README.md"] if out.resolve() == DOCS else [page]:
        path.write_text(fill(path.read_text("utf-8"), found), "utf-8")
    for scale in SCALES:
        if any((rows := load(out, scale)).values()):
            figures.draw(rows, out / "figures", scale)
            print(f"\nScale: {scale}\n\n{found[f'table {scale}']}\n")
    print(f"wrote {page}, and its figures in {out / 'figures'}")
