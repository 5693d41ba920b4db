"""A trained run, from Python.

    run = checkpoint.load_run("runs/shuffle-shakespeare-cpu")
    run.score(text), run.token_bits(text), run.generate("ROMEO.", seed=1), run.explain(), run.log

Nothing here runs code from a run's folder.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import prepare
import programs
from extras.analysis import probes, views
from extras.recipe import additions
from model import GPT, GPTConfig
from programs import Order
from settings import Config
from support import dataset, generation, log, scoring, stored
from support.cli import InputError
from support.tokenizer import Tokenizer

AnyOrder = Sequence[int] | str | None  # [0, 1, 1], "0,1,1", or the run's own


def build_model(cfg: Config, tokenizer: Tokenizer) -> GPT:
    config = GPTConfig()  # it gets every key, so that a new one need not be declared twice
    vars(config).update(asdict(cfg), vocab_size=tokenizer.vocab_size, attn_dropout=cfg.attention_dropout())
    model = GPT(config)
    if isinstance(model.wte, additions.RichEmbedding):
        model.wte.spell(tokenizer.by_id)
    return model


@dataclass
class Run:
    cfg: Config
    model: GPT
    order: Order
    tokenizer: Tokenizer
    opening: int  # the token before an empty prompt
    fingerprint: str = ""  # of its dataset
    path: Path = Path()  # of the checkpoint
    finished: bool = True
    faithful: bool = True  # today's code gives the losses that it gave when it was saved
    draws: list[Order] | None = None  # from its sampler; an older checkpoint kept none
    own_sampler: bool = False

    def score(self, text: str, order: AnyOrder = None) -> float:
        """Bits per byte: static, at the run's stride and context. The first token is only context, and not counted."""
        tokens = self.encode(text)
        return float(self._bits(tokens, order).sum(dtype=np.float64) / self.tokenizer.token_bytes[tokens[1:]].sum())

    def token_bits(self, text: str, order: AnyOrder = None) -> list[tuple[str, float]]:
        """Each token's text and its bits, which are 0 for the first. Tokens that share a character are joined."""
        tokens = self.encode(text)
        return views.by_token(tokens, self._bits(tokens, order), self.tokenizer)

    def generate(self, prompt: str = "", order: AnyOrder = None, **options: Any) -> str:
        """The prompt and its continuation. Options: seed, max_new_tokens, temperature, top_k, top_p and stop."""
        return prompt + "".join(generation.stream(replace(self, order=self.pick(order)), prompt, **options))

    def explain(self, text: str | None = None, order: AnyOrder = None, split: str = "val") -> dict[str, Any]:
        """What evaluate.py --explain finds, on a text or a split. docs/formats.md lists the fields."""
        tokens = dataset.spread(self.tokens(split) if text is None else self.encode(text), probes.SAMPLE)
        unscored = 0 if text is None else int(self.tokenizer.token_bytes[tokens[0]])
        try:
            orders = [] if self.cfg.program == "stack" else self.ensemble(probes.ENSEMBLE)
        except InputError as error:
            print(f"the ensemble is left out: {error}", file=sys.stderr)
            orders = []
        return probes.probe(replace(self, order=self.pick(order)), tokens, orders, unscored)

    @property
    def log(self) -> list[dict[str, float]]:
        """The rows of log.csv."""
        return log.read(self.path.parent)

    def pick(self, order: AnyOrder) -> Order:
        if isinstance(order, str):
            return programs.parse(order, self.cfg.n_layer)
        return self.order if order is None else programs.checked([int(i) for i in order], self.cfg.n_layer)

    def ensemble(self, count: int, seed: int = 0) -> list[Order]:
        """Orders that the run's sampler drew. The seed picks where in the kept ones to begin."""
        if self.draws:
            first = seed and programs.ENSEMBLE_DEPTHS * np.random.default_rng(seed).integers(len(self.draws))
            return [self.draws[(first + i) % len(self.draws)] for i in range(count)]
        if self.own_sampler or self.cfg.program not in programs.SAMPLERS:
            raise InputError(
                f"{self.path} is too old to have kept the draws of its sampler, and a run's code is not run to get "
                "them; name orders yourself, with --order A --order B"
            )
        return programs.ensemble(self.cfg, count, seed)

    def dataset(self) -> dataset.Dataset:
        prepare.ensure(self.cfg.dataset)
        return dataset.reopen(self.cfg.dataset, self.fingerprint)

    def tokens(self, split: str) -> np.ndarray:
        """Of train, only those that it trained on."""
        return dataset.spread(self.dataset().tokens(split), self.cfg.train_tokens if split == "train" else 0)

    def encode(self, text: str, name: str = "the text") -> np.ndarray:
        if len(tokens := self.tokenizer.encode(text)) < 2:
            raise InputError(f"{name} has under two tokens, and the first is never scored; give a longer one")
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
    stored.load_weights(model, state["model"])
    return Run(
        cfg,
        model,
        state["order"],
        tokenizer,
        state["opening"] if "opening" in state else generation.likely_opening(tokenizer),
        state["fingerprint"],
        path,
        finished=stored.is_finished(path, state),
        faithful=stored.is_faithful(path, state, model),
        draws=state.get("draws"),
        own_sampler=state.get("own_sampler", False),
    )
