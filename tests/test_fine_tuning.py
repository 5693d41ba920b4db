"""Fine-tuning holds out nothing that an earlier run trained on, and never ends worse than it began."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import evaluated, output, refused
from conftest import SANDWICH, fit, load, prose, result, resume, stop_at

import prepare
import programs
import train
from checkpoint import load_run
from dataset import Dataset


def prepared(files, flags="", name="toy"):
    """The lines of train, and those that are held out."""
    shutil.rmtree("in", ignore_errors=True)
    Path("in").mkdir()
    for file, text in files.items():
        Path("in", file).write_bytes(text.encode())
    output(prepare, f"--input in --dataset {name} --vocab_size 270 {flags}")
    data = Dataset(name)
    trained, val, test = (
        set(data.tokenizer.decode(data.tokens(s)).splitlines()) - {"\t"} for s in "train val test".split()
    )
    return trained, val | test


def diary(*days, lines=12):
    return {f"day{i}.txt": prose(lines, i) for i in range(*days)}


def numbers(step, file):
    return {
        file: "\n".join(
            f'{{"text": "no {n}"}}' if file.endswith("jsonl") else f'"no {n}"' for n in range(0, 2000, step)
        )
    }


@pytest.mark.parametrize(
    "before, after, flags",
    [
        (diary(30), diary(30, lines=18), ""),
        (diary(30), {"all.txt": "".join(diary(32, -1, -1).values())}, ""),
        (numbers(2, "a.jsonl"), numbers(1, "a.jsonl"), ""),
        (numbers(2, "a.txt"), numbers(1, "a.txt"), "--shuffle"),
    ],
)
def test_nothing_that_the_parent_trained_on_is_held_out(before, after, flags):
    known, _ = prepared(before, flags)
    fit("parent", "--max_iters=1")
    shutil.rmtree("data/toy")
    trained, held_out = prepared(after, flags + " --tokenizer_from parent")
    assert held_out and not held_out & known and len(trained | held_out) == len("".join(after.values()).splitlines())


@pytest.mark.slow
def test_nor_what_its_parents_trained_on_and_a_leak_is_refused(capsys):
    first, _ = prepared(diary(20), "--val day0.txt --test day1.txt")
    fit("grandparent", "--max_iters=1")
    second, _ = prepared(diary(20, 40), "--tokenizer_from grandparent", "second")
    fit("parent", "--max_iters=1", "--dataset=second", "--init_from=grandparent")
    shutil.rmtree("grandparent")
    assert not prepared(diary(42), "--tokenizer_from parent", "third")[1] & (first | second)
    assert evaluated("parent --input in/day5.txt")["trained_on"] > 0.9
    with refused("too little"):
        prepared(diary(2, 20), "--tokenizer_from parent")
    with refused("day5.txt"):
        prepared(diary(42), "--val day5.txt --tokenizer_from parent")
    torch.save(load("parent/best.pt") | {"texts": []}, "sibling.pt")  # the same tokenizer, but no history
    prepared(diary(42), "--val day5.txt --tokenizer_from sibling.pt", "new")
    with refused("--tokenizer_from parent"):
        fit("child", "--dataset=new", "--init_from=parent")
    shutil.rmtree("data")
    prepared(diary(42), "--tokenizer_from parent")
    assert "could not be checked" in capsys.readouterr().err


@pytest.mark.parametrize("rate, improves", [(0.006, True), (3, False)])
def test_the_parent_competes_in_the_score_that_is_reported(toy, rate, improves):
    start = result(fit("parent", "--pointer=6", "--eval_context=40", "--max_iters=4"))["val_bpb"]
    found = result(fit("child", "--init_from=parent", "--eval_context=40", f"--learning_rate={rate}", "--max_iters=4"))
    assert found["parent"]["val_bpb"] == start == load_run("child").log[0]["val_bpb"]
    assert found["val_bpb"] < start if improves else found["val_bpb"] == start


@pytest.mark.slow
def test_the_ngram_counts_both_texts_unless_that_spoils_it(toy):
    fit("parent", "--ngram=0.5", "--max_iters=2")
    Path("in").mkdir()
    Path("in/train.txt").write_text(Path("toy.txt").read_text("utf-8").replace("the", "thy"), "utf-8")
    for name, val in ("helps", "thy heron sees thy stones.\n"), ("spoils", "the heron follows the river.\n"):
        Path("in/val.txt").write_text(val)
        output(prepare, "--input in --tokenizer_from parent --dataset " + name)
        found = result(fit(name, "--dataset=" + name, "--init_from=parent", "--learning_rate=0", "--muon_lr=0"))
        assert evaluated(name)["bpb"] == found["val_bpb"]
        assert np.sign(found["parent"]["val_bpb"] - found["val_bpb"]) == (name == "helps")


def test_the_dataset_and_the_sampler_are_inherited_unless_others_are_named(toy, monkeypatch):
    def child(parent, *args):
        return train.run(*args, init_from=parent, max_iters=1, batch_size=2, compile=False).cfg

    stop_at(7, "parent", "--program=shuffle")
    assert "--init_from=resume" in output(train, "--init_from=parent --max_iters=1 --compile=False")
    cfg = load_run().cfg
    assert (cfg.dataset, cfg.program, cfg.max_depth, cfg.train_tokens) == ("toy", "shuffle", 6, 0)
    assert child("parent", "config/loop.py").program == "loop"

    Path("mine.py").write_text(SANDWICH.replace("sandwich", "shuffle").replace("4)", "cfg.spectral_start)"))
    with monkeypatch.context() as patch:
        patch.setattr(programs, "SAMPLERS", dict(programs.SAMPLERS))
        fit("own", "mine.py", "--n_layer=4")
    with refused("sampler of its own"):
        child("own")
    assert child("own", "mine.py").spectral_start == 2  # which stands for an option of the user's own


def test_a_sampler_that_copies_the_config_passes_on_no_other_option(toy):
    Path("mine.py").write_text("import dataclasses\n" + SANDWICH.replace("4)", "dataclasses.replace(cfg).n_layer)"))
    fit("parent", "mine.py", "--n_layer=4", "--overwrite", "--muon_lr=0.05")
    cfg = train.run("mine.py", init_from="parent", max_iters=1, compile=False).cfg
    assert cfg.out_dir != "parent" and cfg.muon_lr != 0.05 and not result("parent")["fine_tuned_from"]


@pytest.mark.parametrize("config, depth", [("baseline", 3), ("shuffle", 15), ("loop", 15)])
def test_the_config_for_fine_tuning_improves_any_model_and_is_pointed_to(toy, config, depth):
    fit("parent", f"config/{config}.py")
    assert "config/finetune.py" in output(train, "--init_from=parent --max_iters=1 --compile=False")
    shown = output(train, "config/finetune.py --init_from=parent --out_dir=child --max_iters=4 --dtype=float32")
    found = result("child")
    assert found["val_bpb"] < found["parent"]["val_bpb"] and len(found["order"]) == depth
    assert "scale model" not in shown and "is not used" not in shown


# ---- A model that was trained on a built-in text, in a fresh clone ----

PLAYS = {title: prose(60, i) for i, title in enumerate(["HAMLET", *prepare.TEST_PLAYS, *prepare.VAL_PLAYS, "LEAR"])}


def publish(plays):
    contents = "".join(f"{title}\n" for title in plays)
    book = f"Contents\n{contents}" + "".join(f"\n\n{title}\n{text}" for title, text in plays.items())
    Path("book.txt").write_text(f"*** START OF THE PROJECT GUTENBERG\n{book}*** END OF THE PROJECT GUTENBERG", "utf-8")


@pytest.fixture
def shipped(monkeypatch):
    """The run, whose data is gone. Since it was trained, its text has been corrected."""
    monkeypatch.setenv("SHAKESPEARE_SOURCE", "book.txt")
    publish(PLAYS)
    fit("shipped", "--dataset=shakespeare", "--max_iters=1")
    shutil.rmtree("data")
    publish(PLAYS | {"HAMLET": PLAYS["HAMLET"].replace("the", "thy", 3)})


def test_another_edition_is_evaluated_with_the_models_tokenizer_but_not_resumed(shipped, capsys, monkeypatch):
    assert evaluated("shipped")["bpb"] == result("shipped")["val_bpb"] and "edition" in capsys.readouterr().err
    assert Dataset("shakespeare").tokenizer.spec != load("shipped/best.pt")["tokenizer"]
    with refused("changed"):
        resume("shipped", "--max_iters=2")
    monkeypatch.setattr(prepare, "VAL_PLAYS", ["LEAR"])
    output(prepare, "--dataset shakespeare")
    with refused("other plays"):
        evaluated("shipped")


def test_its_text_is_prepared_for_the_overlap_check_which_ignores_case_and_punctuation(shipped, capsys):
    Path("lear.txt").write_text(PLAYS["LEAR"].upper().replace(" ", ", "), "utf-8")
    Path("book.txt").rename("offline.txt")
    assert (
        evaluated("shipped --input lear.txt")["trained_on"] is None and "SHAKESPEARE_SOURCE" in capsys.readouterr().err
    )
    Path("offline.txt").rename("book.txt")
    with refused("too little"):
        output(prepare, "--input lear.txt --tokenizer_from shipped")


@pytest.mark.slow
def test_another_built_in_text_keeps_its_tokenizer_and_is_refused_if_it_overlaps(shipped, monkeypatch):
    splits = {"train": [("a", prose(60, 99))], "val": [("b", PLAYS["LEAR"])], "test": []}
    monkeypatch.setitem(prepare.BUILT_IN, "other", (lambda: splits, 270, prepare.GPT2_PATTERN))
    with refused("overlap"):
        fit("child", "--dataset=other", "--init_from=shipped")
    splits["val"] = [("b", prose(60, 98))]
    output(prepare, "--dataset other")
    name = output(prepare, "--dataset other --tokenizer_from shipped").split("wrote data")[1][1:15]
    assert (
        result(fit("child", f"--dataset={name}", "--init_from=shipped"))
        and Dataset("other").tokenizer.vocab_size == 270
    )
