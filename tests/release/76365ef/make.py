"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 76365ef
"""

import signal
from pathlib import Path

import measure
from conftest import ADDED, TINY, toy_text
from trainer import Trainer

import prepare
import train

SAMPLER = """from programs import sampler

@sampler
def ends(cfg, rng, step):
    return [2, *rng.integers(cfg.n_layer, size=1 + step // 6), 0]

program = "ends"
"""


def stop_at_seven(self, step=Trainer.step):
    outcome = step(self)
    if self.steps == 7:
        signal.raise_signal(signal.SIGINT)
    return outcome


Path("ends.py").write_text(SAMPLER)
Path("toy.txt").write_bytes(toy_text(200).encode())
prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
runs = {"sampler": "ends.py", "record": f"--in_epochs --eval_context=40 {ADDED}"}
for name, flags in runs.items():
    train.main([*TINY, "--n_embd=8", *flags.split(), f"--out_dir=runs/{name}"])
    measure.main([f"runs/{name}", f"records/cpu/{name}-seed1.json", "--ensemble", "--adapt", "--probe"])
Trainer.step = stop_at_seven
for name, flags in runs.items():
    try:
        train.main([*TINY, "--n_embd=8", *flags.split(), f"--out_dir=runs/{name}-stopped"])
    except SystemExit:
        pass
for path in [Path("toy.txt"), Path("ends.py"), *Path().glob("runs/*/curves.png"), *Path().glob("runs/*/.lock")]:
    path.unlink()
