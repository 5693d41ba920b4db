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

from extras.recipe import bytewise, reuse
from model import GPT
from support import cli, scoring
from support.scoring import Span
from support.tokenizer import Tokenizer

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
        """Blend the cache's votes into probs (N, vocab_size), and remember these N tokens."""
        queries, old = F.normalize(hidden, dim=-1), len(self.keys)
        keys, next_tokens = torch.cat([self.keys, queries]), torch.cat([self.next_tokens, targets])
        weights = (queries @ keys.T).mul_(CACHE_SHARPNESS).exp_()
        weights[:, old:].tril_(-1)  # a position sees neither its own target nor a later one
        votes = torch.zeros_like(probs).index_add_(1, next_tokens, weights)
        total = votes.sum(dim=-1, keepdim=True)
        self.keys, self.next_tokens = keys[-CACHE_TOKENS:], next_tokens[-CACHE_TOKENS:]
        return torch.where(total > 0, probs.lerp(votes / total, CACHE_WEIGHT), probs)


def predictions(
    model: GPT, tokens: np.ndarray, order: list[int] | None, spans: list[Span]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of scoring.windows' spans, the distributions and the tokens that they predict. Only a copy learns."""
    model = copy.deepcopy(model).eval().requires_grad_(True)
    if model.wte.weight.device.type == "mps":  # it keeps a graph for each shape, and the cache grows at every step
        model.cpu()
    cache = Cache(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.0, 0.99), fused=True)  # RMSprop, debiased
    hidden: deque[Tensor] = deque(maxlen=1)
    model.norm.register_forward_hook(lambda _, args, output: hidden.append(output.detach()))
    last_logits = reuse.reader(model, order)
    for start, first, end in cli.progress(spans, "adapting"):
        window = torch.from_numpy(tokens[start:end].astype(np.int64)).to(model.wte.weight.device)
        idx, targets, n = window[None, :-1], window[first - start :], end - first
        logits = last_logits(idx, n)
        with torch.no_grad():
            probs = cache.mix(logits.softmax(dim=-1), hidden[0][0, -n:], targets)
        yield probs, targets
        if end < len(tokens):  # nothing comes after the last segment
            optimizer.zero_grad()
            F.cross_entropy(logits, targets).backward()
            optimizer.step()


def adaptive_bits(
    model: Any,
    tokens: np.ndarray,
    order: list[int] | None,
    stride: int,
    starts: list[int],
    context: int = 0,
    tokenizer: Tokenizer | None = None,
) -> np.ndarray:
    """Each token's bits, from a model that learns as it goes, and begins afresh at each of `starts`."""
    scoring.refuse_leak(model, tokens, order)
    block_size = model.config.block_size
    context = context or block_size
    if context > block_size and not (reuse.holds(model, order) and model.pointer):
        raise scoring.context_too_long(block_size)
    bits, ngram = np.zeros(len(tokens), np.float32), getattr(model, "ngram", None)
    speller = bytewise.Speller(tokenizer.by_id, ngram.tokens) if tokenizer and ngram else None
    for start, end in itertools.pairwise([*starts, len(tokens)]):
        done = max(start, 1)
        work = tokens[done - 1 : end]  # one token of the last work, so that this one's first is predicted too
        spans = list(scoring.windows(len(work), min(context, block_size), stride))
        predicted = predictions(model, work, order, reuse.widened(spans, context, block_size))
        if speller:
            bits[done:end] = speller.bits(work, (probs for probs, _ in predicted))
            continue
        for probs, targets in predicted:
            bits[done : done + len(targets)] = -probs.gather(1, targets[:, None])[:, 0].log2().cpu().numpy()
            done += len(targets)
    return bits


def bits_and_net_bits(model: Any, *args: Any) -> np.ndarray:
    """adaptive_bits as one row. With an n-gram, a second row has the bits of the net when it adapts alone."""
    rows = [adaptive_bits(model, *args)]
    if getattr(model, "ngram", None):
        net = copy.deepcopy(model)
        net.ngram = None
        rows.append(adaptive_bits(net, *args))
    return np.stack(rows)
