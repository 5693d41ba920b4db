"""Train a GPT whose blocks run in a new order each step.

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later wins: the keys' defaults, the scale (config/cpu.py), config files, flags.
"""

import contextlib
import copy
import importlib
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
from dataset import spread
from launch import minutes, start
from launch.start import SCORE_KEYS as SCORE_KEYS
from launch.start import configure, open_data
from programs import Order
from runlog import is_leader, say
from settings import Config
from trainer import PROGRAMS, Trainer, stream

TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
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
    orders = programs._at_the_end(cfg)
    for order in orders:
        known = chosen_by == [order]
        by_order.append(stats.best_bpb if known else score(trainer, spread(val, cfg.eval_tokens), order))
        name = f"the stack x{stacks.index(order) + 1}" if order in stacks else programs.show(order)
        print(f"  {by_order[-1]:.4f}  depth {len(order):<3} {name}")
    order = orders[int(np.argmin(by_order))]
    checkpoint.save(out / "best.pt", best | {"order": order, "finished": True})

    context = evaluate._report_context(cfg, trainer.ema, order)
    bits = evaluate.token_bits(trainer.ema, val, order, stride, context)
    result: dict[str, Any] = {
        **evaluate.summary("val", bits, val, trainer.data.tokenizer),
        "train_bpb": score(trainer, spread(trainer.train_tokens(), TRAIN_SAMPLE), order, stride),
        "kind": "static",
        "dataset": cfg.dataset,
        "stride": stride,
        "context": context,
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
    how = f"static, {evaluate._sliding(cfg, stride, context)}, order {programs.show(order)}"
    print(f"{cfg.dataset} val: {result['val_bpb']:.4f} bpb ({how})")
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
    steps, step = {cfg.max_iters}, math.ceil(trainer._steps_per_epoch())
    while cfg.dataset not in prepare.BUILT_IN and step < cfg.max_iters and step * _EARLY_GAP < cfg.eval_interval:
        steps.add(step)
        step += math.ceil(step * _EARLY_GAP)
    return steps


# ---- Logging, saving and stopping ----

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name))


class _Journal:
    """Keeps the run's folder up to date: log.csv, best.pt (the best on val so far) and ckpt.pt (to resume from)."""

    def __init__(self, trainer: Trainer, stats: runlog.Stats) -> None:
        self.trainer, self.stats, self.cfg, self.out = trainer, stats, trainer.cfg, Path(trainer.cfg.out_dir)
        self.orders = programs._to_score(self.cfg)
        self.order = self.orders[-1]  # the best at the last scoring
        self.val = spread(trainer.data.tokens("val"), self.cfg.eval_tokens)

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


# ---- A whole run ----


def train(files: list[Path], flags: dict[str, Any]) -> Path:
    """Train a run to its end. Returns its folder."""
    stats = runlog.Stats(runlog.code_commit())
    cfg, saved = configure(files, flags)
    stats.code = start._code_in_use(cfg, files)
    start._say_scale(cfg)
    if (device := hardware.pick_device(cfg.device)).type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        importlib.import_module("torch.distributed.nn")  # torch would later, and it would then keep the group for good
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = open_data(cfg, saved)
    if cfg.minutes and cfg.init_from != "resume":
        keys = minutes._timed_keys(cfg, data, stats.since[0], flags, _scorings, (cfg.eval_tokens, TRAIN_SAMPLE))
        cfg = replace(cfg, **keys)
        say("to repeat this run exactly, add " + " ".join(f"--{name}={value}" for name, value in keys.items()))
    trainer = Trainer(cfg, data, say)
    stats.hardware = trainer.describe()

    if is_leader() and not cfg.out_dir:
        cfg.out_dir = str(runlog.new_folder(cfg, files))
    with runlog._only_writer(cfg.out_dir) if is_leader() else contextlib.nullcontext():
        if cfg.init_from != "resume":
            start._begin(trainer, saved, stats, files)
        elif is_leader() and checkpoint.read(Path(cfg.out_dir) / "ckpt.pt")["stats"] != saved["stats"]:
            raise InputError(f"{cfg.out_dir} was in use by another training until just now; run this again")
        else:
            stats = start._resume(trainer, saved, stats)
        size = sum(p.numel() for p in trainer.model.parameters())
        epochs = cfg.max_iters / trainer._steps_per_epoch()
        say(f"{cfg.out_dir}: {size:,} parameters, program {cfg.program}, {epochs:.1f} epochs, on {trainer.describe()}")

        try:
            fit(trainer, stats)
            if is_leader():
                finish(trainer, stats)
        except (KeyboardInterrupt, SystemExit, OSError):
            say(f"stopped. To go on: {runlog.resume_command(cfg.out_dir, trainer.world)}")
            raise
        finally:  # The process group's threads end only once nothing holds it, and one left at exit can abort the rank.
            trainer.loss = trainer._objective  # DDP holds it, and a traceback may hold the trainer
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
