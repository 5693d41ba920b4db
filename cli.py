"""What the scripts share as commands, and the installed `layershuffle` command that starts them.

layershuffle train config/shuffle.py
layershuffle prepare|evaluate|sample|spectral|compare|measure|bench|reproduce [ARGS ...]
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = (HERE / "pyproject.toml").exists()  # otherwise pip installed us
SCRIPTS = ("prepare", "train", "evaluate", "sample", "spectral", "compare", "measure", "bench", "reproduce")
_SIGNALLED = 128  # a shell's status for a process that a signal ended, less the signal's number
_WAITS = (0.01, 0.05, 0.2, 0.5, 1, 2)  # seconds between tries at a file that another program holds
# How CUDA, cuBLAS, MPS and torch's CPU allocator say it, each in a RuntimeError.
_NO_MEMORY = "out of memory|OutOfMemory|ALLOC_FAILED|Invalid buffer size|DefaultCPUAllocator|bad_alloc"


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 1  # to exit with


def run(main: Callable[[], object]) -> None:
    """Run a script's main(), turning the user's mistakes into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    if threading.current_thread() is threading.main_thread():  # no other may handle signals
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))  # so that clean-up runs
    try:
        main()
    except BrokenPipeError:  # as in `sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, InputError) else 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, repr(error)):
            raise
        print(f"error: {_memory_advice(error)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_SIGNALLED + signal.SIGINT)


def _memory_advice(error: Exception) -> str:
    files = [Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)]
    if "train.py" in files:
        return "out of memory; give a smaller --micro_batch_size (1 needs least), --block_size or model"
    if re.search("CUDA|CUBLAS|MPS", str(error)):
        return "out of memory on the GPU; close other programs that use it, or give --device=cpu"
    return "out of memory; close other programs, or ask for less at once"


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the path holds all of the old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise OSError(f"could not write {path} ({error.strerror or error}); any earlier version is intact") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _replace(source: Path, target: Path) -> None:
    """os.replace, which Windows refuses while a reader or a virus scanner has either file open."""
    for seconds in _WAITS:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    try:
        os.replace(source, target)
    except PermissionError as error:
        raise PermissionError(f"{error.strerror or error}: close any program that has it open") from error


def _launcher(script: str) -> list[str]:
    """The start of a child process's arguments, to run a script such as "train", in a checkout or installed."""
    return [sys.executable, str(HERE / f"{script.removesuffix('.py')}.py")]


def command(script: str, *args: object) -> str:
    """The line that this user would type to run one of the scripts."""
    start = [_python(), _relative(HERE / f"{script}.py")] if CHECKOUT else ["layershuffle", script]
    return " ".join(_quote(str(word)) for word in [*start, *args])


def _python() -> str:
    """The shortest name for this interpreter."""
    python = Path(sys.executable)
    if Path(shutil.which("python") or "") == python:
        return "python"
    return _relative(python) if Path.cwd() in python.parent.parents else str(python)


def _relative(path: Path) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # it is on another drive
        return str(path)


def _quote(word: str) -> str:
    if sys.platform != "win32" or "MSYSTEM" in os.environ:  # Git Bash sets that
        return shlex.quote(word)
    quoted = subprocess.list2cmdline([word])  # enough for spaces, but not for what cmd and PowerShell act on
    return f'"{quoted}"' if re.search(r"[&|<>^(){};,']", word) and not quoted.startswith('"') else quoted


def main() -> None:
    script = sys.argv.pop(1).removesuffix(".py") if len(sys.argv) > 1 else "--help"
    if script in ("-h", "--help"):
        print(f"usage: layershuffle {{{','.join(SCRIPTS)}}} [ARGS ...]\nEach takes --help.")
    elif script in SCRIPTS:
        sys.path.insert(0, str(HERE))  # the scripts import each other by their flat names
        sys.modules["cli"] = sys.modules[__name__]  # this module too, so that there is one InputError
        runpy.run_path(str(HERE / f"{script}.py"), run_name="__main__")
    else:
        sys.exit(f"error: there is no command {script!r}; choose from {', '.join(SCRIPTS)}")
