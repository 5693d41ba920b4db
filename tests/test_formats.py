"""Text in the forms that people have it gives what the clean text gives."""

import csv
import io
import json
import unicodedata
from pathlib import Path

import pytest
from conftest import prose
from test_prepare import folder, texts

import prepare
from extras.corpus import reading
from support.cli import InputError
from support.dataset import Dataset

SONGS = [f'{prose(2, i)}"Oh, no; not\tthat", é {i}\n' for i in range(30)]


def table(delimiter=",", rows=None, **options):
    rows = rows or [
        ["id", "Title", "link", "Lyrics"],
        *([i, f"Song {i}", f"http://a.b/{i}", s] for i, s in enumerate(SONGS)),
    ]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return buffer.getvalue()


def json_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(name, content, field=None):
    Path(name).write_bytes(content.encode())
    return [text for _, text in reading.Source(Path(name), field=field).files[name]]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "saved",
    [
        lambda text, d: text,
        lambda text, d: "\ufeff" + text.replace("\r\n", "\n").replace("\n", "\r\n"),
        lambda text, d: "\n" + text.replace("\r\n", f"\r\n{d * 3}\r\n\r\n"),
        lambda text, d: "Lyrics\n\n" + text,
        lambda text, d: f"My songs{d * 3}\nExported{d}today{d * 2}\n{d * 3}\n" + text,
        lambda text, d: f"sep={d}\n" + text.replace("\r\n", f"{d}\r\n"),
    ],
    ids=["clean", "windows", "empty rows", "title", "padded titles", "trailing separator"],
)
def test_a_table_gives_its_column(delimiter, saved):
    assert read("a.csv", saved(table(delimiter), delimiter), "lyrics") == SONGS
    only = table(delimiter, [["", "link", "n", "text"], *([i, "http://a.b", "1,5", s] for i, s in enumerate(SONGS))])
    assert read("a.csv", saved(only, delimiter)) == SONGS


def test_odd_tables():
    assert read("a.txt", table(), "LYRICS") == SONGS
    assert read("a.csv", table(rows=[["text"], ["long " * 100_000]])) == ["long " * 100_000 + "\n"]
    assert read("a.csv", "text\none, two\nthree\nfour, five, six\n") == ["one, two\n", "three\n", "four, five, six\n"]
    assert read("a.tsv", 'n\ttext\n1\t"Yes," she said\n2\tno\n') == ['"Yes," she said\n', "no\n"]
    assert read("a.csv", "name,count\nAda,3\nBo,4\n") == ["Ada\n", "Bo\n"]


RECORDS = [{"id": f"x{i}", "story": song.replace("\n", "\r\n"), "votes": i} for i, song in enumerate(SONGS)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps(SONGS, indent=1),
        json_lines(RECORDS),
        json_lines([*SONGS, ""]),
        json_lines([*RECORDS, {"story": None}]),
    ],
    ids=["array", "indented", "wrapped", "strings", "lines", "lines of strings", "null"],
)
def test_json_gives_its_documents(content):
    assert read("a.json", content) == SONGS
    assert "story" not in content or read("a.txt", content, "Story") == SONGS


@pytest.mark.parametrize("role, content", [("role", "content"), ("from", "value")])
def test_a_chats_turns_follow_their_roles(role, content):
    chat = [{role: "user", content: "Hi there"}, {role: "bot", content: [{"type": "text", "text": "Hello"}]}]
    for text in json_lines([{"id": "a", "messages": chat}] * 2), json_lines([chat] * 2), json.dumps([chat] * 2):
        assert read("a.jsonl", text) == ["user: Hi there\nbot: Hello\n"] * 2


@pytest.mark.parametrize(
    "name, content, flags, message",
    [
        ("a.csv", table(), "", r"several text fields \(Title, Lyrics\)"),
        ("a.csv", table(), "--field words", "no one field named 'words'.*Lyrics"),
        ("a.csv", "n,text\n1,a b\n2,a, b\n3,c d\n", "", "a.csv, line 3 has 3 cells"),
        ("a.csv", 'n,text\n1,"a\nb"\n2,"c d\n3,e f\n', "", "a.csv, line 4 has a quote"),
        ("a.csv", "1,a b\n2,c d\n", "", "no header above its rows"),
        ("a.csv", "link,text\nhttp://a.b/c,\nhttp://a.b/d,\n", "", "no text field"),
        ("a.json", '[\n{"t": "a b"},\n{"t": oops}\n]', "", "a.json, line 3 is not whole JSON"),
        ("a.json", '[\n{"t": "a b"},\n{"u": 1}\n]', "", "a.json, line 3 has no text in 't'"),
        ("a.jsonl", '{"t": "a b"}\n{"t": "c\n{"t": "d"}\n', "", "a.jsonl, line 2 is not whole JSON"),
        ("a.json", "[1, 2]", "", "no text field"),
        ("a.json", "[" * 102 + "]" * 102, "", "limit of 100 levels"),
        ("a.json", "[" * 1_000_000, "", "limit of 100 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_or_ambiguous_file_is_refused_and_nothing_is_written(name, content, flags, message):
    Path(name).write_bytes(content.encode())
    with pytest.raises(InputError, match=message):
        prepare.main(["--input", name, *flags.split()])
    assert not Path("data").exists()


def test_whole_rows_are_held_out_and_markup_is_kept_only_if_asked_for():
    Path("a.csv").write_bytes(table(lineterminator="\n").encode())
    prepare.main(["--input", "a.csv", "--field", "lyrics"])
    data = Dataset("a")
    assert sorted(text for split in ("train", "val", "test") for _, text in data.works(split)) == sorted(SONGS)
    prepare.main(["--input", "a.csv", "--raw"])
    assert "".join(texts("a")) == table(lineterminator="\n")


@pytest.mark.parametrize(
    "names",
    [
        "train.txt valid.txt test.txt",
        "ptb.train.txt ptb.valid.txt ptb.test.txt",
        "wiki.train.tokens wiki.Validation.tokens wiki.TEST.tokens",
        "Train/a.txt dev/test.txt x/test/a.txt",
        "train_data.txt val_data.txt test_data.txt",
    ],
)
def test_a_corpus_that_comes_split_keeps_its_splits_byte_for_byte(names, capsys):
    parts = [prose(50).rstrip(), " " + prose(9, 1), " " + prose(9, 1)]
    assert folder(dict(zip(names.split(), parts, strict=True)) | {"README": "About this"}) == parts
    assert "by name: train is {}; val is {}; test is {}".format(*names.split()) in capsys.readouterr().out


def test_a_split_that_is_missing_is_left_out_or_taken_from_train():
    for name, text in {"train/a.txt": prose(99), "val/a.txt": prose(9, 1)}.items():
        Path("in", name).parent.mkdir(parents=True)
        Path("in", name).write_bytes(text.encode())
    for flags in [], ["--val", "val"]:
        prepare.main(["--input", "in", *flags])
        assert [work[1] for split in ("train", "val") for work in Dataset("in").works(split)] == [
            prose(99),
            prose(9, 1),
        ]
    Path("in/val").rename("in/test")
    train, val, test = folder({})
    assert (train + val, test) == (prose(99), prose(9, 1)) and val


def test_a_name_that_only_holds_such_a_word_is_no_split(capsys):
    names = [*map(str, range(30)), "latest", "test_notes", "train_notes", "train", "devil", "interval"]
    parts = folder({f"{name}.txt": prose(9, i) for i, name in enumerate(names)})
    assert "by name" not in capsys.readouterr().out and "".join(parts).count("\n") == 9 * len(names)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_one_file_in_another_encoding_is_named_and_not_skipped(encoding):
    with pytest.raises(InputError, match="b.txt, line 1 is not utf-8 text; convert that file.*--encoding"):
        folder({"a.txt": "café\n", "b.txt": "café\n".encode(encoding)})


def test_overlap_ignores_white_space_and_unicode_form(capsys):
    rewrapped = "".join(word + " \n"[i % 3 == 0] for i, word in enumerate(prose(300).split()))
    files = {"a.txt": prose(900), "b.txt": unicodedata.normalize("NFD", rewrapped), "c.txt": prose(99, 1)}
    folder(files, "--val", "b.txt", "--test", "c.txt")
    assert "training text also holds 100% of val and 0% of test" in capsys.readouterr().out
