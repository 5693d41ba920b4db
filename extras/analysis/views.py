"""A probe as a few lines and a picture, and a text with each token's bits."""

import codecs
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

import programs
from checkpoint import Run
from dataset import Tokenizer
from journal import save_picture
from programs import Order
from system import printable, say, warn

SHADES = (231, 230, 229, 222, 216, 210, 203)  # of a terminal's 256 colours, from white to red
BITS_PER_SHADE = 2


def explain(run: Run, text: str | None, order: Order, split: str, title: str, as_json: bool) -> None:
    """All of evaluate.py --explain."""
    probe = run.explain(text, order, split)
    how = f"static, stride {probe['stride']}, order {programs.show(order, run.cfg.n_layer)}"
    heading = f"{title}, {probe['tokens']:,} tokens of it: {probe['own_order']:.4f} bpb ({how})"
    say(json.dumps(probe) if as_json else "\n".join([heading, *lines(probe, run.cfg.n_layer)]))
    draw(probe, picture := picture_path(run, "explain"))
    warn(f"the picture is {picture}")


def picture_path(run: Run, name: str) -> Path:
    """NAME.png in a run's folder. Beside a checkpoint on its own, other files are the user's, so take a free name."""
    path, numbers = run.path.with_name(f"{name}.png"), itertools.count(2)
    while path.exists() and not path.with_name("ckpt.pt").exists():
        path = path.with_name(f"{name}-{next(numbers)}.png")
    return path


def pair_likeness(probe: dict[str, Any]) -> np.ndarray:
    """The likeness of each two different blocks."""
    likeness = np.array(probe["likeness"])
    return likeness[np.triu_indices(len(likeness), 1)]


def lines(probe: dict[str, Any], n_layer: int) -> list[str]:
    own = probe["own_order"]
    harms = np.subtract(probe["permuted"], own)
    found = {}
    for (depth, bpb), order in zip(probe["by_depth"], probe["depth_orders"], strict=True):
        caveat = "" if depth in probe["trained_depths"] else " (never trained at this depth)"
        found[f"at depth {depth}"] = f"{bpb:.4f}, in the order {programs.show(order, n_layer)}{caveat}"
    found["in random orders"] = f"{harms.mean():+.4f}, from {harms.min():+.4f} to {harms.max():+.4f}"
    found["without each block"] = " ".join(f"{bpb - own:+.4f}" for bpb in probe["left_out"])
    if probe["net_alone"] != own:
        found["the net alone"] = f"{probe['net_alone']:.4f}, without its n-gram"
    if probe["by_members"]:
        found[f"ensemble of {len(probe['by_members'])}"] = f"{probe['by_members'][-1] - own:+.4f} (not static)"
    if len(pairs := pair_likeness(probe)):
        found["likeness of blocks"] = f"{pairs.mean():.2f}, at most {pairs.max():.2f} (1 for copies, 0 if unrelated)"
    for kind, part in probe["copying"].items():
        found[kind] = f"{part['share']:.0%} of the tokens, {part['bpb']:.4f} of the bpb"
    return [f"  {name:<20}{text}" for name, text in found.items()]


def draw(probe: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False).flat
    (depth, orders, left_out), (alike, copying) = top.subplots(1, 3), bottom.subplots(1, 2)
    own, blocks = probe["own_order"], range(len(probe["left_out"]))

    depth.plot(*zip(*probe["by_depth"], strict=True), "o-")
    if untrained := [point for point in probe["by_depth"] if point[0] not in probe["trained_depths"]]:
        depth.plot(*zip(*untrained, strict=True), "C0o", mfc="white", label="never trained at this depth")
        depth.legend()
    depth.set(title="One order of each depth", xlabel="block passes", ylabel="bits per byte")
    orders.plot(sorted(probe["permuted"]), "o")
    orders.set(title="Random orders", xlabel="from best to worst (dashed: its own)", xticks=[])
    for ax in depth, orders:
        ax.axhline(own, color="k", lw=1, ls="--")
    left_out.bar(blocks, np.subtract(probe["left_out"], own))
    left_out.set(title="The cost of leaving a block out", xlabel="block", ylabel="more bits per byte", xticks=blocks)

    image = alike.imshow(probe["likeness"], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    alike.set(title="How alike the blocks' outputs are", xlabel="block", xticks=blocks, yticks=blocks)
    bottom.colorbar(image, label="mean cosine")
    names = [f"{kind}\n{part['share']:.0%} of tokens" for kind, part in probe["copying"].items()]
    copying.bar_label(copying.bar(names, [part["bpb"] for part in probe["copying"].values()]), fmt="%.3f")
    copying.set(title="Where the bits go, by what the context holds", ylabel="part of the bits per byte")
    copying.margins(y=0.1)
    save_picture(figure, path)


def by_token(tokens: np.ndarray, bits: np.ndarray, tokenizer: Tokenizer) -> list[tuple[str, float]]:
    """Each token's text and bits. Tokens that share a character are joined."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces, text, cost = [], "", 0.0
    for i, spelling in enumerate(tokenizer.encoding.decode_tokens_bytes(tokens.tolist())):
        text, cost = text + decoder.decode(spelling, final=i == len(tokens) - 1), cost + float(bits[i])
        if not decoder.getstate()[0]:  # no bytes are waiting
            pieces.append((text, cost))
            text, cost = "", 0.0
    return pieces


def marked_up(pieces: list[tuple[str, float]]) -> str:
    """The text, with the bits after each token. On a terminal, the costlier ones are redder."""
    coloured, parts = sys.stdout.isatty() and not os.environ.get("NO_COLOR"), []
    for text, bits in pieces:
        text = printable(text)
        word, cost = text.rstrip("\n"), f"[{bits:.1f}]"
        line_ends = text[len(word) :]
        if coloured:
            shade = SHADES[min(int(bits / BITS_PER_SHADE), len(SHADES) - 1)]
            word, cost = f"\x1b[30;48;5;{shade}m{word}\x1b[0m", f"\x1b[2m{cost}\x1b[0m"
        parts.append(word + cost + line_ends)
    return "".join(parts)
