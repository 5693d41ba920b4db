"""What the recipe changes in a training step: the windows of `in_epochs`, and the loss term of `consistency`."""

import functools
import math

import numpy as np
from torch import Tensor


@functools.lru_cache(maxsize=2)
def shuffled_starts(size: int, step: int, seed: int, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(np.arange(0, size, step)) + rng.integers(step)


def epoch_windows(tokens: np.ndarray, length: int, numbers: range, seed: int) -> np.ndarray:
    """These rows of an endless series. Each epoch cuts the text, as a ring, at new places, and shuffles the pieces."""
    step = length - 1  # a window's last token is only a target, so the next piece begins with it
    count = math.ceil(len(tokens) / step)
    starts = np.array([shuffled_starts(len(tokens), step, seed, n // count)[n % count] for n in numbers])
    return tokens[(starts[:, None] + np.arange(length)) % len(tokens)].astype(np.int64)


def disagreement(a: Tensor, b: Tensor) -> Tensor:
    """KL(p, q) + KL(q, p), from two sets of logits. Their normalizers cancel, since p - q sums to 0."""
    return ((a.softmax(-1) - b.softmax(-1)) * (a - b)).sum(-1).mean()
