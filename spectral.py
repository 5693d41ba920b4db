"""The neuron-switch rescaler (the post's "hacking spectral bias" layer).

    python train.py config/spectral.py
    python spectral.py RUN        # draws RUN/switches.png and RUN/maps.png, for any run

Where many ReLUs change sign, an MLP is a high-frequency function of its input. Along a few random
directions, the rescaler stretches the input where those switches are dense and squeezes it elsewhere.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

if __name__ == "__main__":
    import system  # first, since it says how to install any missing package

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from model import GPT, Block

MIN_BAND = 1e-6
SAMPLE_TOKENS = 1024  # how much of a training batch the statistics come from
SOURCE_AT_IMPORT = Path(__file__).read_bytes()  # so that training from a notebook can notice a later edit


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
            # Interpolate between the shifts of the two bin edges around each coordinate.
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

    def crossings(self, block: Block) -> Tensor:
        """(K, neurons): where each neuron switches along each direction, as the MLP sees the coordinate.

        The norm only rescales, so along centre + t * u a neuron's sign is that of w.centre + t * w.u.
        """
        weights = block.mlp.fc.weight * block.mlp_norm.weight
        centre = self(self.mean)
        return (self.directions @ centre)[:, None] - (weights @ centre) / (self.directions @ weights.T)

    def density(self, block: Block, smoothing: float) -> Tensor:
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
def watch(model: GPT) -> Iterator[list[tuple[Block, Tensor]]]:
    """Collect (block, the input of its MLP branch) for every block that runs, in order."""
    seen: list[tuple[Block, Tensor]] = []
    with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for block in cast("list[Block]", model.blocks):

            def note(_: nn.Module, args: tuple[Tensor, ...], block: Block = block) -> None:
                seen.append((block, args[0]))

            hooks.enter_context(block.rescaler.register_forward_pre_hook(note))
        yield seen


def branch_inputs(model: GPT, idx: Tensor, order: Sequence[int]) -> dict[Block, Tensor]:
    """(N, C) for each block in the order, pooled over the times it runs."""
    with watch(model) as seen:
        model(idx, order=order)
    return {block: torch.cat([x.flatten(0, 1) for b, x in seen if b is block]) for block in dict(seen)}


@torch.no_grad()
def update(model: GPT, idx: Tensor, order: Sequence[int], step: int) -> None:
    """Call this every spectral_interval steps, to refit the maps to a batch. A forward pass never changes them."""
    cfg = model.config
    rate = 1 - (1 - cfg.spectral_rate) ** cfg.spectral_interval  # as if they had moved at every step
    for block, x in branch_inputs(model, idx[: max(1, SAMPLE_TOKENS // idx.size(1))], order).items():
        rescaler = block.rescaler
        assert isinstance(rescaler, Rescaler)
        rescaler.observe(x, rate)
        if step >= cfg.spectral_start:
            rescaler.follow(rescaler.density(block, cfg.spectral_smoothing), cfg.spectral_max_slope, rate)


def main(argv: list[str] | None = None) -> None:
    import checkpoint
    import hardware
    import system
    from extras.analysis import rescaler  # the figures go beyond the post's method

    args = system.run_parser(__doc__).parse_args(argv)
    rescaler.draw(checkpoint.load_run(args.run, hardware.pick_device(args.device)))


if __name__ == "__main__":
    system.as_command(main)
