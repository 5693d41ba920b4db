"""Evaluate a run from a sliding window, in bits per byte (bpb), nats per token and perplexity.

python evaluate.py [RUN]                     # val, with the run's own order; by default the newest run
python evaluate.py RUN --split test --json
python evaluate.py RUN --order 0,1,1,5       # any order; given twice, their ensemble
python evaluate.py RUN --programs 16         # mean probability over 16 random orders
python evaluate.py RUN1 RUN2                 # mean probability over several runs
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import system  # isort: skip (first, since it says how to install any missing package)
import numpy as np
import torch
from torch import Tensor

import dataset
import hardware
import programs
from dataset import Tokenizer
from model import GPT
from programs import Order
from system import InputError, say, warn

if TYPE_CHECKING:
    from checkpoint import Run

POST_CONTEXT = 1024  # the post's context, and also its stride
SEGMENTS = 64  # a result keeps the bits of this many equal parts of a split
BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # at most; larger batches are no faster
_SHORT_WINDOW = 32  # tokens
_LEAK = 1e-3  # the least change in a logit that is not rounding

Span = tuple[int, int, int]  # (start, first, end): the window that begins at token `start` predicts first..end-1
Predictions = Iterator[tuple[Tensor, Tensor]]  # logits (N, vocab_size), and the N tokens that they predict
Bits = dict[str, np.ndarray]  # each token's cost, under the name "bpb"; a subclass of Run may add further scores
Part = tuple[np.ndarray, list[dict[str, Any]]]  # tokens that are read as one text, and the documents in them


def windows(n_tokens: int, length: int, stride: int) -> Iterator[Span]:
    """Windows that between them predict every token but the first, once."""
    start, first = 0, 1
    while first < n_tokens:
        end = min(start + length + 1, n_tokens)
        yield start, first, end
        start, first = start + stride, end


def predict_in_batches(model: GPT, tokens: np.ndarray, order: Order, spans: list[Span]) -> Predictions:
    """Run the model on as many windows at a time as fit in memory."""
    config, device = model.config, model.wte.weight.device
    T = spans[0][2] - 1  # the first window is as long as any
    # In float32: several copies of the logits, of one position's view of the others, and of the MLP's activations.
    bytes_per_token = 4 * (10 * config.vocab_size + 6 * T + (8 + 3 * config.mlp_ratio) * config.n_embd)
    batch_tokens = min(BATCH_TOKENS[device.type], int(hardware.activation_budget(device)) // bytes_per_token)
    per_batch = max(1, batch_tokens // T)
    for i in system.progress(range(0, len(spans), per_batch), "evaluating"):
        start, first, end = np.array(spans[i : i + per_batch]).T[..., None]  # each (windows, 1)
        places = start + np.arange(T + 1)
        rows = model.as_tensor(tokens.take(places, mode="clip"))  # the last window is padded at its end
        counts = torch.from_numpy((first <= places) & (places < end))[:, 1:]
        logits, _ = model(rows[:, :-1], order=order)
        yield logits[counts], rows[:, 1:][counts]


@torch.no_grad()
@hardware.tf32(False)
def token_bits(
    model: GPT,
    tokens: np.ndarray,
    order: Order,
    stride: int,
    context: int,
    predict: Callable[[Any, np.ndarray, Order, list[Span]], Predictions] = predict_in_batches,
) -> np.ndarray:
    """Each token's cost in bits. The first has no context, and gets 0. Every score comes from here."""
    refuse_leak(model, tokens, order)
    bits, done = np.zeros(len(tokens), np.float32), 1
    for logits, targets in predict(model, tokens, order, list(windows(len(tokens), context, stride))):
        bits[done : done + len(targets)] = cost_in_bits(logits, targets)
        done += len(targets)
    return bits


def cost_in_bits(logits: Tensor, targets: Tensor) -> np.ndarray:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none").numpy(force=True) / math.log(2)


def refuse_leak(model: GPT, tokens: np.ndarray, order: Order) -> None:
    """Check that changing later tokens leaves earlier logits alone. A model that fails has no honest score."""

    def logits(idx: Tensor) -> Tensor:
        with hardware.fixed_randomness(idx.device):
            return model(idx, order=order)[0]

    text = model.as_tensor(tokens[:-1][: model.config.block_size])
    n = min(_SHORT_WINDOW, len(text))
    # Each row is changed from a position of its own on. In a short window those are near either end, and at two
    # neighbours in the middle, since a leak within pairs or chunks of positions cannot line up with both.
    # One more row is a whole window, for a leak that reaches further.
    for length, cuts in (n, [1, n // 2, n // 2 + 1, n - 1]), (len(text), [len(text) // 2 + 1]):
        later = model.as_tensor(np.arange(length) >= np.c_[cuts])
        idx = text[:length].repeat(len(cuts), 1)
        before = logits(idx)  # both passes have the same shapes, and so they round alike
        change = (logits((idx + later) % model.config.vocab_size) - before)[later == 0].abs().max()
        # A GPU kernel that adds in a random order changes the logits of the very same tokens too.
        if change > _LEAK and change > 5 * (logits(idx) - before).abs().max():
            raise InputError(
                f"the model sees the future: changing later tokens moved earlier logits by up to {change:.3g}, so its "
                "score would mean nothing. Make the edit causal; look for a convolution that is padded on both sides, "
                "attention without a causal mask, or a mean or norm that is taken over positions"
            )


@torch.no_grad()
@hardware.tf32(False)
def fixed_losses(model: GPT, order: Order, length: int = 128) -> np.ndarray:
    """The loss on each token of a fixed text with repeats. These tell whether two models compute the same."""
    steps = np.arange(min(model.config.block_size, length) + 1)
    tokens = model.as_tensor((97 + 41 * (steps.cumsum() % 53)) % model.config.vocab_size)
    with hardware.fixed_randomness(tokens.device):
        logits, _ = model(tokens[None, :-1], order=order)
    return torch.nn.functional.cross_entropy(logits[0], tokens[1:], reduction="none").numpy(force=True)


def bpb(bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> float:
    return float(bits.sum(dtype=np.float64) / tokenizer.token_bytes[tokens].sum())


def mix(members: list[Bits]) -> Bits:
    """Each token's bits under the mean of the members' probabilities."""
    mixed = {}
    for name in set().union(*members):
        log_probs = [-bits.get(name, bits["bpb"]) for bits in members]
        mixed[name] = math.log2(len(members)) - np.logaddexp2.reduce(log_probs)
    return mixed


def summary(split: str, bits: Bits, tokens: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    """A split's fields in a result. With the bits of each segment, scores can be compared without the weights."""
    ends = tokenizer.token_bytes[tokens].cumsum()
    found: dict[str, Any] = {name: bpb(costs, tokens, tokenizer) for name, costs in bits.items()}
    found["stretch_bits"] = np.bincount((ends - 1) * SEGMENTS // ends[-1], bits["bpb"]).round(1).tolist()
    found["bytes"] = int(ends[-1])
    return {f"{split}_{name}": value for name, value in found.items()}


class Evaluation:
    """The command. Its members are the runs and orders whose probabilities it averages; usually there is one."""

    kind = ""  # static or ensemble, unless a subclass says otherwise

    @staticmethod
    def parser() -> argparse.ArgumentParser:
        parser = system.parser(__doc__)
        parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder or checkpoint (default: the newest)")
        parser.add_argument("--split", choices=dataset.SPLITS, help="a split of the run's dataset (default: val)")
        how = parser.add_mutually_exclusive_group()
        how.add_argument("--order", action="append", help="such as 0,1,1,5; several make an ensemble")
        how.add_argument("--programs", type=int, metavar="N", help="an ensemble of N orders from the run's sampler")
        parser.add_argument("--seed", type=int, default=0, help="seeds those orders")
        parser.add_argument("--stride", type=int, help="default: the context / 8, or / 2 at CPU scale")
        parser.add_argument("--context", type=int, help="the most tokens that a prediction sees (default: the run's)")
        parser.add_argument("--device", default="auto")
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        return parser

    def __init__(self, args: argparse.Namespace, runs: list[Run]) -> None:
        self.args, self.runs, self.run = args, runs, runs[0]
        self.title, self.split = self.run.cfg.dataset, args.split or "val"
        if args.seed < 0 or any(n is not None and n < 1 for n in (args.programs, args.stride, args.context)):
            raise InputError("--programs, --stride and --context must be at least 1, and --seed at least 0")
        if args.seed and not args.programs:
            warn("note: --seed has no effect without --programs")
        self.stride = args.stride or min(run.stride(args.context) for run in runs)
        self.members: list[tuple[Run, Order, int]] = []
        for run in runs:
            for order in run.ensemble(args.programs, args.seed) if args.programs else args.order or [None]:
                self.members.append((run, run.pick(order), args.context or run.context(run.pick(order))))
        if len(self.members) == self.members.count(self.members[0]) > 1:
            warn(f"note: all {len(self.members)} orders are the same, so this is one order and not an ensemble")
            del self.members[1:]

    def parts(self) -> list[Part]:
        """The text to evaluate."""
        if any(run.facts.fingerprint != self.run.facts.fingerprint for run in self.runs):
            raise InputError("these runs were trained on different datasets; evaluate each alone")
        if self.split == "train" and self.run.cfg.train_tokens:  # a sample, which cuts across the documents
            tokens = self.run.tokens("train")
            return [(tokens, [{"title": "train", "start": 0, "bytes": self.run.tokenizer.token_bytes[tokens].sum()}])]
        data = self.run.dataset()
        return [(data.tokens(self.split), data.meta[f"{self.split}_works"])]

    def bits(self, part: Part, run: Run, order: Order, context: int) -> Bits:
        return run.bits(part[0], order, self.stride, context)

    def mixed_bits(self, part: Part) -> Bits:
        found: list[Bits] = []
        for member in system.progress(self.members, "orders") if self.members[1:] else self.members:
            first = self.members.index(member)  # an order that comes again need not be evaluated again
            found.append(found[first] if first < len(found) else self.bits(part, *member))
        return mix(found)

    def result(self) -> dict[str, Any]:
        """What --json prints."""
        totals: dict[str, float] = {}
        by_work, n_tokens, n_bytes = {}, 0, 0
        for tokens, works in (parts := self.parts()):
            bits = self.mixed_bits((tokens, works))
            for name, costs in bits.items():
                totals[name] = totals.get(name, 0) + costs.sum(dtype=np.float64)
            for work, costs in zip(works, np.split(bits["bpb"], [work["start"] for work in works[1:]]), strict=True):
                by_work[work["title"]] = costs.sum(dtype=np.float64) / work["bytes"]
                n_bytes += int(work["bytes"])
            n_tokens += len(tokens)
        _, orders, contexts = zip(*self.members, strict=True)
        nats_per_token = totals["bpb"] * math.log(2) / (n_tokens - len(parts))  # a part's first token is not predicted
        return {name: total / n_bytes for name, total in totals.items()} | {
            "loss": nats_per_token,
            "perplexity": math.exp(nats_per_token),
            "kind": self.kind or ("ensemble" if self.members[1:] else "static"),
            "dataset": self.title,
            "split": self.split,
            "stride": self.stride,
            "context": max(contexts),
            "orders": orders,
            "tokens": n_tokens,
            "bytes": n_bytes,
            "works": by_work,
        }

    def show(self) -> None:
        result = self.result()
        if self.args.json:
            return print(json.dumps(result))
        orders = f"order {programs.show(result['orders'][0], self.run.cfg.n_layer)}"
        if self.members[1:]:
            orders = f"{len(self.members)} orders" + (f" of {len(self.runs)} runs" if self.runs[1:] else "")
        say(f"{self.title} {self.split}: {result['bpb']:.4f} bpb ({self.run.method(result)}, {orders})")
        say(f"  loss {result['loss']:.4f} nats per token, perplexity {result['perplexity']:.2f} (with this tokenizer)")
        if 1 < len(result["works"]) <= 50:  # --json lists them all
            for title, score in result["works"].items():
                say(f"  {score:.4f}  {title}")
        self.run.show_further_scores(result)


def main(argv: list[str] | None = None) -> None:
    import checkpoint

    hardware.keep_freed_memory()
    parser = Evaluation.parser()
    if system.asks_for_extras(parser, argv):  # --input, --adapt, --explain or --tokens
        from extras.analysis import evaluation

        return evaluation.main(parser, argv)
    args = parser.parse_intermixed_args(argv)
    runs = [checkpoint.load_run(path, hardware.pick_device(args.device)) for path in args.runs or [None]]
    Evaluation(args, runs).show()


if __name__ == "__main__":
    system.as_command(main)
