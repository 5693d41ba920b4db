import gzip
import hashlib
import http.server
import json
import os
import random
import re
import shutil
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import certifi
import numpy as np
import pytest
from conftest import ROOT, prose, script, toy_text
from hypothesis import given
from hypothesis import strategies as st

import checkpoint
import prepare
from extras.corpus import reading
from extras.recipe.steps import epoch_windows
from support import dataset
from support.cli import InputError
from support.dataset import SPLITS, Dataset
from support.tokenizer import GPT4_PATTERN, Tokenizer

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


def folder(files, *flags):
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    prepare.main(["--input", "in", "--vocab_size", "256", *flags])
    return texts("in")


def shares(parts):
    return [len(part.encode()) / len("".join(parts).encode()) for part in parts]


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

        def serve(path, tls=None):
            if tls:
                httpd.socket = tls.wrap_socket(httpd.socket, server_side=True)
            threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
            scheme = "https" if tls else "http"
            monkeypatch.setenv("SHAKESPEARE_SOURCE", f"{scheme}://127.0.0.1:{httpd.server_port}/{path}")

        yield serve
        httpd.shutdown()


@pytest.mark.slow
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


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_downloads_trust_certifi_and_the_system_and_nobody_else(server, monkeypatch):
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    server("book", tls)
    with pytest.raises(prepare.DownloadError, match="CERTIFICATE_VERIFY_FAILED"):
        prepare.fetch_shakespeare()
    with monkeypatch.context() as patch:
        patch.setattr(certifi, "where", lambda: "cert")
        assert prepare.fetch_shakespeare().startswith("Contents")
    monkeypatch.setenv("SSL_CERT_FILE", "cert")
    assert prepare.fetch_shakespeare().startswith("Contents")


def test_tinyshakespeare_has_nanogpts_split_and_no_test(monkeypatch):
    text = prose(300)
    Path("tiny.txt").write_bytes(text.encode())
    monkeypatch.setenv("TINYSHAKESPEARE_SOURCE", "tiny.txt")
    with pytest.raises(prepare.DownloadError, match="another text.*TINYSHAKESPEARE_SOURCE"):
        prepare.ensure("tinyshakespeare")
    monkeypatch.setattr(prepare, "_TINY_SHA256", hashlib.sha256(text.encode()).hexdigest()[:16])
    prepare.ensure("tinyshakespeare")
    data, cut = Dataset("tinyshakespeare"), int(len(text) * 0.9)
    assert [data.tokenizer.decode(data.tokens(split)) for split in ("train", "val")] == [text[:cut], text[cut:]]
    assert data.meta["test_tokens"] == 0 and data.tokenizer.spec["pattern"] == GPT4_PATTERN
    with pytest.raises(InputError, match="no test split"):
        data.tokens("test")


def test_under_torchrun_the_other_ranks_wait_for_the_first(server, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    server("book")
    waiting = threading.Thread(target=prepare.ensure, args=["shakespeare"], daemon=True)
    sleeping, sleep = threading.Event(), prepare.time.sleep
    monkeypatch.setattr(prepare.time, "sleep", lambda seconds: (sleeping.set(), sleep(0.01)))
    waiting.start()
    assert sleeping.wait(10) and waiting.is_alive() and not Path("data").exists()
    prepare.main([])  # as the first rank does
    waiting.join(10)
    assert not waiting.is_alive()


def test_the_built_in_texts_need_neither_extras_nor_torch():
    shutil.copytree(ROOT / "support", "support")
    shutil.copy(ROOT / "prepare.py", ".")
    Path("book.txt").write_bytes(edition())
    code = "import sys, prepare; prepare.ensure('shakespeare'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-E", "-c", code], check=True, env=os.environ | {"SHAKESPEARE_SOURCE": "book.txt"})
    assert texts("shakespeare")[0].startswith("FIRST")


@pytest.mark.parametrize(
    "flags, message",
    [("--input a.txt --dataset pydoc", "another name"), ("--dataset mine", "--input"), ("--val a.txt", "--input")],
)
def test_a_built_in_name_and_a_text_of_ones_own_do_not_mix(flags, message):
    with pytest.raises(InputError, match=message):
        prepare.main(flags.split())


def test_a_built_in_text_can_take_a_runs_tokenizer(server):
    server("book")
    run = shutil.copy(ROOT / "tests/release/09ac547/runs/shuffle/best.pt", ".")  # its own text is in this book
    prepare.main(["--tokenizer_from", str(run)])
    assert Dataset("shakespeare").tokenizer.spec == checkpoint.load_run(run).tokenizer.spec


def test_a_users_text_may_be_called_tinyshakespeare(toy):
    shutil.copy("toy.txt", "tinyshakespeare.txt")
    prepare.main(["--input", "tinyshakespeare.txt", "--vocab_size", "280"])
    prepare.ensure("tinyshakespeare")
    assert Dataset("tinyshakespeare").fingerprint == toy.fingerprint


def test_the_second_tokenizer_holds_the_same_bytes(server, capsys):
    server("book")
    names = "shakespeare", "shakespeare_gpt4_4096"
    for name, size in zip(names, (2048, 4096), strict=True):
        prepare.ensure(name)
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


@pytest.mark.parametrize("lost, times", [(b"Contents", 1), (b"MIDDLE", 1), (b"AS YOU", 2)])
def test_an_edition_whose_works_cannot_be_found_is_refused(monkeypatch, lost, times):
    Path("book.txt").write_bytes(edition().replace(lost, b"OTHER", times))
    monkeypatch.setenv("SHAKESPEARE_SOURCE", "book.txt")
    with pytest.raises(InputError, match="this edition.*use a copy"):
        prepare.main([])


@pytest.mark.parametrize("path", ["missing", "cut", "cut-silently"])
def test_a_failed_download_leaves_nothing_and_names_the_remedies(server, path):
    server(path)
    with pytest.raises(prepare.DownloadError, match="SHAKESPEARE_SOURCE.*pydoc"):
        prepare.main([])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_train_reports_a_failed_download_and_does_not_change_dataset(server):
    server("cut")
    done = script("train.py", "config/shuffle.py")
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert not list(Path().iterdir())


def test_no_pydoc_paragraph_appears_twice():
    prepare.main(["--dataset", "pydoc"])
    paragraphs = [" ".join(p.split()) for text in texts("pydoc") for p in re.split(r"\n\s*\n", text) if p.strip()]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


@pytest.mark.parametrize("seed", range(3))
def test_any_text_round_trips_and_counts_its_true_bytes(seed):
    rng = random.Random(seed)
    characters = [chr(code) for code in [*range(256), *rng.sample(range(0xE000, 0x110000), 200)]]
    text = "".join(rng.choices([*characters, "<|endoftext|>", "👩‍👩‍👧", "漢字", " " * 5000], k=2000))
    tokens = TOKENIZER.encode(text)
    assert TOKENIZER.decode(tokens) == text
    assert TOKENIZER.token_bytes[tokens].sum() == len(text.encode())


def test_encoding_in_pieces_changes_no_token():
    text = "".join(np.random.default_rng(0).choice(["the", "'s", " ", "  ", "\n", "\n\n", "é", "1", "."], 30_000))
    tokenizer = Tokenizer.learn(text, 400)
    assert tokenizer.encode(text).tolist() == tokenizer.encoding.encode_ordinary(text)


@pytest.mark.parametrize("letter, lines_after", [(" ", 50), ("a", 0)])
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
        ("é\r\n".encode() * 9 + b"it\x92s\n", [], "line 10 has .* not utf-8 text; convert that file"),
        (b"ab\n" * 30_000 + b"\0", [], "line 30001 has a NUL"),
        ("ab\n".encode("utf-16"), [], "line 1 has .* not utf-8.*--encoding"),
        (b"ab\n" * 10, ["--encoding", "utf-16"], "not utf-16"),
        (b'{"text": "a"}\n\n{"text": "b', ["--field", "text"], "starts on line 3 is broken"),
        (b'{"body": "a"}', ["--field", "text"], "no field named 'text'.*--field=body"),
        (b'{"text": "\\ud83d"}', ["--field", "text"], "record 1.*half of a character"),
        (b"", [], "empty"),
        (b"one line\n", [], "too few lines"),
        (b"\n\n\n", [], "empty"),
        (b"ab ab\nab\nab", [], "too short"),
        (b"ab\n" * 9, ["--vocab_size", "65537"], "uint16"),
        (b"ab\n" * 9, ["--encoding", "klingon"], "unknown --encoding"),
        (b"ab\n" * 9, ["--val", "x"], "folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause_and_keeps_the_old_dataset(toy, content, flags, message):
    with pytest.raises(InputError, match=message):
        prepared(content, *flags, name="toy")
    assert Dataset("toy").fingerprint == toy.fingerprint and os.listdir("data") == ["toy"]


def test_the_size_limit_is_checked_before_reading(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 100)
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


def test_a_messy_folder_is_read_whole_and_once_and_split_by_bytes(capsys):
    chapters = {f"ch{i}.txt": prose(200, i).rstrip() for i in range(6)}
    strays = {
        "empty": "",
        "Thumbs.db": b"\xd0\xcf\0\0",
        "a.gz": gzip.compress(b"a"),
        ".git/HEAD": "x",
        "a.ini": "m=1\n",
    }
    files = chapters | strays | {"ch2 (1).txt": chapters["ch2.txt"].replace("\n", "\r\n")}
    parts = folder(files)
    assert sorted("".join(parts).splitlines()) == sorted("\n".join([*chapters.values(), "m=1"]).splitlines())
    assert shares(parts) == pytest.approx([0.9, 0.05, 0.05], abs=0.005)
    out = capsys.readouterr().out
    note = "".join(re.findall("\nskipped .*", out))
    assert all(name in note for name in ("empty", "Thumbs.db", "a.gz", ".git/HEAD", "ch2 (1).txt"))
    assert "wrote" in out and "noisy" in out and "0% of val and 0% of test" in out
    assert folder({}) == parts and "replaced" in capsys.readouterr().out
    with pytest.raises(InputError, match="old.txt, line 2"):  # text in another encoding is not passed over
        folder({"old.txt": "a\ncafé\n".encode("cp1252")})


@pytest.mark.parametrize("second_name", [shutil.copy, os.link, lambda old, new: os.symlink(Path(old).name, new)])
def test_a_held_out_file_is_not_trained_on_under_another_name(second_name):
    books = {f"ch{i}.txt": prose(20, i) for i in range(4)}
    folder(books)
    for name in "in/a.txt", "in/z.txt":
        second_name("in/ch0.txt", name)
    expected = [books["ch1.txt"] + books["ch2.txt"], books["ch0.txt"], books["ch3.txt"]]
    assert folder({}, "--val", "ch0.txt", "--test", "ch3.txt") == expected
    with pytest.raises(InputError, match="--val and --test"):
        folder({}, "--val", "ch0.txt", "--test", "z.txt")


def test_files_of_many_sizes_stay_whole_and_fill_val_and_test():
    rng = random.Random(0)
    files = {f"{i % 5}/{i}.py": prose(1 + int(rng.lognormvariate(2, 1.5)), i) for i in range(80)}
    assert shares(folder(files))[1:] == pytest.approx([0.05, 0.05], abs=0.017)
    meta = Dataset("in").meta
    assert sorted(work["title"] for split in SPLITS for work in meta[f"{split}_works"]) == sorted(files)


def test_a_dataset_is_not_read_as_part_of_its_own_input():
    Path("a.txt").write_bytes(prose(100).encode())
    for _ in range(2):
        prepare.main(["--input", ".", "--dataset", "here"])
        assert "".join(texts("here")) == prose(100)


@pytest.mark.parametrize("gap, ending, next_starts", [(" ", "", " "), (" ", "\nthe end\nof it\n", " "), ("", "", "क")])
def test_text_without_line_ends_is_cut_between_words_or_at_least_letters(gap, ending, next_starts):
    text = gap.join(random.Random(0).choices(["कि", "कीं", "क"], k=5000)) + ending
    prepared(text)
    parts = texts("mine")
    assert "".join(parts) == text and shares(parts) == pytest.approx([0.9, 0.05, 0.05], abs=0.002)
    assert parts[1][0] == parts[2][0] == next_starts


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_the_share_of_val_and_test_that_train_holds_is_told(capsys, line_end):
    prepared((prose(1900) + prose(50) + prose(50, seed=1)).replace("\n", line_end))
    found = re.search(r"note: the training text also holds (\d+)% of val and (\d+)% of test", capsys.readouterr().out)
    assert [int(share) for share in found.groups()] == pytest.approx([0, 50], abs=5)


def test_only_gutenbergs_header_and_licence_are_dropped(capsys):
    header = "\ufeffThe Project Gutenberg eBook of Toy\n\nTitle: Toy\n" + prose(5, 8)
    licence = prose(100, 9) + "subscribe to hear about new eBooks.\n\n\n"
    book = wrapped(prose(9, 1)).replace("A header\n", header).replace("A licence\n", licence)
    own = "A note of mine on Project Gutenberg\n"
    assert reading.body(own + book + own + book + own) == own + prose(9, 1) + own + prose(9, 1) + own
    bare = wrapped(prose(9, 1)).replace("A header\n", "").replace("A licence\n", "")
    assert reading.body(prose(9) + bare + prose(20, 2) + own) == prose(9) + prose(9, 1) + prose(20, 2) + own
    prepared(prose(90) + book)
    assert "skipped Project Gutenberg's header and licence" in capsys.readouterr().out
    small_print = licence + prose(9, 7).upper() + "\n*** END: FULL LICENSE ***\n"
    last_line = "End of Project Gutenberg's Toy, by\nNobody\n\n"
    assert (
        reading.body(book.replace(licence, small_print).replace("  *** END", last_line + "*** END") + own)
        == prose(9, 1) + own
    )


def test_marks_and_joiners_stay_in_their_words():
    words = ["किताब", "हिन्दी", "می\u200cروم", "cafe\u0301s"]
    rng = random.Random(0)
    data = prepared("".join(" ".join(rng.choices(words, k=5)) + "\n" for _ in range(200)), "--vocab_size", "400")
    assert [len(data.tokenizer.encode(" " + word)) for word in words] == [1] * len(words)


def test_json_lines_give_whole_documents_each_once(capsys):
    documents = [f"<{prose(3, i)}\u2028漢>" for i in range(100)]
    lines = "".join(
        json.dumps({"text": text}, ensure_ascii=len(text) % 2) + "\n" for text in [*documents, "", documents[0]]
    )
    parts = folder({"a.jsonl": lines}, "--field", "text")
    assert sorted(text for part in parts for text in re.findall("<.*?>", part, re.S)) == sorted(documents)
    assert all(part.startswith("<") and part.endswith(">\n\t\n") for part in parts)
    assert shares(parts)[1:] == pytest.approx([0.05, 0.05], abs=0.01)
    size = len("".join(parts).encode())
    assert f"read {len(lines.encode()):,} bytes, which give {size:,} bytes" in capsys.readouterr().out


def test_a_document_is_cut_only_if_train_would_be_left_with_nothing():
    documents = [prose(5), prose(5, 1), prose(190, 2)]
    prepared("".join(json.dumps({"text": text}) + "\n" for text in documents), "--field", "text")
    train, val, test = texts("mine")
    assert (train + val, test) == (f"{documents[2]}\t\n", f"{documents[0]}\t\n{documents[1]}\t\n")


def test_shuffle_holds_out_lines_from_all_over_a_list():
    lines = [f"{i:04}" for i in range(3000)]
    first = prepared("\n".join(lines), "--shuffle").fingerprint
    parts = [part.split() for part in texts("mine")]
    assert sorted(sum(parts, [])) == lines and all(len({line[:2] for line in part}) > 25 for part in parts)
    assert prepared("\n".join(lines), "--shuffle").fingerprint == first


def test_a_run_of_the_release_gets_its_dataset_back():
    run = ROOT / "tests/release/09ac547/runs/shuffle"
    assert prepared(toy_text(200), "--tokenizer_from", str(run)).fingerprint == checkpoint.load_run(run).fingerprint


@pytest.mark.parametrize("held, seed_after", [("train.bin", 0), ("meta.json", 1)])
def test_a_dataset_that_windows_holds_open_is_not_lost(toy, monkeypatch, held, seed_after):
    def refusing(source, target, replace=os.replace):
        if Path(target).name == held:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{held}.*open in a run"):
        patch.setattr(os, "replace", refusing)
        prepared(toy_text(seed=1), name="toy")
    assert "".join(texts("toy")) == toy_text(seed=seed_after)
    assert sorted(os.listdir("data/toy")) == sorted(dataset.FILES)


def test_each_count_in_meta_is_checked_against_the_tokens(monkeypatch):
    monkeypatch.setattr(dataset, "_CHUNK", 2)
    works = [("a", "a heron sees the ri"), ("b", "ver.\n"), ("c", "the otter")]  # one token spans a and b
    meta = dataset.write("mine", dict.fromkeys(SPLITS, works), Tokenizer.learn(toy_text(), 400))
    assert [work["start"] for work in Dataset("mine").meta["val_works"]] == [0, 4, 7]
    counts = [(meta, key) for key in ("vocab_size", "val_bytes", "test_tokens")]
    for place, key in counts + [(work, key) for work in meta["val_works"] for key in ("bytes", "start")]:
        place[key] += 1
        Path("data/mine/meta.json").write_text(json.dumps(meta))
        place[key] -= 1
        with pytest.raises(InputError, match="damaged"):
            Dataset("mine")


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
    rows = epoch_windows(np.arange(size), length, range(epoch * count, (epoch + 1) * count), seed=1)
    assert set(rows[:, 1:].flat) == set(range(size)) and (np.diff(rows) % size == 1).all()


def test_each_epoch_and_seed_has_its_own_cuts_and_order():
    first, second = epoch_windows(np.arange(10_000), 101, range(200), seed=1)[:, 0].reshape(2, 100)
    other = epoch_windows(np.arange(10_000), 101, range(100), seed=2)[:, 0]
    assert not set(first) & set(second) and (first // 100 == second // 100).sum() < 9 and (first != other).all()


def test_a_slice_comes_from_across_the_text():
    per_tenth = np.bincount(dataset.spread(np.arange(1_800_000), 50_000) // 180_000)
    assert len(per_tenth) == 10 and per_tenth.min() > 4000


def test_a_short_text_gets_a_small_vocabulary():
    Path("short.txt").write_bytes(toy_text(100).encode())
    prepare.main(["--input", "short.txt"])
    meta = Dataset("short").meta
    assert meta["vocab_size"] == 256 + meta["train_bytes"] // 300 < 270
