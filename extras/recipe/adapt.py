"""Adaptive prediction, for evaluate.py --adapt: a model learns from the held-out text that it has already predicted.

It does so in two ways. A neural cache recalls which tokens followed similar hidden states, and dynamic
evaluation takes a gradient step on each segment of text once that has been predicted. A model with an n-gram
has its training text at hand, and bytewise.py then adds a third.
"""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evaluate
import hardware
import system
from checkpoint import Run
from evaluate import Bits, Span
from extras.recipe import bytewise, reuse
from model import GPT
from programs import Order

CACHE_TOKENS = 65_536  # more than any play; beyond it, the oldest are forgotten
CACHE_SHARPNESS = 20.0  # multiplies the cosine between hidden states
CACHE_WEIGHT = 0.09
LEARNING_RATE = 6e-5
STRIDE = 128  # tokens between gradient steps, by default


class Cache:
    def __init__(self, model: GPT) -> None:
        self.keys = model.wte.weight.new_zeros(0, model.config.n_embd)
        self.next_tokens = torch.zeros(0, dtype=torch.long, device=self.keys.device)

    def mix(self, probs: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        """Blend the cache's votes into probs (N, outputs, vocab_size), and remember these N tokens."""
        queries, old = F.normalize(hidden, dim=-1), len(self.keys)
        keys, next_tokens = torch.cat([self.keys, queries]), torch.cat([self.next_tokens, targets])
        weights = (queries @ keys.T).mul_(CACHE_SHARPNESS).exp_()
        weights[:, old:].tril_(-1)  # a position sees neither its own target nor a later one
        votes = torch.zeros_like(probs[:, 0]).index_add_(1, next_tokens, weights)[:, None]
        total = votes.sum(dim=-1, keepdim=True)
        self.keys, self.next_tokens = keys[-CACHE_TOKENS:], next_tokens[-CACHE_TOKENS:]
        return torch.where(total > 0, probs.lerp(votes / total, CACHE_WEIGHT), probs)


def predictions(model: Any, tokens: np.ndarray, order: Order, spans: list[Span]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each span, the distributions (N, outputs, vocab_size) and the tokens that they predict. Only a copy learns.

    With an n-gram there are two outputs: the mixture, whose loss the model learns from, and the net's part in it.
    """
    model = copy.deepcopy(model).eval().requires_grad_(True)
    model.output = "both"
    if model.wte.weight.device.type == "mps":  # it keeps a graph for each shape, and the cache grows at every step
        model.cpu()
    cache = Cache(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.0, 0.99), fused=True)  # RMSprop, debiased
    hidden: deque[Tensor] = deque(maxlen=1)
    model.norm.register_forward_hook(lambda _, args, output: hidden.append(output.detach()))
    last_logits = reuse.reader(model, order)
    for start, first, end in system.progress(spans, "adapting"):
        window = model.as_tensor(tokens[start:end])
        idx, targets, n = window[None, :-1], window[first - start :], end - first
        logits = last_logits(idx, n).view(n, -1, model.config.vocab_size)
        with torch.no_grad():
            probs = cache.mix(logits.softmax(dim=-1), hidden[0][0, -n:], targets)
        yield probs, targets
        if end < len(tokens):  # nothing comes after the last segment
            optimizer.zero_grad()
            F.cross_entropy(logits[:, 0], targets).backward()
            optimizer.step()


@hardware.tf32(False)
def bits(run: Run, tokens: np.ndarray, order: Order, stride: int, context: int, starts: list[int]) -> Bits:
    """Each token's bits, from a model that learns as it goes, and begins afresh at each of `starts`."""
    model, block_size = run.model, run.cfg.block_size
    reuse.check_window(model, order, stride, context)
    with torch.no_grad():
        evaluate.refuse_leak(model, tokens, order)
    ngram = getattr(model, "ngram", None)
    speller = ngram and bytewise.Speller(run.tokenizer.by_id, ngram.tokens)
    costs = np.zeros((len(tokens), 2 if ngram else 1), np.float32)

    def read(work: np.ndarray, done: int) -> Iterator[Tensor]:
        """Fill in the costs from token `done` on, and pass on the model's distributions."""
        spans = list(evaluate.windows(len(work), min(context, block_size), stride))
        for probs, targets in predictions(model, work, order, reuse.widened(spans, context, block_size)):
            costs[done : done + len(targets)] = -probs[range(len(targets)), :, targets].log2().cpu().numpy()
            done += len(targets)
            yield probs[:, 0]

    for start, end in itertools.pairwise([*starts, len(tokens)]):
        first = max(start, 1)
        work = tokens[first - 1 : end]  # with one token of the last document, so that this one's first is predicted
        if speller:
            costs[first:end, 0] = speller.bits(work, read(work, first))
        else:
            deque(read(work, first), maxlen=0)
    return dict(zip(("bpb", "net_bpb"), costs.T, strict=False))
