"""The layers that the recipe adds to the post's model. docs/recipe.md says what each is worth."""

import math
import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import attend, dropout, soft_cap

_FADING_POWER, _FADING_RANGE = 0.3, 0.2  # votes fade as distance ** -power; each query moves the power in this unit
_FADING_START = 8  # added to the distance, so that the nearest tokens do not take all
_MATCH_BONUS, _MATCH_RANGE = 1.0, 0.5  # nats for each token that matches; each query moves the bonus in this unit


class Pointer(nn.Module):
    """Each token in the context gets a vote to come again, by how well the state that led to it matches this one."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.match = config.pointer_match
        self.qk = nn.Linear(config.n_embd, 2 * config.pointer, bias=False)
        self.qk.weight.data[config.pointer :] = self.qk.weight.data[: config.pointer]  # so like matches like at once

    def forward(self, x: Tensor, idx: Tensor, last: int) -> Tensor:
        """The votes (B, last, T) of the last positions, on the scale of exp(logit)."""
        q, k = self.qk(x).chunk(2, dim=-1)
        first = x.size(1) - last
        q, positions = q[:, first:], torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        scores = (q @ previous(k).mT).type_as(x) / math.sqrt(q.size(-1))
        distance = positions[first:, None] - positions
        fading = (_FADING_POWER + _FADING_RANGE * q[..., :1]) * (distance.abs() + _FADING_START).log()
        # A vote is larger if the last 1, 2, ... tokens before it are exactly those that led here.
        tokens, matching = (idx + 1).type_as(x), x.new_ones(())  # from 1, since previous() pads with zeros
        for change in q[..., 1 : 1 + self.match].unbind(-1):
            here, tokens = tokens[:, first:, None], previous(tokens)
            matching = matching * (here == tokens[:, None])
            scores = scores + (_MATCH_BONUS + _MATCH_RANGE * change[..., None]) * matching
        causal = (distance + 1).clamp(0, 1)  # distance >= 0
        return soft_cap(scores - fading).exp() * causal

    def add_votes(self, logits: Tensor, x: Tensor, idx: Tensor, silenced: list[int]) -> Tensor:
        """Add each vote to its token's exp(logit). The soft cap keeps exp() from overflowing."""
        votes = self(x, idx, logits.size(1))
        for token in set(silenced):
            votes = votes * (idx[:, None] != token)
        return logits.exp().scatter_add(-1, idx[:, None].expand_as(votes), votes).log()


def attend_nearby(q: Tensor, k: Tensor, v: Tensor, p: float, window: int) -> Tensor:
    """Attention over the last `window` positions. Each band of queries meets its own keys and the band before."""
    T = q.size(2)
    if T <= window:
        return attend(q, k, v, p)
    q, k, v = (F.pad(t, (0, 0, 0, -T % window)).unflatten(2, (-1, window)) for t in (q, k, v))
    k, v = (torch.cat([previous(t, dim=2), t], dim=3) for t in (k, v))  # (B, heads, bands, 2 * window, head size)
    seen = torch.ones(q.size(2), window, 2 * window, device=q.device).tril(window).triu(1)
    seen[0, :, :window] = 0
    weights = (q @ k.mT / math.sqrt(q.size(-1)) + seen.log()).softmax(dim=-1)
    return (dropout(weights, p) @ v).flatten(2, 3)[:, :, :T]


class MixPrevious(nn.Module):
    """Blends each position with the one before it, in a learned proportion for each channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.linspace(0, 1, width) ** 2)  # each channel's; most start near none

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share * (previous(x) - x)

    def before(self, branch: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """This layer as a forward pre-hook."""
        return self(args[0]), *args[1:]

    def after(self, norm: nn.Module, args: object, normed: Tensor) -> Tensor:
        """This layer as a forward hook."""
        return self(normed)


_SPELLING_ROWS = 4096
_SPELLING_SHARE, _BIGRAM_SHARE = 0.35, 0.3  # these slow the added tables' learning
_HASH_PRIME = 40_507
_BIGRAM_DROPOUTS = 8  # pairs are memorized at once, so each is dropped whole, as by this many dropouts


class RichEmbedding(nn.Module):
    """A token's own row, plus rows that it shares with tokens spelled like it, plus one for it and the token before."""

    parts: Tensor  # (vocab_size, 8): each token's rows in `letters`

    def __init__(self, config: Any, rows: Tensor, spellings: list[bytes]) -> None:
        super().__init__()
        self.dropout = 1 - (1 - config.dropout) ** _BIGRAM_DROPOUTS
        table = nn.Embedding.from_pretrained
        self.own = table(rows.detach(), freeze=False)
        self.letters = table(rows.new_zeros(_SPELLING_ROWS, config.n_embd), freeze=False) if config.spelling else None
        self.pairs = table(rows.new_zeros(config.bigrams, config.n_embd), freeze=False) if config.bigrams else None
        self.register_buffer("parts", torch.tensor([_spelling_rows(token) for token in spellings]))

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
            pair_rows = (previous(idx) * _HASH_PRIME + idx) % self.pairs.num_embeddings
            x = x + _BIGRAM_SHARE * kept * self.pairs(pair_rows)
        return x


def _spelling_rows(token: bytes) -> list[int]:
    """Hashes of a token's stem, beginnings, endings, case and length. A checkpoint keeps the result."""
    stem = token.strip().lower()
    kind = bytes([token[:1] == b" ", token.isupper(), token.istitle(), token.isalpha(), token[-1:] == b"\n"])
    parts = [stem, stem[:4], stem[:2], stem[-3:], stem[-2:], stem[-1:], kind, b"%d" % len(token)]
    return [zlib.crc32(part, i) % _SPELLING_ROWS for i, part in enumerate(parts)]


def previous(x: Tensor, dim: int = 1) -> Tensor:
    """x one step later along dim, after zeros."""
    later_dims = [0, 0] * (x.ndim - 1 - dim)  # F.pad counts from the last one, and these stay as they are
    return F.pad(x, [*later_dims, 1, -1])
