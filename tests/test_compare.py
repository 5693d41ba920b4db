"""The commands over several runs: compare.py, reproduce.py and bench.py."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import evaluated, output, refused
from conftest import ROOT, TINY, copy_of_the_code, fit, load, result, script
from pytest import approx

import bench
import compare
import prepare
import reproduce
from extras.analysis import pairing, records

FLAGS = " ".join(TINY)
SAMPLER = "import programs\n@programs.sampler\ndef mine(cfg, rng):\n    return [2, 1, 0]\nprogram = 'mine'\n"


def test_gaps_are_paired_by_seed_and_only_between_scores_of_one_kind():
    like = {"fingerprint": "", "stride": 8, "context": 16, "kind": "static"}
    a, b = (
        [like | {"seed": seed, "val_bpb": bpb} for seed, bpb in row]
        for row in ([(3, 3.7), (4, 9), (1, 1.9), (2, 2.8)], enumerate([1, 2, 3, 4]))
    )
    assert pairing.gap(a, b) == "-0.2000 [-0.4484, +0.0484] (3 seeds)"  # t is 4.303 with two degrees of freedom
    for name in "fingerprint", "stride", "context", "kind":
        assert "not paired" in pairing.gap([a[0] | {name: 1}], b)


def test_compare_shows_what_differs_and_gives_two_single_runs_no_interval(run):
    gap = result(fit("other", "--program=shuffle", "--dropout=0.5"))["val_bpb"] - result(run)["val_bpb"]
    Path(shutil.copytree(run, "stopped"), "result.json").unlink()
    shown = output(compare, "stopped run other")
    assert re.search(rf"(?s)unfinished.*dropout=0.5 \(0.2\).*\{gap:+.4f} \(one seed\)", shown)
    with refused("unfinished"):
        output(reproduce, "--record stopped a.json")


def test_seeds_make_one_row_and_one_curve_at_the_posts_stride():
    files = sorted(ROOT.glob("docs/records/full/baseline-*.json")) + sorted(ROOT.glob("docs/*/full/baseline_decay*"))
    by_step, by_blocks, *_ = compare.runs(*files, control=str(files[2]), csv=Path("a.csv")).axes
    plain, decayed = csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines())
    assert (decayed["row"], decayed["val bpb"], plain["val gap [95%]"]) == ("`baseline_decay`", "1.5630", "+0.0477")
    ends = [records.read(file)["curve"][-1]["val_bpb"] for file in files[1:]]
    assert by_blocks.lines[1].get_xydata()[-1] == approx([5000 * 8, sum(ends) / 2]) and by_step.get_ylim()[1] < 1.7


def test_the_plan_names_its_rows_and_forecasts_the_compute(toy):
    shown = output(reproduce, "baseline --seeds 1,2 --plan --scale=full --device=cpu")
    # 6 FLOPs for each parameter and token, and attention's 8 blocks x 320 channels x 1,024 positions.
    expected = 2 * 5000 * 32 * 1024 * 6 * (10_491_200 + 8 * 320 * 1024) / 1e12
    assert float(re.search(r"(\S+) TFLOP", shown)[1].replace(",", "")) == approx(expected, 0.01)
    for scale in "cpu", "full":
        assert ("shuffle_tuned" in output(reproduce, f"--plan --scale={scale} --device=cpu")) == (scale == "full")


def test_runs_share_no_gpu(monkeypatch):
    monkeypatch.setattr("hardware.pick_device", torch.device)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for device, runs in ("cuda", 2), ("cuda:1", 1), ("mps", 1):
        assert f"{runs} at a time" in output(reproduce, f"baseline --plan --device={device}")


@pytest.mark.parametrize("control, runs", [("", 6), ("--control baseline", 4), ("--control config/baseline.py", 4)])
def test_a_sweep_applies_to_every_row_but_the_control(control, runs):
    arguments = f"baseline shuffle --sweep max_depth=8,12,32 --config config/scarce.py --muon_lr 0.1 {control}"
    assert f"{runs} of {runs} runs" in output(reproduce, f"{arguments} --seeds 1 --plan --device=cpu")


def controls(arguments):
    """Each row of the table that this command writes, with its control."""
    output(reproduce, arguments)
    (table,) = Path("results/tables").iterdir()
    lines = csv.DictReader(table.read_text("utf-8-sig").replace("`", "").splitlines())
    return {line["row"]: line["control"] for line in lines}


@pytest.mark.slow
def test_the_control_is_the_first_row_named_or_the_one_that_was_typed(toy):
    for name in "zebra.py", "ant.py", "both.py":
        Path(name).write_text(f"dropout = 0.{len(name)}" * (name != "both.py"))
    rest = f"--config both.py --seeds=1 {FLAGS}"
    assert controls(f"zebra.py ant.py {rest}") == {"zebra-both": "", "ant-both": "zebra-both"} == controls("--report")
    assert controls(f"ant.py {rest}")["ant-both"] == "zebra-both"
    for arguments in f"ant.py zebra.py {rest}", f"zebra.py ant.py {rest} --control ant.py", "--report --control ant":
        assert controls(arguments) == {"zebra-both": "ant-both", "ant-both": ""}
    for arguments in f"loop {rest}", "--report":
        with refused("bee.*zebra"):
            output(reproduce, arguments + " --control bee")
    outputs = [path.read_text() for path in Path("runs").rglob("output.txt")]
    assert len(outputs) == 2 and not any(".py " in text for text in outputs)  # no command that names the copy


def test_a_tuned_row_is_compared_with_the_tuned_baseline():
    shutil.copytree(ROOT / "docs/records/full", "results/records/full")
    found = controls("--report")
    assert {found[row] for row in ("shuffle_tuned", "loop_tuned", "baseline_long")} == {"baseline_tuned"}
    assert {found[row] for row in ("shuffle", "loop", "baseline_tuned")} == {"baseline"}


def test_an_edited_row_is_compared_with_its_earlier_version_and_a_failure_to_draw_costs_no_table(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    record = records.of_run(run)
    for row, bpb in ("baseline", 1), ("baseline~1", 3), ("shuffle", 9), ("shuffle~1", 13):
        records.write(Path(f"results/records/cpu/{row}-seed1.json"), record | {"val_bpb": bpb})
    assert re.findall(r"[-+]\d+(?=\.0000)", output(reproduce, "--report")) == ["+2", "+8", "+4"]
    output(reproduce, "--report --control shuffle")
    assert re.findall(r"[-+]\d+(?=\.0000)", Path("results/results.md").read_text("utf-8")) == ["-8", "-6", "+4"]


@pytest.mark.slow
def test_a_row_evaluates_what_a_sweep_left_out_and_a_sweep_shows_no_test(toy):
    row = "shuffle_5m --dataset=toy --device=cpu --compile=False --max_iters=2 --n_embd=8 --block_size=16"
    output(reproduce, f"{row} --seeds 1,2 --sweep dropout=0.1")
    shutil.rmtree(*Path("runs").glob("*/*-seed2-*"))
    assert "only 1 of 2" in output(reproduce, f"{row} --seeds 1 --dropout=0.1")
    output(reproduce, f"{row} --seeds 1,2 --dropout=0.1")
    assert all("test_bpb" in records.read(path)["ensemble"] for path in Path("results").rglob("*.json"))
    assert "test" not in output(reproduce, f"{row} --seeds 1,2 --sweep dropout=0.1")


@pytest.mark.slow
def test_a_table_keeps_names_as_text_and_unlike_runs_apart(run):
    output(reproduce, "--record run a.json --ensemble")
    record = records.read(Path("a.json"))
    assert record["ensemble"]["test_bpb"] == approx(evaluated("run --programs 16 --split test")["bpb"])
    name = "a`[b](c)" + ("" if sys.platform == "win32" else "|<i>\n\x1b")
    for seed, width in (1, 16), (2, 32), (3, 16):
        changed = record | {"seed": seed, "config": record["config"] | {"n_embd": width}}
        records.write(Path(f"results/records/cpu/{name}-seed{seed}.json"), changed)
    output(reproduce, "--report")
    page = Path("results/results.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| `a[^`\n]*` \| (\d) \| \d\.", page) == ["2", "1"]
    assert not re.search(r"\x1b|<i>|\[b\]", re.sub("`[^`\n\x1b]*`", "", page))


@pytest.mark.slow
@pytest.mark.parametrize("extra_bytes, compares", [(200, True), (300, False)])
def test_an_edition_within_a_thousandth_of_the_posts_size_is_compared_with_it(capsys, extra_bytes, compares):
    Path("in").mkdir()
    for split, size in ("train", 4_952_024), ("val", 245_850 + extra_bytes):
        Path(f"in/{split}.txt").write_bytes((f"{split * 9}\n" * size)[:size].encode())
    output(prepare, "--input in --vocab_size 270")
    Path("data/in").rename("data/shakespeare")
    found = result(fit("run", "--dataset=shakespeare", "--block_size=1024", "--max_iters=1"))
    assert ("as_post" in found) == compares and "edition" in capsys.readouterr().err
    output(reproduce, "--record run results/records/cpu/baseline-seed1.json")
    shown = output(reproduce, "--report")
    assert (
        ("1.6054" in shown)
        == compares
        == (f"{evaluated('run --stride 1024')['bpb']:.4f}" in shown and "1024, 1024" in shown)
    )


@pytest.mark.slow
def test_an_edit_reaches_no_queued_seed_and_its_runs_stand_beside_the_earlier_ones(toy):
    code, config = copy_of_the_code("code"), Path("mine.py")
    arguments = [code / "reproduce.py", config, "--seeds=1,2", "--jobs=1", *TINY]
    original = (code / "model.py").read_bytes()
    config.write_text(SAMPLER)
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if b"started" in line)
        config.write_text(SAMPLER.replace("2, 1, 0", "1, 0"))
        (code / "model.py").write_text("not Python")
        assert b"at the speed" in process.stdout.read() and process.wait() == 0
    (code / "model.py").write_bytes(original)
    assert script(*arguments, "--plan", "--reuse").stdout.count("finished") == 2
    assert re.search(r"~1` +1 .*\(one seed\)", script(*arguments, "--seeds=1").stdout)
    shown = output(compare, shlex.join(map(str, sorted(Path("results").rglob("*-seed1.json")))))
    assert "-    return [2, 1, 0]\n+    return [1, 0]" in shown
    config.write_text(f'"""A docstring."""\n{SAMPLER}# a comment')
    (code / "model.py").write_bytes(original.replace(b"Run the blocks", b"Run those blocks"))
    (code / "sample.py").write_bytes((ROOT / "sample.py").read_bytes().replace(b"0.8", b"0.9"))
    shown = script(*arguments).stdout
    assert "started" not in shown and re.search("`mine` +2 ", shown)


@pytest.mark.slow
def test_it_goes_on_past_a_failure_and_from_where_the_time_ran_out(toy):
    output(reproduce, f"loop --seeds=1 --sweep learning_rate=0.01 {FLAGS} --hours=1e-9")
    (run,) = Path("runs").glob("*/loop*")
    assert load(run / "ckpt.pt")["step"] == 1
    with refused("1 of 2"):
        output(reproduce, f"loop --seeds=1 --sweep learning_rate=1e30,0.01 {FLAGS}")
    (record,) = map(records.read, Path("results").rglob("*.json"))
    whole = result(fit("whole", "config/loop.py", "--learning_rate=0.01"))
    assert record["val_bpb"] == approx(whole["val_bpb"]) and "test_bpb" not in record
    assert "hours" not in output(reproduce, "baseline --scale=cpu --device=cpu --plan")  # a few steps tell no speed


@pytest.mark.slow
def test_the_benchmark_times_each_path(toy, monkeypatch):
    def fit(training, until):  # in no time but that of a made-up clock
        seconds.append((until - training.steps) * (1 if training.cfg.compile else 4))
        training.steps = until

    seconds = []
    monkeypatch.setattr("hardware.compile_parts", lambda model, device: False)
    monkeypatch.setattr("train.fit", fit)
    monkeypatch.setattr("time.perf_counter", lambda: sum(seconds))
    plain, default = json.loads(output(bench, "--quick toy --rounds 2 --device cpu --json"))["rows"]
    assert (plain["ratio"], default["ratio"], default["tokens_per_s"]) == (1, 4, 256 * default["batch_size"])
