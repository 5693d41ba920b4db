"""Evaluate a run in bits per byte (bpb), from a sliding window.

python evaluate.py [RUN]                     # val, with the run's own order; by default the newest run
python evaluate.py RUN --split test --json
python evaluate.py RUN --order 0,1,1,5       # any order; given twice, their ensemble
python evaluate.py RUN --programs 16         # mean probability over 16 random orders
python evaluate.py RUN1 RUN2                 # mean probability over several runs
python evaluate.py RUN --adapt               # learn from the text as it is read
python evaluate.py RUN --context 16384       # let a pointer see further than it was trained to
python evaluate.py RUN --input a.txt b.txt   # any text that prepare.py reads
python evaluate.py RUN --explain             # what depth, order, each block and copying are worth
python evaluate.py RUN --tokens              # the text, with each token's bits
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
import programs
from checkpoint import Run
from programs import Order
from support import cli, dataset, hardware, scoring, stored
from support.cli import InputError

_MAX_PROGRAMS = 1000
_MAX_LISTED = 50  # documents; --json lists all

Part = tuple[np.ndarray, list[dict[str, Any]]]  # tokens that are read as one text, and the documents in them


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or a checkpoint (default: the newest)")
    text, how = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    text.add_argument("--split", choices=dataset.SPLITS, help="a split of the run's dataset (default: val)")
    text.add_argument("--input", type=Path, nargs="+", metavar="PATH", help="evaluate these files or folders instead")
    cli.add_reading_flags(parser)
    how.add_argument("--order", action="append", help="such as 0,1,1,5; several make an ensemble (default: its own)")
    how.add_argument("--programs", type=int, metavar="N", help="an ensemble of N orders from the run's sampler")
    parser.add_argument("--seed", type=int, default=0, help="seeds those orders")
    parser.add_argument("--adapt", action="store_true", help="learn from the text so far, afresh for each document")
    parser.add_argument("--stride", type=int, help="default: block_size / 8, or / 2 at CPU scale; --adapt caps at 128")
    parser.add_argument("--context", type=int, help="the most tokens that a prediction sees (default: the run's own)")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--explain", action="store_true", help="probe one run, and draw explain.png beside it")
    view.add_argument("--tokens", action="store_true", help="show the text, with each token's bits")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)

    after_input = [path for path in (args.input or [])[1:] if _is_run(path)]  # as in --input FILE RUN
    args.input = [path for path in args.input or [] if path not in after_input]
    args.runs = [*args.runs, *after_input] or [stored.newest()]
    several = max(len(args.runs), len(args.input), len(args.order or [])) > 1
    if args.explain and (several or args.adapt or (args.programs, args.stride, args.context) != (None, None, None)):
        raise InputError("--explain takes one run, text and order, without --adapt, --programs, --stride or --context")
    if args.programs is not None and (not 1 <= args.programs <= _MAX_PROGRAMS or args.seed < 0):
        raise InputError(f"--programs must be at least 1 and at most {_MAX_PROGRAMS:,}, and --seed at least 0")
    if args.context is not None and args.context < 1:
        raise InputError(f"--context must be at least 1, not {args.context}")
    if (args.field or args.raw) and not args.input:
        raise InputError("--field and --raw say how to read --input; give that too")
    return args


def _is_run(path: Path) -> bool:
    checkpoint_file = stored.locate(path)
    return checkpoint_file.suffix == ".pt" and checkpoint_file.is_file()


def _parts(run: Run, texts: dict[str, str], split: str) -> list[Part]:
    """Each file is a part, so that none is another's context. Its first token is not predicted, and so not counted."""
    if not texts and not (split == "train" and run.cfg.train_tokens):
        return [(run.tokens(split), run.dataset().meta[f"{split}_works"])]
    found = {name: run.to_evaluate(text, name) for name, text in texts.items()}
    parts, skipped = [], 1 if texts else 0
    for name, tokens in (found or {"what the run trained on": run.tokens(split)}).items():
        size = int(run.tokenizer.token_bytes[tokens[skipped:]].sum())
        parts.append((tokens, [{"title": name, "bytes": size, "start": 0}]))
    return parts


def _members(runs: list[Run], args: argparse.Namespace) -> tuple[list[tuple[Run, Order, int]], int]:
    """Each run, order and context that is evaluated, and their stride."""
    members = []
    for run in runs:
        if run.tokenizer.spec != runs[0].tokenizer.spec or not (args.input or run.fingerprint == runs[0].fingerprint):
            raise InputError(f"{run.path} and {runs[0].path} were trained on different datasets; evaluate each alone")
        run.cfg.eval_context = args.context or run.cfg.eval_context
        orders = run.ensemble(args.programs, args.seed) if args.programs else map(run.pick, args.order or [None])
        members += [(run, order, args.context or scoring.report_context(run.cfg, run.model, order)) for order in orders]
    stride = min(scoring.report_stride(run.cfg) for run in runs)
    if args.stride is not None:
        stride = args.stride
    elif args.adapt:
        from extras.recipe import adapt

        stride = min(stride, adapt.STRIDE)
    for run, _, context in members:
        block_size = run.cfg.block_size
        if not 1 <= stride <= min(context, block_size):
            raise InputError(f"--stride must be from 1 to block_size={block_size}, and within the context of {context}")
    return members, stride


def _bits(members: list[tuple[Run, Order, int]], part: Part, stride: int, adaptive: bool) -> np.ndarray:
    """Two rows: each token's bits under the mean of the members, and the same without their n-grams."""
    (tokens, works), each = part, []
    for run, order, context in cli.progress(members, "ensemble") if len(members) > 1 else members:
        if adaptive:
            from extras.recipe import adapt

            starts = [work["start"] for work in works]
            rows = adapt.bits_and_net_bits(run.model, tokens, order, stride, starts, context, run.tokenizer)
        else:
            rows = scoring.bits_and_net_bits(run.model, tokens, order, stride, context)
        each.append(rows[[0, -1]])
    return scoring.mix(each)


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    hardware.keep_freed_memory()
    runs = [checkpoint.load_run(path, hardware.pick_device(args.device)) for path in args.runs]
    run, source = runs[0], ", ".join(map(str, args.input)) or runs[0].cfg.dataset
    split = "input" if args.input else args.split or "val"
    texts, result = {}, dict[str, Any]()
    if args.input:
        from extras.corpus import lineage, reading

        texts = reading.files_to_score(args.input, args.encoding, args.field, args.raw)
        result["trained_on"] = lineage.report_overlap(runs, texts)
    if args.explain or args.tokens:
        from extras.analysis import views
    if args.explain:
        text = "".join(texts.values()) or None
        return views.explain(run, text, args.order and args.order[0], split, f"{source} {split}", args.json)

    (members, stride), parts = _members(runs, args), _parts(run, texts, split)
    by_part, by_work = [], dict[str, float]()
    for part in parts:
        by_part.append(_bits(members, part, stride, args.adapt))
        by_work |= scoring.per_work(by_part[-1][0], part[1])
    rows, tokens = np.concatenate(by_part, axis=1), np.concatenate([tokens for tokens, _ in parts])
    size = sum(work["bytes"] for _, works in parts for work in works)
    bpb, net_bpb = (float(bits.sum(dtype=np.float64) / size) for bits in rows)
    kind = "adaptive" if args.adapt else "static" if len(members) == 1 else "ensemble"
    orders, context = [order for _, order, _ in members], max(context for *_, context in members)
    if args.tokens:
        result["by_token"] = views.by_token(tokens, rows[0], run.tokenizer)
    if args.json:
        how = {"kind": kind, "dataset": source, "split": split, "stride": stride, "orders": orders, "context": context}
        sizes = {"tokens": len(tokens), "bytes": size, "works": by_work}
        return print(json.dumps({"bpb": bpb, "net_bpb": net_bpb} | how | sizes | result))

    if args.tokens:
        print(views.marked_up(result["by_token"]))
    used = f"order {programs.show(orders[0])}" if len(orders) == 1 else f"{len(orders)} orders"
    used += f" of {len(runs)} runs" if len(runs) > 1 else ""
    print(f"{source} {split}: {bpb:.4f} bpb ({kind}, {scoring.sliding(run.cfg, stride, context)}, {used})")
    if 1 < len(by_work) <= max(_MAX_LISTED, len(args.input)):
        for title, value in by_work.items():
            print(f"  {value:.4f}  {title}")
    if net_bpb != bpb:
        print(f"the net alone, without its n-gram: {net_bpb:.4f} bpb")


if __name__ == "__main__":
    cli.run(main)
