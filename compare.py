"""How rows differ and how sure that is, as the cells of a Markdown table."""

import math
from collections import defaultdict

import numpy as np

from records import Record, Rows

RESAMPLES = 10_000


def table(lines: list[dict[str, str]], columns: list[str] | None = None) -> str:
    columns = columns or list(dict.fromkeys(column for line in lines for column in line))
    body = [[line.get(column, "") for column in columns] for line in lines]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [columns, ["---"] * len(columns), *body])


def machines(rows: Rows) -> str:
    names = defaultdict(list)
    for name, seeds in rows.items():
        for machine in sorted({f"{r['hardware']}, torch {r['torch']}" for r in seeds}):
            names[machine].append(f"`{name}`")
    return "".join(f"\n\nRun on {machine}: {', '.join(some)}." for machine, some in names.items())


def minutes(record: Record) -> float:
    """For a one-thread run, processor time, which the runs beside it do not stretch. Otherwise wall time."""
    return record["cpu_seconds" if "threads: 1," in record["hardware"] else "seconds"] / 60


def spread(values: list[float], sign: str = "") -> str:
    return f"{np.mean(values):{sign}.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "")


def mean_and_spread(row: list[Record], key: str) -> str:
    values = [record[key] for record in row if record.get(key) is not None]
    return spread(values) if values else "not scored"


def pairs(row: list[Record], other: list[Record]) -> list[tuple[Record, Record]]:
    """The runs of two rows that share a seed, a text and a stride."""
    return [(a, b) for a in row for b in other if all(a[key] == b[key] for key in ("seed", "fingerprint", "stride"))]


def t_quantile(df: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(df) tan(angle), its density is cos(angle)^(df - 1)."""
    angles = (np.arange(200_000) + 0.5) * (math.pi / 2 / 200_000)
    mass = np.cumsum(np.cos(angles) ** (df - 1))
    return math.sqrt(df) * math.tan(angles[mass.searchsorted(0.95 * mass[-1])])


def gaps(row: list[Record], other: list[Record], split: str = "val") -> list[float]:
    """The row's bpb less the other's, seed by seed."""
    return [a[f"{split}_bpb"] - b[f"{split}_bpb"] for a, b in pairs(row, other)]


def over_seeds(values: list[float]) -> str:
    """A 95% t interval for the mean."""
    if len(values) < 2:
        return "(one seed)"
    mean, half = np.mean(values), t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return f"[{mean - half:+.4f}, {mean + half:+.4f}]"


def bootstrap(row: list[Record], other: list[Record], split: str = "val") -> tuple[float, float]:
    """A 95% interval for the mean gap, from resampling stretches of the text. The seeds stay fixed."""
    key = f"{split}_stretch_bits"
    parts = np.mean([np.subtract(a[key], b[key]) / a[f"{split}_bytes"] for a, b in pairs(row, other)], axis=0)
    low, high = np.quantile(np.random.default_rng(0).choice(parts, (RESAMPLES, len(parts))).sum(axis=1), [0.025, 0.975])
    return low, high


def over_text(row: list[Record], other: list[Record], split: str = "val") -> str:
    return "[{:+.4f}, {:+.4f}]".format(*bootstrap(row, other, split)) if pairs(row, other) else ""
