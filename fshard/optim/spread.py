"""Work on whole matrices, dealt out so that no two ranks do the same.

In a round, each rank of a mesh takes at most one matrix. Every rank runs the same collectives on
rows of one padded width, whichever matrix is its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fshard.core.collectives import all_gather, all_to_all
from fshard.core.layout import Layout
from fshard.core.sharded import Sharded


def rounds(leaves: Sequence[Tensor | Sharded]) -> Iterator[list[int]]:
    """The positions of the leaves of each round. Like sizes go together, to waste least."""
    groups: dict[tuple[int, object], list[int]] = {}
    for i, x in sorted(enumerate(leaves), key=lambda item: -math.prod(item[1].shape)):
        at = x.layout if isinstance(x, Sharded) else None
        groups.setdefault((at.mesh.size, (at.mesh, at.shards)) if at else (1, None), []).append(i)
    for (ranks, _), places in groups.items():
        yield from (places[i : i + ranks] for i in range(0, len(places), ranks))


def on_wholes(
    fn: Callable[[Tensor], Tensor], parts: Sequence[Tensor], like: Sequence[Tensor | Sharded]
) -> list[Tensor]:
    """This rank's part of `fn(whole)`, for its `parts` of one round of wholes, cut as `like`."""
    leaves = [x for x in like if isinstance(x, Sharded)]
    if not leaves:
        return list(map(fn, parts))
    shards, replicas = leaves[0].layout.shards, leaves[0].layout.replicas
    parts = [x.to(shards.device) for x in parts]
    if shards.size == replicas.size == 1:
        return list(map(fn, parts))

    # Rank 0's part is never smaller than another's.
    width = max(x.layout.part(torch.empty(x.shape, device="meta"), 0).numel() for x in leaves)
    first = replicas.rank * shards.size
    # A replica with nothing to do sends an empty slice of a part, so that backward reaches it too.
    rows = _rows(parts[first : first + shards.size] or [parts[0][:0]], shards.size, width)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    for own in leaves[first + shards.rank :][:1]:
        whole = fn(_assembled(rows, own.layout, own.shape))
        rows = _rows([own.layout.part(whole, rank) for rank in range(len(rows))], len(rows), width)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    rows = all_gather(rows, replicas) if replicas.size > 1 else rows
    return [rows[i, : x.numel()].view(x.shape) for i, x in enumerate(parts)]


def _rows(parts: Sequence[Tensor], count: int, width: int) -> Tensor:
    rows = torch.stack([pad(x.reshape(-1), (0, width - x.numel())) for x in parts])
    return rows if len(parts) == count else pad(rows, (0, 0, 0, count - len(parts)))


def _assembled(rows: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
    whole = rows.new_empty(shape)
    for rank, row in enumerate(rows):
        part = layout.part(whole, rank)
        part.copy_(row[: part.numel()].view(part.shape))
    return whole
