"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 94e250d

Of each run's source/, only model.py is kept here.
"""

import shutil
from pathlib import Path

import pytest
from conftest import fit, prose, stop_at

import prepare
import reproduce

RECIPE = "--pointer=6 --pointer_match=2 --window=3 --mix_previous --bigrams=50 --ngram=0.25 --consistency=0.6".split()
SAMPLER = """from programs import sampler

@sampler
def middle(cfg, rng):
    return [0] + [1] * int(rng.integers(1, 4)) + [2]

program = "middle"
"""

Path("toy.txt").write_bytes(prose(200).encode())
Path("more.txt").write_bytes(prose(100, seed=1).encode())
Path("middle.py").write_text(SAMPLER)
prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
runs = {
    "plain": ["--program=loop", "--spectral"],
    "middle": ["middle.py"],
    "recipe": [*RECIPE, "--in_epochs", "--eval_context=40"],
    "child": [*RECIPE, "--dataset=more", "--init_from=runs/recipe"],
}
for name, flags in runs.items():
    if name == "child":
        prepare.main(["--input", "more.txt", "--tokenizer_from", "runs/recipe"])
    fit(f"runs/{name}", "--n_embd=8", *flags)
    reproduce.main(["--record", f"runs/{name}", f"records/cpu/{name}-seed1.json", "--ensemble", "--adapt", "--probe"])
    stop_at(pytest.MonkeyPatch(), 7, f"runs/{name}-stopped", "--n_embd=8", *flags)
for path in [*Path().glob("*.txt"), Path("middle.py"), *Path().glob("runs/*/curves.png"), *Path().glob("runs/*/.lock")]:
    path.unlink()
for path in Path().glob("runs/*/source/*"):
    if path.name != "model.py":
        shutil.rmtree(path) if path.is_dir() else path.unlink()
