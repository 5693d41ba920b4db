"""Every config option of a training run. The defaults are the post's baseline.

Later values win: these defaults, then the scale (config/cpu.py), then config files, then flags.
A new option is one line in Config. The model then sees it as config.NAME, and all other code as cfg.NAME.
"""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from support import dataset
from support.cli import HERE, InputError
from support.configurator import apply_file, key
from support.hardware import pick_device

MAX_DEPTH = 10_000  # blocks in an order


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
    min_depth: int = key(4, "shuffle, sorted: the shortest order", 1, MAX_DEPTH)
    max_depth: int = key(32, "shuffle, sorted: the longest order", 1, MAX_DEPTH)
    min_loops: int = key(1, "loop, loop_in_place: the fewest repeats", 1, MAX_DEPTH)
    max_loops: int = key(4, "loop, loop_in_place: the most repeats", 1, MAX_DEPTH)
    layerdrop: float = key(0.2, "layerdrop: each block's chance of being left out", 0, 1)
    # the neuron-switch rescaler
    spectral: bool = key(False, "put the neuron-switch rescaler before each MLP", shapes_model=True)
    spectral_directions: int = key(10, "directions that each block remaps (at most n_embd)", 1, shapes_model=True)
    spectral_bins: int = key(64, "straight pieces in each map", 1, 10_000, shapes_model=True)
    spectral_smoothing: float = key(2.0, "the Gaussian kernel's width, in bins; 0 is none", 0)
    spectral_max_slope: float = key(4.0, "slopes stay between this and its inverse", 1)
    spectral_interval: int = key(10, "steps between updates of the maps", 1)
    spectral_rate: float = key(0.01, "how far a map moves toward its target, per step", 0, 1)
    spectral_start: int = key(100, "the maps stay the identity until this step", 0)
    # the optimizer
    batch_size: int = key(32, "windows per step, over all micro-batches and ranks", 1, 1_000_000)
    micro_batch_size: int = key(0, "windows per forward pass; 0 takes what fits in memory", 0)
    max_iters: int = key(5000, "optimizer steps", 1)
    warmup_iters: int = key(500, "steps of linear warm-up, before a cosine decay to 5% of the peak", 0)
    learning_rate: float = key(3e-3, "AdamW's peak learning rate, for the embeddings and the norms' gains", 0)
    beta1: float = key(0.9, "AdamW's decay rate for its average of the gradients", 0, 1)
    beta2: float = key(0.95, "AdamW's decay rate for its average of the squared gradients", 0, 1)
    muon_lr: float = key(0.02, "Muon's peak learning rate, for the blocks' matrices", 0)
    weight_decay: float = key(0.25, "decoupled weight decay, on everything but the gains", 0)
    grad_clip: float = key(1.0, "clip the gradient to this norm; 0 is no limit", 0)
    ema_decay: float = key(0.999, "decay of the moving average of the weights, which is what gets evaluated", 0, 1)
    # evaluation, logging and hardware
    eval_interval: int = key(250, "steps between evaluations on val; each also saves a checkpoint", 1)
    eval_tokens: int = key(131_072, "tokens of val that choose the checkpoint and order; the result uses all", 2)
    eval_order: str = key("", "evaluate only this order, such as 0,1,1,5; by default the best of several on val")
    log_interval: int = key(10, "steps between rows of log.csv", 1)
    wandb_log: bool = key(False, "also send the log to Weights & Biases; needs pip install wandb")
    wandb_project: str = key("layershuffle", "the project's name there")
    wandb_run_name: str = key("", "the run's name there; by default that of its folder")
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: str = key("auto", "auto, float32, bfloat16 or float16")
    compile: bool = key(True, "compile the blocks and the loss")
    # beyond the post: what the tuned recipe adds, in extras/recipe/
    pointer: int = key(0, "the width of a head that copies from the context; 0 is none", 0, shapes_model=True)
    pointer_match: int = key(0, "the pointer favours exact matches of up to this many tokens", 0, shapes_model=True)
    window: int = key(0, "tokens that attention sees (the pointer sees all); 0 is no limit", 0, shapes_model=True)
    mix_previous: bool = key(False, "attention and MLP also see some of the position before", shapes_model=True)
    spelling: bool = key(False, "tokens that are spelled alike share parts of their embeddings", shapes_model=True)
    bigrams: int = key(0, "rows of a hashed table of embeddings for pairs of tokens; 0 is none", 0, shapes_model=True)
    ngram: float = key(0.0, "the share of a 4-gram of the training text in each prediction", 0, 1, shapes_model=True)
    consistency: float = key(0.0, "the weight in the loss of two passes' disagreement; 0 takes one pass", 0)
    in_epochs: bool = key(False, "use all of the text before any of it again; otherwise windows are random")
    eval_context: int = key(0, "tokens of context in the final evaluation; above block_size it needs a pointer", 0)
    minutes: float = key(0.0, "time the machine, and set the steps so that the command takes this long", 0)
    max_epochs: float = key(0.0, "with minutes: finish early rather than exceed this many epochs; 0 is no limit", 0)
    speed: float = key(0.0, "with minutes: the GFLOP/s that a config file sizes its model by; 0 measures it", 0)

    def attention_dropout(self) -> float:
        return self.dropout if self.attn_dropout < 0 else self.attn_dropout

    def passes(self) -> int:
        return 2 if self.consistency else 1

    def has_recipe_model(self) -> bool:
        return any([self.pointer, self.window, self.mix_previous, self.spelling, self.bigrams, self.ngram])

    def check(self) -> None:
        """Refuse options that contradict each other. Each option's own range was checked as it was read."""
        if self.n_embd % self.n_head:
            raise InputError(f"n_embd={self.n_embd} is not divisible by n_head={self.n_head}; change one of them")
        if (head := self.n_embd // self.n_head) % 2:
            raise InputError(f"the head size n_embd / n_head = {head} is odd; rotary positions need an even one")
        if self.spectral and self.mix_previous:
            raise InputError("spectral needs an MLP that sees one position, so not mix_previous; turn one of them off")
        if self.eval_context > self.block_size and not self.pointer:
            raise InputError(f"only a pointer sees beyond block_size={self.block_size}; lower eval_context, or add one")
        for low, high in ("min_depth", "max_depth"), ("min_loops", "max_loops"):
            if getattr(self, low) > getattr(self, high):
                raise InputError(f"{low}={getattr(self, low)} is above {high}={getattr(self, high)}; lower it")


# The options that fix the model in a checkpoint, which a fine-tuning run inherits.
SHAPE_KEYS = [f.name for f in fields(Config) if f.metadata.get("shape")]

# The options that say where and how a run is carried out, and leave the experiment the same.
PLACE_KEYS = "out_dir init_from overwrite".split()
HOW_KEYS = "device dtype compile micro_batch_size log_interval wandb_log wandb_project wandb_run_name".split()
TIMED_KEYS = "max_iters warmup_iters eval_interval".split()  # --minutes sets those that are not given as flags
# Resuming cannot change these: the best score so far would no longer compare with the next.
SCORE_KEYS = "dataset scale block_size program max_depth max_loops eval_order eval_tokens minutes max_epochs".split()
# Config files compute other values from these, so they see the final ones from the start.
_SETTLED_KEYS = "scale dataset minutes speed init_from".split()


def in_use(values: dict[str, Any]) -> dict[str, Any]:
    """The options that are not at their defaults."""
    return {name: value for name, value in values.items() if value != getattr(Config, name, None)}


def _sizes(name: str | None) -> dict[str, int]:
    """What dataset_sizes() gives a config file. Until the dataset is known and prepared, these are stand-ins."""
    stand_ins = {"train_tokens": 1_000_000, "val_tokens": 50_000, "vocab_size": 2048}
    meta = dataset.Dataset(name).meta if name and dataset.exists(name) else stand_ins
    return {size: meta[size] for size in stand_ins}


def _read(files: list[Path], flags: dict[str, Any], inherited: dict[str, Any], scale: str, text: str | None) -> Config:
    """One reading of the files, under this scale and with the sizes of this dataset."""
    values = asdict(Config(scale=scale))
    values |= {name: flags[name] for name in _SETTLED_KEYS if name in flags and name != "scale"}
    if scale == "cpu":
        values = apply_file(Config, HERE / "config/cpu.py", values)
    values |= inherited
    for path in files:
        values = apply_file(Config, path, values, dataset_sizes=lambda: _sizes(text))
    return Config(**values | flags)


def settled(cfg: Config) -> dict[str, Any]:
    """Flags with which resolve() reads each file only once, since it has nothing left to find out first."""
    return {name: getattr(cfg, name) for name in _SETTLED_KEYS}


def resolve(files: list[Path], flags: dict[str, Any], inherited: dict[str, Any] | None = None) -> Config:
    """The config that these files and flags ask for, with the scale decided. This writes nothing."""
    if flags.get("scale") not in ("full", "cpu") or not flags.keys() >= set(_SETTLED_KEYS):
        # The scale's values apply first, yet a later file or flag may name the scale, or the device and
        # dataset that it depends on. So the files are tried under each scale, and then read for good.
        tried = {scale: _read(files, flags, inherited or {}, scale, None) for scale in ("full", "cpu")}
        scale = tried["full"].scale
        if scale == "auto" or scale != tried["cpu"].scale:  # nothing names it
            scale = "full" if pick_device(tried["full"].device).type == "cuda" else "cpu"
        if scale not in tried:
            raise InputError(f"scale must be auto, full or cpu, not {scale!r}")
        flags = flags | settled(tried[scale]) | {"scale": scale}
    cfg = _read(files, flags, inherited or {}, flags["scale"], flags["dataset"])
    if "max_iters" in flags:  # the files may have sized the model by the minutes, but the steps are given
        cfg.minutes = 0.0
    return cfg
