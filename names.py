"""Swap the names in a training window for made-up ones, so that a model learns to copy them and not to recall them."""

import re
from collections import Counter

import numpy as np

from dataset import random_windows
from tokenizer import Tokenizer

WORD = re.compile(r"[A-Za-z]{3,}")
CAPITALIZED = re.compile(r"[A-Z][A-Za-z]{2,}")


class Renamer:
    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, share: float) -> None:
        """A name is a word that is never in lower case. Those that recur in capitals, as speakers do, get swapped."""
        self.tokenizer, self.share = tokenizer, share
        counts = Counter(WORD.findall(tokenizer.decode(tokens)))
        self.pool = sorted({word.lower() for word in counts if word.lower() not in counts})
        self.names = {name for name in self.pool if counts[name.upper()] >= 3}

    def invent(self, rng: np.random.Generator) -> str:
        first, second = (self.pool[i] for i in rng.integers(len(self.pool), size=2))
        return first[: (len(first) + 1) // 2] + second[(len(second) + 1) // 2 :]

    def rename(self, text: str, rng: np.random.Generator) -> str:
        chosen: dict[str, str] = {}

        def swap(match: re.Match[str]) -> str:
            word, name = match[0], match[0].lower()
            if name not in self.names:
                return word
            if name not in chosen:
                chosen[name] = self.invent(rng) if rng.random() < self.share else name
            return chosen[name].upper() if word.isupper() else chosen[name].title()

        return CAPITALIZED.sub(swap, text)

    def windows(self, tokens: np.ndarray, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
        rows = random_windows(tokens, min(length * 5 // 4, len(tokens)), count, rng)  # new names may be shorter
        for row in rows:
            renamed = self.tokenizer.encode(self.rename(self.tokenizer.decode(row), rng))
            if len(renamed) >= length:
                row[:length] = renamed[:length]
        return rows[:, :length].copy()
