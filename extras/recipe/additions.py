"""What the record adds to the post's model. docs/record.md says what each is worth."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.recipe.voted import Voted, add_up
from support.kernels import dropout, soft_cap


@dataclass(kw_only=True)
class Keys:
    pointer: int = 0
    window: int = 0
    mix_previous: bool = False
    spelling: bool = False
    bigrams: int = 0
    ngram: float = 0.0


_FADING_POWER, _FADING_RANGE = 0.3, 0.2  # votes fade as distance ** -power; each query moves the power in this unit
_FADING_START = 8  # added to the distance, so that the nearest tokens do not take all


class Pointer(nn.Module):
    """Each token in the context gets a vote to come again, by how well the state that led to it matches this one."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.qk = nn.Linear(config.n_embd, 2 * config.pointer, bias=False)
        self.qk.weight.data[config.pointer :] = self.qk.weight.data[: config.pointer]  # so like matches like at once

    def forward(self, x: Tensor, last: int) -> Tensor:
        """The votes (B, last, T) of the last positions, on the scale of exp(logit)."""
        q, k = self.qk(x).chunk(2, dim=-1)
        first = x.size(1) - last
        q, positions = q[:, first:], torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        scores = (q @ previous(k).mT).type_as(x) / math.sqrt(q.size(-1))
        distance = positions[first:, None] - positions
        fading = (_FADING_POWER + _FADING_RANGE * q[..., :1]) * (distance.abs() + _FADING_START).log()
        causal = (distance + 1).clamp(0, 1)  # distance >= 0
        return soft_cap(scores - fading).exp() * causal

    def add_votes(self, logits: Tensor, x: Tensor, idx: Tensor) -> Tensor:
        """Add each vote to its token's exp(logit). The soft cap keeps exp() from overflowing."""
        votes = self(x, logits.size(1))
        return (Voted.of if self.training else add_up)(logits.exp(), votes, idx[:, None].expand_as(votes))


def attend_nearby(q: Tensor, k: Tensor, v: Tensor, p: float, window: int) -> Tensor:
    """Attention over the last `window` positions. Each band of queries meets its own keys and the band before."""
    T = q.size(2)
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)) for t in (q, k, v))
    k, v = (torch.cat([previous(t, dim=2), t], dim=3) for t in (k, v))  # (B, heads, bands, 2 * window, head size)
    seen = torch.ones(q.size(2), window, 2 * window, device=q.device).tril(window).triu(1)
    seen[0, :, :window] = 0
    weights = (q @ k.mT / math.sqrt(q.size(-1)) + seen.log()).softmax(dim=-1)
    return (dropout(weights, p) @ v).flatten(2, 3)[:, :, :T]


def mix(config: Any) -> nn.Module:
    return MixPrevious(config.n_embd) if config.mix_previous else nn.Identity()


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


class RichEmbedding(nn.Module):
    """A token's own row, plus rows that it shares with tokens spelt like it, plus one for it and the token before."""

    parts: Tensor  # (vocab_size, _SPELLING_PARTS): each token's rows in `letters`

    def __init__(self, config: Any, rows: Tensor) -> None:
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


def disagreement(a: Tensor, b: Tensor) -> Tensor:
    """KL(p, q) + KL(q, p), from two sets of logits. Their normalizers cancel, since p - q sums to 0."""
    return ((a.softmax(-1) - b.softmax(-1)) * (a - b)).sum(-1).mean()


def previous(x: Tensor, dim: int = 1) -> Tensor:
    """x one step later along dim, after zeros."""
    later_dims = [0, 0] * (x.ndim - 1 - dim)  # F.pad counts from the last one, and these stay as they are
    return F.pad(x, [*later_dims, 1, -1])
