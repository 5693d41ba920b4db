"""The figures of a run's log, of the results page and of compare.py."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from support import log
from support.cli import say
from support.files import save_picture
from support.log import Row

Series = list[tuple[str, str, Any]]  # (a row's name, its colour, what to plot)
_TRAINED = {"stack": "trained in one order", "loop": "trained in loops", "shuffle": "trained in random orders"}
_TITLES = {
    "loss": "training loss (nats per token, dropout on)",
    "depth": "blocks run in the step",
    "train_bpb": "bits per byte (averaged weights, dropout off)",
    "lr": "AdamW's learning rate",
    "grad_norm": "gradient norm, before clipping",
}


def plot(logs: list[tuple[str, list[Row]]], panels: dict[str, list[str]]) -> Figure:
    """A panel for each title, which shows those columns of every log. Lines with the same label share a colour."""
    across = min(3, len(panels))
    down = math.ceil(len(panels) / across)
    figure, colours = Figure(figsize=(max(7.5, 5 * across), 3.8 * down), layout="constrained"), dict[str, str]()
    for number, (title, columns) in enumerate(panels.items(), 1):
        ax = figure.add_subplot(down, across, number, title=title, xlabel="step")
        lines = {}
        for name, rows in logs:
            for column in columns:
                label = f"{name} {column}".strip() if len(columns) > 1 else name
                points = [(row["step"], row[column]) for row in rows if column in row]
                style: Any = {"color": colours.setdefault(label, f"C{len(colours)}"), "lw": 1.2, "ms": 3}
                if points:
                    (lines[label],) = ax.plot(*zip(*points, strict=True), "o-" if len(points) < 50 else "-", **style)
        if any(lines):
            ax.legend(lines.values(), lines.keys())
        ax.grid(alpha=0.25)
    return figure


def draw_curves(folder: Path) -> None:
    """Plot every column of log.csv. Those in bits per byte share a panel."""
    rows = log.read(folder)
    columns = [name for name in dict.fromkeys(name for row in rows for name in row) if name != "step"]
    panels = {_TITLES["train_bpb"]: [name for name in columns if name.endswith("_bpb")]}
    panels |= {_TITLES.get(name, name): [name] for name in columns if not name.endswith("_bpb")}
    try:
        save_picture(plot([("", rows)], panels), folder / "curves.png")
    except OSError as error:
        say(f"note: cannot write {folder / 'curves.png'} ({error})")


def depth(ax: Axes, series: Series) -> None:
    for name, colour, probe in series:
        ax.plot(*zip(*probe["by_depth"], strict=True), "o-", color=colour, ms=4, label=name)
    best = min(bpb for _, _, probe in series for _, bpb in probe["by_depth"])
    ax.set_ylim(best - 0.02, min(ax.get_ylim()[1], best + 0.4))  # far from its depth, a model leaves the chart
    ax.set(title="Val bpb against depth in evaluation (the blocks in fixed order, looped)", xlabel="block passes")
    ax.legend()


def orders(ax: Axes, series: Series) -> None:
    """A strip for each row, with the one that a random order harms most on top."""
    series = sorted(series, key=lambda entry: _harm(entry[2]))
    for y, (_, colour, probe) in enumerate(series):
        jitter = np.linspace(-0.15, 0.15, len(probe["permuted"]))
        ax.plot(probe["permuted"], y + jitter, "o", color=colour, ms=5, alpha=0.8)
        ax.vlines(probe["own_order"], y - 0.35, y + 0.35, color="k", lw=2, zorder=3)
        note = f"{_harm(probe):+.3f} on average"
        ax.annotate(note, (max(probe["permuted"]), y), (10, 0), textcoords="offset points", va="center", color=colour)
    ax.plot([], [], "k|", ms=12, mew=2, label="blocks in the run's own order")
    ax.plot([], [], "o", color="grey", ms=5, label="the same blocks, in a random order")
    low, high = ax.get_xlim()
    ax.set_xlim(low, high + 0.4 * (high - low))  # room for the notes
    trained = [f"{name}\n{_TRAINED.get(probe.get('program'), '')}".strip() for name, _, probe in series]
    ax.set_yticks(range(len(series)), trained, fontsize=9)
    ax.set(title="What a random order of its blocks costs a trained model", ylabel="")
    ax.set_xlabel("val bits per byte (lower is better)")
    ax.grid(False, axis="y")
    ax.legend(loc="lower right")


def _harm(probe: dict[str, Any]) -> float:
    return float(np.mean(probe["permuted"])) - probe["own_order"]


def ensemble(ax: Axes, series: Series) -> None:
    for name, colour, probe in series:
        gains = np.array(probe["by_members"]) - probe["own_order"]
        ax.plot(np.arange(len(gains)) + 1, gains, "o-", color=colour, ms=4, label=name)
    ax.axhline(0, color="k", lw=1)
    ax.set(title="Ensembles of orders, against the run's own order (below 0 is better)", xlabel="orders averaged")
    ax.set_ylabel("difference in val bits per byte")
    ax.legend()


def plan(rows: dict[str, list[dict[str, Any]]]) -> dict[str, Series]:
    """The figures that these records have something for. A row has one colour in all of them."""
    names = [name for name in rows if not name.startswith("ensemble")]
    trained = [(name, f"C{i}", rows[name]) for i, name in enumerate(names) if rows[name]]
    probes = [
        (name, colour, record["probe"] | {"program": record["config"]["program"]})
        for name, colour, records in trained
        for record in records
        if "probe" in record
    ]
    mixed = [entry for entry in probes if entry[2]["by_members"]]
    every = {"curves": trained, "depth": probes, "orders": probes, "ensemble": mixed}
    return {name: series for name, series in every.items() if series}


def draw(rows: dict[str, list[dict[str, Any]]], folder: Path, scale: str) -> None:
    for name, series in plan(rows).items():
        if name == "curves":  # a line for each seed
            figure = curves([(row, record) for row, _, records in series for record in records])
        else:
            figure = Figure(figsize=(7.5, 4.2), layout="constrained")
            ax = figure.add_subplot(ylabel=f"val bits per byte, at scale {scale}")
            ax.grid(alpha=0.25)
            {"depth": depth, "orders": orders, "ensemble": ensemble}[name](ax, series)
        save_picture(figure, folder / f"{scale}-{name}.png")


def curves(runs: list[tuple[str, dict[str, Any]]]) -> Figure:
    """Train and val side by side, on one scale, with a line for each run."""
    panels = {f"{split} bits per byte, during training": [f"{split}_bpb"] for split in ("train", "val")}
    figure = plot([(name, record["curve"]) for name, record in runs], panels)
    figure.axes[1].sharey(figure.axes[0])
    figure.axes[0].autoscale()
    return figure
