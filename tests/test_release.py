"""What was written against a release, or stored by it, still works. release/make.py made the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, config, load

import checkpoint
import compare
import reproduce
import train
from extras.analysis import records, report
from support import stored, validation
from support.cli import InputError

RELEASE = ROOT / "tests/release"
RUNS = "09ac547/shuffle 09ac547/pointer 76365ef/sampler 76365ef/record 7654516/ngram 7654516/tuned".split()
CONFIGS = (
    "baseline baseline_long baseline_tuned cpu loop loop_2layer loop_tuned quick search shared_ffn "
    "shuffle shuffle_5m shuffle_tuned spectral"
)


@pytest.fixture(params=RUNS)
def name(request, monkeypatch):
    monkeypatch.setattr(validation, "TRAIN_SAMPLE", 8192)
    release, name = request.param.split("/")
    shutil.copytree(RELEASE / release, ".", dirs_exist_ok=True)
    return name


def test_keys_and_config_files_are_still_read():
    saved = load(RELEASE / "76365ef/runs/record/best.pt")["config"]
    assert saved.items() <= vars(config(*(f"--{key}={value}" for key, value in saved.items()))).items()
    for file in CONFIGS.split():
        config(f"config/{file}.py").check()


def test_a_run_gives_the_scores_in_its_record(name):
    ensemble = [] if name == "sampler" else ["--ensemble"]  # that would take running its code
    reproduce.main(["--record", f"runs/{name}", "test.json"])
    reproduce.main(["--record", f"runs/{name}", "again.json", "--trial", *ensemble, "--adapt", "--probe"])
    old, new = records.read(Path(f"records/cpu/{name}-seed1.json")), records.read(Path("again.json"))
    assert (
        records.read(Path("test.json"))["test_bpb"] == pytest.approx(old["test_bpb"], abs=1e-5)
        and new["curve"] == old["curve"]
    )
    assert checkpoint.load_run(f"runs/{name}").generate(seed=0, max_new_tokens=9)
    for kind, key in [("ensemble", "val_bpb")] * len(ensemble) + [("adaptive", "val_bpb"), ("probe", "permuted")]:
        # With an n-gram, --adapt amplifies rounding: a change of 3e-7 in its share moved the release's score by 2e-3.
        tolerance = 3e-3 if kind == "adaptive" and old["config"]["ngram"] else 1e-4
        assert new[kind][key] == pytest.approx(old[kind][key], abs=tolerance)


@pytest.mark.parametrize("start", ["resume", "scratch"])
def test_training_ends_where_the_release_ended(name, start):
    old = json.loads(Path(f"runs/{name}/result.json").read_text())
    flags = [f"--{key}={value}" for key, value in old["config"].items()] if start == "scratch" else []
    flags += ["runs/sampler/sampler.py"] if flags and name == "sampler" else []
    start = old["config"]["init_from"] if flags else start  # a fine-tuning run starts from its parent
    train.main([*flags, f"--init_from={start}", "--overwrite", f"--out_dir=runs/{name}-stopped"])
    new = json.loads(Path(f"runs/{name}-stopped/result.json").read_text())
    assert new.keys() >= old.keys()
    # Its own orders no longer replace the looped baseline by a hair, and a fine-tuned n-gram now counts both texts.
    chosen_anew = name == "sampler" or (name == "tuned" and flags)
    for key in ["block_passes"] if chosen_anew else ["block_passes", "order", "val_bpb", "train_bpb", "best_bpb"]:
        assert new[key] == pytest.approx(old[key], abs=1e-4)
    drawn = records.read(Path(f"records/cpu/{name}-seed1.json"))["ensemble"]["orders"]
    assert checkpoint.load_run(f"runs/{name}-stopped").ensemble(16) == drawn
    states = (stored.read(Path(f"runs/{folder}/ckpt.pt"))["training"] for folder in (name, f"{name}-stopped"))
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_records_and_runs_are_still_tabled_and_compared(name, capsys):
    record = f"records/cpu/{name}-seed1.json"
    compare.main([record, f"runs/{name}", f"runs/{name}-stopped"])
    assert "+0.0000" in capsys.readouterr().out
    assert f"{records.read(Path(record))['test_bpb']:.4f}" in report.blocks(Path())["table cpu"]


def test_a_released_run_that_todays_code_cannot_open_names_its_commit(name):
    state = load(f"runs/{name}/best.pt")
    torch.save(state | {"model": state["model"] | {"gate": torch.ones(())}}, f"runs/{name}/best.pt")
    with pytest.raises(InputError, match="does not fit.*git checkout (09ac547|76365ef|7654516)"):
        checkpoint.load_run(f"runs/{name}")
