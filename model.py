"""A small GPT whose blocks run in any order.

    model = GPT(GPTConfig())
    logits, loss = model(idx, targets, order=[3, 0, 0, 7])

Pre-norm RMSNorm, rotary positions, QK-norm, a ReLU-squared MLP, no biases, tied embeddings and
soft-capped logits. Both output projections start at zero, so every order starts as the identity.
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
    pointer_rope: bool = False
    pointer_recency: bool = False
    window: int = 0
    mix_previous: bool = False
    norm_embeddings: bool = False
    value_residual: bool = False
    attn_gate: bool = False
    skips: bool = False
    swiglu: bool = False
    mask_inputs: float = 0.0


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


def attend(q: Tensor, k: Tensor, v: Tensor, p: float, window: int = 0) -> Tensor:
    """Causal attention over (B, heads, T, head size), dropping a share p of the weights."""
    if 0 < window < (T := q.size(2)):
        shape = q.shape[:2]
        q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)).flatten(0, 1) for t in (q, k, v))
        k, v = (torch.cat([F.pad(t[:, :-1], (0, 0, 0, 0, 1, 0)), t], dim=2) for t in (k, v))
        seen = torch.ones(q.size(1), window, 2 * window, device=q.device).tril(window).triu(1)
        seen[0, :, :window] = 0
        weights = (q @ k.mT / math.sqrt(q.size(-1))).float().exp() * seen
        y = dropout(weights, p) @ v / weights.sum(dim=-1, keepdim=True)
        return y.flatten(1, 2)[:, :T].unflatten(0, shape)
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


def previous(x: Tensor) -> Tensor:
    return F.pad(x[:, :-1], (0, 0, 1, 0))


class MixPrevious(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.linspace(0, 1, width) ** 2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share * (previous(x) - x)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head, self.dropout, self.window = config.n_head, config.attn_dropout, config.window
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        nn.init.normal_(self.qkv.weight, std=0.02 / math.sqrt(2 * config.n_layer))
        nn.init.zeros_(self.proj.weight)
        self.gate = nn.Parameter(torch.zeros(config.n_head, config.n_embd)) if config.attn_gate else None
        self.value_share = nn.Parameter(torch.full((config.n_embd,), 0.5)) if config.value_residual else None

    def forward(self, x: Tensor, rope: Tensor, first: Tensor | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, self.n_head, -1).unbind(2)  # each (B, T, heads, head size)
        q, k = (rotate(F.rms_norm(t.type_as(x), t.shape[-1:], eps=NORM_EPS), rope) for t in (q, k))
        if first is not None and self.value_share is not None:
            v = v + (self.value_share * first).view_as(v).type_as(v)
        p = self.dropout if self.training else 0
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), p, self.window)
        if self.gate is not None:
            y = y * 2 * F.linear(x, self.gate).sigmoid().mT[..., None]
        return self.proj(y.transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.swiglu, width = config.swiglu, config.mlp_ratio * config.n_embd
        width = 32 * round(width / 48) if self.swiglu else width
        self.fc = nn.Linear(config.n_embd, width * (1 + self.swiglu), bias=False)
        self.proj = nn.Linear(width, config.n_embd, bias=False)
        nn.init.normal_(self.fc.weight, std=0.02 / math.sqrt(2 * config.n_layer))
        nn.init.zeros_(self.proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.swiglu:
            gate, value = self.fc(x).chunk(2, dim=-1)
            return self.proj(F.silu(gate) * value)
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

    def forward(self, x: Tensor, rope: Tensor, first: Tensor | None = None) -> Tensor:
        p = self.dropout if self.training else 0
        x = x + dropout(self.attn(self.attn_mix(self.attn_norm(x)), rope, first), p)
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
        self.skip_shares = nn.Parameter(torch.zeros(config.n_layer)) if config.skips else None
        self.pointer = nn.Linear(config.n_embd, 2 * config.pointer, bias=False) if config.pointer else None
        if self.pointer is not None:  # queries and keys start alike, so that similar states match from the first step
            self.pointer.weight.data[config.pointer :] = self.pointer.weight.data[: config.pointer]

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
        if self.config.norm_embeddings:
            x = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)
        if self.training and self.config.mask_inputs:
            x = x * (torch.rand_like(x[..., :1]) >= self.config.mask_inputs)
        x = dropout(x, self.config.dropout if self.training else 0)
        first = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS) if self.config.value_residual else None
        rope, inputs = self.rope[:, :T], {}
        for i in range(n_layer) if order is None else order:
            if not 0 <= i < n_layer:
                raise ValueError(f"the order names block {i}, but the blocks are 0 to {n_layer - 1}")
            inputs[i] = x
            if self.skip_shares is not None and i >= n_layer / 2 and n_layer - 1 - i in inputs:
                x = x + self.skip_shares[i] * inputs[n_layer - 1 - i]
            x = self.blocks[i](x, rope, first)
        return x

    def head(self, x: Tensor, targets: Tensor | None = None, idx: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        h = self.norm(x)
        raw = F.linear(h, self.wte.weight).type_as(x)
        logits = soft_cap(raw)
        if self.pointer is not None and idx is not None:
            # Each token so far gets a vote, by how well the state before it matches the present one.
            q, k = self.pointer(h).chunk(2, dim=-1)
            if self.config.pointer_rope:
                q, k = (rotate(t, self.rope[:, : x.size(1), 0]) for t in (q, k))
            scores = (q @ previous(k).mT).type_as(x) / math.sqrt(q.size(-1))
            if self.config.pointer_recency:
                at = torch.arange(x.size(1), device=x.device, dtype=x.dtype)
                scores = scores - (0.3 + 0.2 * q[..., :1]) * ((at[:, None] - at).abs() + 8).log()
            votes = soft_cap(scores).exp() * torch.ones_like(scores[0]).tril()
            if targets is None:
                return logits.exp().scatter_add(-1, idx[:, None].expand_as(votes), votes).log(), None
            same = (idx.type_as(x)[:, None] - targets.type_as(x)[..., None]).abs().clamp(max=1)
            right = soft_cap(raw.gather(-1, targets[..., None]))[..., 0].exp() + (votes * (1 - same)).sum(-1)
            return logits, ((logits.exp().sum(-1) + votes.sum(-1)).log() - right.log()).mean()
        if targets is None:
            return logits, None
        # Cross-entropy, in the form that compiles to one pass. The cap keeps exp() from overflowing.
        nats = logits.exp().sum(-1, keepdim=True).log() - soft_cap(raw.gather(-1, targets[..., None]))
        return logits, nats.mean()
