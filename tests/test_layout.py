"""The shape that lets the code be read: the core stands alone, imports run one way, and private names stay put."""

import ast
import graphlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, TINY, copy_of_the_code, load, result, script

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/*.py"), *ROOT.glob("extras/*/*.py")]
}
OPTIONAL = ("extras", "compare", "reproduce", "bench")


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]


def test_imports_run_one_way_and_the_core_needs_no_extra_until_an_option_asks():
    graph = {name: FILES.keys() & set(imports(ast.parse(code).body)) for name, code in FILES.items()}
    graphlib.TopologicalSorter(graph).prepare()
    for name, used in graph.items():
        assert not used & {"evaluate", "sample", "compare", "reproduce", "bench"}, name
        assert name.startswith(OPTIONAL) or not any(other.startswith(OPTIONAL) for other in used), name
    assert graph["model"] == {"spectral", "support.kernels"} and not graph["spectral"]


POSTS_CONFIGS = """
import sys
sys.path.insert(0, "core")
import evaluate, sample, train

for name in "baseline", "spectral", "loop", "shuffle_5m", "loop_2layer", "shared_ffn", "shuffle":
    train.main([f"config/{name}.py", *sys.argv[1:], "--max_iters=2", f"--out_dir={name}"])
train.main(["--init_from=resume", "--out_dir=shuffle", "--max_iters=3"])
sample.main(["shuffle", "--max_new_tokens=5"])
evaluate.main(["shuffle", "--programs=2", "--stride=16", "--json"])
"""


@pytest.mark.slow
def test_the_post_runs_with_everything_else_deleted():
    core = copy_of_the_code("core")
    shutil.rmtree(core / "extras")
    for name in OPTIONAL[1:]:
        (core / f"{name}.py").unlink()
    Path("post.py").write_text(POSTS_CONFIGS)
    dataset = "shakespeare" if os.environ.get("SHAKESPEARE_SOURCE") else "pydoc"
    flags = [*TINY, f"--dataset={dataset}", "--max_loops=2", "--min_loops=1"]
    done = script(Path("post.py").resolve(), *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["kind"] == "ensemble"
    assert load("shuffle/ckpt.pt")["step"] == 3 and result("shuffle")["val_bpb"] < 8

    asking = [["train.py", *flags, option] for option in ("--pointer=4", "--in_epochs")]
    for name, *args in *asking, ["evaluate.py", "shuffle", "--adapt"], ["prepare.py", "--input", "post.py"]:
        done = script(core / name, *args)
        assert done.returncode == 1 and re.fullmatch("error: this needs extras/, which is missing;.*\n", done.stderr)
    assert not Path("runs").exists()


def test_no_file_uses_anothers_private_name():
    for name, code in FILES.items():
        assert not [used for used in imports(ast.walk(ast.parse(code))) if "._" in used], name
        assert set(re.findall(r"\b(\w+)\._[a-zA-Z]", code)) <= {"self", "torch", "cpu", "mkldnn", "ngram"}, name
