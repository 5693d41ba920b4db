"""Generate text from a model, a token at a time."""

from __future__ import annotations

import codecs
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from model import GPT
from support.cli import InputError
from support.tokenizer import Tokenizer

if TYPE_CHECKING:
    from checkpoint import Run

_HEALED = 4  # the most tokens at a prompt's end that may be chosen again


def opening(tokenizer: Tokenizer, train: np.ndarray) -> int:
    """The token that comes before an empty prompt: the commonest of train that ends a line or, failing that, at all."""
    counts = np.bincount(train, minlength=tokenizer.vocab_size)
    ends_line = [token.endswith(b"\n") for token in tokenizer.by_id]
    return int(np.argmax(counts * ends_line if counts[ends_line].any() else counts))


def generate(
    model: GPT,
    prompt: list[int],
    count: int,
    order: list[int] | None,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    rng: torch.Generator | None = None,
) -> Iterator[int]:
    """Temperature 0 is greedy, and top_k 0 keeps the whole vocabulary."""
    tokens, next_logits = list(prompt), predictor(model, order, break_loops=temperature > 0)
    for _ in range(count):
        tokens.append(choose(next_logits(tokens), temperature, top_k, top_p, rng))
        yield tokens[-1]


def choose(logits: Tensor, temperature: float, top_k: int, top_p: float, rng: torch.Generator | None = None) -> int:
    if not temperature:
        return int(logits.argmax())
    best, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probs = ((best - best[0]) / temperature).softmax(0)
    if top_p < 1:
        probs[probs.cumsum(0) - probs >= top_p] = 0  # the likelier ones already make up top_p
    return int(ids[torch.multinomial(probs, 1, generator=rng)])


def stream(
    run: Run,
    prompt: str = "",
    max_new_tokens: int = 300,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str = "",
    seed: int | None = None,
) -> Iterator[str]:
    """What follows the prompt, in whole characters as they come, and up to the first `stop`.

    With no seed, the random numbers come from torch's own generator.
    """
    if not (min(max_new_tokens, top_k) >= 0 and 0 <= temperature < torch.inf and 0 < top_p <= 1):
        raise InputError("max_new_tokens, temperature and top_k must be 0 or more, and top_p above 0 and at most 1")
    if max_new_tokens == 0:
        return
    options = temperature, top_k, top_p, None if seed is None else torch.Generator().manual_seed(seed)
    tokens, overhang = _heal(run, prompt, *options)
    new = generate(run.model, tokens, max_new_tokens - bool(overhang), run.order, *options)
    decoder, held = codecs.getincrementaldecoder("utf-8")(errors="ignore"), ""
    for piece in itertools.chain([overhang], map(run.tokenizer.encoding.decode_single_token_bytes, new)):
        held += decoder.decode(piece)
        if stop and stop in held:
            held = held.partition(stop)[0]
            break
        while held and not stop.startswith(held):  # what may be the start of `stop` has to wait
            yield held[0]
            held = held[1:]
    yield held


def _heal(run: Run, prompt: str, *options: Any) -> tuple[list[int], bytes]:
    """The prompt's tokens with the last chosen again, and the bytes by which that one runs past the prompt.

    "tell me the " ends in a lone space, where training has only seen the likes of " truth". So every token
    that could cover the prompt's end competes, with the probability of the whole text that it would make.
    """
    encoding = run.tokenizer.encoding
    tokens = run.tokenizer.encode(prompt).tolist()
    if prompt in ("", "\n"):
        return [run.opening], b""
    if len(tokens) <= _HEALED:  # even the first token needs one before it
        tokens = [run.opening, *tokens]
    spellings = run.tokenizer.by_id
    next_logits, kept = predictor(run.model, run.order), 0.0
    endings, scores = [], []
    for cut in range(max(1, len(tokens) - _HEALED), len(tokens)):
        log_probs, rest = next_logits(tokens[:cut]).log_softmax(0), encoding.decode_bytes(tokens[cut:])
        for token, spelling in enumerate(spellings):
            if spelling.startswith(rest):
                endings.append(([*tokens[:cut], token], spelling.removeprefix(rest)))
                scores.append(kept + float(log_probs[token]))
        kept += float(log_probs[tokens[cut]])
    return endings[choose(torch.tensor(scores, dtype=torch.float64), *options)]


def predictor(model: GPT, order: list[int] | None, break_loops: bool = False) -> Callable[[list[int]], Tensor]:
    """From tokens to the next one's logits. Each call's tokens go on from those of the call before."""
    if model.wte.weight.device.type == "mps":  # it keeps a graph for each shape, and the context grows at every step
        model = copy.deepcopy(model).cpu()
    shortcut: Any = getattr(model, "sample_reusing_states", None)  # the recipe's model has one
    last_logits = shortcut(order, break_loops) if shortcut else lambda _, idx: model(idx, order=order)[0][0]

    @torch.no_grad()
    def next_logits(tokens: list[int]) -> Tensor:
        idx = torch.tensor([tokens[-model.config.block_size :]], device=model.wte.weight.device)
        return last_logits(tokens, idx)[-1].cpu().double()

    return next_logits
