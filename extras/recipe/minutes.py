"""Fit a run into --minutes: time this machine, and plan the steps."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import programs
from extras.analysis.speed import clock, step_flops
from extras.recipe.ngram import Ngram
from settings import TIMED_KEYS, Config, resolve, settled
from support import ranks, scoring, start
from support.cli import InputError, say
from support.journal import Stats
from support.validation import Validation, evaluated_steps

if TYPE_CHECKING:
    from train import Training

# Shares of the minutes: for the speed probe, for timing the real model's steps, and for evaluations during training.
_PROBE_SHARE, _TIMING_SHARE, _EVALUATION_SHARE = 0.004, 0.03, 0.05
_UNTIMED_SECONDS = 8  # to start Python, save, draw the curves, sample and exit
_COMPILING_PAYS_MINUTES = 4  # in a shorter run, compiling takes more time than it saves
_TIMED_WINDOWS = 40  # of val, at least, in timing the final evaluation

Fit = Callable[["Training", int], None]


def left_to_the_clock(cfg: Config, files: list[Path], flags: dict[str, Any]) -> list[str]:
    """The options that depend on the machine: the steps, and whatever the config files make of its speed."""
    if not cfg.minutes:
        return []
    flags = flags | settled(cfg)
    slow, fast = (asdict(resolve(files, flags | {"speed": cfg.speed or speed})) for speed in (1e-9, 1e9))
    sized = [name for name in slow if slow[name] != fast[name]]
    return [name for name in TIMED_KEYS if name not in flags] + ([] if sized == ["speed"] else sized)


def plan(
    cfg: Config, files: list[Path], flags: dict[str, Any], stats: Stats, build: Callable[[Config], Training], fit: Fit
) -> Config:
    """The config, with the steps that fill the time left. The models that are timed here are thrown away."""
    budget_seconds, chosen = 60 * cfg.minutes, dict[str, Any]()
    stats.by_clock = left_to_the_clock(cfg, files, flags)
    if "speed" in stats.by_clock:  # time the model that the files ask for without it, and then ask them again
        say("measuring this machine's speed, to size the model")
        probe_seconds = _PROBE_SHARE * budget_seconds
        chosen["speed"] = ranks.leaders(_speed(build(replace(cfg, compile=False)), fit, probe_seconds))
        cfg, _ = start.configure(files, flags | settled(cfg) | chosen)
    chosen["compile"] = cfg.compile = flags.get("compile", cfg.compile and cfg.minutes >= _COMPILING_PAYS_MINUTES)

    training = build(cfg)
    say(f"timing a few steps and an evaluation, to fit the run into {cfg.minutes:g} minutes")
    step_seconds = _step_seconds(training, fit, _TIMING_SHARE * budget_seconds)
    eval_seconds, final_seconds = _evaluation_seconds(training)
    left_seconds = budget_seconds - (time.perf_counter() - stats.since[0]) - final_seconds - _UNTIMED_SECONDS
    affordable = int(_EVALUATION_SHARE * budget_seconds / eval_seconds)
    intervals = max(1, min(cfg.max_iters // cfg.eval_interval, affordable))

    def schedule(steps: int) -> dict[str, Any]:
        scaled = {
            "warmup_iters": cfg.warmup_iters * steps // cfg.max_iters,
            "eval_interval": math.ceil(steps / intervals),
        }
        return {"max_iters": steps} | {name: flags.get(name, value) for name, value in scaled.items()}

    def seconds(steps: int) -> float:
        evaluations = evaluated_steps(replace(cfg, **schedule(steps)), training.steps_per_epoch())
        return steps * step_seconds + len(evaluations) * eval_seconds

    most_steps = int(budget_seconds / step_seconds)
    if cfg.max_epochs:
        most_steps = min(most_steps, math.ceil(cfg.max_epochs * training.steps_per_epoch()))
    steps = ranks.leaders(bisect.bisect(range(1, most_steps + 1), left_seconds, key=seconds))
    if steps == 0:
        needed = (budget_seconds - left_seconds + seconds(1)) / 60
        raise InputError(f"starting and evaluating alone take {needed:.1f} minutes here; give more, or a smaller model")
    chosen |= ranks.leaders(schedule(steps))
    # Only a CPU computes the same numbers every time.
    how = "this run exactly" if training.device.type == "cpu" else "this run's model size and schedule"
    say(f"to repeat {how}, add " + " ".join(f"--{name}={value}" for name, value in chosen.items()))
    return replace(cfg, **chosen)


def _speed(eager: Training, fit: Fit, seconds: float) -> float:
    """GFLOP/s, to the nearest factor of 1.26, so that a little noise does not change the model."""
    flops = step_flops(eager.cfg, float(np.mean(programs.depths(eager.cfg))), eager.data.tokenizer.vocab_size)
    gflops = flops / 1e9 / _step_seconds(eager, fit, seconds)
    return float(f"{10 ** round(math.log10(gflops), 1):.2g}")


def _step_seconds(training: Training, fit: Fit, seconds: float) -> float:
    """The mean time of a step, measured over about that many seconds."""
    fit(training, 1)  # this one compiles
    began, first_passes = clock(training.device), training.block_passes
    while training.steps == 1 or ranks.any_says(clock(training.device) - began < seconds, training.device):
        fit(training, training.steps + 1)
    steps, passes = training.steps - 1, training.cfg.passes()
    timed_depth = (training.block_passes - first_passes) / steps / passes
    # These few orders may be deeper or shallower than the run's. The head costs about as much as one block.
    correction = (np.mean(programs.depths(training.cfg)) + 1) / (timed_depth + 1)
    return float((clock(training.device) - began) / steps * correction)


def _evaluation_seconds(training: Training) -> tuple[float, float]:
    """The time of one evaluation during training, and of all that happens outside the training loop."""
    cfg, model, val = training.cfg, training.ema, training.data.tokens("val")
    fine_tuning = cfg.init_from != "scratch"
    validation = Validation(cfg, training.data, programs.candidates(cfg)[0] if fine_tuning else None)
    times = [time.perf_counter()]
    if cfg.ngram:
        model.ngram = Ngram(model.config.vocab_size, cfg.ngram, [training.tokens()]).to(training.device)
    times.append(time.perf_counter())
    order, _ = validation.during_training(model)
    times.append(time.perf_counter())
    stride, context = scoring.report_stride(cfg), scoring.report_context(cfg, model, order)
    part = val[: max(_TIMED_WINDOWS * stride, len(val) // 20)]
    scoring.bits_and_net_bits(model, part, order, stride, context, check=False)
    times.append(time.perf_counter())
    counting_seconds, eval_seconds, part_seconds = np.diff(times)

    result_seconds = part_seconds * len(val) / len(part) + eval_seconds  # the sample of train takes about the latter
    if scoring.compares_with_post(cfg.dataset, cfg.block_size, training.data.meta["val_bytes"]):
        result_seconds += eval_seconds * len(val) / (len(validation.val) + len(validation.train))
    ordering_seconds = eval_seconds * (len(validation.looped) - 1)
    parent_seconds = 2 * counting_seconds + result_seconds + 2 * eval_seconds if fine_tuning else 0
    return eval_seconds, 2 * counting_seconds + ordering_seconds + result_seconds + parent_seconds
