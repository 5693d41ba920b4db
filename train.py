"""Train a GPT whose blocks run in a new order each step.

    python train.py config/shuffle.py
    python train.py config/shuffle.py --max_depth=16 --seed=2
    python train.py --init_from=resume --out_dir=RUN
    torchrun --nproc_per_node=4 train.py config/shuffle.py

Later wins: the defaults below, the scale (config/cpu.py), config files, --key=value flags.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import checkpoint
import cli
import configurator
import evaluate
import hardware
import prepare
import programs
import runlog
from cli import InputError
from dataset import Dataset, spread
from programs import Order
from settings import SHAPE_KEYS, Config, resolve
from trainer import Trainer

TRAIN_SAMPLE = 8192  # tokens of train behind each train_bpb
VAL_SAMPLE = 131_072  # a longer val is sampled until the final score; Shakespeare's is used whole
# Resuming cannot change these: the best score so far would no longer compare with the next.
SCORE_KEYS = "dataset scale block_size program max_depth max_loops".split()
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def is_leader() -> bool:
    """Under torchrun, only rank 0 prints, scores and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    if is_leader():
        print(line)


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
        saved, fixed = checkpoint.read(Path(cfg.out_dir) / "ckpt.pt"), SHAPE_KEYS + SCORE_KEYS
        place = {"init_from": "resume", "out_dir": cfg.out_dir, "scale": saved["config"]["scale"]}
        cfg = Config(**saved["config"] | place | {k: v for k, v in flags.items() if (k, v) != ("scale", "auto")})
        if cfg.max_iters < saved["step"]:
            raise InputError(f"the run is at step {saved['step']} already; raise max_iters={cfg.max_iters}")
    elif cfg.init_from != "scratch":
        saved, fixed = checkpoint.read(checkpoint.locate(cfg.init_from)), SHAPE_KEYS
        cfg = resolve(files, flags, {name: saved["config"][name] for name in [*fixed, "block_size"]})
    for name in fixed:
        if getattr(cfg, name) != (was := saved["config"][name]):
            raise InputError(f"{name} is {was} in the checkpoint and cannot change; give --{name}={was}")

    cfg.check()
    programs.depths(cfg)  # tries the sampler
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


def score(trainer: Trainer, tokens: np.ndarray, order: Order, stride: int = 0) -> float:
    """The averaged weights' bpb, by default at the cheapest stride."""
    bits = evaluate.token_bits(trainer.ema, tokens, order, stride or trainer.cfg.block_size)
    return evaluate.bpb(bits, tokens, trainer.data.tokenizer)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step in progress can finish and be saved."""
    caught: list[int] = []
    before = [signal.signal(number, lambda number, _: caught.append(number)) for number in STOP_SIGNALS]
    try:
        yield caught
    except RuntimeError:
        if not caught:  # otherwise the same Ctrl-C killed the compiler, and the last save stands
            raise
    finally:
        for number, handler in zip(STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)
    if caught:
        sys.exit(128 + caught[0])


def fit(trainer: Trainer, stats: runlog.Stats) -> None:
    """The training loop."""
    cfg, out = trainer.cfg, Path(trainer.cfg.out_dir)
    probe = programs.typical(cfg)
    samples = spread(trainer.train_tokens(), TRAIN_SAMPLE), spread(trainer.data.tokens("val"), VAL_SAMPLE)

    def save(name: str) -> None:
        state = {"model": trainer.ema.state_dict(), "config": asdict(cfg), "order": probe, "step": trainer.steps}
        state |= {"tokenizer": trainer.data.tokenizer.spec, "fingerprint": trainer.data.fingerprint}
        if name == "ckpt.pt":
            state |= {"training": trainer.state_dict(), "stats": stats.now()}
        checkpoint.save(out / name, state)

    with deferred_signals() as caught, contextlib.ExitStack() as cleanup:
        if is_leader():
            save("ckpt.pt")
            (out / "result.json").unlink(missing_ok=True)  # only a finished run has one
            log = runlog.Log(cfg, trainer.steps)
            cleanup.callback(log.bar.close)
        stopping = False
        while trainer.steps < cfg.max_iters and not stopping:
            loss, order = trainer.step()
            step, stopping = trainer.steps, trainer.any_rank(bool(caught))
            stats.block_passes += len(order)
            scoring = step % cfg.eval_interval == 0 or step == cfg.max_iters
            logging = scoring or step % cfg.log_interval == 0
            if (logging or stopping) and not trainer.finite(loss):
                raise InputError(
                    f"the loss or the weights are not finite at step {step}; {out / 'ckpt.pt'} holds the "
                    "last good state, so resume with a lower --learning_rate and --muon_lr"
                )
            if not is_leader():
                continue

            scores = None
            if scoring:
                clock = time.perf_counter()
                scores = score(trainer, samples[0], probe), score(trainer, samples[1], probe)
                stats.eval_seconds += time.perf_counter() - clock
                if scores[1] < stats.best_bpb:
                    stats.best_bpb = scores[1]
                    save("best.pt")
            if logging:
                log.write(step, loss.item(), len(order), scores)
            if scoring or stopping:
                save("ckpt.pt")
            if logging or step == 1:  # last, since Ctrl-C may have closed the pipe that it prints to
                log.show(step, loss.item(), scores)
        if stopping and not caught:  # another rank was told to stop
            caught.append(signal.SIGTERM)


def finish(trainer: Trainer, stats: runlog.Stats) -> None:
    """Choose the best checkpoint's order on val, give it its reported score, and write result.json."""
    cfg, out, clock = trainer.cfg, Path(trainer.cfg.out_dir), time.perf_counter()
    best = checkpoint.read(checkpoint.locate(out))
    trainer.ema.load_state_dict(best["model"])
    val, stride = trainer.data.tokens("val"), evaluate.report_stride(cfg)

    print(f"best checkpoint: step {best['step']}. Val bpb by loop count (static, stride {cfg.block_size}):")
    orders, known, by_loops = programs.candidates(cfg), programs.typical(cfg), []
    for loops, order in enumerate(orders, 1):
        by_loops.append(stats.best_bpb if order == known else score(trainer, spread(val, VAL_SAMPLE), order))
        print(f"  x{loops:<2} depth {len(order):<3} {by_loops[-1]:.4f}")
    order = orders[int(np.argmin(by_loops))]
    checkpoint.save(out / "best.pt", best | {"order": order})

    result: dict[str, Any] = {
        **evaluate.summary("val", evaluate.token_bits(trainer.ema, val, order, stride), val, trainer.data.tokenizer),
        "train_bpb": score(trainer, spread(trainer.train_tokens(), TRAIN_SAMPLE), order, stride),
        "kind": "static",
        "dataset": cfg.dataset,
        "stride": stride,
        "order": order,
        "val_bpb_by_loops": by_loops,
        "best_step": best["step"],
        "parameters": sum(p.numel() for p in trainer.model.parameters()),
        "hardware": trainer.describe(),
        "torch": str(torch.__version__),
        "config": asdict(cfg),
    }
    stats.eval_seconds += time.perf_counter() - clock
    result |= stats.now()
    runlog.draw_curves(out)
    checkpoint.write_atomically(out / "result.json", json.dumps(result, indent=1).encode())
    print(f"{cfg.dataset} val: {result['val_bpb']:.4f} bpb (static, stride {stride}, order {programs.show(order)})")
    print(f"took {result['seconds']:.0f} s, {result['eval_seconds']:.0f} s of it scoring; the run is in {out}")


def train(files: list[Path], flags: dict[str, Any]) -> None:
    stats = runlog.Stats(runlog.code_commit())
    cfg, saved = configure(files, flags)
    if cfg.scale == "full":
        say(f"scale full: sized for a GPU, on {cfg.dataset}; --scale=cpu is a scale model that takes minutes on a CPU")
    elif cfg.train_tokens or cfg.block_size < Config.block_size:
        text = f"{cfg.train_tokens:,} tokens" if cfg.train_tokens else "all"
        say(
            f"scale cpu: a scale model (width {cfg.n_embd}, context {cfg.block_size}, {text} of {cfg.dataset}), "
            "so not comparable with the post's 1.58 bpb (width 320, context 1,024, 1.8M tokens: --scale=full)"
        )
    if (device := hardware.pick_device(cfg.device)).type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    trainer = Trainer(cfg, open_data(cfg, saved), say)

    if cfg.init_from == "resume":
        trainer.restore(saved)
        stats = replace(stats, **saved["stats"])
        say(f"resuming at step {trainer.steps}, with the saved settings; flags override them, config files do not")
    else:
        if saved:
            trainer.model.load_state_dict(saved["model"])
            trainer.ema.load_state_dict(saved["model"])
        if is_leader():
            cfg.out_dir = str(runlog.new_folder(cfg, files))
    size = sum(p.numel() for p in trainer.model.parameters())
    say(f"{cfg.out_dir}: {size:,} parameters, program {cfg.program}, on {trainer.describe()}")

    try:
        fit(trainer, stats)
        if is_leader():
            finish(trainer, stats)
    except (KeyboardInterrupt, SystemExit, OSError):
        say(f"stopped. To go on: {runlog.resume_command(cfg.out_dir, trainer.world)}")
        raise


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        print(f"{__doc__}\n{configurator.describe(Config)}\n\nPrograms: {', '.join(programs.SAMPLERS)}")
        return
    try:
        train(*configurator.parse_args(Config, argv))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli.run(main)
