"""The ladder's runs: a search on the lowest rung, whose settings every rung then takes."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import configurator
import jobs
import prepare
import records
import study
from cli import InputError
from dataset import Dataset
from jobs import Job
from records import Record
from settings import Config

# By width: heads, context and batch. The last is the post's model.
_RUNGS = {64: (2, 128, 16), 96: (3, 192, 16), 128: (4, 256, 16), 192: (3, 512, 24), 320: (5, 1024, 32)}
_WIDEST_LOOP = 96
_PARAMETERS_PER_TOKEN = 6  # as in the post
_EPOCHS = (60, 120, 240)
# Decay is counted per epoch, as muon_lr * weight_decay * its steps. The post and config/cpu.py both have about this.
_FIRST_DECAY = 0.3
_GAIN = 0.003  # bpb; less than this is no improvement
_OWN_KEYS = "scale n_embd n_head block_size batch_size train_tokens max_iters warmup_iters eval_interval".split()


def _search(trial: Callable[[int, float], Record], most_epochs: int) -> tuple[int, float]:
    """The epochs and decay at which val stops improving: first the decay, then the epochs, doubled while that pays."""

    def overfits(record: Record) -> bool:
        return record["best_step"] < record["config"]["max_iters"]

    epochs, decay = min(_EPOCHS), _FIRST_DECAY
    best = trial(epochs, decay)
    for factor in (2, 0.5) if overfits(best) else (0.5, 2):  # the likelier side first
        while (found := trial(epochs, decay * factor))["val_bpb"] < best["val_bpb"] - _GAIN:
            best, decay = found, decay * factor
        if decay != _FIRST_DECAY:
            break
    while epochs < most_epochs:
        longer = {decay: trial(2 * epochs, decay)}
        if overfits(longer[decay]):
            longer[2 * decay] = trial(2 * epochs, 2 * decay)
        chosen = min(longer, key=lambda decay: longer[decay]["val_bpb"])
        if not longer[chosen]["val_bpb"] < best["val_bpb"] - _GAIN:
            break
        best, epochs, decay = longer[chosen], 2 * epochs, chosen
    return epochs, decay


def _flags(cfg: Config, width: int, epochs: int, decay: float) -> list[str]:
    """What turns the CPU scale's recipe into a rung's."""
    heads, context, batch = _RUNGS[width]
    meta = Dataset(cfg.dataset).meta
    parameters = width * (cfg.n_layer * (4 + 2 * cfg.mlp_ratio) * width + meta["vocab_size"])
    tokens = parameters // _PARAMETERS_PER_TOKEN
    if tokens > meta["train_tokens"]:
        raise InputError(f"width {width} needs {tokens:,} tokens, more than {cfg.dataset} has; give a longer text")
    per_epoch = tokens / (batch * context)
    tenth = math.ceil(epochs * per_epoch / 10)
    values = ["cpu", width, heads, context, batch, tokens, 10 * tenth, tenth // 2, tenth]
    flags = [f"--{key}={value}" for key, value in zip(_OWN_KEYS, values, strict=True)]
    return [*flags, f"--weight_decay={decay / (cfg.muon_lr * per_epoch):.3g}"]


def _plan(
    widths: str, seeds: str | None, flags: list[str], out: Path, reuse: bool = False, most_epochs: int | None = None
) -> list[Job]:
    """Every run. Those that wait for a search are not ready, and assume that it finds nothing better."""
    if not set(widths.split(",")) <= set(map(str, _RUNGS)):
        raise InputError(f"--ladder takes some of the widths {','.join(map(str, _RUNGS))}, not {widths!r}")
    if taken := configurator.parse_args(Config, flags)[1].keys() & {*_OWN_KEYS, "weight_decay", "minutes", "program"}:
        raise InputError(f"--ladder sets {min(taken)} itself; leave it out")
    cfg = jobs.make(["config/baseline.py", *flags, "--scale=cpu"], study.TUNING_SEED, out).cfg
    if not cfg.muon_lr:
        raise InputError("--ladder counts decay through muon_lr, so give one above 0")
    prepare.ensure(cfg.dataset)
    found: list[Job] = []
    searching: set[str] = set()

    def add(name: str, method: str, seed: int, folder: str, rung: list[str]) -> Job:
        job = jobs.make([f"config/{method}.py", *flags, *rung], seed, out, name)
        job.record = job.record.parent / folder / job.record.name
        job.ready, job.reuse = method not in searching, reuse
        found.append(job)
        return job

    def trial(method: str, epochs: int, decay: float) -> Record:
        name = f"{method}_epochs{epochs}_decay{decay:g}"
        job = add(name, method, study.TUNING_SEED, "ladder/search", _flags(cfg, min(_RUNGS), epochs, decay))
        job.scoring = ["--trial"]
        if (epochs, decay) == (min(_EPOCHS), _FIRST_DECAY):
            study._refuse_another_study(job, flags)
        if job.ready and job.finished():
            return records.read(job.record)
        searching.add(method)
        return {"val_bpb": math.inf, "best_step": job.cfg.max_iters, "config": vars(job.cfg)}

    tuned = {method: _search(functools.partial(trial, method), most_epochs or max(_EPOCHS)) for method in study.METHODS}
    for width in sorted({int(width) for width in widths.split(",")}):
        for text in dict.fromkeys((seeds or ("1,2,3" if width == min(_RUNGS) else "1")).split(",")):
            seed = configurator.convert(Config, "seed", text, "--seeds")
            for method in study.METHODS:
                if method != "loop" or width <= _WIDEST_LOOP:
                    add(f"{method}_width{width}", method, seed, "ladder", _flags(cfg, width, *tuned[method]))
    return found
