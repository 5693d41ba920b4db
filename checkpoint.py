"""A trained run, from Python.

    run = checkpoint.load_run("runs/shuffle-shakespeare-cpu")
    run.score(text), run.logits(text), run.token_bits(text), run.generate("ROMEO.", seed=1), run.explain(), run.log

Nothing here runs code from a run's folder.
"""

import importlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import model as gpt  # not `from model import GPT`, which would keep the old class after importlib.reload(model)
import prepare
import programs
from programs import Order
from settings import Config
from support import dataset, generation, log, scoring, stored
from support.cli import InputError
from support.tokenizer import Tokenizer

AnyOrder = Sequence[int] | str | None  # [0, 1, 1], "0,1,1", or the run's own


def build_model(cfg: Config, tokenizer: Tokenizer) -> gpt.GPT:
    config = gpt.GPTConfig()  # it gets every option, so that a new one need not be declared twice
    vars(config).update(asdict(cfg), vocab_size=tokenizer.vocab_size, attn_dropout=cfg.attention_dropout())
    if not cfg.has_recipe_model():
        return gpt.GPT(config)
    from extras.recipe import gpt as recipe

    if recipe.GPT is not gpt.GPT:  # model.py has been reloaded, so its subclass must be too
        importlib.reload(recipe)
    return recipe.RecipeGPT(config, tokenizer.by_id)


@dataclass
class Run:
    cfg: Config
    model: gpt.GPT
    order: Order  # that it is evaluated in
    tokenizer: Tokenizer
    opening: int  # the token before an empty prompt
    path: Path = Path()  # of the checkpoint
    fingerprint: str = ""  # of its dataset
    roots: list[Path] = field(default_factory=list)  # where its data/ may be
    texts: list[dict[str, Any]] = field(default_factory=list)  # that it trained on
    draws: list[Order] = field(default_factory=list)  # orders from its sampler
    own_sampler: bool = False  # its sampler was not one of programs.py
    finished: bool = True
    faithful: bool = True  # today's code gives the losses that it gave when it was saved

    def __repr__(self) -> str:
        size = sum(p.numel() for p in self.model.parameters())
        return f"<Run {self.path}: {self.cfg.program} on {self.cfg.dataset}, {size:,} parameters>"

    def score(self, text: str, order: AnyOrder = None) -> float:
        """Bits per byte: static, at the run's stride and context. The first token is only context, and not counted."""
        tokens = self.to_evaluate(text)
        return scoring.bpb(self._bits(tokens, order), tokens[1:], self.tokenizer)

    def token_bits(self, text: str, order: AnyOrder = None) -> list[tuple[str, float]]:
        """Each token's text and its bits, which are 0 for the first. Tokens that share a character are joined."""
        from extras.analysis import views

        tokens = self.to_evaluate(text)
        return views.by_token(tokens, self._bits(tokens, order), self.tokenizer)

    def encode(self, text: str) -> Tensor:
        """The text's tokens (T,), ready for run.model."""
        return torch.from_numpy(self.tokenizer.encode(text).astype(np.int64)).to(self.model.wte.weight.device)

    @torch.no_grad()
    def logits(self, text: str | Tensor | np.ndarray, order: AnyOrder = None) -> Tensor:
        """The next token's logits (T, vocab_size) at each position of a text or of its tokens, up to block_size."""
        tokens = self.encode(text) if isinstance(text, str) else self.encode("").new_tensor(text.tolist())
        if not tokens.numel():
            raise InputError("the text is empty; logits need at least one token")
        return self.model(tokens, order=self.pick(order))[0].reshape(*tokens.shape, -1)

    def generate(self, prompt: str = "", order: AnyOrder = None, **options: Any) -> str:
        """The prompt and its continuation. Options: seed, max_new_tokens, temperature, top_k, top_p and stop."""
        return prompt + "".join(generation.stream(replace(self, order=self.pick(order)), prompt, **options))

    def explain(self, text: str | None = None, order: AnyOrder = None, split: str = "val") -> dict[str, Any]:
        """What evaluate.py --explain finds, on a text or a split. docs/formats.md lists the fields."""
        from extras.analysis import probes

        return probes.probe(replace(self, order=self.pick(order)), text, split)

    @property
    def log(self) -> list[dict[str, float]]:
        """The rows of log.csv."""
        return log.read(self.path.parent)

    def pick(self, order: AnyOrder) -> Order:
        if isinstance(order, str):
            return programs.parse(order, self.cfg.n_layer)
        return self.order if order is None else programs.checked([int(i) for i in order], self.cfg.n_layer)

    def ensemble(self, count: int, seed: int = 0) -> list[Order]:
        """Orders from the run's sampler. The seed picks where to begin among those in the checkpoint."""
        if not self.draws:
            raise InputError(
                f"{self.path} holds no orders from its sampler, and a run's code is not run to get them; "
                "name orders yourself, with --order A --order B"
            )
        first = programs.ENSEMBLE_DEPTHS * np.random.default_rng(seed).integers(len(self.draws)) if seed else 0
        return [self.draws[(first + i) % len(self.draws)] for i in range(count)]

    def dataset(self) -> dataset.Dataset:
        return prepare.reopen(self.cfg.dataset, self.fingerprint, self.roots)

    def tokens(self, split: str) -> np.ndarray:
        """A split's tokens. Of train, only those that the run trained on."""
        return dataset.spread(self.dataset().tokens(split), self.cfg.train_tokens if split == "train" else 0)

    def to_evaluate(self, text: str, name: str = "the text") -> np.ndarray:
        if len(tokens := self.tokenizer.encode(text)) < 2:
            raise InputError(f"{name} has under two tokens, and the first is never predicted; give a longer one")
        return tokens

    def _bits(self, tokens: np.ndarray, order: AnyOrder) -> np.ndarray:
        picked = self.pick(order)
        context = scoring.report_context(self.cfg, self.model, picked)
        return scoring.token_bits(self.model, tokens, picked, scoring.report_stride(self.cfg), context)


def load_run(run: str | Path | None = None, device: torch.device | str = "cpu") -> Run:
    """From a run's folder or a checkpoint; by default, the newest run."""
    state = stored.read(path := stored.locate(run or stored.newest()))
    cfg, tokenizer = Config(**state["config"]), Tokenizer(state["tokenizer"])
    model = build_model(cfg, tokenizer).to(device).eval()
    model.order = state["order"]
    return Run(
        cfg,
        model,
        tokenizer=tokenizer,
        path=path,
        roots=stored.data_roots(path, state),
        finished=stored.is_finished(path, state),
        faithful=stored.load_for_evaluation(model, state, path),
        **{name: state[name] for name in ("order", "opening", "fingerprint", "texts", "draws", "own_sampler")},
    )
