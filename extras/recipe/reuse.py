"""Move along a text without computing every state again: for long contexts, --adapt and sampling.

Under an attention `window`, a state depends on so few tokens that only those need to go through the blocks. The
earlier states are kept, for the pointer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_TRIED_TOKENS = 8


class Kept:
    """The trunk's states for the context so far. GPT.forward takes this, and `new` says how far it has moved on.

    When the context slides, its first states still reflect tokens that have left it, unless `forget` is set.
    """

    def __init__(self, model: Any, order: Sequence[int] | None, forget: bool = False) -> None:
        config = model.config
        depth = config.n_layer if order is None else len(order)
        self.reach = depth * (config.window + 1) if config.window else config.block_size
        self.block_size, self.forget, self.new = config.block_size, forget, 0
        self.states = model.wte.weight.new_zeros(1, 0, config.n_embd)

    def extend(self, trunk: Callable[..., Tensor], x: Tensor, order: Sequence[int] | None) -> Tensor:
        """What trunk(x, order) would give."""
        T, n = x.size(1), self.new
        stale = self.reach + 1 if self.forget and self.states.size(1) + n > T else 0
        if stale + n >= T:
            self.states = trunk(x, order)
            return self.states
        new = trunk(x[:, -min(self.reach + n, self.block_size) :], order)[:, -n:]
        self.states = torch.cat([self.states.detach(), new], dim=1)[:, -T:]
        if stale:
            self.states[:, :stale] = trunk(x[:, :stale], order)
        return self.states


def reader(model: Any, order: Sequence[int] | None, forget: bool = False) -> Callable[[Tensor, int], Tensor]:
    """From a context (1, T), and how many of its tokens are new since the last call, to those tokens' logits."""
    if holds(model, order):
        return _reusing(model, order, forget)
    return lambda idx, new: model(idx, order=order)[0][0, -new:]


def _reusing(model: Any, order: Sequence[int] | None, forget: bool) -> Callable[[Tensor, int], Tensor]:
    kept = Kept(model, order, forget)

    def logits(idx: Tensor, new: int) -> Tensor:
        kept.new = new
        return model(idx, order=order, kept=kept)[0][0]

    return logits


@torch.no_grad()
def holds(model: Any, order: Sequence[int] | None) -> bool:
    """Whether kept states give the plain logits, in a context that grows and then slides. An edit may undo that."""
    T, device = model.config.block_size, model.wte.weight.device
    n = max(1, min(_TRIED_TOKENS, T // 4))
    idx = torch.randint(min(T, model.config.vocab_size), (1, T + n), generator=torch.Generator().manual_seed(0))
    logits = _reusing(model, order, forget=True)
    try:
        for start, end, new in (0, T - n, T - n), (0, T, n), (n, T + n, n):
            context = idx[:, start:end].to(device)
            short, plain = logits(context, new), model(context, order=order)[0][0, -new:]
            if short.shape != plain.shape or not torch.allclose(short, plain, atol=1e-3, rtol=0):
                return False
    except (RuntimeError, TypeError):
        return False
    return True
