"""Evaluate Kneser-Ney n-grams of config/scarce.py's text. Val chooses n, and only that one is evaluated on test."""

import json

import numpy as np
import torch

from extras.recipe.ngram import Ngram
from support import hardware, scoring
from support.dataset import Dataset, spread

TRAIN_TOKENS, CONTEXT, STRIDE = 12_500, 128, 64
data = Dataset("shakespeare")


def score(n: int, split: str) -> float:
    train, tokens = spread(data.tokens("train"), TRAIN_TOKENS), data.tokens(split)
    ngram = Ngram(data.tokenizer.vocab_size, share=1, texts=[train], n=n)
    text, bits = torch.from_numpy(tokens.astype(np.int64)), np.zeros(len(tokens))
    for start, first, end in scoring.windows(len(tokens), CONTEXT, STRIDE):
        probs = ngram.probs(text[None, start : end - 1], end - first)[0]
        bits[first:end] = -probs.gather(1, text[first:end, None])[:, 0].log2()
    return round(scoring.bpb(bits, tokens, data.tokenizer), 6)


by_n = {n: score(n, "val") for n in (2, 3, 4)}
best = min(by_n, key=by_n.__getitem__)
record = {"command": "python -m docs.records.scarce_ngram", "hardware": hardware.describe(torch.device("cpu"))}
scores = {"val_bpb_by_n": by_n, "n": best, "val_bpb": by_n[best], "test_bpb": score(best, "test")}
print(json.dumps(record | scores, indent=1))
