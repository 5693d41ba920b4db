"""The recipe's model: the post's GPT, plus a pointer, an attention window, mixing and a richer embedding.

Each method calls the one that it overrides, with any arguments that you have added, so an edit to model.py reaches it.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from extras.recipe import additions, reuse
from extras.recipe.ngram import Ngram
from model import GPT


class RecipeGPT(GPT):
    config: Any  # a GPTConfig that also has the recipe's options

    def __init__(self, config: Any, spellings: list[bytes]) -> None:
        """`spellings` holds each token's bytes."""
        super().__init__(config)
        self.pointer = additions.Pointer(config) if config.pointer else None
        if config.spelling or config.bigrams:
            self.wte: Any = additions.RichEmbedding(config, self.wte.weight, spellings)
        attend_nearby = functools.partial(additions.attend_nearby, window=config.window)
        block: Any
        for block in self.blocks:
            if config.window:
                block.attn.attend = attend_nearby
            if config.mix_previous:  # as hooks, so that Block.forward stays as it is
                block.attn_mix = additions.MixPrevious(config.n_embd)
                block.mlp_mix = additions.MixPrevious(config.n_embd)
                block.attn.register_forward_pre_hook(block.attn_mix.before)
                if config.shared_mlp:  # a hook on that would run in every block
                    block.mlp_norm.register_forward_hook(block.mlp_mix.after)
                else:
                    block.mlp.register_forward_pre_hook(block.mlp_mix.before)
        self.ngram: Ngram | None = None  # RecipeRun gives one to a model that is evaluated; training never uses it
        self.kept: reuse.Kept | None = None  # set only in a shallow copy that reuses states
        self.silenced: list[int] = []  # tokens that the pointer may not vote for; likewise set only in a copy
        self.output = "mixture"  # see giving()

    def forward(self, idx: Tensor, targets: Tensor | None = None, *args: Any, **options: Any) -> Any:
        logits, loss = super().forward(idx, targets, *args, **options)
        if self.ngram is None or self.training or self.output == "net":
            return logits, loss
        mixed = self.ngram(logits, torch.atleast_2d(idx))
        if self.output == "both":
            return torch.stack([mixed, logits], dim=2), None
        return mixed, None if targets is None else self.loss(mixed, torch.atleast_2d(targets))

    def trunk(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        plain = super().trunk
        if self.kept is None:
            return plain(x, *args, **options)
        return self.kept.extend(lambda part: plain(part, *args, **options), x)

    def predict(self, x: Tensor, idx: Tensor, *args: Any, **options: Any) -> Tensor:
        last = self.kept.new if self.kept else 0  # with kept states, only the new positions need logits; 0 takes all
        logits = super().predict(x[:, -last:], idx[:, -last:], *args, **options)
        return self.pointer.add_votes(logits, self.norm(x), idx, self.silenced) if self.pointer else logits

    def giving(self, output: str) -> "RecipeGPT":
        """This model, with the logits of the "net" alone, or "both": the mixture's and the net's, stacked on axis 2."""
        view = copy.copy(self)
        view.output = output
        return view
