"""The config options beyond the post's. Giving any of them is what makes train.py turn to extras/training.py."""

from dataclasses import dataclass

import settings
from settings import key
from system import InputError


@dataclass
class Config(settings.Config):
    # the recipe, in extras/recipe/
    pointer: int = key(0, "the width of a head that copies from the context; 0 is none", 0, shapes_model=True)
    pointer_match: int = key(
        0, "the pointer favours exact matches of up to this many tokens", 0, shapes_model=True, needs="--pointer"
    )
    window: int = key(0, "tokens that attention sees (the pointer sees all); 0 is no limit", 0, shapes_model=True)
    mix_previous: bool = key(False, "attention and MLP also see some of the position before", shapes_model=True)
    spelling: bool = key(False, "tokens that are spelled alike share parts of their embeddings", shapes_model=True)
    bigrams: int = key(0, "rows of a hashed table of embeddings for pairs of tokens; 0 is none", 0, shapes_model=True)
    ngram: float = key(0.0, "the share of a 4-gram of the training text in each prediction", 0, 1, shapes_model=True)
    consistency: float = key(0.0, "the weight in the loss of two passes' disagreement; 0 takes one pass", 0)
    in_epochs: bool = key(False, "use all of the text before any of it again; otherwise windows are random")
    eval_context: int = key(0, "tokens of context in the final evaluation; above block_size it needs a pointer", 0)
    minutes: float = key(0.0, "time the machine, and set the steps so that the command takes this long", 0)
    max_epochs: float = key(
        0.0, "finish early rather than exceed this many epochs; 0 is no limit", 0, needs="--minutes"
    )
    speed: float = key(0.0, "the GFLOP/s that a config file sizes its model by; 0 measures it", 0, needs="--minutes")
    # logging
    wandb_log: bool = key(False, "also send the log to Weights & Biases; needs pip install wandb")
    wandb_project: str = key("layershuffle", "the project's name there", needs="--wandb_log")
    wandb_run_name: str = key("", "the run's name there; by default that of its folder", needs="--wandb_log")

    HOW = [*settings.Config.HOW, "wandb_log", "wandb_project", "wandb_run_name"]
    FIXED = [*settings.Config.FIXED, "eval_context", "minutes", "max_epochs"]
    SETTLED = [*settings.Config.SETTLED, "minutes", "speed"]

    def passes(self) -> int:
        return 2 if self.consistency else 1

    def check(self) -> None:
        super().check()
        if self.spectral and self.mix_previous:
            raise InputError("spectral needs an MLP that sees one position, so not mix_previous; turn one of them off")
        if self.eval_context > self.block_size and not self.pointer:
            raise InputError(f"only a pointer sees beyond block_size={self.block_size}; lower eval_context, or add one")

    def weight_count(self, vocab_size: int) -> int:
        return super().weight_count(vocab_size + self.bigrams + 2 * self.pointer)

    def token_memory(self, vocab_size: int, depth: int, compact: bool) -> int:
        votes = 24 * self.block_size if self.pointer else 0
        attention_weights = 24 * depth * self.n_head * min(self.window, self.block_size)
        return self.passes() * (super().token_memory(vocab_size, depth, compact) + votes + attention_weights)
