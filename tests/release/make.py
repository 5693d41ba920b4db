"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 09ac547
"""

import ast
import importlib
import inspect
import json
import signal
from pathlib import Path

from conftest import ADDED, ROOT, TINY, toy_text

import measure
import prepare
import train
from trainer import Trainer


def parameters(function):
    return [[p.name, p.kind.name, p.default is not p.empty] for p in inspect.signature(function).parameters.values()]


def public_names():
    """Each name that a module or its classes define, with its parameters if it can be called."""
    for path in sorted(ROOT.glob("*.py")):
        module = importlib.import_module(path.stem)
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                stored = [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
                yield from ((f"{path.stem}.{n.id}", None) for n in stored if hasattr(module, n.id))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                thing = getattr(module, node.name)
                is_error = inspect.isclass(thing) and issubclass(thing, Exception)
                yield f"{path.stem}.{node.name}", None if is_error else parameters(thing)
                for part in node.body if isinstance(node, ast.ClassDef) else []:
                    if isinstance(part, ast.FunctionDef) and not part.name.startswith("_"):
                        yield f"{path.stem}.{node.name}.{part.name}", parameters(getattr(thing, part.name))


def stop_at_seven(self, step=Trainer.step):
    outcome = step(self)
    if self.steps == 7:
        signal.raise_signal(signal.SIGINT)
    return outcome


names = dict(public_names())
Path("names.json").write_text(
    "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in names.items()) + "\n}\n"
)
Path("toy.txt").write_bytes(toy_text(200).encode())
prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
Path("toy.txt").unlink()
runs = {"shuffle": "--program=shuffle --spectral --spectral_bins=8", "pointer": f"--program=loop --in_epochs {ADDED}"}
for name, flags in runs.items():
    train.main([*TINY, "--n_embd=8", *flags.split(), f"--out_dir=runs/{name}"])
    measure.main([f"runs/{name}", f"records/cpu/{name}-seed1.json", "--ensemble", "--adapt", "--probe"])
    Path(f"runs/{name}/curves.png").unlink()
Trainer.step = stop_at_seven
for name, flags in runs.items():
    try:
        train.main([*TINY, "--n_embd=8", *flags.split(), f"--out_dir=runs/{name}-stopped"])
    except SystemExit:
        pass
