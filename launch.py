"""The steps of train.carry_out(): configuring a run, building or resuming it, opening its folder, and stopping it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import checkpoint
import dataset
import hardware
import prepare
import programs
import settings
import source
import system
from checkpoint import Stored
from dataset import Dataset
from journal import DEADLINE, SAMPLER, Journal, clocks, move_in_staged, resume_command
from settings import Config, Values
from system import InputError, say

if TYPE_CHECKING:
    from train import Training


class Request:
    """The config files and flags that ask for a run. As a context manager, it lasts until that run has ended."""

    def __init__(self, files: list[Path], flags: Values) -> None:
        self.files, self.flags, self.began = files, flags, clocks()
        self.read = functools.cache(checkpoint.read)  # so that resuming reads ckpt.pt once

    def __enter__(self) -> Request:
        source.refresh()
        self.samplers = dict(programs.SAMPLERS)
        return self

    def __exit__(self, *error: object) -> None:
        programs.SAMPLERS.update(self.samplers)  # a config file that replaces a sampler does so for its own run only

    def to_resume(self, path: Path) -> Stored:
        if "training" not in (saved := self.read(path)):
            raise InputError(f"{path} holds only weights, so it cannot be resumed; fine-tune it: --init_from={path}")
        return saved

    def goes_beyond_the_post(self) -> bool:
        """Whether an option or a checkpoint asks for something that only extras/ has."""
        try:
            cfg, _ = settings.resolve(Config, self.files, self.flags)
        except settings.UnknownOption:
            return True
        if cfg.init_from == "resume" and cfg.out_dir:
            saved = self.to_resume(Path(cfg.out_dir, "ckpt.pt"))
            return bool(checkpoint.unknown_options(saved, Config) or saved["stats"]["parent"])
        return cfg.init_from not in ("scratch", "resume")


class Launch:
    """The steps that train.carry_out() takes, in that order. extras/launch.py adds fine-tuning and --minutes."""

    schema = Config
    journal_class = Journal

    def __init__(self, request: Request) -> None:
        self.request = request
        self.saved: Stored = {}  # the checkpoint that the run starts from, if any
        self.configure(request.flags)

    def get_ready(self) -> None:
        """Check the config and the device, prepare a built-in dataset, and note any values that go unused."""
        self.cfg.check()
        programs.candidates(self.cfg)  # tries the sampler and eval_order, before anything is downloaded or written
        self.device = hardware.pick_device(self.cfg.device)
        if self.cfg.init_from != "resume" and not dataset.exists(self.cfg.dataset):
            prepare.ensure(self.cfg.dataset)
            self.configure(self.request.flags)  # since the files may ask for its sizes
        for note in self.notes.values():
            say(f"note: {note}")

    def is_finished(self) -> bool:
        """Whether the run that is to be resumed has its result already. If so, this says so."""
        folder = Path(self.cfg.out_dir)
        is_at_its_end = self.cfg.init_from == "resume" and self.saved["step"] == self.cfg.max_iters
        if is_at_its_end and (folder / "result.json").exists() and checkpoint.is_checkpoint(folder / "best.pt"):
            say(f"the run in {folder} is finished; raise --max_iters to train on")
            return True
        return False

    def build_or_resume(self, training_class: type[Training]) -> Training:
        """The training, ready for its next step. This writes nothing."""
        self.training_class, files = training_class, self.request.files
        if is_resumed := self.cfg.init_from == "resume":
            files = [Path(self.cfg.out_dir, SAMPLER)] if self.saved["own_sampler"] else []
        self.code = source.gather(files)  # now, so that you can go on editing while it compiles
        self.journal = self.resume() if is_resumed else self.start(Dataset(self.cfg.dataset))
        self.journal.began = self.request.began
        return self.journal.training

    @contextlib.contextmanager
    def open_folder(self) -> Iterator[Journal | None]:
        """Hold the run's folder, and introduce the run. Only rank 0 writes, so the others get no journal."""
        if hardware.rank() != 0:
            yield None
            return
        cfg, journal = self.cfg, self.journal
        code = self.code_to_keep(self.code, journal)
        cfg.out_dir = cfg.out_dir or new_folder(cfg, self.request.files)
        with journal.opened(code, self.saved):
            self.introduce(journal)
            try:
                yield journal
            except BaseException as error:
                # An InputError has its own remedy, and reproduce.py resumes its runs itself.
                if not isinstance(error, InputError) and DEADLINE not in os.environ:
                    journal.bar.close()
                    say(f"stopped. To go on: {resume_command(cfg.out_dir)}")
                raise

    # ---- The config ----

    def configure(self, flags: Values) -> None:
        """Set the config, notes on any values that it does not use, and the checkpoint to start from."""
        files = self.request.files
        self.cfg, self.notes = settings.resolve(self.schema, files, flags)
        if self.cfg.init_from != "resume":
            return
        if not self.cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved = self.saved = self.request.to_resume(path := Path(self.cfg.out_dir, "ckpt.pt"))
        saved["config"] = checkpoint.saved_config(saved, path, self.schema)
        flags = flags | {"init_from": "resume", "out_dir": self.cfg.out_dir}
        self.cfg, self.notes = settings.resolve(self.schema, files, flags, saved=saved["config"])
        cfg, changed = self.cfg, self.changed_options()
        for name in changed.keys() & {*cfg.marked("shapes_model"), *cfg.of_sampler(), *cfg.FIXED}:
            remedy = self.instead_of_resuming(name)
            raise InputError(f"{name} is {changed[name]!r} in the checkpoint, and cannot change on resuming; {remedy}")
        if cfg.max_iters < saved["step"] or (cfg.max_iters == saved["step"] and changed.keys() - {"max_iters"}):
            raise InputError(f"the run is at step {saved['step']}, so this would train nothing; raise --max_iters")
        move_in_staged(path.parent)
        if saved["own_sampler"]:
            say(f"resuming runs {path.with_name(SAMPLER)} as Python, since it defines this run's sampler")
            settings.run_file(path.with_name(SAMPLER), {}, cfg.dataset)

    def changed_options(self) -> Values:
        """The saved values of those that a resumed run has changed, as far as they matter to the experiment."""
        now, ignored = vars(self.cfg), self.cfg.PLACE + self.cfg.HOW
        return {name: was for name, was in self.saved["config"].items() if was != now[name] and name not in ignored}

    def instead_of_resuming(self, name: str) -> str:
        """What to type, in order to have another value of an option that resuming cannot change."""
        cfg, arguments = self.cfg, self.saved["stats"].get("arguments") or []
        if name in cfg.marked("shapes_model"):
            return "leave it out, or train a new run"
        command = system.command("train", *arguments, f"--init_from={cfg.out_dir}", f"--{name}={getattr(cfg, name)}")
        return (
            "leave it out, or fine-tune these weights in a new run (prepare any new text with --tokenizer_from "
            f"{cfg.out_dir} first): {command}"
        )

    # ---- The training, ready for its next step, with its journal ----

    def start(self, data: Dataset) -> Journal:
        if self.cfg.init_from != "scratch":
            raise InputError("init_from takes scratch or resume; to start from a checkpoint, restore extras/")
        return self.build(data)

    def build(self, data: Dataset) -> Journal:
        cfg = self.cfg
        if "warmup_iters" in self.request.flags and cfg.warmup_iters > cfg.max_iters:
            raise InputError(
                f"--warmup_iters={cfg.warmup_iters} is longer than the run's {cfg.max_iters} steps; lower it"
            )
        refuse_misfit(cfg, data)
        return self.journal_class(self.training_class(cfg, data))

    def resume(self) -> Journal:
        cfg, saved, path = self.cfg, self.saved, Path(self.cfg.out_dir, "ckpt.pt")
        journal = self.build(prepare.reopen(cfg.dataset, saved["fingerprint"], checkpoint.data_roots(path, saved)))
        training, stats = journal.training, journal.stats
        journal.run.load(saved, path)
        journal.run.facts.texts = saved["texts"]
        training.restore(saved)
        say(f"resuming at step {training.steps}, with the saved config; flags override it, and config files do not")
        if training.steps < cfg.max_iters and not stats.hardware.endswith(training.describe()):
            stats.hardware += f"; from step {training.steps}, {training.describe()}"
        for name, was in self.changed_options().items():
            self.note_change(training, name, was, getattr(cfg, name))
            if stats.arguments is not None:
                stats.arguments.append(f"--{name}={getattr(cfg, name)}")
        return journal

    def note_change(self, training: Training, what: str, was: object, now: object) -> None:
        say(f"{what} changes from {was} to {now}, and the result will say so")
        training.stats.changes.append({"step": training.steps, "what": what, "from": was, "to": now})

    def code_to_keep(self, code: source.Source, journal: Journal) -> source.Source:
        """What goes in RUN/source/. A resumed run gets a new copy only if the code has changed."""
        if self.cfg.init_from != "resume":
            files, flags = self.request.files, self.request.flags
            words = [f"--{name}={value}" for name, value in flags.items() if name not in ("out_dir", "overwrite")]
            journal.stats.arguments = [*map(system.relative, files), *words]
            journal.stats.code = source.code_hash(code, self.cfg)
            return code
        kept = source.read(Path(self.cfg.out_dir, "source"))
        if journal.run.faithful and source.for_training(code).items() <= source.for_training(kept).items():
            return {}
        self.note_change(journal.training, "the code", "as saved", "today's")
        return {name: content for name, content in kept.items() if name.startswith("config/")} | code

    def introduce(self, journal: Journal) -> None:
        cfg, training = self.cfg, journal.training
        epochs = cfg.max_iters / training.steps_per_epoch()
        say(f"{cfg.out_dir}: program {cfg.program}, {epochs:.1f} epochs, on {training.describe()}")
        shares = []
        for optimizer in training.optimizers:
            count = sum(p.numel() for group in optimizer.param_groups for p in group["params"])
            shares.append(f"{count:,} for {type(optimizer).__name__}")
        say(f"{journal.run.parameter_count():,} parameters: {', '.join(shares)}")
        prepare.note_edition(training.data)
        self.say_scale(len(training.tokens))

    def say_scale(self, n_tokens: int) -> None:
        cfg = self.cfg
        if cfg.scale == "full":
            say("scale full: the post's size, which needs a GPU; --scale=cpu is a scale model that takes minutes")
        elif cfg.train_tokens or cfg.block_size < Config.block_size:
            say(
                f"scale cpu: a scale model (width {cfg.n_embd}, context {cfg.block_size}, {n_tokens:,} tokens), for "
                "trying an edit in minutes. Its score is not comparable with the post's.\nIt agrees with the full size "
                "(--scale=full, on a GPU): against a well-regularized baseline, shuffling gains nothing."
            )


def new_folder(cfg: Config, files: list[Path]) -> str:
    stems = [file.stem for file in files] or [cfg.program]
    while True:
        with contextlib.suppress(FileExistsError):  # a run that started just now has taken that name
            folder = system.unused_name(Path("runs", "-".join([*stems, cfg.dataset, cfg.scale])))
            folder.mkdir(parents=True)
            return str(folder)


def options_help(schema: type[Config]) -> str:
    cfg, _ = settings.resolve(schema, [], {})
    lines = ["The config options, with the defaults that this machine will use:\n"]
    for option in fields(cfg):
        flag, needs = f"--{option.name}={getattr(cfg, option.name)}", option.metadata.get("needs")
        lines.append(f"  {flag:<28} {option.metadata.get('meaning', '')}" + (f" (with {needs})" if needs else ""))
    return "\n".join([*lines, f"\nPrograms: {', '.join(programs.SAMPLERS)}"])


# ---- What fits ----


def window_bytes(cfg: Config, data: Dataset, compact: bool) -> int:
    return cfg.block_size * cfg.token_memory(data.tokenizer.vocab_size, max(programs.depths(cfg)), compact)


def refuse_misfit(cfg: Config, data: Dataset) -> None:
    """Refuse a window that does not fit in the text, and a model that does not fit in memory."""
    if (n_tokens := len(dataset.spread(data.tokens("train"), cfg.train_tokens))) <= cfg.block_size:
        raise InputError(
            f"the training text is too short: {n_tokens} tokens, and block_size={cfg.block_size} "
            "needs one more than that; give more text or a smaller --block_size"
        )
    device, weights = hardware.pick_device(cfg.device), cfg.weight_count(data.tokenizer.vocab_size)
    # Five float32 copies of the weights, the batch's tokens, and one window's activations.
    least_bytes = 20 * weights + 8 * cfg.batch_size * cfg.block_size + window_bytes(cfg, data, compact=True)
    if least_bytes > (memory := hardware.memory(device)):
        raise InputError(
            f"this run needs over {least_bytes / 1e9:,.0f} GB ({weights:,} parameters), and the limit is the "
            f"{memory / 1e9:,.0f} GB of {device}; lower n_embd, n_layer, block_size, the depth or the batch"
        )


def windows_that_fit(training: Training) -> int:
    """How many of a rank's windows go in one pass."""
    compact = training.compiled and training.device.type == "cuda" and training.dtype != "float32"
    most = hardware.activation_budget(training.device) / window_bytes(training.cfg, training.data, compact)
    # Equal micro-batches share one compiled graph, so take the largest divisor of the rank's share that fits.
    share = training.cfg.batch_size // hardware.world_size()
    return max((n for n in range(1, share + 1) if share % n == 0 and n <= most), default=1)


# ---- Stopping ----


class Stop:
    """Whether a signal or a deadline has asked the training to stop."""

    deadline = math.inf

    def __init__(self) -> None:
        self.signals: list[int] = []

    def is_due(self) -> bool:
        return bool(self.signals) or time.time() > self.deadline

    def note(self, number: int, frame: object) -> None:
        """A second Ctrl-C stops at once. A SIGTERM never does, since run.sh and reproduce.py send one after Ctrl-C."""
        if number == signal.SIGINT and number in self.signals:
            raise KeyboardInterrupt
        if not self.signals:
            with contextlib.suppress(OSError):  # not print(), which the signal may have interrupted
                os.write(2, b"\nsaving after this step; Ctrl-C again stops at once, at the last checkpoint\n")
        self.signals.append(number)


@contextlib.contextmanager
def stoppable(training: Training) -> Iterator[None]:
    """In here a signal lets the step in progress finish and be saved. A training that was stopped then exits."""
    stop = training.stop
    stop.deadline = float(os.environ.get(DEADLINE, math.inf))
    handlers = {number: signal.signal(number, stop.note) for number in system.stop_signals()}
    try:
        yield
    except RuntimeError:
        if not stop.signals:  # otherwise the signal has killed the compiler
            raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stop.signals or training.steps < training.cfg.max_iters:
        sys.exit(system.SIGNALLED + (stop.signals or [signal.SIGTERM])[-1])
