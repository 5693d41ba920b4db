"""How a model's score depends on its order, its blocks and what it can copy."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import programs
from programs import Order
from support import scoring

ENSEMBLE = 16  # orders, as in the post
SAMPLE = 16_384  # tokens, since they are scored dozens of times
LOOPS = (2, 3, 4, 6, 8, 12, 16, 24)  # tried up to half as deep again as max_depth
REARRANGEMENTS = 12
LIKENESS_TOKENS = 2048
KINDS = ("new", "token seen", "pair seen")


def probe(run: Any, tokens: np.ndarray, orders: list[Order], unscored: int = 0) -> dict[str, Any]:
    """What a checkpoint.Run makes of these tokens, less their first `unscored` bytes. `orders` make the ensemble."""
    cfg, rng = run.cfg, np.random.default_rng(0)
    known: dict[tuple[int, ...], np.ndarray] = {}

    def bits(order: Order) -> np.ndarray:
        if tuple(order) not in known:
            known[tuple(order)] = scoring.token_bits(run.model, tokens, order, cfg.block_size)
        return known[tuple(order)]

    def bpb(bits: np.ndarray) -> float:
        return float(bits.sum(dtype=np.float64) / (run.tokenizer.token_bytes[tokens].sum() - unscored))

    loops = [1] + [k for k in LOOPS if k * cfg.n_layer <= 1.5 * cfg.max_depth]
    deeper = [programs.looped(cfg, k) for k in loops]
    members = [bits(order) for order in orders]
    kinds = novelty(tokens, cfg.block_size)
    return {
        "tokens": len(tokens),
        "stride": cfg.block_size,
        "own_order": bpb(bits(run.order)),
        "by_depth": [[len(order), bpb(bits(order))] for order in deeper],
        "permuted": [bpb(bits(rng.permutation(run.order).tolist())) for _ in range(REARRANGEMENTS)],
        "by_members": [bpb(scoring.mix(members[: n + 1])) for n in range(len(members))],
        "left_out": [bpb(bits([i for i in run.order if i != block])) for block in range(cfg.n_layer)],
        "likeness": likeness(run, tokens),
        "copying": {
            kind: {"share": float(np.mean(kinds == i)), "bpb": bpb(bits(run.order) * (kinds == i))}
            for i, kind in enumerate(KINDS)
        },
    }


def novelty(tokens: np.ndarray, block_size: int) -> np.ndarray:
    """For each token, its place in KINDS: whether its window has shown it, and also after the same token."""
    kinds, text = np.zeros(len(tokens), int), tokens.tolist()
    for start, _, end in scoring.windows(len(text), block_size, block_size):
        seen, pairs = set(), set()
        for i, (before, token) in enumerate(itertools.pairwise(text[start:end]), start + 1):
            seen.add(before)
            kinds[i] = 2 if (before, token) in pairs else token in seen
            pairs.add((before, token))
    return kinds


@torch.no_grad()
def likeness(run: Any, tokens: np.ndarray) -> list[list[float]]:
    """The mean cosine between what two blocks add to the same state: that halfway through the run's order."""
    T = min(run.cfg.block_size, len(tokens))
    rows = max(1, min(LIKENESS_TOKENS, len(tokens)) // T)
    idx = torch.from_numpy(tokens[: rows * T].astype(np.int64)).view(rows, T).to(run.model.wte.weight.device)
    half = run.order[: len(run.order) // 2]
    states: list[Tensor] = []
    with run.model.norm.register_forward_pre_hook(lambda _, args: states.append(args[0].flatten(0, 1))):
        for order in [half, *([*half, i] for i in range(run.cfg.n_layer))]:
            run.model(idx, order=order)
    changes = torch.stack(states[1:]) - states[0]  # (blocks, tokens, C)
    changes = F.normalize(changes - changes.mean(1, keepdim=True), dim=-1)  # a constant tells nothing of a token
    return (torch.einsum("atc,btc->ab", changes, changes) / changes.size(1)).tolist()
