"""A run's folder, and its account of itself: the code that trained it, the progress bar, log.csv and curves.png."""

import ast
import contextlib
import csv
import functools
import hashlib
import itertools
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from cli import CHECKOUT, HERE, InputError, command
from settings import Config

RUN_FILES = ("ckpt.pt", "best.pt", "result.json", "log.csv", "curves.png", "switches.png", "maps.png", "explain.png")
COLUMNS = ("step", "loss", "depth", "train_bpb", "val_bpb")
# These cannot move a score, or do so only through the keys and the dataset, which a run keeps anyway.
_NOT_DIGESTED = {"adapt", "cli", "configurator", "hardware", "prepare", "runlog", "sample", "tokenizer"}
_NOT_DIGESTED |= {"explain", "explain.probes", "explain.views"}
_AT_IMPORT = {path: path.read_bytes() for path in [*HERE.glob("*.py"), *HERE.glob("launch/*.py")]}


def is_leader() -> bool:
    """Under torchrun, only rank 0 prints, scores and writes."""
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    if is_leader():
        print(line)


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


@contextlib.contextmanager
def _only_writer(folder: str) -> Iterator[None]:
    """Hold a run's folder. The system lets go of it when the process ends, however it ends."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(Path(folder) / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another training; wait for it, or give another --out_dir") from None
    with held:
        yield


def resume_command(out_dir: str, ranks: int) -> str:
    launcher = f"torchrun --nproc_per_node={ranks} --no-python " if ranks > 1 else ""
    return launcher + command("train", "--init_from=resume", f"--out_dir={out_dir}")


def code_commit() -> str:
    """The commit that is running, with -dirty if a script or config differs from it."""

    def git(*args: str) -> str:
        return subprocess.run(["git", "-C", HERE, *args], capture_output=True, text=True, check=True).stdout.strip()

    try:
        if CHECKOUT:
            commit = git("rev-parse", "--short=10", "HEAD")
            return f"{commit}-dirty" if git("status", "--porcelain", "--", "*.py") else commit
    except (OSError, subprocess.CalledProcessError):
        pass
    return "unknown"


def _code(cfg: Config, files: list[Path]) -> dict[str, str]:
    """A digest of each file of code that trains this run: train.py, config files with code, and what they import."""
    skipped = _NOT_DIGESTED if cfg.spectral else _NOT_DIGESTED | {"spectral"}
    sources: dict[Path, _Source] = {}
    todo = [HERE / "train.py", *files]
    for path in todo:
        source = _parse(path.read_bytes())
        if source.has_functions or source.imports or path not in files:
            sources[path] = source
        for name in sorted(source.imports - skipped):
            stems = [folder / name.replace(".", "/") for folder in (HERE, path.parent)]
            places = [place for stem in stems for place in (stem.with_suffix(".py"), stem / "__init__.py")]
            found = next((place for place in places if place.is_file()), None)
            if found and found not in todo:
                todo.append(found)

    # Of the samplers, only the run's counts, and any that other code names.
    samplers = [entry for source in sources.values() for entry in source.samplers.items()]
    named = {cfg.program, f"{cfg.program}_"}.union(*(source.names for source in sources.values()))
    for _ in samplers:  # one may call another, which calls a third
        named.update(*[part.names for name, part in samplers if name in named])

    digests = {}
    for path, source in sources.items():
        used = [part.meaning for sampler, part in source.samplers.items() if sampler in named]
        name = path.name if path in files or path.parent in (HERE, Path()) else f"{path.parent.name}/{path.name}"
        digests[name] = hashlib.sha256(repr([source.meaning, used]).encode()).hexdigest()[:8]
    return dict(sorted(digests.items()))


def _edited_since_import() -> list[str]:
    """Files that this process may be running an older version of, as a notebook does."""
    edited = [path for path, code in _AT_IMPORT.items() if path.exists() and path.read_bytes() != code]
    return [path.relative_to(HERE).as_posix() for path in edited]


class _Source:
    """What a piece of code says, names and imports. Its samplers are kept apart, each as a piece of its own."""

    def __init__(self, tree: ast.Module | ast.FunctionDef) -> None:
        nodes = list(ast.walk(tree))
        self.has_functions = any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in nodes)
        self.imports = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module:
                self.imports |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.ClassDef) and node.name == "Config":  # a run keeps its keys anyway
                node.body = [part for part in node.body if not isinstance(part, ast.AnnAssign)]
        self.patches = any(isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes)
        self.samplers: dict[str, _Source] = {}
        for node in list(tree.body):
            if isinstance(node, ast.FunctionDef) and "sampler" in map(ast.unparse, node.decorator_list):
                self.samplers[node.name] = _Source(node)
                tree.body.remove(node)
        self.names = {getattr(node, kind, "") for node in ast.walk(tree) for kind in ("id", "attr")}
        given = [node.value for node in nodes if isinstance(node, ast.keyword)]  # as in replace(cfg, program="loop")
        self.names |= {node.value for node in given if isinstance(node, ast.Constant)}
        self.meaning = repr(_meaning(tree))


@functools.cache
def _parse(code: bytes) -> _Source:
    return _Source(ast.parse(code))


def _meaning(node: object) -> object:
    """A syntax tree less its docstrings, and less the empty fields that come and go with Python's version."""
    if isinstance(node, list):
        return [_meaning(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return type(node).__name__, {k: _meaning(v) for k, v in ast.iter_fields(node) if v not in (None, [])}
    return node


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
    code: dict[str, str] = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)  # to keys or code, on resuming
    hardware: str = ""
    fine_tuned_from: str = ""

    def now(self) -> dict[str, Any]:
        totals = asdict(self)
        for name, start, end in zip(("seconds", "cpu_seconds"), totals.pop("since"), clocks(), strict=True):
            totals[name] += end - start
        return totals


def _read_rows(path: Path) -> tuple[list[dict[str, float]], int]:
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


def read_log(folder: Path) -> list[dict[str, float]]:
    return _read_rows(folder / "log.csv")[0]


class Log:
    """Writes log.csv, which never stops a run, and shows a bar on a terminal and plain lines elsewhere."""

    def __init__(self, cfg: Config, step: int) -> None:
        self.cfg, self.path = cfg, Path(cfg.out_dir) / "log.csv"
        rows, unread = _read_rows(self.path)
        if unread:
            with contextlib.suppress(OSError):
                copy = shutil.copy(self.path, self.path.with_name(f"log-at-step-{step}.csv"))
                print(f"note: {unread} rows of {self.path} cannot be read, and are kept only in {copy}")
        self.rows = [row for row in rows if row["step"] <= step]  # later ones are about to be made again
        self.columns = list(dict.fromkeys([*COLUMNS, *(name for row in self.rows for name in row)]))
        self.behind = False  # the file, after a write that failed
        self._store(whole=True)
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=cfg.max_iters, initial=step, bar_format=layout, disable=not sys.stderr.isatty())
        self.first: tuple[int, float] | None = None
        self.score = ""

    def write(
        self,
        step: int,
        loss: float,
        depth: int,
        scores: tuple[float, float] | None,
        more: dict[str, float] | None = None,
    ) -> None:
        row = (more or {}) | {"step": step, "loss": loss, "depth": depth}
        if scores:
            row["train_bpb"], row["val_bpb"] = scores
        self._add(row)

    def _add(self, row: dict[str, float]) -> None:
        self.rows.append(row)
        new = [name for name in row if name not in self.columns]
        self.columns += new
        self._store(whole=self.behind or bool(new))

    def _store(self, whole: bool) -> None:
        """Write the file anew, or append the last row."""
        try:
            with open(self.path, "w" if whole else "a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if whole:
                    writer.writeheader()
                for row in self.rows if whole else self.rows[-1:]:
                    writer.writerow({name: str(value).removesuffix(".0") for name, value in row.items()})
            self.behind = False
        except OSError as error:
            if not self.behind:
                print(f"note: cannot write {self.path} ({error.strerror}); it will catch up once it is free")
            self.behind = True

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
    trained = [row for row in rows if "loss" in row]
    left.plot([row["step"] for row in trained], [row["loss"] for row in trained], lw=1)
    left.set(xlabel="step", ylabel="nats per token", title="training loss (dropout on, that step's order)")
    scored = [row for row in rows if "train_bpb" in row and "val_bpb" in row]
    for split in "train", "val":
        right.plot([row["step"] for row in scored], [row[f"{split}_bpb"] for row in scored], "o-", label=split)
    right.set(xlabel="step", ylabel="bits per byte", title="averaged weights (dropout off)")
    right.legend()
    try:
        figure.savefig(folder / "curves.png", dpi=100)
    except OSError as error:
        print(f"note: cannot write {folder / 'curves.png'} ({error.strerror})")
