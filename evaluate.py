"""Score a run in bits per byte, from a sliding window.

python evaluate.py [RUN]                     # val, with the run's own order; by default the newest run
python evaluate.py RUN --split test --json
python evaluate.py RUN --order 0,1,1,5       # any order
python evaluate.py RUN --programs 16         # mean probability over 16 random orders
python evaluate.py RUN1 RUN2                 # mean probability over several runs
python evaluate.py RUN --adapt               # learn from the text as it is scored
python evaluate.py RUN --context 16384       # let a pointer see further than it was trained to
python evaluate.py RUN --input a.txt b.txt   # any text
python evaluate.py RUN --explain             # what depth, order, each block and copying are worth
python evaluate.py RUN --tokens              # the text, with each token's bits
"""

import argparse
import functools
import itertools
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import adapt
import checkpoint
import cli
import dataset
import hardware
import prepare
import programs
from cli import InputError
from model import GPT
from programs import Order
from settings import Config
from tokenizer import Tokenizer

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
STRETCHES = 64
_MAX_PROGRAMS = 1000
_MAX_LISTED = 50  # works; --json lists all


def report_stride(cfg: Config) -> int:
    """The stride of reported figures. It is one per scale, since it moves a score more than methods do."""
    return max(1, min(cfg.eval_context or cfg.block_size, cfg.block_size) // (8 if cfg.scale == "full" else 2))


def _report_context(cfg: Config, model: GPT, order: Order) -> int:
    if cfg.eval_context > cfg.block_size and not adapt._shortcut_holds(model, order):
        print(f"note: this edited model cannot reuse its states, so it sees {cfg.block_size} tokens", file=sys.stderr)
        return cfg.block_size
    return cfg.eval_context or cfg.block_size


def windows(n_tokens: int, block_size: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, first, end): the window that begins at token `start` scores tokens first..end-1."""
    start, first = 0, 1
    while first < n_tokens:
        end = min(start + block_size + 1, n_tokens)
        yield start, first, end
        start, first = start + stride, end


def _spans(model: GPT, order: Order | None, n_tokens: int, stride: int, context: int) -> list[tuple[int, int, int]]:
    """The windows for any context. Beyond block_size, each reaches further back, for the pointer alone."""
    block_size = model.config.block_size
    if context <= block_size:
        return list(windows(n_tokens, context or block_size, stride))
    if model.pointer is None or not adapt._shortcut_holds(model, order):
        raise InputError(f"only a pointer that can reuse its states sees beyond {block_size} tokens; lower the context")
    return [(max(0, end - 1 - context), first, end) for _, first, end in windows(n_tokens, block_size, stride)]


@torch.no_grad()
def token_bits(model: GPT, tokens: np.ndarray, order: Order | None, stride: int, context: int = 0) -> np.ndarray:
    """Each token's cost in bits, in float32. The first has no context and is not scored: it gets 0."""
    device, T = model.wte.weight.device, min(context or model.config.block_size, len(tokens) - 1)
    spans = _spans(model, order, len(tokens), stride, context)
    bits = np.zeros(len(tokens), np.float32)
    if context > model.config.block_size:  # each state is computed once, and kept for the pointer
        last_logits, text = adapt._shortcut(model, order), torch.from_numpy(tokens.astype(np.int64)).to(device)
        for start, first, end in spans:
            bits[first:end] = _bits(last_logits(text[None, start : end - 1], end - first), text[first:end])
        return bits
    per_batch = max(1, BATCH_TOKENS[device.type] // max(1, T))
    for i in range(0, len(spans), per_batch):
        batch = spans[i : i + per_batch]
        rows = np.zeros((len(batch), T + 1), np.int64)  # padding comes last, so no scored token sees it
        scored = np.zeros((len(batch), T), bool)
        for row, (start, first, end) in enumerate(batch):
            rows[row, : end - start] = tokens[start:end]
            scored[row, first - start - 1 : end - start - 1] = True
        idx, keep = torch.from_numpy(rows).to(device), torch.from_numpy(scored).to(device)
        logits, _ = model(idx[:, :-1], order=order)
        bits[batch[0][1] : batch[-1][2]] = _bits(logits[keep], idx[:, 1:][keep])
    return bits


def _bits(logits: Tensor, targets: Tensor) -> np.ndarray:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu().numpy() / math.log(2)


def adaptive_bits(
    model: GPT, tokens: np.ndarray, order: Order | None, stride: int, starts: list[int], context: int = 0
) -> np.ndarray:
    """The same, from a model that learns as it goes, and begins afresh at each of `starts`."""
    bits = np.zeros(len(tokens), np.float32)
    for start, end in itertools.pairwise([*starts, len(tokens)]):
        done = max(start, 1)
        work = tokens[done - 1 : end]  # one token of the last work, so that this one's first is scored too
        for probs, targets in adapt.predictions(model, work, order, _spans(model, order, len(work), stride, context)):
            bits[done : done + len(targets)] = -probs.gather(1, targets[:, None])[:, 0].log2().cpu().numpy()
            done += len(targets)
    return bits


def mix(members: Sequence[np.ndarray]) -> np.ndarray:
    """Each token's bits under the mean of the members' probabilities."""
    return math.log2(len(members)) - np.logaddexp2.reduce(-np.stack(members), axis=0)


def bpb(bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> float:
    return float(bits.sum(dtype=np.float64) / tokenizer.token_bytes[tokens].sum())


def summary(split: str, bits: np.ndarray, tokens: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    """The bpb, and the bits by equal stretches of bytes, so that runs can be compared without their weights."""
    ends = tokenizer.token_bytes[tokens].cumsum()
    stretches = np.bincount((ends - 1) * STRETCHES // ends[-1], bits).round(1).tolist()
    found = {"bpb": bpb(bits, tokens, tokenizer), "stretch_bits": stretches, "bytes": int(ends[-1])}
    return {f"{split}_{name}": value for name, value in found.items()}


def per_work(bits: np.ndarray, works: list[dict[str, Any]]) -> dict[str, float]:
    parts = np.split(bits, [work["start"] for work in works[1:]])
    return {w["title"]: float(part.sum(dtype=np.float64) / w["bytes"]) for w, part in zip(works, parts, strict=True)}


def _sliding(cfg: Config, stride: int, context: int) -> str:
    return f"stride {stride}" if context == cfg.block_size else f"context {context}, stride {stride}"


def chosen_orders(run: checkpoint.Run, args: argparse.Namespace) -> list[Order]:
    if args.programs is None:
        return [run.order if args.order is None else programs.parse(args.order, run.cfg.n_layer)]
    if not 1 <= args.programs <= _MAX_PROGRAMS or args.seed < 0:
        raise InputError(f"--programs must be at least 1 and at most {_MAX_PROGRAMS:,}, and --seed at least 0")
    programs._restore(run.sampler_file)
    return programs.ensemble(run.cfg, args.programs, args.seed)


def _explain(run: checkpoint.Run, tokens: np.ndarray, text: str, as_json: bool) -> None:
    from explain import probes, views  # here, because they score with this file

    programs._restore(run.sampler_file)
    probe = probes._probe(run, dataset.spread(tokens, probes._SAMPLE))
    how = f"static, stride {probe['stride']}, order {programs.show(run.order)}"
    heading = f"{text}, {probe['tokens']:,} tokens of it: {probe['own_order']:.4f} bpb ({how})"
    print(json.dumps(probe) if as_json else "\n".join([heading, *views._lines(probe)]))
    views._draw(probe, picture := run.path.with_name("explain.png"))
    print(f"the picture is {picture}", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or a checkpoint (default: the newest)")
    text, how = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    text.add_argument("--split", choices=dataset.SPLITS, help="a split of the run's dataset (default: val)")
    text.add_argument("--input", type=Path, nargs="+", metavar="FILE", help="score these texts instead")
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    how.add_argument("--order", help="block indices, such as 0,1,1,5 (default: the run's own)")
    how.add_argument("--programs", type=int, metavar="N", help="an ensemble of N orders from the run's sampler")
    parser.add_argument("--seed", type=int, default=0, help="seeds those orders")
    parser.add_argument("--adapt", action="store_true", help="learn from text already scored, afresh for each work")
    parser.add_argument("--stride", type=int, help="default: block_size / 8, or / 2 at CPU scale; --adapt caps at 128")
    parser.add_argument("--context", type=int, help="the most tokens that a prediction sees (default: the run's own)")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--explain", action="store_true", help="probe one run, and draw explain.png beside it")
    view.add_argument("--tokens", action="store_true", help="show the text, with each token's bits")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)
    after_input = [path for path in (args.input or [])[1:] if path.suffix == ".pt" or checkpoint.locate(path) != path]
    args.input = [path for path in args.input or [] if path not in after_input]  # as in --input FILE RUN
    args.runs = [*args.runs, *after_input] or [checkpoint._newest()]
    fixed = args.programs, args.stride, args.context
    if args.explain and (len(args.runs) > 1 or len(args.input) > 1 or args.adapt or fixed != (None, None, None)):
        raise InputError("--explain takes one run and one text, without --adapt, --programs, --stride or --context")

    hardware.keep_freed_memory()
    runs = [checkpoint.load_run(path, hardware.pick_device(args.device)) for path in args.runs]
    run = runs[0]
    if args.context is not None:
        if args.context < 1:
            raise InputError(f"--context must be at least 1, not {args.context}")
        for other in runs:
            other.cfg.eval_context = args.context
    for path, other in zip(args.runs, runs, strict=True):
        if other.tokenizer.spec != run.tokenizer.spec or not (args.input or other.fingerprint == run.fingerprint):
            raise InputError(f"{path} and {args.runs[0]} were trained on different datasets; score them one at a time")
    usual = min(report_stride(other.cfg) for other in runs)
    if args.adapt:
        usual = min(usual, adapt.STRIDE)
    stride = usual if args.stride is None else args.stride
    members = [
        (other.model, order, args.context or _report_context(other.cfg, other.model, order))
        for other in runs
        for order in chosen_orders(other, args)
    ]
    orders, context = [order for _, order, _ in members], max(seen for *_, seen in members)
    for model, _, seen in members:
        block_size = model.config.block_size
        if not 1 <= stride <= min(seen, block_size):
            raise InputError(f"--stride must be from 1 to block_size={block_size}, and within the context of {seen}")

    if args.input:
        source, split = ", ".join(map(str, args.input)), "input"
        texts = zip(args.input, prepare.read_files(args.input, args.encoding), strict=True)
        parts = [dataset.encode([(str(path), text)], run.tokenizer) for path, text in texts]
        for tokens, (work,) in parts:
            if len(tokens) < 2:
                raise InputError(f"{work['title']} is a single token, and the first is never scored; give more text")
    else:
        source, split = run.cfg.dataset, args.split or "val"
        prepare.ensure(source)
        data = checkpoint.open_dataset(source, run.fingerprint)
        parts = [(data.tokens(split), data.meta[f"{split}_works"])]
        if split == "train" and 0 < run.cfg.train_tokens < data.meta["train_tokens"]:  # only what it was trained on
            tokens = dataset.spread(data.tokens(split), run.cfg.train_tokens)
            size = int(run.tokenizer.token_bytes[tokens].sum())
            parts = [(tokens, [{"title": f"the run's {len(tokens):,} tokens", "bytes": size, "start": 0}])]

    if args.explain:
        run.order = orders[0]
        _explain(run, parts[0][0], f"{source} {split}", args.json)
        return

    def scored(tokens: np.ndarray, works: list[dict[str, Any]]) -> np.ndarray:
        starts = [work["start"] for work in works]
        scorer = functools.partial(adaptive_bits, starts=starts) if args.adapt else token_bits
        return mix([scorer(model, tokens, order, stride, context=seen) for model, order, seen in members])

    by_part = [scored(*part) for part in parts]  # each file on its own, so that none is another's context
    by_work = {t: v for bits, (_, works) in zip(by_part, parts, strict=True) for t, v in per_work(bits, works).items()}
    bits, tokens = np.concatenate(by_part), np.concatenate([tokens for tokens, _ in parts])
    score = bpb(bits, tokens, run.tokenizer)
    kind = "adaptive" if args.adapt else "static" if len(members) == 1 else "ensemble"
    pieces = {}
    if args.tokens:
        from explain import views  # here, because it brings matplotlib with it

        pieces["by_token"] = views._pieces(tokens, bits, run.tokenizer)
        if not args.json:
            print(views._marked_up(pieces["by_token"]))
    if args.json:
        result = {"bpb": score, "kind": kind, "dataset": source, "split": split, "stride": stride, "orders": orders}
        sizes = {"context": context, "tokens": len(tokens), "bytes": int(run.tokenizer.token_bytes[tokens].sum())}
        print(json.dumps(result | sizes | {"works": by_work} | pieces))
        return
    used = f"order {programs.show(orders[0])}" if len(orders) == 1 else f"{len(orders)} {run.cfg.program} orders"
    used = used if len(runs) == 1 else f"{len(orders)} orders of {len(runs)} runs"
    print(f"{source} {split}: {score:.4f} bpb ({kind}, {_sliding(run.cfg, stride, context)}, {used})")
    if len(parts) > 1 or 1 < len(by_work) <= _MAX_LISTED:
        for title, value in by_work.items():
            print(f"  {value:.4f}  {title}")


if __name__ == "__main__":
    cli.run(main)
