"""Every config option of a training run, and reading them from config files and flags.

The defaults are the post's baseline. Later values win: the defaults, the scale (config/cpu.py), config files, flags.
A new option is one line in Config. The model then sees it as config.NAME, and all other code as cfg.NAME.
"""

import contextlib
import difflib
import importlib.util
import math
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import dataset
import hardware
import prepare
import system
from system import HERE, InputError

T = TypeVar("T")
C = TypeVar("C", bound="Config")
Values = dict[str, Any]  # of options, by name
Assignment = tuple[str, Any, Path]  # an option, a value, and the config file that gave it

MAX_DEPTH = 10_000  # blocks in an order
_SHUFFLING = "--program=shuffle or --program=sorted"
_LOOPING = "--program=loop or --program=loop_in_place"
OUR_PROGRAMS = "stack loop loop_in_place shuffle sorted permute layerdrop".split()


def key(
    default: T,
    meaning: str,
    low: float = -math.inf,
    below: float = math.inf,
    shapes_model: bool = False,
    needs: str = "",
) -> T:
    """An option, with its line for --help and, for a number, the range low <= value < below.

    An option that shapes the model cannot change once a run has weights. One that `needs` a flag does nothing alone.
    """
    return field(default=default, metadata=dict(locals()))


@dataclass
class Config:
    # the run
    dataset: str = key("shakespeare", "a folder under data/; shakespeare and pydoc prepare themselves")
    train_tokens: int = key(0, "train on this many tokens, taken from across the text; 0 is all", 0)
    out_dir: str = key("", "the run's folder; by default a new one under runs/")
    init_from: str = key("scratch", "scratch, resume (the run in out_dir), or a checkpoint to fine-tune")
    overwrite: bool = key(False, "replace a run that is already in out_dir")
    scale: str = key("auto", "full (the post's size), cpu (a scale model), or auto: full only on CUDA")
    seed: int = key(1, "seeds the weights, batches, programs and dropout", 0, 2**63)
    # the model
    n_layer: int = key(8, "number of blocks", 1, MAX_DEPTH, shapes_model=True)
    n_head: int = key(5, "attention heads", 1, shapes_model=True)
    n_embd: int = key(320, "width", 2, shapes_model=True)
    block_size: int = key(1024, "context, in tokens", 1)
    mlp_ratio: int = key(4, "the MLP's width, in multiples of n_embd", 1, shapes_model=True)
    shared_mlp: bool = key(False, "all blocks use one MLP", shapes_model=True)
    dropout: float = key(0.3, "dropout on the embeddings and both residual branches", 0, 1)
    attn_dropout: float = key(-1.0, "dropout on the attention weights; negative follows dropout", -1, 1)
    # the order of the blocks
    program: str = key("stack", "the sampler that picks each step's order: see programs.py")
    min_depth: int = key(4, "the shortest order", 1, MAX_DEPTH, needs=_SHUFFLING)
    max_depth: int = key(32, "the longest order", 1, MAX_DEPTH, needs=_SHUFFLING)
    min_loops: int = key(1, "the fewest repeats", 1, MAX_DEPTH, needs=_LOOPING)
    max_loops: int = key(4, "the most repeats", 1, MAX_DEPTH, needs=_LOOPING)
    layerdrop: float = key(0.2, "each block's chance of being left out", 0, 1, needs="--program=layerdrop")
    # the neuron-switch rescaler
    spectral: bool = key(False, "put the neuron-switch rescaler before each MLP", shapes_model=True)
    spectral_directions: int = key(10, "directions that each block remaps", 1, shapes_model=True, needs="--spectral")
    spectral_bins: int = key(64, "straight pieces in each map", 1, 10_000, shapes_model=True, needs="--spectral")
    spectral_smoothing: float = key(2.0, "the Gaussian kernel's width, in bins; 0 is none", 0, needs="--spectral")
    spectral_max_slope: float = key(4.0, "slopes stay between this and its inverse", 1, needs="--spectral")
    spectral_interval: int = key(10, "steps between updates of the maps", 1, needs="--spectral")
    spectral_rate: float = key(0.01, "how far a map moves toward its target, per step", 0, 1, needs="--spectral")
    spectral_start: int = key(100, "the maps stay the identity until this step", 0, needs="--spectral")
    # the optimizer
    batch_size: int = key(32, "windows per step, over all micro-batches and ranks", 1, 1_000_000)
    micro_batch_size: int = key(0, "windows per forward pass; 0 takes what fits in memory", 0)
    max_iters: int = key(5000, "optimizer steps", 1)
    warmup_iters: int = key(500, "steps of linear warm-up, before a cosine decay to 5% of the peak", 0)
    learning_rate: float = key(3e-3, "AdamW's peak learning rate, for the embeddings and the norms' gains", 0)
    beta1: float = key(0.9, "AdamW's decay rate for its average of the gradients", 0, 1)
    beta2: float = key(0.95, "AdamW's decay rate for its average of the squared gradients", 0, 1)
    muon_lr: float = key(0.02, "Muon's peak learning rate, for every matrix but the embeddings", 0)
    weight_decay: float = key(0.25, "decoupled weight decay, on everything but the gains", 0)
    grad_clip: float = key(1.0, "clip the gradient to this norm; 0 is no limit", 0)
    ema_decay: float = key(0.999, "decay of the moving average of the weights, which is what gets evaluated", 0, 1)
    # evaluation, logging and hardware
    eval_interval: int = key(250, "steps between evaluations on val; each also saves a checkpoint", 1)
    eval_early: bool = key(True, "on your own text, evaluate more often at first; --eval_interval turns this off")
    eval_tokens: int = key(131_072, "tokens of val that choose the checkpoint and order; the result uses all", 2)
    eval_order: str = key("", "evaluate only this order, such as 0,1,1,5; by default the best of several on val")
    log_interval: int = key(10, "steps between rows of log.csv", 1)
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: str = key("auto", "auto, float32, bfloat16 or float16")
    compile: bool = key(True, "compile the blocks and the loss")

    # These say where and how a run is carried out, and leave the experiment the same.
    PLACE = "out_dir init_from overwrite".split()
    HOW = "device dtype compile micro_batch_size log_interval".split()
    # Resuming cannot change these, nor the model's shape or the sampler's options. The best score so far would no
    # longer compare with the next, or the checkpoint would misstate the text and the orders that it trained on.
    FIXED = "dataset train_tokens scale block_size eval_order eval_tokens".split()
    # Config files compute other values from these, so they see the final ones from the start.
    SETTLED = "scale device dataset init_from".split()

    @classmethod
    def marked(cls, mark: str) -> Values:
        """The options to which key() gave this argument, with what it gave."""
        return {f.name: f.metadata[mark] for f in fields(cls) if f.metadata.get(mark)}

    @classmethod
    def of_sampler(cls) -> list[str]:
        """The option that names the sampler, and those that only a sampler reads."""
        return ["program", *(name for name, needs in cls.marked("needs").items() if "--program" in needs)]

    def in_use(self) -> list[str]:
        """The options that are not at their defaults."""
        return [f.name for f in fields(self) if getattr(self, f.name) != f.default]

    def check(self) -> None:
        """Refuse options that contradict each other. Each option's own range was checked as it was read."""
        if self.n_embd % (2 * self.n_head):
            raise InputError(
                f"n_embd={self.n_embd} must be divisible by twice n_head={self.n_head}, since rotary positions need "
                "an even head size; change one of them"
            )
        if self.min_depth > self.max_depth or self.min_loops > self.max_loops:
            raise InputError("min_depth must be at most max_depth, and min_loops at most max_loops; lower the minimum")
        if self.batch_size % (ranks := hardware.world_size()):
            raise InputError(f"batch_size={self.batch_size} does not divide among {ranks} ranks; give a multiple")
        if ranks > 1 and hardware.device_name(self.device) not in ("cuda", "cpu"):
            raise InputError(f"{ranks} ranks cannot share one GPU; use --device=cuda or --device=cpu")

    def weight_count(self, vocab_size: int) -> int:
        """Close to the number of parameters, without building the model."""
        mlps = 1 if self.shared_mlp else self.n_layer
        return self.n_embd * (vocab_size + self.n_embd * (4 * self.n_layer + 2 * self.mlp_ratio * mlps))

    def token_memory(self, vocab_size: int, depth: int, compact: bool) -> int:
        """An upper estimate of the bytes that one token keeps for the backward pass, in the blocks and in the head.

        A `compact` run is compiled for CUDA in half precision. Its estimate is 1.2 to 1.35 times an H100's peak.
        """
        channel_bytes = 32 + 4 * self.mlp_ratio if compact else 96 + 8 * self.mlp_ratio
        return depth * self.n_embd * channel_bytes + 32 * vocab_size


# ---- Flags ----

_HINTS = {  # names that people bring from nanoGPT and elsewhere, with what to use in their place
    "gradient_accumulation_steps": "multiply batch_size by it; micro_batch_size splits a batch that does not fit",
    "eval_only": "run evaluate.py",
    "eval_iters": "use eval_tokens, the amount of validation text that is evaluated during training",
    "always_save_checkpoint": "remove it; ckpt.pt is always saved, and best.pt whenever val improves",
    "min_lr": "remove it; the learning rate ends at 5% of its peak (lr_factor in train.py)",
    "decay_lr": "remove it; the learning rate always decays (lr_factor in train.py)",
    "lr_decay_iters": "use max_iters, which the learning rate decays until",
    "bias": "remove it; the model has no biases",
    "backend": "remove it; ranks use nccl on CUDA, and gloo elsewhere",
    "vocab_size": "it belongs to the dataset, so give it to prepare.py: python prepare.py --vocab_size N",
    "epochs": "use max_iters; an epoch is the training text's tokens / (batch_size * block_size) steps",
    "lr": "use learning_rate for AdamW, and muon_lr for Muon",
}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text, given as --key=value"}


class UnknownOption(InputError):
    """The core does not know this name. extras/ may."""


def parse_args(argv: list[str]) -> tuple[list[Path], Values]:
    """Split a command line into config files and flags: --key=value, --key value, or a bare --key for True."""
    files, rest = [], list(argv)
    flags: Values = {}
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            value_follows = rest and not (rest[0].startswith("--") or rest[0].endswith(".py"))
            flags[name] = text if equals else rest.pop(0) if value_follows else True
        elif found := list(filter(Path.is_file, [Path(word), HERE / word])):
            files.append(found[0])
        else:
            bundled = ", ".join(sorted(path.name for path in HERE.glob("config/*.py")))
            raise InputError(f"there is no config file {word}; flags are --key=value, and config/ holds {bundled}")
    return files, flags


def convert(schema: type[Config], given: Values, where: object) -> Values:
    """Each value in its option's type. It goes through its text, so that flags and config files agree."""
    options = {f.name: f for f in fields(schema)}
    problems = []
    for name in sorted(given.keys() - options.keys()):  # all at once, so that a file from nanoGPT is mended in one go
        guesses = [f"did you mean {close!r}?" for close in difflib.get_close_matches(name, options, cutoff=0.75)]
        guesses.append("--help lists the options, and in a config file a helper's name starts with _")
        problems.append(f"\n  {name!r}: {_HINTS.get(name, guesses[0])}")
    if problems:
        if not system.HAS_EXTRAS:
            problems.append("\n  An option beyond the post needs extras/, which is missing.")
        raise UnknownOption(f"unknown config options in {where}:" + "".join(problems))

    values = {}
    for name, value in given.items():
        option, text = options[name], str(value)
        kind: Any = float if option.type is float else type(option.default)  # `x: float = 0` takes 0.5
        if kind not in _KINDS:
            raise InputError(f"the option {name} cannot be set; give it a default that is a bool, int, float or str")
        try:
            values[name] = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
            if kind is str and not isinstance(value, str | Path):
                raise ValueError
        except (KeyError, ValueError):
            raise InputError(f"{name} in {where} must be {_KINDS[kind]}, not {value!r}") from None
        low, below = option.metadata.get("low", -math.inf), option.metadata.get("below", math.inf)
        if kind in (int, float) and not low <= values[name] < below:
            raise InputError(f"{name} in {where} must be at least {low} and below {below}, not {value}")
    return values


# ---- Config files ----

_patched: set[str] = set()  # what config files have replaced in our modules, which stays so until Python restarts


class _Scope(dict):
    """A config file's variables. It holds what the file sets, and looks up anything else in the values so far."""

    def __init__(self, so_far: Values) -> None:
        self.so_far = so_far
        self.looked_up: set[str] = set()

    def __missing__(self, name: str) -> Any:
        self.looked_up.add(name)
        return self.so_far[name]


@contextlib.contextmanager
def _lending_our_modules() -> Iterator[None]:
    """Let a config file import our modules, and note anything in them that it replaces."""
    modules = system.our_modules()
    classes: list[Any] = [
        value
        for module in modules.values()
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    before = {owner: dict(vars(owner)) for owner in [*modules.values(), *classes]}
    try:
        with system.importable(modules):  # once installed, `programs` is `layershuffle.programs`; either name will do
            yield
    finally:
        for owner, was in before.items():
            for name, value in vars(owner).items():
                # A new method counts too, since it may override an inherited one.
                if value is not was.get(name, None if callable(value) else value):
                    _patched.add(f"{owner.__name__}.{name}")


def run_file(path: Path, so_far: Values, dataset_name: str) -> _Scope:
    """Run a config file, which is Python that assigns to options. Its dataset_sizes() are those of this dataset."""

    def dataset_sizes() -> dict[str, int]:
        stand_ins = {"train_tokens": 1_000_000, "val_tokens": 50_000, "vocab_size": 2048}  # until it is prepared
        meta = dataset.Dataset(dataset_name).meta if dataset_name and dataset.exists(dataset_name) else stand_ins
        return {name: meta[name] for name in stand_ins}

    scope = _Scope(so_far | {"dataset_sizes": dataset_sizes})
    with _lending_our_modules():
        try:
            code = importlib.util.decode_source(path.read_bytes())
            # A run's folder keeps a file that defines its sampler, in this form, which stands alone.
            scope["__source__"] = f"globals().update({so_far!r})  # the values so far\n{code}"
            exec(compile(code, path, "exec"), scope)
        except Exception as error:
            lines = [
                f" at line {f.lineno}" for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
            ]
            kind = UnknownOption if isinstance(error, NameError) else InputError
            # A SyntaxError has no frame in the file, and names its own line.
            raise kind(f"config file {path} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    return scope


def _read(schema: type[Config], files: list[Path], start: Values, dataset_name: str) -> tuple[Values, list[Assignment]]:
    """What these files set, in turn, on top of the values in `start`, and each assignment that they make."""
    values: Values = {}
    assignments: list[Assignment] = []
    for path in files:
        scope = run_file(path, start | values, dataset_name)
        options = {
            name: value
            for name, value in scope.items()
            if not (name.startswith("_") or isinstance(value, ModuleType) or callable(value))
        }
        values |= convert(schema, options, path)
        # A value that a later file builds on, as `weight_decay *= 3` does, has been used.
        assignments = [entry for entry in assignments if entry[0] not in scope.looked_up]
        # A file that builds on a settled option is already looking at its own result.
        assignments += [(name, values[name], path) for name in options.keys() - (scope.looked_up & {*schema.SETTLED})]
    return values, assignments


def _scale(given: Values) -> str:
    scale = given.get("scale", "auto")
    if scale == "auto":
        return "full" if hardware.device_name(given.get("device", "auto")).startswith("cuda") else "cpu"
    if scale not in ("full", "cpu"):
        raise InputError(f"scale must be auto, full or cpu, not {scale!r}")
    return scale


def resolve(
    schema: type[C], files: list[Path], flags: Values, inherited: Values | None = None, saved: Values | None = None
) -> tuple[C, dict[str, str]]:
    """The config that files and flags ask for, and a note on each value of theirs that it does not use.

    The files override `inherited`. On resuming, the `saved` config overrides them. This writes nothing.
    """
    flags = convert(schema, flags, "the flags")
    given = (saved or {}) | flags
    # The scale's values apply first, yet a later file may name the scale, or the device or dataset that it depends on.
    # So the files are read twice: once to settle those, and once for good.
    settled: Values = {name: given[name] for name in schema.SETTLED if name in given} | {"scale": _scale(given)}
    for dataset_is_settled in False, True:
        start = vars(schema()) | settled
        dataset_name = start["dataset"] if dataset_is_settled else ""
        if start["scale"] == "cpu":
            start |= _read(schema, [HERE / "config/cpu.py"], start, dataset_name)[0]
        start |= (inherited or {}) | settled
        from_files, assignments = _read(schema, files, start, dataset_name)
        values = start | from_files | given
        if not dataset_is_settled:
            settled = {name: values[name] for name in schema.SETTLED} | {"scale": _scale(from_files | given)}
    if _patched:  # no later command would see such a change
        raise InputError(
            f"a config file has replaced {', '.join(_patched)}, but may only set options and define samplers; "
            "edit the file that defines it instead, and in a notebook restart Python"
        )
    cfg = schema(**values | settled)
    cfg.out_dir = os.path.expanduser(cfg.out_dir)  # a shell leaves the ~ in --out_dir=~/run alone

    has_new_interval = "eval_interval" in flags and cfg.eval_interval != (saved or {}).get("eval_interval")
    if has_new_interval and cfg.dataset not in prepare.RESERVED:  # those are never evaluated early
        cfg.eval_early = flags.get("eval_early", False)

    notes = _without_effect(cfg, from_files | flags)
    for name, value, path in assignments:
        if name not in flags and value != values[name]:
            cause = "a resumed run keeps its saved" if saved else "a later config file sets"
            notes[name] = (
                f"{name} = {value!r} in {path} is not used, since {cause} {values[name]!r}; "
                f"to use it, add --{name}={value}"
            )
    # A run that spends most of its steps warming up would barely reach its learning rate, if at all.
    if not saved and "warmup_iters" not in flags and cfg.warmup_iters > cfg.max_iters / 2:
        notes["warmup_iters"] = (
            f"{cfg.warmup_iters} steps of warm-up would be over half of this run, so it takes a tenth; "
            "for another length, give --warmup_iters"
        )
        cfg.warmup_iters = cfg.max_iters // 10
    return cfg, notes


def _without_effect(cfg: Config, given: Values) -> dict[str, str]:
    """A note on each given option that needs another, which is off."""
    active = {f"--{name}" for name, value in vars(cfg).items() if value} | {f"--program={cfg.program}"}
    if cfg.program not in OUR_PROGRAMS:  # a sampler of the user's own may read any option
        active |= {f"--program={name}" for name in OUR_PROGRAMS}
    return {
        name: f"{name}={given[name]} has no effect without {needs}"
        for name, needs in cfg.marked("needs").items()
        if name in given and name in cfg.in_use() and active.isdisjoint(needs.split())
    }
