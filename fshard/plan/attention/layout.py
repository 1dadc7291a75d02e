"""Groups queries into rectangles of the mask that a kernel can take."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.attention.ranges import Ranges, blocks

_MOST_SEQUENCES = 2**16 - 1
"""In one launch of flash attention."""


def block_size(device: torch.device) -> int:
    """How many queries a block has."""
    return 256 if device.type == "cpu" else 512


def most_sequences(queries: int) -> int:
    """In a row. More would be so short that blocks are faster, and take less memory."""
    return max(4, queries // 64)


class Rectangle(NamedTuple):
    first_query: int
    query_end: int
    first_key: int
    key_end: int

    @property
    def queries(self) -> slice:
        return slice(self.first_query, self.query_end)

    @property
    def keys(self) -> slice:
        return slice(self.first_key, self.key_end)

    @property
    def shape(self) -> tuple[int, int]:
        return self.query_end - self.first_query, self.key_end - self.first_key


class Packing(NamedTuple):
    """Where the queries, or the keys, of some sequences are."""

    offsets: Tensor
    """Flash attention's `cu_seqlens`."""
    tokens: tuple[Tensor, Tensor] | None
    """The row and place of each token, with the dims (1, tokens). `None` if they are all."""


@dataclass(frozen=True)
class Sequences:
    """Rectangles that need no mask, each with its row of the batch.

    As in flash attention, a rectangle's last query lies on its last key. A query sees none after
    its own if they are `causal`, and at most `window` keys before its own.
    """

    members: tuple[tuple[int, Rectangle], ...]
    causal: bool
    window: int | None
    shape: tuple[int, int, int]
    """Of the whole mask: rows, queries and keys."""
    device: torch.device

    @functools.cached_property
    def share_keys(self) -> bool:
        pairs = zip(self.members, self.members[1:], strict=False)
        return any(row == other and b.first_key < a.key_end for (row, a), (other, b) in pairs)

    @functools.cached_property
    def longest(self) -> int:
        return max(max(x.shape) for _, x in self.members)

    @functools.cached_property
    def packings(self) -> tuple[Packing, Packing]:
        """Those of the queries and of the keys, on the device. All layers share them."""
        table = torch.tensor([(row, *x) for row, x in self.members], device="cpu")
        rows, first_queries, query_ends, first_keys, key_ends = table.unbind(1)
        batch, queries, keys = self.shape
        return (
            _packing(rows, first_queries, query_ends, batch * queries, self.device),
            _packing(rows, first_keys, key_ends, batch * keys, self.device),
        )


@dataclass(frozen=True)
class Layout:
    """Two ways to cover all that a mask shows."""

    blocks: tuple[Rectangle, ...]
    """These span the batch, and need their part of the mask."""
    sequences: tuple[Sequences, ...] | None
    """The causal ones and the others. `None` if the mask is not made of such."""
    share: float
    """Of the mask's entries, how many lie within the ranges."""

    @functools.cached_property
    def whole(self) -> Sequences | None:
        """The sequences, if the mask hides nothing or is plainly causal."""
        if self.sequences is None or len(self.sequences) != 1:
            return None
        (group,) = self.sequences
        batch, queries, keys = group.shape
        every = tuple((row, Rectangle(0, queries, 0, keys)) for row in range(batch))
        aligned = queries == keys or not group.causal
        return group if group.members == every and group.window is None and aligned else None


def arrange(ranges: Ranges, batch: int, keys: int, device: torch.device) -> Layout:
    covering = blocks(ranges, block_size(device))
    low, high = (x.expand(batch, -1) for x in ranges[:2])
    return Layout(
        tuple(Rectangle(q.start, q.stop, k.start, k.stop) for q, k in covering),
        _sequences(low, high, keys, device) if ranges.exact.all() else None,
        int((high - low).sum()) / (low.numel() * keys),
    )


def _sequences(
    low: Tensor, high: Tensor, keys: int, device: torch.device
) -> tuple[Sequences, ...] | None:
    batch, queries = low.shape
    starts, causal = (x.flatten() for x in _runs(low, high))
    low, high = low.flatten(), high.flatten()
    first = starts.nonzero()[:, 0]
    if len(first) > min(batch * most_sequences(queries), _MOST_SEQUENCES):
        return None
    last = F.pad(first[1:], (0, 1), value=len(low)) - 1
    bounds = first // queries, first % queries, last % queries + 1, low[first], high[last]
    table = torch.stack(bounds, 1)

    # For each query: the first key of its run, and the key that it lies on.
    run = starts.cumsum(0) - 1
    first_key = low[first][run]
    own_key = torch.arange(len(low), device="cpu") + (high[last] - 1 - last)[run]
    groups = []
    for kind in (True, False):
        chosen = (causal == kind) & (low < high)
        if not chosen.any():
            continue
        window = None
        if (chosen & (low != first_key)).any():
            window = int((own_key - low)[chosen].max())
            if (chosen & (low != first_key.maximum(own_key - window))).any():
                return None
        members = tuple((row, Rectangle(*rest)) for row, *rest in table[chosen[first]].tolist())
        groups.append(Sequences(members, kind, window, (batch, queries, keys), device))
    return tuple(groups)


def _runs(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Which queries start a run, and which are in a causal one.

    Within a run `high` rises by one with each query, which is causal, or else it stays. So a causal
    row with padding on the right has one of each: its padding sees all the real keys.
    """
    earlier = F.pad(high[:, :-1], (1, 0))
    step, empty = high - earlier, low >= high
    follows = (low < earlier) & ((step == 0) | (step == 1))
    follows |= F.pad(empty[:, :-1] & empty[:, 1:], (1, 0))
    stays = follows & (step == 0)
    causal = ~stays.where(follows, F.pad(stays[:, 1:], (0, 1)))
    return ~follows | (causal != causal.roll(1, 1)), causal


def _packing(rows: Tensor, firsts: Tensor, ends: Tensor, total: int, to: torch.device) -> Packing:
    lengths = ends - firsts
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    count = int(offsets[-1])
    if count == total:
        return Packing(_uploaded(offsets.int(), to), None)
    places = torch.arange(count, device="cpu") + (firsts - offsets[:-1]).repeat_interleave(lengths)
    tokens = _uploaded(torch.stack([rows.repeat_interleave(lengths), places]), to)
    return Packing(_uploaded(offsets.int(), to), (tokens[:1], tokens[1:]))


def _uploaded(x: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the host does not wait for the copy."""
    pinned = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
    return pinned.to(device, non_blocking=True)
