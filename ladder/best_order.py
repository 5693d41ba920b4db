"""On trial: search for a run's best order on one val play, and score it on the other.

python -m ladder.best_order RUN OUT.json
"""

import json
import sys
from pathlib import Path

import numpy as np

import checkpoint
import evaluate
import hardware
import runlog
from dataset import Dataset, spread

PROPOSALS, SAMPLE = 120, 16_384

hardware.keep_freed_memory()
run = checkpoint.load_run(Path(sys.argv[1]), hardware.pick_device("cpu"))
data, rng = Dataset(run.cfg.dataset), np.random.default_rng(0)
works = data.meta["val_works"]
plays = np.split(data.tokens("val"), [works[1]["start"]])


def bpb(tokens: np.ndarray, order: list[int], stride: int) -> float:
    return evaluate.bpb(evaluate.token_bits(run.model, tokens, order, stride), tokens, run.tokenizer)


folds, stride = [], evaluate.report_stride(run.cfg)
for chooser, scorer in (0, 1), (1, 0):
    sample, order = spread(plays[chooser], SAMPLE), run.order
    best = first = bpb(sample, order, run.cfg.block_size)
    for _ in range(PROPOSALS):  # replace, insert, drop or move one block, and keep what gains
        tried, move = list(order), rng.integers(4)
        at, block = int(rng.integers(len(order))), int(rng.integers(run.cfg.n_layer))
        if move == 0:
            tried[at] = block
        elif move == 1:
            tried.insert(at, block)
        elif move == 2:
            del tried[at]
        else:
            tried.insert(int(rng.integers(len(order))), tried.pop(at))
        if (found := bpb(sample, tried, run.cfg.block_size)) < best:
            best, order = found, tried
    fold = {"chosen_on": works[chooser]["title"], "scored_on": works[scorer]["title"], "order": order}
    fold |= {"gain_where_chosen": first - best, "own_order_bpb": bpb(plays[scorer], run.order, stride)}
    folds.append(fold | {"found_order_bpb": bpb(plays[scorer], order, stride)})
record = {"command": "python -m ladder.best_order RUN OUT.json", "run": Path(sys.argv[1]).name.partition("-cpu")[0]}
record |= {"commit": runlog.code_commit(), "hardware": hardware.describe(hardware.pick_device("cpu")), "seed": 0}
record |= {"kind": "static", "stride": stride, "proposals": PROPOSALS, "own_order": run.order, "folds": folds}
Path(sys.argv[2]).write_text(json.dumps(record) + "\n")
