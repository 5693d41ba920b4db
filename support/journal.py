"""What a run writes as it trains, and at its end: log.csv, best.pt, ckpt.pt and result.json.

Under torchrun, only the leader (rank 0) evaluates and writes.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

import checkpoint
import programs
from programs import Order
from settings import in_use
from support import cli, files, generation, log, ranks, source, stored
from support.cli import InputError, say
from support.dataset import spread
from support.folder import Held
from support.migrate import FORMAT_VERSION, Stored
from support.scoring import sliding
from support.validation import Validation, evaluated_steps

if TYPE_CHECKING:
    from train import Training

DEADLINE = "LAYERSHUFFLE_STOP_AT"  # reproduce.py sets this variable for --hours, to a value of time.time()
SAMPLE_TOKENS = 60  # of the text that a finished run shows


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


@dataclass
class Stats:
    """A run's totals, which carry over when it resumes. docs/formats.md explains them."""

    commit: str = field(default_factory=source.commit)
    best_bpb: float = math.inf
    block_passes: int = 0
    eval_seconds: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    since: tuple[float, float] = field(default_factory=_clocks)
    code: str = ""
    changes: list[dict[str, Any]] = field(default_factory=list)
    by_clock: list[str] = field(default_factory=list)
    hardware: str = ""
    fine_tuned_from: str = ""
    parent: dict[str, Any] = field(default_factory=dict)
    wandb_id: str = ""

    def now(self) -> dict[str, Any]:
        totals = asdict(self)
        for name, start, end in zip(("seconds", "cpu_seconds"), totals.pop("since"), _clocks(), strict=True):
            totals[name] += end - start
        return totals


class Journal:
    """Inside `with`, a signal to stop is only noted, so that the step in progress can finish and be saved."""

    folder: Held  # only the leader has one
    tracker: Any = None  # with wandb_log, the run there

    def __init__(self, training: Training, stats: Stats) -> None:
        self.training, self.stats, self.cfg = training, stats, training.cfg
        self.validation = Validation(self.cfg, training.data, stats.parent.get("order"))
        self.evaluated_steps = evaluated_steps(self.cfg, training.steps_per_epoch())
        self.order = self.validation.usual  # the best at the last evaluation
        self.deadline = float(os.environ.get(DEADLINE, math.inf))
        self.caught: list[int] = []
        tokenizer = training.data.tokenizer
        self.constants: Stored = {  # of each checkpoint
            "tokenizer": tokenizer.spec,
            "fingerprint": training.data.fingerprint,
            "opening": generation.opening(tokenizer, spread(training.tokens(), 2**20)),
            "draws": programs.ensemble(self.cfg, programs.KEPT_DRAWS),
            "own_sampler": bool(source.of_sampler(self.cfg)),
            "commit": stats.commit,
        }

    def __enter__(self) -> None:
        if ranks.is_leader():
            self._open()
        self.handlers = {n: signal.signal(n, lambda number, _: self.caught.append(number)) for n in cli.stop_signals()}

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if ranks.is_leader():
            self.rows.bar.close()
        if self.caught and (kind is None or issubclass(kind, RuntimeError)):  # the signal may have killed the compiler
            sys.exit(cli.SIGNALLED + self.caught[0])

    def _open(self) -> None:
        step = self.training.steps
        (self.folder / "result.json").unlink(missing_ok=True)  # only a finished run has one
        self.stats.best_bpb = self._evaluate_saved_best()
        self.rows = log.Log(self.cfg, self.folder, step, self.tracker)
        if step == self.cfg.max_iters or (self.stats.parent and step == 0):  # the loop will not evaluate these weights
            scores = self.evaluate()
            if not any(row["step"] == step and "val_bpb" in row for row in self.rows.rows):
                self.rows.add({"step": step} | scores)
        self.rows.bar.set_description_str("compiling" if self.training.compiled else "starting")

    def told_to_stop(self) -> bool:
        out_of_time = time.time() > self.deadline and self.training.steps < self.cfg.max_iters
        stopping = ranks.any_says(bool(self.caught) or out_of_time, self.training.device)
        if stopping:
            self.caught.append(signal.SIGTERM)  # in case no signal reached this rank
        return stopping

    def evaluation_is_due(self) -> bool:
        return ranks.is_leader() and self.training.steps in self.evaluated_steps

    def evaluate(self) -> dict[str, float]:
        """Train and val bpb, in the order that is best on val. A new best is saved."""
        began = time.perf_counter()
        self.order, scores = self.validation.during_training(self.training.ema)
        self._refuse_non_finite(scores["val_bpb"])
        self.stats.eval_seconds += time.perf_counter() - began
        if scores["val_bpb"] < self.stats.best_bpb:
            self.stats.best_bpb, self.best_order = scores["val_bpb"], self.order
            self.save("best.pt")
        return scores

    def log(self, means: dict[str, Any], scores: dict[str, float], order: Order) -> None:
        """Off the logged steps, the loss stays on the device, so that a GPU need not wait."""
        step = self.training.steps
        logging = scores or step % self.cfg.log_interval == 0
        if ranks.is_leader() and (logging or self.rows.first is None):
            row = {name: float(mean) for name, mean in means.items()} | {"step": step, "depth": len(order)} | scores
            if logging:
                self._refuse_non_finite(row["loss"])
                self.rows.add(row)
            self.rows.show(row)

    def save(self, name: str, **overrides: Any) -> None:
        if not ranks.is_leader():
            return
        self._refuse_non_finite()
        training, config = self.training, asdict(self.cfg)
        self.stats.block_passes = training.block_passes
        state = self.constants | {
            "model": training.ema.state_dict(),
            "check": stored.fixed_losses(training.ema)[-1].tolist(),
            "config": config,
            "in_use": list(in_use(config)),
            "order": self.order,
            "step": training.steps,
            "finished": training.steps == self.cfg.max_iters,
            "data": cli.relative(training.data.root.resolve(), self.folder.path.resolve()),
        }
        if name == "ckpt.pt":
            state |= {"training": training.state_dict(), "stats": self.stats.now()}
        content = stored.to_bytes(state | overrides)
        files.write_atomically(self.folder / name, content)

    def _refuse_non_finite(self, loss: float = 0.0) -> None:
        if not (loss + torch.nn.utils.get_total_norm(self.training.live)).isfinite():
            raise InputError(
                f"the loss or the weights are not finite at step {self.training.steps}; {self.folder / 'ckpt.pt'} "
                "holds the last good state, so resume with a lower --learning_rate and --muon_lr"
            )

    def _evaluate_saved_best(self) -> float:
        """The score to beat. It is measured again, since best.pt may have been lost or replaced."""
        path = self.folder / "best.pt"
        try:
            state, model = stored.read(path), copy.deepcopy(self.training.ema)
            stored.load_for_evaluation(model, state, path)
        except InputError:
            if path.exists() or self.stats.best_bpb < math.inf:
                kept = f", and is now {files.set_aside(path)}" if path.exists() else ""
                say(f"note: {path} is missing or damaged{kept}; the best from here on takes its place")
            return math.inf
        self.best_order, scores = self.validation.during_training(model)
        return scores["val_bpb"]

    def finish(self) -> None:
        """Choose the best checkpoint's order on val, evaluate it on all of val, and write result.json."""
        if not ranks.is_leader():
            return
        began, model, config = time.perf_counter(), self.training.ema, asdict(self.cfg)
        best = stored.read(path := self.folder / "best.pt")
        stored.load_for_evaluation(model, best, path)
        say(f"evaluating the best checkpoint, which is from step {best['step']}")
        self.order, by_loops = self.validation.choose_order(model, self.best_order, self.stats.best_bpb)
        result = self.validation.final(model, self.order)
        texts = [stored.keep_text(text, self.training.data.root) for text in best["texts"]]
        self.save("best.pt", step=best["step"], texts=texts, finished=True)
        self.stats.eval_seconds += time.perf_counter() - began
        result |= self.stats.now() | {
            "dataset": self.cfg.dataset,
            "order": self.order,
            "val_bpb_by_loops": by_loops,
            "best_step": best["step"],
            "parameters": sum(p.numel() for p in model.parameters()),
            "torch": str(torch.__version__),
            "config": config,
            "in_use": list(in_use(config)),
            "format_version": FORMAT_VERSION,
        }
        files.write_atomically(self.folder / "result.json", json.dumps(result, indent=1).encode())
        if self.tracker:
            self.tracker.summary["result_bpb"] = result["val_bpb"]
        self._announce(result)

    def _announce(self, result: dict[str, Any]) -> None:
        cfg, data = self.cfg, self.training.data
        if DEADLINE not in os.environ:  # reproduce.py keeps the output, and a sample may quote the training text
            run = checkpoint.Run(cfg, self.training.ema, self.order, data.tokenizer, self.constants["opening"])
            sample = run.generate(seed=0, max_new_tokens=SAMPLE_TOKENS).strip()
            say(f"\na sample from the model:\n\n{cli.CONTROL.sub('', sample)}\n")

        how = f"static, {sliding(cfg, result['stride'], result['context'])}, {self.validation.name(self.order)}"
        say(f"RESULT  {cfg.dataset} val: {result['val_bpb']:.4f} bpb (bits per byte, lower is better; {how})")
        if "val_net_bpb" in result:
            say(f"  the net alone, without its n-gram: {result['val_net_bpb']:.4f}")
        if post := result.get("as_post"):
            net = f" (the net alone: {post['val_net_bpb']:.4f})" if "val_net_bpb" in post else ""
            say(f"  to compare with the post, at its context and stride of 1,024: {post['val_bpb']:.4f}{net}")
        if parent := result["parent"]:
            idle = "; no step improved on it, so best.pt holds its weights" if result["best_step"] == 0 else ""
            say(f"  before fine-tuning, {result['fine_tuned_from']} scored {parent['val_bpb']:.4f} there{idle}")
        with contextlib.suppress(ModuleNotFoundError):  # a run does without these if extras/ is gone
            from extras.analysis import figures, records

            figures.draw_curves(self.folder.path)
            if baseline := records.recorded_baseline(result | {"fingerprint": data.fingerprint}):
                say(f"  {baseline}")
        say(f"took {result['seconds']:.0f} s, {result['eval_seconds']:.0f} s of it evaluating; saved in {cfg.out_dir}")
        say(f"next:\n  {cli.command('sample', cfg.out_dir)}\n  {cli.command('evaluate', cfg.out_dir)}")
