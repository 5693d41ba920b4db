"""A run's folder, and what training writes there: source/, log.csv, best.pt, ckpt.pt, curves.png and result.json.

A folder has one writer, and a new run never writes over a file of the user's. Under torchrun, only rank 0 writes.
"""

from __future__ import annotations

import contextlib
import copy
import csv
import io
import json
import math
import os
import shutil
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import torch
from tqdm import tqdm

import checkpoint
import evaluate
import hardware
import prepare
import programs
import source
import system
from checkpoint import Facts, Run, Stored
from dataset import spread
from programs import Order
from settings import Config
from system import InputError, say

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from train import Training

SAMPLER = "sampler.py"  # the config file that defined the run's sampler, if one did
DEADLINE = "LAYERSHUFFLE_STOP_AT"  # a value of time.time() in this variable stops training then, as for reproduce.py
TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
SHOWN_TOKENS = 60  # of the sample that a finished run shows
_ROUNDING_NATS = 1e-3  # by which two copies of a model may differ on one token
_WRITTEN = "ckpt.pt best.pt result.json log.csv curves.png source".split()  # by every run
_STAGED = ".layershuffle-staged"
_COLUMNS = "step loss depth train_bpb val_bpb lr grad_norm".split()
_TITLES = {
    "loss": "training loss (nats per token, dropout on)",
    "depth": "blocks run in the step",
    "lr": "AdamW's learning rate",
    "grad_norm": "gradient norm, before clipping",
}

Row = dict[str, float]


def refuse_taken(cfg: Config) -> bool:
    """Refuse a folder that holds any name that a new run would write. Returns whether there is a run to overwrite."""
    names = [*_WRITTEN, SAMPLER] if source.of_sampler(cfg) else _WRITTEN
    found = [path for name in names if os.path.lexists(path := Path(cfg.out_dir, name))]
    # Our checkpoint is the first file that a run writes, so it vouches for the others.
    for path in [path for path in found if path.suffix == ".pt"] or found:
        if not checkpoint.is_checkpoint(path):
            raise system.not_ours(path, "give another --out_dir")
    if found and not cfg.overwrite:
        raise InputError(
            f"{cfg.out_dir} already holds a run; go on with --init_from=resume, "
            "replace it with --overwrite=True, or give another --out_dir"
        )
    return bool(found)


def lock(folder: Path) -> contextlib.AbstractContextManager:
    """The system releases this lock when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    remedy = "wait for it, or give another --out_dir"
    try:
        try:
            return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(blocking=False)
        except filelock.Timeout:
            raise
        except (OSError, NotImplementedError):  # some network mounts refuse locks, so a file's existence stands in
            remedy += f"; if that run was killed, delete {folder / '.in-use'}"
            return filelock.SoftFileLock(folder / ".in-use").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another training run; {remedy}") from None


def set_aside(path: Path) -> None:
    """Make room for a new file, since the old one may be the only copy of an edit."""
    if path.exists():
        path.rename(system.unused_name(Path(f"{path}.old")))


def move_in_staged(folder: Path) -> None:
    """Finish Journal.save_with(), if a kill has cut it off. Nothing staged counts until the checkpoint has left."""
    if not (folder / _STAGED / "ckpt.new").exists():
        for new in (folder / _STAGED).glob("[!.]*"):
            set_aside(folder / new.name)
            system.replace(new, folder / new.name)


def resume_command(folder: object) -> str:
    command = system.command("train", "--init_from=resume", f"--out_dir={folder}")
    if (ranks := hardware.world_size()) == 1:
        return command
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if per_machine == ranks:
        return f"torchrun --nproc_per_node={ranks} --no-python {command}"
    machines = f"--nnodes={ranks // per_machine} --rdzv_backend=c10d --rdzv_endpoint={os.environ['MASTER_ADDR']}"
    return f"on each machine, torchrun {machines} --nproc_per_node={per_machine} --no-python {command}"


def clocks() -> dict[str, float]:
    return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


class Journal:
    """Evaluates, logs and saves a training. Its `run` is what is being saved: the averaged model, in its best order."""

    run_class = Run

    def __init__(self, training: Training) -> None:
        """This writes nothing yet."""
        self.training, self.cfg, self.stats, self.began = training, training.cfg, training.stats, clocks()
        data = training.data
        self.val = spread(data.tokens("val"), self.cfg.eval_tokens)
        self.train = spread(training.tokens, TRAIN_SAMPLE)
        self.token_counts = np.bincount(spread(training.tokens, 2**20), minlength=data.tokenizer.vocab_size)
        self.run = self.run_class(self.cfg, self.facts(), training.averaged_model, Path())
        self.stats.commit, self.stats.hardware = self.run.facts.commit, training.describe()
        self.as_built = copy.deepcopy(training.averaged_model)  # with the attributes that loading would give it
        self.looped, self.sampled = programs.candidates(self.cfg)
        self.regular_steps, self.other_steps = self.evaluations(self.cfg)
        self.columns = _COLUMNS
        self.unwritten = True  # log.csv has to be written whole, and not just added to
        self.clock: tuple[int, float] | None = None  # the first step's number and time

    def facts(self) -> Facts:
        cfg, data = self.cfg, self.training.data
        line_ends = self.token_counts * [token.endswith(b"\n") for token in data.tokenizer.by_id]
        text = {"arrays": {"tokens": self.training.tokens}, "held_out": prepare.held_out_plays(data)}
        return Facts(
            tokenizer=data.tokenizer.spec,
            fingerprint=data.fingerprint,
            texts=[checkpoint.text_entry(cfg, data.fingerprint) | text],
            # A sample with no prompt starts after the commonest token that ends a line or, failing that, at all.
            opening=int(np.argmax(line_ends if line_ends.any() else self.token_counts)),
            draws=programs.ensemble(cfg, programs.KEPT_DRAWS),
            own_sampler=bool(source.of_sampler(cfg)),
            commit=source.commit(),
        )

    def totals(self) -> Stored:
        so_far = vars(self.stats)
        return so_far | {name: so_far[name] + now - self.began[name] for name, now in clocks().items()}

    # ---- The folder ----

    @contextlib.contextmanager
    def opened(self, code: source.Source, saved: Stored) -> Iterator[None]:
        """Hold the folder, with a first checkpoint and this code in it. A resumed run goes on from `saved`."""
        self.folder, facts = Path(self.cfg.out_dir), self.run.facts
        with lock(self.folder):
            self.identity = self.folder.stat()
            self.rows = self.take_over(saved) if self.cfg.init_from == "resume" else self.clear()
            self.run.path = self.path("best.pt")
            facts.data = system.relative(self.training.data.root.resolve(), self.folder.resolve())
            facts.texts = self.kept(facts.texts)
            self.save_with(code)
            self.path("result.json").unlink(missing_ok=True)  # only a finished run has one
            self.bar = tqdm(
                desc="compiling" if self.training.compiled else "starting",
                total=self.cfg.max_iters,
                initial=self.training.steps,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
                disable=None,  # it shows only on a terminal
            )
            with self.bar:
                yield

    def save_with(self, code: source.Source) -> None:
        """Save ckpt.pt together with its code. All are staged, and moving ckpt.pt in commits the others."""
        staged = self.path(_STAGED)
        shutil.rmtree(staged, ignore_errors=True)
        self.save(f"{_STAGED}/ckpt.new")
        source.write(code, staged / "source")
        if self.cfg.init_from != "resume" and (sampler := source.of_sampler(self.cfg)):
            system.write_atomically(staged / SAMPLER, sampler.encode())
        system.replace(staged / "ckpt.new", self.path("ckpt.pt"))
        move_in_staged(self.folder)
        staged.rmdir()

    def clear(self) -> list[Row]:
        """Make room for a new run. An old ckpt.pt stays until the new one replaces it."""
        if refuse_taken(self.cfg):
            for name in "result.json", "best.pt", "log.csv", "curves.png":
                self.path(name).unlink(missing_ok=True)
        return []

    def take_over(self, saved: Stored) -> list[Row]:
        """Go on in a stopped run's folder. Returns its log so far; any later rows are about to be made again."""
        if self.path("ckpt.pt").stat().st_mtime_ns != saved["mtime_ns"]:
            raise InputError(f"{self.folder} was in use by another training run until just now; run this again")
        if self.stats.best_bpb < math.inf and not checkpoint.is_checkpoint(self.path("best.pt")):
            say(f"note: {self.path('best.pt')} is missing or damaged, so the best from here on takes its place")
            set_aside(self.path("best.pt"))
            self.stats.best_bpb = math.inf
        return [row for row in checkpoint.read_log(self.folder) if row["step"] <= self.training.steps]

    def path(self, name: str) -> Path:
        """A file in the folder, provided that this is still the folder that was locked."""
        if not (self.folder.exists() and os.path.samestat(self.folder.stat(), self.identity)):
            raise InputError(
                f"{self.folder} was renamed or deleted while its run was training. "
                f"Its last checkpoint resumes from the new place: {resume_command('NEW_PLACE')}"
            )
        return self.folder / name

    def kept(self, texts: list[Stored]) -> list[Stored]:
        return [checkpoint.keep_text(text, self.training.data.root) for text in texts]

    def save(self, name: str, **overrides: Any) -> None:
        self.refuse_non_finite()
        training, run = self.training, self.run
        state = vars(run.facts) | self.config_fields()
        state |= {"model": run.model.state_dict(), "step": training.steps, "order": run.order, "finished": False}
        state |= {"check": run.fixed_losses(run.order).tolist(), "check_order": run.order}
        if name != "best.pt":
            state["finished"] = training.steps == self.cfg.max_iters
            state |= {"training": training.state_dict(), "stats": self.totals()}
        checkpoint.write(self.path(name), state | overrides)

    def config_fields(self) -> Stored:
        return {"config": vars(self.cfg), "in_use": self.cfg.in_use()}

    def refuse_non_finite(self, value: float = 0.0) -> None:
        if not (value + torch.nn.utils.get_total_norm(self.training.parameters)).isfinite():
            raise InputError(
                f"the loss or the weights are not finite at step {self.training.steps}. Start again, with a lower "
                "--learning_rate and --muon_lr or a longer --warmup_iters; the last checkpoint may be past saving. "
                "docs/hacking.md has more advice"
            )

    # ---- Evaluating during training ----

    def evaluations(self, cfg: Config) -> tuple[range, set[int]]:
        """The steps after which a run of this config is evaluated: the regular ones, and the others."""
        regular = range(cfg.eval_interval, cfg.max_iters + 1, cfg.eval_interval)
        others = [cfg.max_iters]
        # A user's text may be memorized before the first eval_interval is over. So after one epoch, it is also
        # evaluated whenever the steps have grown by a quarter, until that is further apart than the interval.
        if cfg.eval_early and cfg.dataset not in prepare.RESERVED:
            step = math.ceil(self.training.steps_per_epoch())
            while step < min(cfg.max_iters, 4 * cfg.eval_interval):
                others.append(step)
                step += math.ceil(step / 4)
        return regular, {step for step in others if step not in regular}

    def evaluates_after(self, steps: int) -> bool:
        return steps in self.regular_steps or steps in self.other_steps

    def window(self, order: Order) -> tuple[int, int]:
        """The stride and context of evaluations during training. These are the cheapest."""
        return self.cfg.block_size, self.cfg.block_size

    def choosing_dtype(self) -> str:
        """Half precision is twice as fast on a GPU, and close enough to choose by. Reported scores are in float32."""
        return self.training.dtype if self.training.device.type == "cuda" else "float32"

    def scores(self, split: str, tokens: np.ndarray, order: Order, stride: int, context: int) -> Stored:
        return evaluate.summary(split, self.run.bits(tokens, order, stride, context), tokens, self.run.tokenizer)

    def train_bpb(self, stride: int, context: int) -> float:
        bits = evaluate.token_bits(
            self.run.model, self.train, self.run.order, stride, min(context, self.cfg.block_size)
        )
        return evaluate.bpb(bits, self.train, self.run.tokenizer)

    def measure(self) -> Row:
        """Evaluate each candidate order on val. The best becomes the run's order, and gives val_bpb and train_bpb."""
        orders = self.looped + self.sampled
        with hardware.autocast(self.run.device, self.choosing_dtype()):
            scores = [self.scores("val", self.val, order, *self.window(order)) for order in orders]
            by_order = [score["val_bpb"] for score in scores]
            best = np.argmin(by_order)
            self.run.order = orders[best]
            row = {name: value for name, value in scores[best].items() if name.endswith("bpb")}
            row["train_bpb"] = self.train_bpb(self.cfg.block_size, self.cfg.block_size)
        return row | dict(zip(map(self.column, orders), by_order, strict=True))

    def refuse_unsaved_state(self) -> None:
        """Only parameters and buffers reach the averaged model and the checkpoint, so they must be all that counts."""
        live, order, length = self.training.model, self.run.order, self.cfg.block_size
        modes = {module: module.training for module in live.modules()}  # an edit may have frozen some
        self.as_built.load_state_dict(live.state_dict())
        with torch.compiler.set_stance("force_eager"):
            losses = [evaluate.fixed_losses(model.eval(), order, length) for model in (live, self.as_built)]
        for module, mode in modes.items():
            module.training = mode
        if np.abs(losses[0] - losses[1]).max() > _ROUNDING_NATS:
            raise InputError(
                "training has changed the model's outputs through something that is not in its state_dict(), "
                "such as a plain attribute, so neither evaluation nor the checkpoint would have it. Make it a buffer: "
                "self.register_buffer('alpha', torch.ones(())) in the model, and model.alpha.fill_(value) to set it"
            )

    def column(self, order: Order) -> str:
        """The name in log.csv of a candidate's val bpb."""
        return f"order {programs.show(order, self.cfg.n_layer)}".replace(",", " ")

    def evaluate(self) -> Row:
        """The columns of an evaluation. The best checkpoint so far is saved as best.pt."""
        began = time.perf_counter()
        row = self.measure()
        self.refuse_unsaved_state()
        self.stats.eval_seconds += time.perf_counter() - began
        self.refuse_non_finite(row["val_bpb"])
        if row["val_bpb"] < self.stats.best_bpb:
            self.stats.best_bpb = row["val_bpb"]
            self.stats.val_bpb_by_loops = [row[self.column(order)] for order in self.looped]
            self.save("best.pt")
        return row

    # ---- The log ----

    def record(self, means: dict[str, Any], scores: Row, stopping: bool) -> None:
        """After each step, log and save if it is time to. Until then, a GPU need not wait for the loss."""
        logging = scores or self.training.steps % self.cfg.log_interval == 0
        if logging or not self.clock:
            row = {name: float(mean) for name, mean in means.items()} | scores
            if logging:
                self.refuse_non_finite(row["loss"])
                self.log(row)
            self.show_progress(row)
        if scores or stopping:
            self.save("ckpt.pt")

    def log(self, row: Row) -> None:
        """Add a row to log.csv. A spreadsheet may be holding that file, so a failure to write it stops no run."""
        self.rows.append({"step": self.training.steps} | row)
        whole = self.unwritten or self.rows[-1].keys() - self.columns
        rows = self.rows if whole else self.rows[-1:]
        self.columns = list(dict.fromkeys(self.columns + [name for row in rows for name in row]))
        path, self.unwritten = self.path("log.csv"), True
        with contextlib.suppress(OSError):
            with open(path, "w" if whole else "a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if whole:
                    writer.writeheader()
                writer.writerows({name: str(value).removesuffix(".0") for name, value in row.items()} for row in rows)
            self.unwritten = False

    def show_progress(self, row: Row) -> None:
        """In a bar on a terminal, and in plain lines elsewhere."""
        cfg, step, now = self.cfg, self.training.steps, time.perf_counter()
        line = f"step {step}/{cfg.max_iters}, loss {row['loss']:.3f}"
        scores = [f"{row[name]:.3f} {name.removesuffix('_bpb')}" for name in sorted(row) if name.endswith("_bpb")]
        if self.clock:
            steps_per_second = (step - self.clock[0]) / (now - self.clock[1])
            left = tqdm.format_interval((cfg.max_iters - step) / steps_per_second)
            line += f", {steps_per_second * cfg.batch_size * cfg.block_size:,.0f} tokens/s, {left} left"
        self.clock = self.clock or (step, now)  # it starts after compiling
        if self.bar.disable:
            say(line)
        if scores:  # on a line of their own, since the bar has no room
            self.bar.clear()
            say(f"bpb at step {step}: {', '.join(scores)}")
        self.bar.n = step
        self.bar.set_description_str(line)

    def draw_curves(self) -> None:
        """Plot every column of log.csv. Those in bits per byte share two panels."""
        from matplotlib.figure import Figure  # it takes half a second to import

        panels: dict[str, list[str]] = {}
        for name in self.columns[1:]:
            title = _TITLES.get(name, name)
            if name.endswith("_bpb"):
                title = "bits per byte (averaged weights, dropout off)"
            elif name.startswith("order "):
                title = "val bits per byte, in each candidate order"
            panels.setdefault(title, []).append(name)
        height = math.ceil(len(panels) / 3)
        figure = Figure(figsize=(15, 4 * height), layout="constrained")
        for number, (title, names) in enumerate(panels.items(), 1):
            ax = figure.add_subplot(height, 3, number, title=title, xlabel="step")
            for name in names:
                points = [(row["step"], row[name]) for row in self.rows if name in row]
                ax.plot(*zip(*points, strict=True), ".-", lw=1, ms=4, label=textwrap.shorten(name, 45))
            if names[1:]:
                ax.legend(fontsize=8)
        save_picture(figure, self.path("curves.png"))

    # ---- The end ----

    def finish(self) -> None:
        """Evaluate the best checkpoint on all of val, and write result.json."""
        if not self.clock:  # resumed with no steps left, so the loop has not evaluated these weights
            last = self.rows.pop() if self.rows and self.rows[-1]["step"] == self.training.steps else {}
            self.log(last | self.evaluate())
            self.save("ckpt.pt")
        self.bar.close()
        if self.unwritten:
            say(f"note: {self.path('log.csv')} could not be written, so it lacks the last rows")
        began, best = time.perf_counter(), checkpoint.read(self.run.path)
        self.run.load(best, self.run.path)
        say(f"evaluating the best checkpoint, which is from step {best['step']}")
        result = self.final_scores(self.run.stride(), self.run.context(self.run.order))
        if self.cfg.block_size >= evaluate.POST_CONTEXT and prepare.is_the_posts_text(self.training.data):
            result["as_post"] = self.final_scores(evaluate.POST_CONTEXT, evaluate.POST_CONTEXT)
        self.stats.eval_seconds += time.perf_counter() - began
        self.save("best.pt", step=best["step"], texts=self.kept(best["texts"]), finished=True)
        result |= self.totals() | self.config_fields()
        result |= {"dataset": self.cfg.dataset, "order": self.run.order, "best_step": best["step"]}
        result |= {"parameters": self.run.parameter_count(), "torch": str(torch.__version__)}
        result["format_version"] = checkpoint.FORMAT_VERSION
        system.write_atomically(self.path("result.json"), json.dumps(result, indent=1).encode())
        try:
            self.draw_curves()
        except Exception as error:
            say(f"note: curves.png could not be drawn ({error})")

        # reproduce.py stores this output, and a sample may quote the training text. It also runs a temporary copy of
        # the code, so the next commands would name a folder that is about to be deleted.
        if is_alone := DEADLINE not in os.environ:
            say(f"\na sample from the model:\n\n{self.run.generate(seed=0, max_new_tokens=SHOWN_TOKENS).strip()}\n")
        self.show_result(result)
        say(f"took {result['seconds']:.0f} s, {result['eval_seconds']:.0f} s of it evaluating; saved in {self.folder}")
        if is_alone:
            self.show_next_steps()

    def final_scores(self, stride: int, context: int) -> Stored:
        scores = self.scores("val", self.training.data.tokens("val"), self.run.order, stride, context)
        return scores | {
            "train_bpb": self.train_bpb(stride, context),
            "kind": "static",
            "stride": stride,
            "context": context,
        }

    def show_result(self, result: Stored) -> None:
        how = f"{self.run.method(result)}, order {programs.show(self.run.order, self.cfg.n_layer)}"
        say(f"RESULT  {self.cfg.dataset} val: {result['val_bpb']:.4f} bpb (bits per byte, lower is better; {how})")
        self.run.show_further_scores(result)
        if post := result.get("as_post"):
            say(f"  to compare with the post, at its context and stride of 1,024: {post['val_bpb']:.4f}")
            self.run.show_further_scores(post)
        counts = self.token_counts + 1
        val = self.training.data.tokens("val")
        guessing_bpb = evaluate.bpb(-np.log2(counts / counts.sum())[val], val, self.run.tokenizer)
        if result["val_bpb"] >= guessing_bpb:
            say(
                f"  warning: this is no better than guessing each token from how common it is ({guessing_bpb:.4f}). "
                "Start again, with more steps or, if the loss in curves.png rose, with lower learning rates"
            )

    def show_next_steps(self) -> None:
        say(f"next:\n  {system.command('sample', self.folder)}\n  {system.command('evaluate', self.folder)}")
        # The baseline gets all of this run's other options, so that the two differ only in the method.
        if self.stats.arguments and (self.cfg.program != "stack" or self.cfg.spectral):
            baseline = system.unused_name(Path(f"{self.folder}-baseline"))
            method = ["--program=stack"] + (["--spectral=False"] if self.cfg.spectral else [])
            train = system.command("train", *self.stats.arguments, *method, f"--out_dir={baseline}")
            say(f"to train the baseline and compare:\n  {train}\n  {system.command('compare', baseline, self.folder)}")


def save_picture(figure: Figure, path: Path) -> None:
    """Write a matplotlib figure, in the format that the path's suffix names."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:], dpi=100)
    system.write_atomically(path, buffer.getvalue())
