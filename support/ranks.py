"""Several processes under torchrun. Each takes a share of the batch, and they add up their gradients."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def mine() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_leader() -> bool:
    """Only rank 0 prints, evaluates and writes."""
    return mine() == 0


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if count() == 1 or dist.is_initialized():
        yield
        return
    import torch.distributed.nn  # noqa: F401  torch would later, and would then keep the group's threads for good

    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def add_up(model: nn.Module, terms: dict[str, Any]) -> None:
    """Sum the gradients and the logged terms over the ranks. All run one order, so the same blocks have gradients."""
    if count() > 1:
        parts = [p.grad for p in model.parameters() if p.grad is not None]
        parts += [term for term in terms.values() if isinstance(term, Tensor)]  # a plain number stays the leader's
        flat = torch.cat([part.flatten() for part in parts])
        dist.all_reduce(flat)
        for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(total.view_as(part))


def share_buffers(model: nn.Module) -> None:
    """Give every rank the leader's, such as the rescaler's maps."""
    if count() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)


def any_says(flag: bool, device: torch.device) -> bool:
    if count() == 1:
        return flag
    votes = torch.tensor(int(flag), device=device)
    dist.all_reduce(votes)
    return bool(votes)


def leaders(value: Any) -> Any:
    """Wait for the leader, and take its value."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]
