"""Fit a run into --minutes: time this machine, and plan the steps."""

from __future__ import annotations

import bisect
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.distributed as dist

import evaluate
import hardware
import prepare
import programs
from dataset import Dataset
from extras.analysis.speed import clock, step_flops
from extras.options import Config
from launch import refuse_misfit
from settings import Values, resolve
from system import InputError, say

if TYPE_CHECKING:
    from extras.launch import Journal, Launch
    from train import Training

# Shares of the minutes: for the speed probe, for timing the real model's steps, and for evaluations during training.
_PROBE_SHARE, _TIMING_SHARE, _EVALUATION_SHARE = 0.004, 0.03, 0.05
_UNTIMED_SECONDS = 8  # to start Python, save, draw the curves, sample and exit
_COMPILING_PAYS_MINUTES = 4  # in a shorter run, compiling takes more time than it saves
_TIMED_WINDOWS = 40  # of val, at least, in timing the final evaluation


def _settled(cfg: Config) -> Values:
    return {name: getattr(cfg, name) for name in cfg.SETTLED}


def _as_on_rank_0(value: Any) -> Any:
    """Each rank's clock says something else, and they must all take the same steps."""
    box = [value]
    if hardware.world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def left_to_the_clock(cfg: Config, files: list[Path], flags: Values) -> list[str]:
    """The options that depend on the machine: the steps, and whatever the config files make of its speed."""
    if not cfg.minutes:
        return []
    flags = flags | _settled(cfg)
    slow, fast = (vars(resolve(Config, files, flags | {"speed": cfg.speed or speed})[0]) for speed in (1e-9, 1e9))
    sized = [name for name in slow if slow[name] != fast[name]]
    timed = [name for name in ("max_iters", "warmup_iters", "eval_interval") if name not in flags]
    return timed + ([] if sized == ["speed"] else sized)


def plan(launched: Launch, data: Dataset, measure_speed: bool) -> Config:
    """The config, with the steps that fill the time left. The trainings that it times are thrown away."""
    cfg, flags, began = launched.cfg, launched.request.flags, launched.request.began["seconds"]
    budget_seconds = 60 * cfg.minutes
    refuse_misfit(cfg, data)
    # On a CPU, timing a large model's evaluation can itself take minutes, so estimate it first. There is no need if
    # the config files are about to size the model for this machine's speed.
    if launched.device.type == "cpu" and (launched.saved or not measure_speed):
        _refuse_long_evaluations(launched.journal_class(launched.training_class(replace(cfg, compile=False), data)))
    chosen: Values = {}
    if measure_speed:  # time the model that the files ask for without it, and then ask them again
        say("measuring this machine's speed, to size the model")
        speed = _speed(launched, replace(cfg, compile=False), data, _PROBE_SHARE * budget_seconds)
        chosen["speed"] = _as_on_rank_0(speed)
        launched.configure(flags | _settled(cfg) | chosen)
        cfg = launched.cfg
        cfg.check()
    if "compile" not in flags and cfg.minutes < _COMPILING_PAYS_MINUTES:
        cfg.compile = False
    chosen |= {"compile": cfg.compile, "eval_early": cfg.eval_early}

    training = launched.training_class(cfg, data)
    log = launched.journal_class(training)
    say(f"timing a few steps and an evaluation, to fit the run into {cfg.minutes:g} minutes")
    step_seconds = _step_seconds(training, _TIMING_SHARE * budget_seconds)
    eval_seconds, final_seconds = _evaluation_seconds(log)
    left_seconds = budget_seconds - (time.perf_counter() - began) - final_seconds - _UNTIMED_SECONDS
    affordable = int(_EVALUATION_SHARE * budget_seconds / eval_seconds)
    intervals = max(1, min(cfg.max_iters // cfg.eval_interval, affordable))

    def schedule(steps: int) -> Values:
        scaled = {
            "warmup_iters": cfg.warmup_iters * steps // cfg.max_iters,
            "eval_interval": math.ceil(steps / intervals),
        }
        return {"max_iters": steps} | {name: getattr(cfg, name) if name in flags else scaled[name] for name in scaled}

    def seconds(steps: int) -> float:
        regular, others = log.evaluations(replace(cfg, **schedule(steps)))
        return steps * step_seconds + (len(regular) + len(others)) * eval_seconds

    most_steps = int(budget_seconds / step_seconds)
    if cfg.max_epochs:
        most_steps = min(most_steps, math.ceil(cfg.max_epochs * training.steps_per_epoch()))
    steps = _as_on_rank_0(bisect.bisect(range(1, most_steps + 1), left_seconds, key=seconds))
    if steps == 0:
        needed = (budget_seconds - left_seconds + seconds(1)) / 60
        _refuse(log, f"starting and evaluating alone take {needed:.1f} minutes here")
    chosen |= _as_on_rank_0(schedule(steps))
    # Only a CPU computes the same numbers every time.
    how = "this run exactly" if training.device.type == "cpu" else "this run's model size and schedule"
    say(f"to repeat {how}, add " + " ".join(f"--{name}={value}" for name, value in chosen.items()))
    return replace(cfg, **chosen)


@torch.no_grad()
def _refuse_long_evaluations(log: Journal) -> None:
    """Refuse a run that would spend over half of its minutes evaluating, as estimated from a single batch."""
    cfg, run, orders = log.cfg, log.run, log.looped + log.sampled
    batch = run.model.as_tensor(np.zeros((math.ceil(evaluate.BATCH_TOKENS["cpu"] / cfg.block_size), cfg.block_size)))
    for _ in range(2):  # the first pass is slower
        began = time.perf_counter()
        run.model(batch, order=run.order)
    # The unit is one token's pass through one block. The head costs about as much as a block.
    unit_seconds = (time.perf_counter() - began) / batch.numel() / (len(run.order) + 1)
    depths = [len(order) + 1 for order in orders]
    # Sliding windows overlap, unless states are reused. Each order's check for causality reads two more windows.
    overlap = 1 if cfg.window else cfg.block_size / run.stride()
    val_tokens = len(log.val) * (overlap if log.is_fine_tuning() else 1) + 2 * cfg.block_size
    one_evaluation = sum(depths) * val_tokens + max(depths) * len(log.train)
    result = max(depths) * overlap * (len(log.training.data.tokens("val")) + len(log.train))
    # One evaluation is timed, and one follows the last step. Fine-tuning also evaluates the starting model.
    units = 3 * one_evaluation + 2 * result if log.is_fine_tuning() else 2 * one_evaluation + result
    if (needed := _as_on_rank_0(units * unit_seconds / 60)) > cfg.minutes / 2:
        _refuse(
            log, f"evaluating would take about {needed:.1f} minutes here, which is over half of the {cfg.minutes:g}"
        )


def _refuse(log: Journal, cause: str) -> None:
    instead = "name config/finetune.py alone, without --minutes" if log.is_fine_tuning() else "train a smaller model"
    raise InputError(f"{cause}; give more --minutes, or {instead}")


def _speed(launched: Launch, eager: Config, data: Dataset, seconds: float) -> float:
    """GFLOP/s, to the nearest factor of 1.26, so that a little noise does not change the model."""
    step_seconds = _step_seconds(launched.training_class(eager, data), seconds)
    gflops = step_flops(eager, data.tokenizer.vocab_size) / 1e9 / step_seconds
    return float(f"{10 ** round(math.log10(gflops), 1):.2g}")


def _step_seconds(training: Training, seconds: float) -> float:
    """The mean time of a step, measured over about that many seconds."""
    from train import fit  # here, so that it is the current one, in a notebook too

    fit(training, 1)  # this one compiles
    began, training.stats.block_passes = clock(training.device), 0
    while training.steps == 1 or hardware.on_any_rank(clock(training.device) - began < seconds, training.device):
        fit(training, training.steps + 1)
    steps = training.steps - 1
    timed_depth = training.stats.block_passes / steps / cast(Config, training.cfg).passes()
    # These few orders may be deeper or shallower than the run's. The head costs about as much as one block.
    correction = (np.mean(programs.depths(training.cfg)) + 1) / (timed_depth + 1)
    return float((clock(training.device) - began) / steps * correction)


def _evaluation_seconds(log: Journal) -> tuple[float, float]:
    """The time of one evaluation during training, and of all that happens outside the training loop."""
    run, data = log.run, log.training.data
    val = data.tokens("val")
    times = [time.perf_counter()]
    log.count_ngram()
    times.append(time.perf_counter())
    log.measure()
    times.append(time.perf_counter())
    part = val[: max(_TIMED_WINDOWS * run.stride(), len(val) // 20)]
    run.bits(part, run.order, run.stride(), run.context(run.order))
    times.append(time.perf_counter())
    counting_seconds, eval_seconds, part_seconds = np.diff(times)

    order_seconds = eval_seconds / len(log.looped + log.sampled)
    result_seconds = part_seconds * len(val) / len(part) + order_seconds  # the sample of train takes about the latter
    if run.cfg.block_size >= evaluate.POST_CONTEXT and prepare.is_the_posts_text(data):
        result_seconds += order_seconds * len(val) / (len(log.val) + len(log.train))
    parent_seconds = 2 * counting_seconds + result_seconds + 2 * eval_seconds if log.is_fine_tuning() else 0
    return eval_seconds, 2 * counting_seconds + result_seconds + parent_seconds
