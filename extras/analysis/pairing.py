"""Differences between runs, with their intervals. Only scores of one text, kind, context and stride are paired."""

import math

import numpy as np

from extras.analysis.records import Record

_ANGLES = 200_000  # points in the integral of Student's t


def mean_and_spread(row: list[Record], key: str) -> str:
    """Over all of the row's seeds, or not at all: a figure from fewer would pass for the whole row's."""
    values = [record[key] for record in row if record.get(key) is not None]
    if len(values) < len(row):
        return f"only {len(values)} of {len(row)} seeds evaluated" if values else "not evaluated"
    return f"{np.mean(values):.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if values[1:] else "")


def why_not(a: Record, b: Record) -> str:
    """What keeps two scores from being compared, or "" if nothing does."""
    if a["fingerprint"] != b["fingerprint"]:
        return "not paired: another text or tokenizer"
    unlike = [f"{what} {a[what]} against {b[what]}" for what in ("kind", "context", "stride") if a[what] != b[what]]
    return f"not paired: {', '.join(unlike)}" if unlike else ""


def pairs(row: list[Record], other: list[Record]) -> list[tuple[Record, Record]]:
    """The runs of two rows that share a seed, and were evaluated alike."""
    return [(a, b) for a in row for b in other if a["seed"] == b["seed"] and not why_not(a, b)]


def t_quantile(df: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(df) tan(angle), its density is cos(angle)^(df - 1)."""
    angles = (np.arange(_ANGLES) + 0.5) * (math.pi / 2 / _ANGLES)
    mass = np.cumsum(np.cos(angles) ** (df - 1))
    return math.sqrt(df) * math.tan(angles[mass.searchsorted(0.95 * mass[-1])])


def gaps(row: list[Record], other: list[Record], split: str = "val") -> list[float]:
    """The row's bpb less the other's, seed by seed."""
    key = f"{split}_bpb"
    return [a[key] - b[key] for a, b in pairs(row, other) if key in a and key in b]


def over_seeds(values: list[float]) -> tuple[float, float]:
    """A 95% t interval for the mean of two or more."""
    half = t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def mean_gap(found: list[float], seeds: int) -> str:
    """With its interval. It says how many seeds it rests on, if they are fewer than the row's."""
    if len(found) == 1:
        return f"{found[0]:+.4f} (one seed)"
    low, high = over_seeds(found)
    return f"{np.mean(found):+.4f} [{low:+.4f}, {high:+.4f}]" + (f" ({len(found)} seeds)" if len(found) < seeds else "")


def gap(row: list[Record], other: list[Record], split: str = "val") -> str:
    """The mean gap with its interval over the seeds that both rows have, or why there is none."""
    if found := gaps(row, other, split):
        return mean_gap(found, len(row))
    return why_not(row[0], other[0]) or ("" if pairs(row, other) else "not paired: no seed in common")
