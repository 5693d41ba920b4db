"""Evaluate Kneser-Ney n-grams of config/scarce.py's text: python -m docs.records.scarce_ngram

Val chooses n, and only that one is evaluated on test.
"""

import contextlib
import json
import sys

import numpy as np
import torch

import evaluate
import hardware
import prepare
from dataset import Dataset, spread
from extras.recipe.ngram import Ngram

TRAIN_TOKENS, CONTEXT, STRIDE = 12_500, 128, 64

with contextlib.redirect_stdout(sys.stderr):  # standard output is for the result
    prepare.ensure("shakespeare")
data = Dataset("shakespeare")


def score(n: int, split: str) -> float:
    train, tokens = spread(data.tokens("train"), TRAIN_TOKENS), data.tokens(split)
    ngram = Ngram(data.tokenizer.vocab_size, share=1, texts=[train], n=n)
    text, bits = torch.from_numpy(tokens.astype(np.int64)), np.zeros(len(tokens))
    for start, first, end in evaluate.windows(len(tokens), CONTEXT, STRIDE):
        probs = ngram.probs(text[None, start : end - 1], end - first)[0]
        bits[first:end] = -probs.gather(1, text[first:end, None])[:, 0].log2()
    return round(evaluate.bpb(bits, tokens, data.tokenizer), 6)


by_n = {n: score(n, "val") for n in (2, 3, 4)}
best = min(by_n, key=by_n.__getitem__)
record = {"command": "python -m docs.records.scarce_ngram", "hardware": hardware.describe(torch.device("cpu"))}
scores = {"val_bpb_by_n": by_n, "n": best, "val_bpb": by_n[best], "test_bpb": score(best, "test")}
print(json.dumps(record | scores, indent=1))
