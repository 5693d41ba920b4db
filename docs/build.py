"""Rebuild our own tables and figures from the result files in docs/records/: python docs/build.py

Each table goes between <!-- its name --> and <!-- end -->, in the README or in a page under docs/.
"""

import csv
import itertools
import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

from extras.analysis import pairing, records, report, views  # noqa: E402
from extras.analysis.records import Record, Rows  # noqa: E402
from extras.analysis.report import Line  # noqa: E402
from journal import save_picture  # noqa: E402
from settings import Config  # noqa: E402

RECORDS = DOCS / "records"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
POST = {name: bpb for name, bpb in report.ROWS.items() if bpb}
METHODS = {"shuffle": "shuffling", "loop": "looping", "spectral": "the rescaler"}
TEXTS = {
    "shakespeare": "Shakespeare",
    "tinyshakespeare": "Tiny Shakespeare",
    "bovary": "Madame Bovary",
    "opticks": "Opticks",
}
PAQ8PX = {"tinyshakespeare": 1.724, "bovary": 1.566, "shakespeare": 1.534}  # quoted; docs/recipe.md gives the method
POST_TOKENS, POST_WIDTH = 1_806_050, Config.n_embd  # the defaults are the post's baseline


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


def larger_sizes() -> list[Rows]:
    """The rows at each size above that of config/cpu.py, from the smallest."""
    by_width: dict[int, Rows] = defaultdict(dict)
    for name, seeds in load("ladder").items():
        method, _, width = name.partition("_width")
        by_width[int(width)][method] = seeds
    return [by_width[width] for width in sorted(by_width)]


def by_size() -> list[Rows]:
    """The rows at each size of training text, from the smallest."""
    return [load("scarce"), load(""), *larger_sizes()]


def size(rows: Rows, option: str) -> int:
    return rows["baseline"][0]["config"][option]


def verdict(low: float, high: float) -> str:
    if low > 0:
        return "hurts"
    if high < 0:
        return "helps"
    return f"no effect larger than {math.ceil(1000 * max(-low, high)) / 1000:.3f}"


def finding(method: str, post: float, tokens: int, gaps: list[float]) -> Line:
    interval = pairing.over_seeds(gaps)
    return {
        "method": method,
        "in the post, on 1.8M tokens": f"{post:+.4f}",
        "our tokens": f"{tokens:,}",
        "seeds": str(len(gaps)),
        "our change [95% interval]": pairing.show(float(np.mean(gaps)), interval),
        "verdict": verdict(*interval),
    }


def findings() -> str:
    """Every comparison that has several seeds. The post's figure stands once for each method."""
    lines: list[Line] = []
    sizes = by_size()
    for name, method in METHODS.items():
        for rows in sizes:
            gaps = pairing.gaps(rows.get(name, []), rows["baseline"])
            if len(gaps) > 1:
                line = finding(method, POST[name] - POST["baseline"], size(rows, "train_tokens"), gaps)
                is_first = all(earlier["method"] != method for earlier in lines)
                lines.append(line if is_first else line | {"method": "", "in the post, on 1.8M tokens": ""})
    cpu = report.load(DOCS, "cpu")
    ensembles, post = cpu["ensemble-shuffle"], POST["ensemble"] - POST[report.ENSEMBLE_OF]
    gaps = pairing.ensemble_gaps(ensembles)
    return report.table([*lines, finding("the ensemble", post, size(cpu, "train_tokens"), gaps)])


def draw_findings() -> None:
    figure, sizes = Figure(figsize=(9, 4.6), layout="constrained"), by_size()
    ax = figure.add_subplot(xscale="log", xlim=(9e3, 3e6))
    ax.set_ylabel("val bits per byte, minus the baseline's\n(below zero is better)")
    ax.axhline(0, color="black", lw=0.8)
    for name, colour, nudge in ("shuffle", "C3", 1.02), ("loop", "C0", 0.98):  # so that the bars do not overlap
        points = []
        for rows in filter(lambda rows: name in rows, sizes):
            tokens, gaps = nudge * size(rows, "train_tokens"), pairing.gaps(rows[name], rows["baseline"])
            mean = float(np.mean(gaps))
            half_interval = mean - pairing.over_seeds(gaps)[0] if gaps[1:] else None
            ax.errorbar(tokens, mean, half_interval, fmt="o", c=colour, mfc=colour if gaps[1:] else "white", capsize=3)
            points.append((tokens, mean))
        ax.plot(*zip(*points, strict=True), c=colour, label=METHODS[name], zorder=1)
        ax.plot(POST_TOKENS, POST[name] - POST["baseline"], "*", c=colour, mfc="white", ms=13)
    ax.plot([], "o", c="grey", label="our mean over seeds, with its 95% interval")
    ax.plot([], "o", c="grey", mfc="white", label="ours, one seed")
    ax.plot([], "*", c="grey", mfc="white", ms=13, label="the post's figure, one seed")
    ax.legend(loc="lower center")

    # Each label gives the model's width, and a dotted line marks where that changes.
    ticks = [(size(rows, "train_tokens"), size(rows, "n_embd")) for rows in sizes] + [(POST_TOKENS, POST_WIDTH)]
    ax.set_xticks([tokens for tokens, _ in ticks], [f"{tokens:,}\nwidth {width}" for tokens, width in ticks], size=8)
    ax.minorticks_off()
    for (tokens, width), (more_tokens, next_width) in itertools.pairwise(ticks):
        if width != next_width:
            ax.axvline(math.sqrt(tokens * more_tokens), color="grey", ls=":", lw=0.8)
    ax.set_xlabel("tokens of training text (the model grows at each dotted line)")
    save_picture(figure, DOCS / "figures/findings.png")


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
    rows, ngram, lines = load("scarce"), read_json("scarce_ngram"), []
    for name, seeds in rows.items():
        val = [record["val_bpb"] for record in seeds]
        line = {"row": f"`{name}`", "seeds": str(len(seeds)), "median val bpb": f"{np.median(val):.4f}"}
        lines.append(line | {"range": f"{min(val):.3f} to {max(val):.3f}"} | scores(seeds))
    lines.append({"row": f"Kneser-Ney {ngram['n']}-gram"} | scores([ngram]))
    return with_hardware(lines, runs(rows))


def ladder() -> str:
    sizes, lines = larger_sizes(), []
    for rows in sizes:
        line = {"tokens": f"{size(rows, 'train_tokens'):,}", "width": str(size(rows, "n_embd"))}
        line["seeds"] = str(len(rows["baseline"]))
        for name in "baseline", "loop", "shuffle":
            line[f"`{name}`"] = pairing.mean_and_spread(rows[name], "val_bpb") if name in rows else "not run"
        lines.append(line)
    return with_hardware(lines, [record for rows in sizes for record in runs(rows)])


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
    named = {METHODS.get(row, row): rows[row] for row in ("baseline", "loop", "shuffle")}
    save_picture(report.curves(named, ("val", "train")), DOCS / "figures" / name)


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
    for model, row in (
        ("the post's best shuffled model", "shuffle_5m"),
        ("the post's ensemble of 16 orders", "ensemble"),
    ):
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
                "GFLOP/s": f"{config['speed']:.0f}",
                "blocks × width": f"{config['n_layer']} × {config['n_embd']}",
                "context, stride": f"{record['context']}, {record['stride']}",
                "val bpb": f"{record['val_bpb']:.4f}",
                "the net alone": f"{record['val_net_bpb']:.4f}",
                "test bpb": pairing.mean_and_spread([record], "test_bpb"),
            }
        )
    return with_hardware(lines, some)


def against_compressors() -> str:
    """A compressor learns as it reads, so only our adaptive scores stand beside it."""
    ppmd, lines = read_json("ppmd")["bpb"], []
    for record, split in itertools.product(recipe_runs(), ("val", "test")):
        text, ours = text_of(record), record.get("adaptive", {}).get(f"{split}_bpb")
        if ours:
            lines.append(
                {
                    "text": f"{TEXTS[text]}, {split}",
                    "minutes": f"{report.minutes(record):.0f}",
                    "ours, adaptive": f"{ours:.3f}",
                    "paq8px (quoted)": f"{PAQ8PX[text]:.3f}" if split == "val" and text in PAQ8PX else "not run",
                    "PPMd": f"{ppmd[text][split]:.3f}",
                }
            )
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
    lines: dict[tuple[str, str], Line] = defaultdict(dict)
    for result in map(read_json, ["bench-cpu", "bench-cpu-bf16"]):
        for row in result["rows"]:
            if row["path"] != "plain":
                method = row["program"] + row["path"].removeprefix("default")
                speed = f"{row['tokens_per_s']:,.0f} ({row['ratio']:.2f}×)"
                lines[row["scale"], method] |= {"scale": row["scale"], "program": method, precision(result): speed}
    return report.table(list(lines.values()))


def timings() -> str:
    """For the larger inputs, in the first checkout that was timed."""
    lines: dict[str, Line] = defaultdict(dict)
    columns = {"": "scale model", "scale": "scale model", "full": "full size", "quick": "tuned recipe"}
    _, *rows = csv.reader((RECORDS / "timings.csv").read_text().splitlines())
    for model, command, times_larger, seconds, *_ in rows:
        if times_larger == "10":
            lines[command] |= {"command": f"`{command.strip()}`", columns[model]: f"{float(seconds):.1f}"}
    return report.table(list(lines.values()))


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
    draw_findings()
    draw_curves(load(""), "cpu-curves.png")
    draw_curves(load("scarce"), "scarce.png")


if __name__ == "__main__":
    main()
