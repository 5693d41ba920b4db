"""A small GPT whose blocks run in any order.

    model = GPT(GPTConfig())
    logits, loss = model(idx, targets, order=[3, 0, 0, 7])

The post's model comes first: pre-norm RMSNorm, rotary positions, QK-norm, a ReLU-squared MLP, no biases, tied
embeddings and soft-capped logits. Under their own headings follow CPU tricks, the record's additions and the rescaler.
Shapes are B windows of T tokens, at width C.
"""

from __future__ import annotations

import math
import zlib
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
    spelling: bool = False
    bigrams: int = 0


class GPT(nn.Module):
    wte: nn.Embedding | _RichEmbedding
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
        self.pointer = Pointer(config) if config.pointer else None  # the record's, as is this embedding:
        if config.spelling or config.bigrams:
            self.wte = _RichEmbedding(config, self.wte.weight)

        half = config.n_embd // config.n_head // 2
        angles = torch.arange(config.block_size)[:, None, None] * ROPE_BASE ** (-torch.arange(half) / half)
        self.register_buffer("rope", torch.stack([angles.cos(), angles.sin()]), persistent=False)  # (2, T, 1, half)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, order: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Logits and, given targets, the mean loss. Training, scoring and sampling all come through here."""
        x = self.wte(idx)  # (B, T, C)
        x = self.trunk(x, order)
        logits = self.predict(x, idx)  # (B, T, vocab_size)
        loss = None if targets is None else self.loss(logits, targets)
        return logits, loss

    def trunk(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Run embeddings through the blocks that `order` lists. No order means the plain stack."""
        T, n_layer = x.size(1), self.config.n_layer
        if T > self.config.block_size:
            raise ValueError(f"{T} tokens do not fit block_size={self.config.block_size}")
        x = dropout(x, self.config.dropout if self.training else 0)
        for i in range(n_layer) if order is None else order:
            if not 0 <= i < n_layer:
                raise ValueError(f"the order names block {i}, but the blocks are 0 to {n_layer - 1}")
            x = self.blocks[i](x, self.rope[:, :T])
        return x

    def predict(self, x: Tensor, idx: Tensor | None, last: int = 0) -> Tensor:
        """Logits from the trunk's states: for all positions, or for only the `last` few."""
        h = self.norm(x)
        wanted = h[..., -last:, :] if last else h
        logits = soft_cap(F.linear(wanted, self.wte.weight).type_as(x))
        if self.pointer is not None:
            logits = _add_votes(logits, self.pointer(h, wanted.size(1)), idx)
        return logits

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy, spelt out, which compiles to faster code than F.cross_entropy."""
        return (logits.logsumexp(-1, keepdim=True) - logits.gather(-1, targets[..., None])).mean()

    def head(
        self, x: Tensor, targets: Tensor | None = None, idx: Tensor | None = None, last: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """The end of forward, for code that runs the trunk itself."""
        logits = self.predict(x, idx, last)
        return logits, None if targets is None else self.loss(logits, targets)


class Block(nn.Module):
    """Both branches end in a projection that starts at zero, so every order starts as the identity."""

    def __init__(self, config: GPTConfig, mlp: MLP) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.attn = Attention(config)
        self.rescaler: nn.Module = nn.Identity()  # a Rescaler, with --spectral
        self.mlp_norm = nn.RMSNorm(config.n_embd, eps=NORM_EPS)
        self.mlp = mlp
        mix = MixPrevious if config.mix_previous else nn.Identity  # the record's
        self.attn_mix, self.mlp_mix = mix(config.n_embd), mix(config.n_embd)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        p = self.dropout if self.training else 0
        x = x + dropout(self.attn(self.attn_mix(self.attn_norm(x)), rope), p)
        return x + dropout(self.mlp(self.mlp_mix(self.mlp_norm(self.rescaler(x)))), p)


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


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + half]) by an angle that grows with the position."""
    cos, sin = rope
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


# ---- CPU tricks: F.dropout, tanh and F.scaled_dot_product_attention, made faster ----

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
        return _attend_in_bands(q, k, v, p, one_pass=compiled_bf16)
    with torch.autocast("cpu", enabled=False):  # the fused CPU kernel's backward is slow in bf16
        return F.scaled_dot_product_attention(q, k, v.type_as(q), is_causal=True)


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, p: float, one_pass: bool) -> Tensor:
    """The same from plain matmuls. Taking the queries in bands skips most of the masked half."""
    bands, end = [], 0
    for queries in (q / math.sqrt(q.size(-1))).split(_QUERY_BAND, dim=2):
        start, end = end, end + queries.size(2)
        scores, values = queries @ k[:, :, :end].mT, v[:, :, :end]
        seen = torch.ones(end - start, end, device=q.device).tril(start)
        if one_pass:  # a softmax that skips the maximum: QK-norm bounds the scores, so exp() cannot overflow
            weights = scores.float().exp() * seen
            bands.append(dropout(weights, p) @ values / weights.sum(dim=-1, keepdim=True))
        else:
            bands.append(dropout(scores.masked_fill(seen == 0, -math.inf).softmax(dim=-1), p) @ values)
    return torch.cat(bands, dim=2)


# ---- The record's additions, each off by default: pointer, window, mix_previous, spelling and bigrams ----

_FADING_POWER, _FADING_RANGE = 0.3, 0.2  # votes fade as distance ** -power; each query moves the power in this unit
_FADING_START = 8  # added to the distance, so that the nearest tokens do not take all


class Pointer(nn.Module):
    """Each token in the context gets a vote to come again, by how well the state that led to it matches this one."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.qk = nn.Linear(config.n_embd, 2 * config.pointer, bias=False)
        self.qk.weight.data[config.pointer :] = self.qk.weight.data[: config.pointer]  # so like matches like at once

    def forward(self, x: Tensor, last: int) -> Tensor:
        """The votes (B, last, T) of the last positions, on the scale of exp(logit)."""
        q, k = self.qk(x).chunk(2, dim=-1)
        first = x.size(1) - last if last else 0
        q, positions = q[:, first:], torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        scores = (q @ previous(k).mT).type_as(x) / math.sqrt(q.size(-1))
        distance = positions[first:, None] - positions
        fading = (_FADING_POWER + _FADING_RANGE * q[..., :1]) * (distance.abs() + _FADING_START).log()
        causal = (distance + 1).clamp(0, 1)  # distance >= 0
        return soft_cap(scores - fading).exp() * causal


def _add_votes(logits: Tensor, votes: Tensor, idx: Tensor | None) -> Tensor:
    """Add each vote to its token's exp(logit). The soft cap keeps exp() from overflowing."""
    if idx is None:
        raise ValueError("a model with a pointer copies from its input; pass that as idx")
    return logits.exp().scatter_add(-1, idx[:, None].expand_as(votes), votes).log()


def attend_nearby(q: Tensor, k: Tensor, v: Tensor, p: float, window: int) -> Tensor:
    """Attention over the last `window` positions. Each band of queries meets its own keys and the band before."""
    T = q.size(2)
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)) for t in (q, k, v))
    k, v = (torch.cat([previous(t, dim=2), t], dim=3) for t in (k, v))  # (B, heads, bands, 2 * window, head size)
    seen = torch.ones(q.size(2), window, 2 * window, device=q.device).tril(window).triu(1)
    seen[0, :, :window] = 0
    weights = (q @ k.mT / math.sqrt(q.size(-1)) + seen.log()).softmax(dim=-1)
    return (dropout(weights, p) @ v).flatten(2, 3)[:, :, :T]


class MixPrevious(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.linspace(0, 1, width) ** 2)  # each channel's; most start near none

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share * (previous(x) - x)


_SPELLING_ROWS, _SPELLING_PARTS = 4096, 8
_SPELLING_SHARE, _BIGRAM_SHARE = 0.35, 0.3  # these slow the added tables' learning
_HASH_PRIME = 40_507
_BIGRAM_DROPOUTS = 8  # pairs are learnt by heart at once, so each is dropped whole, as by this many dropouts


class _RichEmbedding(nn.Module):
    """A token's own row, plus rows that it shares with tokens spelt like it, plus one for it and the token before."""

    parts: Tensor  # (vocab_size, _SPELLING_PARTS): each token's rows in `letters`

    def __init__(self, config: GPTConfig, rows: Tensor) -> None:
        super().__init__()
        self.dropout = 1 - (1 - config.dropout) ** _BIGRAM_DROPOUTS
        table = nn.Embedding.from_pretrained
        self.own = table(rows.detach(), freeze=False)
        self.letters = table(rows.new_zeros(_SPELLING_ROWS, config.n_embd), freeze=False) if config.spelling else None
        self.pairs = table(rows.new_zeros(config.bigrams, config.n_embd), freeze=False) if config.bigrams else None
        self.register_buffer("parts", torch.zeros(config.vocab_size, _SPELLING_PARTS, dtype=torch.long))

    def spell(self, tokens: list[bytes]) -> None:
        """Hash each token's stem, beginnings, endings, case and length. A checkpoint keeps the result."""
        rows = []
        for token in tokens:
            stem = token.strip().lower()
            kind = bytes([token[:1] == b" ", token.isupper(), token.istitle(), token.isalpha(), token[-1:] == b"\n"])
            parts = [stem, stem[:4], stem[:2], stem[-3:], stem[-2:], stem[-1:], kind, b"%d" % len(token)]
            rows.append([zlib.crc32(part, i) % _SPELLING_ROWS for i, part in enumerate(parts)])
        self.parts.copy_(torch.tensor(rows))

    @property
    def weight(self) -> Tensor:
        """The head is tied to this, so spelling helps it too."""
        if self.letters is None:
            return self.own.weight
        return self.own.weight + _SPELLING_SHARE * F.embedding_bag(self.parts, self.letters.weight, mode="sum")

    def forward(self, idx: Tensor) -> Tensor:
        x = F.embedding(idx, self.weight)
        if self.pairs is not None:
            kept = dropout(torch.ones_like(x[..., :1]), self.dropout if self.training else 0)
            x = x + _BIGRAM_SHARE * kept * self.pairs((previous(idx) * _HASH_PRIME + idx) % self.pairs.num_embeddings)
        return x


def previous(x: Tensor, dim: int = 1) -> Tensor:
    """x one step later along dim, after zeros."""
    later_dims = [0, 0] * (x.ndim - 1 - dim)  # F.pad counts from the last one, and these stay as they are
    return F.pad(x, [*later_dims, 1, -1])


# ---- The post's neuron-switch rescaler, off by default. spectral.py explains it, fits it and draws it ----

MIN_BAND = 1e-6


class Rescaler(nn.Module):
    """Remaps K coordinates, each through its own monotone, piecewise-linear map. No parameters."""

    directions: Tensor  # (K, C), orthonormal
    mean: Tensor  # (C,), of the input
    band: Tensor  # (2, K): the 1st and 99th percentile of each coordinate
    shift: Tensor  # (K, bins + 1): how far each bin edge moves, in bins; 0 at both ends

    def __init__(self, width: int, directions: int, bins: int) -> None:
        super().__init__()
        basis = torch.linalg.qr(torch.randn(width, min(directions, width))).Q.T.contiguous()
        self.register_buffer("directions", basis)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("band", torch.zeros(2, len(basis)))
        self.register_buffer("shift", torch.zeros(len(basis), bins + 1))
        self.bins = bins

    def bin_width(self) -> Tensor:
        return (self.band[1] - self.band[0]).clamp(min=MIN_BAND) / self.bins

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # bf16 is too coarse to tell the bins apart
            position = ((x @ self.directions.T - self.band[0]) / self.bin_width()).clamp(0, self.bins)  # (..., K)
            left = position.detach().nan_to_num().floor().clamp(max=self.bins - 1)
            at = left.long() + torch.arange(len(self.shift), device=x.device) * (self.bins + 1)
            shift = self.shift.flatten()
            return x + (shift[at].lerp(shift[at + 1], position - left) * self.bin_width()) @ self.directions

    def edges(self) -> tuple[Tensor, Tensor]:
        """The bin edges (K, bins + 1), before and after the map."""
        steps = torch.arange(self.bins + 1, device=self.shift.device)
        low, width = self.band[0, :, None], self.bin_width()[:, None]
        return low + steps * width, low + (steps + self.shift) * width

    def observe(self, x: Tensor, rate: float) -> None:
        """Move the mean and the band toward those of the inputs x (N, C). The first sight sets them."""
        ranked = (x @ self.directions.T).sort(dim=0).values
        tail = len(x) // 100
        weight = torch.where(self.band.any(), rate, 1.0).type_as(x)
        self.mean.lerp_(x.mean(0), weight)
        self.band.lerp_(torch.stack([ranked[tail], ranked[-1 - tail]]), weight)

    def crossings(self, block: Block) -> Tensor:
        """(K, neurons): where each neuron switches along each direction, as the MLP sees the coordinate.

        The norm only rescales, so along centre + t * u a neuron's sign is that of w.centre + t * w.u.
        """
        weights = block.mlp.fc.weight * block.mlp_norm.weight
        centre = self(self.mean)
        return (self.directions @ centre)[:, None] - (weights @ centre) / (self.directions @ weights.T)

    def density(self, block: Block, smoothing: float) -> Tensor:
        """(K, bins): switches in each bin, smoothed. Counting between the mapped edges undoes the map."""
        crossings = self.crossings(block).nan_to_num(nan=torch.inf)  # parallel to u: never switches
        bucket = torch.searchsorted(self.edges()[1], crossings)  # 0 and bins + 1 lie outside the band
        counts = crossings.new_zeros(len(bucket), self.bins + 2).scatter_add_(1, bucket, torch.ones_like(crossings))
        bins = torch.arange(self.bins, device=bucket.device).type_as(counts)
        kernel = (-0.5 * ((bins[:, None] - bins) / max(smoothing, 1e-3)) ** 2).softmax(dim=0)
        return counts[:, 1:-1] @ kernel

    def follow(self, density: Tensor, max_slope: float, rate: float) -> None:
        """Move the map toward the density's CDF. Slopes of mean 1 leave the band's ends in place."""
        slopes = density + 1e-6  # no switches at all asks for the identity
        for _ in range(20):  # clamping moves the mean, so alternate until both hold
            slopes = (slopes / slopes.mean(1, keepdim=True)).clamp(1 / max_slope, max_slope)
        slopes = slopes / slopes.mean(1, keepdim=True)
        self.shift.lerp_(F.pad((slopes - 1).cumsum(1)[:, :-1], (1, 1)), rate)
