"""Launching a run beyond the post, by subclassing the core: fine-tuning, --minutes, the n-gram and wandb."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import checkpoint
import dataset
import hardware
import journal
import launch
import prepare
import programs
import settings
import source
from checkpoint import Stored
from dataset import Dataset
from extras import options
from extras.analysis import tracking
from extras.corpus import lineage
from extras.recipe import minutes
from extras.recipe.run import RecipeRun
from programs import Order
from settings import Values
from system import InputError, say

if TYPE_CHECKING:
    from train import Training


class Journal(journal.Journal):
    run_class = RecipeRun
    cfg: options.Config
    run: RecipeRun
    parent_texts: list[Stored]  # when fine-tuning, what the starting model had trained on
    tracker: Any = None  # with wandb_log, the run there

    def is_fine_tuning(self) -> bool:
        return bool(self.stats.parent) or self.cfg.init_from not in ("scratch", "resume")

    def start_from(self, saved: Stored) -> None:
        """Take a checkpoint's weights, and the list of what it trained on."""
        parent, run, data = self.cfg.init_from, self.run, self.training.data
        run.load(saved, path := checkpoint.locate(parent))
        self.training.model.load_state_dict(saved["model"])
        self.parent_texts = lineage.found(saved["texts"], checkpoint.data_roots(path, saved))
        own = checkpoint.text_entry(self.cfg, data.fingerprint)
        is_new = not any(text.items() >= own.items() for text in self.parent_texts)
        run.facts.texts = self.parent_texts + (run.facts.texts if is_new else [])
        before = self.scores("val", data.tokens("val"), run.order, *self.window(run.order))
        self.stats.fine_tuned_from, self.stats.parent = parent, {"order": run.order, "val_bpb": before["val_bpb"]}

    def count_ngram(self) -> None:
        self.run.count_ngram(self.run.facts.texts, [self.training.data.root], Path(self.cfg.out_dir))
        if self.cfg.ngram and not self.run.model.ngram:
            raise InputError("the run cannot go on without its n-gram; the note above says how to get it back")

    @contextlib.contextmanager
    def opened(self, code: source.Source, saved: Stored) -> Iterator[None]:
        parent = self.stats.parent
        if parent and not self.cfg.eval_order and parent["order"] not in self.looped + self.sampled:
            self.sampled.append(parent["order"])
        if parent:  # a full-size model on a short text would otherwise spend most of each evaluation on train
            self.train = dataset.spread(self.training.tokens, min(len(self.train), len(self.val)))
        with contextlib.ExitStack() as held:
            if self.cfg.wandb_log:  # first, so that a failure to start it spares a run that is to be overwritten
                self.tracker = held.enter_context(tracking.start(self.cfg, self.stats))
            held.enter_context(super().opened(code, saved))
            starts_from_parent = parent and not self.rows and self.training.steps == 0
            if starts_from_parent and self.run.model.ngram and self.cfg.init_from != "resume":
                # The starting model competes for best.pt just as it was, with an n-gram that lacks the new text.
                texts, self.run.facts.texts = self.run.facts.texts, self.kept(self.parent_texts)
                self.evaluate()
                self.run.facts.texts = texts
            self.count_ngram()
            if starts_from_parent:
                self.log(self.evaluate())
            yield

    def window(self, order: Order) -> tuple[int, int]:
        if self.is_fine_tuning():  # as in the result, where no checkpoint should be worse than the first
            return self.run.stride(), self.run.context(order)
        return super().window(order)

    def choosing_dtype(self) -> str:
        return "float32" if self.is_fine_tuning() else super().choosing_dtype()

    def log(self, row: journal.Row) -> None:
        super().log(row)
        if self.tracker:
            self.tracker.log(self.rows[-1], step=self.training.steps)

    def show_result(self, result: Stored) -> None:
        super().show_result(result)
        if parent := result["parent"]:
            idle = "; no step improved on it, so best.pt holds its weights" if result["best_step"] == 0 else ""
            say(f"  before fine-tuning, {result['fine_tuned_from']} scored {parent['val_bpb']:.4f} there{idle}")
        if self.tracker:
            self.tracker.summary["result_bpb"] = result["val_bpb"]


def moves_the_orders(cfg: settings.Config, name: str, value: object) -> bool:
    """Whether the run's sampler would give other orders if this option had this value."""
    try:
        return programs.over_the_run(replace(cfg, **{name: value})) != programs.over_the_run(cfg)  # type: ignore[arg-type]
    except Exception:  # the sampler cannot even use that value
        return True


class Launch(launch.Launch):
    schema = options.Config
    journal_class = Journal
    cfg: options.Config

    def configure(self, flags: Values) -> None:
        given = flags.keys()
        self.cfg, self.notes = settings.resolve(self.schema, self.request.files, flags)
        if self.cfg.init_from == "resume":
            if "max_iters" in given:  # the steps overrule the minutes, as they did when the run began
                flags = {name: value for name, value in flags.items() if name != "minutes"}
            super().configure(flags)
            for name in self.saved["stats"]["by_clock"]:
                self.notes.pop(name, None)
        elif self.cfg.init_from != "scratch":
            self.inherit(self.cfg.init_from, flags)
        if "max_iters" in given and self.cfg.minutes:
            if self.cfg.init_from != "resume":
                self.cfg.minutes = 0.0  # the config files may have sized the model by them, but the steps are given
            for name in given & {"minutes", "max_epochs"}:
                self.notes[name] = (
                    f"--max_iters sets the run's length, so --{name} does not; for that, leave out --max_iters"
                )

    def inherit(self, parent: str, flags: Values) -> None:
        """Configure a fine-tuning. It keeps the model's shape and, unless others are named, its dataset and sampler."""
        if parent.startswith("gpt2") and not Path(parent).exists():
            raise InputError("GPT-2's weights do not fit this model; init_from takes scratch, resume or a run")
        saved = self.saved = self.request.read(path := checkpoint.locate(parent))
        config = checkpoint.saved_config(saved, path, self.schema)
        shape = {name: config[name] for name in self.schema.marked("shapes_model")}
        inherited = {name: config[name] for name in ["dataset", "block_size", *self.schema.of_sampler()]}
        self.cfg, self.notes = settings.resolve(self.schema, self.request.files, flags, shape | inherited)
        for name, value in shape.items() - vars(self.cfg).items():
            raise InputError(f"{name} is {value!r} in the checkpoint and cannot change; give --{name}={value}")
        if not self.request.files:
            self.notes["files"] = "the default options suit a run from scratch; to fine-tune, name config/finetune.py"
        if not saved["finished"]:
            self.notes["init_from"] = (
                f"{parent} is unfinished, and this fine-tunes its weights of step {saved['step']} in a new run. "
                f"To go on with that run instead: {journal.resume_command(path.parent)}"
            )
        # A sampler of the user's may have taken the name of one of ours, which must not stand in for it.
        program = self.cfg.program
        is_undefined = program not in programs.SAMPLERS or (saved["own_sampler"] and not source.of_sampler(self.cfg))
        if is_undefined and program == config["program"] and "program" not in flags:
            raise InputError(
                f"{parent} was trained with a sampler of its own, {program}, and fine-tuning runs no code from a "
                "run's folder; name the config file that defines it, or give another --program. "
                + self.notes.get("init_from", "")
            )
        if program == config["program"] and program in programs.SAMPLERS:
            # The sampler may also depend on options of the user's own. The run's length is never inherited.
            for name, value in vars(self.cfg).items() - config.items():
                if name != "max_iters" and moves_the_orders(self.schema(**config), name, value):
                    inherited[name] = config[name]
            self.cfg, _ = settings.resolve(self.schema, self.request.files, flags, shape | inherited)
        name = self.cfg.dataset
        if name not in prepare.BUILT_IN and not dataset.exists(name):
            raise InputError(
                f"there is no dataset in data/{name}; start in the folder that holds it, or make it with prepare.py "
                f"and --tokenizer_from {parent}"
            )

    def instead_of_resuming(self, name: str) -> str:
        if name not in ("minutes", "max_epochs"):
            return super().instead_of_resuming(name)
        cfg = self.cfg
        was = self.saved["config"][name] or (name == "minutes" and self.saved["stats"]["seconds"] / 60)
        more_steps = math.ceil(cfg.max_iters * getattr(cfg, name) / was) if was else "N"
        return f"to train for longer, give the steps: {journal.resume_command(cfg.out_dir)} --max_iters={more_steps}"

    def start(self, data: Dataset) -> journal.Journal:
        cfg = self.cfg
        if cfg.out_dir and hardware.rank() == 0:
            journal.refuse_taken(cfg)  # now, and not after a minute of timing
        if self.saved:
            lineage.refuse_for_fine_tuning(data, self.saved, cfg.init_from)
        if by_clock := minutes.left_to_the_clock(cfg, self.request.files, self.request.flags):
            self.cfg = minutes.plan(self, data, measure_speed="speed" in by_clock)
        started = self.build(data)
        assert isinstance(started, Journal)
        started.stats.by_clock = by_clock
        if self.saved:
            started.start_from(self.saved)
        return started

    def note_change(self, training: Training, what: str, was: object, now: object) -> None:
        super().note_change(training, what, was, now)
        training.stats.by_clock = [name for name in training.stats.by_clock if name != what]

    def say_scale(self, n_tokens: int) -> None:
        if not (self.cfg.pointer or self.journal.stats.parent):  # the recipe, or the starting model, sets the size
            super().say_scale(n_tokens)
