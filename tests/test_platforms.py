"""Set-up, GPUs, Windows and the installed package, through mocks: only x86 Linux CPUs are at hand."""

import ctypes
import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import ADDITIONS, ROOT, TINY, copy_of_the_code, random_model

import train
from extras.analysis import speed
from support import cli, files, hardware, scoring
from support.cli import InputError

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs bash, signals or links")

# run.sh

# Notes each call in ./calls. Its variables say how it misbehaves.
FAKE_PYTHON = r"""#!/bin/bash
name=%s version=%s lacks=%s
case "$*" in
    --version) echo "Python $version" ;;
    *base_prefix*) echo "$name" ;;
    "-c import"*) [[ " ${lacks//,/ } " != *" ${2#import } "* ]] ;;
    "-m venv"*)
        venv=${!#}
        mkdir -p "$venv/bin" && cp "$0" "$venv/bin/python"
        [[ "$*" != *--system-site-packages* ]] || echo "include-system-site-packages = true" >"$venv/pyvenv.cfg"
        echo "$name venv" >>"$CALLS"
        [ -z "$VENV_FAILS" ] ;;
    "-m pip"*) echo "$name pip ${*:3}" $(sed 's/#.*//' "${!#}") >>"$CALLS"; [ -z "$PIP_FAILS" ] ;;
    "-m pytest"*) echo "$name pytest" >>"$CALLS" ;;
    *slow*) trap 'sleep 0.2; echo saved >>"$CALLS"; exit 143' TERM; kill $PPID; while :; do sleep 0.01; done ;;
    *) echo "$name train ${*:2}" >>"$CALLS"; [[ "$*" == *pydoc ]] || exit "${STATUS:-0}" ;;
esac
"""


@pytest.fixture
def machine(tmp_path):
    """A checkout, and a PATH with no Python on it yet."""
    for folder in "bin", "my checkout":
        Path(folder).mkdir()
    for file in "run.sh", "requirements.txt", "requirements-dev.txt":
        shutil.copy(ROOT / file, "my checkout")
    for tool in "bash cp dirname grep mkdir mv rm sed sleep".split():
        Path("bin", tool).symlink_to(shutil.which(tool))

    def add(name, version, lacks=""):
        Path("bin", name).write_text(FAKE_PYTHON % (name, version, lacks))
        Path("bin", name).chmod(0o755)

    def run(*args, **env):
        Path("calls").write_text("")
        env |= {"PATH": str(tmp_path / "bin"), "CALLS": str(tmp_path / "calls")}
        done = subprocess.run(["my checkout/run.sh", *args], env=env, capture_output=True, text=True)
        done.calls = Path("calls").read_text().splitlines()
        done.steps = [" ".join(call.split()[:2]) for call in done.calls]
        return done

    return SimpleNamespace(add=add, run=run, venv=Path("my checkout/.venv"))


@posix
@pytest.mark.parametrize("version", ["2.7.18", "3.1.4", "3.9.6", "3.15.0"])
def test_an_unsupported_python_is_refused_before_anything_is_made(machine, version):
    machine.add("python3", version)
    for done in machine.run(), machine.run(PYTHON="python3"), machine.run(PYTHON="absent"):
        assert done.returncode == 1 and "3.10 to 3.14" in done.stderr and done.stderr.count("\n") == 1
        assert not machine.venv.exists()
    machine.add("python3.12", "3.12.1")
    assert machine.run().steps == ["python3.12 venv", "python3.12 pip", "python3.12 train"]


@posix
def test_one_visible_install_serves_tests_and_training(machine):
    machine.add("python3", "3.10.0")
    first = machine.run("test")
    assert first.steps == ["python3 venv", "python3 pip", "python3 pytest"] and "GB" in first.stdout
    assert "--quiet" not in first.calls[1] and all(name in first.calls[1] for name in ("torch", "<=", "pytest"))
    assert machine.run().calls == ["python3 train config/shuffle.py"]
    assert machine.run("test").steps == ["python3 pytest"]
    with open("my checkout/requirements.txt", "a") as file:
        file.write("another\n")
    assert machine.run().steps == ["python3 pip", "python3 train"]


@posix
def test_the_named_python_is_used_and_a_bad_one_costs_nothing(machine):
    for name, version in ("python3", "3.11.7"), ("other", "3.14.0"), ("old", "3.9.6"):
        machine.add(name, version)
    machine.run()
    assert machine.run(PYTHON="other").steps == ["other venv", "other pip", "other train"]
    assert machine.run(PYTHON="old").returncode == 1
    assert machine.run(PYTHON="other").steps == machine.run().steps == ["other train"]


@posix
def test_a_broken_environment_is_never_kept(machine):
    machine.add("python3", "3.11.7")
    assert machine.run(VENV_FAILS="1").returncode == 1 and not machine.venv.exists()
    failed = machine.run(PIP_FAILS="1")
    assert failed.returncode == 1 and failed.steps == ["python3 venv", "python3 pip"]
    assert machine.run().steps == ["python3 pip", "python3 train"]
    machine.add("old", "3.9.6")
    for interpreter in "old", "uninstalled":
        (machine.venv / "bin/python").unlink()
        (machine.venv / "bin/python").symlink_to(Path("bin", interpreter).absolute())
        assert machine.run().steps == ["python3 venv", "python3 pip", "python3 train"]


@posix
def test_an_environment_that_the_user_made_is_never_deleted(machine):
    machine.add("python3", "3.11.7")
    machine.venv.mkdir()
    (machine.venv / "mine").write_text("")
    assert "move or delete" in machine.run().stderr and (machine.venv / "mine").exists()


@posix
def test_without_ensurepip_the_system_keeps_its_torch(machine):
    machine.add("python3", "3.12.1", lacks="ensurepip,pip")
    assert "python3-venv" in machine.run().stderr and not machine.venv.exists()
    machine.add("python3", "3.12.1", lacks="ensurepip")
    done = machine.run()
    assert done.returncode == 0 and "torch>=2.11" in done.calls[1].split()
    assert machine.run().steps == ["python3 train"]


@posix
def test_only_a_new_run_whose_download_failed_turns_to_pydoc(machine):
    machine.add("python3", "3.11.7")
    assert machine.run(STATUS="3").calls[-1] == "python3 train config/shuffle.py --dataset=pydoc"
    for args, status in (["--init_from=resume"], 3), (["--init_from", "resume"], 3), ([], 1):
        done = machine.run(*args, STATUS=str(status))
        assert done.returncode == status and done.steps == ["python3 train"]


@posix
def test_sigterm_to_run_sh_reaches_the_trainer_and_waits_for_it_to_save(machine):
    machine.add("python3", "3.11.7")
    done = machine.run("slow")  # this trainer sends the signal to run.sh itself
    assert done.returncode == 143 and done.calls[-1] == "saved"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_windows_checkout_has_the_same_bytes():
    stored = [path.relative_to(ROOT) for path in ROOT.glob("tests/release/*/*/*/*.*")]
    shutil.copytree(ROOT / "tests/release", "tests/release")
    for file in "run.sh", ".gitattributes":
        shutil.copy(ROOT / file, ".")
    for args in "init -q", "add .", "checkout-index --all --prefix=copy/":
        subprocess.run(["git", "-c", "core.autocrlf=true", *args.split()], check=True, capture_output=True)
    assert stored and all(Path("copy", file).read_bytes() == (ROOT / file).read_bytes() for file in ["run.sh", *stored])


# Devices

NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nCompile with TORCH_USE_CUDA_DSA"


@pytest.fixture
def gpus(monkeypatch):
    """Give the machine GPUs, each None or the error that it raises. Returns the list of those touched."""

    def install(*errors, mps=False):
        touched, ones = [], torch.ones

        def fake_ones(*size, device="cpu", **options):
            if str(device) != "cpu":
                touched.append(str(device))
                if error := errors[torch.device(device).index or 0]:
                    raise error
            return ones(*size, **options)

        monkeypatch.setattr(torch, "ones", fake_ones)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0 if mps else len(errors))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: not mps and not all(errors))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        hardware._warn_once.cache_clear()
        return touched

    return install


@pytest.mark.parametrize(
    "name, error, remedy",
    [
        ("cuda", RuntimeError(NO_KERNELS), "install a torch"),
        ("cuda", AssertionError("The NVIDIA driver on your system is too old"), "install a torch"),
        ("cuda", RuntimeError("CUDA error: out of memory"), "free it"),
        ("mps", RuntimeError("MPS backend out of memory"), "free it"),
    ],
)
def test_a_gpu_that_fails_is_passed_over_or_refused(gpus, capsys, name, error, remedy):
    gpus(error, mps=name == "mps")
    assert hardware.pick_device() == hardware.pick_device() == torch.device("cpu")
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and str(error).splitlines()[0] in err and remedy in err
    with pytest.raises(InputError, match=f"{remedy}.*--device=cpu"):
        hardware.pick_device(name)


def test_only_the_gpu_in_use_is_touched(gpus, monkeypatch):
    touched = gpus(RuntimeError(NO_KERNELS), None, None)
    assert hardware.pick_device("cpu").type == "cpu" and not touched
    assert str(hardware.pick_device()) == "cuda:1" and touched == ["cuda:0", "cuda:1"]
    assert speed.usable_gpus() == ["cuda:1", "cuda:2"]
    touched.clear()
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert str(hardware.pick_device()) == "cuda:2" and touched == ["cuda:2"]
    for rank in "0", "3":  # one rank on the CPU would hang the rest
        monkeypatch.setenv("LOCAL_RANK", rank)
        with pytest.raises(InputError, match=f"cuda:{rank}"):
            hardware.pick_device()


def test_cards_that_are_counted_but_cannot_be_used_are_neither_taken_nor_offered(gpus, monkeypatch):
    gpus(RuntimeError(NO_KERNELS), RuntimeError(NO_KERNELS))
    with pytest.raises(InputError, match="one of: cpu$"):
        hardware.pick_device("cuda:2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert hardware.pick_device().type == "cpu"


def test_a_torch_without_cuda_is_pointed_out(gpus, monkeypatch, capsys):
    gpus()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    for driver in None, "nvidia-smi":
        monkeypatch.setattr(shutil, "which", {"nvidia-smi": driver}.get)
        assert hardware.pick_device().type == "cpu"
        assert ("has no CUDA" in capsys.readouterr().err) == bool(driver)
    with pytest.raises(InputError, match="install a torch"):
        hardware.pick_device("cuda")


def test_precision_follows_the_hardware(monkeypatch):
    cuda = torch.device("cuda:0")
    for name in "auto", *hardware.DTYPES:
        assert hardware.pick_dtype(name, torch.device("mps")) == "float32"
    for capability, dtype in ((9, 0), "bfloat16"), ((7, 5), "float16"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", {cuda: capability}.get)
        assert hardware.pick_dtype("auto", cuda) == dtype
    with pytest.raises(InputError, match="--dtype=float16"):
        hardware.pick_dtype("bfloat16", cuda)


def test_a_torch_without_the_private_bfloat16_test_takes_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert hardware.pick_dtype("auto", torch.device("cpu")) == "float32"


def test_the_evaluation_batch_shrinks_with_the_free_memory_and_with_a_large_vocabulary(monkeypatch):
    def windows_at_once(vocab_size, budget):
        monkeypatch.setattr(hardware, "activation_budget", lambda device: budget)
        model, sizes = random_model(vocab_size=vocab_size), []
        model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
        scoring.token_bits(model, torch.randint(37, (1201,)).numpy(), None, 12, check=False)
        assert 4 * max(sizes) * 12 * vocab_size < budget / 4  # the logits alone
        return max(sizes)

    assert windows_at_once(37, 1e7) == 100 > windows_at_once(37, 1e6) > windows_at_once(400, 1e6)


@pytest.mark.slow
def test_a_failure_of_the_compiler_offers_to_do_without_it(toy, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no space left for the compiler's cache")

    monkeypatch.setattr(hardware, "compile_parts", lambda model, device: model.blocks[0].compile(backend=broken))
    with pytest.raises(InputError, match="compiling failed.*--compile=False"):
        train.main([*TINY, "--compile=True"])


def test_the_budget_counts_free_memory_and_our_own_cache(monkeypatch):
    for name, value in ("mem_get_info", (700, 8000)), ("memory_reserved", 500), ("memory_allocated", 200):
        monkeypatch.setattr(torch.cuda, name, {torch.device("cuda:1"): value}.get)
    assert hardware.activation_budget(torch.device("cuda:1")) == pytest.approx(600)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_the_machines(monkeypatch):
    kilobytes = int(Path("/proc/meminfo").read_text().split()[1])
    assert hardware.memory(torch.device("mps")) == pytest.approx(1024 * kilobytes, rel=0.01)

    def fill(status):  # as Windows lays it out: two 4-byte fields, of which the first is the size, and then the total
        assert ctypes.c_uint32.from_buffer(status).value == ctypes.sizeof(status) == 64
        ctypes.c_uint64.from_buffer(status, 8).value = 2**35

    windll = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="win32"))
    assert hardware.memory(torch.device("cpu")) == 2**35


def throw(error):
    raise error


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: throw(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee documentation")),
        lambda: throw(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
        lambda: throw(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")),
        lambda: throw(RuntimeError("Invalid buffer size: 20.00 GB")),
    ],
)
def test_running_out_of_memory_is_one_line(fail, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "pick_device", lambda name: fail())
    for main, has_key in (lambda: train.main(TINY), True), (fail, False):
        with pytest.raises(SystemExit, match="1"):
            cli.run(main)
        err = capsys.readouterr().err
        assert err.startswith("error: out of memory") and err.count("\n") == 1
        assert ("--micro_batch_size" in err) == has_key


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size"):
        cli.run(lambda: torch.ones(2) + torch.ones(3))


class LooksLikeCuda(str):
    """To torch it is the string "cpu", and to model.py a CUDA device."""

    type = "cuda"


@pytest.mark.parametrize("additions", [{}, ADDITIONS, ADDITIONS | {"window": 0}], ids=["post", "record", "no window"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.08)])
def test_the_cuda_branches_compute_what_the_cpu_branches_do(monkeypatch, additions, dtype, tolerance):
    model = random_model(**additions).train()
    tokens = torch.randint(37, (4, 13))
    fused, attention = [], F.scaled_dot_product_attention

    def spy(q, k, v, **options):
        fused.append({q.dtype, k.dtype, v.dtype})
        return attention(q, k, v, **options)

    def step(dtype):
        model.zero_grad()
        with hardware.autocast(torch.device("cpu"), dtype):
            logits, loss = model(tokens[:, :-1], tokens[:, 1:], order=[2, 0, 1, 0])
        loss.backward()
        return logits, loss, torch.cat([p.grad.flatten() for p in model.parameters()])

    expected = step("float32")
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.Tensor, "device", property(lambda _: LooksLikeCuda("cpu")))
    for got, right in zip(step(dtype), expected, strict=True):
        assert got.dtype == torch.float32 and (got - right).norm() <= tolerance * right.norm()
    if not additions.get("window"):  # the CPU's branch would have gone back to float32
        assert fused == [{hardware.DTYPES[dtype]}] * 4


def test_the_cuda_branches_drop_out_only_in_training(monkeypatch):
    tokens = torch.randint(37, (2, 12))
    expected = random_model()(tokens)[0]
    for model in random_model(dropout=0.3), random_model(attn_dropout=0.3):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "device", property(lambda _: LooksLikeCuda("cpu")))
            scoring, training = model.eval()(tokens)[0], model.train()(tokens)[0]
        assert torch.allclose(scoring, expected, atol=1e-4) and not torch.allclose(training, expected, atol=0.01)


# Windows, and the commands


@pytest.mark.parametrize("held_for", [0.5, 1e6])
def test_a_write_waits_for_a_file_that_is_held(monkeypatch, held_for):
    path, waited, replace = Path("best.pt"), [], os.replace
    path.write_bytes(b"old")

    def held(source, target):
        if sum(waited) < held_for:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=waited.append))
    if held_for < 1:
        files.write_atomically(path, b"new")
        assert path.read_bytes() == b"new"
    else:
        with pytest.raises(OSError, match="best.pt.*Access is denied: close any program"):
            files.write_atomically(path, b"new")
        assert path.read_bytes() == b"old" and sum(waited) < 10
    assert os.listdir() == ["best.pt"]


@posix
def test_commands_are_quoted_for_the_shell(monkeypatch):
    args = r"--out_dir=runs\a", r"--out_dir=C:\my runs\b", "R&D"
    python, script, *rest = shlex.split(cli.command("train", *args))
    assert shutil.which(python) and Path(script).samefile(ROOT / "train.py") and tuple(rest) == args

    monkeypatch.setattr(cli, "sys", SimpleNamespace(platform="win32", executable=sys.executable))
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda *_: throw(ValueError("path is on mount 'D:', start on mount 'C:'")))
        line = cli.command("train", *args, code=Path("D:/code"))
    assert line.endswith(r' D:/code/train.py --out_dir=runs\a "--out_dir=C:\my runs\b" "R&D"')


@posix
def test_sigterm_lets_any_script_clean_up():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with pytest.raises(SystemExit, match="143"):
        cli.run(lambda: signal.raise_signal(signal.SIGTERM))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


# The package. .ci/check-install tries the real installation.

BESIDE_THE_USERS_MODULES = """
import importlib, pathlib, sys
import model  # the user's, before ours
before = list(sys.path), list(sys.meta_path)
import layershuffle
assert (sys.path, sys.meta_path) == before
names = {file.stem for file in pathlib.Path(layershuffle.__file__).parent.glob("[a-z]*.py")}
ours = {name: importlib.import_module(f"layershuffle.{name}") for name in names}
ours["settings"].resolve([pathlib.Path("mine.py")], {})
assert {"flat", "dotted"} <= layershuffle.programs.SAMPLERS.keys()
assert len(names) == 12 and {*names, "support"} & sys.modules.keys() == {"model"}
import programs  # the user's, after ours
assert sys.modules["model"].MINE and programs.MINE and ours["model"].GPT
"""
TWO_SAMPLERS = """
from programs import sampler as _flat
from layershuffle.programs import sampler as _dotted
@_flat
def flat(cfg, rng): return [0]
@_dotted
def dotted(cfg, rng): return [1]
"""


@pytest.fixture
def installed():
    """Run Python in a user's folder, with the scripts where pip would put them."""
    code = copy_of_the_code("code")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, code)
    subprocess.run([sys.executable, "setup.py", "-q", "build_py", "-d", "../site"], cwd=code, check=True)
    for name in "model.py", "programs.py":
        Path(name).write_text("MINE = True")
    Path("mine.py").write_text(TWO_SAMPLERS)

    def python(*args):
        env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
        done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python


@pytest.mark.slow
def test_the_package_and_the_users_modules_leave_each_other_alone(installed):
    installed("-c", BESIDE_THE_USERS_MODULES)


@pytest.mark.slow
def test_a_config_reaches_the_one_registry_in_the_command_and_in_a_child(installed, toy):
    child = "site/layershuffle/train.py"
    for start in ["-c", "from layershuffle.support.cli import main; main()", "train"], [child]:
        for name in "flat", "dotted":
            assert f"program {name}" in installed(*start, "mine.py", *TINY, f"--program={name}")


@pytest.mark.slow
def test_an_installed_packages_copy_of_the_code_runs_without_the_package(installed, toy):
    installed("-c", "from layershuffle.support.cli import main; main()", "train", *TINY, "--pointer=4", "--out_dir=run")
    shutil.rmtree("site")
    assert installed("run/source/sample.py", "run", "--start=the otter").startswith("the otter")
    assert Path("run/source/model.py").read_bytes() == (ROOT / "model.py").read_bytes()
