"""The table of docs/record.md: what each change that was tried for the record is worth."""

from pathlib import Path

import compare
import records
from records import Record


def flags(record: Record) -> list[str]:
    return [word for word in record["command"].split()[2:] if not word.startswith("--seed=")]


def trial_lines(trials: dict[str, Record]) -> list[dict[str, str]]:
    """A trial is held against the latest of the earlier ones whose command it extends by the fewest flags."""
    lines = []
    for name, record in trials.items():
        own = flags(record)
        line = {"trial": name.replace("_", " "), "val bpb": f"{record['val_bpb']:.4f}"}
        line |= {"minutes": f"{compare.minutes(record):.1f}"}
        earlier = [(len(flags(r)), n) for n, r in trials.items() if n < name and flags(r) == own[: len(flags(r))]]
        if earlier:
            shared, parent = max(earlier)
            line |= {
                "against": parent.partition("_")[0],
                "adds": " ".join(f"`{flag}`" for flag in own[shared:]),
                "difference": f"{record['val_bpb'] - trials[parent]['val_bpb']:+.4f}",
                "95% over text": compare.over_text([record], [trials[parent]]),
            }
        lines.append(line)
    return lines


def blocks(out: Path) -> dict[str, str]:
    """The text for each marker."""
    rows = records.load(out / "records/cpu/search")
    lines = trial_lines({name: seeds[0] for name, seeds in rows.items()})
    columns = ["trial", "against", "adds", "val bpb", "difference", "95% over text", "minutes"]
    numbered = {name.partition("_")[0]: seeds for name, seeds in rows.items()}
    return {"search": compare.table(lines, columns) + compare.machines(numbered)}
