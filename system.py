"""What every script needs from the operating system: errors, output, signals and files that are written whole.

It does not import torch, which takes seconds, so that prepare.py starts at once.
"""

import argparse
import contextlib
import importlib.util
import io
import itertools
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TypeVar

_HOW_TO_INSTALL = "activate the virtual environment (source .venv/bin/activate), or have ./run.sh install one"
# Each command imports this file first, so that it can say this in place of a traceback.
if not all(map(importlib.util.find_spec, "torch numpy tiktoken tqdm filelock certifi".split())):
    sys.exit(f"error: this Python lacks some of the packages in requirements.txt; {_HOW_TO_INSTALL}")

from tqdm import tqdm  # noqa: E402

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
INSTALLED = bool(__package__)  # by pip, as layershuffle.system
HAS_EXTRAS = (HERE / "extras").exists()
COMMANDS = "prepare train evaluate sample spectral compare bench reproduce".split()
SIGNALLED = 128  # a process that a signal ends exits with this, plus the signal's number
# The files as they were when Python first imported one of ours. source.py uses this to notice an edit since then.
AS_IMPORTED = {path: path.read_bytes() for path in [*HERE.glob("*.py"), *HERE.glob("extras/**/*.py")]}
# How CUDA, cuBLAS, MPS, torch's CPU allocator and Python say that the memory has run out.
_NO_MEMORY = "out of memory|MemoryError|ALLOC_FAILED|Invalid buffer size|DefaultCPUAllocator|bad_alloc"

owns_process = False  # a command does, but not a call from Python, nor IPython's %run


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""

    status = 1  # to exit with


# ---- Commands ----


def as_command(main: Callable[[], object]) -> None:
    """Call a script's main(). A user's mistake becomes one line and a non-zero exit, and a bug keeps its traceback."""
    global owns_process
    if owns_process := "IPython" not in sys.modules:
        if isinstance(sys.stdout, io.TextIOWrapper):
            encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)
        for number in stop_signals():
            signal.signal(number, lambda number, _: sys.exit(SIGNALLED + number))  # so that clean-up runs
        os.environ.pop("MPLBACKEND", None)  # we only draw into files, and Jupyter's may not be installed here
    try:
        main()
    except BrokenPipeError:  # as in `sample.py | head`
        _discard_output()
        sys.exit(1)
    except (InputError, OSError) as error:
        warn(f"error: {error}")
        sys.exit(getattr(error, "status", 1))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; " + ("restore extras/" if "extras" in str(error) else _HOW_TO_INSTALL))
    except Exception as error:
        if re.search(_NO_MEMORY, repr(error)):
            sys.exit(
                "error: out of memory; close other programs, give a smaller --micro_batch_size or model for "
                "training, or leave a full GPU with --device=cpu"
            )
        if "CUDA error" in str(error):
            sys.exit(f"error: {first_line(error)}. Check that no other run or program is sharing the GPU")
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):  # pages of the compiler's internals
            sys.exit(
                f"error: compiling failed ({first_line(error)}); give --compile=False, which also shows the line of "
                "any mistake in an edited model"
            )
        raise


def main() -> None:
    """The installed command: layershuffle train config/shuffle.py"""
    parser = argparse.ArgumentParser("layershuffle", epilog="Each command takes --help.")
    parser.add_argument("command", choices=COMMANDS, type=lambda word: word.removesuffix(".py"))
    script = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    as_command(importlib.import_module(f"layershuffle.{script}").main)


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def run_parser(description: str | None) -> argparse.ArgumentParser:
    """For a command that uses one trained run."""
    flags = parser(description)
    flags.add_argument("run", metavar="RUN", nargs="?", help="a run's folder, or a checkpoint (default: the newest)")
    flags.add_argument("--device", default="auto")
    return flags


def asks_for_extras(parser: argparse.ArgumentParser, argv: list[str] | None) -> bool:
    """Whether a command line has flags that the core's parser lacks, or asks for the list of all flags."""
    if {"-h", "--help"}.intersection(argv or sys.argv):
        return HAS_EXTRAS
    return bool(parser.parse_known_intermixed_args(argv)[1])


def command(script: str, *args: object, code: Path = HERE) -> str:
    """The line that this user would type to run one of the scripts in the folder `code`."""
    python = sys.executable
    if shutil.which("python") == python:
        python = "python"
    start = [python.removeprefix(os.getcwd() + os.sep), relative(code / f"{script}.py")]
    if INSTALLED and code == HERE:
        start = ["layershuffle", script]
    words = [str(word) for word in [*start, *args]]
    if sys.platform == "win32" and "MSYSTEM" not in os.environ:  # cmd or PowerShell, and not Git Bash
        return " ".join(f'"{word}"' if re.search(r"[\s&|<>^(){};,']", word) else word for word in words)
    return shlex.join(words)


def our_modules() -> dict[str, ModuleType]:
    """Those that have been imported, by the names that they have in a checkout."""
    found = {}
    for path in AS_IMPORTED:
        name = ".".join(path.relative_to(HERE).with_suffix("").parts).removesuffix(".__init__")
        if module := sys.modules.get(f"layershuffle.{name}" if INSTALLED else name):
            found[name] = module
    return found


@contextlib.contextmanager
def importable(modules: dict[str, ModuleType]) -> Iterator[None]:
    """In here, importing one of these names gives that module."""
    shadowed = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(shadowed)


def stop_signals() -> list[int]:
    """The signals that ask this process to stop. Under nohup, a hang-up is not one of them."""
    if threading.current_thread() is not threading.main_thread():  # no other thread may handle them
        return []
    names = ["SIGINT", "SIGTERM", "SIGBREAK"]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return [number for number in signal.Signals if number.name in names]


# ---- Output ----


def printable(text: str) -> str:
    """Text from a model or a file's name, with the characters that a terminal would act on spelled out, as \\x1b."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    """Print, from rank 0 alone under torchrun. Output that cannot be written, as to a closed terminal, stops no run."""
    if os.environ.get("RANK", "0") == "0":
        try:
            print(printable(text) + "\n", end="", flush=True)  # in one write, so that threads never share a line
        except OSError:
            _discard_output()


def warn(text: str) -> None:
    """Print to standard error, so that standard output can be JSON or a sample."""
    print(printable(text), file=sys.stderr)


def progress(items: Iterable[T], what: str) -> Iterable[T]:
    """Show a progress bar if standard error is a terminal, once the loop has taken a few seconds."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
    return tqdm(items, what, delay=3, disable=None, leave=False, bar_format=layout)


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:120]


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# ---- Files ----


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the path holds all of the old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace(partial, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(
            f"could not write {path} ({error.strerror}); any earlier version is intact. Check that the disk has "
            "room, and close any program that has the file open"
        ) from error


def replace(new: Path, path: Path) -> None:
    """Windows refuses to replace a file while a reader or a virus scanner has it open, so try for a few seconds."""
    for seconds in 0.01, 0.1, 1, 2:
        with contextlib.suppress(PermissionError):
            return os.replace(new, path)
        time.sleep(seconds)
    os.replace(new, path)


def unused_name(path: Path) -> Path:
    """The first of path, path-2, path-3 and so on that does not exist."""
    numbered = (Path(f"{path}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def not_ours(path: Path, remedy: str) -> InputError:
    return InputError(f"{path} is in the way, and layershuffle may not have written it; move or delete it, or {remedy}")


def relative(path: Path, start: Path = Path()) -> str:
    try:
        return os.path.relpath(path, start)
    except ValueError:  # it is on another drive
        return str(path)
