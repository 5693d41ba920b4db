"""The figures of the results page, from the records alone."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Series = list[tuple[str, str, Any]]  # (a row's name, its colour, what to plot)


def curves(ax: Axes, series: Series) -> None:
    for name, colour, records in series:
        for i, record in enumerate(records):
            steps, bpb = zip(*((point["step"], point["val_bpb"]) for point in record["curve"]), strict=True)
            ax.plot(steps, bpb, "o-", color=colour, lw=1.2, ms=3, label=None if i else name)
    ax.set(title="Val bpb during training, one line per seed", xlabel="step")
    ax.legend()


def depth(ax: Axes, series: Series) -> None:
    for name, colour, probe in series:
        ax.plot(*zip(*probe["by_depth"], strict=True), "o-", color=colour, ms=4, label=name)
    best = min(bpb for _, _, probe in series for _, bpb in probe["by_depth"])
    ax.set_ylim(best - 0.02, min(ax.get_ylim()[1], best + 0.4))  # far from its depth, a model leaves the chart
    ax.set(title="Val bpb against depth at scoring time (the stack, looped)", xlabel="block passes")
    ax.legend()


def orders(ax: Axes, series: Series) -> None:
    for x, (_, colour, probe) in enumerate(series):
        jitter = np.linspace(-0.15, 0.15, len(probe["permuted"]))
        ax.plot(x + jitter, probe["permuted"], "o", color=colour, ms=4)
        ax.hlines(probe["own_order"], x - 0.3, x + 0.3, color="k", lw=1)
    ax.set_xticks(range(len(series)), [name for name, _, _ in series], fontsize=9)
    ax.set(title="A run's own order (line), and random rearrangements of it (dots)")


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
    names = [name for name in rows if name.partition("+")[0] != "ensemble"]
    trained = [(name, f"C{i}", rows[name]) for i, name in enumerate(names) if rows[name]]
    probes = [(name, colour, r["probe"]) for name, colour, records in trained for r in records if "probe" in r]
    mixed = [entry for entry in probes if entry[2]["by_members"]]
    every = {"curves": trained, "depth": probes, "orders": probes, "ensemble": mixed}
    return {name: series for name, series in every.items() if series}


def draw(rows: dict[str, list[dict[str, Any]]], folder: Path, scale: str) -> None:
    folder.mkdir(exist_ok=True)
    painters = {painter.__name__: painter for painter in (curves, depth, orders, ensemble)}
    for name, series in plan(rows).items():
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        ax = figure.subplots()
        ax.set_ylabel(f"val bits per byte, at scale {scale}")
        ax.grid(alpha=0.25)
        painters[name](ax, series)
        figure.savefig(folder / f"{scale}-{name}.png", dpi=100)
