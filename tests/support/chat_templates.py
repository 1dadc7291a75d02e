"""Short chat templates, each with the habits of one family of models, and random conversations."""

import itertools
from typing import NamedTuple

import tokenizers
import transformers

SPECIAL = ["<eos>", "<bos>", "<turn>", "<end>", "<user>", "<bot>", "<result>", "<call>", "<done>"]
_CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} ARGS){% endfor %}"
_CALLS, _TEXT_CALLS = (
    _CALLS.replace("ARGS", x)
    for x in ("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}")
)
_TOOLS = "{{ tools | tojson if tools }}"
_FIND_QUESTION = (
    "{% set last = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
)
_CURRENT = "m.role == 'assistant' and loop.index0 > last.question"


def _each(body, prompt, start=_TOOLS):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def _turns(words, prompt="", start=_TOOLS):
    body = "<turn>{{ m.role }}\n" + words + _CALLS + "<end>{{ '\\n' }}"
    return _each(body, "<turn>assistant\n" + prompt, start)


class Family(NamedTuple):
    """`stops` end an answer and a call. `reasoning` is where the template takes it, if anywhere."""

    template: str
    stops: tuple[str, str] = ("<end>", "<end>")
    reasoning: str | None = "content"
    known: tuple[str, ...] = ()
    system_only_with_question: bool = False


_THOUGHT = "{% if " + _CURRENT + " %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
FAMILIES = {
    "qwen2.5": Family(_turns("{{ m.content }}")),
    "qwen3": Family(
        _turns(_THOUGHT + "{{ m.content }}", "", _TOOLS + _FIND_QUESTION), reasoning="field"
    ),
    "qwen3.5": Family(
        _turns(_THOUGHT + "{{ m.content | trim }}", "<think>\n", _TOOLS + _FIND_QUESTION),
        reasoning="field",
    ),
    "llama3": Family(
        _turns("{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"),
        known=("<end>",),
    ),
    "phi3": Family(
        _turns("{{ m.content }}") + "{{ '<eos>' if not add_generation_prompt }}", known=("<end>",)
    ),
    "gemma4": Family(
        _each(
            "{% if m.role == 'tool' %}{{ m.content }}{% else %}<turn>{{ m.content | trim }}"
            + _CALLS
            + "{{ '<result>' if m.tool_calls else '<end>' }}{% endif %}",
            "<turn>[no thought]",
        ),
        ("<end>", "<result>"),
        reasoning=None,
    ),
    "mistral": Family(
        _each(
            "{% if m.role == 'user' %}"
            "{{ tools | tojson if tools and loop.index0 == last.question }}"
            "[Q]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
            "{{ m.content }}[/Q]{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]"
            "{% elif m.role == 'assistant' %} {{ m.content | trim }}" + _CALLS + "<eos>{% endif %}",
            "",
            "<bos>" + _FIND_QUESTION,
        ),
        ("<eos>", "<eos>"),
        system_only_with_question=True,
    ),
    "glm": Family(
        _each(
            "{{ {'assistant': '<bot>', 'tool': '<result>'}.get(m.role, '<user>') }}"
            "{% if " + _CURRENT + " and m.reasoning_content %}<think>{{ m.reasoning_content }}"
            "{% endif %}{{ '</think>' if m.role == 'assistant' }}{{ m.content }}" + _CALLS,
            "<bot><think>",
            _TOOLS + _FIND_QUESTION,
        ),
        ("<user>", "<result>"),
        reasoning="field",
        known=("<user>", "<result>"),
    ),
    "deepseek-r1": Family(
        _each(
            "{% if m.role == 'assistant' %}<bot>{{ m.content.split('</think>')[-1] }}"
            + _TEXT_CALLS
            + "<eos>{% else %}<user>{{ m.content }}{% endif %}",
            "<bot><think>\n",
        ),
        ("<eos>", "<eos>"),
    ),
    "gpt-oss": Family(
        _each(
            "{% set ends = loop.last and not add_generation_prompt %}<turn>{{ m.role }}"
            "{% if m.reasoning_content and (ends or m.tool_calls) %} thinks:"
            "{{ m.reasoning_content }}<end><turn>assistant{% endif %} says:{{ m.content }}"
            + _CALLS
            + "{{ '<call>' if m.tool_calls else '<done>' if ends else '<end>' }}",
            "<turn>assistant",
        ),
        ("<done>", "<call>"),
        reasoning="field",
        known=("<done>", "<call>"),
    ),
    "numbered turns": Family(_turns("{{ loop.index if m.role == 'user' }}{{ m.content }}")),
    "a prompt that ends in a space": Family(
        _each("{{ m.role }}: {{ m.content }}" + _CALLS + "{{ '\\n' }}", "assistant: "),
        ("<eos>", "<eos>"),
    ),
}
_WORDS = ["the", "rank", "shard", "saves", '"é"', "日本", "\n", "a\\b"]


def tokenizer_with(template, kind="bytes"):
    """Bytes are merged within words. The other kind marks spaces, as SentencePiece does."""
    if kind == "bytes":
        core = tokenizers.ByteLevelBPETokenizer()
    else:
        core = tokenizers.SentencePieceBPETokenizer()
        core.normalizer = tokenizers.normalizers.Sequence([])
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
        core.decoder = tokenizers.decoders.Metaspace("▁", "never")
    alphabet = [*map(chr, range(33, 127)), "\n\n", "assistant\nthe", *(f" {x}" for x in _WORDS)]
    core.train_from_iterator(alphabet, 400, 1, show_progress=False, special_tokens=SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()),
        eos_token="<eos>",
        bos_token="<bos>",
        chat_template=template,
    )


def random_record(draw, family, questions):
    numbers = itertools.count(1000)

    def text():
        """No text is within another."""
        return " ".join([*draw.choices(_WORDS, k=draw.randrange(3)), f"w{next(numbers)}"])

    def answer(**fields):
        message = {"role": "assistant", "content": text()} | fields
        if family.reasoning == "field" and draw.random() < 0.5:
            message["reasoning_content"] = text()
        elif family.reasoning == "content" and draw.random() < 0.3:
            message["content"] = f"<think>\n{text()}\n</think>{text()}"
        return message | draw.choice([{}, {}, {}, {}, {"weight": 0}, {"train": False}])

    messages = [{"role": "system", "content": text()}] if draw.random() < 0.5 else []
    has_tools = draw.random() < 0.5
    for _ in range(questions):
        messages.append({"role": "user", "content": text()})
        while has_tools and draw.random() < 0.4:
            call = {"function": {"name": "find", "arguments": {"what": text()}}}
            messages += [answer(content="", tool_calls=[call]), {"role": "tool", "content": text()}]
        messages.append(answer())
    if family.system_only_with_question and messages[0]["role"] == "system":
        messages[2] |= {"weight": 1, "train": True}  # Else it might be in no trained turn's prompt.
    return {"messages": messages} | ({"tools": [{"name": "find"}]} if has_tools else {})
