"""A file that may be the user's is never replaced, unless the user names it."""

import re
from pathlib import Path

import pytest
import torch
from conftest import TINY, fit, resume, toy_text

import compare
import evaluate
import prepare
import reproduce
import train
from support.cli import InputError

MINE = b'{"mine": true}'


def refused(path, action):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(MINE)
    with pytest.raises(InputError, match=f"{re.escape(Path(path).name)}.*") as error:
        action()
    assert "move or delete" in str(error.value) and Path(path).read_bytes() == MINE


@pytest.mark.parametrize("name", ["train.bin", "val.bin", "meta.json"])
def test_in_a_datasets_folder(toy, name):
    refused(f"data/pydoc/{name}", lambda: train.main([*TINY, "--dataset=pydoc"]))
    refused(f"data/poems/{name}", lambda: prepare.main(["--input", "toy.txt", "--dataset", "poems"]))


@pytest.mark.parametrize("name", ["ckpt.pt", "best.pt", "log.csv", "result.json", "curves.png", "source"])
def test_in_a_folder_without_our_checkpoint_even_with_overwrite(toy, name):
    refused(f"new/{name}", lambda: fit("new", "--overwrite"))


def test_nanogpts_checkpoint_is_not_taken_for_ours(toy):
    Path("out").mkdir()
    torch.save({"model": {}, "config": {}}, "out/ckpt.pt")
    with pytest.raises(InputError, match="ckpt.pt is in the way"):
        fit("out", "--overwrite")


def test_overwriting_clears_the_old_run_and_moves_its_code_aside(run):
    for name in "maps.png", "source/notes.py", "sampler.py", "notes.txt":
        (run / name).write_bytes(MINE)
    fit("run", "--overwrite")
    assert all((run / name).read_bytes() == MINE for name in ("source.old/notes.py", "sampler.py.old", "notes.txt"))
    assert not (run / "maps.png").exists() and not (run / "source/notes.py").exists()
    refused("run/best.pt", lambda: fit("run", "--overwrite"))
    assert (resume(run, "--max_iters=13") / "best.pt.old").read_bytes() == MINE


def test_a_run_that_dies_at_its_first_step_can_be_overwritten(toy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(train, "losses", None)
        fit("run")
    assert (fit("run", "--overwrite") / "result.json").exists()


@pytest.mark.draws
def test_a_named_file_is_written_if_its_suffix_is_right_and_a_page_only_with_our_marker(run):
    for name in "a.json", "a.svg", "notes.txt":
        Path(name).write_bytes(MINE)
    reproduce.main(["--record", "run", "a.json", "--trial"])
    compare.main(["run", "a.json", "--out=a.svg"])
    assert b"<svg" in Path("a.svg").read_bytes()
    for main, args in (reproduce.main, "--record run notes.txt"), (compare.main, "run a.json --out=notes.txt"):
        with pytest.raises(InputError, match="must end in"):
            main(args.split())
    assert Path("notes.txt").read_bytes() == MINE
    refused("out/results.md", lambda: reproduce.main(["baseline", *TINY, "--out=out"]))


def test_a_picture_beside_a_lone_checkpoint_takes_a_free_name(run):
    Path("explain.png").write_bytes(MINE)
    (run / "best.pt").rename("best.pt")
    evaluate.main(["best.pt", "--explain"])
    assert Path("explain.png").read_bytes() == MINE and Path("explain-2.png").exists()


def test_a_text_may_lie_in_its_own_datasets_folder():
    Path("data/poems").mkdir(parents=True)
    Path("data/poems/a.txt").write_bytes(toy_text().encode())
    for _ in range(2):
        prepare.main(["--input", "data/poems"])
    assert Path("data/poems/a.txt").read_bytes() == toy_text().encode()
