"""What a release stored still opens, gives its scores and resumes. Each release's make.py made its files."""

import shutil
from pathlib import Path

import pytest
import torch
from commands import evaluated, output
from conftest import ROOT, load, result, resume
from pytest import approx

import compare
import reproduce
import train
from checkpoint import load_run
from extras.analysis import records


@pytest.fixture(
    params=sorted(ROOT.glob("tests/release/*/runs/*-stopped")), ids=lambda path: "-".join(path.parts[-3::2])
)
def name(request):
    shutil.copytree(request.param.parents[1], ".", dirs_exist_ok=True)
    if not Path("data").exists():  # a later release made the same dataset
        shutil.copytree(ROOT / "tests/release/94e250d/data", "data")
    return request.param.name.removesuffix("-stopped")


def recorded(name):
    return records.read(Path(f"records/cpu/{name}-seed1.json"))


@pytest.mark.slow
def test_a_run_gives_the_scores_in_its_result_file(name):
    output(reproduce, f"--record runs/{name} new.json --adapt --probe")
    old, new = recorded(name), records.read(Path("new.json"))
    orders = " ".join(f"--order={','.join(map(str, order))}" for order in old["ensemble"]["orders"])
    assert evaluated(f"runs/{name} {orders}")["bpb"] == approx(old["ensemble"]["val_bpb"], abs=1e-5)
    assert new["test_bpb"] == approx(old["test_bpb"], abs=1e-5) and new["curve"] == old["curve"]
    assert new["probe"]["permuted"] == approx(old["probe"]["permuted"], abs=1e-4)
    # With an n-gram, --adapt amplifies rounding: a change of 3e-7 in its share moved one release's score by 2e-3.
    tolerance = 3e-3 if old["config"]["ngram"] else 1e-4
    assert new["adaptive"]["val_bpb"] == approx(old["adaptive"]["val_bpb"], abs=tolerance)
    assert load_run("runs/" + name).generate(seed=0, max_new_tokens=9)
    assert "0.0000 " in output(compare, f"records/cpu/{name}-seed1.json runs/{name} runs/{name}-stopped")
    assert f"{old['test_bpb']:.4f}" in output(reproduce, "--report --out .")


@pytest.mark.parametrize("anew", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_ends_with_the_weights_of_the_release(name, anew):
    whole, stopped = Path("runs", name), Path(f"runs/{name}-stopped")
    assert evaluated(str(whole))["bpb"] == approx(result(whole)["val_bpb"], abs=1e-5)
    if anew:
        train.run(*whole.glob("sampler.py"), **result(whole)["config"] | {"out_dir": stopped, "overwrite": True})
    else:
        resume(stopped)
    old, new = (load(run / "ckpt.pt")["training"]["model"] for run in (whole, stopped))
    torch.testing.assert_close(new, {key: old[key] for key in new}, atol=1e-4, rtol=0)
    assert result(stopped)["block_passes"] == result(whole)["block_passes"]
    assert load_run(stopped).ensemble(16) == recorded(name)["ensemble"]["orders"]
