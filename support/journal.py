"""What a run writes as it trains, and at its end: log.csv, best.pt, ckpt.pt and result.json.

Only the leader scores and writes. `training` is a train.Training.
"""

import copy
import json
import math
import signal
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import programs
from programs import Order
from settings import Config, in_use
from support import cli, files, generation, log, ranks, scoring, source, stored
from support.cli import InputError, say
from support.dataset import spread
from support.folder import Held

TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
_EARLY_GAP = 0.25  # early scorings are this share of the steps so far apart


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


@dataclass
class Stats:
    """A run's totals, which carry over when it resumes. docs/formats.md explains them."""

    commit: str = field(default_factory=source.commit)
    best_bpb: float = math.inf
    block_passes: int = 0
    eval_seconds: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    since: tuple[float, float] = field(default_factory=_clocks)
    code: dict[str, str] = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)
    by_clock: list[str] = field(default_factory=list)
    hardware: str = ""
    fine_tuned_from: str = ""
    parent: dict[str, Any] = field(default_factory=dict)

    def now(self) -> dict[str, Any]:
        totals = asdict(self)
        for name, start, end in zip(("seconds", "cpu_seconds"), totals.pop("since"), _clocks(), strict=True):
            totals[name] += end - start
        return totals


def extra_scorings(cfg: Config, steps_per_epoch: float, early: bool) -> set[int]:
    """The steps that are scored besides each eval_interval: the last and, if `early`, some from the first epoch on."""
    steps, step = {cfg.max_iters}, math.ceil(steps_per_epoch)
    while early and step < cfg.max_iters and step * _EARLY_GAP < cfg.eval_interval:
        steps.add(step)
        step += math.ceil(step * _EARLY_GAP)
    return steps


class Journal:
    """Inside `with`, a signal to stop is only noted, so that the step in progress can finish and be saved."""

    def __init__(self, training: Any, stats: Stats, folder: Held, early: bool) -> None:
        self.training, self.stats, self.folder, self.cfg = training, stats, folder, training.cfg
        self.scorings = extra_scorings(self.cfg, training.steps_per_epoch(), early)
        self.orders = programs.to_score(self.cfg)
        if stats.parent and not self.cfg.eval_order and stats.parent["order"] not in self.orders:
            self.orders.append(stats.parent["order"])
        self.order = self.orders[-1]  # the best at the last scoring
        self.val = spread(training.data.tokens("val"), self.cfg.eval_tokens)
        self.stride, self.context = self.cfg.block_size, self.cfg.block_size  # of val, until the end: the cheapest
        if stats.parent:  # or those of the reported score, in which no checkpoint may be worse than the parent
            self.stride = scoring.report_stride(self.cfg)
            self.context = scoring.report_context(self.cfg, training.ema, self.order)
        self.caught: list[int] = []
        self.constants = {  # of each checkpoint
            "tokenizer": training.data.tokenizer.spec,
            "fingerprint": training.data.fingerprint,
            "opening": generation.opening(training.data.tokenizer, spread(training.tokens(), 2**20)),
            "draws": programs.ensemble(self.cfg, programs.KEPT_DRAWS),
            "own_sampler": bool(source.of_sampler(self.cfg)),
            "code": stats.code,
        }

    def __enter__(self) -> None:
        if ranks.is_leader():
            self._open()
        self.handlers = {n: signal.signal(n, lambda number, _: self.caught.append(number)) for n in cli.stop_signals()}

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if ranks.is_leader():
            self.rows.bar.close()
        if self.caught and (kind is None or issubclass(kind, RuntimeError)):  # the signal may have killed the compiler
            sys.exit(cli.SIGNALLED + self.caught[0])

    def _open(self) -> None:
        step, parent = self.training.steps, self.stats.parent
        self.stats.best_bpb = self._score_saved_best()
        if parent and step == 0:
            parent["val_bpb"] = self._reported(parent["order"], scoring.report_stride(self.cfg))["val_bpb"]
        self.save("ckpt.pt")
        (self.folder / "result.json").unlink(missing_ok=True)  # only a finished run has one
        self.rows = log.Log(self.cfg, self.folder, step)
        if step == self.cfg.max_iters or (parent and step == 0):  # the loop will not score these weights
            scores = self.score()
            if not any(row["step"] == step and "val_bpb" in row for row in self.rows.rows):
                self.rows.add({"step": step} | scores)

    def told_to_stop(self) -> bool:
        stopping = ranks.any_says(bool(self.caught), self.training.device)
        if stopping:
            self.caught.append(signal.SIGTERM)  # in case only another rank was told
        return stopping

    def scoring_is_due(self) -> bool:
        step = self.training.steps
        return ranks.is_leader() and (step % self.cfg.eval_interval == 0 or step in self.scorings)

    def score(self) -> dict[str, float]:
        """Train and val bpb, in the order that is best on val. A new best is saved."""
        clock = time.perf_counter()
        scores = [self._val_bpb(order) for order in self.orders]
        self._refuse_non_finite(sum(scores))
        self.order = self.orders[int(np.argmin(scores))]
        train = spread(self.training.tokens(), TRAIN_SAMPLE)
        bits = scoring.token_bits(self.training.ema, train, self.order, self.cfg.block_size)
        self.stats.eval_seconds += time.perf_counter() - clock
        if min(scores) < self.stats.best_bpb:
            self.stats.best_bpb = min(scores)
            self.save("best.pt")
        return {"train_bpb": scoring.bpb(bits, train, self.training.data.tokenizer), "val_bpb": min(scores)}

    def log(self, means: dict[str, Tensor], scores: dict[str, float], order: Order) -> None:
        """Off the logged steps, the loss stays on the device, so that a GPU need not wait."""
        step = self.training.steps
        self.stats.block_passes += self.training.block_passes(order, step - 1)
        logging = scores or step % self.cfg.log_interval == 0
        if ranks.is_leader() and (logging or step == 1):
            row = {name: mean.item() for name, mean in means.items()} | {"step": step, "depth": len(order)} | scores
            if logging:
                self._refuse_non_finite(row["loss"])
                self.rows.add(row)
            self.rows.show(row)

    def save(self, name: str) -> None:
        if not ranks.is_leader():
            return
        self._refuse_non_finite()
        training, self.cfg.out_dir = self.training, str(self.folder.path)
        state = self.constants | {"model": training.ema.state_dict(), "check": stored.check_bits(training.ema)}
        state |= {"config": asdict(self.cfg), "in_use": list(in_use(asdict(self.cfg))), "order": self.order}
        state |= {"step": training.steps, "finished": training.steps == self.cfg.max_iters}
        if name == "ckpt.pt":
            state |= {"training": training.state_dict(), "stats": self.stats.now()}
        content = stored.to_bytes(state)
        files.write_atomically(self.folder / name, content)

    def _refuse_non_finite(self, loss: float = 0.0) -> None:
        if not (loss + torch.nn.utils.get_total_norm(self.training.live)).isfinite():
            raise InputError(
                f"the loss or the weights are not finite at step {self.training.steps}; {self.folder / 'ckpt.pt'} "
                "holds the last good state, so resume with a lower --learning_rate and --muon_lr"
            )

    def _val_bpb(self, order: Order, model: Any = None) -> float:
        bits = scoring.token_bits(model or self.training.ema, self.val, order, self.stride, self.context)
        return scoring.bpb(bits, self.val, self.training.data.tokenizer)

    def _score_saved_best(self) -> float:
        """The score to beat. It is measured again, since best.pt may have been lost or replaced."""
        path = self.folder / "best.pt"
        try:
            weights, model = stored.read(path)["model"], copy.deepcopy(self.training.ema)
            stored.load_weights(model, weights)
        except InputError:
            if path.exists() or self.stats.best_bpb < math.inf:
                kept = f", and is now {files.set_aside(path)}" if path.exists() else ""
                say(f"note: {path} is missing or damaged{kept}; the best from here on takes its place")
            return math.inf
        return min(self._val_bpb(order, model) for order in self.orders)

    def _reported(self, order: Order, stride: int, context: int = 0) -> dict[str, Any]:
        """The scores of all of val and a sample of train, by default at the run's own context."""
        ema, data = self.training.ema, self.training.data
        context = context or scoring.report_context(self.cfg, ema, order)
        val, train = data.tokens("val"), spread(self.training.tokens(), TRAIN_SAMPLE)
        found = scoring.summary("val", scoring.token_bits(ema, val, order, stride, context), val, data.tokenizer)
        train_bits = scoring.token_bits(ema, train, order, stride, min(context, self.cfg.block_size))
        found["train_bpb"] = scoring.bpb(train_bits, train, data.tokenizer)
        return found | {"kind": "static", "stride": stride, "context": context}

    def _choose_order(self) -> tuple[Order, list[float]]:
        """The order that is best on val, and the score of each count of loops."""
        stacks, orders = programs.candidates(self.cfg), programs.at_the_end(self.cfg)
        orders += [order for order in self.orders if order not in orders]
        scores = []
        for order in orders:
            scores.append(self.stats.best_bpb if self.orders == [order] else self._val_bpb(order))
            name = f"the stack x{stacks.index(order) + 1}" if order in stacks else programs.show(order)
            say(f"  {scores[-1]:.4f}  depth {len(order):<3} {name}")
        return orders[int(np.argmin(scores))], [s for o, s in zip(orders, scores, strict=True) if o in stacks]

    def finish(self) -> None:
        """Choose the best checkpoint's order on val, give it its reported score, and write result.json."""
        if not ranks.is_leader():
            return
        cfg, clock, best = self.cfg, time.perf_counter(), stored.read(self.folder / "best.pt")
        self.training.ema.load_state_dict(best["model"])
        how = scoring.sliding(cfg, self.stride, self.context)
        say(f"best checkpoint: step {best['step']}. Val bpb by order (static, {how}):")
        order, by_loops = self._choose_order()
        files.write_atomically(self.folder / "best.pt", stored.to_bytes(best | {"order": order, "finished": True}))

        result = self._reported(order, scoring.report_stride(cfg))
        if scoring.compares_with_post(cfg.dataset, cfg.block_size, result["val_bytes"]):
            result["as_post"] = self._reported(order, scoring.POST_CONTEXT, scoring.POST_CONTEXT)
        self.stats.eval_seconds += time.perf_counter() - clock
        result |= {"dataset": cfg.dataset, "order": order, "val_bpb_by_loops": by_loops, "best_step": best["step"]}
        result |= {"parameters": sum(p.numel() for p in self.training.model.parameters())}
        cfg.out_dir = str(self.folder.path)
        result |= {"torch": str(torch.__version__), "config": asdict(cfg), "in_use": list(in_use(asdict(cfg)))}
        result |= self.stats.now()
        log.draw_curves(self.folder.path)
        files.write_atomically(self.folder / "result.json", json.dumps(result, indent=1).encode())
        _announce(cfg, result)


def _announce(cfg: Config, result: dict[str, Any]) -> None:
    how = f"static, {scoring.sliding(cfg, result['stride'], result['context'])}, order {programs.show(result['order'])}"
    say(f"{cfg.dataset} val: {result['val_bpb']:.4f} bpb ({how})")
    if post := result.get("as_post"):
        say(f"to compare with the post: {post['val_bpb']:.4f} bpb (context {post['context']}, stride {post['stride']})")
    if parent := result["parent"]:
        idle = "; no step improved on it, so best.pt holds its weights" if result["best_step"] == 0 else ""
        say(f"before fine-tuning, {result['fine_tuned_from']} scored {parent['val_bpb']:.4f} there{idle}")
    say(f"took {result['seconds']:.0f} s, {result['eval_seconds']:.0f} s of it scoring; the run is in {cfg.out_dir}")
    say(f"next:\n  {cli.command('sample', cfg.out_dir)}\n  {cli.command('evaluate', cfg.out_dir)}")
