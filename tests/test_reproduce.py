import importlib
import io
import json
import re
import shutil
import sys
import threading
from contextlib import redirect_stdout, suppress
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
from support import scoring
from support.cli import InputError
from support.configurator import parse_args
from support.journal import DEADLINE

SAMPLER = """
import programs

@programs.sampler
def mine(cfg, rng):
    return [2, 1, 0]

program = "mine"
"""


def record(seed, val_bpb):
    return {"seed": seed, "fingerprint": "d", "stride": 8, "val_bpb": val_bpb, "kind": "static", "context": 16}


def write_config(name, more=""):
    Path(f"{name}.py").write_text("".join(f"{k} = {v!r}\n" for k, v in parse_args(Config, TINY)[1].items()) + more)


def table_of(out="results"):
    """The CPU table's first cells, and all of its text."""
    text = report.blocks(Path(out))["table cpu"]
    return re.findall(r"^\| (`.*?) \|", text, re.MULTILINE), text


@pytest.fixture
def here(monkeypatch):
    """Run each job in this process, less the seconds that a new one takes to import torch. Lists the commands."""

    def popen(command, stdout, stderr, env):
        with one_at_a_time, redirect_stdout(io.TextIOWrapper(open(stdout.name, "ab"), write_through=True)):
            commands.append([command[1].name, *map(str, command[2:])])
            try:
                {"train.py": train, "reproduce.py": reproduce}[commands[-1][0]].main(commands[-1][1:])
            except InputError as error:
                print(error)
                return Mock(wait=lambda: 1)
        return Mock(wait=lambda: 0)

    commands, one_at_a_time = [], threading.Lock()
    monkeypatch.setattr(jobs, "subprocess", Mock(Popen=popen))
    return commands


def run_jobs(planned, devices=("cpu",), deadline=float("inf")):
    return jobs.Runner(list(devices), 1, deadline).run(planned)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report.figures, "draw", lambda *args: None)
    monkeypatch.setattr(reproduce, "_wanted", lambda row, seed: ("test_bytes",))


def test_the_default_plan_is_the_posts_table():
    planned = reproduce.plan([], None, [], ["--scale=full"], Path("out"))
    short, long = "baseline shuffle baseline_decay loop spectral".split(), "shuffle_5m loop_2layer shared_ffn".split()
    expected = [f"{row}-seed{seed}" for seed, rows in enumerate([short + long, short, short], 1) for row in rows]
    assert [job.label for job in planned] == expected and planned[2].cfg.weight_decay == 0.75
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


def test_all_training_comes_before_any_further_evaluation(toy, here):
    planned = reproduce.plan(["baseline", "loop"], "2", [], TINY, Path("out"))
    assert run_jobs(planned) == 0 and not any(job.stages() for job in planned)
    assert [command[0] for command in here] == ["train.py"] * 2 + ["reproduce.py"] * 2


def test_no_two_jobs_share_a_device(toy, monkeypatch):
    def popen(command, **options):
        assert command[-1] not in busy
        busy.add(command[-1])
        both_running.wait(timeout=20)
        used.append(command[-1])
        return Mock(wait=lambda: busy.remove(command[-1]) or 1)

    busy, used, both_running = set(), [], threading.Barrier(2)
    monkeypatch.setattr(jobs, "subprocess", Mock(Popen=popen))
    assert run_jobs(reproduce.plan(["loop"], "1,2,3,4", [], TINY, Path("out")), ["cuda:1", "cuda:3"]) == 4
    assert sorted(used) == ["--device=cuda:1"] * 2 + ["--device=cuda:3"] * 2


@pytest.mark.draws
def test_it_carries_on_past_a_failure_skips_what_is_done_and_reports(toy, here, capsys):
    for name, keys in {"baseline": "", "shuffle_5m": "program = 'shuffle'", "broken": "learning_rate = 1e30"}.items():
        write_config(name, keys)
    with pytest.raises(InputError, match="1 of 3 runs failed"):
        reproduce.main(["broken.py", "baseline.py", "shuffle_5m.py", "--seeds", "1"])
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
    assert "as its config or dataset changed" in capsys.readouterr().out


def test_after_an_edit_the_earlier_run_stays_beside_the_new_one_and_is_never_pooled(toy, here, no_figures, capsys):
    def call(order, *args):
        write_config("mine", SAMPLER.replace("[2, 1, 0]", order))
        reproduce.main(["mine.py", *args])
        return capsys.readouterr().out

    call("[2, 1, 0]", "--seeds", "1")
    control = records.read(Path("results/records/cpu/mine-seed1.json"))
    assert "started" not in call("[2, 1, 0]  # a comment", "--seeds", "1")

    said = call("[1, 0]", "--seeds", "1,2", "--reuse")
    assert "finished, by other code" in said and "started  mine-seed1" not in said
    names, text = table_of()
    assert names == ["`mine` †", "`mine~1`"] and "† Kept by `--reuse`" in text

    said = call("[1, 0]", "--seeds", "1,2")
    assert "beside the earlier run, as its code changed" in said and "started  mine-seed2" not in said
    text, edited = table_of()[1], records.read(Path("results/records/cpu/mine~1-seed1.json"))
    assert "| `mine~1` | 2 |" in text and edited["experiment"] == control["experiment"]
    assert f"| {edited['val_bpb'] - control['val_bpb']:+.4f} (one seed) from `mine`" in text and "the post" not in text
    assert result(control["config"]["out_dir"])["val_bpb"] == pytest.approx(control["val_bpb"])

    compare.main(["results/records/cpu/mine-seed1.json", edited["config"]["out_dir"]])
    assert re.search(r"^-    return \[2, 1, 0\]\n\+    return \[1, 0\]$", capsys.readouterr().out, re.M)
    assert "started" not in call("[2, 1, 0]", "--seeds", "1") and "†" not in table_of()[1]  # the edit is taken back
    assert len(list(Path("results/records/cpu").iterdir())) == 3


def test_a_row_with_a_sampler_of_its_own_is_compared_with_the_baseline_of_the_same_code(toy, here, no_figures):
    write_config("baseline")
    write_config("mine", SAMPLER.replace("2, 1, 0", "0, 1, 2"))
    reproduce.main(["baseline.py", "--seeds=1"])
    path = Path("results/records/cpu/baseline-seed1.json")
    records.write(path, records.read(path) | {"code": "older", "val_bpb": 9.0})
    reproduce.main(["baseline.py", "mine.py", "--seeds=1"])
    text = table_of()[1]
    assert re.search(r"`mine`.*\+0.0000 \(one seed\) from `baseline~1`", text) and "by different code" in text


def test_a_run_that_an_edit_overtook_is_kept_apart_and_does_not_block_its_job(toy, here, capsys):
    write_config("mine")
    (job,) = reproduce.plan(["mine.py"], "1", ["dropout=0.1"], [], Path("out"))
    write_config("mine", "weight_decay = 0")
    assert run_jobs([job]) == 0 and job.stages() == ["train"] and "changed while" in capsys.readouterr().out
    write_config("mine")
    assert run_jobs([job]) == 0 and not job.stages()
    saved = [records.read(path) for path in sorted(Path("out/records/cpu").iterdir())]
    assert [result(record["config"]["out_dir"])["config"]["weight_decay"] for record in saved] == [0, 2.5]


@pytest.mark.parametrize("max_iters, finished", [(1, True), (2, False)])
def test_the_deadline_stops_training_steps_and_never_the_final_evaluation(toy, monkeypatch, max_iters, finished):
    monkeypatch.setenv(DEADLINE, "0")
    with suppress(SystemExit):
        fit("run", f"--max_iters={max_iters}")
    assert load("run/ckpt.pt")["step"] == 1 and Path("run/result.json").exists() == finished


@pytest.mark.slow
def test_with_no_time_at_all_each_call_gets_further_and_nothing_is_lost(toy, capsys):
    (job,) = reproduce.plan(["loop"], "1", ["max_iters=300"], TINY, Path("out"))
    steps = []
    for _ in range(2):
        assert run_jobs([job], deadline=0) == 0
        steps.append(load(job.folder / "ckpt.pt")["step"])
    assert 0 < steps[0] < steps[1] < 300 and "1 runs unfinished" in capsys.readouterr().out
    whole = json.loads((fit("whole", "config/loop.py", "--max_iters=300") / "result.json").read_text())
    assert run_jobs([job]) == 0
    assert f"resuming at step {steps[1]}" in (job.folder / "output.txt").read_text()
    saved = job.result()[1]
    assert not job.stages() and "test_bpb" not in saved and saved["val_bpb"] == pytest.approx(whole["val_bpb"])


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


def test_a_job_reuses_only_what_matches_it(run):
    def stages(*flags, reuse=False):
        (job,) = reproduce.plan(["shuffle"], "1", [], [*TINY, *flags], Path("out"))
        job.name, job.wanted, job.reuse = "row", ("test_bytes",), reuse
        return job.stages()

    path, anew = Path("out/records/cpu/row-seed1.json"), ["train", "evaluate"]
    reproduce.main(["--record", "run", str(path), "--trial"])
    assert stages() == ["evaluate"]
    reproduce.main(["--record", "run", str(path)])
    assert stages() == stages("--log_interval=5") == [] and stages("--dropout=0", reuse=True) == anew
    saved = records.read(path)
    records.write(path, saved | {"code": "other"})
    assert stages() == anew and stages(reuse=True) == []
    for past in {"fine_tuned_from": "a.pt"}, {"changes": [{"step": 7, "what": "dropout", "from": 0.5, "to": 0.2}]}:
        records.write(path, saved | past)
        assert stages(reuse=True) == anew
    records.write(path, saved)
    prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
    assert stages(reuse=True) == anew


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
    assert not report.cells("shuffle", {"shuffle": [saved]})["the post's val"]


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


def test_a_dataset_with_no_test_split_is_scored_on_val_and_counts_as_finished(toy, here, monkeypatch):
    def open_without_test(*args):
        data = open_dataset(*args)
        data.meta["test_tokens"] = 0
        return data

    open_dataset = checkpoint.Run.dataset
    monkeypatch.setattr(checkpoint.Run, "dataset", open_without_test)
    (job,) = reproduce.plan(["shuffle_5m"], "2", [], TINY, Path("results"))
    assert run_jobs([job]) == 0 and not job.stages()
    assert "test_bpb" not in job.result()[1] and "not evaluated" in table_of()[1]


def test_compare_shows_what_differs_and_pairs_only_what_it_may(toy, capsys):
    runs = {"a": [], "b": ["--dropout=0.5"], "a2": ["--seed=2"], "b2": ["--dropout=0.5", "--seed=2"]}
    val = {name: json.loads((fit(name, *flags) / "result.json").read_text())["val_bpb"] for name, flags in runs.items()}
    shutil.copytree("b", "stopped")
    Path("stopped/result.json").unlink()
    with pytest.raises(InputError, match="stopped is unfinished, at step 12 of 12"):
        reproduce.main(["--record", "stopped", "stopped.json"])
    edited = records.of_run(Path("a"))
    records.write(Path("text.json"), edited | {"fingerprint": "other", "code": "ab12"})
    records.write(Path("stride.json"), edited | {"stride": 3, "config": edited["config"] | {"block_size": 6}})
    for key, value in {"context": 256, "kind": "adaptive"}.items():
        assert pairing.gap([edited | {key: value}], [edited]).startswith(f"not paired: {key} {value} against")

    capsys.readouterr()
    compare.main(["stopped", *runs, "text.json", "stride.json"])
    first, no_copy, *tables = capsys.readouterr().out.split("\n\n")
    tables = [first, *tables[:2]]
    assert no_copy == "The code of text.json differs, but no copy was found for text.json."
    differs, scores, pooled = ({line.split()[0]: line.split()[1:] for line in t.splitlines()[1:]} for t in tables)
    assert differs.keys() == {"dropout", "seed", "block_size", "data", "code"}
    assert differs["dropout"] == "0.5 0.2 0.5 0.2 0.5 0.2 0.2".split() and differs["code"][5] == "ab12"
    assert scores["b"][1:4] == [f"{val['b']:.4f}", "12", f"{val['b'] - val['a']:+.4f}"] and len(scores["b"]) == 6
    assert scores["stopped"][0] == "unfinished," and "luck" in scores["b2"]
    assert scores["text.json"][3:5] == scores["stride.json"][3:5] == ["not", "paired:"]
    assert " ".join(pooled["b"][-2:]) == pairing.over_seeds([val["b"] - val["a"], val["b2"] - val["a2"]])
    assert Path("runs/compare.png").exists()
    figure = compare.runs(checkpoint.load_run("a"), "b")
    assert f"{val['b'] - val['a']:+.4f}" in capsys.readouterr().out and len(figure.axes[1].lines) == 2
    for args, cause in (["a", "a"], "only one run"), (["a", "missing"], "not a run's folder"):
        with pytest.raises(InputError, match=cause):
            compare.main(args)


def test_any_subset_of_the_rows_makes_a_table():
    hour = records.read(ROOT / "docs/records/cpu/7654516/record_hour_xeon-seed1.json")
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
