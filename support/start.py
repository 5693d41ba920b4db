"""Check a run's config and data, and start it: from scratch, from other weights, or where it stopped."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import prepare
import programs
from settings import HOW_KEYS, PLACE_KEYS, SCORE_KEYS, SHAPE_KEYS, Config, resolve
from support import files, folder, hardware, ranks, source, stored
from support.cli import InputError, say
from support.configurator import apply_file
from support.dataset import Dataset, exists, spread
from support.journal import Journal, Stats
from support.migrate import Stored

if TYPE_CHECKING:
    from train import Training


def configure(configs: list[Path], flags: dict[str, Any]) -> tuple[Config, Stored]:
    """The config, checked, and the checkpoint that the run starts from (empty from scratch).

    A new run's dataset is prepared here, if it is a built-in one that is not there yet.
    """
    unprepared = [name for name in prepare.BUILT_IN if not exists(name)]
    # A shell leaves the ~ in --key=~/path alone.
    flags = flags | {name: os.path.expanduser(flags[name]) for name in ("out_dir", "init_from") if name in flags}
    cfg = resolve(configs, flags)
    saved: Stored = {}
    fixed: list[str] = []
    if cfg.init_from == "resume":
        if not cfg.out_dir:
            raise InputError("--init_from=resume needs the run's folder as --out_dir")
        saved, fixed = stored.read(Path(cfg.out_dir) / "ckpt.pt"), SHAPE_KEYS + SCORE_KEYS
        cfg = _resumed_config(saved, flags | {"init_from": "resume", "out_dir": cfg.out_dir})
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
    if cfg.in_epochs or cfg.consistency:
        from extras.recipe import steps  # noqa: F401  (if it is missing, say so before anything is written)
    hardware.pick_dtype(cfg.dtype, device := hardware.pick_device(cfg.device))
    if cfg.batch_size % (world := ranks.count()):
        raise InputError(f"batch_size={cfg.batch_size} does not divide among {world} ranks; give a multiple")
    if world > 1 and (device.type == "mps" or ":" in cfg.device):
        raise InputError(f"{world} ranks cannot share the device {device}; use --device=cuda or --device=cpu")
    if cfg.init_from != "resume" and ranks.is_leader():  # a slower rank might see the leader's first files
        folder.refuse_taken(cfg)
    if cfg.init_from != "resume" and cfg.dataset in unprepared:
        prepare.ensure(cfg.dataset)
        return configure(configs, flags)  # since the files may ask for its sizes
    return cfg, saved


def _resumed_config(saved: Stored, flags: dict[str, Any]) -> Config:
    """The saved config, which flags override and config files do not."""
    if saved["own_sampler"]:
        path = Path(flags["out_dir"]) / folder.SAMPLER
        if not path.exists():
            raise InputError(f"this run's sampler was kept in {path}, which is missing; copy it with the checkpoint")
        say(f"resuming runs {path} as Python, since it defines this run's sampler")
        apply_file(Config, path, {}, dataset_sizes=lambda: Dataset(saved["config"]["dataset"]).meta)
    if "max_iters" in flags:  # as in resolve, given steps overrule the minutes
        flags.pop("minutes", None)
    if flags.get("scale") == "auto":
        del flags["scale"]
    cfg = Config(**saved["config"] | flags)
    if cfg.max_iters < saved["step"]:
        raise InputError(f"the run is at step {saved['step']} already; raise max_iters={cfg.max_iters}")
    return cfg


def is_finished(cfg: Config, saved: Stored) -> bool:
    """Whether this would resume a run that has nothing left to do."""
    if cfg.init_from != "resume" or saved["step"] < cfg.max_iters:
        return False
    return Path(cfg.out_dir, "result.json").exists() and stored.is_checkpoint(Path(cfg.out_dir, "best.pt"))


def open_data(cfg: Config, saved: Stored) -> Dataset:
    _say_scale(cfg)
    if cfg.init_from == "resume":
        data = prepare.reopen(cfg.dataset, saved["fingerprint"], stored.data_roots(Path(cfg.out_dir, "ckpt.pt"), saved))
    else:
        data = Dataset(cfg.dataset)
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
    training: Training, saved: Stored, stats: Stats, configs: list[Path], code: source.Source
) -> Iterator[Journal]:
    """Set the training to its first step, hold its folder, and say how to go on if it stops."""
    cfg, texts = training.cfg, []
    stats.hardware, stats.code = training.describe(), source.code_hash(configs, cfg)
    if cfg.init_from == "resume":
        code, texts = _resume(training, saved, stats, code), saved["texts"]
    elif saved:
        from extras.corpus import lineage

        texts = lineage.start_fine_tuning(training, saved, stats)
    journal = Journal(training, stats)
    inherits_ngram = cfg.ngram and cfg.init_from != "resume" and training.ema.ngram

    with contextlib.ExitStack() as stack:
        if ranks.is_leader():
            journal.constants["texts"] = _keep_texts(training, texts)
            cfg.out_dir = cfg.out_dir or str(folder.new(cfg, configs))
            journal.folder = stack.enter_context(folder.hold(Path(cfg.out_dir)))
            if cfg.wandb_log:
                from extras.analysis import tracking

                journal.tracker = stack.enter_context(tracking.start(cfg, stats))
            _write_first_files(journal, saved, code)
            if inherits_ngram:  # the starting model also competes with its own n-gram, which lacks the new text
                journal.save("best.pt", texts=journal.constants["texts"][: len(texts)])
        size = sum(p.numel() for p in training.model.parameters())
        epochs = cfg.max_iters / training.steps_per_epoch()
        say(f"{cfg.out_dir}: {size:,} parameters, program {cfg.program}, {epochs:.1f} epochs, on {training.describe()}")
        try:
            yield journal
        except (KeyboardInterrupt, SystemExit, OSError):
            say(f"stopped. To go on: {folder.resume_command(cfg.out_dir, ranks.count())}")
            raise


def _keep_texts(training: Training, earlier: list[Stored]) -> list[Stored]:
    """Keep all that the model will have trained on under data/, for the n-gram and for later overlap checks."""
    cfg, data, texts = training.cfg, training.data, list(earlier)
    own = {"dataset": data.name, "fingerprint": data.fingerprint, "train_tokens": cfg.train_tokens, "counted": True}
    if not any(text.items() >= own.items() for text in texts):
        texts.append(own | {"arrays": {"tokens": training.tokens()}})
    if cfg.ngram:
        from extras.recipe import ngram

        if not ngram.mix_in(training.ema, texts, [data.root], Path(cfg.out_dir)):
            raise InputError("the run cannot go on without its n-gram; the note above says how to get it back")
    return [stored.keep_text(text, data.root) for text in texts]


def _write_first_files(journal: Journal, saved: Stored, code: source.Source) -> None:
    """The folder is locked by now, but another run may have used it since it was checked."""
    cfg, held = journal.cfg, journal.folder
    if cfg.init_from == "resume":
        if stored.read(held / "ckpt.pt")["stats"] != saved["stats"]:
            raise InputError(f"{cfg.out_dir} was in use by another training run until just now; run this again")
    elif folder.refuse_taken(cfg):
        folder.clear(held.path)
    journal.save("ckpt.pt")
    if code:
        if (held / "source").exists():
            files.set_aside(held / "source")
        source.write(code, held / "source")
    if cfg.init_from != "resume" and (sampler := source.of_sampler(cfg)):
        files.write_atomically(held / folder.SAMPLER, sampler.encode())


def _changed_keys(cfg: Config, saved: Stored) -> dict[str, tuple[Any, Any]]:
    keys = [name for name in vars(cfg) if name not in PLACE_KEYS + HOW_KEYS]
    return {k: (saved["config"][k], getattr(cfg, k)) for k in keys if saved["config"][k] != getattr(cfg, k)}


def _resume(training: Training, saved: Stored, stats: Stats, code: source.Source) -> source.Source:
    """Go on from ckpt.pt, noting whatever is different from here on. Returns the code to keep, if it has changed."""
    cfg, path, machine = training.cfg, Path(training.cfg.out_dir, "ckpt.pt"), stats.hardware
    faithful = stored.load_for_evaluation(training.ema, saved, path)
    training.restore(saved)
    vars(stats).update(saved["stats"])
    say(f"resuming at step {training.steps}, with the saved config; flags override it, and config files do not")
    if training.steps < cfg.max_iters and not stats.hardware.endswith(machine):
        stats.hardware += f"; from step {training.steps}, {machine}"

    changes, kept = _changed_keys(cfg, saved), source.read(path.with_name("source"))
    today = source.for_training([path.with_name(folder.SAMPLER)] if saved["own_sampler"] else [])
    today.pop(f"config/{folder.SAMPLER}", None)  # only the modules that it imports can have changed
    edited = any(source.digest(content) != source.digest(kept.get(name, b"")) for name, content in today.items())
    if edited or not faithful:
        changes["the code"] = "as saved", "today's"
    for what, (was, value) in changes.items():
        say(f"{what} changes from {was} to {value}, and the result will say so")
        stats.changes = [*stats.changes, {"step": training.steps, "what": what, "from": was, "to": value}]
        stats.by_clock = [name for name in stats.by_clock if name != what]
    configs = {name: content for name, content in kept.items() if name.startswith("config/")}
    return code | configs | today if edited else {}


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
