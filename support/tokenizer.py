"""Byte-level BPE with no special tokens: rustbpe learns it, tiktoken applies it."""

import base64
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tiktoken

GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
GPT4_PATTERN = (  # keeps line ends with the punctuation before them, which saves many tokens on verse
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
# GPT-4's, with combining marks and the two joiners counted as letters, so that a Hindi or Persian word stays whole.
WHOLE_WORD_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{M}\p{N}]?+[\p{L}\p{M}\u200c\u200d]+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
MAX_VOCAB = 2**16  # tokens are stored as uint16
LEARN_FROM = 8_000_000  # characters; a longer text is sampled evenly, which bounds time and memory

# Both libraries choke on one huge word or run of spaces, so they get the text in pieces. A piece ends
# between a word and the space or line end after it. Only 4,096 characters without one force a cut elsewhere.
PIECE = re.compile(r".{1,4096}\Z|.{1,4096}(?<=\S)(?=[ \n])|.{1,4096}", re.DOTALL)


def pieces(text: str) -> Iterator[str]:
    return (match[0] for match in PIECE.finditer(text))


class Tokenizer:
    def __init__(self, spec: dict[str, Any]) -> None:
        """`spec` is plain JSON, kept in datasets and checkpoints: a split pattern, and base64 tokens by id."""
        self.spec = spec
        ranks = {base64.b64decode(token): i for i, token in enumerate(spec["tokens"])}
        self.encoding = tiktoken.Encoding("bpe", pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens={})
        self.by_id, self.vocab_size = list(ranks), len(ranks)
        self.token_bytes = np.array([len(token) for token in ranks])

    @classmethod
    def learn(cls, text: str, vocab_size: int, pattern: str = GPT2_PATTERN) -> "Tokenizer":
        """A short text may give fewer tokens than asked for."""
        import rustbpe  # here, so that a machine without it can still train on prepared data

        every = math.ceil(len(text) / LEARN_FROM)
        bpe = rustbpe.Tokenizer()
        sample = (piece for i, piece in enumerate(pieces(text)) if i % every == 0)
        bpe.train_from_iterator(sample, vocab_size, pattern=pattern)
        tokens = dict.fromkeys(bytes(token) for token, _ in sorted(bpe.get_mergeable_ranks(), key=lambda t: t[1]))
        return cls({"pattern": pattern, "tokens": [base64.b64encode(token).decode() for token in tokens]})

    def encode(self, text: str) -> np.ndarray:
        parts = [np.array(self.encoding.encode_ordinary(piece), np.uint16) for piece in pieces(text)]
        return np.concatenate([np.empty(0, np.uint16), *parts])

    def decode(self, tokens: Iterable[int]) -> str:
        return self.encoding.decode([int(token) for token in tokens])
