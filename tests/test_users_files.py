"""A file that we did not write is never replaced or deleted."""

import re
from pathlib import Path

import pytest
import torch
from conftest import TINY, fit, resume, toy_text
from matplotlib.figure import Figure

import compare
import evaluate
import prepare
import reproduce
import train
from support import files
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
    refused(f"data/toy/{name}", lambda: prepare.main(["--input", "toy.txt"]))  # in place of one of ours


@pytest.mark.parametrize("name", ["ckpt.pt", "best.pt", "log.csv", "result.json", "curves.png"])
def test_in_a_runs_folder_even_with_overwrite(run, name):
    for folder in "new", "run":
        refused(f"{folder}/{name}", lambda folder=folder: fit(folder, "--overwrite"))


def test_nanogpts_checkpoint_is_not_taken_for_ours(toy):
    Path("out").mkdir()
    torch.save({"model": {}, "config": {}}, "out/ckpt.pt")
    with pytest.raises(InputError, match="ckpt.pt is not a file that layershuffle wrote"):
        fit("out", "--overwrite")


def test_overwriting_takes_only_the_runs_own_files(run):
    Path("mine.py").write_text("from programs import sampler\nprogram = 'mine'\n@sampler\ndef mine(c, r): return [0]")
    theirs = [run / name for name in ("maps.png", "source/notes.py", "sampler.py", "best.pt.partial")]
    for path in theirs:
        path.write_bytes(MINE)
    fit("run", "--overwrite")
    assert all(path.read_bytes() == MINE for path in theirs) and not (run / "source/model.py").exists()
    refused("run/sampler.py", lambda: fit("run", "mine.py", "--overwrite"))
    (run / "best.pt").write_bytes(MINE)
    assert (resume(run, "--max_iters=13") / "best.pt.old").read_bytes() == MINE


def test_records_pages_and_pictures(run):
    refused("a.json", lambda: reproduce.main(["--record", "run", "a.json"]))
    refused("out/results.md", lambda: reproduce.main(["baseline", *TINY, "--out=out"]))
    refused("run/explain.png", lambda: evaluate.main(["run", "--explain"]))
    refused("a.svg", lambda: compare.main(["run", "./run/../run", "--out=a.svg"]))


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_our_own_picture_is_replaced_and_another_by_matplotlib_is_not(suffix):
    path = Path(f"a.{suffix}")
    for _ in range(2):
        files.save_picture(Figure(), path)
    Figure().savefig(path)
    with pytest.raises(InputError):
        files.save_picture(Figure(), path)
    Figure(figsize=(10, 4.2)).savefig("released.png", dpi=100)
    assert files.is_our_picture(Path("released.png"))


def test_a_text_may_lie_in_its_own_datasets_folder():
    Path("data/poems").mkdir(parents=True)
    Path("data/poems/a.txt").write_bytes(toy_text().encode())
    for _ in range(2):
        prepare.main(["--input", "data/poems"])
    assert Path("data/poems/a.txt").read_bytes() == toy_text().encode()
