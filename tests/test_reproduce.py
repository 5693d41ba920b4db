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

import pytest
import torch
from conftest import ROOT, TINY, fit, load

import ablation
import bench
import compare
import hardware
import jobs
import measure
import prepare
import records
import report
import reproduce
import runlog
import train
from cli import InputError
from configurator import parse_args
from ladder import chart
from settings import Config

SAMPLER = """
import programs

@programs.sampler
def mine(cfg, rng):
    return [2, 1, 0]

program = "mine"
"""


def record(seed, val_bpb):
    return {"seed": seed, "fingerprint": "d", "stride": 8, "val_bpb": val_bpb}


def write_config(name, more=""):
    Path(f"{name}.py").write_text("".join(f"{k} = {v!r}\n" for k, v in parse_args(Config, TINY)[1].items()) + more)


def table_of(out="results"):
    """The CPU table's first cells, and all of its text."""
    text = report.blocks(Path(out))["table cpu"]
    return re.findall(r"^\| (`.*?) \|", text, re.MULTILINE), text


def launch_here(job, command, threads):
    """jobs.launch, less the seconds that a new process takes to import torch."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with open(job.folder / "output.txt", "a") as output, redirect_stdout(output):
        try:
            {"train.py": train, "measure.py": measure}[command[0]].main(command[1:])
        except InputError as error:
            print(error)
            return Mock(poll=lambda: 1)
    return Mock(poll=lambda: 0)


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    monkeypatch.setattr(bench, "matmul_peak", lambda device, dtype: 1e9)
    monkeypatch.setattr(runlog, "draw_curves", lambda folder: None)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(jobs, "_POLL_SECONDS", 0)


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(jobs, "launch", launch_here)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report.figures, "draw", lambda *args: None)
    monkeypatch.setattr(reproduce, "_scoring", lambda row, seed: [])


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


def test_a_flag_may_have_its_value_after_a_space(capsys):
    reproduce.main(["--dropout", "0.1", "--compile", "False", "--spectral", "loop", "--seeds", "2", "--plan"])
    assert capsys.readouterr().out.split()[0] == "loop+dropout=0.1+spectral=True-seed2"


def test_the_most_telling_rows_run_first_and_only_on_gpus_that_work(toy, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda name: torch.device("cuda:1"))
    monkeypatch.setattr(hardware, "pick_dtype", lambda name, device: "float32")
    monkeypatch.setattr(hardware, "_usable_gpus", lambda: ["cuda:1", "cuda:3"])
    monkeypatch.setattr(jobs, "run", run := Mock(return_value=0))
    reproduce.main(["--scale=full", "--dataset=toy"])
    plan, slots, *_ = run.call_args.args
    names = [job.record.stem.replace("+dataset=toy", "") for job in plan()]
    assert names[:9] == [f"{row}-seed{seed}" for seed in (1, 2, 3) for row in ("baseline", "shuffle", "loop")]
    assert len(names) == 15 and slots == ["cuda:1", "cuda:3"]


def test_it_carries_on_past_a_failure_skips_what_is_done_and_reports(toy, here, capsys):
    for name, keys in {"baseline": "", "shuffle_5m": "program = 'shuffle'", "broken": "learning_rate = 1e30"}.items():
        write_config(name, keys)
    with pytest.raises(InputError, match="1 of 3 runs failed"):
        reproduce.main(["broken.py", "baseline.py", "shuffle_5m.py", "--seeds", "1", "--jobs", "2"])
    assert re.search("FAILED   broken-seed1.*not finite", capsys.readouterr().out)

    saved = records.read(Path("results/records/cpu/shuffle_5m-seed1.json"))
    result = json.loads(next(Path("runs").glob("*/shuffle_5m*/result.json")).read_text())
    assert saved["val_bpb"] == pytest.approx(result["val_bpb"])
    assert sum(saved["test_stretch_bits"]) / toy.meta["test_bytes"] == pytest.approx(saved["test_bpb"], rel=1e-3)
    assert f"{saved['ensemble']['val_bpb']:.4f}" in Path("results/results.md").read_text("utf-8")
    assert table_of()[0] == ["`baseline`", "`shuffle_5m`", "`ensemble`"]
    assert len(list(Path("results/figures").iterdir())) == 4

    reproduce.main(["baseline.py", "--seeds", "1", "--plan"])
    assert capsys.readouterr().out.split()[-1] == "finished"
    write_config("baseline", "dropout = 0.1")
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    reproduce.main(["baseline.py", "--seeds", "1", "--plan"])
    assert "config or dataset changed: dropout was 0.2, data/toy was prepared differently" in capsys.readouterr().out


def test_an_edit_to_the_code_redoes_a_run_or_marks_it_and_never_pools_it(toy, here, no_figures, capsys):
    def call(*args):
        reproduce.main(["mine.py", *args])
        return capsys.readouterr().out

    write_config("mine", SAMPLER)
    call("--seeds", "1")
    write_config("mine", SAMPLER + "# a comment")
    assert "started" not in call("--seeds", "1")

    write_config("mine", SAMPLER.replace("2, 1, 0", "1, 0"))
    said = call("--seeds", "1,2", "--reuse")
    assert "reused, though its code changed: mine.py" in said and "started  mine-seed1" not in said
    names, text = table_of()
    assert names == ["`mine mine.py=A` †", "`mine mine.py=B`"] and "† Trained before a change to mine.py" in text

    said = call("--seeds", "1,2")
    assert "started  mine-seed1 (redo, as its code changed: mine.py)" in said and "started  mine-seed2" not in said
    names, text = table_of()
    assert names == ["`mine`"] and "| `mine` | 2 |" in text and "†" not in text and "the post" not in text


def test_a_run_is_not_scored_by_code_that_was_edited_while_it_trained(toy, monkeypatch, capsys):
    def launch_and_edit(*args):
        process = launch_here(*args)
        write_config("mine", SAMPLER.replace("2, 1, 0", "1, 0"))
        return process

    write_config("mine", SAMPLER)
    monkeypatch.setattr(jobs, "launch", launch_and_edit)
    (job,) = reproduce.plan(["mine.py"], "1", [], [], Path("out"))
    assert jobs.run(lambda: [job], ["cpu"], 1, float("inf")) == 1
    assert "mine.py changed while it trained" in capsys.readouterr().out and not job.record.exists()


def test_it_waits_for_a_training_that_holds_the_folder_and_then_uses_its_work(toy, monkeypatch, capsys):
    (job,) = reproduce.plan(["loop"], "2", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "launch", launch := Mock(side_effect=launch_here))
    other, polls = ExitStack(), iter(range(100))
    other.enter_context(runlog._only_writer(str(job.folder)))

    def sleep(seconds):
        if next(polls) == 3:
            assert not launch.called
            other.close()
            fit(job.folder, "config/loop.py", "--seed=2")

    monkeypatch.setattr(jobs, "time", Mock(sleep=sleep, monotonic=time.monotonic))
    assert jobs.run(lambda: [job], ["cpu"], 1, float("inf")) == 0
    assert [call.args[1][0] for call in launch.call_args_list] == ["measure.py"]
    assert job.finished() and "is in use" in capsys.readouterr().out


def test_time_running_out_stops_only_the_training_loop(toy, monkeypatch):
    (job,) = reproduce.plan(["loop"], "1", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "launch", lambda *args: Mock(poll=lambda: None))
    monkeypatch.setattr(jobs, "_interrupt", interrupt := Mock())
    job.folder.mkdir(parents=True)
    log = job.folder / "log.csv"
    log.write_text("step,loss\n5,1\n")  # from an earlier call
    os.utime(log, (1, 1))
    task = jobs._Task(job, "cpu", 1)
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
        assert jobs.run(lambda: [job], ["cpu"], 1, deadline=0) == 0
        steps.append(load(job.folder / "ckpt.pt")["step"])
    assert 0 < steps[0] < steps[1] < 300 and "1 runs unfinished" in capsys.readouterr().out
    whole = json.loads((fit("whole", "config/loop.py", "--max_iters=300") / "result.json").read_text())
    assert jobs.run(lambda: [job], ["cpu"], 1, deadline=float("inf")) == 0
    assert f"resuming at step {steps[1]}" in (job.folder / "output.txt").read_text()
    job.record.unlink()
    assert jobs.run(lambda: [job], ["cpu"], 1, deadline=0) == 0  # measuring is left to end
    saved = records.read(job.record)
    assert job.finished() and "test_bpb" not in saved and saved["val_bpb"] == pytest.approx(whole["val_bpb"])


def test_on_windows_a_run_is_stopped_in_the_way_that_lets_it_save(monkeypatch):
    (job,) = reproduce.plan(["loop"], "1", [], TINY, Path("out"))
    monkeypatch.setattr(jobs, "sys", Mock(platform="win32"))
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    monkeypatch.setattr(subprocess, "Popen", popen := Mock())
    jobs._interrupt(process := jobs.launch(job, ["train.py"], 1))
    assert popen.call_args.kwargs["creationflags"] == 512 and not process.terminate.called
    process.send_signal.assert_called_once_with(1)


def test_the_benchmark_does_without_the_module_that_windows_lacks(monkeypatch):
    assert 1e7 < bench._peak_memory(torch.device("cpu")) < 1e11 or sys.platform == "win32"
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delitem(sys.modules, "bench")
    fresh = importlib.import_module("bench")
    monkeypatch.setattr(fresh, "sys", Mock(platform="win32"))
    result = json.loads((report.DOCS / "records/bench-cpu.json").read_text())
    result["rows"][0]["peak_memory_gb"] = fresh._peak_memory(torch.device("cpu"))
    assert "| not measured |" in fresh.table(result)


def test_differences_are_paired_by_seed():
    assert [compare.t_quantile(df) for df in (1, 2, 9)] == pytest.approx([12.706, 4.303, 2.262], abs=0.002)
    baseline = [record(3, 4.0), record(1, 2.0), record(2, 3.0)]
    other = [record(1, 1.9), record(2, 2.8), record(3, 3.7), record(4, 9.0)]
    assert compare.gaps(other, baseline) == pytest.approx([-0.1, -0.2, -0.3])
    assert compare.over_seeds(compare.gaps(other, baseline)) == "[-0.4484, +0.0484]"
    assert compare.over_seeds([0.1]) == "(one seed)"
    assert compare.mean_and_spread(baseline, "val_bpb") == "3.0000 ± 1.0000"


def test_the_docs_say_what_the_records_say():
    found = report.blocks(report.DOCS)
    for name in "README.md", "docs/results.md", "docs/record.md", "docs/speed.md", "docs/training.md":
        page = (ROOT / name).read_text("utf-8")
        assert report.fill(page, found) == page, f"run python reproduce.py --report for {name}"
        assert {*re.findall("<!-- (.*?) -->", page)} - found.keys() == {"end"}
    ladder = report.DOCS / "records/cpu/ladder"
    appendices = report._appendices(found) | {ladder / "README.md": chart._page(ladder)}
    assert set(appendices) == set(report.DOCS.glob("records/**/*.md"))
    for path, text in appendices.items():
        assert path.read_text("utf-8") == text, "run python reproduce.py --report"
        assert all((path.parent / link).exists() for link in re.findall(r"\]\((.*?)\)", text))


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
    assert ablation.blocks(Path())["record"].splitlines()[3:6] == [
        "| `record_cpu` | static | 1,024 | 8 | 2.0000 | 3.0000 | 10.0 to train |",
        "| `record_cpu` | adaptive | 1,024 | 4 | 1.2500 | 1.5000 | 0.5 to score val |",
        "| `record` | static |  |  | not run |  |  |",
    ]
    (job,) = reproduce.plan(["record"], "1", [], [], Path())
    records.write(job.record, record(1, 1.0) | run)
    assert (
        "--adapt" in job.scoring and "| `record` | static | 1,024 | 8 | 1.0000 |" in ablation.blocks(Path())["record"]
    )


def test_a_piece_is_held_against_the_whole_recipe_at_its_own_seed():
    def write(name, seed, bpb, **keys):
        run = {"command": "quick", "dataset": "d", "seconds": 600 + 6 * seed, "hardware": "a CPU", "torch": "2"}
        run |= {"config": {"minutes": 10, "max_iters": 100 * seed} | keys, "val_stretch_bits": [bpb], "val_bytes": 1}
        records.write(Path(f"records/cpu/{name}-seed{seed}.json"), record(seed, bpb) | run)

    write("quick/shakespeare", 1, 3.0)
    write("quick/shakespeare", 2, 2.0)
    write("pieces/window", 2, 2.25, window=0)
    found = ablation.blocks(Path())
    assert "| `quick` | 10.1 | 100 | 1,024 | 3.0000 |  |\n| `quick` | 10.2 | 200 | 1,024 | 2.0000 |" in found["quick"]
    assert "| `window` | 2.2500 | +0.2500 | [+0.2500, +0.2500] | 10.2 |" in found["pieces"]


def test_the_table_of_probes_leaves_out_a_blocks_likeness_to_itself():
    probe = {"own_order": 2.0, "permuted": [2.25, 2.75], "left_out": [2.0, 2.5], "likeness": [[1, 0.3], [0.3, 1]]}
    probe["copying"] = {"new": {"share": 0.6, "bpb": 1.5}, "token seen": {"share": 0.4, "bpb": 0.5}}
    run = {"hardware": "a CPU", "torch": "2", "config": {}, "probe": probe}
    records.write(Path("records/cpu/explain/mine-seed1.json"), record(1, 3.0) | run)
    head, _, line = report._explained(Path()).splitlines()[:3]
    assert "| new (60%) | token seen (40%) |" in head
    assert line == "| `mine` | 2.0000 | 1.5000 | 0.5000 | +0.5000 | +0.2500 | 0.30 |"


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
    saved, job.reuse = records.read(job.record), True
    assert not job.matches(saved | {"code": saved["code"] | {"model.py": "other"}})
    assert job.matches({key: value for key, value in saved.items() if key != "code"})  # as the release wrote them
    for past in {"fine_tuned_from": "a.pt"}, {"changes": [{"step": 7, "what": "dropout", "from": 0.5, "to": 0.2}]}:
        records.write(job.record, saved | past)
        assert not job.finished() and not records._belongs(saved | past, [saved])
    records.write(job.record, saved)
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    assert not job.finished() and "--overwrite=True" in job.commands("cpu")[0]


def test_seeds_of_different_settings_are_not_averaged():
    Path("records/cpu").mkdir(parents=True)
    for seed, width in (1, 64), (2, 32), (3, 64):
        content = record(seed, 2.0) | {"format_version": 1, "config": {"seed": seed, "n_embd": width}}
        Path(f"records/cpu/loop-seed{seed}.json").write_text(json.dumps(content))
    rows = report.load(Path(), "cpu")
    assert [[r["seed"] for r in rows[name]] for name in ("loop", "loop*")] == [[1, 3], [2]]


def test_rows_are_named_by_what_differs_and_other_code_is_pointed_out():
    model = records.read(report.DOCS / "records/cpu/baseline-seed1.json")
    for row, dropout, digest in ("baseline", 0.1, "ab12"), ("baseline", 0.3, "ab12"), ("loop", 0.3, "cd34"):
        (job,) = reproduce.plan([row], "1", [], [*TINY, f"--dropout={dropout}"], Path("results"))
        assert "dropout" not in job.name  # so many flags do not fit a file name
        code = {"model.py": digest, "programs.py": row}
        records.write(job.record, model | {"config": vars(job.cfg), "command": job._command, "code": code})
    names, text = table_of()
    assert sorted(names) == ["`baseline dropout=0.1`", "`baseline dropout=0.3`", "`loop dropout=0.3`"]
    assert "from `baseline dropout=0.3`" in text and "Every row has `dataset=toy " in text
    assert "The rows differ in model.py" in text and "programs.py" not in text
    assert "programs.py" not in records._differences([row[0] for row in records.load(job.record.parent).values()])
    assert not re.search("ab12|cd34|\\+[0-9a-f]{8}", text)


def test_a_dataset_with_no_test_split_is_scored_on_val_and_counts_as_finished(toy, here, monkeypatch):
    def open_without_test(*args):
        data = open_dataset(*args)
        data.meta["test_tokens"] = 0
        return data

    open_dataset = measure.checkpoint.open_dataset
    monkeypatch.setattr(measure.checkpoint, "open_dataset", open_without_test)
    (job,) = reproduce.plan(["shuffle_5m"], "2", [], TINY, Path("results"))
    assert jobs.run(lambda: [job], ["cpu"], 1, float("inf")) == 0 and job.finished()
    assert "test_bpb" not in job.record.read_text() and "not scored" in table_of()[1]


def test_compare_shows_what_differs_and_pairs_only_what_it_may(toy, capsys):
    runs = {"a": [], "b": ["--dropout=0.5"], "a2": ["--seed=2"], "b2": ["--dropout=0.5", "--seed=2"]}
    val = {name: json.loads((fit(name, *flags) / "result.json").read_text())["val_bpb"] for name, flags in runs.items()}
    shutil.copytree("b", "stopped")
    Path("stopped/result.json").unlink()
    with pytest.raises(InputError, match="stopped is unfinished, at step 12 of 12"):
        measure.main(["stopped", "stopped.json"])
    edited = records._of_run(Path("a"))
    records.write(Path("text.json"), edited | {"fingerprint": "other", "code": edited["code"] | {"model.py": "ab12"}})
    records.write(Path("stride.json"), edited | {"stride": 3, "config": edited["config"] | {"block_size": 6}})

    capsys.readouterr()
    compare.main(["stopped", *runs, "text.json", "stride.json"])
    tables = capsys.readouterr().out.split("\n\n")[:3]
    differs, scores, pooled = ({line.split()[0]: line.split()[1:] for line in t.splitlines()[1:]} for t in tables)
    assert differs.keys() == {"dropout", "seed", "block_size", "data", "model.py"}
    assert differs["dropout"] == "0.5 0.2 0.5 0.2 0.5 0.2 0.2".split() and differs["model.py"] == list("AAAAABA")
    assert scores["b"][1:3] == [f"{val['b']:.4f}", f"{val['b'] - val['a']:+.4f}"] and len(scores["b"]) == 5
    assert scores["stopped"][0] == "unfinished," and "luck" in scores["b2"]
    assert scores["text.json"][2:4] == scores["stride.json"][2:4] == ["not", "paired:"]
    assert " ".join(pooled["b"][-2:]) == compare.over_seeds([val["b"] - val["a"], val["b2"] - val["a2"]])
    assert Path("runs/compare.png").exists()
    for args, cause in (["a", "a"], "only one run"), (["a", "missing"], "not a run's folder"):
        with pytest.raises(InputError, match=cause):
            compare.main(args)
