import math
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY

import compare
import jobs
import programs
import records
import report
import reproduce
import runlog
import study
import verdict
from cli import InputError
from settings import experiment
from study import Point

START = Point(learning_rate=0.004, muon_lr=0.01, weight_decay=1.0, dropout=0.2)


@pytest.fixture(autouse=True)
def code(monkeypatch):
    """The digests of the code, for a test to edit. The study is planned dozens of times, so the rest is cached."""
    resolved, resolve = {}, jobs.resolve

    def resolve_once(files, flags):
        key = repr((files, flags))
        resolved[key] = resolved.get(key) or resolve(files, flags)
        return resolved[key]

    monkeypatch.setattr(jobs, "resolve", resolve_once)
    monkeypatch.setattr(jobs, "Dataset", cache(jobs.Dataset))
    digests = {"model.py": "first"}
    monkeypatch.setattr(runlog, "_code", lambda cfg, files: dict(digests))
    monkeypatch.setattr(programs, "depths", lambda cfg: [cfg.n_layer])
    return digests


def searched(target, start=START, best_step=5):
    """Search a bowl around a target, and return what was found and what was tried."""
    tried = []

    def trial(p):
        tried.append(p)
        decay = p.weight_decay * p.muon_lr / (target.weight_decay * target.muon_lr)
        bpb = math.log(p.muon_lr / target.muon_lr) ** 2 + math.log(decay) ** 2 + (p.dropout - target.dropout) ** 2
        return {"val_bpb": bpb, "best_step": best_step, "config": {"max_iters": 10}}

    return study.search(start, trial), tried


def test_a_search_that_starts_at_the_best_takes_seven_trials():
    best, tried = searched(START)
    assert best == START and len(set(tried)) == len(tried) == 7


@pytest.mark.parametrize("best_step", [5, 10])
@pytest.mark.parametrize("target", [Point(0.032, 0.08, 0.5, 0.4), Point(0.001, 0.0025, 1.0, 0.0)])
def test_a_search_widens_until_it_passes_the_best(target, best_step):
    best, tried = searched(target, best_step=best_step)
    assert best == target and len(set(tried)) == len(tried) > 7
    assert min(p.muon_lr for p in tried) < best.muon_lr < max(p.muon_lr for p in tried)
    assert min(p.dropout for p in tried) >= 0


def pretend(job, toy, stack_dropout):
    """Write the job's record without training. The stack likes the given dropout, the others 0.1."""
    cfg = job.cfg
    bpb = 2 + abs(cfg.dropout - (stack_dropout if cfg.program == "stack" else 0.1))
    bpb += 0.25 * (cfg.program == "shuffle") + cfg.seed / 100 + abs(math.log2(cfg.weight_decay / 2.5)) / 1000
    record = {"config": asdict(cfg), "seed": cfg.seed, "fingerprint": toy.fingerprint, "stride": 8, "order": [0]}
    record |= {"best_step": 6, "train_bpb": 1, "block_passes": 9, "parameters": 9, "seconds": 9}
    record |= {"hardware": "none", "torch": "2", "code": job._code, "command": job._command}
    record["curve"] = [{"step": i, "train_bpb": 3 - i, "val_bpb": bpb + 2 - i} for i in (1, 2)]
    for split in ["val"] if "--trial" in job.scoring else ["val", "test"]:
        record |= {f"{split}_bpb": bpb, f"{split}_stretch_bits": [bpb] * 64, f"{split}_bytes": 64}
    records.write(job.record, record)


def pretend_study(toy, out, stack_dropout):
    while todo := [job for job in study.plan(TINY, out) if job.ready and not job.finished()]:
        for job in todo:
            pretend(job, toy, stack_dropout)
    return study.plan(TINY, out)


def test_the_study_tunes_on_a_seed_of_its_own_and_reports_fresh_ones(toy):
    out = Path("out")
    first = study.plan(TINY, out)
    assert not any(job.ready for job in first if "_tuned" in job.name or "_size" in job.name or "_trial02" in job.name)
    done = {job.record.stem: job for job in pretend_study(toy, out, stack_dropout=0.3)}
    assert all(job.finished() for job in done.values())
    assert all((job.cfg.seed == 0) == ("_trial" in job.name) for job in done.values())
    assert all(job.scoring == ["--trial"] for job in done.values() if job.cfg.seed == 0)
    assert [done[f"{name}-seed3"].cfg.dropout for name in verdict.FINALS] == [0.3, 0.3, 0.1, 0.1]
    assert done["baseline_long-seed1"].cfg.max_iters * 3 == 12 * 3.5  # shuffle's mean depth is 3.5 of 3 blocks

    report.write(out)
    page = (out / "results.md").read_text("utf-8")
    assert "| `shuffle_tuned` − `baseline_tuned` | +0.2500 ± 0.0000 |" in page
    assert "| random order, at depth | `shuffle` − `sorted` | +0.2500 ± 0.0000 |" in page
    assert "| tuned | 1.000 | +0.2500 ± 0.0000 |" in page
    assert page.count("| +0.2500 | [+0.2500, +0.2500] |") == 3  # one for each size
    assert (out / "figures/cpu-scarcity.png").exists() and (out / "figures/cpu-memorization.png").exists()
    with pytest.raises(InputError, match="other settings"):
        study.plan([*TINY, "--n_embd=32"], out)


def test_where_the_shared_recipe_wins_its_runs_are_made_once(toy):
    planned = pretend_study(toy, Path("out"), stack_dropout=0.2)
    assert sorted(job.cfg.seed for job in planned if job.name.startswith("baseline+")) == [1, 2, 3]
    assert {job.name for job in planned if "_tuned" in job.name} == {"loop_tuned", "shuffle_tuned"}
    found = verdict.Study(Path("out"), "cpu")
    assert [(r["seed"], r["config"]["dropout"]) for r in found.finals["baseline_tuned"]] == [
        (s, 0.2) for s in (1, 2, 3)
    ]
    assert [r["config"]["dropout"] for r in found.finals["shuffle_tuned"]] == [0.1] * 3
    assert len(found.best_by_size()) == 3


@pytest.mark.slow
def test_after_an_edit_the_study_is_redone_or_marked_and_keeps_nothing_of_the_old_search(toy, code):
    out = Path("out")
    pretend_study(toy, out, stack_dropout=0.3)
    code["model.py"] = "second"
    for job in study.plan(TINY, out, reuse=True):
        assert job.finished()
        job._mark()
    assert "`shuffle_tuned` † | 3 |" in verdict.Study(out, "cpu").blocks()["finals cpu"]

    first = study.plan(TINY, out)
    assert not any(job.finished() for job in first) and first[0]._status() == "redo, as its code changed: model.py"
    pretend(next(job for job in first if job.name.startswith("loop+") and job.cfg.seed == 2), toy, 0.2)
    half_done = verdict.Study(out, "cpu")
    assert [r["seed"] for r in half_done.samplers["loop"]] == [1]
    assert "**Left out:** seeds of `loop`" in half_done.blocks()["study cpu"]

    study._set_aside(pretend_study(toy, out, stack_dropout=0.2))
    assert (out / "records/cpu/study/superseded/baseline_tuned-seed1.json").exists()
    text = verdict.Study(out, "cpu").blocks()["study cpu"]
    assert "†" not in text and "differ" not in text.replace("difference", "")


def test_the_tuned_configs_are_what_the_study_ran():
    for name, (ran, *_) in verdict.Study(report.DOCS, "cpu").finals.items():
        job = jobs.make([f"config/{name}.py", "--scale=cpu"], 1, Path("out"))
        assert experiment(asdict(job.cfg)) == experiment(ran["config"])


def test_the_scarcity_figure_has_the_sign_of_its_table():
    found = verdict.Study(report.DOCS, "cpu")
    found.draw_scarcity(figure := verdict.Figure())
    table = [float(line["shuffle − baseline"]) for line in found.scarcity_lines()]
    assert list(figure.axes[0].lines[0].get_ydata()) == pytest.approx(table, abs=1e-4)


def test_the_same_study_plans_at_full_scale(toy):
    planned = {job.name: job.cfg for job in study.plan(["--dataset=toy", "--scale=full"], Path("out"))}
    assert (planned["shuffle_trial01"].muon_lr, planned["shuffle_trial01"].n_embd) == (0.02, 320)
    assert planned["baseline_long"].max_iters == 11_250
    whole = toy.meta["train_tokens"]
    assert {cfg.train_tokens for name, cfg in planned.items() if "_size" in name} == {whole // 16, whole // 4, whole}
    sizes = {(c.train_tokens, c.max_iters) for name, c in planned.items() if "_size" in name}
    for size, steps in sizes:  # less text is seen no more often
        assert steps == pytest.approx(5000 * size / whole, abs=1)
    with pytest.raises(InputError, match="its own rows"):
        reproduce.main(["--study", "loop"])


def test_the_bootstrap_is_paired_and_matches_the_normal_interval():
    rng = np.random.default_rng(0)
    text, gaps = rng.normal(9000, 500, 64), rng.normal(40, 30, 64)

    def row(bits):
        return [{"seed": 1, "fingerprint": "d", "stride": 8, "val_stretch_bits": bits, "val_bytes": 64 * 4000}]

    mean, half = gaps.mean() / 4000, 1.96 * gaps.std() / 8 / 4000
    assert compare.bootstrap(row(text + gaps), row(text)) == pytest.approx((mean - half, mean + half), abs=half / 20)


def test_val_is_read_off_at_a_given_train_bpb():
    record = {"curve": [{"train_bpb": t, "val_bpb": v} for t, v in [(3, 3.2), (2, 2.6), (1, 2.8)]]}
    assert [verdict.val_at(record, level) for level in (3, 2.5, 1.25)] == pytest.approx([3.2, 2.9, 2.75])
