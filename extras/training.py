"""Training beyond the post, by subclassing the core: the tuned recipe, --minutes, fine-tuning and wandb."""

import contextlib
import importlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import checkpoint
import hardware
import journal
import programs
import settings
import source
import train
from checkpoint import Stored
from dataset import Dataset
from extras.analysis import tracking
from extras.corpus import lineage
from extras.recipe import minutes, steps
from extras.recipe.run import RecipeRun
from programs import Order
from settings import Values
from system import InputError, say

SECOND_ORDERS = 3  # a random stream, after those of train.py


class Journal(journal.Journal):
    training: "Training"
    tracker: Any = None  # with wandb_log, the run there

    def __init__(self, training: "Training") -> None:
        super().__init__(training)
        parent_order = self.stats["parent"].get("order")  # that the starting model was evaluated in
        if parent_order is not None and not self.cfg.eval_order and parent_order not in self.looped + self.sampled:
            self.sampled.append(parent_order)

    @contextlib.contextmanager
    def opened(self, code: source.Source) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if self.cfg.wandb_log:  # first, so that a failure to start it spares a run that is to be overwritten
                self.tracker = held.enter_context(tracking.start(self.cfg, self.stats))
            held.enter_context(super().opened(code))
            starts_from_parent = self.stats["parent"] and not self.rows and self.training.steps == 0
            if starts_from_parent and self.run.model.ngram and self.cfg.init_from != "resume":
                # The starting model competes for best.pt just as it was, with an n-gram that lacks the new text.
                texts, self.run.facts["texts"] = self.run.facts["texts"], self.kept(self.training.parent_texts)
                self.evaluate()
                self.run.facts["texts"] = texts
            self.training.count_ngram()
            if starts_from_parent:
                self.log(self.evaluate())
            yield

    def window(self, order: Order) -> tuple[int, int]:
        if self.training.is_fine_tuning():  # as in the result, where no checkpoint should be worse than the first
            return self.run.stride(), self.run.context(order)
        return super().window(order)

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


class Training(train.Training):
    Run = RecipeRun
    Journal = Journal
    run: RecipeRun
    parent_texts: list[Stored]  # when fine-tuning, what the starting model had trained on

    # ---- The step ----

    def windows(self, step: int) -> np.ndarray:
        cfg = self.cfg
        if not cfg.in_epochs:
            return super().windows(step)
        numbers = range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
        return steps.epoch_windows(self.tokens(), cfg.block_size + 1, numbers, cfg.seed)

    def second_order(self, step: int) -> Order:
        return programs.draw(self.cfg, train.stream(self.cfg, SECOND_ORDERS, step), step)

    def losses(self, idx: Tensor, targets: Tensor, order: Order, step: int) -> dict[str, Tensor]:
        """With `consistency`, a second pass, which has its own dropout and order, should agree with the first."""
        if not self.cfg.consistency:
            return super().losses(idx, targets, order, step)
        logits: list[Tensor] = []
        with self.model.register_forward_hook(lambda _, args, output: logits.append(output[0])):
            first = super().losses(idx, targets, order, step)
            second_starts = len(logits)  # an edit to losses() may call the model more than once
            second = super().losses(idx, targets, self.second_order(step), step)
        terms = {name: (first[name] + second[name]) / 2 for name in first}
        terms["kl"] = steps.disagreement(logits[0], logits[second_starts])
        terms["loss"] = terms["loss"] + self.cfg.consistency * terms["kl"]
        return terms

    def count_step(self, order: Order) -> None:
        super().count_step(order + self.second_order(self.steps) if self.cfg.consistency else order)

    # ---- Starting ----

    def is_fine_tuning(self) -> bool:
        return bool(self.stats["parent"]) or self.cfg.init_from not in ("scratch", "resume")

    def count_ngram(self) -> None:
        self.run.count_ngram(self.run.facts["texts"], [self.data.root], Path(self.cfg.out_dir))
        if self.cfg.ngram and not self.run.model.ngram:
            raise InputError("the run cannot go on without its n-gram; the note above says how to get it back")

    @classmethod
    def configure(cls, files: list[Path], flags: Values) -> tuple[Any, Stored, dict[str, str]]:
        schema, given = cls.Run.Config, flags.keys()
        cfg, notes = settings.resolve(schema, files, flags)
        saved: Stored = {}
        if cfg.init_from == "resume":
            if "max_iters" in given:  # the steps overrule the minutes, as they did when the run began
                flags = {name: value for name, value in flags.items() if name != "minutes"}
            cfg, saved, notes = super().configure(files, flags)
            notes = {name: note for name, note in notes.items() if name not in saved["stats"]["by_clock"]}
        elif cfg.init_from != "scratch":
            if cfg.init_from.startswith("gpt2") and not Path(cfg.init_from).exists():
                raise InputError("GPT-2's weights do not fit this model; init_from takes scratch, resume or a run")
            saved = checkpoint.read(path := checkpoint.locate(cfg.init_from))
            config = checkpoint.saved_config(saved, path, schema)
            unfinished = ""
            if not saved["finished"] and path.with_name("ckpt.pt").exists():
                unfinished = f". That run is unfinished; to go on with it: {journal.resume_command(path.parent)}"
            shape = {name: config[name] for name in schema.marked("shapes_model")}
            inherited = {name: config[name] for name in ["dataset", "block_size", *schema.of_sampler()]}
            cfg, notes = settings.resolve(schema, files, flags, shape | inherited)
            # A sampler of the user's may have taken the name of one of ours, which must not stand in for it.
            is_undefined = cfg.program not in programs.SAMPLERS or (saved["own_sampler"] and not source.of_sampler(cfg))
            if is_undefined and cfg.program == config["program"] and "program" not in given:
                raise InputError(
                    f"{cfg.init_from} was trained with a sampler of its own, {cfg.program}, and fine-tuning runs no "
                    "code from a run's folder; name the config file that defines it, or give another --program"
                    + unfinished
                )
            if unfinished:
                notes["init_from"] = f"this starts a new run from those weights{unfinished}"
            for name, value in shape.items() - vars(cfg).items():
                raise InputError(f"{name} is {value!r} in the checkpoint and cannot change; give --{name}={value}")
        if "max_iters" in given and cfg.minutes:
            if cfg.init_from != "resume":
                cfg.minutes = 0.0  # the config files may have sized the model by them, but the steps are given
            for name in given & {"minutes", "max_epochs"}:
                notes[name] = (
                    f"--max_iters sets the run's length, so --{name} does not; for that, leave out --max_iters"
                )
        return cfg, saved, notes

    @classmethod
    def instead_of_resuming(cls, name: str, cfg: Any, saved: Stored) -> str:
        if name not in ("minutes", "max_epochs"):
            return super().instead_of_resuming(name, cfg, saved)
        was = saved["config"][name] or (name == "minutes" and saved["stats"]["seconds"] / 60)
        more_steps = math.ceil(cfg.max_iters * getattr(cfg, name) / was) if was else "N"
        return f"to train for longer, give the steps: {journal.resume_command(cfg.out_dir)} --max_iters={more_steps}"

    @classmethod
    def start(cls, cfg: Any, saved: Stored, files: list[Path], flags: Values, began: float) -> train.Training:
        if cfg.init_from == "resume":
            return super().start(cfg, saved, files, flags, began)
        if cfg.out_dir and hardware.rank() == 0:
            journal.refuse_taken(cfg)  # now, and not after a minute of timing
        data = Dataset(cfg.dataset)
        if saved and saved["tokenizer"] != data.tokenizer.spec:
            raise InputError(
                f"data/{cfg.dataset} has another tokenizer than the checkpoint; "
                f"run prepare.py for it again with --tokenizer_from {cfg.init_from}"
            )
        if by_clock := minutes.left_to_the_clock(cfg, files, flags):
            cfg = minutes.plan(cls, cfg, files, flags, began, measure_speed="speed" in by_clock)
        training = cls(cfg, data)
        training.stats["by_clock"] = by_clock
        if saved:
            training.start_from(saved)
        return training

    def start_from(self, saved: Stored) -> None:
        """Take a checkpoint's weights, provided that it has not trained on the held-out text."""
        parent, run = self.cfg.init_from, self.run
        path = checkpoint.locate(parent)
        run.load(saved, path)
        self.model.load_state_dict(saved["model"])
        self.parent_texts = lineage.inherit(saved, path, self.data, parent)
        own = checkpoint.text_entry(self.cfg, self.data.fingerprint)
        is_new = not any(text.items() >= own.items() for text in self.parent_texts)
        run.facts["texts"] = self.parent_texts + (run.facts["texts"] if is_new else [])
        before = Journal(self).scores("val", self.data.tokens("val"), run.order, run.stride(), run.context(run.order))
        self.stats |= {"fine_tuned_from": parent, "parent": {"order": run.order, "val_bpb": before["val_bpb"]}}

    def note_change(self, what: str, was: object, now: object) -> None:
        super().note_change(what, was, now)
        self.stats["by_clock"] = [name for name in self.stats["by_clock"] if name != what]

    def say_scale(self) -> None:
        if not self.cfg.pointer:  # the tuned recipe is no scale model, and sizes itself
            super().say_scale()


def current() -> type[Training]:
    """Training, as a subclass of what is in train.py now, in case a notebook has reloaded that."""
    if Training.__base__ is not train.Training:
        importlib.reload(sys.modules[__name__])
    return Training
