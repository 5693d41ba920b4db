"""Every release must open the trained model that the repository ships."""

from pathlib import Path

import pytest

import checkpoint

MODEL = Path(__file__).resolve().parent.parent / "pretrained/shuffle_tuned.pt"
# Written for this test, in the manner of a play.
PASSAGE = "MILLER.\nGood morrow, sir. The river took my wheel,\nAnd I must beg my bread until the spring.\n"


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # of files that earlier tests left open
def test_it_opens_quietly_and_keeps_its_score(capsys):
    run = checkpoint.load_run(MODEL)
    assert capsys.readouterr() == ("", "")
    assert run.score(PASSAGE) == pytest.approx(1.6879, abs=1e-3)  # from commit 1523ab5, which trained it
