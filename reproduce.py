"""Run the post's table over several seeds, then write its tables and figures.

    python reproduce.py                                   # every row
    python reproduce.py baseline shuffle --seeds 1,2      # some rows
    python reproduce.py baseline my_idea.py --hours 2     # a config of your own; stop after two hours
    python reproduce.py shuffle --seeds 0 --sweep weight_decay=1,2,4
    python reproduce.py --report                          # rebuild from the records; trains nothing

Other --key=value flags go to train.py. The same command again skips what is finished and resumes the rest.
"""

import argparse
import hashlib
import itertools
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

import bench
import checkpoint
import cli
import configurator
import dataset
import hardware
import prepare
import programs
import report
from cli import HERE, InputError
from dataset import Dataset
from settings import HOW_KEYS, PLACE_KEYS, Config, experiment, resolve

LONG_ROWS = ("shuffle_5m", "loop_2layer", "shared_ffn")  # one seed by default; the others get three
SHARE_OF_PEAK = {"cpu": 0.35, "mps": 0.15, "cuda": 0.15}  # a rough guess, for the plan's times alone


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


@dataclass
class Job:
    name: str
    cfg: Config
    args: list[str]  # for train.py
    trial: bool
    record: Path
    folder: Path
    pending: list[list[str]] = field(default_factory=list)

    def matches(self, stored: dict[str, Any]) -> bool:
        """Whether a record or checkpoint is of this job's settings, and of its dataset as it is now."""
        name = self.cfg.dataset
        same_text = not dataset.exists(name) or Dataset(name).fingerprint == stored["fingerprint"]
        return same_text and experiment(stored["config"]) == experiment(asdict(self.cfg))

    def finished(self) -> bool:
        if not self.record.exists():
            return False
        record = report.read(self.record)
        return self.matches(record) and (self.trial or "test_bpb" in record)

    def begun(self) -> bool:
        try:
            return self.matches(checkpoint.read(self.folder / "ckpt.pt"))
        except InputError:  # there is none, or it is damaged
            return False

    def commands(self, device: str) -> list[list[str]]:
        """What is left to do: training, from its checkpoint if there is one, and then the record."""
        begun = self.begun()
        start = "--init_from=resume" if begun else "--overwrite=True"
        train = ["train.py", *self.args, start, f"--out_dir={self.folder}", f"--device={device}"]
        measure = ["measure.py", str(self.folder), str(self.record), f"--device={device}"]
        measure += [f"--command={shlex.join(['python', 'train.py', *self.args])}"]
        if self.trial:
            measure.append("--trial")
        elif self.name.partition("+")[0] == report.ENSEMBLE_OF:
            measure.append("--ensemble")
        return [measure] if begun and (self.folder / "result.json").exists() else [train, measure]


def plan(rows: list[str], seeds: str | None, sweeps: list[str], flags: list[str], out: Path) -> list[Job]:
    axes = [
        [f"--{key}={value}" for value in values.split(",")] for key, _, values in (s.partition("=") for s in sweeps)
    ]
    jobs: dict[Path, Job] = {}
    for row in rows or report.ROWS:
        row = report.ENSEMBLE_OF if row == "ensemble" else row
        file = row if row.endswith(".py") else f"config/{row}.py"
        chosen = seeds or ("1" if Path(file).stem in LONG_ROWS else "1,2,3")
        for seed, point in itertools.product(chosen.split(","), itertools.product(*axes)):
            files, given = configurator.parse_args(Config, [file, *flags, *point])
            if taken := given.keys() & {"seed", *PLACE_KEYS}:
                raise InputError(f"reproduce.py sets {taken.pop()} itself; see --seeds and --out")
            cfg = resolve(files, given | {"seed": configurator.convert(Config, "seed", seed, "--seeds")})
            cfg.check()
            programs.depths(cfg)
            swept = [flag[2:].partition("=")[0] for flag in point]
            changes = [f"{k}={v}" for k, v in sorted(given.items()) if k in swept or k not in (*HOW_KEYS, "scale")]
            tag = quote("".join(f"+{change}" for change in changes), safe="+=")
            name = files[0].stem + (tag if len(tag) < 120 else f"+{digest(tag)}")  # it has to fit a file name
            label = f"{name}-seed{cfg.seed}"
            # The digest makes an edited config start afresh.
            folder = Path("runs") / out.resolve().name / f"{label}-{cfg.scale}-{digest(experiment(asdict(cfg)))}"
            args = [file, *flags, *point, f"--scale={cfg.scale}", f"--seed={cfg.seed}"]
            job = Job(name, cfg, args, bool(point), out / "records" / cfg.scale / f"{label}.json", folder)
            if jobs.setdefault(job.record, job).folder != folder:
                raise InputError(f"two different configs are both named {files[0].stem}; rename one")
    return list(jobs.values())


def flops(job: Job) -> float:
    return job.cfg.max_iters * bench.step_flops(job.cfg, float(np.mean(programs.depths(job.cfg))))


def launch(job: Job, threads: int) -> subprocess.Popen[bytes]:
    script, *args = job.pending.pop(0)
    job.folder.mkdir(parents=True, exist_ok=True)
    with open(job.folder / "output.txt", "ab") as output:
        env = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return subprocess.Popen([sys.executable, HERE / script, *args], stdout=output, stderr=output, env=env)


def run_jobs(jobs: list[Job], slots: list[str], threads: int, deadline: float) -> int:
    """Keep a job going in each slot (a device) until all are done or time is up. Returns how many failed."""
    waiting, failures = list(jobs), 0
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for slot, device in enumerate(slots):
                if slot not in running and waiting:
                    job = waiting.pop(0)
                    job.pending = job.commands(device)
                    running[slot] = job, launch(job, threads)
                    print(f"started  {job.record.stem}; its output is in {job.folder / 'output.txt'}")
            time.sleep(0.2)
            for slot, (job, process) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[slot]
                if process.returncode:
                    failures += 1
                    last = (job.folder / "output.txt").read_text(errors="replace").strip().rpartition("\n")[2]
                    print(f"FAILED   {job.record.stem} (status {process.returncode}): {last}")
                elif job.pending:
                    running[slot] = job, launch(job, threads)
                else:
                    print(f"finished {job.record.stem}: val {report.read(job.record)['val_bpb']:.4f} bpb")
    finally:
        for _, process in running.values():
            process.terminate()  # train.py saves on SIGTERM
        for _, process in running.values():
            process.wait()
        if left := len(waiting) + len(running):
            print(f"stopped with {left} runs unfinished; the same command goes on from here")
    return failures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a config file, or: {', '.join(report.ROWS)}")
    parser.add_argument("--seeds", help="such as 1,2,3 (the default; the longer rows take only 1)")
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="scores val only; repeatable")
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

    jobs = plan(args.rows, args.seeds, args.sweep, flags, out)
    todo = sorted((job for job in jobs if not job.finished()), key=flops, reverse=True)  # long ones first
    device, cores = hardware.pick_device(jobs[0].cfg.device), torch.get_num_threads()
    devices = [device.type] * (cores if device.type == "cpu" else 1)
    if device.type == "cuda":
        named = ":" in jobs[0].cfg.device
        devices = [str(device)] if named else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    slots = list(itertools.islice(itertools.cycle(devices), min(args.jobs or len(devices), len(todo))))
    threads = max(1, cores // max(1, len(slots)))

    speed = SHARE_OF_PEAK[device.type] * bench.matmul_peak(device, hardware.pick_dtype(jobs[0].cfg.dtype, device))
    speed *= threads / cores if device.type == "cpu" else 1
    for job in jobs:
        state = "resume" if job.begun() else "redo, as its config or dataset changed" * job.record.exists()
        state = f"about {flops(job) / speed / 60:.0f} min  {state}" if job in todo else "finished"
        print(f"  {job.record.stem:<32} scale {job.cfg.scale:<5} {state}".rstrip())
    if todo:
        seconds = max(sum(map(flops, todo)) / len(slots), flops(todo[0])) / speed
        print(f"{len(todo)} of {len(jobs)} runs to do, {len(slots)} at a time: expect about {seconds / 3600:.1f} hours")
    if args.plan:
        return

    for name in {job.cfg.dataset for job in todo}:
        prepare.ensure(name)
        Dataset(name)  # a missing one is refused once, not by every run
    failures = run_jobs(todo, slots, threads, deadline)
    if (out / "records").is_dir():
        report.write(out)
    if failures:
        raise InputError(f"{failures} of {len(todo)} runs failed (see above); the same command tries them again")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli.run(main)
