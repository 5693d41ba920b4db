"""The recipe: its n-gram, reusing states, --adapt, the second pass, epochs and --minutes."""

import json
import re
import runpy
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import evaluated, output, refused
from conftest import ADDED, ADDITIONS, ROOT, TINY, assert_same_run, fit, random_model, result
from pytest import approx

import compare
import evaluate
import train
from checkpoint import load_run
from extras.options import Config
from extras.recipe import adapt
from extras.recipe.bytewise import Speller
from extras.recipe.ngram import Ngram
from model import GPT, Block

ORDER = [2, 0]
TOKENS = np.random.default_rng(0).integers(9, size=400)


@pytest.fixture
def recipe(toy, made_once):
    made_once("recipe", lambda: fit("recipe", *ADDED.split(), "--ngram=0.3", "--eval_context=64"))
    return load_run("recipe")


@pytest.fixture
def net(recipe):
    """A run with random weights and no n-gram."""
    recipe.model = random_model(**ADDITIONS, block_size=16, vocab_size=280)
    return recipe


def plain_kneser_ney(text, context):
    counts = {4: Counter(tuple(text[i : i + 4]) for i in range(len(text) - 3))}
    for n in 3, 2, 1:
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])
    probs = np.full(9, 1 / 9)
    for n in range(1, min(len(context), 3) + 2):
        seen = 1 + np.bincount([*counts[n].values()], minlength=5)
        y = seen[1] / (seen[1] + 2 * seen[2])
        discounts = np.array([0] + [max(0.1, k - (k + 1) * y * seen[k + 1] / seen[k]) for k in (1, 2, 3)])
        row = np.array([counts[n][(*context[len(context) - n + 1 :], token)] for token in range(9)])
        if row.any():
            spared = discounts[row.clip(0, 3)]
            probs = (row - spared + spared.sum() * probs) / row.sum()
    return probs


@pytest.mark.parametrize("length", [5, 400])
def test_the_ngram_is_kneser_ney(length):
    text, idx = TOKENS[:length] ** 2 // 10, TOKENS[:12] // 2
    expected = [plain_kneser_ney(text, idx[: t + 1]) for t in range(12)]
    assert Ngram(9, 1, [text]).probs(torch.tensor(idx[None]), 12)[0] == approx(np.array(expected), abs=1e-6)


def test_the_ngram_takes_the_largest_token_and_counts_a_grown_text_once():
    text = 65_535 - TOKENS
    ngram = Ngram(65_536, 1, [text[:300], text])
    assert len(ngram.tokens) < 432 and ngram.probs(torch.tensor(text[None, :9]), 1).argmax() == text[9]


def test_the_ngram_and_the_context_leave_training_alone_and_reach_every_score(recipe, toy):
    plain, val = load_run(fit("plain", *ADDED.split())), toy.tokens("val")[:16]
    counted = Ngram(280, 1, [toy.tokens("train")]).probs(plain.model.as_tensor([val]), 16)[0]
    mixture = (0.7 * plain.logits(val).softmax(-1).sqrt() + 0.3 * counted.sqrt()) ** 2.1
    assert recipe.logits(val).exp() == approx(mixture, rel=1e-4)
    found = evaluated("recipe")
    assert found["bpb"] == result("recipe")["val_bpb"] != evaluated("recipe --context 16")["bpb"]
    assert f"{evaluated('plain --context 64')['bpb']:.4f}" in output(evaluate, "recipe")  # the net alone
    adapted = evaluated("recipe --adapt")
    assert adapted["bpb"] < found["bpb"] and adapted["bpb"] < adapted["net_bpb"] < found["net_bpb"]


@pytest.mark.parametrize("context, stride", [(17, 1), (30, 5)])
def test_a_longer_context_gives_the_bits_of_a_model_built_for_it(net, context, stride):
    wide, idx, expected = random_model(**ADDITIONS, block_size=50, vocab_size=280), torch.tensor(TOKENS[None, :50]), [0]
    states = wide.trunk(wide.wte(idx), ORDER)
    for i in range(1, 50):
        last = min(49, max(16, i + (16 - i) % stride))  # of the tokens that are predicted together
        seen = np.s_[:, max(0, last - context) : i]
        expected.append(-wide.predict(states[seen], idx[seen])[0, -1].softmax(0)[TOKENS[i]].log2().item())
    assert net.bits(TOKENS[:50], ORDER, stride, context)["bpb"] == approx(expected, abs=1e-4)


EDITS = {
    "none": (GPT, "trunk", lambda plain, self, x, order: plain(self, x, order)),
    "positions": (GPT, "trunk", lambda plain, self, x, order: plain(self, x + x.new_ones(x.shape).cumsum(1), order)),
    "far": (Block, "forward", lambda plain, self, x, rope: plain(self, x + 0.1 * x.cumsum(1), rope)),
    "inline": (GPT, "forward", lambda plain, self, idx, *_, **__: (self.predict(self.wte(idx).tanh(), idx), None)),
    "bigram": (
        GPT,
        "forward",
        lambda plain, self, idx, *_, order: (plain(self, idx, None, order)[0] * idx[..., None], 0),
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_reusing_states_changes_no_score_or_sample_whatever_the_edit(net, monkeypatch, edit):
    owner, name, edited = EDITS[edit]
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: edited(plain, *args, **options))
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.0)
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.0)
    net.model = model = random_model(window=2, mix_previous=True, block_size=16, vocab_size=280)
    static = evaluate.token_bits(model, TOKENS[:40], ORDER, 3, 16)
    assert adapt.bits(net, TOKENS[:40], ORDER, 3, 16, [0])["bpb"] == approx(static, abs=1e-4)
    predict = net.predictor(model, ORDER, 22, True)
    for n in range(12, 22):
        assert predict(list(TOKENS[:n])).detach() == approx(
            net.logits(TOKENS[None, :n][:, -16:], ORDER)[0, -1], abs=1e-3
        )


def test_a_long_text_skips_the_overlap_and_gets_the_same_bits(net):
    net.model, tokens = random_model(**ADDITIONS, block_size=140), np.tile(TOKENS, 7)
    net.cfg.block_size = 140
    assert net.bits(tokens, ORDER, 70, 140)["bpb"] == approx(
        evaluate.token_bits(net.model, tokens, ORDER, 70, 140), abs=1e-4
    )


def test_a_sample_does_not_feed_on_its_own_repeats_unless_it_is_greedy(net):
    net.model.pointer.register_forward_hook(lambda _, args, votes: votes * 0 + 1e9)
    assert (
        net.generate("777", temperature=0, max_new_tokens=9)
        == "7" * 12
        != net.generate("777", seed=0, max_new_tokens=9)
    )


@pytest.mark.parametrize("stride, context", [(5, 16), (16, 30)])
def test_adapting_gives_a_distribution_that_depends_on_nothing_later(net, monkeypatch, stride, context):
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.01)  # at which any leak would show
    net.model = random_model(**ADDITIONS, block_size=16, vocab_size=4)
    texts = [np.r_[TOKENS[:35] % 4, token, 3 - token] for token in range(4)]
    found = np.array([adapt.bits(net, text, ORDER, stride, context, [0])["bpb"] for text in texts])
    assert sum(2 ** -found[:, 35]) == approx(1, abs=1e-5) and (found[:, :35] == found[0, :35]).all()
    two_works = adapt.bits(net, np.r_[TOKENS[:20] % 4, texts[0]], ORDER, stride, context, [0, 21])["bpb"]
    assert (two_works[21:] == found[0, 1:]).all()


def test_adapting_mixes_in_a_cache_and_then_learns(run, monkeypatch):
    loaded, tokens = load_run(run), np.tile(TOKENS[:16], 6)
    with loaded.model.norm.register_forward_hook(lambda _, args, out: states.extend(out[0])):
        states = []
        probs = loaded.logits(tokens[:16], ORDER).softmax(-1)
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.01)
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.03)
    bits = adapt.bits(loaded, tokens, ORDER, 16, 16, [0])["bpb"]
    for t in range(1, 16):
        votes = (adapt.CACHE_SHARPNESS * torch.cosine_similarity(torch.stack(states[:t]), states[t])).softmax(0)
        expected = 0.99 * probs[t, tokens[t + 1]] + 0.01 * votes[tokens[1 : t + 1] == tokens[t + 1]].sum()
        assert 2 ** -bits[t + 1] == approx(float(expected), 1e-4)
    assert bits[-16:].mean() < 5  # the cache alone could reach only 6.6


def test_the_cache_forgets_its_oldest_tokens(monkeypatch):
    monkeypatch.setattr(adapt, "CACHE_TOKENS", 2)
    cache = adapt.Cache(random_model())
    for token in torch.arange(4):
        mixed = cache.mix(torch.zeros(1, 1, 4), torch.ones(1, 16), token[None])
    assert mixed.flatten().tolist() == approx(adapt.CACHE_WEIGHT * np.array([0, 0.5, 0.5, 0]))


def test_bytewise_starts_as_the_model_sums_to_one_and_gains_from_train_and_the_work():
    speller = Speller([piece.encode() for piece in "a,b, ,\n,ab,aba, ab,Ba,é".split(",")], TOKENS)

    def bits(work):
        return speller.bits(work, torch.full((len(work) - 1, 9), 1 / 9).split(50)) / np.log2(9)

    found = np.array([bits(np.r_[TOKENS[:70], token, 8 - token]) for token in range(9)])
    assert found[0, :32] == approx(1, abs=1e-5) and sum(9 ** -found[:, -2]) == approx(1, abs=1e-5)
    assert found[:, :-2].std(0).max() < 1e-5
    new = TOKENS[::-1]
    assert (
        max(bits(TOKENS)[-100:].mean(), bits(np.tile(new[:40], 10))[-100:].mean()) < 0.5 < 0.9 < bits(new)[-100:].mean()
    )


def test_consistency_is_the_symmetric_kl_of_two_passes_and_an_epoch_uses_all_of_the_text(toy, monkeypatch):
    plain, passes = train.losses, []

    def losses(model, idx, targets, *rest):
        with model.register_forward_hook(
            lambda _, args, out: passes.append((out[0].detach().log_softmax(-1), targets))
        ):
            return plain(model, idx, targets, *rest)

    monkeypatch.setattr(train, "losses", losses)
    run = load_run(fit("run", "--consistency=0.7", "--in_epochs", "--train_tokens=768"))
    (p, targets), (q, _) = passes[-2:]
    kl = (p.exp() * (p - q) + q.exp() * (q - p)).sum(-1).mean()
    loss = 0.7 * kl - (p + q).gather(-1, targets[..., None]).mean() / 2
    assert (run.log[-1]["kl"], run.log[-1]["loss"]) == approx((kl.item(), loss.item()), 1e-4)
    assert result("run")["block_passes"] == 72
    assert load_run(fit("shuffled", "--consistency=1", "--program=shuffle", "--dropout=0")).log[-1]["kl"] > 0
    del passes[24:]
    assert sorted(np.ravel([targets for _, targets in passes[::2]])) == sorted(run.tokens("train"))


@pytest.fixture
def clock(toy, monkeypatch):
    """A made-up one, which only the model's passes advance."""
    clock, trunk = {"now": 0, "pace": 1}, GPT.trunk

    def timed_trunk(self, x, order):
        clock["now"] += clock["pace"] * (1 + len(order)) * (0.5 if self.training else 1e-4 * x[..., 0].numel())
        return trunk(self, x, order)

    monkeypatch.setattr(GPT, "trunk", timed_trunk)
    monkeypatch.setattr(time, "perf_counter", lambda: clock["now"])
    return clock


UNTIMED = " ".join(flag for flag in TINY if not re.search("iters|eval_interval|n_embd", flag))


@pytest.mark.slow
def test_a_run_fills_its_minutes_is_sized_by_the_speed_and_can_be_repeated(clock):
    Path("sized.py").write_text("n_embd, n_head = 8 if 0 < speed < 0.0015 else 16, 2")
    timed = f"sized.py {UNTIMED} --minutes=2 --program=loop --out_dir="
    output(train, timed + "fast")
    assert 100 < clock["now"] < 120
    clock["pace"] = 4
    flags = re.search("add (--speed.*)", output(train, timed + "slow --seed=2"))[1]
    output(train, timed + "again --seed=2 " + flags)
    assert_same_run(Path("slow"), Path("again"))
    shown = output(compare, "fast slow")
    assert "n_embd=8 (16)" in shown and "±" not in shown  # so they are not pooled as seeds


@pytest.mark.slow
def test_max_epochs_ends_it_sooner_a_short_text_is_evaluated_early_and_too_little_time_is_refused(clock):
    output(train, UNTIMED + " --minutes=5 --max_epochs=2.5 --train_tokens=256 --out_dir=run")  # 4 steps to an epoch
    assert {4, 5, 7, 10} <= {row["step"] for row in load_run("run").log if "val_bpb" in row} <= set(range(11))
    with refused("minutes"):
        output(train, UNTIMED + " --minutes=0.1 --out_dir=short")


def test_minutes_that_evaluating_would_use_up_are_refused_before_anything_long(clock, run):
    clock["now"], clock["pace"] = 0, 10
    with refused("config/finetune.py"):
        output(train, "--init_from=run --minutes=1 --device=cpu")
    assert clock["now"] < 30


def quick(sizes, **options):
    return runpy.run_path(ROOT / "config/quick.py", vars(Config(**options)) | {"dataset_sizes": lambda: sizes})


def test_on_a_gpu_the_quick_recipe_asks_for_the_recorded_settings():
    cfg = quick({"train_tokens": 1_442_035, "val_tokens": 73_423, "vocab_size": 4096}, device="cuda", scale="full")
    recorded = json.loads((ROOT / "docs/records/full/quick/quick_decay-seed1.json").read_bytes())["config"]
    timed = {"minutes", "max_iters", "warmup_iters", "eval_interval"}
    assert {name for name in recorded if cfg[name] != recorded[name]} == {
        "out_dir",
        "device",
        "micro_batch_size",
        *timed,
    }


@pytest.mark.parametrize("minutes, speed, device", [(1, 10, "cpu"), (240, 50_000, "cpu"), (1, 0, "cuda")])
@pytest.mark.parametrize("tokens", [300, 200_000, 150_000_000])
def test_the_quick_recipe_is_sound_at_any_size(tokens, minutes, speed, device):
    sizes = {"train_tokens": tokens, "val_tokens": tokens // 20, "vocab_size": 4096}
    cfg = quick(sizes, minutes=minutes, speed=speed, device=device)
    assert cfg["block_size"] < tokens and 64 <= cfg["n_embd"] <= 768
    assert cfg["max_epochs"] * tokens >= 15 * cfg["batch_size"] * cfg["block_size"]  # the epochs allow this many steps
