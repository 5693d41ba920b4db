"""Run the post's table over several seeds, then write its tables and figures.

    python reproduce.py                                   # every row
    python reproduce.py baseline shuffle --seeds 1,2      # some rows
    python reproduce.py baseline my_idea.py --hours 2     # a config of your own; stop after two hours
    python reproduce.py shuffle --seeds 0 --sweep weight_decay=1,2,4
    python reproduce.py --study                           # does shuffling help, once each method is tuned?
    python reproduce.py --report                          # rebuild from the records; trains nothing

Other --key=value flags go to train.py. The same command again skips what is finished and resumes the rest.
"""

import argparse
import itertools
import math
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

import bench
import cli
import configurator
import hardware
import jobs
import prepare
import programs
import report
import study
from cli import InputError
from dataset import Dataset
from jobs import Job
from settings import Config

LONG_ROWS = ("shuffle_5m", "loop_2layer", "shared_ffn")  # one seed by default; the others get three
SHARE_OF_PEAK = {"cpu": 0.3, "mps": 0.15, "cuda": 0.15}  # a rough guess, for the plan's times alone


def flops(job: Job) -> float:
    return job.cfg.max_iters * bench.step_flops(job.cfg, float(np.mean(programs.depths(job.cfg))))


def plan(rows: list[str], seeds: str | None, sweeps: list[str], flags: list[str], out: Path) -> list[Job]:
    swept = tuple(sweep.partition("=")[0] for sweep in sweeps)
    axes = [
        [f"--{key}={value}" for value in values.split(",")] for key, _, values in (s.partition("=") for s in sweeps)
    ]
    found: dict[Path, Job] = {}
    for row in rows or report.ROWS:
        row = report.ENSEMBLE_OF if row == "ensemble" else row
        file = Path(row if row.endswith(".py") else f"config/{row}.py")
        chosen = seeds or ("1" if file.stem in LONG_ROWS else "1,2,3")
        for text, point in itertools.product(chosen.split(","), itertools.product(*axes)):
            seed = configurator.convert(Config, "seed", text, "--seeds")
            job = jobs.make([str(file), *flags, *point], seed, out, swept=swept)
            extras = ["--probe"] * (seed == 1) + ["--ensemble"] * (file.stem == report.ENSEMBLE_OF)
            job.scoring = ["--trial"] if point else extras
            if found.setdefault(job.record, job).folder != job.folder:
                raise InputError(f"two different configs are both named {file.stem}; rename one")
    return list(found.values())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a config file, or: {', '.join(report.ROWS)}")
    parser.add_argument("--seeds", help="such as 1,2,3 (the default; the longer rows take only 1)")
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="scores val only; repeatable")
    parser.add_argument("--study", action="store_true", help="tune, ablate and vary the data: see study.py")
    parser.add_argument("--hours", type=float, default=math.inf, help="save and stop after this long")
    parser.add_argument("--jobs", type=int, help="runs side by side (default: one per GPU, or per core)")
    parser.add_argument("--out", type=Path, help="for records, tables and figures (default: results; ours are in docs)")
    parser.add_argument("--plan", action="store_true", help="print the plan and stop")
    parser.add_argument("--report", action="store_true", help="only rebuild the tables and figures")
    args, flags = parser.parse_known_intermixed_args(argv)
    if not args.hours > 0 or (args.jobs is not None and args.jobs < 1):
        raise InputError("--hours and --jobs must be above 0")
    deadline, out = time.monotonic() + 3600 * args.hours, args.out or Path("results")

    if args.report:
        folders = [path for path in ([args.out] if args.out else [report.DOCS, out]) if (path / "records").is_dir()]
        if not folders:
            raise InputError(f"there are no records in {out}; run reproduce.py without --report first")
        for folder in folders:
            report.write(folder)
        return

    if args.study and (args.rows or args.seeds or args.sweep):
        raise InputError("--study chooses its own rows, seeds and sweeps; leave them out")
    planned = study.plan(flags, out) if args.study else plan(args.rows, args.seeds, args.sweep, flags, out)
    todo = sorted((job for job in planned if not job.finished()), key=flops, reverse=True)  # long ones first
    cfg = planned[0].cfg
    device, cores = hardware.pick_device(cfg.device), torch.get_num_threads()
    devices = [device.type] * (cores if device.type == "cpu" else 1)
    if device.type == "cuda":
        named = ":" in cfg.device
        devices = [str(device)] if named else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    slots = list(itertools.islice(itertools.cycle(devices), min(args.jobs or len(devices), len(todo))))
    threads = max(1, cores // max(1, len(slots)))

    speed = SHARE_OF_PEAK[device.type] * bench.matmul_peak(device, hardware.pick_dtype(cfg.dtype, device))
    speed *= threads / cores if device.type == "cpu" else 1
    for job in planned:
        state = "resume" if job.begun() else "redo, as its config or dataset changed" * job.record.exists()
        state = f"about {flops(job) / speed / 60:.0f} min  {state}" if job in todo else "finished"
        print(f"  {job.record.stem:<32} scale {job.cfg.scale:<5} {state}".rstrip())
    if todo:
        seconds = max(sum(map(flops, todo)) / len(slots), flops(todo[0])) / speed
        count = f"{len(todo)} of {len(planned)} runs to do, {len(slots)} at a time"
        print(f"{count}: expect about {seconds / 3600:.1f} hours")
    if args.plan:
        return

    for name in {job.cfg.dataset for job in todo}:
        prepare.ensure(name)
        Dataset(name)  # a missing one is refused once, not by every run
    failures = jobs.run(lambda: study.plan(flags, out) if args.study else todo, slots, threads, deadline)
    if (out / "records").is_dir():
        report.write(out)
    if failures:
        raise InputError(f"{failures} of {len(todo)} runs failed (see above); the same command tries them again")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli.run(main)
