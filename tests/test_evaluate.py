"""Bits per byte, the causality check, --explain and --tokens."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import evaluated, output, refused
from conftest import ADDED, ADDITIONS, SANDWICH, fit, load, random_model, result
from pytest import approx

import evaluate
import prepare
from checkpoint import load_run
from model import GPT, Attention

TOKENS = np.random.default_rng(0).integers(37, size=50)


@pytest.mark.parametrize("n, stride, context", [(2, 12, 12), (9, 3, 12), (50, 1, 12), (50, 12, 12), (50, 2, 5)])
def test_bits_match_one_forward_pass_for_each_token(monkeypatch, n, stride, context):
    monkeypatch.setitem(evaluate.BATCH_TOKENS, "cpu", 36)
    model, expected = random_model(), [0]
    for i in range(1, n):
        start = max(0, math.ceil((i - context) / stride) * stride)
        logits, _ = model(model.as_tensor(TOKENS[start:i]), order=[2, 0])
        expected.append(-logits[0, -1].softmax(0)[TOKENS[i]].log2().item())
    assert evaluate.token_bits(model, TOKENS[:n], [2, 0], stride, context) == approx(expected, abs=1e-4)


def test_a_uniform_model_has_its_known_score_and_needs_no_dataset_for_a_text(run, toy):
    state, bits = load("run/best.pt"), math.log2(280)
    state["model"]["wte.weight"].zero_()
    torch.save(state, "uniform.pt")
    expected = (toy.meta["test_tokens"] - 1) * bits / toy.meta["test_bytes"]
    found = evaluated("uniform.pt --split test --stride 7")
    assert (found["bpb"], found["loss"], found["perplexity"]) == approx((expected, math.log(280), 280), 1e-5)
    shutil.rmtree("data")
    Path("a.txt").write_text(" theq")  # two tokens, and only the last byte is predicted
    assert evaluated("uniform.pt --input a.txt")["bpb"] == approx(bits) == load_run("uniform.pt").score(" theq")
    assert evaluated("uniform.pt --input a.txt --explain")["own_order"] == approx(bits)
    with refused("--dataset toy --tokenizer_from"):
        evaluated("run")
    output(prepare, "--input toy.txt --dataset toy --tokenizer_from run")
    assert evaluated("run")["bpb"] == result(run)["val_bpb"]


def test_an_ensemble_is_the_mean_probability_of_different_orders_or_runs(run, toy, capsys):
    fit("other", "--n_layer=2", "--block_size=8", "--train_tokens=200")
    assert evaluated("other --split train")["bpb"] == result("other")["train_bpb"]
    for arguments, names in ("run --order 0,1 --order 2,2", "run run"), ("run other", "run other"):
        found, probs = evaluated(arguments), 0
        for member, order in zip(map(load_run, names.split()), found["orders"], strict=True):
            probs += 2 ** -member.bits(toy.tokens("val"), order, found["stride"], member.cfg.block_size)["bpb"] / 2
        assert found["kind"] == "ensemble" and found["bpb"] == approx(-np.log2(probs).sum() / found["bytes"], 1e-5)
    assert evaluated("other --programs 4") == evaluated("other") and "one order" in capsys.readouterr().err


def test_impossible_requests_are_refused(run):
    output(prepare, "--input toy.txt --dataset bytes --vocab_size 256")
    fit("other", "--dataset=bytes", "--max_iters=1")
    good = Path("run/best.pt").read_bytes()
    Path("flipped.pt").write_bytes(
        good.replace(load("run/best.pt")["model"]["norm.weight"].numpy().tobytes(), bytes(64))
    )
    torch.save(load("run/best.pt") | {"format_version": 99}, "new.pt")
    for arguments, cause in {
        "run --stride 17": "block_size",
        "run --context 17": "block_size",
        "run --stride 0": "stride",
        "run --order 0,3": "range",
        "run --order 0;1": "commas",
        "run --programs 100000000": "at most",
        "run --explain --adapt": "--adapt",
        "run other": "dataset",
        "run other --input toy.txt": "tokenizer",
        "flipped.pt": "damaged",
        "new.pt": "newer",
        ".": "flipped.pt or new.pt",
    }.items():
        with refused(cause):
            evaluated(arguments)


def test_files_are_evaluated_apart_and_python_agrees_with_the_command(run):
    loaded, text = load_run(run), "the otter sees 日本\x1b.\n"
    Path("a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    Path("b.jsonl").write_text('{"id": "x1", "text": "a heron paints stones.\\n"}')
    found = evaluated("run --input a.txt b.jsonl --order 2,0 --tokens")
    texts = text, "a heron paints stones.\n\t\n"  # a record ends in the separator
    assert list(found["works"].values()) == approx([loaded.score(text, [2, 0]) for text in texts])
    words, bits = zip(*found["by_token"], strict=True)
    assert "".join(words) == "".join(texts) and sum(bits) == approx(found["bpb"] * found["bytes"])
    shown = output(evaluate, "run --input a.txt --tokens")
    assert f"日[{dict(loaded.token_bits(text))['日']:.1f}]" in shown and "\x1b" not in shown


def test_explain_agrees_with_plain_scores(run):
    probe = evaluated("run --explain --order 0,1,2,1")
    own, without_1 = (evaluated("run --stride 16 --order " + order)["bpb"] for order in ("0,1,2,1", "0,2"))
    assert (probe["own_order"], probe["left_out"][1]) == approx((own, without_1))
    assert sum(part["bpb"] for part in probe["copying"].values()) == approx(own)
    loaded = load_run(run)
    loaded.model.blocks[2] = loaded.model.blocks[0]
    probe = loaded.explain("121229191" + "0" * 7 + "12")  # to the second window, the last 2 is new again
    assert probe["likeness"][0][2] == approx(1, abs=1e-4) != probe["likeness"][0][1]
    assert [18 * part["share"] for part in probe["copying"].values()] == approx([5, 6, 7])


def test_the_blocks_likeness_does_not_depend_on_what_an_edit_does_after_them(run, monkeypatch):
    expected = np.array(load_run(run).explain(order=[0, 1, 2])["likeness"])
    monkeypatch.setattr(GPT, "trunk", lambda self, x, order, plain=GPT.trunk: plain(self, x, order) / len(order))
    assert load_run(run).explain(order=[0, 1, 2])["likeness"] == approx(expected)


@pytest.mark.parametrize("flag, depth", [("--n_layer=1", 1), ("--program=shuffle", 6)])
def test_explain_goes_no_deeper_than_training_did(toy, monkeypatch, flag, depth):
    trunk, places = GPT.trunk, torch.randn(depth + 1, 16)  # an embedding for each place in the order
    monkeypatch.setattr(GPT, "trunk", lambda self, x, order: trunk(self, x + places[len(order)], order))
    fit("run", flag, "--max_iters=1")
    assert f"at depth {depth} " in output(evaluate, "run --explain")


def test_explain_uses_only_the_orders_of_a_users_sampler(toy):
    Path("mine.py").write_text(SANDWICH)
    fit("run", "mine.py", "--n_layer=4")
    orders = "0,1,2,3", "0,1,2,1,2,3", "0,1,2,1,2,1,2,3"
    shown = re.findall(r"at depth.* (\S+), in the order (.*)", output(evaluate, "run --explain"))
    assert shown == [(f"{evaluated('run --stride 16 --order ' + order)['bpb']:.4f}", order) for order in orders]


LEAKS = {
    "a convolution": lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a mean over positions": lambda x: x - x.mean(1, True),
    "pairs of positions": lambda x: x[:, (torch.arange(x.size(1)) | 1) % x.size(1)],
    "a mean over the batch": lambda x: x - x.mean(0) / 2,  # where one window holds another's future
    "only late": lambda x: torch.cat([x[:, :9], x[:, 9:].flip(1)], 1),
    "only early": lambda x: torch.cat([x[:, :3].flip(1), x[:, 3:]], 1),
    "the last token, under dropout": lambda x: F.dropout(x + 0.1 * x[:, -1:]),
}


def before_attention(monkeypatch, edit):
    forward = Attention.forward
    monkeypatch.setattr(Attention, "forward", lambda self, x, rope: forward(self, edit(x), rope))


@pytest.mark.parametrize("leak", LEAKS)
def test_each_kind_of_leak_is_caught(monkeypatch, leak):
    before_attention(monkeypatch, LEAKS[leak])
    for changes in {}, ADDITIONS:
        with refused("future"):
            evaluate.token_bits(random_model(**changes), TOKENS, None, 6, 12)


def test_rounding_and_randomness_are_no_leak(monkeypatch):
    rng = torch.Generator().manual_seed(0)  # as from a kernel that adds in a random order
    before_attention(monkeypatch, lambda x: F.dropout(x) + 2e-3 * torch.randn(x.shape, generator=rng))
    assert evaluate.token_bits(random_model(), TOKENS, None, 6, 12).any()


def test_no_way_to_a_score_avoids_the_check(run, monkeypatch):
    before_attention(monkeypatch, LEAKS["a convolution"])
    for flag in "", "--adapt", "--explain", "--programs=2", "--input toy.txt":
        with refused("future"):
            evaluated("run " + flag)
    with refused("future"):
        load_run(run).score("the otter sees")
    with refused("future"):
        fit("new", *ADDED.split(), "--ngram=0.2")
    assert not Path("new/best.pt").exists()
