"""A run's folder holds no training text. What the n-gram and the overlap check need is under data/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, fit, prose, result, resume

import checkpoint
import evaluate
import prepare
import sample
from extras.corpus import lineage
from support.dataset import Dataset

NEW_TEXT = prose(5, seed=99)


def prepared(name, seed, *flags):
    Path(f"{name}.txt").write_bytes(prose(200, seed).encode())
    prepare.main(["--input", f"{name}.txt", "--vocab_size", "270", *flags])


@pytest.fixture
def private():
    prepared("toy", 0)
    return fit("runs/a", "--ngram=0.5", "--max_iters=2")


def assert_holds_no_text(folder, *datasets):
    stored = b"".join(path.read_bytes() for path in [folder, *folder.rglob("*")] if path.is_file())
    hashes = lineage.of_run(str(folder)).hashes
    assert len(hashes) > 100 and not any(value.tobytes() in stored for value in hashes[1:100])
    for data in map(Dataset, datasets):
        passage = np.array(data.tokens("train")[50:70])
        assert not any(passage.astype(kind).tobytes() in stored for kind in (np.uint16, np.int32, np.int64))
        assert data.tokenizer.decode(passage).encode() not in stored


def test_neither_a_run_nor_its_child_holds_text_or_hashes(private):
    prepared("more", 1, "--tokenizer_from", str(private))
    assert_holds_no_text(private, "toy")
    assert_holds_no_text(fit("runs/b", "--dataset=more", f"--init_from={private}", "--max_iters=2"), "toy", "more")
    assert str(Path.cwd()).encode() not in (private / "best.pt").read_bytes()


def test_the_ngram_is_found_from_anywhere_and_survives_preparing_again(private, tmp_path_factory, monkeypatch, capsys):
    expected, elsewhere = checkpoint.load_run(private).score(NEW_TEXT), tmp_path_factory.mktemp("elsewhere")
    outside = fit(elsewhere / "outside", "--ngram=0.5", "--max_iters=2")
    run, val_bpb = private.resolve(), result(private)["val_bpb"]
    with monkeypatch.context() as patch:
        patch.chdir(elsewhere)
        capsys.readouterr()
        evaluate.main([str(run), "--json"])
        assert json.loads(capsys.readouterr().out)["bpb"] == pytest.approx(val_bpb)
        assert result(resume(outside, "--max_iters=3"))["val_net_bpb"] and not Path("data").exists()
    prepared("toy", 7)
    monkeypatch.chdir(elsewhere)
    assert checkpoint.load_run(run).score(NEW_TEXT) == expected and "net alone" not in capsys.readouterr().err


def test_a_checkpoint_on_its_own_works_with_the_net_alone_and_says_so(private, capsys):
    with_ngram = checkpoint.load_run(private).score(NEW_TEXT)
    shutil.copy(private / "best.pt", "alone.pt")
    for folder in "data", "runs":
        shutil.rmtree(folder)
    Path("new.txt").write_bytes(NEW_TEXT.encode())
    for main, args in (evaluate.main, ["--input", "new.txt"]), (sample.main, ["--max_new_tokens=3"]):
        main(["alone.pt", *args])
        note = capsys.readouterr().err
        assert "net alone" in note and "--tokenizer_from alone.pt" in note and "edited" not in note
    alone = checkpoint.load_run("alone.pt")
    assert alone.faithful and alone.score(NEW_TEXT) > with_ngram

    prepared("more", 1, "--tokenizer_from", "alone.pt")
    capsys.readouterr()
    child = fit("child", "--dataset=more", "--init_from=alone.pt", "--max_iters=2")
    assert "overlap with it could not be checked" in capsys.readouterr().out
    assert len(checkpoint.load_run(child).model.ngram.tokens) == Dataset("more").meta["train_tokens"]

    prepared("toy", 0, "--tokenizer_from", "alone.pt")  # as the note advises
    assert checkpoint.load_run("alone.pt").score(NEW_TEXT) == with_ngram


def test_a_child_of_a_released_run_keeps_its_ngram_and_copies_no_text():
    shutil.copytree(ROOT / "tests/release/7654516", ".", dirs_exist_ok=True)
    parent = checkpoint.load_run("runs/ngram").model.ngram.tokens
    child = fit("child", "--n_embd=8", "--dataset=more", "--init_from=runs/ngram", "--max_iters=2")
    assert_holds_no_text(child, "toy", "more")
    assert_holds_no_text(resume("runs/ngram", "--max_iters=13") / "best.pt", "toy")
    shutil.rmtree("runs")
    shutil.rmtree("data/toy")
    counted = checkpoint.load_run(child / "ckpt.pt").model.ngram.tokens
    assert len(counted) == len(parent) + Dataset("more").meta["train_tokens"]


@pytest.mark.parametrize("known_lines, share", [(0, 0), (20, 0.5), (40, 1)])
def test_evaluate_says_how_much_of_a_text_the_model_trained_on(private, capsys, known_lines, share):
    lines = prose(200).splitlines(keepends=True)[:known_lines]
    Path("text.txt").write_bytes(("".join(lines) + prose(40 - known_lines, seed=5)).encode())
    capsys.readouterr()
    evaluate.main([str(private), "--input", "text.txt", "--json"])
    out, err = capsys.readouterr()
    found = json.loads(out)["trained_on"]
    assert (
        found == pytest.approx(share, abs=0.04) and f"{found:.0%} of this text is also in the model's training" in err
    )
