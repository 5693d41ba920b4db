"""docs/tour.ipynb runs from top to bottom, here at a tiny size and with a local folder for Google Drive."""

import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOK = ROOT / "docs/tour.ipynb"

TINY = """
import prepare
Path("toy.txt").write_text("".join(f"the otter sees {n} stones.\\n" for n in range(400)))
prepare.main(["--input", "toy.txt", "--vocab_size", "280"])
SMALL = FULL = dict(dataset="toy", scale="cpu", device="cpu", compile=False, n_layer=3, n_embd=16, block_size=16,
                    batch_size=4, min_depth=1, max_depth=4, max_loops=2, max_iters=4, warmup_iters=2, eval_interval=2)
HAS_GPU = True
torch.set_num_threads(1)
"""
# Part 5 has finished. Train one run further, wait for the periodic copy, and cut it off at several places.
CUT_OFF = """
import shutil, time
folder = Path("runs/full/baseline")
read = lambda: {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}
before, COPY_SECONDS = read(), 0.05
cut, whole = copies(folder)
train.run(out_dir=folder, init_from="resume", max_iters=6)
with kept_on_drive(folder):
    while not written_at(cut):
        time.sleep(0.05)
content, checkpoint = cut.read_bytes(), (folder / "ckpt.pt").read_bytes()
os.link(cut, "link")  # it follows the file only while that is overwritten in place
for size in 0, len(content) // 2, content.index(checkpoint) + len(checkpoint), len(content) - 1:
    cut.write_bytes(content[:size])
    shutil.rmtree(folder)
    restore(folder)
    assert read() == before

# The next copy goes over the broken one, and an unfinished run comes back from it.
kept = whole.read_bytes()
(folder / "result.json").unlink()
back_up(folder)
assert whole.read_bytes() == kept and cut.samefile("link")
shutil.rmtree("runs")
"""


def test_it_is_committed_without_outputs():
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_every_part_runs_and_the_last_survives_a_disconnect(tmp_path):
    import nbclient
    import nbformat

    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "data", "runs", "tests", "records"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (options,) = [cell for cell in notebook.cells if "SMALL = " in cell.source]
    options.source += TINY
    *_, copying, full_size = notebook.cells
    copying.source += "\nDRIVE = Path('../drive')"
    all_rows = full_size.source.replace("ALL_ROWS = False", "ALL_ROWS = True")
    notebook.cells += map(nbformat.v4.new_code_cell, [CUT_OFF, all_rows])
    nbclient.execute(notebook, cwd=str(checkout / "docs"), timeout=120)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    # Four runs came back finished, the baseline resumed, and the two optional ones are new.
    shown = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert shown.count("RESULT") == 3 and shown.count("resuming") == 1
    assert len(list(checkout.glob("runs/full/*/result.json"))) == 7
