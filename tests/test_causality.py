"""A model that sees the future never gets a score."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ADDED, ADDITIONS, fit, random_model

import checkpoint
import evaluate
import reproduce
from model import Attention, Block
from support import scoring
from support.cli import InputError

TOKENS = torch.randint(37, (30,), generator=torch.Generator().manual_seed(0)).numpy()
LEAKS = {
    "a convolution with ordinary padding": lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a mean over positions": lambda x: x - x.mean(1, keepdim=True),
    "pairs of positions": lambda x: F.avg_pool1d(x.mT, 2, ceil_mode=True).mT.repeat_interleave(2, 1)[:, : x.size(1)],
    "a mean over the batch": lambda x: x - x.mean(0) / 2,  # where one window holds another's future
    "only late in the window": lambda x: torch.cat([x[:, :9], x[:, 9:].flip(1)], dim=1),
    "only early in the window": lambda x: torch.cat([x[:, :3].flip(1), x[:, 3:]], dim=1),
    "a convolution, with dropout left on": lambda x: F.dropout(x + 0.2 * F.avg_pool1d(x.mT, 3, 1, 1).mT),
    "only the last token": lambda x: x + 0.1 * x[:, -1:],
}


def leak_into_attention(monkeypatch, leak):
    """Behind the zero-initialized projection, so that a new model is still causal."""
    forward = Attention.forward
    monkeypatch.setattr(Attention, "forward", lambda self, x, rope: forward(self, leak(x), rope))


@pytest.mark.parametrize("changes", [{}, ADDITIONS])
@pytest.mark.parametrize("leak", LEAKS)
def test_each_kind_of_leak_is_caught(monkeypatch, leak, changes):
    leak_into_attention(monkeypatch, LEAKS[leak])
    with pytest.raises(InputError, match="sees the future"):
        scoring.token_bits(random_model(**changes), TOKENS, None, 6)


@pytest.mark.parametrize("flags", ["", f"{ADDED} --ngram=0.2"])
def test_training_stops_and_writes_no_result(toy, monkeypatch, capsys, flags):
    leak_into_attention(monkeypatch, LEAKS["a convolution with ordinary padding"])
    with pytest.raises(InputError, match="sees the future.*convolution"):
        fit("run", *flags.split())
    assert "step 5/12" in (shown := capsys.readouterr().out) and "bpb" not in shown
    assert not {"result.json", "best.pt"} & {path.name for path in Path("run").iterdir()}


def test_every_way_to_a_score_is_checked(run, monkeypatch):
    leak_into_attention(monkeypatch, LEAKS["a convolution with ordinary padding"])
    monkeypatch.setattr("support.stored._ROUNDING_NATS", 99)  # as if it had been trained with this edit
    loaded = checkpoint.load_run(run)
    options = [], ["--adapt"], ["--explain"], ["--programs=2"], ["--input", "toy.txt"]
    ways = [lambda flags=flags: evaluate.main(["run", *flags]) for flags in options]
    ways += [lambda: loaded.score("the otter sees"), lambda: loaded.token_bits("the otter sees"), loaded.explain]
    for way in *ways, lambda: reproduce.main(["--record", "run", "record.json"]):
        with pytest.raises(InputError, match="sees the future"):
            way()
    assert not Path("record.json").exists()


@pytest.mark.parametrize("changes", [{}, ADDITIONS])
def test_rounding_and_randomness_raise_no_false_alarm(monkeypatch, changes):
    model = random_model(**changes)
    with torch.autocast("cpu", torch.bfloat16):
        scoring.refuse_leak(model, TOKENS, [0, 1, 2] * 4)
    for length in 2, 3:
        scoring.refuse_leak(model, TOKENS[:length], None)
    forward, rng = Block.forward, torch.Generator().manual_seed(0)

    def noise(x):  # as from a kernel that adds in a random order
        return 2e-3 * torch.randn(x.shape, generator=rng)

    monkeypatch.setattr(Block, "forward", lambda self, x, rope: forward(self, F.dropout(x) + noise(x), rope))
    scoring.refuse_leak(model, TOKENS, None)
