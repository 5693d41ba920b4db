"""Score a finished run and write its record: the small JSON file that tables and figures are built from.

    python measure.py RUN RECORD.json [--trial] [--ensemble] [--adapt] [--probe]

reproduce.py runs this after each training. docs/formats.md lists the fields.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

import adapt
import checkpoint
import cli
import evaluate
import hardware
import programs
import records
import runlog
from dataset import Dataset, spread
from explain import probes
from programs import Order
from records import Record

ENSEMBLE, PROBE_TOKENS = probes._ENSEMBLE, probes._SAMPLE


def probe(run: checkpoint.Run, val: np.ndarray) -> dict[str, Any]:
    """What evaluate.py --explain shows."""
    return probes._probe(run, spread(val, PROBE_TOKENS), ENSEMBLE)


def adaptive(run: checkpoint.Run, data: Dataset, splits: list[str]) -> Record:
    """What evaluate.py --adapt gives, and how long it takes."""
    stride = min(evaluate.report_stride(run.cfg), adapt.STRIDE)
    found = {"kind": "adaptive", "stride": stride, "commit": runlog.code_commit()}
    found["context"] = context = evaluate._report_context(run.cfg, run.model, run.order)
    found["hardware"] = hardware.describe(run.model.wte.weight.device)
    for split in splits:
        tokens, clock = data.tokens(split), time.perf_counter()
        starts = [work["start"] for work in data.meta[f"{split}_works"]]
        bits = evaluate.adaptive_bits(run.model, tokens, run.order, stride, starts, context)
        found |= evaluate.summary(split, bits, tokens, run.tokenizer)
        found[f"{split}_seconds"] = time.perf_counter() - clock
    return found


def measure(args: argparse.Namespace) -> Record:
    record = {"command": args.command} | records._of_run(args.run)
    if "val_bpb" not in record:
        raise cli.InputError(
            f"{args.run} is unfinished, at step {record['step']} of {record['config']['max_iters']}; "
            f"if it is not still training, go on with: {runlog.resume_command(str(args.run), 1)}"
        )
    run = checkpoint.load_run(args.run, hardware.pick_device(args.device))
    if not run.finished:
        remedy = runlog.resume_command(str(args.run), 1)
        raise cli.InputError(f"{args.run} has lost the best.pt that its result is of; score it anew with: {remedy}")
    programs._restore(run.sampler_file)
    now = runlog._code(run.cfg, [])
    del now["programs.py"]  # its digest also depends on the config files, which a run does not keep
    if edited := [file for file, digest in record.get("code", {}).items() if now.get(file, digest) != digest]:
        print(f"note: {', '.join(edited)} changed after training, so the new scores come from other code than val's")
    data = checkpoint.open_dataset(run.cfg.dataset, run.fingerprint)

    def scores(split: str, orders: list[Order]) -> Record:
        tokens = data.tokens(split)
        sliding = record["stride"], records._context(record)
        bits = evaluate.mix([evaluate.token_bits(run.model, tokens, order, *sliding) for order in orders])
        return evaluate.summary(split, bits, tokens, run.tokenizer)

    splits = ["val"]
    if not data.meta["test_tokens"]:
        record["test_bytes"] = 0  # so that nobody waits for a test score
    elif not args.trial:
        splits.append("test")
        record |= scores("test", [run.order])
    if args.ensemble:
        orders = programs.ensemble(run.cfg, ENSEMBLE)
        record["ensemble"] = {"kind": "ensemble", "orders": orders}
        for split in splits:
            record["ensemble"] |= scores(split, orders)
    if args.adapt:
        record["adaptive"] = adaptive(run, data, splits)
    if args.probe:
        record["probe"] = probe(run, data.tokens("val"))
    return record


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("record", metavar="RECORD.json", type=Path)
    parser.add_argument("--trial", action="store_true", help="part of a search, so leave test unscored")
    parser.add_argument("--ensemble", action="store_true", help=f"also score an ensemble of {ENSEMBLE} orders")
    parser.add_argument("--adapt", action="store_true", help="also score it as evaluate.py --adapt does")
    parser.add_argument("--probe", action="store_true", help="also keep what evaluate.py --explain shows")
    parser.add_argument("--command", default="", help="the command that trained it, to keep in the record")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)

    hardware.keep_freed_memory()
    records.write(args.record, measure(args))


if __name__ == "__main__":
    cli.run(main)
