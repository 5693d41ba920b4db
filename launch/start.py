"""Check a run's settings and data, and start it: from scratch, from other weights, or where it stopped."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

import checkpoint
import cli
import hardware
import prepare
import programs
import runlog
from cli import InputError
from dataset import Dataset, spread
from runlog import is_leader, say
from settings import HOW_KEYS, PLACE_KEYS, SHAPE_KEYS, Config, resolve
from trainer import Trainer

# Resuming cannot change these: the best score so far would no longer compare with the next.
SCORE_KEYS = "dataset scale block_size program max_depth max_loops eval_order eval_tokens minutes max_epochs".split()


def configure(files: list[Path], flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The settings, checked, and the checkpoint that the run starts from (empty from scratch)."""
    # A shell leaves the ~ in --key=~/path alone.
    flags = flags | {name: os.path.expanduser(flags[name]) for name in ("out_dir", "init_from") if name in flags}
    cfg = resolve(files, flags)
    saved: dict[str, Any] = {}
    fixed: list[str] = []
    if cfg.init_from == "resume":
        if not cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved, fixed = checkpoint.read(path := Path(cfg.out_dir) / "ckpt.pt"), SHAPE_KEYS + SCORE_KEYS
        programs._restore(checkpoint._sampler_file(path, saved))
        if "max_iters" in flags:  # as in resolve, given steps overrule the minutes
            flags.pop("minutes", None)
        place = {"init_from": "resume", "out_dir": cfg.out_dir, "scale": saved["config"]["scale"]}
        cfg = Config(**saved["config"] | place | {k: v for k, v in flags.items() if (k, v) != ("scale", "auto")})
        if cfg.max_iters < saved["step"]:
            raise InputError(f"the run is at step {saved['step']} already; raise max_iters={cfg.max_iters}")
    elif cfg.init_from.startswith("gpt2") and not Path(cfg.init_from).exists():
        raise InputError("GPT-2's weights do not fit this model; init_from takes scratch, resume or a run of your own")
    elif cfg.init_from != "scratch":
        saved, fixed = checkpoint.read(checkpoint.locate(cfg.init_from)), SHAPE_KEYS
        cfg = resolve(files, flags, {name: saved["config"][name] for name in [*fixed, "block_size"]})
    for name in fixed:
        if getattr(cfg, name) != (was := saved["config"][name]):
            raise InputError(f"{name} is {was!r} in the checkpoint and cannot change; give --{name}={was}")
    if cfg.init_from == "resume" and cfg.max_iters == saved["step"]:
        if idle := sorted(_changed_keys(cfg, saved).keys() - {"max_iters"}):
            raise InputError(f"no steps are left, so a new {idle[0]} would train nothing; raise --max_iters as well")

    cfg.check()
    programs.depths(cfg)  # tries the sampler
    if cfg.eval_order:
        programs.parse(cfg.eval_order, cfg.n_layer)
    hardware.pick_dtype(cfg.dtype, device := hardware.pick_device(cfg.device))
    if cfg.batch_size % (world := int(os.environ.get("WORLD_SIZE", 1))):
        raise InputError(f"batch_size={cfg.batch_size} does not divide among {world} ranks; give a multiple")
    if world > 1 and (device.type == "mps" or ":" in cfg.device):
        raise InputError(f"{world} ranks cannot share the device {device}; use --device=cuda or --device=cpu")
    if cfg.init_from != "resume":
        runlog.refuse_taken(cfg)
    return cfg, saved


def open_data(cfg: Config, saved: dict[str, Any]) -> Dataset:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        prepare.ensure(cfg.dataset)
    if dist.is_initialized():
        dist.barrier()
    resuming = cfg.init_from == "resume"
    data = checkpoint.open_dataset(cfg.dataset, saved["fingerprint"]) if resuming else Dataset(cfg.dataset)
    if saved and saved["tokenizer"] != data.tokenizer.spec:
        raise InputError(
            f"data/{cfg.dataset} has another tokenizer than the checkpoint; "
            f"run prepare.py for it again with --tokenizer_from {cfg.init_from}"
        )
    if (size := len(spread(data.tokens("train"), cfg.train_tokens))) <= cfg.block_size:
        raise InputError(
            f"the training text is too short: {size} tokens, and block_size={cfg.block_size} "
            f"needs {cfg.block_size + 1}; give more text or a smaller --block_size"
        )
    return data


def _changed_keys(cfg: Config, saved: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = [name for name in vars(cfg) if name not in PLACE_KEYS + HOW_KEYS]
    return {k: (saved["config"][k], getattr(cfg, k)) for k in keys if saved["config"][k] != getattr(cfg, k)}


def _resume(trainer: Trainer, saved: dict[str, Any], fresh: runlog.Stats) -> runlog.Stats:
    """Go on from ckpt.pt. Returns the run's totals, with a note of whatever is different from here on."""
    trainer.restore(saved)
    say(f"resuming at step {trainer.steps}, with the saved settings; flags override them, config files do not")
    stats = replace(fresh, **saved["stats"])
    kept = checkpoint._sampler_file(Path(trainer.cfg.out_dir) / "ckpt.pt", saved)
    now = runlog._code(trainer.cfg, [kept] if kept else [])
    now.pop(checkpoint._SAMPLER_FILE, None)  # a copy of a config file, whose digest stands
    then = saved["stats"].get("code", {})  # the first release kept none
    edits = {file: (was, now[file]) for file, was in then.items() if now.get(file, was) != was}
    stats.code = then | now
    if trainer.steps < trainer.cfg.max_iters:
        if not stats.hardware.endswith(fresh.hardware):
            stats.hardware += f"; from step {trainer.steps}, {fresh.hardware}"
    elif edits and (Path(trainer.cfg.out_dir) / "result.json").exists():
        raise InputError(
            f"the run is finished, and {', '.join(edits)} has changed since; raise --max_iters to train on"
        )
    changed = _changed_keys(trainer.cfg, saved) | edits
    for what, (was, value) in changed.items():
        say(f"{what} changes from {was} to {value}, and the result will say so")
        stats.changes.append({"step": trainer.steps, "what": what, "from": was, "to": value})
    return stats


def _begin(trainer: Trainer, saved: dict[str, Any], stats: runlog.Stats, files: list[Path]) -> None:
    """Start from scratch, or from the weights of a checkpoint."""
    cfg = trainer.cfg
    if saved:
        checkpoint._finished(checkpoint.locate(cfg.init_from), saved)
        checkpoint._load_weights(trainer.model, saved["model"])
        checkpoint._load_weights(trainer.ema, saved["model"])
        stats.fine_tuned_from = cfg.init_from
    if is_leader():
        runlog.refuse_taken(cfg)
        cfg.out_dir = str(runlog.new_folder(cfg, files))
        if source := programs._source(cfg):
            cli.write_atomically(Path(cfg.out_dir) / checkpoint._SAMPLER_FILE, source.encode())


def _code_in_use(cfg: Config, files: list[Path]) -> dict[str, str]:
    """The digests of the code on disk, and what a user should know where that is not all that will run."""
    code = runlog._code(cfg, files)
    for name in code.keys() & runlog._edited_since_import():
        say(f"note: {name} has changed since Python imported it, so the old code may be running; restart Python")
        code[name] += "?"
    for file in files:
        if runlog._parse(file.read_bytes()).patches:
            say(f"note: if {file} patches other code, scoring, sampling and resuming will not see it; edit that code")
    defined_in = Path(inspect.getfile(programs.SAMPLERS[cfg.program])).name
    if not any(Path(name).name == defined_in for name in code):  # but in the caller's script, or a notebook
        code["sampler"] = programs._digest_of_draws(cfg)
    return code


def _say_scale(cfg: Config) -> None:
    if cfg.scale == "full" and not cfg.minutes:
        say(
            f"scale full: the whole recipe, on {cfg.dataset}, which can take an hour or more "
            "on a small GPU; --scale=cpu is a scale model that takes minutes anywhere"
        )
    elif cfg.scale == "cpu" and (cfg.train_tokens or (cfg.block_size < Config.block_size and not cfg.pointer)):
        text = f"{cfg.train_tokens:,} tokens" if cfg.train_tokens else "all"
        say(
            f"scale cpu: a scale model (width {cfg.n_embd}, context {cfg.block_size}, {text} of {cfg.dataset}), "
            "so not comparable with the post's 1.58 bpb (width 320, context 1,024, 1.8M tokens: --scale=full)"
        )
