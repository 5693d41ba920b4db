"""The recipe's training, as a subclass of the core's: its model, its epochs and its second pass."""

import importlib
import sys

import numpy as np
from torch import Tensor

import programs
import train
from extras import launch, options
from extras.recipe import steps
from extras.recipe.run import RecipeRun
from model import GPT
from programs import Order

SECOND_ORDERS = 3  # a random stream, after those of train.py


class Training(train.Training):
    launch_class = launch.Launch
    cfg: options.Config

    def build_model(self) -> GPT:
        return RecipeRun.build_model(self.cfg, self.data.tokenizer)

    def windows(self, step: int) -> np.ndarray:
        cfg = self.cfg
        if not cfg.in_epochs:
            return super().windows(step)
        numbers = range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
        return steps.epoch_windows(self.tokens, cfg.block_size + 1, numbers, cfg.seed)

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


def current(base: type[train.Training]) -> type[Training]:
    """Training, as a subclass of the one in train.py now, in case a notebook has reloaded that or run it again."""
    if Training.__base__ is not base:
        importlib.reload(sys.modules[__name__])
    return Training
