"""A job is one run of train.py and then measure.py. They run side by side, and go on where they stopped."""

import functools
import hashlib
import os
import shlex
import signal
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
import runlog
from cli import InputError, _launcher
from dataset import Dataset
from settings import HOW_KEYS, PLACE_KEYS, Config, experiment, resolve

_POLL_SECONDS = 0.2
_LONGEST_TAG = 120  # characters; it has to fit a file name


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
    reuse: bool = False  # keep a record that earlier code trained

    @property
    def _files(self) -> list[Path]:
        return configurator.parse_args(Config, self.args)[0]

    @property
    def _command(self) -> str:
        return shlex.join(["python", "train.py", *self.args])

    @functools.cached_property
    def _code(self) -> dict[str, str]:
        return runlog._code(self.cfg, self._files)

    def _changed_settings(self, stored: dict[str, Any]) -> list[str]:
        """How a record or checkpoint differs from this job, but for its code."""
        old, new = experiment(stored["config"]), experiment(asdict(self.cfg))
        keys = [key for key in old | new if old.get(key) != new.get(key)]
        found = [f"{key} was {old.get(key, getattr(Config, key, None))}" for key in keys]
        name = self.cfg.dataset
        if "dataset" not in keys and dataset.exists(name) and Dataset(name).fingerprint != stored["fingerprint"]:
            found.append(f"data/{name} was prepared differently")
        past = stored.get("stats", stored)  # a checkpoint keeps it apart
        start = past.get("fine_tuned_from") or "scratch"
        if past.get("code") and start != self.cfg.init_from:  # a run with no digests did not keep this either
            found.append(f"init_from was {start}")
        return found + [f"it was resumed with {records._change(change)}" for change in past.get("changes", [])]

    def _changed_files(self, stored: dict[str, Any]) -> list[str]:
        code = stored.get("stats", stored).get("code")
        return records._changed_files(code, self._code) if code else []

    def matches(self, stored: dict[str, Any]) -> bool:
        """Whether a record or checkpoint is of this job's settings, and of its dataset and code as they are now."""
        return not self._changed_settings(stored) and not self._changed_files(stored)

    def finished(self) -> bool:
        if not self.record.exists():
            return False
        record = records.read(self.record)
        current = not self._changed_settings(record) if self.reuse else self.matches(record)
        return current and ("--trial" in self.scoring or not records._is_trial(record))

    def _checkpoint(self) -> dict[str, Any] | None:
        try:
            return checkpoint.read(self.folder / "ckpt.pt")
        except InputError:  # there is none, or it is damaged
            return None

    def begun(self) -> bool:
        saved = self._checkpoint()
        return saved is not None and self.matches(saved)

    def _status(self) -> str:
        """For a job that is not finished: what is left of an earlier try, or why that cannot be used."""
        saved = self._checkpoint()
        if saved and self.matches(saved):
            return f"resume at step {saved['step']}"
        stored = records.read(self.record) if self.record.exists() else saved
        if stored and (changes := self._changed_settings(stored)):
            return f"redo, as its config or dataset changed: {', '.join(changes)}"
        if stored and (files := self._changed_files(stored)):
            return f"redo, as its code changed: {', '.join(files)}"
        return ""

    def _mark(self) -> None:
        """Note in the record what has changed since it was trained, for the tables to show."""
        if self.record.exists():
            record = records.read(self.record)
            changed = self._changed_files(record)
            if self.ready and self._changed_settings(record):
                changed.append("the config or dataset")
            if changed != record.get("outdated", []):
                records.write(self.record, record | {"outdated": changed})

    def commands(self, device: str) -> list[list[str]]:
        """What is left to do: training, from its checkpoint if there is one, and then the record."""
        begun = self.begun()
        start = "--init_from=resume" if begun else "--overwrite=True"
        train = ["train.py", *self.args, start, f"--out_dir={self.folder}", f"--device={device}"]
        measure = ["measure.py", str(self.folder), str(self.record), f"--device={device}", *self.scoring]
        measure.append(f"--command={self._command}")
        trained = begun and (self.folder / "result.json").exists() and (self.folder / "best.pt").exists()
        return [measure] if trained else [train, measure]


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
        name = "-".join(file.stem for file in files) + (tag if len(tag) < _LONGEST_TAG else f"+{digest(tag)}")
    label = f"{name}-seed{seed}"
    # The digest makes an edited config start afresh.
    folder = Path("runs") / out.resolve().name / f"{label}-{cfg.scale}-{digest(experiment(asdict(cfg)))}"
    args = [*args, f"--scale={cfg.scale}", f"--seed={seed}"]
    return Job(name, cfg, args, out / "records" / cfg.scale / f"{label}.json", folder)


def launch(job: Job, command: list[str], threads: int) -> subprocess.Popen[bytes]:
    script, *args = command
    job.folder.mkdir(parents=True, exist_ok=True)
    env, flags = os.environ | {"OMP_NUM_THREADS": str(threads)}, 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP  # so that _interrupt reaches it alone
    with open(job.folder / "output.txt", "ab") as output:
        return subprocess.Popen([*_launcher(script), *args], stdout=output, stderr=output, env=env, creationflags=flags)


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """Ask a script to stop. train.py saves first, which it could not after Windows' terminate()."""
    if sys.platform == "win32":
        process.send_signal(signal.CTRL_BREAK_EVENT)
    else:
        process.terminate()


def _in_use(folder: Path) -> bool:
    try:
        with runlog._only_writer(str(folder)):
            return False
    except InputError:
        return True


class _Task:
    """A job in its slot: it waits until its folder is free, trains, and is measured."""

    def __init__(self, job: Job, device: str, threads: int) -> None:
        self.job, self.device, self.threads, self.name = job, device, threads, job.record.stem
        self.process: subprocess.Popen[bytes] | None = None
        self.commands: list[list[str]] = []  # the running one first
        self.log_at_start = 0
        self.interrupted = self.failed = False
        if _in_use(job.folder):
            print(f"waiting  {self.name}: {job.folder} is in use, perhaps by a training that outlived its reproduce.py")
        else:
            self.start()

    def start(self) -> None:
        status = self.job._status()
        self.commands, self.log_at_start = self.job.commands(self.device), self.log_time()
        self.process = launch(self.job, self.commands[0], self.threads)
        print(f"started  {self.name}{f' ({status})' if status else ''}; output in {self.job.folder / 'output.txt'}")

    def log_time(self) -> int:
        log = self.job.folder / "log.csv"
        return log.stat().st_mtime_ns if log.exists() else 0

    def in_training_loop(self) -> bool:
        """Only there does a stop lose nothing: the step under way is compiled, taken and saved first."""
        if self.commands[0][0] != "train.py" or self.log_time() in (0, self.log_at_start):
            return False
        return all(row["step"] < self.job.cfg.max_iters for row in runlog.read_log(self.job.folder))

    def interrupt(self) -> None:
        if self.process and not self.interrupted:
            _interrupt(self.process)
            self.interrupted = True

    def fail(self, cause: str) -> None:
        self.failed = True
        print(f"FAILED   {self.name} {cause}")

    def advance(self, in_time: bool) -> bool:
        """Do what is due. Returns whether the task still needs its slot."""
        job = self.job
        if self.process is None:
            if in_time and not _in_use(job.folder):
                self.start()
            return in_time
        status = self.process.poll()
        if status is None:
            if not in_time and self.in_training_loop():
                self.interrupt()
            return True
        self.commands.pop(0)
        if status and not self.interrupted:
            output = (job.folder / "output.txt").read_text("utf-8", errors="replace")
            self.fail(f"(status {status}): " + output.strip().rpartition("\n")[2])
        elif not self.commands:
            print(f"finished {self.name}: val {records.read(job.record)['val_bpb']:.4f} bpb")
        elif in_time:
            trained_by = records._of_run(job.folder)["code"]
            if files := records._changed_files(trained_by, runlog._code(job.cfg, job._files)):
                self.fail(f"({', '.join(files)} changed while it trained, so it cannot be scored)")
                return False
            self.process = launch(job, self.commands[0], self.threads)
            return True
        return False


def run(plan: Callable[[], list[Job]], slots: list[str], threads: int, deadline: float) -> int:
    """Keep a job going in each slot (a device) until all are done or time is up. Returns how many failed.

    The plan is asked again after each job, since a result can decide what comes next. When time is up, start-up and
    scoring are left to end, so that even the shortest call gets somewhere.
    """
    running: dict[int, _Task] = {}
    started: set[Path] = set()
    failures, in_time = 0, True

    def waiting_jobs() -> list[Job]:
        return [job for job in plan() if job.ready and job.record not in started and not job.finished()]

    waiting = waiting_jobs()
    try:
        while running or (waiting and in_time):
            for slot, device in enumerate(slots):
                if slot not in running and waiting and in_time:
                    started.add(waiting[0].record)
                    running[slot] = _Task(waiting.pop(0), device, threads)
            time.sleep(_POLL_SECONDS)
            in_time = time.monotonic() < deadline
            for slot, task in list(running.items()):
                if not task.advance(in_time):
                    failures += running.pop(slot).failed
                    waiting = waiting_jobs()
    finally:
        for task in running.values():
            task.interrupt()
        for task in running.values():
            if task.process:
                task.process.wait()
        if (running or not in_time) and (left := sum(not job.finished() for job in plan())):
            print(f"stopped with {left} runs unfinished; the same command goes on from here")
    return failures
