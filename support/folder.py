"""A run's folder has one writer, which replaces only what a run wrote."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from settings import Config
from support import files, source, stored
from support.cli import InputError, command

SAMPLER = "sampler.py"  # the config file that defined the run's sampler, if one did
SEEN = "seen.npz"
_FIRST_BYTES = {  # how each of a run's files begins, but for the checkpoints
    "result.json": b'{\n "val_bpb"',
    "log.csv": b"step,loss,depth",
    SAMPLER: b"globals().update(",
    SEEN: b"PK",
    **dict.fromkeys(["curves.png", "switches.png", "maps.png", "explain.png"], b"\x89PNG"),
}
_EVERY_RUNS = ("ckpt.pt", "best.pt", "result.json", "log.csv", "curves.png", SEEN)


def is_taken(path: Path) -> bool:
    return any((path / name).exists() for name in _EVERY_RUNS)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".pt":
        return stored.is_checkpoint(path)
    if path.name != SAMPLER and not any(_is_ours(path.with_name(name)) for name in ("ckpt.pt", "best.pt")):
        return False
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path.is_file() else b""
    return content.startswith(_FIRST_BYTES[path.name]) and (path.suffix != ".png" or files.is_our_picture(path))


def refuse_taken(cfg: Config) -> None:
    if not cfg.out_dir:
        return
    path = Path(cfg.out_dir)
    for name in [*_EVERY_RUNS, *([SAMPLER] if source.of_sampler(cfg) else [])]:
        if (path / name).exists() and not _is_ours(path / name):
            raise files.not_ours(path / name, "give another --out_dir")
    if is_taken(path) and not cfg.overwrite:
        raise InputError(
            f"{path} already holds a run; go on with --init_from=resume, "
            "replace it with --overwrite=True, or give another --out_dir"
        )


def clear(path: Path) -> None:
    for file in [path / name for name in [*_FIRST_BYTES, "best.pt", "ckpt.pt"] if _is_ours(path / name)]:
        file.unlink()
    source.remove(path)


def new(cfg: Config, configs: list[Path]) -> Path:
    name = "-".join([*([file.stem for file in configs] or [cfg.program]), cfg.dataset, cfg.scale])
    for path in files.numbered(Path("runs") / name):
        with contextlib.suppress(FileExistsError):  # even by a run that started just now
            path.mkdir(parents=True)
            break
    return path


class Held:
    """A folder that this process has locked. `held / name` is a file in it, even once it has been renamed."""

    def __init__(self, path: Path, descriptor: int | None) -> None:
        self._path, self._descriptor = path, descriptor

    @property
    def path(self) -> Path:
        if self._descriptor is None:
            return self._path
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._descriptor))):
            here = os.open(".", os.O_RDONLY)
            try:
                os.fchdir(self._descriptor)
                self._path = Path.cwd()
            except FileNotFoundError:
                raise InputError(f"{self._path} was deleted while its run was training; start again") from None
            finally:
                os.fchdir(here)
                os.close(here)
        return self._path

    def __truediv__(self, name: str) -> Path:
        return self.path / name


@contextlib.contextmanager
def hold(path: Path) -> Iterator[Held]:
    """The system lets go of the folder when the process ends, however it ends."""
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path / ".lock").acquire(blocking=False))
        except filelock.Timeout:
            raise InputError(f"{path} is in use by another training; wait for it, or give another --out_dir") from None
        descriptor = None  # Windows renames no folder that has a file open
        if sys.platform != "win32":
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        yield Held(path, descriptor)


def in_use(path: Path) -> bool:
    try:
        with hold(path):
            return False
    except InputError:
        return True


def resume_command(path: str | Path, ranks: int = 1) -> str:
    launcher = f"torchrun --nproc_per_node={ranks} --no-python " if ranks > 1 else ""
    return launcher + command("train", "--init_from=resume", f"--out_dir={path}")
