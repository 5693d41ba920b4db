"""Does shuffling help, and why? The runs of `python reproduce.py --study`; verdict.py makes their tables.

Everything is relative to the scale's own recipe, so the same command serves any scale and dataset.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jobs
import prepare
import records
from cli import InputError
from dataset import Dataset
from jobs import Job
from records import Record
from settings import Config

METHODS = ("shuffle", "loop", "baseline")  # the slowest first
OTHER_SAMPLERS = ("loop_in_place", "sorted", "permute", "layerdrop")
TUNING_SEED, SEEDS = 0, (1, 2, 3)
_FACTOR, _DROPOUT_STEP = 2.0, 0.1  # between neighbours in the search


@dataclass(frozen=True)
class Point:
    learning_rate: float
    muon_lr: float
    weight_decay: float
    dropout: float

    @staticmethod
    def of(cfg: Config) -> "Point":
        return Point(cfg.learning_rate, cfg.muon_lr, cfg.weight_decay, cfg.dropout)

    def step(self, axis: str, sign: int) -> "Point":
        """A neighbour. Decay acts through rate * decay, so a step in the rates holds that product fixed."""
        rate = _FACTOR**sign if axis == "rates" else 1
        decay = _FACTOR**sign if axis == "decay" else 1
        dropout = round(self.dropout + _DROPOUT_STEP * sign, 6) if axis == "dropout" else self.dropout
        return Point(self.learning_rate * rate, self.muon_lr * rate, self.weight_decay * decay / rate, dropout)

    def flags(self) -> list[str]:
        return [f"--{key}={value}" for key, value in vars(self).items()]


def search(start: Point, trial: Callable[[Point], Record]) -> Point:
    """Move along each axis in turn until the best point has a worse one on both sides.

    That takes seven trials, and one more each time the best is at the edge of those tried.
    """
    best, record = start, trial(start)
    for axis in "rates", "decay", "dropout":
        origin, overfits = best, record["best_step"] < record["config"]["max_iters"]
        for sign in (1, -1) if axis == "rates" or overfits else (-1, 1):  # the likelier side first
            while 0 <= (point := best.step(axis, sign)).dropout < 1:
                if (result := trial(point))["val_bpb"] >= record["val_bpb"]:
                    break
                best, record = point, result
            if best != origin:
                break
    return best


def plan(flags: list[str], out: Path, reuse: bool = False) -> list[Job]:
    """Every run. Those that wait for a search are not ready, and assume that it finds nothing better."""
    found: list[Job] = []
    searching: set[str] = set()

    def add(name: str, method: str, seed: int, changes: list[str], trial: bool = False) -> Job:
        job = jobs.make([f"config/{method}.py", *flags, *changes], seed, out, name)
        job.record = job.record.parent / "study" / job.record.name
        job.scoring = ["--trial"] if trial else []
        job.ready, job.reuse = method not in searching, reuse
        if name.endswith("_trial01"):
            _refuse_another_study(job, flags)
        found.append(job)
        return job

    def table_row(method: str, seed: int) -> Job:
        """A run that the post's table has too, so that it is made only once."""
        job = jobs.make([f"config/{method}.py", *flags], seed, out)
        job.scoring, job.reuse = ["--probe"] if seed == 1 else [], reuse
        return job

    def tune(method: str) -> Point:
        numbers = itertools.count(1)

        def trial(point: Point) -> Record:
            job = add(f"{method}_trial{next(numbers):02}", method, TUNING_SEED, point.flags(), trial=True)
            if job.ready and job.finished():
                return records.read(job.record)
            searching.add(method)
            return {"val_bpb": math.inf, "best_step": 0, "config": vars(job.cfg)}

        return search(shared[method], trial)

    # A fair contest: each method is tuned alike, and then the stack also gets shuffling's block passes.
    shared = {method: Point.of(table_row(method, SEEDS[0]).cfg) for method in METHODS}
    tuned = {method: tune(method) for method in METHODS}
    cfg = table_row("shuffle", SEEDS[0]).cfg
    steps = round(cfg.max_iters * (cfg.min_depth + cfg.max_depth) / 2 / cfg.n_layer)
    for seed in SEEDS:
        for method in METHODS:
            if tuned[method] != shared[method] or method in searching:
                add(f"{method}_tuned", method, seed, tuned[method].flags())
            else:  # the shared recipe won
                found.append(table_row(method, seed))
        add("baseline_long", "baseline", seed, [*tuned["baseline"].flags(), f"--max_iters={steps}"])

    # What does the work: only the sampler changes, under the shared recipe.
    for seed in SEEDS[:2]:
        for program in OTHER_SAMPLERS:
            add(program, "baseline", seed, [f"--program={program}"]).ready = True
        found += [table_row(method, seed) for method in METHODS]

    # Scarcity: less text calls for more decay, and for fewer steps, or it is learnt by heart before the first score.
    # The tuned run of the first seed is one of these.
    prepare.ensure(cfg.dataset)
    whole = Dataset(cfg.dataset).meta["train_tokens"]
    own = min(cfg.train_tokens or whole, whole)
    for size in [own // 4, own, 4 * own] if 4 * own <= whole else [own // 16, own // 4, own]:
        counts = ("max_iters", "warmup_iters", "eval_interval") if size < own else ()
        schedule = [f"--{key}={math.ceil(getattr(cfg, key) * size / own)}" for key in counts]
        for method in "shuffle", "baseline":
            guess = tuned[method].weight_decay * 2 ** round(math.log(own / size, 4))  # doubled for a quarter
            if size == own:
                decays = {"own": guess * 2}
            else:
                decays = {"1": guess, "2": guess * 2 if size < own else guess / 2}
            for tag, decay in decays.items():
                changes = [*replace(tuned[method], weight_decay=decay).flags(), f"--train_tokens={size}", *schedule]
                add(f"{method}_size{size}_{tag}", method, SEEDS[0], changes, trial=True)
    return list({job.record: job for job in found}.values())  # a run may serve two questions


def _refuse_another_study(first_trial: Job, flags: list[str]) -> None:
    """An edit makes a study redo its runs, but other flags ask for another study, which must not replace it."""
    if not first_trial.record.exists():
        return
    record = records.read(first_trial.record)
    changes = first_trial._changed_settings(record)
    tuned = tuple(f"--{key}=" for key in vars(Point.of(first_trial.cfg)))  # every trial has these flags
    old, new = (
        [word for word in command.split() if not word.startswith(tuned)]
        for command in (record.get("command", ""), first_trial._command)
    )
    if changes and (old != new or any(flag.startswith(tuned) for flag in flags)):
        folder = first_trial.record.parent
        raise InputError(f"{folder} holds a study of other settings ({', '.join(changes)}); give another --out")


def _set_aside(planned: list[Job]) -> None:
    """A search that was redone may take another path. Move the records of the old one out of the tables."""
    if all(job.ready for job in planned):
        folder = planned[0].record.parent
        for path in sorted(set(folder.glob("*.json")) - {job.record for job in planned}):
            (folder / "superseded").mkdir(exist_ok=True)
            path.replace(folder / "superseded" / path.name)
            print(f"{path.name} is no longer part of the study, and is now in {folder / 'superseded'}")
