"""Adaptive prediction, for evaluate.py --adapt: a model learns from the held-out text that it has already scored.

It does so in two ways. A neural cache recalls which tokens followed similar hidden states, and dynamic
evaluation takes a gradient step on each stretch of text once that has been predicted.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT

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
    model: GPT, tokens: np.ndarray, order: list[int] | None, spans: Iterable[tuple[int, int, int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of evaluate.windows' spans, the distributions and the tokens that they predict. Only a copy learns."""
    model = copy.deepcopy(model).eval().requires_grad_(True)
    if model.wte.weight.device.type == "mps":  # it keeps a graph for each shape, and the cache grows at every step
        model.cpu()
    cache = Cache(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.0, 0.99), fused=True)  # RMSprop, debiased
    hidden: deque[Tensor] = deque(maxlen=1)
    model.norm.register_forward_hook(lambda _, args, output: hidden.append(output.detach()))
    last_logits = _shortcut(model, order) if _shortcut_holds(model, order) else None
    for start, first, end in spans:
        window = torch.from_numpy(tokens[start:end].astype(np.int64)).to(model.wte.weight.device)
        idx, targets, n = window[None, :-1], window[first - start :], end - first
        logits = last_logits(idx, n) if last_logits else model(idx, order=order)[0][0, -n:]
        with torch.no_grad():
            probs = cache.mix(logits.softmax(dim=-1), hidden[0][0, -n:], targets)
        yield probs, targets
        optimizer.zero_grad()
        F.cross_entropy(logits, targets).backward()
        optimizer.step()


def _shortcut(model: GPT, order: list[int] | None) -> Callable[[Tensor, int], Tensor]:
    """The logits of a window's n new tokens: the model's own forward, with its trunk and head cut down to those."""
    config, states = model.config, model.wte.weight.new_zeros(1, 0, model.config.n_embd)
    # Under an attention window, a state depends on so few tokens that the earlier ones need not be run again.
    depth = config.n_layer if order is None else len(order)
    reach = depth * (config.window + 1) if config.window else config.block_size

    def last_logits(idx: Tensor, n: int) -> Tensor:
        def trunk(x: Tensor, order: list[int] | None) -> Tensor:
            nonlocal states  # a pointer sees the old ones as they were
            new = model.trunk(x[:, -min(reach + n, config.block_size) :], order)[:, -n:]
            states = torch.cat([states.detach(), new], dim=1)[:, -x.size(1) :]
            return states

        view = copy.copy(model)  # it shares the weights
        vars(view).update(trunk=trunk, predict=functools.partial(model.predict, last=n))
        return view(idx, order=order)[0][0]

    return last_logits


@torch.no_grad()
def _shortcut_holds(model: GPT, order: list[int] | None) -> bool:
    """Whether it gives the plain logits, as it may not for an edited model."""
    T, n = model.config.block_size, 2
    idx = torch.arange(T, device=model.wte.weight.device)[None] % model.config.vocab_size
    last_logits = _shortcut(model, order)
    try:
        last_logits(idx[:, :-n], T - n)
        short, plain = last_logits(idx, n), model(idx, order=order)[0][0, -n:]
    except (RuntimeError, TypeError):
        return False
    return short.shape == plain.shape and torch.allclose(short, plain, atol=1e-3, rtol=0)
