"""Rebuild our own tables and figures from the result files in docs/records/: python docs/build.py

Each table goes between <!-- its name --> and <!-- end -->, in the README or in a page under docs/.
"""

import csv
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

import bench  # noqa: E402
from extras.analysis import pairing, records, report, views  # noqa: E402
from extras.analysis.records import Record, Rows  # noqa: E402
from extras.analysis.report import Line  # noqa: E402
from journal import save_picture  # noqa: E402

RECORDS = DOCS / "records"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
POST = {name: bpb for name, bpb in report.ROWS.items() if bpb}
METHODS = {"spectral": "the rescaler", "loop": "looping", "shuffle": "shuffling"}
TEXTS = {"tinyshakespeare": "Tiny Shakespeare", "bovary": "Madame Bovary", "shakespeare": "Shakespeare"}
PAQ8PX = {"tinyshakespeare": 1.724, "bovary": 1.566, "shakespeare": 1.534}  # quoted; docs/recipe.md gives the method
FINDINGS_WIDTH = 64  # of the models in cpu/ladder, only these have several seeds


def load(folder: str) -> Rows:
    return records.load(RECORDS / "cpu" / folder)


def read_json(name: str) -> Record:
    return json.loads((RECORDS / f"{name}.json").read_bytes())


def runs(rows: Rows) -> list[Record]:
    return [record for seeds in rows.values() for record in seeds]


def precision(record: Record) -> str:
    return next((dtype for dtype in ("bfloat16", "float16") if dtype in record["hardware"]), "float32")


def with_hardware(lines: list[Line], some: list[Record]) -> str:
    """A table, and under it what its runs were trained on. Their result files have the details."""
    names = {record["hardware"].partition(",")[0] for record in some}
    processors = sorted({re.sub(r"\(R\)| Processor.*| \(AVX\w*\)", "", name) for name in names})
    precisions = sorted(set(map(precision, some)))
    return f"{report.table(lines)}\n\nTrained on {' or '.join(processors)}, in {' or '.join(precisions)}."


def scores(seeds: list[Record]) -> Line:
    return {f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in ("val", "test")}


# ---- The post's findings ----


def verdict(low: float, high: float, post: float) -> str:
    """Where the interval lies: against zero, and against the post's gain if it reports one."""
    if low > 0:
        return "hurts"
    falls_short = post < min(low, 0)
    if high < 0:
        return "helps, but less than in the post" if falls_short else "helps"
    return "no clear effect; at this scale, any gain is below the post's" if falls_short else "no clear effect"


def finding(method: str, row: list[Record], gaps: list[float], interval: tuple[float, float], post: float) -> Line:
    seeds = f"{len(gaps)} seeds" if len(gaps) > 1 else "one seed †"
    return {
        "method": method,
        "change in bpb, in the post": f"{post:+.4f}",
        "change here [95% interval]": pairing.show(float(np.mean(gaps)), interval),
        "our scale": f"{row[0]['config']['train_tokens']:,} tokens, {seeds}",
        "verdict": verdict(*interval, post),
    }


def method_finding(name: str, row: list[Record], baseline: list[Record]) -> Line:
    gaps = pairing.gaps(row, baseline)
    return finding(METHODS[name], row, gaps, pairing.over_seeds(gaps), POST[name] - POST["baseline"])


def ensemble_finding(row: list[Record]) -> Line:
    """Both scores are of the same weights, so with one seed there is still an interval, over the text."""
    gaps = [record["val_bpb"] - record["single"]["val_bpb"] for record in row]
    interval = pairing.over_seeds(gaps) if len(gaps) > 1 else pairing.over_text(row[0], row[0]["single"])
    post = POST["ensemble"] - POST[report.ENSEMBLE_OF]
    return finding(f"an ensemble of {len(row[0]['orders'])} orders", row, gaps, interval, post)


def findings() -> str:
    cpu, ladder = report.load(DOCS, "cpu"), load("ladder")
    lines = [method_finding(name, cpu[name], cpu["baseline"]) for name in METHODS]
    lines.append(ensemble_finding(cpu["ensemble"]))
    more = {name: ladder[f"{name}_width{FINDINGS_WIDTH}"] for name in ("baseline", "loop", "shuffle")}
    for amount, rows in ("less", load("scarce")), ("more", more):
        for name in "loop", "shuffle":
            line = method_finding(name, rows[name], rows["baseline"])
            lines.append(line | {"method": f"{METHODS[name]}, on {amount} text", "change in bpb, in the post": ""})

    legend = (
        "Each figure is a change in validation bits per byte, at each run's best checkpoint, so below zero is better.\n"
        "The ensemble is compared with the same shuffled model in its best single order, and the other methods with\n"
        "the baseline. A method helps or hurts only if its whole interval is on one side of zero."
    )
    if any("†" in line["our scale"] for line in lines):
        legend += "\n\n† This interval is over the validation text and not over seeds, so it holds only for that model."
    return f"{report.table(lines)}\n\n{legend}"


# ---- docs/results.md ----


def cpu_scores() -> str:
    rows, study = report.load(DOCS, "cpu"), load("study")
    rows |= {name: study[name] for name in ("loop_tuned", "baseline_long")}
    lines = [{"row": f"`{name}`", "seeds": str(len(seeds))} | scores(seeds) for name, seeds in rows.items()]
    return with_hardware(lines, runs(rows))


def comparisons() -> str:
    rows, lines = load("") | load("study"), []
    pairs = [
        ("loop_tuned", "baseline"),
        ("loop_tuned", "baseline_long"),
        ("shuffle", "baseline_long"),
        ("shuffle", "sorted"),
        ("permute", "baseline"),
        ("layerdrop", "baseline"),
        ("loop_in_place", "loop"),
    ]
    for name, control in pairs:
        line = {"comparison": f"`{name}` − `{control}`", "seeds": str(len(pairing.pairs(rows[name], rows[control])))}
        lines.append(
            line | {f"{split} gap": pairing.gap(rows[name], rows[control], split) for split in ("val", "test")}
        )
    return with_hardware(lines, [record for pair in pairs for name in pair for record in rows[name]])


def scarce() -> str:
    rows, ngram = load("scarce"), read_json("scarce_ngram")
    lines = [{"row": f"`{name}`"} | scores(seeds) for name, seeds in rows.items()]
    lines.append({"row": f"Kneser-Ney {ngram['n']}-gram"} | scores([ngram]))
    return with_hardware(lines, runs(rows))


def ladder() -> str:
    rows, lines = load("ladder"), []
    for width in sorted({record["config"]["n_embd"] for record in runs(rows)}):
        baseline = rows[f"baseline_width{width}"]
        line = {"tokens": f"{baseline[0]['config']['train_tokens']:,}", "width": str(width)}
        line["baseline's val bpb"] = pairing.mean_and_spread(baseline, "val_bpb")
        for name in "loop", "shuffle":
            row = rows.get(f"{name}_width{width}")
            gap = pairing.gap(row, baseline) if row else "not run"
            line[f"{METHODS[name]}'s gap"] = "in the README" if width == FINDINGS_WIDTH else gap
        lines.append(line)
    return with_hardware(lines, runs(rows))


def full_scale() -> str:
    rows, lines = report.load(DOCS, "full"), []
    for name in report.ROWS:
        ours = pairing.mean_and_spread(rows[name], "val_bpb") if name in rows else "not run"
        lines.append(
            {"row": f"`{name}`", "our val bpb": ours, "the post's": f"{POST[name]:.4f}" if name in POST else ""}
        )
    return with_hardware(lines, runs(rows)) if rows else report.table(lines)


def run_times() -> str:
    """A line for each config, and a column for each way of running it."""
    cpu, little = load(""), load("scarce")
    configs = {f"`{name}`": cpu[name] for name in report.ROWS if name in cpu}
    configs["`shuffle`"] += [read_json(path.stem) for path in sorted(RECORDS.glob("run-*-shuffle*.json"))]
    configs |= {f"`{name}` with `scarce`": little[name] for name in ("baseline", "loop", "shuffle")}
    lines = []
    for config, some in configs.items():
        minutes = defaultdict(list)
        for record in some:
            threads = "one thread" if "threads: 1," in record["hardware"] else "two threads"
            minutes[threads].append((precision(record), report.minutes(record)))
        line = {"config": config}
        for threads, times in sorted(minutes.items()):
            cells = []
            for dtype in sorted(dict(times), reverse=True):
                mean = np.mean([time for its_dtype, time in times if its_dtype == dtype])
                cells.append(f"{mean:.1f}" + ("" if dtype == "float32" else f" ({dtype})"))
            line[threads] = ", ".join(cells)
        lines.append(line)
    return with_hardware(lines, runs(configs))


def draw_curves(rows: Rows, name: str) -> None:
    first_seeds = [(METHODS.get(row, row), rows[row][0]) for row in ("baseline", "loop", "shuffle")]
    save_picture(report.curves(first_seeds), DOCS / "figures" / name)


# ---- The tuned recipe ----


def text_of(record: Record) -> str:
    """Its dataset, whatever the tokenizer."""
    return record["dataset"].partition("_")[0]


def recipe_runs() -> list[Record]:
    return sorted(runs(load("quick")), key=lambda record: list(TEXTS).index(text_of(record)))


def against_the_post() -> str:
    """Only scores at the post's own context and stride stand beside its figures."""
    lines = [
        {
            "model": f"`config/quick.py --minutes={record['config']['minutes']:g}`",
            "training": f"{report.minutes(record):.0f} minutes on two cores",
            "validation bpb": f"{record['val_bpb']:.4f}",
            "the net alone": f"{record['val_net_bpb']:.4f}",
        }
        for record in filter(records.is_as_post, map(records.as_post, recipe_runs()))
    ]
    for model, row in ("the post's best single model", "shuffle_5m"), ("the post's ensemble of 16 orders", "ensemble"):
        lines.append({"model": model, "training": "20,000 steps on a GPU", "validation bpb": f"{POST[row]:.4f}"})
    return report.table(lines)


def recipe_scores() -> str:
    some, lines = recipe_runs(), []
    for record in some:
        config = record["config"]
        lines.append(
            {
                "text": TEXTS[text_of(record)],
                "minutes": f"{report.minutes(record):.0f}",
                "blocks × width": f"{config['n_layer']} × {config['n_embd']}",
                "context, stride": f"{record['context']}, {record['stride']}",
                "val bpb": f"{record['val_bpb']:.4f}",
                "the net alone": f"{record['val_net_bpb']:.4f}",
            }
        )
    return with_hardware(lines, some)


def against_compressors() -> str:
    """A compressor learns as it reads, so only our adaptive scores stand beside it."""
    ppmd = read_json("ppmd-texts")["val_bpb"] | {"shakespeare": read_json("ppmd")["val_bpb"]}
    lines = [
        {
            "text": TEXTS[text_of(record)],
            "minutes": f"{report.minutes(record):.0f}",
            "ours, adaptive": f"{record['adaptive']['val_bpb']:.3f}",
            "paq8px (quoted)": f"{PAQ8PX[text_of(record)]:.3f}",
            "PPMd": f"{ppmd[text_of(record)]:.3f}",
        }
        for record in recipe_runs()
        if "adaptive" in record
    ]
    return report.table(lines)


def pieces() -> str:
    rows = load("pieces")
    control = rows.pop("all")
    worst_first = sorted(rows, key=lambda option: -rows[option][0]["val_bpb"])
    lines = [{"turned off": f"`{option}`", "val gap": pairing.gap(rows[option], control)} for option in worst_first]
    return with_hardware(lines, runs(rows))


# ---- docs/records/README.md and docs/speed.md ----


def fine_tuning() -> str:
    both, lines = runs(load("fine_tuning")), []
    for record in both:
        parent = record["parent"]
        line = {"starting model": f"`{Path(record['config']['init_from']).name}`" if parent else "none"}
        line["val bpb before"] = f"{parent['val_bpb']:.4f}" if parent else ""
        lines.append(line | {"after": f"{record['val_bpb']:.4f}"})
    return with_hardware(lines, both)


def explained() -> str:
    rows, lines = load("explain"), []
    for name, (record,) in rows.items():
        probe = record["probe"]
        lines.append(
            {
                "row": f"`{name}`",
                "in a random order": f"{np.mean(probe['permuted']) - probe['own_order']:+.4f}",
                "without one block": f"{np.mean(probe['left_out']) - probe['own_order']:+.4f}",
                "likeness": f"{views.pair_likeness(probe).mean():.2f}",
            }
        )
    return with_hardware(lines, runs(rows))


def benchmarks() -> str:
    return "\n\n".join(bench.table(read_json(path.stem)) for path in sorted(RECORDS.glob("bench-*.json")))


def timings() -> str:
    """The seconds of today's code, with those of the release in brackets."""
    lines: dict[str, Line] = defaultdict(dict)
    _, *rows = csv.reader((RECORDS / "timings.csv").read_text().splitlines())
    for model, command, size, today, release in rows:
        column = f"{model or 'scale'}, {size}×"
        lines[command] |= {"command": f"`{command.strip()}`", column: f"{float(today):.1f} ({float(release):.1f})"}
    columns = ["command", *(f"{model}, {size}×" for model in ("scale", "full", "quick") for size in (1, 10))]
    return report.table([dict.fromkeys(columns, "") | line for line in lines.values()])


def blocks() -> dict[str, str]:
    """The text for each marker, which is named after the function that makes it."""
    makers = [findings, cpu_scores, comparisons, scarce, ladder, full_scale, run_times]
    makers += [against_the_post, recipe_scores, against_compressors, pieces, fine_tuning, explained]
    makers += [benchmarks, timings]
    return {maker.__name__.replace("_", " "): maker() for maker in makers}


def fill(page: str, found: dict[str, str]) -> str:
    """The page with each of its tables rebuilt. A marker that has no table is a KeyError."""
    return re.sub(r"(?s)(<!-- ([^\n]*?) -->).*?<!-- end -->", lambda m: f"{m[1]}\n{found[m[2]]}\n<!-- end -->", page)


def main() -> None:
    found = blocks()
    for path in PAGES:
        page = path.read_text("utf-8")
        if (filled := fill(page, found)) != page:
            path.write_bytes(filled.encode())
    draw_curves(load(""), "cpu-curves.png")
    draw_curves(load("scarce"), "scarce.png")


if __name__ == "__main__":
    main()
