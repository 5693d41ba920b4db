import math
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

import records
import reproduce
from cli import InputError
from ladder import chart, rungs
from model import GPT
from settings import Config

SMALL = "--dataset=toy --device=cpu --dtype=float32 --compile=False --n_layer=2 --min_depth=1 --max_depth=4".split()


@pytest.fixture
def small(toy, monkeypatch):
    monkeypatch.setattr(rungs, "_RUNGS", {8: (1, 8, 8), 16: (2, 16, 8)})
    monkeypatch.setattr(rungs, "_WIDEST_LOOP", 8)
    return toy


@pytest.mark.parametrize(
    "useful_epochs, best_decay, expected",
    [(60, 0.3, (60, 0.3)), (120, 0.075, (120, 0.075)), (10_000, 1.2, (240, 1.2))],
)
def test_the_search_stops_where_val_does_or_at_four_times_the_steps(useful_epochs, best_decay, expected):
    def trial(epochs, decay):
        bpb = 2 + 1 / min(epochs, useful_epochs) + abs(math.log(decay / best_decay))
        return {"val_bpb": bpb, "best_step": epochs, "config": {"max_iters": epochs}}

    assert rungs._search(trial, 240) == expected
    assert rungs._search(trial, 60) == (60, best_decay)


def test_a_longer_run_that_overfits_is_given_more_decay():
    known = {(60, 0.3): (2.0, 60), (120, 0.3): (2.01, 70), (120, 0.6): (1.9, 120)}

    def trial(epochs, decay):
        bpb, best = known.get((epochs, decay), (3.0, epochs))
        return {"val_bpb": bpb, "best_step": best, "config": {"max_iters": epochs}}

    assert rungs._search(trial, 240) == (120, 0.6)


def test_every_rung_has_the_proportions_of_the_post(toy, monkeypatch):
    monkeypatch.setattr(rungs, "Dataset", lambda _: SimpleNamespace(meta={"vocab_size": 2048, "train_tokens": 1.8e6}))
    planned = rungs._plan("64,96,128,192,320", "1", ["--dataset=toy"], Path("out"))
    assert [job.name for job in planned if job.ready] == [
        f"{method}_epochs60_decay0.3" for method in ("shuffle", "loop", "baseline")
    ]
    assert [job.cfg.n_embd for job in planned if job.name.startswith("loop_width")] == [64, 96]
    ladder = [job.cfg for job in planned if job.name.startswith("shuffle_width")]
    for cfg in ladder:
        parameters = sum(p.numel() for p in GPT(cfg.model_config(2048)).parameters())
        per_epoch = cfg.train_tokens / (cfg.batch_size * cfg.block_size)
        assert cfg.n_layer == 8 and parameters / cfg.train_tokens == pytest.approx(6, abs=0.05)
        assert 60 <= cfg.max_iters / per_epoch < 61
        assert cfg.muon_lr * cfg.weight_decay * per_epoch == pytest.approx(0.3, rel=0.01)
    assert [cfg.block_size for cfg in ladder] == [128, 192, 256, 512, 1024]
    assert all(getattr(ladder[-1], key) == getattr(Config, key) for key in ("n_embd", "n_head", "batch_size"))


def pretend(job, toy):
    """Write the job's record without training. Only shuffling can use 120 epochs, and it gains with width."""
    cfg = job.cfg
    long = cfg.max_iters * cfg.batch_size * cfg.block_size / cfg.train_tokens >= 120
    bpb = 2 + (0.5 - 0.1 * long - cfg.n_embd / 32) * (cfg.program == "shuffle")
    record = {"config": asdict(cfg), "seed": cfg.seed, "fingerprint": toy.fingerprint, "stride": 8}
    record |= {"best_step": cfg.max_iters, "train_bpb": 1, "block_passes": 9, "parameters": cfg.n_embd * 10**5}
    record |= {"hardware": "none", "torch": "2", "command": job._command}
    still_falling = 0.02 * (cfg.program == "shuffle")
    record["curve"] = [{"step": 1, "val_bpb": bpb + still_falling}, {"step": cfg.max_iters, "val_bpb": bpb}]
    for split in ["val"] if "--trial" in job.scoring else ["val", "test"]:
        record |= {f"{split}_bpb": bpb, f"{split}_stretch_bits": [bpb] * 64, f"{split}_bytes": 64}
    records.write(job.record, record)


def test_the_lowest_rungs_settings_are_carried_up_and_charted(small, monkeypatch):
    out, drawn, draw = Path("out"), [], chart._draw
    while todo := [job for job in rungs._plan("8,16", "1,2", SMALL, out) if job.ready and not job.finished()]:
        for job in todo:
            assert (job.cfg.seed == 0) == (job.scoring == ["--trial"]) == ("_epochs" in job.name)
            pretend(job, small)
    monkeypatch.setattr(chart, "_draw", lambda *args: drawn.append(draw(*args)) or drawn[0])
    chart._write(out, -0.03)
    lines = drawn[0].axes[0].lines
    assert list(lines[0].get_ydata()) == pytest.approx([0.15, -0.1])
    assert [list(line.get_ydata()) for line in lines if "the post's" in line.get_label()] == [[-0.03]]
    page = (out / "records/cpu/ladder/README.md").read_text("utf-8").splitlines()
    assert "| no (-0.020), no (-0.020) | -0.1000 ± 0.0000 |" in next(
        row for row in page if "`shuffle_width16` |" in row
    )
    assert "| yes, yes |" in next(row for row in page if "`baseline_width16` |" in row)
    with pytest.raises(InputError, match="other settings"):
        rungs._plan("8", None, [*SMALL, "--dropout=0.1"], out)


def test_a_cheaper_ladder_keeps_the_longer_trials_but_not_their_settings(small, monkeypatch):
    def run(plan, *_):
        while todo := [job for job in plan() if job.ready and not job.finished()]:
            pretend(todo[0], small)

    monkeypatch.setattr(reproduce.jobs, "run", run)
    monkeypatch.setattr(reproduce.report, "write", lambda out: None)
    folder, trials = Path("results/records/cpu/ladder"), []
    for limit, epochs in ([], 120), (["--epochs=60"], 60):
        reproduce.main(["--ladder=16", *limit, *SMALL])
        assert chart._epochs(records.read(folder / "shuffle_width16-seed1.json")) == epochs
        trials.append({path.name for path in folder.glob("search/*.json")})
    assert trials[0] == trials[1] and "shuffle_epochs120_decay0.3-seed0.json" in trials[1]
    (folder / "search/stray.json").touch()
    reproduce.main(["--ladder=16", "--epochs=240", *SMALL])  # not cut short
    assert [path.name for path in folder.glob("search/superseded/*")] == ["stray.json"]


@pytest.mark.parametrize(
    "args, cause",
    [
        ("--ladder 100", "some of the widths 64,96"),
        ("--ladder --n_embd=32", "sets n_embd itself"),
        ("--epochs 60", "add --ladder"),
        ("--ladder --study", "its own runs"),
        ("--ladder --dataset=toy", "more than toy has"),
    ],
)
def test_a_ladder_that_cannot_be_climbed_is_refused(toy, args, cause):
    with pytest.raises(InputError, match=cause):
        reproduce.main(args.split())


def test_a_lead_is_held_against_the_nearest_trial_that_it_extends():
    def trial(flags, bpb):
        record = {"command": f"python train.py {flags}", "seed": 0, "fingerprint": "", "stride": 1, "block_passes": 1}
        record |= {"val_bpb": bpb, "val_stretch_bits": [bpb], "val_bytes": 1, "hardware": "none", "torch": "2"}
        return [record | {"config": {"max_iters": 2}, "curve": [{"step": 1, "val_bpb": bpb}]}]

    search = {"short": trial("--steps=1", 3), "long": trial("--steps=2", 2)}
    leads = {"both": trial("--steps=2 --swap --kl", 1.25), "kl": trial("--steps=2 --kl", 1.5)}
    both, kl = chart._leads(leads, search).splitlines()[2:4]
    assert both.startswith("| `both` | `kl` | `--swap` |") and "| 1.2500 | -0.2500 |" in both
    assert kl.startswith("| `kl` | `long` | `--kl` |") and "| 1.5000 | -0.5000 |" in kl
