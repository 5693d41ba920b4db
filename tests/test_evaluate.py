import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ADDITIONS, fit, load, random_model, toy_text
from hypothesis import given
from hypothesis import strategies as st

import checkpoint
import evaluate
import prepare
import reproduce
from support import scoring
from support.cli import InputError


@pytest.fixture
def scored(capsys):
    def score(*args):
        capsys.readouterr()
        evaluate.main([*args, "--json"])
        return json.loads(capsys.readouterr().out)

    return score


@given(st.integers(1, 400), st.integers(1, 40), st.data())
def test_every_token_but_the_first_is_scored_once_at_any_stride(n, block_size, data):
    stride = data.draw(st.integers(1, block_size))
    spans = list(scoring.windows(n, block_size, stride))
    assert [i for _, first, end in spans for i in range(first, end)] == list(range(1, n))
    for start, first, end in spans:
        assert end - 1 - start <= block_size and (start == 0 or first - start == block_size - stride + 1)


@pytest.mark.parametrize("n, stride", [(2, 12), (9, 3), (50, 1), (50, 5), (50, 12)])
@pytest.mark.parametrize("changes", [{}, ADDITIONS])
def test_bits_match_one_forward_pass_per_token(monkeypatch, n, stride, changes):
    monkeypatch.setitem(scoring.BATCH_TOKENS, "cpu", 36)
    model, tokens, expected = random_model(**changes), torch.randint(37, (n,)), [0]
    for i in range(1, n):
        start = max(0, math.ceil((i - 12) / stride) * stride)
        logits = model(tokens[None, start:i], order=[2, 0, 2])[0][0, -1]
        expected.append(-logits.softmax(0)[tokens[i]].log2().item())
    np.testing.assert_allclose(scoring.token_bits(model, tokens.numpy(), [2, 0, 2], stride), expected, atol=1e-4)


def test_an_ensemble_is_the_mean_probability_and_sums_to_one():
    model, total = random_model(), 0
    for last in range(37):
        members = [scoring.token_bits(model, np.array([5, 9, last]), order, 4) for order in ([0], [2, 1], [1, 1])]
        mixed = 2 ** -scoring.mix(members)[-1]
        assert mixed == pytest.approx(np.mean([2 ** -bits[-1] for bits in members]), rel=1e-5)
        total += mixed
    assert total == pytest.approx(1, rel=1e-5)


def test_a_uniform_model_scores_its_known_bpb(run, toy, scored):
    state = load(run / "best.pt")
    state["model"]["wte.weight"].zero_()
    torch.save(state, "uniform.pt")
    for split, stride in ("val", "1"), ("test", "7"):
        expected = (toy.meta[f"{split}_tokens"] - 1) * math.log2(280) / toy.meta[f"{split}_bytes"]
        assert scored("uniform.pt", "--split", split, "--stride", stride)["bpb"] == pytest.approx(expected, rel=1e-6)


def test_the_default_is_the_runs_own_order_and_score(run, scored):
    result, default = json.loads((run / "result.json").read_text()), scored("run")
    assert (default["bpb"], default["orders"], default["kind"]) == (result["val_bpb"], [result["order"]], "static")
    assert result["order"] == [0, 1, 2] * (1 + int(np.argmin(result["val_bpb_by_loops"])))
    for loops, bpb in enumerate(result["val_bpb_by_loops"], 1):
        assert scored("run", "--stride", "16", "--order", ",".join("012" * loops))["bpb"] == bpb
    assert scored("run", "--programs", "3")["kind"] == "ensemble"


def test_any_text_is_scored_by_a_checkpoint_alone(run, toy, scored):
    size = toy.meta["val_bytes"]  # of which a user's text counts only those that are scored
    expected = pytest.approx(scored("run")["bpb"] * size / (size - toy.tokenizer.token_bytes[toy.tokens("val")[0]]))
    Path("val.txt").write_bytes(toy.tokenizer.decode(toy.tokens("val")).replace("\n", "\r\n").encode())
    Path("toy.txt").write_bytes(toy_text(seed=1).encode())
    prepare.main(["--input", "toy.txt"])
    assert scored("run/best.pt", "--input", "val.txt")["bpb"] == expected
    with pytest.raises(InputError, match="has changed"):
        scored("run")


def test_several_runs_make_an_ensemble_if_they_share_a_dataset(run, toy, scored):
    fit("other", "--seed=2", "--block_size=8", "--n_layer=2")
    tokens, runs = toy.tokens("val"), [checkpoint.load_run(name) for name in ("run", "other")]
    probs = np.mean([2 ** -scoring.token_bits(r.model, tokens, r.order, 4) for r in runs], axis=0)
    both = scored("run", "other")
    assert (both["kind"], both["stride"], both["orders"]) == ("ensemble", 4, [r.order for r in runs])
    assert both["bpb"] == pytest.approx(-np.log2(probs).sum() / toy.meta["val_bytes"], rel=1e-5)
    prepare.main(["--input", "toy.txt", "--dataset", "bytes", "--vocab_size", "256"])
    fit("third", "--dataset=bytes")
    with pytest.raises(InputError, match="different datasets"):
        scored("run", "third", "--input", "toy.txt")


@pytest.mark.parametrize("flag", ["--program=shuffle", "--spectral=True", "--shared_mlp=True"])
def test_adapting_helps_on_a_new_text_and_leaves_the_checkpoint_alone(toy, scored, flag):
    stored = (path := fit("run", flag) / "best.pt").read_bytes()
    Path("new.txt").write_text("QUINCE. Is all our company here?\n" * 20)
    static, adaptive = scored("run", "--input", "new.txt"), scored("run", "--input", "new.txt", "--adapt")
    assert adaptive["kind"] == "adaptive" and adaptive["bpb"] < 0.8 * static["bpb"]
    assert path.read_bytes() == stored


def test_a_record_keeps_the_adaptive_score_apart_from_the_static_one(run, scored):
    reproduce.main(["--record", "run", "record.json", "--adapt", "--trial"])
    record = json.loads(Path("record.json").read_text())
    assert record["val_bpb"] == pytest.approx(scored("run")["bpb"]) and "test_bpb" not in record["adaptive"]
    assert record["adaptive"]["val_bpb"] == pytest.approx(scored("run", "--adapt")["bpb"])


def test_each_work_gets_the_bits_of_its_own_tokens():
    works = [{"title": "a", "start": 0, "bytes": 2}, {"title": "b", "start": 3, "bytes": 10}]
    assert scoring.per_work(np.array([0.0, 1, 2, 3, 4]), works) == {"a": 1.5, "b": 0.7}


def test_impossible_requests_are_refused(run):
    for args, message in [
        ("--stride 17", "block_size=16"),
        ("--stride 0", "block_size=16"),
        ("--order 0,3", "out of range"),
        ("--order=-1", "out of range"),
        ("--order 0;1", "commas"),
        ("--programs 0", "at least 1"),
        ("--programs 100000000", "at most 1,000"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate.main(["run", *args.split()])


def test_several_files_are_each_scored_on_their_own(run, scored):
    texts = {"a.txt": toy_text(5, seed=1), "b.txt": toy_text(9, seed=2)}
    for name, text in texts.items():
        Path(name).write_bytes(text.encode())
    both, alone = scored("--input", *texts, "run"), {name: scored("run", "--input", name) for name in texts}
    assert both["works"] == {name: found["bpb"] for name, found in alone.items()}
    assert both["bpb"] * both["bytes"] == pytest.approx(sum(found["bpb"] * found["bytes"] for found in alone.values()))


@pytest.mark.parametrize("count", [0, 500])
def test_the_train_split_is_what_the_run_trained_on(toy, scored, monkeypatch, count):
    monkeypatch.setattr("support.validation.TRAIN_SAMPLE", 8192)
    result = json.loads((fit("run", f"--train_tokens={count}") / "result.json").read_text())
    found = scored("run", "--split", "train")
    assert (found["bpb"], found["tokens"]) == (result["train_bpb"], count or toy.meta["train_tokens"])


def test_the_advice_for_a_missing_dataset_works(run, scored):
    expected = scored("run")
    shutil.rmtree("data")
    with pytest.raises(InputError, match="--input FILE_OR_DIR --dataset toy --tokenizer_from RUN"):
        scored("run")
    prepare.main("--input toy.txt --dataset toy --tokenizer_from run".split())
    assert scored("run") == expected


def test_a_damaged_or_newer_checkpoint_is_refused(run):
    good = (run / "best.pt").read_bytes()
    at = good.index(load(run / "best.pt")["model"]["wte.weight"].numpy().tobytes())
    for content in b"", good[:5000], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
        Path("bad.pt").write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            checkpoint.load_run("bad.pt")
    torch.save(load(run / "best.pt") | {"format_version": 99}, "new.pt")
    with pytest.raises(InputError, match="newer"):
        checkpoint.load_run("new.pt")


@pytest.mark.parametrize("context, stride", [(13, 1), (30, 5), (1000, 6), (5, 2)])
def test_another_context_gives_the_bits_of_a_model_built_for_it(context, stride):
    model, wide = (random_model(**ADDITIONS | {"window": 2, "block_size": size}) for size in (12, 70))
    tokens, order, expected = torch.randint(8, (70,)), [2, 0], [0]
    states = wide.trunk(wide.wte(tokens[None]), order)
    for i in range(1, 70):
        if context < 12:
            start = max(0, math.ceil((i - context) / stride) * stride)
            logits = wide(tokens[None, start:i], order=order)[0]
        else:
            last = min(69, 12 + max(0, math.ceil((i - 12) / stride)) * stride)  # of the tokens scored together
            start = max(0, last - context)
            logits = wide.predict(states[:, start:i], tokens[None, start:i])
        expected.append(-logits[0, -1].softmax(0)[tokens[i]].log2().item())
    np.testing.assert_allclose(scoring.token_bits(model, tokens.numpy(), order, stride, context), expected, atol=1e-4)


def test_a_runs_context_reaches_all_of_its_scores(toy, scored):
    run = checkpoint.load_run(fit("run", "--pointer=6", "--eval_context=64"))
    reproduce.main(["--record", "run", "record.json", "--adapt"])
    record, near = json.loads(Path("record.json").read_text()), scored("run", "--context=16")
    assert (record["context"], scored("run")["context"], near["context"]) == (64, 64, 16)
    assert record["val_bpb"] == pytest.approx(scored("run")["bpb"]) != pytest.approx(near["bpb"])
    bits = sum(bits for _, bits in run.token_bits(toy.tokenizer.decode(toy.tokens("val"))))
    assert record["val_bpb"] == pytest.approx(bits / toy.meta["val_bytes"])
    assert record["test_bpb"] == pytest.approx(scored("run", "--split=test")["bpb"])
    adaptive = [scored("run", "--adapt", *flags)["bpb"] for flags in ([], ["--context=16"])]
    assert record["adaptive"]["val_bpb"] == pytest.approx(adaptive[0]) != pytest.approx(adaptive[1])


def test_only_a_pointer_sees_beyond_its_block_size(run, scored):
    with pytest.raises(InputError, match="only a pointer"):
        scored("run", "--context=17")
    with pytest.raises(InputError, match="only a pointer"):
        fit("other", "--eval_context=17")
    assert scored("run", "--context=6")["stride"] == 3


def test_a_users_text_is_divided_by_the_bytes_that_were_scored(run, scored):
    state = load(run / "best.pt")
    state["model"]["wte.weight"].zero_()
    torch.save(state, "uniform.pt")
    uniform = checkpoint.load_run("uniform.pt")
    assert len(uniform.tokenizer.encode(" theq")) == 2
    Path("a.txt").write_text(" theq")
    found = scored("uniform.pt", "--input", "a.txt")
    explained = scored("uniform.pt", "--input", "a.txt", "--explain")["own_order"]
    every = [uniform.score(" theq"), found["bpb"], found["works"]["a.txt"], explained]
    assert every == pytest.approx([math.log2(280)] * 4) and found["bytes"] == 1


def test_several_orders_are_scored_as_their_ensemble(run, toy, scored):
    model, val = checkpoint.load_run(run).model, toy.tokens("val")
    probs = np.mean([2 ** -scoring.token_bits(model, val, order, 8) for order in ([0, 1], [2, 2])], axis=0)
    found = scored("run", "--order", "0,1", "--order", "2,2")
    assert (found["kind"], found["orders"]) == ("ensemble", [[0, 1], [2, 2]])
    assert found["bpb"] == pytest.approx(-np.log2(probs).sum() / toy.meta["val_bytes"], rel=1e-5)


def test_a_run_from_python_gives_what_the_commands_give(run, scored):
    loaded, text = checkpoint.load_run(run), toy_text(4, seed=3)
    Path("a.txt").write_bytes(text.encode())
    found = scored("run", "--input", "a.txt", "--order=2,0", "--tokens")
    assert loaded.score(text, order=[2, 0]) == pytest.approx(found["bpb"]) != pytest.approx(loaded.score(text))
    assert loaded.token_bits(text, order="2,0") == [tuple(pair) for pair in found["by_token"]]
    assert loaded.explain() == scored("run", "--explain")
    assert [row["step"] for row in loaded.log] == list(range(1, 13)) and "val_bpb" in loaded.log[-1]
    texts = [loaded.generate("the", seed=seed, max_new_tokens=20) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert loaded.generate("the", seed=1, order=[], max_new_tokens=99) != loaded.generate(
        "the", seed=1, max_new_tokens=99
    )
    with pytest.raises(InputError, match="out of range"):
        loaded.score(text, order=[3])


def test_it_reads_whatever_prepare_reads(run, scored):
    stories = [toy_text(3, seed) for seed in range(4)]
    Path("in").mkdir()
    Path("in/a.jsonl").write_text("".join(json.dumps({"id": "x1", "story": story}) + "\n" for story in stories))
    text = "".join(story + "\t\n" for story in stories)  # each record is followed by the separator
    Path("b.txt").write_bytes(text.encode())
    found, plain = scored("--input", "b.txt", "in", "run"), checkpoint.load_run(run).score(text)
    assert list(found["works"].values()) == pytest.approx([plain, plain])
    assert scored("run", "--input", "in/a.jsonl", "--field", "STORY")["bpb"] == pytest.approx(plain)
    assert scored("run", "--input", "in/a.jsonl", "--raw")["bytes"] > found["bytes"] / 2 + 80


def test_a_loaded_run_is_ready_for_a_notebook(run):
    state = load(run / "best.pt")
    torch.save(state | {"order": [2, 2, 0]}, run / "best.pt")
    loaded, text = checkpoint.load_run(run), "the otter sees"
    tokens = loaded.encode(text)
    expected = loaded.model(tokens[None], order=[2, 2, 0])[0]
    for logits in loaded.logits(text)[None], loaded.logits(tokens[None]), loaded.model(tokens)[0]:
        assert torch.equal(logits, expected)
    assert torch.equal(loaded.logits(loaded.tokenizer.encode(text)), expected[0])
    assert loaded.model(tokens[:-1], tokens[1:])[1] == loaded.model(tokens[None, :-1], tokens[None, 1:])[1]
    assert not torch.equal(loaded.logits(text, order=[0, 1, 2]), expected[0])
    bits = torch.nn.functional.cross_entropy(expected[0, :-1], tokens[1:], reduction="sum") / math.log(2)
    assert bits.item() == pytest.approx(sum(bits for _, bits in loaded.token_bits(text)))
    assert "\n" not in repr(loaded) and len(repr(loaded)) < 120 and "shuffle" in repr(loaded)


def test_the_rounding_of_tf32_is_not_taken_for_an_edit(run):
    state = load(run / "best.pt")
    torch.save(state | {"check": [loss + 4e-3 for loss in state["check"]]}, run / "best.pt")
    assert checkpoint.load_run(run).faithful
