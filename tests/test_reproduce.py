import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, fit, load, result, toy_text

import bench
import checkpoint
import compare
import prepare
import reproduce
import train
from extras.analysis import jobs, pairing, records, report
from settings import Config
from support import folder, hardware, scoring
from support import log as runlog
from support.cli import InputError
from support.configurator import parse_args

SAMPLER = """
import programs

@programs.sampler
def mine(cfg, rng):
    return [2, 1, 0]

program = "mine"
"""


def record(seed, val_bpb):
    return {"seed": seed, "fingerprint": "d", "stride": 8, "val_bpb": val_bpb, "kind": "static", "config": {}}


def write_config(name, more=""):
    Path(f"{name}.py").write_text("".join(f"{k} = {v!r}\n" for k, v in parse_args(Config, TINY)[1].items()) + more)


def table_of(out="results"):
    """The CPU table's first cells, and all of its text."""
    text = report.blocks(Path(out))["table cpu"]
    return re.findall(r"^\| (`.*?) \|", text, re.MULTILINE), text


def launch_here(path, command, threads):
    """jobs.launch, less the seconds that a new process takes to import torch."""
    with open(path / "output.txt", "a") as output, redirect_stdout(output):
        try:
            {"train.py": train, "reproduce.py": reproduce}[command[0]].main(command[1:])
        except InputError as error:
            print(error)
            return Mock(poll=lambda: 1)
    return Mock(poll=lambda: 0)


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    monkeypatch.setattr(hardware, "matmul_peak", lambda device, dtype: 1e9)
    monkeypatch.setattr(runlog, "draw_curves", lambda folder: None)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(jobs, "_POLL_SECONDS", 0)


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(jobs, "launch", launch_here)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report.figures, "draw", lambda *args: None)
    monkeypatch.setattr(reproduce, "_wanted", lambda row, seed: ("test_bytes",))


def test_the_default_plan_is_the_posts_table():
    planned = reproduce.plan([], None, [], ["--scale=full"], Path("out"))
    short, long = "baseline shuffle baseline_decay loop spectral".split(), "shuffle_5m loop_2layer shared_ffn".split()
    expected = [f"{row}-seed{seed}" for seed, rows in enumerate([short + long, short, short], 1) for row in rows]
    assert [job.record.stem for job in planned] == expected and planned[2].cfg.weight_decay == 0.75
    assert [job.name for job in planned if "ensemble" in job.wanted] == ["shuffle_5m"]
    assert "baseline_decay" not in [job.name for job in reproduce.plan([], None, [], ["--scale=cpu"], Path("out"))]


def test_a_sweep_is_a_grid_of_trials():
    planned = reproduce.plan(["loop"], "0", ["dropout=0,0.1", "muon_lr=1e-2"], ["--compile=False"], Path("out"))
    assert [job.name for job in planned] == ["loop+dropout=0.0+muon_lr=0.01", "loop+dropout=0.1+muon_lr=0.01"]
    assert all(job.stages() == ["train"] for job in planned)
    with pytest.raises(InputError, match="did you mean 'dropout'"):
        reproduce.plan(["loop"], "0", ["dropot=0"], [], Path("out"))


def test_a_flag_may_have_its_value_after_a_space(capsys):
    reproduce.main(["--dropout", "0.1", "--compile", "False", "--spectral", "loop", "--seeds", "2", "--plan"])
    assert capsys.readouterr().out.split()[0] == "loop+dropout=0.1+spectral=True-seed2"


def test_the_most_telling_rows_run_first_and_only_on_gpus_that_work(toy, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda name: torch.device("cuda:1"))
    monkeypatch.setattr(hardware, "pick_dtype", lambda name, device: "float32")
    monkeypatch.setattr(hardware, "usable_gpus", lambda: ["cuda:1", "cuda:3"])
    monkeypatch.setattr(jobs, "run", run := Mock(return_value=0))
    reproduce.main(["--scale=full", "--dataset=toy"])
    todo, slots, *_ = run.call_args.args
    assert [job.name.partition("+")[0] for job in todo[:4]] == ["baseline", "shuffle", "baseline_decay", "loop"]
    assert len(todo) == 18 and slots == ["cuda:1", "cuda:3"]


def test_no_scoring_holds_up_a_training_and_val_is_recorded_at_once(toy, monkeypatch):
    def launch(path, command, threads):
        calls.append((command[0], len(list(Path("out").rglob("*.json")))))
        return launch_here(path, command, threads)

    monkeypatch.setattr(jobs, "launch", launch)
    calls, planned = [], reproduce.plan(["baseline", "loop"], "2", [], TINY, Path("out"))
    assert jobs.run(planned, ["cpu"], 1, float("inf")) == 0 and not any(job.stages() for job in planned)
    assert calls == [("train.py", 0), ("train.py", 1), ("reproduce.py", 2), ("reproduce.py", 2)]


def test_it_carries_on_past_a_failure_skips_what_is_done_and_reports(toy, here, capsys):
    for name, keys in {"baseline": "", "shuffle_5m": "program = 'shuffle'", "broken": "learning_rate = 1e30"}.items():
        write_config(name, keys)
    with pytest.raises(InputError, match="1 of 3 runs failed"):
        reproduce.main(["broken.py", "baseline.py", "shuffle_5m.py", "--seeds", "1", "--jobs", "2"])
    assert re.search("FAILED   broken-seed1.*not finite", capsys.readouterr().out)

    saved = records.read(Path("results/records/cpu/shuffle_5m-seed1.json"))
    assert saved["val_bpb"] == pytest.approx(result(next(Path("runs").glob("*/shuffle_5m*")))["val_bpb"])
    assert sum(saved["test_stretch_bits"]) / toy.meta["test_bytes"] == pytest.approx(saved["test_bpb"], rel=1e-3)
    assert f"{saved['ensemble']['val_bpb']:.4f}" in Path("results/results.md").read_text("utf-8")
    assert table_of()[0] == ["`baseline`", "`shuffle_5m`", "`ensemble`"]
    assert "not paired: kind ensemble against static" in table_of()[1]
    assert len(list(Path("results/figures").iterdir())) == 4

    reproduce.main(["baseline.py", "--seeds", "1", "--plan"])
    assert capsys.readouterr().out.split()[-1] == "finished"
    write_config("baseline", "dropout = 0.1")
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    reproduce.main(["baseline.py", "--seeds", "1", "--plan"])
    assert "config or dataset changed: dropout was 0.2, data/toy was prepared differently" in capsys.readouterr().out


def test_after_an_edit_the_earlier_run_stays_beside_the_new_one_and_is_never_pooled(toy, here, no_figures, capsys):
    def call(order, *args):
        write_config("mine", SAMPLER.replace("[2, 1, 0]", order))
        reproduce.main(["mine.py", *args])
        return capsys.readouterr().out

    call("[2, 1, 0]", "--seeds", "1")
    control = records.read(Path("results/records/cpu/mine-seed1.json"))
    assert "started" not in call("[2, 1, 0]  # a comment", "--seeds", "1")

    said = call("[1, 0]", "--seeds", "1,2", "--reuse")
    assert "reused, though its code changed: config/mine.py" in said and "started  mine-seed1" not in said
    names, text = table_of()
    assert names == ["`mine config/mine.py=A` †", "`mine config/mine.py=B`"] and "† Trained before a change" in text

    said = call("[1, 0]", "--seeds", "1,2")
    assert "started  mine-seed1 (redo beside the earlier run" in said and "started  mine-seed2" not in said
    (names, text), edited = table_of(), records.read(Path("results/records/cpu/mine-seed1.json"))
    assert names == ["`mine config/mine.py=A`", "`mine config/mine.py=B` †"] and "=A` | 2 |" in text
    assert f"| {edited['val_bpb'] - control['val_bpb']:+.4f} (one seed) [" in text and "the post" not in text
    assert result(control["config"]["out_dir"])["val_bpb"] == pytest.approx(control["val_bpb"])

    compare.main(["results/records/cpu/mine~1-seed1.json", edited["config"]["out_dir"]])
    assert re.search(r"^-    return \[2, 1, 0\]\n\+    return \[1, 0\]$", capsys.readouterr().out, re.M)
    assert "started" not in call("[2, 1, 0]", "--seeds", "1")  # taken back
    assert records.read(Path("results/records/cpu/mine-seed1.json"))["val_bpb"] == control["val_bpb"]
    assert len(list(Path("results/records/cpu").iterdir())) == 3


def test_a_run_is_not_scored_by_code_that_was_edited_while_it_trained(toy, monkeypatch, capsys):
    def launch_and_edit(*args):
        process = launch_here(*args)
        write_config("mine", SAMPLER.replace("2, 1, 0", "1, 0"))
        return process

    write_config("mine", SAMPLER)
    monkeypatch.setattr(jobs, "launch", launch_and_edit)
    (job,) = reproduce.plan(["mine.py"], "1", [], [], Path("out"))
    assert jobs.run([job], ["cpu"], 1, float("inf")) == 1
    assert "mine.py changed since it trained" in capsys.readouterr().out and "test_bpb" not in job.record.read_text()


def test_it_waits_for_a_training_that_holds_the_folder_and_then_uses_its_work(toy, monkeypatch, capsys):
    (job,) = reproduce.plan(["loop"], "2", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "launch", launch := Mock(side_effect=launch_here))
    other, polls = ExitStack(), iter(range(100))
    other.enter_context(folder.hold(job.first_folder))

    def sleep(seconds):
        if next(polls) == 3:
            assert not launch.called
            other.close()
            fit(job.first_folder, "config/loop.py", "--seed=2")

    monkeypatch.setattr(jobs, "time", Mock(sleep=sleep, monotonic=time.monotonic))
    assert jobs.run([job], ["cpu"], 1, float("inf")) == 0
    assert [call.args[1][0] for call in launch.call_args_list] == ["reproduce.py"]
    assert not job.stages() and "is in use" in capsys.readouterr().out


def test_time_running_out_stops_only_the_training_loop(toy, monkeypatch):
    (job,) = reproduce.plan(["loop"], "1", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "launch", lambda *args: Mock(poll=lambda: None))
    monkeypatch.setattr(jobs, "_interrupt", interrupt := Mock())
    job.first_folder.mkdir(parents=True)
    log = job.first_folder / "log.csv"
    log.write_text("step,loss\n5,1\n")  # from an earlier call
    os.utime(log, (1, 1))
    monkeypatch.setattr(job, "folder", lambda: job.first_folder)
    task = jobs._Task(job, "train", "cpu", 1)
    assert task.advance(in_time=True)
    assert task.advance(in_time=False) and not interrupt.called  # it is starting up
    log.write_text("step,loss\n12,1\n")
    assert task.advance(in_time=False) and not interrupt.called  # it is at its final scoring
    log.write_text("step,loss\n5,1\n")
    assert task.advance(in_time=True) and not interrupt.called
    assert task.advance(in_time=False) and task.advance(in_time=False) and interrupt.call_count == 1


@pytest.mark.slow
def test_with_no_time_at_all_each_call_gets_further_and_nothing_is_lost(toy, capsys):
    (job,) = reproduce.plan(["loop"], "1", ["max_iters=300"], TINY, Path("out"))
    steps = []
    for _ in range(2):
        assert jobs.run([job], ["cpu"], 1, deadline=0) == 0
        steps.append(load(job.first_folder / "ckpt.pt")["step"])
    assert 0 < steps[0] < steps[1] < 300 and "1 runs unfinished" in capsys.readouterr().out
    whole = json.loads((fit("whole", "config/loop.py", "--max_iters=300") / "result.json").read_text())
    assert jobs.run([job], ["cpu"], 1, deadline=float("inf")) == 0
    assert f"resuming at step {steps[1]}" in (job.first_folder / "output.txt").read_text()
    saved = records.read(job.record)
    assert not job.stages() and "test_bpb" not in saved and saved["val_bpb"] == pytest.approx(whole["val_bpb"])


def test_on_windows_a_run_is_stopped_in_the_way_that_lets_it_save(monkeypatch):
    (job,) = reproduce.plan(["loop"], "1", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "sys", Mock(platform="win32"))
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock())
    jobs._interrupt(process := jobs.launch(job.first_folder, ["train.py"], 1))
    assert popen.call_args.kwargs["creationflags"] == 512 and not process.terminate.called
    process.send_signal.assert_called_once_with(1)


def test_the_benchmark_does_without_the_module_that_windows_lacks(monkeypatch):
    assert 1e7 < bench._peak_memory(torch.device("cpu")) < 1e11 or sys.platform == "win32"
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delitem(sys.modules, "bench")
    fresh = importlib.import_module("bench")
    monkeypatch.setattr(fresh, "sys", Mock(platform="win32"))
    result = json.loads((ROOT / "docs" / "records/bench-cpu.json").read_text())
    result["rows"][0]["peak_memory_gb"] = fresh._peak_memory(torch.device("cpu"))
    assert "| not measured |" in report.benchmark(result)


def test_differences_are_paired_by_seed():
    assert [pairing.t_quantile(df) for df in (1, 2, 9)] == pytest.approx([12.706, 4.303, 2.262], abs=0.002)
    baseline = [record(3, 4.0), record(1, 2.0), record(2, 3.0)]
    other = [record(1, 1.9), record(2, 2.8), record(3, 3.7), record(4, 9.0)]
    assert pairing.gaps(other, baseline) == pytest.approx([-0.1, -0.2, -0.3])
    assert pairing.over_seeds(pairing.gaps(other, baseline)) == "[-0.4484, +0.0484]"
    assert pairing.over_seeds([0.1]) == "(one seed)"
    assert pairing.mean_and_spread(baseline, "val_bpb") == "3.0000 ± 1.0000"


def test_a_job_reuses_only_what_matches_it(toy, monkeypatch):
    (job,) = reproduce.plan(["loop"], "2", [], TINY, Path("out"))
    record = ["--record", str(fit(job.first_folder, "config/loop.py", "--seed=2")), str(job.record)]
    reproduce.main([*record, "--trial"])
    assert job.stages() == ["score"] and job.folder() == job.first_folder
    with monkeypatch.context() as patch:  # as if the default had been edited
        patch.setattr(Config, "ema_decay", 0.5)
        assert job.stages() == ["train", "score"] and job.folder() != job.first_folder
    reproduce.main(record)
    assert not job.stages()
    saved, job.reuse = records.read(job.record), True
    for code in saved["code"] | {"model.py": "other"}, {}:  # the first release kept none
        assert not job.matches(saved | {"code": code}) and job.matches(saved | {"code": code}, reuse=True)
        assert not records.alike(saved | {"code": code}, saved)
    for past in {"fine_tuned_from": "a.pt"}, {"changes": [{"step": 7, "what": "dropout", "from": 0.5, "to": 0.2}]}:
        records.write(job.record, saved | past)
        assert job.stages() and not records.alike(saved | past, saved)
    records.write(job.record, saved)
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    assert "train" in job.stages() and job.folder() != job.first_folder


def test_a_figure_stands_beside_the_posts_only_at_its_context_and_stride(toy, here, no_figures, monkeypatch):
    monkeypatch.setattr(scoring, "POST_CONTEXT", 8)
    monkeypatch.setattr(scoring, "compares_with_post", lambda dataset, block_size, val_bytes: block_size >= 8)
    write_config("shuffle", "scale = 'full'\nn_head = 2\nprogram = 'shuffle'")
    reproduce.main(["shuffle.py", "--seeds=1"])
    saved = records.read(Path("results/records/full/shuffle-seed1.json"))
    run = checkpoint.load_run(saved["config"]["out_dir"])
    rows = report.load(Path("results"), "full")
    cells = {name: report.cells(name, rows) for name in report.ROWS}
    for split in "test", "val":
        bits = scoring.token_bits(run.model, toy.tokens(split), run.order, 8, 8)
        expected = scoring.bpb(bits, toy.tokens(split), toy.tokenizer)
        assert cells["shuffle"][f"{split} bpb"] == f"{expected:.4f}" != f"{saved[f'{split}_bpb']:.4f}"
    assert cells.pop("shuffle")["val − the post's"] == f"{expected - 1.5779:+.4f}"
    assert [line["val bpb"] for line in cells.values()] == ["not run"] * 8
    assert "the post's val" not in report.cells("shuffle", {"shuffle": [saved]})


def test_an_older_record_has_the_posts_stride_only_if_it_had_its_context():
    hour, small = (
        records.read(ROOT / f"docs/records/cpu/{name}-seed1.json") for name in ("record/record_hour", "loop")
    )
    assert records.as_post(hour)["val_bpb"] == 1.51205 and "test_bpb" not in records.as_post(hour)
    assert records.as_post(small) is None


def test_the_bootstrap_is_paired_and_matches_the_normal_interval():
    rng = np.random.default_rng(0)
    text, noise = rng.normal(100, 30, 64), rng.normal(1, 2, 64)
    a, b = ([record(1, 0) | {"val_stretch_bits": bits, "val_bytes": 64}] for bits in (text + noise, text))
    half = 1.96 * noise.std() / 8
    assert pairing.bootstrap(a, b) == pytest.approx((noise.mean() - half, noise.mean() + half), abs=0.03)


def test_seeds_of_different_settings_are_not_averaged():
    Path("records/cpu").mkdir(parents=True)
    for seed, width in (1, 64), (2, 32), (3, 64):
        content = record(seed, 2.0) | {"format_version": 1, "config": {"seed": seed, "n_embd": width}}
        Path(f"records/cpu/loop-seed{seed}.json").write_text(json.dumps(content))
    rows = records.load(Path("records/cpu"))
    assert [[r["seed"] for r in rows[name]] for name in ("loop", "loop*")] == [[1, 3], [2]]


def test_rows_are_named_by_what_differs_and_other_code_is_pointed_out():
    model = records.read(ROOT / "docs" / "records/cpu/baseline-seed1.json")
    for row, dropout, digest in ("baseline", 0.1, "ab12"), ("baseline", 0.3, "ab12"), ("loop", 0.3, "cd34"):
        (job,) = reproduce.plan([row], "1", [], [*TINY, f"--dropout={dropout}"], Path("results"))
        assert "dropout" not in job.name  # so many flags do not fit a file name
        code = {"model.py": digest, "programs.py": row, "trainer.py": "ef56"}  # as a release wrote them
        records.write(job.record, model | {"config": vars(job.cfg), "command": job.command, "code": code})
    names, text = table_of()
    assert sorted(names) == ["`baseline dropout=0.1`", "`baseline dropout=0.3`", "`loop dropout=0.3`"]
    assert "from `baseline dropout=0.3`" in text and "Every row has `dataset=toy " in text
    assert "The rows differ in model.py" in text and "programs.py" not in text
    assert "programs.py" not in records.differences([row[0] for row in records.load(job.record.parent).values()])
    assert not re.search("ab12|cd34|\\+[0-9a-f]{8}", text)


def test_a_dataset_with_no_test_split_is_scored_on_val_and_counts_as_finished(toy, here, monkeypatch):
    def open_without_test(*args):
        data = open_dataset(*args)
        data.meta["test_tokens"] = 0
        return data

    open_dataset = checkpoint.Run.dataset
    monkeypatch.setattr(checkpoint.Run, "dataset", open_without_test)
    (job,) = reproduce.plan(["shuffle_5m"], "2", [], TINY, Path("results"))
    assert jobs.run([job], ["cpu"], 1, float("inf")) == 0 and not job.stages()
    assert "test_bpb" not in job.record.read_text() and "not scored" in table_of()[1]


def test_compare_shows_what_differs_and_pairs_only_what_it_may(toy, capsys):
    runs = {"a": [], "b": ["--dropout=0.5"], "a2": ["--seed=2"], "b2": ["--dropout=0.5", "--seed=2"]}
    val = {name: json.loads((fit(name, *flags) / "result.json").read_text())["val_bpb"] for name, flags in runs.items()}
    shutil.copytree("b", "stopped")
    Path("stopped/result.json").unlink()
    with pytest.raises(InputError, match="stopped is unfinished, at step 12 of 12"):
        reproduce.main(["--record", "stopped", "stopped.json"])
    edited = records.of_run(Path("a"))
    records.write(Path("text.json"), edited | {"fingerprint": "other", "code": edited["code"] | {"model.py": "ab12"}})
    records.write(Path("stride.json"), edited | {"stride": 3, "config": edited["config"] | {"block_size": 6}})
    for key, value in {"context": 256, "kind": "adaptive"}.items():
        assert pairing.gap([edited | {key: value}], [edited]).startswith(f"not paired: {key} {value} against")

    capsys.readouterr()
    compare.main(["stopped", *runs, "text.json", "stride.json"])
    first, no_copy, *tables = capsys.readouterr().out.split("\n\n")
    tables = [first, *tables[:2]]
    assert no_copy == "model.py differs, but no copy of it was found for text.json."
    differs, scores, pooled = ({line.split()[0]: line.split()[1:] for line in t.splitlines()[1:]} for t in tables)
    assert differs.keys() == {"dropout", "seed", "block_size", "data", "model.py"}
    assert differs["dropout"] == "0.5 0.2 0.5 0.2 0.5 0.2 0.2".split() and differs["model.py"] == list("AAAAABA")
    assert scores["b"][1:4] == [f"{val['b']:.4f}", "12", f"{val['b'] - val['a']:+.4f}"] and len(scores["b"]) == 6
    assert scores["stopped"][0] == "unfinished," and "luck" in scores["b2"]
    assert scores["text.json"][3:5] == scores["stride.json"][3:5] == ["not", "paired:"]
    assert " ".join(pooled["b"][-2:]) == pairing.over_seeds([val["b"] - val["a"], val["b2"] - val["a2"]])
    assert Path("runs/compare.png").exists()
    for args, cause in (["a", "a"], "only one run"), (["a", "missing"], "not a run's folder"):
        with pytest.raises(InputError, match=cause):
            compare.main(args)


def test_at_full_scale_the_four_telling_rows_train_first_and_any_subset_makes_a_table(monkeypatch):
    planned = reproduce.plan([], None, [], ["--scale=full"], Path("out"))
    first = ["baseline", "shuffle", "baseline_decay", "loop"]
    assert [job.record.stem for job in planned[:4]] == [f"{row}-seed1" for row in first]
    assert planned[2].cfg.weight_decay == 3 * planned[0].cfg.weight_decay
    assert "baseline_decay" not in [job.name for job in reproduce.plan([], None, [], ["--scale=cpu"], Path("out"))]

    stages = []
    monkeypatch.setattr(jobs._Task, "start", lambda task: stages.append(task.stage))
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0)
    jobs.run(planned, ["cpu"], 1, float("inf"))
    assert stages == ["train"] * len(planned) + ["score"] * len(planned)

    hour = records.read(ROOT / "docs/records/cpu/record/record_hour-seed1.json")
    for done in ["loop"], ["loop", "my_idea"], ["loop", "my_idea", "baseline"]:
        records.write(Path(f"out/records/full/{done[-1]}-seed1.json"), hour)
        text = report.blocks(Path("out"))["table full"]
        assert text.count("not run") == len(report.ROWS.keys() - done)
        assert re.search(r"`loop`.*\| 1024, 1024 \|.*\| 1.5120 \|.*\| 1.5842 \| -0.072\d \|", text)


@pytest.mark.slow
def test_a_full_scale_row_goes_through_a_stop_and_a_resume_to_its_record_and_page():
    """At the post's width and context."""
    Path("in").mkdir()
    for split, lines in ("train", 45), ("val", 3), ("test", 3):
        Path(f"in/{split}.txt").write_bytes(toy_text(lines, seed=len(split)).encode())
    prepare.main(["--input", "in", "--vocab_size", "256"])
    args = "baseline_decay --seeds=1 --scale=full --dataset=in --max_iters=2 --batch_size=1 --compile=False".split()
    reproduce.main([*args, "--device=cpu", "--hours=1e-4"])
    (run,) = Path("runs/results").iterdir()
    assert load(run / "ckpt.pt")["step"] == 1 and not Path("results/records").exists()
    reproduce.main([*args, "--device=cpu"])
    (saved,) = map(records.read, Path("results/records/full").iterdir())
    assert (saved["config"]["n_embd"], saved["context"]) == (320, 1024) and "probe" in saved
    assert "resuming at step 1" in (run / "output.txt").read_text()
    page = Path("results/results.md").read_text("utf-8")
    assert f"{saved['test_bpb']:.4f}" in page and page.count("not run |") == 8 and "max_iters=2" in page
