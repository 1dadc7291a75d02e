"""Conversations, packed into rows."""

import bisect
import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fshard.cli.train.dataloader import IGNORED, Batch
from fshard.cli.train.token_cache import Tokens


class Conversations:
    """The `chosen` conversations of `data`, cut at `length`. Unless `packed`, each has a row.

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
