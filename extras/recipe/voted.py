"""A pointer's logits, which training puts off: the loss needs only two sums at each position.

Any other use, such as an edit to the logits or the loss, works them all out first, and so sees an ordinary tensor.
"""

from typing import Any

import torch
from torch import Tensor


def add_up(mass: Tensor, votes: Tensor, tokens: Tensor) -> Tensor:
    """The logits, from exp(logit), the votes, and the tokens that these go to."""
    return mass.scatter_add(-1, tokens, votes).log()


class Voted(Tensor):
    parts: tuple[Tensor, Tensor, Tensor]
    done: Tensor | None

    @staticmethod
    def of(mass: Tensor, votes: Tensor, tokens: Tensor) -> Tensor:
        self = mass.detach().as_subclass(Voted)
        self.parts, self.done = (mass, votes, tokens), None
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.logsumexp, Tensor.gather) and isinstance(args[0], Voted) and args[0].done is None:
            mass, votes, tokens = args[0].parts
            if args[1:] == (-1,) and kwargs == {"keepdim": True}:  # the total
                return (mass.sum(-1, keepdim=True) + votes.sum(-1, keepdim=True)).log()
            if len(args) == 3 and args[1] == -1 and args[2].shape == (*mass.shape[:-1], 1):  # one token's part of it
                return (mass.gather(-1, args[2]) + (votes * (tokens == args[2])).sum(-1, keepdim=True)).log()
        return func(*_plain(args), **{name: _plain(value) for name, value in (kwargs or {}).items()})


def _plain(value: Any) -> Any:
    if isinstance(value, Voted):
        if value.done is None:  # it is kept, since it may be edited in place
            with torch.enable_grad():
                value.done = add_up(*value.parts)
        return value.done
    return type(value)([_plain(item) for item in value]) if type(value) in (list, tuple) else value
