"""What a step costs in memory, and so how many windows go in one forward pass."""

import torch

import programs
from settings import Config
from support import hardware, ranks
from support.cli import InputError


def window_bytes(cfg: Config, vocab_size: int, device: torch.device, dtype: str) -> int:
    """An upper estimate of what one window keeps for the backward pass, at the deepest order.

    The terms are bytes per token. Their factors count the tensors that autograd saves, and a test holds them to that.
    """
    size = hardware.DTYPES[dtype].itemsize
    block = cfg.n_embd * (48 + size * (10 + 2 * cfg.mlp_ratio))
    unfused = cfg.attention_dropout() or (cfg.compile and dtype == "bfloat16")
    if 0 < cfg.window < cfg.block_size:  # the attention weights are kept too, and keys and values twice
        block += 24 * cfg.n_head * cfg.window + 2 * size * cfg.n_embd
    elif device.type != "cuda" and unfused:  # the attention weights are kept too
        block += 6 * cfg.n_head * min(cfg.block_size + 256, 2 * cfg.block_size)
    head = 24 * (vocab_size + cfg.block_size) if cfg.pointer else 16 * vocab_size
    head += 8 * vocab_size if cfg.consistency else 0
    return cfg.passes() * cfg.block_size * (max(programs.depths(cfg)) * block + head)


def micro_batch(cfg: Config, vocab_size: int, device: torch.device, dtype: str) -> int:
    """How many of a rank's windows go in one pass. A model that cannot fit at all is refused."""
    window, share = window_bytes(cfg, vocab_size, device, dtype), cfg.batch_size // ranks.count()
    mlps = 1 if cfg.shared_mlp else cfg.n_layer
    rows = vocab_size + cfg.bigrams + 2 * cfg.pointer
    weights = cfg.n_embd * (rows + cfg.n_embd * (4 * cfg.n_layer + 2 * cfg.mlp_ratio * mlps))
    state = 4 * 4 * weights  # in float32: the weights, their average, gradient and momentum
    tokens = 8 * cfg.batch_size * cfg.block_size
    activations = min(cfg.micro_batch_size or 1, share) * window / 2  # compiling can halve the estimate
    if (least := state + tokens + activations) > (memory := hardware.memory(device)):
        raise InputError(
            f"this run needs over {least / 1e9:,.0f} GB ({weights:,} parameters), and the limit is the "
            f"{memory / 1e9:,.0f} GB of {device}; lower n_embd, n_layer, block_size, the depth or the batch"
        )
    fits = max(1, int(hardware.activation_budget(device) / window))
    # Equal micro-batches share one compiled graph, so take the largest divisor of the rank's share that fits.
    return cfg.micro_batch_size or max(n for n in range(1, min(share, fits) + 1) if share % n == 0)
