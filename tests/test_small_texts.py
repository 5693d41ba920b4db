"""The n-gram and the consistency loss, against plain computations."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import config, fit, result, tiny_trainer, toy_text

import checkpoint
import evaluate
import prepare
import train
from extras.recipe import ngram
from extras.recipe.ngram import Ngram


def plain_kneser_ney(text, context, size):
    counts = {4: Counter(zip(text, text[1:], text[2:], text[3:], strict=False))}
    for n in 3, 2, 1:
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])
    probs = [1 / size] * size
    for n in range(1, min(len(context), 3) + 2):
        seen = {k: 1 + list(counts[n].values()).count(k) for k in (1, 2, 3, 4)}
        y = seen[1] / (seen[1] + 2 * seen[2])
        discount = [0] + [max(0.1, k - (k + 1) * y * seen[k + 1] / seen[k]) for k in (1, 2, 3)]
        row = [counts[n][(*context[len(context) - n + 1 :], token)] for token in range(size)]
        if total := sum(row):
            spare = sum(discount[min(c, 3)] for c in row)
            probs = [(c - discount[min(c, 3)] + spare * p) / total for c, p in zip(row, probs, strict=True)]
    return probs


@pytest.mark.parametrize("length", [5, 400])
def test_the_ngram_is_kneser_ney_and_sums_to_one(length):
    rng = np.random.default_rng(0)
    text, idx = (
        rng.geometric(0.4, length).clip(max=7) - 1,
        torch.from_numpy(rng.geometric(0.3, (2, 12)).clip(max=9) - 1),
    )
    model = Ngram(9, 1.0, [text])
    plain = [[plain_kneser_ney(text.tolist(), row[: t + 1], 9) for t in range(12)] for row in idx.tolist()]
    torch.testing.assert_close(model.probs(idx, 12), torch.tensor(plain))
    torch.testing.assert_close(model.probs(idx, 5), torch.tensor(plain)[:, -5:])
    torch.testing.assert_close(model.probs(idx, 12).sum(-1), torch.ones(2, 12))


def test_the_ngram_takes_the_largest_tokens_and_stays_small(monkeypatch):
    monkeypatch.setattr(ngram, "_MOST_TOKENS", 100)
    model = Ngram(65_536, 1.0, [np.full(5000, 65_535, np.uint16)])
    probs = model.probs(torch.full((1, 4), 65_535), 4)[0]
    assert len(model.tokens) <= 100 and probs[0, -1] < probs[1, -1] < probs[2, -1] == probs[3, -1] > 0.9


def test_the_ngram_leaves_training_alone_and_reaches_scores_and_samples_from_the_checkpoint(toy):
    plain, mixed = (checkpoint.load_run(fit(f"run{share}", f"--ngram={share}")) for share in (0, 0.9))
    assert [row["loss"] for row in plain.log] == [row["loss"] for row in mixed.log]
    assert result("run0.9")["val_net_bpb"] == pytest.approx(result("run0")["val_bpb"])
    idx, counted = (
        torch.from_numpy(toy.tokens("val")[None, :16].astype(np.int64)),
        Ngram(280, 1.0, [toy.tokens("train")]),
    )
    expected = 0.1 * plain.model(idx)[0].softmax(-1).sqrt() + 0.9 * counted.probs(idx, 16).sqrt()
    torch.testing.assert_close(mixed.model(idx)[0].exp(), expected ** (2 + 0.9 / 3))
    assert set(mixed.generate("the otter", temperature=0, max_new_tokens=40).split()[:-1]) <= set(toy_text().split())


def test_fine_tuning_counts_both_texts(toy):
    parent = checkpoint.load_run(fit("parent", "--ngram=0.5"))
    with open("loud.txt", "w", encoding="utf-8") as file:
        file.write(toy_text(100).upper())
    prepare.main(["--input", "loud.txt", "--tokenizer_from", "parent"])
    child = checkpoint.load_run(fit("child", "--dataset=loud", "--init_from=parent"))
    bits = sum(bits for _, bits in parent.token_bits(parent.tokenizer.decode(child.tokens("val"))))
    assert result("child")["parent"]["val_bpb"] == pytest.approx(bits / result("child")["val_bytes"])
    assert child.model.ngram.tokens.tolist() == parent.tokens("train").tolist() + child.tokens("train").tolist()
    assert child.score(toy_text(9, seed=5)) < 1.2 * parent.score(toy_text(9, seed=5))


def test_a_text_that_has_grown_is_counted_once():
    text = np.random.default_rng(0).integers(50, size=900).astype(np.uint16)
    counted = Ngram(50, 1.0, [text[:600], text]).tokens
    assert len(counted) < 900 + 32 and counted[-900:].tolist() == text.tolist()


def test_the_ngrams_tables_follow_the_model_to_its_device():
    model = Ngram(9, 1.0, [np.arange(50) % 7])
    assert not model.state_dict() and {buffer.device.type for buffer in model.to("meta").buffers()} == {"meta"}
    assert not [name for level in model.levels for name, value in vars(level).items() if isinstance(value, np.ndarray)]


@pytest.mark.parametrize("flags", [[], ["--adapt"], ["--programs=2"]])
def test_evaluate_shows_the_nets_own_score_beside_the_mixtures(toy, capsys, flags):
    shown = []
    for share in 0, 0.5:
        fit(f"run{share}", f"--ngram={share}", "--max_iters=2")
        shown.append(capsys.readouterr().out)
        evaluate.main([f"run{share}", *flags])
        shown.append(capsys.readouterr().out)
    assert ["the net alone" in text for text in shown] == [False, False, True, True]
    assert f"without its n-gram: {shown[1].split()[2]} bpb" in shown[3]


def test_consistency_is_the_symmetric_kl_of_two_passes_in_their_own_orders(toy):
    training = tiny_trainer("--program=shuffle", "--consistency=0.7", "--dropout=0")
    for p in training.model.parameters():
        torch.nn.init.normal_(p, std=0.5)
    rows, orders = training.batch(0), [[0, 1], train.second_order(training.cfg, 3)]
    terms = train.losses(training.model, rows[:, :-1], rows[:, 1:], orders[0], training.cfg, 3)
    p, q = (training.model(rows[:, :-1], order=order)[0].flatten(0, 1).log_softmax(-1) for order in orders)
    kl = sum(F.kl_div(a, b, reduction="batchmean", log_target=True) for a, b in [(p, q), (q, p)])
    fit_of_both = sum(F.nll_loss(a, rows[:, 1:].flatten()) for a in (p, q)) / 2
    assert kl > 0.01
    torch.testing.assert_close(terms, {"loss": fit_of_both + 0.7 * kl, "kl": kl})


def test_both_passes_are_counted(toy):
    assert result(fit("run", "--consistency=1"))["block_passes"] == 2 * 12 * 3


@pytest.mark.parametrize("row", ["baseline", "shuffle", "loop", "spectral", "shuffle_5m", "loop_2layer", "shared_ffn"])
def test_neither_is_in_the_posts_rows(row):
    cfg = config(f"config/{row}.py")
    assert not (cfg.ngram or cfg.consistency)
