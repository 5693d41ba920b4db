"""Text in the forms that people have it gives what the clean text gives, or an error whose remedy works."""

import csv
import io
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from conftest import ROOT, prose, script, toy_text
from test_prepare import prepared, texts

import prepare
from dataset import SPLITS, Dataset
from extras.corpus import reading, seen
from system import InputError

SONGS = [f'{prose(2, i)}"Oh, no; not\tthat", é {i}' for i in range(30)]
RECORDS = [{"id": f"x{i}", "story": song.replace("\n", "\r\n"), "votes": i} for i, song in enumerate(SONGS)]
A = prose(85, 1).splitlines()
B = prose(15, 2).splitlines()
PAIRS = [{"q": "why so?", "hint": "", "a": "just so"}, {"q": "how?", "a": "like this"}]
CHAT = [
    {"role": "user", "content": "How are you? "},
    {"role": "bot", "content": [{"type": "text", "text": "Well"}]},
]
BOOK = (
    "\ufeffThe Project Gutenberg eBook of Toy\n\nTitle: Toy\nAuthor: Nobody in particular\n"
    "*** START OF THE PROJECT GUTENBERG EBOOK TOY ***\n%s"
    "End of Project Gutenberg's Toy, by\nNobody\n\n*** END OF THE PROJECT GUTENBERG EBOOK TOY ***\n"
    f"{prose(50)}subscribe to hear about new eBooks.\n\n"
)


def table(rows, delimiter=","):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def songs(delimiter=","):
    return table([["", "Email", "n", "Lyrics"], *([i, f"u{i}@a.b", "1,5", s] for i, s in enumerate(SONGS))], delimiter)


def json_lines(values):
    return "\n".join(map(json.dumps, values))


def write(files):
    """Into the folder in/. What is neither text nor bytes is written as JSON."""
    for name, content in files.items():
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = Path("in", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def read(name, content, fields="", encoding="utf-8"):
    """A file's records, as evaluate.py --input reads them."""
    write({name: content})
    [text] = reading.files_to_score([Path("in", name)], encoding, shlex.split(fields), False).values()
    return text.removesuffix("\n\t\n").split("\n\t\n")


def split(files, flags=""):
    """The text of each split, of a folder or of its only file."""
    write(files)
    path = Path("in", *files) if len(files) == 1 else "in"
    prepare.main([f"--input={path}", "--dataset=in", "--vocab_size=256", *shlex.split(flags)])
    return texts("in")


def titles(*splits):
    return [work["title"] for name in splits for work in Dataset("in").meta[f"{name}_works"]]


def brief(value):
    return str(value)[:12]


def lines(*parts):
    return sorted(re.findall(r"\S.*", "\n".join(parts)))


# ---- Reading ----


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above, row_end",
    [
        ("", "\n"),
        ("\ufeff", "\r\n"),
        ("\n", "\r,,,\r\r"),
        ("sep=,\nLyrics\n", ",\n"),
        ('"My" songs\n\n', "\n"),
        ("My songs,,,\nExported,today,,\n,,,\n", "\n"),
        ("# a note\n" * 14, "\n"),
    ],
)
def test_a_table_gives_its_column_however_it_was_saved(delimiter, above, row_end):
    content = above.replace(",", delimiter) + songs(delimiter).replace("\r\n", row_end.replace(",", delimiter))
    assert read("a.csv", content, "LYRICS") == read("a.txt", content, "lyrics") == SONGS


@pytest.mark.parametrize(
    "rows",
    [
        ["a b;", "c d;"],
        ["Lee, Ann", "Wu, Bo"],
        ["one, two", "a, b, c"],
        ['"Yes," I said', "no"],
        ["a " * 99_999],
    ],
)
def test_a_table_with_one_column_is_never_split(rows):
    assert read("a.csv", "\n".join(["text", *rows])) == read("a.csv", table(zip(["text", *rows]))) == rows


@pytest.mark.parametrize(
    "name, content, field",
    [
        ("a.csv", "Songs\n" + songs(";"), "lyrics"),
        ("a.csv", table(zip(["Song", *SONGS])), "song"),
        ("a.json", "\ufeff" + json.dumps({"v": 1, "data": RECORDS}, indent=2).replace("\n", "\r\n"), "data.story"),
        ("a.txt", json_lines([*RECORDS, {"story": None}, RECORDS[0]]), "story"),
        ("a.json", json_lines([*SONGS, ""]), "''"),
        ("a.json", {"about": {"text": "x"}, "a": [{"c": [{"D.e f": song}]} for song in SONGS]}, "'a.c.d.e f'"),
        ("a.json", {f"id-{i}": {"by": "me", "body": song} for i, song in enumerate(SONGS)}, "'*.body'"),
        ("a.json", {"columns": ["email", "text"], "data": [["u@a.b", song] for song in SONGS]}, "data.1"),
    ],
    ids=brief,
)
def test_without_the_default_field_it_stops_and_offers_one_that_gives_the_text(name, content, field):
    with pytest.raises(InputError, match=f"(?s)named 'text'.*--field={re.escape(field)}"):
        read(name, content)
    assert read(name, content, field) == SONGS


def test_no_unnamed_column_is_ever_read_and_only_a_faulty_or_ambiguous_table_is_refused():
    rng = random.Random(0)
    for _ in range(1000):
        header = ["Text", "email", "from", "role"][: rng.randint(2, 4)]
        rng.shuffle(header)
        delimiter = rng.choice(",;\t|")
        is_bare = rng.random() < 0.3  # written with no quoting
        if is_bare:  # with a quotation over three rows, stray quotes or both
            said = [f"so {i}" for i in range(60)]
            said[9:12] = rng.choice([['"a b', "c d", 'e f"'], ['"a" b', '"c d', 'e f"'], ['a "b', 'c d"', '"e f']])
            secret = "PRIVATE@a.b"
        else:
            kinds = rng.sample(["so", "so, so", 'a "b"\nc', "a\tb|c;d"], 2)
            said = [f"{rng.choice(kinds)} {i}" for i in range(60)]
            secret = rng.choice(["PRIVATE@a.b", "PRIVATE, or so", "PRIVATE\nPRIVATE", f"a\nb{delimiter}PRIVATE"])
        rows = [[text if name == "Text" else secret for name in header] for text in said]
        rows[0] = [said[0] if name == "Text" else name for name in header]  # as a quiz has the options A to D
        records = [dict(zip(header, row, strict=True)) for row in rows]
        for _ in range(rng.choice([0, 2, 20])):
            rows.insert(rng.randrange(1, 60), rng.choice([["Week 1"], []]))
        second = rng.choice([header, header, header[::-1]])  # the header of a file that is joined to this one
        more = [row if second == header else row[::-1] for row in rows[40:]]
        rows = [header, *rows[:40], ["\ufeff" + second[0], *second[1:]], *more]
        content = "\n".join(map(delimiter.join, rows)) if is_bare else table(rows, delimiter)
        name, content, field = rng.choice(
            [
                ("a.csv", rng.choice(["", "Text\n", "Notes, 2020\n\n"]) + content, ""),
                ("a.txt", "\ufeff" + content, ""),
                ("a.jsonl", json_lines(records), ""),
                ("a.json", [{"chat": [record]} for record in records], "chat.text"),
            ]
        )
        try:
            assert read(name, content, field) == said
        except InputError as error:
            # Only with two columns can both lines of the last secret pass for rows.
            is_ambiguous = said[9] == '"a b' or (secret.startswith("a\n") and len(header) == 2)
            causes = {"another header": second != header, "has a quote": is_ambiguous, "left out": len(rows) > 70}
            assert any(cause in str(error) for cause, is_there in causes.items() if is_there)


@pytest.mark.parametrize(
    "name, content, fields, expected",
    [
        ("a.csv", "type,text\ntext,so\n", "", ["so"]),
        ("a.csv", "Type,Text\n,\ntext,email address\nso,u@a.b", "", ["so"]),
        ("a.csv", 'Posts, notes, and more\nemail, text\nu@a.b, "so, it is"\nv@a.b, no', "", ["so, it is", "no"]),
        ("a.csv", "q,a\nwhy,so,\nhow,thus,,\n", "a q", ["so\nwhy", "thus\nhow"]),
        ("a.txt", "Survey\t\n\t\nemail \ttext\nu@a.b\tso\n", "", ["so"]),
        ("a.txt", "Export\n\nemail,text\nu@a.b,so\n", "", ["so"]),
        ("a.txt", "date of the post, text, no.\nu@a.b, so, 1\n", "", ["so"]),
        ("a.py", "from sql import engine, text\nf(a, b)", "", ["from sql import engine, text\nf(a, b)"]),
        ("a.json", {"q": ["a", "b"], "a": ["c", None], "n": 2}, "a q", ["c\na", "b"]),
        ("a.txt", {"x": PAIRS}, "x.a x.hint x.q", ["just so\nwhy so?", "like this\nhow?"]),
        ("a.json", {"q": {0: "a", 1: "b"}, "a": {0: "c", 1: "d"}}, "a.* q.*", ["c\na", "d\nb"]),
        ("a.json", {"title": "Ode", "lines": ["a b", "c d"]}, "title lines", ["Ode\na b\nc d"]),
        ("a.json", [{"a": ["it is ", {"text": "very"}, ", very"]}, {"a": "b c"}], "a", ["it is very, very", "b c"]),
        ("a.json", [{"a": [{"text": "it is "}, {"text": "so", "bold": True}]}], "a.text", ["it is so"]),
        ("a.json", [{"text": ""}, {"TEXT": "so"}], "", ["so"]),
        ("a.json", CHAT, "content", ["How are you? \nWell"]),
        ("a.json", [{"m": CHAT}], "m.role m.content", ["user\nHow are you? \nbot\nWell"]),
        ("a.txt", "\ufeffa\r\nb\rc", "", ["a\nb\nc"]),
        (
            "a.txt",
            "On Project Gutenberg\n" + BOOK % "a\n" + "b\n" + BOOK % "c\n",
            "",
            ["On Project Gutenberg\na\nb\nc\n"],
        ),
        ("a.txt", BOOK % "a\n" + "SMALL PRINT\n*** END: FULL LICENSE ***\nb", "", ["a\nb"]),
    ],
    ids=brief,
)
def test_each_kind_of_record(name, content, fields, expected):
    assert read(name, content, fields) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_in_another_encoding_is_not_skipped_and_the_flag_that_is_offered_works(encoding):
    with pytest.raises(InputError, match="b.log") as error:
        split({"a.txt": prose(9), "b.log": toy_text().encode(encoding)})
    offered = re.search(r"--encoding=(\S+)", str(error.value))[1]
    assert read("b.log", toy_text().encode(encoding), encoding=offered) == [toy_text()]


CHAPTERS = {f"ch{i}.txt": prose(30, i) for i in range(4)}


@pytest.mark.parametrize(
    "files, flags, cause",
    [
        ({"a.txt": "é\r\n".encode() * 9 + b"it\x92s"}, "", "a.txt.*line 10.*--encoding"),
        (CHAPTERS | {"a.log": "ab\n" * 300 + "\0"}, "", "a.log.*line 301.*NUL(?!.*encoding).*remove"),
        ({"a.txt": "ab\n" * 10}, "--encoding=utf-16", "not utf-16"),
        ({"a.txt": "ab"}, "--encoding=klingon", "unknown --encoding"),
        ({"a.txt": ""}, "", "no text"),
        ({"a.txt": "one line\n"}, "", "too short"),
        ({"train.txt": prose(9), "val.txt": "a"}, "", "too short"),
        (CHAPTERS, "--vocab_size=65537", "65536"),
        (CHAPTERS, "--dataset=pydoc", "another name"),
        (CHAPTERS, "--val nope", "nope is not a file"),
        (CHAPTERS, "--val ch1.txt --test ch1.txt", "both"),
        ({"a.txt": "ab"}, "--val a.txt", "folder"),
        ({"a.csv": songs()}, "--field=lyrics --field=words", "(?s)named 'words'.*--field=email"),
        ({"a.csv": "Posts\nn,text\n1,a b\n2,a, b\n3,c d\n"}, "", "\n.*do not fit.*quotes.*line 4"),
        ({"a.csv": 'name,text,note\n"Lee, Ann",so\n'}, "", "3 cells(?!.*quotes).*line 2 has 2"),
        ({"a.csv": 'n,text\n1,"a, b\nc"\n2,"c d\n3,e f\n'}, "", "line 4 has a quote"),
        ({"a.csv": 'n|text\nOn "x"\n1|"a\nu@a.b|c"\n'}, "", "line 3 has a quote"),
        ({"a.csv": "type,text\n\ntext,hello\ntext,so"}, "", "line 3.*another header"),
        ({"a.csv": "n,email,text\n1,u@a.b,so\nn,email,phone\n"}, "", "line 3.*another header"),
        ({"a.csv": "email,text\nu@a.b,sotext,email\n"}, "", "line 2.*another header"),
        ({"a.csv": "Text\n1,u@a.b,a b\nv@a.b, it is, or not\nw@a.b, no\n"}, "", "needs a header"),
        ({"a.jsonl": json_lines([{"text": a} for a in A] + [{"b": b} for b in B])}, "", "(?s)15%.*--field=b"),
        ({"a.txt": prose(9), "b.csv": songs()}, "", "(?s)left out.*b.csv.*--field=lyrics"),
        ({"a.jsonl": '{"t": "a"}\n\n{"t": "b\n{"t": "c"}'}, "", "line 3 is broken"),
        ({"a.json": '{"text": "\\ud83d a"}'}, "", "record 1.*half of a character"),
        ({"a.json": "[" * 1_000_000}, "", "nested too deeply"),
        ({"a.txt.gz": "x"}, "", "unpack"),
        # Over 5% of the files or of their bytes, for each reason that there is.
        (CHAPTERS | {"a.DOCX": "x"}, "", "move it out.*\n.*save as plain text.*a.DOCX"),
        ({f"{i}.txt": prose(1, i) for i in range(40)} | {"a.zip": "x" * 200}, "", "unpack.*a.zip"),
        (  # 4% of each file, and 4% of the files
            {f"{i}.json": [{"text": a} for a in A[:24]] + [{}] for i in range(24)} | {"a.pdf": "x"},
            "",
            "left out.*\n.*a.pdf\n.*records",
        ),
        (CHAPTERS | {".drafts/a.md": prose(30)}, "", "rename.*drafts"),
        (CHAPTERS | {"train.txt": prose(9), "test.txt": prose(9)}, "", "ch0.txt.*left out.*--val"),
        ({"dev/a.txt": prose(99), "b.txt": prose(9)}, "", "nothing is named train.*--val"),
    ],
    ids=brief,
)
def test_bad_input_names_its_cause_and_nothing_is_written(files, flags, cause):
    with pytest.raises(InputError, match=cause):
        split(files, flags)
    assert not Path("data").exists()


@pytest.mark.parametrize("flag", ["--dataset=mine", "--val=a.txt", "--raw", "--encoding=cp1252"])
def test_a_built_in_text_takes_no_flag_that_it_would_not_use(flag):
    with pytest.raises(InputError, match="--input"):
        prepare.main(["--dataset=pydoc", flag])


def test_the_size_limit_is_checked_before_reading(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="limit"):
        split({"a.txt": b"\0" * 101})


def test_a_messy_folder_is_read_whole_and_once_and_says_what_it_skipped(capsys):
    prose_files = {f"{i}.md": prose(9, 10 + i).rstrip() for i in range(40)}
    strays = {"empty": "", "Thumbs.db": b"\xd0\xcf\0\0", "a.gz": "x", ".git/a.txt": "x", "n.json": {"n": 1}}
    strays["a.png"] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + prose(300).encode()
    copy = "copy of 1.md" if os.name == "nt" else "copy\x1b of 1.md"  # Windows allows no such name
    others = {"a.txt": table([["x", "n"], *([a, 1] for a in A)], "\t"), "b.jsonl": json_lines(B), copy: prose(9, 11)}
    parts = split(prose_files | strays | others, "--field=x --field='' --shuffle")
    assert lines(*parts) == lines(*prose_files.values(), *A, *B)
    out = capsys.readouterr().out
    assert all(re.search(f"skipped.*{name}", out) for name in strays)
    assert "--shuffle is not used" in out and "noisy" in out and "\x1b" not in out
    assert repr(parts[0].partition("\n")[0] + "\n") in out


def test_the_locale_changes_nothing_and_a_dataset_is_not_part_of_its_own_input():
    Path("é.txt").write_bytes(toy_text().encode())
    prepare.main(["--input=.", "--dataset=here"])
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "replaced" in script("prepare.py", "--input=.", "--dataset=here", env=env).stdout
    assert "".join(texts("here")) == toy_text()


@pytest.mark.parametrize("song, tabs", [("a\n\nb", 1), ("a\n\t\nb", 2), ("\t\na\n\t\t", 3)])
def test_records_are_held_out_whole_and_none_holds_the_separator(song, tabs, capsys):
    records = [song, *(f"name {i}" for i in range(400))]
    parts = split({"a.jsonl": json_lines(records + records[:9])}, "--field=''")
    separator = "\n" + "\t" * tabs + "\n"
    assert sorted(record for part in parts for record in part.split(separator)[:-1]) == sorted(records)
    out = capsys.readouterr().out
    assert f"--stop {separator!r}" in out and " 0% of val and 0% of test" in out


def test_val_lists_each_of_its_records_however_many_there_are():
    _, val, _ = split({"a.jsonl": json_lines(f"name {i}" for i in range(1, 12_000))}, "--field=''")
    assert titles("val") == [f"a.jsonl, record {number}" for number in re.findall(r"\d+", val)]


def test_raw_keeps_the_markup():
    assert "".join(split({"a.csv": songs()}, "--raw")) == songs().replace("\r\n", "\n")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_20_mb_of_short_rows_take_at_most_ten_times_that_in_memory():
    write({"a.csv": "id,text\n" + "".join(f"{i:06},a row that is as brief as {i:06}\n" for i in range(530_000))})
    code = "import prepare; prepare.main(['--input=in']); print(open('/proc/self/status').read())"
    out = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert int(re.search(r"VmHWM:\s*(\d+)", out)[1]) * 1024 < 200e6


# ---- Splitting ----


@pytest.mark.parametrize(
    "text, starts",
    [
        (toy_text(), "(?<=\n)"),
        (" ".join(["कि", "कीं", "क"] * 999) + "\nthe end\nof it\n", " "),
        ("किकींक" * 999, "क"),
        (toy_text(50) + " " * 1_000_000 + toy_text(50), " "),
        ("a" * 1_000_000, "a"),
    ],
    ids=["lines", "words", "letters", "spaces", "one word"],
)
def test_a_file_is_cut_between_lines_or_else_words_or_letters(text, starts):
    prepared(text)
    parts = texts("toy")
    assert "".join(parts) == text
    assert [len(part) / len(text) for part in parts] == pytest.approx([0.9, 0.05, 0.05], abs=0.005)
    assert all(re.compile(starts).match(text, cut) for cut in (len(parts[0]), len(text) - len(parts[2])))


@pytest.mark.parametrize(
    "files, stay_whole",
    [
        (CHAPTERS | {"index.csv": "id,text\n1,The First\n2,The Second\n"}, False),
        ({"a.jsonl": json_lines({"text": prose(n, n)} for n in (1, 2, 190))}, False),
        ({"a.jsonl": json_lines({"text": song} for song in SONGS[:5])}, False),
        ({"a.txt": prose(20)}, False),
        (CHAPTERS | {"the_train.txt": prose(30, 8), "a_test.txt": prose(30, 9), "devil.txt": "a"}, False),
        ({f"{i}.txt": prose(20, i) for i in range(12)}, True),
        ({f"{i % 5}/{i}.py": prose(1 + int(random.Random(i).lognormvariate(2, 1.5)), i) for i in range(80)}, True),
    ],
)
def test_val_and_test_are_between_half_and_twice_their_share(files, stay_whole):
    parts = split(files)
    assert all(0.025 <= len(part) / len("".join(parts)) <= 0.1 for part in parts[1:])
    listed = titles(*SPLITS)
    assert {title.partition(",")[0] for title in listed} == set(files)
    assert not stay_whole or len(listed) == len(files)


def test_shuffle_holds_out_the_same_lines_each_time_from_all_over_a_list():
    files = {"a.txt": "\n".join(f"{i:04}" for i in range(3000))}
    parts = split(files, "--shuffle")
    assert lines(*parts) == lines(*files.values()) and parts == split(files, "--shuffle")
    assert all(len({line[:2] for line in part.split()}) > 25 for part in parts)


@pytest.mark.parametrize(
    "names",
    [
        "ptb.train.txt ptb.Validation.txt TEST",
        "Train/a.txt dev/test.txt x/test/a.txt",
        "train_data.txt val_data.txt test_data.txt",
        "train.txt valid.txt",
    ],
)
def test_a_corpus_that_comes_split_keeps_its_splits_byte_for_byte(names):
    files = dict(zip(names.split(), [prose(50).rstrip(), " " + prose(9, 1), " " + prose(9, 1)], strict=False))
    assert split(files | {"README": "About this"}) == list(files.values())


def test_a_missing_val_is_taken_from_train():
    train, val, test = split({"train.txt": prose(99), "test.txt": prose(9, 1)})
    assert (train + val, test) == (prose(99), prose(9, 1))


@pytest.mark.parametrize("second_name", [shutil.copy, lambda old, new: os.symlink(Path(old).name, new)])
def test_flags_overrule_doubtful_names_and_what_they_hold_out_is_not_trained_on_under_another_name(second_name):
    write({"dev/a.txt": prose(200, 9), "ch0.txt": prose(30, 0)})
    second_name("in/ch0.txt", "in/a.txt")
    parts = split(CHAPTERS, "--val ch0.txt --test in/ch3.txt")
    assert parts == [prose(30, 1) + prose(30, 2) + prose(200, 9), prose(30, 0), prose(30, 3)]


def test_overlap_is_found_whatever_its_white_space_and_unicode_form(capsys):
    rewrapped = unicodedata.normalize("NFD", prose(300).replace("\n", " "))
    split({"train.txt": prose(900), "val.txt": rewrapped, "test.txt": prose(50) + prose(50, 1)})
    found = re.search(r"(\d+)% of val and (\d+)% of test.*repeats", capsys.readouterr().out)
    assert list(map(int, found.groups())) == pytest.approx([100, 50], abs=5)


def test_the_separator_hides_no_overlap():
    known = seen.remember(f"name {i}\n" for i in range(0, 400, 2))
    works = [("title", f"name {i}\n\t\n") for i in range(400)]
    assert seen.sift(known, works) == (works[::2], works[1::2])
    assert not seen.share(seen.remember(["#..#S#\n"]), [("another maze", "##.S.#\n")])


def test_the_vocabulary_grows_with_the_text_and_keeps_marks_in_their_words(capsys):
    words = ["किताब", "हिन्दी", "می\u200cروم", "cafe\u0301s"]
    tokenizer = prepared(" ".join(words * 99), "--vocab_size=65536").tokenizer
    assert [len(tokenizer.encode(" " + word)) for word in words] == [1] * 4
    assert f"only {tokenizer.vocab_size}" in capsys.readouterr().out
    prepare.main(["--input=toy.txt"])
    assert 256 < Dataset("toy").tokenizer.vocab_size < 280
