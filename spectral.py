"""The neuron-switch rescaler (the post's "hacking spectral bias" layer), and its figures.

    python train.py config/spectral.py
    python spectral.py RUN        # draws RUN/switches.png and RUN/maps.png, for any run

Where many ReLUs change sign, an MLP is a high-frequency function of its input. Along a few random
directions, the rescaler stretches the input where those switches are dense and squeezes it elsewhere.
The layer itself is model.Rescaler.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import cli
import hardware
import prepare
from dataset import random_windows
from model import GPT, MIN_BAND, Block, Rescaler
from settings import Config

SAMPLE_TOKENS = 1024  # how much of a training batch the statistics come from


def blocks(model: GPT) -> list[Block]:
    return cast(list[Block], list(model.blocks))


def attach(model: GPT, cfg: Config) -> None:
    checkpoint._add_rescalers(model, cfg)


@contextlib.contextmanager
def watch(model: GPT) -> Iterator[list[tuple[Block, Tensor]]]:
    """Collect (block, the input of its MLP branch) for every block that runs, in order."""
    seen: list[tuple[Block, Tensor]] = []
    with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for block in blocks(model):

            def note(_: nn.Module, args: tuple[Any, ...], block: Block = block) -> None:
                seen.append((block, args[0]))

            hooks.enter_context(block.rescaler.register_forward_pre_hook(note))
        yield seen


def branch_inputs(model: GPT, idx: Tensor, order: Sequence[int]) -> dict[Block, Tensor]:
    """(N, C) for each block in the order, pooled over the times it runs."""
    with watch(model) as seen:
        model(idx, order=order)
    return {block: torch.cat([x.flatten(0, 1) for b, x in seen if b is block]) for block in dict(seen)}


@torch.no_grad()
def update(model: GPT, idx: Tensor, order: Sequence[int], cfg: Config, step: int) -> None:
    """Refit the maps to a training batch. A forward pass never changes them, so scoring cannot."""
    rate = 1 - (1 - cfg.spectral_rate) ** cfg.spectral_interval
    for block, x in branch_inputs(model, idx[: max(1, SAMPLE_TOKENS // idx.size(1))], order).items():
        rescaler = cast(Rescaler, block.rescaler)
        rescaler.observe(x, rate)
        if step >= cfg.spectral_start:
            rescaler.follow(rescaler.density(block, cfg.spectral_smoothing), cfg.spectral_max_slope, rate)


@torch.no_grad()
def sweep(model: GPT, context: Tensor, order: Sequence[int], points: Tensor) -> Tensor:
    """Put each of `points` (P, C) in the last token's place; count the neurons that switch between neighbours."""
    signs = []
    for chunk in points.split(16):
        x = model.wte(context).repeat(len(chunk), 1, 1)
        x[:, -1] = chunk
        with watch(model) as seen, model.wte.register_forward_hook(lambda *_, x=x: x):
            model(context.repeat(len(chunk), 1), order=order)
        signs.append(torch.cat([b.mlp.fc(b.mlp_norm(b.rescaler(h[:, -1]))) > 0 for b, h in seen], dim=1))
    on = torch.cat(signs)
    return (on[1:] != on[:-1]).sum(1)


@torch.no_grad()
def draw_switches(model: GPT, idx: Tensor, order: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure

    inputs = model.wte(idx).flatten(0, 1)
    mean = inputs.mean(0)
    components = torch.linalg.svd((inputs - mean).cpu(), full_matrices=False).Vh[:10].to(mean.device)
    figure = Figure(figsize=(12, 5.2), layout="constrained")
    axes = figure.subplots(2, 5, sharex=True, sharey=True).flatten()
    sigmas = torch.linspace(-6, 6, 121)
    for i, (ax, component) in enumerate(zip(axes, components, strict=False)):
        along = ((inputs - mean) @ component).cpu()
        std = float(along.std().clamp(min=MIN_BAND))
        counts = sweep(model, idx[0, :32], order, mean + (std * sigmas[:, None]).to(mean.device) * component)
        ax.axvspan(*np.percentile(along.numpy() / std, [1, 99]), color="C1", alpha=0.2, lw=0, label="98% of the data")
        ax.plot((sigmas[1:] + sigmas[:-1]) / 2, counts.cpu() / sigmas.diff(), label="switches")
        ax.set_title(f"component {i + 1}", fontsize=10)
    axes[0].set_ylim(bottom=0)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    figure.suptitle(f"Neuron switches in the whole model ({len(order)} block passes)", x=0.06, ha="left")
    figure.supxlabel("the last token's embedding, in standard deviations from the mean")
    figure.supylabel("switches per standard deviation")
    figure.savefig(path, dpi=100)


@torch.no_grad()
def draw_maps(model: GPT, idx: Tensor, order: Sequence[int], cfg: Config, path: Path) -> None:
    from matplotlib.figure import Figure

    inputs = branch_inputs(model, idx, order)
    figure = Figure(figsize=(max(8, 1.7 * len(inputs)), 5), layout="constrained")
    axes = figure.subplots(2, len(inputs), sharex=True, sharey="row", squeeze=False)
    edges = np.linspace(0, 1, cfg.spectral_bins + 1)
    for (block, x), (top, bottom) in zip(inputs.items(), axes.T, strict=True):
        rescaler = cast(Rescaler, block.rescaler)
        if not cfg.spectral:  # show what a rescaler would make of this block
            rescaler = Rescaler(cfg.n_embd, cfg.spectral_directions, cfg.spectral_bins).to(x.device)
            rescaler.observe(x, 1)
        density = rescaler.density(block, cfg.spectral_smoothing)
        if not cfg.spectral:
            rescaler.follow(density, cfg.spectral_max_slope, 1)
        for k in range(len(density)):
            style: dict[str, Any] = {"color": f"C{k}", "zorder": 3} if k < 3 else {"color": "0.85", "lw": 0.8}
            top.plot((edges[1:] + edges[:-1]) / 2, density[k].cpu(), **style)
            bottom.plot(edges, edges + rescaler.shift[k].cpu().numpy() / rescaler.bins, **style)
        bottom.plot([0, 1], [0, 1], "k:", lw=1, zorder=4)
        top.set_title(f"block {blocks(model).index(block)}", fontsize=10)
    axes[0, 0].set(ylabel="switches per bin", ylim=(0, None))
    axes[1, 0].set(ylabel="output (dotted: identity)", xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"])
    learnt = "the map learnt from it" if cfg.spectral else "the map it would give (this run has no rescaler)"
    figure.suptitle(f"Switch density, and {learnt}; one line per direction")
    figure.supxlabel("input, from the data's 1st percentile (0) to its 99th (1)")
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's folder, or a checkpoint (default: the newest)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)

    device = hardware.pick_device(args.device)
    run = checkpoint.load_run(args.run or checkpoint._newest(), device)
    prepare.ensure(run.cfg.dataset)
    tokens, T = checkpoint.open_dataset(run.cfg.dataset, run.fingerprint).tokens("train"), run.cfg.block_size
    rows = random_windows(tokens, T + 1, max(1, 4096 // T), np.random.default_rng(0))
    idx = torch.from_numpy(rows[:, :-1]).to(device)
    folder = run.path.parent
    torch.manual_seed(0)
    draw_switches(run.model, idx, run.order, folder / "switches.png")
    draw_maps(run.model, idx, run.order, run.cfg, folder / "maps.png")
    print(f"wrote {folder / 'switches.png'} and {folder / 'maps.png'}")


if __name__ == "__main__":
    cli.run(main)
