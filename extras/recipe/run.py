"""A run of the recipe: the core's Run, with the recipe's model, its n-gram and its long context."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
import evaluate
import model as core
from checkpoint import Run, Stored
from dataset import Tokenizer
from evaluate import Bits, Predictions, Span
from extras import options
from extras.recipe import additions, gpt, ngram, reuse
from programs import Order
from sample import Predictor
from settings import Config
from system import say, warn


class RecipeRun(Run):
    schema = options.Config
    cfg: options.Config
    model: gpt.RecipeGPT

    @staticmethod
    def build_model(cfg: Config, tokenizer: Tokenizer) -> core.GPT:
        if gpt.GPT is not core.GPT:  # model.py has been reloaded, so what builds on it must be too
            importlib.reload(additions)
            importlib.reload(gpt)
        return gpt.RecipeGPT(checkpoint.model_config(cfg, tokenizer), tokenizer.by_id)

    def count_ngram(self, texts: list[Stored], roots: list[Path], name: Path) -> None:
        if self.cfg.ngram:
            counted = ngram.count(self.model.config, texts, roots, name)
            self.model.ngram = counted and counted.to(self.device)

    def load(self, state: Stored, path: Path) -> None:
        self.count_ngram(state["texts"], checkpoint.data_roots(path, state), path)
        super().load(state, path)

    def fixed_losses(self, order: Order) -> np.ndarray:
        """Of the net alone, since a checkpoint may be used without its n-gram."""
        return evaluate.fixed_losses(self.model.giving("net"), order)

    def check_gap(self, state: Stored) -> float:
        if state["format_version"] > 1:
            return super().check_gap(state)
        return np.abs(super().fixed_losses(state["check_order"]) - state["check"]).max()  # with the n-gram

    def stride(self, context: int | None = None) -> int:
        return super().stride(context or self.cfg.eval_context)

    def context(self, order: Order) -> int:
        if self.cfg.eval_context > self.cfg.block_size and not reuse.holds(self.model, order):
            warn(f"note: this edited model cannot reuse its states, so it sees {self.cfg.block_size} tokens")
            return self.cfg.block_size
        return self.cfg.eval_context or self.cfg.block_size

    def bits(self, tokens: np.ndarray, order: Order, stride: int, context: int) -> Bits:
        """With an n-gram, one pass also gives the bits of the net alone."""
        reuse.check_window(self.model, order, stride, context)
        net_bits = np.zeros(len(tokens), np.float32)

        def predict(model: gpt.RecipeGPT, tokens: np.ndarray, order: Order, spans: list[Span]) -> Predictions:
            done = 1
            for logits, targets in reuse.predictions(model.giving("both"), tokens, order, spans, context):
                if model.ngram:
                    logits, net_logits = logits.unbind(1)
                    net_bits[done : done + len(targets)] = evaluate.cost_in_bits(net_logits, targets)
                    done += len(targets)
                yield logits, targets

        bits = evaluate.token_bits(self.model, tokens, order, stride, min(context, self.cfg.block_size), predict)
        return {"bpb": bits, "net_bpb": net_bits} if self.model.ngram else {"bpb": bits}

    def show_further_scores(self, result: Stored) -> None:
        if net_bpb := result.get("net_bpb") or result.get("val_net_bpb"):
            say(f"  the net alone, without its n-gram: {net_bpb:.4f} bpb")

    def predictor(self, model: Any, order: Order, longest: int, greedy: bool) -> Predictor:
        if model.config.window or model.pointer or model.ngram:  # these look back beyond the keys and values
            return reuse.predictor(model, order, break_loops=not greedy)
        return super().predictor(model, order, longest, greedy)
