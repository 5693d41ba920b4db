"""The step, the optimizers, the schedule and the samplers, each against a plain computation."""

import copy
import math
import re
import shutil
from collections import Counter
from itertools import permutations, product
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from conftest import ADDED, ROOT, after_step, assert_same_run, fit, load, result, resume, stop_at
from torch.testing import assert_close

import checkpoint
import muon
import programs
import train
from settings import Config
from system import InputError

pytestmark = pytest.mark.usefixtures("toy")


def log(run):
    return checkpoint.load_run(run).log


def watch(look, flags=""):
    """What look(training) gives after each step of a new run, in ./watched."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, ANY, lambda training: seen.append(copy.deepcopy(look(training))))
        fit("watched", "--overwrite", "--max_iters=6", *flags.split())
    return seen


def weights(training):
    return training.model.state_dict()


def gradients(training):
    return torch.cat([p.grad.flatten() for p in training.model.parameters() if p.grad is not None])


def test_a_run_learns_and_one_that_does_not_says_so(toy, capsys):
    counts = np.unique(toy.tokens("val"), return_counts=True)[1]
    unigram_bpb = -counts @ np.log2(counts / counts.sum()) / toy.meta["val_bytes"]
    flags = "--n_layer=1 --max_iters=150 --eval_interval=150 --dropout=0 --weight_decay=0.1 --learning_rate=0.02"
    bpb = result(fit("run", *flags.split()))["val_bpb"]
    shown = capsys.readouterr().out
    assert bpb < 0.6 * unigram_bpb and f"{bpb:.4f}" in shown and "guessing" not in shown
    fit("dead", "--max_iters=1")
    assert "guessing" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.stem)
def test_every_config_starts_from_a_uniform_guess(path):
    run = stop_at(1, "run", str(path), "--pointer=0", "--eval_context=0", "--min_loops=1")
    assert log(run)[0]["loss"] == pytest.approx(math.log(280), abs=0.1)


@pytest.mark.parametrize(
    "flags, tolerance",
    [
        ("--micro_batch_size=3", 1e-4),
        ("--eval_interval=2 --log_interval=99", 0),
        ("--dtype=bfloat16", 0.05),
        pytest.param("--dtype=float16", 0.05, marks=pytest.mark.slow),
    ],
)
def test_how_a_run_is_carried_out_leaves_its_gradients_alone(flags, tolerance):
    method = "--program=layerdrop --layerdrop=0.6 --spectral --dropout=0 "  # some of these orders are empty
    for plain, other in zip(watch(gradients, method), watch(gradients, method + flags), strict=True):
        assert (other - plain).norm() <= tolerance * plain.norm()


def test_all_methods_see_the_same_batches_from_the_same_weights(monkeypatch):
    def seen(*flags):
        def losses(model, idx, *args):
            found.extend([idx, *copy.deepcopy(model).parameters()])
            return plain(model, idx, *args)

        found = []
        monkeypatch.setattr(train, "losses", losses)
        stop_at(2, "run", "--overwrite", "--learning_rate=0", "--muon_lr=0", *flags)
        return found

    plain = train.losses
    baseline = seen()
    assert_close(baseline, seen("--program=shuffle", "--dropout=0.5", "--spectral"), rtol=0, atol=0)
    assert not baseline[0].equal(baseline[len(baseline) // 2]) and not baseline[0].equal(seen("--seed=2")[0])


def test_a_block_left_out_gets_no_update_and_no_decay():
    states = watch(weights, "--program=shuffle --max_depth=1")
    for before, after in zip(states, states[1:], strict=False):
        moved = {name.split(".")[1] for name in after if "blocks" in name and not after[name].equal(before[name])}
        assert len(moved) == 1


def test_the_schedule_the_average_and_the_logged_norm_follow_their_formulas():
    def look(training):
        groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
        assert groups[1]["betas"] == (0.5, 0.7)
        rates = [group["lr"] for group in groups]
        return rates, training.model.wte.weight, training.averaged_model.wte.weight, gradients(training).norm().item()

    rates, live, average, norms = zip(
        *watch(look, "--warmup_iters=2 --ema_decay=0.3 --beta1=0.5 --beta2=0.7 --grad_clip=0"), strict=True
    )
    factors = np.r_[0.5, 1, 0.05 + 0.95 * np.cos(np.arange(4) * np.pi / 8) ** 2]
    assert_close(np.array(rates), np.outer(factors, [0.005, 0.006, 0.006]))
    assert [row["lr"] for row in log("watched")] == pytest.approx(0.006 * factors)
    for t in range(1, 6):
        assert_close(average[t], live[t].lerp(average[t - 1], min(0.3, (1 + t) / (10 + t))))
    assert watch(gradients, "--grad_clip=0.01")[0].norm() == pytest.approx(0.01, rel=1e-3)
    assert log("watched")[0]["grad_norm"] == pytest.approx(norms[0], rel=1e-5)


def test_an_overflow_in_float16_skips_the_whole_step(monkeypatch):
    after_step(monkeypatch, 2, lambda training: training.model.norm.weight.register_hook(lambda g: g * math.inf))
    states = watch(weights, "--dtype=float16")
    assert_close(states[1], states[-1], rtol=0, atol=0)


@pytest.mark.slow
def test_a_pointer_learns_to_copy_what_the_blocks_cannot_see(monkeypatch):
    def losses(model, idx, targets, *args, plain=train.losses):
        rows = torch.randint(280, (16, 1)) * (torch.arange(17) % 4 == 0)  # a 0 0 0 a 0 0 0 ...
        repeat = torch.nn.functional.cross_entropy(model(rows[:, :-1])[0][:, -1], rows[:, -1])
        return plain(model, rows[:, :-1], rows[:, 1:], *args) | {"repeat": repeat}

    monkeypatch.setattr(train, "losses", losses)
    flags = "--n_layer=1 --window=3 --dropout=0 --max_iters=100 --eval_interval=100".split()
    copying, guessing = (log(fit(f"run{n}", *flags, f"--pointer={n}"))[-1]["repeat"] for n in (8, 0))
    assert copying < math.log(280) / 2 < guessing


def test_muon_matches_torchs():
    def change(optimizer, **options):
        torch.manual_seed(0)
        params = [torch.randn(shape) for shape in [(48, 16), (16, 64), (16, 64)]]
        start = torch.nn.utils.parameters_to_vector(params)
        optimizer = optimizer(params, lr=0.02, weight_decay=0.25, **options)
        for _ in range(4):
            for p in params:
                p.grad = torch.randn_like(p)
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(params) - start

    theirs = change(torch.optim.Muon)  # which is in bfloat16
    assert (change(muon.Muon, dtype=torch.float32) - theirs).norm() < 0.02 * theirs.norm()


def test_a_parameters_optimizer_and_weight_decay_follow_from_its_shape():
    model = torch.nn.ParameterList(map(torch.ones, [(4, 8), (3, 4, 8), (8,), (1, 1, 8), (1, 8), ()]))
    model.table = torch.nn.Embedding(4, 8)
    homes = {
        p: f"{type(optimizer).__name__} {group['weight_decay']:g}"
        for optimizer in train.make_optimizers(model, Config(), "float32")
        for group in optimizer.param_groups
        for p in group["params"]
    }
    assert [homes[p] for p in model.parameters()] == ["Muon 0.25", "AdamW 0.25", *["AdamW 0"] * 4, "AdamW 0.25"]


class Adaptive(torch.optim.SGD):
    """Like Prodigy, it keeps its step size in the parameter group."""

    def step(self):
        for group in self.param_groups:
            group["d"] = 1.5 * group.get("d", 1)
            group["lr"] *= group["d"]
        super().step()


def test_resuming_keeps_the_state_in_an_optimizers_groups_and_takes_a_new_learning_rate(monkeypatch):
    monkeypatch.setattr(train, "make_optimizers", lambda model, cfg, _: [Adaptive(model.parameters(), cfg.muon_lr)])
    before = load(shutil.copytree(stop_at(7, "cut"), "frozen") + "/ckpt.pt")
    assert_same_run(fit("whole"), resume("cut"))
    assert_close(load(resume("frozen", "--muon_lr=0") / "ckpt.pt")["training"]["model"], before["training"]["model"])


@pytest.mark.parametrize(
    "flags",
    [
        "--program=shuffle --spectral --shared_mlp",
        pytest.param("--program=layerdrop --dtype=float16", marks=pytest.mark.slow),
        pytest.param(
            f"--program=loop --consistency=0.5 --ngram=0.3 --in_epochs --train_tokens=200 {ADDED}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_resuming_gives_the_uninterrupted_run_bit_for_bit(flags):
    assert load(stop_at(7, "cut", *flags.split()) / "ckpt.pt")["step"] == 7
    assert_same_run(fit("whole", *flags.split()), resume("cut"))


@pytest.mark.parametrize("step", [8, pytest.param(12, marks=pytest.mark.slow)])
def test_a_nan_stops_the_run_advises_starting_again_and_spares_the_last_checkpoint(run, monkeypatch, step):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="not finite.*[Ss]tart again"):
        after_step(patch, step, lambda training: training.model.wte.weight.data.fill_(math.nan))
        fit("nan", "--program=shuffle")
    assert_same_run(run, resume("nan"))


def test_the_best_logged_candidate_wins_with_no_margin(capsys):
    Path("mine.py").write_text(
        "from programs import sampler\n@sampler\ndef core(cfg, rng): return [0] + [1] * rng.integers(1, 5) + [2]"
    )
    run = checkpoint.load_run(fit("run", "mine.py", "--program=core"))
    scores = {name: bpb for name, bpb in run.log[-1].items() if name.startswith("order")}
    winner = min(scores, key=scores.get)
    assert len(scores) == 5 and "order 0 1 1 2" in scores and len(set(scores.values())) == 5
    assert run.log[-1]["val_bpb"] == scores[winner] == result("run")["best_bpb"]
    assert winner == "order " + programs.show(run.order, 3).replace(",", " ")
    assert re.search(f"{3 * 12 * 16**2:,} for Muon", capsys.readouterr().out)
    assert result(fit("fixed", "--program=shuffle", "--eval_order=1,1"))["order"] == [1, 1]


# Each sampler's orders of three blocks, listed so that each entry is as likely as any other.
SHUFFLES = [*product(range(3), repeat=2), *[(0,), (1,), (2,)] * 3]
ORDERS = {
    "stack": ["012"],
    "loop": ["012", "012012"],
    "loop_in_place": ["012", "001122"],
    "shuffle": SHUFFLES,
    "sorted": list(map(sorted, SHUFFLES)),
    "permute": list(permutations("012")),
    "layerdrop": ",0,1,2,01,02,12,012".split(","),
}


@pytest.mark.parametrize("name", ORDERS)
def test_a_sampler_draws_from_its_distribution_and_is_evaluated_in_its_manner(name):
    cfg = Config(program=name, n_layer=3, min_depth=1, max_depth=2, max_loops=2, layerdrop=0.5)
    rng = np.random.default_rng(0)
    counts = Counter(tuple(programs.draw(cfg, rng)) for _ in range(200 * len(ORDERS[name])))
    expected = Counter(tuple(map(int, order)) for order in 200 * ORDERS[name])
    assert counts == pytest.approx(expected, rel=0.25)
    if name == "shuffle":
        assert [len(order) for order in programs.ensemble(Config(program=name), 4)] == [16, 24, 32, 16]
    if "loop" in name:
        assert set(map(tuple, sum(programs.candidates(cfg), []))) == set(expected)
