"""A job is one run of train.py and then measure.py. They run side by side, and go on where they stopped."""

import hashlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import checkpoint
import configurator
import dataset
import programs
import records
from cli import HERE, InputError
from dataset import Dataset
from settings import HOW_KEYS, PLACE_KEYS, Config, experiment, resolve


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


@dataclass
class Job:
    name: str
    cfg: Config
    args: list[str]  # for train.py
    record: Path
    folder: Path
    scoring: list[str] = field(default_factory=list)  # flags for measure.py
    ready: bool = True  # or else its settings are a guess, until other jobs have finished

    def matches(self, stored: dict[str, Any]) -> bool:
        """Whether a record or checkpoint is of this job's settings, and of its dataset as it is now."""
        name = self.cfg.dataset
        same_text = not dataset.exists(name) or Dataset(name).fingerprint == stored["fingerprint"]
        return same_text and experiment(stored["config"]) == experiment(asdict(self.cfg))

    def finished(self) -> bool:
        if not self.record.exists():
            return False
        record = records.read(self.record)
        return self.matches(record) and ("--trial" in self.scoring or "test_bpb" in record)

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
        measure = ["measure.py", str(self.folder), str(self.record), f"--device={device}", *self.scoring]
        measure += [f"--command={shlex.join(['python', 'train.py', *self.args])}"]
        return [measure] if begun and (self.folder / "result.json").exists() else [train, measure]


def make(args: list[str], seed: int, out: Path, name: str = "", swept: tuple[str, ...] = ()) -> Job:
    """The job for a config file and flags. Its name, unless given, is the file's and the flags that matter."""
    files, given = configurator.parse_args(Config, args)
    if taken := given.keys() & {"seed", *PLACE_KEYS}:
        raise InputError(f"reproduce.py sets {taken.pop()} itself; see --seeds and --out")
    cfg = resolve(files, given | {"seed": seed})
    cfg.check()
    programs.depths(cfg)
    if not name:
        changes = [f"{k}={v}" for k, v in sorted(given.items()) if k in swept or k not in (*HOW_KEYS, "scale")]
        tag = quote("".join(f"+{change}" for change in changes), safe="+=")
        name = files[0].stem + (tag if len(tag) < 120 else f"+{digest(tag)}")  # it has to fit a file name
    label = f"{name}-seed{seed}"
    # The digest makes an edited config start afresh.
    folder = Path("runs") / out.resolve().name / f"{label}-{cfg.scale}-{digest(experiment(asdict(cfg)))}"
    args = [*args, f"--scale={cfg.scale}", f"--seed={seed}"]
    return Job(name, cfg, args, out / "records" / cfg.scale / f"{label}.json", folder)


def launch(job: Job, command: list[str], threads: int) -> subprocess.Popen[bytes]:
    script, *args = command
    job.folder.mkdir(parents=True, exist_ok=True)
    with open(job.folder / "output.txt", "ab") as output:
        env = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return subprocess.Popen([sys.executable, HERE / script, *args], stdout=output, stderr=output, env=env)


def run(plan: Callable[[], list[Job]], slots: list[str], threads: int, deadline: float) -> int:
    """Keep a job going in each slot (a device) until all are done or time is up. Returns how many failed.

    The plan is asked again after each job, since a result can decide what comes next.
    """
    running: dict[int, tuple[Job, list[list[str]], subprocess.Popen[bytes]]] = {}
    started: set[Path] = set()
    failures = 0

    def waiting_jobs() -> list[Job]:
        return [job for job in plan() if job.ready and job.record not in started and not job.finished()]

    waiting = waiting_jobs()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for slot, device in enumerate(slots):
                if slot not in running and waiting:
                    job = waiting.pop(0)
                    started.add(job.record)
                    command, *rest = job.commands(device)
                    running[slot] = job, rest, launch(job, command, threads)
                    print(f"started  {job.record.stem}; its output is in {job.folder / 'output.txt'}")
            time.sleep(0.2)
            for slot, (job, rest, process) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[slot]
                if process.returncode:
                    failures += 1
                    last = (job.folder / "output.txt").read_text(errors="replace").strip().rpartition("\n")[2]
                    print(f"FAILED   {job.record.stem} (status {process.returncode}): {last}")
                elif rest:
                    running[slot] = job, rest[1:], launch(job, rest[0], threads)
                else:
                    print(f"finished {job.record.stem}: val {records.read(job.record)['val_bpb']:.4f} bpb")
                    waiting = waiting_jobs()
    finally:
        for _, _, process in running.values():
            process.terminate()  # train.py saves on SIGTERM
        for _, _, process in running.values():
            process.wait()
        if waiting or running:
            left = sum(not job.finished() for job in plan())
            print(f"stopped with {left} runs unfinished; the same command goes on from here")
    return failures
