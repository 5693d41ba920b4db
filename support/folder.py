"""A run's folder has one writer, and a new run never writes over a file that is already there."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from settings import Config
from support import files, source, stored
from support.cli import InputError, command

SAMPLER = "sampler.py"  # the config file that defined the run's sampler, if one did
_WRITTEN = ["ckpt.pt", "best.pt", "result.json", "log.csv", "curves.png", "source"]  # by every run
_CLEARED = "result.json best.pt log.csv curves.png explain.png switches.png maps.png seen.npz".split()


def refuse_taken(cfg: Config) -> bool:
    """Refuse a folder that holds any name that a new run would write. Returns whether there is a run to overwrite."""
    path = Path(cfg.out_dir)
    names = _WRITTEN + [SAMPLER] if source.of_sampler(cfg) else _WRITTEN
    found = [path / name for name in names if os.path.lexists(path / name)]
    if not cfg.out_dir or not found:
        return False
    # Our checkpoint is the first file that a run writes, so it vouches for the others.
    checkpoints = [file for file in found if file.suffix == ".pt"]
    if foreign := [file for file in checkpoints or found if not stored.is_checkpoint(file)]:
        raise files.not_ours(foreign[0], "give another --out_dir")
    if not cfg.overwrite:
        raise InputError(
            f"{path} already holds a run; go on with --init_from=resume, "
            "replace it with --overwrite=True, or give another --out_dir"
        )
    return True


def clear(path: Path) -> None:
    """Remove an old run. Its ckpt.pt stays until the new one replaces it."""
    for name in _CLEARED:
        (path / name).unlink(missing_ok=True)
    for name in "source", SAMPLER:  # these may be the only copy of an edit
        if (path / name).exists():
            files.set_aside(path / name)


def new(cfg: Config, configs: list[Path]) -> Path:
    stems = [file.stem for file in configs] or [cfg.program]
    for path in files.numbered(Path("runs") / "-".join([*stems, cfg.dataset, cfg.scale])):
        with contextlib.suppress(FileExistsError):  # even if a run that started just now made it
            path.mkdir(parents=True)
            break
    return path


class Held:
    """A folder that this process has locked. `held / name` is a file in it, provided that it has not been moved."""

    def __init__(self, path: Path) -> None:
        self.path, self._identity = path, path.stat()

    def __truediv__(self, name: str) -> Path:
        if not (self.path.exists() and os.path.samestat(self.path.stat(), self._identity)):
            raise InputError(
                f"{self.path} was renamed or deleted while its run was training. "
                f"Its last checkpoint resumes from the new place: {resume_command('NEW_PLACE')}"
            )
        return self.path / name


@contextlib.contextmanager
def hold(path: Path) -> Iterator[Held]:
    """Lock the folder. The system releases the lock when the process ends, however it ends."""
    path.mkdir(parents=True, exist_ok=True)
    remedy = "wait for it, or give another --out_dir"
    try:
        try:
            lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise
        except (OSError, NotImplementedError):  # some network mounts refuse locks, so a file's existence stands in
            remedy += f"; if that run was killed, delete {path / '.in-use'}"
            lock = filelock.SoftFileLock(path / ".in-use").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{path} is in use by another training run; {remedy}") from None
    with lock:
        yield Held(path)


def resume_command(path: str | Path, ranks: int = 1) -> str:
    launcher = f"torchrun --nproc_per_node={ranks} --no-python " if ranks > 1 else ""
    return launcher + command("train", "--init_from=resume", f"--out_dir={path}")
