import json
import time
from pathlib import Path

import pytest
from conftest import ROOT, TINY, fit, load

import ablation
import compare
import jobs
import measure
import prepare
import records
import report
import reproduce
from cli import InputError
from configurator import parse_args
from settings import Config


def record(seed, val_bpb):
    return {"seed": seed, "fingerprint": "d", "stride": 8, "val_bpb": val_bpb}


def test_the_default_plan_is_the_posts_table():
    planned = reproduce.plan([], None, [], ["--scale=full"], Path("out"))
    short = [f"{row}-seed{seed}" for row in ("baseline", "spectral", "loop", "shuffle") for seed in (1, 2, 3)]
    assert [job.record.stem for job in planned] == [*short, "shuffle_5m-seed1", "loop_2layer-seed1", "shared_ffn-seed1"]
    assert [job.name for job in planned if "--ensemble" in job.commands("cpu")[-1]] == ["shuffle_5m"]


def test_a_sweep_is_a_grid_of_trials():
    planned = reproduce.plan(["loop"], "0", ["dropout=0,0.1", "muon_lr=1e-2"], ["--compile=False"], Path("out"))
    assert [job.name for job in planned] == ["loop+dropout=0.0+muon_lr=0.01", "loop+dropout=0.1+muon_lr=0.01"]
    assert all("--trial" in job.commands("cpu")[-1] for job in planned)
    with pytest.raises(InputError, match="did you mean 'dropout'"):
        reproduce.plan(["loop"], "0", ["dropot=0"], [], Path("out"))


def test_it_carries_on_past_a_failure_skips_what_is_done_and_reports(toy, capsys):
    for name, keys in {"baseline": "", "shuffle_5m": "program = 'shuffle'", "broken": "learning_rate = 1e30"}.items():
        Path(f"{name}.py").write_text("".join(f"{k} = {v!r}\n" for k, v in parse_args(Config, TINY)[1].items()) + keys)
    with pytest.raises(InputError, match="1 of 3 runs failed"):
        reproduce.main(["broken.py", "baseline.py", "shuffle_5m.py", "--seeds", "1", "--jobs", "2"])
    assert "FAILED   broken-seed1" in capsys.readouterr().out

    saved = records.read(Path("results/records/cpu/shuffle_5m-seed1.json"))
    result = json.loads(next(Path("runs").glob("*/shuffle_5m*/result.json")).read_text())
    assert saved["val_bpb"] == pytest.approx(result["val_bpb"])
    assert sum(saved["test_stretch_bits"]) / toy.meta["test_bytes"] == pytest.approx(saved["test_bpb"], rel=1e-3)
    page = Path("results/results.md").read_text("utf-8")
    assert f"{saved['ensemble']['val_bpb']:.4f}" in page and "not run" in page
    assert len(list(Path("results/figures").iterdir())) == 4

    reproduce.main(["baseline.py", "--seeds", "1"])
    assert "started" not in capsys.readouterr().out
    with open("baseline.py", "a") as file:
        file.write("\ndropout = 0.1")
    reproduce.main(["baseline.py", "--seeds", "1", "--plan"])
    assert "config or dataset changed" in capsys.readouterr().out


def test_a_time_budget_stops_cleanly_and_the_next_call_goes_on(toy, monkeypatch, capsys):
    (job,) = reproduce.plan(["loop"], "1", ["max_iters=300"], TINY, Path("out"))
    with monkeypatch.context() as patch:  # time is up once the run is under way
        patch.setattr(time, "monotonic", lambda: 2 if (job.folder / "best.pt").exists() else 0)
        assert jobs.run(lambda: [job], ["cpu"], 1, deadline=1) == 0
    step = load(job.folder / "ckpt.pt")["step"]
    assert 0 < step < 300 and not job.finished() and "1 runs unfinished" in capsys.readouterr().out
    assert jobs.run(lambda: [job], ["cpu"], 1, deadline=float("inf")) == 0
    assert job.finished() and f"resuming at step {step}" in (job.folder / "output.txt").read_text()
    assert "test_bpb" not in records.read(job.record)


def test_differences_are_paired_by_seed():
    assert [compare.t_quantile(df) for df in (1, 2, 9)] == pytest.approx([12.706, 4.303, 2.262], abs=0.002)
    baseline = [record(3, 4.0), record(1, 2.0), record(2, 3.0)]
    other = [record(1, 1.9), record(2, 2.8), record(3, 3.7), record(4, 9.0)]
    assert compare.gaps(other, baseline) == pytest.approx([-0.1, -0.2, -0.3])
    assert compare.over_seeds(compare.gaps(other, baseline)) == "[-0.4484, +0.0484]"
    assert compare.over_seeds([0.1]) == "(one seed)"
    assert compare.mean_and_spread(baseline, "val_bpb") == "3.0000 ± 1.0000"


@pytest.mark.parametrize("name", ["README.md", "docs/results.md", "docs/record.md", "docs/speed.md"])
def test_the_docs_say_what_the_records_say(name):
    page = (ROOT / name).read_text("utf-8")
    assert report.fill(page, report.blocks(report.DOCS)) == page, "run python reproduce.py --report"
    assert report.fill(page, dict.fromkeys(report.blocks(report.DOCS), "other")) != page


def test_a_trial_is_held_against_the_one_that_it_extends():
    def trial(flags, bpb):
        run = {"command": f"python train.py a.py {flags} --seed=0", "hardware": "", "seconds": 60}
        return record(0, bpb) | run | {"val_stretch_bits": [bpb], "val_bytes": 1}

    runs = [("", 3), ("--a", 2.5), ("--b", 2), ("--a --c --d", 1), ("--a", 2.25), ("--a --b", 2)]
    lines = ablation.trial_lines({f"{i}_trial": trial(*run) for i, run in enumerate(runs)})
    assert [line.get("against") for line in lines] == [None, "0", "0", "1", "1", "4"]
    assert (lines[3]["adds"], lines[3]["difference"], lines[5]["difference"]) == ("`--c` `--d`", "-1.5000", "-0.2500")


def test_the_records_table_keeps_the_kinds_apart_and_says_what_was_not_run():
    adaptive = {"kind": "adaptive", "stride": 4, "val_bpb": 1.25, "test_bpb": 1.5, "val_seconds": 30}
    run = {"kind": "static", "test_bpb": 3.0, "seconds": 600, "hardware": "a CPU", "torch": "2", "config": {}}
    records.write(Path("records/cpu/record/record_cpu-seed1.json"), record(1, 2.0) | run | {"adaptive": adaptive})
    assert ablation.blocks(Path())["record"].splitlines()[2:5] == [
        "| `record_cpu` | static | 8 | 2.0000 | 3.0000 | 10.0 to train |",
        "| `record_cpu` | adaptive | 4 | 1.2500 | 1.5000 | 0.5 to score val |",
        "| `record` | static |  | not run |  |  |",
    ]


def test_a_job_reuses_only_what_matches_it(toy, monkeypatch):
    (job,) = reproduce.plan(["loop"], "1", [], TINY, Path("out"))
    fit(job.folder, "config/loop.py")
    measure.main([str(job.folder), str(job.record), "--trial"])
    assert not job.finished() and len(job.commands("cpu")) == 1  # only test is left to score
    with monkeypatch.context() as patch:  # as if the default had been edited
        patch.setattr(Config, "ema_decay", 0.5)
        patch.setattr(job.cfg, "ema_decay", 0.5)
        assert "--overwrite=True" in job.commands("cpu")[0]
    measure.main([str(job.folder), str(job.record)])
    assert job.finished()
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    assert not job.finished() and "--overwrite=True" in job.commands("cpu")[0]


def test_seeds_of_different_settings_are_not_averaged():
    Path("records/cpu").mkdir(parents=True)
    for seed, width in (1, 64), (2, 32), (3, 64):
        content = record(seed, 2.0) | {"format_version": 1, "config": {"seed": seed, "n_embd": width}}
        Path(f"records/cpu/loop-seed{seed}.json").write_text(json.dumps(content))
    rows = report.load(Path(), "cpu")
    assert [[r["seed"] for r in rows[name]] for name in ("loop", "loop*")] == [[1, 3], [2]]
