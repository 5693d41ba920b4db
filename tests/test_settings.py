import os
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, config, script
from hypothesis import given
from hypothesis import strategies as st

import settings
import train
from settings import Config
from support import start
from support.cli import InputError
from support.configurator import parse_args
from support.dataset import Dataset
from support.validation import evaluated_steps


@given(st.text(), st.integers(1, 10**12), st.floats(0, 1, exclude_max=True), st.booleans())
def test_flags_round_trip(out_dir, max_iters, dropout, compile):
    values = {"out_dir": out_dir, "max_iters": max_iters, "dropout": dropout, "compile": compile}
    assert parse_args(Config, [f"--{name}={value}" for name, value in values.items()]) == ([], values)


@given(st.sampled_from(fields(Config)), st.one_of(st.text(), st.floats().map(str), st.integers().map(str)))
def test_any_flag_gives_its_keys_type_or_an_error_that_names_it(field, text):
    try:
        value = parse_args(Config, [f"--{field.name}={text}"])[1][field.name]
    except InputError as error:
        assert field.name in str(error)
    else:
        assert type(value) is type(field.default) and value == value


def test_awkward_values_parse():
    cfg = config("--dropout=0", "--learning_rate=1e-3", "--out_dir=a=b/c", "--spectral", "--dataset=12")
    assert (cfg.dropout, cfg.learning_rate, cfg.out_dir, cfg.spectral, cfg.dataset) == (0, 0.001, "a=b/c", True, "12")
    assert cfg.attention_dropout() == config("--dropout=0", "--scale=full").attention_dropout() == 0


def test_a_value_may_follow_its_key_after_a_space():
    cfg = config(*"--attn_dropout -1 --compile false --spectral config/loop.py --seed 3 --in_epochs".split())
    assert (cfg.attn_dropout, cfg.compile, cfg.spectral, cfg.program, cfg.seed) == (-1, False, True, "loop", 3)


def test_precedence_is_defaults_scale_files_flags():
    Path("a=1.py").write_text("import math\n_twice = 2\nmax_iters *= _twice\nn_layer = 5\ndropout = 0\n")
    cfg = config("--n_layer=6", "a=1.py", "--scale=cpu")
    assert (cfg.mlp_ratio, cfg.n_embd, cfg.max_iters, cfg.n_layer, cfg.dropout) == (4, 64, 3000, 6, 0)


def test_full_scale_is_the_posts_recipe():
    cfg = config("config/shuffle.py", "--scale=full")
    assert (cfg.block_size, cfg.batch_size, cfg.max_iters, cfg.warmup_iters, cfg.train_tokens) == (
        1024,
        32,
        5000,
        500,
        0,
    )
    assert (cfg.muon_lr, cfg.learning_rate, cfg.weight_decay, cfg.dropout) == (0.02, 3e-3, 0.25, 0.3)
    assert cfg.attention_dropout() == 0.3


def test_auto_scale_follows_the_device_unless_something_names_it(monkeypatch):
    monkeypatch.setattr(settings, "pick_device", lambda name: torch.device("cuda" if name == "auto" else name))
    Path("full.py").write_text("scale = 'full'\ndevice = 'cpu'")
    assert [config().n_embd, config("--device=cpu").n_embd, config("--device=mps").n_embd] == [320, 64, 64]
    assert [config("full.py").n_embd, config("config/cpu.py", "config/shuffle_5m.py").n_embd] == [320, 48]


def test_only_built_in_datasets_are_sliced_by_default():
    Path("mine.py").write_text("dataset = 'mine'")
    cases = [], ["--dataset=pydoc"], ["--dataset=mine"], ["mine.py"], ["mine.py", "--train_tokens=900"]
    assert [config("--scale=cpu", *case).train_tokens for case in cases] == [50_000, 50_000, 0, 0, 900]


@pytest.mark.parametrize(
    "args, message",
    [
        ("--n_embd=15", "not divisible"),
        ("--n_embd=18", "is odd"),
        ("--spectral --mix_previous", "turn one of them off"),
        ("--min_depth=7", "above max_depth"),
        ("--device=cuda:99", "no device"),
        ("--dtype=int8", "dtype must be"),
        ("--program=shufle", "no program"),
        ("--scale=big", "scale must be"),
        ("--dropuot=0.1", "did you mean 'dropout'"),
        ("--dropout=1", "below 1"),
        ("--learning_rate=nan", "finite"),
        ("--min_lr 1e-4", "nanoGPT's.*5% of its peak"),
        ("--gradient_accumulation_steps=4", "micro_batch_size"),
        ("--eval_only", "evaluate.py"),
        ("--init_from=gpt2-xl", "GPT-2's weights"),
        ("--eval_order=0,3", "out of range"),
        ("--max_iters=1.5", "whole number"),
        ("--max_iters --seed=5", "needs a value"),
        ("config/nope.py", "no config file"),
        ("--init_from=resume", "--out_dir"),
        ("--init_from=nowhere", "no checkpoint"),
        ("--dataset=nope", "prepare.py"),
        ("--dataset=../up", "plain folder name"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(args, message):
    with pytest.raises(InputError, match=message):
        train.main(TINY + args.split())
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_mistake_in_a_config_file_is_one_line_and_a_failure():
    Path("mine.py").write_text("weight_decy = 1")
    done = script("train.py", "mine.py")
    assert done.returncode == 1
    assert done.stderr == "error: unknown config option in mine.py, 'weight_decy': did you mean 'weight_decay'?\n"


def test_help_lists_every_key_and_its_meaning(capsys):
    train.main(["--help"])
    shown = capsys.readouterr().out
    assert all(f"--{f.name}=" in shown and f.metadata["meaning"] in shown for f in fields(Config))
    assert "--n_embd=64 " in shown and "--device=cpu " in shown or torch.cuda.is_available()


def test_a_nanogpt_config_gets_one_error_that_lists_every_option_to_change():
    theirs = "eval_iters always_save_checkpoint lr_decay_iters min_lr gradient_accumulation_steps bias".split()
    Path("nano.py").write_text("".join(f"{name} = 1\n" for name in theirs) + "beta2 = 0.99\nwandb_log = False\n")
    for args in ["nano.py"], [f"--{name}=1" for name in theirs]:
        with pytest.raises(InputError) as error:
            config(*args)
        lines = str(error.value).splitlines()[1:]
        assert (
            [line.split("'")[1] for line in lines] == theirs and "eval_tokens" in lines[0] and "max_iters" in lines[2]
        )


@pytest.mark.parametrize("mistake", ["n_layer = 1 / 0", "n_layer = = 2", "import json; json.loads('{')"])
def test_an_exception_in_a_config_file_names_its_line(mistake):
    Path("mine.py").write_text(f"dropout = 0.1\n\n{mistake}\n")
    with pytest.raises(InputError, match=r"mine.py.*line 3\b"):
        config("mine.py")


def test_the_recipe_is_sized_by_the_final_dataset_and_minutes_and_prepares_no_other(toy):
    Path("mine.py").write_text("dataset = 'toy'\nminutes = 0.001")
    from_file = config("config/quick.py", "mine.py")
    assert from_file == config("config/quick.py", "--dataset=toy", "--minutes=0.001") and os.listdir("data") == ["toy"]
    assert from_file.bigrams == toy.meta["train_tokens"] // 10


def test_reading_the_recipe_prepares_nothing():
    assert config("config/quick.py").dataset == "shakespeare_gpt4_4096" and not os.listdir()


def test_a_run_is_sized_by_the_dataset_that_it_has_just_prepared():
    Path("sized.py").write_text("train_tokens = dataset_sizes()['train_tokens']")
    cfg, _ = start.configure([Path("sized.py")], {"dataset": "pydoc", "device": "cpu"})
    assert cfg.train_tokens == Dataset("pydoc").meta["train_tokens"]


def test_a_file_that_changes_the_minutes_does_so_once(toy):
    Path("twice.py").write_text("minutes *= 2")
    assert config("config/quick.py", "twice.py", "--dataset=toy").minutes == 20


def test_a_datasets_name_does_not_change_the_recipe(toy):
    found = []
    for name in "toy", "shakespeare_notes", "tinyshakespeare":
        shutil.copytree("data/toy", f"data/{name}", dirs_exist_ok=True) if name != "toy" else None
        cfg = config("config/quick.py", f"--dataset={name}")
        found.append((vars(cfg) | {"dataset": ""}, evaluated_steps(cfg, 10)))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("world", [3, 8])
def test_the_recipe_chooses_a_batch_that_the_ranks_can_share(toy, monkeypatch, world):
    monkeypatch.setenv("WORLD_SIZE", str(world))
    assert config("config/quick.py", "--dataset=toy").batch_size % world == 0


@pytest.mark.slow
def test_importing_a_script_runs_nothing():
    Path("importer.py").write_text(f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n")
    with open("importer.py", "a") as file:
        file.writelines(f"import {path.stem}\n" for path in ROOT.glob("*.py") if path.stem != "setup")
    done = script(Path("importer.py").resolve())
    assert (done.returncode, done.stdout, [p.name for p in Path().iterdir()]) == (0, "", ["importer.py"])
