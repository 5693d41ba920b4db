"""Muon: momentum, with each matrix's update orthogonalized.

The maths of torch.optim.Muon. That one works a matrix at a time and always in bfloat16, which many
CPUs only emulate. This one stacks the matrices of each shape, in the precision it is given.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in x (N, rows, cols) toward 1."""
    if x.size(1) > x.size(2):
        return orthogonalize(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:  # a block that the order left out gets no update and no decay
                    if p not in self.state:
                        self.state[p]["momentum"] = torch.zeros_like(p)
                    by_shape[p.shape].append(p)
            for (rows, cols), params in by_shape.items():
                grads, momenta = [p.grad for p in params], [self.state[p]["momentum"] for p in params]
                torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
                nesterov = torch.stack(grads).lerp_(torch.stack(momenta), MOMENTUM)
                updates = orthogonalize(nesterov.to(self.dtype)).type_as(nesterov).contiguous()
                torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(params, updates.unbind(), alpha=-group["lr"] * max(1, rows / cols) ** 0.5)
