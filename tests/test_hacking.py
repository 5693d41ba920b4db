"""A change to the code takes effect, or is refused: docs/hacking.md's examples, and others of their kinds."""

import json
import math
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ADDED,
    ROOT,
    TINY,
    after_step,
    assert_same_run,
    config,
    copy_of_the_code,
    fit,
    load,
    random_model,
    result,
    resume,
    script,
    take_step,
    tiny_trainer,
    tokenizer_of_size,
)

import checkpoint
import compare
import evaluate
import programs
import reproduce
import sample
import train
from extras.recipe import adapt
from model import GPT, Block
from settings import Config
from support import configurator, generation, ranks, scoring, source
from support import log as runlog
from support.cli import InputError
from support.validation import Validation

PAGE = (ROOT / "docs/hacking.md").read_text("utf-8")
SAMPLER, FROM_PYTHON = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture
def code():
    """A copy of the scripts, to edit."""
    return copy_of_the_code("code")


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert text.count(old) == 1, old
    path.write_text(text.replace(old, new), "utf-8")


def own_sampler(body):
    Path("mine.py").write_text(f"from programs import loop, sampler\nprogram = 'mine'\n@sampler\ndef mine{body}\n")
    return "mine.py"


@pytest.mark.slow
def test_the_three_examples_train_together(toy, code):
    for hunk in "".join(re.findall(r"```diff\n(.*?)```", PAGE, re.S)).split("--- ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        edit(code / name.strip(), *("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"))
    Path("widening.py").write_text(SAMPLER)
    done = script(code / "train.py", "widening.py", *TINY, "--gate", "--out_dir=run")
    assert done.returncode == 0, done.stderr
    assert all(abs(load("run/best.pt")["model"][f"blocks.{i}.gate"] - 1) > 1e-3 for i in range(3))
    assert runlog.read(Path("run"))[-1]["early"] > 0
    with pytest.raises(InputError, match=r"options that this code lacks \(gate\).*source.sample.py run$") as error:
        checkpoint.load_run("run")
    subprocess.run(shlex.split(str(error.value).rpartition(": ")[2]) + ["--max_new_tokens=3"], check=True)


def test_the_python_example(toy, monkeypatch, capsys):
    run = train.run
    monkeypatch.setattr(
        train, "run", lambda file, **keys: run(file, *TINY, **keys | {"dataset": "toy", "max_iters": 3})
    )
    exec(FROM_PYTHON, scope := {})
    assert re.search(r"^\d+\.\d+ The \S", capsys.readouterr().out, re.M)
    trained = scope["run"]
    bits = sum(bits for _, bits in trained.token_bits(toy.tokenizer.decode(toy.tokens("val"))))
    assert bits / toy.meta["val_bytes"] == pytest.approx(result(trained.path.parent)["val_bpb"])
    with pytest.raises(InputError, match="did you mean 'dropout'"):
        run(dropuot=0.1)


@pytest.mark.parametrize("flags", ["", ADDED])
def test_an_edit_to_forward_reaches_training_scoring_and_sampling(toy, monkeypatch, flags):
    def forward(self, idx, targets=None, order=None):  # all but token 65 are ruled out
        logits = 0 * self.predict(self.trunk(self.wte(idx), order), idx) + 50 * (torch.arange(280) == 65)
        return logits, None if targets is None else self.loss(logits, targets)

    monkeypatch.setattr(GPT, "forward", forward)
    run = checkpoint.load_run(fit("run", *flags.split()))
    assert runlog.read(Path("run"))[-1]["loss"] == pytest.approx(50)
    expected = 50 / math.log(2) * (toy.meta["val_tokens"] - 1) / toy.meta["val_bytes"]
    assert result("run")["val_bpb"] == pytest.approx(expected)
    assert adapt.adaptive_bits(run.model, toy.tokens("val")[:9], None, 8, [0])[1] == pytest.approx(50 / math.log(2))
    assert run.generate(max_new_tokens=3) == "AAA"


def test_every_parameter_is_trained_and_every_buffer_reaches_the_scored_model(toy, monkeypatch):
    class Hacked(GPT):
        def __init__(self, config):
            super().__init__(config)
            self.wpe = torch.nn.Embedding(16, 16)
            self.extra = torch.nn.ParameterList(torch.ones(shape) for shape in [(), (1, 1, 16), (1, 16)])
            self.batch_norm = torch.nn.BatchNorm1d(16)

        def trunk(self, x, order=None):
            x = (x + self.wpe.weight[: x.size(1)]) * self.extra[0] + self.extra[1] * self.extra[2]
            return super().trunk(self.batch_norm(x.mT).mT, order)

    monkeypatch.setattr("model.GPT", Hacked)
    trainer = tiny_trainer("--weight_decay=0")
    before = {name: value.clone() for name, value in trainer.ema.state_dict().items()}
    for _ in range(3):
        take_step(trainer)
    assert [name for name, value in trainer.ema.state_dict().items() if torch.equal(value, before[name])] == []
    muon, adamw = ({p for group in o.param_groups for p in group["params"]} for o in trainer.optimizers)
    assert {trainer.model.wpe.weight, *trainer.model.extra} <= adamw and not muon & adamw


def test_a_logged_term_is_the_mean_over_micro_batches(toy, monkeypatch):
    def losses(*args, plain=train.losses):
        terms = plain(*args)
        return terms | {"twice": 2 * terms["loss"]} if args[-1] >= 8 else terms  # a column may begin late

    monkeypatch.setattr(train, "losses", losses)
    rows = runlog.read(fit("run", "--micro_batch_size=3"))
    assert [row.get("twice", 0) / row["loss"] for row in rows] == pytest.approx([0] * 8 + [2] * 4)


@pytest.mark.parametrize("where", ["config", "programs.py"])
def test_a_sampler_is_scored_in_its_own_order_when_the_checkpoint_is_chosen_too(toy, monkeypatch, where):
    def backwards(cfg, rng):
        return [2, 1, 0]

    monkeypatch.setitem(programs.SAMPLERS, "shuffle", backwards)  # as if it had been edited in place
    flag = own_sampler("(cfg, rng): return [2, 1, 0]") if where == "config" else "--program=shuffle"
    found = result(fit("run", flag, "--max_iters=60", "--eval_interval=60", "--dropout=0", "--muon_lr=0.05"))
    run, val = checkpoint.load_run("run"), toy.tokens("val")
    own = scoring.bpb(scoring.token_bits(run.model, val, [2, 1, 0], 16), val, toy.tokenizer)
    assert found["order"] == run.order == [2, 1, 0] and found["best_bpb"] == own < found["val_bpb_by_loops"][0]


def test_eval_order_overrides_the_choice(toy):
    assert result(fit("run", "--program=shuffle", "--eval_order=1,1"))["order"] == [1, 1]


def test_a_sampler_in_a_config_file_gets_the_step_and_outlives_the_file(toy, monkeypatch, capsys):
    file = own_sampler("(cfg, rng, step): return loop(cfg, rng)[2:3] * (1 + step // _span)\n_span = max_iters // 500")
    whole = fit("whole", file)
    assert [row["depth"] for row in runlog.read(whole)] == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        after_step(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        fit("cut", file)
    Path(file).unlink()
    del programs.SAMPLERS["mine"]
    assert_same_run(whole, resume("cut"))
    del programs.SAMPLERS["mine"]
    capsys.readouterr()
    evaluate.main(["cut", "--programs", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["orders"] == [[2] * 4] * 2 and result("cut")["changes"] == []


def test_a_third_argument_with_a_default_is_not_the_step():
    assert programs.draw(config(own_sampler("(cfg, rng, depth=2): return [0] * depth")), None) == [0, 0]


def test_a_plain_field_is_a_key_that_the_model_sees():
    @dataclass
    class Mine(Config):
        strength: float = 0

    flags = configurator.parse_args(Mine, ["--strength=-0.5"])[1]
    model = checkpoint.build_model(Mine(**flags, n_layer=1), tokenizer_of_size(256))
    assert model.config.strength == -0.5 and "--strength=0" in configurator.describe(Mine)


def test_weights_that_do_not_fit_the_code_are_named(run):
    state = load(run / "best.pt")
    torch.save(state | {"model": state["model"] | {"gate": torch.ones(())}}, "hacked.pt")
    with pytest.raises(InputError, match="does not fit.*gate"):
        checkpoint.load_run("hacked.pt")


@pytest.mark.parametrize(
    "old, new, counts",
    [("h * h", "h", True), ("h * h", "(h*h)  # squared\n", False), ("The post's GPT", "A tiny GPT", False)],
)
def test_the_digest_follows_the_syntax_tree(old, new, counts):
    code = (ROOT / "model.py").read_bytes()
    assert old.encode() in code
    assert (source.digest(code) != source.digest(code.replace(old.encode(), new.encode()))) == counts


def test_a_run_keeps_its_source_with_its_config_files_and_their_modules(toy, monkeypatch):
    Path("hacks").mkdir()
    Path("hacks/layers.py").write_text("n = 2")
    Path("mine.py").write_text("import hacks.layers as _layers\nn_head = _layers.n")
    monkeypatch.syspath_prepend(".")
    kept = fit("run", "config/loop.py", "mine.py") / "source"
    del sys.modules["hacks"], sys.modules["hacks.layers"]
    files = {path.relative_to(kept).as_posix(): path.read_bytes() for path in kept.rglob("*.py")}
    assert files["model.py"] == (ROOT / "model.py").read_bytes()
    assert {"sample.py", "support/muon.py", "config/cpu.py", "config/mine.py", "hacks/layers.py"} < set(files)

    def code_hash(layers):
        Path("hacks/layers.py").write_text(layers)
        return source.code_hash([Path("mine.py")], Config())

    assert result("run")["code"] == code_hash("n = 2  # heads") != code_hash("n = 4")
    loop, shuffle = (source.code_hash([ROOT / f"config/{name}.py"], Config()) for name in ("loop", "shuffle"))
    assert loop == shuffle  # they only set options


@pytest.mark.parametrize("gain, chosen", [(0.019, False), (0.021, True)])
def test_a_sampled_order_replaces_the_looped_baseline_only_by_the_margin(toy, monkeypatch, gain, chosen):
    def token_bits(model, tokens, order, *args, **options):
        return toy.tokenizer.token_bytes[tokens] * (2 - gain * (order not in judge.looped))

    judge = Validation(config(*TINY, "--program=shuffle"), toy)
    monkeypatch.setattr(scoring, "token_bits", token_bits)
    monkeypatch.setattr(scoring, "refuse_leak", lambda *args: None)
    order, scores = judge.during_training(None)
    assert (order in judge.sampled, scores["val_bpb"]) == (chosen, pytest.approx(2 - gain * chosen))
    assert (judge.choose_order(None, judge.sampled[0], 2 - gain)[0] in judge.sampled) == chosen


def test_samplers_that_are_in_no_file_are_told_apart():
    hashes = set()
    for order in [0], [1]:
        programs.SAMPLERS["mine"] = function = lambda cfg, rng, order=order: order
        function.__module__ = "__main__"  # as in a notebook
        hashes.add(source.code_hash([], Config(program="mine")))
    assert len(hashes) == 2


IN_A_NOTEBOOK = """
import importlib, pathlib, sys
sys.path.insert(0, "code")
import model

def edit(file, old, new):
    path = pathlib.Path("code", file)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")

def refusal():
    try:
        train.run(*sys.argv[1:])
    except ValueError as error:
        return str(error)

def gains():
    runs = [train.run(*sys.argv[1:], pointer=pointer) for pointer in (0, 4)]
    return [getattr(run.model, "gain", None) for run in runs]

edit("model.py", "self.config = config", "self.config, self.gain = config, 1")
import train
assert "importlib.reload(model)" in refusal()
importlib.reload(model)
assert gains() == [1, 1]
edit("model.py", "config, 1", "config, 2")
importlib.reload(model)
assert gains() == [2, 2]
importlib.reload(model)
edit("model.py", "config, 2", "config, 3")
assert "reload(model)" in refusal()

pathlib.Path("mine.py").write_text("GAIN = 4")
edit("model.py", "config, 3", "config, GAIN")
edit("model.py", "import math", "import math; from mine import GAIN")
importlib.reload(model)
pathlib.Path("mine.py").write_text("GAIN = 5")
assert "reload(mine)" in refusal()
importlib.reload(sys.modules["mine"])
assert "reload(model)" in refusal()
importlib.reload(model)
assert gains() == [5, 5]

edit("support/kernels.py", "30.0", "20.0")
importlib.reload(sys.modules["support.kernels"])
assert "restart Python" in refusal()
"""


@pytest.mark.slow
def test_after_an_edit_reloading_is_enough_and_stale_code_is_never_trained(toy, code):
    Path("notebook.py").write_text(IN_A_NOTEBOOK)
    done = script(Path("notebook.py").resolve(), *TINY, "--max_iters=1")
    assert done.returncode == 0, done.stderr


def test_a_mask_with_infinities_may_be_a_buffer(toy, monkeypatch):
    build = GPT.__init__

    def with_mask(self, config):
        build(self, config)
        self.register_buffer("mask", torch.ones(3, 3).tril().log())

    monkeypatch.setattr(GPT, "__init__", with_mask)
    assert checkpoint.load_run(fit("run", "--max_iters=2")).model.mask[0].tolist() == [0, -math.inf, -math.inf]


def test_the_recipes_mixing_outlives_an_edit_that_drops_the_norms(monkeypatch):
    def forward(self, x, rope):
        x = x + self.attn(x, rope)
        return x + self.mlp(x)

    monkeypatch.setattr(Block, "forward", forward)
    model, idx = random_model(mix_previous=True), torch.randint(37, (1, 12))
    model(idx, idx)[1].backward()
    assert all(block.attn_mix.share.grad.any() and block.mlp_mix.share.grad.any() for block in model.blocks)


def test_a_plain_number_in_means_is_logged(toy, monkeypatch):
    monkeypatch.setattr(ranks, "add_up", lambda model, means: means.update(mine=0.25, count=3))
    assert runlog.read(fit("run", "--max_iters=1"))[-1].items() >= {"mine": 0.25, "count": 3}.items()


def test_loading_says_so_when_todays_code_gives_another_loss(toy, monkeypatch, capsys):
    Path("patch.py").write_text("import model\nmodel.ROPE_BASE = 2")
    with monkeypatch.context() as patch:
        patch.setattr("model.ROPE_BASE", 10_000)  # so that it is put back
        fit("run", "patch.py", "--max_iters=30", "--muon_lr=0.05")
        assert checkpoint.load_run("run").faithful and not capsys.readouterr().err
    assert not checkpoint.load_run("run").faithful and "another loss" in capsys.readouterr().err
    with pytest.raises(InputError, match="would not be of the model"):
        reproduce.main(["--record", "run", "record.json"])
    assert result(resume("run", "--max_iters=31"))["changes"][-1]["what"] == "the code"


def test_a_key_that_has_gone_locks_only_a_run_that_used_it(run):
    state = load(run / "best.pt")
    state["config"]["gate"] = False
    torch.save(state, "off.pt")
    torch.save(state | {"in_use": [*state["in_use"], "gate"]}, "on.pt")
    assert checkpoint.load_run("off.pt").cfg == checkpoint.load_run(run).cfg
    with pytest.raises(InputError, match=r"options that this code lacks \(gate\)"):
        checkpoint.load_run("on.pt")


@pytest.mark.parametrize("older", [False, True])
def test_only_resuming_runs_a_runs_code_and_it_says_so_first(toy, capsys, older):
    fit("run", own_sampler("(cfg, rng): return [2, int(rng.integers(2))]"))
    expected = programs.ensemble(config(*TINY, "mine.py"), 5)
    del programs.SAMPLERS["mine"]
    for path in Path("run").rglob("*.py"):
        path.write_text(path.read_text("utf-8") + "\nprint('it ran')\n", "utf-8")
    if older:
        state = {key: value for key, value in load("run/best.pt").items() if key != "draws"}
        torch.save(state | {"format_version": 1}, "run/best.pt")
        with pytest.raises(InputError, match="--order A --order B"):
            evaluate.main(["run", "--programs=5"])
    else:
        assert checkpoint.load_run("run").ensemble(5) == expected != checkpoint.load_run("run").ensemble(5, seed=1)
        evaluate.main(["run", "--programs=5"])
    evaluate.main(["run", "--explain"])
    sample.main(["run", "--max_new_tokens=2"])
    reproduce.main(["--record", "run", "record.json", "--probe"])
    compare.main(["run", "record.json"])
    fit("tuned", "--init_from=run")
    out, err = capsys.readouterr()
    assert "it ran" not in out and ("the ensemble is left out" in err) == older == ("ensemble of 16" not in out)
    resume("run", "--max_iters=13")
    assert re.match(r"resuming runs run.sampler.py as Python.*\nit ran", capsys.readouterr().out)


def test_a_sampler_that_a_config_imports_is_found_again(toy, monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    own_sampler("(cfg, rng): return [2, 0]")
    Path("uses.py").write_text("import mine\nprogram = 'mine'")
    fit("run", "uses.py")
    del programs.SAMPLERS["mine"], sys.modules["mine"]
    found = result(resume("run", "--max_iters=13"))
    assert found["block_passes"] == 26 and len(found["changes"]) == 1


def test_numpy_numbers_are_numbers():
    assert [configurator.convert(Config, "dropout", value, "") for value in (np.float32(0.5), np.int64(0))] == [0.5, 0]


@pytest.mark.parametrize("hack", ["positions", "twice", "bigram", "inline", "x0", "wpe", "cumulative"])
def test_an_edited_model_is_the_one_that_adapts_and_samples(monkeypatch, hack):
    far = 0.1 * (hack == "cumulative")
    trunk, block, table = GPT.trunk, Block.forward, torch.randn(37, 37)

    def forward(self, idx, targets=None, order=None):
        x = x0 = self.wte(idx) + (table[: idx.size(1), :16] if hack == "wpe" else 0)
        if hack in ("inline", "x0"):
            for i in order:
                x = self.blocks[i](x, self.rope[:, : x.size(1)], *([x0] if hack == "x0" else []))
        else:
            for _ in range(2 if hack == "twice" else 1):
                x = self.trunk(x, order)
        return self.predict(x, idx) + (table[idx] if hack == "bigram" else 0), None

    monkeypatch.setattr(GPT, "forward", forward)
    monkeypatch.setattr(Block, "forward", lambda self, x, rope, x0=0: block(self, x + x0 + far * x.cumsum(1), rope))
    if hack == "positions":
        monkeypatch.setattr(GPT, "trunk", lambda self, x, order: trunk(self, x + table[: x.size(1), :16], order))
    monkeypatch.setattr(adapt, "CACHE_WEIGHT", 0.0)
    monkeypatch.setattr(adapt, "LEARNING_RATE", 0.0)
    model, tokens = random_model(window=2, block_size=24, pointer=4 * (hack == "wpe")), torch.randint(37, (60,))
    static = scoring.token_bits(model, tokens.numpy(), [1, 0], 3)
    np.testing.assert_allclose(adapt.adaptive_bits(model, tokens.numpy(), [1, 0], 3, [0]), static, atol=1e-4)
    next_logits = generation.predictor(model, [1, 0])
    for n in range(20, 30):
        plain = model(tokens[None, :n][:, -24:], order=[1, 0])[0][0, -1].double()
        torch.testing.assert_close(next_logits(tokens[:n].tolist()), plain, atol=1e-4, rtol=0)
