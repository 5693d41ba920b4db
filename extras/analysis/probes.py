"""How a model's score depends on its order, its blocks and what it can copy."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import evaluate
import programs
import system
from checkpoint import Run
from dataset import spread
from evaluate import Bits
from programs import Order
from settings import OUR_PROGRAMS

ENSEMBLE = 16  # orders, as in the post
SAMPLE = 16_384  # tokens, since they are evaluated dozens of times
REARRANGEMENTS = 12
MOST_DEPTHS = 8  # that are tried of a sampler of the user's
LIKENESS_TOKENS = 2048
KINDS = ("new", "token seen", "pair seen")


def probe(run: Run, own: Order, text: str | None, split: str) -> dict[str, Any]:
    """How the run scores on a sample of a text or, without one, of a split. docs/formats.md lists the fields."""
    cfg, rng = run.cfg, np.random.default_rng(0)
    tokens = spread(run.tokens(split) if text is None else run.to_evaluate(text), SAMPLE)
    counted = tokens if text is None else tokens[1:]  # as in Run.score
    ensemble = run.facts.draws[:ENSEMBLE]
    if len(set(map(tuple, ensemble))) < 2:  # one order is no ensemble
        ensemble = []
    depths = {int(row["depth"]) for row in run.log if "depth" in row} | set(map(len, run.facts.draws))
    if cfg.program in OUR_PROGRAMS and not run.facts.own_sampler:
        depths.update(programs.depths(cfg))
        # No deeper than it trained, since an edited model may have parameters for each place in the order.
        by_depth = programs.looped(cfg, max(depths))
    else:  # a sampler of the user's may never loop all of the blocks, so take one of its own orders of each depth
        sampled = sorted({len(order): order for order in run.facts.draws or [own]}.values(), key=len)
        every = math.ceil(len(sampled) / MOST_DEPTHS)
        by_depth = sampled[(len(sampled) - 1) % every :: every]  # so that the deepest is among them
    permuted = [rng.permutation(own).tolist() for _ in range(REARRANGEMENTS)]
    left_out = [[i for i in own if i != block] for block in range(cfg.n_layer)]
    known: dict[tuple[int, ...], Bits] = {}
    for order in system.progress(set(map(tuple, [own, *by_depth, *permuted, *left_out, *ensemble])), "trying orders"):
        known[order] = run.bits(tokens, list(order), cfg.block_size, cfg.block_size)

    def bpb(bits: np.ndarray) -> float:
        return evaluate.bpb(bits, counted, run.tokenizer)

    def score(*orders: Order) -> float:
        return bpb(evaluate.mix([known[tuple(order)] for order in orders])["bpb"])

    own_bits, kinds = known[tuple(own)], novelty(tokens, cfg.block_size)
    return {
        "tokens": len(tokens),
        "stride": cfg.block_size,
        "own_order": score(own),
        "net_alone": bpb(own_bits["net_bpb"]) if "net_bpb" in own_bits else score(own),
        "trained_depths": sorted(depths),
        "by_depth": [[len(order), score(order)] for order in by_depth],
        "depth_orders": by_depth,
        "permuted": list(map(score, permuted)),
        "by_members": [score(*ensemble[: n + 1]) for n in range(len(ensemble))],
        "left_out": list(map(score, left_out)),
        "likeness": likeness(run, own, tokens),
        "copying": {
            kind: {"share": float(np.mean(kinds == i)), "bpb": bpb(own_bits["bpb"] * (kinds == i))}
            for i, kind in enumerate(KINDS)
        },
    }


def novelty(tokens: np.ndarray, block_size: int) -> np.ndarray:
    """For each token, its place in KINDS: whether its window has shown it, and also after the same token."""
    kinds, text = np.zeros(len(tokens), int), tokens.tolist()
    for start, _, end in evaluate.windows(len(text), block_size, block_size):
        seen, pairs = set(), set()
        for i, (before, token) in enumerate(itertools.pairwise(text[start:end]), start + 1):
            seen.add(before)
            kinds[i] = 2 if (before, token) in pairs else token in seen
            pairs.add((before, token))
    return kinds


@torch.no_grad()
def likeness(run: Run, own: Order, tokens: np.ndarray) -> list[list[float]]:
    """The mean cosine between what two blocks add to the same state: that halfway through the run's order."""
    T = min(run.cfg.block_size, len(tokens))
    rows = max(1, min(LIKENESS_TOKENS, len(tokens)) // T)
    idx = run.model.as_tensor(tokens[: rows * T]).view(rows, T)
    calls: list[tuple[Any, Any]] = []  # each block's arguments, which an edit may have added to
    with contextlib.ExitStack() as hooks:
        for block in run.model.blocks.children():
            hooks.enter_context(block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True))
        run.model(idx, order=own or [0])
    (state, *args), options = calls[len(calls) // 2]
    changes = torch.stack([block(state, *args, **options) - state for block in run.model.blocks])
    changes = changes.flatten(1, -2)  # (blocks, tokens, C)
    changes = F.normalize(changes - changes.mean(1, keepdim=True), dim=-1)  # a constant tells nothing of a token
    return (torch.einsum("atc,btc->ab", changes, changes) / changes.size(1)).tolist()
