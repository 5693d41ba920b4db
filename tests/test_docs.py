"""The docs say what the records say."""

import re
import runpy

import pytest
from conftest import ROOT

from extras.analysis import records, report

BUILD = runpy.run_path(str(ROOT / "docs/build.py"))


def test_every_table_is_that_of_the_records():
    found = BUILD["blocks"]()
    for path in BUILD["PAGES"]:
        page = path.read_text("utf-8")
        assert report.fill(page, found) == page, f"run python docs/build.py for {path}"
        assert {*re.findall("<!-- (.*?) -->", page)} - {"end"} <= found.keys()


def test_every_link_leads_somewhere():
    for path in BUILD["PAGES"]:
        prose = re.sub("```.*?```", "", path.read_text("utf-8"), flags=re.S)
        for link in re.findall(r"\]\((?!http)(.*?)\)", prose):
            file, _, anchor = link.partition("#")
            assert (path.parent / file).exists(), (path, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (path.parent / file).read_text("utf-8"), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (path, link)


def test_no_rehearsal_is_among_the_full_scale_records():
    assert not [name for name in records.load(ROOT / "docs/records/full") if "+" in name]


@pytest.mark.parametrize("flags, control", [("--a --c --d", "1"), ("--b --a", "2"), ("--e", "0")])
def test_a_trial_is_held_against_the_one_that_it_extends(flags, control):
    model = records.read(ROOT / "docs/records/cpu/baseline-seed1.json")
    runs = enumerate([("", 3), ("--a", 2.5), ("--b", 2), (flags, 1)])
    rows = {str(i): [model | {"command": f"train.py {given}", "val_bpb": bpb}] for i, (given, bpb) in runs}
    cells = BUILD["against_controls"](rows, {}).splitlines()[5].split(" | ")
    assert (cells[3], float(cells[5])) == (control, 1 - rows[control][0]["val_bpb"])
