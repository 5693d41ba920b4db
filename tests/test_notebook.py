"""docs/tour.ipynb runs from top to bottom, here at a tiny size."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, TINY, copy_of_the_code

from settings import Config
from support.configurator import parse_args

NOTEBOOK = ROOT / "docs/tour.ipynb"


def test_it_is_committed_without_outputs():
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_every_part_runs_and_the_last_resumes(toy):
    import nbclient
    import nbformat

    checkout = copy_of_the_code("checkout")
    (checkout / "docs").mkdir()
    shutil.move("data", checkout)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (options,) = [cell for cell in notebook.cells if "SMALL = " in cell.source]
    options.source += f"\nSMALL = FULL = {parse_args(Config, [*TINY, '--max_iters=4'])[1]}\nHAS_GPU = True"
    notebook.cells.append(nbformat.v4.new_code_cell(notebook.cells[-1].source))  # as after a disconnect
    nbclient.execute(notebook, cwd=str(checkout / "docs"), timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text", "") for output in outputs)
    assert shown.count("RESULT") == 4 + 7 and shown.count("is finished") == 7 and "val gap" in shown
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert len(list(Path(checkout, "runs/full").glob("*/result.json"))) == 7
