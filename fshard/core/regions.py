"""How the shards of one tensor under two layouts overlap."""

from collections.abc import Sequence

from fshard.core.layout import Layout
from fshard.core.mesh import coordinates

Index = tuple[slice, ...]


def contains(outer: Layout, inner: Layout) -> bool:
    """Whether every rank's shard under `outer` includes its shard under `inner`."""

    def axes(layout: Layout, dim: int) -> list[str]:
        return [a for a, d in layout.placements if d == dim and layout.mesh[a].size > 1]

    pairs = ((axes(outer, dim), axes(inner, dim)) for _, dim in outer.placements)
    return all(second[: len(first)] == first for first, second in pairs)


def common(full: Sequence[int], a: Layout, a_rank: int, b: Layout, b_rank: int) -> Index:
    """The part of one rank's shard under `a` that another holds under `b`. Ranks are the job's."""
    pairs = zip(_spans(a, full, a_rank), _spans(b, full, b_rank), strict=True)
    return tuple(slice(max(y.start - x.start, 0), max(y.stop - x.start, 0)) for x, y in pairs)


def _spans(layout: Layout, full: Sequence[int], rank: int) -> list[range]:
    here, place = coordinates(layout.mesh.world.axes, rank), 0
    for axis, size in layout.shards.axes:
        place = place * size + here[axis]
    spans = [range(length) for length in full]
    for dim, start, length in layout.block(full, place):
        spans[dim] = range(start, start + length)
    return spans
