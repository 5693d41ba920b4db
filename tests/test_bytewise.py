"""--adapt's statistics below the token."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import fit

import checkpoint
import evaluate
from extras.recipe import adapt, bytewise

PIECES = [b"a", b"b", b" ", b"\n", b"ab", b"aba", b" ab", b"Ba", b"\xc3\xa9"]


def tokens(n, seed=0):
    return np.random.default_rng(seed).integers(len(PIECES), size=n)


def bits(speller, work, flat=False):
    probs = (torch.randn(400, len(PIECES), generator=torch.Generator().manual_seed(0)) * (not flat)).softmax(-1)
    return speller.bits(work, probs[: len(work) - 1].split(50)), probs


def test_it_is_a_distribution_over_tokens_that_sees_nothing_later():
    speller, work = bytewise.Speller(PIECES, tokens(300)), np.tile(tokens(20, 1), 6)
    found = np.array([bits(speller, np.array([*work, token, 8 - token]))[0] for token in range(len(PIECES))])
    assert (2 ** -found[:, -2]).sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(found[:, :-2], found[[0] * len(PIECES), :-2], atol=1e-5)  # nor did an earlier work stay


def test_it_starts_as_the_model_and_gains_from_train_and_from_the_work():
    train, speller = tokens(400), bytewise.Speller(PIECES, tokens(400))
    found, probs = bits(speller, train)
    np.testing.assert_allclose(found[:32], -probs[range(32), train[1:33]].log2(), atol=1e-5)
    known, repeating, new = (
        bits(speller, work, flat=True)[0][-100:].mean() for work in (train, np.tile(tokens(40, 1), 10), tokens(400, 2))
    )
    assert max(known, repeating) < 0.5 * np.log2(len(PIECES)) and new > 0.9 * np.log2(len(PIECES))


def test_the_counts_are_those_of_the_text():
    train = tokens(3000)
    text, counts = b"".join(PIECES[token] for token in train), bytewise.Speller(PIECES, train).counts
    for n, context in zip((1, 2, 3), bytewise._contexts(np.frombuffer(text, np.uint8)), strict=False):
        plain = Counter(text[i - n : i + 1] for i in range(n, len(text)))
        expected = [min(255, plain[text[100 - n : 100] + bytes([byte])]) for byte in range(256)]
        assert counts[context[100] + np.arange(256, dtype=np.uint64)].tolist() == expected


def test_a_word_is_the_same_context_in_any_case_and_after_any_mark():
    word = list(bytewise._contexts(np.frombuffer(b"an otter; (Otter, otters other", np.uint8)))[8]
    assert word[8] == word[16] == word[23] and len({word[8], word[7], word[24], word[30]}) == 4


@pytest.mark.parametrize("share", [0, 0.2])
def test_adapt_uses_it_only_with_an_ngram_and_needs_no_dataset(toy, capsys, share):
    run, val = checkpoint.load_run(fit("run", f"--ngram={share}", "--max_iters=2")), toy.tokens("val")
    without = adapt.adaptive_bits(run.model, val, run.order, 8, [0]).sum()
    Path("val.txt").write_bytes(toy.tokenizer.decode(val).encode())
    Path("data/toy/meta.json").unlink()
    capsys.readouterr()
    evaluate.main(["run", "--adapt", "--json", "--input", "val.txt"])
    found = json.loads(capsys.readouterr().out)
    total = found["bpb"] * found["bytes"]
    assert total < 0.9 * without if share else total == pytest.approx(without)
