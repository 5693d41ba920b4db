"""Time whole optimizer steps of the real training code: the default path against the plain one.

    python bench.py [--scale cpu|full] [--json]
    python bench.py --quick shakespeare     # config/quick.py's model for a dataset, in place of the post's

The plain path is the same maths with --compile=False, in float32 on a CPU. The paths take turns, on the same batches
and orders.
"""

import contextlib
import json
import sys
from dataclasses import replace
from typing import Any

import system  # isort: skip (first, since it says how to install any missing package)
import torch

import hardware
import prepare
import train
from dataset import Dataset
from extras.analysis import report, speed
from extras.options import Config
from extras.training import Training
from settings import resolve

SLOW_BATCH = 2  # windows in a full-scale step without CUDA, where the real 32 take minutes


def race(kind: type[train.Training], paths: dict[str, Config], rounds: int, steps: int) -> list[dict[str, Any]]:
    """A row for each path. The first one is the plain path."""
    trainings = {name: kind(cfg, Dataset(cfg.dataset)) for name, cfg in paths.items()}
    turns: dict[str, list[float]] = {name: [] for name in paths}  # in seconds
    for count in [1] + [steps] * rounds:  # the first step compiles
        for name, training in trainings.items():
            began = speed.clock(training.device)
            train.fit(training, training.steps + count)
            turns[name].append(speed.clock(training.device) - began)
    rows = []
    for name, cfg in paths.items():
        seconds = sum(turns[name][1:])
        row = {"path": name, "batch_size": cfg.batch_size, "hardware": trainings[name].describe()}
        row["tokens_per_s"] = rounds * steps * cfg.batch_size * cfg.block_size / seconds
        rows.append(row | {"ratio": sum(turns["plain"][1:]) / seconds, "first_step_s": turns[name][0]})
    return rows


def measure(args: Any) -> dict[str, Any]:
    device = hardware.pick_device(args.device)
    flags = {"device": args.device, "dataset": args.quick or "pydoc", "spectral_start": 0}  # any text is as fast
    prepare.ensure(flags["dataset"])
    in_use = args.scale or resolve(Config, [], flags)[0].scale
    cases = [(in_use, "quick.py")]
    if not args.quick:
        cases = [
            (scale, name)
            for scale in ([args.scale] if args.scale else ["cpu", "full"])
            for name in ("stack", "shuffle")
        ]
    rows = []
    for scale, program in cases:
        print(f"timing {program} at scale {scale}")
        files = [system.HERE / "config/quick.py"] if args.quick else []
        cfg, _ = resolve(Config, files, flags | {"scale": scale, "program": "stack" if args.quick else program})
        if slow := scale == "full" and device.type != "cuda":
            cfg.batch_size = SLOW_BATCH
        paths = {
            "plain": replace(cfg, compile=False, dtype="auto" if device.type == "cuda" else "float32"),
            "default": cfg,
        }
        if (scale, program) == (in_use, "stack"):
            paths["default + rescaler"] = replace(cfg, spectral=True)
        steps = 1 if slow and len(paths) == 2 else cfg.spectral_interval  # so a turn holds one update of the maps
        with hardware.training_on(device):
            timed = race(Training if args.quick else train.Training, paths, args.rounds, steps)
        rows += [{"scale": scale, "program": program} | row for row in timed]
    return {"scale": in_use, "hardware": timed[1]["hardware"], "torch": torch.__version__, "rows": rows}


def table(result: dict[str, Any]) -> str:
    lines = [
        {name: row[name] for name in ("scale", "program", "path")}
        | {"batch": str(row["batch_size"]), "tokens/s": f"{row['tokens_per_s']:,.0f}", "ratio": f"{row['ratio']:.2f}"}
        for row in result["rows"]
    ]
    return f"{report.table(lines)}\n\n{result['hardware']}; torch {result['torch']}."


def main(argv: list[str] | None = None) -> None:
    parser = system.parser(__doc__)
    parser.add_argument("--scale", choices=["cpu", "full"], help="time only this scale (default: both)")
    parser.add_argument("--quick", metavar="DATASET", help="time config/quick.py's model for this dataset")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each path takes (default: %(default)s)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        raise system.InputError("--rounds must be at least 1")
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the result
        result = measure(args)
    print(json.dumps(result, indent=1) if args.json else table(result))


if __name__ == "__main__":
    system.as_command(main)
