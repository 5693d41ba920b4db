"""Bits per byte, from a sliding window."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extras.recipe import reuse
from programs import Order
from settings import Config
from support.cli import InputError
from support.tokenizer import Tokenizer

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
STRETCHES = 64
_FEW_WINDOWS = 32  # too few to repay the check that states can be reused
POST_CONTEXT = 1024  # and its stride
_POST_DATASETS = ("shakespeare", "shakespeare_gpt4_4096")
_POST_VAL_BYTES = 245_850


def report_stride(cfg: Config) -> int:
    """The stride of reported figures. It is one per scale, since it moves a score more than methods do."""
    return max(1, min(cfg.eval_context or cfg.block_size, cfg.block_size) // (8 if cfg.scale == "full" else 2))


def report_context(cfg: Config, model: Any, order: Order) -> int:
    if cfg.eval_context > cfg.block_size and not reuse.holds(model, order):
        print(f"note: this edited model cannot reuse its states, so it sees {cfg.block_size} tokens", file=sys.stderr)
        return cfg.block_size
    return cfg.eval_context or cfg.block_size


def compares_with_post(dataset: str, block_size: int, val_bytes: int) -> bool:
    """Whether a run can be scored as the post's were: on its plays, at its context and stride."""
    return dataset in _POST_DATASETS and block_size >= POST_CONTEXT and val_bytes == _POST_VAL_BYTES


def windows(n_tokens: int, block_size: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, first, end): the window that begins at token `start` scores tokens first..end-1."""
    start, first = 0, 1
    while first < n_tokens:
        end = min(start + block_size + 1, n_tokens)
        yield start, first, end
        start, first = start + stride, end


def spans(model: Any, order: Order | None, n_tokens: int, stride: int, context: int) -> list[tuple[int, int, int]]:
    """The windows for any context. Beyond block_size, each reaches further back, for the pointer alone."""
    block_size = model.config.block_size
    if context <= block_size:
        return list(windows(n_tokens, context or block_size, stride))
    if model.pointer is None or not reuse.holds(model, order):
        raise InputError(f"only a pointer that can reuse its states sees beyond {block_size} tokens; lower the context")
    return [(max(0, end - 1 - context), first, end) for _, first, end in windows(n_tokens, block_size, stride)]


def overlap_is_free(model: Any, stride: int, context: int) -> bool:
    """Under a window, a CPU gains more by skipping the tokens that it has scored than by batching."""
    return 0 < model.config.window < stride < context and model.wte.weight.device.type == "cpu"


@torch.no_grad()
def token_bits(model: Any, tokens: np.ndarray, order: Order | None, stride: int, context: int = 0) -> np.ndarray:
    """Each token's cost in bits, in float32. The first has no context and is not scored: it gets 0."""
    device, T = model.wte.weight.device, min(context or model.config.block_size, len(tokens) - 1)
    all_spans = spans(model, order, len(tokens), stride, context)
    bits = np.zeros(len(tokens), np.float32)
    beyond = context > model.config.block_size
    if beyond or (len(all_spans) > _FEW_WINDOWS and overlap_is_free(model, stride, T) and reuse.holds(model, order)):
        last_logits = reuse.reader(model, order, forget=not beyond)  # each state is computed once, and kept
        text = torch.from_numpy(tokens.astype(np.int64)).to(device)
        for start, first, end in all_spans:
            bits[first:end] = _bits(last_logits(text[None, start : end - 1], end - first), text[first:end])
        return bits
    per_batch = max(1, BATCH_TOKENS[device.type] // max(1, T))
    for i in range(0, len(all_spans), per_batch):
        batch = all_spans[i : i + per_batch]
        rows = np.zeros((len(batch), T + 1), np.int64)  # padding comes last, so no scored token sees it
        scored = np.zeros((len(batch), T), bool)
        for row, (start, first, end) in enumerate(batch):
            rows[row, : end - start] = tokens[start:end]
            scored[row, first - start - 1 : end - start - 1] = True
        idx, keep = torch.from_numpy(rows).to(device), torch.from_numpy(scored).to(device)
        logits, _ = model(idx[:, :-1], order=order)
        bits[batch[0][1] : batch[-1][2]] = _bits(logits[keep], idx[:, 1:][keep])
    return bits


def _bits(logits: Tensor, targets: Tensor) -> np.ndarray:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu().numpy() / math.log(2)


def mix(members: Sequence[np.ndarray]) -> np.ndarray:
    """Each token's bits under the mean of the members' probabilities."""
    return math.log2(len(members)) - np.logaddexp2.reduce(-np.stack(members), axis=0)


def bpb(bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> float:
    return float(bits.sum(dtype=np.float64) / tokenizer.token_bytes[tokens].sum())


def summary(split: str, bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    """The bpb, and the bits by equal stretches of bytes, so that runs can be compared without their weights."""
    ends = tokenizer.token_bytes[tokens].cumsum()
    stretches = np.bincount((ends - 1) * STRETCHES // ends[-1], bits).round(1).tolist()
    found = {"bpb": bpb(bits, tokens, tokenizer), "stretch_bits": stretches, "bytes": int(ends[-1])}
    return {f"{split}_{name}": value for name, value in found.items()}


def per_work(bits: np.ndarray, works: list[dict[str, Any]]) -> dict[str, float]:
    parts = np.split(bits, [work["start"] for work in works[1:]])
    return {w["title"]: float(part.sum(dtype=np.float64) / w["bytes"]) for w, part in zip(works, parts, strict=True)}


def sliding(cfg: Config, stride: int, context: int) -> str:
    return f"stride {stride}" if context == cfg.block_size else f"context {context}, stride {stride}"
