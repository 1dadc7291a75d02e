"""All-gather and reduce-scatter by the backend's own collectives, which is best on NCCL.

They need equal parts, so each rank's pieces are packed into one row, padded to rank 0's.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.core import private
from fshard.core.exchange import Pending, as_bytes, waiting
from fshard.core.mesh import Mesh
from fshard.core.move import Move

# torch 2.13 renamed both.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def is_preferred(mesh: Mesh) -> bool:
    return mesh.device.type == "cuda"


def parts(move: Move, wholes: Sequence[Tensor]) -> dict[int, Sequence[Tensor]]:
    """For each rank, views of what it holds of each whole tensor."""
    ranks = move.mesh.size
    columns = [
        x.chunk(ranks, at.splits[0][1]) if at.is_even else [at.part(x, i) for i in range(ranks)]
        for at, x in zip(move.layouts, wholes, strict=True)
    ]
    return dict(enumerate(zip(*columns, strict=True)))


def summable(dtype: torch.dtype) -> torch.dtype:
    """A dtype that every backend can sum, and in which a sum of `dtype` has room."""
    if dtype in (torch.bool, torch.int16):
        return torch.int32
    narrow = dtype.is_floating_point and dtype.itemsize < 4 and dtype != torch.bfloat16
    return torch.float32 if narrow else dtype


def _is_in_order(move: Move, wholes: Sequence[Tensor]) -> bool:
    """Whether the one whole tensor is already its ranks' equal parts, end to end."""
    (x, *others), splits = wholes, move.layouts[0].splits
    leading = all(dim == -x.ndim for _, dim in splits)
    return not others and leading and x.is_contiguous() and len(x) % move.mesh.size == 0


def _slots(row: Tensor, widths: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    pieces = row.split_with_sizes(list(widths))
    return [piece[: x.numel()].view(x.shape) for piece, x in zip(pieces, like, strict=True)]


def _all_gather(move: Move, xs: Sequence[Tensor]) -> Pending:
    mesh = move.mesh
    wholes = [x.new_empty(shape) for x, shape in zip(xs, move.wholes(xs), strict=True)]
    targets = parts(move, wholes)
    widths = [x.numel() for x in targets[0]]
    in_order = _is_in_order(move, wholes)
    rows = wholes[0] if in_order else xs[0].new_empty(mesh.size * sum(widths))
    rows = rows.view(mesh.size, sum(widths))
    private.foreach_copy_(_slots(rows[mesh.rank], widths, xs), xs)
    if not rows.numel():
        return Pending.ready(wholes)
    work = _ALL_GATHER(as_bytes(rows), as_bytes(rows[mesh.rank]), group=mesh.group, async_op=True)

    def finish() -> list[Tensor]:
        if in_order:
            return wholes
        for rank, row in enumerate(rows):
            private.foreach_copy_(targets[rank], _slots(row, widths, targets[rank]))
        return wholes

    return waiting(mesh, [(None, work)]).then(finish)


def _reduce_scatter(move: Move, xs: Sequence[Tensor]) -> Pending:
    mesh, dtype = move.mesh, summable(move.dtype)
    sources = parts(move, xs)
    widths = [x.numel() for x in sources[0]]
    if _is_in_order(move, xs):
        rows = xs[0].to(dtype).resolve_conj()
    else:
        rows = xs[0].new_zeros((mesh.size, sum(widths)), dtype=dtype)
        for rank, row in enumerate(rows):
            private.foreach_copy_(_slots(row, widths, sources[rank]), sources[rank])
    total = rows.new_empty(sum(widths))
    slots = _slots(total, widths, sources[mesh.rank])
    works = []
    if total.numel():
        works = [(None, _REDUCE_SCATTER(total, rows.view(-1), group=mesh.group, async_op=True))]

    def finish() -> list[Tensor]:
        if move.mean:
            total.div_(mesh.size)
        return [slot.to(move.dtype, copy=len(slots) > 1) for slot in slots]

    return waiting(mesh, works).then(finish)


KINDS = {"all_gather": _all_gather, "reduce_scatter": _reduce_scatter}
