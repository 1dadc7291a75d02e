"""A full tensor as its ranks' slots of equal size, by a number of views that ranks do not change.

Each slot has the shape of rank 0's shard, which is the largest. Along one axis, `torch.chunk` gives
some full chunks and at most one short one, so each axis at most doubles the views.
"""

from collections.abc import Sequence

from torch import Tensor

from fshard.core import Layout


def slot_shape(layout: Layout, full: Sequence[int]) -> tuple[int, ...]:
    shape = list(full)
    for dim, _, length in layout.block(full, 0):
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
