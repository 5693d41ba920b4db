"""How a model's score depends on its order, its blocks and what it can copy."""

import itertools
import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import programs
from checkpoint import Run
from programs import Order
from support import cli, scoring
from support.cli import InputError
from support.dataset import spread

ENSEMBLE = 16  # orders, as in the post
SAMPLE = 16_384  # tokens, since they are evaluated dozens of times
LOOPS = (2, 3, 4, 6, 8, 12, 16, 24)  # tried up to half as deep again as max_depth
REARRANGEMENTS = 12
LIKENESS_TOKENS = 2048
KINDS = ("new", "token seen", "pair seen")


def probe(run: Run, text: str | None, split: str) -> dict[str, Any]:
    """How the run scores on a sample of a text or, without one, of a split. docs/formats.md lists the fields."""
    cfg, rng = run.cfg, np.random.default_rng(0)
    tokens = spread(run.tokens(split) if text is None else run.to_evaluate(text), SAMPLE)
    counted = tokens if text is None else tokens[1:]  # as in Run.score
    try:
        ensemble = [] if cfg.program == "stack" else run.ensemble(ENSEMBLE)
    except InputError as error:
        print(f"the ensemble is left out: {error}", file=sys.stderr)
        ensemble = []
    known: dict[tuple[int, ...], np.ndarray] = {}

    def bits(order: Order) -> np.ndarray:
        return known[tuple(order)][0]

    def bpb(bits: np.ndarray) -> float:
        return scoring.bpb(bits, counted, run.tokenizer)

    deeper = [programs.looped(cfg, k) for k in [1, *LOOPS] if k == 1 or k * cfg.n_layer <= 1.5 * cfg.max_depth]
    permuted = [rng.permutation(run.order).tolist() for _ in range(REARRANGEMENTS)]
    left_out = [[i for i in run.order if i != block] for block in range(cfg.n_layer)]
    distinct = dict.fromkeys(map(tuple, [run.order, *deeper, *permuted, *left_out, *ensemble]))
    for order in cli.progress(distinct, "trying other orders"):
        known[order] = scoring.bits_and_net_bits(run.model, tokens, list(order), cfg.block_size)
    members = [bits(order) for order in ensemble]
    kinds = novelty(tokens, cfg.block_size)
    return {
        "tokens": len(tokens),
        "stride": cfg.block_size,
        "own_order": bpb(bits(run.order)),
        "net_alone": bpb(known[tuple(run.order)][-1]),
        "trained_depths": trained_depths(run),
        "by_depth": [[len(order), bpb(bits(order))] for order in deeper],
        "permuted": [bpb(bits(order)) for order in permuted],
        "by_members": [bpb(scoring.mix(members[: n + 1])) for n in range(len(members))],
        "left_out": [bpb(bits(order)) for order in left_out],
        "likeness": likeness(run, tokens),
        "copying": {
            kind: {"share": float(np.mean(kinds == i)), "bpb": bpb(bits(run.order) * (kinds == i))}
            for i, kind in enumerate(KINDS)
        },
    }


def trained_depths(run: Run) -> list[int]:
    """The lengths of the orders that the run trained in: those of its log, and those that its sampler gives."""
    depths = {int(row["depth"]) for row in run.log if "depth" in row} | {len(order) for order in run.draws}
    if run.cfg.program in programs.SAMPLERS and not run.own_sampler:
        depths.update(programs.depths(run.cfg))
    return sorted(depths)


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
def likeness(run: Run, tokens: np.ndarray) -> list[list[float]]:
    """The mean cosine between what two blocks add to the same state: that halfway through the run's order."""
    T = min(run.cfg.block_size, len(tokens))
    rows = max(1, min(LIKENESS_TOKENS, len(tokens)) // T)
    idx = torch.from_numpy(tokens[: rows * T].astype(np.int64)).view(rows, T).to(run.model.wte.weight.device)
    half = run.order[: len(run.order) // 2]
    states: list[Tensor] = []
    normed: list[Tensor] = []  # the inputs of the final norm, which the recipe's model calls twice
    with run.model.norm.register_forward_pre_hook(lambda _, args: normed.append(args[0])):
        for order in [half, *([*half, i] for i in range(run.cfg.n_layer))]:
            run.model(idx, order=order)
            states.append(normed[-1].flatten(0, 1))
    changes = torch.stack(states[1:]) - states[0]  # (blocks, tokens, C)
    changes = F.normalize(changes - changes.mean(1, keepdim=True), dim=-1)  # a constant tells nothing of a token
    return (torch.einsum("atc,btc->ab", changes, changes) / changes.size(1)).tolist()
