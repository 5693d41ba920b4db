"""The scripts as a package: `from layershuffle import checkpoint, train`.

They import each other by flat names (`import model`), which may be the user's too. So in the package each gets an
`__import__` of its own, which reads `model` as `layershuffle.model`. The config files that they run inherit it.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).resolve().parent
_MODULES = {path.stem for path in _HERE.glob("*.py")} - {"__init__"} | {"explain", "ladder", "launch", "own_text"}


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if level == 0 and name.partition(".")[0] in _MODULES:
        builtins.__import__(f"{__name__}.{name}", fromlist=fromlist)
        return sys.modules[f"{__name__}.{name}"]
    return builtins.__import__(name, globals, locals, fromlist, level)


def _running_flat() -> bool:
    """Whether this process has these same files under their flat names, as one that runs a script does."""
    file = getattr(sys.modules.get("cli"), "__file__", None)
    return file is not None and Path(file).resolve().parent == _HERE


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if _running_flat():  # a second copy of `programs` would keep its own samplers
            sys.modules[self.name] = importlib.import_module(self.name.removeprefix(f"{__name__}."))
        else:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
            super().exec_module(module)


class _Finder:
    def find_spec(self, fullname: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        name = fullname.removeprefix(f"{__name__}.")
        if name == fullname or name.partition(".")[0] not in _MODULES:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _Loader(fullname, spec.origin)
        return spec


def __getattr__(name: str) -> ModuleType:
    """`import layershuffle` is enough for `layershuffle.train`, and loads torch only then."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import(name)


sys.meta_path.insert(0, _Finder())
