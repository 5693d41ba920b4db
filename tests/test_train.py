import copy
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import (
    ADDED,
    ADDITIONS,
    ROOT,
    TINY,
    after_step,
    assert_same_run,
    fit,
    load,
    resume,
    script,
    take_step,
    tiny_trainer,
    toy_text,
)

import checkpoint
import prepare
import programs
import train
from settings import Config
from support import log as runlog
from support.cli import InputError
from support.muon import Muon
from train import lr_factor


@pytest.mark.draws
def test_a_tiny_run_learns(toy):
    recipe = "--max_iters=200 --eval_interval=100 --batch_size=8 --dropout=0 --weight_decay=0.1 --learning_rate=0.02"
    run = fit("run", "config/shuffle.py", *recipe.split())
    counts = torch.bincount(torch.tensor(toy.tokens("val").tolist()))
    unigram = -torch.xlogy(counts, counts / counts.sum()).sum() / math.log(2) / toy.meta["val_bytes"]
    assert json.loads((run / "result.json").read_text())["val_bpb"] < 0.5 * unigram
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.stem)
def test_every_config_takes_a_step(toy, path):
    assert take_step(tiny_trainer(str(path), "--pointer=0"))[0].item() == pytest.approx(math.log(280), abs=0.1)


def test_the_recipes_pointer_gains_from_the_context_before_any_training(toy):
    path = str(ROOT / "config/quick.py")
    loss, without = (take_step(tiny_trainer(path, *flags))[0].item() for flags in ([], ["--pointer=0"]))
    assert without - 0.5 < loss < without - 0.05


@pytest.mark.parametrize("micro", [1, 3])
def test_micro_batching_leaves_the_step_unchanged(toy, micro):
    whole, split = (tiny_trainer("--program=shuffle", "--dropout=0", f"--micro_batch_size={n}") for n in (4, micro))
    for _ in range(4):
        torch.testing.assert_close(take_step(split), take_step(whole))
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=0)


def test_all_methods_see_the_same_batches_from_the_same_weights(toy):
    a, b = tiny_trainer(), tiny_trainer("--program=shuffle", "--dropout=0.5", "--spectral")
    torch.testing.assert_close(list(a.model.parameters()), list(b.model.parameters()), rtol=0, atol=0)
    for _ in range(3):
        before = a.batch(a.steps)
        assert torch.equal(before, b.batch(b.steps))
        take_step(a), take_step(b)
        assert not torch.equal(before, a.batch(a.steps))
    assert not torch.equal(tiny_trainer().batch(0), tiny_trainer("--seed=2").batch(0))


def test_in_epochs_the_steps_use_up_the_text_before_repeating_any(toy):
    trainer, targets = tiny_trainer("--in_epochs", "--train_tokens=192"), []
    for _ in range(3):
        targets += trainer.batch(trainer.steps)[:, 1:].flatten().tolist()
        take_step(trainer)
    assert sorted(targets) == sorted(trainer.tokens())


def test_logging_and_scoring_more_often_changes_nothing(toy):
    often = fit("often", "--program=shuffle", "--spectral", "--eval_interval=1")
    seldom = fit("seldom", "--program=shuffle", "--spectral", "--eval_interval=99", "--log_interval=99")
    torch.testing.assert_close(*(load(run / "ckpt.pt")["training"] for run in (often, seldom)), rtol=0, atol=0)
    assert runlog.read(often)[-1] == runlog.read(seldom)[-1]


def test_a_block_left_out_gets_no_update_and_no_decay(toy):
    trainer, left_out = tiny_trainer("--program=shuffle", "--max_depth=2"), 0
    for _ in range(8):
        before = copy.deepcopy(trainer.model.blocks)
        order = take_step(trainer)[1]
        for i, (old, new) in enumerate(zip(before, trainer.model.blocks, strict=True)):
            assert all(map(torch.equal, old.parameters(), new.parameters())) == (i not in order)
            left_out += i not in order
    assert left_out


def test_the_schedule_scales_each_groups_own_learning_rate(toy):
    trainer = tiny_trainer()
    embeddings, gains = trainer.optimizers[1].param_groups
    embeddings["lr"], gains["lr"] = 0.0, 0.5
    before = trainer.model.wte.weight.detach().clone()
    for step in range(4):
        take_step(trainer)
        assert gains["lr"] == pytest.approx(0.5 * lr_factor(trainer.cfg, step))
    assert torch.equal(before, trainer.model.wte.weight)


def test_the_betas_are_options(toy):
    betas = [
        tiny_trainer(*flags).optimizers[1].param_groups[0]["betas"] for flags in ([], ["--beta1=0.5", "--beta2=0.7"])
    ]
    assert betas == [(0.9, 0.95), (0.5, 0.7)]


def test_the_average_and_the_schedule_follow_their_formulas(toy):
    trainer = tiny_trainer("--ema_decay=0.3")
    average = trainer.model.wte.weight.detach().clone()
    for t in range(6):
        take_step(trainer)
        decay = min(0.3, (1 + t) / (10 + t))
        average = decay * average + (1 - decay) * trainer.model.wte.weight.detach()
    torch.testing.assert_close(trainer.ema.wte.weight, average)
    assert [lr_factor(Config(), t) for t in (0, 499, 2750, 5000)] == pytest.approx([0.002, 1, 0.525, 0.05])


def test_muon_matches_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(48, 16), (16, 64), (16, 64)]]
    ours, theirs = ([p.clone().requires_grad_() for p in start] for _ in range(2))
    optimizers = Muon(ours, 0.02, 0.25, torch.float32), torch.optim.Muon(theirs, lr=0.02, weight_decay=0.25)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, p in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - p).norm()  # theirs is in bf16


@pytest.mark.parametrize(
    "flags",
    [pytest.param(f"--program={name}", marks=pytest.mark.slow) for name in programs.SAMPLERS]
    + ["--program=shuffle --spectral --shared_mlp", ADDED, "--in_epochs --train_tokens=200"]
    + ["--program=shuffle --consistency=0.5 --ngram=0.3"],
)
def test_resuming_gives_the_uninterrupted_run_bit_for_bit(toy, monkeypatch, flags):
    whole = fit("whole", *flags.split())
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        after_step(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        fit("cut", *flags.split())
    assert load("cut/ckpt.pt")["step"] == 7
    assert_same_run(whole, resume("cut"))


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="these signals are POSIX's")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_process_goes_on_to_the_same_end(toy, name):
    number = getattr(signal, name)
    flags, log = ["--program=shuffle", "--max_iters=80", "--eval_interval=3"], Path("a cut/log.csv")
    command = [sys.executable, ROOT / "train.py", *TINY, *flags, "--out_dir=a cut"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 10):
            time.sleep(0.005)
        process.send_signal(number)
        output = process.communicate()[0]
    assert process.returncode != 0 and 9 <= load("a cut/ckpt.pt")["step"] < 80
    if number == signal.SIGTERM:
        subprocess.run(shlex.split(output.partition("To go on: ")[2]), check=True)
    else:
        resume("a cut")
    assert_same_run(fit("whole", *flags), Path("a cut"))


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(run):
    before = {name: (run / name).read_bytes() for name in ("ckpt.pt", "best.pt")}

    resource = pytest.importorskip("resource")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = script("train.py", "--init_from=resume", "--out_dir=run", "--max_iters=20", preexec_fn=limit)
    assert done.returncode == 1 and "could not write" in done.stderr and "Traceback" not in done.stderr
    assert before == {name: (run / name).read_bytes() for name in before} and not list(run.glob("*.partial"))


@pytest.mark.parametrize("step", [8, 12])
def test_a_run_that_goes_non_finite_stops_and_keeps_the_last_good_state(toy, monkeypatch, step):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="not finite"):
        after_step(patch, step, lambda trainer: trainer.model.wte.weight.data.fill_(math.nan))
        fit("run", "--spectral", "--log_interval=5")
    assert load("run/ckpt.pt")["step"] == 6
    assert_same_run(fit("whole", "--spectral", "--log_interval=5"), resume("run"))


def test_a_new_run_never_overwrites_another_unless_told_to(run):
    before = (run / "ckpt.pt").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        fit("run")
    assert (run / "ckpt.pt").read_bytes() == before
    assert load(fit("run", "--overwrite=True") / "best.pt")["config"]["program"] == "stack"
    for _ in range(2):
        train.main([*TINY, "config/loop.py"])
    assert sorted(os.listdir("runs")) == ["loop-toy-cpu", "loop-toy-cpu-2"]


def test_resuming_takes_flags_but_no_new_shape_or_data(run):
    assert load(resume("run", "--max_iters=15") / "ckpt.pt")["step"] == 15
    with pytest.raises(InputError, match="n_embd is 16"):
        resume("run", "--n_embd=32")
    Path("toy.txt").write_bytes(toy_text(seed=1).upper().encode())
    prepare.main(["--input", "toy.txt", "--tokenizer_from", "run"])
    with pytest.raises(InputError, match="has changed"):
        resume("run", "--max_iters=16")


def test_a_checkpoint_from_before_a_key_was_added_resumes_and_fine_tunes(toy):
    new, old = fit("new"), fit("old")
    for path in old.glob("*.pt"):
        state = load(path)
        torch.save(state | {"config": {k: v for k, v in state["config"].items() if k not in ADDITIONS}}, path)
    assert_same_run(fit("tuned_new", "--init_from=new"), fit("tuned_old", "--init_from=old"))
    assert_same_run(resume(new, "--max_iters=15"), resume(old, "--max_iters=15"))


@pytest.mark.slow
def test_a_pointer_learns_to_copy_what_the_blocks_cannot_see(toy):
    def cost_of_a_repeat(*flags):
        trainer = tiny_trainer("--n_layer=1", "--window=3", "--dropout=0", "--max_iters=100", *flags)
        trainer.batch = lambda _: torch.randint(280, (16, 1)) * (torch.arange(17) % 4 == 0)  # a 0 0 0 a 0 0 0 ...
        for _ in range(100):
            take_step(trainer)
        rows = trainer.batch(trainer.steps)
        return torch.nn.functional.cross_entropy(trainer.model(rows[:, :-1])[0][:, -1], rows[:, -1]).item()

    assert cost_of_a_repeat("--pointer=8") < 0.5 * math.log(280) < cost_of_a_repeat()


def test_fine_tuning_starts_from_the_checkpoints_shape_and_weights(run):
    Path("other.txt").write_bytes(toy_text(seed=1).upper().encode())
    flags = "--init_from=run --dataset=other --out_dir=tuned --max_iters=1 --compile=False --scale=cpu".split()
    prepare.main(["--input", "other.txt"])
    with pytest.raises(InputError, match="--tokenizer_from run"):
        train.main(flags)
    prepare.main(["--input", "other.txt", "--tokenizer_from", "run"])
    train.main([*flags, "--learning_rate=0", "--muon_lr=0"])
    torch.testing.assert_close(checkpoint.load_run("tuned").model.state_dict(), load("run/best.pt")["model"])


@pytest.mark.parametrize(
    "flags",
    "--n_embd=64000 --n_layer=1000000 --batch_size=1000000000 --max_depth=1000000000 --max_loops=1000000000 "
    "--max_loops=9000 --mlp_ratio=1000000000 --pointer=1000000000000 --spectral_bins=1000000000".split(),
)
def test_sizes_that_cannot_fit_are_refused_by_a_stated_limit(toy, flags):
    with pytest.raises(InputError, match=r"the limit is the \d+ GB|below \d|at most \d"):
        fit("run", "--program=loop", flags)
    assert not Path("run").exists()


def test_a_text_too_short_for_the_context_gives_both_sizes(toy):
    with pytest.raises(InputError, match=f"{toy.meta['train_tokens']} tokens, and block_size=9000"):
        fit("run", "--block_size=9000")
    assert not Path("run").exists()


def test_a_save_that_fails_after_ctrl_c_is_reported(toy, monkeypatch):
    def interrupt(_):
        signal.raise_signal(signal.SIGINT)
        Path("run/.ckpt.pt.partial").symlink_to("nowhere/at/all")

    after_step(monkeypatch, 4, interrupt)
    with pytest.raises(OSError, match="could not write"):
        fit("run")
