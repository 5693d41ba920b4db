"""The commands over several runs: compare.py, reproduce.py and bench.py."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import evaluated, output, refused
from conftest import TINY, copy_of_the_code, fit, load, result, script
from pytest import approx

import bench
import compare
import prepare
import reproduce
from extras.analysis import pairing, records

FLAGS = " ".join(TINY)
SAMPLER = "import programs\n@programs.sampler\ndef mine(cfg, rng):\n    return [2, 1, 0]\nprogram = 'mine'\n"


def test_gaps_are_paired_by_seed_and_only_between_scores_of_one_kind():
    like = {"fingerprint": "", "stride": 8, "context": 16, "kind": "static", "val_bytes": 64}
    a, b = (
        [like | {"seed": seed, "val_bpb": bpb} for seed, bpb in row]
        for row in ([(3, 3.7), (4, 9), (1, 1.9), (2, 2.8)], enumerate([1, 2, 3, 4]))
    )
    assert pairing.gap(a, b) == "-0.2000 [-0.4484, +0.0484]"  # t is 4.303 with two degrees of freedom
    for name in "fingerprint", "stride", "context", "kind":
        assert "not paired" in pairing.gap([a[0] | {name: 1}], b)
    text, noise = np.random.default_rng(0).normal(1, 2, (2, 64))
    interval = pairing.over_text(*(like | {"val_stretch_bits": bits} for bits in (30 * text + noise, 30 * text)))
    assert interval == approx(noise.mean() + np.array([-1.96, 1.96]) * noise.std() / 8, abs=0.03)


def test_compare_shows_what_differs_and_gives_two_single_runs_no_interval(run):
    gap = result(fit("other", "--program=shuffle", "--dropout=0.5"))["val_bpb"] - result(run)["val_bpb"]
    Path(shutil.copytree(run, "stopped"), "result.json").unlink()
    shown = output(compare, "stopped run other")
    assert re.search(rf"(?s)dropout +0.2 +0.2 +0.5\n.*unfinished.*\{gap:+.4f} +one seed", shown) and "[" not in shown
    with refused("unfinished"):
        output(reproduce, "--record stopped a.json")


@pytest.mark.slow
def test_the_commands_for_three_seeds_work_and_their_runs_are_pooled(toy):
    Path("mine.py").write_text(SAMPLER)
    fit("a", "--seed=0")
    fit("b", "mine.py")
    Path("mine.py").unlink()
    for command in re.findall(r"(?m)^  (.*\.py .*)", output(compare, "a b")):
        shown = subprocess.check_output(shlex.split(command), encoding="utf-8")
    scores = [result(run)["val_bpb"] for run in "b b-seed2 b-seed3 a-seed1 a-seed2 a-seed3".split()]
    assert f"{np.mean(scores[:3]) - np.mean(scores[3:]):+.4f} [" in shown


def test_the_plan_names_its_rows_and_forecasts_the_compute(toy):
    shown = output(reproduce, "baseline --seeds 1,2 --plan --scale=full --device=cpu")
    # 6 FLOPs for each parameter and token, and attention's 8 blocks x 320 channels x 1,024 positions.
    expected = 2 * 5000 * 32 * 1024 * 6 * (10_491_200 + 8 * 320 * 1024) / 1e12
    assert float(re.search(r"(\S+) TFLOP", shown)[1].replace(",", "")) == approx(expected, 0.01)
    shown = output(reproduce, f"loop --seeds 0 --sweep dropout=0,0.1 --plan --muon_lr 0.1 {FLAGS}")
    assert re.search(r"(?s)loop\+dropout=0.0\b.*loop\+dropout=0.1\b", shown)


def test_an_edited_baseline_is_compared_with_its_own_earlier_runs(run):
    record = records.of_run(run)
    for row, bpb, code in ("", 1, "a"), ("~1", 2, "b"), ("-scarce", 4, "a"), ("-scarce~1", 8, "b"):
        records.write(Path(f"results/records/cpu/baseline{row}-seed1.json"), record | {"val_bpb": bpb, "code": code})
    shown = output(reproduce, "--report")
    assert re.search(r"`baseline~1`.* \+1\.0", shown) and re.search(r"`baseline-scarce~1`.* \+4\.0", shown)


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
    assert re.search(r"(?s)~1` \| 1 .*\(one seed\)", script(*arguments, "--seeds=1").stdout)
    shown = output(compare, shlex.join(map(str, sorted(Path("results").rglob("*-seed1.json")))))
    assert "-    return [2, 1, 0]\n+    return [1, 0]" in shown
    config.write_text(SAMPLER + "# a comment")
    shown = script(*arguments).stdout
    assert "started" not in shown and "` | 2 |" in shown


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
    monkeypatch.setattr("hardware.compile_parts", lambda model, device: False)
    plain, default = json.loads(output(bench, "--quick toy --rounds 1 --device cpu --json"))["rows"]
    assert default["ratio"] == approx(default["tokens_per_s"] / plain["tokens_per_s"])
