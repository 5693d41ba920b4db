"""Each of our files as Python imported it. A notebook goes on running that code, whatever is on disk by now."""

import contextlib
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent.parent
_PACKAGES = [*_HERE.glob("support/*.py"), *_HERE.glob("extras/*/*.py")]

CODE = {path: path.read_bytes() for path in [*_HERE.glob("*.py"), *_PACKAGES]}

# Many files hold on to names from these (`from settings import Config`), so reloading them is not enough.
NEEDS_RESTART = {_HERE / "settings.py", _HERE / "spectral.py", *_PACKAGES} - {_HERE / "extras/recipe/gpt.py"}


class _Watcher:
    """An import hook that finds nothing, and only notes the code that is about to run."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        with contextlib.suppress(OSError, AttributeError):  # most modules are not nearby
            if target is None:  # a first import, perhaps of one of the user's modules
                file = Path(name.replace(".", "/") + ".py")
                code = file.read_bytes()
                CODE.setdefault(file.resolve(), code)
            elif (file := Path(str(target.__file__)).resolve()) in CODE.keys() - NEEDS_RESTART:  # importlib.reload
                CODE[file] = file.read_bytes()
                if file.stem not in ("model", "train", "programs", "checkpoint", "gpt"):  # we look these up afresh
                    CODE.update({other: b"" for other, code in CODE.items() if f"from {name} import".encode() in code})
                Path(target.__cached__).unlink()  # Python would miss an edit of the same size in the same second


sys.meta_path.insert(0, _Watcher())
