"""Run the post's table over several seeds, then write its tables and figures.

    python reproduce.py                                   # every row
    python reproduce.py baseline shuffle --seeds 1,2      # some rows
    python reproduce.py baseline my_idea.py --hours 2     # a config of your own; stop after two hours
    python reproduce.py shuffle --seeds 0 --sweep weight_decay=1,2,4
    python reproduce.py --scale=full --hours 0.15         # on a GPU, nine minutes at a time
    python reproduce.py --report                          # rebuild from the result files; trains nothing
    python reproduce.py --record RUN RECORD.json          # evaluate one finished run, and write its result file

Other --key=value flags go to train.py. The same command again skips what is finished and resumes the rest. A row whose
config, dataset or code has changed is trained again as ROW~1, ROW~2 and so on, and the earlier ones stay in the table.
"""

import argparse
import itertools
import math
import sys
import time
from pathlib import Path

import torch

import checkpoint
import prepare
import programs
from extras.analysis import jobs, probes, records, report, speed
from extras.analysis.jobs import Job
from extras.analysis.records import Record
from extras.recipe import adapt
from settings import Config
from support import cli, configurator, folder, hardware, scoring, source
from support.cli import InputError
from support.dataset import Dataset

LONG_ROWS = ("shuffle_5m", "loop_2layer", "shared_ffn")  # one seed by default; the others get three


def plan(rows: list[str], seeds: str | None, sweeps: list[str], flags: list[str], out: Path) -> list[Job]:
    swept, axes = [], []
    for sweep in sweeps:
        key, _, values = sweep.partition("=")
        swept.append(key)
        axes.append([f"--{key}={value}" for value in values.split(",")])
    found: dict[str, Job] = {}
    for row in rows or report.ROWS:
        row = report.ENSEMBLE_OF if row == "ensemble" else row
        file = Path(row if row.endswith(".py") else f"config/{row}.py")
        chosen = seeds or ("1" if file.stem in LONG_ROWS else "1,2,3")
        for text, point in itertools.product(chosen.split(","), itertools.product(*axes)):
            seed = configurator.convert(Config, "seed", text, "--seeds")
            job = jobs.make([str(file), *flags, *point], seed, out, tuple(swept))
            job.wanted = () if point else _wanted(file.stem, seed)
            if not rows and file.stem == "baseline_decay" and job.cfg.scale != "full":
                continue
            if found.setdefault(job.label, job).cfg != job.cfg:
                raise InputError(f"two different configs are both named {file.stem}; rename one")
    return sorted(found.values(), key=lambda job: job.cfg.seed)  # one seed of every row first


def _wanted(row: str, seed: int) -> tuple[str, ...]:
    parts = {"test_bytes": True, "probe": seed == 1, "ensemble": row == report.ENSEMBLE_OF}
    return tuple(part for part, wanted in parts.items() if wanted)


def _devices(name: str) -> list[str]:
    """Where runs can go side by side: each GPU that works, or each core."""
    device = hardware.pick_device(name)
    if device.type == "cuda":
        return [str(device)] if ":" in name else speed.usable_gpus()
    return ["cpu" for _ in range(torch.get_num_threads())] if device.type == "cpu" else [device.type]


def _show(planned: list[Job], todo: list[Job], slots: list[str]) -> None:
    """Print the plan, in the order in which it will run."""
    states = [job.status() for job in planned]
    for job, state in zip(planned, states, strict=True):
        length = f"{job.cfg.minutes:g} minutes" if job.cfg.minutes else f"{job.cfg.max_iters:,} steps"
        print(f"  {job.label:<32} scale {job.cfg.scale:<5} {length:>12}  {state}".rstrip())
    if todo:
        print(f"{len(todo)} of {len(planned)} runs to do, {len(slots)} at a time")
    if any("as its code changed" in state for state in states):
        print("--reuse would keep the finished runs of earlier code, and mark them in the table")


def _finished_run(path: Path, device: str) -> tuple[Record, checkpoint.Run]:
    record, remedy = records.of_run(path), folder.resume_command(path)
    if "val_bpb" not in record:
        steps = f"step {record['step']} of {record['config']['max_iters']}"
        raise InputError(f"{path} is unfinished, at {steps}; if it is not still training, go on with: {remedy}")
    run = checkpoint.load_run(path, hardware.pick_device(device))
    if not run.finished:
        raise InputError(f"{path} has lost the best.pt that its result is of; evaluate it anew with: {remedy}")
    if not run.faithful or (run.cfg.ngram and run.model.ngram is None):
        raise InputError(f"new scores of {path} would not be of the model that gave its val; the note above says why")
    return record, run


def measure(path: Path, args: argparse.Namespace) -> Record:
    """A finished run's result, with its test score and whatever else is asked for. docs/formats.md lists the fields."""
    record, run = _finished_run(path, args.device)
    data = run.dataset()
    splits = ["val", "test"] if data.meta["test_tokens"] and not args.trial else ["val"]

    def scores(splits: list[str], orders: list[programs.Order], like: Record) -> Record:
        """Of the kind, and at the stride and context, of these other scores."""
        stride, context = like["stride"], like["context"]
        found = {"kind": like["kind"], "stride": stride, "context": context}
        for split in splits:
            tokens, began = data.tokens(split), time.perf_counter()
            if like["kind"] == "adaptive":
                starts = [work["start"] for work in data.meta[f"{split}_works"]]
                rows = adapt.bits_and_net_bits(run.model, tokens, run.order, stride, starts, context, run.tokenizer)
                found[f"{split}_seconds"] = time.perf_counter() - began
            else:
                rows = scoring.mix([scoring.bits_and_net_bits(run.model, tokens, o, stride, context) for o in orders])
            found |= scoring.summary(split, rows, tokens, run.tokenizer)
        return found

    if not data.meta["test_tokens"]:
        record["test_bytes"] = 0  # so that nobody waits for a test score
    record |= scores(splits[1:], [run.order], record)
    if scoring.compares_with_post(run.cfg.dataset, run.cfg.block_size, record["val_bytes"]):
        post = {"kind": "static", "stride": scoring.POST_CONTEXT, "context": scoring.POST_CONTEXT}
        post |= record.get("as_post", {})
        record["as_post"] = post | scores([s for s in splits if f"{s}_bpb" not in post], [run.order], post)
    if args.ensemble:
        orders = run.ensemble(probes.ENSEMBLE)
        record["ensemble"] = scores(splits, orders, records.as_post(record) | {"kind": "ensemble"}) | {"orders": orders}
    if args.adapt:
        adaptive = record | {"kind": "adaptive", "stride": min(record["stride"], adapt.STRIDE)}
        machine = {"commit": source.commit(), "hardware": hardware.describe(run.model.wte.weight.device)}
        record["adaptive"] = scores(splits, [run.order], adaptive) | machine
    if args.probe:
        record["probe"] = run.explain()
    return {"command": args.command} | record


def _joined(argv: list[str]) -> list[str]:
    """train.py's `--key value` as --key=value, so that the value is not taken for a row."""
    words: list[str] = []
    for word in argv:
        default = vars(Config()).get(words[-1][2:]) if words and words[-1].startswith("--") else None
        takes_it = word.lower() in ("true", "false") if isinstance(default, bool) else default is not None
        if takes_it and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = cli.parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a config file, or: {', '.join(report.ROWS)}")
    parser.add_argument("--seeds", help="such as 1,2,3 (the default; the longer rows take only 1)")
    parser.add_argument(
        "--sweep", action="append", default=[], metavar="OPTION=A,B,C", help="try each value, on val only; repeatable"
    )
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="apply this after each row")
    parser.add_argument("--reuse", action="store_true", help="keep finished runs of earlier code, marked in the table")
    parser.add_argument("--hours", type=float, default=math.inf, help="save and stop after this long")
    parser.add_argument("--jobs", type=int, help="runs side by side (default: one per GPU, or per core)")
    parser.add_argument("--out", type=Path, default="results", help="for the results (default: %(default)s)")
    parser.add_argument("--plan", action="store_true", help="print the plan and stop")
    parser.add_argument("--report", action="store_true", help="only rebuild the tables and figures")
    parser.add_argument("--device", default="auto")
    one = parser.add_argument_group("one run's result file")
    one.add_argument("--record", nargs=2, type=Path, metavar=("RUN", "RECORD.json"))
    one.add_argument("--trial", action="store_true", help="do not evaluate test, since the run is part of a search")
    one.add_argument("--ensemble", action="store_true", help=f"also evaluate an ensemble of {probes.ENSEMBLE} orders")
    one.add_argument("--adapt", action="store_true", help="also evaluate it as evaluate.py --adapt does")
    one.add_argument("--probe", action="store_true", help="also keep what evaluate.py --explain shows")
    one.add_argument("--command", default="", help="the command that trained it, to keep in the result file")
    args, flags = parser.parse_known_intermixed_args(_joined(argv))
    if not args.hours > 0 or (args.jobs is not None and args.jobs < 1):
        raise InputError("--hours and --jobs must be above 0")
    if args.record and (args.rows or flags):
        raise InputError(f"--record evaluates a run as it stands, so it takes no {[*args.rows, *flags][0]}")
    if not args.record and (args.trial or args.ensemble or args.adapt or args.probe or args.command):
        raise InputError("--trial, --ensemble, --adapt, --probe and --command go with --record RUN RECORD.json")
    return args, args.config + flags + ([] if args.device == "auto" else [f"--device={args.device}"])


def main(argv: list[str] | None = None) -> None:
    args, flags = _parse(sys.argv[1:] if argv is None else argv)
    deadline, out = time.time() + 3600 * args.hours, args.out
    if args.record:
        hardware.keep_freed_memory()
        if args.record[1].suffix != ".json":
            raise InputError(f"a result file's name must end in .json, unlike {args.record[1]}")
        return records.write(args.record[1], measure(args.record[0], args))
    if args.report:
        if not (out / "records").is_dir():
            raise InputError(f"there are no result files in {out}; run reproduce.py without --report first")
        return report.write(out)

    report.refuse_foreign(out)
    planned = plan(args.rows, args.seeds, args.sweep, flags, out)
    if not args.plan:  # a job's config and hash depend on its data, so that comes first
        for job in planned:
            prepare.ensure(job.cfg.dataset)
            Dataset(job.cfg.dataset)  # a missing one is refused once, not by every run
        planned = plan(args.rows, args.seeds, args.sweep, flags, out)
    for job in planned:
        job.reuse = args.reuse
    todo = [job for job in planned if job.stages()]
    devices = _devices(planned[0].cfg.device)
    slots = list(itertools.islice(itertools.cycle(devices), min(args.jobs or len(devices), len(todo))))
    threads = max(1, torch.get_num_threads() // max(1, len(slots)))
    _show(planned, todo, slots)
    if args.plan:
        return

    for job in planned:
        job.mark_if_reused()
    failures = jobs.Runner(slots, threads, deadline).run(todo)
    if (out / "records").is_dir():
        report.write(out)
    if failures:
        raise InputError(f"{failures} of {len(todo)} runs failed (see above); the same command tries them again")


if __name__ == "__main__":
    cli.run(main)
