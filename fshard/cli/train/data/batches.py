"""Tokenized data as batches: rows of tokens, in an order that depends on the seed alone."""

import bisect
import collections
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fshard import FshardError
from fshard.cli.train.data.cache import Tokens

IGNORED = -100
"""The target of a position that has no loss, as `F.cross_entropy` takes it."""


class Batch(NamedTuple):
    """Each is (rows, length). `positions` start again at each conversation of a packed row."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor | None = None

    def target_count(self) -> Tensor:
        return (self.targets != IGNORED).sum()


class TokenRows(Protocol):
    """A data set of rows of equal length, each of which has a target."""

    def __len__(self) -> int: ...

    def take(self, numbers: Sequence[int]) -> Batch: ...


@dataclass(frozen=True)
class Windows:
    """Text, cut every `length` tokens. A window's last target begins the next."""

    tokens: NDArray[Any]
    length: int

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def take(self, numbers: Sequence[int]) -> Batch:
        places = np.array(numbers)[:, None] * self.length + np.arange(self.length + 1)
        rows = torch.from_numpy(self.tokens[places].astype(np.int64))
        return Batch(rows[:, :-1], rows[:, 1:])

    def split(self, count: int) -> tuple["Windows", "Windows"]:
        """The first `count` windows, and the others."""
        at = count * self.length
        return Windows(self.tokens[: at + 1], self.length), Windows(self.tokens[at:], self.length)


def numbers_at(count: int, size: int, seed: int, step: int) -> list[int]:
    """Which of `count` rows make the batch at `step`, counted from 1. An epoch has each once."""
    places = (divmod(place, count) for place in range((step - 1) * size, step * size))
    return [int(_order(count, seed, epoch)[i]) for epoch, i in places]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` rows, evenly spaced."""
    some = min(most, count)
    return [i * count // some for i in range(some)]


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, unrelated to that for any other."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed("order", seed, epoch))
    return torch.randperm(count, generator=generator)


# Conversations, packed into rows.


class Conversations:
    """The `chosen` sequences of `data`, cut at `length`. Unless `packed`, each has a row.

    A row is filled up with repeats of its own tokens, which have no targets. Unlike padding, they
    look to a router like the rest of the data.
    """

    def __init__(self, data: Tokens, chosen: NDArray[Any], length: int, *, packed: bool) -> None:
        self._data, self._length, self._packed = data, length, packed
        sizes = data.spans[:, 0]
        starts, sizes = (sizes.cumsum() - sizes)[chosen], sizes[chosen].clip(max=length)
        rows = best_fit(sizes, length) if packed else np.arange(len(chosen))
        order = rows.argsort(kind="stable")
        self._starts, self._sizes = starts[order], sizes[order]
        self._bounds = np.concatenate([[0], np.bincount(rows).cumsum()])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def take(self, numbers: Sequence[int]) -> Batch:
        tokens, targets, positions = torch.from_numpy(np.stack(list(map(self._row, numbers)), 1))
        return Batch(tokens, targets, positions if self._packed else None)

    def _row(self, number: int) -> NDArray[np.int64]:
        members = slice(*self._bounds[number : number + 2])
        starts, sizes = self._starts[members], self._sizes[members]
        positions = np.concatenate([np.arange(size) for size in sizes])
        places = starts.repeat(sizes) + positions
        tokens = self._data.tokens[places].astype(np.int64)
        targets = np.full(self._length, IGNORED)
        # A conversation's first token is never trained on, so no target is in the next one.
        targets[: len(places) - 1] = np.where(self._data.trained[places], tokens, IGNORED)[1:]
        return np.stack(
            [np.resize(tokens, self._length), targets, np.resize(positions, self._length)]
        )


def leaks(
    logits: Callable[[Tensor, Tensor | None], Tensor],
    vocabulary: int,
    length: int,
    device: torch.device,
) -> bool:
    """Whether the middle one of three packed sequences fares otherwise than it does alone.

    Recurrent layers and convolutions carry the first one over, whatever the positions say. Changing
    the last one can only change rounding, and so shows how much of a difference is noise.
    """
    size = max(min(8, length // 3), 1)
    places = torch.arange(3 * size, device=device).repeat(3, 1)
    tokens, middle = places * 7919 + 5, slice(size, 2 * size)
    tokens[1, :size] += 1
    tokens[2, 2 * size :] += 1
    tokens %= vocabulary
    alone = logits(tokens[:1, middle], None)[0]
    packed, *changed = logits(tokens, places % size)[:, middle]
    moved, leak, noise = ((x - packed).abs().max() / alone.abs().max() for x in (alone, *changed))
    return bool(moved > 1e-3 or leak > 10 * noise + 1e-6)


def best_fit(sizes: NDArray[Any], length: int) -> NDArray[np.int64]:
    """A row for each size: the longest goes first, into the fullest row that has room."""
    rows, count = np.empty(len(sizes), np.int64), 0
    rooms: list[int] = []
    rows_with: dict[int, list[int]] = collections.defaultdict(list)
    for i in (-sizes).argsort(kind="stable"):
        size = int(sizes[i])
        if (at := bisect.bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        rows[i], room = row, room - size
        if not rows_with[room]:
            bisect.insort(rooms, room)
        rows_with[room].append(row)
    return rows


# Tokenized data as rows to train on and rows to evaluate on.


_HELD_OUT = 20
"""Without --eval-data, one window or conversation in this many is never trained on."""

Say = Callable[[str, str], None]


@dataclass(frozen=True)
class Corpus:
    training: TokenRows
    held_out: TokenRows
    description: str


def length_for_all(sets: Sequence[Tokens], usual: int, most: int | None) -> int:
    """The `usual` length, or more if a conversation needs it, within the model's `most`."""
    sizes = np.concatenate([_longest_sequences(x) for x in sets])
    sizes = sizes[sizes > 0]
    if most and (over := (sizes > most).sum()):
        raise FshardError(
            f"{over:,} of {len(sizes):,} conversations are longer than the {most} tokens that the "
            f"model reads, and the longest has {sizes.max()}. Shorten them, or pass "
            f"--length {most} to have them cut."
        )
    return int(sizes.max(initial=min(usual, most or usual)))


def _longest_sequences(data: Tokens) -> NDArray[np.int64]:
    """For each conversation, the size of the longest that has a target, or else 0."""
    sizes, firsts, chats = data.spans.T
    longest = np.zeros(chats.max(initial=-1) + 1, np.int64)
    np.maximum.at(longest, chats, np.where(firsts > 0, sizes, 0))
    return longest


def arrange(
    data: Tokens, held_out: Tokens | None, length: int, say: Say, *, packed: bool
) -> Corpus:
    """`say` hears of every conversation that is cut or left out."""
    if held_out and held_out.is_chat != data.is_chat:
        chat, text = ("--data", "--eval-data") if data.is_chat else ("--eval-data", "--data")
        raise FshardError(f"{chat} has conversations, and {text} plain text. Pass one kind only.")
    if not data.is_chat:
        return _text(data, held_out, length)
    training = _usable("data", data, length, 1 if held_out else 2, say)
    if held_out:
        others = _usable("eval-data", held_out, length, 1, say)
    else:
        training, others = np.split(training, [-max(1, len(training) // _HELD_OUT)])

    def in_rows(x: Tokens, chats: NDArray[Any]) -> Conversations:
        """A conversation's sequences repeat each other, so all go to one side."""
        _, firsts, owners = x.spans.T
        chosen = np.flatnonzero(np.isin(owners, chats) & (firsts > 0) & (firsts < length))
        return Conversations(x, chosen, length, packed=packed)

    rows, count = in_rows(data, training), np.isin(data.spans[:, 2], training).sum()
    split = f" as {count:,} sequences" if count > len(training) else ""
    counts = f"{len(training):,} conversations{split} in {len(rows):,} rows"
    return Corpus(
        rows, in_rows(held_out or data, others), f"{counts}, and {len(others):,} held out"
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
    sizes, (_, firsts, chats) = _longest_sequences(data), data.spans.T
    silent = sizes == 0
    late = ~silent & ~np.isin(np.arange(len(sizes)), chats[(firsts > 0) & (firsts < length)])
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
