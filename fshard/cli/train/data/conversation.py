"""A record in any of the common layouts, as a checked conversation in transformers' form."""

import json
import re
from typing import Any, NamedTuple

from fshard import FshardError
from fshard.cli.train.data.formats import Record, characters, decoded, quoted

_SYSTEM = ("system", "system_prompt")
_OPTIONS = ("tools", "documents", "enable_thinking", "reasoning_effort")
SETTINGS = (*_SYSTEM, *_OPTIONS, "functions", "chat_template_kwargs")
"""The keys that a record of any layout may have."""
_ALPACA = ("instruction", "input", "output", "history")
LAYOUTS = ("messages", "prompt", "completion", "conversations", *_ALPACA)
REASONING = ("reasoning_content", "thinking", "reasoning")
MOST_MESSAGES, MOST_WRITTEN = 100_000, 2**24
"""The limits of a conversation. The second is in characters: some four million tokens."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "model", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_TRAINED_IF = dict.fromkeys(("weight", "loss_weight", "loss", "train", "training"), True)
_TRAINED_IF |= {"masked": False}
_EXAMPLE = '{"role": "user", "content": "..."}'

Message = dict[str, Any]


class Conversation(NamedTuple):
    """`trained` numbers the messages that the loss is on, and `options` go to the template.

    `written` stands for the record in the data's checksum, which runs keep. So it must stay the
    same when a release comes to understand more of a record.
    """

    where: str
    messages: list[Message]
    options: dict[str, Any]
    trained: list[int]
    written: Any
    strict: bool

    def object(self, problem: str) -> None:
        """Refuses what could be trained on, though not as the record means it."""
        if self.strict:
            raise FshardError(f"{self.where}: {problem}")


def read(record: Record, field: str, *, strict: bool) -> Conversation | None:
    """The conversation in `field`, or by default in any layout, unless the record has text."""
    fields, value = record.fields, record.fields.get(field)
    is_list = field == "messages" and re.match(r"\s*\[\s*\{", str(value))
    if isinstance(value, list) or is_list or (strict and _lists_messages(record, field)):
        return _conversation(record, [], _listed(record, field), strict)
    if field != "text" or isinstance(value, str):
        return None
    pair = fields.keys() & {"prompt", "completion"}
    if "messages" in fields:
        return _conversation(record, [], _listed(record, "messages"), strict)
    if "conversations" in fields and len(pair) < 2:
        return _conversation(record, [], _listed(record, "conversations"), strict)
    if "instruction" in fields and len(pair) < 2:
        return _conversation(record, [], _alpaca(record), strict)
    return _completion(record, strict) if pair else None


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]


# The layouts.


def _lists_messages(record: Record, key: str) -> bool:
    """Whether a table's cell is meant as a list of messages, even if it is no valid JSON."""
    cell = record.fields.get(key)
    if not (record.tabular and isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell)):
        return False
    role = rf"""(role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']"""
    return bool(re.search(role, cell) and re.search(r"""(content|value|tool_calls)["']""", cell))


def _listed(record: Record, key: str, otherwise: str = "") -> list[Message]:
    where, value = record.where, decoded(record.where, record.fields[key])
    if not isinstance(value, list):
        raise FshardError(
            f'{where} has {shown(value)} for "{key}". Make it {otherwise}a list of messages such '
            f"as {_EXAMPLE}."
        )
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict):
            raise FshardError(
                f'{where}: message {number} of "{key}" is {shown(message)}. Write it as {_EXAMPLE}.'
            )
    return value


def _needed(record: Record, *keys: str) -> list[Any]:
    if missing := [key for key in keys if key not in record.fields]:
        raise FshardError(
            f'{record.where} has no "{missing[0]}"; it has {quoted(record.fields)}. Give it both '
            f'"{keys[0]}" and "{keys[1]}", or name the key that holds plain text with --field.'
        )
    return [record.fields[key] for key in keys]


def _completion(record: Record, strict: bool) -> Conversation:
    """Each of the two fields is one message's text, or a list of messages."""

    def part(key: str, role: str, value: Any) -> list[Message]:
        if isinstance(value, str) and not (strict and _lists_messages(record, key)):
            return [{"role": role, "content": value}]
        return _listed(record, key, "a string, or ")

    keys = "prompt", "completion"
    prompt, rest = map(part, keys, ("user", "assistant"), _needed(record, *keys))
    return _conversation(record, prompt, rest, strict)


def _alpaca(record: Record) -> list[Message]:
    instruction, output = _needed(record, "instruction", "output")
    given = record.fields.get("input")
    texts = {"instruction": instruction, "input": "" if given is None else given, "output": output}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise FshardError(f'{record.where} has {shown(text)} for "{key}". Make it a string.')
    history = decoded(record.where, record.fields.get("history")) or []
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        raise FshardError(
            f'{record.where} has {shown(history)} for "history". Make it a list of pairs such as '
            '["question", "answer"].'
        )
    question = "\n\n".join(filter(str.strip, (instruction, texts["input"])))
    return [
        {"role": role, "content": text}
        for pair in (*history, (question, output))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


# What a record and its messages mean.


def _conversation(
    record: Record, prompt: list[Message], rest: list[Message], strict: bool
) -> Conversation:
    where, given = record.where, prompt + rest
    if len(given) > MOST_MESSAGES or characters(where, given) > MOST_WRITTEN:
        raise FshardError(
            f"{where} has more than {MOST_MESSAGES:,} messages or {MOST_WRITTEN:,} characters, the "
            "limits for one conversation. Split it up."
        )
    chat = Conversation(where, [], {}, [], _as_written(record, prompt, rest), strict)
    settings = {key: record.fields.get(key) for key in (SETTINGS if strict else ["tools"])}
    if record.tabular:
        given, settings = _without_nulls([given, settings])
    settings = {key: value for key, value in settings.items() if value not in (None, "")}
    messages = [_message(chat, number, x) for number, x in enumerate(given, 1)]
    wanted = [_is_wanted(chat, number, x) for number, x in enumerate(messages, 1)]
    wanted[: len(prompt)] = [False] * len(prompt)
    for key in (key for key in _SYSTEM if key in settings):
        system = {"role": "system", "content": settings[key]}
        if not isinstance(system["content"], str):
            chat.object(f'it has {shown(system["content"])} for "{key}". Make it a string.')
        elif not messages or messages[0]["role"] not in ("system", "developer"):
            messages, wanted = [system, *messages], [False, *wanted]
        elif messages[0]["content"].strip() != system["content"].strip():
            chat.object(f'its "{key}" differs from its first message. Keep one of the two.')
    trained = [i for i, is_wanted in enumerate(wanted) if is_wanted]
    options = _options(chat, settings, is_bare=any("from" in x for x in given))
    return chat._replace(messages=messages, options=options, trained=trained)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all in its column, and writes a map as pairs."""
    if isinstance(value, list) and not (value and isinstance(value[0], tuple)):
        return [_without_nulls(x) for x in value]
    if isinstance(value, dict | list):
        return {key: _without_nulls(x) for key, x in dict(value).items() if x is not None}
    return value


def _options(chat: Conversation, settings: dict[str, Any], *, is_bare: bool) -> dict[str, Any]:
    """With `is_bare`, as in ShareGPT, a tool may be just its function."""
    values = {key: decoded(chat.where, x) for key, x in settings.items() if key not in _SYSTEM}
    options = values.get("chat_template_kwargs", {})
    if not isinstance(options, dict):
        chat.object(f'it has {shown(options)} for "chat_template_kwargs". Make it an object.')
        options = {}
    options = {key: values[key] for key in _OPTIONS if key in values} | options
    if "enable_thinking" in options:
        options["enable_thinking"] = _truth(chat, "enable_thinking", options["enable_thinking"])
    tools = options.get("tools") or values.get("functions")
    if isinstance(tools, list) and (is_bare or "functions" in values):
        tools = [_wrapped(tool) for tool in tools]
    lists = {"tools": tools or None, "documents": options.get("documents") or None}
    return {key: value for key, value in (options | lists).items() if value is not None}


def _wrapped(function: Any) -> Any:
    is_bare = isinstance(function, dict) and "function" not in function
    return {"type": "function", "function": function} if is_bare else function


def _message(chat: Conversation, number: int, given: Message) -> Message:
    where = f"{chat.where}: message {number}"
    message = {key: x for key, x in given.items() if x is not None}
    for ours, theirs in (("role", "from"), ("content", "value")):
        if ours not in message and theirs in message:
            message[ours] = message.pop(theirs)
    role = str(message.get("role")).strip().lower()
    if role == "function_call" and "content" in message:
        message["function_call"] = message.pop("content")
    if message.keys() & {"tool_calls", "function_call", *REASONING} and role != "user":
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise FshardError(
                f'{where} has no "{key}"; it has {quoted(message) or "no keys"}. '
                f"Write it as {_EXAMPLE}."
            )
    if role not in _ROLES:
        raise FshardError(
            f"{where} has the unknown role {shown(message['role'])}. Use one of "
            f"{quoted(dict.fromkeys(_ROLES.values()))}."
        )
    parts = _parts(chat, where, message["content"])
    message |= {"role": _ROLES[role], "content": "".join(parts["text"])}
    if parts["reasoning"]:
        message["reasoning_content"] = "".join(parts["reasoning"])
    calls = _as_list(chat, message.pop("tool_calls", []))
    for bare in (message.pop("function_call", []), *parts["tool_call"]):
        calls = calls + [_wrapped(call) for call in _as_list(chat, bare)]
    return message | {"tool_calls": [_call(chat, number, x) for x in calls]} if calls else message


def _parts(chat: Conversation, where: str, content: Any) -> dict[str, list[str]]:
    """The texts of each kind in a message's content."""
    found: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in content if isinstance(content, list) else [{"text": content}]:
        part = part if isinstance(part, dict) else {}
        kind = "reasoning" if part.get("type") in REASONING else str(part.get("type", "text"))
        text = part.get("text", part.get("thinking", part.get("value")))
        if not isinstance(text, str) or (kind not in found and "text" not in part):
            raise FshardError(f'{where} has {shown(content)} for "content". Make it a string.')
        if flags := part.keys() & _TRAINED_IF:
            chat.object(f'a part of a message has "{min(flags)}". Give it to the whole message.')
        found.get(kind, found["text"]).append(text)
    return found


def _as_list(chat: Conversation, value: Any) -> list[Any]:
    value = decoded(chat.where, value) or []
    return value if isinstance(value, list) else [value]


def _call(chat: Conversation, number: int, call: Any) -> Any:
    """A tool call whose arguments are an object, though OpenAI's files have them as its JSON."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _call(chat, number, call["function"])}
    if not (isinstance(call, dict) and isinstance(call.get("arguments"), str)):
        return call
    arguments = decoded(chat.where, decoded(chat.where, call["arguments"].strip() or "{}"))
    if isinstance(arguments, str) and arguments.startswith("{"):
        chat.object(f"message {number} has the arguments {shown(arguments)}. Make them valid JSON.")
    return call | {"arguments": arguments} if isinstance(arguments, dict) else call


def _is_wanted(chat: Conversation, number: int, message: Message) -> bool:
    """Whether it is the assistant's, says anything, and is not marked as not for training."""
    if message.get("train_detail"):
        chat.object(f'message {number} has "train_detail". Mark whole messages, with "train".')
    if message["role"] != "assistant":
        if _truth(chat, "train", message.get("train", False)):
            chat.object(f'message {number} is not the assistant\'s. Remove its "train".')
        return False
    marks = [_truth(chat, key, message.get(key, yes)) == yes for key, yes in _TRAINED_IF.items()]
    says = any(str(message.get(key, "")).strip() for key in ("content", "tool_calls", *REASONING))
    return says and all(marks)


def _truth(chat: Conversation, key: str, value: Any) -> bool:
    meant = decoded(chat.where, value.lower()) if isinstance(value, str) else value
    if meant not in (0, 1):
        chat.object(f'it has {shown(value)} for "{key}". Make it true or false, or 1 or 0.')
    return bool(meant)


def _as_written(record: Record, prompt: list[Message], rest: list[Message]) -> Any:
    """The messages, tools and trained turns, with no name or value in them interpreted."""
    messages, trained = [], []
    for i, given in enumerate(prompt + rest):
        message = {key: x for key, x in given.items() if x is not None}
        content = message.get("content", "")
        parts = content if isinstance(content, list) else [{"text": content}]
        text = "".join(str(x.get("text", x) if isinstance(x, dict) else x) for x in parts)
        messages.append(message | {"content": text})
        says = message.get("role") == "assistant" and (text.strip() or message.get("tool_calls"))
        if says and i >= len(prompt) and message.get("weight") != 0:
            trained.append(i)
    return messages, decoded(record.where, record.fields.get("tools")), trained
