"""Work on full matrices, dealt out so that no two ranks do the same.

In a round, each rank of a mesh takes at most one matrix. Every rank runs the same collectives on
rows of one padded width, whichever matrix is its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fshard.core import Layout
from fshard.distributed.transport.packing import filled, matching_views, slot_shape
from fshard.sharding import Sharded
from fshard.sharding.collectives import all_gather, all_to_all


def rounds(leaves: Sequence[Tensor | Sharded]) -> Iterator[list[int]]:
    """The positions of the leaves of each round. Like sizes go together, to waste least."""
    groups: dict[tuple[int, object], list[int]] = {}
    for i, x in sorted(enumerate(leaves), key=lambda item: -math.prod(item[1].shape)):
        at = x.layout if isinstance(x, Sharded) else None
        groups.setdefault((at.mesh.size, (at.mesh, at.shards)) if at else (1, None), []).append(i)
    for (ranks, _), places in groups.items():
        yield from (places[i : i + ranks] for i in range(0, len(places), ranks))


def on_full_matrices(
    fn: Callable[[Tensor], Tensor], parts: Sequence[Tensor], like: Sequence[Tensor | Sharded]
) -> list[Tensor]:
    """The shard of `fn(matrix)` for each shard in `parts`, one round laid out as `like`."""
    leaves = [x for x in like if isinstance(x, Sharded)]
    if not leaves:
        return list(map(fn, parts))
    shards, replicas = leaves[0].layout.shards, leaves[0].layout.replicas
    parts = [x.to(shards.device) for x in parts]
    if shards.size == replicas.size == 1:
        return list(map(fn, parts))

    slots = [slot_shape(x.layout, x.shape) for x in leaves]
    width, first = max(map(math.prod, slots)), replicas.rank * shards.size
    padded = [_padded(x, slot) for x, slot in zip(parts, slots, strict=True)]
    # A replica with nothing to do sends an empty slice of a shard, so that backward reaches it too.
    rows = _rows(padded[first : first + shards.size] or [parts[0][:0]], shards.size, width)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    for own in leaves[first + shards.rank :][:1]:
        rows = _through(fn, rows, own.layout, own.shape)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    rows = all_gather(rows, replicas) if replicas.size > 1 else rows
    return [
        filled(rows[i, : math.prod(slot)].view(slot), x.shape)
        for i, (x, slot) in enumerate(zip(parts, slots, strict=True))
    ]


def _padded(x: Tensor, shape: Sequence[int]) -> Tensor:
    return pad(x, (0, shape[1] - x.shape[1], 0, shape[0] - x.shape[0]))


def _rows(parts: Sequence[Tensor], count: int, width: int) -> Tensor:
    rows = torch.stack([pad(x.reshape(-1), (0, width - x.numel())) for x in parts])
    return rows if len(parts) == count else pad(rows, (0, 0, 0, count - len(parts)))


def _through(
    fn: Callable[[Tensor], Tensor], rows: Tensor, layout: Layout, shape: Sequence[int]
) -> Tensor:
    """The rows of `fn` of the matrix that `rows` hold."""
    slot = slot_shape(layout, shape)

    def views(full: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        return matching_views(layout, full, rows[:, : math.prod(slot)].unflatten(1, slot))

    full, results = rows.new_empty(shape), torch.zeros_like(rows)
    count = len(views(full, rows))
    # Autograd refuses a write through a view that was taken before an earlier write to its base.
    for i in range(count):
        Tensor.copy_(*views(full, rows)[i])
    full = fn(full)
    for i in range(count):
        Tensor.copy_(*views(full, results)[i][::-1])
    return results
