"""The docs say what the result files say, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

BUILD = runpy.run_path(str(Path(__file__).resolve().parent.parent / "docs/build.py"))


def test_every_table_is_that_of_the_result_files():
    found = BUILD["blocks"]()
    for path in BUILD["PAGES"]:
        page = path.read_text("utf-8")
        assert BUILD["fill"](page, found) == page, f"run python docs/build.py for {path}"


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
    "low, high, post, words",
    [
        (-3, -1, -2, "helps"),
        (-3, -1, -4, "helps, but less than in the post"),
        (-3, 0, -2, "no clear effect"),
        (-1, 3, -2, "no clear effect; at this scale, any gain is below the post's"),
        (-1, 3, 4, "no clear effect"),
        (1, 3, -2, "hurts"),
    ],
)
def test_a_verdict_claims_only_what_its_interval_shows(low, high, post, words):
    assert BUILD["verdict"](low, high, post) == words
