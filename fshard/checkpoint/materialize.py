"""Making this rank's shard of a tensor that it never holds in full."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.distributed import host_memory
from fshard.sharding.sharded import Sharded

Fill = Callable[[Tensor, Sequence[int]], None]
"""Writes into a tensor the slice of the full one that has its shape and begins at some offsets."""


def filled(like: Any, layout: Layout, fill: Fill) -> Sharded:
    """A value with the global shape and dtype of `like`, in fresh memory as `layout` says."""
    with torch.inference_mode(False):
        blank = torch.empty(layout.local_shape(like.shape), dtype=like.dtype, device="meta")
        part = host_memory.allocate(blank, layout)
        fill(part, layout.offsets(len(like.shape)))
    host_memory.release(part)
    return Sharded(part, layout)


def box(x: Tensor, offsets: Sequence[int], shape: Sequence[int]) -> Tensor:
    return x[tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))]


def copier(full: Callable[[], Tensor]) -> Fill:
    """Fills from a tensor that is made in full for the purpose, and then dropped."""

    def fill(out: Tensor, offsets: Sequence[int]) -> None:
        out.copy_(box(full().detach(), offsets, out.shape))

    return fill
