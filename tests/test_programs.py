from collections import Counter

import numpy as np
import pytest

import programs
from settings import Config
from support.cli import InputError

STACK = list(range(8))


def draws(program, count=6000, **keys):
    rng = np.random.default_rng(0)
    return [programs.draw(Config(program=program, **keys), rng) for _ in range(count)]


def assert_uniform(values, support):
    counts = Counter(values)
    assert set(counts) == set(support)
    expected = counts.total() / len(counts)
    assert all(abs(count - expected) < 4.5 * expected**0.5 for count in counts.values())


def test_stack():
    assert draws("stack", 5) == [STACK] * 5


def test_loop():
    assert_uniform(map(tuple, draws("loop")), [tuple(STACK * k) for k in (1, 2, 3, 4)])
    assert_uniform(map(len, draws("loop", n_layer=2, min_loops=2, max_loops=16)), range(4, 33, 2))


def test_loop_in_place():
    assert_uniform(map(tuple, draws("loop_in_place")), [tuple(np.repeat(STACK, k)) for k in (1, 2, 3, 4)])


def test_shuffle():
    orders = draws("shuffle")
    assert_uniform(map(len, orders), range(4, 33))
    assert_uniform((tuple(order[-2:]) for order in orders), [(a, b) for a in STACK for b in STACK])
    assert np.mean([len(set(order)) < 8 for order in orders]) == pytest.approx(0.59, abs=0.02)


def test_sorted_is_shuffles_draw_in_order():
    assert draws("sorted", 100) == [sorted(order) for order in draws("shuffle", 100)]


def test_permute():
    orders = draws("permute", n_layer=3)
    assert_uniform(map(tuple, orders), [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])


def test_layerdrop():
    assert_uniform(map(tuple, draws("layerdrop", n_layer=2, layerdrop=0.5)), [(), (0,), (1,), (0, 1)])
    assert np.mean([len(order) for order in draws("layerdrop")]) == pytest.approx(0.8 * 8, abs=0.05)


def test_candidates_follow_the_samplers_manner_and_depth():
    for name in "stack", "permute", "layerdrop":
        assert programs.candidates(Config(program=name)) == [STACK]
    for name in "loop", "shuffle":
        assert programs.candidates(Config(program=name)) == [STACK * k for k in (1, 2, 3, 4)]
    for name in "loop_in_place", "sorted":
        assert programs.candidates(Config(program=name)) == [sorted(STACK * k) for k in (1, 2, 3, 4)]


def test_a_new_sampler_is_one_function(monkeypatch):
    monkeypatch.setattr(programs, "SAMPLERS", dict(programs.SAMPLERS))

    @programs.sampler
    def there_and_back(cfg, rng):
        return STACK + STACK[::-1]

    assert programs.candidates(Config(program="there_and_back")) == [STACK, STACK * 2]
    with pytest.raises(InputError, match="out of range"):
        draws("there_and_back", n_layer=4)


def test_the_ensemble_takes_the_three_depths_in_turn():
    assert [len(order) for order in programs.ensemble(Config(program="shuffle"), 5)] == [16, 24, 32, 16, 24]
