"""Full tensors as a row for each rank, with each tensor's shard in a slot of that row.

Each slot has the shape of rank 0's shard, which is the largest. Tensors that are split on their
first dim, as most are, are packed or unpacked by one kernel in all. Any other takes a few strided
copies, however many ranks there are: along one axis `torch.chunk` gives some full chunks and at
most one short one, so each axis at most doubles them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.utils import torch_compat

aten = torch.ops.aten

ALIGNMENT = 16
"""Kernels move this many bytes at once, if a buffer or a row begins at a multiple."""
USUAL = (torch.float32, torch.bfloat16, torch.float16)
"""The dtypes that every backend and kernel takes."""


class Slot(NamedTuple):
    layout: Layout
    full: tuple[int, ...]
    shape: tuple[int, ...]
    own: tuple[int, ...]
    """The shape of this rank's shard."""
    numel: int
    is_leading: bool
    """Whether the full tensor, once its end is padded, is its ranks' slots one after another."""
    padding: int
    """By how many entries of its first dim."""

    @staticmethod
    def of(layout: Layout, full: tuple[int, ...]) -> "Slot":
        cuts, ranks = layout.placements, layout.shards.size
        if len(cuts) == 1 and cuts[0][1] == -len(full) and not full[0] % ranks:  # The usual case.
            shape = own = full[0] // ranks, *full[1:]
        else:
            shape, own = slot_shape(layout, full), layout.local_shape(full)
        padding = ranks * shape[0] - full[0]
        first = all(dim == -len(full) for _, dim in cuts) and all(full)
        leading = first and (len(cuts) == 1 or not padding)
        return Slot(layout, full, shape, own, math.prod(shape), leading, padding if leading else 0)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self.full[0] + self.padding, *self.full[1:]

    def unpadded(self, x: Tensor) -> Tensor:
        return separate(x[: self.full[0]], x.dtype) if self.padding else x


def width(slots: Sequence[Slot], dtype: torch.dtype) -> int:
    """The length of a row."""
    count = sum(slot.numel for slot in slots)
    return count + -count % max(ALIGNMENT // dtype.itemsize, 1)


def cut(rows: Tensor, slots: Sequence[Slot]) -> list[Tensor]:
    """Views of the slots that lie side by side in the last dim of `rows`."""
    counts = [slot.numel for slot in slots]
    *pieces, _ = rows.split_with_sizes([*counts, rows.shape[-1] - sum(counts)], -1)
    return [x.view((*x.shape[:-1], *slot.shape)) for x, slot in zip(pieces, slots, strict=True)]


def separate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A part of a buffer as a contiguous tensor that autograd does not take for a view."""
    if x.dtype == dtype and x.is_contiguous() and not x.storage_offset() * x.itemsize % ALIGNMENT:
        alias: Tensor = aten._unsafe_view.default(x, x.shape)
        return alias
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def copy_all(outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    if all(x.dtype in USUAL for x in (*outs[:1], *xs)):
        torch_compat.foreach_copy_(outs, xs)
    else:
        for out, x in zip(outs, xs, strict=True):
            out.copy_(x)


def in_rows(xs: Sequence[Tensor], slots: Sequence[Slot], dtype: torch.dtype) -> list[Tensor]:
    """Each of `xs`, whose slots are leading, as rows of its own. It is copied only if need be."""
    results, copied, paddings = list(xs), dict[int, Tensor](), list[Tensor]()
    for i, (x, slot) in enumerate(zip(xs, slots, strict=True)):
        if slot.padding or x.dtype != dtype or not x.is_contiguous() or x.is_conj() or x.is_neg():
            results[i] = copied[i] = x.new_empty(slot.padded_shape, dtype=dtype)
        if slot.padding:
            copied[i], padding = results[i].split([len(x), slot.padding])
            paddings.append(padding)
    if copied:
        copy_all(list(copied.values()), [xs[i] for i in copied])
    if paddings:  # They are dropped, but NCCL may be set to check them for NaN.
        aten._foreach_zero_(paddings)
    return results


def pack(xs: Sequence[Tensor], slots: Sequence[Slot], dtype: torch.dtype) -> Tensor:
    """The rows of the full tensors `xs`, cast to `dtype`."""
    ranks = slots[0].layout.shards.size
    rows = xs[0].new_empty((ranks, width(slots, dtype)), dtype=dtype)
    if all(slot.is_leading for slot in slots) and _fit_one_kernel(xs, dtype):
        spare = rows.shape[1] - sum(slot.numel for slot in slots)
        pieces = [*xs, xs[0].new_zeros(ranks, spare)] if spare else xs
        aten._chunk_cat.out(pieces, 0, ranks, out=rows)
        return rows
    if rows.numel() > sum(x.numel() for x in xs):
        rows.zero_()
    for x, slot, views in zip(xs, slots, cut(rows, slots), strict=True):
        for part, view in matching_views(slot.layout, x, views):
            view.copy_(part)
    return rows


def _fit_one_kernel(xs: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """On anything else, CUDA's `_chunk_cat` goes through a temporary."""
    kinds = {(x.dtype, dtype) for x in xs}
    known = kinds in ({(dtype, dtype)}, {(torch.bfloat16, torch.float32)})
    return known and dtype.is_floating_point and all(x.is_contiguous() for x in xs)


def unpack(rows: Tensor, slots: Sequence[Slot], fulls: Sequence[Tensor]) -> None:
    """Fills `fulls`, which have their slots' padded shapes."""
    if all(slot.is_leading for slot in slots):
        counts, outs = [slot.numel for slot in slots], [x.view(len(rows), -1) for x in fulls]
        if spare := rows.shape[1] - sum(counts):
            counts, outs = [*counts, spare], [*outs, rows.new_empty(len(rows), spare)]
        torch.split_with_sizes_copy(rows, counts, 1, out=outs)
        return
    for x, slot, views in zip(fulls, slots, cut(rows, slots), strict=True):
        for part, view in matching_views(slot.layout, x[: slot.full[0]], views):
            part.copy_(view)


def slot_shape(layout: Layout, full: Sequence[int]) -> tuple[int, ...]:
    shape = list(full)
    for dim, _, length in layout.shard_bounds(full, 0):
        shape[dim] = length
    return tuple(shape)


def filled(slot: Tensor, part: Sequence[int]) -> Tensor:
    """The corner of `slot` that a shard of the shape `part` takes."""
    return slot if slot.shape == part else slot[tuple(map(slice, part))]


def matching_views(layout: Layout, full: Tensor, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of views, of `full` and of `slots`, that hold the same elements and cover `full`.

    `slots` has a row for each rank of `layout.shards`.
    """
    if not full.numel():
        return []
    if layout.is_even and full.is_contiguous() and layout.placements[0][1] == -full.ndim:
        return [(full.view(slots.shape), slots)]  # The usual case, at a tenth of the cost.
    sizes = [size for _, size in layout.shards.axes]
    pairs = [(full, slots.view(*sizes, *slots.shape[1:]))]
    for axis, (_, dim) in enumerate(layout.placements):
        pairs = [pair for x, slot in pairs for pair in _split(x, slot, axis, dim)]
    return [(x, filled(slot, x.shape)) for x, slot in pairs]


def _split(x: Tensor, slots: Tensor, axis: int, dim: int) -> list[tuple[Tensor, Tensor]]:
    """Cuts `dim` of `x` into a new dim at `axis`, where `slots` has its ranks already."""
    step = -(-x.shape[dim] // slots.shape[axis])
    full, short = divmod(x.shape[dim], step)
    runs = [(0, full, step), (full, 1, short)] if short else [(0, full, step)]
    return [
        (
            x.narrow(dim, first * step, count * length)
            .unflatten(dim, (count, length))
            .movedim(dim - 1, axis),
            slots.narrow(axis, first, count),
        )
        for first, count, length in runs
    ]
