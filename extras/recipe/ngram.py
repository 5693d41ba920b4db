"""An interpolated Kneser-Ney n-gram of the training text, which the key `ngram` mixes into scores and samples."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from support.dataset import spread

_MOST_TOKENS = 2**21  # that are counted, from across the text; a checkpoint holds them, for --adapt too
_LEAST_DISCOUNT = 0.1  # so that no token is ruled out
_SHARPENING = 1 / 6  # of the share: the mean of two distributions is flatter than the text
_BITS = 16  # of a token. An n-gram is one uint64 that ends in its last token, so n is at most 4.


def _pack(tokens: np.ndarray, n: int) -> np.ndarray:
    """The n tokens that end at each place, with zeros before the first."""
    padded = np.pad(tokens.astype(np.uint64), [(0, 0)] * (tokens.ndim - 1) + [(n - 1, 0)])
    return sliding_window_view(padded, n, axis=-1) @ 2 ** (_BITS * np.arange(n, dtype=np.uint64)[::-1])


class Level:
    """The distinct n-grams of one length, sorted, so that those of one context stand together."""

    def __init__(self, grams: np.ndarray) -> None:
        self.grams, counts = np.unique(grams, return_counts=True)
        self.contexts, self.before = self.grams >> _BITS, np.append(0, counts.cumsum())
        # Chen and Goodman's three discounts: for n-grams that were seen once, twice, and more often.
        times, seen = np.arange(1, 4), 1 + np.bincount(counts, minlength=5)[1:5]
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        self.kept = counts - discounts.clip(_LEAST_DISCOUNT)[counts.clip(max=3) - 1]

    def shares(self, contexts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(row, token, probability) for all that followed each context. This takes that much from its weight."""
        start, end = (self.contexts.searchsorted(contexts, side) for side in ("left", "right"))
        rows = np.repeat(np.arange(len(contexts)), end - start)
        at = np.arange(len(rows)) + (end - (end - start).cumsum())[rows]
        each = weights / np.maximum(1, self.before[end] - self.before[start])
        probs = each[rows] * self.kept[at]
        weights -= np.bincount(rows, probs, len(weights))
        return rows, (self.grams[at] % 2**_BITS).astype(np.int64), probs


class Ngram(nn.Module):
    def __init__(self, vocab_size: int, share: float, n: int = 4) -> None:
        super().__init__()
        self.vocab_size, self.share, self.n = vocab_size, share, n
        self.set_extra_state(torch.zeros(0, dtype=torch.int16))

    def count(self, tokens: np.ndarray) -> None:
        self.set_extra_state(torch.from_numpy(spread(tokens, _MOST_TOKENS).astype(np.int16)))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.tokens.view(np.int16))

    def set_extra_state(self, state: Tensor) -> None:
        """A shorter n-gram counts once for each token that it has been seen to follow."""
        self.tokens = state.cpu().numpy().view(np.uint16)
        self.levels = [Level(_pack(self.tokens, self.n)[self.n - 1 :] if len(state) else np.zeros(0, np.uint64))]
        for n in range(self.n - 1, 0, -1):
            self.levels.insert(0, Level(self.levels[0].grams % 2 ** (_BITS * n)))
        _, tokens, probs = self.levels[0].shares(np.zeros(1, np.uint64), rest := np.ones(1))
        self.unigram = torch.from_numpy(np.bincount(tokens, probs, self.vocab_size) + rest / self.vocab_size)

    def probs(self, idx: Tensor, last: int) -> Tensor:
        """The next token's distribution (B, last, vocab_size) at each of the last positions."""
        tokens = idx.cpu().numpy()
        behind = np.tile(np.arange(1, idx.size(1) + 1)[-last:], len(idx))
        weights, parts = np.ones(len(behind)), []
        for n in range(self.n - 1, 0, -1):  # the context's length
            contexts = _pack(tokens, n)[:, -last:].flatten()
            contexts[behind < n] = 2**63  # which is no context
            parts.append(self.levels[n].shares(contexts, weights))
        rows, followers, shares = (torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True))
        probs = torch.from_numpy(weights).float().to(idx.device)[:, None] * self.unigram.float().to(idx.device)
        places = (rows * self.vocab_size + followers).to(idx.device)
        return probs.view(-1).index_add_(0, places, shares.float().to(idx.device)).view(len(idx), last, -1)

    def forward(self, logits: Tensor, idx: Tensor) -> Tensor:
        """The logits of the mixture. In training the net is left to itself, since the n-gram knows train by heart."""
        if self.training:
            return logits
        net, counted = (logits.log_softmax(-1) / 2).exp(), self.probs(idx, logits.size(1)).sqrt_().type_as(logits)
        roots = net.lerp(counted, self.share)  # a mean of square roots favours the tokens that both expect
        return 2 * (1 + _SHARPENING * self.share) * roots.log()
