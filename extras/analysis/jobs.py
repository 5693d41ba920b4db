"""A job is one run of train.py, and the evaluation that gives its result file. It is finished once that is complete."""

import itertools
import os
import queue
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from urllib.parse import quote

import numpy as np

import checkpoint
import dataset
import programs
import settings
import source
import system
from extras.analysis import records, speed
from extras.analysis.records import Record
from extras.analysis.report import ENSEMBLE_OF
from extras.launch import Launch
from extras.options import Config
from extras.recipe.minutes import left_to_the_clock
from journal import DEADLINE
from launch import Request
from system import InputError, say

_LONGEST_TAG = 120  # characters; a row's name has to fit in a file's name
_POLL_SECONDS = 30  # between looks at whether a run has measured its speed yet


class Job:
    def __init__(self, args: list[str], seed: object, out: Path, swept: list[str], reuse: bool) -> None:
        """`args` are config files and flags. With `reuse`, a result that other code trained will do."""
        self.files, flags = settings.parse_args(args)
        flags = settings.convert(Config, flags, "the flags")
        for name in flags.keys() & {"seed", *Config.PLACE}:
            raise InputError(f"reproduce.py sets {name} itself; see --seeds and --out")
        launch = Launch(Request(self.files, flags | {"seed": seed}))
        self.cfg, self.notes = launch.cfg, launch.notes
        cfg = self.cfg
        cfg.check()
        programs.candidates(cfg)  # tries the sampler
        self.flops_per_step = 0 if cfg.minutes else speed.step_flops(cfg)
        self.flags = [f"--{name}={value}" for name, value in (flags | {"scale": cfg.scale, "seed": cfg.seed}).items()]
        self.is_trial, self.reuse = bool(swept), reuse

        # A row is named by its files and the flags that matter. If that is too long, a hash stands for those not swept.
        tags = {name: quote(f"+{name}={value}", safe="+=") for name, value in sorted(flags.items())}
        tag = "".join(tags[name] for name in tags if name in swept or name not in (*Config.HOW, "scale"))
        if len(tag) > _LONGEST_TAG:
            tag = "".join(tags.pop(name, "") for name in swept) + f"+{source.short_hash(tags)}"
        self.name = "-".join(file.stem for file in self.files) + tag
        self.label = f"{self.name}-seed{cfg.seed}"

        # The two hashes that its result file will have. Its folder is named by them, so no other run is ever resumed.
        data = dataset.Dataset(cfg.dataset) if dataset.exists(cfg.dataset) else None
        fingerprint = data.fingerprint if data else ""
        asked = {"config": vars(cfg), "by_clock": left_to_the_clock(cfg, self.files, flags), "changes": []}
        asked |= {"fingerprint": fingerprint, "fine_tuned_from": "" if cfg.init_from == "scratch" else cfg.init_from}
        self.experiment = records.experiment_hash(asked)
        self.code = source.code_hash(source.gather(self.files), cfg)
        self.folder = Path("runs", out.resolve().name, f"{self.label}-{cfg.scale}-{self.experiment}-{self.code}")
        self.results = out / "records" / cfg.scale

        # What its result file must have beside val. A sweep leaves these out, so a row that takes its run adds them.
        self.scores: set[str] = set()
        if data and data.meta["test_tokens"] and not swept:
            self.scores.add("test_bpb")
        if self.files[0].stem == ENSEMBLE_OF and cfg.program == "shuffle" and not swept:
            self.scores.add("ensemble")

    def _versions(self) -> dict[Path, list[Record]]:
        """For ROW, ROW~1 and so on, up to the first unused name: this seed's file, and the results of all seeds."""
        versions = {}
        for number in itertools.count():
            row = f"{self.name}~{number}" if number else self.name
            paths = [path for path in self.results.glob("*.json") if records.row_of(path) == row]
            versions[self.results / f"{row}-seed{self.cfg.seed}.json"] = list(map(records.read, paths))
            if not paths:
                break
        return versions

    def _is_mine(self, record: Record) -> bool:
        return (record["experiment"], record["code"]) == (self.experiment, self.code)

    def store(self, record: Record) -> None:
        """In the first version of its row that holds no other experiment or code."""
        path = next(path for path, seeds in self._versions().items() if all(map(self._is_mine, seeds)))
        records.write(path, record)

    def _earlier(self) -> dict[Path, Record]:
        return {path: records.read(path) for path in self._versions() if path.exists()}

    def result(self) -> Path | None:
        """Its result file with all scores, if today's code has trained it or else, with `reuse`, other code."""
        found = self._earlier()
        same = [path for path, r in found.items() if r["experiment"] == self.experiment and self.scores <= r.keys()]
        usable = [path for path in same if self._is_mine(found[path])] or (same if self.reuse else [])
        return usable[-1] if usable else None

    def is_trained(self) -> bool:
        return (self.folder / "best.pt").exists() and (self.folder / "result.json").exists()

    def status(self) -> str:
        if self.result():
            return "finished"
        if self.is_trained():
            return "to be evaluated"
        if (self.folder / "ckpt.pt").exists():
            return "to be resumed"
        earlier = self._earlier().values()
        if any(map(self._is_mine, earlier)):
            return "again, as a sweep did not evaluate it in full, and its checkpoint is gone"
        if any(record["experiment"] == self.experiment for record in earlier):
            return "again, beside the earlier run, as its code changed; --reuse keeps a run that has all its scores"
        return "again, beside the earlier run, as its config or dataset changed" if earlier else ""

    def flops_left(self) -> float:
        rows = checkpoint.read_log(self.folder)
        return self.flops_per_step * (self.cfg.max_iters - (rows[-1]["step"] if rows else 0))

    def flops_per_second(self) -> list[float]:
        """The last speed that its training printed, if there is one."""
        output = self.folder / "output.txt"
        speeds = re.findall(rb"([\d,]+) tokens/s", output.read_bytes()) if output.exists() else []
        flops_per_token = self.flops_per_step / (self.cfg.batch_size * self.cfg.block_size)
        return [flops_per_token * int(speed.replace(b",", b"")) for speed in speeds[-1:] if flops_per_token]


def forecast(jobs: list[Job], workers: int) -> tuple[str, bool]:
    """How much training is left of these jobs and about how long it takes, and whether that time is known yet."""
    todo = [job for job in jobs if not job.result()]
    flops = sum(job.flops_left() for job in todo)
    speeds = [speed for job in jobs for speed in job.flops_per_second()]
    amount = f"{flops / 1e12:,.1f} TFLOP of training ahead" if flops else "only timed runs or evaluations are ahead"
    if flops and not any(speeds):
        return f"{amount}; the time follows once a run has measured the speed", False
    minutes = sum(job.cfg.minutes for job in todo) + (flops and flops / np.mean(speeds) / 60)
    minutes /= max(1, min(workers, len(todo)))
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, minutes):.0f} min"
    return f"{amount}: about {duration} at the speed measured here", True


class Runner:
    """Runs jobs as subprocesses, one on each device at a time."""

    def __init__(self, devices: list[str], threads: int, deadline: float) -> None:
        """At the deadline, a value of time.time(), train.py saves and stops; nothing else is interrupted."""
        self.workers, self.deadline = len(devices), deadline
        self.env = os.environ | {"OMP_NUM_THREADS": str(threads), DEADLINE: str(deadline)}
        self.free_devices: queue.SimpleQueue[str] = queue.SimpleQueue()
        for device in devices:
            self.free_devices.put(device)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.failures = 0
        self.stopping = False

    def run(self, jobs: list[Job]) -> None:
        self.configs = list(dict.fromkeys(file for job in jobs for file in job.files))
        self.commit = source.commit()
        # All jobs run from one copy of the code, so that an edit cannot reach those that are still waiting.
        with tempfile.TemporaryDirectory() as copy, ThreadPoolExecutor(self.workers) as pool:
            self.copy = Path(copy)
            source.write(source.gather(self.configs), self.copy)
            try:
                self._watch(jobs, {pool.submit(self._do, job) for job in jobs})
            except BaseException:
                self.stopping = True
                if sys.platform != "win32":  # where terminate() would not let them save, and Ctrl-C has reached them
                    for process in self.processes:
                        process.terminate()
                raise

    def _watch(self, jobs: list[Job], running: set) -> None:
        """Wait for the jobs. As soon as the speed is known, and after each job, say how long the rest will take."""
        announced = False
        while running:
            done, running = wait(running, _POLL_SECONDS, "FIRST_COMPLETED")
            for future in done:
                future.result()  # to raise what it raised
            if running and (done or not announced) and time.time() < self.deadline:
                line, announced = forecast(jobs, self.workers)
                if announced:
                    say(line)

    def _do(self, job: Job) -> None:
        # Each worker starts one whatever the time, so that even the shortest call gets somewhere.
        if self.stopping or (time.time() > self.deadline and len(self.processes) >= self.workers):
            return
        device = self.free_devices.get()
        try:
            say(f"started  {job.label}; output in {job.folder / 'output.txt'}")
            files = [self.copy / source.config_name(self.configs, file) for file in job.files]
            resume = ["--init_from=resume"] if (job.folder / "ckpt.pt").exists() else []
            flags = [*job.flags, f"--out_dir={job.folder}", *resume, f"--device={device}"]
            if not (job.is_trained() or self._call(job, "train.py", *files, *flags)):
                return
            measured = self.copy / f"{job.label}.json"
            extra = ["--trial"] if job.is_trial else ["--ensemble"] if "ensemble" in job.scores else []
            if self._call(job, "reproduce.py", "--record", job.folder, measured, *extra, f"--device={device}"):
                record = records.read(measured)
                arguments = [*map(system.relative, job.files), *job.flags]
                command = shlex.join(["python", "train.py", *arguments])
                job.store(record | {"command": command, "arguments": arguments, "commit": self.commit})
                say(f"finished {job.label}: val {record['val_bpb']:.4f} bpb")
        finally:
            self.free_devices.put(device)

    def _call(self, job: Job, script: str, *args: str | Path) -> bool:
        """Returns whether the script ran to its end."""
        if self.stopping:
            return False
        job.folder.mkdir(parents=True, exist_ok=True)
        with open(log := job.folder / "output.txt", "ab") as output:
            command = [sys.executable, self.copy / script, *args]
            self.processes.append(process := subprocess.Popen(command, stdout=output, stderr=output, env=self.env))
        if self.stopping:  # since the test above
            process.terminate()
        status = process.wait()
        if status and not (self.stopping or (status > system.SIGNALLED and time.time() > self.deadline)):
            last_line = log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
            say(f"FAILED   {job.label} (status {status}): {last_line}")
            self.failures += 1
        return status == 0
