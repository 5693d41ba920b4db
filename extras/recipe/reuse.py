"""Move along a text without computing every state again: for long contexts, --adapt and sampling.

Under an attention `window`, a state depends on so few tokens that only those need to go through the blocks. The
earlier states are kept, for the pointer. An edit to the model may break this, so `holds` checks it before each use.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import evaluate
import system
from evaluate import Predictions, Span
from programs import Order
from sample import Predictor, SamePath, with_shortcut

_TRIED_TOKENS = 8
_ROUNDING = 1e-2  # by which a logit may differ when it is computed in other shapes; TF32 alone accounts for 2e-3
_FEW_WINDOWS = 32  # too few to repay the check
_SHORT_STRIDE = 64  # tokens; too few for a forward pass of their own
_LONGEST_LOOP = 64  # tokens

# From a context (1, T), and how many of its tokens are new since the last call, to the logits of those tokens.
Reader = Callable[[Tensor, int], Tensor]


class Kept:
    """The trunk's states for the context so far. `new` says how many tokens the context has moved on by.

    When the context slides, its first states still reflect tokens that have left it, unless `forget` is set.
    """

    def __init__(self, model: Any, order: Sequence[int] | None, forget: bool, same_path: SamePath | None) -> None:
        config, depth = model.config, len(model.order if order is None else order)
        self.reach = depth * (config.window + 1) if config.window else config.block_size  # tokens behind a state
        self.block_size, self.forget, self.same_path, self.new = config.block_size, forget, same_path, 0
        self.states = model.wte.weight.new_zeros(1, 0, config.n_embd)

    def extend(self, trunk: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """What trunk(x) would give."""
        T, n = x.size(1), self.new
        if self.same_path:
            trunk = functools.partial(self.same_path.checked, trunk)
        slid = self.states.size(1) + n > T
        stale = self.reach + 1 if self.forget and slid else 0
        if stale + n >= T:
            self.states = trunk(x)
            return self.states
        new = trunk(x[:, -min(self.reach + n, self.block_size) :])[:, -n:]
        self.states = torch.cat([self.states.detach(), new], dim=1)[:, -T:]
        if stale:
            self.states[:, :stale] = trunk(x[:, :stale])
        return self.states


def reader(model: Any, order: Sequence[int] | None) -> Reader:
    """One that reuses states if the model allows it, and otherwise a plain one."""
    if holds(model, order):
        return _reusing(model, order, forget=False)
    return lambda idx, new: model(idx, order=order)[0][0, -new:]


def _reusing(model: Any, order: Sequence[int] | None, forget: bool, same_path: SamePath | None = None) -> Reader:
    kept = Kept(model, order, forget, same_path)

    def logits(idx: Tensor, new: int) -> Tensor:
        view = copy.copy(model)  # since another thread may be using the model
        kept.new, view.kept = new, kept
        return view(idx, order=order)[0][0]

    return logits


@torch.no_grad()
def holds(model: Any, order: Sequence[int] | None) -> bool:
    """Whether kept states give the plain logits, in a context that grows and then slides."""
    if not hasattr(model, "kept"):  # the post's GPT
        return False
    T, device = model.config.block_size, model.wte.weight.device
    n = max(1, min(_TRIED_TOKENS, T // 4))
    idx = torch.randint(min(T, model.config.vocab_size), (1, T + n), generator=torch.Generator().manual_seed(0))
    logits = _reusing(model, order, forget=True)
    try:
        for start, end, new in (0, T - n, T - n), (0, T, n), (n, T + n, n):
            context = idx[:, start:end].to(device)
            short, plain = logits(context, new), model(context, order=order)[0][0, -new:]
            if short.shape != plain.shape or not torch.allclose(short, plain, atol=_ROUNDING, rtol=0):
                return False
    except (RuntimeError, TypeError):
        return False
    return True


def widened(spans: list[Span], context: int, block_size: int) -> list[Span]:
    """Beyond block_size, each window reaches further back, for the pointer alone."""
    if context <= block_size:
        return spans
    return [(max(0, end - 1 - context), first, end) for _, first, end in spans]


def check_window(model: Any, order: Order, stride: int, context: int) -> None:
    block_size = model.config.block_size
    if stride > min(context, block_size):
        raise system.InputError(f"the stride must be at most the context of {context}, and block_size={block_size}")
    if context > block_size and not (holds(model, order) and model.pointer):
        raise system.InputError(
            f"only a pointer that can reuse its states sees beyond {block_size} tokens; lower the context"
        )


def predictions(model: Any, tokens: np.ndarray, order: Order, spans: list[Span], context: int) -> Predictions:
    """As evaluate.predict_in_batches, but with each state computed once, where that is needed or is faster."""
    config = model.config
    beyond = context > config.block_size
    # Under an attention window, a CPU gains more by skipping the overlap than by batching.
    stride = spans[1][0] if len(spans) > _FEW_WINDOWS else 0
    faster = next(model.parameters()).is_cpu and config.window and max(config.window, _SHORT_STRIDE) < stride < context
    if not (beyond or (faster and holds(model, order))):
        yield from evaluate.predict_in_batches(model, tokens, order, spans)
        return
    last_logits = _reusing(model, order, forget=not beyond)
    for start, first, end in system.progress(widened(spans, context, config.block_size), "evaluating"):
        window = model.as_tensor(tokens[start:end])
        yield last_logits(window[None, :-1], end - first), window[first - start :]


def predictor(model: Any, order: Order, break_loops: bool) -> Predictor:
    """For sampling. Each call's tokens go on from those of the call before."""
    model, read = copy.copy(model), 0
    watched = copy.deepcopy(model, {id(model.ngram): model.ngram})  # for SamePath's hooks; the n-gram is shared
    last_logits = _reusing(watched, order, forget=True, same_path=SamePath(watched))

    def reusing(tokens: list[int]) -> Tensor:
        nonlocal read
        idx = model.as_tensor([tokens[-model.config.block_size :]])
        new, read = min(len(tokens) - read, idx.size(1)), len(tokens)
        return last_logits(idx, new)[-1]

    predict = with_shortcut(model, order, reusing, math.inf if holds(model, order) else 0)

    def logits(tokens: list[int]) -> Tensor:
        # The pointer feeds on its own output, since each repeat is a vote for the next.
        model.silenced = watched.silenced = _looping(tokens) if break_loops else []
        return predict(tokens)

    return logits


def _looping(tokens: list[int]) -> list[int]:
    """The tokens that would go on with a word or phrase that has just come twice running."""
    lengths = range(1, min(_LONGEST_LOOP, len(tokens) // 2) + 1)
    return [tokens[-n] for n in lengths if tokens[-n:] == tokens[-2 * n : -n]]
