import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import output, refused
from conftest import ADDITIONS, fit, random_model, script, toy_text

import model
import prepare
import sample
from checkpoint import load_run
from extras.recipe import reuse
from extras.recipe.additions import attend_nearby
from model import GPT, Block


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [(0.5, 0, 1, [9, 100, 1, 36]), (1, 0, 0.7, [0, 5, 0, 3]), (1, 3, 1, [3, 10, 0, 6]), (0, 0, 1, [0, 1, 0, 0])],
)
def test_tokens_are_drawn_with_the_right_probabilities(temperature, top_k, top_p, weights):
    logits, rng = torch.tensor([3, 10, 1, 6]).log(), torch.Generator().manual_seed(0)
    drawn = [sample.choose(logits, temperature, top_k, top_p, rng) for _ in range(2000)]
    assert np.bincount(drawn, minlength=4) / 2000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_greedy_text_is_the_likeliest_in_the_order_given(run):
    loaded, prompt = load_run(run), toy_text(5) + "my"  # longer than the context
    tokens = loaded.tokenizer.encode(prompt)
    for _ in range(5):
        tokens = np.append(tokens, loaded.logits(tokens[-16:], "2,2")[-1].argmax())
    assert loaded.generate(prompt, "2,2", temperature=0, max_new_tokens=5) == loaded.tokenizer.decode(tokens)


EDITS = {
    "none": (Block, "forward", lambda plain, *args: plain(*args)),
    "a shift": (Block, "forward", lambda plain, self, x, rope: plain(self, x + 0.1 * x.cumsum(1), rope)),
    "a copy head": (
        GPT,
        "predict",
        lambda plain, self, x, idx: plain(self, x, idx) * (idx == idx.T).tril().sum(1)[:, None],
    ),
    "only far back": (model, "attend", lambda plain, q, k, v, p: attend_nearby(q, k, v, p, window=13)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_kept_keys_and_values_give_the_plain_logits_whatever_the_edit(monkeypatch, edit):
    owner, name, edited = EDITS[edit]
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: edited(plain, *args))
    net, tokens, lengths = random_model(block_size=16, spectral=True), [*range(10)] * 2, []
    expected = [net(net.as_tensor(tokens[:n][-16:]), order=[2, 0, 2])[0][0, -1] for n in range(3, 20)]
    net.wte.register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel()))
    predict = sample.predictor(net, [2, 0, 2], 20)
    torch.testing.assert_close([predict(tokens[:n]) for n in range(3, 20)], expected, atol=1e-4, rtol=0)
    assert (lengths[-16:-3] == [1] * 13) == (edit == "none")


@pytest.mark.parametrize("additions", [{}, ADDITIONS])
@pytest.mark.parametrize("alone", [False, True])
def test_a_token_that_exits_early_gets_the_plain_logits_and_so_do_those_after_it(monkeypatch, additions, alone):
    def trunk(self, x, order, plain=GPT.trunk):
        active, x = x[0, :, 0] < 9, plain(self, x, order[:1]).clone()
        if alone:
            x[:, active] = plain(self, x[:, active], order[1:])
        return x if alone or not active[-1] else plain(self, x, order[1:])

    monkeypatch.setattr(GPT, "trunk", trunk)
    net, order, tokens = random_model(**additions, block_size=32), [2, 0, 2], [*range(20), 36, *range(5)]
    net.wte.weight.data[36, 0] = 99  # no probe has this token
    predict = reuse.predictor(net, order, False) if additions else sample.predictor(net, order, len(tokens))
    for n in range(23 if alone else 3, len(tokens)):
        expected = net(net.as_tensor(tokens[:n]), order=order)[0][0, -1]
        torch.testing.assert_close(predict(tokens[:n]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("additions", [{}, ADDITIONS])
def test_threads_get_the_samples_that_they_would_get_alone(toy, additions):
    def generate(seed):
        return loaded.generate("7777", seed=seed, max_new_tokens=30)

    loaded = load_run(fit("other", "--max_iters=1", *(f"--{name}={value}" for name, value in additions.items())))
    loaded.model = random_model(**additions, block_size=16, vocab_size=280)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(8))) == list(map(generate, range(8)))


@pytest.mark.parametrize(
    "text, arguments, expected",
    [
        ("my the", "--start 'my ' --max_new_tokens 1", "my the"),
        ("漢🙂EN!END.", "--start 漢 --stop END", "漢🙂EN!"),
        ("a\x1b[2J\x07b!", "--start a --stop !", r"a\x1b[2J\x07b"),
    ],
)
def test_a_model_that_knows_one_text_goes_on_with_it(run, toy, monkeypatch, text, arguments, expected):
    logits = 30 * torch.eye(280)[toy.tokenizer.encode(text).tolist()]
    opening = load_run(run).facts.opening
    monkeypatch.setattr(GPT, "predict", lambda self, x, idx: logits[(idx != opening).cumsum(1) % len(logits)])
    assert output(sample, "run --temperature 0 " + arguments) == expected + "\n"


def test_any_prompt_is_continued_from_a_flag_or_a_file(run):
    for prompt in "", "<|endoftext|> 漢🙂", "long\n" * 50:
        Path("prompt.txt").write_bytes(prompt.replace("\n", "\r\n").encode("utf-8-sig"))
        shown = output(sample, f"run --start '{prompt}' --max_new_tokens 9 --num_samples 2")
        assert shown == output(sample, "--out_dir=run --start=FILE:prompt.txt --max_new_tokens=9 --num_samples=2")
        first, second = (text.removeprefix(prompt) for text in shown.split("---------------\n"))
        assert first != second and first.strip()
    for flag in "start=FILE:absent top_p=0 temperature=nan num_samples=0 top_k=-1".split():
        with refused(flag.rpartition(":")[2].partition("=")[0]):
            output(sample, "run --" + flag)


def test_a_model_that_predicts_only_broken_characters_still_prints_text(run, monkeypatch):
    monkeypatch.setattr(
        GPT, "predict", lambda self, x, idx: 30 * torch.eye(280)[idx * 0 + 0x9F]
    )  # of 🙂, the second byte
    assert len(output(sample, "run --start 🙂 --temperature 0 --max_new_tokens 9")) > 4


@pytest.mark.parametrize("end", [".\n\n", ". "])
def test_with_no_prompt_it_starts_from_a_token_that_training_saw(end):
    Path("toy.txt").write_bytes(toy_text().replace(".\n", end).encode())
    output(prepare, "--input toy.txt --vocab_size 300")
    run, contexts = load_run(fit("run", "--max_iters=1")), []
    run.model.wte.register_forward_pre_hook(lambda _, args: contexts.append(args[0]))
    run.generate(max_new_tokens=1)
    assert contexts[-1].item() in run.tokens("train")


@pytest.mark.slow
def test_a_prompt_takes_escapes_and_redirected_text_is_utf8(run):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert script("sample.py", run, r"--start=زبان\n\ta\\nb", "--max_new_tokens=0", env=env).stdout == "زبان\n\ta\\nb\n"
