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

import matplotlib
import numpy as np
from matplotlib.rcsetup import cycler

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

from extras.analysis import pairing, records, report  # noqa: E402
from extras.analysis.records import Record, Rows  # noqa: E402
from extras.analysis.report import Line  # noqa: E402
from journal import save_picture  # noqa: E402

RECORDS = DOCS / "records"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
POST = {name: f"{bpb:.4f}" for name, bpb in report.ROWS.items() if bpb}
METHODS = {"baseline": "baseline", "loop": "looping", "shuffle": "shuffling", "spectral": "rescaler"}
POSTS_ROWS = METHODS | {
    "shuffle_5m": "shuffling, 5M parameters, trained longer",
    "ensemble": "that model, as an ensemble of 16 orders",
    "loop_2layer": "two blocks, looped (3M)",
    "shared_ffn": "shuffling, with one shared MLP (5M)",
}
TUNED_ROWS = {
    "baseline_tuned": "tuned baseline",
    "baseline_long": "the same, trained to shuffling's compute",
    "shuffle_tuned": "tuned shuffling",
    "loop_tuned": "tuned looping",
}
TEXTS = {
    "shakespeare": "Shakespeare",
    "tinyshakespeare": "Tiny Shakespeare",
    "bovary": "Madame Bovary",
    "opticks": "Opticks",
}
FINE_TUNED = {
    "poem": "Paradise Lost",
    "report": "a technical report",
    "opticks": "Opticks",
    "bovary": "Madame Bovary, in French",
    "all_opticks": "all of Opticks, 567 KB",
}
PAQ8PX = {"tinyshakespeare": 1.724, "bovary": 1.566, "shakespeare": 1.534}  # quoted; docs/recipe.md gives the method
SPLITS = "val", "test"


def load(folder: str) -> Rows:
    """A folder's runs by row, with their scores at the post's context and stride if they have such scores.

    Unlike reproduce.py, this pools seeds from different commits, provided that their options and data agree.
    """
    rows: Rows = defaultdict(list)
    for path in sorted((RECORDS / folder).glob("*.json")):
        seeds = rows[records.row_of(path)]
        seeds.append(records.as_post(records.read(path)))
        assert seeds[-1]["experiment"] == seeds[0]["experiment"], path
    return dict(rows)


def read_json(name: str) -> Record:
    return json.loads((RECORDS / f"{name}.json").read_bytes())


def runs(rows: Rows) -> list[Record]:
    return [record for seeds in rows.values() for record in seeds]


def each_seed(seeds: list[Record], key: str) -> str:
    return ", ".join(f"{record[key]:.4f}" for record in seeds if key in record)


def scores(seeds: list[Record]) -> Line:
    return {f"{split} bpb": each_seed(seeds, f"{split}_bpb") or "not evaluated" for split in SPLITS}


# ---- The post's experiments at full size ----


def the_posts_rows() -> str:
    rows, lines = load("full"), []
    rows["ensemble"] = [record["ensemble"] for record in rows[report.ENSEMBLE_OF]]
    for name, method in POSTS_ROWS.items():
        line = {"method": method, "the post's val": POST[name]}
        lines.append(line | {f"our {split}": each_seed(rows[name], f"{split}_bpb") for split in SPLITS})
    return report.table(lines)


def tuned_rows() -> str:
    """Means over seeds, and each row's gap from the tuned baseline of the same seeds."""
    rows, lines = load("full"), []
    for name, method in TUNED_ROWS.items():
        line = {"method": method, "seeds": str(len(rows[name]))}
        for split in SPLITS:
            gap = "" if name == "baseline_tuned" else pairing.gap(rows[name], rows["baseline_tuned"], split)
            line[split] = f"{np.mean([record[f'{split}_bpb'] for record in rows[name]]):.4f}"
            line[f"{split} gap"] = gap.removesuffix(" (one seed)")
        lines.append(line)
    return report.table(lines)


def full_size() -> str:
    """A line for each row, with the options that tuning changed, and each seed's scores."""
    rows, lines = load("full"), []
    for name in filter(rows.get, [*POSTS_ROWS, "baseline_decay", "shuffle_decay", *TUNED_ROWS]):
        seeds = rows[name]
        line = {"row": f"`{name}`"}
        line |= {f"`{option}`": str(seeds[0]["config"][option]) for option in ("muon_lr", "weight_decay", "max_iters")}
        line["best step"] = ", ".join(str(record["best_step"]) for record in seeds)
        lines.append(line | scores(seeds))
    return report.table(lines)


def ensembles() -> str:
    lines = []
    for name, seeds in load("full").items():
        if "ensemble" in seeds[0]:
            lines.append({"row": f"`{name}`"} | scores([record["ensemble"] for record in seeds]))
    return report.table(lines)


def draw_curves() -> None:
    rows = load("full")
    named: Rows = {}
    for name in "baseline", "loop", "shuffle":
        named |= {METHODS[name]: rows[name], TUNED_ROWS[f"{name}_tuned"]: rows[f"{name}_tuned"]}
    named["tuned baseline, longer"] = rows["baseline_long"]
    light_then_dark = matplotlib.color_sequences["Paired"]
    with matplotlib.rc_context({"axes.prop_cycle": cycler(color=[*light_then_dark[:6], "black"])}):
        save_picture(report.curves(named), DOCS / "figures/full-curves.png")


def other_orders() -> str:
    rows, lines = load("full"), []
    for name in "baseline", "baseline_tuned", "loop", "shuffle", "shuffle_5m", "shuffle_tuned":
        probe = next(record["probe"] for record in rows[name] if "probe" in record)
        own, rearranged = probe["own_order"], np.mean(probe["permuted"])
        lines.append({"row": f"`{name}`", "in its own order": f"{own:.3f}", "rearranged": f"{rearranged:.3f}"})
    return report.table(lines)


# ---- The scale models ----


def verdict(low: float, high: float) -> str:
    if low > 0:
        return "hurts"
    if high < 0:
        return "helps"
    return f"no effect larger than {math.ceil(1000 * max(-low, high)) / 1000:.3f}"


def scale_models() -> str:
    """For each amount of text, the baseline and then each row's gap from it."""
    study, lines = load("cpu/study"), []
    default = load("cpu") | {name: study[name] for name in ("loop_tuned", "baseline_long")}
    for rows in load("cpu/scarce"), default:
        for name in filter(rows.get, [*METHODS, "loop_tuned", "baseline_long"]):
            seeds = rows[name]
            line = {"tokens": "", "row": f"`{name}`", "seeds": str(len(seeds))}
            line |= {f"{split} bpb": f"{np.mean([r[f'{split}_bpb'] for r in seeds]):.4f}" for split in SPLITS}
            if name == "baseline":
                line["tokens"] = f"{seeds[0]['config']['train_tokens']:,}"
            else:
                line["val gap [95% interval]"] = pairing.gap(seeds, rows["baseline"])
                line["verdict"] = verdict(*pairing.over_seeds(pairing.gaps(seeds, rows["baseline"])))
            lines.append(line)
    return report.table(lines)


# ---- The recipe ----


def text_of(record: Record) -> str:
    """Its dataset, whatever the tokenizer."""
    return record["dataset"].partition("_")[0]


def recipe_runs() -> list[Record]:
    on_a_gpu = load("full/quick")
    some = [*runs(load("cpu/quick")), *on_a_gpu["quick_minute"], *on_a_gpu["quick_decay"]]
    return sorted(some, key=lambda record: list(TEXTS).index(text_of(record)))


def training(record: Record) -> str:
    seconds = record["seconds"]
    return f"{seconds:.0f} s, H100" if "H100" in record["hardware"] else f"{seconds / 60:.0f} min, CPU"


def recipe_in_a_minute() -> str:
    (record,) = load("full/quick")["quick_minute"]
    return "{val_bpb:.4f} in {seconds:.0f} s".format_map(record)


def recipe_scores() -> str:
    lines = []
    for record in recipe_runs():
        line = {"text": TEXTS[text_of(record)], "training": training(record)}
        line["context, stride"] = f"{record['context']}, {record['stride']}"
        lines.append(line | {"the net alone": each_seed([record], "val_net_bpb")} | scores([record]))
    return report.table(lines)


def against_compressors() -> str:
    """A compressor learns as it reads, so only our adaptive scores stand beside it."""
    ppmd, lines = read_json("ppmd")["bpb"], []
    for record, split in itertools.product(recipe_runs(), SPLITS):
        text, ours = text_of(record), record.get("adaptive", {}).get(f"{split}_bpb")
        if ours:
            lines.append(
                {
                    "text": f"{TEXTS[text]}, {split}",
                    "ours, adaptive": f"{ours:.3f}",
                    "paq8px (quoted)": f"{PAQ8PX[text]:.3f}" if split == "val" and text in PAQ8PX else "not run",
                    "PPMd": f"{ppmd[text][split]:.3f}",
                }
            )
    return report.table(lines)


def pieces() -> str:
    rows = load("cpu/pieces")
    control = rows.pop("all")
    costs = {option: pairing.gaps(seeds, control)[0] for option, seeds in rows.items()}
    worst_first = sorted(costs, key=costs.__getitem__, reverse=True)
    return report.table([{f"`{option}`": f"{costs[option]:+.3f}" for option in worst_first}])


# ---- Fine-tuning, and speed ----


def fine_tuning() -> str:
    """The trained model before and after config/finetune.py, and the recipe from scratch on the same bytes."""
    rows, lines = load("cpu/finetune"), []
    rows["all_opticks_scratch"] = load("cpu/quick")["opticks"]
    for name, text in FINE_TUNED.items():
        (tuned,), (scratch,) = rows[name], rows[f"{name}_scratch"]
        assert tuned["val_bytes"] == scratch["val_bytes"], name
        line = {"text": text, "val before": f"{tuned['parent']['val_bpb']:.3f}"}
        line["val, test after"] = "{val_bpb:.3f}, {test_bpb:.3f}".format_map(tuned)
        line["seconds (evaluating)"] = "{seconds:.0f} ({eval_seconds:.0f})".format_map(tuned)
        line["`quick.py` from scratch"] = "{val_bpb:.3f}, {test_bpb:.3f} in {seconds:.0f} s".format_map(scratch)
        lines.append(line)
    return report.table(lines)


def steps() -> str:
    """Milliseconds for a step. Each config has a row for the post's code, and then one for ours."""
    rows, lines = list(csv.DictReader((RECORDS / "steps.csv").read_text().splitlines())), []
    for posts, ours in zip(rows[::2], rows[1::2], strict=True):
        posts_ms, our_ms = float(posts["ms_per_step"]), float(ours["ms_per_step"])
        line = {"config": f"`{ours['config']}`", "GPU": ours["gpu"]}
        line["the post's code"] = f"{posts_ms:.1f}" + (", compiled" if posts["with"] else "")
        lines.append(line | {"ours": f"{our_ms:.1f}", "times as fast": f"{posts_ms / our_ms:.1f}"})
    return report.table(lines)


def timings() -> str:
    """For the larger inputs, in the first checkout that was timed."""
    lines: dict[str, Line] = defaultdict(dict)
    columns = {"": "scale model", "scale": "scale model", "full": "full size", "quick": "the recipe"}
    _, *rows = csv.reader((RECORDS / "timings.csv").read_text().splitlines())
    for model, command, times_larger, seconds, *_ in rows:
        if times_larger == "10" and model in columns:
            lines[command] |= {"command": f"`{command.strip()}`", columns[model]: f"{float(seconds):.1f}"}
    return report.table(list(lines.values()))


def blocks() -> dict[str, str]:
    """The text for each marker, which is named after the function that makes it."""
    makers = [the_posts_rows, tuned_rows, full_size, ensembles, other_orders, scale_models, recipe_scores]
    makers += [recipe_in_a_minute, against_compressors, pieces, fine_tuning, steps, timings]
    return {maker.__name__.replace("_", " "): maker() for maker in makers}


def fill(page: str, found: dict[str, str]) -> str:
    """The page with each of its tables and figures rebuilt. A marker that has none is a KeyError."""

    def filled(marker: re.Match) -> str:
        text = found[marker[2]]
        line_end = "\n" if text.startswith("|") else ""  # a table stands on lines of its own
        return f"{marker[1]}{line_end}{text}{line_end}<!-- end -->"

    return re.sub(r"(?s)(<!-- ([^\n]*?) -->).*?<!-- end -->", filled, page)


def main() -> None:
    found = blocks()
    for path in PAGES:
        page = path.read_text("utf-8")
        if (filled := fill(page, found)) != page:
            path.write_bytes(filled.encode())
    draw_curves()


if __name__ == "__main__":
    main()
