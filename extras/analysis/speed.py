"""Measuring speed, for bench.py, reproduce.py and --minutes."""

import time

import torch

from settings import Config
from support.hardware import DTYPES, counted_gpus, why_unusable


def step_flops(cfg: Config, depth: float, vocab_size: int = 2048) -> float:
    """The model's matmuls, forward and backward, counting only the causal half of attention."""
    block = (4 + 2 * cfg.mlp_ratio) * cfg.n_embd + min(cfg.block_size, 2 * cfg.window or cfg.block_size)
    pointer = cfg.pointer * (2 * cfg.n_embd + cfg.block_size / 2)
    products = cfg.n_embd * (depth * block + vocab_size) + pointer  # per token
    return 6 * cfg.passes() * cfg.batch_size * cfg.block_size * products  # each is 2 FLOPs forward and 4 backward


def usable_gpus() -> list[str]:
    """The CUDA devices that work. Trying one takes some of its memory, so this is for a caller that uses them all."""
    return [name for name in counted_gpus() if name != "mps" and not why_unusable(name)]


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def matmul_peak(device: torch.device, dtype: str) -> float:
    """FLOP/s: the best of 30 large matmuls."""
    n = 8192 if device.type == "cuda" else 1024
    a, seconds = torch.randn(n, n, device=device, dtype=DTYPES[dtype]), []
    for _ in range(30):
        start = clock(device)
        torch.mm(a, a)
        seconds.append(clock(device) - start)
    return 2 * n**3 / min(seconds)
