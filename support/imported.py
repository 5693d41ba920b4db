"""Each of our files as Python imported it. A notebook goes on running that code, whatever is on disk by now."""

import contextlib
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent.parent
_PACKAGES = [*_HERE.glob("support/*.py"), *_HERE.glob("extras/*/*.py")]

CODE = {path: path.read_bytes() for path in [*_HERE.glob("*.py"), *_PACKAGES]}

# Other files hold on to names from these (`from settings import Config`), so reloading them is not enough.
NEEDS_RESTART = {_HERE / "settings.py", _HERE / "spectral.py", *_PACKAGES} - {_HERE / "extras/recipe/gpt.py"}


class _ReloadWatcher:
    """An import hook that finds nothing. importlib.reload alone passes it a `target`, whose code it notes."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> None:
        if target is None:
            return
        file = Path(getattr(target, "__file__", None) or "").resolve()
        if file in CODE and file not in NEEDS_RESTART:
            CODE[file] = file.read_bytes()
            with contextlib.suppress(OSError, AttributeError):
                Path(target.__cached__).unlink()  # Python would miss an edit of the same size in the same second


sys.meta_path.insert(0, _ReloadWatcher())
