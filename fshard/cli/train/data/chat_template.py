"""A conversation's tokens under the model's chat template, and which of them the assistant says."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fshard import FshardError
from fshard.cli.train.data.conversation import Conversation, Message

_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "fshard0stand0in"
_ADD_MARKERS = "Put {% generation %} and {% endgeneration %} around them in the template."


def encode(name: str, tokenizer: Any, chat: Conversation) -> tuple[list[int], NDArray[np.bool_]]:
    """The tokens, and for each whether it is trained on."""
    template = _template(name, tokenizer, chat)
    if not chat.trained:
        return [], np.zeros(0, bool)

    def apply(messages: list[Message], **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(messages, tools=chat.tools or None, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise FshardError(
                f"{chat.where} is refused by the chat template of {name}: {error}. Change its "
                "messages to suit the template."
            ) from error

    def render(messages: list[Message], prompting: bool = False) -> Any:
        return apply(messages, tokenize=False, add_generation_prompt=prompting)

    answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if _MARKER.search(template) and chat.trained == answers:
        wanted = {"return_dict": True, "return_assistant_tokens_mask": True}
        found = apply(chat.messages, tokenizer_kwargs={"return_offsets_mapping": True}, **wanted)
        ends = np.array([end for _, end in found["offset_mapping"]])
        # transformers 5.17 marks only the first of the tokens that share a turn's last character.
        return found["input_ids"], np.isin(ends, ends[np.array(found["assistant_masks"], bool)])

    text = render(chat.messages)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = np.array([end for _, end in found["offset_mapping"]])
    trained = np.zeros(len(ends), bool)
    for turn in chat.trained:
        span = _span(render, chat.messages, text, turn)
        if span is None:
            raise FshardError(
                f"{chat.where}: the assistant's words in message {turn + 1} cannot be found in "
                f"what the chat template of {name} writes. {_ADD_MARKERS}"
            )
        trained |= (span[0] < ends) & (ends <= span[1])
    return found["input_ids"], trained


def _template(name: str, tokenizer: Any, chat: Conversation) -> str:
    if not tokenizer.chat_template:
        raise FshardError(
            f"{chat.where} is a conversation, and {name} has no chat template. Pass --model an "
            "instruction-tuned model, or a folder with a template in chat_template.jinja."
        )
    if not tokenizer.is_fast:
        raise FshardError(
            f"{chat.where} is a conversation, and the tokenizer of {name} cannot tell which "
            "characters a token stands for. Put a tokenizer.json in the model's folder."
        )
    template: str = tokenizer.get_chat_template(tools=chat.tools or None)
    if "tool_calls" not in template and any(x.get("tool_calls") for x in chat.messages):
        raise FshardError(
            f'{chat.where} has "tool_calls", which the chat template of {name} would leave out. '
            'Write the calls in "content", or pass --model one that calls tools.'
        )
    return template


def _span(
    render: Callable[..., str], messages: list[Message], text: str, turn: int
) -> tuple[int, int] | None:
    """Where in `text` a turn is: from the prompt that asks for it, through what closes it."""
    earlier, later = messages[:turn], messages[turn + 1 :]
    prompt = render(earlier, prompting=True) if earlier else None
    through = render(messages[: turn + 1]) if later else text
    start = len(prompt) if prompt is not None and text.startswith(prompt) else None
    if start is not None and start < len(through) and text.startswith(through):
        return start, len(through)
    # Some templates write the last turn in a way of its own, say with its reasoning. The turn is
    # then what changes when other words stand in for it.
    other = {"role": "assistant", "content": _STAND_IN}
    before, found, after = render([*earlier, other, *later]).partition(_STAND_IN)
    if not found or not text.endswith(after):
        return None
    closing = render([*earlier, other]).partition(_STAND_IN)[2]
    end = len(text) - len(after) + _shared(after, closing)
    return _shared(text, before) if start is None else start, end


def _shared(a: str, b: str) -> int:
    """The length of their common start."""
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
