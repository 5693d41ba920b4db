"""Evaluate the PPMd compressor on prepared datasets: python -m docs.records.ppmd DATASET ...

It needs `pip install pyppmd`. A held-out text costs what it adds to the compressed size of the training text.
"""

import json
import sys

import pyppmd
import torch

import hardware
from dataset import Dataset


def compressed_size(text: bytes) -> int:
    return len(pyppmd.compress(text, max_order=8, mem_size=2**28, variant="I"))


def scores(data: Dataset) -> dict[str, float]:
    splits = [split for split in ("train", "val", "test") if data.meta[f"{split}_tokens"]]
    held_out = {split: data.tokenizer.decode(data.tokens(split)).encode() for split in splits}
    train = held_out.pop("train")
    before = compressed_size(train)
    return {
        split: round(8 * (compressed_size(train + text) - before) / len(text), 6) for split, text in held_out.items()
    }


names = sys.argv[1:]
record = {"command": f"python -m docs.records.ppmd {' '.join(names)}", "pyppmd": pyppmd.__version__}
record["hardware"] = hardware.describe(torch.device("cpu")).partition(",")[0]
print(json.dumps(record | {"bpb": {name: scores(Dataset(name)) for name in names}}, indent=1))
