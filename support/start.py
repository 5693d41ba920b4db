"""Check a run's settings and data, and start it: from scratch, from other weights, or where it stopped."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import programs
from extras.corpus import lineage, splitting
from extras.corpus.reading import some
from extras.corpus.seen import History
from settings import HOW_KEYS, PLACE_KEYS, SCORE_KEYS, SHAPE_KEYS, Config, resolve
from support import files, folder, hardware, ranks, source, stored
from support.cli import InputError, say
from support.configurator import apply_file
from support.dataset import Dataset, reopen, spread
from support.journal import Journal, Stats


def configure(configs: list[Path], flags: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The settings, checked, and the checkpoint that the run starts from (empty from scratch)."""
    # A shell leaves the ~ in --key=~/path alone.
    flags = flags | {name: os.path.expanduser(flags[name]) for name in ("out_dir", "init_from") if name in flags}
    cfg = resolve(configs, flags)
    saved: dict[str, Any] = {}
    fixed: list[str] = []
    if cfg.init_from == "resume":
        if not cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved, fixed = stored.read(path := Path(cfg.out_dir) / "ckpt.pt"), SHAPE_KEYS + SCORE_KEYS
        if saved.get("own_sampler"):
            _run_kept_sampler(path.with_name(folder.SAMPLER))
        if "max_iters" in flags:  # as in resolve, given steps overrule the minutes
            flags.pop("minutes", None)
        place = {"init_from": "resume", "out_dir": cfg.out_dir, "scale": saved["config"]["scale"]}
        cfg = Config(**saved["config"] | place | {k: v for k, v in flags.items() if (k, v) != ("scale", "auto")})
        if cfg.max_iters < saved["step"]:
            raise InputError(f"the run is at step {saved['step']} already; raise max_iters={cfg.max_iters}")
    elif cfg.init_from.startswith("gpt2") and not Path(cfg.init_from).exists():
        raise InputError("GPT-2's weights do not fit this model; init_from takes scratch, resume or a run of your own")
    elif cfg.init_from != "scratch":
        saved, fixed = stored.read(stored.locate(cfg.init_from)), SHAPE_KEYS
        cfg = resolve(configs, flags, {name: saved["config"][name] for name in [*fixed, "block_size"]})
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
    if cfg.batch_size % (world := ranks.count()):
        raise InputError(f"batch_size={cfg.batch_size} does not divide among {world} ranks; give a multiple")
    if world > 1 and (device.type == "mps" or ":" in cfg.device):
        raise InputError(f"{world} ranks cannot share the device {device}; use --device=cuda or --device=cpu")
    if cfg.init_from != "resume":
        folder.refuse_taken(cfg)
    return cfg, saved


def _run_kept_sampler(path: Path) -> None:
    if not path.exists():
        raise InputError(f"this run's sampler was kept in {path}, which is missing; copy it with the checkpoint")
    say(f"resuming runs {path} as Python, since it defines this run's sampler")
    apply_file(Config, path, {})


def open_data(cfg: Config, saved: dict[str, Any], ensure: Callable[[str], None]) -> Dataset:
    _say_scale(cfg)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        ensure(cfg.dataset)
    ranks.wait()
    resuming = cfg.init_from == "resume"
    data = reopen(cfg.dataset, saved["fingerprint"]) if resuming else Dataset(cfg.dataset)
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


@contextlib.contextmanager
def in_folder(
    training: Any, saved: dict[str, Any], stats: Stats, configs: list[Path], code: source.Source, early: bool
) -> Iterator[Journal]:
    """Hold the run's folder, with a train.Training set to its first step, and say how to go on if it stops."""
    cfg, resuming = training.cfg, training.cfg.init_from == "resume"
    stats.hardware = training.describe()
    history = _inherit(training, saved, stats) if saved and not resuming else None
    if ranks.is_leader() and not cfg.out_dir:
        cfg.out_dir = str(folder.new(cfg, configs))
    path = Path(cfg.out_dir)
    with folder.hold(path) if ranks.is_leader() else contextlib.nullcontext(folder.Held(path, None)) as held:
        if resuming:
            _resume(training, saved, stats, code, held)
        elif ranks.is_leader():
            _begin(training, stats, code, held, history)
        size, epochs = sum(p.numel() for p in training.model.parameters()), cfg.max_iters / training.steps_per_epoch()
        say(f"{path}: {size:,} parameters, program {cfg.program}, {epochs:.1f} epochs, on {training.describe()}")
        try:
            yield Journal(training, stats, held, early)
        except (KeyboardInterrupt, SystemExit, OSError):
            say(f"stopped. To go on: {folder.resume_command(held.path, ranks.count())}")
            raise


def _inherit(training: Any, saved: dict[str, Any], stats: Stats) -> History:
    """Take a checkpoint's weights, provided that it has not trained on the text that will score them."""
    parent, data = training.cfg.init_from, training.data
    stored.is_finished(path := stored.locate(parent), saved)
    stored.load_weights(training.model, saved["model"])
    stored.load_weights(training.ema, saved["model"])
    stored.is_faithful(path, saved, training.ema)
    stats.fine_tuned_from, stats.parent = parent, {"order": saved["order"]}
    history = lineage.of_run(parent)
    if data.fingerprint != saved["fingerprint"]:
        held_out = [work for split in ("val", "test") if data.meta[f"{split}_tokens"] for work in data.works(split)]
        remedy = f"run prepare.py for {data.name} again with --tokenizer_from {parent}"
        splitting.refuse_known(held_out, history.hashes, parent, remedy)
    return history


def _begin(training: Any, stats: Stats, code: source.Source, held: folder.Held, parent: History | None) -> None:
    cfg = training.cfg
    history = lineage.of_data(training.data, parent)
    stats.code = source.digests(code)
    if programs.SAMPLERS[cfg.program].__module__ != programs.__name__:  # it may be in no file, as in a notebook
        stats.code["sampler"] = programs.digest_of_draws(cfg)
    folder.refuse_taken(cfg)
    folder.clear(held.path)
    source.keep(code, held.path)
    if sampler := source.of_sampler(cfg):
        files.write_atomically(held / folder.SAMPLER, sampler.encode())
    lineage.save(history, training.data.fingerprint, held / folder.SEEN)


def _changed_keys(cfg: Config, saved: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = [name for name in vars(cfg) if name not in PLACE_KEYS + HOW_KEYS]
    return {k: (saved["config"][k], getattr(cfg, k)) for k in keys if saved["config"][k] != getattr(cfg, k)}


def _resume(training: Any, saved: dict[str, Any], stats: Stats, code: source.Source, held: folder.Held) -> None:
    """Go on from ckpt.pt, with the totals so far and a note of whatever is different from here on."""
    cfg, path, machine = training.cfg, held / "ckpt.pt", stats.hardware
    if ranks.is_leader() and stored.read(path)["stats"] != saved["stats"]:
        raise InputError(f"{cfg.out_dir} was in use by another training until just now; run this again")
    training.restore(saved)
    vars(stats).update({"by_clock": ["max_iters"] if cfg.minutes else []} | saved["stats"])
    then = stats.code
    now = {name: digest for name, digest in source.digests(code).items() if not name.startswith("config/")}
    edits = {name: (was, now[name]) for name, was in then.items() if now.get(name, was) != was}
    if not stored.is_faithful(path, saved, training.ema):
        edits["the model"] = "as saved", "today's"
    if training.steps == cfg.max_iters and edits and (held / "result.json").exists() and (held / "best.pt").exists():
        say(f"the run is finished, and {some(list(edits))} changed since; raise --max_iters to train on")
        sys.exit()

    say(f"resuming at step {training.steps}, with the saved settings; flags override them, config files do not")
    stats.code = then | now
    if stats.code != then and ranks.is_leader():
        source.keep(code, held.path)
    if training.steps < cfg.max_iters and not stats.hardware.endswith(machine):
        stats.hardware += f"; from step {training.steps}, {machine}"
    for what, (was, value) in (_changed_keys(cfg, saved) | edits).items():
        say(f"{what} changes from {was} to {value}, and the result will say so")
        stats.changes.append({"step": training.steps, "what": what, "from": was, "to": value})
        stats.by_clock = [name for name in stats.by_clock if name != what]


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
            "so not comparable with the post's scores (width 320, context 1,024, 1.8M tokens: --scale=full)"
        )
