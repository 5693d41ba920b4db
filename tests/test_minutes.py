"""--minutes, on a made-up clock that only steps and scored tokens advance."""

import json
import re
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import ADDED, TINY, after_step, assert_same_run, config, fit, resume

import compare
import reproduce
import settings
import train
from extras.analysis import records, speed
from extras.recipe import minutes
from support import hardware, scoring, start
from support import log as runlog
from support.cli import HERE, InputError
from support.dataset import Dataset
from support.journal import Stats

UNTIMED = [flag for flag in TINY if not re.match("--(max_iters|warmup_iters|eval_interval)", flag)]


@pytest.fixture
def clock(toy, monkeypatch):
    now, step, token_bits = [0.0], train.losses, scoring.token_bits

    def stepping(model, idx, targets, order, *more):
        now[0] += 1 + 0.5 * len(order)
        return step(model, idx, targets, order, *more)

    def scored(model, tokens, order, stride, *more, **options):
        now[0] += 1e-4 * len(tokens) * (1 + len(order)) * 16 / stride
        return token_bits(model, tokens, order, stride, *more, **options)

    monkeypatch.setattr(train, "losses", stepping)
    monkeypatch.setattr(scoring, "token_bits", scored)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def timed(out_dir, *flags):
    train.main([*UNTIMED, f"--out_dir={out_dir}", *flags])
    return json.loads(Path(out_dir, "result.json").read_text())["config"]


@pytest.mark.parametrize("program", ["stack", "loop"])
def test_a_run_fills_its_minutes_and_the_flags_that_it_prints_repeat_it(clock, capsys, program):
    first = timed("timed", f"--program={program}", "--minutes=3")
    assert clock[0] + minutes._UNTIMED_SECONDS == pytest.approx(180, rel=0.05)
    flags = re.search("exactly, add (.*)", capsys.readouterr().out)[1].split()
    again = timed("again", f"--program={program}", "--minutes=3", *flags)
    assert_same_run(Path("timed"), Path("again"))
    keys = [records.options(records.of_run(Path(name)))["max_iters"] for name in ("timed", "again")]
    assert keys == ["by the clock", first["max_iters"]] and again["max_iters"] == first["max_iters"]


SIZED = "n_embd = 8 if 0 < speed < 1e-3 else 16"


def test_a_config_file_sizes_its_model_by_the_measured_speed(clock, capsys, monkeypatch):
    Path("sized.py").write_text(SIZED)
    flags = ["sized.py", "--minutes=2", *(flag for flag in UNTIMED if "n_embd" not in flag)]
    train.main([*flags, "--out_dir=fast"])
    step = train.losses
    monkeypatch.setattr(train, "losses", lambda *args: (clock.append(clock.pop() + 7.5), step(*args))[1])
    train.main([*flags, "--out_dir=slow", "--seed=2"])
    printed = re.findall("exactly, add (.*)", capsys.readouterr().out)[1].split()
    train.main([*flags, *printed, "--out_dir=again", "--seed=2"])
    assert_same_run(Path("slow"), Path("again"))

    fast, slow = (records.of_run(Path(name)) for name in ("fast", "slow"))
    gflops = speed.step_flops(config(*TINY), 3, 280) / 1e9 / 2.5
    assert [run["config"]["speed"] for run in (fast, slow)] == pytest.approx([gflops, gflops / 4], rel=0.15)
    assert [run["config"]["n_embd"] for run in (fast, slow)] == [16, 8]
    (job,) = reproduce.plan(["sized.py"], "2", [], flags[1:], Path("out"))
    assert (
        records.alike(fast, slow) and job.hashes["experiment"] == slow["experiment"]
    )  # they are seeds of one experiment


def test_a_given_speed_is_kept_and_one_that_no_file_reads_is_not_timed(clock, capsys):
    Path("sized.py").write_text("dropout = min(0.5, speed / 100)")
    assert timed("given", "sized.py", "--minutes=1", "--speed=25")["dropout"] == 0.25
    assert timed("unread", "--minutes=1")["speed"] == 0 and "--speed" not in capsys.readouterr().out


def test_a_timed_run_resumes_exactly(clock, monkeypatch):
    timed("whole", "--minutes=1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        after_step(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        timed("cut", "--minutes=1")
    assert_same_run(Path("whole"), resume("cut", "--minutes=1"))


def test_max_epochs_ends_it_sooner_and_too_little_time_is_refused(clock):
    assert timed("run", "--minutes=5", "--max_epochs=2.5", "--train_tokens=256")["max_iters"] == 10
    with pytest.raises(InputError, match="give more"):
        timed("short", "--minutes=0.1")
    assert not Path("short").exists()


def test_a_users_short_text_is_scored_early(toy):
    timed("run", "--train_tokens=256", "--max_iters=16")  # an epoch is 4 steps, and the interval 300
    assert [row["step"] for row in runlog.read(Path("run")) if "val_bpb" in row] == [4, 5, 7, 9, 12, 15, 16]


@pytest.mark.parametrize("flags, expected", [("--minutes=3", False), ("--minutes=4", True)])
def test_it_compiles_only_where_that_can_pay(clock, monkeypatch, flags, expected):
    monkeypatch.setattr(hardware, "compile_parts", lambda model, device: False)
    cfg = config(*UNTIMED, "--compile=True", "--minutes=4", "--train_tokens=256", flags)
    planned = minutes.plan(cfg, [], {}, Stats(), lambda cfg: train.Training(cfg, Dataset("toy")), train.fit)
    assert planned.compile == expected


A_MINUTE_ON_A_LAPTOP = "--scale=cpu --minutes=1 --speed=10"
HOURS_ON_A_GPU = "--scale=full --minutes=240 --speed=50000"


@pytest.fixture
def recipe(toy, monkeypatch):
    def sized(tokens, flags):
        meta = toy.meta | {"train_tokens": tokens, "val_tokens": tokens // 20, "vocab_size": 4096}
        monkeypatch.setattr(settings.dataset, "Dataset", lambda name: Mock(meta=meta))
        return config("config/quick.py", "--dataset=toy", *flags.split())

    return sized


@pytest.mark.parametrize("budget", [A_MINUTE_ON_A_LAPTOP, HOURS_ON_A_GPU, "--scale=cpu", "--scale=full"])
@pytest.mark.parametrize("tokens", [300, 11_000, 200_000, 1_440_000, 150_000_000])
def test_the_quick_recipe_is_sound_at_any_size(recipe, tokens, budget):
    cfg = recipe(tokens, budget)
    cfg.check()
    assert cfg.block_size < tokens and 2 <= cfg.n_layer <= 16 and 64 <= cfg.n_embd <= 768
    assert 0 <= cfg.dropout <= 0.2 and 0 <= cfg.weight_decay <= 2
    assert cfg.max_epochs * tokens / (cfg.batch_size * cfg.block_size) >= 15  # the epochs allow this many steps


def test_a_minute_on_a_laptop_gets_a_small_model_that_is_not_held_back(recipe):
    cfg = recipe(1_440_000, A_MINUTE_ON_A_LAPTOP)
    assert (cfg.n_layer, cfg.n_embd, cfg.batch_size) == (2, 96, 2)
    assert cfg.dropout == cfg.consistency == cfg.eval_context == 0


def test_hours_on_a_gpu_get_a_model_as_large_as_the_text_can_use(recipe):
    book, plays, library = (recipe(tokens, HOURS_ON_A_GPU) for tokens in (200_000, 1_440_000, 150_000_000))
    assert book.n_embd < plays.n_embd < library.n_embd and book.batch_size < plays.batch_size < library.batch_size
    assert 8e6 < 12 * plays.n_layer * plays.n_embd**2 < 13e6  # the post's model has 10.5 million parameters
    assert plays.consistency and plays.dropout == 0.2
    assert not library.consistency and library.dropout < plays.dropout and library.weight_decay < plays.weight_decay


@pytest.mark.parametrize("minutes, shape", [(10, (3, 160, 2048)), (60, (4, 192, 4096))])
def test_the_quick_recipe_gives_the_sizes_that_it_was_fitted_to(recipe, minutes, shape):
    cfg = recipe(1_440_000, f"--scale=cpu --minutes={minutes} --speed=40")
    assert (cfg.n_layer, cfg.n_embd, cfg.batch_size * cfg.block_size) == shape


@pytest.mark.parametrize("keys, bigrams, context", [("", 0, 0), (ADDED, 50, 16_384)])
def test_the_quick_recipe_fine_tunes_the_model_that_it_is_given(toy, keys, bigrams, context):
    parent = fit("start", *keys.split())
    cfg, _ = start.configure([HERE / "config/quick.py"], {"dataset": "toy", "device": "cpu", "init_from": str(parent)})
    assert (cfg.n_embd, cfg.bigrams, cfg.eval_context, cfg.minutes) == (16, bigrams, context, 10)


@pytest.mark.parametrize("flag", ["--warmup_iters=3", "--warmup_iters=500", "--eval_interval=7"])
def test_only_what_the_clock_chose_is_ignored(clock, capsys, flag):
    steps = timed("a", "--minutes=0.5")["max_iters"]
    timed("given", "--minutes=0.5", "--seed=2", flag)
    a, given = (records.of_run(Path(name)) for name in ("a", "given"))
    slower = a | {"config": a["config"] | {"seed": 2, "max_iters": 9, "warmup_iters": 1, "eval_interval": 2}}
    slower["experiment"] = records.experiment_hash(slower)
    assert records.alike(a, slower) and not records.alike(a, given)
    for flags, same in ([], slower), ([flag], given):
        (job,) = reproduce.plan(["baseline"], "2", [], [*UNTIMED, "--minutes=0.5", *flags], Path("out"))
        assert job.hashes["experiment"] == same["experiment"]
    capsys.readouterr()
    compare.main(["a", "given"])
    shown = capsys.readouterr().out
    assert re.search(rf"{flag[2:].partition('=')[0]} +by the clock +\d", shown) and re.search(
        rf"\na .* {steps}\n", shown
    )
