import math

import numpy as np
import pytest
import torch
from conftest import ADDITIONS, random_model, tokenizer_of_size

import checkpoint
from extras.recipe import adapt, reuse
from settings import Config
from support import scoring

ORDER = [2, 0, 2]


@pytest.fixture(autouse=True)
def eager_learner(monkeypatch):
    """A rate at which any leak would show, and a cache small enough to overflow."""
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.01)
    monkeypatch.setattr(adapt, "CACHE_TOKENS", 20)


def text(n, seed=0):
    return np.random.default_rng(seed).integers(37, size=n)


def distributions(model, tokens, stride=5):
    """Row i predicts token i + 1."""
    spans = list(scoring.windows(len(tokens), 12, stride))
    return torch.cat([probs for probs, _ in adapt.predictions(model, tokens, ORDER, spans)])


@pytest.mark.parametrize("changes", [{}, ADDITIONS, ADDITIONS | {"window": 1}])
@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.slow), 5, 12])
def test_a_token_changes_neither_its_own_prediction_nor_an_earlier_one(stride, changes):
    model, tokens = random_model(**changes), text(45)
    before = distributions(model, tokens, stride)
    torch.testing.assert_close(before.sum(dim=1), torch.ones(44))
    assert before.min() > 0
    for i in 1, 2, 12, 13, 15, 17, 38, 43:
        changed = tokens.copy()
        changed[i] = (tokens[i] + 1) % 37
        after = distributions(model, changed, stride)
        assert torch.equal(after[:i], before[:i]) and not torch.equal(after[i], before[i])


def test_a_long_context_changes_nothing_but_how_far_the_pointer_sees(monkeypatch):
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.0)
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.0)
    model, tokens = random_model(**ADDITIONS), text(60)
    static = scoring.token_bits(model, tokens, ORDER, 3, 40)
    np.testing.assert_allclose(adapt.adaptive_bits(model, tokens, ORDER, 3, [0], 40), static, atol=1e-4)


def test_a_stretch_is_scored_before_it_is_learnt_from(monkeypatch):
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.0)
    model, tokens = random_model(), np.tile(text(12), 8)
    static, adaptive = (
        scoring.token_bits(model, tokens, ORDER, 12),
        adapt.adaptive_bits(model, tokens, ORDER, 12, [0]),
    )
    np.testing.assert_allclose(adaptive[:13], static[:13], atol=1e-4)
    assert adaptive[-12:].sum() < 0.5 * static[-12:].sum()


@pytest.mark.parametrize(
    "changes, order", [({"window": 2, "mix_previous": True}, [1, 0]), (ADDITIONS | {"bigrams": 0}, [])]
)
def test_reusing_old_states_loses_nothing_until_the_weights_move(monkeypatch, changes, order):
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.0)
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.0)
    model, tokens = random_model(**changes), text(50)
    static = scoring.token_bits(model, tokens, order, 3)
    np.testing.assert_allclose(adapt.adaptive_bits(model, tokens, order, 3, [0]), static, atol=1e-4)


def test_the_cache_matches_a_plain_loop_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(adapt, "CACHE_SHARPNESS", 25.0)
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.12)
    cache = adapt.Cache(random_model())
    hidden, targets, probs = torch.randn(40, 16), torch.randint(37, (40,)), torch.rand(40, 37).softmax(1)
    mixed = torch.cat(
        [cache.mix(*parts) for parts in zip(*(t.split(8) for t in (probs, hidden, targets)), strict=True)]
    )
    assert len(cache.keys) == 20 and torch.equal(mixed[0], probs[0])
    for i in range(1, 40):
        votes = torch.zeros(37, dtype=torch.float64)
        for j in range(max(0, i // 8 * 8 - 20), i):
            votes[targets[j]] += math.exp(25 * torch.cosine_similarity(hidden[i], hidden[j], dim=0))
        torch.testing.assert_close(mixed[i], 0.88 * probs[i] + 0.12 * (votes / votes.sum()).float())


@pytest.mark.parametrize("changes", [{}, ADDITIONS])
def test_random_tokens_score_no_better_than_their_entropy(changes):
    cfg = Config(n_layer=3, n_head=2, n_embd=16, block_size=12, **changes)
    model = checkpoint.build_model(cfg, tokenizer_of_size(37)).eval()  # nearly uniform, so any leak takes it below
    bits = adapt.adaptive_bits(model, text(1500), ORDER, 12, [0])[1:]
    assert math.log2(37) < bits.mean() < math.log2(37) + 0.5


def test_each_work_starts_afresh_and_the_model_is_untouched():
    model, first, second = random_model(), text(30), text(40, seed=1)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    both = adapt.adaptive_bits(model, np.concatenate([first, second]), ORDER, 5, [0, 30])
    alone = adapt.adaptive_bits(model, np.concatenate([first[-1:], second]), ORDER, 5, [0])
    assert both[0] == 0 and both[1:].all() and np.array_equal(both[30:], alone[1:])
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_recipe_as_it_stands_takes_the_shortcut_even_with_the_rounding_of_tf32():
    model = random_model(block_size=32, **ADDITIONS)
    assert reuse.holds(model, ORDER)
    model.register_forward_hook(lambda _, args, output: (output[0] + 3e-3 * torch.rand_like(output[0]), None))
    assert reuse.holds(model, ORDER)


def test_no_backward_pass_follows_the_last_segment(monkeypatch):
    passes, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: passes.append(backward(loss)))
    adapt.adaptive_bits(random_model(), text(37), ORDER, 12, [0])
    assert len(passes) == 2  # between three segments
