"""Statistics below the token, for evaluate.py --adapt.

A token is read as a row of choices: each of its bytes, and then its end. The model's distribution over tokens gives
every choice a probability. A small net corrects that, by how often each byte has followed the same few bytes or words,
in train and in the work so far. It starts as no correction, and learns from the choices that it has scored.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

_END = 256  # the choice that ends a token
_ORDERS = (1, 2, 3, 4, 5, 6, 8, 12)  # bytes of context
_WIDTH, _RATE, _RATE_STEPS, _STEP_TOKENS = 64, 0.02, 20, 32
_SLOTS = 2**26
_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAIRS = np.random.default_rng(0).integers(2**64, size=(256, 256), dtype=np.uint64)


def _contexts(text: np.ndarray) -> Iterator[np.ndarray]:
    """For each kind of context, a hash of what stands before each byte, and before the end."""

    def after_last(marked: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.append(0, marked * np.arange(1, len(text) + 1)))

    recent, padded = np.zeros(len(text) + 1, np.uint64), np.pad(text, (max(_ORDERS), 0))
    for n in range(1, max(_ORDERS) + 1):
        recent = (recent + padded[max(_ORDERS) - n :][: len(recent)] + 1) * _MIX
        if n in _ORDERS:
            yield recent

    lower = np.frombuffer(text.tobytes().lower(), np.uint8)
    letters = np.pad(lower * ((lower >= ord("a")) & (lower <= ord("z")) | (lower > 127)), (1, 0))  # the rest are 0
    sums = np.pad(_PAIRS[letters[:-1], letters[1:]].cumsum(), (1, 0))
    word = sums - sums[after_last(letters[1:] == 0)]  # so far, in any case
    last_end = (after_last((letters[:-1] > 0) & (letters[1:] == 0)) - 1).clip(0)
    column = (np.arange(len(word)) - after_last(text == ord("\n"))).astype(np.uint64)
    so_far = np.where(letters > 0, word, padded[-len(word) :])  # between words, the byte before
    for kind, beside in enumerate([0 * word, word[last_end], word[last_end[last_end]]]):  # no word, and the two before
        yield ((so_far + kind) * _MIX + beside + 1) * _MIX
    yield ((2 * column + (letters > 0)) * _MIX + 1) * _MIX


# The counts are in a hash table of uint16. A slot's high byte is a tag that says whose count it is, and its low byte is
# the count. So `slot ^ tag` is the count if it is below 256, and otherwise the slot is another context's.
_ONE_MORE = np.pad(np.arange(1, 257).clip(max=255), (0, 2**16 - 256), constant_values=1).astype(np.uint16)


def _slots_and_tags(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A context's counts of the 256 bytes stand side by side from its slot on, so that one slice reads them all."""
    return (hashes & (_SLOTS - 1)).astype(np.int64), (hashes >> 56 << 8).astype(np.uint16)


class Speller:
    def __init__(self, pieces: list[bytes], train: np.ndarray) -> None:
        """`pieces` holds each token's bytes."""
        self.pieces, self.table = pieces, np.zeros(_SLOTS + 256, np.uint16)
        text = self._text(train)
        for context in _contexts(text):
            keys, counts = np.unique(context[:-1] + text, return_counts=True)
            slots, tags = _slots_and_tags(keys)
            self.table[slots] = tags | counts.clip(max=255)  # a newcomer takes a slot over
        below = defaultdict(list)
        for token, piece in enumerate(pieces):
            for length, choice in enumerate([*piece, _END]):
                below[piece[:length]].append((token, choice))
        # For each beginning that leaves a choice: the tokens that begin so, and how each goes on.
        self.forks = {start: np.array(found).T for start, found in below.items() if len(found) > 1}

    def _text(self, tokens: np.ndarray) -> np.ndarray:
        return np.frombuffer(b"".join(self.pieces[token] for token in tokens.tolist()), np.uint8)

    def bits(self, work: np.ndarray, predictions: Iterable[Tensor]) -> np.ndarray:
        """The bits of work[1:], from the model's distributions for them. The counts are left as they were found."""
        text, at = self._text(work), len(self.pieces[work[0]])
        slots, tags = _slots_and_tags(np.stack(list(_contexts(text)), axis=1))  # each (bytes + 1, kinds)
        counted, by_byte = slots[:-1] + text[:, None], sliding_window_view(self.table, 256)
        before, mixer = self.table[counted], Mixer(slots.shape[1])
        bits, done = np.zeros(len(work) - 1), 0
        for rows in (part for probs in predictions for part in probs.cpu().split(_STEP_TOKENS)):
            found = []
            for probs in rows.numpy():
                piece = self.pieces[work[done + 1]]
                for length, choice in enumerate([*piece, _END]):
                    if piece[:length] in self.forks:
                        tokens, choices = self.forks[piece[:length]]
                        counts = by_byte[slots[at]] ^ tags[at, :, None]
                        found.append((done, np.bincount(choices, probs[tokens], _END + 1), counts, length, choice))
                    if choice != _END:
                        self.table[counted[at]] = _ONE_MORE[self.table[counted[at]] ^ tags[at]] | tags[at]
                        at += 1
                done += 1
            places, mass, counts, lengths, chosen = map(np.array, zip(*found, strict=True))
            columns = mass, counts * (counts < 256), lengths, chosen
            np.add.at(bits, places, mixer.bits(*(torch.from_numpy(column.astype(np.float32)) for column in columns)))
        self.table[counted] = before
        return bits


class Mixer:
    def __init__(self, kinds: int) -> None:
        inputs, rng = 2 * kinds + 3, torch.Generator().manual_seed(0)
        self.hidden = ((2 * torch.rand(inputs + 1, _WIDTH, generator=rng) - 1) / math.sqrt(inputs)).requires_grad_()
        self.out = torch.zeros(inputs + 1 + _WIDTH, requires_grad=True)
        self.optimizer, self.steps = torch.optim.Adam([self.hidden, self.out], betas=(0.8, 0.99), fused=True), 0
        self.last_loss: Tensor | None = None

    def bits(self, mass: Tensor, counts: Tensor, lengths: Tensor, chosen: Tensor) -> np.ndarray:
        """Learn from the last call, and score N choices. `mass` is the model's (N, 257); `counts` (N, kinds, 256)."""
        if self.last_loss is not None:
            self.optimizer.param_groups[0]["lr"] = _RATE / math.sqrt(1 + self.steps / _RATE_STEPS)
            self.optimizer.zero_grad()
            self.last_loss.backward()
            self.optimizer.step()
            self.steps += 1
        logits = (mass / mass.sum(-1, keepdim=True)).log()
        rows, choices = mass.nonzero().T
        ending = counts @ (mass[:, :_END, None] == 0).float()  # a byte that cannot go on this token speaks for its end
        seen, totals = torch.cat([counts, ending], dim=-1)[rows, :, choices], counts.sum(-1)[rows]
        rest = [logits[rows, choices] / 4, lengths[rows] == 0, choices == _END, torch.ones(len(rows))]
        x = torch.cat([seen > 0, 2 * seen / (totals + 1), torch.stack(rest, dim=-1)], dim=-1)
        corrections = torch.cat([x, F.relu(x @ self.hidden)], dim=-1) @ self.out
        logits = logits.index_put((rows, choices), corrections, accumulate=True)
        nats = F.cross_entropy(logits, chosen.long(), reduction="none")
        self.last_loss = nats.sum()
        return nats.detach().numpy() / math.log(2)
