"""Text in the forms that people have it gives what the clean text gives."""

import csv
import io
import json
import re
import shlex
import unicodedata
from pathlib import Path

import pytest
from conftest import prose
from test_prepare import folder, texts

import prepare
from extras.corpus import reading, seen, splitting
from extras.corpus.lineage import works
from support.cli import InputError
from support.dataset import SPLITS, Dataset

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


SEPARATOR = "\n\t\n"


def read(name, content, *fields):
    """A file's documents, each with a line end in place of its separator."""
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    documents = [text for _, text in reading.Source(Path(name), "utf-8", list(fields), False).files[name]]
    assert all(text.endswith(SEPARATOR) for text in documents)
    return [text.removesuffix("\t\n") for text in documents]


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


@pytest.mark.parametrize("row", ["line {};", "Smith, John{}", "a;b\tc|d,{}", '"Yes," said {}'])
def test_a_table_with_one_column_is_never_split(row):
    rows = [row.format(letter) + "\n" for letter in "abcdefg"]
    assert read("a.csv", "text\n" + "".join(rows)) == rows
    assert read("a.csv", table(rows=[["text"], *([row.strip()] for row in rows)])) == rows


def test_the_column_with_nearly_all_of_the_words_is_taken():
    assert read("a.csv", table()) == SONGS
    rows = [["day", "text"], *([f"{i} May 2021", "漢字" * 20 + str(i)] for i in range(9))]
    assert read("a.csv", table(rows=rows)) == [text + "\n" for _, text in rows[1:]]


def test_odd_tables():
    assert read("a.csv", "full name\nLee, Ann\nWu, Bo\n") == ["Lee, Ann\n", "Wu, Bo\n"]
    assert read("a.csv", "n,What did you like best about it?\n1,the end\n", "what did you like best about it?") == [
        "the end\n"
    ]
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


@pytest.mark.parametrize(
    "data, field",
    [
        ([{"title": "A b", "post": {"id": "7", "body": s}} for s in SONGS], "post.body"),
        ({"about": {"name": "x"}, "a": {"b": [{"c": [{"d": s}], "n": 1} for s in SONGS]}}, "a.b.c.d"),
        ({f"id-{i}": {"by": "me", "body": s} for i, s in enumerate(SONGS)}, "*.body"),
        ({"n": dict(enumerate(range(30))), "body": dict(enumerate(SONGS))}, "body.*"),
        ({"songs": SONGS}, "songs"),
        ([{"map": {f"k{i}": {"parts": [s]}, f"r{i}": {"parts": None}}} for i, s in enumerate(SONGS)], "map.*.parts"),
        ([{"a.b": {"c d": s}} for s in SONGS], "a.b.c d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nested_text_is_found_by_its_path_by_a_part_of_it_and_unasked(data, field):
    assert read("a.json", data, field) == read("a.json", data) == SONGS
    for key in field.split("."):
        assert key == "*" or read("a.json", data, key) == SONGS


def test_fields_are_joined_in_the_order_given():
    pairs = [{"q": f"why {i}?", "hint": "", "a": f"because {i}"} for i in range(3)]
    expected = [f"because {i}\nwhy {i}?\n" for i in range(3)]
    columns = {key: {i: pair[key] for i, pair in enumerate(pairs)} for key in ("q", "a")}
    assert read("a.json", pairs, "a", "hint", "q") == read("a.json", {"x": pairs}, "x.a", "x.q") == expected
    assert read("a.csv", table(rows=[pairs[0], *(pair.values() for pair in pairs)]), "a", "q") == expected
    assert read("a.json", [{"x": pairs}] * 2, "x.a", "x.q") == ["".join(expected)] * 2
    assert read("a.json", columns, "a", "q") == expected
    assert read("a.json", columns, "a.1", "q.1") == expected[1:2]
    assert read("a.json", {"title": "Ode", "lines": ["a b", "c d"]}, "title", "lines") == ["Ode\na b\nc d\n"]


@pytest.mark.parametrize(
    "spans",
    [
        ["it is ", {"type": "bold", "text": "very"}, ", very good"],
        [{"text": "it is "}, {"text": "very", "bold": True}, {"text": ", very good"}],
    ],
)
def test_formatted_spans_make_one_line(spans):
    assert read("a.json", [{"body": spans}] * 2) == ["it is very, very good\n"] * 2
    assert read("a.json", [{"body": spans}, {"body": "plain words"}])[1] == "plain words\n"


A, B = prose(20, 1).splitlines(), prose(20, 2).splitlines()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", table(rows=[["-it's [a]", "B.c"], *zip(A, B, strict=True)])),
        ("a.jsonl", json_lines([*({"a": a} for a in A), *({"b": {"$c": [b]}} for b in B)])),
        ("a.jsonl", json_lines([*A, *({"b": b} for b in B)])),
        ("a.json", json.dumps({"old": [{"t": a} for a in A + B[:3]], "new": [{"t": b} for b in B[3:]]})),
        ("a.json", json.dumps([{"t": a, "replies": [{"replies": [{"t": b}]}]} for a, b in zip(A, B, strict=True)])),
    ],
    ids=["odd names", "two shapes", "bare strings", "two lists", "a tree"],
)
@pytest.mark.parametrize("first_try", [[], ["nope"]])
def test_the_fields_that_an_error_suggests_give_all_of_the_text(name, content, first_try):
    with pytest.raises(InputError) as error:
        read(name, content, *first_try)
    flags = re.search("(--field=.*?)(?: to join|$)", str(error.value))[1]
    prepare.main(["--input", name, "--vocab_size=256", *shlex.split(flags)])
    assert sorted(re.findall(r"\S.*", "".join(texts("a")))) == sorted(A + B)


def test_a_field_that_leaves_out_most_of_the_words_gets_a_note(capsys):
    folder({"a.csv": table()}, "--field", "title")
    assert re.search("leaves out most of the words.*--field=Lyrics", capsys.readouterr().out)


def test_a_mixed_folder_is_read_whole_and_says_what_it_skipped(capsys):
    files = {"a.csv": table(rows=[["x", "y"], *zip(A[:10], A[10:], strict=True)]), "b.jsonl": json_lines(B)}
    strays = {"c.gz": "x", "d.ZIP": "x", "e.pdf": "%PDF", "f.docx": "x", "g.png": "\0", "h.json": '{"n": 1}'}
    parts = folder(files | strays | {"i.txt": prose(9)}, "--field=x", "--field=y")
    assert sorted(re.findall(r"\S.*", "".join(parts))) == sorted(A + B + prose(9).splitlines())
    out = capsys.readouterr().out
    assert re.search("unpacked.*c.gz, d.ZIP", out) and re.search("saved as plain text.*e.pdf, f.docx", out)
    assert re.search("binary.*g.png", out) and re.search("empty.*h.json", out)
    assert repr(parts[0].partition("\n")[0] + "\n") in out.partition("the training text starts")[2]
    with pytest.raises(InputError, match="most of in is compressed.*unpack"):
        folder({"c.gz": "x" * 9999})


@pytest.mark.parametrize("song, tabs", [("a\n\nb", 1), ("a\n\t\nb", 2), ("\t\na\n\t\t", 3)])
def test_no_document_holds_the_separator_and_evaluate_reads_the_same_text(song, tabs, capsys):
    songs = [song, *A]
    Path("a.jsonl").write_text(json_lines(songs + A[:2]))
    prepare.main(["--input", "a.jsonl", "--vocab_size=256"])
    assert "--stop '\\n" + "\\t" * tabs + "\\n'" in capsys.readouterr().out
    separator = "\n" + "\t" * tabs + "\n"
    assert sorted("".join(texts("a")).split(separator)) == sorted([*songs, ""])
    assert reading.files_to_score([Path("a.jsonl")], "utf-8", [], False) == {"a.jsonl": separator.join([*songs, ""])}


def test_the_separator_is_no_overlap_and_hides_none(capsys):
    names = [f"name {i}" for i in range(400)]
    folder({"a.jsonl": json_lines(names)})
    assert "0% of val and 0% of test" in capsys.readouterr().out
    known = seen.remember(name + "\n" for name in names[::2])  # as a run from before there were separators stored it
    works = [(name, name + SEPARATOR) for name in names]
    assert seen.sift(known, works) == (works[::2], works[1::2])
    splitting.refuse_known(works[1::2], seen.remember(text for _, text in works[::2]), "run", "remedy")


def test_a_name_never_holds_out_most_of_the_text_unasked():
    notes = {f"{'dev' if i < 8 else 'home'}/{i}.txt": prose(20, i) for i in range(10)}
    with pytest.raises(InputError, match="nothing in in is named train.*--val"):
        folder(notes)
    train, val, _ = folder({}, "--val", "home/9.txt")
    assert val == prose(20, 9) and prose(20, 1) in train
    assert folder({}, "--val", "dev")[1] == "".join(prose(20, i) for i in range(8))


@pytest.mark.parametrize("role, content", [("role", "content"), ("from", "value")])
def test_a_chats_turns_follow_their_roles(role, content):
    chat = [
        {role: "user", content: "Hi there, how are you?"},
        {role: "bot", content: [{"type": "text", "text": "Hello"}]},
    ]
    for text in json_lines([{"id": "a", "messages": chat}] * 2), json_lines([chat] * 2), json.dumps([chat] * 2):
        assert read("a.jsonl", text) == ["user: Hi there, how are you?\nbot: Hello\n"] * 2
    assert (
        read("a.json", {"messages": chat}, "messages")
        == read("a.json", chat)
        == ["user: Hi there, how are you?\nbot: Hello\n"]
    )


@pytest.mark.parametrize(
    "name, content, flags, message",
    [
        ("a.csv", "q,a\nwhy so,just so\n", "", "several fields; add --field=q --field=a "),
        ("a.csv", table(), "--field words", "no field named 'words'.*--field=Lyrics"),
        ("a.csv", table(), "--field lyrics --field words", "no field named 'words'"),
        ("a.csv", "n,text\n1,a b\n2,a, b\n3,c d\n", "", "a.csv, line 3 has 3 cells"),
        ("a.csv", 'n,text\n1,"a\nb"\n2,"c d\n3,e f\n', "", "a.csv, line 4 has a quote"),
        ("a.csv", "1,a b\n2,c d\n", "", "no header.*add a first line"),
        ("a.csv", "yes,so it is\nno,it is not\nyes,it may be\n", "", "no header"),
        ("a.csv", "Ada,this first row is a sentence\nBo,short one\nCy,and more\n", "", "no header"),
        ("a.csv", prose(9), "", "no header"),
        ("a.csv", "link,text\nhttp://a.b/c,\nhttp://a.b/d,\n", "", "no text"),
        ("a.json", '[\n{"t": "a b"},\n{"t": oops}\n]', "", "broken.*line 3"),
        ("a.jsonl", '{"t": "a b"}\n{"t": "c\n{"t": "d"}\n', "", "starts on line 2 is broken"),
        ("a.json", "[1, 2]", "", "no text"),
        ("a.json", "[" * 1_000_000, "", "nested too deeply"),
        ("a.txt.gz", "x", "", "must be unpacked"),
        ("a.docx", "x", "", "saved as plain text"),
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
    assert sorted(text for split in ("train", "val", "test") for _, text in works(data, split)) == sorted(
        song + "\t\n" for song in SONGS
    )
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
    out = capsys.readouterr().out
    assert all(f"{name} is {split}" in out for name, split in zip(names.split(), SPLITS, strict=True))


def test_a_split_that_is_missing_is_left_out_or_taken_from_train():
    for name, text in {"train/a.txt": prose(99), "val/a.txt": prose(9, 1)}.items():
        Path("in", name).parent.mkdir(parents=True)
        Path("in", name).write_bytes(text.encode())
    for flags in [], ["--val", "val"]:
        prepare.main(["--input", "in", *flags])
        assert [work[1] for split in ("train", "val") for work in works(Dataset("in"), split)] == [
            prose(99),
            prose(9, 1),
        ]
    Path("in/val").rename("in/test")
    train, val, test = folder({})
    assert (train + val, test) == (prose(99), prose(9, 1)) and val


def test_lists_and_paths_can_be_deep():
    data = SONGS[0]
    for _ in range(40):
        data = [{"k": data}]
    assert read("a.json", data) == read("a.json", data, ".".join("k" * 40)) == SONGS[:1]


def test_a_name_that_only_holds_such_a_word_is_no_split(capsys):
    names = [*map(str, range(30)), "latest", "test_notes", "train_notes", "train", "devil", "interval"]
    parts = folder({f"{name}.txt": prose(9, i) for i, name in enumerate(names)})
    assert "by name" not in capsys.readouterr().out and "".join(parts).count("\n") == 9 * len(names)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_one_file_in_another_encoding_is_named_and_not_skipped(encoding):
    with pytest.raises(InputError, match="b.txt, line 1 has .* not utf-8 text; convert that file.*--encoding"):
        folder({"a.txt": "café\n", "b.txt": "café\n".encode(encoding)})


def test_overlap_ignores_white_space_and_unicode_form(capsys):
    rewrapped = "".join(word + " \n"[i % 3 == 0] for i, word in enumerate(prose(300).split()))
    files = {"a.txt": prose(900), "b.txt": unicodedata.normalize("NFD", rewrapped), "c.txt": prose(99, 1)}
    folder(files, "--val", "b.txt", "--test", "c.txt")
    assert "training text also holds 100% of val and 0% of test" in capsys.readouterr().out
