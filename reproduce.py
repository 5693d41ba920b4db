"""Run the post's table over several seeds, then write its tables and figures.

    python reproduce.py                                   # every row
    python reproduce.py baseline shuffle --seeds 1,2      # some rows
    python reproduce.py baseline my_idea.py --hours 2     # a config of your own; stop after two hours
    python reproduce.py shuffle --seeds 0 --sweep weight_decay=1,2,4
    python reproduce.py --scale=full --hours 0.15         # on a GPU, nine minutes at a time
    python reproduce.py --study                           # does shuffling help, once each method is tuned?
    python reproduce.py --ladder                          # does it, as the model grows? On a GPU: --ladder 192,320
    python reproduce.py --report                          # rebuild from the records; trains nothing

Other --key=value flags go to train.py. The same command again skips what is finished, resumes the rest, and redoes
any run whose keys, dataset or code have changed.
"""

import argparse
import itertools
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch

import ablation
import bench
import cli
import configurator
import hardware
import jobs
import prepare
import programs
import records
import report
import study
from cli import InputError
from dataset import Dataset
from jobs import Job
from ladder import rungs
from settings import Config

LONG_ROWS = ("shuffle_5m", "loop_2layer", "shared_ffn")  # one seed by default; the others get three
_FIRST_ROWS = ("baseline", "shuffle", "loop")  # the most telling
SHARE_OF_PEAK = {"cpu": 0.3, "mps": 0.15, "cuda": 0.15}  # a rough guess, for the plan's times alone


def flops(job: Job) -> float:
    return job.cfg.max_iters * bench.step_flops(job.cfg, float(np.mean(programs.depths(job.cfg))))


def plan(rows: list[str], seeds: str | None, sweeps: list[str], flags: list[str], out: Path) -> list[Job]:
    swept, axes = [], []
    for sweep in sweeps:
        key, _, values = sweep.partition("=")
        swept.append(key)
        axes.append([f"--{key}={value}" for value in values.split(",")])
    found: dict[Path, Job] = {}
    for row in rows or report.ROWS:
        row = report.ENSEMBLE_OF if row == "ensemble" else row
        file = Path(row if row.endswith(".py") else f"config/{row}.py")
        chosen = seeds or ("1" if file.stem in LONG_ROWS else "1,2,3")
        for text, point in itertools.product(chosen.split(","), itertools.product(*axes)):
            seed = configurator.convert(Config, "seed", text, "--seeds")
            job = jobs.make([str(file), *flags, *point], seed, out, swept=tuple(swept))
            job.scoring = ["--trial"] if point else _scoring(file.stem, seed)
            if found.setdefault(job.record, job).folder != job.folder:
                raise InputError(f"two different configs are both named {file.stem}; rename one")
    return list(found.values())


def _scoring(row: str, seed: int) -> list[str]:
    wanted = {
        "--probe": seed == 1,
        "--ensemble": row == report.ENSEMBLE_OF,
        "--adapt": row in ablation._RECORDS,
    }
    return [flag for flag in wanted if wanted[flag]]


def _urgency(job: Job) -> tuple[bool, int, float]:
    """The most telling rows first, seed by seed. Of the rest, the long ones first, so that the slots end together."""
    row = job.name.partition("+")[0]
    if row in _FIRST_ROWS:
        return False, job.cfg.seed, _FIRST_ROWS.index(row)
    return True, job.cfg.seed, -flops(job)


def _devices(name: str) -> list[str]:
    """Where runs can go side by side: each GPU that works, or each core."""
    device = hardware.pick_device(name)
    if device.type == "cuda":
        return [str(device)] if ":" in name else hardware._usable_gpus()
    return ["cpu" for _ in range(torch.get_num_threads())] if device.type == "cpu" else [device.type]


def _show(planned: list[Job], todo: list[Job], slots: list[str], threads: int) -> None:
    """Print the plan, in the order in which it will run."""
    for job in planned:
        if job not in todo:
            files = ", ".join(job._changed_files(records.read(job.record)))
            state = f"reused, though its code changed: {files}" if files else "finished"
            print(f"  {job.record.stem:<32} scale {job.cfg.scale:<5} {state}")
    if not todo:
        return
    device = torch.device(slots[0])
    speed = SHARE_OF_PEAK[device.type] * bench.matmul_peak(device, hardware.pick_dtype(todo[0].cfg.dtype, device))
    if device.type == "cpu":
        speed *= threads / torch.get_num_threads()
    seconds, states = [flops(job) / speed for job in todo], [job._status() for job in todo]
    for job, cost, state in zip(todo, seconds, states, strict=True):
        print(f"  {job.record.stem:<32} scale {job.cfg.scale:<5} about {cost / 60:.0f} min  {state}".rstrip())
    hours = max(sum(seconds) / len(slots), *seconds) / 3600
    print(f"{len(todo)} of {len(planned)} runs to do, {len(slots)} at a time: expect about {hours:.1f} hours")
    if not todo[0].reuse and any("its code changed" in state for state in states):
        print("--reuse would keep the finished runs of earlier code, and mark them in the table")


def _joined(argv: list[str]) -> list[str]:
    """train.py's `--key value` as --key=value, so that the value is not taken for a row."""
    words: list[str] = []
    for word in argv:
        default = vars(Config()).get(words[-1][2:]) if words and words[-1].startswith("--") else None
        takes_it = word.lower() in ("true", "false") if isinstance(default, bool) else default is not None
        if takes_it and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a config file, or: {', '.join(report.ROWS)}")
    parser.add_argument("--seeds", help="such as 1,2,3 (the default; the longer rows take only 1)")
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="scores val only; repeatable")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="apply this after each row")
    parser.add_argument("--study", action="store_true", help="tune, ablate and vary the data: see study.py")
    parser.add_argument("--ladder", nargs="?", const="64,96,128", metavar="WIDTHS", help="default: %(const)s")
    parser.add_argument("--epochs", type=int, choices=rungs._EPOCHS, help="a cheaper ladder, of at most this many")
    parser.add_argument("--reuse", action="store_true", help="keep finished runs of earlier code, marked in the table")
    parser.add_argument("--hours", type=float, default=math.inf, help="save and stop after this long")
    parser.add_argument("--jobs", type=int, help="runs side by side (default: one per GPU, or per core)")
    parser.add_argument("--out", type=Path, help="for records, tables and figures (default: results; ours are in docs)")
    parser.add_argument("--plan", action="store_true", help="print the plan and stop")
    parser.add_argument("--report", action="store_true", help="only rebuild the tables and figures")
    args, flags = parser.parse_known_intermixed_args(_joined(sys.argv[1:] if argv is None else argv))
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
    ladder = args.ladder is not None
    if ladder and (args.rows or args.sweep or args.study):
        raise InputError("--ladder chooses its own runs; leave out rows, --sweep and --study")
    if args.epochs and not ladder:
        raise InputError("--epochs limits the ladder; add --ladder, or give --max_iters instead")

    def replan() -> list[Job]:
        if ladder:
            return rungs._plan(args.ladder, args.seeds, flags, out, args.reuse, args.epochs)
        return study.plan(flags, out, args.reuse) if args.study else todo

    if args.study or ladder:
        planned = replan()
    else:
        planned = sorted(plan(args.rows, args.seeds, args.sweep, args.config + flags, out), key=_urgency)
        for job in planned:
            job.reuse = args.reuse
    todo = [job for job in planned if not job.finished()]
    devices = _devices(planned[0].cfg.device)
    slots = list(itertools.islice(itertools.cycle(devices), min(args.jobs or len(devices), len(todo))))
    threads = max(1, torch.get_num_threads() // max(1, len(slots)))
    _show(planned, todo, slots, threads)
    if args.plan:
        return

    for name in {job.cfg.dataset for job in todo}:
        prepare.ensure(name)
        Dataset(name)  # a missing one is refused once, not by every run
    for job in planned:
        job._mark()
    failures = jobs.run(replan, slots, threads, deadline)
    if args.study:
        study._set_aside(replan())
    if ladder and args.epochs in (None, max(rungs._EPOCHS)):  # a search cut short leaves the longer trials standing
        study._set_aside([job for job in replan() if "--trial" in job.scoring])
    if (out / "records").is_dir():
        report.write(out)
    if failures:
        raise InputError(f"{failures} of {len(todo)} runs failed (see above); the same command tries them again")


if __name__ == "__main__":
    cli.run(main)
