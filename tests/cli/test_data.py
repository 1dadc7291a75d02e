"""Reading text for `fshard train`, and cutting it into batches."""

import codecs
import csv
import gzip
import io
import json
import os
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from fshard import FshardError
from fshard.cli.train import logs
from fshard.cli.train.data import batches, formats
from fshard.cli.train.data.batches import arrange
from fshard.cli.train.data.dataset import examples, find_files
from fshard.cli.train.data.tokenizer import bytewise

from support.train_data import source, tokenized

PROSE = "Café — first line\n\n  second, 日本語\n"
DOCUMENTS = ["one\ntwo", "naïve\u2028still the same line", "three"]
RECORDS = "".join(json.dumps({"id": 1, "text": x}, ensure_ascii=False) + "\n" for x in DOCUMENTS)
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "no final newline": lambda text: text[:-1].encode(),
    "blank lines around": lambda text: f"\n \n{text}\n \n".encode(),
}


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def read_documents(*paths, **options):
    documents = [""]
    for (text, continued), _ in examples(source(*paths, **options)):
        documents[-1:] = [documents[-1] + text] + [""] * (not continued)
    return documents[:-1]


def read(path, data, field="text", **options):
    path.write_bytes(data)
    return read_documents(path, field=field, **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, tmp_path):
    assert read(tmp_path / "a.txt", SAVED_AS[form](PROSE)) == [PROSE]
    assert read(tmp_path / "a.jsonl", SAVED_AS[form](RECORDS)) == DOCUMENTS
    array = json.dumps([{"text": x} for x in DOCUMENTS], indent=2) + "\n"
    assert read(tmp_path / "a.json", SAVED_AS[form](array)) == DOCUMENTS
    rows = table([("id", "text"), *enumerate(DOCUMENTS)])
    assert read(tmp_path / "a.CSV.gz", SAVED_AS[form](rows)) == DOCUMENTS


CELLS = ['a "quote", a comma; a semicolon', " two\nlines", "NA", "007", "2024-01-02"]
ROWS = [("id", "body"), *enumerate(CELLS)]
SPREADSHEETS = {
    "commas": table(ROWS),
    "semicolons": table(ROWS, delimiter=";"),
    "tabs": table(ROWS, delimiter="\t"),
    "all quoted": table(ROWS, quoting=csv.QUOTE_ALL),
    "empty rows": table([("", ""), *ROWS[:3], (), ("", ""), *ROWS[3:], ("", "")]),
    "letter case": table([("ID", " BODY"), *ROWS[1:]], quoting=csv.QUOTE_ALL),
    "a title": table([("My data", ""), (), *ROWS]),
    "a hint": "sep=;\n" + table(ROWS, delimiter=";"),
    "empty columns": table([(*row, "", "") for row in ROWS]),
    "one column": table([row[1:] for row in ROWS], delimiter=";"),
    "joined": table(ROWS[:3]) + table([ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_table_as_a_spreadsheet_saves_it_gives_its_column(form, tmp_path):
    assert read(tmp_path / "a.csv", SPREADSHEETS[form].encode(), "body") == CELLS


def test_another_encoding_is_read_by_its_name(tmp_path):
    assert read(tmp_path / "a.txt", "café €\n".encode("cp1252"), encoding="cp1252") == ["café €\n"]


def test_where_a_text_is_split_while_reading_changes_nothing(tmp_path, monkeypatch):
    text = "\n" * 40 + "  ab" * 9 + " \n" * 40 + "\ufeffb" + " \n" * 40
    whole = read(tmp_path / "a.txt", text.encode())
    monkeypatch.setattr(formats, "_BLOCK", 3)
    assert read_documents(tmp_path / "a.txt") == whole == ["  ab" * 9 + " \n" * 40 + "b\n"]


def test_parquet_gives_text_and_conversations(tmp_path):
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "name": "c"},
    ]
    columns = {"id": range(3), "body": DOCUMENTS, "messages": [messages] * 3}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a[1].parquet", 2)
    assert read_documents(path, field="body") == DOCUMENTS
    assert [chat.messages for chat, _ in examples(source(path))] == [messages] * 3
    with pytest.raises(FshardError, match=r'Row 1 of .* no "other"; it has "id", "body", "mess'):
        read_documents(path, field="other")


def test_a_cell_that_lists_messages_is_never_taken_for_plain_text(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    cell = json.dumps(messages, indent=2)
    (path := tmp_path / "a.csv").write_text(table([["id", "messages"], [1, cell]]))
    assert [chat.messages for chat, _ in examples(source(path, field="messages"))] == [messages]
    with pytest.raises(FshardError, match="Make it a list of messages"):
        read(path, table([["id", "messages"], [1, repr(messages)]]).encode(), "messages")
    assert read(path, b"messages\n[INFO] plain\n", "messages") == ["[INFO] plain"]


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    names = ["c.txt", "b/x.md", "a.txt", "README.md", "notes.py", ".hidden.txt", "eval.txt"]
    for name in names:
        (tmp_path / name).write_text(name)
    files, left_out = find_files([tmp_path, tmp_path / "notes.py"], [tmp_path / "eval.txt"])
    assert read_documents(*files) == ["a.txt\n", "b/x.md\n", "c.txt\n", "notes.py\n"]
    assert [path.name for path in left_out] == ["README.md", "notes.py"]


@pytest.mark.parametrize(("name", "copy"), [("b.jsonl.zst", "b.jsonl"), ("b.xlsx", "b.csv")])
def test_a_folder_with_data_that_cannot_be_read_is_refused(name, copy, tmp_path):
    for file in ("a.txt", name):
        (tmp_path / file).touch()
    with pytest.raises(FshardError, match=f"cannot be read: .*{name}"):
        find_files([tmp_path])
    (tmp_path / copy).touch()
    assert find_files([tmp_path])[0] == [tmp_path / "a.txt", tmp_path / copy]


def test_records_are_known_by_their_contents_whatever_the_name(tmp_path):
    assert read(tmp_path / "a.txt", RECORDS.replace("}\n", "}\n\n").encode()) == DOCUMENTS
    assert read(tmp_path / "b.txt", b"{a brace} begins this\n") == ["{a brace} begins this\n"]


def test_joined_files_and_another_field_are_read(tmp_path):
    joined = RECORDS.replace('"text"', '"body"').encode("utf-8-sig") * 2
    assert read(tmp_path / "a.jsonl", joined, "body") == DOCUMENTS * 2


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.jsonl", b'{"text": ""}\n', "is empty"),
        ("a.txt", "one\r\ncafé\r\n".encode("cp1252"), r"Cannot decode .* byte 0xe9.*--encoding"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\xe9a", "Cannot decode .* as text, JSON Lines"),
        pytest.param("a.gz", gzip.compress(b"text")[:-9], "Cannot read .* ended before", id="torn"),
        ("a.parquet", b"PAR1", r"Cannot read \S+a.parquet: "),
        ("a.json", b'[\n{"text": "a"},\n{"body": "a"}]', 'Record 2 of .* no "text"'),
        ("a.json", b'[\n{"text": "a"}\n{', "Line 3 of .* is not JSON"),
        ("a.csv", b"kind;body\ntext;a\n", 'header of .* no "text"; it has "kind", "body".*--field'),
        ("a.csv", b"text,Text\na,b\n", 'Line 1 of .* "text" twice'),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "Line 4 of .* has 3 cells, and the header has 2"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "Line 3 of .* not CSV"),
        ("a.csv", b"id,text\n1\n", 'Line 2 of .* no "text"'),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"messages": []}',
            "Line 2 .* conversation, and Line 1 .* text",
        ),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "Line 3 of .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "Line 2 of .* not a JSON object"),
        ("a.jsonl", b'{"body": "a"}\n', 'Line 1 of .* no "text"; it has "body".*--field'),
        ("a.jsonl", b'{"text": null}\n', 'Line 1 of .* null for "text"'),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "Line 1 of .* surrogate"),
        pytest.param("a.jsonl", b"[" * 100_000, "Record 1 .* 100 levels", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(name, data, message, tmp_path):
    with pytest.raises(FshardError, match=message):
        read(tmp_path / name, data)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize(
    ("messages", "unit"),
    [
        ([{"role": "user", "content": "a" * 9999}], "characters"),
        ([{"role": "user", "content": "a", "x": json.loads("[" * 20 + "1" + "]" * 20)}], "levels"),
    ],
)
def test_a_record_past_a_limit_is_refused(messages, unit, suffix, tmp_path, monkeypatch):
    path, record = tmp_path / f"a.{suffix}", {"messages": messages}
    texts = {"jsonl": json.dumps(record), "json": json.dumps([record])}
    path.write_text(texts.get(suffix, table([["messages"], [json.dumps(messages)]])))
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    assert len(list(examples(source(path)))) == 1
    for name, value in {"MOST_CHARACTERS": 999, "MOST_DEPTH": 9, "_BLOCK": 9}.items():
        monkeypatch.setattr(formats, name, value)
    with pytest.raises(FshardError, match=rf"^\w+ [12] of .* has more than 9+ {unit}"):
        list(examples(source(path)))


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_values_are_counted_but_not_the_commas_in_a_text(form, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MOST_VALUES", 99)
    monkeypatch.setattr(formats, "_BLOCK", 9)
    path, text = tmp_path / "a.json", '",[' * 999
    assert read(path, form.format(json.dumps({"text": text})).encode()) == [text]
    with pytest.raises(FshardError, match="more than 99 values"):
        read(path, form.format(json.dumps({"text": "a", "x": [0] * 999})).encode())


@pytest.mark.parametrize("block", [1, 2, 7, 64])
def test_an_array_is_read_in_pieces_of_any_size(block, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_BLOCK", block)
    records = [{"x": [True, None, -1.5e9], "text": x} for x in [*DOCUMENTS, '😀"],\\'] * 3]
    for indent in (None, 2):
        text = json.dumps(records, indent=indent)
        assert read(tmp_path / "a.json", text.encode()) == [x["text"] for x in records]
        for broken in (text[:-1], text[:-9], text + "[]", text[:-1] + ",]"):
            with pytest.raises(FshardError, match="is not JSON"):
                read(tmp_path / "a.json", broken.encode())


def test_a_missing_file_an_empty_folder_and_a_pipe_are_refused(tmp_path):
    with pytest.raises(FshardError, match=r"Cannot read .*gone\.txt: No such file"):
        read_documents(tmp_path / "gone.txt")
    with pytest.raises(FshardError, match=r"has no file that ends in \.txt"):
        read_documents(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FshardError, match="not a regular file"):
        read_documents(tmp_path / "pipe")


def corpus_of(count, length, folder):
    (folder / "a.jsonl").write_text('{"text": "a"}')
    data = tokenized(source(folder / "a.jsonl"), bytewise())
    return arrange(replace(data, tokens=np.arange(count)), None, length, print, packed=False)


def test_each_epoch_has_every_training_window_once_and_no_held_out_one(tmp_path):
    corpus = corpus_of(4 * 40 + 3, 4, tmp_path)
    assert len(corpus.held_out) == 2
    assert corpus.held_out.take([0, 1]).tokens.flatten().tolist() == list(range(152, 160))
    count = len(corpus.training)
    numbers = [n for step in range(1, 20) for n in batches.numbers_at(count, 4, 0, step)]
    tokens, targets, _ = corpus.training.take(numbers)
    assert targets.tolist() == [list(range(x + 1, x + 5)) for x in tokens[:, 0]]
    first, second = tokens[:, 0].view(2, 38).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 152, 4))
    assert first != second
    assert batches.numbers_at(count, 4, 1, 3) != numbers[8:12]


def test_too_little_data_names_what_the_length_needs(tmp_path):
    assert len(corpus_of(9, 4, tmp_path).training) == 1
    with pytest.raises(FshardError, match="has 8 tokens, and --length 4 needs 9"):
        corpus_of(8, 4, tmp_path)


def test_rewinding_metrics_drops_later_rows_and_a_torn_one(tmp_path):
    path = tmp_path / "metrics.jsonl"
    kept = '{"step": 1}\n{"step": 2}\n'
    for rest in ('{"step": 3}\n{"step": 4}\n', '{"st', ""):
        path.write_text(kept + rest)
        logs.rewind(path, 2)
        assert path.read_text() == kept
