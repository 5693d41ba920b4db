"""Samplers: each draws the order (the post's "program") in which one step runs the blocks.

To add one, write a function like those below, here or in a config file, and train with --program=ITS_NAME.
It may take a third argument, `step`, counted from 0.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.random import Generator

from settings import MAX_DEPTH, Config
from system import InputError

Order = list[int]
Sampler = Callable[..., Order]  # (cfg, rng), or (cfg, rng, step)
SAMPLERS: dict[str, Sampler] = globals().get("SAMPLERS", {})  # reloading this file keeps those of a notebook
ASCENDING = {"loop_in_place", "sorted"}  # these repeat a block in place (0, 0, 1, 1), and are evaluated that way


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


def draw(cfg: Config, rng: Generator, step: int | None = None) -> Order:
    """An order from the run's sampler, by default as at the last step."""
    if cfg.program not in SAMPLERS:
        raise InputError(f"there is no program {cfg.program!r}; define it, or choose from {', '.join(SAMPLERS)}")
    function, step = SAMPLERS[cfg.program], cfg.max_iters - 1 if step is None else step
    order = function(cfg, rng, step) if _takes_step(function) else function(cfg, rng)
    if order is None:
        raise InputError(f"the sampler {cfg.program} returned None; have it return a list of block indices")
    return checked([int(i) for i in islice(order, MAX_DEPTH + 1)], cfg.n_layer)


@functools.cache
def _takes_step(function: Sampler) -> bool:
    third = inspect.getfullargspec(inspect.unwrap(function)).args[2:3]
    if third not in ([], ["step"]):
        raise InputError(f"a sampler's third argument must be called step; rename {third[0]} in {function.__name__}")
    return bool(third)


def checked(order: Order, n_layer: int) -> Order:
    if len(order) > MAX_DEPTH:
        raise InputError(f"an order may list at most {MAX_DEPTH:,} blocks; give a lower max_depth or max_loops")
    for i in order:
        if not 0 <= i < n_layer:
            raise InputError(f"block index {i} is out of range; this model's blocks are 0 to {n_layer - 1}")
    return order


def parse(text: str, n_layer: int) -> Order:
    """An order as --order takes it."""
    if not all(part.strip().removeprefix("-").isdecimal() for part in text.split(",")):
        raise InputError(f"an order is block indices with commas between, such as 0,1,1,5, not {text!r}")
    return checked([int(part) for part in text.split(",")], n_layer)


def show(order: Order, n_layer: int) -> str:
    """An order as --order takes it or, if it is the baseline's looped, more briefly."""
    loops = len(order) // n_layer
    if loops > 1 and order == list(range(n_layer)) * loops:
        return f"{show(order[:n_layer], n_layer)} looped {loops} times"
    return ",".join(map(str, order))


# ---- The orders that a run is evaluated in ----

_DEPTH_DRAWS = 1000
SAMPLED_CANDIDATES = 3
ENSEMBLE_DEPTHS = 3
KEPT_DRAWS = 334 * ENSEMBLE_DEPTHS  # sampled orders in a checkpoint, so that using it never runs the sampler's code


def over_the_run(cfg: Config) -> list[Order]:
    """Many orders, from the first step to the last."""
    rng = np.random.default_rng(0)
    steps = [(cfg.max_iters - 1) * i // (_DEPTH_DRAWS - 1) for i in range(_DEPTH_DRAWS)]
    return [draw(cfg, rng, step) for step in steps]


def depths(cfg: Config) -> list[int]:
    """Measured, so that a sampler need not declare its depth."""
    return list(map(len, over_the_run(cfg)))


def looped(cfg: Config, depth: int) -> list[Order]:
    """The baseline's order, looped 1, 2, ... times up to this depth, in the manner of the run's sampler."""
    orders = [list(range(cfg.n_layer)) * loops for loops in range(1, max(1, depth // cfg.n_layer) + 1)]
    return list(map(sorted, orders)) if cfg.program in ASCENDING else orders


def candidates(cfg: Config) -> tuple[list[Order], list[Order]]:
    """The orders that compete on val, as in the post: the looped baseline at each depth, and a few of the sampler's."""
    if cfg.eval_order:
        return [], [parse(cfg.eval_order, cfg.n_layer)]
    loops, rng = looped(cfg, max(depths(cfg))), np.random.default_rng(0)
    sampled: list[Order] = []
    for _ in range(10 * SAMPLED_CANDIDATES):  # a sampler may have only one order, or a few
        if (order := draw(cfg, rng)) not in loops + sampled:
            sampled.append(order)
    return loops, sampled[:SAMPLED_CANDIDATES]


def ensemble(cfg: Config, count: int) -> list[Order]:
    """Orders from the run's sampler. Shuffles take 1/2, 3/4 and all of max_depth in turn."""
    rng = np.random.default_rng(0)
    lengths = [max(cfg.min_depth, cfg.max_depth * quarters // 4) for quarters in (2, 3, 4)]
    fixed = [replace(cfg, min_depth=n, max_depth=n) for n in lengths]
    return [draw(fixed[i % ENSEMBLE_DEPTHS], rng) for i in range(count)]
