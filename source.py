"""The code that trains a run: its copy in RUN/source/, its hash, and a check that it is what Python is running."""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import programs
import system
from settings import Config
from system import HERE, InputError

_LIBRARY = "system hardware dataset settings programs model muon source checkpoint journal launch extras".split()
_OURS = _LIBRARY + system.COMMANDS
# These cannot change what is trained. (The code in a config file can, and is hashed apart. Whatever
# prepare.py changes shows in the dataset's fingerprint.)
_BYSTANDERS = tuple(
    "config/ prepare.py sample.py compare.py reproduce.py bench.py extras/analysis/ extras/corpus/ "
    "extras/recipe/adapt.py extras/recipe/bytewise.py".split()
)
_RELOADABLE = "model", "train", "programs"  # other files import names from the rest of ours, so those need a restart
_PACKAGE = b"from " + b"layershuffle"  # in two parts, so that _read leaves this line alone
_IMPORTS = re.compile(rb"(?m)^[^#\n]*\bimport ")

Source = dict[str, bytes]  # each file's content, by its path in the copy

# For each module of ours or the user's: the __spec__ that it had when it was last seen, and its file's bytes then.
_seen: dict[ModuleType, tuple[object, bytes]] = {}


def _read(path: Path) -> bytes:
    """Undo what setup.py does to the imports, so that a copy of an installed package runs on its own."""
    return path.read_bytes().replace(_PACKAGE + b" import ", b"import ").replace(_PACKAGE + b".", b"from ")


def _ours() -> Source:
    paths = [HERE / f"{name}.py" for name in [*_OURS, "config/cpu"]]
    paths += HERE.glob("extras/**/*.py")
    return {path.relative_to(HERE).as_posix(): _read(path) for path in paths if path.exists()}


def config_name(configs: list[Path], path: Path) -> str:
    """Where a config file goes in the copy. It gets a number if another file has its name."""
    namesakes = {other.resolve() for other in [HERE / "config/cpu.py", *configs] if other.name == path.name}
    return f"config/{configs.index(path)}-{path.name}" if len(namesakes) > 1 else f"config/{path.name}"


def gather(configs: list[Path]) -> Source:
    """Our scripts, these config files, and any modules of the user's that they have imported from nearby."""
    code = _ours() | {config_name(configs, path): _read(path) for path in configs}
    refresh()
    roots = [HERE, Path.cwd(), *(path.resolve().parent for path in configs)]
    # Python lists a module once it has run, and so after the modules that it imports.
    for name, module in reversed(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__", "")
        stem = name.replace(".", "/")
        for place in {f"{stem}.py", f"{stem}/__init__.py"} - code.keys():
            is_nearby = any(file == f"{root}/{place}".replace("/", os.sep) for root in roots)
            statement = rf"(from|import) [\w., ]*\b{name.partition('.')[0]}\b".encode()
            if is_nearby and re.search(statement, b"\n".join(code.values())):
                _seen.setdefault(module, (module.__spec__, Path(file).read_bytes()))
                code[place] = _read(Path(file))
    return code


def _note_ours() -> dict[ModuleType, str]:
    """Our modules that have been imported, with their names. A script that is running has only just been read."""
    imported = {module: name for name, module in system.our_modules().items() if module.__name__ != "__main__"}
    ours = {module: name for module, name in imported.items() if name.partition(".")[0] in _OURS}
    for module in ours:
        then = system.AS_IMPORTED[Path(inspect.getfile(module)).resolve()]
        # model.py and spectral.py stand alone, so they may have been imported before system.py looked.
        _seen.setdefault(module, (module.__spec__, getattr(module, "SOURCE_AT_IMPORT", then)))
    return ours


def refresh() -> None:
    """Refuse to go on with a stale module. A notebook runs one as it was imported, whatever is in its file by now."""
    ours = _note_ours()
    # The user's modules come later, and go first, since ours may import names from them.
    for module in [module for module in reversed(_seen) if sys.modules.get(module.__name__) is module]:
        path, (spec, then) = Path(inspect.getfile(module)), _seen[module]
        now = path.read_bytes() if path.exists() else then
        if now != then:
            if module in ours and ours[module] not in _RELOADABLE:
                raise InputError(f"{path.name} has changed since Python imported it; restart Python")
            if module.__spec__ is spec:  # reloading gives a module a new one
                raise InputError(
                    f"{path.name} has changed since Python imported it; call importlib.reload({path.stem})"
                )
            importlib.reload(module)  # the user has done so, but may have edited it again since
        _seen[module] = module.__spec__, now


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _outline(node: object) -> str:
    """A syntax tree without docstrings, and without the empty parts that differ between versions of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, map(_outline, node)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):
        node.values = [piece for piece in node.values if getattr(piece, "value", None) != ""]
    parts = [f"{name}={_outline(part)}" for name in node._fields if (part := getattr(node, name)) not in (None, [])]
    return f"{type(node).__name__}({' '.join(parts)})"


@functools.cache
def digest(content: bytes) -> str:
    """A hash of a file that its comments, docstrings and layout, and the version of Python, do not change."""
    try:
        return short_hash(_outline(ast.parse(content)))
    except (SyntaxError, ValueError):  # it is still being edited
        return short_hash(content)


def for_training(code: Source) -> dict[str, str]:
    """The digest of each file that takes part in training."""
    return {name: digest(content) for name, content in code.items() if not name.startswith(_BYSTANDERS)}


def code_hash(code: Source, cfg: Config) -> str:
    """Of our files and then, after a +, of any code of the user's own."""
    digests, ours = for_training(code), _ours()
    own: list[object] = [digests.pop(name) for name in sorted(digests.keys() - ours)]
    # A config file that imports nothing can only set options, and those are compared by their values.
    own += [digest(content) for name, content in code.items() if "config/" in name and _IMPORTS.search(content)]
    if programs.SAMPLERS[cfg.program].__module__ == "__main__":  # as in a notebook, so its orders stand in for its code
        own += programs.ensemble(cfg, 50)
    return short_hash(sorted(digests.items())) + (f"+{short_hash(own)}" if own else "")


def write(code: Source, folder: Path) -> None:
    for name, content in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder: Path) -> Source:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}


def of_sampler(cfg: Config) -> str:
    """The code that defines the run's sampler again on resuming: its config file, or an import of its module."""
    scope = getattr(inspect.unwrap(programs.SAMPLERS[cfg.program]), "__globals__", {})
    module = scope.get("__name__", "__main__")
    return scope.get("__source__", "" if module in (programs.__name__, "__main__") else f"import {module}\n")


def commit() -> str:
    """The commit that is running, with -dirty if a script or config differs from it."""

    def git(*args: str) -> str:
        return subprocess.run(["git", *args], cwd=HERE, capture_output=True, text=True, check=True).stdout.strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if (HERE / ".git").exists():
            return git("rev-parse", "--short=10", "HEAD") + ("-dirty" if git("status", "--porcelain", "*.py") else "")
    return "unknown"


_note_ours()  # before a notebook reloads any
