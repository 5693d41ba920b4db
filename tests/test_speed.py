"""The fast paths compute what the plain one does. How fast they are is for bench.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ADDED, ROOT, TINY, fit, load, random_model, script, take_step, tiny_trainer
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import checkpoint
from extras.analysis import speed
from extras.recipe import reuse
from support import log as runlog
from support import scoring
from support.costs import window_bytes
from support.kernels import attend

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def gradients(trainer):
    return torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None])


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("flags", ["", "--spectral --shared_mlp --attn_dropout=0.1", ADDED])
def test_fifty_programs_share_a_few_graphs_and_match_the_plain_path(toy, flags):
    torch.compiler.reset()
    fast, plain = (tiny_trainer("--program=shuffle", f"--compile={on}", *flags.split()) for on in (True, False))
    counters.clear()
    for _ in range(50):
        plain.model.load_state_dict(fast.model.state_dict())
        torch.testing.assert_close(take_step(fast), take_step(plain))  # dropout is on: the masks match too
        assert (gradients(fast) - gradients(plain)).norm() < 1e-3 * gradients(plain).norm()
    assert fast.compiled and counters["stats"]["unique_graphs"] == 3
    assert not counters["graph_break"]


def test_autograd_hooks_see_a_pointers_logits():
    model, rows, seen = random_model(pointer=6).train(), torch.randint(8, (2, 13)), []
    logits, loss = model(rows[:, :-1], rows[:, 1:])
    logits.register_hook(seen.append)
    loss.backward()
    torch.testing.assert_close(seen[0], (logits.softmax(-1) - F.one_hot(rows[:, 1:], 37)) / 24)


@pytest.mark.slow
@needs_compiler
def test_a_compiled_run_saves_an_ordinary_checkpoint(toy):
    fast, plain = (checkpoint.load_run(fit(f"run{on}", f"--compile={on}")).model for on in (True, False))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_matches_within_rounding(toy, dtype):
    flags = "--program=layerdrop", "--layerdrop=0.6", "--spectral"  # some of these orders are empty
    half, plain = tiny_trainer(*flags, f"--dtype={dtype}"), tiny_trainer(*flags)
    assert half.scaler.is_enabled() == (dtype == "float16")
    for _ in range(12):
        half.model.load_state_dict(plain.model.state_dict())
        torch.testing.assert_close(take_step(half), take_step(plain), atol=0.01, rtol=0)
        assert 0 < (gradients(half) - gradients(plain)).norm() < 0.05 * gradients(plain).norm()


@pytest.mark.slow
@needs_compiler
def test_compiled_bfloat16_attention_matches_the_fused_kernel_even_without_qk_norm():
    torch.manual_seed(0)
    q, k, v, upstream = torch.randn(4, 1, 2, 300, 16)  # two bands of queries
    inputs = [t.requires_grad_() for t in (F.rms_norm(q, [16]), F.rms_norm(k, [16]), v.bfloat16())]
    with torch.autocast("cpu"):
        outputs = torch.compile(attend)(*inputs, 0), attend(*inputs, 0)
    for fast, plain in zip(*([y, *torch.autograd.grad(y, inputs, upstream)] for y in outputs), strict=True):
        assert 0 < (fast - plain).norm() < 0.02 * plain.norm()
    large = torch.full_like(q, 8).requires_grad_()  # scores of 256, whose exp() overflows
    with torch.autocast("cpu"):
        fast = torch.compile(attend)(large, large + 0, inputs[2], 0)
    running_mean = v.cumsum(2) / torch.arange(1, 301)[:, None]
    assert (fast - running_mean).norm() < 0.02 * running_mean.norm()


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_trains(toy):
    env = os.environ | {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    done = script("train.py", *TINY, "--compile=True", "--out_dir=run", env=env)
    assert (
        done.returncode == 0
        and done.stdout.count("training eagerly") == 1
        and "--compile=False" in done.stdout
        and "Traceback" not in done.stderr
    )


@pytest.mark.parametrize(
    "flags",
    ["--dtype=float32 --attn_dropout=0.3", "--dtype=bfloat16", "--mlp_ratio=32 --spectral"]
    + [f"{ADDED} --window=32", "--consistency=1"],
)
def test_the_memory_estimate_covers_what_backward_keeps(toy, flags):
    trainer = tiny_trainer("--n_embd=64", "--block_size=128", "--n_layer=8", *flags.split())
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        take_step(trainer)
    actual = sum(storage.nbytes() for storage in kept.values()) / trainer.cfg.batch_size
    assert 0.9 * actual < window_bytes(trainer.cfg, 280, trainer.device, trainer.dtype) < 1.5 * actual


def test_the_flop_count_is_torchs_own(toy):
    trainer = tiny_trainer("--attn_dropout=0.1")  # attention as plain matmuls, both halves of it
    cfg, batch = trainer.cfg, trainer.batch(trainer.steps)
    with FlopCounterMode(display=False) as counter:
        trainer.model(batch[:, :-1], batch[:, 1:])[1].backward()
    masked_half = 6 * cfg.batch_size * cfg.block_size**2 * cfg.n_embd * 3
    assert speed.step_flops(cfg, 3, 280) + masked_half == counter.get_total_flops()


@pytest.mark.slow
def test_two_ranks_match_one_process_and_resume(toy):
    """Under programs that skip and repeat blocks, with micro-batches and the rescaler."""
    Path("launch.py").write_text(
        f"""
import os, pathlib, signal, sys, torch
sys.path.insert(0, {str(ROOT)!r})
import train
from support import files
from support import folder
from support import journal
from support import log

rank, ask = os.environ["RANK"], journal.Journal.told_to_stop

def asking(self):
    torch.save(self.training.model.state_dict(), f"rank{{rank}}.pt")
    if self.training.steps == 7 and rank == "1":
        signal.raise_signal(signal.SIGTERM)
    return ask(self)

journal.Journal.told_to_stop = asking
if rank == "1":
    files.write_atomically = log.Log = folder.new = folder.clear = None  # to write is to crash
try:
    train.main()
    sys.exit()
except SystemExit:  # a thread of the process group that lives until Python shuts down aborts it now and then
    assert not any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
"""
    )

    def torchrun(*args):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
        command += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", "launch.py", *args]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=200, check=True, env=env).stdout

    # Few bins, since rounding can tip a switch that lies on an edge into the next one.
    flags = "--program=shuffle", "--dropout=0", "--spectral", "--spectral_bins=4", "--micro_batch_size=1"
    assert torchrun(*TINY, *flags, "--out_dir=two").count("To go on: torchrun") == 1
    assert load("two/ckpt.pt")["step"] == 7
    assert torchrun("--init_from=resume", "--out_dir=two").count("toy val:") == 1
    torch.testing.assert_close(load("rank0.pt"), load("rank1.pt"), rtol=0, atol=0)

    one = fit("one", *flags)
    torch.testing.assert_close(load("rank0.pt"), load(one / "ckpt.pt")["training"]["model"], rtol=0, atol=1e-4)
    torch.testing.assert_close(runlog.read(Path("two")), runlog.read(one), rtol=0, atol=1e-4)


def test_an_overflow_in_float16_skips_the_whole_step(toy):
    trainer = tiny_trainer("--dtype=float16")
    before, scale = [p.detach().clone() for p in trainer.model.parameters()], trainer.scaler.get_scale()
    trainer.model.blocks[0].mlp.proj.weight.register_hook(lambda grad: grad * torch.nan)
    take_step(trainer)
    assert all(map(torch.equal, before, trainer.model.parameters())) and trainer.scaler.get_scale() == scale / 2


@pytest.mark.slow
@needs_compiler
def test_the_ninth_run_in_a_process_is_compiled_too(toy, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 1)  # so that the second is like the ninth
    for dropout in 0.1, 0.2:
        counters.clear()
        fit(f"run{dropout}", "--compile=True", f"--dropout={dropout}", "--max_iters=1")
        assert counters["stats"]["unique_graphs"] == 4  # the compiler's trial, the blocks, the head and the loss


@pytest.mark.parametrize("order, context", [([0], 0), ([0, 1, 2, 0], 0), ([1], 30)])
def test_scoring_a_long_text_skips_the_overlap_and_gives_the_same_bits(monkeypatch, order, context):
    model, tokens = (
        random_model(pointer=6, window=3, mix_previous=True, block_size=40),
        torch.randint(37, (900,)).numpy(),
    )
    plain = scoring.token_bits(model, tokens, order, 20, context)
    monkeypatch.setattr(reuse, "_SHORT_STRIDE", 0)
    monkeypatch.setattr(scoring, "_predict_in_batches", None)
    torch.testing.assert_close(scoring.token_bits(model, tokens, order, 20, context), plain, atol=1e-4, rtol=0)
