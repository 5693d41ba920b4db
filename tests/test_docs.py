"""The docs say what the result files say, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import settings

BUILD = runpy.run_path(str(Path(__file__).resolve().parent.parent / "docs/build.py"))


def test_every_table_is_that_of_the_result_files():
    found = BUILD["blocks"]()
    for path in BUILD["PAGES"]:
        page = path.read_text("utf-8")
        assert BUILD["fill"](page, found) == page, f"run python docs/build.py for {path}"


@pytest.mark.parametrize("row, seeds", BUILD["load"]("full").items(), ids=BUILD["load"]("full"))
def test_a_rows_command_has_the_options_of_its_result_files(row, seeds):
    command = (
        "config/shuffle.py --weight_decay=0.75 --eval_interval=500" if row == "shuffle_decay" else f"config/{row}.py"
    )
    cfg, _ = settings.resolve(settings.Config, *settings.parse_args([*command.split(), "--scale=full"]))
    differing = {name for record in seeds for name, value in vars(cfg).items() if value != record["config"][name]}
    assert differing <= {"out_dir", "micro_batch_size", "seed"}


def test_every_link_leads_somewhere():
    for path in BUILD["PAGES"]:
        prose = re.sub("```.*?```", "", path.read_text("utf-8"), flags=re.S)
        for link in re.findall(r"\]\((?!http)(.*?)\)", prose):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            assert target.exists(), (path, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (path, link)


@pytest.mark.parametrize(
    "low, high, words",
    [
        (-0.03, -0.001, "helps"),
        (0.001, 0.03, "hurts"),
        (-0.0301, 0, "no effect larger than 0.031"),
        (-0.01, 0.0201, "no effect larger than 0.021"),
    ],
)
def test_a_verdict_claims_only_what_its_interval_shows(low, high, words):
    assert BUILD["verdict"](low, high) == words
