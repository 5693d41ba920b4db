"""An edit takes effect or is refused: the examples in docs/hacking.md, and others of their kinds."""

import inspect
import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import (
    ADDED,
    ROOT,
    TINY,
    after_step,
    assert_same_run,
    copy_of_the_code,
    fit,
    load,
    random_model,
    result,
    resume,
    script,
    stop_at,
)
from test_train import log, watch

import checkpoint
import evaluate
import model
import programs
import sample
import source
import train
from system import InputError

pytestmark = pytest.mark.usefixtures("toy")
PAGE = (ROOT / "docs/hacking.md").read_text("utf-8")
SAMPLER, SUBCLASS, FROM_PYTHON, ELSEWHERE = re.findall(r"```python\n(.*?)```", PAGE, re.S)
DIFFS = re.findall(r"```diff\n(.*?)```", PAGE, re.S)

# Drawing would take most of a tiny run's time.
NO_PICTURES = "import sys, unittest.mock\nsys.modules['matplotlib.figure'] = unittest.mock.Mock()\n"


def python(code, *args):
    """Run this code in a new process, with the tiny run's flags as its arguments."""
    Path("session.py").write_text(NO_PICTURES + code)
    done = script(Path("session.py").resolve(), *TINY, *args)
    assert done.returncode == 0, done.stderr


def hunks(diff):
    """Each change's file, old text and new text."""
    for hunk in diff.split("--- ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        yield name.strip(), *("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")


@pytest.mark.slow
def test_the_manuals_examples_train_together_and_the_run_keeps_their_code():
    code = copy_of_the_code("code")
    for name, old, new in hunks("".join(DIFFS)):
        text = (code / name).read_text("utf-8")
        assert text.count(old) == 1
        (code / name).write_text(text.replace(old, new), "utf-8")
    Path("widening.py").write_text(SAMPLER)
    (code / "extras/noisy.py").write_text(SUBCLASS)
    script(code / "train.py", "widening.py", *TINY, "--gate", "--out_dir=run", check=True)
    rows = checkpoint.read_log(Path("run"))
    assert load("run/best.pt")["model"]["blocks.0.gate"] != 1 and "early" in rows[0]
    assert sum(row["replaced"] for row in rows) / len(rows) == pytest.approx(0.1, abs=0.04)
    assert Path("run/source/extras/noisy.py").read_text() == SUBCLASS
    with pytest.raises(InputError, match="gate.*source.sample.py") as error:
        checkpoint.load_run("run")
    subprocess.run([*shlex.split(str(error.value).rpartition(": ")[2]), "--max_new_tokens=3"], check=True)


def test_the_manuals_order_for_each_sequence_differs_across_micro_batches_and_resumes_exactly(monkeypatch):
    ((_, old, new),) = hunks(DIFFS[0])
    scope, orders = dict(vars(train)), []
    exec(inspect.getsource(train.losses).replace(old, new), scope)
    monkeypatch.setattr(train, "losses", scope["losses"])

    def trunk(self, x, order, plain=model.GPT.trunk):
        if self.training:
            orders.extend([tuple(order)] * len(x))
        return plain(self, x, order)

    monkeypatch.setattr(model.GPT, "trunk", trunk)
    flags = "--program=shuffle --min_depth=12 --max_depth=14 --micro_batch_size=2 --max_iters=4".split()
    whole = fit("whole", *flags)
    assert len(set(orders)) == len(orders) == 4 * 4
    assert_same_run(whole, resume(stop_at(2, "cut", *flags)))


def test_the_manuals_python_example():
    exec(FROM_PYTHON.replace('dataset="pydoc", max_iters=200', "*TINY, max_iters=2"), scope := {"TINY": TINY})
    run, text = scope["run"], "The next token"
    torch.testing.assert_close(run.logits(text), run.model(run.encode(text))[0][0])
    assert run.token_bits(text) and run.log[-1]["step"] == 2 and len(run.explain()["left_out"]) == 3


@pytest.mark.parametrize("flags", ["", ADDED])
def test_an_edit_to_forward_reaches_training_evaluation_and_sampling(toy, monkeypatch, flags):
    def forward(self, idx, targets=None, order=None):  # all but "A" are ruled out
        logits = 0 * self.predict(self.trunk(self.wte(idx), order), idx) + 50 * (torch.arange(280) == 65)
        return logits, None if targets is None else self.loss(logits, targets)

    monkeypatch.setattr(model.GPT, "forward", forward)
    run = train.run(*TINY, *flags.split(), max_iters=1)
    assert run.log[0]["loss"] == pytest.approx(50) and run.generate(max_new_tokens=3) == "AAA"
    bits = 50 / math.log(2) * (toy.meta["val_tokens"] - 1)
    assert result(run.path.parent)["val_bpb"] == pytest.approx(bits / toy.meta["val_bytes"])


def test_every_new_parameter_is_trained_and_every_buffer_reaches_the_evaluated_model(monkeypatch):
    class Edited(model.GPT):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.ones(1, 1, 16))
            self.batch_norm = torch.nn.BatchNorm1d(16)
            self.register_buffer("mask", torch.zeros(1).log())

        def trunk(self, x, order):
            return super().trunk(self.batch_norm((x * self.gain).mT).mT, order)

    monkeypatch.setattr(model, "GPT", Edited)
    first, *_, last = watch(lambda training: training.averaged_model.state_dict(), "--weight_decay=0")
    assert [name for name in last if last[name].equal(first[name])] == ["mask"]
    monkeypatch.setattr(model, "GPT", Edited.__base__)  # which those weights do not fit
    with pytest.raises(InputError, match="gain"):
        checkpoint.load_run("watched")


@pytest.mark.parametrize("alpha", [0.5, torch.tensor(0.5)])
def test_what_training_sets_on_the_model_is_evaluated_or_refused(monkeypatch, alpha):
    class Edited(model.GPT):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("alpha", torch.ones(())) if torch.is_tensor(alpha) else setattr(self, "alpha", 1)

            self.register_buffer("cache", None, persistent=False)

        def trunk(self, x, order):
            self.last_input, self.cache = x, torch.ones(3)  # these change no output
            return self.alpha * super().trunk(x, order) + 0.01

    monkeypatch.setattr(model, "GPT", Edited)
    after_step(monkeypatch, 1, lambda training: setattr(training.model, "alpha", alpha))
    if torch.is_tensor(alpha):
        assert load(fit("run", "--ema_decay=0") / "best.pt")["model"]["alpha"] == 0.5
    else:
        with pytest.raises(InputError, match="register_buffer"):
            fit("run")
        assert not Path("run/best.pt").exists()


def test_evaluating_leaves_a_frozen_block_frozen(monkeypatch):
    after_step(monkeypatch, 1, lambda training: training.model.blocks[0].eval())
    assert watch(lambda training: [block.training for block in training.model.blocks], "--eval_interval=2")[-1] == [
        0,
        1,
        1,
    ]


def test_the_manual_loads_the_trained_model_with_only_two_of_our_files():
    for name in "model.py", "spectral.py", "pretrained/shuffle_tuned.pt":
        shutil.copy(ROOT / name, ".")
    saving = "torch.save([text, logits, model.blocks[0].attn.dropout], 'out.pt')"
    subprocess.run([sys.executable, "-c", ELSEWHERE + saving], check=True)
    text, logits, dropout = load("out.pt")
    assert logits[0].equal(checkpoint.load_run("shuffle_tuned.pt").logits(text)) and dropout == 0.3


def test_a_run_and_its_model_have_one_order(run):
    loaded, text = checkpoint.load_run(run), "the otter sees"
    for owner, order in (loaded, [2, 2]), (loaded.model, [1]):
        owner.order = order
        assert loaded.score(text) == loaded.score(text, order)
        assert loaded.model(loaded.encode(text))[0][0].equal(loaded.logits(text, order))


def test_a_target_of_minus_one_is_left_out_of_the_loss():
    targets = torch.randint(-1, 3, (2, 12), generator=torch.Generator().manual_seed(0))
    logits, loss = random_model()(targets + 1, targets)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits.mT, targets, ignore_index=-1))


def test_the_codes_hash_is_the_same_in_every_version_of_python():
    code = b"for a, b in c:\n  def f(): return f'{a:{b}}{\"x\"!r}'\n"  # which ast.unparse and ast.dump vary on
    assert source.digest(code) == "92ed66ac" != source.digest(code.replace(b"!r", b""))


def test_a_new_term_is_logged_as_its_mean_over_micro_batches(monkeypatch):
    def losses(*args, plain=train.losses):
        terms = plain(*args)
        return terms | {"twice": 2 * terms["loss"], "number": 3} if args[-1] else terms  # a column may begin late

    monkeypatch.setattr(train, "losses", losses)
    first, second = log(fit("run", "--micro_batch_size=3", "--max_iters=2"))
    assert "twice" not in first and [second["twice"], second["number"]] == pytest.approx([2 * second["loss"], 3])


def test_the_recipe_outlives_an_edit_that_drops_the_norms_and_hooks_see_its_logits(monkeypatch):
    monkeypatch.setattr(model.Block, "forward", lambda self, x, rope: x + self.mlp(x + self.attn(x, rope)))
    net, idx = random_model(mix_previous=True, pointer=6).train(), torch.randint(8, (2, 12))
    logits, loss = net(idx, idx)
    logits.retain_grad()
    loss.backward()
    torch.testing.assert_close(logits.grad, (logits.softmax(-1) - torch.eye(37)[idx]) / 24)
    assert [p.grad.any() for name, p in net.named_parameters() if "mix" in name] == [True] * 6


def test_a_group_keeps_its_own_learning_rate(monkeypatch):
    def make_optimizers(*args, plain=train.make_optimizers):
        optimizers = plain(*args)
        optimizers[1].param_groups[0]["lr"] = 0.0
        return optimizers

    monkeypatch.setattr(train, "make_optimizers", make_optimizers)
    first, *_, last = watch(lambda training: training.model)
    assert first.wte.weight.equal(last.wte.weight) and not first.norm.weight.equal(last.norm.weight)


def test_an_edit_that_acts_only_from_the_second_loop_is_noticed(monkeypatch, capsys):
    fit("run", "--eval_order=0,1,2,0,1,2", "--muon_lr=0.05")
    assert checkpoint.load_run("run").faithful
    monkeypatch.setattr(model.GPT, "trunk", lambda self, x, order, plain=model.GPT.trunk: plain(self, x, order[:3]))
    assert not checkpoint.load_run("run").faithful and "edited" in capsys.readouterr().err
    assert result(resume("run", "--max_iters=13"))["changes"][-1]["what"] == "the code"


def test_an_option_that_has_gone_locks_only_a_run_that_used_it(run):
    state = load("run/best.pt")
    state["config"]["gate"] = state["config"].pop("shared_mlp")  # and one has been added since
    torch.save(state, "off.pt")
    torch.save(state | {"in_use": ["gate"]}, "on.pt")
    assert checkpoint.load_run("off.pt").cfg == checkpoint.load_run(run).cfg
    with pytest.raises(InputError, match="gate"):
        checkpoint.load_run("on.pt")


GROWING = """
from programs import sampler
print("it ran")
_span = max_iters // 500
program = "mine"
@sampler
def mine(cfg, rng, step): return [2] * (1 + step // _span)
"""


def test_a_config_files_sampler_gets_the_step_outlives_the_file_and_runs_only_on_resuming(capsys):
    Path("mine.py").write_text(GROWING)
    assert [row["depth"] for row in log(fit("whole", "mine.py"))] == sorted([1, 2, 3, 4] * 3)
    stop_at(7, "cut", "mine.py")
    Path("mine.py").unlink()
    del programs.SAMPLERS["mine"]
    capsys.readouterr()
    evaluate.main(["cut", "--programs=2"])
    sample.main(["cut", "--max_new_tokens=2"])
    shown, notes = capsys.readouterr()
    assert "it ran" not in shown and "2,2,2,2" in shown and "one order" in notes
    assert_same_run(Path("whole"), resume("cut"))
    assert re.search("sampler.py.*\nit ran", capsys.readouterr().out) and not result("cut")["changes"]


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
    return [run.model.gain for run in runs]

def code_hash(*args):
    import json
    return json.loads(train.run(*sys.argv[1:], *args).path.with_name("result.json").read_text())["code"]

edit("model.py", "self.config = config", "self.config, self.gain = config, 1")
import train
assert "reload(model)" in refusal()
importlib.reload(model)
assert gains() == [1, 1]
first = code_hash()
edit("model.py", "h * h", "(h*h)  # squared\\n")
importlib.reload(model)
assert code_hash("config/loop.py") == first
edit("model.py", "config, 1", "config, 2")
importlib.reload(model)
assert gains() == [2, 2] and code_hash() != first
importlib.reload(model)
edit("model.py", "config, 2", "config, 3")
assert refusal() or gains() == [3, 3]

pathlib.Path("mine.py").write_text("GAIN = 4")
edit("model.py", "config, 3", "config, GAIN")
edit("model.py", "import math", "import math; from mine import GAIN")
importlib.reload(model)
assert gains() == [4, 4]
pathlib.Path("mine.py").write_text("GAIN = 50")
assert "reload(mine)" in refusal()
importlib.reload(sys.modules["mine"])
importlib.reload(model)
assert gains() == [50, 50]

edit("train.py", 'terms = {"loss": loss}', 'terms = {"loss": loss, "new": 1}')
assert "reload(train)" in refusal()
importlib.reload(train)
assert all("new" in train.run(*sys.argv[1:], pointer=pointer).log[0] for pointer in (0, 4))

# Samplers that are in no file are told apart.
import programs
hashes = set()
for block in 0, 1:
    programs.sampler(lambda cfg, rng: [block] * 2)
    hashes.add(code_hash("--program=<lambda>"))
assert len(hashes) == 2

# A sampler that a config file imports is found again.
pathlib.Path("orders.py").write_text("import programs\\n@programs.sampler\\ndef two(cfg, rng): return [2, 0]")
pathlib.Path("uses.py").write_text("import orders\\nprogram = 'two'")
train.run(*sys.argv[1:], "uses.py", out_dir="run")
del programs.SAMPLERS["two"], sys.modules["orders"]
assert train.run(init_from="resume", out_dir="run", max_iters=2).log[-1]["depth"] == 2

edit("spectral.py", "class Rescaler", "EDITED = True\\nclass Rescaler")
importlib.reload(sys.modules["spectral"])
assert "restart" in refusal()
"""


@pytest.mark.slow
def test_after_an_edit_reloading_is_enough_and_stale_code_is_never_trained():
    copy_of_the_code("code")
    python(IN_A_NOTEBOOK, "--max_iters=1")


IN_IPYTHON = """
import pathlib, sys
from IPython import InteractiveShell
shell, script = InteractiveShell(), pathlib.Path("code/train.py")
sys.path.insert(0, "code")
original = script.read_text("utf-8")
for name in "first", "second", "first":
    script.write_text(original.replace("terms = {", f"terms = {{'{name}': 1, "), "utf-8")
    shell.run_line_magic("run", f"{script} {' '.join(sys.argv[1:])} --pointer=4 --out_dir=run --overwrite")
    assert name in pathlib.Path("run", "log.csv").read_text()
import train
assert train.run(*sys.argv[1:], pointer=4).log[0]["first"]
"""


@pytest.mark.slow
def test_ipython_runs_the_script_again_and_again(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    copy_of_the_code("code")
    python(IN_IPYTHON, "--max_iters=1")


THE_POSTS_CONFIGS = """
import os, sys
sys.path.insert(0, "code")
before = os.listdir()
import evaluate, sample, train
assert os.listdir() == before

for name in "baseline", "spectral", "loop", "shuffle_5m", "loop_2layer", "shared_ffn", "shuffle":
    train.main([f"config/{name}.py", *sys.argv[1:], "--max_iters=2", "--min_loops=1", f"--out_dir={name}"])
del sys.modules["matplotlib.figure"]  # so that this one is drawn
train.main(["--init_from=resume", "--out_dir=shuffle", "--max_iters=3"])
sample.main(["shuffle", "--max_new_tokens=5"])
evaluate.main(["shuffle", "--programs=2", "--stride=16"])
assert not {"extras", "compare", "reproduce", "bench"} & sys.modules.keys()
"""


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [False, True])
def test_the_posts_configs_run_on_the_core_alone(deleted):
    code = copy_of_the_code("code")
    if deleted:
        shutil.rmtree(code / "extras")
        for name in "compare.py", "reproduce.py", "bench.py":
            (code / name).unlink()
    python(THE_POSTS_CONFIGS)
    assert (Path("shuffle/curves.png").read_bytes()[1:4], load("shuffle/ckpt.pt")["step"]) == (b"PNG", 3)
    if deleted:
        for name, flag in ("prepare.py", "--input=toy.txt"), ("train.py", "--pointer=4"), ("evaluate.py", "--adapt"):
            assert "extras/" in script(code / name, flag).stderr
