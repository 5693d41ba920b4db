"""Train a GPT whose blocks run in a new order each step.

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later wins: the keys' defaults, the scale (config/cpu.py), config files, flags.
"""

import bisect
import contextlib
import copy
import inspect
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import checkpoint
import cli
import configurator
import evaluate
import hardware
import prepare
import programs
import runlog
from cli import InputError
from dataset import Dataset, spread
from programs import Order
from settings import HOW_KEYS, PLACE_KEYS, SHAPE_KEYS, Config, resolve
from trainer import PROGRAMS, Trainer, stream

TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
VAL_SAMPLE = 131_072  # a longer val is sampled until the final score; Shakespeare's is used whole
_EARLY_GAP = 0.25  # early scorings are this share of the steps so far apart


def fit(trainer: Trainer, stats: runlog.Stats) -> None:
    """The training loop."""
    cfg, scorings = trainer.cfg, _scorings(trainer.cfg, trainer)
    with deferred_signals() as caught, _Journal(trainer, stats) as journal:
        while trainer.steps < cfg.max_iters:
            # Draw this step's program, such as [3, 0, 0, 7], and train on one batch with the blocks in that order.
            trainer.order = programs.draw(cfg, stream(cfg, PROGRAMS, trainer.steps), trainer.steps)
            loss, order = trainer.step()
            stats.block_passes += len(order)

            stopping = trainer.any_rank(bool(caught))  # by Ctrl-C
            scoring = trainer.steps % cfg.eval_interval == 0 or trainer.steps in scorings
            journal.note(loss, order, scoring, stopping)  # log; when scoring, also score val and save
            if stopping:
                caught.append(signal.SIGTERM)  # in case only another rank was told
                break


def finish(trainer: Trainer, stats: runlog.Stats) -> None:
    """Choose the best checkpoint's order on val, give it its reported score, and write result.json."""
    cfg, out, clock = trainer.cfg, Path(trainer.cfg.out_dir), time.perf_counter()
    best = checkpoint.read(out / "best.pt")
    trainer.ema.load_state_dict(best["model"])
    val, stride = trainer.data.tokens("val"), evaluate.report_stride(cfg)

    print(f"best checkpoint: step {best['step']}. Val bpb by order (static, stride {cfg.block_size}):")
    stacks, chosen_by, by_order = programs.candidates(cfg), programs._to_score(cfg), []
    orders = chosen_by if cfg.eval_order else stacks + [order for order in chosen_by if order not in stacks]
    for order in orders:
        known = chosen_by == [order]
        by_order.append(stats.best_bpb if known else score(trainer, spread(val, VAL_SAMPLE), order))
        name = f"the stack x{stacks.index(order) + 1}" if order in stacks else programs.show(order)
        print(f"  {by_order[-1]:.4f}  depth {len(order):<3} {name}")
    order = orders[int(np.argmin(by_order))]
    checkpoint.save(out / "best.pt", best | {"order": order, "finished": True})

    result: dict[str, Any] = {
        **evaluate.summary("val", evaluate.token_bits(trainer.ema, val, order, stride), val, trainer.data.tokenizer),
        "train_bpb": score(trainer, spread(trainer.train_tokens(), TRAIN_SAMPLE), order, stride),
        "kind": "static",
        "dataset": cfg.dataset,
        "stride": stride,
        "order": order,
        "val_bpb_by_loops": [bpb for order, bpb in zip(orders, by_order, strict=True) if order in stacks],
        "best_step": best["step"],
        "parameters": sum(p.numel() for p in trainer.model.parameters()),
        "torch": str(torch.__version__),
        "config": asdict(cfg),
    }
    stats.eval_seconds += time.perf_counter() - clock
    result |= stats.now() | {"hardware": stats.hardware or trainer.describe()}
    runlog.draw_curves(out)
    cli.write_atomically(out / "result.json", json.dumps(result, indent=1).encode())
    print(f"{cfg.dataset} val: {result['val_bpb']:.4f} bpb (static, stride {stride}, order {programs.show(order)})")
    print(f"took {result['seconds']:.0f} s, {result['eval_seconds']:.0f} s of it scoring; the run is in {out}")
    print(f"next:\n  {cli.command('sample', out)}\n  {cli.command('evaluate', out)}")


def score(trainer: Trainer, tokens: np.ndarray, order: Order, stride: int = 0) -> float:
    """The averaged weights' bpb, by default at the cheapest stride."""
    bits = evaluate.token_bits(trainer.ema, tokens, order, stride or trainer.cfg.block_size)
    return evaluate.bpb(bits, tokens, trainer.data.tokenizer)


def _scorings(cfg: Config, trainer: Trainer) -> set[int]:
    """The steps that are scored besides each eval_interval: the last and, on a user's text, early ones.

    A short text can be learnt by heart long before the first interval is over, though not within one epoch.
    """
    steps, step = {cfg.max_iters}, math.ceil(_steps_per_epoch(trainer))
    while cfg.dataset not in prepare.BUILT_IN and step < cfg.max_iters and step * _EARLY_GAP < cfg.eval_interval:
        steps.add(step)
        step += math.ceil(step * _EARLY_GAP)
    return steps


def _steps_per_epoch(trainer: Trainer) -> float:
    return len(trainer.train_tokens()) / (trainer.cfg.batch_size * trainer.cfg.block_size)


# ---- Logging, saving and stopping ----

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name))


def is_leader() -> bool:
    """Under torchrun, only rank 0 prints, scores and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    if is_leader():
        print(line)


class _Journal:
    """Keeps the run's folder up to date: log.csv, best.pt (the best on val so far) and ckpt.pt (to resume from)."""

    def __init__(self, trainer: Trainer, stats: runlog.Stats) -> None:
        self.trainer, self.stats, self.cfg, self.out = trainer, stats, trainer.cfg, Path(trainer.cfg.out_dir)
        self.orders = programs._to_score(self.cfg)
        self.order = self.orders[-1]  # the best at the last scoring
        self.val = spread(trainer.data.tokens("val"), VAL_SAMPLE)

    def __enter__(self) -> "_Journal":
        if is_leader():
            self.stats.best_bpb = self.score_saved_best()
            self.save("ckpt.pt")
            (self.out / "result.json").unlink(missing_ok=True)  # only a finished run has one
            self.log = runlog.Log(self.cfg, self.trainer.steps)
            if self.trainer.steps == self.cfg.max_iters:  # resumed with no steps left, so the loop will score nothing
                train_bpb, val_bpb = self.score()
                if not any(row["step"] == self.cfg.max_iters and "val_bpb" in row for row in self.log.rows):
                    self.log._add({"step": self.cfg.max_iters, "train_bpb": train_bpb, "val_bpb": val_bpb})
        return self

    def __exit__(self, *_: object) -> None:
        if is_leader():
            self.log.bar.close()

    def note(self, loss: torch.Tensor, order: Order, scoring: bool, stopping: bool) -> None:
        step = self.trainer.steps
        logging = scoring or step % self.cfg.log_interval == 0
        if (logging or stopping) and not self.trainer.finite(loss):
            raise InputError(
                f"the loss or the weights are not finite at step {step}; {self.out / 'ckpt.pt'} holds the "
                "last good state, so resume with a lower --learning_rate and --muon_lr"
            )
        if not is_leader():
            return
        scores = self.score() if scoring else None
        if logging:
            row = {name: value.item() for name, value in self.trainer.logged.items()}
            self.log.write(step, loss.item(), len(order), scores, row)
        if scoring or stopping:
            self.save("ckpt.pt")
        if logging or step == 1:  # last, since Ctrl-C may have closed the pipe that it prints to
            self.log.show(step, loss.item(), scores)

    def score(self) -> tuple[float, float]:
        """Train and val bpb, in the order that is best on val. A new best is saved."""
        clock = time.perf_counter()
        val_bpb, self.order = min((score(self.trainer, self.val, order), order) for order in self.orders)
        train_bpb = score(self.trainer, spread(self.trainer.train_tokens(), TRAIN_SAMPLE), self.order)
        self.stats.eval_seconds += time.perf_counter() - clock
        if not math.isfinite(val_bpb):
            raise InputError(f"val bpb is not finite at step {self.trainer.steps}; lower --learning_rate and --muon_lr")
        if val_bpb < self.stats.best_bpb:
            self.stats.best_bpb = val_bpb
            self.save("best.pt")
        return train_bpb, val_bpb

    def score_saved_best(self) -> float:
        """The score to beat. It is measured again, since best.pt may have been lost or replaced."""
        try:
            best = checkpoint.read(self.out / "best.pt")
            model = copy.deepcopy(self.trainer.ema)
            checkpoint._load_weights(model, best["model"])
        except InputError:
            if self.stats.best_bpb < math.inf:
                print(f"note: {self.out / 'best.pt'} is missing or damaged; the best from here on takes its place")
            return math.inf
        bits = (evaluate.token_bits(model, self.val, order, self.cfg.block_size) for order in self.orders)
        return min(evaluate.bpb(some, self.val, self.trainer.data.tokenizer) for some in bits)

    def save(self, name: str) -> None:
        trainer, last = self.trainer, self.trainer.steps == self.cfg.max_iters
        state: dict[str, Any] = {"model": trainer.ema.state_dict(), "config": asdict(self.cfg), "order": self.order}
        state |= {"tokenizer": trainer.data.tokenizer.spec, "fingerprint": trainer.data.fingerprint}
        state |= {"step": trainer.steps, "finished": last, "own_sampler": bool(programs._source(self.cfg))}
        state["code"] = self.stats.code
        if name == "ckpt.pt":
            state |= {"training": trainer.state_dict(), "stats": self.stats.now()}
        checkpoint.save(self.out / name, state)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step in progress can finish and be saved."""
    caught: list[int] = []
    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = [signal.signal(number, lambda number, _: caught.append(number)) for number in handled]
    try:
        yield caught
    except RuntimeError:
        if not caught:  # otherwise the same Ctrl-C killed the compiler, and the last save stands
            raise
    finally:
        for number, handler in zip(handled, before, strict=True):
            signal.signal(number, handler)
    if caught:
        sys.exit(128 + caught[0])


# ---- Fitting a run into --minutes ----

_TIMING_SHARE, _SCORING_SHARE = 0.03, 0.05  # of the minutes
_UNTIMED_SECONDS = 6  # to start Python, draw the curves and exit
_COMPILING_PAYS = 3  # minutes, from which on compiling makes up for its own time


def _timed_keys(trainer: Trainer, started: float, given: dict[str, Any]) -> dict[str, Any]:
    """Time some steps and scorings, and return a schedule that fills what is left. This uses the trainer up."""
    cfg, budget, val = trainer.cfg, 60 * trainer.cfg.minutes, trainer.data.tokens("val")
    depth = float(np.mean(programs.depths(cfg)))

    def step_seconds() -> float:
        length = int(depth * (trainer.steps + 1)) - int(depth * trainer.steps)  # whole numbers, with that mean
        trainer.order, clock = [i % cfg.n_layer for i in range(length)], time.perf_counter()
        trainer.step()[0].item()
        return time.perf_counter() - clock

    def token_seconds(order: Order) -> float:
        tokens, clock = spread(val, 2 * evaluate.BATCH_TOKENS[trainer.device.type] + 1), time.perf_counter()
        score(trainer, tokens, order)
        return (time.perf_counter() - clock) / len(tokens)

    step_seconds()  # the first one compiles
    times = [step_seconds()]
    while trainer.any_rank(sum(times) < _TIMING_SHARE * budget):
        times.append(step_seconds())
    token_seconds([])  # the first one finds its memory
    during, stacks = ([token_seconds(o) for o in some] for some in (programs._to_score(cfg), programs.candidates(cfg)))
    sampled, of_train = min(len(val), VAL_SAMPLE), min(len(trainer.train_tokens()), TRAIN_SAMPLE)
    scoring = sum(during) * sampled + during[0] * of_train
    ending = (sum(during[1:]) + sum(stacks) - (during[0] if len(during) == 1 else 0)) * sampled
    ending += np.mean(stacks) * (len(val) + of_train) * cfg.block_size / evaluate.report_stride(cfg)
    left = budget - (time.perf_counter() - started) - ending - _UNTIMED_SECONDS
    intervals = max(1, min(cfg.max_iters // cfg.eval_interval, int(_SCORING_SHARE * budget / scoring)))

    def schedule(steps: int) -> dict[str, Any]:
        keys = {
            "warmup_iters": cfg.warmup_iters * steps // cfg.max_iters,
            "eval_interval": math.ceil(steps / intervals),
        }
        return {"max_iters": steps} | {name: given.get(name, value) for name, value in keys.items()}

    def seconds(steps: int) -> float:
        planned = replace(cfg, **schedule(steps))
        count = (steps - 1) // planned.eval_interval + len(_scorings(planned, trainer))
        return steps * float(np.mean(times)) + count * scoring

    most = math.ceil(cfg.max_epochs * _steps_per_epoch(trainer)) or 2**31
    steps = bisect.bisect(range(1, most + 1), left, key=seconds)
    found = [schedule(steps)]
    if dist.is_initialized():  # all ranks take the leader's
        dist.broadcast_object_list(found)
    if found[0]["max_iters"] == 0:
        needed = (budget - left + seconds(1)) / 60
        raise InputError(f"starting and scoring alone take {needed:.1f} minutes here; give more, or a smaller model")
    return found[0]


# ---- Starting a run, or resuming one ----

# Resuming cannot change these: the best score so far would no longer compare with the next.
SCORE_KEYS = "dataset scale block_size program max_depth max_loops eval_order minutes max_epochs".split()


def configure(files: list[Path], flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The settings, checked, and the checkpoint that the run starts from (empty from scratch)."""
    # A shell leaves the ~ in --key=~/path alone.
    flags = flags | {name: os.path.expanduser(flags[name]) for name in ("out_dir", "init_from") if name in flags}
    cfg = resolve(files, flags)
    saved: dict[str, Any] = {}
    fixed: list[str] = []
    if cfg.init_from == "resume":
        if not cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved, fixed = checkpoint.read(path := Path(cfg.out_dir) / "ckpt.pt"), SHAPE_KEYS + SCORE_KEYS
        programs._restore(checkpoint._sampler_file(path, saved))
        if "max_iters" in flags:  # as in resolve, given steps overrule the minutes
            flags.pop("minutes", None)
        place = {"init_from": "resume", "out_dir": cfg.out_dir, "scale": saved["config"]["scale"]}
        cfg = Config(**saved["config"] | place | {k: v for k, v in flags.items() if (k, v) != ("scale", "auto")})
        if cfg.max_iters < saved["step"]:
            raise InputError(f"the run is at step {saved['step']} already; raise max_iters={cfg.max_iters}")
    elif cfg.init_from.startswith("gpt2") and not Path(cfg.init_from).exists():
        raise InputError("GPT-2's weights do not fit this model; init_from takes scratch, resume or a run of your own")
    elif cfg.init_from != "scratch":
        saved, fixed = checkpoint.read(checkpoint.locate(cfg.init_from)), SHAPE_KEYS
        cfg = resolve(files, flags, {name: saved["config"][name] for name in [*fixed, "block_size"]})
    for name in fixed:
        if getattr(cfg, name) != (was := saved["config"][name]):
            raise InputError(f"{name} is {was!r} in the checkpoint and cannot change; give --{name}={was}")
    if cfg.init_from == "resume" and cfg.max_iters == saved["step"]:
        if idle := sorted(_changed_keys(cfg, saved).keys() - {"max_iters"}):
            raise InputError(f"no steps are left, so a new {idle[0]} would train nothing; raise --max_iters as well")

    cfg.check()
    programs.depths(cfg)  # tries the sampler
    if cfg.eval_order:
        programs.parse(cfg.eval_order, cfg.n_layer)
    hardware.pick_dtype(cfg.dtype, device := hardware.pick_device(cfg.device))
    if cfg.batch_size % (world := int(os.environ.get("WORLD_SIZE", 1))):
        raise InputError(f"batch_size={cfg.batch_size} does not divide among {world} ranks; give a multiple")
    if world > 1 and (device.type == "mps" or ":" in cfg.device):
        raise InputError(f"{world} ranks cannot share the device {device}; use --device=cuda or --device=cpu")
    if cfg.init_from != "resume":
        runlog.refuse_taken(cfg)
    return cfg, saved


def open_data(cfg: Config, saved: dict[str, Any]) -> Dataset:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        prepare.ensure(cfg.dataset)
    if dist.is_initialized():
        dist.barrier()
    resuming = cfg.init_from == "resume"
    data = checkpoint.open_dataset(cfg.dataset, saved["fingerprint"]) if resuming else Dataset(cfg.dataset)
    if saved and saved["tokenizer"] != data.tokenizer.spec:
        raise InputError(
            f"data/{cfg.dataset} has another tokenizer than the checkpoint; "
            f"run prepare.py for it again with --tokenizer_from {cfg.init_from}"
        )
    if (size := len(spread(data.tokens("train"), cfg.train_tokens))) <= cfg.block_size:
        raise InputError(
            f"the training text is too short: {size} tokens, and block_size={cfg.block_size} "
            f"needs {cfg.block_size + 1}; give more text or a smaller --block_size"
        )
    return data


def _changed_keys(cfg: Config, saved: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = [name for name in vars(cfg) if name not in PLACE_KEYS + HOW_KEYS]
    return {k: (saved["config"][k], getattr(cfg, k)) for k in keys if saved["config"][k] != getattr(cfg, k)}


def _resume(trainer: Trainer, saved: dict[str, Any], fresh: runlog.Stats) -> runlog.Stats:
    """Go on from ckpt.pt. Returns the run's totals, with a note of whatever is different from here on."""
    trainer.restore(saved)
    say(f"resuming at step {trainer.steps}, with the saved settings; flags override them, config files do not")
    stats = replace(fresh, **saved["stats"])
    kept = checkpoint._sampler_file(Path(trainer.cfg.out_dir) / "ckpt.pt", saved)
    now = runlog._code(trainer.cfg, [kept] if kept else [])
    now.pop(checkpoint._SAMPLER_FILE, None)  # a copy of a config file, whose digest stands
    then = saved["stats"].get("code", {})  # the first release kept none
    edits = {file: (was, now[file]) for file, was in then.items() if now.get(file, was) != was}
    stats.code = then | now
    if trainer.steps < trainer.cfg.max_iters:
        if not stats.hardware.endswith(fresh.hardware):
            stats.hardware += f"; from step {trainer.steps}, {fresh.hardware}"
    elif edits and (Path(trainer.cfg.out_dir) / "result.json").exists():
        raise InputError(
            f"the run is finished, and {', '.join(edits)} has changed since; raise --max_iters to train on"
        )
    changed = _changed_keys(trainer.cfg, saved) | edits
    for what, (was, value) in changed.items():
        say(f"{what} changes from {was} to {value}, and the result will say so")
        stats.changes.append({"step": trainer.steps, "what": what, "from": was, "to": value})
    return stats


def _begin(trainer: Trainer, saved: dict[str, Any], stats: runlog.Stats, files: list[Path]) -> None:
    """Start from scratch, or from the weights of a checkpoint."""
    cfg = trainer.cfg
    if saved:
        checkpoint._finished(checkpoint.locate(cfg.init_from), saved)
        checkpoint._load_weights(trainer.model, saved["model"])
        checkpoint._load_weights(trainer.ema, saved["model"])
        stats.fine_tuned_from = cfg.init_from
    if is_leader():
        runlog.refuse_taken(cfg)
        cfg.out_dir = str(runlog.new_folder(cfg, files))
        if source := programs._source(cfg):
            cli.write_atomically(Path(cfg.out_dir) / checkpoint._SAMPLER_FILE, source.encode())


def _code_in_use(cfg: Config, files: list[Path]) -> dict[str, str]:
    """The digests of the code on disk, and what a user should know where that is not all that will run."""
    code = runlog._code(cfg, files)
    for name in code.keys() & runlog._edited_since_import():
        say(f"note: {name} has changed since Python imported it, so the old code may be running; restart Python")
        code[name] += "?"
    for file in files:
        if runlog._parse(file.read_bytes()).patches:
            say(f"note: if {file} patches other code, scoring, sampling and resuming will not see it; edit that code")
    defined_in = Path(inspect.getfile(programs.SAMPLERS[cfg.program])).name
    if not any(Path(name).name == defined_in for name in code):  # but in the caller's script, or a notebook
        code["sampler"] = programs._digest_of_draws(cfg)
    return code


def _say_scale(cfg: Config) -> None:
    if cfg.scale == "full" and not cfg.minutes:
        say(
            f"scale full: the whole recipe, on {cfg.dataset}, which can take an hour or more "
            "on a small GPU; --scale=cpu is a scale model that takes minutes anywhere"
        )
    elif cfg.scale == "cpu" and (cfg.train_tokens or cfg.block_size < Config.block_size):
        text = f"{cfg.train_tokens:,} tokens" if cfg.train_tokens else "all"
        say(
            f"scale cpu: a scale model (width {cfg.n_embd}, context {cfg.block_size}, {text} of {cfg.dataset}), "
            "so not comparable with the post's 1.58 bpb (width 320, context 1,024, 1.8M tokens: --scale=full)"
        )


def train(files: list[Path], flags: dict[str, Any]) -> Path:
    """Train a run to its end. Returns its folder."""
    stats = runlog.Stats(runlog.code_commit())
    cfg, saved = configure(files, flags)
    stats.code = _code_in_use(cfg, files)
    _say_scale(cfg)
    if (device := hardware.pick_device(cfg.device)).type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = open_data(cfg, saved)
    if cfg.minutes and cfg.init_from != "resume":
        cfg.compile = flags.get("compile", cfg.compile and cfg.minutes >= _COMPILING_PAYS)
        keys = _timed_keys(Trainer(cfg, data, lambda line: None), stats.since[0], flags) | {"compile": cfg.compile}
        cfg = replace(cfg, **keys)
        say("to repeat this run exactly, add " + " ".join(f"--{name}={value}" for name, value in keys.items()))
    trainer = Trainer(cfg, data, say)
    stats.hardware = trainer.describe()

    if is_leader() and not cfg.out_dir:
        cfg.out_dir = str(runlog.new_folder(cfg, files))
    with runlog._only_writer(cfg.out_dir) if is_leader() else contextlib.nullcontext():
        if cfg.init_from != "resume":
            _begin(trainer, saved, stats, files)
        elif is_leader() and checkpoint.read(Path(cfg.out_dir) / "ckpt.pt")["stats"] != saved["stats"]:
            raise InputError(f"{cfg.out_dir} was in use by another training until just now; run this again")
        else:
            stats = _resume(trainer, saved, stats)
        size = sum(p.numel() for p in trainer.model.parameters())
        epochs = cfg.max_iters / _steps_per_epoch(trainer)
        say(f"{cfg.out_dir}: {size:,} parameters, program {cfg.program}, {epochs:.1f} epochs, on {trainer.describe()}")

        try:
            fit(trainer, stats)
            if is_leader():
                finish(trainer, stats)
        except (KeyboardInterrupt, SystemExit, OSError):
            say(f"stopped. To go on: {runlog.resume_command(cfg.out_dir, trainer.world)}")
            raise
    return Path(cfg.out_dir)


def run(*args: str | Path, **keys: Any) -> checkpoint.Run:
    """Train from Python: run("config/shuffle.py", max_iters=100). The arguments are as on the command line."""
    before = dict(programs.SAMPLERS)
    try:
        files, flags = configurator.parse_args(Config, [str(arg) for arg in args])
        flags |= {name: configurator.convert(Config, name, value, "the keywords") for name, value in keys.items()}
        return checkpoint.load_run(train(files, flags))
    finally:
        programs.SAMPLERS.update(before)  # a config file that replaces a sampler does so for its own run only


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(f"{__doc__}\n{configurator.describe(Config)}\n\nPrograms: {', '.join(programs.SAMPLERS)}")
        return
    try:
        train(*configurator.parse_args(Config, argv))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    cli.run(main)
