"""Writing files: each is written whole or not at all."""

import contextlib
import io
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.cli import InputError

_WAITS = (0.01, 0.05, 0.2, 0.5, 1, 2)  # seconds between tries at a file that another program holds


def not_ours(path: Path, remedy: str) -> InputError:
    return InputError(f"{path} is in the way, and layershuffle may not have written it; move or delete it, or {remedy}")


def numbered(path: Path) -> Iterator[Path]:
    """path, path-2, path-3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def set_aside(path: Path) -> Path:
    """Make room for a new file, and lose nothing. Returns where the old one went."""
    return path.rename(next(new for new in numbered(path.with_name(f"{path.name}.old")) if not new.exists()))


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the path holds all of the old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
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


def save_picture(figure: Any, path: Path) -> None:
    """Write a matplotlib figure, in the format that the path's suffix names."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:], dpi=100)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
