"""Bits per byte (bpb), from a sliding window."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import GPT
from programs import Order
from settings import Config
from support import cli, hardware
from support.cli import InputError
from support.tokenizer import Tokenizer

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # at most; larger batches are no faster
SEGMENTS = 64  # of a split, for the bootstrap
POST_CONTEXT = 1024  # the post's context, and also its stride
_POST_DATASETS = ("shakespeare", "shakespeare_gpt4_4096")
_POST_VAL_BYTES = 245_850
_ROWS = ("bpb", "net_bpb")  # of bits_and_net_bits
_LEAK = 1e-3  # the least change in a logit that is not rounding

Span = tuple[int, int, int]  # (start, first, end): the window that begins at token `start` predicts first..end-1


def report_stride(cfg: Config) -> int:
    """The stride of reported figures. It is one per scale, since it moves a score more than methods do."""
    context = min(cfg.eval_context or cfg.block_size, cfg.block_size)
    return max(1, context // (8 if cfg.scale == "full" else 2))


def report_context(cfg: Config, model: Any, order: Order) -> int:
    """The context of reported figures. Only the recipe's pointer may see beyond block_size."""
    if cfg.eval_context > cfg.block_size and not model.can_reuse_states(order):
        print(f"note: this edited model cannot reuse its states, so it sees {cfg.block_size} tokens", file=sys.stderr)
        return cfg.block_size
    return cfg.eval_context or cfg.block_size


def context_too_long(block_size: int) -> InputError:
    return InputError(f"only a pointer that can reuse its states sees beyond {block_size} tokens; lower the context")


def compares_with_post(dataset: str, block_size: int, val_bytes: int) -> bool:
    """Whether a run can be evaluated as the post's were: on its plays, at its context and stride."""
    return dataset in _POST_DATASETS and block_size >= POST_CONTEXT and val_bytes == _POST_VAL_BYTES


def windows(n_tokens: int, block_size: int, stride: int) -> Iterator[Span]:
    """Windows that between them predict every token but the first, once."""
    start, first = 0, 1
    while first < n_tokens:
        end = min(start + block_size + 1, n_tokens)
        yield start, first, end
        start, first = start + stride, end


@torch.no_grad()
def refuse_leak(model: GPT, tokens: np.ndarray, order: Order | None) -> None:
    """Check that changing later tokens leaves earlier logits alone. A model that fails has no honest score."""
    text = torch.from_numpy(tokens[:-1][: model.config.block_size].astype(np.int64)).to(model.wte.weight.device)
    # Each row is changed from a position of its own on: near either end, and at two neighbours in the middle,
    # since a leak within pairs or chunks of positions cannot line up with both.
    T = len(text)
    cuts = text.new_tensor([1, T // 2, T // 2 + 1, T - 1])
    later = torch.arange(T, device=text.device) >= cuts[:, None]
    idx = text.repeat(len(cuts), 1)

    def earlier_logits(idx: Tensor) -> Tensor:
        with hardware.fixed_randomness(text.device):
            return model(idx, order=order)[0][~later]

    # Both passes have the same shapes and so round alike, even in bfloat16 or TF32.
    logits = earlier_logits(idx)
    change = (earlier_logits((idx + later) % model.config.vocab_size) - logits).abs().max()
    # A GPU kernel that adds in a random order changes the logits of the very same tokens too.
    if change > _LEAK and change > 5 * (earlier_logits(idx) - logits).abs().max():
        raise InputError(
            f"the model sees the future: changing later tokens moved earlier logits by up to {change:.3g}, so its "
            "score would mean nothing. Make the edit causal; look for a convolution that is padded on both sides, "
            "attention without a causal mask, or a mean or norm that is taken over positions"
        )


@torch.no_grad()
def token_bits(
    model: GPT, tokens: np.ndarray, order: Order | None, stride: int, context: int = 0, check: bool = True
) -> np.ndarray:
    """Each token's cost in bits. The first has no context and gets 0. A figure that is reported needs `check`."""
    if check:
        refuse_leak(model, tokens, order)
    block_size = model.config.block_size
    context = context or block_size
    spans = list(windows(len(tokens), min(context, block_size), stride))
    shortcut: Any = getattr(model, "predict_reusing_states", None)  # the recipe's model has one
    predictions = shortcut and shortcut(tokens, order, spans, context)
    if not predictions and context > block_size:
        raise context_too_long(block_size)
    nats = []
    for logits, targets in predictions or _predict_in_batches(model, tokens, order, spans):
        nats.append(-logits.log_softmax(-1)[torch.arange(len(targets)), ..., targets].float().cpu())
    return torch.cat([torch.zeros_like(nats[0][:1]), *nats]).numpy() / math.log(2)


def _predict_in_batches(
    model: GPT, tokens: np.ndarray, order: Order | None, spans: list[Span]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits (N, vocab_size) and the N tokens that they predict, for a batch of windows at a time."""
    config, device = model.config, model.wte.weight.device
    T = spans[0][2] - 1  # the first window is as long as any
    # In float32: several copies of the logits, of one position's view of the others, and of the MLP's activations.
    bytes_per_token = 4 * (10 * config.vocab_size + 6 * T + (8 + 3 * config.mlp_ratio) * config.n_embd)
    batch_tokens = min(BATCH_TOKENS[device.type], hardware.activation_budget(device) // bytes_per_token)
    per_batch = max(1, int(batch_tokens) // T)
    for i in cli.progress(range(0, len(spans), per_batch), "evaluating"):
        batch = spans[i : i + per_batch]
        rows = np.zeros((len(batch), T + 1), np.int64)  # padding comes last, so no prediction that counts sees it
        counts = np.zeros((len(batch), T), bool)
        for row, (start, first, end) in enumerate(batch):
            rows[row, : end - start] = tokens[start:end]
            counts[row, first - start - 1 : end - start - 1] = True
        idx, keep = torch.from_numpy(rows).to(device), torch.from_numpy(counts).to(device)
        logits, _ = model(idx[:, :-1], order=order)
        yield logits[keep], idx[:, 1:][keep]


def bits_and_net_bits(model: Any, *args: Any, **options: Any) -> np.ndarray:
    """token_bits as one row. Where an n-gram is mixed in, a second row has the bits of the net alone."""
    if getattr(model, "ngram", None) is None:
        return token_bits(model, *args, **options)[None]
    return token_bits(model.with_net_beside(), *args, **options).T


def mix(members: Sequence[np.ndarray]) -> np.ndarray:
    """Each token's bits under the mean of the members' probabilities."""
    return math.log2(len(members)) - np.logaddexp2.reduce(-np.stack(members), axis=0)


def bpb(bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> float:
    return float(bits.sum(dtype=np.float64) / tokenizer.token_bytes[tokens].sum())


def summary(split: str, rows: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    """The bpb of bits_and_net_bits, and the bits by segment, so that runs can be compared without their weights."""
    ends = tokenizer.token_bytes[tokens].cumsum()
    segments = np.bincount((ends - 1) * SEGMENTS // ends[-1], rows[0]).round(1).tolist()
    found: dict[str, Any] = {name: bpb(bits, tokens, tokenizer) for name, bits in zip(_ROWS, rows, strict=False)}
    found |= {"stretch_bits": segments, "bytes": int(ends[-1])}
    return {f"{split}_{name}": value for name, value in found.items()}


def per_work(bits: np.ndarray, works: list[dict[str, Any]]) -> dict[str, float]:
    parts = np.split(bits, [work["start"] for work in works[1:]])
    return {w["title"]: float(part.sum(dtype=np.float64) / w["bytes"]) for w, part in zip(works, parts, strict=True)}


def sliding(cfg: Config, stride: int, context: int) -> str:
    return f"stride {stride}" if context == cfg.block_size else f"context {context}, stride {stride}"
