import copy

import pytest
import torch
from conftest import fit, random_model, take_step, tiny_trainer

import checkpoint
import spectral
from extras.analysis import rescaler as rescaler_figures
from settings import Config
from spectral import Rescaler
from support import scoring


@pytest.fixture
def block():
    """A float64 block whose rescaler holds a far from trivial map."""
    block = random_model().blocks[0]
    block.rescaler = Rescaler(16, 4, 8)
    block.rescaler.observe(torch.randn(500, 16) + torch.randn(16), 1)
    block.rescaler.follow(torch.rand(4, 8) ** 3, 4, 1)
    return block.double().requires_grad_(False)


def line(rescaler, k, coordinates):
    """Points through the mean whose k-th coordinate takes these values."""
    u = rescaler.directions[k]
    return rescaler.mean + (coordinates - u @ rescaler.mean)[:, None] * u


@pytest.mark.parametrize("width", [4, 64])
def test_directions_are_orthonormal(width):
    u = Rescaler(width, 10, 64).directions
    torch.testing.assert_close(u @ u.T, torch.eye(min(10, width)))


def test_closed_form_crossings_match_a_sweep_through_the_real_norm_and_mlp(block):
    rescaler = block.rescaler
    for k, (low, high) in enumerate(rescaler.band.T):
        grid = torch.linspace(low, high, 8 * 2000 + 1, dtype=torch.float64)
        mapped = rescaler(line(rescaler, k, grid))
        on = block.mlp.fc(block.mlp_norm(mapped)) > 0
        at, neuron = (on[1:] != on[:-1]).nonzero().T
        assert len(at) > 10
        seen = mapped[at] @ rescaler.directions[k]
        torch.testing.assert_close(rescaler.crossings(block)[k, neuron], seen, atol=2e-3, rtol=0)
        assert rescaler.density(block, 0)[k].tolist() == torch.bincount(at // 2000, minlength=8).tolist()
        assert rescaler.density(block, 2)[k].sum() == pytest.approx(len(at), rel=0.1)


def test_the_map_is_the_identity_at_the_start():
    rescaler, x = Rescaler(16, 10, 64), torch.randn(50, 16)
    assert torch.equal(rescaler(x), x)
    rescaler.observe(x, 0.1)
    assert torch.equal(rescaler(x), x)


def test_the_map_is_monotone_continuous_and_the_identity_outside_its_band(block):
    rescaler = block.rescaler
    for k, (low, high) in enumerate(rescaler.band.T):
        grid = torch.linspace(low - 2, high + 2, 5000, dtype=torch.float64)
        mapped = rescaler(line(rescaler, k, grid)) @ rescaler.directions[k]
        slopes, outside = mapped.diff() / grid.diff(), (grid < low) | (grid > high)
        assert 0.24 < slopes.min() < 0.8 and 1.2 < slopes.max() < 4.1
        torch.testing.assert_close(mapped[outside], grid[outside], atol=1e-5, rtol=0)  # the directions were float32


def test_the_orthogonal_complement_is_left_alone(block):
    x, u = torch.randn(100, 16).double(), block.rescaler.directions
    moved = block.rescaler(x) - x
    assert moved.norm() > 1 and (moved - moved @ u.T @ u).abs().max() < 1e-5


def test_the_band_holds_98_percent_of_the_data():
    rescaler, x = Rescaler(16, 10, 64), 3 * torch.randn(5000, 16) + 1
    rescaler.observe(x, 0.01)
    torch.testing.assert_close(
        rescaler.band, (x @ rescaler.directions.T).quantile(torch.tensor([0.01, 0.99]), 0), atol=0.02, rtol=0
    )


def test_the_slope_converges_to_a_known_density():
    """Neurons built to switch with density 0.5 + t, for t in [0, 1] along the one direction."""
    block, rescaler = random_model(mlp_ratio=500).blocks[0].requires_grad_(False), Rescaler(16, 1, 16)
    rescaler.directions, rescaler.mean, rescaler.band = (
        torch.eye(16)[:1],
        torch.eye(16)[1],
        torch.tensor([[0.0], [1.0]]),
    )
    block.mlp_norm.weight.fill_(1)
    block.mlp.fc.weight[:, 0] = 1
    block.mlp.fc.weight[:, 1] = 0.5 - (0.25 + 2 * (torch.arange(8000) + 0.5) / 8000).sqrt()
    density = rescaler.density(block, 0)
    for _ in range(800):
        rescaler.follow(density, 4, 0.01)
    torch.testing.assert_close(1 + rescaler.shift.diff()[0], 0.5 + (torch.arange(16) + 0.5) / 16, atol=0.01, rtol=0)


def test_slopes_keep_their_limit_under_a_spike():
    rescaler = Rescaler(16, 1, 64)
    rescaler.follow(100 * torch.eye(64)[20:21], 4, 1)
    slopes = 1 + rescaler.shift.diff()
    assert slopes.max() == pytest.approx(4, rel=0.01) and slopes.min() >= 0.25


def test_gradients(block):
    assert torch.autograd.gradcheck(block.rescaler, (block.rescaler.mean + torch.randn(6, 16)).requires_grad_())


@pytest.mark.parametrize("case", ["constant", "zero", "no crossings", "narrow"])
def test_degenerate_input_gives_no_nan(case):
    cfg = Config(n_embd=4 if case == "narrow" else 16, spectral_start=0)
    model = random_model(n_embd=cfg.n_embd, spectral=True)
    idx = torch.randint(1 if case == "constant" else 37, (4, 12))
    if case == "zero":
        model.wte.weight.data.zero_()
    if case == "no crossings":
        model.blocks[0].mlp.fc.weight.data.zero_()
    for step in range(3):
        spectral.update(model, idx, [0, 1, 0], cfg, step)
    model(idx, idx)[1].backward()
    assert all(t.isfinite().all() for t in [*model.buffers(), *(p.grad for p in model.parameters())])
    assert case != "no crossings" or model.blocks[0].rescaler.shift.abs().max() < 1e-5


def test_only_training_moves_the_maps_and_only_of_blocks_that_ran(toy):
    trainer = tiny_trainer("--spectral", "--program=shuffle", "--max_depth=2", "--spectral_interval=1")
    for step in range(8):
        before = [block.rescaler.shift.clone() for block in trainer.model.blocks]
        order = take_step(trainer)[1]
        for i, block in enumerate(trainer.model.blocks):
            assert torch.equal(block.rescaler.shift, before[i]) == (step < 2 or i not in order)
    for model in trainer.model, trainer.ema:
        before = copy.deepcopy(model.state_dict())
        scoring.token_bits(model, toy.tokens("val"), None, 8)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_averaged_weights_get_the_averaged_map(toy):
    trainer, average = tiny_trainer("--spectral"), 0
    for t in range(8):
        take_step(trainer)
        average += (trainer.model.blocks[1].rescaler.shift - average) * (1 - (1 + t) / (10 + t))
    assert average.abs().max() > 0.1
    torch.testing.assert_close(trainer.ema.blocks[1].rescaler.shift, average)


def test_the_sweep_counts_every_pass_and_moves_only_the_last_token():
    model, context, signs = random_model(), torch.tensor([3, 1, 4, 1]), []
    for block in model.blocks:
        block.mlp.fc.register_forward_hook(lambda _, args, out: signs.append(out[0, -1] > 0))
    for last in 7, 8:
        model(torch.tensor([[3, 1, 4, last]]), order=[1, 0, 1])
    expected = int((torch.cat(signs[:3]) != torch.cat(signs[3:])).sum())
    assert expected and rescaler_figures.sweep(model, context, [1, 0, 1], model.wte.weight[[7, 8, 8]]).tolist() == [
        expected,
        0,
    ]


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.slow
@pytest.mark.draws
def test_any_run_loads_and_draws(toy, on):
    run = fit("run", f"--spectral={on}")
    assert isinstance(checkpoint.load_run(run).model.blocks[0].rescaler, Rescaler) == on
    spectral.main(["run"])
    assert all((run / name).read_bytes().startswith(b"\x89PNG") for name in ("switches.png", "maps.png"))
