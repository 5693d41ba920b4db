"""Choose a device and a precision, and get the most out of them."""

import ctypes
import functools
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cli import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU_ACTIVATIONS = 2**30  # bytes; larger micro-batches are no faster on a CPU


@functools.cache
def _fault(name: str) -> str:
    """Why a device cannot be used, or "" if it can. torch also counts GPUs that it has no driver or kernels for."""
    try:
        (torch.ones(1, device=name) + 1).item()
    except Exception as error:  # of several unrelated classes
        return _first_line(error)
    return ""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _usable_gpus() -> list[str]:
    """The CUDA devices that work. Trying one takes some of its memory, so this is for a caller that uses them all."""
    return [f"cuda:{i}" for i in range(torch.cuda.device_count()) if not _fault(f"cuda:{i}")]


def pick_device(name: str = "auto") -> torch.device:
    present = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name == "auto":
        name = present[0].partition(":")[0]
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, a GPU for each rank
    if name not in present:
        raise InputError(f"there is no device {name!r} here; use --device with one of: {', '.join(present)}")
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":  # the second test honours ONEDNN_MAX_CPU_ISA
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False


def pick_dtype(name: str, device: torch.device) -> str:
    if name == "auto":
        return "bfloat16" if has_bf16(device) else "float16" if device.type == "cuda" else "float32"
    if name not in DTYPES:
        raise InputError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
    if name == "bfloat16" and device.type == "cuda" and not has_bf16(device):
        raise InputError("this GPU has no bfloat16; use --dtype=float16")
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


def _memory(device: torch.device) -> int:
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
    return 0.6 * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else CPU_ACTIVATIONS


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, only to fault them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def compile_options(device: torch.device) -> dict[str, Any]:
    # On a CPU, torch's own generator beats the compiled one, and gives the masks of an eager run.
    return {"dynamic": False, "options": {"fallback_random": device.type == "cpu"}}


def can_compile(device: torch.device, say: Callable[[str], None]) -> bool:
    if device.type == "mps":
        say("training eagerly: compiling is for CPU and CUDA only")
        return False
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:120]
        say(f"training eagerly: torch.compile needs a working C++ compiler, and Triton on CUDA ({cause})")
        return False
    return True
