"""Differences between runs, with their intervals. Only scores of one text, kind, context and stride are paired."""

import math

import numpy as np

from extras.analysis.records import Record

RESAMPLES = 10_000
_ANGLES = 200_000  # points in the integral of Student's t


def spread(values: list[float], sign: str = "") -> str:
    return f"{np.mean(values):{sign}.4f}" + (f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "")


def mean_and_spread(row: list[Record], key: str) -> str:
    values = [record[key] for record in row if record.get(key) is not None]
    return spread(values) if values else "not evaluated"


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


def ensemble_gaps(row: list[Record]) -> list[float]:
    """Each ensemble's val bpb less that of the same weights in their own order."""
    return [record["val_bpb"] - record["single"]["val_bpb"] for record in row]


def over_seeds(values: list[float]) -> tuple[float, float]:
    """A 95% t interval for the mean of two or more."""
    half = t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def over_text(record: Record, same_weights: Record, split: str = "val") -> tuple[float, float]:
    """A 95% interval for the gap between two ways of using one model, from resampling segments of the text.

    Between two trainings it would mislead, since it often excludes zero when they differ only in their seed.
    """
    key = f"{split}_stretch_bits"
    parts = np.subtract(record[key], same_weights[key]) / record[f"{split}_bytes"]
    resampled = np.random.default_rng(0).choice(parts, (RESAMPLES, len(parts))).sum(axis=1)
    return tuple(np.quantile(resampled, [0.025, 0.975]))


def show(mean: float, interval: tuple[float, float]) -> str:
    return "{:+.4f} [{:+.4f}, {:+.4f}]".format(mean, *interval)


def gap(row: list[Record], other: list[Record], split: str = "val") -> str:
    """The mean gap with its interval over seeds, or why there is none."""
    found = gaps(row, other, split)
    if found[1:]:
        return show(float(np.mean(found)), over_seeds(found))
    if found:
        return f"{found[0]:+.4f} (one seed)"
    return why_not(row[0], other[0]) or ("" if pairs(row, other) else "not paired: no seed in common")
