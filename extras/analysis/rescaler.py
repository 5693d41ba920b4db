"""The figures of spectral.py: where a run's neurons switch, and the maps that a rescaler makes of that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from checkpoint import Run
from dataset import random_windows
from extras.analysis.views import picture_path
from journal import save_picture
from model import GPT
from settings import Config
from spectral import MIN_BAND, Rescaler, branch_inputs, watch
from system import say

_SAMPLE_TOKENS = 4096


def draw(run: Run) -> None:
    tokens, T = run.dataset().tokens("train"), run.cfg.block_size
    rows = random_windows(tokens, T + 1, max(1, _SAMPLE_TOKENS // T), np.random.default_rng(0))
    idx = run.model.as_tensor(rows[:, :-1])
    switches, maps = picture_path(run, "switches"), picture_path(run, "maps")
    torch.manual_seed(0)
    draw_switches(run.model, idx, run.order, switches)
    draw_maps(run.model, idx, run.order, run.cfg, maps)
    say(f"wrote {switches} and {maps}")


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
    save_picture(figure, path)


@torch.no_grad()
def draw_maps(model: GPT, idx: Tensor, order: Sequence[int], cfg: Config, path: Path) -> None:
    inputs = branch_inputs(model, idx, order)
    figure = Figure(figsize=(max(8, 1.7 * len(inputs)), 5), layout="constrained")
    axes = figure.subplots(2, len(inputs), sharex=True, sharey="row", squeeze=False)
    edges = np.linspace(0, 1, cfg.spectral_bins + 1)
    for (block, x), (top, bottom) in zip(inputs.items(), axes.T, strict=True):
        rescaler: Any = block.rescaler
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
        top.set_title(f"block {list(model.blocks).index(block)}", fontsize=10)
    axes[0, 0].set(ylabel="switches per bin", ylim=(0, None))
    axes[1, 0].set(ylabel="output (dotted: identity)", xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"])
    learned = "the map learned from it" if cfg.spectral else "the map it would give (this run has no rescaler)"
    figure.suptitle(f"Switch density, and {learned}; one line per direction")
    figure.supxlabel("input, from the data's 1st percentile (0) to its 99th (1)")
    save_picture(figure, path)
