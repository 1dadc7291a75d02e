"""Which tokens of a conversation are trained on, and how conversations are packed."""

import json

import numpy as np
import pytest

from fshard import FshardError
from fshard.cli.train.data import batches
from fshard.cli.train.data.tokenizer import from_transformers

from support.train_data import CHATML, chat_tokenizer, source, tokenized, write_records


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


def trained_text(folder, record, template=CHATML):
    """The conversation as text, with a dot for each run of tokens that is not trained on."""
    tokenizer = chat_tokenizer(template)
    path = write_records(folder / "a.jsonl", [record])
    data = tokenized(source(path), from_transformers("tiny", tokenizer))
    edges = np.flatnonzero(data.trained[1:] != data.trained[:-1]) + 1
    runs = np.split(data.tokens, edges)
    return "".join(tokenizer.decode(x.tolist()) if i % 2 else "·" for i, x in enumerate(runs))


TEMPLATES = {
    "no markers": (CHATML, "·yes<|im_end|>\n·café 日本<|im_end|>\n"),
    "markers": (
        "{% for m in messages %}<|im_start|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>{% endfor %}",
        "·yes·café 日本·",
    ),
    "reasoning in the last turn only": (
        CHATML.replace(
            "+ m.content",
            "+ ('<think></think>' if loop.last and m.role != 'user' else '') + m.content",
        ),
        "·yes<|im_end|>\n·<think></think>café 日本<|im_end|>\n",
    ),
    "a prompt that opens the reasoning": (
        CHATML.replace("assistant\\n", "assistant\\n<think>"),
        "·yes<|im_end|>\n·café 日本<|im_end|>\n",
    ),
    "an end after the last turn only": (
        CHATML.removesuffix("{% endif %}") + "{% else %}<|im_end|>{% endif %}",
        "·yes<|im_end|>\n·café 日本<|im_end|>\n<|im_end|>",
    ),
    "no prompt": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}",
        "· yes<|im_end|>· café 日本<|im_end|>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_trained_on(name, tmp_path):
    template, expected = TEMPLATES[name]
    record = {"messages": turns("say yes", "yes", "yes", "café 日本")}
    assert trained_text(tmp_path, record, template) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": "b"},
        {"prompt": turns("a", "c", "a"), "completion": turns("", "b")[1:]},
        {"prompt": "unused", "messages": turns("a", [{"type": "text", "text": "b"}])},
        {"messages": json.dumps(turns("a", "b")), "text": None},
        {"messages": [*turns("a"), turns("", "c")[1] | {"weight": 0}, *turns("a", "b")]},
        {"messages": turns("a", "", "a", "b")},
        {"messages": turns("a", "b")[1:]},
    ],
)
def test_each_form_of_record_trains_on_its_answer(record, tmp_path):
    assert trained_text(tmp_path, record) == "·b<|im_end|>\n"


def test_a_tool_call_is_trained_on_and_its_result_is_not(tmp_path):
    template = "{{ tools[0].name }}" + CHATML.replace(
        "+ m.content", "+ m.content + m.get('tool_calls', []) | join"
    )
    call = {"role": "assistant", "content": None, "tool_calls": ["add(1, 2)"]}
    messages = [*turns("a"), call, {"role": "tool", "content": "3"}, *turns("", "three")[1:]]
    record = {"messages": messages, "tools": [{"name": "add"}]}
    assert trained_text(tmp_path, record, template) == "·add(1, 2)<|im_end|>\n·three<|im_end|>\n"
    with pytest.raises(FshardError, match=r'Line 1 .* "tool_calls", which .* would leave out'):
        trained_text(tmp_path, record)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "gpt", "content": "a"}]},
            'message 1 .* role "gpt". Use one of "sys',
        ),
        ({"messages": [*turns("a"), {"role": "user"}]}, 'message 2 .* no "content"; it has "role"'),
        ({"messages": [{"from": "human", "value": "a"}]}, 'no "role"; it has "from", "value"'),
        ({"messages": turns([{"type": "image"}])}, 'for "content". Make it a string'),
        ({"messages": ["a"]}, 'message 1 of "messages" is "a". Write it as'),
        ({"messages": "a"}, 'has "a" for "messages". Make it a list'),
        ({"messages": turns("\ud83d")}, "surrogate"),
        ({"prompt": "a", "response": "b"}, 'no "completion"; it has "prompt", "response"'),
        ({"prompt": "a", "completion": None}, 'null for "completion". Make it a string, or a list'),
        ({"conversations": []}, 'no "text"; it has "conversations".* "messages"'),
    ],
)
def test_a_bad_record_is_refused_with_its_place_and_a_remedy(record, message, tmp_path):
    with pytest.raises(FshardError, match=rf"^Line 1 of \S+a.jsonl.*{message}"):
        trained_text(tmp_path, record)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refused by .* Roles must alternate"),
        ("{{ messages[0].content }}", "message 2 cannot be found"),
    ],
)
def test_a_template_that_cannot_show_the_answer_is_named(template, message, tmp_path):
    with pytest.raises(FshardError, match=rf"^Line 1 of .*{message}"):
        trained_text(tmp_path, {"messages": turns("a", "b")}, template)


@pytest.mark.parametrize("seed", range(5))
def test_packed_rows_are_nearly_full_and_never_overflow(seed):
    sizes = np.random.default_rng(seed).geometric(0.02, 2000).clip(max=128)
    filled = np.bincount(batches.best_fit(sizes, 128), sizes)
    assert filled.min() > 0 and filled.max() <= 128 and filled.mean() > 0.98 * 128
