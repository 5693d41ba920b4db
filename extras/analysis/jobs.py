"""A job is one run of train.py, and then any scoring that its record lacks. Jobs go on where they stopped."""

import contextlib
import functools
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import programs
from extras.analysis import records
from extras.analysis.records import Record
from extras.corpus.reading import some
from settings import HOW_KEYS, PLACE_KEYS, Config, experiment, left_to_the_clock, resolve
from support import configurator, dataset, files, folder, log, source
from support.cli import HERE, InputError, say

_POLL_SECONDS = 0.2
_LONGEST_TAG = 120  # characters; it has to fit a file name
_FLAGS = {"test_bytes": [], "probe": ["--probe"], "ensemble": ["--ensemble"], "adaptive": ["--adapt"]}  # of --record


@dataclass
class Job:
    name: str
    cfg: Config
    args: list[str]  # for train.py
    keys: dict[str, Any]  # that make it this experiment
    record: Path
    first_folder: Path
    wanted: tuple[str, ...] = ()  # of _FLAGS, in its record; a trial wants none
    reuse: bool = False  # keep a record that earlier code trained

    @property
    def command(self) -> str:
        return shlex.join(["python", "train.py", *self.args])

    @functools.cached_property
    def code(self) -> dict[str, str]:
        return source.digests(source.gather(configurator.parse_args(Config, self.args)[0]))

    def changed_settings(self, run: Record) -> list[str]:
        old = records.keys(run)
        keys = [key for key in old | self.keys if old.get(key) != self.keys.get(key)]
        found = [f"{key} was {old.get(key, getattr(Config, key, None))}" for key in keys]
        name = self.cfg.dataset
        if "dataset" not in keys and dataset.exists(name) and dataset.Dataset(name).fingerprint != run["fingerprint"]:
            found.append(f"data/{name} was prepared differently")
        if (start := run.get("fine_tuned_from") or "scratch") != self.cfg.init_from:
            found.append(f"init_from was {start}")
        return found + [f"it was resumed with {records.change(event)}" for event in run.get("changes", [])]

    def changed_files(self, run: Record) -> list[str]:
        code = run.get("code") or {"code of which it kept no digest": ""}
        return [name for name, digest in code.items() if name != "sampler" and self.code.get(name) != digest]

    def matches(self, run: Record, reuse: bool = False) -> bool:
        """Whether a run is of this job's settings, and of its dataset and code as they are now."""
        return not self.changed_settings(run) and (reuse or not self.changed_files(run))

    def current(self) -> Path | None:
        """Its record, which after an edit has been taken back may be an earlier one."""
        paths = [path for path in (self.record, *records.earlier(self.record).values()) if path.exists()]
        return next((p for reuse in (False, self.reuse) for p in paths if self.matches(records.read(p), reuse)), None)

    def stages(self) -> list[str]:
        """What is left to do."""
        if path := self.current():
            record = records.read(path)
            if all(part in record for part in self.wanted):
                return []
            if (run := _run_in(Path(record["config"]["out_dir"]))) and "val_bpb" in run and records.alike(run, record):
                return ["score"]
        return ["train", "score"] if self.wanted else ["train"]

    def folder(self) -> Path:
        """The first that is free, or holds this very run. So no run is trained over."""
        paths = files.numbered(self.first_folder)
        return next(p for p in paths if not folder.is_taken(p) or ((run := _run_in(p)) and self.matches(run)))

    def status(self) -> str:
        """What is left of an earlier try, or why that cannot be used."""
        if path := self.current():
            edits = self.changed_files(records.read(path))
            left = "trained, and yet to be scored" if self.stages() else "finished"
            return f"reused, though its code changed: {some(edits)}" if edits else left
        if run := _run_in(self.folder()):
            return f"resume at step {run.get('step', run['config']['max_iters'])}"
        if run := records.read(self.record) if self.record.exists() else _run_in(self.first_folder):
            if changes := self.changed_settings(run):
                return f"redo beside the earlier run, as its config or dataset changed: {', '.join(changes)}"
            return f"redo beside the earlier run, as its code changed: {some(self.changed_files(run))}"
        return ""

    def tidy(self) -> None:
        """Give the current record the plain name, and note in each one what has changed since, for the tables."""
        if (path := self.current()) and path != self.record:
            if self.record.exists():
                records.retire(self.record)
            path.rename(self.record)
        for path in filter(Path.exists, [self.record, *records.earlier(self.record).values()]):
            record = records.read(path)
            changed = self.changed_files(record) + ["the config or dataset"] * bool(self.changed_settings(record))
            if changed != record.get("outdated", []):
                records.write(path, record | {"outdated": changed})

    def keep(self, path: Path) -> Record:
        """Write the record of a finished training, which needs no scoring."""
        record = {"command": self.command} | records.of_run(path)
        if self.record.exists() and not records.alike(record, records.read(self.record)):
            records.retire(self.record)
        records.write(self.record, record)
        return record


def _run_in(path: Path) -> Record | None:
    with contextlib.suppress(InputError):  # there is none, or it is damaged
        return records.of_run(path)
    return None


def make(args: list[str], seed: int, out: Path, swept: tuple[str, ...] = ()) -> Job:
    """The job for config files and flags. Its name is the files' and the flags that matter."""
    configs, given = configurator.parse_args(Config, args)
    if taken := given.keys() & {"seed", *PLACE_KEYS}:
        raise InputError(f"reproduce.py sets {taken.pop()} itself; see --seeds and --out")
    cfg = resolve(configs, given | {"seed": seed})
    cfg.check()
    programs.depths(cfg)
    changes = [f"{k}={v}" for k, v in sorted(given.items()) if k in swept or k not in (*HOW_KEYS, "scale")]
    tag = quote("".join(f"+{change}" for change in changes), safe="+=")
    name = "-".join(file.stem for file in configs) + (tag if len(tag) < _LONGEST_TAG else f"+{_short(tag)}")
    keys, label = experiment(asdict(cfg), left_to_the_clock(cfg, configs, given)), f"{name}-seed{seed}"
    record = out / "records" / cfg.scale / f"{label}.json"
    first_folder = Path("runs") / out.resolve().name / f"{label}-{cfg.scale}-{_short(keys)}"
    return Job(name, cfg, [*args, f"--scale={cfg.scale}", f"--seed={seed}"], keys, record, first_folder)


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def launch(path: Path, command: list[str], threads: int) -> subprocess.Popen[bytes]:
    script, *args = command
    path.mkdir(parents=True, exist_ok=True)
    env, flags = os.environ | {"OMP_NUM_THREADS": str(threads)}, 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP  # so that _interrupt reaches it alone
    with open(path / "output.txt", "ab") as output:
        return subprocess.Popen(
            [sys.executable, HERE / script, *args], stdout=output, stderr=output, env=env, creationflags=flags
        )


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """Ask a script to stop. train.py saves first, which it could not after Windows' terminate()."""
    if sys.platform == "win32":
        process.send_signal(signal.CTRL_BREAK_EVENT)
    else:
        process.terminate()


class _Task:
    """One stage of a job in its slot. Training waits until its folder is free."""

    def __init__(self, job: Job, stage: str, device: str, threads: int) -> None:
        self.job, self.stage, self.device, self.threads, self.name = job, stage, device, threads, job.record.stem
        self.process: subprocess.Popen[bytes] | None = None
        self.interrupted = self.failed = self.waiting = False

    def start(self) -> bool:
        """Returns whether there is anything to wait for."""
        job = self.job
        if self.stage == "score":
            record = records.read(job.record)
            self.path = Path(record["config"]["out_dir"])
            vars(job).pop("code", None)
            if not job.reuse and (edits := job.changed_files(record)):
                return self.fail(f"({some(edits)} changed since it trained, so it is not scored; see --reuse)")
            command = ["reproduce.py", "--record", str(self.path), str(job.record), f"--command={job.command}"]
            command += [flag for part in job.wanted for flag in _FLAGS[part]]
        else:
            self.path, status = job.folder(), job.status()
            if folder.in_use(self.path):
                if not self.waiting:
                    say(f"waiting  {self.name}: {self.path} is in use, perhaps by a training that is still running")
                self.waiting = True
                return True
            if (self.path / "result.json").exists() and (self.path / "best.pt").exists():
                return self.end()
            command = ["train.py", *job.args, f"--out_dir={self.path}"]
            command += ["--init_from=resume"] if folder.is_taken(self.path) else []
            say(f"started  {self.name}{f' ({status})' if status else ''}; output in {self.path / 'output.txt'}")
        self.log_at_start = self.log_time()
        self.process = launch(self.path, [*command, f"--device={self.device}"], self.threads)
        return True

    def end(self) -> bool:
        if self.stage == "train":
            say(f"trained  {self.name}: val {self.job.keep(self.path)['val_bpb']:.4f} bpb")
        else:
            say(f"scored   {self.name}")
        return False

    def fail(self, cause: str) -> bool:
        self.failed = True
        say(f"FAILED   {self.name} {cause}")
        return False

    def log_time(self) -> int:
        path = self.path / "log.csv"
        return path.stat().st_mtime_ns if path.exists() else 0

    def in_training_loop(self) -> bool:
        """Only there does a stop lose nothing: the step under way is compiled, taken and saved first."""
        if self.stage != "train" or self.log_time() in (0, self.log_at_start):
            return False
        return all(row["step"] < self.job.cfg.max_iters for row in log.read(self.path))

    def interrupt(self) -> None:
        if self.process and not self.interrupted:
            _interrupt(self.process)
            self.interrupted = True

    def advance(self, in_time: bool) -> bool:
        """Do what is due. Returns whether the task still needs its slot."""
        if self.process is None:
            return in_time and self.start()
        if (status := self.process.poll()) is None:
            if not in_time and self.in_training_loop():
                self.interrupt()
            return True
        if status and not self.interrupted:
            output = (self.path / "output.txt").read_text("utf-8", errors="replace")
            return self.fail(f"(status {status}): " + output.strip().rpartition("\n")[2])
        return status == 0 and self.end()


def run(jobs: list[Job], slots: list[str], threads: int, deadline: float) -> int:
    """Keep each slot (a device) busy until all is done or time is up. Returns how many jobs failed.

    All training comes before any further scoring. When time is up, start-up and scoring are left to end, so that even
    the shortest call gets somewhere.
    """
    queue = sorted(((job, stage) for job in jobs for stage in job.stages()), key=lambda item: item[1] != "train")
    running: dict[int, _Task] = {}
    failures, in_time = 0, True
    try:
        while running or (queue and in_time):
            for slot, device in enumerate(slots):
                busy = [task.job for task in running.values()]
                if in_time and slot not in running and (ready := [item for item in queue if item[0] not in busy]):
                    queue.remove(ready[0])
                    running[slot] = _Task(*ready[0], device, threads)
            for slot, task in list(running.items()):
                if not task.advance(in_time) and running.pop(slot).failed:
                    failures += 1
                    queue = [item for item in queue if item[0] is not task.job]
            time.sleep(_POLL_SECONDS)
            in_time = time.monotonic() < deadline
    finally:
        for task in running.values():
            task.interrupt()
        for task in running.values():
            if task.process:
                task.process.wait()
        if (running or not in_time) and (left := sum(bool(job.stages()) for job in jobs)):
            say(f"stopped with {left} runs unfinished; the same command goes on from here")
    return failures
