"""Train a GPT whose blocks run in a new order each step.

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later values win: the defaults, then the scale (config/cpu.py), then config files, then flags.
"""

import copy
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import programs
import spectral
from model import GPT
from settings import Config, resolve
from support import cli, configurator, costs, hardware, muon, ranks, source, start
from support.dataset import Dataset, random_windows, spread
from support.journal import Journal, Stats

BATCHES, ORDERS, DROPOUT, SECOND_ORDERS = range(4)  # a step's random streams


def fit(run: "Training", until: int, journal: Journal | None = None) -> None:
    """The training loop, up to step `until`. bench.py and --minutes time it, without a journal."""
    cfg, model = run.cfg, run.model
    for step in range(run.steps, until):
        batch = run.batch(step)  # (batch_size, block_size + 1) tokens

        # The post's idea: each step runs the blocks in an order of its own. Shuffling picks 4 to 32 of the 8 blocks
        # with replacement, such as [3, 0, 0, 7]; looping repeats 0..7 one to four times; the baseline runs it once.
        order = programs.draw(cfg, stream(cfg, ORDERS, step), step)

        # Forward and backward, over as many windows at a time as fit in memory.
        hardware.seed(run.device, stream(cfg, DROPOUT, step).integers(2**63, size=ranks.count())[ranks.mine()])
        model.zero_grad()  # to None, so that a block left out of the order gets no update and no weight decay
        means: dict[str, Any] = {}  # each tensor or number in here becomes a column of log.csv
        for rows in batch[ranks.mine() :: ranks.count()].split(run.micro_batch_size):
            share = len(rows) / len(batch)
            with hardware.autocast(run.device, run.dtype):
                terms = losses(model, rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), order, cfg, step)
            run.scaler.scale(terms["loss"] * share).backward()  # the scaler acts only in float16
            for name, term in terms.items():
                means[name] = means.get(name, 0) + share * torch.as_tensor(term, device=run.device).detach().float()
        ranks.add_up(model, means)

        # Clip, and step.
        for optimizer in run.optimizers:
            run.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        if not run.scaler.is_enabled() or norm.isfinite():  # an overflow in float16 skips the step
            for optimizer in run.optimizers:
                for group in optimizer.param_groups:
                    peak_lr = group.setdefault("initial_lr", group["lr"])  # each group keeps its own
                    group["lr"] = peak_lr * lr_factor(cfg, step)
                optimizer.step()
        run.scaler.update()
        means |= {"lr": cfg.learning_rate * lr_factor(cfg, step), "grad_norm": norm}
        if cfg.spectral and step % cfg.spectral_interval == 0:
            spectral.update(model, batch[:, :-1], order, cfg, step)  # refit the neuron-switch rescalers
            ranks.share_buffers(model.blocks)

        # What gets evaluated is run.ema, a moving average of the weights.
        run.average(decay=min(cfg.ema_decay, (1 + step) / (10 + step)))
        run.steps += 1
        run.block_passes += len(order) + len(second_order(cfg, step))

        # Evaluate it in bits per byte on held-out text, and save. The best so far is best.pt.
        if journal:
            stopping = journal.told_to_stop()  # as by Ctrl-C
            scores = journal.evaluate() if journal.evaluation_is_due() else {}
            journal.log(means, scores, order)
            if scores or stopping:
                journal.save("ckpt.pt")
            if stopping:
                break


def losses(model: GPT, idx: Tensor, targets: Tensor, order: list[int], cfg: Config, step: int) -> dict[str, Tensor]:
    """Training minimizes "loss". Any other term returned here becomes a column of log.csv."""
    logits, loss = model(idx, targets, order)
    terms = {"loss": loss}
    if cfg.consistency:  # not the post's: a second pass, with its own dropout and order, should agree with the first
        from extras.recipe.steps import disagreement

        other_logits, other_loss = model(idx, targets, second_order(cfg, step))
        terms["kl"] = disagreement(logits, other_logits)
        terms["loss"] = (loss + other_loss) / 2 + cfg.consistency * terms["kl"]
    return terms


def make_optimizers(model: GPT, cfg: Config, dtype: str) -> list[torch.optim.Optimizer]:
    """Muon takes the linear layers' matrices. AdamW takes the embeddings and, with no weight decay, everything else."""
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices = {m.weight for m in model.modules() if isinstance(m, nn.Linear)} - embeddings
    params = list(model.parameters())  # a checkpoint holds the optimizers' state in this order
    groups: list[Any] = [
        {"params": [p for p in params if p in embeddings]},
        {"params": [p for p in params if p not in embeddings and p not in matrices], "weight_decay": 0.0},
    ]
    betas = cfg.beta1, cfg.beta2
    precision = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    return [
        muon.Muon([p for p in params if p in matrices], cfg.muon_lr, cfg.weight_decay, precision),
        torch.optim.AdamW(groups, cfg.learning_rate, betas, weight_decay=cfg.weight_decay, fused=True),
    ]


def lr_factor(cfg: Config, step: int) -> float:
    """A linear warm-up, and then a cosine down to 5% of the peak."""
    if step < cfg.warmup_iters:
        return (step + 1) / cfg.warmup_iters
    progress = (step - cfg.warmup_iters) / max(1, cfg.max_iters - cfg.warmup_iters)
    return 0.05 + 0.95 * (1 + math.cos(math.pi * progress)) / 2


def stream(cfg: Config, purpose: int, step: int) -> np.random.Generator:
    """Randomness is a function of (seed, purpose, step): nothing disturbs it, and resuming needs no state."""
    return np.random.default_rng([cfg.seed, purpose, step])


def to_average(model: GPT) -> list[Tensor]:
    """Buffers, such as the rescaler's maps, are averaged with the weights, so that the two still fit each other."""
    buffers = [b for b in model.buffers() if b.is_floating_point() and b.isfinite().all()]  # so not a mask with -inf
    return [*model.parameters(), *buffers]


def second_order(cfg: Config, step: int) -> list[int]:
    return programs.draw(cfg, stream(cfg, SECOND_ORDERS, step), step) if cfg.consistency else []


class Training:
    """What the loop carries from one step to the next."""

    def __init__(self, cfg: Config, data: Dataset) -> None:
        self.cfg, self.data = cfg, data
        self.steps = self.block_passes = 0
        self.device = hardware.pick_device(cfg.device)
        self.dtype = hardware.pick_dtype(cfg.dtype, self.device)
        self.slice = spread(data.tokens("train"), cfg.train_tokens) if cfg.train_tokens else None
        self.micro_batch_size = costs.micro_batch(cfg, data.tokenizer.vocab_size, self.device, self.dtype)

        torch.manual_seed(cfg.seed)
        self.model = checkpoint.build_model(cfg, data.tokenizer).to(self.device)
        self.ema = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.live, self.averaged = to_average(self.model), to_average(self.ema)
        self.optimizers = make_optimizers(self.model, cfg, self.dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == "float16")
        self.compiled = cfg.compile and hardware.compile_parts(self.model, self.device)

    def tokens(self) -> np.ndarray:
        return self.data.tokens("train") if self.slice is None else self.slice

    def steps_per_epoch(self) -> float:
        return len(self.tokens()) / (self.cfg.batch_size * self.cfg.block_size)

    def batch(self, step: int) -> Tensor:
        """A step's windows. Every rank draws the same ones."""
        cfg = self.cfg
        if cfg.in_epochs:
            from extras.recipe.steps import epoch_windows

            numbers = range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
            windows = epoch_windows(self.tokens(), cfg.block_size + 1, numbers, cfg.seed)
        else:
            windows = random_windows(self.tokens(), cfg.block_size + 1, cfg.batch_size, stream(cfg, BATCHES, step))
        return hardware.to_device(torch.from_numpy(windows), self.device)

    @torch.no_grad()
    def average(self, decay: float) -> None:
        torch._foreach_lerp_(self.averaged, self.live, 1 - decay)
        for name, live in self.model.named_buffers():
            if not live.is_floating_point():  # such as a counter
                self.ema.get_buffer(name).copy_(live)

    def describe(self) -> str:
        several = f"{ranks.count()} x " if ranks.count() > 1 else ""
        return f"{several}{hardware.describe(self.device)}, {self.dtype}, {'compiled' if self.compiled else 'eager'}"

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the averaged weights and the step."""
        moments = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return {"model": self.model.state_dict(), "optimizers": moments, "scaler": self.scaler.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from a ckpt.pt. Learning rates and weight decay come from the config, which a flag may have changed."""
        self.steps, self.block_passes = saved["step"], saved["stats"]["block_passes"]
        self.model.load_state_dict(saved["training"]["model"])
        for optimizer, moments in zip(self.optimizers, saved["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if saved["training"]["scaler"]:
            self.scaler.load_state_dict(saved["training"]["scaler"])


def train(files: list[Path], flags: dict[str, Any]) -> Path:
    """Train a run to its end. Returns its folder."""
    stats = Stats()
    cfg, saved = start.configure(files, flags)
    if start.is_finished(cfg, saved):
        cli.say(f"the run in {cfg.out_dir} is finished; raise --max_iters to train on")
        return Path(cfg.out_dir)
    code = source.gather(files)
    hardware.set_up(device := hardware.pick_device(cfg.device))
    with ranks.joined(device), hardware.explaining_compile_errors():
        data = start.open_data(cfg, saved)
        if cfg.minutes and cfg.init_from != "resume":
            from extras.recipe import minutes

            cfg = minutes.plan(cfg, files, flags, stats, lambda cfg: Training(cfg, data), fit)
        training = Training(cfg, data)
        with start.in_folder(training, saved, stats, files, code) as journal:
            with journal:  # here, Ctrl-C waits for the step to end and be saved
                fit(training, cfg.max_iters, journal)
            journal.finish()
    return Path(cfg.out_dir)


def run(*args: str | Path, **keys: Any) -> checkpoint.Run:
    """Train from Python: run("config/shuffle.py", max_iters=100). The arguments are as on the command line."""
    before = dict(programs.SAMPLERS)
    try:
        files, flags = configurator.parse_args(Config, [str(arg) for arg in args])
        flags |= {name: configurator.convert(Config, name, value, "the keywords") for name, value in keys.items()}
        return checkpoint.load_run(train(files, flags))
    finally:
        programs.SAMPLERS.update(before)  # a config file that replaces a sampler does so for its own run only


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        cfg = resolve([], {})
        device = hardware.pick_device(cfg.device)
        cfg.device, cfg.dtype = str(device), hardware.pick_dtype(cfg.dtype, device)
        print(f"{__doc__}\nThe config options, with the defaults that this machine will use:\n")
        print(f"{configurator.describe(cfg)}\n\nPrograms: {', '.join(programs.SAMPLERS)}")
    else:
        train(*configurator.parse_args(Config, argv))


if __name__ == "__main__":
    cli.run(main)
