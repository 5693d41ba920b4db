"""A small GPT whose blocks run in any order.

    model = GPT(GPTConfig())
    logits, loss = model(idx, targets, order=[3, 0, 0, 7])

Pre-norm RMSNorm, rotary positions, QK-norm, a ReLU-squared MLP, no biases, tied embeddings and
soft-capped logits. Both output projections start at zero, so every order starts as the identity.

That is the post's model. The record adds three things, each off by default: a pointer that copies
tokens from the context, a short attention window, and a share of the previous position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-6
ROPE_BASE = 10_000
LOGIT_CAP = 30.0


@dataclass
class GPTConfig:
    vocab_size: int = 2048
    block_size: int = 1024
    n_layer: int = 8
    n_head: int = 5
    n_embd: int = 320
    mlp_ratio: int = 4
    shared_mlp: bool = False
    dropout: float = 0.3
    attn_dropout: float = 0.3
    pointer: int = 0
    window: int = 0
    mix_previous: bool = False


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    # A CPU draws random numbers one at a time, so use each byte of a draw. That rounds p to 256ths.
    cut = min(round(256 * p), 255)
    noise = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 7) // 8,)).view(torch.uint8)[: x.numel()]
    keep = (noise.view(x.shape).type_as(x) - (cut - 1)).clamp_(0, 1)  # noise >= cut; bool masks vectorize badly
    return x * keep * (256 / (256 - cut))


def soft_cap(x: Tensor) -> Tensor:
    """LOGIT_CAP * tanh(x / LOGIT_CAP), through the sigmoid, which a CPU computes three times faster."""
    return 2 * LOGIT_CAP * torch.sigmoid(x * (2 / LOGIT_CAP)) - LOGIT_CAP


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + half]) by an angle that grows with the position."""
    cos, sin = rope
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """Causal attention over (B, heads, T, head size), dropping a share p of the weights."""
    if q.device.type == "cuda":
        return F.scaled_dot_product_attention(q.type_as(v), k.type_as(v), v, dropout_p=p, is_causal=True)
    lean = v.dtype == torch.bfloat16 and torch.compiler.is_compiling()  # then plain matmuls beat the fused kernel
    if p == 0 and not lean:
        with torch.autocast("cpu", enabled=False):  # the fused CPU kernel's backward is slow in bf16
            return F.scaled_dot_product_attention(q, k, v.type_as(q), is_causal=True)
    # Only CUDA fuses dropout. Taking the queries in bands at least skips most of the masked half.
    bands, end = [], 0
    for queries in (q / math.sqrt(q.size(-1))).split(256, dim=2):
        start, end = end, end + queries.size(2)
        scores, values = queries @ k[:, :, :end].mT, v[:, :, :end]
        seen = torch.ones(end - start, end, device=q.device).tril(start)
        if lean:  # softmax in one pass: QK-norm bounds the scores, so exp() cannot overflow
            weights = scores.float().exp() * seen
            bands.append(dropout(weights, p) @ values / weights.sum(dim=-1, keepdim=True))
        else:
            bands.append(dropout(scores.masked_fill(seen == 0, -math.inf).softmax(dim=-1), p) @ values)
    return torch.cat(bands, dim=2)


def attend_nearby(q: Tensor, k: Tensor, v: Tensor, p: float, window: int) -> Tensor:
    """The same, over the last `window` positions only. Each band of queries meets its own keys and the band before."""
    T = q.size(2)
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)) for t in (q, k, v))
    k, v = (torch.cat([previous(t, dim=2), t], dim=3) for t in (k, v))  # (B, heads, bands, 2 * window, head size)
    seen = torch.ones(q.size(2), window, 2 * window, device=q.device).tril(window).triu(1)
    seen[0, :, :window] = 0
    weights = (q @ k.mT / math.sqrt(q.size(-1)) + seen.log()).softmax(dim=-1)
    return (dropout(weights, p) @ v).flatten(2, 3)[:, :, :T]


def previous(x: Tensor, dim: int = 1) -> Tensor:
    """x one step later along dim, after zeros."""
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (1, -1))


class MixPrevious(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.linspace(0, 1, width) ** 2)  # each channel's; most start near none

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share * (previous(x) - x)


class Pointer(nn.Module):
    """Each token in the context gets a vote to come again, by how well the state that led to it matches this one."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.qk = nn.Linear(config.n_embd, 2 * config.pointer, bias=False)
        self.qk.weight.data[config.pointer :] = self.qk.weight.data[: config.pointer]  # so like matches like at once

    def forward(self, x: Tensor, last: int) -> Tensor:
        """The votes (B, last, T) of the last positions, on the scale of exp(logit)."""
        q, k = self.qk(x).chunk(2, dim=-1)
        q, at = q[:, -last:], torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        scores = (q @ previous(k).mT).type_as(x) / math.sqrt(q.size(-1))
        distance = at[-last:, None] - at
        fading = (0.3 + 0.2 * q[..., :1]) * (distance.abs() + 8).log()  # a power law; each query picks its power
        return soft_cap(scores - fading).exp() * (distance + 1).clamp(0, 1)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head, self.dropout, self.window = config.n_head, config.attn_dropout, config.window
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        nn.init.normal_(self.qkv.weight, std=0.02 / math.sqrt(2 * config.n_layer))
        nn.init.zeros_(self.proj.weight)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, self.n_head, -1).unbind(2)  # each (B, T, heads, head size)
        q, k = (rotate(F.rms_norm(t.type_as(x), t.shape[-1:], eps=NORM_EPS), rope) for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        p = self.dropout if self.training else 0
        y = attend_nearby(q, k, v, p, self.window) if 0 < self.window < T else attend(q, k, v, p)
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


class Block(nn.Module):
    def __init__(self, config: GPTConfig, mlp: MLP) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.attn = Attention(config)
        self.rescaler: nn.Module = nn.Identity()  # a slot, filled by spectral.py
        self.mlp_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.mlp = mlp
        mix = MixPrevious if config.mix_previous else nn.Identity
        self.attn_mix, self.mlp_mix = mix(config.n_embd), mix(config.n_embd)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        p = self.dropout if self.training else 0
        x = x + dropout(self.attn(self.attn_mix(self.attn_norm(x)), rope), p)
        return x + dropout(self.mlp(self.mlp_mix(self.mlp_norm(self.rescaler(x)))), p)


class GPT(nn.Module):
    rope: Tensor

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        if config.n_embd % (2 * config.n_head):
            raise ValueError(f"n_embd={config.n_embd} must be n_head={config.n_head} times an even head size")
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        nn.init.normal_(self.wte.weight, std=0.02)
        shared = MLP(config) if config.shared_mlp else None
        self.blocks = nn.ModuleList(Block(config, shared or MLP(config)) for _ in range(config.n_layer))
        self.norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.pointer = Pointer(config) if config.pointer else None

        half = config.n_embd // config.n_head // 2
        angles = torch.arange(config.block_size)[:, None, None] * ROPE_BASE ** (-torch.arange(half) / half)
        self.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)  # (2, T, 1, half)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, order: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Logits (B, T, vocab_size) and, given targets, the mean loss. No order means the plain stack."""
        return self.head(self.trunk(self.wte(idx), order), targets, idx)

    def trunk(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Run embeddings (B, T, C) through the blocks that `order` lists."""
        T, n_layer = x.size(1), self.config.n_layer
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit block_size={self.config.block_size}")
        x = dropout(x, self.config.dropout if self.training else 0)
        rope = self.rope[:, :T]
        for i in range(n_layer) if order is None else order:
            if not 0 <= i < n_layer:
                raise ValueError(f"the order names block {i}, but the blocks are 0 to {n_layer - 1}")
            x = self.blocks[i](x, rope)
        return x

    def head(
        self, x: Tensor, targets: Tensor | None = None, idx: Tensor | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Predict from the trunk's states: all of them, or the `last` few. A pointer needs their tokens, idx."""
        h = self.norm(x)
        raw = F.linear(h[..., -last:, :], self.wte.weight).type_as(x)
        logits = soft_cap(raw)
        # The loss is cross-entropy, in the form that compiles to one pass. The cap keeps exp() from overflowing.
        if self.pointer is None:
            if targets is None:
                return logits, None
            nats = logits.exp().sum(-1, keepdim=True).log() - soft_cap(raw.gather(-1, targets[..., None]))
            return logits, nats.mean()

        if idx is None:
            raise ValueError("a model with a pointer copies from its input; pass that as idx")
        odds, votes = logits.exp(), self.pointer(h, raw.size(1))
        logits = odds.scatter_add(-1, idx[:, None].expand_as(votes), votes).log()
        if targets is None:
            return logits, None
        same = 1 - (idx.type_as(x)[:, None] - targets.type_as(x)[..., None]).abs().clamp(max=1)  # == vectorizes badly
        right = soft_cap(raw.gather(-1, targets[..., None]))[..., 0].exp() + (votes * same).sum(-1)
        return logits, ((odds.sum(-1) + votes.sum(-1)).log() - right.log()).mean()
