"""The transport by the backend's own collectives: best on NCCL, and for any all-reduce.

They need equal shards, so a bucket is packed into one row for each rank, in padded slots. The
host's work is a few strided copies for each tensor, whatever the number of ranks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.core import CommOp, summable
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport.base import Work, waiting
from fshard.distributed.transport.packing import filled, matching_views, slot_shape
from fshard.utils import as_bytes, torch_compat

# torch 2.13 renamed both.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_ALIGNMENT = 16
"""NCCL's kernels move this many bytes at once, if each rank's row begins at a multiple."""
FEW_RANKS = 8
"""Among so few, an all-to-all is best sent piece by piece, which needs no packing."""

Shapes = Sequence[Sequence[int]]


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    least = FEW_RANKS if comm.kind == "all_to_all" else 1
    on_gpus = comm.mesh.device.type != "cpu" and comm.mesh.size > least
    return comm.kind == "all_reduce" or (on_gpus and comm.kind in _KINDS)


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    return _KINDS[comm.kind](comm, xs)


def sent_dtype(comm: CommOp) -> torch.dtype:
    """NCCL adds in the dtype that it sends, so a reduction is widened first."""
    return summable(comm.dtype) if comm.kind in ("reduce_scatter", "all_reduce") else comm.dtype


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    fulls, dtype = comm.global_shapes(operands), sent_dtype(comm)
    if comm.kind == "all_reduce":
        return sum(math.prod(x.shape) for x in operands) * dtype.itemsize
    if _is_in_order(comm, fulls) and dtype == comm.dtype:
        return 0
    rows = comm.mesh.size * _width(_slot_shapes(comm, fulls), dtype) * dtype.itemsize
    return 2 * rows if comm.kind == "all_to_all" else rows


def _is_in_order(comm: CommOp, fulls: Shapes) -> bool:
    """Whether there is one full tensor, which is its ranks' equal shards, end to end."""
    (shape, *others), placements = fulls, comm.layouts[0].placements
    leading = all(dim == -len(shape) for _, dim in placements)
    return not others and leading and shape[0] % comm.mesh.size == 0


def _slot_shapes(comm: CommOp, fulls: Shapes) -> Shapes:
    return list(map(slot_shape, comm.layouts, fulls))


def _width(slots: Shapes, dtype: torch.dtype) -> int:
    count = sum(map(math.prod, slots))
    return count + -count % max(_ALIGNMENT // dtype.itemsize, 1)


def _slots(rows: Tensor, shapes: Shapes) -> list[Tensor]:
    """The slots that lie side by side in the last dim of `rows`."""
    counts = list(map(math.prod, shapes))
    *pieces, _ = rows.split_with_sizes([*counts, rows.shape[-1] - sum(counts)], -1)
    return [x.view((*x.shape[:-1], *shape)) for x, shape in zip(pieces, shapes, strict=True)]


def _views(comm: CommOp, fulls: Sequence[Tensor], rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    slots = _slots(rows, _slot_shapes(comm, [x.shape for x in fulls]))
    return [pair for pairs in map(matching_views, comm.layouts, fulls, slots) for pair in pairs]


def _packed(comm: CommOp, xs: Sequence[Tensor]) -> Tensor:
    """The rows of the full tensors `xs`. Their width must not depend on strides, which may differ
    between ranks."""
    ranks, dtype, shapes = comm.mesh.size, sent_dtype(comm), [x.shape for x in xs]
    if _is_in_order(comm, shapes):
        dense = xs[0].contiguous().to(dtype).resolve_conj().resolve_neg()
        return dense.view(ranks, dense.numel() // ranks)
    rows = xs[0].new_empty((ranks, _width(_slot_shapes(comm, shapes), dtype)), dtype=dtype)
    if rows.numel() > sum(x.numel() for x in xs):
        rows.zero_()  # The padding is dropped, but NCCL may be set to check it for NaN.
    for x, slots in _views(comm, xs, rows):
        slots.copy_(x)
    return rows


def _unpack(comm: CommOp, rows: Tensor, fulls: list[Tensor]) -> list[Tensor]:
    for x, slots in _views(comm, fulls, rows):
        x.copy_(slots)
    return fulls


def _launch(collective: Any, comm: CommOp, out: Tensor, x: Tensor) -> Work:
    connections(comm.mesh).lose_step()
    group = process_group(comm.mesh)
    works = [(None, collective(out, x, group=group, async_op=True))] if x.numel() else []
    return waiting(comm.mesh, works, buffers=(out, x))


def _all_gather(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, shapes = comm.mesh, comm.global_shapes(xs)
    fulls = [x.new_empty(shape, dtype=comm.dtype) for x, shape in zip(xs, shapes, strict=True)]
    slots, in_order = _slot_shapes(comm, shapes), _is_in_order(comm, shapes)
    if in_order:
        rows = fulls[0].view(mesh.size, xs[0].numel())
    else:
        rows = fulls[0].new_empty(mesh.size, _width(slots, comm.dtype))
    own = rows[mesh.rank]
    for slot, x in zip(_slots(own, slots), xs, strict=True):
        filled(slot, x.shape).copy_(x)
    arrived = _launch(_ALL_GATHER, comm, as_bytes(rows), as_bytes(own))
    return arrived.then(lambda: fulls if in_order else _unpack(comm, rows, fulls))


def _reduce_scatter(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    rows, slots = _packed(comm, xs), _slot_shapes(comm, [x.shape for x in xs])
    total, parts = rows.new_empty(rows.shape[1]), [blank.shape for blank in comm.results(xs)]

    def finish() -> list[Tensor]:
        _divide(comm, total, sums := _slots(total, slots))
        # A view would keep the whole bucket alive.
        return [
            x.to(comm.dtype, copy=x.numel() < len(total), memory_format=torch.contiguous_format)
            for x in map(filled, sums, parts)
        ]

    return _launch(_REDUCE_SCATTER, comm, _as_reals(total), _as_reals(rows)).then(finish)


def _divide(comm: CommOp, flat: Tensor, pieces: Sequence[Tensor]) -> None:
    """Turns sums into means, if `comm` asks. `pieces` are views of `flat`, one for each tensor."""
    if comm.mean and len(set(divisors := comm.divisors)) == 1:
        flat.div_(divisors[0])
    elif comm.mean:
        torch_compat.foreach_div_(list(pieces), divisors)


def _as_reals(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    rows, results = _packed(comm, xs), [x.new_empty(x.shape) for x in xs]
    in_order = _is_in_order(comm, [x.shape for x in xs])
    boxes = results[0] if in_order else torch.empty_like(rows)
    arrived = _launch(dist.all_to_all_single, comm, as_bytes(boxes), as_bytes(rows))
    return arrived.then(lambda: results if in_order else _unpack(comm, boxes, results))


def _all_reduce(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh = comm.mesh
    flat = torch.cat([x.reshape(-1) for x in xs]).to(summable(comm.dtype))
    ordered, works = comm.maximum and flat.is_floating_point(), []
    sent = _reorder_negatives(flat.masked_fill_(flat.isnan(), math.nan)) if ordered else flat
    if mesh.size > 1 and flat.numel():
        connections(mesh).lose_step()
        how = dist.ReduceOp.MAX if comm.maximum else dist.ReduceOp.SUM
        works = [(None, dist.all_reduce(sent, op=how, group=process_group(mesh), async_op=True))]

    def total() -> list[Tensor]:
        if ordered:
            _reorder_negatives(flat)
        _divide(comm, flat, pieces := flat.split([x.numel() for x in xs]))
        sums = [p.view(x.shape).to(comm.dtype, copy=True) for p, x in zip(pieces, xs, strict=True)]
        if works and flat.is_cpu:  # Gloo's thread would let go of it when it is next scheduled.
            flat.untyped_storage().resize_(0)
        return sums

    return waiting(mesh, works).then(total)


def _reorder_negatives(x: Tensor) -> Tensor:
    """Rewrites floats in place as integers of the same order, with NaN last; or turns those back.

    A backend's maximum of floats keeps or drops a NaN by the order in which ranks meet.
    """
    bits = x.view(torch.int64 if x.itemsize == 8 else torch.int32)
    return bits.copy_(torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits))


_KINDS = {f.__name__[1:]: f for f in (_all_gather, _reduce_scatter, _all_reduce, _all_to_all)}
