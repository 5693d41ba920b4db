"""The shape that lets the code be read: imports run one way, and private names stay in their files."""

import ast
import graphlib
import re

from conftest import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/**/*.py")]
}


def imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]


def test_imports_run_one_way():
    graph = {name: FILES.keys() & set(imports(code)) for name, code in FILES.items()}
    graph["spectral"].remove("checkpoint")  # its main() alone loads a run
    graphlib.TopologicalSorter(graph).prepare()
    for name, used in graph.items():
        assert not used & {"evaluate", "sample", "compare", "reproduce", "bench"}, name
        assert not (name.startswith("support") and used & {"model", "train", "checkpoint", "spectral", "prepare"}), name


def test_no_file_uses_anothers_private_name():
    for name, code in FILES.items():
        assert not [used for used in imports(code) if "._" in used], name
        assert set(re.findall(r"\b(\w+)\._[a-zA-Z]", code)) <= {"self", "torch", "cpu", "mkldnn"}, name
