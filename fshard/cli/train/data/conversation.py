"""A record with `messages`, or with `prompt` and `completion`, as a checked conversation."""

import contextlib
import json
from typing import Any, NamedTuple

from fshard import FshardError
from fshard.cli.train.data.formats import Record, quoted

KEYS = ("messages", "prompt", "completion", "tools")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "..."}'

Message = dict[str, Any]


class Conversation(NamedTuple):
    """`trained` numbers the messages that the loss is on."""

    where: str
    messages: list[Message]
    tools: Any
    trained: list[int]


def from_messages(record: Record, key: str) -> Conversation:
    return _conversation(record, _messages(record.where, key, _decoded(record.fields[key])), 0)


def from_completion(record: Record) -> Conversation:
    """Each of the two fields is one message's text, or a list of messages."""

    def part(key: str, role: str) -> list[Message]:
        if key not in record.fields:
            raise FshardError(
                f'{record.where} has no "{key}"; it has {quoted(record.fields)}. Give it both '
                '"prompt" and "completion", or name the key that holds plain text with --field.'
            )
        value = record.fields[key]
        if isinstance(value, str):
            return [{"role": role, "content": value}]
        return _messages(record.where, key, value, "a string, or ")

    prompt = part("prompt", "user")
    return _conversation(record, prompt + part("completion", "assistant"), len(prompt))


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]


def _conversation(record: Record, messages: list[Message], first: int) -> Conversation:
    def is_trained(message: Message) -> bool:
        says = message["content"].strip() or message.get("tool_calls")
        return message["role"] == "assistant" and bool(says) and message.get("weight") != 0

    trained = [i for i in range(first, len(messages)) if is_trained(messages[i])]
    return Conversation(record.where, messages, _decoded(record.fields.get("tools")), trained)


def _decoded(value: Any) -> Any:
    """A table's cell can hold a list only as JSON."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _messages(where: str, key: str, value: Any, otherwise: str = "") -> list[Message]:
    if not isinstance(value, list):
        raise FshardError(
            f'{where} has {shown(value)} for "{key}". Make it {otherwise}a list of messages such '
            f"as {_EXAMPLE}."
        )
    return [_message(f'{where}: message {n} of "{key}"', x) for n, x in enumerate(value, 1)]


def _message(where: str, value: Any) -> Message:
    if not isinstance(value, dict):
        raise FshardError(f"{where} is {shown(value)}. Write it as {_EXAMPLE}.")
    # Parquet gives every message the keys of all, with nulls.
    message = {key: x for key, x in value.items() if x is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise FshardError(
                f'{where} has no "{key}"; it has {quoted(message) or "no keys"}. '
                f"Write it as {_EXAMPLE}."
            )
    if message["role"] not in _ROLES:
        raise FshardError(
            f"{where} has the unknown role {shown(message['role'])}. Use one of {quoted(_ROLES)}."
        )
    return message | {"content": _text(where, message["content"])}


def _text(where: str, content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise FshardError(f'{where} has {shown(content)} for "content". Make it a string.')
    return "".join(part["text"] for part in parts)
