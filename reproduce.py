"""Run the post's table over several seeds, then write its table and curves.

    python reproduce.py                                   # every row
    python reproduce.py baseline shuffle --seeds 1,2      # some rows
    python reproduce.py baseline my_idea.py --hours 2     # a config of your own; stop after two hours
    python reproduce.py shuffle --seeds 0 --sweep weight_decay=1,2,4
    python reproduce.py --scale=full --hours 0.15         # on a GPU, nine minutes at a time
    python reproduce.py --report                          # rebuild from the result files; trains nothing
    python reproduce.py --record RUN RECORD.json          # evaluate one finished run, and write its result file

Other --key=value flags go to train.py. The same command again skips what is finished and resumes the rest. A row whose
config, dataset or code has changed is trained again as ROW~1, ROW~2 and so on, and the earlier ones stay in the table.
Such a row is compared with its own earlier version, a tuned row with the tuned baseline, and any other with the
baseline or, without one, with the first row that you named. --control names one row for all of the gaps.
A sweep neither evaluates nor shows test. It applies to every row but the one that --control names.
"""

import argparse
import itertools
import math
import sys
import time
from pathlib import Path

import system  # isort: skip (first, since it says how to install any missing package)
import torch

import checkpoint
import evaluate
import hardware
import journal
import prepare
import source
from dataset import Dataset
from extras.analysis import jobs, probes, records, report
from extras.analysis.jobs import Job
from extras.analysis.records import Record
from extras.options import Config
from extras.recipe import adapt
from programs import Order
from system import InputError, say

LONG_ROWS = ("shuffle_5m", "loop_2layer", "shared_ffn")  # one seed by default; the others get three


def plan(args: argparse.Namespace, flags: list[str]) -> list[Job]:
    swept, axes = [], []
    for sweep in args.sweep:
        key, _, values = sweep.partition("=")
        swept.append(key)
        axes.append([f"--{key}={value}" for value in values.split(",")])
    found: dict[str, Job] = {}
    for row in args.rows or report.ROWS:
        row = report.ENSEMBLE_OF if row == "ensemble" else row
        file = Path(row if row.endswith(".py") else f"config/{row}.py")
        seeds = args.seeds or ("1" if file.stem in LONG_ROWS else "1,2,3")
        points = itertools.product(*([] if file.stem == args.control else axes))
        for seed, point in itertools.product(seeds.split(","), points):
            job = Job([str(file), *flags, *point], seed, args.out, swept, args.reuse)
            if not (args.rows or report.ROWS[row] or job.cfg.scale == "full"):
                continue
            if found.setdefault(job.label, job).folder != job.folder:
                raise InputError(f"two different configs are both named {file.stem}; rename one")
    if swept and all(job.files[0].stem == args.control for job in found.values()):
        raise InputError("a sweep does not apply to the control, and there is no other row; leave out --control")
    return sorted(found.values(), key=lambda job: job.cfg.seed)  # one seed of every row first


def _control(args: argparse.Namespace, planned: list[Job]) -> str:
    """The table's name for the row that --control names: one of this command's, or else one that is there already."""
    for job in planned:
        if job.files[0].stem == args.control:
            return records.row_of(path) if (path := job.result()) else job.name
    if not args.control:
        return ""
    finished = [*report.load(args.out, "cpu"), *report.load(args.out, "full")]
    return report.find(args.control, [*finished, *(job.name for job in planned)])


def _has_results(out: Path) -> bool:
    return any(out.glob("records/*/*.json"))


def _devices(name: str) -> list[str]:
    """Where runs can go side by side: each GPU, or each core."""
    device = hardware.pick_device(name)
    if device.type == "cuda" and ":" not in name:
        return [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    return [str(device)] * (torch.get_num_threads() if device.type == "cpu" else 1)


def _finished_run(path: Path, device: str) -> tuple[Record, checkpoint.Run]:
    record, remedy = records.of_run(path), journal.resume_command(path)
    if "val_bpb" not in record:
        steps = f"step {record['step']} of {record['config']['max_iters']}"
        raise InputError(f"{path} is unfinished, at {steps}; if it is not still training, go on with: {remedy}")
    run = checkpoint.load_run(path, hardware.pick_device(device))
    if not run.finished:
        raise InputError(f"{path} has lost the best.pt that its result is of; evaluate it anew with: {remedy}")
    if not run.faithful or (record["config"]["ngram"] and run.model.ngram is None):
        raise InputError(f"new scores of {path} would not be of the model that gave its val; the note above says why")
    return record, run


def measure(path: Path, args: argparse.Namespace) -> Record:
    """A finished run's result, with its test score and whatever else is asked for. docs/formats.md lists the fields."""
    record, run = _finished_run(path, args.device)
    # Another edition would not do, since the new scores stand beside the run's own.
    data = prepare.reopen(run.cfg.dataset, run.facts.fingerprint, checkpoint.data_roots(run.path, vars(run.facts)))
    splits = ["val", "test"] if data.meta["test_tokens"] and not args.trial else ["val"]

    def scores(splits: list[str], orders: list[Order], like: Record) -> Record:
        """Of the kind, and at the stride and context, of these other scores."""
        stride, context = like["stride"], like["context"]
        found = {"kind": like["kind"], "stride": stride, "context": context}
        for split in splits:
            tokens, began = data.tokens(split), time.perf_counter()
            if like["kind"] == "adaptive":
                starts = [work["start"] for work in data.meta[f"{split}_works"]]
                bits = adapt.bits(run, tokens, run.order, stride, context, starts)
                found[f"{split}_seconds"] = time.perf_counter() - began
            else:
                bits = evaluate.mix([run.bits(tokens, order, stride, context) for order in orders])
            found |= evaluate.summary(split, bits, tokens, run.tokenizer)
        return found

    record |= scores(splits[1:], [run.order], record)
    if run.cfg.block_size >= evaluate.POST_CONTEXT and prepare.is_the_posts_text(data):
        post = {"kind": "static", "stride": evaluate.POST_CONTEXT, "context": evaluate.POST_CONTEXT}
        post |= record.get("as_post", {})
        record["as_post"] = post | scores([s for s in splits if f"{s}_bpb" not in post], [run.order], post)
    if args.ensemble:
        orders = run.ensemble(probes.ENSEMBLE)
        if orders.count(orders[0]) == len(orders):
            say("note: the run's sampler gives only one order, so it has no ensemble")
        else:
            like = records.as_post(record) | {"kind": "ensemble"}
            record["ensemble"] = scores(splits, orders, like) | {"orders": orders}
    if args.adapt:
        adaptive = record | {"kind": "adaptive", "stride": min(record["stride"], adapt.STRIDE)}
        machine = {"commit": source.commit(), "hardware": hardware.describe(run.device)}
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
    parser = system.parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a config file, or: {', '.join(report.ROWS)}")
    parser.add_argument("--seeds", help="such as 1,2,3 (the default; the longer rows take only 1)")
    parser.add_argument(
        "--sweep", action="append", default=[], metavar="OPTION=A,B,C", help="try each value, on val only; repeatable"
    )
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="apply this after each row")
    parser.add_argument("--reuse", action="store_true", help="keep finished runs of earlier code, marked in the table")
    parser.add_argument("--control", default="", metavar="ROW", help="take every gap from this row, which is not swept")
    parser.add_argument("--hours", type=float, default=math.inf, help="save and stop after this long")
    parser.add_argument("--jobs", type=int, help="runs side by side (default: one per GPU, or per core)")
    parser.add_argument("--out", type=Path, default="results", help="for the results (default: %(default)s)")
    parser.add_argument("--plan", action="store_true", help="print the plan and stop")
    parser.add_argument("--report", action="store_true", help="only rebuild the table and the curves")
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
    if args.control.endswith(".py"):
        args.control = Path(args.control).stem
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
        if not _has_results(out):
            raise InputError(f"there are no result files in {out}; run reproduce.py without --report first")
        return report.write(out, _control(args, []), with_test=not args.sweep)

    planned = plan(args, flags)
    _control(args, planned)  # so that a wrong name is refused before any training
    if not args.plan:  # a job's config and hash depend on its data, so that comes first
        report.make_room(out)
        if args.rows[1:] or not _has_results(out):  # a single row that is added to a table keeps that table's control
            system.write_atomically(out / report.FIRST_ROW, planned[0].name.encode())
        for name in {job.cfg.dataset for job in planned}:
            prepare.ensure(name)
            prepare.note_edition(Dataset(name))  # a missing dataset is refused here once, and not by every run
        planned = plan(args, flags)
    for note in dict.fromkeys(f"{job.name}: {note}" for job in planned for note in job.notes.values()):
        say(f"note on {note}")
    for job in planned:
        length = f"{job.cfg.minutes:g} minutes" if job.cfg.minutes else f"{job.cfg.max_iters:,} steps"
        say(f"  {job.label:<32} scale {job.cfg.scale:<5} {length:>12}  {job.status()}".rstrip())
        if not args.plan and (path := job.result()):  # the table marks a result that other code trained
            record = records.read(path)
            if (reused := record["code"] != job.code) != record.get("reused", False):
                records.write(path, record | {"reused": reused})

    if todo := [job for job in planned if not job.result()]:
        devices = _devices(todo[0].cfg.device)
        slots = list(itertools.islice(itertools.cycle(devices), min(args.jobs or len(devices), len(todo))))
        say(f"{len(todo)} of {len(planned)} runs to do, {len(slots)} at a time")
        say(jobs.forecast(planned, len(slots))[0])
    if args.plan:
        return
    failures = 0
    if todo:
        runner = jobs.Runner(slots, max(1, torch.get_num_threads() // len(slots)), deadline)
        runner.run(todo)
        failures = runner.failures
    if _has_results(out):
        report.write(out, _control(args, planned), with_test=not args.sweep)
    if failures:
        raise InputError(f"{failures} of {len(todo)} runs failed (see above); the same command tries them again")
    if left := [job for job in todo if not job.result()]:
        say(f"stopped with {len(left)} runs unfinished; the same command goes on from here")


if __name__ == "__main__":
    system.as_command(main)
