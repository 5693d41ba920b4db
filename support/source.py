"""The code that trains a run: a complete copy in RUN/source/, and a hash of it that comments do not change."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import programs
from settings import Config
from support import imported
from support.cli import HERE, SCRIPTS, InputError

_PACKAGE = b"from " + b"layershuffle"  # in two parts, so that _read leaves this line alone

Source = dict[str, bytes]  # each file's content, by its path in the copy


def gather(configs: list[Path]) -> Source:
    """The scripts, the config files and all that they import, ready to run from any folder."""
    paths = _with_imports([f"{script}.py" for script in SCRIPTS], configs)
    for name, path in paths.items():
        _refuse_stale(name, path)
    bundled = {f"config/{path.name}": path for path in HERE.glob("config/*.py")}
    return {name: _read(path) for name, path in (bundled | paths).items()}


def for_training(configs: list[Path]) -> Source:
    """The part of that which can change what is trained."""
    code = {name: _read(path) for name, path in _with_imports(["train.py"], configs).items()}
    return {
        name: content
        for name, content in code.items()
        # A config file that imports nothing can only set options, and those are compared by their values.
        if not name.startswith("extras/analysis/") and (_imports(content) or not name.startswith("config/"))
    }


def code_hash(configs: list[Path], cfg: Config) -> str:
    """Of the code that every run shares and, after a +, of any that this run's config files or notebook add."""
    shared = for_training([])
    added = for_training(configs) if configs else {}
    own: list[Any] = sorted(digest(code) for name, code in added.items() if name not in shared)
    if programs.SAMPLERS[cfg.program].__module__ == "__main__":  # it is in no file, so its orders stand in for it
        own += programs.ensemble(cfg, 50)
    return short_hash(sorted(map(digest, shared.values()))) + (f"+{short_hash(own)}" if own else "")


def _with_imports(scripts: list[str], configs: list[Path]) -> dict[str, Path]:
    """Follow the import statements, to our own modules and to any that the user keeps nearby."""
    found = {name: HERE / name for name in scripts if (HERE / name).exists()}
    for i, path in enumerate(map(Path.resolve, configs)):
        name = f"config/{path.name}"
        clashes = name in found or (path != HERE / name and (HERE / name).exists())
        found[f"config/{i}-{path.name}" if clashes else name] = path

    roots = {root: set(os.listdir(root)) for root in [HERE, Path.cwd(), *(path.resolve().parent for path in configs)]}
    unread, tried = list(found), set[str]()
    while unread:
        importer = unread.pop()
        for name in _imports(_read(found[importer]), importer) - tried:
            tried.add(name)
            top = name.partition("/")[0]
            if nearby := [root / name for root in roots if top in roots[root] and (root / name).is_file()]:
                found[name] = nearby[0]
                unread.append(name)
    return found


@functools.cache
def _imports(code: bytes, importer: str = "") -> set[str]:
    """The files that a file may import, such as support/__init__.py and support/cli.py. Most do not exist."""
    dotted = []
    for node in ast.walk(_parse(code)):
        if isinstance(node, ast.Import):
            dotted += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = importer.split("/")[: -node.level]  # empty, unless the import is relative
            module = node.module.split(".") if node.module else []
            dotted += [[*package, *module, alias.name] for alias in node.names]
    modules = {"/".join(parts[: n + 1]) for parts in dotted for n in range(len(parts))}
    return {module + ending for module in modules for ending in (".py", "/__init__.py")}


def _read(path: Path) -> bytes:
    """Undo what setup.py does to the imports, so that a copy of an installed package runs on its own."""
    return path.read_bytes().replace(_PACKAGE + b" import ", b"import ").replace(_PACKAGE + b".", b"from ")


def _parse(code: bytes) -> ast.AST:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError):  # a file that is still being edited
        return ast.Constant(code)


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


@functools.cache
def digest(code: bytes) -> str:
    return short_hash(_meaning(_parse(code)))


def _meaning(node: object) -> object:
    """A syntax tree less its docstrings, and less the empty fields that come and go with Python's version."""
    if isinstance(node, list):
        return [_meaning(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return type(node).__name__, {k: _meaning(v) for k, v in ast.iter_fields(node) if v not in (None, [])}
    return node


def _refuse_stale(name: str, path: Path) -> None:
    module = name.removesuffix(".py").replace("/", ".")
    if module not in sys.modules and f"layershuffle.{module}" not in sys.modules:
        return
    now = path.read_bytes()
    then = imported.CODE.setdefault(path, now)
    if then != now and digest(then) != digest(now):
        remedy = "restart Python" if path in imported.NEEDS_RESTART else f"call importlib.reload({module})"
        raise InputError(f"{name}, or what it imports, has changed since Python imported it; {remedy}")


def write(code: Source, folder: Path) -> None:
    for name, content in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder: Path) -> Source:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


def of_sampler(cfg: Config) -> str:
    """What defines the run's sampler again, on resuming: its config file, or an import of its module."""
    scope = getattr(inspect.unwrap(programs.SAMPLERS[cfg.program]), "__globals__", {})
    if "__source__" in scope:
        return scope["__source__"]
    module = scope.get("__name__", "__main__")
    return "" if module in (programs.__name__, "__main__") else f"import {module}\n"


def commit() -> str:
    """The commit that is running, with -dirty if a script or config differs from it."""

    def git(*args: str) -> str:
        return subprocess.run(["git", "-C", HERE, *args], capture_output=True, text=True, check=True).stdout.strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if (HERE / ".git").exists():
            head = git("rev-parse", "--short=10", "HEAD")
            return f"{head}-dirty" if git("status", "--porcelain", "--", "*.py") else head
    return "unknown"
