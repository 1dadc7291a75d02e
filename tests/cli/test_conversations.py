"""Which tokens of a conversation are trained on, and how conversations are packed."""

import csv
import json
import random
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest

from fshard import FshardError
from fshard.cli.train.data import batches, conversation, sequences
from fshard.cli.train.data.dataset import examples
from fshard.cli.train.data.tokenizer import from_transformers

from support.chat_templates import FAMILIES, random_record, tokenizer_with
from support.train_data import CHATML, chat_tokenizer, source, tokenized, write_records

QWEN = FAMILIES["qwen2.5"].template


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


def answer(content, **fields):
    return {"role": "assistant", "content": content} | fields


def calling(arguments, content=None):
    return answer(content, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def tokens_of(folder, records, tokenizer, known=(), **options):
    path = write_records(folder / "a.jsonl", records)
    stops = tokenizer.convert_tokens_to_ids(list(known))
    return tokenized(source(path, **options), from_transformers("tiny", tokenizer, stops))


def trained_turns(data):
    """For each run of trained tokens, all tokens before it in its sequence, and the run."""
    bounds = data.spans[:, 0].cumsum()[:-1]
    for tokens, flags in zip(
        *(np.split(x, bounds) for x in (data.tokens, data.trained)), strict=True
    ):
        for start, end in np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(
            -1, 2
        ):
            yield tokens[:start].tolist(), tokens[start:end].tolist()


def trained_text(folder, record, template=QWEN, known=()):
    tokenizer = tokenizer_with(template)
    data = tokens_of(folder, [record], tokenizer, known)
    return [tokenizer.decode(own) for _, own in trained_turns(data)]


def check_the_rule(name, kind, sizes, folder):
    family, draw = FAMILIES[name], random.Random(name + kind)
    tokenizer = tokenizer_with(family.template, kind)
    records = [random_record(draw, family, size) for size in sizes]
    data = tokens_of(folder, records, tokenizer, family.known)
    wanted = [
        (record, i, x)
        for record in records
        for i, x in enumerate(record["messages"])
        if x["role"] == "assistant" and x.get("weight", 1) and x.get("train", True)
    ]
    if name == "deepseek-r1":  # This oracle's template is given the arguments as an object.
        tokenizer.chat_template = family.template.replace(".arguments", ".arguments | tojson")
    stops = set()
    for (record, i, message), (before, own) in zip(wanted, trained_turns(data), strict=True):
        earlier, tools = record["messages"][:i], record.get("tools")
        prompt = tokenizer.apply_chat_template(earlier, tools, add_generation_prompt=True)
        assert before == prompt["input_ids"]
        calls, said = message.get("tool_calls", []), tokenizer.decode(own)
        words = [message["content"].removeprefix("<think>"), message.get("reasoning_content", "")]
        words += [json.dumps(x["function"]["arguments"], ensure_ascii=False) for x in calls]
        assert all(word.strip() in said for word in words)
        assert earlier[-1]["content"].strip() not in said
        stop = family.stops[1 if calls else 0]
        assert said.endswith(stop) and said.count(stop) == 1
        stops.add(own[-1])
    assert set(data.stops) == stops


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_follows_its_prompt_has_its_words_and_stops(name, tmp_path):
    check_the_rule(name, "bytes", [1, 2, 3, 4, 5, 26], tmp_path)
    check_the_rule(name, "spaces", [1, 2, 3, 4], tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("name", FAMILIES)
def test_so_it_does_in_many_conversations(name, kind, tmp_path):
    check_the_rule(name, kind, [*[1, 2, 3, 5] * 25, 20, 30, 50], tmp_path)


@pytest.mark.parametrize(
    ("name", "message", "expected", "count"),
    [
        ("qwen2.5", answer("the"), "the<end>", 1),
        ("qwen3", answer("b", reasoning_content="r"), "<think>\nr\n</think>\n\nb<end>", 2),
        ("qwen3.5", answer("b"), "\n</think>\n\nb<end>", 2),
        ("qwen3.5", answer("<think>\nr</think>b"), "r</think>b<end>", 1),
        ("phi3", answer("b"), "b<end>", 1),
        ("gemma4", answer("[no way]"), "[no way]<end>", 2),
        ("mistral", answer("b"), " b<eos>", 2),
        ("glm", answer("b"), "</think>b<user>", 2),
        ("deepseek-r1", answer("<think>42</think>42"), "42</think>42<eos>", 2),
        ("gpt-oss", answer("b"), " says:b<done>", 2),
        ("a prompt that ends in a space", answer("the"), "the\n<eos>", 2),
    ],
)
def test_a_turn_is_what_the_model_would_generate(name, message, expected, count, tmp_path):
    family = FAMILIES[name]
    tokenizer = tokenizer_with(family.template)
    record = {"system": "s", "messages": [*turns("a"), message] * 2}
    data = tokens_of(tmp_path, [record], tokenizer, family.known)
    assert [tokenizer.decode(own) for _, own in trained_turns(data)] == [expected] * 2
    assert len(data.spans) == count


def test_the_text_that_is_rendered_grows_as_the_turns_do(tmp_path):
    def rendered(count):
        real = tokenizer.apply_chat_template
        with mock.patch.object(tokenizer, "apply_chat_template", side_effect=real) as spy:
            data = tokens_of(tmp_path, [{"messages": turns("a", "b") * count}], tokenizer)
        assert len(data.spans) == 1 and len(list(trained_turns(data))) == count
        return sum(len(call.args[0]) for call in spy.call_args_list)

    tokenizer = chat_tokenizer()
    assert rendered(300) < 11 * rendered(30)


@pytest.mark.parametrize("name", ["qwen3", "numbered turns", "a prompt that ends in a space"])
def test_a_conversation_that_is_written_anew_too_often_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_CHARACTERS", 5000)
    with pytest.raises(FshardError, match=r"^Line 1 .* more than 5,000 characters"):
        trained_text(tmp_path, {"messages": turns("a", "the") * 40}, FAMILIES[name].template)


@pytest.mark.parametrize("limit", ["MOST_MESSAGES", "MOST_WRITTEN"])
def test_so_is_one_that_is_too_long(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(conversation, limit, 50)
    with pytest.raises(FshardError, match=r"^Line 1 .* 50 .*limits for one conversation"):
        trained_text(tmp_path, {"messages": turns("a", "b") * 26})


SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
EXCLUDED = [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss": "False"}, {"masked": True}]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": "b<|im_end|>\n"},
        {"prompt": turns("a", "c", "a"), "completion": [answer("b")]},
        {"prompt": "unused", "messages": turns("a", [{"type": "text", "text": "b"}])},
        {"messages": turns("a", [{"type": "text", "value": "b"}], "thanks")},
        {"messages": json.dumps(turns("a", "b")), "text": None},
        *({"messages": [*turns("a"), answer("c", **x), *turns("a", "b")]} for x in EXCLUDED),
        {"messages": turns("a", "", "a", "b")},
        {"messages": [answer("b", tool_calls=[])], "tools": []},
        {"conversations": SHAREGPT, "prompt": "unused"},
        {"instruction": "a", "input": None, "output": "b"},
    ],
)
def test_each_form_of_record_trains_on_its_answer(record, tmp_path):
    tokenizer = chat_tokenizer()
    ((_, own),) = trained_turns(tokens_of(tmp_path, [record], tokenizer))
    assert tokenizer.decode(own) == "b<|im_end|>"


CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL = {"type": "function", "function": {"name": "f"}}
SYSTEM = {"role": "system", "content": "s"}
MEANINGS = {
    "alpaca": (
        {"instruction": "a", "input": "i", "output": "b", "system": "s", "history": [["q", "r"]]},
        [SYSTEM, *turns("q", "r", "a\n\ni", "b")],
        {},
    ),
    "sharegpt": (
        {
            "conversations": [
                SHAREGPT[0],
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "2"},
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
        [*turns("a"), answer("", tool_calls=[CALL]), {"role": "tool", "content": "2"}],
        {"tools": [TOOL]},
    ),
    "openai": (
        {"messages": [calling('{"x": 1}')], "system": "s", "tools": [TOOL]},
        [SYSTEM, calling({"x": 1}, "")],
        {"tools": [TOOL]},
    ),
    "lists in cells": (
        {"prompt": turns("a"), "completion": [answer("b")], "enable_thinking": False},
        turns("a", "b"),
        {"enable_thinking": False},
    ),
    "json as an answer": (
        {"prompt": "a", "completion": '[{"role": "cook"}]', "chat_template_kwargs": {"mood": 1}},
        turns("a", '[{"role": "cook"}]'),
        {"mood": 1},
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", MEANINGS)
def test_a_record_means_the_same_in_every_format(name, suffix, tmp_path):
    (record, messages, options), path = MEANINGS[name], tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        write_records(path, [record])
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        with path.open("w", newline="") as file:
            cells = [x if isinstance(x, str) else json.dumps(x) for x in record.values()]
            csv.writer(file).writerows([record, cells])
    ((chat, _),) = examples(source(path))
    assert (chat.messages, chat.options) == (messages, options)


def test_only_parquets_nulls_are_left_out_of_a_call(tmp_path):
    records = [{"messages": [calling(x, "")]} for x in ({"x": 1}, {"y": 2, "z": None})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    write_records(tmp_path / "b.jsonl", records[1:])
    found = [chat.messages[0] for chat, _ in examples(source(tmp_path))]
    assert found == [calling(x, "") for x in ({"x": 1}, {"y": 2}, {"y": 2, "z": None})]


@pytest.mark.parametrize("written", ["arguments | tojson", "arguments", "arguments + ''"])
@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x":"\\u00e9"}'])
def test_arguments_are_encoded_once(written, arguments, tmp_path):
    template = QWEN.replace("arguments | tojson", written)
    record = {"messages": [*turns("a"), calling(arguments)]}
    assert trained_text(tmp_path, record, template) == ['(f {"x": "é"})<end>']


def test_a_call_that_the_template_does_not_end_gets_the_end_of_text(tmp_path):
    template = (
        "{% for m in messages %}{{ 'call' if m.tool_calls else m.content + eos_token }}{% endfor %}"
        "{{ '[no thought]' if add_generation_prompt }}"
    )
    record = {"messages": [*turns("a"), calling({}), {"role": "tool", "content": "9"}, answer("b")]}
    assert trained_text(tmp_path, record, template) == ["call<eos>", "b<eos>"]


def test_a_records_options_reach_the_template(tmp_path):
    record = {"prompt": "a", "completion": "b", "chat_template_kwargs": {"mood": "the"}}
    tokenizer = tokenizer_with("{{ mood }}" + QWEN)
    ((before, _),) = trained_turns(tokens_of(tmp_path, [record], tokenizer))
    assert tokenizer.decode(before).startswith("the<turn>user")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "cook", "content": "a"}]}, 'message 1 .* "cook". Use one of "sys'),
        ({"messages": [*turns("a"), {"role": "user"}]}, 'message 2 .* no "content"; it has "role"'),
        ({"messages": [{"by": "human", "text": "a"}]}, 'no "role"; it has "by", "text"'),
        ({"messages": turns([{"type": "image"}])}, 'for "content". Make it a string'),
        ({"messages": ["a"]}, 'message 1 of "messages" is "a". Write it as'),
        ({"messages": "a"}, 'has "a" for "messages". Make it a list'),
        ({"messages": turns("a"), "system": "\ud83d"}, "surrogate"),
        ({"prompt": "a", "response": "b"}, 'no "completion"; it has "prompt", "response"'),
        ({"prompt": "a", "completion": None}, 'null for "completion". Make it a string, or a list'),
        ({"instruction": "a", "response": "b"}, 'no "output"; it has "instruction", "response"'),
        ({"instruction": "a", "output": 4}, '4 for "output". Make it a string'),
        ({"instruction": "a", "output": "b", "history": ["a"]}, "a list of pairs"),
        ({"dialog": []}, 'no "text"; it has "dialog".* "messages"'),
        ({"messages": [answer("b", weight=0.5)]}, '0.5 for "weight"'),
        ({"messages": [turns("a")[0] | {"train": True}]}, "message 1 is not the assistant's"),
        ({"messages": [SYSTEM], "system": "other"}, '"system" differs'),
        ({"messages": [calling('{"x": ')]}, "Make them valid JSON"),
        ({"messages": turns("a", "b<end>c")}, "message 2 has <end>, which would end it"),
        ({"messages": turns("<bos>a", "b")}, "message 1 begins with <bos>"),
        ({"messages": [], "chat_template_kwargs": {"chat_template": ""}}, "no template takes"),
    ],
)
def test_a_bad_record_is_refused_with_its_place_and_a_remedy(record, message, tmp_path):
    with pytest.raises(FshardError, match=rf"^Line 1 of \S+a.jsonl.*{message}"):
        trained_text(tmp_path, record)


def without(role):
    return CHATML.replace("in messages", f"in messages if m.role != '{role}'")


RESULT, THINKS = {"role": "tool", "content": "b"}, answer("b", reasoning_content="r")


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "refused by .* Roles must alternate"),
        (without("assistant"), {}, 'leave out "b" in message 2'),
        (without("system"), {"system": "a"}, "leave out words of message 1, the system's"),
        (without("tool"), {"messages": [*turns("a"), RESULT, answer("b")]}, "2, the tool's"),
        (CHATML.replace("content", "content[-4:]"), {"prompt": "a long one"}, "1, the user's"),
        (CHATML, {"tools": [TOOL]}, 'leave out its "tools"'),
        (CHATML, {"documents": [{"text": "a"}]}, 'leave out its "documents"'),
        (CHATML, {"completion": [calling({})]}, "leave out tool call 1 of message 2"),
        (
            QWEN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            {"completion": [answer("", tool_calls=[CALL, CALL])]},
            "leave out tool call 2 of message 2",
        ),
        (CHATML, {"prompt": [*turns("a"), calling({}), RESULT]}, "tool call 1 of message 2"),
        (CHATML, {"completion": [THINKS]}, 'leave out "r" in message 2'),
        (FAMILIES["gemma4"].template, {"completion": [THINKS]}, "no room .*enable_thinking"),
    ],
)
def test_words_that_would_reach_no_token_are_refused(template, record, message, tmp_path):
    with pytest.raises(FshardError, match=rf"^Line 1 of .*{message}"):
        trained_text(tmp_path, {"prompt": "a", "completion": "b"} | record, template)


def test_a_system_prompt_must_be_in_some_trained_turns_prompt(tmp_path):
    """Mistral's template leaves it out after a tool's result."""
    call, result = calling({"x": 1}, ""), {"role": "tool", "content": "r"}
    first = [{"role": "system", "content": "s"}, *turns("a"), call | {"weight": 0}, result]
    messages, template = [*first, answer("b"), *turns("c"), call, result], FAMILIES["mistral"][0]
    assert len(trained_text(tmp_path, {"messages": [*messages, answer("d")]}, template)) == 3
    with pytest.raises(FshardError, match="words of message 1, the system's"):
        trained_text(tmp_path, {"messages": [*first, answer("b")]}, template)


def test_the_sequences_of_a_conversation_are_held_out_and_counted_together(tmp_path):
    tokenizer, said = tokenizer_with(FAMILIES["gpt-oss"].template), []
    records = [{"messages": turns(x, "the") * 3} for x in ("rank", "shard")]
    data = tokens_of(tmp_path, [{"messages": turns("a")}, *records], tokenizer)
    length = batches.length_for_all([data], 1, None)
    assert length == data.spans[:, 0].max()
    corpus = batches.arrange(data, None, length, lambda _, x: said.append(x), packed=False)
    assert corpus.description == "1 conversations as 3 sequences in 3 rows, and 1 held out"
    for rows, word in ((corpus.training, "rank"), (corpus.held_out, "shard")):
        assert all(word in tokenizer.decode(row) for row in rows.take(range(3)).tokens)
    shorter = batches.arrange(data, None, length // 2, lambda _, x: said.append(x), packed=False)
    assert len(shorter.training) == 1 and "1 of 3 conversations have no" in said[0]
    assert "2 of 3 conversations are longer" in said[-1] and "2 are cut, and 0 are" in said[-1]


@pytest.mark.parametrize("seed", range(5))
def test_packed_rows_are_nearly_full_and_never_overflow(seed):
    sizes = np.random.default_rng(seed).geometric(0.02, 2000).clip(max=128)
    filled = np.bincount(batches.best_fit(sizes, 128), sizes)
    assert filled.min() > 0 and filled.max() <= 128 and filled.mean() > 0.98 * 128
