"""The docs say what the records say."""

import re
import runpy

import pytest
from conftest import ROOT

from extras.analysis import pairing, records, report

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


@pytest.mark.parametrize(
    "low, high, post, words",
    [
        (-3, -1, -2, "helps"),
        (-3, -1, -4, "helps, but less than in the post"),
        (-3, 1, -2, "no clear effect"),
        (-3, 0, -2, "no clear effect"),
        (-1, 3, -2, "no clear effect; at this scale, any gain is below the post's"),
        (-1, 3, 4, "no clear effect"),
        (1, 3, -2, "hurts"),
    ],
)
def test_a_verdict_claims_only_what_its_interval_shows(low, high, post, words):
    assert BUILD["verdict"](low, high, post) == words


def test_a_finding_has_the_interval_over_seeds_unless_there_is_only_one():
    rows = records.load(ROOT / "docs/records/cpu")
    loop, baseline = rows["loop"], rows["baseline"]
    assert BUILD["finding"]("", loop, baseline, -1)["change here [95% interval]"] == pairing.gap(loop, baseline)
    one = BUILD["finding"]("", loop[:1], baseline, -1)
    assert (
        one["change here [95% interval]"].endswith(pairing.over_text(loop[:1], baseline))
        and "one seed" in one["our scale"]
    )


def test_the_net_alone_is_shown_only_from_the_same_evaluation():
    old = records.read(ROOT / "docs/records/cpu/7654516/record_hour_xeon-seed1.json")
    old["config"]["ngram"] = 0.25
    old["val_net_bpb"] = 1.5  # at another context and stride than the post's
    new = old | {"as_post": old["as_post"] | {"val_net_bpb": 1.6}}
    assert BUILD["net_alone"]([records.as_post(old)]) == ""
    assert BUILD["net_alone"]([records.as_post(new)]) == "1.6000"
