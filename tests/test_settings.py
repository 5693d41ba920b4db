"""Config options: which value wins, what is refused, and what is said about a value that goes unused."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, stop_at
from hypothesis import given
from hypothesis import settings as limits
from hypothesis import strategies as st

import checkpoint
import settings
import train
from dataset import Dataset
from extras.options import Config
from model import GPT, MLP
from system import InputError


def resolve(args, file=""):
    Path("mine.py").write_text(file)
    return settings.resolve(Config, *settings.parse_args(["--device=cpu", *args.split()]))


@limits(max_examples=50)
@given(st.sampled_from(fields(Config)), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_flag_gives_its_options_type_or_an_error_that_names_it(option, text):
    try:
        cfg, _ = settings.resolve(Config, *settings.parse_args([f"--{option.name}={text}"]))
    except InputError as error:
        assert option.name in str(error)
    else:
        assert type(vars(cfg)[option.name]) is type(option.default)


@pytest.mark.parametrize(
    "args, file, expected",
    [
        ("--dropout=0 --muon_lr=1e-3 --out_dir=a=b --dataset=12", "", "dropout=0.0 muon_lr=0.001 out_dir=a=b"),
        ("--seed 3 --compile false --spectral config/loop.py", "", "seed=3 compile=False spectral=True program=loop"),
        # The defaults, then the scale, then files, then flags.
        ("--n_layer=6 mine.py", "_n = 2\nmax_iters *= _n\nn_layer = 5", "n_embd=64 max_iters=3000 n_layer=6"),
        ("--device=cuda", "", "n_embd=320 block_size=1024 max_iters=5000 train_tokens=0 attn_dropout=-1.0"),
        ("--device=cuda config/shuffle.py config/scarce.py", "", "n_embd=64 scale=cpu"),
        ("--device=mps", "", "n_embd=64 train_tokens=50000"),
        ("--device=cuda config/cpu.py config/shuffle_5m.py", "", "n_embd=48"),
        ("config/shuffle_5m.py mine.py", "scale = 'full'", "n_embd=224"),
        ("mine.py", "dataset = 'mine'", "train_tokens=0"),
        ("config/quick.py mine.py", "minutes *= 2", "minutes=20.0"),
        # A warm-up that would take over half of the run takes a tenth, unless it is a flag.
        ("--max_iters=40", "", "warmup_iters=4"),
        ("--max_iters=150", "", "warmup_iters=75"),
        ("--max_iters=40 --warmup_iters=75", "", "warmup_iters=75"),
    ],
)
def test_the_right_value_wins(args, file, expected):
    cfg, _ = resolve(args, file)
    assert set(expected.split()) <= {f"{name}={value}" for name, value in vars(cfg).items()}
    assert os.listdir() == ["mine.py"]  # reading a config prepares nothing


@pytest.mark.parametrize(
    "args, remedy",
    [
        ("--max_epochs=3", "--minutes"),
        ("--max_loops=3", "--program=loop"),
        ("config/baseline_decay.py config/scarce.py", "--weight_decay=7.5"),
        ("config/scarce.py config/baseline_decay.py", ""),  # this builds on the earlier value
        ("config/shuffle.py config/scarce.py", ""),
        ("config/quick.py", ""),
    ],
)
def test_a_value_that_goes_unused_is_named_with_what_would_use_it(args, remedy):
    notes = "".join(resolve(args)[1].values())
    assert remedy in notes and bool(notes) == bool(remedy)


MISTAKES = {
    "--n_embd=18": "n_head",
    "--spectral --mix_previous": "mix_previous",
    "--min_depth=7": "max_depth",
    "--dtype=int8": "dtype",
    "--program=shufle": "shufle.*shuffle",
    "--warmup_iters=13": "warmup_iters.*12 steps",
    "--scale=big": "scale",
    "--dropuot=0.1": "'dropout'",
    "--dropout=1": "below 1",
    "--learning_rate=nan": "learning_rate",
    "--max_iters --seed=5": "max_iters",
    "--vocab_size=300": "prepare.py",
    "--epochs=3": "max_iters",
    "--eval_iters=1 --gradient_accumulation_steps=4 --min_lr=0": "(?s)eval_tokens.*micro_batch_size.*5%",
    "--eval_order=0,3": "out of range",
    "config/nope.py": "nope.py",
    "--init_from=gpt2-xl": "GPT-2",
    "--init_from=resume": "--out_dir",
    "--init_from=nowhere": "nowhere",
    "--dataset=nope": "prepare.py",
    "--dataset=../up": "folder name",
    "--block_size=9000": r"\d+ tokens.*9000",
    # Sizes that cannot fit.
    "--n_embd=64000": "GB",
    "--mlp_ratio=1000000000": "GB",
    "--pointer=1000000000000": "GB",
    "--n_layer=1000000": "below",
    "--batch_size=1000000000": "below",
    "--program=loop --max_loops=9000": "at most",
    # A config file's third line.
    "mine.py|weight_decy = 1": "mine.py(?s:.*)'weight_decay'",
    "mine.py --program=<lambda>|import programs; programs.sampler(lambda cfg, rng, t=0: [0])": "step; rename t",
    "mine.py|n_layer = = 2": "mine.py.*line 3",
    "mine.py|import json; json.loads('{')": "mine.py.*line 3",
    "mine.py|import train; train.lr_factor = None": "lr_factor.*edit",
    "mine.py|from model import MLP; MLP.forward = None": "forward.*edit",
    "mine.py|from model import GPT; GPT.extra_repr = lambda self: ''": "extra_repr.*edit",  # an inherited method
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_before_anything_is_written(toy, monkeypatch, mistake):
    for owner, name in (train, "lr_factor"), (MLP, "forward"), (GPT, "extra_repr"):  # so that they are put back
        monkeypatch.setattr(owner, name, getattr(owner, name))
    args, _, line = mistake.partition("|")
    Path("mine.py").write_text(f"dropout = 0.1\n\n{line}\n")
    with pytest.raises(InputError, match=MISTAKES[mistake]):
        train.main(TINY + args.split())
    assert not Path("runs").exists()
    if "edit" in MISTAKES[mistake]:  # the patch is still in place, so no later run may start either
        with pytest.raises(InputError, match="restart"):
            train.main(TINY)


def test_a_config_file_sees_the_sizes_of_the_final_dataset(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    cfg, _ = resolve("config/quick.py mine.py", "dataset = 'toy'\nminutes = 0.001")
    assert cfg == resolve("config/quick.py --dataset=toy --minutes=0.001")[0]
    assert cfg.bigrams == toy.meta["train_tokens"] // 10 and cfg.batch_size % 3 == 0


@pytest.mark.slow
def test_a_run_is_sized_by_the_dataset_that_it_has_just_prepared():
    Path("sized.py").write_text("seed = dataset_sizes()['train_tokens']")
    stop_at(1, "run", "sized.py", "--dataset=pydoc")
    assert checkpoint.load_run("run").cfg.seed == Dataset("pydoc").meta["train_tokens"]


def test_a_plain_field_is_an_option_and_numpys_numbers_are_numbers():
    @dataclass
    class Mine(Config):
        strength: float = 0

    assert settings.resolve(Mine, [], {"strength": np.float32(-0.5)})[0].strength == -0.5


def test_help_lists_every_option(capsys):
    train.main(["--help"])
    shown = capsys.readouterr().out
    assert all(f"--{option.name}=" in shown for option in fields(Config))
