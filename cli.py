"""What the scripts share as commands, and the installed `layershuffle` command that starts them.

layershuffle train config/shuffle.py
layershuffle prepare|evaluate|sample|spectral|bench|reproduce [ARGS ...]
"""

import io
import os
import runpy
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = (HERE / "pyproject.toml").exists()  # otherwise pip installed us
SCRIPTS = ("prepare", "train", "evaluate", "sample", "spectral", "bench", "reproduce")


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 1  # to exit with


def run(main: Callable[[], object]) -> None:
    """Run a script's main(), turning the user's mistakes into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        main()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the path holds all of the old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(f"could not write {path} ({error.strerror}); any earlier version is intact") from error
    finally:
        partial.unlink(missing_ok=True)


def _launcher(script: str) -> list[str]:
    """The start of a child process's arguments, to run a script such as "train", in a checkout or installed."""
    return [sys.executable, str(HERE / f"{script.removesuffix('.py')}.py")]


def command(script: str, *args: object) -> str:
    """The line that this user would type to run one of the scripts."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    start = [python, os.path.relpath(HERE / f"{script}.py")] if CHECKOUT else ["layershuffle", script]
    return shlex.join(start + [str(arg) for arg in args])


def main() -> None:
    script = sys.argv.pop(1).removesuffix(".py") if len(sys.argv) > 1 else "--help"
    if script in ("-h", "--help"):
        print(f"usage: layershuffle {{{','.join(SCRIPTS)}}} [ARGS ...]\nEach takes --help.")
    elif script in SCRIPTS:
        sys.path.insert(0, str(HERE))  # the scripts import each other by their flat names
        runpy.run_path(str(HERE / f"{script}.py"), run_name="__main__")
    else:
        sys.exit(f"error: there is no command {script!r}; choose from {', '.join(SCRIPTS)}")
