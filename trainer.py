"""One optimizer step, and the state that it carries to the next. train.py and bench.py both drive it."""

import contextlib
import copy
import math
import types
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
from cli import InputError
from dataset import Dataset, epoch_windows, random_windows, spread
from model import GPT, _RichEmbedding
from muon import Muon
from programs import Order
from settings import Config

BATCHES, PROGRAMS, DROPOUT = range(3)
_FINAL_RATE = 0.05  # of the peak


def stream(cfg: Config, purpose: int, step: int) -> np.random.Generator:
    """Randomness is a function of (seed, purpose, step): nothing disturbs it, and resuming needs no state."""
    return np.random.default_rng([cfg.seed, purpose, step])


def lr_factor(cfg: Config, step: int) -> float:
    if step < cfg.warmup_iters:
        return (step + 1) / cfg.warmup_iters
    progress = (step - cfg.warmup_iters) / max(1, cfg.max_iters - cfg.warmup_iters)
    return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


class Loss(nn.Module):
    """What training minimizes, for one micro-batch. A new term, or a second pass, goes in forward."""

    cfg: Config
    step: int

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model
        self.log: dict[str, Tensor] = {}  # each number put here becomes a column of log.csv

    def forward(self, idx: Tensor, targets: Tensor, order: Order) -> Tensor:
        logits, loss = self.model(idx, targets, order)
        return loss


class Trainer:
    def __init__(self, cfg: Config, data: Dataset, say: Callable[[str], None] = print) -> None:
        self.cfg, self.data, self.steps = cfg, data, 0
        self.order: Order | None = None  # for the next step, which otherwise draws its own
        self.logged: dict[str, Tensor] = {}  # the last step's means of Loss.log
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device = hardware.pick_device(cfg.device)
        self.dtype = hardware.pick_dtype(cfg.dtype, self.device)
        self.slice = spread(data.tokens("train"), cfg.train_tokens) if cfg.train_tokens else None
        hardware.keep_freed_memory()

        vocab_size = data.tokenizer.vocab_size
        self.micro = _micro_batch(cfg, cfg.batch_size // self.world, vocab_size, self.device, self.dtype)

        torch.manual_seed(cfg.seed)
        self.model = checkpoint.build_model(cfg, vocab_size).to(self.device)
        if isinstance(self.model.wte, _RichEmbedding):
            self.model.wte.spell(data.tokenizer.encoding.decode_tokens_bytes(range(vocab_size)))
        self.ema = copy.deepcopy(self.model).eval().requires_grad_(False)
        # Buffers, such as the rescaler's maps, are averaged with the weights, so that the two still fit each other.
        self.live, self.averaged = (
            [*m.parameters(), *(b for b in m.buffers() if b.is_floating_point())] for m in (self.model, self.ema)
        )
        self.optimizers = _optimizers(self.model, cfg, self.dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == "float16")

        self.compiled = cfg.compile and hardware.can_compile(self.device, say)
        if self.compiled:
            _compile(self.model, hardware.compile_options(self.device))
        self._objective = Loss(self.model)
        self.loss: Any = self._objective
        if self.world > 1:
            torch._dynamo.config.optimize_ddp = False  # no need to split the graphs: each is one block already
            self.loss = DistributedDataParallel(self._objective, find_unused_parameters=True)

    def step(self) -> tuple[Tensor, Order]:
        """Take a step. The loss stays on the device: one GPU waits for the host only in float16."""
        cfg, batch = self.cfg, self.batch()
        order, self.order = self.order, None
        if order is None:
            order = programs.draw(cfg, stream(cfg, PROGRAMS, self.steps), self.steps)
        torch.manual_seed(stream(cfg, DROPOUT, self.steps).integers(2**63, size=self.world)[self.rank])

        self.model.zero_grad()  # to None, so that the optimizers pass over the blocks left out
        loss = self._backward(batch[self.rank :: self.world], order)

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
            for averaged, live in zip(self.ema.buffers(), self.model.buffers(), strict=True):
                if not live.is_floating_point():  # such as a counter
                    averaged.copy_(live)
        self.steps += 1
        return loss, order

    def _backward(self, mine: Tensor, order: Order) -> Tensor:
        """Sum the gradients of this rank's windows, a micro-batch at a time. Returns the mean loss over all ranks."""
        self._objective.cfg, self._objective.step, self._objective.log = self.cfg, self.steps, {}
        means: dict[str, Tensor] = {}
        micro_batches = mine.split(self.micro)
        for rows in micro_batches:
            share = len(rows) / len(mine)
            hold = self.world > 1 and rows is not micro_batches[-1]  # ranks exchange gradients only after the last
            with self.loss.no_sync() if hold else contextlib.nullcontext():
                with hardware.autocast(self.device, self.dtype):
                    loss = self.loss(rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), order)
                self.scaler.scale(loss * share).backward()
            for name, value in (self._objective.log | {"loss": loss}).items():
                value = torch.as_tensor(value, dtype=torch.float32, device=self.device).detach()
                means[name] = means.get(name, 0) + value * share / self.world
        if self.world > 1:
            for mean in means.values():
                dist.all_reduce(mean)
        loss, self.logged = means.pop("loss"), means
        return loss

    def train_tokens(self) -> np.ndarray:
        return self.data.tokens("train") if self.slice is None else self.slice

    def _steps_per_epoch(self) -> float:
        return len(self.train_tokens()) / (self.cfg.batch_size * self.cfg.block_size)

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
        checkpoint._load_weights(self.ema, saved["model"])
        checkpoint._load_weights(self.model, saved["training"]["model"])
        for optimizer, moments in zip(self.optimizers, saved["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if saved["training"]["scaler"]:
            self.scaler.load_state_dict(saved["training"]["scaler"])


def _optimizers(model: GPT, cfg: Config, dtype: str) -> list[torch.optim.Optimizer]:
    """Muon takes the linear layers' matrices. AdamW takes the embeddings and, with no decay, everything else."""
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices = {m.weight for m in model.modules() if isinstance(m, nn.Linear)} - embeddings
    params = list(model.parameters())  # a checkpoint holds the optimizers' state in this order
    groups: list[Any] = [
        {"params": [p for p in params if p in embeddings]},
        {"params": [p for p in params if p not in embeddings and p not in matrices], "weight_decay": 0.0},
    ]
    precision = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    return [
        Muon([p for p in params if p in matrices], cfg.muon_lr, cfg.weight_decay, precision),
        torch.optim.AdamW(groups, cfg.learning_rate, (0.9, 0.95), weight_decay=cfg.weight_decay, fused=True),
    ]


def _compile(model: GPT, options: dict[str, Any]) -> None:
    """Compiling the whole model would start over for each order, so compile its parts. The blocks share one graph."""
    for block in model.blocks:
        block.compile(**options)
    for name in "predict", "loss":
        setattr(model, name, types.MethodType(torch.compile(getattr(type(model), name), **options), model))


def window_bytes(cfg: Config, vocab_size: int, device: torch.device, dtype: str) -> int:
    """An upper estimate of what one window keeps for the backward pass, at the deepest order.

    The terms are bytes per token. Their factors count the tensors that autograd saves, and a test holds them to that.
    """
    size = hardware.DTYPES[dtype].itemsize
    block = cfg.n_embd * (48 + size * (10 + 2 * cfg.mlp_ratio))
    unfused = cfg.model_config(vocab_size).attn_dropout or (cfg.compile and dtype == "bfloat16")
    if 0 < cfg.window < cfg.block_size:  # the attention weights are kept too, and keys and values twice
        block += 24 * cfg.n_head * cfg.window + 2 * size * cfg.n_embd
    elif device.type != "cuda" and unfused:  # the attention weights are kept too
        block += 6 * cfg.n_head * min(cfg.block_size + 256, 2 * cfg.block_size)
    head = 24 * (vocab_size + cfg.block_size) if cfg.pointer else 16 * vocab_size
    return cfg.block_size * (max(programs.depths(cfg)) * block + head)


def _micro_batch(cfg: Config, share: int, vocab_size: int, device: torch.device, dtype: str) -> int:
    """How many of a rank's `share` of windows go in one pass. A model that cannot fit at all is refused."""
    window = window_bytes(cfg, vocab_size, device, dtype)
    mlps = 1 if cfg.shared_mlp else cfg.n_layer
    rows = vocab_size + cfg.bigrams + 2 * cfg.pointer
    weights = cfg.n_embd * (rows + cfg.n_embd * (4 * cfg.n_layer + 2 * cfg.mlp_ratio * mlps))
    state = 4 * 4 * weights  # in float32: the weights, their average, gradient and momentum
    tokens = 8 * cfg.batch_size * cfg.block_size
    activations = min(cfg.micro_batch_size or 1, share) * window / 2  # compiling can halve the estimate
    if (least := state + tokens + activations) > (memory := hardware._memory(device)):
        raise InputError(
            f"this run needs over {least / 1e9:,.0f} GB ({weights:,} parameters), and the limit is the "
            f"{memory / 1e9:,.0f} GB of {device}; lower n_embd, n_layer, block_size, the depth or the batch"
        )
    fits = max(1, int(hardware.activation_budget(device) / window))
    return cfg.micro_batch_size or max(n for n in range(1, min(share, fits) + 1) if share % n == 0)
