"""One turn of a conversation under a chat template: its prompt, and what the model must answer.

A template is a program that writes prompts. Nothing makes it write a finished turn as the model
would have generated it: templates drop reasoning, move the system prompt to the last question, or
leave it to the next speaker's marker to end a turn. So a turn is never looked for in the finished
conversation. It is put together from three parts:

1. The prompt is what the template writes for the earlier messages with `add_generation_prompt`.
2. The words are what it adds for the turn as the last message. If that does not follow from the
   prompt, or lacks some of the content, stand-ins for the question and the answer show what the
   template writes around an answer, and the content goes there.
3. The stop token is the first after the words that the model is known to stop at, in this turn or
   at the start of the next speaker's. If there is none, it is the special token that closes the
   turn, and the export learns to stop there. Failing that, the end-of-text token is added.

With a template like DeepSeek-R1's, and the answer `<think>6 sevens</think>42`:

    the template's prompt         <User>6 x 7?<Assistant><think>
    its finished conversation     <User>6 x 7?<Assistant>42<eos>
    trained, after the prompt     6 sevens</think>42<eos>

The catch is that a template may have no place at all for some words, such as a tool's result. Both
the turns and their prompts are checked for that.
"""

import bisect
import contextlib
import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fshard import FshardError
from fshard.cli.train.data.conversation import REASONING, Conversation, Message, shown

_QUESTION, _ANSWER = "fshard0question", "fshard0answer"
_NO_THOUGHT = re.compile(r"(\s*<think>\n?)?\s*</think>\s*<think>\n?")
_MARK = re.compile(r"fshard(\d+)(?:start|end)")
_SOON = 16
"""In trained turns. To search all their prompts would take time quadratic in their number."""


class SpecialTokens(NamedTuple):
    """`stops` are those that generation stops at, and `pattern` finds any of `ids`."""

    ids: dict[str, int]
    stops: tuple[str, ...]
    pattern: re.Pattern[str]


def special_tokens(tokenizer: Any, stop_ids: Iterable[int]) -> SpecialTokens:
    added = tokenizer.added_tokens_decoder
    stops = [i for i in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if i in added]
    ids = {token.content: i for i, token in added.items() if token.special or i in stops}
    pattern = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
    return SpecialTokens(ids, tuple(added[i].content for i in stops), re.compile(pattern))


class Turn(NamedTuple):
    """The message at `place`, whose `answer` ends with `stop`.

    If the template wrote just that after the prompt, `rest` is what it wrote next.
    """

    place: int
    prompt: str
    answer: str
    stop: str
    rest: str | None


@dataclass(frozen=True)
class Template:
    """The chat template of the model `name`, for one conversation."""

    name: str
    tokenizer: Any
    special: SpecialTokens
    chat: Conversation

    def render(self, messages: list[Message], *, prompting: bool = False, **options: Any) -> str:
        options = self.chat.options | options
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise FshardError(
                f"{self.chat.where} is refused by the chat template of {self.name}: {error}. "
                "Change its messages to suit the template."
            ) from error
        return text

    def turn(self, history: list[Message], index: int) -> Turn:
        """The message at `index`, as the answer to `history`."""
        message = self.chat.messages[index]
        whole = self.render([*history, message])
        if history:
            prompt = self.render(history, prompting=True)
        else:  # transformers writes no prompt for no messages.
            prompt = whole[: _shared(whole, self.render([_plain(message)]).partition(_ANSWER)[0])]
        answer, unmatched = whole[len(prompt) :], ""
        as_written = whole.startswith(prompt) and not _lost({"content": message["content"]}, answer)
        if history and not as_written:
            answer, unmatched = self._reworded(history, message)
        if empty := _NO_THOUGHT.match(answer):  # The template did not see the content's own.
            answer, as_written = (empty[1] or "") + answer[empty.end() :], False
        if _reasons(message) and (
            prompt.rstrip().endswith("</think>") or unmatched not in ("", "<think>")
        ):
            self.chat.object(
                f"message {index + 1} has reasoning, and the prompt that {self.name} gets leaves "
                'no room for any. Turn it on, as with "chat_template_kwargs": {"enable_thinking": '
                "true} in the record, or remove it."
            )
        if lost := _lost(message, answer):
            self._drops(f"{shown(lost)} in message {index + 1}")
        ended, stop = self._stopped(history, message, answer)
        if any(stop in word for word in _strings(message)):
            self.chat.object(f"message {index + 1} has {stop}, which would end it. Remove that.")
        rest = answer[len(ended) :] if as_written and history and answer.startswith(ended) else None
        return Turn(index, prompt, ended, stop, rest)

    def _reworded(self, history: list[Message], message: Message) -> tuple[str, str]:
        """The turn's text, and whatever ends the prompt that a finished turn does not have."""
        asked, content = [*history[:-1], history[-1] | {"content": _QUESTION}], message["content"]
        stand_in = message | {"content": _ANSWER} if content.strip() else message
        prompt = self.render(asked, prompting=True).rpartition(_QUESTION)[2]
        real, form = (
            self.render([*asked, x]).rpartition(_QUESTION)[2] for x in (message, stand_in)
        )
        start = min(_shared(prompt, real), _shared(prompt, form))
        answer, unmatched = real[start:], prompt[start:].strip()
        if _lost({"content": content}, answer):
            before, found, after = form[start:].partition(_ANSWER)
            answer = ("" if unmatched else before) + content + after if found else answer
        if unmatched and answer.lstrip().startswith(unmatched):
            return answer.lstrip().removeprefix(unmatched).lstrip("\n"), ""
        return answer, unmatched

    def _stopped(self, history: list[Message], message: Message, answer: str) -> tuple[str, str]:
        """The answer through its stop token, and that token."""
        special = self.special
        found = list(special.pattern.finditer(answer))
        lost = _lost(message, answer)
        # A template closes a turn with a few at most. Any others are among the words.
        for match in [x for x in found if x[0] in special.stops][-8:]:
            if _lost(message, answer[: match.start()]) == lost:
                return answer[: match.end()], match[0]
        for match in special.pattern.finditer(following := self._following(history, message)):
            if match[0] in special.stops:
                return answer + following[: match.end()], match[0]
        if found and not answer[found[-1].end() :].strip():
            return answer[: found[-1].end()], found[-1][0]
        if not special.stops:
            raise FshardError(
                f"{self.chat.where}: no token ends a turn in the chat template of {self.name}, and "
                "its tokenizer has no eos_token. Save the tokenizer with one."
            )
        return answer + special.stops[0], special.stops[0]

    def _following(self, history: list[Message], message: Message) -> str:
        """What the template writes between a finished turn and the next speaker's words."""
        said = [*history, _plain(message)]
        reply = {"role": "tool" if "tool_calls" in message else "user", "content": _QUESTION}
        with contextlib.suppress(FshardError):
            alone, followed = (self.render(x).partition(_ANSWER)[2] for x in (said, [*said, reply]))
            return followed[_shared(alone, followed) :].rpartition(_QUESTION)[0]
        return ""

    def answering(self, message: Message) -> str:
        """The text of a stand-in question and `message`, or none if the template refuses them."""
        with contextlib.suppress(FshardError):
            return self.render([{"role": "user", "content": _QUESTION}, message])
        return ""

    def check_calls(self) -> None:
        """Some templates write no calls, and some only the first of a turn."""
        for number, message in enumerate(self.chat.messages[: self.chat.trained[-1] + 1], 1):
            if calls := message.get("tool_calls"):
                written = self.answering(message)
                if written and written == self.answering(
                    message | {"tool_calls": calls[:-1] or None}
                ):
                    self._drops(f"tool call {len(calls)} of message {number}")

    def check_prompts(self) -> None:
        """Each message that is not trained on must be in the prompt of one soon after that is."""
        chat, trained = self.chat, set(self.chat.trained)
        earlier = list(enumerate(chat.messages[: chat.trained[-1]]))
        marked = [x if i in trained else _marked(i, x) for i, x in earlier]
        if not marked:
            return
        prompt = self.render(marked, prompting=True)
        for key in ("tools", "documents"):
            if key in chat.options and prompt == self.render(marked, prompting=True, **{key: None}):
                self._drops(f'its "{key}"')
        seen = {mark[0] for mark in _MARK.finditer(prompt)}
        for mark in (x for x in _MARK.finditer(str(marked)) if x[0] not in seen):
            index = int(mark[1])
            first = bisect.bisect(chat.trained, index)
            turns = chat.trained[first : first + _SOON]
            if not any(mark[0] in self.render(marked[:turn], prompting=True) for turn in turns):
                self._drops(f"words of message {index + 1}, the {marked[index]['role']}'s")

    def _drops(self, what: str) -> None:
        self.chat.object(
            f"the chat template of {self.name} would leave out {what}. Move that into the "
            '"content" of a message that the template writes, remove it, or pass --model one '
            "whose template has a place for it."
        )


def for_conversation(
    name: str, tokenizer: Any, special: SpecialTokens, chat: Conversation
) -> Template:
    """The template, with the conversation in the form that it takes."""
    if not tokenizer.chat_template:
        raise FshardError(
            f"{chat.where} is a conversation, and {name} has no chat template. Pass --model an "
            "instruction-tuned model, or a folder with a template in chat_template.jinja."
        )
    if others := chat.options.keys() - {"tools", "documents"}:
        for key in others & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
            raise FshardError(f'{chat.where} has "{key}", which no template takes. Remove it.')
    template = Template(name, tokenizer, special, chat)
    messages = [_unformatted(template, number, x) for number, x in enumerate(chat.messages, 1)]
    if any("tool_calls" in x for x in messages) and _takes_json(template):
        messages = [_with_json(x) for x in messages]
    return replace(template, chat=chat._replace(messages=messages))


def _unformatted(template: Template, number: int, message: Message) -> Message:
    """A message with no special token that the template would add a second time."""
    special, content = template.special, message["content"].strip()
    if message["role"] == "assistant":
        for stop in (x for x in special.stops if content.endswith(x)):
            return message | {"content": message["content"].rstrip().removesuffix(stop)}
    elif (first := special.pattern.match(content)) and (
        first[0] == template.tokenizer.bos_token or any(x in content for x in special.stops)
    ):
        template.chat.object(
            f"message {number} begins with {first[0]}, as if a template had been applied to it. "
            'Give the bare words, or train on the formatted whole as "text".'
        )
    # Such a tokenizer spells out a message's special tokens, but only if it renders the prompt too.
    spells_out = getattr(template.tokenizer, "sanitize_control_tokens", False)
    if spells_out and (found := special.pattern.search(content)):
        template.chat.object(f"message {number} has the special token {found[0]}. Remove that.")
    return message


def _takes_json(template: Template) -> bool:
    """Whether the template needs a call's arguments as JSON text, as DeepSeek's does."""
    arguments = {"key": "value"}
    call = {"id": "123456789", "type": "function"}
    calls = [call | {"function": {"name": "name", "arguments": arguments}}]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    if (as_object := template.answering(calling)) and repr(arguments) not in as_object:
        return False
    return json.dumps(arguments) in template.answering(_with_json(calling))


def _with_json(value: Any) -> Any:
    """A message, a call or its function, with the arguments as JSON."""
    if not isinstance(value, dict):
        return value
    if "tool_calls" in value:
        return value | {"tool_calls": [_with_json(call) for call in value["tool_calls"]]}
    if isinstance(value.get("arguments"), dict):
        return value | {
            "arguments": json.dumps(value["arguments"], ensure_ascii=False, default=str)
        }
    return value | {"function": _with_json(value["function"])} if "function" in value else value


def _plain(message: Message) -> Message:
    """A stand-in for a turn, with its calls and no reasoning."""
    return {key: x for key, x in message.items() if key not in REASONING} | {"content": _ANSWER}


def _marked(index: int, message: Message) -> Message:
    """A message with marks that a prompt has if it has the words.

    Past reasoning may go, and some templates take the words beside a call for that.
    """
    if "tool_calls" in message or not message["content"].strip():
        return message
    start = "" if message["role"] == "assistant" else f"fshard{index}start"
    return message | {"content": f"{start}{message['content']}fshard{index}end"}


def _reasons(message: Message) -> bool:
    thought, closed, _ = message["content"].partition("</think>")
    inline = closed and thought.replace("<think>", "").strip()
    return bool(inline) or any(str(message.get(key, "")).strip() for key in REASONING)


def _lost(message: Message, text: str) -> str | None:
    """The first of a turn's words that `text` lacks. Spacing and escapes make no difference."""

    def forms(word: str) -> Iterator[str]:
        yield word
        yield from (json.dumps(word, ensure_ascii=x)[1:-1] for x in (False, True))

    def find(word: str, start: int) -> int | None:
        for form in map(_squeezed, forms(word)):
            if (at := text.find(form, start)) >= 0:
                return at + len(form)
        return None

    text, end = _squeezed(text), 0
    thoughts = dict.fromkeys(str(message[key]) for key in REASONING if key in message)
    for word in (*thoughts, *message["content"].split("<think>")):
        if (found := find(word, end)) is None:
            return word
        end = found
    calls = [x.get("function", x) if type(x) is dict else x for x in message.get("tool_calls", ())]
    said = [x.get("arguments") if type(x) is dict else x for x in calls]
    return next((word for word in _strings(said) if find(word, 0) is None), None)


def _squeezed(text: str) -> str:
    for ignored in " \t\r\n\\":
        text = text.replace(ignored, "")
    return text.strip()


def _strings(value: Any) -> Iterator[str]:
    """The values within `value`, as text. Templates spell true, false and null in many ways."""
    if isinstance(value, dict | list):
        for x in value.values() if isinstance(value, dict) else value:
            yield from _strings(x)
    elif not isinstance(value, bool | None):
        yield str(value)


def _shared(a: str, b: str) -> int:
    """The length of their common start, which does not end within a tag."""
    length = len(os.path.commonprefix([a, b]))  # noqa: RUF071 (these are no paths)
    for text in (a, b):
        for piece in re.finditer(r"<[^<>\s]*>|\[[^\[\]\s]*\]", text[: length + 64]):
            if piece.start() < length < piece.end():
                length = piece.start()
    return length
