"""Measuring speed, for bench.py, reproduce.py and --minutes."""

import time

import numpy as np
import torch

import programs
from extras.options import Config


def step_flops(cfg: Config, vocab_size: int = 2048) -> float:
    """The model's matmuls in an average step, forward and backward, counting only the causal half of attention."""
    block = (4 + 2 * cfg.mlp_ratio) * cfg.n_embd + min(cfg.block_size, 2 * cfg.window or cfg.block_size)
    pointer = cfg.pointer * (2 * cfg.n_embd + cfg.block_size / 2)
    products = cfg.n_embd * (float(np.mean(programs.depths(cfg))) * block + vocab_size) + pointer  # per token
    return 6 * cfg.passes() * cfg.batch_size * cfg.block_size * products  # each is 2 FLOPs forward and 4 backward


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
