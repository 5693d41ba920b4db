"""Writing files: whole or not at all, and never over one that we did not write."""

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
_PICTURE_MARK = "drawn by layershuffle"
_RELEASED_SIZES = {(1000, 380), (1000, 420), (750, 420), (900, 420), (1100, 640), (1200, 520)}


def not_ours(path: Path, remedy: str = "") -> InputError:
    other = f", or {remedy}" if remedy else ""
    return InputError(f"{path} is not a file that layershuffle wrote, or has been changed; move or delete it{other}")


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
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:], dpi=100, metadata={"Creator": _PICTURE_MARK})
    if path.exists() and not is_our_picture(path):
        raise not_ours(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())


def is_our_picture(path: Path) -> bool:
    """Ours carry a mark. A PNG that a release drew has none, and is known by its maker and its exact size."""
    content = path.read_bytes()
    if content.startswith(b"\x89PNG") and b"Matplotlib" in content:
        width, height = int.from_bytes(content[16:20], "big"), int.from_bytes(content[20:24], "big")
        if (width, height) in _RELEASED_SIZES or (path.name, height) == ("maps.png", 500):
            return True
    return _PICTURE_MARK.encode() in content
