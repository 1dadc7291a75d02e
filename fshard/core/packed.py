"""All-gather and reduce-scatter of a bucket of small, evenly cut tensors, on gloo.

For these the cost is in Python, so this takes the fewest calls per tensor that torch allows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.core import exchange, private
from fshard.core.exchange import Pending
from fshard.core.move import Move


def suits(move: Move, xs: Sequence[Tensor]) -> bool:
    if len(xs) < 2 or move.mesh.size < 2 or move.kind not in KINDS:
        return False
    if move.kind == "reduce_scatter" and move.dtype.itemsize < 4:
        return False
    limit = exchange.DIRECT_BYTES * (move.mesh.size if move.kind == "reduce_scatter" else 1)
    return all(at.is_even for at in move.layouts) and all(0 < x.nbytes < limit for x in xs)


def _all_gather(move: Move, xs: Sequence[Tensor]) -> Pending:
    mesh, row = move.mesh, [private.flatten_tensors(xs)]
    boxes = {rank: [torch.empty_like(row[0])] for rank in range(mesh.size) if rank != mesh.rank}
    arrived = exchange.exchange(mesh, dict.fromkeys(boxes, row), boxes)
    wholes = [x.new_empty(shape) for x, shape in zip(xs, move.wholes(xs), strict=True)]

    def finish() -> list[Tensor]:
        columns = [
            private.unflatten_tensors(boxes[rank][0], xs) if rank in boxes else xs
            for rank in range(mesh.size)
        ]
        for layout, whole, *parts in zip(move.layouts, wholes, *columns, strict=True):
            torch.cat(parts, layout.splits[0][1], out=whole)
        return wholes

    return arrived.then(finish)


def _reduce_scatter(move: Move, xs: Sequence[Tensor]) -> Pending:
    mesh = move.mesh
    chunks = [x.chunk(mesh.size, at.splits[0][1]) for at, x in zip(move.layouts, xs, strict=True)]
    parts = dict(enumerate(zip(*chunks, strict=True)))
    own = parts.pop(mesh.rank)
    rows = {rank: [private.flatten_tensors(theirs)] for rank, theirs in parts.items()}
    boxes = {rank: [torch.empty_like(row[0])] for rank, row in rows.items()}
    arrived = exchange.exchange(mesh, rows, boxes)
    results = [x.new_empty(x.shape) for x in own]

    def finish() -> list[Tensor]:
        (total,), *others = boxes.values()
        for (term,) in others:
            total += term
        for x, term, result in zip(
            own, private.unflatten_tensors(total, own), results, strict=True
        ):
            torch.add(x, term, out=result)
        if move.mean:
            private.foreach_div_(results, mesh.size)
        return results

    return arrived.then(finish)


KINDS = {"all_gather": _all_gather, "reduce_scatter": _reduce_scatter}
