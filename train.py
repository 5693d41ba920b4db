"""Train a GPT whose blocks run in a new order each step, as in the post "Layer shuffling as regularization".

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later values win: the defaults, then the small size of config/cpu.py (without CUDA), then config files, then flags.
"""

import copy
import math
import sys
from pathlib import Path
from typing import Any

import system  # isort: skip (first, since it says how to install any missing package)
import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import dataset
import hardware
import launch
import model as gpt  # not `from model import GPT`, which would keep the old class after importlib.reload(model)
import muon
import programs
import settings
import spectral
from checkpoint import Stats, Stored
from journal import Journal
from programs import Order  # a list of block indices
from settings import Config

BATCHES, ORDERS, DROPOUT = range(3)  # a step's random streams; see stream()

# First comes the loop, then the loss, the optimizers and the schedule, and then Training, which builds the model.
# At the foot, carry_out() takes a run from the command line to its result.


@hardware.tf32(True)
def fit(training: "Training", until: int, journal: Journal | None = None) -> None:
    """The training loop, up to step `until`. The journal evaluates, logs and saves."""
    cfg, model, device, scaler = training.cfg, training.model, training.device, training.scaler
    rank, ranks = hardware.rank(), hardware.world_size()  # 0 and 1, except under torchrun
    for step in range(training.steps, until):
        batch = training.batch(step)  # (batch_size, block_size + 1): a window of the text in each row

        # The post's idea: each step runs the blocks in an order of its own. Shuffling picks 4 to 32 of the 8 blocks
        # with replacement, such as [3, 0, 0, 7]; looping repeats 0..7 one to four times; the baseline runs it once.
        # The post calls an order a program.
        order = programs.draw(cfg, stream(cfg, ORDERS, step), step)

        # Forward and backward, over as many windows at a time as fit in memory.
        hardware.seed(device, int(stream(cfg, DROPOUT, step).integers(2**63, size=ranks)[rank]))
        for p in training.parameters:
            p.grad = None  # not zero, so that a block left out of the order gets no update and no weight decay
        means: dict[str, Any] = {}  # each tensor or number in here becomes a column of log.csv
        for rows in batch[rank::ranks].split(training.micro_batch_size):
            share = len(rows) / len(batch)
            with hardware.autocast(device, training.dtype):
                terms = training.losses(rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), order, step)
            scaler.scale(terms["loss"] * share).backward()  # the scaler acts only in float16
            for name, term in terms.items():
                means[name] = means.get(name, 0) + share * torch.as_tensor(term, device=device).detach().float()
        hardware.add_up(training.parameters, means)  # over the ranks, in place of DDP

        # Clip, and step.
        for optimizer in training.optimizers:
            scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(training.parameters, cfg.grad_clip or math.inf)
        if not scaler.is_enabled() or norm.isfinite():  # an overflow in float16 skips the step
            for optimizer in training.optimizers:
                for group in optimizer.param_groups:
                    peak_lr = group.setdefault("initial_lr", group["lr"])  # each group keeps its own
                    group["lr"] = peak_lr * lr_factor(cfg, step)
                optimizer.step()
        scaler.update()
        means |= {"depth": len(order), "lr": cfg.learning_rate * lr_factor(cfg, step), "grad_norm": norm}
        if cfg.spectral and step % cfg.spectral_interval == 0:
            spectral.update(model, batch[:, :-1], order, step)  # the post's other idea, which needs no gradients
            hardware.share_buffers(model.blocks)
        training.average(decay=min(cfg.ema_decay, (1 + step) / (10 + step)))  # update the weights' moving average
        training.count_step(order)

        # Now and then, evaluate the averaged model on held-out text, in bits per byte (evaluate.token_bits). It is
        # tried in a few fixed orders, such as 0..7 looped. The best so far is saved as best.pt, with its order.
        stopping = training.told_to_stop()  # as by Ctrl-C
        if journal:
            scores = journal.evaluate() if journal.evaluates_after(training.steps) else {}
            journal.record(means, scores, stopping)
        if stopping:
            break


def losses(model: gpt.GPT, idx: Tensor, targets: Tensor, order: Order, cfg: Config, step: int) -> dict[str, Tensor]:
    """Edit this to change the loss. Training minimizes "loss", and any other term becomes a column of log.csv."""
    logits, loss = model(idx, targets, order)
    terms = {"loss": loss}
    return terms


def make_optimizers(model: gpt.GPT, cfg: Config, dtype: str) -> list[torch.optim.Optimizer]:
    """Muon takes every matrix but the embeddings. AdamW takes the rest, with no weight decay on gains and the like."""
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices, decayed, gains = [], [], []
    for p in model.parameters():  # a checkpoint holds the optimizers' state in this order
        if p.squeeze().ndim < 2:  # so a gain of shape (1, C) counts as a vector
            gains.append(p)
        elif p.ndim == 2 and p not in embeddings:
            matrices.append(p)
        else:  # an embedding, or a larger tensor such as a stack of experts
            decayed.append(p)
    groups: list[Any] = [{"params": decayed}, {"params": gains, "weight_decay": 0.0}]
    precision = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    return [
        muon.Muon(matrices, cfg.muon_lr, cfg.weight_decay, precision),
        torch.optim.AdamW(groups, cfg.learning_rate, (cfg.beta1, cfg.beta2), weight_decay=cfg.weight_decay, fused=True),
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


class Training:
    """What the loop carries from one step to the next. To go beyond the post, subclass it, as extras/ does."""

    launch_class = launch.Launch  # what configures, resumes and introduces it

    def __init__(self, cfg: Config, data: dataset.Dataset) -> None:
        self.cfg, self.data, self.steps, self.stats = cfg, data, 0, Stats()
        self.tokens = dataset.spread(data.tokens("train"), cfg.train_tokens)  # all of them, or an even sample
        self.device = hardware.pick_device(cfg.device)
        self.dtype = hardware.pick_dtype(cfg.dtype, self.device)
        self.stop = launch.Stop()

        # The optimizers train `model`. What gets evaluated is `averaged_model`, a moving average of its weights.
        torch.manual_seed(cfg.seed)
        self.model = self.build_model().to(self.device)
        self.averaged_model = copy.deepcopy(self.model).eval().requires_grad_(False)
        # Walking a model's modules would slow each step, so these are listed once.
        self.parameters = list(self.model.parameters())
        self.averaged_parameters = list(self.averaged_model.parameters())
        saved = self.averaged_model.state_dict()
        self.saved_buffers = [
            (name, b, can_average(b)) for name, b in self.averaged_model.named_buffers() if name in saved
        ]

        self.optimizers = make_optimizers(self.model, cfg, self.dtype)
        self.groups_as_made = [optimizer.state_dict()["param_groups"] for optimizer in self.optimizers]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == "float16")
        self.compiled = cfg.compile and hardware.compile_parts(self.model, self.device)
        self.micro_batch_size = cfg.micro_batch_size or launch.windows_that_fit(self)

    def build_model(self) -> gpt.GPT:
        return gpt.GPT(checkpoint.model_config(self.cfg, self.data.tokenizer))

    def describe(self) -> str:
        several = f"{hardware.world_size()} x " if hardware.world_size() > 1 else ""
        return f"{several}{hardware.describe(self.device)}, {self.dtype}, {'compiled' if self.compiled else 'eager'}"

    def steps_per_epoch(self) -> float:
        return len(self.tokens) / (self.cfg.batch_size * self.cfg.block_size)

    # ---- The parts of a step ----

    def windows(self, step: int) -> np.ndarray:
        """The step's batch, from random places in the text. Every rank draws the same one."""
        cfg = self.cfg
        return dataset.random_windows(self.tokens, cfg.block_size + 1, cfg.batch_size, stream(cfg, BATCHES, step))

    def batch(self, step: int) -> Tensor:
        rows = torch.from_numpy(self.windows(step))
        if self.device.type == "cuda":  # so that the copy does not wait for the GPU
            return rows.pin_memory().to(self.device, non_blocking=True)
        return rows.to(self.device)

    def losses(self, idx: Tensor, targets: Tensor, order: Order, step: int) -> dict[str, Tensor]:
        return losses(self.model, idx, targets, order, self.cfg, step)

    @torch.no_grad()
    def average(self, decay: float) -> None:
        """Buffers, such as the rescaler's maps, are averaged with the weights, so that the two still fit each other."""
        averaged: list[Tensor] = [*self.averaged_parameters]
        live: list[Tensor] = [*self.parameters]
        for name, twin, is_averaged in self.saved_buffers:
            buffer = self.model.get_buffer(name)  # read anew, in case it has been replaced
            if is_averaged:
                averaged.append(twin)
                live.append(buffer)
            else:
                twin.copy_(buffer)
        torch._foreach_lerp_(averaged, live, 1 - decay)

    def count_step(self, order: Order) -> None:
        self.steps += 1
        self.stats.block_passes += len(order)

    def told_to_stop(self) -> bool:
        return hardware.on_any_rank(self.stop.is_due(), self.device)

    # ---- What resuming needs ----

    def state_dict(self) -> Stored:
        """A ckpt.pt holds this as "training", beside the averaged weights, the step and the stats."""
        optimizers = []
        for optimizer, as_made in zip(self.optimizers, self.groups_as_made, strict=True):
            saved = optimizer.state_dict()
            # Of a group, save only the values that have changed since it was made, such as an adaptive step size.
            # The rest come from the config again, so that a flag can change them.
            groups = [
                {key: value for key, value in group.items() if torch.is_tensor(value) or value != made.get(key)}
                for group, made in zip(saved["param_groups"], as_made, strict=True)
            ]
            optimizers.append({"state": saved["state"], "groups": groups})
        return {"model": self.model.state_dict(), "optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def restore(self, saved: Stored) -> None:
        """Go on from a ckpt.pt, whose averaged weights have been loaded already."""
        self.steps = saved["step"]
        vars(self.stats).update(saved["stats"])
        self.model.load_state_dict(saved["training"]["model"])
        for optimizer, kept in zip(self.optimizers, saved["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": kept["state"]})
            for group, state in zip(optimizer.param_groups, kept["groups"], strict=False):
                group |= state | {"initial_lr": group["lr"]}
        if saved["training"]["scaler"]:
            self.scaler.load_state_dict(saved["training"]["scaler"])


def can_average(buffer: Tensor) -> bool:
    """Not a counter, nor a mask that holds -inf."""
    return buffer.is_floating_point() and bool(buffer.isfinite().all())


# ---- The command ----


def pick_training(beyond_the_post: bool) -> type[Training]:
    """An option that settings.py lacks, or fine-tuning, needs the subclass in extras/. The post's configs never do."""
    if beyond_the_post and system.HAS_EXTRAS:
        from extras import training

        return training.current(Training)
    return Training


def carry_out(files: list[Path], flags: settings.Values) -> Path:
    """All that a run does, from its config files and flags to its result. Returns the run's folder."""
    with launch.Request(files, flags) as request:  # at its end, any sampler that a config file replaced is put back
        training_class = pick_training(request.goes_beyond_the_post())
        launcher = training_class.launch_class(request)  # reads the config
        launcher.get_ready()  # checks it, picks the device, and downloads a built-in text the first time
        if launcher.is_finished():  # there is nothing left to resume
            return Path(launcher.cfg.out_dir)

        with hardware.training_on(launcher.device):  # under torchrun, this joins the other ranks
            training = launcher.build_or_resume(training_class)
            # By default the folder is a new one under runs/. It is locked, and gets a copy of the code.
            with launcher.open_folder() as journal:  # the journal writes there; only rank 0 has one
                with launch.stoppable(training):  # after Ctrl-C, fit() saves, and leaving this block exits
                    fit(training, training.cfg.max_iters, journal)
                if journal:
                    journal.finish()  # evaluates best.pt on all of val, prints the score, and writes result.json
    return Path(launcher.cfg.out_dir)


def run(*args: str | Path, **options: Any) -> checkpoint.Run:
    """From Python: train.run("config/shuffle.py", max_iters=100) trains as the command does, and returns the run."""
    files, flags = settings.parse_args(list(map(str, args)))
    return checkpoint.load_run(carry_out(files, flags | options))


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(__doc__, launch.options_help(pick_training(True).launch_class.schema), sep="\n")
    else:
        carry_out(*settings.parse_args(argv))


if __name__ == "__main__":
    with system.importable({"train": sys.modules[__name__]}):  # so that extras/ builds on this very script
        system.as_command(main)
