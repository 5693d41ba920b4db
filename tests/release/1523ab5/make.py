"""How the files beside this one were made, from made-up text. Run it in an empty folder:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py     # CHECKOUT is at the release, 1523ab5

The dataset is the one that the pin of 94e250d holds, so data/ is not kept here, and neither is source/.
"""

import shutil
from pathlib import Path

from conftest import fit, prose, stop_at

import prepare
import reproduce

Path("toy.txt").write_bytes(prose(200).encode())
prepare.main(["--input", "toy.txt", "--vocab_size", "270"])
flags = "--n_embd=8", "--program=shuffle"
fit("runs/shuffle", *flags)
reproduce.main("--record runs/shuffle records/cpu/shuffle-seed1.json --ensemble --adapt --probe".split())
stop_at(7, "runs/shuffle-stopped", *flags)
for path in [Path("toy.txt"), *Path().glob("runs/*/curves.png"), *Path().glob("runs/*/.lock")]:
    path.unlink()
for path in [Path("data"), *Path().glob("runs/*/source")]:
    shutil.rmtree(path)
