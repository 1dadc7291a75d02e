"""Rows of tokens, in an order that depends on the seed alone."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORED = -100
"""The target of a position that has no loss, as `F.cross_entropy` takes it."""


class Batch(NamedTuple):
    """Each is (rows, length). `positions` start again at each conversation of a packed row."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor | None = None

    def target_count(self) -> Tensor:
        return (self.targets != IGNORED).sum()


class Rows(Protocol):
    """Every row has a target."""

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
