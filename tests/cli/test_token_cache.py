"""Tokenizing a piece at a time, and keeping the result."""

import json
import os
import random
import shutil
import signal
import sys
from pydoc_data.topics import topics
from unittest import mock

import pytest
import tokenizers
import transformers
from tokenizers import models, pre_tokenizers, processors, trainers

from fshard import FshardError
from fshard.cli.train import tokenizing
from fshard.cli.train.data import cache as cache_module
from fshard.cli.train.data import tokenizer as tokenizer_module
from fshard.cli.train.data.dataset import Text
from fshard.cli.train.data.tokenizer import bytewise, from_transformers

from support.train_data import CHATML, chat_tokenizer, source, tokenized, write_records
from support.training import ROOT, SHORT, TINY, on_pool, on_rank

PROSE = topics["specialnames"][:20_000] + "日本語の文、そして。" * 99 + "1234567" * 8 + "<e>" * 99
SPECIAL = {"special_tokens": ["<s>", "<e>", "<u>"], "vocab_size": 600, "show_progress": False}
KINDS = {
    "bytes": (models.BPE, pre_tokenizers.ByteLevel(False), trainers.BpeTrainer, "$A"),
    "across words": (
        models.BPE,
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        trainers.BpeTrainer,
        "<s> $A",
    ),
    "unigram": (models.Unigram, pre_tokenizers.Metaspace(), trainers.UnigramTrainer, "<s> $A <e>"),
}


def trained(kind):
    model, splitter, trainer, around = KINDS[kind]
    core = tokenizers.Tokenizer(model())
    core.pre_tokenizer = splitter
    core.train_from_iterator(PROSE.splitlines(keepends=True), trainer(**SPECIAL))
    core.post_processor = processors.TemplateProcessing(
        around, special_tokens=[("<s>", 0), ("<e>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<e>"
    )


def assert_whole_tokens(tokenizer, texts, folder):
    (folder / "a.txt").write_text(f"\n \n{texts[0]} \n\n")
    write_records(folder / "b.jsonl", ({"text": text} for text in texts))
    end = [tokenizer.eos_token_id]
    whole = map(tokenizer.encode, [texts[0] + "\n", *texts])
    expected = [token for ids in whole for token in (ids if ids[-1:] == end else ids + end)]
    assert tokenized(source(folder), from_transformers("", tokenizer)).tokens.tolist() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_document_has_the_tokens_that_it_would_have_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_BATCH", 700)
    monkeypatch.setattr(tokenizer_module, "_CONTEXT", 64)
    texts = [PROSE, "short", PROSE[7:] + "."]
    assert_whole_tokens(tokenizer := trained(kind), texts, tmp_path)
    assert len(list(from_transformers("", tokenizer).documents(map(Text, texts)))) > 40


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", ["acgt", "-", "\n", "123", "the"])
def test_so_has_one_without_a_space(unit, kind, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_BATCH", 200)
    monkeypatch.setattr(tokenizer_module, "_CONTEXT", 64)
    text, tokenizer = f"a{unit * (2001 // len(unit))}z", trained(kind)
    parts = list(from_transformers("", tokenizer).documents([Text(text)]))
    found, whole = [x for ids in parts for x in ids], tokenizer.encode(text)
    assert tokenizer.decode(found, True) == tokenizer.decode(whole, True)
    if kind != "unigram":  # Its choice among equally good tokens may depend on a word's far end.
        assert found[:-1] == whole and len(parts) > 8


def test_text_that_cannot_be_cut_is_refused_past_a_limit(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_BATCH", 5000)
    monkeypatch.setattr(tokenizer_module, "_MOST_UNCUT", 50_000)
    core = tokenizers.Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    words = from_transformers("", transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    assert [x for ids in words.documents([Text("b" * 50_000)]) for x in ids] == [1]
    with pytest.raises(FshardError, match="more than 50,000 characters with no place"):
        list(words.documents([Text("b" * 99_000)]))


def test_a_document_that_has_its_special_tokens_gets_none_twice(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "<s>the<e>"}])
    data = tokenized(source(path), from_transformers("", trained("across words")))
    assert data.tokens.tolist().count(0) == data.tokens.tolist().count(1) == 1 and data.revised


@pytest.mark.long
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"])
def test_so_it_has_with_a_published_tokenizer(name, tmp_path):
    texts = random.Random(0).choices([*topics.values(), PROSE], k=200)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_whole_tokens(tokenizer, ["".join(texts).strip(), *texts], tmp_path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_module, "SMALL", 1)
    return tmp_path / "cache" / "fshard"


def test_tokens_are_reused_until_anything_that_decides_them_changes(cache, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "one", "other": "two"}])
    first = tokenized(source(path), bytewise())
    with mock.patch.object(cache_module, "examples", side_effect=AssertionError):
        second = tokenized(source(path), bytewise())
    assert (first.reused, second.reused) == (False, True) and second.cache.parent == cache
    assert bytes(second.tokens) == b"one" and second.checksum == first.checksum

    assert bytes(tokenized(source(path, field="other"), bytewise()).tokens) == b"two"
    grown = chat_tokenizer()
    grown.add_tokens(["one"])
    kinds = [chat_tokenizer(), chat_tokenizer(), chat_tokenizer(CHATML + "."), grown]
    reused = [tokenized(source(path), from_transformers("", x)).reused for x in kinds]
    assert reused == [False, True, False, False]
    before = path.stat()
    path.write_text(path.read_text().replace("one", "six"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes(tokenized(source(path), bytewise()).tokens) == b"six"


def test_one_writer_works_while_another_waits_and_takes_over_if_it_stops(cache, tmp_path):
    data = source(write_records(tmp_path / "a.jsonl", [{"text": "one"}] * 4))
    first, second = (cache_module.tokenize(data, bytewise()) for _ in range(2))
    assert next(first) > 0 and next(second) is None
    first.close()
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
    assert len(list(filter(None, second))) == 4
    assert bytes(tokenized(data, bytewise()).tokens) == b"one\none\none\none"


def test_an_entry_with_any_byte_damaged_is_made_again(cache, tmp_path):
    def contents():
        x = tokenized(data, tokenizer)
        return (
            x.reused,
            x.checksum,
            x.largest,
            *(y.tolist() for y in (x.tokens, x.trained, x.spans)),
        )

    data = source(write_records(tmp_path / "a.jsonl", [{"prompt": "the", "completion": "step"}]))
    tokenizer, draw = from_transformers("", chat_tokenizer()), random.Random(0)
    expected, files = contents(), list(cache.glob("*/*"))
    assert len(files) == 4 and not expected[0]
    for path in files:
        for _ in range(10):
            flipped = bytearray(path.read_bytes())
            flipped[draw.randrange(len(flipped))] ^= 1
            path.write_bytes(flipped)
            assert contents() == expected
        for damage in (lambda x: os.truncate(x, 1), os.unlink):
            damage(path)
            assert contents() == expected
    assert contents()[0]


def test_an_unwritable_cache_is_done_without(cache, tmp_path):
    data = source(write_records(tmp_path / "a.jsonl", [{"text": "one"}]))
    cache.parent.mkdir()
    cache.touch()
    assert bytes(tokenized(data, bytewise()).tokens) == b"one"


def test_entries_are_private_and_go_with_their_data_unless_a_run_has_them(cache, tmp_path):
    def entry(name):
        return tokenized(source(write_records(tmp_path / name, [{"text": name}])), bytewise())

    def left():
        tokenized(source(), bytewise())
        return {path for path in cache.iterdir() if path.is_dir()}

    deleted, changed, unused, kept = (entry(name).cache for name in "abcd")
    in_use = entry("e")
    assert not any(x.stat().st_mode & 0o077 for x in (cache, kept, *kept.iterdir()))
    (others := cache / "notes").mkdir()
    for name in "ae":
        (tmp_path / name).unlink()
    (tmp_path / "b").write_text("new")
    for path in (unused, others):
        os.utime(path, (0, 0))
    assert left() == {kept, in_use.cache, others}
    assert not deleted.exists() and not changed.exists()
    del in_use
    assert left() == {kept, others}


def caching(mesh, folder, stop, *words):
    """Runs with a cache and no `hf` extra, and notes each rank that reads the data."""

    def examples(source, real=cache_module.examples):
        (folder / f"read-by-{mesh.rank}").touch()
        if stop:
            signal.raise_signal(signal.SIGTERM)
        return real(source)

    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder)),
        mock.patch.multiple(cache_module, SMALL=1, examples=examples),
        mock.patch.object(tokenizing, "_TURN", 0 if stop else 0.25),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("transformers", "pyarrow", "pandas", "tensorboard"):
            patch.setitem(sys.modules, name, None)
        return on_rank(mesh, *words)


@pytest.mark.slow
def test_one_rank_tokenizes_and_a_second_run_does_not(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "a row of text\n" * 99)
    flags = [*TINY, "--data", tmp_path / "a.csv", "--steps", 1]
    stopped = on_pool(2, tmp_path / "metrics", tmp_path, True, *flags, body=caching)
    assert stopped.status == 143 and "while tokenizing" in stopped.output
    losses = []
    for readers, said in [(1, "cached in"), (0, "read from")]:
        for path in tmp_path.glob("read-by-*"):
            path.unlink()
        result = on_pool(2, tmp_path / f"{readers}.jsonl", tmp_path, False, *flags, body=caching)
        assert len(list(tmp_path.glob("read-by-*"))) == readers and said in result.output
        losses += result.losses
    assert losses[0] == losses[1]


def test_a_run_that_read_a_csv_file_as_text_resumes_once_the_file_is_renamed(tmp_path):
    released = ROOT / "tests" / "fixtures" / "released"
    out = shutil.copytree(released / "run", tmp_path / "run")
    assert "version" not in json.loads((out / "run.json").read_text())
    data = shutil.copy(released / "data.txt", tmp_path / "data.csv")
    (table := tmp_path / "table.csv").write_text("text\n" + data.read_text())
    words = [*SHORT, "--width", 4, "--layers", 1, "--heads", 2, "--steps", 4]
    words += ["--out", out, "--resume", "--data"]
    for path, cause in ((data, "The header of"), (table, "the data's checksum was")):
        refusal = on_pool(2, tmp_path / "metrics", *words, path).status
        assert cause in refusal and "rename it to .txt" in refusal
    result = on_pool(2, tmp_path / "metrics", *words, data.rename(tmp_path / "data.txt"))
    assert result.losses == pytest.approx([5.516180992126465, 5.488059043884277], rel=1e-6)
