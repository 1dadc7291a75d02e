"""Copies a plan's activations to pinned host memory and back. `plan/budget/offloading.py` says why.

The host never reads this memory, so it never waits: streams alone keep the order. Each copy starts
after the current stream's work, and the current stream waits for it before the tensor is freed or
read. So a part of the arena is written again only after its last reload.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.distributed.transport.base import Work
from fshard.distributed.transport.transfers import copy_aside
from fshard.utils.errors import FshardError, size
from fshard.utils.tensors import extent

ALIGNMENT = 256
"""Each tensor's place in an arena is a multiple of so many bytes."""
_LARGEST_SLAB = 2**30


class Arena:
    """Pinned memory that reads as one range of bytes, though it is made of several slabs."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self.last_use: torch.cuda.Event | None = None

    def grow_to(self, nbytes: int) -> None:
        """torch rounds a pinned block up to a power of two, so each slab is one already."""
        while (missing := nbytes - sum(slab.nbytes for slab in self._slabs)) > 0:
            length = min(2 ** (missing.bit_length() - 1), _LARGEST_SLAB)
            try:
                slab = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                raise FshardError(
                    f"Cannot pin the {size(nbytes)} of host memory to which this step offloads "
                    "activations. Lower host_memory, which counts for each rank."
                ) from error
            self._slabs.append(slab)

    def beside(self, offset: int, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of the range that starts at `offset`, with the same piece of `data`."""
        start = -offset  # Of each slab, counted from the first byte of `data`.
        for slab in self._slabs:
            first, end = max(start, 0), min(start + len(slab), len(data))
            if first < end:
                yield slab[first - start : end - start], data[first:end]
            start += len(slab)


class HostPool:
    """Keeps a jitted function's arena from one call to the next, for all of its plans."""

    def __init__(self) -> None:
        self.idle: list[Arena] = []


class Loan(Work):
    """An arena, while one run of a plan has it. A run that fails drains this like any work."""

    def __init__(self, pool: HostPool, device: torch.device, nbytes: int) -> None:
        super().__init__(self._give_back)
        self._pool, self._device = pool, device
        self.arena = pool.idle.pop() if pool.idle else Arena()
        self.copies: list[Work] = []
        self.arena.grow_to(nbytes)
        if self.arena.last_use is not None:  # The last run may have been on another stream.
            torch.cuda.current_stream(device).wait_event(self.arena.last_use)

    def _give_back(self) -> list[Tensor]:
        while self.copies:
            self.copies.pop().drain()
        self.arena.last_use = torch.cuda.current_stream(self._device).record_event()
        self._pool.idle.append(self.arena)
        return []


class _Stored(NamedTuple):
    """What it takes to make an offloaded tensor again."""

    offset: int
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    device: torch.device


# The operations of a plan. Each returns the list of its results.


@dataclass(frozen=True)
class Borrow:
    """Gives the `Loan` that the others take, until `give_back`. The executor supplies the pool."""

    device: torch.device
    nbytes: int

    __name__ = "borrow_host_memory"

    def __call__(self, pool: HostPool) -> list[Loan]:
        return [Loan(pool, self.device, self.nbytes)]


def give_back(loan: Loan) -> None:
    loan.wait()


@dataclass(frozen=True)
class Offload:
    """Starts to copy a tensor to the `nbytes` at `offset`. Gives the work, and a ticket for it.

    A tensor whose size depends on data may have outgrown its place. It then stays on the device,
    as its own ticket.
    """

    offset: int
    nbytes: int

    __name__ = "offload"

    def __call__(self, loan: Loan, x: Any) -> list[Any]:
        is_plain = isinstance(x, Tensor) and not x.is_conj() and not x.is_neg()
        if not is_plain or extent(x.shape, x.stride()) * x.element_size() > self.nbytes:
            return [Work.ready([]), x]
        pairs = list(loan.arena.beside(self.offset, _bytes_of(x)))
        loan.copies.append(work := copy_aside(x.device, "store", pairs))
        return [work, _Stored(self.offset, x.shape, x.stride(), x.dtype, x.device)]


def reload(loan: Loan, ticket: Any) -> list[Any]:
    """Starts to copy a tensor back. Gives the work, and the tensor that it fills."""
    if not isinstance(ticket, _Stored):
        return [Work.ready([]), ticket]
    x = torch.empty_strided(ticket.shape, ticket.stride, dtype=ticket.dtype, device=ticket.device)
    pairs = [(part, host) for host, part in loan.arena.beside(ticket.offset, _bytes_of(x))]
    loan.copies.append(work := copy_aside(x.device, "fetch", pairs))
    return [work, x]


def wait(work: Work, kept: Any, *_: Any) -> list[Any]:
    """Ends an offload or a reload, and passes on the ticket or the tensor that it gave.

    An offload's tensor is a further operand, so that a plan frees it only after this.
    """
    work.wait()
    return [kept]


def _bytes_of(x: Tensor) -> Tensor:
    """The memory of `x` as it lies, so that a copy needs no kernel and keeps any strides."""
    return x.as_strided((extent(x.shape, x.stride()),), (1,)).view(torch.uint8)
