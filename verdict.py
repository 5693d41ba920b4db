"""The study's tables and figures, from the records in OUT/records/SCALE/study/. study.py plans its runs."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import compare
import records
from records import Record, Rows

FINALS = ("baseline_tuned", "baseline_long", "loop_tuned", "shuffle_tuned")
CONTEST = [
    ("shuffle_tuned", "baseline_tuned"),
    ("shuffle_tuned", "baseline_long"),
    ("shuffle_tuned", "loop_tuned"),
    ("loop_tuned", "baseline_tuned"),
    ("loop_tuned", "baseline_long"),
]
SAMPLERS = ("stack", "permute", "layerdrop", "loop", "loop_in_place", "sorted", "shuffle")
CONTRASTS = {
    "random order, alone": ("permute", "stack"),
    "dropping blocks, alone": ("layerdrop", "stack"),
    "depth, by reuse": ("loop", "stack"),
    "reuse in place": ("loop_in_place", "loop"),
    "random counts, some of them 0": ("sorted", "loop_in_place"),
    "random order, at depth": ("shuffle", "sorted"),
}
COLOURS = {"baseline": "C0", "stack": "C0", "loop": "C2", "shuffle": "C3", "baseline_long": "C9"}  # as in figures.py


def tuning(record: Record) -> dict[str, str]:
    return {key: f"{record['config'][key]:g}" for key in ("muon_lr", "learning_rate", "weight_decay", "dropout")}


def scores(name: str, seeds: list[Record]) -> dict[str, str]:
    line = {"row": compare._marked(name, seeds), "seeds": str(len(seeds))}
    if not seeds:
        return line | {"block passes": "", "val bpb": "not run"}
    line["block passes"] = f"{np.mean([record['block_passes'] for record in seeds]):,.0f}"
    return line | {f"{split} bpb": compare.mean_and_spread(seeds, f"{split}_bpb") for split in ("train", "val", "test")}


def difference(row: list[Record], other: list[Record], *splits: str) -> dict[str, str]:
    cells = {}
    for split in splits:
        gaps = compare.gaps(row, other, split)
        cells[split] = compare.spread(gaps, "+") if gaps else "not run"
        if len(gaps) > 1:
            cells[f"{split}, 95% over seeds"] = compare.over_seeds(gaps)
        cells[f"{split}, 95% over text"] = compare.over_text(row, other, split)
    return cells


def train_and_val(record: Record) -> tuple[list[float], list[float]]:
    return [point["train_bpb"] for point in record["curve"]], [point["val_bpb"] for point in record["curve"]]


def val_at(record: Record, train_bpb: float) -> float:
    """Val bpb where the run first reaches this train bpb, on a straight line between its scorings."""
    train, val = train_and_val(record)
    lowest_so_far = np.minimum.accumulate(train)
    return float(np.interp(-train_bpb, -lowest_so_far, val))  # negated, as interp needs a rising axis


class Study:
    def __init__(self, out: Path, scale: str) -> None:
        self.scale = scale
        self.rows = records.load(out / "records" / scale / "study")
        self.trials = {name: seeds[0] for name, seeds in self.rows.items() if "_trial" in name}

        # Runs of the recipe that the searches start from, whether the study made them or the post's table did.
        shared = [records.recipe(r, "program") for name, r in self.trials.items() if name.endswith("_trial01")]
        others = {name: self.rows.get(name, []) for name in SAMPLERS} | records.load(out / "records" / scale)
        self.samplers: Rows = {name: [] for name in SAMPLERS}
        self.left_out = {name.rstrip("*") for name in self.rows if name.endswith("*")}
        for seeds in others.values():
            for r in seeds:
                program = r["config"]["program"]
                if program not in SAMPLERS or records._is_trial(r) or records.recipe(r, "program") not in shared:
                    continue
                if not records._belongs(r, self.samplers[program]):
                    self.left_out.add(program)
                elif r["seed"] not in [other["seed"] for other in self.samplers[program]]:
                    self.samplers[program].append(r)

        # Where no trial beats the first, the tuned row is that of the shared recipe.
        self.finals = {name: self.rows.get(name, []) for name in FINALS}
        for name, start in self.trials.items():
            method, _, number = name.partition("_trial")
            if number == "01" and start is self.best_trial(method):
                self.finals[f"{method}_tuned"] = self.samplers[start["config"]["program"]]

        # size -> method -> a run for each weight decay. A tuned run is the first at the recipe's own size.
        self.sizes: dict[int, Rows] = defaultdict(lambda: {"baseline": [], "shuffle": []})
        for name, (record, *_) in self.rows.items():
            method, sized, _ = name.partition("_size")
            if sized:
                first = self.finals[f"{method}_tuned"][:1] if name.endswith("_own") else []
                self.sizes[record["config"]["train_tokens"]][method] += [*first, record]

    def best_trial(self, method: str) -> Record:
        return min((r for name, r in self.trials.items() if name.startswith(method)), key=lambda r: r["val_bpb"])

    def best_by_size(self) -> dict[int, tuple[list[Record], list[Record]]]:
        """Shuffle's better run and the stack's, as rows of one seed, at each size that has all four runs."""

        def best(runs: list[Record]) -> list[Record]:
            return [min(runs, key=lambda record: record["val_bpb"])]

        return {
            size: (best(runs["shuffle"]), best(runs["baseline"]))
            for size, runs in sorted(self.sizes.items())
            if all(len(some) == 2 for some in runs.values())
        }

    def trial_lines(self) -> list[dict[str, str]]:
        lines = []
        for name, record in self.trials.items():
            method, _, number = name.partition("_trial")
            val = ("**{:.4f}**" if record is self.best_trial(method) else "{:.4f}").format(record["val_bpb"])
            result = {"best step": str(record["best_step"]), "train bpb": f"{record['train_bpb']:.4f}", "val bpb": val}
            lines.append({"trial": f"{compare._marked(method, [record])} {int(number)}"} | tuning(record) | result)
        return lines

    def memorization_lines(self) -> list[dict[str, str]]:
        shared = self.samplers["stack"], self.samplers["shuffle"]
        tuned = self.finals["baseline_tuned"], self.finals["shuffle_tuned"]
        recipes = {"shared and tuned": shared} if tuned == shared else {"shared": shared, "tuned": tuned}
        lines = []
        for recipe, (stack, shuffle) in recipes.items():
            if both := compare.pairs(shuffle, stack):
                trains = [train_and_val(record)[0] for pair in both for record in pair]
                high, low = min(train[0] for train in trains), max(min(train) for train in trains)
                for level in np.linspace(high, low, 4)[1:] if low < high else []:
                    gaps = [val_at(a, level) - val_at(b, level) for a, b in both]
                    line = {"recipe": recipe, "train bpb": f"{level:.3f}"}
                    lines.append(line | {"val, shuffle − stack": compare.spread(gaps, "+")})
        return lines

    def scarcity_lines(self) -> list[dict[str, str]]:
        def decays(runs: list[Record]) -> str:
            return ", ".join(f"{r['val_bpb']:.4f} ({r['config']['weight_decay']:g})" for r in runs)

        return [
            {"train tokens": f"{size:,}"}
            | {f"`{method}` val bpb (decay)": decays(runs) for method, runs in self.sizes[size].items()}
            | {
                "shuffle − baseline": compare.spread(compare.gaps(*best), "+"),
                "95% over text": compare.over_text(*best),
            }
            for size, best in self.best_by_size().items()
        ]

    def blocks(self) -> dict[str, str]:
        """The text for each marker. The one named study holds all the others."""
        finals, samplers = self.finals, self.samplers
        tables = {
            "trials": self.trial_lines(),
            "finals": [scores(name, seeds) for name, seeds in finals.items()],
            "contest": [
                {"difference": f"`{a}` − `{b}`"} | difference(finals[a], finals[b], "val", "test") for a, b in CONTEST
            ],
            "samplers": [scores(name, seeds) for name, seeds in samplers.items()],
            "contrasts": [
                {"what is added": what, "difference": f"`{a}` − `{b}`"} | difference(samplers[a], samplers[b], "val")
                for what, (a, b) in CONTRASTS.items()
            ],
            "memorization": self.memorization_lines(),
            "scarcity": self.scarcity_lines(),
        }
        found = {name: compare.table(lines) if lines else "Not run." for name, lines in tables.items()}
        trials = {name: [record] for name, record in self.trials.items()}
        found["trials"] += compare._caveats(trials) + compare.machines(trials)
        found["finals"] += compare._caveats(finals) + compare.machines(finals)
        if self.left_out:
            names = ", ".join(f"`{name}`" for name in sorted(self.left_out))
            found["finals"] += f"\n\n**Left out:** seeds of {names} whose code or settings differ from the first's."
        found["samplers"] += compare._caveats(samplers) + compare.machines(samplers)
        sized = {f"{name} at {size:,}": runs for size in self.best_by_size() for name, runs in self.sizes[size].items()}
        found["scarcity"] += compare._caveats(sized) + compare.machines(sized)
        for name in "memorization", "scarcity":
            if len(tables[name]) > 1:
                found[name] += f"\n\n![{name}](figures/{self.scale}-{name}.png)"
        whole = "\n\n".join(f"### {name.capitalize()}\n\n{text}" for name, text in found.items())
        found["study"] = whole if self.rows else "The study has not been run at this scale."
        found["contest on val"] = compare.table(tables["contest"], ["difference", "val", "val, 95% over seeds"])
        return {f"{name} {self.scale}": text for name, text in found.items()}

    def draw_memorization(self, figure: Figure) -> None:
        shared = {name: self.samplers[name] for name in ("stack", "loop", "shuffle")}
        axes = figure.subplots(1, 2, sharex=True, sharey=True)
        for ax, title, rows in zip(axes, ["Shared recipe", "Each tuned"], [shared, self.finals], strict=True):
            for name, seeds in rows.items():
                colour = COLOURS.get(name) or COLOURS[name.partition("_")[0]]
                for i, record in enumerate(seeds):
                    ax.plot(*train_and_val(record), "o-", color=colour, lw=1, ms=3, label=None if i else name)
            ax.set(title=title, xlabel="train bpb, dropout off (training runs left to right)")
            ax.grid(alpha=0.25)
            if any(rows.values()):
                ax.legend()
        axes[0].invert_xaxis()
        axes[0].set_ylabel(f"val bits per byte, at scale {self.scale}")

    def draw_scarcity(self, figure: Figure) -> None:
        ax, best = figure.subplots(), self.best_by_size()
        ax.plot(list(best), [compare.gaps(*pair)[0] for pair in best.values()], "o-", color=COLOURS["shuffle"])
        for size, pair in best.items():
            ax.vlines(size, *compare.bootstrap(*pair), color=COLOURS["shuffle"])
        ax.axhline(0, color="k", lw=1)
        ax.set(xscale="log", xlabel="train tokens", ylabel=f"val bpb, shuffle − baseline, at scale {self.scale}")
        ax.set_title("Shuffling against the stack (below 0, shuffling is better; bars are 95% over text)")
        ax.set_xticks(list(best), [f"{size:,}" for size in best])
        ax.minorticks_off()
        ax.grid(alpha=0.25)

    def draw(self, folder: Path) -> None:
        for name, lines, painter in [
            ("memorization", self.memorization_lines(), self.draw_memorization),
            ("scarcity", self.scarcity_lines(), self.draw_scarcity),
        ]:
            if len(lines) > 1:
                painter(figure := Figure(figsize=(9, 4.2), layout="constrained"))
                folder.mkdir(exist_ok=True)
                figure.savefig(folder / f"{self.scale}-{name}.png", dpi=100)
