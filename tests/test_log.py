"""What a run logs and says."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, config, fit, result, resume, script, take_step, tiny_trainer

import checkpoint
import train
from extras.analysis import records
from extras.analysis.figures import draw_curves
from support import hardware, journal, log
from support.cli import InputError


def test_the_log_has_the_learning_rate_and_the_gradient_norm_before_clipping(toy):
    rows = log.read(fit("run", "--grad_clip=0.01"))
    assert [row["lr"] for row in rows] == pytest.approx([0.006 * train.lr_factor(config(*TINY), t) for t in range(12)])
    unclipped = tiny_trainer("--grad_clip=0")
    take_step(unclipped)
    norm = torch.cat([p.grad.flatten() for p in unclipped.model.parameters()]).norm()
    assert rows[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-5) and norm > 0.1


def test_a_run_with_an_older_log_resumes():
    shutil.copytree(ROOT / "tests/release/7654516", ".", dirs_exist_ok=True)
    before = log.read(Path("runs/ngram-stopped"))
    rows = log.read(resume("runs/ngram-stopped"))
    assert rows[:7] == before and ["lr" in row for row in rows] == [False] * 7 + [True] * 5


def test_the_figure_plots_every_column(toy, monkeypatch):
    rows, figures = log.read(fit("run", "--consistency=1")), []
    monkeypatch.setattr("extras.analysis.figures.save_picture", lambda figure, path: figures.append(figure))
    draw_curves(Path("run"))
    plotted = [list(line.get_ydata()) for ax in figures[0].axes for line in ax.lines]
    columns = [[row[name] for row in rows if name in row] for name in rows[-1] if name != "step"]
    assert "kl" in rows[-1] and sorted(plotted) == sorted(columns)


def test_a_run_ends_with_a_sample_and_one_result(toy, monkeypatch, capsys):
    monkeypatch.setattr(journal, "SAMPLE_TOKENS", 9)
    fit("run", "--max_iters=40", "--eval_interval=30", "--learning_rate=0.03")
    shown = capsys.readouterr().out
    assert re.search(r"^step 31/40, loss \S+ bpb at step 30: ", shown, re.M)
    assert re.findall(r"^RESULT  toy val: (\S+) bpb", shown, re.M) == [f"{result('run')['val_bpb']:.4f}"]
    sample = checkpoint.load_run("run").generate(seed=0, max_new_tokens=9).strip()
    assert sample and sample in shown and "baseline's recorded" not in shown


def test_the_bar_says_that_it_is_compiling(toy, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "compile_parts", lambda model, device: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit("run", "--compile=True", "--max_iters=1")
    assert re.search(r"0%.*compiling.*step 1/1", capsys.readouterr().err, re.S)


@pytest.mark.parametrize("folder", ["cpu", "cpu/scarce"])
def test_the_recorded_baseline_is_that_of_the_same_setting(folder):
    rows = records.load(ROOT / "docs/records" / folder)
    mean, shuffle = sum(record["val_bpb"] for record in rows["baseline"]) / 3, rows["shuffle"][0]
    assert f"{mean:.4f} (the mean of 3 seeds" in records.recorded_baseline(shuffle)
    for other in {"fingerprint": "other"}, {"config": shuffle["config"] | {"max_iters": 7}}:
        assert not records.recorded_baseline(shuffle | other)


def test_without_wandb_the_option_says_what_to_install_and_spares_the_old_run(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        fit("run", "--overwrite", "--wandb_log")
    assert result(run)


@pytest.mark.slow
def test_wandb_gets_the_rows_of_the_log(toy, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(Path.cwd()))
    done = script("train.py", *TINY, "--out_dir=run", "--wandb_log", "--wandb_project=ours", "--wandb_run_name=first")
    assert done.returncode == 0, done.stderr
    # The file has a header of 7 bytes, and so has each record: a checksum, its length, and its type.
    raw, entries = next(Path("wandb").glob("offline-*/*.wandb")).read_bytes()[7:], []
    while raw:
        end = 7 + int.from_bytes(raw[4:6], "little")
        entries.append(Record.FromString(raw[7:end]))
        raw = raw[end:]
    (header,) = [entry.run for entry in entries if entry.HasField("run")]
    assert (header.project, header.display_name, header.run_id) == ("ours", "first", result("run")["wandb_id"])
    history = [entry.history.item for entry in entries if entry.HasField("history")]
    sent = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in history]
    assert [{name: row[name] for name in row if name[0] != "_"} for row in sent] == log.read(Path("run"))
