"""A run's folder has one writer, spares the user's files, holds no training text, and says what was trained."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SANDWICH,
    TINY,
    after_step,
    assert_same_run,
    fit,
    load,
    prose,
    result,
    resume,
    script,
    stop_at,
)
from test_train import log

import checkpoint
import compare
import evaluate
import prepare
import system
import train
from dataset import Dataset
from system import InputError

pytestmark = pytest.mark.usefixtures("toy")
posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's signals, limits or renaming")
SHUFFLE = "--program=shuffle"  # as the fixture `run` has


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def refused(cause, action, *args):
    """The error names its cause, and no file changes."""
    before = contents(".")
    with pytest.raises(InputError, match=cause):
        action(*args)
    assert contents(".") == before


@pytest.mark.parametrize("locks_work", [True, pytest.param(False, marks=posix)])
def test_a_live_run_keeps_other_writers_out(run, monkeypatch, locks_work):
    def intrude(_):
        refused("in use", fit, "live", "--overwrite")
        refused("in use" if locks_work else "delete live/.in-use", resume, "live")
        assert Path("live/.in-use").exists() != locks_work

    if not locks_work:
        monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "not implemented")))
    after_step(monkeypatch, 7, intrude)
    assert_same_run(run, fit("live", SHUFFLE))
    assert not Path("live/.in-use").exists()


@pytest.mark.parametrize("flag", ["--overwrite=False", "--init_from=resume"])
def test_what_another_run_wrote_while_this_one_was_starting_is_kept(monkeypatch, flag):
    def make_optimizers(*args, plain=train.make_optimizers):
        monkeypatch.setattr(train, "make_optimizers", plain)
        stop_at(2, "run", flag)
        return plain(*args)

    if "resume" in flag:
        stop_at(1, "run")
    monkeypatch.setattr(train, "make_optimizers", make_optimizers)
    with pytest.raises(InputError, match="holds a run|in use"):
        fit("run", flag)
    assert load("run/ckpt.pt")["step"] == 2


@posix
def test_a_run_whose_folder_is_renamed_stops_resumes_and_leaves_its_successor_alone(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="renamed"):
        after_step(patch, 8, lambda _: [os.rename("live", "renamed"), os.mkdir("live")])
        fit("live", SHUFFLE)
    assert_same_run(run, resume("renamed"))
    assert not os.listdir("live")


@pytest.mark.parametrize("name", "ckpt.pt best.pt log.csv result.json curves.png source".split())
def test_a_file_of_the_users_is_never_overwritten(name):
    torch.save({"model": {}, "config": {}}, name)  # as nanoGPT's checkpoint is
    refused(name, fit, ".", "--overwrite")


def test_overwriting_has_to_be_asked_for_and_deletes_only_what_every_run_writes(run, monkeypatch):
    for name in "maps.png", "explain.png", "source/notes.py", "sampler.py":
        (run / name).write_text("mine")
    refused("--overwrite", fit, run)
    with monkeypatch.context() as patch, pytest.raises(TypeError):  # a run that dies at its first step
        patch.setattr(train, "losses", None)
        fit(run, "--overwrite")
    assert not (run / "best.pt").exists() and not (run / "result.json").exists()
    assert result(fit(run, "--overwrite", "--max_iters=1"))["config"]["program"] == "stack"
    assert list(contents(run).values()).count(b"mine") == 4 and not (run / "source/notes.py").exists()


def test_a_run_gets_a_new_folder_with_only_the_configs_and_modules_in_use(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("heads.py").write_text("n = 2")
    Path("mine.py").write_text("import heads\nn_head = heads.n")
    for _ in range(2):
        kept = train.run(*TINY, "config/loop.py", "mine.py", max_iters=1).path.with_name("source")
    del sys.modules["heads"]
    assert sorted(os.listdir("runs")) == ["loop-mine-toy-cpu", "loop-mine-toy-cpu-2"]
    assert sorted(os.listdir(kept / "config")) == ["cpu.py", "loop.py", "mine.py"] and (kept / "heads.py").exists()
    assert (kept / "model.py").read_bytes() == (ROOT / "model.py").read_bytes()


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--seed=7", "nothing.*--max_iters"),
        ("--n_embd=32", "n_embd is 16"),
        ("--dataset=other", "--init_from=run --dataset=other"),
        ("--train_tokens=500", "train_tokens is 0"),
        ("--min_depth=2", "min_depth is 1"),
        ("--eval_context=8", "eval_context is 0"),
        ("--minutes=5", r"--max_iters=\d"),
    ],
)
def test_what_resuming_cannot_change_is_refused_with_the_command_that_can(run, flag, cause):
    refused(cause, resume, run, flag)


def test_weights_alone_cannot_be_resumed(run):
    shutil.copy(run / "best.pt", run / "ckpt.pt")
    refused("--init_from=run.ckpt.pt", resume, run)


def test_an_interval_that_is_given_is_obeyed_on_a_short_text_and_after_resuming():
    cut = resume(stop_at(2, "cut", "--train_tokens=128"))  # two steps to an epoch
    assert [row["step"] for row in log(cut) if "val_bpb" in row] == [6, 12]


def test_resuming_changes_nothing_in_a_finished_run_or_on_another_text(run, capsys):
    Path("longer.py").write_text("max_iters = 80")
    before = contents(run)
    assert contents(resume(run, "longer.py")) == before and "--max_iters=80" in capsys.readouterr().out
    prepared("toy", 1, "--tokenizer_from=run")
    refused("changed", resume, run, "--max_iters=13")


def test_an_unfinished_run_says_so_and_changes_on_the_way_are_in_its_result(run, capsys):
    os.utime(run / "ckpt.pt", (0, 0))
    cut = stop_at(7, "cut")
    assert not checkpoint.load_run().finished and re.search("newest.*cut\n.*unfinished", capsys.readouterr().err)
    (cut / "source/model.py").write_text("edited = 1")  # so that today's differs from what the run kept
    found = result(resume(cut, "--learning_rate=0.001", "--dtype=bfloat16"))
    assert [(change["step"], change["what"]) for change in found["changes"]] == [(7, "learning_rate"), (7, "the code")]
    assert re.search("float32.*step 7.*bfloat16", found["hardware"]) and b"edited = 1" in contents(cut).values()


@pytest.mark.parametrize("step", [3, 8])
def test_resuming_with_no_steps_left_evaluates_the_last_one(step):
    cut = resume(stop_at(step, "cut"), f"--max_iters={step}")
    assert result(cut)["best_step"] == step == log(cut)[-1]["step"]


@pytest.mark.parametrize("max_iters", [3, 4])
def test_a_damaged_best_checkpoints_score_goes_with_it(monkeypatch, max_iters):
    after_step(monkeypatch, 3, lambda training: training.averaged_model.wte.weight.data.zero_())
    before = result(fit("run", "--max_iters=3", "--eval_interval=2", "--warmup_iters=0"))["best_bpb"]
    Path("run/best.pt").write_text("mine")
    assert before < result(resume("run", f"--max_iters={max_iters}"))["best_bpb"] == log("run")[-1]["val_bpb"]
    assert b"mine" in contents("run").values()


def test_a_log_that_a_spreadsheet_has_held_or_saved_stops_no_run(run, monkeypatch):
    path = stop_at(3, "cut", SHUFFLE) / "log.csv"
    path.write_text(path.read_text() + ",,,,\n\n1", "utf-8-sig", newline="\r\n")
    after_step(monkeypatch, 5, lambda _: [path.unlink(), path.mkdir()])  # so that it cannot be written
    after_step(monkeypatch, 9, lambda _: path.rmdir())
    assert_same_run(run, resume("cut"))


@pytest.mark.draws
def test_the_curves_show_every_column_of_the_log(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *args, **options: figures.append(figure))
    rows = log(fit("run", SHUFFLE, "--max_iters=2"))
    plotted = [line.get_ydata()[-1] for ax in figures[0].axes for line in ax.lines]
    assert sorted([*plotted, 2]) == sorted(rows[-1].values()) and Path("run/curves.png").exists()


@pytest.mark.parametrize("resumed", [False, True])
def test_the_two_printed_commands_train_the_baseline_and_compare(capsys, resumed):
    fit("my run", "config/shuffle.py", "--spectral", "--seed=3", "--max_iters=2")
    if resumed:
        resume("my run", "--max_iters=3")
    for command, line in zip([train, compare], capsys.readouterr().out.splitlines()[-2:], strict=True):
        _, file, *args = shlex.split(line)
        assert Path(file).samefile(command.__file__)
        command.main(args)
    ours, baseline = (result(folder)["config"] for folder in args)
    assert {name for name, _ in ours.items() - baseline.items()} - {"init_from"} == {"program", "spectral", "out_dir"}


def test_a_terminal_gets_a_bar_with_the_speed_and_the_run_ends_with_a_sample(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("journal.SHOWN_TOKENS", 9)
    sample = train.run(*TINY, max_iters=2).generate(seed=0, max_new_tokens=9).strip()
    shown, bar = capsys.readouterr()
    assert system.printable(sample) in shown and re.search("100%.*tokens/s.*left", bar)
    assert max(map(len, re.findall(r"\| step[^\r]*left", bar))) < 65 and "bpb at step 2" in shown


def test_a_huge_max_iters_just_starts_and_any_failure_names_the_command_that_resumes(monkeypatch, capsys):
    after_step(monkeypatch, 7, Mock(side_effect=RuntimeError("CUDA error: unspecified launch failure")))
    monkeypatch.setattr("signal.signal", Mock())
    with pytest.raises(SystemExit, match="launch failure.*sharing"):
        system.as_command(lambda: fit("run", f"--max_iters={10**20}"))
    assert "--init_from=resume --out_dir=run" in capsys.readouterr().out and load("run/ckpt.pt")["step"] == 6


def test_a_picture_that_cannot_be_drawn_costs_no_result(monkeypatch):
    monkeypatch.setattr("journal.Journal.draw_curves", Mock(side_effect=ValueError))
    assert result(fit("run", "--max_iters=1"))


# ---- Signals and full disks ----


def test_a_second_ctrl_c_stops_an_edit_that_hangs(run, monkeypatch, capfd):
    def hang(_):
        for number in signal.SIGINT, signal.SIGTERM:  # one Ctrl-C, as it arrives under run.sh
            signal.raise_signal(number)
        assert "saving" in capfd.readouterr().err
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 8, hang)
        fit("cut", SHUFFLE)
    assert load("cut/ckpt.pt")["step"] == 6
    assert_same_run(run, resume("cut"))


@pytest.mark.parametrize("name, program", [("ckpt.pt", "shuffle"), ("source", "sandwich"), ("sampler.py", "sandwich")])
def test_a_kill_while_a_run_is_set_up_leaves_a_checkpoint_with_its_own_code(run, monkeypatch, name, program):
    def replace(new, path, plain=os.replace):
        return sys.exit() if path == run / name else plain(new, path)

    Path("mine.py").write_text(SANDWICH)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", replace)
        fit(run, "mine.py", "--n_layer=4", "--overwrite", "--max_iters=2")
    found = result(resume(run))
    assert (found["config"]["program"], found["changes"]) == (program, [])
    assert (run / "source/config/mine.py").exists() == (program == "sandwich")


@posix
def test_under_nohup_a_hang_up_stops_nothing(monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGHUP))
    assert result(fit("run", "--max_iters=2"))
    signal.signal(signal.SIGHUP, before)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGHUP"])
def test_a_killed_process_goes_on_to_the_same_end(name):
    flags = SHUFFLE, "--max_iters=80", "--eval_interval=9"
    ours, theirs = os.openpty()
    subprocess.run("stty rows 24 cols 80".split(), stdin=theirs, check=True)  # with no size, it shows no bar
    command, path = [sys.executable, ROOT / "train.py", *TINY, *flags, "--out_dir=cut"], Path("cut/log.csv")
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        signal.signal(signal.SIGHUP, before)
        os.close(theirs)
        while process.poll() is None and not (path.exists() and path.read_text().count("\n") > 11):
            os.read(ours, 4096)
        os.close(ours)  # it now writes to a terminal that is gone
        time.sleep(0.05)
        process.send_signal(signal.Signals[name])
    step = load("cut/ckpt.pt")["step"]
    assert process.returncode and 9 <= step < 80 and (name == "SIGKILL" or step == log("cut")[-1]["step"])
    assert_same_run(fit("whole", *flags), resume("cut"))


@posix
def test_a_full_disk_keeps_the_last_checkpoint_and_is_reported_even_after_ctrl_c(run, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step(monkeypatch, 13, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(OSError, match="ckpt.pt"):
            stop_at(13, run, "--init_from=resume", "--max_iters=20")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load("run/ckpt.pt")["step"] == 12 and not list(run.glob("*.partial"))


# ---- What leaves the machine ----


def prepared(name, seed, flag="--vocab_size=270"):
    Path(f"{name}.txt").write_text(prose(200, seed), "utf-8")
    prepare.main([f"--input={name}.txt", flag])


def test_neither_a_run_nor_its_child_holds_training_text_or_an_absolute_path():
    prepared("toy", 0)
    fit("runs/a", "--ngram=0.5", "--max_iters=1")
    prepared("more", 1, "--tokenizer_from=runs/a")
    fit("runs/b", "--dataset=more", "--init_from=runs/a", "--max_iters=1")
    assert result(resume("runs/b", "--max_iters=2"))["fine_tuned_from"] == "runs/a"
    stored = b"".join(contents("runs").values())
    for data in Dataset("toy"), Dataset("more"):
        passage = data.tokens("train")[50:70]
        assert not any(passage.astype(kind).tobytes() in stored for kind in (np.uint16, np.int32, np.int64))
        assert data.tokenizer.decode(passage).encode() not in stored and os.getcwdb() not in stored


def test_the_ngram_is_found_from_anywhere_and_a_checkpoint_without_it_says_so(monkeypatch, capsys, tmp_path_factory):
    prepared("toy", 0)
    run, text = fit("run", "--ngram=0.5", "--max_iters=1").resolve(), prose(5, seed=99)
    expected = checkpoint.load_run(run).score(text)
    prepared("toy", 7)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert checkpoint.load_run(run).score(text) == expected
    alone = shutil.copy(run / "best.pt", "alone.pt")
    assert checkpoint.load_run(alone).score(text) > expected and "net alone" in capsys.readouterr().err
    prepared("toy", 0, "--tokenizer_from=alone.pt")  # as that note advises
    assert checkpoint.load_run(alone).score(text) == expected
    Path("half.txt").write_text(prose(20) + prose(20, seed=5), "utf-8")
    evaluate.main([alone, "--input=half.txt", "--json"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["trained_on"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.slow
def test_a_child_of_a_released_run_copies_none_of_the_text_in_its_checkpoint():
    shutil.copytree(ROOT / "tests/release/7654516", ".", dirs_exist_ok=True)
    child = fit("child", "--n_embd=8", "--dataset=more", "--init_from=runs/ngram", "--max_iters=1")
    passage = Dataset("toy").tokens("train")[50:70].tobytes()
    assert passage in Path("runs/ngram/best.pt").read_bytes() and passage not in b"".join(contents(child).values())


def test_without_wandb_the_option_says_what_to_install_and_spares_the_old_run(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    refused("pip install wandb", fit, run, "--overwrite", "--wandb_log")


@pytest.mark.slow
def test_wandb_gets_the_rows_of_the_log():
    env = dict.fromkeys("WANDB_DIR WANDB_CONFIG_DIR WANDB_CACHE_DIR WANDB_DATA_DIR".split(), os.getcwd())
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    script("train.py", *TINY, "--out_dir=run", "--wandb_log", env=os.environ | env, check=True)
    sent = next(Path("wandb").glob("offline-*/*.wandb")).read_bytes()
    assert all(str(row["loss"]).encode() in sent for row in log("run")) and b"a sample" not in sent
