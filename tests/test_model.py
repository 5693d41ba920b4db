import copy

import numpy as np
import pytest
import torch
from conftest import ADDITIONS, config, random_model, tokenizer_of_size

import checkpoint
from extras.recipe.additions import RichEmbedding
from settings import Config
from support.kernels import attend, dropout


def plain_logits(model, tokens, order):
    """The same network in NumPy, a position and a head at a time, with rotations as complex numbers."""
    w = {name: value.double().numpy() for name, value in model.state_dict().items()}
    heads = model.config.n_head

    def unit(v):
        return v / np.sqrt(np.mean(v**2) + 1e-6)

    def turned(v, position):
        half = len(v) // 2
        return (v[:half] + 1j * v[half:]) * np.exp(1j * position / 10_000 ** (np.arange(half) / half))

    def mixed_in(vs, share):
        return [(1 - share) * v + share * (vs[t - 1] if t else 0) for t, v in enumerate(vs)]

    def cap(v):
        return 30 * np.tanh(v / 30)

    table = w.get("wte.weight", w.get("wte.own.weight"))
    if model.config.spelling:
        table = table + 0.35 * w["wte.letters.weight"][w["wte.parts"].astype(int)].sum(1)
    xs = [table[token] for token in tokens]
    for t in range(len(xs)) if model.config.bigrams else []:
        pair = 40_507 * (int(tokens[t - 1]) if t else 0) + int(tokens[t])
        xs[t] = xs[t] + 0.3 * w["wte.pairs.weight"][pair % model.config.bigrams]
    for i in order:
        b = {name.removeprefix(f"blocks.{i}.").removesuffix(".weight"): value for name, value in w.items()}
        inputs = mixed_in([unit(x) * b["attn_norm"] for x in xs], b.get("attn_mix.share", 0))
        qkv = [(b["attn.qkv"] @ v).reshape(3, heads, -1) for v in inputs]
        for t in range(len(xs)):
            mixed, seen = [], range(t + 1)[-model.config.window :]
            for h in range(heads):
                query = turned(unit(qkv[t][0, h]), t)
                scores = [np.vdot(query, turned(unit(qkv[s][1, h]), s)).real for s in seen]
                weights = np.exp(np.array(scores) / np.sqrt(2 * len(query)))
                mixed.append(weights @ [qkv[s][2, h] for s in seen] / weights.sum())
            xs[t] = xs[t] + b["attn.proj"] @ np.concatenate(mixed)
        inputs = mixed_in([unit(x) * b["mlp_norm"] for x in xs], b.get("mlp_mix.share", 0))
        xs = [x + b["mlp.proj"] @ np.maximum(b["mlp.fc"] @ v, 0) ** 2 for x, v in zip(xs, inputs, strict=True)]
    states = [unit(x) * w["norm.weight"] for x in xs]
    logits = np.array([cap(table @ state) for state in states])
    if model.config.pointer:
        queries, keys = np.split(states @ w["pointer.qk.weight"].T, 2, axis=1)
        for t, q in enumerate(queries):
            for s in range(t + 1):
                match = q @ keys[s - 1] / np.sqrt(len(q)) if s else 0
                for n in range(1, min(s, model.config.pointer_match) + 1):
                    if list(tokens[s - n : s]) == list(tokens[t + 1 - n : t + 1]):
                        match += 1 + 0.5 * q[n]
                vote = cap(match - (0.3 + 0.2 * q[0]) * np.log(t - s + 8))
                logits[t, tokens[s]] = np.logaddexp(logits[t, tokens[s]], vote)
    return logits


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"shared_mlp": True, "mix_previous": True},
        {"shared_mlp": True},
        ADDITIONS,
        {"window": 5},
        {"window": 1},
        {"bigrams": 9},
    ],
)
@pytest.mark.parametrize("order", [None, [2, 0, 0, 1, 2], []])
def test_forward_matches_a_plain_float64_computation(order, changes):
    model = random_model(**changes).double()
    model.norm.weight.data *= 10  # large enough logits for the cap to matter
    tokens = torch.randint(8, (1, 13))  # so few that they recur, and get the pointer's votes
    logits, loss = model(tokens[:, :-1], tokens[:, 1:], order)
    expected = plain_logits(model, tokens[0, :-1], range(3) if order is None else order)
    np.testing.assert_allclose(logits[0].detach(), expected, atol=1e-4)
    nats = np.log(np.exp(expected).sum(1)) - expected[np.arange(12), tokens[0, 1:]]
    assert loss.item() == pytest.approx(nats.mean(), abs=1e-5)


@pytest.mark.parametrize("text", [[0, 0, 0, 0, 0, 0, 0], [0, 1, 2, 0, 1, 2, 3, 2, 0, 1, 2, 3]])
def test_the_pointer_favours_each_length_of_exact_match_and_none_with_the_padding(text):
    model = random_model(pointer=6, pointer_match=4).double()
    logits, _ = model(torch.tensor(text))
    np.testing.assert_allclose(logits[0].detach(), plain_logits(model, text, range(3)), atol=1e-4)


@pytest.mark.parametrize("changes", [{}, ADDITIONS])
@pytest.mark.parametrize("attn_dropout", [0, 0.3])
def test_causal_under_random_programs(attn_dropout, changes):
    model, rng = random_model(attn_dropout=attn_dropout, **changes).train(), np.random.default_rng(0)
    for position in range(1, 12):
        order, tokens = rng.integers(3, size=rng.integers(1, 9)), torch.randint(36, (2, 12))
        changed, outputs = tokens.clone(), []
        changed[:, position] += 1
        for idx in tokens, changed:
            torch.manual_seed(position)
            outputs.append(model(idx, order=order)[0])
        assert torch.equal(outputs[0][:, :position], outputs[1][:, :position])
        assert not torch.allclose(outputs[0][:, position], outputs[1][:, position])


def test_the_trunk_run_in_two_parts_is_the_trunk_run_whole_in_training_too():
    model, x = random_model(dropout=0.3, attn_dropout=0.3).train(), torch.randn(2, 12, 16)
    torch.manual_seed(1)
    whole = model.trunk(x, [2, 0, 1, 1])
    torch.manual_seed(1)
    assert torch.equal(model.trunk(model.trunk(x, [2, 0]), [1, 1]), whole)
    idx = torch.randint(37, (2, 12))
    assert not torch.equal(model(idx, order=[])[0], model(idx, order=[])[0])  # the embeddings are still dropped


def test_tokens_share_rows_by_their_spelling():
    spellings = [b"ROMEO", b" Romeo", b" sing", b" bring", b"\xc3"]
    embedding = RichEmbedding(Config(spelling=True), torch.zeros(5, 16), spellings)
    shared = (embedding.parts[:, None] == embedding.parts).sum(-1)
    assert shared[0].tolist() == [8, 6, 1, 0, 0]  # all but kind and length; the length alone
    assert shared[2, 3] == 4  # three endings, and the kind


def test_pairs_are_dropped_whole_and_only_in_training():
    embedding, idx = random_model(bigrams=50, dropout=0.1).wte, torch.randint(37, (1, 4000))
    scored, trained = (embedding.train(mode)(idx) - embedding.own(idx) for mode in (False, True))
    kept = trained.any(-1)
    assert scored.all() and kept.float().mean() == pytest.approx(0.9**8, abs=0.03)
    torch.testing.assert_close(trained[kept], scored[kept] / 0.9**8, rtol=0.01, atol=1e-6)


def test_a_repeated_block_gets_the_sum_of_its_untied_copies_gradients():
    tied, order, tokens = random_model().double(), [1, 0, 1, 1], torch.randint(37, (2, 12))
    untied = copy.deepcopy(tied)
    untied.blocks = torch.nn.ModuleList(copy.deepcopy(tied.blocks[i]) for i in order)
    untied.config.n_layer, untied.order = 4, range(4)
    tied(tokens, tokens, order)[1].backward()
    untied(tokens, tokens)[1].backward()
    for name, p in tied.blocks[1].named_parameters():
        torch.testing.assert_close(p.grad, sum(untied.blocks[i].get_parameter(name).grad for i in (0, 2, 3)))
    assert all(p.grad is None for p in tied.blocks[2].parameters())


@pytest.mark.parametrize(
    "row, count",
    [(row, 10_491_200) for row in ("baseline", "spectral", "loop", "shuffle")]
    + [("shuffle_5m", 5_279_456), ("loop_2layer", 3_114_560), ("shared_ffn", 5_279_456)],
)
def test_parameter_counts_are_the_posts(row, count):
    model = checkpoint.build_model(config(f"config/{row}.py", "--scale=full"), tokenizer_of_size(2048))
    assert sum(p.numel() for p in model.parameters()) == count


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    out = dropout(torch.ones(800_001), p)
    assert out.mean() == pytest.approx(1, abs=0.01) and len(out.unique()) == 2
    lanes = (out[:-1] == 0).view(-1, 8).T.float()  # the eight cut from one draw
    assert lanes.mean(1).tolist() == pytest.approx([p] * 8, abs=0.006)
    assert (torch.corrcoef(lanes) - torch.eye(8)).abs().max() < 0.015


@pytest.mark.parametrize("length", [7, 600])
def test_attention_with_dropout_is_the_fused_one_when_nothing_drops(length):
    q, k, v = torch.randn(3, 1, 2, length, 8)
    torch.testing.assert_close(attend(q, k, v, 1e-9), attend(q, k, v, 0))


@pytest.mark.parametrize("index", [-1, 3])
def test_a_block_out_of_range_is_refused(index):
    with pytest.raises(ValueError, match="0 to 2"):
        random_model()(torch.zeros(1, 4, dtype=torch.long), order=[index])
