"""The neuron-switch rescaler (the post's "hacking spectral bias" layer), and its figures.

    python train.py config/spectral.py
    python spectral.py RUN        # draws RUN/switches.png and RUN/maps.png, for any run

Where many ReLUs change sign, an MLP is a high-frequency function of its input. Along a few random
directions, the rescaler stretches the input where those switches are dense and squeezes it elsewhere.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from settings import Config
from support import cli, files, hardware
from support.dataset import random_windows

MIN_BAND = 1e-6
SAMPLE_TOKENS = 1024  # how much of a training batch the statistics come from


class Rescaler(nn.Module):
    """Remaps K coordinates, each through its own monotone, piecewise-linear map. No parameters."""

    directions: Tensor  # (K, C), orthonormal
    mean: Tensor  # (C,), of the input
    band: Tensor  # (2, K): the 1st and 99th percentile of each coordinate
    shift: Tensor  # (K, bins + 1): how far each bin edge moves, in bins; 0 at both ends

    def __init__(self, width: int, directions: int, bins: int) -> None:
        super().__init__()
        basis = torch.linalg.qr(torch.randn(width, min(directions, width))).Q.T.contiguous()
        self.register_buffer("directions", basis)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("band", torch.zeros(2, len(basis)))
        self.register_buffer("shift", torch.zeros(len(basis), bins + 1))
        self.bins = bins

    def bin_width(self) -> Tensor:
        return (self.band[1] - self.band[0]).clamp(min=MIN_BAND) / self.bins

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # bf16 is too coarse to tell the bins apart
            position = ((x @ self.directions.T - self.band[0]) / self.bin_width()).clamp(0, self.bins)  # (..., K)
            left = position.detach().nan_to_num().floor().clamp(max=self.bins - 1)
            at = left.long() + torch.arange(len(self.shift), device=x.device) * (self.bins + 1)
            shift = self.shift.flatten()
            return x + (shift[at].lerp(shift[at + 1], position - left) * self.bin_width()) @ self.directions

    def edges(self) -> tuple[Tensor, Tensor]:
        """The bin edges (K, bins + 1), before and after the map."""
        steps = torch.arange(self.bins + 1, device=self.shift.device)
        low, width = self.band[0, :, None], self.bin_width()[:, None]
        return low + steps * width, low + (steps + self.shift) * width

    def observe(self, x: Tensor, rate: float) -> None:
        """Move the mean and the band toward those of the inputs x (N, C). The first sight sets them."""
        ranked = (x @ self.directions.T).sort(dim=0).values
        tail = len(x) // 100
        weight = torch.where(self.band.any(), rate, 1.0).type_as(x)
        self.mean.lerp_(x.mean(0), weight)
        self.band.lerp_(torch.stack([ranked[tail], ranked[-1 - tail]]), weight)

    def crossings(self, block: Any) -> Tensor:
        """(K, neurons): where each neuron switches along each direction, as the MLP sees the coordinate.

        The norm only rescales, so along centre + t * u a neuron's sign is that of w.centre + t * w.u.
        """
        weights = block.mlp.fc.weight * block.mlp_norm.weight
        centre = self(self.mean)
        return (self.directions @ centre)[:, None] - (weights @ centre) / (self.directions @ weights.T)

    def density(self, block: Any, smoothing: float) -> Tensor:
        """(K, bins): switches in each bin, smoothed. Counting between the mapped edges undoes the map."""
        crossings = self.crossings(block).nan_to_num(nan=torch.inf)  # parallel to u: never switches
        bucket = torch.searchsorted(self.edges()[1], crossings)  # 0 and bins + 1 lie outside the band
        counts = crossings.new_zeros(len(bucket), self.bins + 2).scatter_add_(1, bucket, torch.ones_like(crossings))
        bins = torch.arange(self.bins, device=bucket.device).type_as(counts)
        kernel = (-0.5 * ((bins[:, None] - bins) / max(smoothing, 1e-3)) ** 2).softmax(dim=0)
        return counts[:, 1:-1] @ kernel

    def follow(self, density: Tensor, max_slope: float, rate: float) -> None:
        """Move the map toward the density's CDF. Slopes of mean 1 leave the band's ends in place."""
        slopes = density + 1e-6  # no switches at all asks for the identity
        for _ in range(20):  # clamping moves the mean, so alternate until both hold
            slopes = (slopes / slopes.mean(1, keepdim=True)).clamp(1 / max_slope, max_slope)
        slopes = slopes / slopes.mean(1, keepdim=True)
        self.shift.lerp_(F.pad((slopes - 1).cumsum(1)[:, :-1], (1, 1)), rate)


@contextlib.contextmanager
def watch(model: Any) -> Iterator[list[tuple[Any, Tensor]]]:
    """Collect (block, the input of its MLP branch) for every block that runs, in order."""
    seen: list[tuple[Any, Tensor]] = []
    with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for block in model.blocks:

            def note(_: nn.Module, args: tuple[Any, ...], block: Any = block) -> None:
                seen.append((block, args[0]))

            hooks.enter_context(block.rescaler.register_forward_pre_hook(note))
        yield seen


def branch_inputs(model: Any, idx: Tensor, order: Sequence[int]) -> dict[Any, Tensor]:
    """(N, C) for each block in the order, pooled over the times it runs."""
    with watch(model) as seen:
        model(idx, order=order)
    return {block: torch.cat([x.flatten(0, 1) for b, x in seen if b is block]) for block in dict(seen)}


@torch.no_grad()
def update(model: Any, idx: Tensor, order: Sequence[int], cfg: Config, step: int) -> None:
    """Refit the maps to a training batch. A forward pass never changes them, so scoring cannot."""
    rate = 1 - (1 - cfg.spectral_rate) ** cfg.spectral_interval
    for block, x in branch_inputs(model, idx[: max(1, SAMPLE_TOKENS // idx.size(1))], order).items():
        rescaler: Rescaler = block.rescaler
        rescaler.observe(x, rate)
        if step >= cfg.spectral_start:
            rescaler.follow(rescaler.density(block, cfg.spectral_smoothing), cfg.spectral_max_slope, rate)


@torch.no_grad()
def sweep(model: Any, context: Tensor, order: Sequence[int], points: Tensor) -> Tensor:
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
def draw_switches(model: Any, idx: Tensor, order: Sequence[int], path: Path) -> None:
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
    files.save_picture(figure, path)


@torch.no_grad()
def draw_maps(model: Any, idx: Tensor, order: Sequence[int], cfg: Config, path: Path) -> None:
    from matplotlib.figure import Figure

    inputs = branch_inputs(model, idx, order)
    figure = Figure(figsize=(max(8, 1.7 * len(inputs)), 5), layout="constrained")
    axes = figure.subplots(2, len(inputs), sharex=True, sharey="row", squeeze=False)
    edges = np.linspace(0, 1, cfg.spectral_bins + 1)
    for (block, x), (top, bottom) in zip(inputs.items(), axes.T, strict=True):
        rescaler = block.rescaler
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
    learnt = "the map learnt from it" if cfg.spectral else "the map it would give (this run has no rescaler)"
    figure.suptitle(f"Switch density, and {learnt}; one line per direction")
    figure.supxlabel("input, from the data's 1st percentile (0) to its 99th (1)")
    files.save_picture(figure, path)


def main(argv: list[str] | None = None) -> None:
    import checkpoint  # here, since the model that it loads needs this file

    parser = cli.parser(__doc__)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's folder, or a checkpoint (default: the newest)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)

    device = hardware.pick_device(args.device)
    run = checkpoint.load_run(args.run, device)
    tokens, T = run.dataset().tokens("train"), run.cfg.block_size
    rows = random_windows(tokens, T + 1, max(1, 4096 // T), np.random.default_rng(0))
    idx = torch.from_numpy(rows[:, :-1]).to(device)
    folder = run.path.parent
    torch.manual_seed(0)
    draw_switches(run.model, idx, run.order, folder / "switches.png")
    draw_maps(run.model, idx, run.order, run.cfg, folder / "maps.png")
    print(f"wrote {folder / 'switches.png'} and {folder / 'maps.png'}")


if __name__ == "__main__":
    cli.run(main)
