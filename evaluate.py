"""Score a run in bits per byte, from a sliding window.

python evaluate.py [RUN]                     # val, with the run's own order; by default the newest run
python evaluate.py RUN --split test --json
python evaluate.py RUN --order 0,1,1,5       # any order; given twice, their ensemble
python evaluate.py RUN --programs 16         # mean probability over 16 random orders
python evaluate.py RUN1 RUN2                 # mean probability over several runs
python evaluate.py RUN --adapt               # learn from the text as it is scored
python evaluate.py RUN --context 16384       # let a pointer see further than it was trained to
python evaluate.py RUN --input a.txt b.txt   # any text that prepare.py reads
python evaluate.py RUN --explain             # what depth, order, each block and copying are worth
python evaluate.py RUN --tokens              # the text, with each token's bits
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
import programs
from checkpoint import Run
from extras.analysis import views
from extras.recipe import adapt
from programs import Order
from support import cli, dataset, hardware, scoring, stored
from support.cli import InputError

_MAX_PROGRAMS = 1000
_MAX_LISTED = 50  # works; --json lists all

Part = tuple[np.ndarray, list[dict[str, Any]]]  # tokens that are scored as one text, and the works in them


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or a checkpoint (default: the newest)")
    text, how = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    text.add_argument("--split", choices=dataset.SPLITS, help="a split of the run's dataset (default: val)")
    text.add_argument("--input", type=Path, nargs="+", metavar="PATH", help="score these files or folders instead")
    cli.add_reading_flags(parser)
    how.add_argument("--order", action="append", help="such as 0,1,1,5; several make an ensemble (default: its own)")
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


def _texts(args: argparse.Namespace) -> dict[str, str]:
    """The text of each file of --input."""
    from extras.corpus import reading

    return reading.files_to_score(args.input, args.encoding, args.field, args.raw)


def _parts(run: Run, args: argparse.Namespace, split: str) -> list[Part]:
    """Each file is a part, so that none is another's context. Its first token is not scored, and so not counted."""
    if not args.input and not (split == "train" and run.cfg.train_tokens):
        return [(run.tokens(split), run.dataset().meta[f"{split}_works"])]
    if args.input:
        found = {name: run.encode(text, name) for name, text in _texts(args).items()}
    else:
        found = {"what the run trained on": run.tokens(split)}
    sizes, skipped = run.tokenizer.token_bytes, int(bool(args.input))
    return [(t, [{"title": name, "bytes": int(sizes[t[skipped:]].sum()), "start": 0}]) for name, t in found.items()]


def _members(runs: list[Run], args: argparse.Namespace) -> tuple[list[tuple[Run, Order, int]], int]:
    """Each run, order and context that is scored, and their stride."""
    members = []
    for run in runs:
        if run.tokenizer.spec != runs[0].tokenizer.spec or not (args.input or run.fingerprint == runs[0].fingerprint):
            raise InputError(f"{run.path} and {runs[0].path} were trained on different datasets; score them one by one")
        run.cfg.eval_context = args.context or run.cfg.eval_context
        orders = run.ensemble(args.programs, args.seed) if args.programs else map(run.pick, args.order or [None])
        members += [(run, order, args.context or scoring.report_context(run.cfg, run.model, order)) for order in orders]
    usual = min(scoring.report_stride(run.cfg) for run in runs)
    stride = args.stride if args.stride is not None else min(usual, adapt.STRIDE) if args.adapt else usual
    for run, _, seen in members:
        block_size = run.cfg.block_size
        if not 1 <= stride <= min(seen, block_size):
            raise InputError(f"--stride must be from 1 to block_size={block_size}, and within the context of {seen}")
    return members, stride


def _explain(run: Run, args: argparse.Namespace, source: str, split: str) -> None:
    order = run.pick(args.order and args.order[0])
    probe = run.explain("".join(_texts(args).values()) if args.input else None, order, split)
    how = f"static, stride {probe['stride']}, order {programs.show(order)}"
    heading = f"{source} {split}, {probe['tokens']:,} tokens of it: {probe['own_order']:.4f} bpb ({how})"
    print(json.dumps(probe) if args.json else "\n".join([heading, *views.lines(probe)]))
    views.draw(probe, picture := run.path.with_name("explain.png"))
    print(f"the picture is {picture}", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    hardware.keep_freed_memory()
    runs = [checkpoint.load_run(path, hardware.pick_device(args.device)) for path in args.runs]
    run = runs[0]
    source = ", ".join(map(str, args.input)) or run.cfg.dataset
    split = "input" if args.input else args.split or "val"
    if args.explain:
        return _explain(run, args, source, split)

    (members, stride), parts = _members(runs, args), _parts(run, args, split)
    by_part, by_work = [], dict[str, float]()
    for tokens, works in parts:
        starts = [work["start"] for work in works]
        if args.adapt:
            each = [
                adapt.adaptive_bits(r.model, tokens, o, stride, starts, seen, r.tokenizer) for r, o, seen in members
            ]
        else:
            each = [scoring.token_bits(r.model, tokens, order, stride, seen) for r, order, seen in members]
        by_part.append(scoring.mix(each))
        by_work |= scoring.per_work(by_part[-1], works)

    bits, tokens = np.concatenate(by_part), np.concatenate([tokens for tokens, _ in parts])
    size = sum(work["bytes"] for _, works in parts for work in works)
    score, orders = float(bits.sum(dtype=np.float64) / size), [order for _, order, _ in members]
    kind = "adaptive" if args.adapt else "static" if len(members) == 1 else "ensemble"
    context = max(seen for *_, seen in members)
    pieces = {"by_token": views.by_token(tokens, bits, run.tokenizer)} if args.tokens else {}
    if args.json:
        result = {"bpb": score, "kind": kind, "dataset": source, "split": split, "stride": stride, "orders": orders}
        print(
            json.dumps(result | {"context": context, "tokens": len(tokens), "bytes": size, "works": by_work} | pieces)
        )
        return
    if pieces:
        print(views.marked_up(pieces["by_token"]))
    used = f"order {programs.show(orders[0])}" if len(orders) == 1 else f"{len(orders)} orders"
    used += f" of {len(runs)} runs" if len(runs) > 1 else ""
    print(f"{source} {split}: {score:.4f} bpb ({kind}, {scoring.sliding(run.cfg, stride, context)}, {used})")
    if 1 < len(by_work) <= max(_MAX_LISTED, len(args.input)):
        for title, value in by_work.items():
            print(f"  {value:.4f}  {title}")


if __name__ == "__main__":
    cli.run(main)
