"""The built-in texts, the tokenizer, and the files of a dataset."""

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
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import numpy as np
import pytest
from conftest import ROOT, prose, script, toy_text

import dataset
import prepare
from dataset import SPLITS, Dataset
from extras.recipe.steps import epoch_windows
from system import InputError

CORPUS = Path(os.environ.get("SHAKESPEARE_SOURCE") or "absent").resolve()
TITLES = ["FIRST", *prepare.TEST_PLAYS, "MIDDLE", *prepare.VAL_PLAYS, "LAST"]
EDITION = (
    "A header\n*** START OF THE PROJECT GUTENBERG EBOOK TOY ***\nContents\n\n"
    + "".join(f"   {title}\n" for title in TITLES)
    + "".join(f"\n\n{title}\n{toy_text(30, i)}" for i, title in enumerate(TITLES))
    + "*** END OF THE PROJECT GUTENBERG EBOOK TOY ***\nA licence\n"
).encode()


def texts(name):
    data = Dataset(name)
    return [data.tokenizer.decode(data.tokens(split)) for split in SPLITS if data.meta[f"{split}_tokens"]]


def prepared(text, *flags):
    Path("toy.txt").write_bytes(text.encode())
    prepare.main(["--input=toy.txt", "--vocab_size=400", *flags])
    return Dataset("toy")


@pytest.fixture
def serve(monkeypatch):
    """Point the addresses of the download at these paths of a loopback server. Returns the paths asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(403 if self.path == "/blocked" else 200)
            if self.path != "/cut-silently":
                self.send_header("Content-Length", len(EDITION))
            self.end_headers()
            self.wfile.write(EDITION[:-500] if "cut" in self.path else EDITION)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("SHAKESPEARE_SOURCE", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:

        def start(*paths, tls=None):
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            address = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
            monkeypatch.setattr(prepare, "URLS", [address + path for path in paths])
            return asked

        yield start
        server.shutdown()


@pytest.mark.parametrize("mirror", ["/whole", "/blocked", "/cut", "/cut-silently"])
def test_the_main_site_is_asked_only_if_the_mirror_fails(serve, mirror, capsys):
    asked = serve(mirror, "/main")
    prepare.main([])
    assert asked == ([mirror] if mirror == "/whole" else [mirror, "/main"])
    train = f"FIRST\n{toy_text(30, 0)}\n\nMIDDLE\n{toy_text(30, 3)}\n\nLAST\n{toy_text(30, 6)}"
    assert texts("shakespeare")[0] == train
    assert re.search("edition.*differs.*not compared", capsys.readouterr().err)


def test_a_failed_download_leaves_nothing_and_names_the_remedies(serve):
    serve("/blocked", "/cut")
    with pytest.raises(InputError, match="blocked.*cut.*SHAKESPEARE_SOURCE.*pydoc"):
        prepare.main([])
    for name in "prepare.py", "train.py":
        assert script(name, env=os.environ | {"SHAKESPEARE_SOURCE": prepare.URLS[0]}).returncode == 3
    assert not os.listdir()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_downloads_trust_certifi_and_the_system_and_nobody_else(serve, monkeypatch):
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(request.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    serve("/whole", tls=tls)
    with pytest.raises(InputError, match="CERTIFICATE_VERIFY_FAILED"):
        prepare.main([])
    with monkeypatch.context() as patch:
        patch.setattr(certifi, "where", lambda: "cert")
        prepare.main([])
    monkeypatch.setenv("SSL_CERT_FILE", "cert")
    prepare.main([])


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.is_file(), reason="SHAKESPEARE_SOURCE is not a local copy of the corpus")
@pytest.mark.parametrize("added, note", [("", "^$"), (",", "train.*still compared"), ("," * 6000, "not compared")])
def test_the_real_corpus_and_new_editions_of_it(monkeypatch, capsys, added, note):
    Path("book.txt").write_bytes(
        CORPUS.read_bytes().replace(b"fairest creatures", f"fairest{added} creatures".encode())
    )
    monkeypatch.setenv("SHAKESPEARE_SOURCE", "book.txt")
    prepare.main([])
    data = Dataset("shakespeare")
    assert re.search(note, capsys.readouterr().err)
    assert prepare.is_the_posts_text(data) == (len(added) < 2)
    assert added or [len(data.tokens(split)) for split in SPLITS] == [1_806_050, 90_540, 84_556]


def test_val_is_the_posts_if_its_size_is_within_a_thousandth():
    cases = ("shakespeare_gpt4_4096", 246_090), ("shakespeare", 245_600), ("mine", 245_850)
    assert [prepare.has_the_posts_val(*case) for case in cases] == [True, False, False]


@pytest.mark.parametrize("lost, times", [(b"Contents", 1), (b"MIDDLE", 1), (b"AS YOU", 2)])
def test_an_edition_whose_works_cannot_be_found_is_refused(monkeypatch, lost, times):
    Path("book.txt").write_bytes(EDITION.replace(lost, b"OTHER", times))
    monkeypatch.setenv("SHAKESPEARE_SOURCE", "book.txt")
    with pytest.raises(InputError, match="this edition"):
        prepare.main([])


def test_both_shakespeares_hold_the_same_bytes_and_need_neither_extras_nor_torch():
    for name in "system.py", "dataset.py", "prepare.py":
        shutil.copy(ROOT / name, ".")
    Path("book.txt").write_bytes(EDITION)
    names = "shakespeare", "shakespeare_gpt4_4096"
    code = f"import sys, prepare; [*map(prepare.ensure, {names})]; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-E", "-c", code], check=True, env=os.environ | {"SHAKESPEARE_SOURCE": "book.txt"})
    assert texts(names[0]) == texts(names[1])
    assert [len(Dataset(name).tokenizer.encode(".\n")) for name in names] == [2, 1]


def test_tinyshakespeare_has_nanogpts_split_unless_it_is_the_users_own(monkeypatch):
    text = prose(300)
    Path("tinyshakespeare.txt").write_bytes(text.encode())
    monkeypatch.setenv("TINYSHAKESPEARE_SOURCE", "tinyshakespeare.txt")
    with pytest.raises(InputError, match="another text"):
        prepare.ensure("tinyshakespeare")
    monkeypatch.setattr(prepare, "TINY_SHA256", hashlib.sha256(text.encode()).hexdigest()[:16])
    prepare.ensure("tinyshakespeare")
    cut = int(len(text) * 0.9)
    assert texts("tinyshakespeare") == [text[:cut], text[cut:]]
    with pytest.raises(InputError, match="no test split"):
        Dataset("tinyshakespeare").tokens("test")
    prepare.main(["--input=tinyshakespeare.txt"])
    prepare.ensure("tinyshakespeare")
    assert len(texts("tinyshakespeare")) == 3


def test_no_pydoc_paragraph_appears_twice():
    prepare.ensure("pydoc")
    paragraphs = [" ".join(p.split()) for text in texts("pydoc") for p in re.split(r"\n\s*\n", text) if p.strip()]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_any_text_round_trips_and_encoding_it_in_pieces_changes_no_token():
    rng = random.Random(0)
    text = "".join(rng.choices(["the", "'s", " ", "  ", "\n", "\n\n", "é", "1"], k=30_000))
    tokenizer = prepare.learn_tokenizer(dataset.pieces(text), 400, prepare.GPT2_PATTERN)
    assert tokenizer.encode(text).tolist() == tokenizer.encoding.encode_ordinary(text)
    text = "".join(rng.choices([*map(chr, range(256)), "<|endoftext|>", "👩‍👩‍👧", "漢字", " " * 5000], k=2000))
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    assert tokenizer.token_bytes[tokens].sum() == len(text.encode())


def test_a_damaged_or_newer_dataset_is_refused():
    works = [("a", "a heron sees the ri"), ("b", "ver.\n"), ("c", "the otter")]  # one token spans a and b
    meta = dataset.write("mine", dict.fromkeys(SPLITS, works), prepared(toy_text()).tokenizer)
    data = Dataset("mine")
    rests = [data.tokenizer.decode(data.tokens("val")[work["start"] :]) for work in data.meta["val_works"]]
    assert rests[1:] == [" river.\nthe otter", "the otter"]
    counts = [(meta, key) for key in ("format_version", "vocab_size", "val_bytes", "test_tokens")]
    for place, key in counts + [(meta["val_works"][2], key) for key in ("bytes", "start")]:
        place[key] += 1
        Path("data/mine/meta.json").write_text(json.dumps(meta))
        place[key] -= 1
        with pytest.raises(InputError, match="newer" if key == "format_version" else "damaged"):
            Dataset("mine")
    np.fromfile("data/toy/val.bin", np.uint16)[::-1].tofile("data/toy/val.bin")
    with pytest.raises(InputError, match="damaged.*val"):
        Dataset("toy")


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError])  # the second is Windows, for an open file
@pytest.mark.parametrize("file", dataset.FILES)
def test_preparing_again_cut_off_at_any_file_leaves_a_whole_dataset(monkeypatch, file, error):
    before = prepared(toy_text())
    Path("data/toy/notes.txt").touch()

    def failing(source, target, replace=os.replace):
        if target == Path("data/toy", file):
            raise error
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, InputError)):
        patch.setattr(os, "replace", failing)
        prepared(toy_text(seed=1))
    assert "".join(texts("toy")) == toy_text(seed=int((file, error) != ("train.bin", PermissionError)))
    assert set(os.listdir("data/toy")) == {*dataset.FILES, "notes.txt"}
    assert before.tokenizer.decode(before.tokens("val")) in toy_text()  # what was open still reads the old text


def test_a_kill_leaves_the_old_dataset_and_the_next_reader_deletes_the_rest(monkeypatch):
    prepared(toy_text())
    Path("new.txt").write_text(prose(99), "utf-8")
    code = "import os, prepare; os.fsync = lambda _: os._exit(9); prepare.main()"
    command = [sys.executable, "-c", code, "--input=new.txt", "--dataset=toy"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == 9
    Path("data/toy/.in-use").write_text("1\nanother machine\n")  # where nobody can tell that its holder is dead
    monkeypatch.setattr(dataset, "_LOCK_SECONDS", 0.1)
    assert os.listdir("data") == ["toy"] and "".join(texts("toy")) == toy_text()
    assert set(os.listdir("data/toy")) == set(dataset.FILES)


def test_writers_and_readers_at_once_all_succeed():
    tokenizer = prepared(toy_text()).tokenizer

    def write_and_read(seed):
        dataset.write("mine", dict.fromkeys(SPLITS, [("a", prose(9, seed))]), tokenizer)
        return len(set(texts("mine")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(60))) == {1}


@pytest.mark.parametrize("added", [b"a line\n", b"*** START OF THE PROJECT GUTENBERG\n", b"\n", b" "])
@pytest.mark.parametrize("lost", [b"END OF", b"\nLAST"])
def test_a_long_copy_that_lacks_a_part_is_refused_at_once(monkeypatch, added, lost):
    Path("book.txt").write_bytes(EDITION.replace(lost, added * 100_000))
    monkeypatch.setenv("SHAKESPEARE_SOURCE", "book.txt")
    start = time.process_time()
    with pytest.raises(InputError, match="cut off|this edition"):
        prepare.main([])
    assert time.process_time() - start < 2


@pytest.mark.parametrize("size, count", [(5, 9), (3000, 2999), (30_000, 1025), (1_800_000, 50_000)])
def test_a_spread_has_its_size_no_token_twice_and_no_long_gap(size, count):
    picked = dataset.spread(np.arange(size), count)
    gaps = np.diff([-1, *picked, size])
    assert len(picked) == min(size, count)
    assert 0 < gaps.min() and gaps.max() <= 1024 * size / count


@pytest.mark.parametrize("size, length", [(20, 2), (20, 20), (299, 7), (300, 11)])
def test_each_epoch_has_every_token_as_a_target(size, length):
    count = len(range(0, size, length - 1))
    rows = epoch_windows(np.arange(size), length, range(2 * count, 3 * count), seed=1)
    assert set(rows[:, 1:].flat) == set(range(size)) and (np.diff(rows) % size == 1).all()


def test_each_epoch_and_seed_has_its_own_cuts_and_order():
    first, second = epoch_windows(np.arange(10_000), 101, range(200), seed=1)[:, 0].reshape(2, 100)
    other = epoch_windows(np.arange(10_000), 101, range(100), seed=2)[:, 0]
    assert not set(first) & set(second) and (first // 100 == second // 100).sum() < 9 and (first != other).all()
