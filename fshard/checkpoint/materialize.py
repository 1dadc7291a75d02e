"""Making this rank's part of a tensor that it never holds whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.distributed import host_memory
from fshard.sharding.sharded import Sharded

Fill = Callable[[Tensor, Sequence[int]], None]
"""Writes into a tensor the box of the whole that has its shape and begins at the given corner."""


def filled(like: Any, layout: Layout, fill: Fill) -> Sharded:
    """A value with the whole shape and dtype of `like`, in fresh memory where `layout` rests."""
    corner = [0] * len(like.shape)
    for dim, start, _ in layout.block(like.shape):
        corner[dim] = start
    with torch.inference_mode(False):
        blank = torch.empty(layout.local_shape(like.shape), dtype=like.dtype, device="meta")
        part = host_memory.allocate(blank, layout)
        fill(part, corner)
    host_memory.release(part)
    return Sharded(part, layout)


def box(x: Tensor, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]


def copier(whole: Callable[[], Tensor]) -> Fill:
    """Fills from a tensor that is made whole for the purpose, and then dropped."""

    def fill(out: Tensor, corner: Sequence[int]) -> None:
        out.copy_(box(whole().detach(), corner, out.shape))

    return fill
