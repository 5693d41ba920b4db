"""Rebuild our own tables and figures from docs/records/: python docs/build.py

A table goes between its <!-- markers -->, in the README, the manual, or the page that stands beside its records.
"""

import json
import sys
from collections import defaultdict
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

# paq8px's figures are of version 216 at -8: the compressed size of train + val, less that of train.
TEXTS = {
    "tinyshakespeare": ("Tiny Shakespeare, 1 MB", "1.724"),
    "bovary": ("Madame Bovary, 631 KB", "1.566"),
}
METHODS = {"spectral": "the rescaler", "loop": "looping", "shuffle": "shuffling"}

Line = dict[str, str]


def load(folder: str = "") -> Rows:
    return records.load(RECORDS / "cpu" / folder)


def note(name: str) -> Record:
    return json.loads((RECORDS / f"{name}.json").read_bytes())


def runs(rows: Rows) -> list[Record]:
    return [record for seeds in rows.values() for record in seeds]


def table(lines: list[Line], some: list[Record]) -> str:
    """A table, and the hardware of the runs in it."""
    machines = sorted({f"{record['hardware']}, torch {record['torch']}" for record in some})
    return report.table(lines) + f"\n\nRun on {'; and on '.join(machines)}."


def scores(seeds: list[Record], splits: tuple[str, ...] = SPLITS) -> Line:
    return {f"{split} bpb": pairing.mean_and_spread(seeds, f"{split}_bpb") for split in splits}


def options(record: Record, names: str) -> Line:
    return {f"`{name}`": f"{record['config'][name]:,g}" for name in names.split()}


def span(values: list[float], form: str) -> str:
    """The least and the greatest, or one figure where they print alike."""
    low, high = format(min(values), form), format(max(values), form)
    return low if low == high else f"{low} to {high}"


def listing(rows: Rows, names: str) -> str:
    lines = [
        {"run": f"`{name}`", "seeds": str(len(seeds))}
        | options(seeds[0], names)
        | {"best step": "/".join(str(record["best_step"]) for record in seeds)}
        | scores(seeds)
        for name, seeds in rows.items()
    ]
    return table(lines, runs(rows))


def contrasts(rows: Rows, pairs: list[str], splits: tuple[str, ...] = ("val", "test")) -> str:
    lines = []
    for a, b in map(str.split, pairs):
        line = {"comparison": f"`{a}` − `{b}`"}
        for split in splits:
            line[f"{split} difference [95% over seeds]"] = pairing.gap(rows[a], rows[b], split)
            line[f"95% over the {split} text"] = pairing.over_text(rows[a], rows[b], split)
        lines.append(line)
    return report.table(lines)


# The post's findings


def interval(row: list[Record], control: list[Record]) -> tuple[float, float]:
    """The 95% interval of the mean difference: over the seeds or, if there is only one, over the validation text."""
    gaps = pairing.gaps(row, control)
    if len(gaps) == 1:
        return pairing.bootstrap(row, control)
    half = pairing.t_quantile(len(gaps) - 1) * np.std(gaps, ddof=1) / np.sqrt(len(gaps))
    return float(np.mean(gaps) - half), float(np.mean(gaps) + half)


def verdict(low: float, high: float, post: float) -> str:
    """Where the interval lies: against zero, and against the post's gain if it reports one."""
    if low > 0:
        return "hurts"
    falls_short = post < min(low, 0)
    if high < 0:
        return "helps, but less than in the post" if falls_short else "helps"
    return "no clear effect; at this scale, any gain is below the post's" if falls_short else "no clear effect"


def finding(method: str, row: list[Record], control: list[Record], post: float) -> Line:
    gaps = pairing.gaps(row, control)
    low, high = interval(row, control)
    seeds = f"{len(gaps)} seeds" if len(gaps) > 1 else "one seed †"
    return {
        "method": method,
        "change in bpb, in the post": f"{post:+.4f}",
        "change here [95% interval]": f"{np.mean(gaps):+.4f} [{low:+.4f}, {high:+.4f}]",
        "our scale": f"{row[0]['config']['train_tokens']:,} tokens, {seeds}",
        "verdict": verdict(low, high, post),
    }


def findings() -> str:
    cpu, little = load(), load("scarce")
    post = {name: bpb for name, bpb in report.ROWS.items() if bpb}

    def against_baseline(name: str, rows: Rows, suffix: str = "") -> Line:
        return finding(METHODS[name] + suffix, rows[name], rows["baseline"], post[name] - post["baseline"])

    lines = [against_baseline(name, cpu) for name in METHODS]
    # Scores of two kinds are not paired as a rule. Here the kind is the very thing that is being tested.
    single = cpu[report.ENSEMBLE_OF]
    mixed = [records.view(record, record["ensemble"] | {"kind": record["kind"]}) for record in single]
    name = f"an ensemble of {len(mixed[0]['orders'])} orders"
    lines.append(finding(name, mixed, single, post["ensemble"] - post[report.ENSEMBLE_OF]))
    lines += [
        against_baseline(name, little, ", on less text") | {"change in bpb, in the post": ""}
        for name in ("loop", "shuffle")
    ]

    legend = (
        "Each figure is a change in validation bits per byte, at each run's best checkpoint, so below zero is better.\n"
        "The ensemble is compared with the same shuffled model in its best single order, and the other methods with\n"
        "the baseline. A method helps or hurts only if its whole interval is on one side of zero."
    )
    if any("†" in line["our scale"] for line in lines):
        legend += "\n\n† With one seed, the interval is over the validation text, so it holds only for that one model."
    return f"{report.table(lines)}\n\n{legend}"


# The study


def val_at(record: Record, train_bpb: float) -> float:
    """Val bpb where the run first reaches this train bpb, on a straight line between its evaluations."""
    train, val = ([point[key] for point in record["curve"]] for key in ("train_bpb", "val_bpb"))
    return float(np.interp(-train_bpb, -np.minimum.accumulate(train), val))  # interp needs a rising axis


def memorization(rows: Rows) -> str:
    both = pairing.pairs(rows["shuffle"], rows["baseline"])
    trains = [[point["train_bpb"] for point in record["curve"]] for pair in both for record in pair]
    lines = []
    for level in np.linspace(min(train[0] for train in trains), max(map(min, trains)), 4)[1:]:
        gaps = [val_at(a, level) - val_at(b, level) for a, b in both]
        lines.append({"train bpb": f"{level:.3f}", "val bpb, `shuffle` − `baseline`": pairing.spread(gaps, "+")})
    return report.table(lines)


def study() -> dict[str, str]:
    shared = load()  # the baseline and shuffling were best as config/cpu.py has them, so these are their tuned runs
    rows = {name: shared[name] for name in ("baseline", "loop", "shuffle")} | load("study")
    contest = ["shuffle baseline", "shuffle baseline_long", "shuffle loop_tuned"]
    contest += ["loop_tuned baseline", "loop_tuned baseline_long"]
    samplers = ["permute baseline", "layerdrop baseline", "loop baseline"]
    samplers += ["loop_in_place loop", "sorted loop_in_place", "shuffle sorted"]
    return {
        "finals": listing(rows, "max_iters dropout"),
        "contest": contrasts(rows, contest),
        "samplers": contrasts(rows, samplers, ("val",)),
        "memorization": memorization(rows),
    }


# Scarce text


def scarce() -> str:
    rows, trigram, lines = load("scarce"), note("scarce_ngram"), []
    for name, seeds in rows.items():
        line = {"run": f"`{name}`"} | options(seeds[0], "weight_decay dropout max_iters")
        for split in "train", "val":
            last = np.mean([record["curve"][-1][f"{split}_bpb"] for record in seeds])
            line[f"{split} at the last step"] = f"{last:.2f}"
        lines.append(line | scores(seeds, ("val", "test")))
    lines.append({"run": f"Kneser-Ney {trigram['n']}-gram"} | scores([trigram], ("val", "test")))
    gaps = contrasts(rows, ["shuffle baseline", "shuffle baseline_tuned", "loop baseline", "shuffle loop"])
    return f"{table(lines, runs(rows))}\n\n{gaps}"


def draw_scarce() -> None:
    rows = load("scarce")
    first_seeds = [(METHODS.get(name, name), rows[name][0]) for name in ("baseline", "loop", "shuffle")]
    save_picture(figures.curves(first_seeds), DOCS / "figures/scarce.png")


# The ladder


def rungs(rows: Rows, method: str) -> list[tuple[str, str]]:
    """The method's row and the baseline's at each size, from the smallest up."""
    names = sorted((name for name in rows if name.startswith(method)), key=lambda name: rows[name][0]["parameters"])
    return [(name, name.replace(method, "baseline")) for name in names]


def ladder() -> dict[str, str]:
    rows = load("ladder")
    by_size = dict(sorted(rows.items(), key=lambda row: row[1][0]["parameters"]))
    return {
        "rungs": listing(by_size, "train_tokens max_iters weight_decay"),
        "rung gaps": contrasts(rows, [" ".join(pair) for name in ("shuffle", "loop") for pair in rungs(rows, name)]),
    }


def draw_ladder() -> None:
    rows, figure = load("ladder"), Figure(figsize=(7.5, 4.2), layout="constrained")
    ax = figure.subplots()
    for method, colour in ("shuffle", "C3"), ("loop", "C2"):
        pairs = [(rows[a], rows[b]) for a, b in rungs(rows, method)]
        sizes = [row[0]["parameters"] / 1e6 for row, _ in pairs]
        ax.plot(sizes, [np.mean(pairing.gaps(*pair)) for pair in pairs], "o-", color=colour, label=METHODS[method])
        for size, pair in zip(sizes, pairs, strict=True):
            ax.vlines(size, *pairing.bootstrap(*pair), color=colour)
    ax.axhline(0, color="k", lw=1)
    ax.set(xlabel="millions of parameters", ylabel="val bpb minus the baseline's (below 0 is better)")
    ax.set_title("After 60 epochs, with 95% intervals over the validation text")
    ax.grid(alpha=0.25)
    ax.legend()
    save_picture(figure, DOCS / "figures/ladder.png")


# The tuned recipe


def is_shakespeare(record: Record) -> bool:
    """Whether it trained on the post's text, with any tokenizer."""
    return record["dataset"].partition("_")[0] == "shakespeare"


def net_alone(seeds: list[Record], digits: int = 4) -> str:
    """Each seed's val bpb without its n-gram, where that was recorded. A table leaves out a column that is empty."""
    return ", ".join(f"{record['val_net_bpb']:.{digits}f}" for record in seeds if "val_net_bpb" in record)


def how(record: Record) -> Line:
    return {"kind": record["kind"], "context": f"{record['context']:,}", "stride": f"{record['stride']:,}"}


def precision(record: Record) -> str:
    return "bfloat16" if "bfloat16" in record["hardware"] else "float32"


def against_the_post() -> str:
    """A row for each budget. Only scores at the post's own context and stride stand beside its figures."""
    lines = []
    for seeds in load("quick").values():
        if alike := list(filter(records.is_as_post, map(records.as_post, seeds))):
            minutes = span([report.minutes(record) for record in alike], ".0f")
            lines.append(
                {
                    "model": f"`config/quick.py --minutes={alike[0]['config']['minutes']:g}`",
                    "training": f"{minutes} minutes on two cores",
                    "validation bpb": ", ".join(f"{record['val_bpb']:.4f}" for record in alike),
                    "the net alone": net_alone(alike),
                }
            )
    for model, row in ("the post's best single model", "shuffle_5m"), ("the post's ensemble of 16 orders", "ensemble"):
        lines.append({"model": model, "training": "20,000 steps on a GPU", "validation bpb": f"{report.ROWS[row]:.4f}"})
    return report.table(lines)


def recipe_run(record: Record) -> Line:
    """What --minutes made of a run."""
    config = record["config"]
    tokens = config["max_iters"] * config["batch_size"] * config["block_size"]
    return {
        "text": TEXTS[record["dataset"]][0].partition(",")[0] if record["dataset"] in TEXTS else "Shakespeare",
        "minutes": f"{report.minutes(record):.0f}",
        "blocks × width": f"{config['n_layer']} × {config['n_embd']}",
        "tokens trained": f"{tokens / 1e6:.1f} million",
    }


def adapted(record: Record) -> list[Record]:
    return [records.view(record, record["adaptive"])] if "adaptive" in record else []


def recipe_scores() -> str:
    some, lines = runs(load("quick")), []
    for record in some:
        at_the_posts_context = [records.as_post(record)] if "as_post" in record else []
        for scored in *at_the_posts_context, record, *adapted(record):
            line = recipe_run(record) | how(scored) | scores([scored], ("val",))
            line["the net alone"] = net_alone([scored])
            lines.append(line | {"test bpb": f"{scored['test_bpb']:.4f}" if "test_bpb" in scored else ""})
    return table(lines, some)


def release_scores() -> str:
    """The runs of release 7654516: at the post's context on its text, and adaptive on the others."""
    lines = []
    for seeds in load("7654516").values():
        first = seeds[0]
        scored = [records.as_post(record) if is_shakespeare(record) else adapted(record)[0] for record in seeds]
        line = {"config": f"`{Path(first['command'].split()[2]).name}`"}
        line["processor"] = "Xeon" if "Xeon" in first["hardware"] else "EPYC"
        line |= recipe_run(first) | how(scored[0])
        lines.append(line | {"val bpb, by seed": ", ".join(f"{record['val_bpb']:.4f}" for record in scored)})
    return report.table(sorted(lines, key=lambda line: line["processor"]))


def against_compressors() -> str:
    """A compressor learns as it reads, so only our adaptive scores stand beside it."""
    rows, lines = load("quick"), []
    for dataset, (title, paq8px) in TEXTS.items():
        (record,) = adapted(rows[dataset][0])
        lines.append(
            {
                "text": title,
                "minutes of training": f"{report.minutes(record):.1f}",
                "ours, with `--adapt` and the n-gram": f"{record['val_bpb']:.3f}",
                "the net alone": net_alone([record], 3),
                "paq8px": paq8px,
                "PPMd": f"{note('ppmd-texts')['val_bpb'][dataset]:.3f}",
            }
        )
    return report.table(lines)


def pieces() -> str:
    rows, lines = load("pieces"), []
    whole = rows.pop("all")
    for option, seeds in sorted(rows.items(), key=lambda row: -row[1][0]["val_bpb"]):
        line = {"option turned off": f"`{option}`", "minutes": f"{report.minutes(seeds[0]):.1f}"}
        line |= scores(seeds, ("val",)) | {"difference": f"{np.mean(pairing.gaps(seeds, whole)):+.4f}"}
        lines.append(line | {"95% over the val text": pairing.over_text(seeds, whole)})
    return table(lines, runs(rows))


def fine_tuning() -> str:
    both, lines = runs(load("fine_tuning")), []
    for record in both:
        start = record["parent"]
        line = {"starting model": f"`{Path(record['config']['init_from']).name}`" if start else "none"}
        line |= options(record, "muon_lr weight_decay max_iters")
        line |= {"best step": str(record["best_step"]), "minutes": f"{report.minutes(record):.1f}"}
        line["val bpb before"] = f"{start['val_bpb']:.4f}" if start else ""
        lines.append(line | {"val bpb after": f"{record['val_bpb']:.4f}"})
    return table(lines, both)


def explained() -> str:
    rows, lines = load("explain"), []
    for name, (record,) in rows.items():
        probe = record["probe"]
        own = probe["own_order"]
        line = {"run": f"`{name}`", "bpb": f"{own:.4f}"}
        line |= {f"{kind} ({part['share']:.0%})": f"{part['bpb']:.4f}" for kind, part in probe["copying"].items()}
        line["in a random order"] = f"{np.mean(probe['permuted']) - own:+.4f}"
        line["without one block"] = f"{np.mean(probe['left_out']) - own:+.4f}"
        lines.append(line | {"likeness of blocks": f"{views.pair_likeness(probe).mean():.2f}"})
    return table(lines, runs(rows))


# Speed


def timed_runs() -> list[Record]:
    return [note(path.stem) for path in sorted(RECORDS.glob("run-*.json"))]


def whole_runs() -> str:
    lines = []
    for result in timed_runs():
        line = {"command": f"`{result['command']}`", "hardware": result["hardware"]} | scores([result], ("val",))
        line["minutes"] = f"{report.minutes(result):.1f}"
        lines.append(line | {"share spent on evaluation": f"{result['eval_seconds'] / result['seconds']:.0%}"})
    return report.table(lines)


def threads(record: Record) -> str:
    return record["hardware"].partition("threads: ")[2].partition(",")[0]


def durations() -> str:
    """A line for each config and each way in which it was run."""
    cpu, little = load(), load("scarce")
    configs = {f"`{name}.py`": cpu[name] for name in report.ROWS if name in cpu}
    configs["`shuffle.py`"] += [r for r in timed_runs() if r["command"] == "python train.py config/shuffle.py"]
    configs |= {f"`{name}.py` with `scarce.py`": little[name] for name in ("baseline", "loop", "shuffle")}
    lines = []
    for config, some in configs.items():
        minutes = defaultdict(list)
        for record in some:
            minutes[threads(record), precision(record)].append(report.minutes(record))
        for (count, dtype), times in sorted(minutes.items()):
            lines.append({"config": config, "threads": count, "precision": dtype, "minutes": f"{np.mean(times):.1f}"})
    processors = sorted({record["hardware"].partition(",")[0] for record in runs(configs)})
    legend = (
        "Each time is the mean of the recorded runs, with evaluation included. On one thread it is processor time.\n"
        f"The processors were {' and '.join(processors)}."
    )
    return f"{report.table(lines)}\n\n{legend}"


def blocks() -> dict[str, str]:
    """The text for each marker."""
    found = report.blocks(DOCS) | study() | ladder() | {"fine-tuning": fine_tuning()}
    found["benchmarks"] = "\n\n".join(report.benchmark(note(path.stem)) for path in sorted(RECORDS.glob("bench-*")))
    for maker in (
        findings,
        scarce,
        against_the_post,
        recipe_scores,
        release_scores,
        against_compressors,
        pieces,
        explained,
        whole_runs,
        durations,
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
