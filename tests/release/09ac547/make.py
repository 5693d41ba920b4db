"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 09ac547
"""

import signal
from pathlib import Path

from conftest import ADDED, TINY, toy_text

import measure
import prepare
import train
from trainer import Trainer


def stop_at_seven(self, step=Trainer.step):
    outcome = step(self)
    if self.steps == 7:
        signal.raise_signal(signal.SIGINT)
    return outcome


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
