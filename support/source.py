"""The source that trains a run: a copy in its folder, and a digest of each file that comments do not change."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import programs
from settings import Config
from support import files
from support.cli import CHECKOUT, HERE, InputError

_MANIFEST = ".written"  # in a copy: its files, so that only they are ever deleted
_TAKE_NO_PART = {  # in training
    *"evaluate sample compare reproduce bench setup".split(),
    *"extras/recipe/adapt extras/analysis/probes extras/analysis/views extras/corpus/formats".split(),
    *(f"extras/analysis/{name}" for name in ("figures", "jobs", "pairing", "records", "report")),
}
_OURS = [
    *(HERE / f"{name}.py" for name in ("model", "spectral", "train", "prepare", "programs", "settings", "checkpoint")),
    *sorted([*HERE.glob("support/*.py"), *HERE.glob("extras/**/*.py")]),
]
_AT_IMPORT = {path: path.read_bytes() for path in _OURS}

Source = dict[str, bytes]  # by file name


def gather(configs: list[Path]) -> Source:
    """Our files, the config files, and any modules that Python has loaded from beside either."""
    paths = {path.relative_to(HERE).as_posix(): path for path in _OURS}
    roots = {str(path.resolve().parent): "config/" for path in configs} | {str(HERE): ""}
    for name, module in list(sys.modules.items()):
        file, stem = str(getattr(module, "__dict__", {}).get("__file__")), name.replace(".", "/")
        for place in f"{stem}.py", f"{stem}/__init__.py":
            for root, prefix in roots.items():
                if os.path.abspath(file) == os.path.normpath(f"{root}/{place}") and os.path.isfile(file):
                    paths[prefix + place] = Path(file)
    for i, path in enumerate(configs):
        namesake = path.name in [earlier.name for earlier in configs[:i]]
        paths[f"config/{i}-{path.name}" if namesake else f"config/{path.name}"] = path
    return {name: path.read_bytes() for name, path in sorted(paths.items()) if name[:-3] not in _TAKE_NO_PART}


def digests(source: Source) -> dict[str, str]:
    return {name: digest(code) for name, code in source.items()}


@functools.cache
def digest(code: bytes) -> str:
    with contextlib.suppress(SyntaxError, ValueError):  # a file that is being edited, or one from anywhere
        code = repr(_meaning(ast.parse(code))).encode()
    return hashlib.sha256(code).hexdigest()[:8]


def _meaning(node: object) -> object:
    """A syntax tree less its docstrings, and less the empty fields that come and go with Python's version."""
    if isinstance(node, list):
        return [_meaning(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return type(node).__name__, {k: _meaning(v) for k, v in ast.iter_fields(node) if v not in (None, [])}
    return node


def in_use(configs: list[Path]) -> Source:
    """The source that this process runs. A notebook goes on with what it imported, whatever is on disk."""
    source = gather(configs)
    for path, code in _AT_IMPORT.items():
        name = path.relative_to(HERE).as_posix()
        if source.get(name, code) != code and digest(source[name]) != digest(code):
            raise InputError(f"{name} has changed since Python imported it, so the old code would run; restart Python")
    return source


def keep(source: Source, folder: Path) -> None:
    """Copy it to source/ or, if that is taken, to source-2/ and so on."""
    copy = next(path for path in files.numbered(folder / "source") if not path.exists())
    for name, code in ({_MANIFEST: "\n".join(source).encode()} | source).items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(code)


def remove(folder: Path) -> None:
    """Delete the copies in a folder, but not what anybody has added to them."""
    for manifest in folder.glob(f"source*/{_MANIFEST}"):
        copy, written = manifest.parent, {_MANIFEST, *manifest.read_text("utf-8").split("\n")}
        for path in [*sorted(copy.rglob("*"), reverse=True), copy]:
            if path.relative_to(copy).as_posix() in written:
                path.unlink()
            elif path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
                path.rmdir()


def find(name: str, wanted: str, folder: Path) -> str | None:
    """The text of the file with this name and digest, from a run's copies or from today's code."""
    for path in [*(copy / name for copy in folder.glob("source*")), HERE / name]:
        if path.suffix == ".py" and path.is_file() and digest(code := path.read_bytes()) == wanted:
            return code.decode(errors="replace")
    return None


def of_sampler(cfg: Config) -> str:
    """What defines the run's sampler again, on resuming: its config file, or an import of its module."""
    scope = getattr(inspect.unwrap(programs.SAMPLERS[cfg.program]), "__globals__", {})
    if "__source__" in scope:
        return scope["__source__"]
    module = scope.get("__name__", "__main__")
    return "" if module in (programs.__name__, "__main__") else f"globals().update({{}})\nimport {module}\n"


def commit() -> str:
    """The commit that is running, with -dirty if a script or config differs from it."""

    def git(*args: str) -> str:
        return subprocess.run(["git", "-C", HERE, *args], capture_output=True, text=True, check=True).stdout.strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if CHECKOUT:
            head = git("rev-parse", "--short=10", "HEAD")
            return f"{head}-dirty" if git("status", "--porcelain", "--", "*.py") else head
    return "unknown"
