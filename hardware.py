"""Devices, precision and compiling, and the several processes of a run under torchrun."""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import system
from system import InputError, first_line, say

if TYPE_CHECKING:
    from model import GPT

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def device_name(name: str) -> str:
    """For auto, the GPU if there is one, whether or not it works."""
    if name != "auto":
        return name
    # PyPI's torch for Windows has no CUDA, and so counts no GPU.
    has_card = shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if torch.cuda.device_count() or (has_card and not torch.backends.cuda.is_built()):
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def pick_device(name: str) -> torch.device:
    """The device of that name, once it has been seen to work."""
    name = device_name(name)
    if name == "cpu" and system.owns_process:  # AdamW and the compiler would start up any GPU that they can see
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # under torchrun, a GPU for each rank
    try:
        (torch.ones(1, device=name) + 1).item()
    except Exception as error:  # of several unrelated classes
        raise InputError(
            f"the device {name} cannot be used ({first_line(error)}). If it is a GPU, free it, or install a torch "
            "that is built for it and its driver (see docs/setup.md); or give --device=cpu"
        ) from error
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> str:
    """By default bfloat16, where it runs in hardware. Emulated, it is slower than float32."""
    if name not in ("auto", *DTYPES):
        raise InputError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
    best = "float32"
    if device.type == "cuda":
        best = "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    elif device.type == "cpu":
        with contextlib.suppress(AttributeError):  # these names are private, so a later torch may lack them
            if torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
                best = "bfloat16"
    elif name not in ("auto", best):
        say(f"note: in {name}, attention on MPS can see later tokens, so the run uses float32")
        return best
    if (name, best) == ("bfloat16", "float16"):
        raise InputError("this GPU has no bfloat16; use --dtype=float16")
    return best if name == "auto" else name


def autocast(device: torch.device, dtype: str) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if dtype == "float32" else torch.autocast(device.type, DTYPES[dtype])


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether CUDA may round the inputs of a float32 matmul to 10 bits. Training allows it, and evaluation does not."""
    # torch has a newer setting for each backend, and an older one that can be read only if those do not contradict it.
    newer: dict[Any, str] = {torch.backends.cuda.matmul: "", torch.backends.mkldnn.matmul: ""}  # type: ignore[attr-defined]
    for backend in newer:
        newer[backend], backend.fp32_precision = backend.fp32_precision, "ieee"
    older = torch.get_float32_matmul_precision()
    torch.backends.cuda.matmul.allow_tf32 = allowed  # this sets both
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in newer.items():
            backend.fp32_precision = "none"  # it follows torch.backends.fp32_precision, and reads as that
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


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
    """The bytes that one pass over a micro-batch may use. The rest is for weights, optimizers and fragmentation."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # ours to reuse
        return 0.8 * (free + cached)
    if device.type == "mps":  # a smaller share, since attention with dropout also keeps its weights there
        return 0.3 * torch.mps.recommended_max_memory()
    return 2**30  # larger micro-batches are no faster on a CPU


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, only to fault them in again for the next batch."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD: never trim
        mallopt(-4, 0)  # M_MMAP_MAX


def compile_parts(model: "GPT", device: torch.device) -> bool:
    """Compiling the whole model would start over for each order, so compile its parts. Returns whether it could."""
    if device.type == "mps":
        return False
    say("compiling the blocks, which can take a minute the first time")
    torch.compiler.reset()  # the compiler gives up on a function after eight versions, as in a notebook's ninth run
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:
        failure = getattr(error, "inner_exception", error)  # torch wraps it
        cause = first_line(getattr(failure, "output", failure))  # what the C++ compiler printed, if it ran
        say(
            f"training eagerly, since torch.compile failed ({cause}). It needs a working C++ compiler, and Triton on "
            "CUDA; see docs/setup.md. --compile=False skips this attempt"
        )
        return False
    # On a CPU, torch's own generator beats the compiled one, and gives the masks of an eager run.
    options: dict[str, Any] = {"dynamic": False, "options": {"fallback_random": device.type == "cpu"}}
    for block in model.blocks:  # they share one graph
        block.compile(**options)
    for name in "predict", "loss":
        setattr(model, name, types.MethodType(torch.compile(getattr(type(model), name), **options), model))
    return True


def seed(device: torch.device, number: int) -> None:
    """As torch.manual_seed, but for the CPU and this device alone. Seeding every kind takes a millisecond."""
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)
    elif device.type == "mps":
        torch.mps.manual_seed(number)


@contextlib.contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """For the self-checks, in case an edited model leaves dropout on. The caller's random state is left as it was."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed(device, 0)
        yield


# ---- Under torchrun, each process (a rank) takes a share of the batch, and they add up their gradients ----


def rank() -> int:
    """Only rank 0 prints, evaluates and writes."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextlib.contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Get this process ready to train, together with any other ranks."""
    keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # some of its kernels round the dropout rate to sixteenths
    with contextlib.ExitStack() as at_exit:
        if world_size() > 1 and not dist.is_initialized():
            __import__("torch.distributed.nn")  # torch would later, and would then keep the group's threads for good
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            at_exit.callback(dist.destroy_process_group)
        yield


def add_up(parameters: list[nn.Parameter], terms: dict[str, Any]) -> None:
    """Sum the gradients and the logged terms over the ranks."""
    if world_size() > 1:
        # After an edit, such as an order for each sequence, a block may have run on some of the ranks only.
        ranks_using = torch.tensor([int(p.grad is not None) for p in parameters], device=parameters[0].device)
        dist.all_reduce(ranks_using)
        for p, is_used in zip(parameters, ranks_using.tolist(), strict=True):
            if is_used and p.grad is None:
                p.grad = torch.zeros_like(p)
        parts = [p.grad for p in parameters if p.grad is not None]
        parts += filter(torch.is_tensor, terms.values())  # a plain number stays that of rank 0
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_reduce(flat)
        for part, total in zip(parts, flat.split(list(map(Tensor.numel, parts))), strict=True):
            part.copy_(total.view_as(part))


def share_buffers(model: nn.Module) -> None:
    """Give every rank those of rank 0, such as the rescaler's maps."""
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def on_any_rank(flag: bool, device: torch.device) -> bool:
    if world_size() == 1:
        return flag
    votes = torch.tensor(int(flag), device=device)
    dist.all_reduce(votes)
    return bool(votes)
