import hashlib
import http.server
import json
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import script, toy_text
from hypothesis import given
from hypothesis import strategies as st

import dataset
import prepare
from cli import InputError
from dataset import SPLITS, Dataset
from tokenizer import Tokenizer

CORPUS = Path(os.environ.get("SHAKESPEARE_SOURCE") or "absent").resolve()
TOKENIZER = Tokenizer.learn(toy_text(), 280)
TITLES = ["FIRST", *prepare.HELD_OUT["test"], "MIDDLE", *prepare.HELD_OUT["val"], "LAST"]


def wrapped(text):
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK TOY ***\n"
    return f"A header\n{marker.format('START')}{text}  {marker.format('END')}A licence\n"


def edition():
    contents = "Contents\n\n" + "".join(f"   {title}\n" for title in TITLES)
    return wrapped(contents + "".join(f"\n\n{title}\n{toy_text(30, i)}" for i, title in enumerate(TITLES))).encode()


def texts(name):
    data = Dataset(name)
    return [data.tokenizer.decode(data.tokens(split)) for split in SPLITS]


def prepared(content, *flags, name="mine"):
    Path("in put é.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    prepare.main(["--input", "in put é.txt", "--dataset", name, "--vocab_size", "280", *flags])
    return Dataset(name)


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            book = edition()
            self.send_response(404 if self.path == "/missing" else 200)
            if self.path != "/cut-silently":
                self.send_header("Content-Length", str(len(book)))
            self.end_headers()
            self.wfile.write(book[:-500] if self.path.startswith("/cut") else book)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda path: monkeypatch.setenv("SHAKESPEARE_SOURCE", f"http://127.0.0.1:{httpd.server_port}/{path}")
        httpd.shutdown()


@pytest.mark.skipif(not CORPUS.is_file(), reason="SHAKESPEARE_SOURCE is not a local copy of the corpus")
def test_the_real_corpus_gives_the_reference_split(monkeypatch, capsys):
    monkeypatch.setenv("SHAKESPEARE_SOURCE", str(CORPUS))
    prepare.main([])
    meta = Dataset("shakespeare").meta
    assert [meta[f"{split}_bytes"] for split in SPLITS] == [4_952_024, 245_850, 223_300]
    assert [meta[f"{split}_tokens"] for split in SPLITS] == [1_806_050, 90_540, 84_556]
    assert [len(meta[f"{split}_works"]) for split in SPLITS] == [40, 2, 2]
    hashes = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts("shakespeare")]
    assert hashes == ["b2259ed2ff8cf74f", "64b1a3f149bbab30", "281aa0092d368e23"]
    assert "note" not in capsys.readouterr().out


@pytest.mark.parametrize("make", [prepare.ensure, lambda name: prepare.main(["--dataset", name])])
def test_the_second_tokenizer_holds_the_same_bytes(server, capsys, make):
    server("book")
    names = "shakespeare", "shakespeare_gpt4_4096"
    for name, size in zip(names, (2048, 4096), strict=True):
        make(name)
        assert f"not {size}" in "".join(capsys.readouterr())  # asked for, though this short text cannot fill it
    assert texts(names[0]) == texts(names[1])
    assert [len(Dataset(name).tokenizer.encode(".\n")) for name in names] == [2, 1]


def test_another_edition_downloads_splits_by_works_and_says_that_it_differs(server, capsys):
    server("book")
    prepare.main([])
    assert (
        texts("shakespeare")[0] == f"FIRST\n{toy_text(30, 0)}\n\nMIDDLE\n{toy_text(30, 3)}\n\nLAST\n{toy_text(30, 6)}"
    )
    data = Dataset("shakespeare")
    for work in data.meta["val_works"]:
        assert data.tokenizer.decode(data.tokens("val")[work["start"] :]).lstrip().startswith(work["title"])
    assert "val text differs" in capsys.readouterr().out


@pytest.mark.parametrize("path", ["missing", "cut", "cut-silently"])
def test_a_failed_download_leaves_nothing_and_names_the_remedies(server, path):
    server(path)
    with pytest.raises(prepare.DownloadError, match="SHAKESPEARE_SOURCE.*pydoc"):
        prepare.main([])
    assert not list(Path().iterdir())


def test_train_reports_a_failed_download_and_does_not_change_dataset(server):
    server("cut")
    done = script("train.py", "config/shuffle.py")
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert not list(Path().iterdir())


def test_no_pydoc_paragraph_appears_twice():
    prepare.main(["--dataset", "pydoc"])
    paragraphs = [" ".join(p.split()) for text in texts("pydoc") for p in re.split(r"\n\s*\n", text) if p.strip()]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


@given(st.lists(st.one_of(st.text(), st.sampled_from(["<|endoftext|>", "👩‍👩‍👧", "漢字", " " * 5000]))).map("".join))
def test_any_text_round_trips_and_counts_its_true_bytes(text):
    tokens = TOKENIZER.encode(text)
    assert TOKENIZER.decode(tokens) == text
    assert TOKENIZER.token_bytes[tokens].sum() == len(text.encode())


def test_encoding_in_pieces_changes_no_token():
    text = "".join(np.random.default_rng(0).choice(["the", "'s", " ", "  ", "\n", "\n\n", "é", "1", "."], 30_000))
    tokenizer = Tokenizer.learn(text, 400)
    assert tokenizer.encode(text).tolist() == tokenizer.encoding.encode_ordinary(text)


@pytest.mark.parametrize("letter, lines_after", [(" ", 50), ("a", 50), ("a", 0)])
def test_a_line_of_a_million_characters(letter, lines_after):
    text = toy_text(50) + "\n" + letter * 1_000_000 + "\n\n" + toy_text(lines_after)
    prepared(text)
    assert "".join(texts("mine")) == text


def test_a_file_is_cut_into_contiguous_parts_at_line_ends():
    prepared(toy_text())
    parts = texts("mine")
    assert "".join(parts) == toy_text() and all(part.endswith("\n") for part in parts)
    assert [len(part) / len(toy_text()) for part in parts] == pytest.approx([0.9, 0.05, 0.05], abs=0.005)


@pytest.mark.parametrize(
    "content, flags",
    [
        ("\ufeff" + toy_text(), []),
        (toy_text().replace("\n", "\r\n"), []),
        (toy_text().replace("\n", "\r"), []),
        ("\ufeff" + wrapped(toy_text()).replace("\n", "\r\n"), []),
        (wrapped(toy_text()[: toy_text().index("\n") + 1]) + wrapped(toy_text().partition("\n")[2]), []),
        (toy_text().encode("cp1252"), ["--encoding", "cp1252"]),
        (toy_text().encode("utf-16"), ["--encoding", "utf-16"]),
    ],
    ids=["bom", "crlf", "cr", "gutenberg", "two books", "cp1252", "utf-16"],
)
def test_the_way_a_file_was_saved_changes_no_token(toy, content, flags):
    assert prepared(content, *flags).fingerprint == toy.fingerprint


def test_the_locale_changes_no_token(toy):
    shutil.copy("toy.txt", "é.txt")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert script("prepare.py", "--input", "é.txt", "--vocab_size", "280", env=env).returncode == 0
    assert Dataset("é").fingerprint == toy.fingerprint


@pytest.mark.parametrize(
    "content, flags, message",
    [
        ("café\n".encode("latin-1") * 9, [], "in put é.txt.*--encoding"),
        (b"", [], "empty"),
        (b"a\0b\n" * 9, [], "binary"),
        (b"one line\n", [], "too few lines"),
        (b"\n\n\n", [], "too few lines"),
        (b"ab ab\nab\nab", [], "too short"),
        (b"ab\n" * 9, ["--vocab_size", "65537"], "uint16"),
        (b"ab\n" * 9, ["--encoding", "klingon"], "unknown --encoding"),
        (b"ab\n" * 9, ["--val", "x"], "folder"),
    ],
)
def test_bad_input_names_its_cause_and_keeps_the_old_dataset(toy, content, flags, message):
    with pytest.raises(InputError, match=message):
        prepared(content, *flags, name="toy")
    assert Dataset("toy").fingerprint == toy.fingerprint and os.listdir("data") == ["toy"]


def test_the_size_limit_is_checked_before_reading(monkeypatch):
    monkeypatch.setattr(prepare, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="101 bytes and the limit is 100"):
        prepared(b"\0" * 101)


def test_vocabularies_of_plain_bytes_and_beyond_the_text(capsys):
    data = prepared(toy_text(), "--vocab_size", "256")
    assert bytes(data.tokens("val").tolist()).decode() == texts("mine")[1]
    size = prepared(toy_text(), "--vocab_size", "65536").meta["vocab_size"]
    assert f"only {size}" in capsys.readouterr().out and "".join(texts("mine")) == toy_text()


def test_a_folder_is_split_by_whole_files():
    Path("books/more").mkdir(parents=True)
    Path("books/.DS_Store").write_bytes(b"\0")
    books = {name: toy_text(20, i) for i, name in enumerate(["a.txt", "b é.txt", "c.md", "more/d.txt"])}
    for name, text in books.items():
        Path("books", name).write_bytes(text.encode())
    prepare.main(["--input", "books", "--val", "more/d.txt", "--test", "books/a.txt"])
    assert texts("books") == [books["b é.txt"] + books["c.md"], books["more/d.txt"], books["a.txt"]]
    prepare.main(["--input", "books"])
    meta = Dataset("books").meta
    assert sorted(work["title"] for split in SPLITS for work in meta[f"{split}_works"]) == list(books)
    for flags, message in [("--val nope", "not a file"), ("--val a.txt --test a.txt", "both")]:
        with pytest.raises(InputError, match=message):
            prepare.main(["--input", "books", *flags.split()])


@pytest.mark.parametrize("renames", range(4))
def test_preparing_again_cut_off_at_any_file_leaves_a_whole_dataset(toy, monkeypatch, renames):
    Path("data/toy/notes.txt").write_text("mine")
    replace, left = os.replace, iter(range(renames))

    def dying(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying)
        prepared(toy_text(seed=1), name="toy")
    assert "".join(texts("toy")) == toy_text(seed=1) and Path("data/toy/notes.txt").exists()
    assert toy.tokenizer.decode(toy.tokens("val")) in toy_text()  # what was open before still reads the old


def test_a_damaged_or_newer_dataset_is_refused(toy):
    Path("data/toy/val.bin").write_bytes(b"\0\0\0\0")
    with pytest.raises(InputError, match="damaged.*val.bin"):
        Dataset("toy")
    Path("data/toy/meta.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        Dataset("toy")


@given(st.integers(1, 30_000), st.integers(1, 30_000))
def test_a_slice_has_its_size_and_no_token_twice(size, count):
    picked = dataset.spread(np.arange(size), count)
    assert len(picked) == min(size, count) and (np.diff(picked) > 0).all()


@given(st.integers(20, 300), st.integers(2, 20), st.integers(0, 3))
def test_each_epoch_has_every_token_as_a_target(size, length, epoch):
    count = len(range(0, size, length - 1))
    rows = dataset.epoch_windows(np.arange(size), length, range(epoch * count, (epoch + 1) * count), seed=1)
    assert set(rows[:, 1:].flat) == set(range(size)) and (np.diff(rows) % size == 1).all()


def test_each_epoch_and_seed_has_its_own_cuts_and_order():
    first, second = dataset.epoch_windows(np.arange(10_000), 101, range(200), seed=1)[:, 0].reshape(2, 100)
    other = dataset.epoch_windows(np.arange(10_000), 101, range(100), seed=2)[:, 0]
    assert not set(first) & set(second) and (first // 100 == second // 100).sum() < 9 and (first != other).all()


def test_a_slice_comes_from_across_the_text():
    per_tenth = np.bincount(dataset.spread(np.arange(1_800_000), 50_000) // 180_000)
    assert len(per_tenth) == 10 and per_tenth.min() > 4000
