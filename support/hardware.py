"""Choose a device and a precision, and get the most out of them."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import shutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from support.cli import InputError, say

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU_ACTIVATIONS = 2**30  # bytes; larger micro-batches are no faster on a CPU
_GPU_SHARE = 0.6  # of the free memory, for activations; the rest is for weights, optimizers and fragmentation
_GET_TORCH = "install a torch built for this GPU and its driver (pytorch.org/get-started)"


def pick_device(name: str = "auto") -> torch.device:
    """The device of that name, or the best one, once it has been seen to work."""
    if name == "auto":
        return torch.device(_best_device())
    if name == "cpu":
        return torch.device(name)
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, a GPU for each rank
    if name not in (counted := counted_gpus()):
        choices = ", ".join([*(gpu for gpu in counted if not why_unusable(gpu)), "cpu"])
        remedy = f"; or {_GET_TORCH}" if name.startswith("cuda") and _lacks_cuda() else ""
        raise InputError(f"there is no device {name!r} here; use --device with one of: {choices}{remedy}")
    if fault := why_unusable(name):
        raise InputError(f"{fault}, or give --device=cpu")
    return torch.device(name)


def _best_device() -> str:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and torch.cuda.is_available():
        return str(pick_device("cuda"))  # or none: a rank that took the CPU would leave the others waiting
    for name in counted_gpus():
        if not (fault := why_unusable(name)):
            return name
        _warn_once(f"{fault}. Going on without it.")
    if _lacks_cuda():
        _warn_once(f"this torch has no CUDA; to use an NVIDIA GPU, {_GET_TORCH}. Going on with the CPU.")
    return "cpu"


def counted_gpus() -> list[str]:
    """The GPUs that torch counts. It may have no driver or no kernels for them."""
    names = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        names.append("mps")
    return names


def why_unusable(name: str) -> str:
    """Why a GPU cannot be used and what would help, or "" if it can."""
    try:
        (torch.ones(1, device=name) + 1).item()
    except Exception as error:  # of several unrelated classes
        taken = re.search("out of memory|busy", str(error))
        return f"{name} cannot be used ({_first_line(error)}); {'free it' if taken else _GET_TORCH}"
    return ""


def _lacks_cuda() -> bool:
    """Whether there is an NVIDIA driver, but a torch built without CUDA, as PyPI's is on Windows."""
    return not torch.backends.cuda.is_built() and shutil.which("nvidia-smi") is not None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:120]


@functools.cache
def _warn_once(line: str) -> None:
    print(f"warning: {line}", file=sys.stderr)


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        with contextlib.suppress(AttributeError):  # these names are private, so a later torch may lack them
            # The second test honours ONEDNN_MAX_CPU_ISA.
            return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False


def pick_dtype(name: str, device: torch.device) -> str:
    if name == "auto":
        if has_bf16(device):
            return "bfloat16"
        return "float16" if device.type == "cuda" else "float32"
    if name not in DTYPES:
        raise InputError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
    if name == "bfloat16" and device.type == "cuda" and not has_bf16(device):
        raise InputError("this GPU has no bfloat16; use --dtype=float16")
    if name != "float32" and device.type == "mps":
        _warn_once(f"in {name}, attention on MPS can see later tokens. Going on in float32.")
        return "float32"
    return name


def autocast(device: torch.device, dtype: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[dtype] if dtype != "float32" else None, enabled=dtype != "float32")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    chip = model[1] if model else platform.machine()
    if device.type == "mps":
        return f"{chip} (MPS)"
    return f"{chip} ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"


def memory(device: torch.device) -> int:
    """All of a device's memory, in bytes. MPS shares the CPU's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size in bytes, the physical total, and six more
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def activation_budget(device: torch.device) -> float:
    """Bytes that one micro-batch may keep for its backward pass."""
    if device.type != "cuda":
        return CPU_ACTIVATIONS
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # ours to reuse
    return _GPU_SHARE * (free + cached)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, only to fault them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold, mmap_max = -1, -4  # the options' numbers in malloc.h
        mallopt(trim_threshold, 2**31 - 1)  # the largest int: never trim
        mallopt(mmap_max, 0)


def set_up(device: torch.device) -> None:
    """Get this process ready to train a run, whatever it has trained before."""
    keep_freed_memory()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # the compiler gives up on a function after eight versions of it
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # that attention has given NaN gradients on an H100


def compile_parts(model: Any, device: torch.device) -> bool:
    """Compiling the whole model would start over for each order, so compile its parts. Returns whether it could."""
    if device.type == "mps":
        say("training eagerly: compiling is for CPU and CUDA only")
        return False
    say("compiling the blocks, which can take a minute the first time")
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:
        say(
            f"training eagerly: torch.compile needs a working C++ compiler, and Triton on CUDA ({_first_line(error)}); "
            "--compile=False skips this attempt"
        )
        return False
    # On a CPU, torch's own generator beats the compiled one, and gives the masks of an eager run.
    options: dict[str, Any] = {"dynamic": False, "options": {"fallback_random": device.type == "cpu"}}
    for block in model.blocks:  # they share one graph
        block.compile(**options)
    for name in "predict", "loss":
        setattr(model, name, types.MethodType(torch.compile(getattr(type(model), name), **options), model))
    return True


@contextlib.contextmanager
def explaining_compile_errors() -> Iterator[None]:
    """The compiler runs at the first step, and reports a failure in pages of its own internals."""
    try:
        yield
    except RuntimeError as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        remedy = "give --compile=False, which also shows the line of any mistake in an edited model"
        raise InputError(f"compiling failed ({_first_line(error)}); {remedy}") from error


def seed(device: torch.device, number: int) -> None:
    """torch.manual_seed. Where no GPU is in use, that spends a millisecond on noting the call for later."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(int(number))


@contextlib.contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """For the self-checks, in case an edited model leaves dropout on. The caller's random state is left as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed(device, 0)
        yield


def to_device(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    return rows.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else rows.to(device)
