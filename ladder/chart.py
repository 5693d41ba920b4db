"""The ladder's page and figure, from the records in OUT/records/cpu/ladder/."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import compare
import records
import verdict
from ladder.rungs import _GAIN
from records import Record, Rows

_POST_PARAMETERS = 10.5e6


def _converged(record: Record) -> str:
    """Whether val improved in the run's last fifth. The falling rate flattens any curve, so "yes" is weak evidence."""
    cut = 0.8 * record["config"]["max_iters"]
    before = min(point["val_bpb"] for point in record["curve"] if point["step"] <= cut)
    gain = before - min(point["val_bpb"] for point in record["curve"])
    return f"no ({-gain:+.3f})" if gain > _GAIN else "yes"


def _epochs(record: Record) -> int:
    cfg = record["config"]
    return cfg["max_iters"] * cfg["batch_size"] * cfg["block_size"] // cfg["train_tokens"]


def _stack(rows: Rows, seeds: list[Record]) -> list[Record]:
    """The stack on the same rung as these runs, if they are of another method."""
    cfg = seeds[0]["config"]
    return rows.get(f"baseline_width{cfg['n_embd']}", []) if cfg["program"] != "stack" else []


def _table(rows: Rows) -> str:
    lines = []
    for name, seeds in sorted(rows.items(), key=lambda row: (row[1][0]["parameters"], row[1][0]["config"]["program"])):
        line = verdict.scores(name, seeds)
        line |= {key: f"{seeds[0]['config'][key]:,}" for key in ("train_tokens", "max_iters", "weight_decay")}
        line |= {"epochs": str(_epochs(seeds[0])), "converged": ", ".join(map(_converged, seeds))}
        if stack := _stack(rows, seeds):
            line |= {f"− stack, {key}": cell for key, cell in verdict.difference(seeds, stack, "val", "test").items()}
        lines.append(line)
    return compare.table(lines) + compare._caveats(rows) + compare.machines(rows) if lines else "Not run."


def _leads(rows: Rows, search: Rows) -> str:
    """Each lead against its control: the trial that has the most of its flags, and no others."""
    trials, lines = search | rows, []
    words = {name: set(seeds[0]["command"].split()) for name, seeds in trials.items()}
    for name, seeds in rows.items():
        control = max((other for other in trials if words[other] < words[name]), key=lambda other: len(words[other]))
        line = verdict.scores(name, seeds) | {"converged": _converged(seeds[0]), "control": f"`{control}`"}
        line["adds"] = " ".join(f"`{flag}`" for flag in sorted(words[name] - words[control]))
        line["− control"] = compare.spread(compare.gaps(seeds, trials[control]), "+")
        lines.append(line | {"95% over text": compare.over_text(seeds, trials[control])})
    columns = ["row", "control", "adds", "train bpb", "val bpb", "− control", "95% over text", "converged"]
    return compare.table(lines, columns) + compare.machines(rows)


def _draw(pairs: list[tuple[list[Record], list[Record]]], post_gap: float) -> Figure:
    figure, colour = Figure(figsize=(7.5, 4.2), layout="constrained"), verdict.COLOURS["shuffle"]
    ax, sizes = figure.subplots(), [shuffled[0]["parameters"] / 1e6 for shuffled, _ in pairs]
    means = [np.mean(compare.gaps(*pair)) for pair in pairs]
    ax.plot(sizes, means, "o-", color=colour, label="ours (bars: 95% over text; crosses: seeds)")
    for size, mean, pair in zip(sizes, means, pairs, strict=True):
        ax.annotate(f"{_epochs(pair[0][0])} epochs", (size, mean), (6, -12), textcoords="offset points", fontsize=8)
        ax.vlines(size, *compare.bootstrap(*pair), color=colour)
        ax.plot([size] * len(gaps := compare.gaps(*pair)), gaps, "x", color=colour)
    ax.plot(_POST_PARAMETERS / 1e6, post_gap, "ks", label="the post's own figure (one seed)")
    ax.axhline(0, color="k", lw=1)
    ax.set(xscale="log", xlabel="millions of parameters", ylabel="val bpb, shuffle − stack")
    ax.set_title("Shuffling against the stack (below 0, shuffling is better)")
    ax.set_xticks([0.5, 1, 2, 5, 10], ["0.5", "1", "2", "5", "10"])
    ax.minorticks_off()
    ax.grid(alpha=0.25)
    ax.legend()
    return figure


def _pairs(rows: Rows) -> list[tuple[list[Record], list[Record]]]:
    """Each rung's shuffled runs and its stack's, the smallest first."""
    pairs = [(seeds, _stack(rows, seeds)) for name, seeds in rows.items() if name.startswith("shuffle")]
    return sorted((pair for pair in pairs if compare.gaps(*pair)), key=lambda pair: pair[0][0]["parameters"])


def _page(folder: Path) -> str:
    rows, search = records.load(folder), records.load(folder / "search")
    parts = [
        "# The ladder",
        "`python reproduce.py --report` writes this page from the records. A run has converged if its last fifth "
        f"lowered val by no more than {_GAIN} bpb.",
        _table(rows) + ("\n\n![ladder](../../../figures/ladder.png)" if _pairs(rows) else ""),
        "## The search on the lowest rung",
        _table(search),
    ]
    if leads := records.load(folder / "leads"):
        parts += [
            "## Leads for making shuffling pay",
            "On the lowest rung, with seed 0. Their code is gone: to repeat one, check out the `commit` in its record.",
            _leads(leads, search),
        ]
    return "\n\n".join(parts) + "\n"


def _write(out: Path, post_gap: float) -> None:
    folder = out / "records/cpu/ladder"
    if not folder.is_dir():
        return
    rows = records.load(folder)
    if pairs := _pairs(rows):
        (out / "figures").mkdir(exist_ok=True)
        _draw(pairs, post_gap).savefig(out / "figures/ladder.png", dpi=100)
    (folder / "README.md").write_text(_page(folder), "utf-8")
    print(f"\n{_table(rows)}\n\nwrote {folder / 'README.md'}")
