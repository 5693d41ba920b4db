"""One optimizer step, and the state that it carries to the next. train.py and bench.py both drive it."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import checkpoint
import hardware
import programs
import spectral
from dataset import Dataset, epoch_windows, random_windows, spread
from model import GPT
from muon import Muon
from programs import Order
from settings import Config

BATCHES, PROGRAMS, DROPOUT = range(3)


def stream(cfg: Config, purpose: int, step: int) -> np.random.Generator:
    """Randomness is a function of (seed, purpose, step): nothing disturbs it, and resuming needs no state."""
    return np.random.default_rng([cfg.seed, purpose, step])


def lr_factor(cfg: Config, step: int) -> float:
    if step < cfg.warmup_iters:
        return (step + 1) / cfg.warmup_iters
    progress = (step - cfg.warmup_iters) / max(1, cfg.max_iters - cfg.warmup_iters)
    return 0.05 + 0.95 * (1 + math.cos(math.pi * progress)) / 2


def window_bytes(cfg: Config, vocab_size: int, device: torch.device, dtype: str) -> int:
    """An upper estimate of what one window keeps for the backward pass, at the deepest order."""
    size = hardware.DTYPES[dtype].itemsize
    block = cfg.n_embd * (48 + size * (10 + 2 * cfg.mlp_ratio))
    unfused = cfg.model_config(vocab_size).attn_dropout or (cfg.compile and dtype == "bfloat16")
    if 0 < cfg.window < cfg.block_size:  # the attention weights are kept too, and keys and values twice
        block += 24 * cfg.n_head * cfg.window + 2 * size * cfg.n_embd
    elif device.type != "cuda" and unfused:  # the attention weights are kept too
        block += 6 * cfg.n_head * min(cfg.block_size + 256, 2 * cfg.block_size)
    head = 24 * (vocab_size + cfg.block_size) if cfg.pointer else 16 * vocab_size
    return cfg.block_size * (max(programs.depths(cfg)) * block + head)


class Loss(nn.Module):
    """The model's forward pass less its logits, which a compiled head then never has to store."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model
        self.head: Callable[..., Any] = lambda x, targets, idx: model.head(x, targets, idx)[1]

    def forward(self, idx: Tensor, targets: Tensor, order: Order) -> Tensor:
        return self.head(self.model.trunk(self.model.wte(idx), order), targets, idx.contiguous())


class Trainer:
    def __init__(self, cfg: Config, data: Dataset, say: Callable[[str], None] = print) -> None:
        self.cfg, self.data, self.steps = cfg, data, 0
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device = hardware.pick_device(cfg.device)
        self.dtype = hardware.pick_dtype(cfg.dtype, self.device)
        self.slice = spread(data.tokens("train"), cfg.train_tokens) if cfg.train_tokens else None
        hardware.keep_freed_memory()

        vocab_size, share = data.tokenizer.vocab_size, cfg.batch_size // self.world
        fits = hardware.activation_budget(self.device) / window_bytes(cfg, vocab_size, self.device, self.dtype)
        self.micro = cfg.micro_batch_size or max(n for n in range(1, share + 1) if share % n == 0 and n <= max(1, fits))

        torch.manual_seed(cfg.seed)
        self.model = checkpoint.build_model(cfg, vocab_size).to(self.device)
        self.ema = copy.deepcopy(self.model).eval().requires_grad_(False)
        # The rescaler's maps are averaged with the weights, so that the two still fit each other.
        self.live, self.averaged = ([*m.parameters(), *m.blocks.buffers()] for m in (self.model, self.ema))

        matrices = [p for p in self.model.parameters() if p.ndim == 2 and p is not self.model.wte.weight]
        gains = [p for p in self.model.parameters() if p.ndim == 1]
        groups: list[Any] = [{"params": [self.model.wte.weight]}, {"params": gains, "weight_decay": 0.0}]
        precision = torch.bfloat16 if self.dtype == "bfloat16" else torch.float32
        self.optimizers = [
            Muon(matrices, cfg.muon_lr, cfg.weight_decay, precision),
            torch.optim.AdamW(groups, cfg.learning_rate, (0.9, 0.95), weight_decay=cfg.weight_decay, fused=True),
        ]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == "float16")

        # Compiling the whole model would start over for each order. The blocks all share one graph.
        loss = Loss(self.model)
        self.compiled = cfg.compile and hardware.can_compile(self.device, say)
        if self.compiled:
            for block in self.model.blocks:
                block.compile(**hardware.compile_options(self.device))
            loss.head = torch.compile(loss.head, **hardware.compile_options(self.device))
        self.loss: Any = loss
        if self.world > 1:
            torch._dynamo.config.optimize_ddp = False  # no need to split the graphs: each is one block already
            self.loss = DistributedDataParallel(loss, find_unused_parameters=True)

    def train_tokens(self) -> np.ndarray:
        return self.data.tokens("train") if self.slice is None else self.slice

    def batch(self) -> Tensor:
        """This step's windows, (batch_size, block_size + 1). Every rank draws the same ones."""
        cfg, tokens = self.cfg, self.train_tokens()
        if cfg.in_epochs:
            numbers = range(self.steps * cfg.batch_size, (self.steps + 1) * cfg.batch_size)
            windows = epoch_windows(tokens, cfg.block_size + 1, numbers, cfg.seed)
        else:
            windows = random_windows(tokens, cfg.block_size + 1, cfg.batch_size, stream(cfg, BATCHES, self.steps))
        rows = torch.from_numpy(windows)
        if self.device.type == "cuda":
            return rows.pin_memory().to(self.device, non_blocking=True)
        return rows.to(self.device)

    def step(self) -> tuple[Tensor, Order]:
        """Take a step. The loss stays on the device: one GPU waits for the host only in float16."""
        cfg, batch = self.cfg, self.batch()
        order = programs.draw(cfg, stream(cfg, PROGRAMS, self.steps))
        torch.manual_seed(stream(cfg, DROPOUT, self.steps).integers(2**63, size=self.world)[self.rank])

        self.model.zero_grad()  # to None, so that the optimizers pass over the blocks left out
        mine = batch[self.rank :: self.world]
        micro_batches = mine.split(self.micro)
        total = torch.zeros((), device=self.device)
        for rows in micro_batches:
            hold = self.world > 1 and rows is not micro_batches[-1]
            with self.loss.no_sync() if hold else contextlib.nullcontext():
                with hardware.autocast(self.device, self.dtype):
                    loss = self.loss(rows[:, :-1], rows[:, 1:].contiguous(), order) * (len(rows) / len(mine))
                self.scaler.scale(loss).backward()
            total += loss.detach()

        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), cfg.grad_clip or math.inf)
        if not self.scaler.is_enabled() or norm.isfinite():  # an overflow in float16 skips both optimizers
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = optimizer.defaults["lr"] * lr_factor(cfg, self.steps)
                optimizer.step()
        self.scaler.update()

        if cfg.spectral and self.steps % cfg.spectral_interval == 0:
            spectral.update(self.model, batch[:, :-1], order, cfg, self.steps)
            if self.world > 1:
                for buffer in self.model.blocks.buffers():
                    dist.broadcast(buffer, 0)
        with torch.no_grad():
            decay = min(cfg.ema_decay, (1 + self.steps) / (10 + self.steps))
            torch._foreach_lerp_(self.averaged, self.live, 1 - decay)
        if self.world > 1:
            dist.all_reduce(total)
        self.steps += 1
        return total / self.world, order

    def finite(self, loss: Tensor) -> bool:
        return bool((loss + nn.utils.get_total_norm(self.live)).isfinite())

    def any_rank(self, flag: bool) -> bool:
        if self.world == 1:
            return flag
        votes = torch.tensor(int(flag), device=self.device)
        dist.all_reduce(votes)
        return bool(votes)

    def describe(self) -> str:
        ranks = f"{self.world} x " if self.world > 1 else ""
        return f"{ranks}{hardware.describe(self.device)}, {self.dtype}, {'compiled' if self.compiled else 'eager'}"

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the averaged weights and the step."""
        moments = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return {"model": self.model.state_dict(), "optimizers": moments, "scaler": self.scaler.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from a ckpt.pt. Rates and decay come from the config, which a flag may have changed."""
        self.steps = saved["step"]
        self.ema.load_state_dict(saved["model"])
        self.model.load_state_dict(saved["training"]["model"])
        for optimizer, moments in zip(self.optimizers, saved["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if saved["training"]["scaler"]:
            self.scaler.load_state_dict(saved["training"]["scaler"])
