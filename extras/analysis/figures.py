"""The figures of the results page and of compare.py, from the records alone."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from support import log
from support.files import save_picture

Series = list[tuple[str, str, Any]]  # (a row's name, its colour, what to plot)
_TRAINED = {"stack": "trained in one order", "loop": "trained in loops", "shuffle": "trained in random orders"}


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
    figure = log.plot([(name, record["curve"]) for name, record in runs], panels)
    figure.axes[1].sharey(figure.axes[0])
    figure.axes[0].autoscale()
    return figure
