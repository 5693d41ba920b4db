"""Devices, compiling, torchrun, Windows and the installed package. GPUs and Windows are simulated."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch._dynamo
from commands import evaluated
from conftest import (
    ADDED,
    ADDITIONS,
    GPUS_IN_SIGHT,
    ROOT,
    TINY,
    copy_of_the_code,
    fit,
    load,
    random_model,
    result,
    script,
    toy_text,
)
from test_hacking import NO_PICTURES, python
from test_train import gradients, log, watch
from torch.testing import assert_close

import checkpoint
import hardware
import journal
import model
import system
import train
from dataset import Dataset
from settings import Config
from system import InputError

pytestmark = pytest.mark.usefixtures("toy")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_cannot_be_used_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(InputError, match="cuda:1.*--device=cpu"):
        fit("run", "--device=auto")
    assert not Path("run").exists()


def test_half_precision_is_not_used_where_it_would_leak_or_be_emulated(monkeypatch):
    assert hardware.pick_dtype("bfloat16", torch.device("mps")) == "float32"
    monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(return_value=(7, 5)))  # a T4
    with pytest.raises(InputError, match="--dtype=float16"):
        hardware.pick_dtype("bfloat16", torch.device("cuda"))


def test_a_self_check_leaves_the_random_state_of_mps_as_it_was(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    with hardware.fixed_randomness(torch.device("mps")):
        assert generator.initial_seed() == 0
    assert generator.initial_seed() == 5


@pytest.mark.parametrize("name, value", [("allow_tf32", False), ("allow_tf32", True), ("fp32_precision", "tf32")])
def test_training_allows_tf32_and_evaluation_does_not_whatever_the_caller_has_set(name, value):
    seen = set()

    def note(module, args):
        if isinstance(module, model.GPT):
            seen.add((module.training, torch.backends.cuda.matmul.allow_tf32))

    with torch.nn.modules.module.register_module_forward_pre_hook(note), hardware.tf32(False):  # which undoes this:
        setattr(torch.backends.cuda.matmul, name, value)
        fit("run", "--max_iters=1")
        assert seen == {(True, True), (False, False)} and getattr(torch.backends.cuda.matmul, name) == value


def test_a_gpu_chooses_in_the_trainings_precision_and_reports_in_float32(monkeypatch):
    def note(module, args):
        seen.append(torch.is_autocast_enabled("cpu"))

    training = train.Training(
        Config(n_layer=1, block_size=16, device="cpu", dtype="bfloat16", compile=False), Dataset("toy")
    )
    training.device, seen = LooksLikeCuda("cpu"), []
    monkeypatch.setattr(training, "describe", str)
    log = journal.Journal(training)
    training.averaged_model.register_forward_pre_hook(note)
    log.measure()
    assert seen and all(seen)
    seen.clear()
    log.final_scores(16, 16)
    assert seen and not any(seen)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"])
def test_the_commands_train_resume_evaluate_and_sample(device):
    def command(*args):
        env = GPUS_IN_SIGHT | {"MPLBACKEND": "module://absent"}  # as from Jupyter
        return script(*args, f"--device={device}", env=env, check=True).stdout

    probe = [sys.executable, "-c", f"import torch; torch.ones(1, device='{device}').sum().item()"]
    if subprocess.run(probe, env=GPUS_IN_SIGHT, capture_output=True).returncode:
        pytest.skip("there is no GPU that works")
    command("train.py", *TINY, "--program=shuffle", "--dtype=auto", f"--compile={device == 'cuda'}", "--out_dir=run")
    command("train.py", "--init_from=resume", "--out_dir=run", "--max_iters=18")
    on_cpu = evaluated("run")["bpb"]
    assert result("run")["val_bpb"] == pytest.approx(on_cpu, abs=1e-4) and log("run")[-1]["step"] == 18
    assert json.loads(command("evaluate.py", "run", "--json"))["bpb"] == pytest.approx(on_cpu, abs=1e-4)
    assert command("sample.py", "run", "--max_new_tokens=20").strip() and Path("run/curves.png").exists()


def test_a_command_on_the_cpu_hides_the_gpus_and_a_hidden_one_is_not_chosen(monkeypatch):
    monkeypatch.setattr("signal.signal", Mock())
    monkeypatch.setattr("shutil.which", Mock())  # it finds nvidia-smi
    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    system.as_command(lambda: hardware.pick_device("cpu"))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1" and hardware.device_name("auto") != "cuda"


@pytest.mark.parametrize("command", system.COMMANDS)
def test_outside_the_virtual_environment_a_command_says_how_to_get_in(command):
    done = subprocess.run([sys.executable, "-S", ROOT / f"{command}.py"], capture_output=True, text=True)
    assert done.returncode and re.fullmatch("error: .*activate.*\n", done.stderr)


@pytest.mark.parametrize("flags", ["--attn_dropout=0.3", "--mlp_ratio=32 --spectral", f"{ADDED} --consistency=1"])
def test_a_micro_batch_keeps_no_more_for_the_backward_pass_than_the_budget(monkeypatch, flags):
    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def release(tensor):  # the backward pass has begun
        sizes.append(sum(map(len, kept.values())))
        kept.clear()
        return tensor

    kept, sizes, budget = {}, [], 3e7
    monkeypatch.setattr(hardware, "activation_budget", lambda device: budget)
    with torch.autograd.graph.saved_tensors_hooks(note, release):
        fit("run", *f"--n_embd=64 --block_size=64 --batch_size=24 --max_iters=1 {flags}".split())
    assert budget / 4 < max(sizes) < budget


class LooksLikeCuda(str):
    """To torch it is the string "cpu", and to model.py a CUDA device."""

    type = "cuda"


@pytest.mark.parametrize("additions", [{}, ADDITIONS])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.08)])
def test_the_cuda_branches_compute_what_the_cpu_branches_do(monkeypatch, additions, dtype, tolerance):
    def step(dtype):
        net = random_model(**additions, dropout=0.3, attn_dropout=0.3)  # which evaluation must not apply
        tokens = torch.randint(37, (4, 12))
        with hardware.autocast(torch.device("cpu"), dtype):
            logits, loss = net(tokens, tokens.flip(1))
        return logits, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, net.parameters())])

    expected = step("float32")
    monkeypatch.setattr(torch.Tensor, "device", LooksLikeCuda("cpu"))
    for got, right in zip(step(dtype), expected, strict=True):
        assert got.dtype == torch.float32 and (got - right).norm() <= tolerance * right.norm()


def test_an_evaluation_takes_fewer_windows_at_once_where_memory_is_short(run, monkeypatch):
    trained, sizes = checkpoint.load_run(run), []
    expected = trained.score(toy_text(99))
    trained.model.register_forward_hook(lambda _, args, output: sizes.append(output[0].nbytes))
    monkeypatch.setattr(hardware, "activation_budget", lambda device: 1e6)
    assert trained.score(toy_text(99)) == pytest.approx(expected) and max(sizes) < 1e6 / 4  # the logits alone


def test_running_out_of_memory_is_one_line_and_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("signal.signal", Mock())
    for fail in lambda: torch.empty(2**59), lambda: bytearray(2**60), Mock(side_effect=RuntimeError("out of memory")):
        with pytest.raises(SystemExit, match="--micro_batch_size"):
            system.as_command(fail)
    with pytest.raises(ZeroDivisionError):
        system.as_command(lambda: 1 / 0)


def test_on_windows_a_write_waits_for_a_held_file_and_commands_are_quoted_for_its_shell(monkeypatch):
    args = [r"runs\a", r"C:\my runs\b", "R&D"]
    monkeypatch.setattr("time.sleep", Mock())
    monkeypatch.setattr(os, "replace", Mock(side_effect=[PermissionError, None] + [PermissionError] * 99))
    system.write_atomically(Path("held"), b"")
    with pytest.raises(OSError, match="held.*close any program"):
        system.write_atomically(Path("held"), b"")
    monkeypatch.setenv("MSYSTEM", "Git Bash")
    assert shlex.split(system.command("train", *args))[2:] == args
    monkeypatch.delenv("MSYSTEM")
    monkeypatch.setattr(system, "sys", Mock(platform="win32", executable="python"))
    assert system.command("train", *args).endswith(r' runs\a "C:\my runs\b" "R&D"')


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    "flags, tolerance", [("--spectral --shared_mlp --attn_dropout=0.1 --dtype=bfloat16", 0.05), (ADDED, 1e-3)]
)
@torch._dynamo.config.patch(recompile_limit=1)  # so that a second run is like a notebook's ninth
def test_all_orders_share_a_few_graphs_and_match_the_eager_run(flags, tolerance):
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager, compiled = (watch(gradients, f"--program=shuffle --compile={on} {flags}") for on in (False, True))
    for plain, fast in zip(eager, compiled, strict=True):  # dropout is on, so the masks match too
        assert (fast - plain).norm() < tolerance * plain.norm()
    # The compiler's trial, the blocks, the head and the loss. The checkpoint is an ordinary one.
    assert counters["stats"]["unique_graphs"] == 4 and not counters["graph_break"] and log("watched")


@pytest.mark.slow
def test_a_failure_of_the_compiler_offers_to_do_without_it(monkeypatch):
    monkeypatch.setattr("signal.signal", Mock())
    with pytest.raises(SystemExit, match="--compile=False"):
        system.as_command(lambda: torch.compile(lambda x: x + 1, backend=lambda graph, inputs: 1 / 0)(torch.ones(1)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_compiled_attention_does_not_overflow_without_qk_norm():
    large, values = torch.full((1, 1, 300, 16), 8.0), torch.randn(1, 1, 300, 16)  # scores of 256, in two bands
    with torch.autocast("cpu"):
        found = torch.compile(model.attend)(large, large + 0, values.bfloat16(), 0)
    assert_close(found.float(), values.cumsum(2) / torch.arange(1, 301)[:, None], atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt" or not shutil.which("c++"), reason="needs a shell and a C++ compiler")
def test_with_a_broken_compiler_it_gives_the_real_error_and_trains():
    Path("cxx").write_text('#!/bin/sh\ncase "$*" in *.cpp*) echo "no room"; exit 1;; esac\nexec c++ "$@"')
    Path("cxx").chmod(0o755)
    env = os.environ | {"CXX": os.path.abspath("cxx"), "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("cache")}
    assert re.search(
        "no room.*--compile=False", script("train.py", *TINY, "--compile=True", env=env, check=True).stdout
    )


A_RANK = """
import os, pathlib, signal, sys, torch
sys.path.insert(0, "code")
import system, train

rank, ask = os.environ["RANK"], train.Training.told_to_stop

def asking(self):
    torch.save(self.model.state_dict(), f"rank{rank}.pt")
    if self.steps == 7 and rank == "1":
        signal.raise_signal(signal.SIGTERM)
    return ask(self)

train.Training.told_to_stop = asking
if rank == "1":
    system.write_atomically = None  # to write is to crash
try:
    train.main()
    sys.exit()
except SystemExit:  # a thread of the process group that lives until Python shuts down aborts it now and then
    assert not any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


def torchrun(*args):
    launch = "--nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1 rank.py"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *args, "--out_dir=two"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.check_output(command, text=True, timeout=200, env=os.environ | loopback)


A_BLOCK_ON_EACH_RANK = """
import sys, torch
sys.path.insert(0, "code")
import hardware

blocks, rank = torch.nn.ParameterList(torch.ones(2) for _ in range(3)), hardware.rank()
with hardware.training_on(torch.device("cpu")):
    blocks[rank].grad = torch.full((2,), rank + 1.0)
    hardware.add_up(list(blocks), {})
torch.save([p.grad for p in blocks], f"rank{rank}.pt")
"""


@pytest.mark.slow
def test_ranks_that_ran_different_blocks_add_up_each_blocks_own_gradients():
    copy_of_the_code("code")
    Path("rank.py").write_text(A_BLOCK_ON_EACH_RANK)
    torchrun()
    assert_close([load("rank0.pt"), load("rank1.pt")], [[torch.ones(2), 2 * torch.ones(2), None]] * 2)


@pytest.mark.slow
def test_two_ranks_stop_together_resume_and_match_one_process():
    copy_of_the_code("code")
    Path("rank.py").write_text(NO_PICTURES + A_RANK)
    # Few bins, since rounding can tip a switch that lies on an edge into the next one.
    flags = "--program=shuffle --dropout=0 --spectral --spectral_bins=4 --micro_batch_size=1".split()
    assert torchrun(*TINY, *flags).count("torchrun") == 1 and load("two/ckpt.pt")["step"] == 7
    assert torchrun("--init_from=resume").count("RESULT") == 1
    assert_close(load("rank0.pt"), load("rank1.pt"), rtol=0, atol=0)
    assert_close(log(fit("one", *flags)), log("two"), rtol=0, atol=1e-4)


INSTALLED = """
import importlib, pathlib, subprocess, sys
for name in "model", "programs":
    pathlib.Path(f"{name}.py").write_text("MINE = True")
for name, package in ("flat", ""), ("dotted", "layershuffle."):
    sampler = f"from {package}programs import sampler\\n@sampler\\ndef {name}(cfg, rng): return [1]"
    pathlib.Path(f"{name}.py").write_text(sampler)

import model  # the user's, before ours
sys.path.append("site")
before = list(sys.path), list(sys.meta_path)
from layershuffle import system
assert (sys.path, sys.meta_path) == before
flags = sys.argv[1:]
for name, more in ("flat", []), ("dotted", ["--pointer=4"]):
    sys.argv[1:] = ["train", f"{name}.py", *flags, f"--program={name}", f"--out_dir={name}", *more]
    system.main()
names = {file.stem for file in pathlib.Path("site/layershuffle").glob("[a-z]*.py")}
for name in names:
    importlib.import_module(f"layershuffle.{name}")
assert {*names, "extras"} & sys.modules.keys() == {"model"}
import programs  # the user's, after ours
assert sys.modules["model"].MINE and programs.MINE

# A run's copy of the code does not need the package.
subprocess.run([sys.executable, "dotted/source/sample.py", "dotted", "--max_new_tokens=3"], check=True)
"""


@pytest.mark.slow
def test_the_installed_package_and_the_users_modules_leave_each_other_alone():
    code = copy_of_the_code("code")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, code)
    script(code / "setup.py", *"-q build_py -d ../site".split(), cwd=code, check=True)
    python(INSTALLED)
    assert Path("flat/source/model.py").read_bytes() == (ROOT / "model.py").read_bytes()
