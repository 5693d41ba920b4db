"""An interpolated Kneser-Ney n-gram of the training text, which the option `ngram` mixes into a model's predictions."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from checkpoint import Stored
from dataset import spread
from extras.corpus import lineage
from system import warn

_MOST_TOKENS = 2**21  # that are counted of each text, from across it
_LEAST_DISCOUNT = 0.1  # so that no token is ruled out
_SHARPENING = 1 / 6  # of the share: the mean of two distributions is flatter than the text
_BITS = 16  # of a token. An n-gram is one uint64 that ends in its last token, so n is at most 4.
_NO_CONTEXT = 2**62  # above any real one


def count(config: Any, texts: list[Stored], roots: list[Path], name: Path) -> "Ngram | None":
    """The n-gram of the texts that a model trained on. If one of them cannot be found, this says so and gives none."""
    counted = []
    for text in texts:
        if text.get("counted"):
            counted.append(lineage.arrays(text, roots).get("tokens"))
            if counted[-1] is None:
                warn(
                    f"note: {name} is used with its net alone. Its n-gram is counted from the training text, which a "
                    f"checkpoint does not hold. To get the n-gram back, {lineage.how_to_restore(text, name)}"
                )
                return None
    return Ngram(config.vocab_size, config.ngram, counted)


def _pack(tokens: np.ndarray, n: int) -> np.ndarray:
    """The n tokens that end at each place, with zeros before the first."""
    padded = np.pad(tokens.astype(np.uint64), (n - 1, 0))
    return sliding_window_view(padded, n) @ 2 ** (_BITS * np.arange(n, dtype=np.uint64)[::-1])


def _passages(tokens: np.ndarray) -> np.ndarray:
    """A hash of the 32 tokens that end at each place. So long a match between two texts is not chance."""
    hashes = _pack(tokens, 4)
    for length in 4, 8, 16:  # each round doubles it
        hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.roll(hashes, length)
    return hashes


class Level(nn.Module):
    """The n-grams of one length, sorted, so that the tokens which followed one context stand together."""

    contexts: Tensor  # this and the next three have an entry for each context, and a last one for any other
    sizes: Tensor  # how many different tokens followed it
    ends: Tensor  # where those end in `followers`
    backoff: Tensor  # the probability that it leaves to shorter contexts
    followers: Tensor
    probs: Tensor

    def __init__(self, grams: np.ndarray, counts: np.ndarray) -> None:
        super().__init__()
        # Chen and Goodman's three discounts: for n-grams that were seen once, twice, and more often.
        times, seen = np.arange(1, 4), 1 + np.bincount(counts, minlength=5)[1:5]
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        kept = counts - discounts.clip(_LEAST_DISCOUNT)[counts.clip(max=3) - 1]
        contexts, owner, sizes = np.unique(grams >> _BITS, return_inverse=True, return_counts=True)
        probs = kept / np.bincount(owner, counts)[owner]
        tables = {
            "contexts": np.append(contexts.astype(np.int64), _NO_CONTEXT),
            "sizes": np.append(sizes, 0),
            "ends": np.append(sizes.cumsum(), 0),
            "backoff": np.append(1 - np.bincount(owner, probs), 1).astype(np.float32),
            "followers": (grams % 2**_BITS).astype(np.int64),
            "probs": probs.astype(np.float32),
        }
        for name, table in tables.items():  # they move to the model's device, and stay out of its checkpoint
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def shares(self, contexts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(row, token, probability) for all that followed each context. This takes that much from its weight."""
        at = torch.searchsorted(self.contexts, contexts)
        at = at.where(self.contexts[at] == contexts, -1)
        sizes = self.sizes[at]
        rows = torch.repeat_interleave(sizes)
        entries = torch.arange(len(rows), device=rows.device) + (self.ends[at] - sizes.cumsum(0))[rows]
        probs = weights[rows] * self.probs[entries]
        weights *= self.backoff[at]
        return rows, self.followers[entries], probs


class Ngram(nn.Module):
    unigram: Tensor

    def __init__(self, vocab_size: int, share: float, texts: list[Any], n: int = 4) -> None:
        super().__init__()
        self.share = share
        self.tokens, *earlier = (spread(text, _MOST_TOKENS) for text in reversed(texts))
        for text in earlier:  # a text that has grown holds its earlier self, and those passages should count once
            self.tokens = np.concatenate([text[~np.isin(_passages(text), _passages(self.tokens))], self.tokens])
        grams, levels = _pack(self.tokens, n)[n - 1 :], []
        for length in range(n, 0, -1):  # a shorter n-gram counts once for each token that it has been seen to follow
            grams, counts = np.unique(grams % 2 ** (_BITS * length) if length < n else grams, return_counts=True)
            levels.append(Level(grams, counts))
        self.levels: Any = nn.ModuleList(levels[:-1])  # from the longest context to the shortest
        _, tokens, probs = levels[-1].shares(torch.zeros(1, dtype=torch.long), rest := torch.ones(1))
        self.register_buffer("unigram", torch.bincount(tokens, probs, vocab_size) + rest / vocab_size, persistent=False)

    def probs(self, idx: Tensor, last: int) -> Tensor:
        """The next token's distribution (B, last, vocab_size) at each of the last positions."""
        # The contexts of 1, 2 and 3 tokens that end at each position. They are negative where the text is too short.
        contexts, parts = [idx], []
        while len(contexts) < len(self.levels):
            contexts.append(F.pad(contexts[-1], (1, -1), value=-1) * 2**_BITS + idx)
        weights = self.unigram.new_ones(len(idx) * last)
        for level, context in zip(self.levels, reversed(contexts), strict=True):
            parts.append(level.shares(context[:, -last:].flatten().contiguous(), weights))
        probs = weights[:, None] * self.unigram
        for rows, tokens, shares in parts:
            probs[rows, tokens] += shares
        return probs.view(len(idx), last, -1)

    def forward(self, logits: Tensor, idx: Tensor) -> Tensor:
        """The logits of the mixture: a mean of square roots, which favours the tokens that both expect."""
        net_roots = (logits.log_softmax(-1) / 2).exp()
        ngram_roots = self.probs(idx, logits.size(1)).sqrt_().type_as(logits)
        return 2 * (1 + _SHARPENING * self.share) * net_roots.lerp(ngram_roots, self.share).log()
