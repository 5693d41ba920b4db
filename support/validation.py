"""How a run is evaluated: on a sample of val to choose its checkpoint and order, and on all of val at the end."""

import math
from typing import Any

import numpy as np

import prepare
import programs
from model import GPT
from programs import Order
from settings import Config
from support import scoring
from support.cli import say
from support.dataset import Dataset, spread

TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
# The post evaluates every sampler in the baseline's order, looped. That would be unfair to a sampler that never
# runs the blocks that way, so a few of its own orders are tried too. The margin keeps luck from choosing one.
SAMPLED_ORDERS, TRIAL_TOKENS, MARGIN_BPB = 3, 2048, 0.02
_CHECKED_TOKENS = 64  # for causality, during training; the final evaluation checks a whole window
_EARLY_GAP = 0.25  # early evaluations are this share of the steps so far apart


def evaluated_steps(cfg: Config, steps_per_epoch: float) -> set[int]:
    """Every eval_interval and the last. A user's text may be memorized before the first of those, so it gets more."""
    steps = {*range(cfg.eval_interval, cfg.max_iters, cfg.eval_interval), cfg.max_iters}
    step = math.ceil(steps_per_epoch)
    while cfg.dataset not in prepare.RESERVED and step < cfg.max_iters and step * _EARLY_GAP < cfg.eval_interval:
        steps.add(step)
        step += math.ceil(step * _EARLY_GAP)
    return steps


class Validation:
    def __init__(self, cfg: Config, data: Dataset, parent_order: Order | None = None) -> None:
        """A fine-tuning run gives the order that its starting model was evaluated in."""
        self.cfg, self.data, self.fine_tuning = cfg, data, parent_order is not None
        self.val = spread(data.tokens("val"), cfg.eval_tokens)
        self.train = spread(spread(data.tokens("train"), cfg.train_tokens), TRAIN_SAMPLE)
        self.looped = programs.candidates(cfg)
        self.inherited = [] if parent_order is None else [parent_order]
        rng = np.random.default_rng(0)
        draws = _distinct([programs.draw(cfg, rng) for _ in range(4 * SAMPLED_ORDERS)])
        self.sampled = [order for order in draws if order not in self.looped + self.inherited][:SAMPLED_ORDERS]
        if cfg.eval_order:
            self.looped, self.inherited, self.sampled = [programs.parse(cfg.eval_order, cfg.n_layer)], [], []
        self.usual = self.looped[(len(self.looped) - 1) // 2]  # at half the greatest depth

    def during_training(self, model: GPT) -> tuple[Order, dict[str, float]]:
        """The order that is best on val, and its columns for log.csv."""
        order = self.usual
        if self.sampled:
            orders, sample = [order, *self.sampled], spread(self.val, TRIAL_TOKENS)
            order = orders[self._best(orders, [self._scores(model, o, sample) for o in orders])]
        orders = _distinct([order, *self.inherited])
        scores = [self._scores(model, order, self.val) for order in orders]
        best = self._best(orders, scores)
        train_bpb = self._train_bpb(model, orders[best], self.cfg.block_size, self.cfg.block_size)
        return orders[best], {"train_bpb": train_bpb} | scores[best]

    def choose_order(self, model: GPT, order_so_far: Order, bpb_so_far: float) -> tuple[Order, list[float]]:
        """The run's own order, and the score of each number of loops."""
        orders = _distinct([*self.looped, *self.inherited, order_so_far])
        scores = []
        for order in orders:
            scores.append({"val_bpb": bpb_so_far} if order == order_so_far else self._scores(model, order, self.val))
            if len(orders) > 1:
                say(f"  {scores[-1]['val_bpb']:.4f} bpb on {len(self.val):,} tokens of val, in {self.name(order)}")
        by_loops = [] if self.cfg.eval_order else [score["val_bpb"] for score in scores[: len(self.looped)]]
        return orders[self._best(orders, scores)], by_loops

    def final(self, model: GPT, order: Order) -> dict[str, Any]:
        """The reported scores, and also those at the post's context and stride where they apply."""
        val = self.data.tokens("val")

        def scores(stride: int, context: int) -> dict[str, Any]:
            bits = scoring.bits_and_net_bits(model, val, order, stride, context)
            found = scoring.summary("val", bits, val, self.data.tokenizer)
            train_bpb = self._train_bpb(model, order, stride, min(context, self.cfg.block_size))
            return found | {"train_bpb": train_bpb, "kind": "static", "stride": stride, "context": context}

        result = scores(scoring.report_stride(self.cfg), scoring.report_context(self.cfg, model, order))
        if scoring.compares_with_post(self.cfg.dataset, self.cfg.block_size, self.data.meta["val_bytes"]):
            result["as_post"] = scores(scoring.POST_CONTEXT, scoring.POST_CONTEXT)
        return result

    def name(self, order: Order) -> str:
        loops, n_layer = len(order) // self.cfg.n_layer, self.cfg.n_layer
        if loops > 1 and order == list(range(n_layer)) * loops:
            return f"order {programs.show(order[:n_layer])} looped {loops} times"
        return f"order {programs.show(order)}"

    def _best(self, orders: list[Order], scores: list[dict[str, float]]) -> int:
        handicaps = [MARGIN_BPB * (order in self.sampled) for order in orders]
        return int(np.argmin(np.add([score["val_bpb"] for score in scores], handicaps)))

    def _scores(self, model: GPT, order: Order, tokens: np.ndarray) -> dict[str, float]:
        stride = context = self.cfg.block_size  # the cheapest
        if self.fine_tuning:  # as in the reported score, where no checkpoint should be worse than the starting model
            stride, context = scoring.report_stride(self.cfg), scoring.report_context(self.cfg, model, order)
        scoring.refuse_leak(model, tokens[:_CHECKED_TOKENS], order)
        bits = scoring.bits_and_net_bits(model, tokens, order, stride, context, check=False)
        found = scoring.summary("val", bits, tokens, self.data.tokenizer)
        return {name: value for name, value in found.items() if name.endswith("bpb")}

    def _train_bpb(self, model: GPT, order: Order, stride: int, context: int) -> float:
        bits = scoring.token_bits(model, self.train, order, stride, context, check=False)  # val has just been checked
        return scoring.bpb(bits, self.train, self.data.tokenizer)


def _distinct(orders: list[Order]) -> list[Order]:
    return [list(order) for order in dict.fromkeys(map(tuple, orders))]
