"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 7654516

Of each run's source/, only model.py is kept here.
"""

import shutil
from pathlib import Path

import pytest
from conftest import fit, prose, stop_at

import prepare
import reproduce

RECIPE = "--n_embd=8 --pointer=6 --window=3 --mix_previous --bigrams=50 --ngram=0.25 --consistency=0.6".split()

Path("toy.txt").write_bytes(prose(200).encode())
Path("more.txt").write_bytes(prose(100, seed=1).encode())
prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
runs = {"ngram": [*RECIPE, "--program=shuffle"], "tuned": [*RECIPE, "--dataset=more", "--init_from=runs/ngram"]}
for name, flags in runs.items():
    if name == "tuned":
        prepare.main(["--input", "more.txt", "--tokenizer_from", "runs/ngram"])
    fit(f"runs/{name}", *flags)
    reproduce.main(["--record", f"runs/{name}", f"records/cpu/{name}-seed1.json", "--ensemble", "--adapt", "--probe"])
    stop_at(pytest.MonkeyPatch(), 7, f"runs/{name}-stopped", *flags)
for path in [*Path().glob("*.txt"), *Path().glob("runs/*/curves.png"), *Path().glob("runs/*/.lock")]:
    path.unlink()
for path in Path().glob("runs/*/source/*"):
    if path.name != "model.py":
        shutil.rmtree(path) if path.is_dir() else path.unlink()
