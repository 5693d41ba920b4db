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
RETUNED = {"baseline": "baseline_decay", "loop": "loop_tuned", "shuffle": "shuffle_tuned"}
TEXTS = {
    "shakespeare": "Shakespeare",
    "tinyshakespeare": "Tiny Shakespeare",
    "bovary": "Madame Bovary",
    "opticks": "Opticks",
}
PAQ8PX = {"tinyshakespeare": 1.724, "bovary": 1.566, "shakespeare": 1.534}  # quoted; docs/recipe.md gives the method
SPLITS = "val", "test"


def load(folder: str) -> Rows:
    """Each run's scores are at the post's context and stride, if it has such scores."""
    return {name: list(map(records.as_post, seeds)) for name, seeds in records.load(RECORDS / folder).items()}


def read_json(name: str) -> Record:
    return json.loads((RECORDS / f"{name}.json").read_bytes())


def runs(rows: Rows) -> list[Record]:
    return [record for seeds in rows.values() for record in seeds]


def each_seed(seeds: list[Record], key: str) -> str:
    return " and ".join(f"{record[key]:.4f}" for record in seeds if key in record)


def scores(seeds: list[Record]) -> Line:
    return {f"{split} bpb": each_seed(seeds, f"{split}_bpb") or "not evaluated" for split in SPLITS}


# ---- The post's experiments at full size ----


def headline() -> str:
    rows, lines = load("full"), []
    for name, method in METHODS.items():
        line = {"method": method, "the post's val": POST[name]}
        line |= {f"our {split}": each_seed(rows[name], f"{split}_bpb") for split in SPLITS}
        if name in RETUNED:
            line |= {f"retuned {split}": each_seed(rows[RETUNED[name]], f"{split}_bpb") for split in SPLITS}
        lines.append(line)
    return report.table(lines)


def full_size() -> str:
    """A line for each row, with the two options that were retuned."""
    rows, lines = load("full"), []
    for name in [*METHODS, "baseline_decay", "loop_tuned", "shuffle_decay", "shuffle_tuned"]:
        seeds = rows[name]
        line = {"row": f"`{name}`"}
        line |= {f"`{option}`": str(seeds[0]["config"][option]) for option in ("muon_lr", "weight_decay")}
        line |= scores(seeds)
        if "ensemble" in seeds[0]:
            line["ensemble's val, test"] = "{val_bpb:.4f}, {test_bpb:.4f}".format_map(seeds[0]["ensemble"])
        lines.append(line)
    return report.table(lines)


def draw_curves() -> None:
    rows = load("full")
    named: Rows = {}
    for name, retuned in RETUNED.items():
        named |= {METHODS[name]: rows[name], f"{METHODS[name]}, retuned": rows[retuned]}
    light_then_dark = matplotlib.color_sequences["Paired"]
    with matplotlib.rc_context({"axes.prop_cycle": cycler(color=light_then_dark)}):
        save_picture(report.curves(named), DOCS / "figures/full-curves.png")


def other_orders() -> str:
    rows, lines = load("full"), []
    for name in "baseline", "loop", "shuffle", "shuffle_tuned":
        probe = rows[name][0]["probe"]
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


# ---- The tuned recipe ----


def text_of(record: Record) -> str:
    """Its dataset, whatever the tokenizer."""
    return record["dataset"].partition("_")[0]


def recipe_runs() -> list[Record]:
    some = runs(load("cpu/quick") | load("full/quick"))
    return sorted(some, key=lambda record: list(TEXTS).index(text_of(record)))


def training(record: Record) -> str:
    return f"{record['seconds'] / 60:.0f} min, {'H100' if 'H100' in record['hardware'] else 'CPU'}"


def against_the_post() -> str:
    some = [*runs(load("cpu/quick")), *load("full/quick")["quick_decay"]]
    lines = [{"training": training(record)} | scores([record]) for record in filter(records.is_as_post, some)]
    return report.table(lines)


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


# ---- docs/records/README.md and docs/speed.md ----


def fine_tuning() -> str:
    lines = []
    for record in runs(load("cpu/fine_tuning")):
        parent = record["parent"]
        line = {"starting model": f"`{Path(record['config']['init_from']).name}`" if parent else "none"}
        line["val bpb before"] = f"{parent['val_bpb']:.4f}" if parent else ""
        lines.append(line | {"after": f"{record['val_bpb']:.4f}"})
    return report.table(lines)


def steps() -> str:
    """Milliseconds for a step, for the two configs that the post's code also ran."""
    columns = {  # by whose code ran, and with what
        (True, ""): "the post's",
        (True, "--compile"): "the post's, compiled",
        (False, ""): "ours",
        (False, "TORCHINDUCTOR_CPP_WRAPPER=1 TORCHINDUCTOR_MIX_ORDER_REDUCTION=0"): "ours, C++ wrapper",
    }
    lines = {config: {"config": f"`{config}`"} for config in ("baseline", "shuffle")}
    for row in csv.DictReader((RECORDS / "steps.csv").read_text().splitlines()):
        column = columns.get((row["code"].startswith("the post's"), row["with"]))
        if column and row["config"] in lines:
            lines[row["config"]][column] = f"{float(row['ms_per_step']):.1f}"
    return report.table(list(lines.values()))


def timings() -> str:
    """For the larger inputs, in the first checkout that was timed."""
    lines: dict[str, Line] = defaultdict(dict)
    columns = {"": "scale model", "scale": "scale model", "full": "full size", "quick": "tuned recipe"}
    _, *rows = csv.reader((RECORDS / "timings.csv").read_text().splitlines())
    for model, command, times_larger, seconds, *_ in rows:
        if times_larger == "10" and model in columns:
            lines[command] |= {"command": f"`{command.strip()}`", columns[model]: f"{float(seconds):.1f}"}
    return report.table(list(lines.values()))


def blocks() -> dict[str, str]:
    """The text for each marker, which is named after the function that makes it."""
    makers = [headline, full_size, other_orders, scale_models, against_the_post, recipe_scores, against_compressors]
    makers += [pieces, fine_tuning, steps, timings]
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
    draw_curves()


if __name__ == "__main__":
    main()
