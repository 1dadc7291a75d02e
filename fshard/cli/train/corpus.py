"""Tokenized data as rows to train on and rows to evaluate on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fshard.cli.train.dataloader import Rows, Windows
from fshard.cli.train.packing import Conversations
from fshard.cli.train.token_cache import Tokens
from fshard.utils import FshardError

_HELD_OUT = 20
"""Without --eval-data, one window or conversation in this many is never trained on."""

Say = Callable[[str, str], None]


@dataclass(frozen=True)
class Corpus:
    training: Rows
    held_out: Rows
    description: str


def holding_all(sets: Sequence[Tokens], usual: int, most: int | None) -> int:
    """The `usual` length, or more if a conversation needs it, within the model's `most`."""
    sizes = np.concatenate([x.spans[x.spans[:, 1] > 0, 0] for x in sets])
    if most and (over := (sizes > most).sum()):
        raise FshardError(
            f"{over:,} of {len(sizes):,} conversations are longer than the {most} tokens that the "
            f"model reads, and the longest has {sizes.max()}. Shorten them, or pass "
            f"--length {most} to have them cut."
        )
    return int(sizes.max(initial=min(usual, most or usual)))


def arrange(
    data: Tokens, held_out: Tokens | None, length: int, say: Say, *, packed: bool
) -> Corpus:
    """`say` hears of every conversation that is cut or left out."""
    if held_out and held_out.is_chat != data.is_chat:
        chat, text = ("--data", "--eval-data")[:: 1 if data.is_chat else -1]
        raise FshardError(f"{chat} has conversations, and {text} plain text. Pass one kind only.")
    if not data.is_chat:
        return _text(data, held_out, length)
    training = _usable("data", data, length, 1 if held_out else 2, say)
    if held_out:
        others = _usable("eval-data", held_out, length, 1, say)
    else:
        training, others = np.split(training, [-max(1, len(training) // _HELD_OUT)])
    rows = Conversations(data, training, length, packed=packed)
    return Corpus(
        rows,
        Conversations(held_out or data, others, length, packed=packed),
        f"{len(training):,} conversations in {len(rows):,} rows, and {len(others):,} held out",
    )


def _text(data: Tokens, held_out: Tokens | None, length: int) -> Corpus:
    def windows(name: str, x: Tokens, least: int, purpose: str) -> Windows:
        if len(found := Windows(x.tokens, length)) < least:
            raise FshardError(
                f"{name} has {len(x.tokens)} tokens, and --length {length} needs "
                f"{least * length + 1}{purpose}. Pass more text, or a smaller --length."
            )
        return found

    if held_out:
        training, others = windows("The data", data, 1, ""), windows("--eval-data", held_out, 1, "")
    else:
        both = windows("The data", data, 2, ": a window to train on and one to hold out")
        training, others = both.split(len(both) - max(1, len(both) // _HELD_OUT))
    counts = f"{len(training) * length:,} tokens, and {len(others) * length:,} held out"
    return Corpus(training, others, counts)


def _usable(name: str, data: Tokens, length: int, least: int, say: Say) -> NDArray[Any]:
    """The conversations that have an assistant's token within `length`."""
    sizes, firsts = data.spans.T
    silent, late = firsts == 0, firsts >= length
    long = (sizes > length) & ~silent
    remedy = f"--length {sizes.max()} would hold the longest."
    of_all = f"of {len(sizes):,} conversations"
    if silent.any():
        say(name, f"{silent.sum():,} {of_all} have no assistant tokens, and are left out")
    if long.any():
        say(
            name,
            f"{long.sum():,} {of_all} are longer than --length {length}: "
            f"{(long & ~late).sum():,} are cut, and {late.sum():,} are left out, since no "
            f"assistant token would remain. {remedy}",
        )
    usable = np.flatnonzero(~silent & ~late)
    if len(usable) < least:
        needs = "one is needed" if least == 1 else "one to train on and one to hold out are needed"
        raise FshardError(
            f"In --{name}, {len(usable)} {of_all} have assistant tokens within --length {length}, "
            f"and {needs}. {remedy if late.any() else 'Add some that the assistant answers.'}"
        )
    return usable
