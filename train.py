"""Train a GPT whose blocks run in a new order each step.

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later values win: the defaults, then the scale (config/cpu.py), then config files, then flags.
"""

import contextlib
import copy
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import dataset
import hardware
import journal
import muon
import prepare
import programs
import settings
import source
import spectral
import system
from checkpoint import Stored
from dataset import Dataset
from model import GPT
from programs import Order
from settings import Config, Values
from system import InputError, say

BATCHES, ORDERS, DROPOUT = range(3)  # a step's random streams


@hardware.tf32(True)
def fit(run: "Training", until: int, log: journal.Journal | None = None) -> None:
    """The training loop, up to step `until`."""
    cfg, model = run.cfg, run.model
    rank, ranks = hardware.rank(), hardware.world_size()  # 0 and 1, except under torchrun
    for step in range(run.steps, until):
        batch = run.batch(step)  # (batch_size, block_size + 1) tokens

        # The post's idea: each step runs the blocks in an order of its own. Shuffling picks 4 to 32 of the 8 blocks
        # with replacement, such as [3, 0, 0, 7]; looping repeats 0..7 one to four times; the baseline runs it once.
        order = programs.draw(cfg, stream(cfg, ORDERS, step), step)

        # Forward and backward, over as many windows at a time as fit in memory.
        hardware.seed(run.device, stream(cfg, DROPOUT, step).integers(2**63, size=ranks)[rank])
        model.zero_grad()  # to None, so that a block left out of the order gets no update and no weight decay
        means: dict[str, Any] = {}  # each tensor or number in here becomes a column of log.csv
        for rows in batch[rank::ranks].split(run.micro_batch_size):
            share = len(rows) / len(batch)
            with hardware.autocast(run.device, run.dtype):
                terms = run.losses(rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), order, step)
            run.scaler.scale(terms["loss"] * share).backward()  # the scaler acts only in float16
            for name, term in terms.items():
                means[name] = means.get(name, 0) + share * torch.as_tensor(term, device=run.device).detach().float()
        hardware.add_up(model, means)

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
        means |= {"depth": len(order), "lr": cfg.learning_rate * lr_factor(cfg, step), "grad_norm": norm}
        if cfg.spectral and step % cfg.spectral_interval == 0:
            spectral.update(model, batch[:, :-1], order, cfg, step)  # refit the neuron-switch rescalers
            hardware.share_buffers(model.blocks)

        # What gets evaluated is a moving average of the weights.
        run.average(decay=min(cfg.ema_decay, (1 + step) / (10 + step)))
        run.count_step(order)

        # Now and then, evaluate it in bits per byte on held-out text, and save. The best so far is best.pt.
        stopping = run.told_to_stop()  # as by Ctrl-C
        if log:
            log.record(means, stopping)
        if stopping:
            break


def losses(model: GPT, idx: Tensor, targets: Tensor, order: Order, cfg: Config, step: int) -> dict[str, Tensor]:
    """Training minimizes "loss". Any other term returned here becomes a column of log.csv."""
    logits, loss = model(idx, targets, order)
    terms = {"loss": loss}
    return terms


def make_optimizers(model: GPT, cfg: Config, dtype: str) -> list[torch.optim.Optimizer]:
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


def to_average(model: GPT) -> list[Tensor]:
    """Buffers, such as the rescaler's maps, are averaged with the weights, so that the two still fit each other."""
    buffers = [b for b in model.buffers() if b.is_floating_point() and b.isfinite().all()]  # so not a mask with -inf
    return [*model.parameters(), *buffers]


def clocks() -> dict[str, float]:
    return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


class Training:
    """What the loop carries from one step to the next. To go beyond the post, subclass it, as extras/ does."""

    Run = checkpoint.Run
    Journal: type[journal.Journal] = journal.Journal

    def __init__(self, cfg: Any, data: Dataset) -> None:
        self.cfg, self.data, self.steps = cfg, data, 0
        self.began, self.deadline = clocks(), math.inf
        self.signals: list[int] = []  # that have asked it to stop
        self.device = hardware.pick_device(cfg.device)
        self.dtype = hardware.pick_dtype(cfg.dtype, self.device)
        self.slice = dataset.spread(data.tokens("train"), cfg.train_tokens) if cfg.train_tokens else None
        if len(self.tokens()) <= cfg.block_size:
            raise InputError(
                f"the training text is too short: {len(self.tokens())} tokens, and block_size={cfg.block_size} "
                "needs one more than that; give more text or a smaller --block_size"
            )
        self.micro_batch_size = self.fit_in_memory()

        self.token_counts = np.bincount(dataset.spread(self.tokens(), 2**20), minlength=data.tokenizer.vocab_size)
        line_ends = self.token_counts * [token.endswith(b"\n") for token in data.tokenizer.by_id]
        facts = {
            "tokenizer": data.tokenizer.spec,
            "fingerprint": data.fingerprint,
            "texts": [checkpoint.text_entry(cfg, data.fingerprint) | {"arrays": {"tokens": self.tokens()}}],
            "data": "",
            # A sample with no prompt starts after the commonest token that ends a line or, failing that, at all.
            "opening": int(np.argmax(line_ends if line_ends.any() else self.token_counts)),
            "draws": programs.ensemble(cfg, programs.KEPT_DRAWS),
            "own_sampler": bool(source.of_sampler(cfg)),
            "commit": source.commit(),
        }
        torch.manual_seed(cfg.seed)
        self.run = self.Run(cfg, facts, Path(), self.device)  # its model is the moving average of the weights
        self.model = copy.deepcopy(self.run.model).train()
        self.live, self.averaged = to_average(self.model), to_average(self.run.model.requires_grad_(False))
        self.optimizers = make_optimizers(self.model, cfg, self.dtype)
        self.new_groups = [optimizer.state_dict()["param_groups"] for optimizer in self.optimizers]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == "float16")
        self.compiled = cfg.compile and hardware.compile_parts(self.model, self.device)
        # The run's totals and history, which carry over when it resumes. docs/formats.md explains them.
        self.stats: Stored = dict.fromkeys("block_passes seconds cpu_seconds eval_seconds".split(), 0)
        self.stats |= {"best_bpb": math.inf, "val_bpb_by_loops": [], "commit": facts["commit"], "changes": []}
        self.stats |= {"hardware": self.describe(), "by_clock": [], "fine_tuned_from": "", "parent": {}}

    def fit_in_memory(self) -> int:
        """How many of a rank's windows go in one pass. A model that cannot fit at all is refused."""
        cfg, vocab_size = self.cfg, self.data.tokenizer.vocab_size
        window_bytes = cfg.block_size * cfg.token_memory(vocab_size, max(programs.depths(cfg)))
        share, weights = cfg.batch_size // hardware.world_size(), cfg.weight_count(vocab_size)
        # Four float32 copies of the weights, the batch's tokens, and the activations, which compiling can halve.
        least_bytes = 16 * weights + 8 * cfg.batch_size * cfg.block_size + window_bytes / 2
        if least_bytes > (memory := hardware.memory(self.device)):
            raise InputError(
                f"this run needs over {least_bytes / 1e9:,.0f} GB ({weights:,} parameters), and the limit is the "
                f"{memory / 1e9:,.0f} GB of {self.device}; lower n_embd, n_layer, block_size, the depth or the batch"
            )
        fits = hardware.activation_budget(self.device) / window_bytes
        # Equal micro-batches share one compiled graph, so take the largest divisor of the rank's share that fits.
        divisors = [n for n in range(1, share + 1) if share % n == 0 and n <= fits]
        return cfg.micro_batch_size or max(divisors, default=1)

    # ---- The parts of a step ----

    def tokens(self) -> np.ndarray:
        return self.data.tokens("train") if self.slice is None else self.slice

    def steps_per_epoch(self) -> float:
        return len(self.tokens()) / (self.cfg.batch_size * self.cfg.block_size)

    def windows(self, step: int) -> np.ndarray:
        """Every rank draws the same ones."""
        cfg = self.cfg
        return dataset.random_windows(self.tokens(), cfg.block_size + 1, cfg.batch_size, stream(cfg, BATCHES, step))

    def batch(self, step: int) -> Tensor:
        rows = torch.from_numpy(self.windows(step))
        if self.device.type == "cuda":  # so that the copy does not wait for the GPU
            return rows.pin_memory().to(self.device, non_blocking=True)
        return rows.to(self.device)

    def losses(self, idx: Tensor, targets: Tensor, order: Order, step: int) -> dict[str, Tensor]:
        return losses(self.model, idx, targets, order, self.cfg, step)

    @torch.no_grad()
    def average(self, decay: float) -> None:
        torch._foreach_lerp_(self.averaged, self.live, 1 - decay)
        for name, live in self.model.named_buffers():
            if not live.is_floating_point():  # such as a counter
                self.run.model.get_buffer(name).copy_(live)

    def count_step(self, order: Order) -> None:
        self.steps += 1
        self.stats["block_passes"] += len(order)

    # ---- Stopping and resuming ----

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """In here a signal to stop is only noted, so that the step in progress can finish and be saved."""
        self.deadline = float(os.environ.get(journal.DEADLINE, math.inf))
        handlers = {n: signal.signal(n, lambda n, _: self.signals.append(n)) for n in system.stop_signals()}
        try:
            yield
        except RuntimeError:
            if not self.signals:  # otherwise the signal has killed the compiler
                raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self.signals:
            sys.exit(system.SIGNALLED + self.signals[0])

    def told_to_stop(self) -> bool:
        out_of_time = time.time() > self.deadline and self.steps < self.cfg.max_iters
        stopping = hardware.on_any_rank(bool(self.signals) or out_of_time, self.device)
        if stopping:
            self.signals.append(signal.SIGTERM)  # in case no signal reached this rank
        return stopping

    def totals(self) -> Stored:
        return self.stats | {name: self.stats[name] + now - self.began[name] for name, now in clocks().items()}

    def describe(self) -> str:
        several = f"{hardware.world_size()} x " if hardware.world_size() > 1 else ""
        return f"{several}{hardware.describe(self.device)}, {self.dtype}, {'compiled' if self.compiled else 'eager'}"

    def state_dict(self) -> Stored:
        """What resuming needs, beside the averaged weights and the step."""
        optimizers = []
        for optimizer, new_groups in zip(self.optimizers, self.new_groups, strict=True):
            saved = optimizer.state_dict()
            # A group holds settings, which come from the config again, so that a flag can change them. Whatever
            # the optimizer itself has changed or added there is state, such as Prodigy's step size.
            groups = [
                {key: value for key, value in group.items() if torch.is_tensor(value) or value != new.get(key)}
                for group, new in zip(saved["param_groups"], new_groups, strict=True)
            ]
            optimizers.append({"state": saved["state"], "groups": groups})
        return {"model": self.model.state_dict(), "optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def restore(self, saved: Stored) -> None:
        """Go on from a ckpt.pt."""
        self.run.load(saved, Path(self.cfg.out_dir, "ckpt.pt"))
        self.run.facts["texts"], self.steps = saved["texts"], saved["step"]
        self.model.load_state_dict(saved["training"]["model"])
        for optimizer, kept in zip(self.optimizers, saved["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": kept["state"]})
            for group, state in zip(optimizer.param_groups, kept["groups"], strict=False):
                group |= state | {"initial_lr": group["lr"]}
        if saved["training"]["scaler"]:
            self.scaler.load_state_dict(saved["training"]["scaler"])
        self.stats |= saved["stats"]
        say(f"resuming at step {self.steps}, with the saved config; flags override it, and config files do not")
        if self.steps < self.cfg.max_iters and not self.stats["hardware"].endswith(self.describe()):
            self.stats["hardware"] += f"; from step {self.steps}, {self.describe()}"
        for name, was in changed_options(self.cfg, saved).items():
            self.note_change(name, was, getattr(self.cfg, name))
            self.stats.get("arguments", []).append(f"--{name}={getattr(self.cfg, name)}")

    def note_change(self, what: str, was: object, now: object) -> None:
        say(f"{what} changes from {was} to {now}, and the result will say so")
        self.stats["changes"].append({"step": self.steps, "what": what, "from": was, "to": now})

    # ---- From config files and flags to the first step ----

    @classmethod
    def configure(cls, files: list[Path], flags: Values) -> tuple[Any, Stored, dict[str, str]]:
        """The config, the checkpoint that it starts from (empty from scratch), and notes on values that go unused."""
        schema = cls.Run.Config
        cfg, notes = settings.resolve(schema, files, flags)
        if cfg.init_from != "resume":
            return cfg, {}, notes
        if not cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved = checkpoint.read(path := Path(cfg.out_dir, "ckpt.pt"))
        saved["config"] = checkpoint.saved_config(saved, path, schema)
        flags = flags | {"init_from": "resume", "out_dir": cfg.out_dir}
        cfg, notes = settings.resolve(schema, files, flags, saved=saved["config"])
        changed = changed_options(cfg, saved)
        for name in changed.keys() & {*cfg.marked("shapes_model"), *cfg.of_sampler(), *cfg.FIXED}:
            raise InputError(
                f"{name} is {changed[name]!r} in the checkpoint, and cannot change on resuming; "
                + cls.instead_of_resuming(name, cfg, saved)
            )
        if cfg.max_iters < saved["step"] or (cfg.max_iters == saved["step"] and changed.keys() - {"max_iters"}):
            raise InputError(f"the run is at step {saved['step']}, so this would train nothing; raise --max_iters")
        if saved["own_sampler"]:
            say(f"resuming runs {path.with_name(journal.SAMPLER)} as Python, since it defines this run's sampler")
            settings.run_file(path.with_name(journal.SAMPLER), {}, cfg.dataset)
        return cfg, saved, notes

    @classmethod
    def instead_of_resuming(cls, name: str, cfg: Any, saved: Stored) -> str:
        """What to type, in order to have another value of an option that resuming cannot change."""
        if name in cfg.marked("shapes_model"):
            return "leave it out, or train a new run"
        flags = f"--init_from={cfg.out_dir}", f"--{name}={getattr(cfg, name)}"
        return (
            "leave it out, or fine-tune these weights in a new run (prepare any new text with --tokenizer_from "
            f"{cfg.out_dir} first): {system.command('train', *saved['stats'].get('arguments', []), *flags)}"
        )

    @classmethod
    def start(cls, cfg: Any, saved: Stored, files: list[Path], flags: Values, began: float) -> "Training":
        """The training, ready for its next step. A subclass may want to know what was asked for, and when."""
        if cfg.init_from == "scratch":
            return cls(cfg, Dataset(cfg.dataset))
        if cfg.init_from != "resume":
            raise InputError("init_from takes scratch or resume; to start from a checkpoint, restore extras/")
        roots = checkpoint.data_roots(Path(cfg.out_dir, "ckpt.pt"), saved)
        training = cls(cfg, prepare.reopen(cfg.dataset, saved["fingerprint"], roots))
        training.restore(saved)
        return training

    def code_to_keep(self, code: source.Source, files: list[Path], flags: Values) -> source.Source:
        """What goes in RUN/source/. A resumed run gets a new copy only if the code has changed."""
        if self.cfg.init_from != "resume":
            self.stats["code"] = source.code_hash(code, self.cfg)
            words = [f"--{name}={value}" for name, value in flags.items() if name not in ("out_dir", "overwrite")]
            self.stats["arguments"] = [*map(system.relative, files), *words]
            return code
        kept = source.read(Path(self.cfg.out_dir, "source"))
        if self.run.faithful and source.for_training(code).items() <= source.for_training(kept).items():
            return {}
        self.note_change("the code", "as saved", "today's")
        return {name: content for name, content in kept.items() if name.startswith("config/")} | code

    def introduce(self) -> None:
        cfg = self.cfg
        epochs = cfg.max_iters / self.steps_per_epoch()
        say(f"{cfg.out_dir}: program {cfg.program}, {epochs:.1f} epochs, on {self.describe()}")
        shares = []
        for optimizer in self.optimizers:
            count = sum(p.numel() for group in optimizer.param_groups for p in group["params"])
            shares.append(f"{count:,} for {type(optimizer).__name__}")
        say(f"{self.run.parameter_count():,} parameters: {', '.join(shares)}")
        prepare.note_edition(self.data)
        self.say_scale()

    def say_scale(self) -> None:
        cfg = self.cfg
        if cfg.scale == "full":
            say("scale full: the post's size, which needs a GPU; --scale=cpu is a scale model that takes minutes")
        elif cfg.train_tokens or cfg.block_size < Config.block_size:
            say(
                f"scale cpu: a scale model (width {cfg.n_embd}, context {cfg.block_size}, {len(self.tokens()):,} "
                "tokens), so not comparable with the post's (width 320, context 1,024, 1.8M tokens: --scale=full)"
            )


def changed_options(cfg: Config, saved: Stored) -> Values:
    """The saved values of those that a resumed run has changed, as far as they matter to the experiment."""
    was = saved["config"]
    return {
        name: was[name] for name, value in vars(cfg).items() if value != was[name] and name not in cfg.PLACE + cfg.HOW
    }


def goes_beyond_the_post(files: list[Path], flags: Values) -> bool:
    """Whether an option or a checkpoint asks for something that only extras/ has."""
    try:
        cfg, _ = settings.resolve(Config, files, flags)
    except settings.UnknownOption:
        return True
    if cfg.init_from == "resume" and cfg.out_dir:
        saved = checkpoint.read(Path(cfg.out_dir, "ckpt.pt"))
        return bool(checkpoint.unknown_options(saved, Config) or saved["stats"]["parent"])
    return cfg.init_from not in ("scratch", "resume")


def pick_training(beyond_the_post: bool) -> type[Training]:
    """The one door to extras/. For the post's configs it stays shut, and this file is all that runs."""
    if beyond_the_post and system.HAS_EXTRAS:
        from extras import training

        return training.current()
    return Training


def train(files: list[Path], flags: Values) -> Path:
    """Train a run to its end. Returns its folder."""
    began = clocks()
    kind = pick_training(goes_beyond_the_post(files, flags))
    cfg, saved, notes = kind.configure(files, flags)
    cfg.check()
    programs.candidates(cfg)  # tries the sampler and eval_order, before anything is downloaded or written
    device = hardware.pick_device(cfg.device)
    if cfg.init_from != "resume" and not dataset.exists(cfg.dataset):
        prepare.ensure(cfg.dataset)
        cfg, saved, notes = kind.configure(files, flags)  # since the files may ask for its sizes
    for note in notes.values():
        say(f"note: {note}")
    folder = Path(cfg.out_dir)
    if cfg.init_from == "resume":
        files = [folder / journal.SAMPLER] if saved["own_sampler"] else []
        has_result = (folder / "result.json").exists() and saved["step"] == cfg.max_iters
        if has_result and checkpoint.is_checkpoint(folder / "best.pt"):
            say(f"the run in {folder} is finished; raise --max_iters to train on")
            return folder
    code = source.gather(files)  # now, so that you can go on editing while it compiles

    with hardware.training_on(device), contextlib.ExitStack() as leader:
        training = kind.start(cfg, saved, files, flags, began["seconds"])
        training.began, cfg, log = began, training.cfg, None
        if hardware.rank() == 0:
            code = training.code_to_keep(code, files, flags)
            cfg.out_dir = cfg.out_dir or new_folder(cfg, files)
            log = training.Journal(training)
            leader.enter_context(log.opened(code))
            training.introduce()
        try:
            with training.stoppable():
                fit(training, cfg.max_iters, log)
            if log:
                log.finish()
        except (KeyboardInterrupt, SystemExit, OSError):
            say(f"stopped. To go on: {journal.resume_command(cfg.out_dir)}")
            raise
    return Path(cfg.out_dir)


def new_folder(cfg: Config, files: list[Path]) -> str:
    stems = [file.stem for file in files] or [cfg.program]
    while True:
        with contextlib.suppress(FileExistsError):  # a run that started just now has taken that name
            folder = system.unused_name(Path("runs", "-".join([*stems, cfg.dataset, cfg.scale])))
            folder.mkdir(parents=True)
            return str(folder)


def run(*args: str | Path, **options: Any) -> checkpoint.Run:
    """Train from Python: run("config/shuffle.py", max_iters=100). The arguments are as on the command line."""
    files, flags = settings.parse_args(list(map(str, args)))
    before = dict(programs.SAMPLERS)
    try:
        source.refresh()  # first, since it may reload this very file
        return checkpoint.load_run(train(files, flags | options))
    finally:
        programs.SAMPLERS.update(before)  # a config file that replaces a sampler does so for its own run only


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" not in argv and "-h" not in argv:
        train(*settings.parse_args(argv))
        return
    cfg, _ = settings.resolve(pick_training(True).Run.Config, [], {})
    print(f"{__doc__}\nThe config options, with the defaults that this machine will use:\n")
    for option in fields(cfg):
        flag, needs = f"--{option.name}={getattr(cfg, option.name)}", option.metadata.get("needs")
        print(f"  {flag:<28} {option.metadata.get('meaning', '')}" + (f" (with {needs})" if needs else ""))
    print(f"\nPrograms: {', '.join(programs.SAMPLERS)}")


if __name__ == "__main__":
    sys.modules["train"] = sys.modules[__name__]  # so that `import train`, in a config file or extras/, gets this one
    system.run(main)
