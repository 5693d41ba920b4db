"""log.csv and the progress bar."""

import contextlib
import csv
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from settings import Config
from support import files
from support.cli import say
from support.folder import Held

COLUMNS = ("step", "loss", "depth", "train_bpb", "val_bpb", "lr", "grad_norm")

Row = dict[str, float]


def _read_rows(path: Path) -> tuple[list[Row], int]:
    """A log's rows, and how many more could not be read: a kill can cut one short, and a spreadsheet garble all."""
    rows, unread = [], 0
    with contextlib.suppress(OSError, csv.Error):
        for cells in csv.DictReader(path.read_text("utf-8-sig", "replace").splitlines()):
            try:
                row = {name: float(cell) for name, cell in cells.items() if cell != ""}
                rows.append(row | {"step": row["step"]})
            except (ValueError, TypeError, KeyError):
                unread += 1
    return rows, unread


def read(folder: Path) -> list[Row]:
    return _read_rows(folder / "log.csv")[0]


class Log:
    """Writes log.csv, which never stops a run, and shows a bar on a terminal and plain lines elsewhere."""

    def __init__(self, cfg: Config, folder: Held, step: int, tracker: Any = None) -> None:
        self.cfg, self.folder, self.tracker = cfg, folder, tracker
        rows, unread = _read_rows(path := folder / "log.csv")
        if unread:
            with contextlib.suppress(OSError):
                say(f"note: {unread} rows of {path} cannot be read, and are kept only in {files.set_aside(path)}")
        self.rows = [row for row in rows if row["step"] <= step]  # later ones are about to be made again
        self.columns = list(dict.fromkeys([*COLUMNS, *(name for row in self.rows for name in row)]))
        self.behind = False  # the file, after a write that failed
        self._store(whole=True)
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=cfg.max_iters, initial=step, bar_format=layout, disable=not sys.stderr.isatty())
        self.first: tuple[int, float] | None = None
        self.score = ""

    def add(self, row: Row) -> None:
        self.rows.append(row)
        new = [name for name in row if name not in self.columns]
        self.columns += new
        self._store(whole=self.behind or bool(new))
        if self.tracker:
            self.tracker.log(row, step=int(row["step"]))

    def _store(self, whole: bool) -> None:
        """Write the file anew, or append the last row."""
        path = self.folder / "log.csv"
        try:
            with open(path, "w" if whole else "a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if whole:
                    writer.writeheader()
                for row in self.rows if whole else self.rows[-1:]:
                    writer.writerow({name: str(value).removesuffix(".0") for name, value in row.items()})
            self.behind = False
        except OSError as error:
            if not self.behind:
                say(f"note: cannot write {path} ({error.strerror}); it will catch up once it is free")
            self.behind = True

    def show(self, row: dict[str, Any]) -> None:
        step = row["step"]
        if "val_bpb" in row:
            net = f" (net alone {row['val_net_bpb']:.3f})" if "val_net_bpb" in row else ""
            self.score = f", bpb at step {step}: {row['train_bpb']:.3f} train, {row['val_bpb']:.3f} val{net}"
        line = f"step {step}/{self.cfg.max_iters}, loss {row['loss']:.3f}{self.score}"
        if self.first is None:
            self.first = step, time.perf_counter()  # the clock starts after compiling
        else:
            rate = (step - self.first[0]) / (time.perf_counter() - self.first[1])
            left = tqdm.format_interval((self.cfg.max_iters - step) / rate)
            line += f", {rate * self.cfg.batch_size * self.cfg.block_size:,.0f} tokens/s, {left} left"
        if self.bar.disable:
            say(line)
        else:
            self.bar.n = step
            self.bar.set_description_str(line)
