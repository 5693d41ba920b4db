"""A run's folder has one writer, and its result says what was really trained."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
from conftest import ROOT, TINY, after_step, assert_same_run, fit, load, result, resume, stop_at

import checkpoint
import evaluate
import sample
import spectral
import train
from support import log as runlog
from support import scoring, start
from support.cli import InputError


@pytest.fixture
def stopped(toy, monkeypatch):
    def stop(step, *flags):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            after_step(patch, step, lambda _: signal.raise_signal(signal.SIGINT))
            fit("cut", *flags)
        return Path("cut")

    return stop


def assert_scores_are_of_its_checkpoint(folder, toy):
    found, run, val = result(folder), checkpoint.load_run(folder), toy.tokens("val")
    bpb = scoring.bpb(scoring.token_bits(run.model, val, None, 16), val, toy.tokenizer)
    assert found["best_bpb"] == found["val_bpb_by_loops"][0] == bpb and found["best_step"] == load(run.path)["step"]


def test_a_live_run_keeps_other_writers_out(toy, monkeypatch):
    def intrude(_):
        for attempt in lambda: fit("run", "--overwrite", "--seed=2"), lambda: resume("run"):
            with pytest.raises(InputError, match="in use"):
                attempt()

    whole = fit("whole")
    after_step(monkeypatch, 7, intrude)
    assert_same_run(whole, fit("run"))


def test_a_run_that_another_finished_meanwhile_is_not_overwritten(toy, monkeypatch):
    def open_data(*args):
        monkeypatch.setattr(start, "open_data", plain)
        fit("run", "--seed=2")
        return plain(*args)

    plain = start.open_data
    monkeypatch.setattr(start, "open_data", open_data)
    with pytest.raises(InputError, match="already holds a run"):
        fit("run")
    assert result("run")["config"]["seed"] == 2


def test_a_finished_run_takes_no_new_settings_without_new_steps(run):
    before = result(run)
    with pytest.raises(InputError, match="would train nothing"):
        resume(run, "--seed=7", "--learning_rate=0.5")
    assert result(run) == before and before["changes"] == []
    assert result(resume(run, "--dtype=bfloat16"))["hardware"] == before["hardware"]


def test_changes_on_the_way_are_in_the_result(stopped, monkeypatch):
    cut = stopped(7, "config/loop.py")
    (cut / "source/model.py").write_text("edited = 'since'")  # so today's differs from what the run kept
    found = result(resume(cut, "--learning_rate=0.001", "--dtype=bfloat16"))
    changes = [[7, "learning_rate", 0.006, 0.001], [7, "the code", "as saved", "today's"]]
    assert [list(change.values()) for change in found["changes"]] == changes
    assert [(cut / copy / "model.py").read_bytes()[:6] for copy in ("source", "source.old")] == [b'"""The', b"edited"]
    assert "float32, eager; from step 7" in found["hardware"]


def test_a_resumed_run_remembers_that_it_was_fine_tuned(run, stopped):
    assert result(resume(stopped(3, "--init_from=run")))["fine_tuned_from"] == "run"


@pytest.mark.parametrize("step", [3, 8])
def test_resuming_with_no_steps_left_scores_the_last_one(stopped, toy, step):
    assert_scores_are_of_its_checkpoint(resume(stopped(step), f"--max_iters={step}"), toy)
    assert result("cut")["best_step"] == step == runlog.read(Path("cut"))[-1]["step"]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"damaged")])
@pytest.mark.parametrize("max_iters", [12, 13])
def test_a_lost_best_checkpoints_score_goes_with_it(toy, monkeypatch, capsys, harm, max_iters):
    after_step(monkeypatch, 12, lambda trainer: [m.wte.weight.data.zero_() for m in (trainer.model, trainer.ema)])
    before = result(fit("run"))
    harm(Path("run/best.pt"))
    assert_scores_are_of_its_checkpoint(resume("run", f"--max_iters={max_iters}"), toy)
    assert result("run")["best_bpb"] > before["best_bpb"] and "missing or damaged" in capsys.readouterr().out


def test_a_log_saved_by_a_spreadsheet_never_blocks_a_run(run):
    log = run / "log.csv"
    text, rows = log.read_text(), runlog.read(run)
    quoted = "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in text.splitlines())
    for readable in "\ufeff" + text.replace("\n", "\r\n").strip(), quoted, text + ",,,,\n\n1":
        log.write_bytes(readable.encode())
        assert runlog.read(run) == rows
    for garbled in text.replace(",", ";").replace(".", ",").encode(), text.encode("utf-16"):
        log.write_bytes(garbled)
        (run / "result.json").unlink()
        assert result(resume(run))["best_step"] == 12 and garbled in map(Path.read_bytes, run.glob("log.csv.old*"))


def test_a_log_that_another_program_holds_catches_up(toy, monkeypatch, capsys):
    def held(*args, **options):
        raise PermissionError(13, "Permission denied")

    whole = fit("whole")
    after_step(monkeypatch, 3, lambda _: monkeypatch.setattr(runlog, "open", held, raising=False))
    after_step(monkeypatch, 9, lambda _: monkeypatch.delattr(runlog, "open"))
    assert_same_run(whole, fit("run"))
    assert capsys.readouterr().out.count("cannot write") == 1


def test_an_unfinished_run_says_so_and_the_newest_is_the_default(run, stopped, capsys):
    cut = stopped(3)
    Path("copy.pt").write_bytes((cut / "ckpt.pt").read_bytes())
    for main in evaluate.main, sample.main:
        main([])
        assert capsys.readouterr().err.splitlines() == [
            "using the newest run, cut",
            "note: the run in cut is unfinished; ckpt.pt is from step 3 of 12",
        ]
    assert not checkpoint.load_run("copy.pt").finished and "unfinished" in capsys.readouterr().err
    os.utime(cut / "ckpt.pt", (0, 0))
    spectral.main([])
    assert capsys.readouterr().err == "using the newest run, run\n"


def test_a_run_ends_by_naming_its_own_folder_in_what_to_type_next(toy, capsys):
    train.main([*TINY, "config/loop.py", "--scale=full", "--n_head=2"])
    shown = capsys.readouterr().out
    assert "the whole recipe" in shown and f"sample.py {Path('runs/loop-toy-full')}\n" in shown


def test_resuming_a_finished_run_changes_nothing(run, capsys):
    before = {path: path.read_bytes() for path in run.glob("*.*")}
    assert train.run(init_from="resume", out_dir=run).finished and "is finished" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in run.glob("*.*")}


@pytest.mark.skipif(os.name == "nt", reason="Windows renames no folder that is in use")
def test_a_run_whose_folder_is_renamed_stops_resumes_and_leaves_its_successor_alone(toy, monkeypatch):
    def rename(training):
        if training.cfg.seed == 1:
            Path("run").rename("renamed")
            fit("run", "--seed=2")

    first, second = fit("first"), fit("second", "--seed=2")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="was renamed.*--init_from=resume"):
        after_step(patch, 8, rename)
        fit("run")
    assert_same_run(first, resume("renamed"))
    assert_same_run(second, Path("run"))


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks available"), NotImplementedError("no flock")])
def test_where_locks_are_refused_a_run_starts_and_still_keeps_others_out(toy, monkeypatch, error):
    def intrude(_):
        with pytest.raises(InputError, match="in use.*if that run was killed, delete"):
            resume("run")

    monkeypatch.setattr(filelock.FileLock, "acquire", Mock(side_effect=error))
    after_step(monkeypatch, 7, intrude)
    assert result(fit("run"))["best_step"] == 12 and not Path("run/.in-use").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows deletes no folder that is in use")
def test_a_run_whose_folder_is_deleted_stops(toy, monkeypatch):
    after_step(monkeypatch, 4, lambda _: [shutil.rmtree("run"), os.mkdir("run")])
    with pytest.raises(InputError, match="or deleted"):
        fit("run")
    assert not os.listdir("run")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGHUP")
def test_a_hang_up_saves_and_stops_unless_under_nohup(toy, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    assert load(stop_at(monkeypatch, 4, "cut", number=signal.SIGHUP) / "ckpt.pt")["step"] == 4
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGHUP))
    assert result(fit("run"))["best_step"] == 12
    signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_closing_the_terminal_loses_no_step(toy):
    ours, theirs = os.openpty()
    subprocess.run(["stty", "rows", "24", "cols", "80"], stdin=theirs, check=True)  # with no size, it shows no bar
    command = [sys.executable, ROOT / "train.py", *TINY, "--max_iters=9999", "--eval_interval=9999", "--out_dir=run"]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        signal.signal(signal.SIGHUP, before)
        os.close(theirs)
        while len(runlog.read(Path("run"))) < 3:
            os.read(ours, 4096)
        os.close(ours)
        time.sleep(0.2)  # it now writes to a terminal that is gone
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP
    assert load("run/ckpt.pt")["step"] == runlog.read(Path("run"))[-1]["step"] >= 3
