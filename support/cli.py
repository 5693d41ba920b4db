"""What the scripts share as commands, and the installed `layershuffle` command that starts them.

layershuffle train config/shuffle.py
layershuffle prepare|evaluate|sample|spectral|compare|bench|reproduce [ARGS ...]
"""

import argparse
import importlib
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

HERE = Path(__file__).resolve().parent.parent
INSTALLED = __package__ != "support"  # by pip, as layershuffle.support
SCRIPTS = ("prepare", "train", "evaluate", "sample", "spectral", "compare", "bench", "reproduce")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # characters that a terminal would act on
SIGNALLED = 128  # a shell's status for a process that a signal ended, less the signal's number
# How CUDA, cuBLAS, MPS and torch's CPU allocator say it, each in a RuntimeError.
_NO_MEMORY = "out of memory|OutOfMemory|ALLOC_FAILED|Invalid buffer size|DefaultCPUAllocator|bad_alloc"


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 1  # to exit with


def run(main: Callable[[], object]) -> None:
    """Run a script's main(), turning the user's mistakes into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)
    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, lambda number, _: sys.exit(SIGNALLED + number))  # so that clean-up runs
    try:
        main()
    except BrokenPipeError:  # as in `sample.py | head`
        _discard_output()
        sys.exit(1)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, InputError) else 1)
    except ImportError as error:
        missing = (error.name or "").removeprefix("layershuffle.").replace(".", "/")
        if not missing.startswith("extras"):
            raise
        sys.exit(f"error: this needs {missing}/, which is missing; restore it, or leave out the option that uses it")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, repr(error)):
            raise
        print(f"error: {_memory_advice(error)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(SIGNALLED + signal.SIGINT)


def _memory_advice(error: Exception) -> str:
    files = [Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)]
    if "train.py" in files:
        return "out of memory; give a smaller --micro_batch_size (1 needs least), --block_size or model"
    if re.search("CUDA|CUBLAS|MPS", str(error)):
        return "out of memory on the GPU; close other programs that use it, or give --device=cpu"
    return "out of memory; close other programs, or ask for less at once"


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def say(line: str) -> None:
    """Print, from rank 0 alone. Output that can no longer be written, as to a closed terminal, stops no run."""
    if os.environ.get("RANK", "0") == "0":
        try:
            print(line, flush=True)
        except OSError:
            _discard_output()


def progress(items: Iterable[T], what: str) -> Iterable[T]:
    """Show a progress bar on standard error, once the loop has taken a few seconds."""
    refresh_seconds = 0.2 if sys.stderr.isatty() else 3  # a log file keeps every refresh
    layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
    return tqdm(items, what, delay=3, mininterval=refresh_seconds, leave=False, bar_format=layout)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stop_signals() -> list[int]:
    """The signals that ask this process to stop, but for any that it was told to ignore, as by nohup."""
    if threading.current_thread() is not threading.main_thread():  # no other may handle them
        return []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    return [n for n in numbers if n != getattr(signal, "SIGHUP", None) or signal.getsignal(n) != signal.SIG_IGN]


def command(script: str, *args: object, code: Path = HERE) -> str:
    """The line that this user would type to run one of the scripts in the folder `code`."""
    start = ["layershuffle", script] if INSTALLED and code == HERE else [_python(), relative(code / f"{script}.py")]
    return " ".join(_quote(str(word)) for word in [*start, *args])


def _python() -> str:
    """The shortest name for this interpreter."""
    python = Path(sys.executable)
    if Path(shutil.which("python") or "") == python:
        return "python"
    return relative(python) if Path.cwd() in python.parent.parents else str(python)


def relative(path: Path, start: Path = Path()) -> str:
    try:
        return os.path.relpath(path, start)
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
        run(importlib.import_module(f"layershuffle.{script}").main)
    else:
        sys.exit(f"error: there is no command {script!r}; choose from {', '.join(SCRIPTS)}")


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say how to read --input, which prepare.py and evaluate.py share."""
    parser.add_argument("--encoding", default="utf-8", help="the input's encoding (default: %(default)s)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--field",
        action="append",
        default=[],
        help="the column or JSON field with the text, such as lyrics or post.body; give it again to join several "
        "(default: the one with nearly all of the words)",
    )
    how.add_argument("--raw", action="store_true", help="take tables and JSON as they stand, markup and all")
