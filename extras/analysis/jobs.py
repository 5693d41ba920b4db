"""A job is one run of train.py, and then any evaluation that its result file lacks. Jobs go on where they stopped."""

import functools
import itertools
import os
import queue
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

import programs
from extras.analysis import records
from extras.analysis.records import Record
from extras.recipe.minutes import left_to_the_clock
from settings import HOW_KEYS, PLACE_KEYS, Config, resolve
from support import configurator, dataset, files, source
from support.cli import HERE, SIGNALLED, InputError, say
from support.journal import DEADLINE

_LONGEST_TAG = 120  # characters; it has to fit a file name
_FLAGS = {"test_bytes": [], "probe": ["--probe"], "ensemble": ["--ensemble"]}  # of --record


@dataclass
class Job:
    name: str  # of its row
    cfg: Config
    args: list[str]  # for train.py
    by_clock: list[str]
    code: str  # the hash of today's code
    out: Path
    wanted: tuple[str, ...] = ()  # of _FLAGS, in its result file; a trial wants none
    reuse: bool = False  # accept a result that other code trained

    @property
    def label(self) -> str:
        return f"{self.name}-seed{self.cfg.seed}"

    @functools.cached_property
    def hashes(self) -> Record:
        """Those that its result file will have."""
        name, start = self.cfg.dataset, self.cfg.init_from
        fingerprint = dataset.Dataset(name).fingerprint if dataset.exists(name) else "not prepared"
        run = {"config": asdict(self.cfg), "by_clock": self.by_clock, "fingerprint": fingerprint, "changes": []}
        run["fine_tuned_from"] = "" if start == "scratch" else start
        return {"experiment": records.experiment_hash(run), "code": self.code}

    @property
    def folder(self) -> Path:
        """Named by its hashes, so that no other run is ever resumed or trained over."""
        return Path("runs", self.out.resolve().name, "-".join([self.label, self.cfg.scale, *self.hashes.values()]))

    def _versions(self) -> dict[Path, list[Record]]:
        """ROW, ROW~1 and so on, up to the first unused name: this seed's file, and the results of all seeds."""
        folder, versions = self.out / "records" / self.cfg.scale, {}
        for number in itertools.count():
            row = f"{self.name}~{number}" if number else self.name
            found = [records.read(path) for path in folder.glob("*.json") if path.stem.rpartition("-seed")[0] == row]
            versions[folder / f"{row}-seed{self.cfg.seed}.json"] = found
            if not found:
                break
        return versions

    def place(self, hashes: Record) -> Path:
        """The result file for a run: in the first version of its row that holds no other kind of run."""
        versions = self._versions().items()
        return next(path for path, found in versions if all(records.alike(hashes, other) for other in found))

    def result(self) -> tuple[Path, Record] | None:
        """Its result file if it has been trained: by today's code or else, with `reuse`, by the latest other."""
        mine = [(path, records.read(path)) for path in self._versions() if path.exists()]
        same = [(path, record) for path, record in mine if record["experiment"] == self.hashes["experiment"]]
        usable = [(path, record) for path, record in same if record["code"] == self.code]
        if self.reuse and not usable:
            usable = same
        return usable[-1] if usable else None

    def stages(self) -> list[str]:
        """What is left to do."""
        if found := self.result():
            if all(part in found[1] for part in self.wanted):
                return []
            if Path(found[1]["config"]["out_dir"], "best.pt").exists():
                return ["evaluate"]
        return ["train", "evaluate"] if self.wanted else ["train"]

    def status(self) -> str:
        """What is left of an earlier try, or why that cannot be used."""
        if found := self.result():
            left = "trained, and yet to be evaluated" if self.stages() else "finished"
            return left if found[1]["code"] == self.code else f"{left}, by other code"
        if (self.folder / "ckpt.pt").exists():
            return "to be resumed"
        earlier = [records.read(path)["experiment"] for path in self._versions() if path.exists()]
        cause = "its code" if self.hashes["experiment"] in earlier else "its config or dataset"
        return f"again, beside the earlier run, as {cause} changed" if earlier else ""

    def mark_if_reused(self) -> None:
        """Note in its result file whether other code trained it, for the table."""
        if found := self.result():
            path, record = found
            if (reused := record["code"] != self.code) != record.get("reused", False):
                records.write(path, record | {"reused": reused})


def make(args: list[str], seed: int, out: Path, swept: tuple[str, ...] = ()) -> Job:
    """The job for config files and flags. Its name is the files' and the flags that matter."""
    configs, given = configurator.parse_args(Config, args)
    if taken := given.keys() & {"seed", *PLACE_KEYS}:
        raise InputError(f"reproduce.py sets {taken.pop()} itself; see --seeds and --out")
    cfg = resolve(configs, given | {"seed": seed})
    cfg.check()
    programs.depths(cfg)  # tries the sampler
    changes = [f"+{k}={v}" for k, v in sorted(given.items()) if k in swept or k not in (*HOW_KEYS, "scale")]
    tag = quote("".join(changes), safe="+=")
    name = "-".join(file.stem for file in configs) + (tag if len(tag) < _LONGEST_TAG else f"+{source.short_hash(tag)}")
    args = [*args, f"--scale={cfg.scale}", f"--seed={seed}"]
    return Job(name, cfg, args, left_to_the_clock(cfg, configs, given), source.code_hash(configs, cfg), out)


class Runner:
    """Runs jobs as subprocesses, one on each device at a time. All training comes before any further evaluation."""

    def __init__(self, devices: list[str], threads: int, deadline: float) -> None:
        """At the deadline, a value of time.time(), train.py saves and stops; nothing else is interrupted."""
        self.workers, self.deadline = len(devices), deadline
        self.env = os.environ | {"OMP_NUM_THREADS": str(threads), DEADLINE: str(deadline)}
        self.free_devices: queue.SimpleQueue[str] = queue.SimpleQueue()
        for device in devices:
            self.free_devices.put(device)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.failures: list[Job] = []
        self.stopping = False

    def run(self, jobs: list[Job]) -> int:
        """Returns how many jobs failed."""
        with ThreadPoolExecutor(max(1, self.workers)) as pool:
            try:
                list(pool.map(self._train, [job for job in jobs if "train" in job.stages()]))
                list(pool.map(self._evaluate, [job for job in jobs if job.stages() == ["evaluate"]]))
            except BaseException:
                self.stopping = True
                if sys.platform != "win32":  # where terminate() would not let them save, and Ctrl-C has reached them
                    for process in self.processes:
                        process.terminate()
                raise
        if left := [job for job in jobs if job.stages() and job not in self.failures]:
            say(f"stopped with {len(left)} runs unfinished; the same command goes on from here")
        return len(self.failures)

    def _train(self, job: Job) -> None:
        resume = ["--init_from=resume"] if (job.folder / "ckpt.pt").exists() else []
        if self._call(job, job.folder, "train.py", *job.args, f"--out_dir={job.folder}", *resume):
            record: Record = {"command": shlex.join(["python", "train.py", *job.args])} | records.of_run(job.folder)
            if not records.alike(record, job.hashes):  # so its folder must not keep a name that is made from them
                record["config"]["out_dir"] = moved = str(files.set_aside(job.folder))
                say(f"note: the code or config changed while {job.label} waited or trained; its run is now {moved}")
            records.write(job.place(record), record)
            say(f"trained  {job.label}: val {record['val_bpb']:.4f} bpb")

    def _evaluate(self, job: Job) -> None:
        if found := job.result():
            path, record = found
            run, flags = Path(record["config"]["out_dir"]), [flag for part in job.wanted for flag in _FLAGS[part]]
            if self._call(job, run, "reproduce.py", "--record", run, path, f"--command={record['command']}", *flags):
                job.mark_if_reused()
                say(f"finished {job.label}")

    def _call(self, job: Job, folder: Path, script: str, *args: str | Path) -> bool:
        """Run a script on a free device. Returns whether it ran to its end."""
        # Each worker starts one whatever the time, so that even the shortest call gets somewhere.
        if self.stopping or (time.time() > self.deadline and len(self.processes) >= self.workers):
            return False
        device, log = self.free_devices.get(), folder / "output.txt"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            say(f"started  {job.label} ({script}); output in {log}")
            with open(log, "ab") as output:
                command = [sys.executable, HERE / script, *args, f"--device={device}"]
                self.processes.append(process := subprocess.Popen(command, stdout=output, stderr=output, env=self.env))
            if self.stopping:  # since the test above
                process.terminate()
            status = process.wait()
        finally:
            self.free_devices.put(device)
        was_stopped = self.stopping or (status > SIGNALLED and time.time() > self.deadline)
        if status and not was_stopped:
            last_line = log.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
            say(f"FAILED   {job.label} (status {status}): {last_line}")
            self.failures.append(job)
        return status == 0
