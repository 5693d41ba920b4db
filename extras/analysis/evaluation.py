"""More of evaluate.py:

python evaluate.py RUN --input a.txt b.txt   # any text that prepare.py reads
python evaluate.py RUN --adapt               # learn from the text as it is read
python evaluate.py RUN --context 16384       # let the recipe's pointer see further than it was trained to
python evaluate.py RUN --explain             # what depth, order, each block and copying are worth
python evaluate.py RUN --tokens              # the text, with each token's bits
"""

import argparse
from pathlib import Path
from typing import Any

import checkpoint
import evaluate
import hardware
from checkpoint import Run
from evaluate import Bits, Part
from extras.analysis import views
from extras.corpus import lineage, reading
from extras.recipe import adapt
from programs import Order
from system import InputError


class Evaluation(evaluate.Evaluation):
    def __init__(self, args: argparse.Namespace, runs: list[Run]) -> None:
        super().__init__(args, runs)
        self.texts: dict[str, str] = {}
        self.further: dict[str, Any] = {}  # fields of the result
        if args.adapt:
            self.kind, self.stride = "adaptive", args.stride or min(self.stride, adapt.STRIDE)
        if args.input:
            self.title, self.split = ", ".join(map(str, args.input)), "input"
            self.texts = reading.files_to_score(args.input, args.encoding, args.field, args.raw)
            self.further["trained_on"] = lineage.report_overlap(runs, self.texts)

    def parts(self) -> list[Part]:
        """Each file is a part, so that none is another's context. Its first token is not predicted, nor counted."""
        if not self.args.input:
            return super().parts()
        tokenizer, parts = self.run.tokenizer, []
        if any(run.tokenizer.spec != tokenizer.spec for run in self.runs):
            raise InputError("these runs have different tokenizers; evaluate each alone")
        for name, text in self.texts.items():
            tokens = self.run.to_evaluate(text, name)
            parts.append((tokens, [{"title": name, "start": 0, "bytes": tokenizer.token_bytes[tokens[1:]].sum()}]))
        return parts

    def bits(self, part: Part, run: Run, order: Order, context: int) -> Bits:
        if not self.args.adapt:
            return super().bits(part, run, order, context)
        tokens, works = part
        return adapt.bits(run, tokens, order, self.stride, context, [work["start"] for work in works])

    def mixed_bits(self, part: Part) -> Bits:
        bits = super().mixed_bits(part)
        if self.args.tokens:
            self.further.setdefault("by_token", []).extend(views.by_token(part[0], bits["bpb"], self.run.tokenizer))
        return bits

    def result(self) -> dict[str, Any]:
        result = super().result() | self.further
        if self.args.tokens and not self.args.json:
            print(views.marked_up(result["by_token"]))
        return result


def main(parser: argparse.ArgumentParser, argv: list[str] | None) -> None:
    """`parser` has the core's flags."""
    parser.description += __doc__.partition("\n\n")[2]  # type: ignore[operator]
    parser.add_argument(
        "--input", type=Path, nargs="+", default=[], metavar="PATH", help="files or folders to evaluate; put RUN first"
    )
    reading.add_flags(parser)
    parser.add_argument(
        "--adapt", action="store_true", help="learn from each document while reading it, by default every 128 tokens"
    )
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--explain", action="store_true", help="probe one run, and draw explain.png beside it")
    view.add_argument("--tokens", action="store_true", help="show the text, with each token's bits")
    args = parser.parse_intermixed_args(argv)

    several = args.runs[1:] or args.input[1:] or (args.order or [])[1:]
    if args.explain and (several or args.adapt or args.programs or args.stride or args.context):
        raise InputError("--explain takes one run, text and order, without --adapt, --programs, --stride or --context")
    if args.split if args.input else (args.field or args.raw or args.encoding != "utf-8"):
        raise InputError("give either --split, or --input with any of --field, --raw and --encoding")
    runs = [checkpoint.load_run(path, hardware.pick_device(args.device)) for path in args.runs or [None]]
    evaluation = Evaluation(args, runs)
    if args.explain:
        text, title = "".join(evaluation.texts.values()) or None, f"{evaluation.title} {evaluation.split}"
        views.explain(runs[0], text, evaluation.members[0][1], evaluation.split, title, args.json)
    else:
        evaluation.show()
