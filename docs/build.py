"""Rebuild our own tables and figures from docs/records/: python docs/build.py

A table goes between its <!-- markers -->, in the README, the manual, or the page that stands beside its records.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

from extras.analysis import figures, pairing, records, report, views  # noqa: E402
from extras.analysis.records import Record, Rows  # noqa: E402
from support.files import save_picture  # noqa: E402

RECORDS = DOCS / "records"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
SPLITS = ("train", "val", "test")

# paq8px's own figures: version 216 at -8, from the size of train + val less that of train.
TEXTS = {
    "tinyshakespeare": ("`tinyshakespeare`, 1 MB", "1.724"),
    "bovary": ("Madame Bovary, 631 KB", "1.566"),
    "persuasion": ("Persuasion, 420 KB", "not run"),
    "thursday50": ("50 KB of a novel", "not run"),
}

Line = dict[str, str]


def load(folder: str = "") -> Rows:
    return records.load(RECORDS / "cpu" / folder)


def note(name: str) -> Record:
    return json.loads((RECORDS / f"{name}.json").read_bytes())


def table(lines: list[Line], rows: Rows) -> str:
    machines = sorted({f"{r['hardware']}, torch {r['torch']}" for seeds in rows.values() for r in seeds})
    return report.table(lines) + f"\n\nRun on {'; and on '.join(machines)}."


def scores(seeds: list[Record], splits: tuple[str, ...] = SPLITS) -> Line:
    return {f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in splits}


def keys(record: Record, names: str) -> Line:
    return {name: f"{record['config'][name]:,g}" for name in names.split()}


def difference(row: list[Record], other: list[Record], split: str = "val") -> Line:
    return {
        f"{split} gap [95% over seeds]": pairing.gap(row, other, split),
        f"{split}, 95% over text": pairing.over_text(row, other, split),
    }


def listing(rows: Rows, names: str, splits: tuple[str, ...] = ("train", "val")) -> str:
    lines = [
        {"row": f"`{name.partition('+')[0]}`", "seeds": str(len(seeds))}
        | keys(seeds[0], names)
        | {"best step": "/".join(str(record["best_step"]) for record in seeds)}
        | scores(seeds, splits)
        for name, seeds in rows.items()
    ]
    return table(lines, rows)


def contrasts(rows: Rows, pairs: list[str], splits: tuple[str, ...] = ("val", "test")) -> str:
    lines = []
    for a, b in map(str.split, pairs):
        lines.append({"difference": f"`{a}` − `{b}`"})
        for split in splits:
            lines[-1] |= difference(rows[a], rows[b], split)
    return report.table(lines)


# The study


def study_rows() -> Rows:
    """The stack and shuffling were best as config/cpu.py has them, so their tuned runs are the table's."""
    shared = load()
    return {name: shared[name] for name in ("baseline", "loop", "shuffle")} | load("study")


def val_at(record: Record, train_bpb: float) -> float:
    """Val bpb where the run first reaches this train bpb, on a straight line between its scorings."""
    train, val = ([point[key] for point in record["curve"]] for key in ("train_bpb", "val_bpb"))
    return float(np.interp(-train_bpb, -np.minimum.accumulate(train), val))  # interp needs a rising axis


def memorization(rows: Rows) -> str:
    both = pairing.pairs(rows["shuffle"], rows["baseline"])
    trains = [[point["train_bpb"] for point in record["curve"]] for pair in both for record in pair]
    lines = []
    for level in np.linspace(min(train[0] for train in trains), max(map(min, trains)), 4)[1:]:
        gaps = [val_at(a, level) - val_at(b, level) for a, b in both]
        lines.append({"train bpb": f"{level:.3f}", "val, shuffle − stack": pairing.spread(gaps, "+")})
    return report.table(lines)


def study() -> dict[str, str]:
    rows = study_rows()
    trials, sizes = ({name: seeds for name, seeds in rows.items() if part in name} for part in ("_trial", "_size"))
    finals = {name: seeds for name, seeds in rows.items() if name not in trials | sizes}
    contest = ["shuffle baseline", "shuffle baseline_long", "shuffle loop_tuned"]
    contest += ["loop_tuned baseline", "loop_tuned baseline_long"]
    samplers = ["permute baseline", "layerdrop baseline", "loop baseline"]
    samplers += ["loop_in_place loop", "sorted loop_in_place", "shuffle sorted"]
    return {
        "trials": listing(trials, "muon_lr learning_rate weight_decay dropout"),
        "finals": listing(finals, "max_iters dropout", SPLITS),
        "contest": contrasts(rows, contest),
        "samplers": contrasts(rows, samplers, ("val",)),
        "memorization": memorization(rows),
        "sizes": listing(sizes, "train_tokens max_iters weight_decay"),
    }


# Scarce text


def scarce() -> dict[str, str]:
    rows, trigram, lines = load("scarce"), note("scarce_ngram"), []
    for name, seeds in rows.items():
        line = {"row": f"`{name}`"} | keys(seeds[0], "weight_decay dropout max_iters")
        for split in "train", "val":
            line[f"last {split}"] = f"{np.mean([record['curve'][-1][f'{split}_bpb'] for record in seeds]):.2f}"
        lines.append(line | scores(seeds, ("val", "test")))
    lines.append({"row": f"Kneser-Ney {trigram['n']}-gram"} | scores([trigram], ("val", "test")))
    gaps = contrasts(rows, ["shuffle baseline", "shuffle baseline_tuned", "shuffle loop"])
    search = listing(load("scarce/search"), "weight_decay dropout max_iters")
    return {"scarce": f"{table(lines, rows)}\n\n{gaps}", "scarce search": search}


def draw_scarce() -> None:
    rows, names = load("scarce"), {"baseline": "baseline", "loop": "looping", "shuffle": "shuffling"}
    save_picture(figures.curves([(label, rows[name][0]) for name, label in names.items()]), DOCS / "figures/scarce.png")


# The ladder, and the search for the record


def against_controls(rows: Rows, controls: Rows) -> str:
    """Each run against the latest of those before it that has the most of its flags, and no others."""
    runs = controls | rows
    words = {name: set(seeds[0]["command"].split()) for name, seeds in runs.items()}
    lines = []
    for name, seeds in rows.items():
        line = {"trial": name.replace("_", " "), "minutes": f"{report.minutes(seeds[0]):.1f}"}
        line |= scores(seeds, ("val",))
        before = [other for other in list(runs)[: list(runs).index(name)] if words[other] <= words[name]]
        if fits := [other for other in before if runs[other][0]["val_bytes"] == seeds[0]["val_bytes"]]:
            control = max(reversed(fits), key=lambda other: len(words[other]))
            line["against"] = control.replace("_", " ")
            line["adds"] = " ".join(f"`{flag}`" for flag in sorted(words[name] - words[control]))
            line["gap"] = f"{seeds[0]['val_bpb'] - runs[control][0]['val_bpb']:+.4f}"
            line["95% over text"] = pairing.over_text(seeds, runs[control])
        lines.append(line)
    return table(lines, rows)


def rungs(rows: Rows, method: str) -> list[tuple[str, str]]:
    names = sorted((name for name in rows if name.startswith(method)), key=lambda name: rows[name][0]["parameters"])
    return [(name, name.replace(method, "baseline")) for name in names]


def ladder() -> dict[str, str]:
    rows, search, leads = load("ladder"), load("ladder/search"), load("ladder/leads")
    return {
        "rungs": listing(rows, "train_tokens max_iters weight_decay", SPLITS),
        "rung gaps": contrasts(rows, [" ".join(pair) for name in ("shuffle", "loop") for pair in rungs(rows, name)]),
        "ladder search": listing(search, "max_iters weight_decay"),
        "leads": against_controls(leads, search),
    }


def draw_ladder() -> None:
    rows, figure = load("ladder"), Figure(figsize=(7.5, 4.2), layout="constrained")
    ax = figure.subplots()
    for method, colour in ("shuffle", "C3"), ("loop", "C2"):
        pairs = [(rows[a], rows[b]) for a, b in rungs(rows, method)]
        sizes = [row[0]["parameters"] / 1e6 for row, _ in pairs]
        ax.plot(sizes, [np.mean(pairing.gaps(*pair)) for pair in pairs], "o-", color=colour, label=method)
        for size, pair in zip(sizes, pairs, strict=True):
            ax.vlines(size, *pairing.bootstrap(*pair), color=colour)
    ax.axhline(0, color="k", lw=1)
    ax.set(xlabel="millions of parameters", ylabel="val bpb, less the stack's")
    ax.set_title("Against the stack, at 60 epochs (below 0 is better; bars are 95% over text)")
    ax.grid(alpha=0.25)
    ax.legend()
    save_picture(figure, DOCS / "figures/ladder.png")


# Beyond the post


def how(record: Record) -> Line:
    kind = record["kind"] + (", with a 4-gram" if record["config"].get("ngram") else "")
    return {"kind": kind, "context": f"{record['context']:,}", "stride": f"{record['stride']:,}"}


def against_the_post() -> str:
    """Only scores at the post's own context and stride stand beside its figures."""
    quick, lines = [("quick", seeds) for name, seeds in load("quick").items() if name.startswith("shakespeare")], []
    for name, seeds in [*quick, *load("record").items()]:
        alike = list(filter(records.is_as_post, map(records.as_post, seeds)))
        line = {"model": f"`config/{name}.py`" + (", 4-gram mixed in" if seeds[0]["config"].get("ngram") else "")}
        minutes, steps = np.mean([(report.minutes(r), r["config"]["max_iters"]) for r in seeds], axis=0)
        dtype = ", bfloat16" if "bfloat16" in seeds[0]["hardware"] else ""
        line |= {"trained for": f"{steps:,.0f} steps, {minutes:.0f} minutes of two cores{dtype}"}
        lines.append(line | {"val bpb": ", ".join(f"{record['val_bpb']:.4f}" for record in alike)})
    for model, row in ("the post's best single model", "shuffle_5m"), ("the post's ensemble of 16 orders", "ensemble"):
        lines.append({"model": model, "trained for": "20,000 steps of a GPU", "val bpb": f"{report.ROWS[row]:.4f}"})
    return report.table(lines)


def record_scores() -> str:
    rows, lines = load("record"), []
    for name, (record,) in rows.items():
        for scored in record, records.view(record, record["adaptive"]):
            lines.append({"run": f"`{name}`"} | how(scored) | scores([scored], ("val", "test")))
    lines.append({"run": "PPMd", "kind": "adaptive"} | scores([note("ppmd")], ("val", "test")))
    return table(lines, rows)


def other_texts() -> str:
    rows = {name: seeds for name, seeds in load("quick").items() if not name.startswith("shakespeare")}
    lines = []
    for (record,) in rows.values():
        line = {"dataset": f"`{record['dataset']}`", "minutes": f"{report.minutes(record):.1f}"}
        lines.append(line | how(record) | scores([record], ("val",)))
    return table(lines, rows)


def against_compressors() -> str:
    """These learn as they read, so only our adaptive scores stand beside them."""
    rows, lines = load("quick"), []
    for name, (title, paq8px) in TEXTS.items():
        (record,) = rows[name]
        line = {"text": title, "minutes": f"{report.minutes(record):.1f}"}
        line["ours, `--adapt`"] = f"{record['adaptive']['val_bpb']:.3f}"
        lines.append(line | {"paq8px's": paq8px, "PPMd": f"{note('ppmd-texts')['val_bpb'][name]:.3f}"})
    return report.table(lines)


def small_texts() -> str:
    rows, lines = load("small_texts"), []
    for (record,) in rows.values():
        line = {"text": f"`{record['dataset']}`", "program": record["config"]["program"]}
        line |= keys(record, "train_tokens n_layer n_embd block_size max_iters dropout weight_decay consistency")
        line["best step"] = str(record["best_step"])
        line |= {"minutes": f"{report.minutes(record):.1f}", "static": f"{record['val_bpb']:.4f}"}
        lines.append(line | {"adaptive": f"{record['adaptive']['val_bpb']:.4f}" if "adaptive" in record else ""})
    return table(lines, rows)


def pieces() -> str:
    rows, lines = load("pieces"), []
    whole = rows.pop("all")
    for key, seeds in sorted(rows.items(), key=lambda row: -row[1][0]["val_bpb"]):
        line = {"without": f"`{key}`", "minutes": f"{report.minutes(seeds[0]):.1f}"}
        lines.append(line | scores(seeds, ("val",)) | difference(seeds, whole))
    return table(lines, rows)


def fine_tuning() -> dict[str, str]:
    def listed(rows: Rows) -> str:
        lines = []
        for (record,) in sorted(rows.values(), key=lambda row: (row[0]["dataset"], row[0]["val_bpb"])):
            parent = record["parent"]
            line = {"text": record["dataset"], "from": Path(record["config"]["init_from"]).name}
            line |= keys(record, "muon_lr weight_decay max_iters") | {"best step": str(record["best_step"])}
            line |= {
                "minutes": f"{report.minutes(record):.1f}",
                "parent's val": f"{parent['val_bpb']:.4f}" if parent else "",
            }
            lines.append(line | scores([record], ("val",)))
        return table(lines, rows)

    return {"fine-tuning search": listed(load("fine_tuning/search")), "fine-tuning": listed(load("fine_tuning"))}


def explained() -> str:
    rows, lines = load("explain"), []
    for name, (record,) in rows.items():
        probe = record["probe"]
        own = probe["own_order"]
        line = {"run": f"`{name}`", "bpb": f"{own:.4f}"}
        line |= {f"{kind} ({part['share']:.0%})": f"{part['bpb']:.4f}" for kind, part in probe["copying"].items()}
        line["in random order"] = f"{np.mean(probe['permuted']) - own:+.4f}"
        line["without a block"] = f"{np.mean(probe['left_out']) - own:+.4f}"
        lines.append(line | {"likeness": f"{views.pair_likeness(probe).mean():.2f}"})
    return table(lines, rows)


# Speed


def whole_runs() -> str:
    lines = []
    for result in (note(path.stem) for path in sorted(RECORDS.glob("run-*.json"))):
        line = {"command": f"`{result['command']}`", "hardware": result["hardware"]} | scores([result], ("val",))
        line["minutes"] = f"{report.minutes(result):.1f}"
        lines.append(line | {"of which scoring": f"{result['eval_seconds'] / result['seconds']:.0%}"})
    return report.table(lines)


def blocks() -> dict[str, str]:
    """The text for each marker."""
    found = report.blocks(DOCS) | study() | scarce() | ladder() | fine_tuning()
    found["search"] = against_controls(load("search"), {})
    found["benchmarks"] = "\n\n".join(report.benchmark(note(path.stem)) for path in sorted(RECORDS.glob("bench-*")))
    for maker in (
        against_the_post,
        record_scores,
        other_texts,
        against_compressors,
        small_texts,
        pieces,
        explained,
        whole_runs,
    ):
        found[maker.__name__.replace("_", " ")] = maker()
    return found


def main() -> None:
    found = blocks()
    for page in PAGES:
        page.write_bytes(report.fill(page.read_text("utf-8"), found).encode())
    for scale in report.SCALES:
        figures.draw(report.load(DOCS, scale), DOCS / "figures", scale)
    draw_scarce()
    draw_ladder()


if __name__ == "__main__":
    main()
