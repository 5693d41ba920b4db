"""Fit a run into --minutes: time this machine, and plan the steps."""

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import evaluate
import programs
from cli import InputError
from dataset import Dataset, spread
from programs import Order
from settings import Config
from trainer import Trainer

_TIMING_SHARE, _SCORING_SHARE = 0.03, 0.05  # of the minutes
_UNTIMED_SECONDS = 6  # to start Python, draw the curves and exit
_COMPILING_PAYS = 240  # seconds of eager training, from which on a cold compile makes up for its own time


def _timed_keys(
    cfg: Config,
    data: Dataset,
    started: float,
    given: dict[str, Any],
    scorings: Callable[[Config, Trainer], set[int]],
    samples: tuple[int, int],
) -> dict[str, Any]:
    """The keys that fill the time left, but for those given. A scoring takes `samples` tokens of val and of train."""
    budget = 60 * cfg.minutes
    trainer = Trainer(replace(cfg, compile=False), data)
    most = math.ceil(cfg.max_epochs * trainer._steps_per_epoch()) or 2**31
    compiling = given.get("compile", cfg.compile and _compiling_pays(trainer, budget, most))
    if compiling:
        del trainer  # its memory is needed
        trainer = Trainer(cfg, data, lambda line: None)
    step = _step_seconds(trainer, _TIMING_SHARE * budget)
    scoring, ending = _scoring_seconds(trainer, *samples)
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
        count = (steps - 1) // planned.eval_interval + len(scorings(planned, trainer))
        return steps * step + count * scoring

    found = [schedule(bisect.bisect(range(1, most + 1), left, key=seconds))]
    if dist.is_initialized():  # all ranks take the leader's
        dist.broadcast_object_list(found)
    if found[0]["max_iters"] == 0:
        needed = (budget - left + seconds(1)) / 60
        raise InputError(f"starting and scoring alone take {needed:.1f} minutes here; give more, or a smaller model")
    return found[0] | {"compile": compiling}


def _compiling_pays(eager: Trainer, budget: float, most_steps: int) -> bool:
    if budget < _COMPILING_PAYS or not eager.cfg.max_epochs:
        return budget >= _COMPILING_PAYS
    return eager.any_rank(most_steps * _step_seconds(eager, 0) >= _COMPILING_PAYS)


def _step_seconds(trainer: Trainer, seconds: float) -> float:
    """The mean time of a step, over about that many seconds. This uses the trainer up."""
    cfg, times = trainer.cfg, list[float]()
    depth = float(np.mean(programs.depths(cfg)))
    while len(times) < 2 or trainer.any_rank(sum(times[1:]) < seconds):
        length = int(depth * (trainer.steps + 1)) - int(depth * trainer.steps)  # whole numbers, with that mean
        trainer.order, clock = [i % cfg.n_layer for i in range(length)], time.perf_counter()
        trainer.step()[0].item()
        times.append(time.perf_counter() - clock)
    return float(np.mean(times[1:]))  # the first one compiles


@torch.no_grad()
def _scoring_seconds(trainer: Trainer, val_sample: int, train_sample: int) -> tuple[float, float]:
    """The time of one scoring during training, and of all those at its end."""
    cfg, model, val = trainer.cfg, trainer.ema, trainer.data.tokens("val")
    sampled, of_train = min(len(val), val_sample), min(len(trainer.train_tokens()), train_sample)

    def token_seconds(order: Order) -> float:
        tokens, clock = spread(val, 2 * evaluate.BATCH_TOKENS[trainer.device.type] + 1), time.perf_counter()
        evaluate.token_bits(model, tokens, order, cfg.block_size)
        return (time.perf_counter() - clock) / len(tokens)

    token_seconds([])  # the first one finds its memory
    during, stacks = ([token_seconds(o) for o in some] for some in (programs._to_score(cfg), programs.candidates(cfg)))
    choosing = sum(token_seconds(order) for order in programs._at_the_end(cfg) if programs._to_score(cfg) != [order])
    stride, token = evaluate.report_stride(cfg), float(np.mean(stacks))
    overlapping = token * min(cfg.eval_context or cfg.block_size, cfg.block_size) / stride
    reporting = overlapping
    if (seen := min(cfg.eval_context, len(val))) > cfg.block_size:  # a state is computed once, and compared with many
        seen -= seen**2 // (2 * len(val))  # on average, since the first tokens have fewer behind them
        idx, clock = torch.zeros(1, seen, dtype=torch.long, device=trainer.device), time.perf_counter()
        model.predict(model.wte(idx), idx, stride).sum().item()
        reporting = token + (time.perf_counter() - clock) / stride
    ending = choosing * sampled + reporting * len(val) + overlapping * of_train
    return sum(during) * sampled + during[0] * of_train, ending
