import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import journal
import prepare
import programs
import source
import train
from dataset import Dataset
from extras.options import Config
from extras.recipe.gpt import RecipeGPT
from model import GPT, GPTConfig

ROOT = Path(__file__).resolve().parent.parent
TINY = (
    "--dataset=toy --scale=cpu --device=cpu --dtype=float32 --compile=False --n_layer=3 --n_embd=16 --block_size=16 "
    "--batch_size=4 --min_depth=1 --max_depth=6 --max_loops=2 --max_iters=12 --warmup_iters=1 --eval_interval=6 "
    "--log_interval=1 --spectral_start=2 --spectral_interval=2 --spectral_rate=0.2"
).split()
# What the recipe adds to the model.
ADDITIONS = {"pointer": 6, "pointer_match": 2, "window": 3, "mix_previous": True, "spelling": True, "bigrams": 50}
ADDED = " ".join(f"--{key}={value}" for key, value in ADDITIONS.items())
SANDWICH = """from programs import sampler
program = "sandwich"
@sampler
def sandwich(cfg, rng): return [0, *[1, 2] * rng.integers(1, 4), 3]
"""

GPUS_IN_SIGHT = dict(os.environ)  # for the one test that uses a GPU. The others must get the CPU from --device=auto.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # here and in subprocesses alike, since thread counts change rounding
torch.set_num_threads(1)


def toy_text(lines=400, seed=0):
    rng = random.Random(seed)
    parts = ["the otter", "a heron", "my café"], ["sees", "follows", "paints"], ["stones", "the river", "nothing"]
    return "".join(" ".join(rng.choice(part) for part in parts) + ".\n" for _ in range(lines))


def prose(lines, seed=0):
    """No line or passage of it occurs twice."""
    rng, words = random.Random(seed), toy_text().replace(".", "").split()[:60]
    return "".join(f"{' '.join(rng.choices(words, k=4))} {rng.randrange(10**9)}\n" for _ in range(lines))


@pytest.fixture(autouse=True)
def in_empty_folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(programs, "SAMPLERS", dict(programs.SAMPLERS))
    monkeypatch.setattr("settings._patched", set())
    monkeypatch.setattr("system.owns_process", False)
    # These would take most of a tiny run's time.
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(journal.Journal, "draw_curves", lambda self: None)
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **options: None)
    if not request.node.get_closest_marker("slow"):  # those compare with other processes
        monkeypatch.setattr(journal, "TRAIN_SAMPLE", 256)
        monkeypatch.setattr(programs, "_DEPTH_DRAWS", 100)
        monkeypatch.setattr(programs, "KEPT_DRAWS", 48)
    monkeypatch.setattr(journal, "SHOWN_TOKENS", 0)
    monkeypatch.setattr(source, "commit", lambda: "unknown")
    monkeypatch.setattr(os, "fsync", lambda file: None)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Make something in the test's folder, or copy what that made for an earlier test."""
    store = tmp_path_factory.mktemp("made_once")

    def make(name, action):
        kept = store / f"{name}-{journal.TRAIN_SAMPLE}"  # slow tests train without the shortcuts above
        if kept.exists():
            shutil.copytree(kept, ".", dirs_exist_ok=True, copy_function=shutil.copy)
        else:
            action()
            for made in {"data", name}:
                shutil.copytree(made, kept / made)

    return make


@pytest.fixture
def toy(made_once):
    Path("toy.txt").write_bytes(toy_text().encode())
    made_once("data", lambda: prepare.main(["--input", "toy.txt", "--vocab_size", "280"]))
    return Dataset("toy")


@pytest.fixture
def run(toy, made_once):
    made_once("run", lambda: fit("run", "--program=shuffle"))
    return Path("run")


def fit(out_dir, *flags):
    train.main([*TINY, f"--out_dir={out_dir}", *flags])
    return Path(out_dir)


def random_model(**changes):
    """Every weight is random: a fresh model's blocks are the identity, and would pass anything."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "block_size": 12, "n_layer": 3, "n_head": 2, "n_embd": 16}
    config = GPTConfig()
    vars(config).update(vars(Config()) | sizes | {"dropout": 0, "attn_dropout": 0} | changes)
    spellings = [b"%d" % (7 * i) for i in range(config.vocab_size)]
    model = RecipeGPT(config, spellings) if changes.keys() & ADDITIONS else GPT(config)
    for p in model.parameters():
        torch.nn.init.normal_(p, mean=float(p.ndim == 1), std=0.3)
    return model.eval()


def load(path):
    return torch.load(path, weights_only=True)


def script(name, *args, **options):
    command = [sys.executable, ROOT / name, *args]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)


def assert_same_run(a, b):
    for name in "ckpt.pt", "best.pt":
        torch.testing.assert_close(load(a / name)["model"], load(b / name)["model"], rtol=0, atol=0)
    torch.testing.assert_close(*(load(run / "ckpt.pt")["training"] for run in (a, b)), rtol=0, atol=0)
    assert (a / "log.csv").read_text() == (b / "log.csv").read_text()


def after_step(patch, step, action):
    """Call action(training) once that step is done, and before it is evaluated or saved."""
    original = train.Training.told_to_stop

    def asking(self):
        if self.steps == step:
            action(self)
        return original(self)

    patch.setattr(train.Training, "told_to_stop", asking)


def stop_at(step, *args, number=signal.SIGINT):
    """fit(*args), cut short by a signal."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        after_step(patch, step, lambda _: signal.raise_signal(number))
        fit(*args)
    return Path(args[0])


def resume(out_dir, *flags):
    train.main(["--init_from=resume", f"--out_dir={out_dir}", *flags])
    return Path(out_dir)


def result(run):
    return json.loads(Path(run, "result.json").read_text(), parse_constant=pytest.fail)


def copy_of_the_code(target):
    for folder in "config", "extras":
        shutil.copytree(ROOT / folder, Path(target, folder))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, target)
    return Path(target).resolve()
