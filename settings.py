"""Every key of a training run. The defaults are the post's baseline.

Later wins: these defaults, the scale (config/cpu.py), config files, flags.
A new key is one line in Config. The model then sees it as config.NAME, and all other code as cfg.NAME.
"""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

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
    # what the record adds to the post's model
    pointer: int = key(0, "the width of a head that copies from the context; 0 is none", 0, shapes_model=True)
    window: int = key(0, "tokens that attention sees (the pointer sees all); 0 is no limit", 0, shapes_model=True)
    mix_previous: bool = key(False, "attention and MLP also see some of the position before", shapes_model=True)
    spelling: bool = key(False, "tokens that are spelt alike share parts of their embeddings", shapes_model=True)
    bigrams: int = key(0, "rows of a hashed table of embeddings for pairs of tokens; 0 is none", 0, shapes_model=True)
    ngram: float = key(0.0, "the share of a 4-gram in scores; checkpoints then hold the text", 0, 1, shapes_model=True)
    consistency: float = key(0.0, "the weight in the loss of two passes' disagreement; 0 takes one pass", 0)
    # the order of the blocks
    program: str = key("stack", "the sampler that draws each step's order: see programs.py")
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
    in_epochs: bool = key(False, "use all of the text before any of it again; otherwise windows are random")
    micro_batch_size: int = key(0, "windows per forward pass; 0 takes what fits in memory", 0)
    max_iters: int = key(5000, "optimizer steps", 1)
    warmup_iters: int = key(500, "steps of linear warm-up, before a cosine to 5% of the peak", 0)
    learning_rate: float = key(3e-3, "AdamW's peak rate, for the embeddings and gains", 0)
    muon_lr: float = key(0.02, "Muon's peak rate, for the blocks' matrices", 0)
    weight_decay: float = key(0.25, "decoupled decay on everything but the gains", 0)
    grad_clip: float = key(1.0, "the gradient's greatest norm; 0 is no limit", 0)
    ema_decay: float = key(0.999, "decay of the weight average, which is what gets scored", 0, 1)
    # logging and hardware
    eval_interval: int = key(250, "steps between scoring val and saving", 1)
    eval_tokens: int = key(131_072, "a longer val is sampled down to this, until the final score", 2)
    log_interval: int = key(10, "steps between rows of log.csv", 1)
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: str = key("auto", "auto, float32, bfloat16 or float16")
    compile: bool = key(True, "compile the blocks and the loss")
    # the order that is scored, and a budget of time
    eval_order: str = key("", "score only this order, such as 0,1,1,5; by default the best of several on val")
    minutes: float = key(0.0, "time the machine, and set the steps so that the command takes this long", 0)
    max_epochs: float = key(0.0, "with minutes: take less time rather than more epochs than this; 0 is no limit", 0)
    speed: float = key(0.0, "with minutes: the eager GFLOP/s that a config file sizes its model by; 0 times it", 0)
    eval_context: int = key(0, "tokens that the reported score may see; more than block_size needs a pointer", 0)

    def attention_dropout(self) -> float:
        return self.dropout if self.attn_dropout < 0 else self.attn_dropout

    def passes(self) -> int:
        return 2 if self.consistency else 1

    def check(self) -> None:
        """Refuse keys that contradict each other. Each key's own range was checked as it was read."""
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


# The keys that fix the model in a checkpoint, which a fine-tuning run inherits.
SHAPE_KEYS = [f.name for f in fields(Config) if f.metadata.get("shape")]

# The keys that say where and how a run is carried out, and leave the experiment the same.
PLACE_KEYS = "out_dir init_from overwrite".split()
HOW_KEYS = "device dtype compile micro_batch_size log_interval".split()
TIMED_KEYS = "max_iters warmup_iters eval_interval".split()  # under minutes, the clock sets those not given as flags
# Resuming cannot change these: the best score so far would no longer compare with the next.
SCORE_KEYS = "dataset scale block_size program max_depth max_loops eval_order eval_tokens minutes max_epochs".split()


def in_use(values: dict[str, Any]) -> dict[str, Any]:
    """The keys that are not at their defaults."""
    return {name: value for name, value in values.items() if value != getattr(Config, name, None)}


def left_to_the_clock(cfg: Config, files: list[Path], flags: dict[str, Any]) -> list[str]:
    """The keys that depend on the machine: the steps, and whatever the files make of its speed."""
    if not cfg.minutes:
        return []
    slow, fast = (asdict(resolve(files, flags | {"speed": cfg.speed or speed})) for speed in (1e-9, 1e9))
    sized = [name for name in slow if slow[name] != fast[name]]
    return [name for name in TIMED_KEYS if name not in flags] + ([] if sized == ["speed"] else sized)


def experiment(values: dict[str, Any], by_clock: list[str]) -> dict[str, Any]:
    """What makes two runs the same. Defaults are left out, so that adding a key does not change it."""
    values = in_use(values) | dict.fromkeys(by_clock, "by the clock")
    return {name: value for name, value in values.items() if name not in PLACE_KEYS + HOW_KEYS}


def resolve(files: list[Path], flags: dict[str, Any], inherited: dict[str, Any] | None = None) -> Config:
    """The settings that these files and flags ask for, with the scale decided."""

    def read(scale: str, dataset: str) -> Config:
        visible = {name: flags[name] for name in ("minutes", "speed", "init_from") if name in flags}  # to the files
        values = asdict(Config(scale=scale, dataset=dataset, **visible))
        if scale == "cpu":
            values = apply_file(Config, HERE / "config/cpu.py", values)
        values |= inherited or {}
        for path in files:
            values = apply_file(Config, path, values)
        return Config(**values | flags)

    # The scale's values apply first, yet a later file or flag may name the scale, or the device and
    # dataset that it depends on. So the files are tried under each scale, and then read for good.
    dataset = flags.get("dataset", Config.dataset)
    tried_as_full = read("full", dataset)
    tried_as_cpu = read("cpu", dataset)
    scale_was_named = tried_as_full.scale == tried_as_cpu.scale != "auto"
    if scale_was_named:
        scale = tried_as_full.scale
    else:
        scale = "full" if pick_device(tried_as_full.device).type == "cuda" else "cpu"
    if scale not in ("full", "cpu"):
        raise InputError(f"scale must be auto, full or cpu, not {scale!r}")
    cfg = read(scale, tried_as_cpu.dataset)
    cfg.scale = scale
    if "max_iters" in flags:  # the files may have sized the model by the minutes, but the steps are given
        cfg.minutes = 0.0
    return cfg
