"""The GPT of the post "Layer shuffling as regularization": a small transformer whose blocks run in any order.

    logits, loss = GPT(GPTConfig())(idx, targets, order=[3, 0, 0, 7])

Pre-norm RMSNorm, rotary positions, QK-norm, a ReLU-squared MLP, no biases, tied embeddings and soft-capped logits.
Shapes are B windows of T tokens, at width C. Training, evaluation and sampling all call GPT.forward, so an edit
to this file reaches all of them. This file and spectral.py need only torch and NumPy.
The functions dropout, soft_cap and attend, at the end, are the standard operations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from spectral import Rescaler

NORM_EPS = 1e-6
ROPE_BASE = 10_000
LOGIT_CAP = 30.0
SOURCE_AT_IMPORT = Path(__file__).read_bytes()  # so that training from a notebook can notice a later edit


@dataclass
class GPTConfig:
    vocab_size: int = 2048
    block_size: int = 1024  # the context, in tokens
    n_layer: int = 8
    n_head: int = 5
    n_embd: int = 320
    mlp_ratio: int = 4
    shared_mlp: bool = False
    dropout: float = 0.3
    attn_dropout: float = 0.3  # a negative value follows dropout
    # The post's other idea, which has nothing to do with the order: a layer that warps each MLP's input, so that its
    # function is smoother to learn. See spectral.py.
    spectral: bool = False
    spectral_directions: int = 10
    spectral_bins: int = 64
    spectral_smoothing: float = 2.0
    spectral_max_slope: float = 4.0
    spectral_interval: int = 10
    spectral_rate: float = 0.01
    spectral_start: int = 100


class GPT(nn.Module):
    rope: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.order = list(range(config.n_layer))  # if a call names none; loading sets the best on val
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        nn.init.normal_(self.wte.weight, std=0.02)
        shared = MLP(config) if config.shared_mlp else None
        self.blocks = nn.ModuleList(Block(config, shared or MLP(config)) for _ in range(config.n_layer))
        self.norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        if config.spectral:  # last, so that the weights start as they would without it
            for block in self.blocks:
                block.rescaler = Rescaler(config.n_embd, config.spectral_directions, config.spectral_bins)

        # Rotary positions: pair i of a head's channels turns by position / ROPE_BASE^(i / half) radians.
        half = config.n_embd // config.n_head // 2
        angles = torch.arange(config.block_size)[:, None, None] * ROPE_BASE ** (-torch.arange(half) / half)
        self.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)  # (2, T, 1, half)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, order: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and, given targets, the mean loss."""
        idx = torch.atleast_2d(idx)  # a single text is a batch of one
        x = dropout(self.wte(idx), self.config.dropout if self.training else 0)  # (B, T, C)
        x = self.trunk(x, order)
        logits = self.predict(x, idx)  # (B, T, vocab_size)
        loss = None if targets is None else self.loss(logits, torch.atleast_2d(targets))
        return logits, loss

    def trunk(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Run the blocks that `order` lists, with any repeats."""
        T, n_layer = x.size(1), self.config.n_layer
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit block_size={self.config.block_size}")
        for i in self.order if order is None else order:
            if not 0 <= i < n_layer:
                raise ValueError(f"the order names block {i}, but the blocks are 0 to {n_layer - 1}")
            x = self.blocks[i](x, self.rope[:, :T])
        return x

    def predict(self, x: Tensor, idx: Tensor) -> Tensor:
        """Logits from the trunk's states. The tokens `idx` are there for a subclass that copies from them."""
        logits = F.linear(self.norm(x), self.wte.weight)
        return soft_cap(logits.type_as(x))  # back in float32, if the matmul ran in half precision

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy, written out, which compiles to faster code than F.cross_entropy. It skips targets of -1."""
        nats = logits.logsumexp(-1) - logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        counted = targets >= 0
        return (nats * counted).sum() / counted.sum().clamp(min=1)

    def as_tensor(self, tokens: ArrayLike) -> Tensor:
        """Tokens from a list or a NumPy array, as forward() takes them."""
        return torch.tensor(np.asarray(tokens, np.int64), device=next(self.parameters()).device)


class Block(nn.Module):
    """Both branches end in a projection that starts at zero, so every order starts as the identity."""

    def __init__(self, config: GPTConfig, mlp: "MLP") -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.attn = Attention(config)
        self.rescaler: nn.Module = nn.Identity()  # with --spectral, the post's neuron-switch rescaler
        self.mlp_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.mlp = mlp

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        p = self.dropout if self.training else 0
        x = x + dropout(self.attn(self.attn_norm(x), rope), p)
        return x + dropout(self.mlp(self.mlp_norm(self.rescaler(x))), p)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout if config.attn_dropout < 0 else config.attn_dropout
        self.attend = attend  # an attribute, so that a subclass of GPT can replace it
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        nn.init.normal_(self.qkv.weight, std=0.02 / math.sqrt(2 * config.n_layer))
        nn.init.zeros_(self.proj.weight)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, self.n_head, -1).unbind(2)  # each (B, T, heads, head size)
        q, k = (F.rms_norm(t.type_as(x), t.shape[-1:], eps=NORM_EPS) for t in (q, k))  # QK-norm
        q, k = rotate(q, rope), rotate(k, rope)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # each (B, heads, T, head size)
        y = self.attend(q, k, v, self.dropout if self.training else 0)
        return self.proj(y.transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.n_embd, config.mlp_ratio * config.n_embd, bias=False)
        self.proj = nn.Linear(config.mlp_ratio * config.n_embd, config.n_embd, bias=False)
        nn.init.normal_(self.fc.weight, std=0.02 / math.sqrt(2 * config.n_layer))
        nn.init.zeros_(self.proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu(self.fc(x))
        return self.proj(h * h)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + half]) by an angle that grows with the position."""
    cos, sin = rope
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


# ---- F.dropout, tanh and F.scaled_dot_product_attention, made faster on a CPU ----

_BYTE_VALUES = 256
_QUERY_BAND = 256  # tokens


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    # A CPU draws random numbers one at a time, so use all 8 bytes of a draw. That rounds p to 256ths.
    draws = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 7) // 8,))
    noise = draws.view(torch.uint8)[: x.numel()].view(x.shape).type_as(x)
    cut = min(round(_BYTE_VALUES * p), _BYTE_VALUES - 1)
    keep = (noise - (cut - 1)).clamp_(0, 1)  # noise >= cut; bool masks vectorize badly
    return x * keep * (_BYTE_VALUES / (_BYTE_VALUES - cut))


def soft_cap(x: Tensor) -> Tensor:
    """LOGIT_CAP * tanh(x / LOGIT_CAP), through the sigmoid, which a CPU computes three times faster."""
    return 2 * LOGIT_CAP * torch.sigmoid(x * (2 / LOGIT_CAP)) - LOGIT_CAP


def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """Causal attention over (B, heads, T, head size), dropping a share p of the weights."""
    if q.device.type == "cuda":
        return F.scaled_dot_product_attention(q.type_as(v), k.type_as(v), v, dropout_p=p, is_causal=True)
    compiled_bf16 = v.dtype == torch.bfloat16 and torch.compiler.is_compiling()
    if p > 0 or compiled_bf16:  # only CUDA fuses dropout, and compiled bf16 matmuls beat the fused kernel
        return _attend_in_bands(q, k, v, p)
    with torch.autocast("cpu", enabled=False):  # the fused CPU kernel's backward is slow in bf16
        return F.scaled_dot_product_attention(q, k, v.type_as(q), is_causal=True)


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """The same from plain matmuls. Taking the queries in bands skips most of the masked half."""
    bands, end = [], 0
    for queries in (q / math.sqrt(q.size(-1))).split(_QUERY_BAND, dim=2):
        start, end = end, end + queries.size(2)
        scores = queries @ k[:, :, :end].mT
        mask = torch.ones(end - start, end, device=q.device).tril(start).log()  # 0 for the past, -inf for the future
        bands.append(dropout((scores + mask).softmax(dim=-1), p) @ v[:, :, :end])
    return torch.cat(bands, dim=2)
