"""A run's folder, and what a person reads of it: the progress bar, log.csv and curves.png."""

import csv
import itertools
import math
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cli import CHECKOUT, HERE, InputError, command, write_atomically
from settings import Config

RUN_FILES = ("ckpt.pt", "best.pt", "result.json", "log.csv", "curves.png", "switches.png", "maps.png")
COLUMNS = ("step", "loss", "depth", "train_bpb", "val_bpb")


def refuse_taken(cfg: Config) -> None:
    if cfg.out_dir and not cfg.overwrite and any((Path(cfg.out_dir) / name).exists() for name in RUN_FILES):
        raise InputError(
            f"{cfg.out_dir} already holds a run; go on with --init_from=resume, "
            "replace it with --overwrite=True, or give another --out_dir"
        )


def new_folder(cfg: Config, files: list[Path]) -> Path:
    if cfg.out_dir:
        path = Path(cfg.out_dir)
        path.mkdir(parents=True, exist_ok=True)
        for name in RUN_FILES:
            (path / name).unlink(missing_ok=True)
        return path
    name = "-".join([*([file.stem for file in files] or [cfg.program]), cfg.dataset, cfg.scale])
    for number in itertools.count(1):
        path = Path("runs") / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)  # fails if taken, even by a run that started just now
            break
        except FileExistsError:
            continue
    return path


def resume_command(out_dir: str, ranks: int) -> str:
    launcher = f"torchrun --nproc_per_node={ranks} --no-python " if ranks > 1 else ""
    return launcher + command("train", "--init_from=resume", f"--out_dir={out_dir}")


def code_commit() -> str:
    """The commit that is running, with -dirty if a script or config differs from it."""

    def git(*args: str) -> str:
        return subprocess.run(["git", "-C", HERE, *args], capture_output=True, text=True, check=True).stdout.strip()

    try:
        if CHECKOUT:
            return git("rev-parse", "--short=10", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "--", "*.py"))
    except (OSError, subprocess.CalledProcessError):
        pass
    return "unknown"


def clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


@dataclass
class Stats:
    """A run's totals, which carry over when it resumes."""

    commit: str
    best_bpb: float = math.inf  # on val, as scored during training
    block_passes: int = 0
    eval_seconds: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # summed over threads; other work on the machine barely moves it
    since: tuple[float, float] = field(default_factory=clocks)

    def now(self) -> dict[str, Any]:
        totals = asdict(self)
        for name, start, end in zip(("seconds", "cpu_seconds"), totals.pop("since"), clocks(), strict=True):
            totals[name] += end - start
        return totals


def read_log(folder: Path) -> list[dict[str, float]]:
    with open(folder / "log.csv", newline="") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


class Log:
    """Writes log.csv, and shows a bar on a terminal and plain lines elsewhere."""

    def __init__(self, cfg: Config, step: int) -> None:
        self.cfg, self.path = cfg, Path(cfg.out_dir) / "log.csv"
        # Rows after the checkpoint are about to be made again, and a killed run may have left half of one.
        rows = self.path.read_text().split("\n")[1:-1] if self.path.exists() else []
        kept = [",".join(COLUMNS)] + [row for row in rows if row.strip() and int(row.partition(",")[0]) <= step]
        write_atomically(self.path, "".join(row + "\n" for row in kept).encode())
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=cfg.max_iters, initial=step, bar_format=layout, disable=not sys.stderr.isatty())
        self.first: tuple[int, float] | None = None
        self.score = ""

    def write(self, step: int, loss: float, depth: int, scores: tuple[float, float] | None) -> None:
        with open(self.path, "a") as file:
            file.write(",".join(map(str, (step, loss, depth, *(scores or ("", ""))))) + "\n")

    def show(self, step: int, loss: float, scores: tuple[float, float] | None) -> None:
        if scores:
            self.score = f", bpb {scores[0]:.3f} train {scores[1]:.3f} val"
        line = f"step {step}/{self.cfg.max_iters}, loss {loss:.3f}{self.score}"
        if self.first is None:
            self.first = step, time.perf_counter()  # the clock starts after compiling
        else:
            rate = (step - self.first[0]) / (time.perf_counter() - self.first[1])
            left = tqdm.format_interval((self.cfg.max_iters - step) / rate)
            line += f", {rate * self.cfg.batch_size * self.cfg.block_size:,.0f} tokens/s, {left} left"
        if self.bar.disable:
            print(line)
        else:
            self.bar.n = step
            self.bar.set_description_str(line)


def draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure

    rows = read_log(folder)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([row["step"] for row in rows], [row["loss"] for row in rows], lw=1)
    left.set(xlabel="step", ylabel="nats per token", title="training loss (dropout on, that step's order)")
    scored = [row for row in rows if "val_bpb" in row]
    for split in "train", "val":
        right.plot([row["step"] for row in scored], [row[f"{split}_bpb"] for row in scored], "o-", label=split)
    right.set(xlabel="step", ylabel="bits per byte", title="averaged weights (dropout off)")
    right.legend()
    figure.savefig(folder / "curves.png", dpi=100)
