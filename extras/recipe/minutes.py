"""Fit a run into --minutes: time this machine, and plan the steps."""

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import programs
from programs import Order
from settings import Config, left_to_the_clock
from support import costs, hardware, ranks, scoring, start
from support.cli import InputError, say
from support.dataset import spread
from support.journal import TRAIN_SAMPLE, Stats, extra_scorings

_TIMING_SHARE, _SCORING_SHARE = 0.03, 0.05  # of the minutes
_SPEED_SHARE = 0.004  # for a first, rough timing
_UNTIMED_SECONDS = 6  # to start Python, draw the curves and exit
_COMPILING_PAYS = 240  # seconds of eager training, from which on a cold compile makes up for its own time

Fit = Callable[[Any, int], None]


def plan(
    cfg: Config,
    files: list[Path],
    given: dict[str, Any],
    stats: Stats,
    early: bool,
    build: Callable[[Config], Any],
    fit: Fit,
) -> Config:
    """The config, with the steps that fill the time left. `build` makes a train.Training, and `fit` is train.fit."""
    budget, stats.by_clock, sizing = 60 * cfg.minutes, left_to_the_clock(cfg, files, given), {}
    if "speed" in stats.by_clock:  # time the model that the files ask for without it, and then ask them again
        sizing = {"speed": ranks.leaders(_speed(build(replace(cfg, compile=False)), fit, _SPEED_SHARE * budget))}
        cfg, _ = start.configure(files, given | sizing)
    training = build(replace(cfg, compile=False))
    most = math.ceil(cfg.max_epochs * training.steps_per_epoch()) or 2**31
    compiling = given.get("compile", cfg.compile and _compiling_pays(training, fit, budget, most))
    if compiling:
        del training  # its memory is needed
        training = build(cfg)
    step = _step_seconds(training, fit, _TIMING_SHARE * budget)
    each, ending = _scoring_seconds(training)
    left = budget - (time.perf_counter() - stats.since[0]) - ending - _UNTIMED_SECONDS
    intervals = max(1, min(cfg.max_iters // cfg.eval_interval, int(_SCORING_SHARE * budget / each)))

    def schedule(steps: int) -> dict[str, Any]:
        keys = {
            "warmup_iters": cfg.warmup_iters * steps // cfg.max_iters,
            "eval_interval": math.ceil(steps / intervals),
        }
        return {"max_iters": steps} | {name: given.get(name, value) for name, value in keys.items()}

    def seconds(steps: int) -> float:
        planned = replace(cfg, **schedule(steps))
        count = (steps - 1) // planned.eval_interval + len(extra_scorings(planned, training.steps_per_epoch(), early))
        return steps * step + count * each

    keys = ranks.leaders(schedule(bisect.bisect(range(1, most + 1), left, key=seconds)) | {"compile": compiling})
    if keys["max_iters"] == 0:
        needed = (budget - left + seconds(1)) / 60
        raise InputError(f"starting and scoring alone take {needed:.1f} minutes here; give more, or a smaller model")
    say("to repeat this run exactly, add " + " ".join(f"--{name}={value}" for name, value in (sizing | keys).items()))
    return replace(cfg, **keys)


def _speed(eager: Any, fit: Fit, seconds: float) -> float:
    """GFLOP/s, to the nearest factor of 1.26, so that a little noise does not change the model."""
    flops = costs.step_flops(eager.cfg, float(np.mean(programs.depths(eager.cfg))), eager.data.tokenizer.vocab_size)
    return float(f"{10 ** round(math.log10(flops / 1e9 / _step_seconds(eager, fit, seconds)), 1):.2g}")


def _compiling_pays(eager: Any, fit: Fit, budget: float, most_steps: int) -> bool:
    if budget < _COMPILING_PAYS or not eager.cfg.max_epochs:
        return budget >= _COMPILING_PAYS
    return ranks.any_says(most_steps * _step_seconds(eager, fit, 0) >= _COMPILING_PAYS, eager.device)


def _step_seconds(training: Any, fit: Fit, seconds: float) -> float:
    """The mean time of a step, over about that many seconds. This spoils the training's weights."""
    cfg, times, depths = training.cfg, list[float](), programs.depths(training.cfg)
    mean = float(np.mean(depths))
    depth = max(1, round(mean))
    if len(set(depths)) > 1:  # a few draws would be too deep or too shallow
        training.cfg = replace(cfg, program="shuffle", min_depth=depth, max_depth=depth)
    while len(times) < 2 or ranks.any_says(sum(times[1:]) < seconds, training.device):
        began = hardware.clock(training.device)
        fit(training, training.steps + 1)
        times.append(hardware.clock(training.device) - began)
    training.cfg = cfg
    return float(np.mean(times[1:])) * (mean + 1) / (depth + 1)  # the first one compiles; the head is like a block


@torch.no_grad()
def _scoring_seconds(training: Any) -> tuple[float, float]:
    """The time of one scoring during training, and of all those at its end."""
    cfg, model, val = training.cfg, training.ema, training.data.tokens("val")
    sampled, of_train = min(len(val), cfg.eval_tokens), min(len(training.tokens()), TRAIN_SAMPLE)

    def token_seconds(order: Order) -> float:
        tokens, clock = spread(val, 2 * scoring.BATCH_TOKENS[training.device.type] + 1), time.perf_counter()
        scoring.token_bits(model, tokens, order, cfg.block_size)
        return (time.perf_counter() - clock) / len(tokens)

    token_seconds([])  # the first one finds its memory
    during, stacks = ([token_seconds(o) for o in some] for some in (programs.to_score(cfg), programs.candidates(cfg)))
    choosing = sum(token_seconds(order) for order in programs.at_the_end(cfg) if programs.to_score(cfg) != [order])
    stride, token = scoring.report_stride(cfg), float(np.mean(stacks))
    context = min(cfg.eval_context or cfg.block_size, cfg.block_size)
    overlapping = token * context / stride
    reporting = token if scoring.overlap_is_free(model, stride, context) else overlapping
    if (seen := min(cfg.eval_context, len(val))) > cfg.block_size:  # a state is computed once, and compared with many
        seen -= seen**2 // (2 * len(val))  # on average, since the first tokens have fewer behind them
        idx, clock = torch.zeros(1, seen, dtype=torch.long, device=training.device), time.perf_counter()
        model.predict(model.wte(idx), idx, stride).sum().item()
        reporting = token + (time.perf_counter() - clock) / stride
    fine_tuning = cfg.init_from != "scratch"
    if fine_tuning:  # every score of val is then as the reported one
        sampled = round(sampled * reporting / token)
    each, report = sum(during) * sampled + during[0] * of_train, reporting * len(val) + overlapping * of_train
    ending = choosing * sampled + report + (each + report if fine_tuning else 0)  # the parent is scored too
    if scoring.compares_with_post(cfg.dataset, cfg.block_size, training.data.meta["val_bytes"]):
        ending += token * (len(val) + of_train)
    return each, ending
