"""A trained run, from Python, and the checkpoints that it is loaded from.

    run = checkpoint.load_run("runs/shuffle-shakespeare-cpu")
    run.score(text), run.logits(text), run.token_bits(text), run.generate("ROMEO.", seed=1), run.explain(), run.log

A checkpoint holds only tensors and plain values, and never training text. Nothing here runs code from a run's folder.
"""

import contextlib
import copy
import csv
import functools
import hashlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dataset
import evaluate
import model as gpt  # not `from model import GPT`, which would keep the old class after importlib.reload(model)
import prepare
import programs
import sample
import system
from dataset import Dataset, Tokenizer
from programs import Order
from settings import Config, Values
from system import InputError, warn

FORMAT_VERSION = 3
TRAINED = ".trained"  # in a data folder: the tokens that runs have trained on
_ROUNDING_NATS = 1e-2  # by which devices may differ on one token

Stored = dict[str, Any]  # a checkpoint or a result, with the fields that docs/formats.md lists
AnyOrder = Sequence[int] | str | None  # [0, 1, 1], "0,1,1", or the run's own


@dataclass
class Facts:
    """The fields of a checkpoint that the steps of training do not change."""

    tokenizer: Stored
    fingerprint: str  # of the dataset
    texts: list[Stored]  # that it, and any model that it was fine-tuned from, trained on
    opening: int  # the token before an empty prompt
    draws: list[Order]  # from the sampler
    own_sampler: bool  # a config file or a module of the user's defined it
    commit: str
    data: str = ""  # the path from the run's folder to data/


@dataclass
class Stats:
    """A run's totals and history. They carry over when it resumes, and end up in result.json."""

    block_passes: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    eval_seconds: float = 0
    best_bpb: float = math.inf
    val_bpb_by_loops: list[float] = field(default_factory=list)  # of the best checkpoint
    commit: str = ""
    code: str = ""  # its hash
    hardware: str = ""
    arguments: list[str] | None = None  # the config files and flags, which the first releases did not keep
    changes: list[Stored] = field(default_factory=list)  # that were made on resuming
    # Only extras/ sets these.
    by_clock: list[str] = field(default_factory=list)  # the options that --minutes chose
    fine_tuned_from: str = ""
    parent: Stored = field(default_factory=dict)  # that model's order, and its val_bpb on this dataset
    wandb_id: str = ""


def model_config(cfg: Config, tokenizer: Tokenizer) -> gpt.GPTConfig:
    """It gets every config option, so that a new one need not be declared twice."""
    config = gpt.GPTConfig()
    vars(config).update(vars(cfg), vocab_size=tokenizer.vocab_size)
    return config


class Run:
    """A trained model with its config, its tokenizer and its folder. The model has the averaged weights."""

    schema = Config
    finished = True
    faithful = True  # today's code gives the losses that the checkpoint had when it was saved

    def __init__(self, cfg: Config, facts: Facts, model: gpt.GPT, path: Path) -> None:
        self.cfg, self.facts, self.model, self.path = cfg, facts, model, path
        self.device, self.tokenizer = next(model.parameters()).device, Tokenizer(facts.tokenizer)

    @property
    def order(self) -> Order:
        """The order that it is evaluated in, which the model holds."""
        return self.model.order

    @order.setter
    def order(self, order: AnyOrder) -> None:
        self.model.order = self.pick(order)

    @staticmethod
    def build_model(cfg: Config, tokenizer: Tokenizer) -> gpt.GPT:
        return gpt.GPT(model_config(cfg, tokenizer))

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.cfg.program} on {self.cfg.dataset}, {self.parameter_count():,} parameters>"

    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.model.parameters())

    # ---- Evaluating ----

    def stride(self, context: int | None = None) -> int:
        """The stride of reported figures. There is one for each scale, since it moves a score more than methods do."""
        window = min(context or self.cfg.block_size, self.cfg.block_size)
        return max(1, window // (8 if self.cfg.scale == "full" else 2))

    def context(self, order: Order) -> int:
        """The context of reported figures."""
        return self.cfg.block_size

    def bits(self, tokens: np.ndarray, order: Order, stride: int, context: int) -> evaluate.Bits:
        if not stride <= context <= self.cfg.block_size:
            raise InputError(
                f"the stride must be at most the context, and that at most block_size={self.cfg.block_size}"
            )
        return {"bpb": evaluate.token_bits(self.model, tokens, order, stride, context)}

    def method(self, result: Stored) -> str:
        """How a score was measured, in words."""
        context = "" if result["context"] == self.cfg.block_size else f"context {result['context']}, "
        return f"{result['kind']}, {context}stride {result['stride']}"

    def show_further_scores(self, result: Stored) -> None:
        """For a subclass whose bits() gives more than "bpb"."""

    def text_bits(self, text: str, order: AnyOrder) -> tuple[np.ndarray, np.ndarray]:
        """A text's tokens, and the bits of each, at the stride and context of reported figures."""
        tokens, picked = self.to_evaluate(text), self.pick(order)
        return tokens, self.bits(tokens, picked, self.stride(), self.context(picked))["bpb"]

    def to_evaluate(self, text: str, name: str = "the text") -> np.ndarray:
        if len(tokens := self.tokenizer.encode(text)) < 2:
            raise InputError(f"{name} has under two tokens, and the first is never predicted; give a longer one")
        return tokens

    def score(self, text: str, order: AnyOrder = None) -> float:
        """Bits per byte. The first token is only context, and is not counted."""
        tokens, bits = self.text_bits(text, order)
        return evaluate.bpb(bits, tokens[1:], self.tokenizer)

    def token_bits(self, text: str, order: AnyOrder = None) -> list[tuple[str, float]]:
        """What evaluate.py --tokens shows: each token's text and its bits, which are 0 for the first."""
        from extras.analysis import views

        return views.by_token(*self.text_bits(text, order), self.tokenizer)

    def explain(self, text: str | None = None, order: AnyOrder = None, split: str = "val") -> Stored:
        """What evaluate.py --explain finds, on a text or a split."""
        from extras.analysis import probes

        return probes.probe(self, self.pick(order), text, split)

    # ---- Predicting and generating ----

    def encode(self, text: str) -> Tensor:
        """The text's tokens (T,), ready for run.model."""
        return self.model.as_tensor(self.tokenizer.encode(text))

    @torch.no_grad()
    def logits(self, text: str | Tensor | np.ndarray, order: AnyOrder = None) -> Tensor:
        """The next token's logits (T, vocab_size) at each position of a text or of its tokens, up to block_size."""
        tokens = self.encode(text) if isinstance(text, str) else self.model.as_tensor(text.tolist())
        if not tokens.numel():
            raise InputError("the text is empty; logits need at least one token")
        return self.model(torch.atleast_2d(tokens), order=self.pick(order))[0].reshape(*tokens.shape, -1)

    def predictor(self, model: gpt.GPT, order: Order, longest: int, greedy: bool) -> sample.Predictor:
        return sample.predictor(model, order, longest)

    @torch.no_grad()
    def stream(self, prompt: str, order: AnyOrder, **options: Any) -> Iterator[str]:
        # MPS keeps a graph for each shape, and the context grows at every step, so the CPU is faster.
        model = copy.deepcopy(self.model).cpu() if self.device.type == "mps" else self.model
        predictor = functools.partial(self.predictor, model, self.pick(order), greedy=options.get("temperature") == 0)
        yield from sample.stream(predictor, self.tokenizer, self.facts.opening, prompt, **options)

    def generate(self, prompt: str = "", order: AnyOrder = None, **options: Any) -> str:
        """The prompt and its continuation. Options: seed, max_new_tokens, temperature, top_k, top_p and stop."""
        return prompt + "".join(self.stream(prompt, order, **options))

    # ---- Its orders, its data and its log ----

    def pick(self, order: AnyOrder) -> Order:
        if isinstance(order, str):
            return programs.parse(order, self.cfg.n_layer)
        return programs.checked(list(map(int, self.order if order is None else order)), self.cfg.n_layer)

    def ensemble(self, count: int, seed: int = 0) -> list[Order]:
        """Orders from the run's sampler. The seed picks where to begin among those in the checkpoint."""
        draws = self.facts.draws
        if count > len(draws):
            raise InputError(
                f"{self.path} holds {len(draws):,} orders from its sampler, and a run's code is not run to get more; "
                "ask for at most that many, or name them yourself, with --order A --order B"
            )
        first = programs.ENSEMBLE_DEPTHS * np.random.default_rng(seed).integers(len(draws)) if seed else 0
        return [draws[(first + i) % len(draws)] for i in range(count)]

    def dataset(self) -> Dataset:
        """The run's dataset or, for Shakespeare, today's edition of it."""
        roots = data_roots(self.path, vars(self.facts))
        data = prepare.reopen(self.cfg.dataset, self.facts.fingerprint, roots, self.tokenizer)
        held_out = [text["held_out"] for text in self.facts.texts if text.get("held_out")]
        if data.fingerprint != self.facts.fingerprint and any(p != prepare.held_out_plays(data) for p in held_out):
            raise InputError(f"data/{data.name} holds out other plays than this run did; prepare it as it was then")
        return data

    def tokens(self, split: str) -> np.ndarray:
        """A split's tokens. Of train, only those that the run trained on."""
        return dataset.spread(self.dataset().tokens(split), self.cfg.train_tokens if split == "train" else 0)

    @property
    def log(self) -> list[dict[str, float]]:
        return read_log(self.path.parent)

    # ---- Loading ----

    def load(self, state: Stored, path: Path) -> None:
        """Take a checkpoint's weights and order, and say so if today's code computes something else with them."""
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip(" \t.")
            raise InputError(f"{path} does not fit this model ({cause}); {how_to_open(path, state)}") from error
        self.order = state["order"]
        if "check" in state and self.cfg.block_size == state["config"]["block_size"]:
            gap_nats = self.check_gap(state)
            self.faithful = gap_nats <= _ROUNDING_NATS
            if not self.faithful:
                warn(
                    f"warning: today's code gives {path} another loss than it had when it was saved, by up to "
                    f"{gap_nats:.3f} nats a token, so it will score differently. The model has been edited since. "
                    f"To avoid this, {how_to_open(path, state)}"
                )

    def check_gap(self, state: Stored) -> float:
        return np.abs(self.fixed_losses(state["check_order"]) - state["check"]).max()

    def fixed_losses(self, order: Order) -> np.ndarray:
        """A checkpoint keeps these as its `check`."""
        return evaluate.fixed_losses(self.model, order)


def load_run(run: str | Path | None = None, device: torch.device | str = "cpu") -> Run:
    """From a run's folder or a checkpoint; by default, the newest run."""
    state = read(path := locate(run or _newest()))
    kind = Run
    if system.HAS_EXTRAS and unknown_options(state, Config):
        from extras.recipe.run import RecipeRun as kind  # type: ignore[assignment]
    cfg = kind.schema(**saved_config(state, path, kind.schema))
    facts = Facts(**{fact.name: state[fact.name] for fact in fields(Facts)})
    loaded = kind(cfg, facts, kind.build_model(cfg, Tokenizer(facts.tokenizer)).to(device).eval(), path)
    loaded.load(state, path)
    loaded.finished = is_finished(state, path)
    return loaded


# ---- Checkpoints ----


def locate(run: str | Path) -> Path:
    """A folder stands for its best.pt, or for its ckpt.pt until there is one."""
    path = Path(run).expanduser()
    if not path.is_dir():
        return path
    return path / "best.pt" if (path / "best.pt").exists() else path / "ckpt.pt"


def _newest() -> Path:
    """The run that was saved last, here or under runs/."""
    found = [*Path().glob("*/ckpt.pt"), *Path().glob("runs/**/ckpt.pt")]
    if not found:
        raise InputError(
            "there is no run in runs/; name one, such as the repository's trained model, pretrained/shuffle_tuned.pt, "
            f"or train one: {system.command('train', 'config/shuffle.py')}"
        )
    folder = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    warn(f"using the newest run, {folder}")
    return folder


def write(path: Path, state: Stored) -> None:
    buffer = io.BytesIO()
    torch.save(state | {"format_version": FORMAT_VERSION}, buffer)
    system.write_atomically(path, buffer.getvalue())


def read(path: Path) -> Stored:
    """A checkpoint, in today's format."""
    if not path.is_file():
        nearby = " or ".join(map(str, sorted(path.parent.glob("*.pt")))) or "a .pt file"
        raise InputError(f"there is no checkpoint at {path}; give a folder that train.py wrote, or {nearby}")
    mtime_ns = path.stat().st_mtime_ns  # by which resuming can tell that another run has written it since
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = int(state["format_version"])  # which nanoGPT's checkpoints lack
    except Exception as error:
        raise InputError(f"{path} is damaged, or not a layershuffle checkpoint; use another copy") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer version; upgrade, or {how_to_open(path, state)}")
    return upgrade(state, path) | {"mtime_ns": mtime_ns}


def is_checkpoint(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return bool(read(path))
    return False


def unknown_options(state: Stored, schema: type[Config]) -> set[str]:
    """The options that a run used, and that this Config lacks."""
    return state["in_use"] - vars(schema()).keys()


def saved_config(state: Stored, path: Path, schema: type[Config]) -> Values:
    """With defaults for the options that were added since, and without any removed ones that it never used."""
    if unknown := unknown_options(state, schema):
        names = ", ".join(sorted(unknown))
        raise InputError(f"{path} has config options that this code lacks ({names}); {how_to_open(path, state)}")
    return {name: state["config"].get(name, default) for name, default in vars(schema()).items()}


def how_to_open(path: Path, state: Stored) -> str:
    code = path.with_name("source")
    if (code / "sample.py").exists():
        return f"use the code that trained it: {system.command('sample', path.parent, code=code)}"
    return f"use the code that trained it, which is source/ in its run's folder, and commit {state.get('commit')}"


def is_finished(state: Stored, path: Path) -> bool:
    """Whether the run has ended and chosen its checkpoint. If not, say so."""
    folder, finished = path.parent, state["finished"]
    if path.name in ("best.pt", "ckpt.pt") and (folder / "ckpt.pt").exists():  # it is still in its run's folder
        finished = (folder / "result.json").exists() and (folder / "best.pt").exists()
    if not finished:
        steps = f"step {state['step']} of {state['config']['max_iters']}"
        warn(f"note: the run in {folder} is unfinished; {path.name} is from {steps}")
    return finished


def read_log(folder: Path) -> list[dict[str, float]]:
    """The rows of log.csv, without their empty cells, and without a last row that a kill has cut short."""
    path = folder / "log.csv"
    try:
        rows = csv.DictReader(path.read_text("utf-8-sig").splitlines() if path.exists() else [])
        whole = [row for row in rows if row["step"] and None not in row.values()]
        return [{name: float(cell) for name, cell in row.items() if cell} for row in whole]
    except (ValueError, TypeError, KeyError, csv.Error) as error:
        raise InputError(f"{path} is no longer as training wrote it; move or delete it") from error


def data_roots(path: Path, state: Stored) -> list[Path]:
    """Where a checkpoint's data/ may be: in the working directory, where it was during training, or further up."""
    path = path.resolve()
    return [dataset.ROOT, path.parent / state["data"], *(parent / dataset.ROOT for parent in path.parents)]


def text_entry(cfg: Config, fingerprint: str) -> Stored:
    """How a checkpoint's `texts` name the text that this config trains on."""
    return {"dataset": cfg.dataset, "fingerprint": fingerprint, "train_tokens": cfg.train_tokens, "counted": True}


def keep_text(text: Stored, root: Path) -> Stored:
    """Move a training text's `arrays` to a file under data/, named for its content. Returns what a checkpoint holds."""
    text = text.copy()
    if "arrays" in text:
        buffer = io.BytesIO()
        np.savez(buffer, **text.pop("arrays"))
        text["file"] = hashlib.sha256(buffer.getbuffer()).hexdigest()[:16] + ".npz"
        with contextlib.suppress(OSError):  # where data/ is read-only, the dataset itself will serve
            if not (path := root / TRAINED / text["file"]).exists():
                system.write_atomically(path, buffer.getvalue())
    return text


def upgrade(saved: Stored, path: Path) -> Stored:
    """A checkpoint, a result.json or a result file of any format, as it would be stored today."""
    if saved.get("format_version", 1) == FORMAT_VERSION:
        return saved
    from extras import migration

    return migration.upgrade(saved, path)
