"""The model and the rescaler, against plain computations in float64."""

import runpy

import numpy as np
import pytest
import torch
from conftest import ADDITIONS, ROOT, fit, random_model
from pytest import approx

import spectral
from extras.analysis.rescaler import sweep
from model import attend, dropout
from settings import Config


def unit(v):
    return v / np.sqrt(np.mean(v**2) + 1e-6)


def turned(v, position):
    a, b = np.split(unit(v), 2)
    return (a + 1j * b) * np.exp(1j * position / 10_000 ** (np.arange(len(a)) / len(a)))


def cap(v):
    return 30 * np.tanh(v / 30)


def plain_logits(model, text, order):
    """The same network in NumPy, a position and a head at a time, with rotations as complex numbers."""
    w = {name.removesuffix(".weight"): value.numpy() for name, value in model.state_dict().items()}
    config, table = model.config, w.get("wte", w.get("wte.own"))

    def inputs(branch):
        normed, share = [unit(x) * b[branch + "_norm"] for x in xs], b.get(branch + "_mix.share", 0)
        return np.array(normed) * (1 - share) + np.eye(12, k=-1) @ normed * share

    if config.spelling:
        table = table + 0.35 * w["wte.letters"][w["wte.parts"]].sum(1)
    xs = table[text]
    if config.bigrams:
        xs += 0.3 * w["wte.pairs"][(40_507 * np.array([0, *text[:-1]]) + text) % config.bigrams]
    for i in order:
        b = {name.removeprefix(f"blocks.{i}."): value for name, value in w.items()}
        q, k, v = (inputs("attn") @ b["attn.qkv"].T).reshape(-1, 3, 2, 8).swapaxes(0, 1)
        attended = np.zeros_like(v)
        for t, head in np.ndindex(len(text), 2):
            seen = range(t + 1)[-config.window :]
            weights = np.exp([np.vdot(turned(q[t, head], t), turned(k[s, head], s)).real / 8**0.5 for s in seen])
            attended[t, head] = weights @ v[seen, head] / weights.sum()
        xs += attended.reshape(-1, 16) @ b["attn.proj"].T
        xs += np.maximum(inputs("mlp") @ b["mlp.fc"].T, 0) ** 2 @ b["mlp.proj"].T
    states = [unit(x) * w["norm"] for x in xs]
    logits = cap(states @ table.T)
    if config.pointer:
        queries, keys = np.split(states @ w["pointer.qk"].T, 2, axis=1)
        for t, q in enumerate(queries):
            for s in range(t + 1):
                match = q @ keys[s - 1] / len(q) ** 0.5 if s else 0
                for n in range(1, min(s, config.pointer_match) + 1):
                    match += (1 + 0.5 * q[n]) * (text[s - n : s] == text[t + 1 - n : t + 1])
                vote = cap(match - (0.3 + 0.2 * q[0]) * np.log(t - s + 8))
                logits[t, text[s]] = np.logaddexp(logits[t, text[s]], vote)
    return logits


@pytest.mark.parametrize("order", [[2, 0, 0, 1, 2], []])
@pytest.mark.parametrize(
    "changes",
    [{}, ADDITIONS, {"shared_mlp": True, "mix_previous": True}, {"window": 1, "pointer": 6, "pointer_match": 4}],
)
def test_forward_matches_a_plain_computation(order, changes):
    model = random_model(**changes).double()
    model.norm.weight.data *= 10  # for logits that are large enough to be capped
    text = list(map(int, "0001201232012"))  # with matches of each length, and with zeros, which are not padding
    logits, loss = model(model.as_tensor(text[:-1]), model.as_tensor(text[1:]), order)
    expected = torch.tensor(plain_logits(model, text[:-1], order))
    assert logits[0].detach() == approx(expected, abs=1e-4)
    assert loss.item() == approx(-expected.log_softmax(1)[range(12), text[1:]].mean().item(), abs=1e-5)


@pytest.mark.parametrize("changes", [{}, ADDITIONS])
def test_it_is_causal_in_training_too(changes):
    model, idx = random_model(dropout=0.3, attn_dropout=0.3, **changes).train(), torch.randint(36, (2, 12))

    def logits(idx):
        torch.manual_seed(0)
        return model(idx, order=[2, 0, 0])[0]

    for t in range(1, 12):
        change = logits(idx + (torch.arange(12) == t)) - logits(idx)
        assert change[:, t].any() and not change[:, :t].any()


@pytest.mark.parametrize(
    "row, count",
    [("spectral", 10_491_200), ("shuffle_5m", 5_279_456), ("loop_2layer", 3_114_560), ("shared_ffn", 5_279_456)],
)
def test_parameter_counts_are_the_posts(row, count):
    options = runpy.run_path(ROOT / f"config/{row}.py", vars(Config(scale="full")))
    assert sum(map(torch.numel, random_model(**options, vocab_size=2048).parameters())) == count


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    out = dropout(torch.ones(100_000, 8), p)  # the eight in a row come from one random number
    assert out.mean() == approx(1, abs=0.01) and (out == 0).float().mean(0) == approx(p, abs=0.006)
    assert out.T.corrcoef() == approx(np.eye(8), abs=0.015)


def test_attention_with_dropout_is_the_fused_one_when_nothing_drops():
    qkv = torch.randn(3, 1, 2, 600, 8)
    torch.testing.assert_close(attend(*qkv, 1e-9), attend(*qkv, 0))


@torch.no_grad()
def test_the_rescaler_against_a_sweep_through_the_real_mlp():
    block = random_model(spectral=True, spectral_directions=4, spectral_bins=8).double().blocks[0]
    rescaler, x = block.rescaler, torch.randn(5000, 16).double() + torch.randn(16)
    directions = rescaler.directions
    rescaler.observe(x, 0.01)
    assert rescaler(x).equal(x) and directions @ directions.T == approx(np.eye(4), abs=1e-5)
    assert rescaler.band == approx(np.percentile(x @ directions.T, [1, 99], 0), abs=0.02)
    rescaler.follow(torch.rand(4, 8).double() ** 3, 4, 1)
    moved = rescaler(x) - x
    assert moved.norm() > 1 and moved.allclose(moved @ directions.T @ directions, atol=1e-5)
    for k, u in enumerate(directions):
        # Along a line through the mean, with 1,000 points in each bin and in one more bin beyond either end.
        grid = torch.lerp(*rescaler.band[:, k], torch.arange(-1000, 9001).double() / 8000)
        mapped = rescaler(rescaler.mean + (grid - u @ rescaler.mean)[:, None] * u)
        slopes = (mapped @ u).diff() / grid.diff()
        assert 0.24 < slopes.min() and slopes.max() < 4.1
        assert (mapped @ u - grid)[np.r_[:1000, 9000:10_000]] == approx(0, abs=1e-5)
        at, neuron = (block.mlp.fc(block.mlp_norm(mapped)) > 0).diff(dim=0).nonzero().T
        assert rescaler.crossings(block)[k, neuron] == approx(mapped[at] @ u, abs=4e-3)
        assert rescaler.density(block, 0)[k].equal((at // 1000).bincount(minlength=10)[1:9])
    assert torch.enable_grad(torch.autograd.gradcheck)(rescaler, x[:4].requires_grad_())


def test_the_maps_slope_follows_the_density_within_its_limit():
    rescaler, ramp = spectral.Rescaler(16, 2, 64), torch.linspace(0.5, 1.5, 64)
    for _ in range(20):
        rescaler.follow(100 * torch.stack([ramp, torch.eye(64)[20]]), 4, 0.5)
    slopes, spiked = 1 + rescaler.shift.diff()
    assert slopes == approx(ramp, abs=0.01) and spiked.max() == approx(4, rel=0.01) and spiked.min() >= 0.25


@pytest.mark.parametrize("zeroed", ["wte", "blocks.0.mlp.fc"])
def test_degenerate_input_gives_no_nan_and_only_the_blocks_that_ran_are_refitted(zeroed):
    model, idx = random_model(n_embd=4, spectral=True), torch.randint(37, (4, 12))
    model.get_submodule(zeroed).weight.data.zero_()
    spectral.update(model, idx, [0, 1, 0], 100)
    model(idx, idx)[1].backward()
    assert all(t.isfinite().all() for t in [*model.buffers(), *(p.grad for p in model.parameters())])
    assert not model.blocks[2].rescaler.band.any()


@pytest.mark.slow
@pytest.mark.draws
@pytest.mark.parametrize("on", [False, True])
def test_any_run_has_its_switches_and_maps_drawn(toy, on):
    run = fit("run", f"--spectral={on}")
    spectral.main(["run"])
    assert all((run / name).read_bytes().startswith(b"\x89PNG") for name in ("switches.png", "maps.png"))


def test_a_repeated_block_gets_the_sum_of_its_untied_copies_gradients():
    tied, untied, tokens = random_model().double(), random_model().double(), torch.randint(37, (2, 12))
    untied.blocks = torch.nn.ModuleList(random_model().double().blocks[i] for i in (1, 0, 1))
    tied(tokens, tokens, [1, 0, 1])[1].backward()
    untied(tokens, tokens)[1].backward()
    for name, p in tied.blocks[1].named_parameters():
        torch.testing.assert_close(p.grad, sum(block.get_parameter(name).grad for block in untied.blocks[::2]))


def test_the_sweep_counts_the_switches_of_every_pass():
    net, signs = random_model(), []
    for block in net.blocks:
        block.mlp.fc.register_forward_hook(lambda _, args, out: signs.append(out[:, -1] > 0))
    net(torch.tensor([[3, 7], [3, 8]]), order=[1, 0, 1])
    expected = sum((first != second).sum() for first, second in signs)
    assert sweep(net, torch.tensor([3, 1]), [1, 0, 1], net.wte.weight[[7, 8, 8]]).tolist() == [expected, 0]


def test_pairs_are_dropped_whole_and_only_in_training():
    embedding, idx = random_model(bigrams=50, dropout=0.1).wte, torch.randint(37, (1, 4000))
    evaluated, trained = (embedding.train(mode)(idx) - embedding.own(idx) for mode in (False, True))
    kept = trained.any(-1)
    assert kept.float().mean() == pytest.approx(0.9**8, abs=0.03)
    torch.testing.assert_close(trained[kept], evaluated[kept] / 0.9**8, rtol=0.01, atol=1e-6)
