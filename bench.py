"""Time whole optimizer steps of the real training code: the default path against the plain one.

    python bench.py [--scale cpu|full] [--json]
    python bench.py --quick shakespeare     # config/quick.py's model for a dataset, in place of the post's

The plain path is the same maths with --compile=False, in float32 on a CPU. Each path has a process
of its own, for its start-up time and peak memory. They take turns, on the same batches and orders.
"""

import itertools
import json
import multiprocessing
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

import prepare
import programs
import train
from extras.analysis import report, speed
from settings import Config, resolve
from support import cli, hardware
from support.dataset import Dataset

SLOW_BATCH = 2  # windows in a full-scale step without CUDA, where the real 32 take minutes


def _peak_memory(device: torch.device) -> int | None:
    """This process's greatest use so far, in bytes, where the system tells."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource  # which Windows lacks

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def worker(cfg: Config, pipe: Connection) -> None:
    """Take as many steps as asked, and report on them. Zero ends it."""
    sys.stdout = sys.stderr  # the parent's output may be JSON
    hardware.set_up(hardware.pick_device(cfg.device))
    training = train.Training(cfg, Dataset(cfg.dataset))
    while count := pipe.recv():
        steps, start = range(training.steps, training.steps + count), speed.clock(training.device)
        train.fit(training, steps.stop)
        seconds = speed.clock(training.device) - start
        orders = [programs.draw(cfg, train.stream(cfg, train.ORDERS, step), step) for step in steps]
        flops = sum(speed.step_flops(cfg, len(order), training.data.tokenizer.vocab_size) for order in orders)
        memory = _peak_memory(training.device)
        if training.device.type == "cuda":
            torch.cuda.empty_cache()  # make room for the other path
        pipe.send({"seconds": seconds, "flops": flops, "memory": memory, "hardware": training.describe()})


def plain_path(cfg: Config, device: torch.device) -> Config:
    return replace(cfg, compile=False, dtype="auto" if device.type == "cuda" else "float32")


def race(paths: dict[str, Config], rounds: int, steps: int, peak: float) -> dict[str, dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipes, startup = {}, {}
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in paths}
    for name, cfg in paths.items():
        start = time.perf_counter()
        pipes[name], theirs = context.Pipe()
        context.Process(target=worker, args=(cfg, theirs), daemon=True).start()
        theirs.close()
        pipes[name].send(1)
        pipes[name].recv()
        startup[name] = time.perf_counter() - start
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(steps)
            turns[name].append(pipe.recv())

    results = {}
    for name, cfg in paths.items():
        pipes[name].send(0)
        seconds = sum(turn["seconds"] for turn in turns[name])
        memory = turns[name][-1]["memory"]
        results[name] = {
            "tokens_per_s": rounds * steps * cfg.batch_size * cfg.block_size / seconds,
            "share_of_peak": sum(turn["flops"] for turn in turns[name]) / seconds / peak,
            "peak_memory_gb": memory / 1e9 if memory else None,
            "startup_s": startup[name],
            "batch_size": cfg.batch_size,
            "hardware": turns[name][-1]["hardware"],
        }
    for result in results.values():
        result["ratio"] = result["tokens_per_s"] / results["plain"]["tokens_per_s"]
    return results


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--scale", choices=["cpu", "full"], help="time only this scale (default: both)")
    parser.add_argument("--quick", metavar="DATASET", help="time config/quick.py's model for this dataset")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each path takes (default: %(default)s)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        raise cli.InputError("--rounds must be at least 1")

    device = hardware.pick_device(args.device)
    flags = {"device": args.device, "dataset": "pydoc", "spectral_start": 0}  # speed does not depend on the text
    flags["scale"] = in_use = args.scale or resolve([], flags).scale
    peak = speed.matmul_peak(device, hardware.pick_dtype("auto", device))
    result: dict[str, Any] = {"scale": in_use, "matmul_peak_gflops": peak / 1e9, "torch": torch.__version__, "rows": []}
    if args.quick:
        prepare.ensure(args.quick)  # the recipe is sized by it
        cases = {(in_use, "quick.py"): resolve([cli.HERE / "config/quick.py"], flags | {"dataset": args.quick})}
    else:
        scales = [args.scale] if args.scale else ["cpu", "full"]
        names = itertools.product(scales, ["stack", "shuffle"])
        cases = {(scale, name): resolve([], flags | {"scale": scale, "program": name}) for scale, name in names}
    for (scale, program), cfg in cases.items():
        print(f"timing {program} at scale {scale}", file=sys.stderr)
        prepare.ensure(cfg.dataset)
        if slow := scale == "full" and device.type != "cuda":
            cfg.batch_size = SLOW_BATCH
        paths = {"plain": plain_path(cfg, device), "default": cfg}
        if (scale, program) == (in_use, "stack"):
            paths["default + rescaler"] = replace(cfg, spectral=True)
        # A turn of ten steps holds one update of the rescaler's maps.
        timed = race(paths, args.rounds, 1 if slow and len(paths) == 2 else cfg.spectral_interval, peak)
        result["rows"] += [{"scale": scale, "program": program, "path": name} | row for name, row in timed.items()]
        if scale == in_use:
            result["hardware"] = timed["default"]["hardware"]
        if (scale, program) == (in_use, "stack"):
            result["rescaler_overhead"] = timed["default"]["ratio"] / timed["default + rescaler"]["ratio"] - 1
        if (scale, program) == (in_use, "shuffle"):
            result["speedup"] = timed["default"]["ratio"]
    print(json.dumps(result, indent=1) if args.json else report.benchmark(result))


if __name__ == "__main__":
    cli.run(main)
