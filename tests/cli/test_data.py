"""Reading text for `fshard train`, and cutting it into batches."""

import codecs
import gzip
import json

import pytest
import torch

from fshard import FshardError
from fshard.cli.train import dataloader, metrics
from fshard.cli.train.dataset import read_documents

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
    "no final newline": lambda text: text[:-1].encode(),
    "blank lines around": lambda text: f"\n \n{text}\n \n".encode(),
}


def read(path, data, *field):
    path.write_bytes(data)
    return read_documents(path, *field)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, tmp_path):
    assert read(tmp_path / "a.txt", SAVED_AS[form](PROSE)) == [PROSE]
    assert read(tmp_path / "a.jsonl", SAVED_AS[form](RECORDS)) == DOCUMENTS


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
        ("a.txt", "one\r\ncafé\r\n".encode("cp1252"), r"Line 2 of .* byte 0xe9.*UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        ("a.gz", gzip.compress(b"text"), "uncompressed"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "Line 3 of .* is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "Line 2 of .* not a JSON object"),
        ("a.jsonl", b'{"body": "a"}\n', 'Line 1 of .* no "text"; it has "body".*--field'),
        ("a.jsonl", b'{"text": null}\n', 'Line 1 of .* null for "text"'),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "Line 1 of .* surrogate"),
        pytest.param("a.jsonl", b"[" * 100_000, "Line 1 of .* cannot be read", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(name, data, message, tmp_path):
    with pytest.raises(FshardError, match=message):
        read(tmp_path / name, data)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(FshardError, match=r"Cannot read .*gone\.txt: No such file"):
        read_documents(tmp_path / "gone.txt")
    with pytest.raises(FshardError, match="not a regular file"):
        read_documents(tmp_path)


def test_each_epoch_has_every_training_window_once_and_no_held_out_one():
    corpus = dataloader.cut(torch.arange(4 * 40 + 3), 4)
    assert corpus.held_out.tolist() == [list(range(152, 157)), list(range(156, 161))]
    rows = torch.cat([dataloader.batch_at(corpus, 4, 0, step) for step in range(1, 20)])
    assert torch.equal(rows, rows[:, :1] + torch.arange(5))
    first, second = rows[:, 0].view(2, 38).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 152, 4))
    assert first != second
    assert torch.equal(dataloader.batch_at(corpus, 4, 0, 3), rows[8:12])
    assert not torch.equal(dataloader.batch_at(corpus, 4, 1, 3), rows[8:12])


def test_too_little_data_names_what_the_length_needs():
    assert len(dataloader.cut(torch.arange(9), 4).training) == 1
    with pytest.raises(FshardError, match="has 8 tokens, and --length 4 needs 9"):
        dataloader.cut(torch.arange(8), 4)


def test_rewinding_metrics_drops_later_rows_and_a_torn_one(tmp_path):
    path = tmp_path / "metrics.jsonl"
    kept = '{"step": 1}\n{"step": 2}\n'
    for rest in ('{"step": 3}\n{"step": 4}\n', '{"st', ""):
        path.write_text(kept + rest)
        metrics.rewind(path, 2)
        assert path.read_text() == kept
