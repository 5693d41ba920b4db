"""Fine-tuning holds out nothing that a parent trained on, and never ends worse than it began."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import fit, load, prose, result, toy_text

import checkpoint
import prepare
from support.cli import InputError
from support.dataset import Dataset


def prepared(files, *flags, name="toy"):
    shutil.rmtree("in", ignore_errors=True)
    Path("in").mkdir()
    for file, text in files.items():
        Path("in", file).write_bytes(text.encode())
    prepare.main(["--input", "in", "--dataset", name, "--vocab_size", "270", *flags])
    data = Dataset(name)
    texts = {split: data.tokenizer.decode(data.tokens(split)) for split in ("train", "val", "test")}
    lines = {split: set(text.splitlines()) - {"\t"} for split, text in texts.items()}  # less the records' separator
    return lines["train"], lines["val"] | lines["test"]


def diary(days, lines=12):
    return {f"day{i}.txt": prose(lines, i) for i in days}


GROWN = {
    "more files": diary(range(33)),
    "renamed and reordered": {f"{99 - i}.md": text for i, text in enumerate(diary(range(33)).values())},
    "each file grew": diary(range(30), lines=18),
    "joined, with the new text first": {"all.txt": "".join(diary(range(32, -1, -1)).values())},
}


@pytest.mark.parametrize("grown", GROWN)
def test_nothing_that_the_parent_trained_on_is_held_out(grown, capsys):
    before, _ = prepared(diary(range(30)))
    fit("parent", "--max_iters=1")
    shutil.rmtree("data/toy")
    train, held_out = prepared(GROWN[grown], "--tokenizer_from", "parent")
    assert held_out and not held_out & before and "trained on also holds 0% of val" in capsys.readouterr().out
    assert train | held_out == set("".join(GROWN[grown].values()).splitlines())


def test_nor_short_rows_or_lines_of_a_list():
    for file, form, flags in ("a.jsonl", lambda n: json.dumps(f"no {n}"), []), ("a.txt", str, ["--shuffle"]):
        before, _ = prepared({file: "\n".join(form(n) for n in range(0, 2000, 2))}, *flags)
        fit("parent", "--max_iters=1", "--overwrite")
        _, held_out = prepared({file: "\n".join(form(n) for n in range(2000))}, *flags, "--tokenizer_from", "parent")
        assert len(held_out) > 100 and not held_out & before


def test_nor_what_its_parents_trained_on(capsys):
    first, _ = prepared(diary(range(20)))
    fit("grandparent", "--max_iters=1")
    second, _ = prepared(diary(range(20, 40)), "--tokenizer_from", "grandparent", name="second")
    fit("parent", "--max_iters=1", "--dataset=second", "--init_from=grandparent")
    shutil.rmtree("grandparent")
    assert not prepared(diary(range(42)), "--tokenizer_from", "parent", name="third")[1] & (first | second)
    shutil.copy("parent/best.pt", "alone.pt")
    shutil.rmtree("data")
    prepared(diary(range(42)), "--tokenizer_from", "alone.pt")
    assert "the training text of alone.pt (toy), alone.pt (second)" in capsys.readouterr().out


def test_text_that_leaks_all_the_same_is_refused():
    prepared(diary(range(30), lines=20), "--val", "day0.txt", "--test", "day1.txt")
    fit("parent", "--max_iters=1")
    with pytest.raises(InputError, match="too little for a val"):
        prepared(diary(range(2, 20), lines=20), "--tokenizer_from", "parent")
    named = diary(range(40), lines=20), "--val", "day5.txt", "--tokenizer_from"
    with pytest.raises(InputError, match=r"parent has trained on.*day5.txt"):
        prepared(*named, "parent")
    state = load("parent/best.pt")  # a run with the same tokenizer, which knows nothing of this text
    torch.save(state | {"fingerprint": "other", "texts": []}, "sibling.pt")
    prepared(*named, "sibling.pt", name="new")
    with pytest.raises(InputError, match="again with --tokenizer_from parent"):
        fit("child", "--dataset=new", "--init_from=parent")


@pytest.mark.parametrize("rate, improves", [(0.006, True), (3, False)])
def test_the_starting_weights_compete_and_both_figures_are_given(run, capsys, rate, improves):
    found = result(fit("child", "--init_from=run", f"--learning_rate={rate}", "--weight_decay=0", "--max_iters=4"))
    start = result(run)["val_bpb"]
    assert found["parent"]["val_bpb"] == start and (found["best_step"] > 0) == improves
    assert found["val_bpb"] < start if improves else found["val_bpb"] == start
    assert f"before fine-tuning, run scored {start:.4f}" in capsys.readouterr().out
    assert checkpoint.load_run("child").log[0]["step"] == 0


def test_checkpoints_compete_with_the_parent_in_the_score_that_is_reported(toy):
    fit("parent", "--pointer=6", "--window=3")
    found = result(fit("child", "--init_from=parent", "--eval_context=200", "--eval_interval=2"))
    scores = [row["val_bpb"] for row in checkpoint.load_run("child").log if "val_bpb" in row]
    assert (found["context"], found["stride"]) == (200, 8)
    assert scores[0] == found["parent"]["val_bpb"] and min(scores) == found["val_bpb"]


def test_a_child_is_never_worse_than_its_parent_even_where_the_new_text_spoils_the_ngram():
    Path("in").mkdir()
    for split, seed in ("train", 0), ("val", 1):
        Path(f"in/{split}.txt").write_bytes(toy_text(100, seed).encode())
    prepare.main(["--input", "in", "--dataset", "toy", "--vocab_size", "270"])
    fit("parent", "--ngram=0.5", "--max_iters=2")
    Path("in/train.txt").write_bytes(toy_text(300, 2).replace("the", "thy").encode())
    Path("in/val.txt").write_bytes(b"the otter sees the stones.\nthe heron follows the river.\n")
    prepare.main(["--input", "in", "--dataset", "other", "--tokenizer_from", "parent"])
    found = result(fit("child", "--dataset=other", "--init_from=parent", "--learning_rate=0", "--muon_lr=0"))
    assert found["val_bpb"] == found["parent"]["val_bpb"] < checkpoint.load_run("child").log[0]["val_bpb"]
