import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import fit

import checkpoint
import evaluate
from extras.analysis import probes
from support.cli import InputError


def output(capsys, *args):
    capsys.readouterr()
    evaluate.main(["run", *args])
    return capsys.readouterr().out


@pytest.mark.draws
def test_the_probe_agrees_with_plain_scores(run, capsys):
    probe = json.loads(output(capsys, "--explain", "--order=0,1,2,1", "--json"))
    plain = [json.loads(output(capsys, f"--order={o}", "--stride=16", "--json"))["bpb"] for o in ("0,1,2,1", "0,2")]
    assert [probe["own_order"], probe["left_out"][1]] == pytest.approx(plain)
    assert sum(part["bpb"] for part in probe["copying"].values()) == pytest.approx(plain[0])
    assert (run / "explain.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="without --adapt"):
        output(capsys, "--explain", "--adapt")


def test_one_block_can_be_explained(toy, capsys):
    fit("run", "--n_layer=1")
    shown = output(capsys, "--explain")
    assert "in random orders    +0.0000" in shown
    assert re.search(r"by depth +\S+ at 1, \S+ at 2 \(never trained\)", shown)


def test_a_token_can_be_copied_only_from_its_own_window():
    #                  the first window, then one that starts at the 9
    tokens = np.array([1, 2, 1, 2, 2, 9, 1, 9, 1])
    assert probes.novelty(tokens, 5).tolist() == [0, 0, 1, 2, 1, 0, 0, 1, 2]


def test_only_a_copy_of_a_block_is_wholly_like_it(run, toy):
    loaded = checkpoint.load_run(run)
    torch.manual_seed(0)
    for p in loaded.model.blocks.parameters():
        torch.nn.init.normal_(p, std=0.3)
    loaded.model.blocks[2].load_state_dict(loaded.model.blocks[0].state_dict())
    likeness = probes.likeness(loaded, toy.tokens("val"))
    assert likeness[0][2] == pytest.approx(1, abs=1e-4) and abs(likeness[0][1]) < 0.5


def test_tokens_give_back_the_text_and_its_bits(run, capsys, monkeypatch):
    text = "the otter sees 日本\x1b.\n"
    Path("a.txt").write_bytes(text.encode())
    found = json.loads(output(capsys, "--tokens", "--json", "--input", "a.txt"))
    words, bits = zip(*found["by_token"], strict=True)
    assert "".join(words) == text and "日" in words and sum(bits) / found["bytes"] == pytest.approx(found["bpb"])
    plain = output(capsys, "--tokens", "--input", "a.txt")
    assert f"日[{bits[words.index('日')]:.1f}]" in plain and "\x1b" not in plain
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "m日\x1b[0m" in output(capsys, "--tokens", "--input", "a.txt")
