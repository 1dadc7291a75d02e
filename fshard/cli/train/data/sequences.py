"""A conversation as sequences of tokens, in which each trained turn follows its own prompt.

A turn joins the sequence of the turn before if its prompt begins with that sequence. Otherwise it
starts another, in which the earlier turns are only context. A template that drops past reasoning
gives two sequences here, of which the parts in brackets are trained on:

    user: a  assistant: [<think>r</think> b <end>]
    user: a  assistant: b <end>  user: c  assistant: [<think>s</think> d <end>]

Rendering and tokenizing every turn's prompt would take time quadratic in the turns. So:

- A tokenizer splits its text at special tokens first, and each turn ends with one. What a turn
  adds is therefore tokenized alone, after the stop token before it.
- In a long conversation, a turn is rendered after just the opening messages and the last few turns.
  That shows what it adds to the turn before. The catch is that a template may look further back,
  say to number the turns. So what was put together is compared with the real prompts at a
  sequence's last turn, at half of that, and so on. If any differs, every turn is rendered in full.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fshard import FshardError
from fshard.cli.train.data.chat_template import Template, Turn
from fshard.cli.train.data.formats import MOST_CHARACTERS

_FEW, _WINDOW = 16, 4
"""Up to `_FEW` turns are rendered in full. More are rendered `_WINDOW` at a time."""

Encode = Callable[[str], NDArray[np.int32]]


class Sequence(NamedTuple):
    """`revised` is false only if runs of version 2 had the same tokens, and trained the same."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    stops: set[int]
    revised: bool


def sequences(template: Template, encode: Encode) -> Iterator[Sequence]:
    """At least one, which is empty if no turn is trained on."""
    chat = template.chat
    revised = chat.written != (
        chat.messages,
        chat.options.get("tools", chat.written[1]),
        chat.trained,
    )
    if not chat.trained:
        yield Sequence(np.zeros(0, np.int32), np.zeros(0, bool), set(), revised)
        return
    chains = _all_chains(template)
    if chat.strict:
        template.check_calls()
        template.check_prompts()
    revised = revised or len(chains) > 1 or not _is_whole_text(template, chains[0], encode)
    size = 0
    for chain in chains:
        stops = {template.special.ids[turn.stop] for turn in chain}
        for tokens, trained, is_cut in _tokenized(template, chain, encode):
            _check_size(template, size := size + len(tokens))
            yield Sequence(tokens, trained, stops, revised or is_cut)


def _is_whole_text(template: Template, chain: list[Turn], encode: Encode) -> bool:
    """Whether it is the finished conversation, with all of each turn trained on."""
    chat, closings = template.chat, {(turn.stop, turn.rest) for turn in chain}
    return (
        chain[-1].place == len(chat.messages) - 1
        and chat.options.keys() <= {"tools"}
        and "endgeneration" not in str(template.tokenizer.chat_template)
        and all(rest is not None and len(encode(stop + rest)) == 1 for stop, rest in closings)
    )


def _all_chains(template: Template) -> list[list[Turn]]:
    """Turns that follow on from each other. After the first, `prompt` is only what is added."""
    chat = template.chat
    sizes = (len(str(message)) for message in chat.messages)
    size_through = list(itertools.accumulate(sizes, initial=len(str(chat.options))))[1:]
    if len(chat.trained) > _FEW:
        chains = _chains(template, _WINDOW, size_through)
        for chain in chains:
            chain[0] = template.turn(chat.messages[: chain[0].place], chain[0].place)
        if all(_is_real(template, chain) for chain in chains):
            return chains
        _check_size(template, sum(size_through[index] for index in chat.trained))
    return _chains(template, len(chat.trained), size_through)


def _chains(template: Template, window: int, size_through: list[int]) -> list[list[Turn]]:
    messages, trained = template.chat.messages, template.chat.trained
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles[: trained[-1]] else 0
    opening = resumed = roles.index("assistant", asked)

    def turn_at(index: int) -> Turn:
        return template.turn(messages[: min(opening, index)] + messages[resumed:index], index)

    chains: list[list[Turn]] = []
    before, size = None, 0
    for count, index in enumerate(trained):
        if count and count % window == 0:
            resumed = max(opening, trained[count - 2])
            before = turn_at(trained[count - 1])
        turn = turn_at(index)
        if before and turn.prompt.startswith(said := before.prompt + before.answer):
            chains[-1].append(turn._replace(prompt=turn.prompt[len(said) :]))
        else:
            _check_size(template, size := size + size_through[index])
            chains.append([turn])
        before = turn
    return chains


def _is_real(template: Template, chain: list[Turn]) -> bool:
    count = len(chain)
    while count > 1:
        last = chain[count - 1]
        real = template.turn(template.chat.messages[: last.place], last.place)
        prompt = "".join(x.prompt + x.answer for x in chain[: count - 1]) + last.prompt
        if (real.prompt, real.answer) != (prompt, last.answer):
            return False
        count //= 2
    return True


def _tokenized(
    template: Template, chain: list[Turn], encode: Encode
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.bool_], bool]]:
    """The tokens, which of them are trained on, and whether the chain had to be cut there."""

    def after(stop: str, text: str) -> NDArray[np.int32]:
        return encode(stop + text)[1:] if stop else encode(text)

    tokens: list[NDArray[np.int32]] = []
    trained: list[NDArray[np.bool_]] = []
    stop = ""
    for turn in chain:
        prompt, both = after(stop, turn.prompt), after(stop, turn.prompt + turn.answer)
        stop = turn.stop
        if both[-1] != template.special.ids[stop]:
            raise FshardError(
                f"{template.chat.where}: the tokenizer of {template.name} does not read {stop} as "
                f"one token after message {turn.place + 1}. Save it with that as a special token "
                "that is not normalized."
            )
        if np.array_equal(prompt, both[: len(prompt)]):
            trained.append(np.arange(len(both)) >= len(prompt))
        else:
            # One token spans the prompt's end and the answer's start. Later prompts have that
            # token, but the model could not have generated it.
            own = np.concatenate([prompt, after(stop, turn.answer)])
            flags = np.concatenate([*trained, np.arange(len(own)) >= len(prompt)])
            yield np.concatenate([*tokens, own]), flags, True
            trained = [np.zeros(sum(map(len, tokens)) + len(both), bool)]
        tokens.append(both)
    if trained[-1].any():
        yield np.concatenate(tokens), np.concatenate(trained), False


def _check_size(template: Template, size: int) -> None:
    if size > MOST_CHARACTERS:
        raise FshardError(
            f"{template.chat.where} comes to more than {MOST_CHARACTERS:,} characters, since the "
            f"chat template of {template.name} writes the conversation anew for each turn. Split "
            'it up, or mark earlier turns with "train": false.'
        )
