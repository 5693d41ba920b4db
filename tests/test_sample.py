import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ADDITIONS, fit, load, random_model, script, toy_text
from torch.utils.flop_counter import FlopCounterMode

import checkpoint
import prepare
import sample
from checkpoint import Run
from model import Block
from settings import Config
from support import generation
from support.cli import InputError
from support.tokenizer import Tokenizer

TOKENIZER = Tokenizer.learn(toy_text(), 300)


def untrained():
    return Run(Config(), random_model(vocab_size=TOKENIZER.vocab_size), [0], TOKENIZER, opening=10)


def plain_logits(model, tokens, order):
    return model(torch.tensor([tokens[-model.config.block_size :]]), order=order)[0][0, -1].detach().double()


def test_greedy_sampling_takes_the_likeliest_token_under_the_order_given():
    model, tokens = random_model(), list(range(20))  # longer than the context
    for _ in range(5):
        tokens.append(int(plain_logits(model, tokens, [2, 2]).argmax()))
    assert list(generation.generate(model, tokens[:20], 5, [2, 2], 0)) == tokens[20:]
    assert list(generation.generate(model, tokens[:20], 5, [2, 2], 5.0, top_k=1)) == tokens[20:]
    assert list(generation.generate(model, tokens[:20], 5, [2, 2], 5.0, top_p=1e-9)) == tokens[20:]


def test_sampling_follows_the_tempered_distribution():
    model = random_model(block_size=1)
    model.wte.register_forward_pre_hook(lambda _, args: args[0] * 0)  # so that every draw has the same one
    drawn = np.bincount(list(generation.generate(model, [1], 2000, [], 2.0)), minlength=37) / 2000
    np.testing.assert_allclose(drawn, (plain_logits(model, [1], []) / 2).softmax(0), atol=0.03)


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    torch.manual_seed(0)
    drawn = Counter(generation.choose(torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), 1, 0, 0.7) for _ in range(1000))
    assert drawn.keys() == {1, 3} and drawn[1] / 1000 == pytest.approx(5 / 8, abs=0.05)


@pytest.mark.parametrize("order", [None, [1, 0, 1, 1]])
@pytest.mark.parametrize("edited", [False, True])
def test_reusing_states_gives_the_plain_logits_as_the_context_fills_and_slides(monkeypatch, order, edited):
    if edited:  # to look further back than the window
        plain = Block.forward
        monkeypatch.setattr(Block, "forward", lambda self, x, rope: plain(self, x, rope) + 0.1 * x.cumsum(1))
    model, tokens = random_model(block_size=48, **ADDITIONS).double(), torch.randperm(37).tolist() * 2
    next_logits = generation.predictor(model, order)
    for n in range(1, 60):
        torch.testing.assert_close(next_logits(tokens[:n]), plain_logits(model, tokens[:n], order), atol=1e-4, rtol=0)


def test_reusing_states_spares_most_of_the_work():
    model, tokens = random_model(block_size=256, **ADDITIONS), list(range(37)) * 8
    next_logits = generation.predictor(model, None)
    for n in 260, 261:
        next_logits(tokens[:n])
    with FlopCounterMode(display=False) as fast:
        next_logits(tokens[:262])
    with FlopCounterMode(display=False) as plain:
        plain_logits(model, tokens[:262], None)
    assert fast.get_total_flops() < plain.get_total_flops() / 8


@pytest.mark.parametrize("prompt, end", [("the otter sees the ", "river"), ("the otter follo", "ws")])
def test_a_prompt_may_end_in_a_space_or_in_mid_word(prompt, end):
    run, text = untrained(), TOKENIZER.encode("\n" + prompt + end).tolist()
    seen = torch.zeros(TOKENIZER.vocab_size, TOKENIZER.vocab_size)  # a model that knows only this text's pairs
    seen[text[:-1], text[1:]] = 20
    run.model.forward = lambda idx, order: (seen[idx], None)
    assert TOKENIZER.encode(prompt).tolist() != text[1:-1]
    assert run.generate(prompt, temperature=0, max_new_tokens=1) == prompt + end


def test_text_comes_as_it_is_made_in_whole_characters_up_to_the_stop(monkeypatch):
    made = []

    def generate(*_):
        for byte in "漢a🙂END!ENd ENDS.é".encode()[:-1]:
            made.append(byte)
            yield byte

    monkeypatch.setattr(generation, "generate", generate)
    assert next(generation.stream(untrained())) == "漢" and len(made) == 3
    assert "".join(generation.stream(untrained())) == "漢a🙂END!ENd ENDS."
    assert "".join(generation.stream(untrained(), stop="ENDS")) == "漢a🙂END!ENd "
    assert "".join(generation.stream(untrained(), stop="S.x")) == "漢a🙂END!ENd ENDS."


def test_any_prompt_works_from_a_flag_or_a_file(run, capsys):
    for start in "", "<|endoftext|> 漢🙂", "long\n" * 50:
        Path("prompt.txt").write_bytes(start.replace("\n", "\r\n").encode("utf-8-sig"))
        capsys.readouterr()
        sample.main(["run", "--start", start, "--max_new_tokens", "9", "--num_samples", "2"])
        shown = capsys.readouterr().out
        first, second = shown.split("---------------\n")
        assert first != second and all(s.startswith(start) and len(s) > len(start) + 1 for s in (first, second))
        sample.main(["--out_dir=run", "--start=FILE:prompt.txt", "--max_new_tokens=9", "--num_samples=2"])
        assert capsys.readouterr().out == shown
    for flag in "--start=FILE:absent --top_p=0 --top_p=1.5 --temperature=nan --num_samples=0 --top_k=-1".split():
        with pytest.raises(InputError):
            sample.main(["run", flag])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("phrase", [[7], [7, 8, 9]])
def test_a_pointer_may_repeat_a_phrase_but_not_feed_on_it(phrase):
    model = random_model(block_size=48, **ADDITIONS | {"spelling": False, "bigrams": 0})
    model.wte.weight.data.zero_()  # the blocks have no opinion
    model.pointer.register_forward_hook(lambda _, args, votes: votes * 0 + 1e4 * (torch.arange(votes.size(-1)) > 0))
    sampling = generation.predictor(model, None, break_loops=True)
    once, twice = [1, *phrase], [1, *phrase, *phrase]
    torch.testing.assert_close(sampling(once), plain_logits(model, once, None))
    assert plain_logits(model, twice, None)[7] > 9 and sampling(twice)[7] == 0
    torch.manual_seed(0)
    assert list(generation.generate(model, [1, 7, 7], 20, None, 0.8)).count(7) < 15
    assert list(generation.generate(model, [1, 7, 7], 20, None, 0)) == [7] * 20  # greedy text is the model's own


@pytest.mark.parametrize("end", [".\n\n", ". "])
def test_with_no_prompt_it_starts_from_a_token_that_training_saw(end):
    Path("toy.txt").write_bytes(toy_text().replace(".\n", end).encode())
    prepare.main(["--input", "toy.txt", "--vocab_size", "300"])
    run = checkpoint.load_run(fit("run"))
    assert run.opening in run.tokens("train") and run.opening != ord("\n")
    with run.model.wte.register_forward_pre_hook(lambda _, args: contexts.append(args[0][0].tolist())):
        contexts = []
        run.generate(max_new_tokens=1)
    assert contexts[-1] == [run.opening]
    older = {name: value for name, value in load(run.path).items() if name != "opening"}
    torch.save(older | {"format_version": 1}, "older.pt")
    assert end == ". " or checkpoint.load_run("older.pt").opening == run.opening


@pytest.mark.slow
def test_a_prompt_takes_escapes_and_redirected_text_is_utf8(run):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = script("sample.py", "run", r"--start=زبان\n\ta\\nb", "--max_new_tokens=0", env=env)
    assert done.stdout == "زبان\n\ta\\nb\n"
