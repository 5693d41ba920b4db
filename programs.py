"""Samplers: each draws the order (the post's "program") in which one step runs the blocks.

To add one, write a function like those below and train with --program=ITS_NAME.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from cli import InputError
from settings import Config

Order = list[int]
Sampler = Callable[[Config, Generator], Order]
SAMPLERS: dict[str, Sampler] = {}
ASCENDING = {"loop_in_place", "sorted"}  # these repeat a block in place (0, 0, 1, 1), and are scored so


def sampler(function: Sampler) -> Sampler:
    SAMPLERS[function.__name__.rstrip("_")] = function
    return function


@sampler
def stack(cfg: Config, rng: Generator) -> Order:
    return list(range(cfg.n_layer))


@sampler
def loop(cfg: Config, rng: Generator) -> Order:
    return stack(cfg, rng) * int(rng.integers(cfg.min_loops, cfg.max_loops + 1))


@sampler
def loop_in_place(cfg: Config, rng: Generator) -> Order:
    return sorted(loop(cfg, rng))


@sampler
def shuffle(cfg: Config, rng: Generator) -> Order:
    depth = rng.integers(cfg.min_depth, cfg.max_depth + 1)
    return rng.integers(cfg.n_layer, size=depth).tolist()


@sampler
def sorted_(cfg: Config, rng: Generator) -> Order:
    return sorted(shuffle(cfg, rng))


@sampler
def permute(cfg: Config, rng: Generator) -> Order:
    return rng.permutation(cfg.n_layer).tolist()


@sampler
def layerdrop(cfg: Config, rng: Generator) -> Order:
    return [i for i in range(cfg.n_layer) if rng.random() >= cfg.layerdrop]


def draw(cfg: Config, rng: Generator) -> Order:
    if cfg.program not in SAMPLERS:
        raise InputError(f"there is no program {cfg.program!r}; choose from {', '.join(SAMPLERS)}")
    return checked([int(i) for i in SAMPLERS[cfg.program](cfg, rng)], cfg.n_layer)


def checked(order: Order, n_layer: int) -> Order:
    for i in order:
        if not 0 <= i < n_layer:
            raise InputError(f"block index {i} is out of range; this model's blocks are 0 to {n_layer - 1}")
    return order


def parse(text: str, n_layer: int) -> Order:
    """An order as --order takes it."""
    if not all(part.strip().removeprefix("-").isdecimal() for part in text.split(",")):
        raise InputError(f"an order is block indices with commas between, such as 0,1,1,5, not {text!r}")
    return checked([int(part) for part in text.split(",")], n_layer)


def show(order: Order) -> str:
    return ",".join(map(str, order))


def depths(cfg: Config) -> list[int]:
    """The lengths of many draws, so that a sampler need not declare how deep it goes."""
    rng = np.random.default_rng(0)
    return [len(draw(cfg, rng)) for _ in range(1000)]


def looped(cfg: Config, loops: int) -> Order:
    """The plain stack repeated, in the manner of this run's sampler."""
    order = list(range(cfg.n_layer)) * loops
    return sorted(order) if cfg.program in ASCENDING else order


def candidates(cfg: Config) -> list[Order]:
    """The orders that a run's own is chosen from: 1, 2, ... loops, up to the depth it trains at."""
    return [looped(cfg, loops) for loops in range(1, max(1, max(depths(cfg)) // cfg.n_layer) + 1)]


def typical(cfg: Config) -> Order:
    """The candidate that is scored during training: the one at half the greatest depth."""
    orders = candidates(cfg)
    return orders[(len(orders) - 1) // 2]


def ensemble(cfg: Config, count: int, seed: int = 0) -> list[Order]:
    """Orders from the run's sampler. Shuffles take 1/2, 3/4 and all of max_depth in turn."""
    rng = np.random.default_rng(seed)
    lengths = [max(cfg.min_depth, cfg.max_depth * (2 + i % 3) // 4) for i in range(count)]
    return [draw(replace(cfg, min_depth=n, max_depth=n), rng) for n in lengths]
