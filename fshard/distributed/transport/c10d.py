"""Collectives by the backend's own kernels, which is best on NCCL.

They need equal parts, so a bucket is packed into one row for each rank, in padded slots. The host's
work is a few strided copies for each tensor, whatever the number of ranks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.core.comm_op import Move
from fshard.core.summation import summable
from fshard.distributed.groups import process_group
from fshard.distributed.transport.p2p import Pending, as_bytes, waiting
from fshard.distributed.transport.packing import filled, matching_views, slot_shape

# torch 2.13 renamed both.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_ALIGNMENT = 16
"""NCCL's kernels move this many bytes at once, if each rank's row begins at a multiple."""
FEW_RANKS = 8
"""Among so few, an all-to-all is best sent piece by piece, which needs no packing."""

Shapes = Sequence[Sequence[int]]


def carries(move: Move) -> bool:
    least = FEW_RANKS if move.kind == "all_to_all" else 1
    return move.mesh.device.type != "cpu" and move.mesh.size > least and move.kind in KINDS


def wire_dtype(move: Move) -> torch.dtype:
    """NCCL adds in the dtype that it sends, so a reduction is widened first."""
    return summable(move.dtype) if move.kind == "reduce_scatter" else move.dtype


def scratch_bytes(move: Move, operands: Sequence[Any]) -> int:
    wholes, dtype = move.wholes(operands), wire_dtype(move)
    if _is_in_order(move, wholes) and dtype == move.dtype:
        return 0
    rows = move.mesh.size * _width(_slot_shapes(move, wholes), dtype) * dtype.itemsize
    return 2 * rows if move.kind == "all_to_all" else rows


def _is_in_order(move: Move, wholes: Shapes) -> bool:
    """Whether there is one whole tensor, which is its ranks' equal parts, end to end."""
    (shape, *others), splits = wholes, move.layouts[0].splits
    leading = all(dim == -len(shape) for _, dim in splits)
    return not others and leading and shape[0] % move.mesh.size == 0


def _slot_shapes(move: Move, wholes: Shapes) -> Shapes:
    return list(map(slot_shape, move.layouts, wholes))


def _width(slots: Shapes, dtype: torch.dtype) -> int:
    count = sum(map(math.prod, slots))
    return count + -count % max(_ALIGNMENT // dtype.itemsize, 1)


def _slots(rows: Tensor, shapes: Shapes) -> list[Tensor]:
    """The slots that lie side by side in the last dim of `rows`."""
    counts = list(map(math.prod, shapes))
    *pieces, _ = rows.split_with_sizes([*counts, rows.shape[-1] - sum(counts)], -1)
    return [x.view((*x.shape[:-1], *shape)) for x, shape in zip(pieces, shapes, strict=True)]


def _views(move: Move, wholes: Sequence[Tensor], rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    slots = _slots(rows, _slot_shapes(move, [x.shape for x in wholes]))
    return [pair for pairs in map(matching_views, move.layouts, wholes, slots) for pair in pairs]


def _packed(move: Move, xs: Sequence[Tensor]) -> Tensor:
    """The rows of the whole tensors `xs`."""
    ranks, dtype, shapes = move.mesh.size, wire_dtype(move), [x.shape for x in xs]
    if _is_in_order(move, shapes) and xs[0].is_contiguous():
        return xs[0].to(dtype).resolve_conj().resolve_neg().view(ranks, xs[0].numel() // ranks)
    rows = xs[0].new_empty((ranks, _width(_slot_shapes(move, shapes), dtype)), dtype=dtype)
    if rows.numel() > sum(x.numel() for x in xs):
        rows.zero_()  # The padding is dropped, but NCCL may be set to check it for NaN.
    for x, slots in _views(move, xs, rows):
        slots.copy_(x)
    return rows


def _unpack(move: Move, rows: Tensor, wholes: list[Tensor]) -> list[Tensor]:
    for x, slots in _views(move, wholes, rows):
        x.copy_(slots)
    return wholes


def _launch(collective: Any, move: Move, out: Tensor, x: Tensor) -> Pending:
    group = process_group(move.mesh)
    works = [(None, collective(out, x, group=group, async_op=True))] if x.numel() else []
    return waiting(move.mesh, works, holding=(out, x))


def _all_gather(move: Move, xs: Sequence[Tensor]) -> Pending:
    mesh, shapes = move.mesh, move.wholes(xs)
    wholes = [x.new_empty(shape, dtype=move.dtype) for x, shape in zip(xs, shapes, strict=True)]
    slots, in_order = _slot_shapes(move, shapes), _is_in_order(move, shapes)
    if in_order:
        rows = wholes[0].view(mesh.size, xs[0].numel())
    else:
        rows = wholes[0].new_empty(mesh.size, _width(slots, move.dtype))
    own = rows[mesh.rank]
    for slot, x in zip(_slots(own, slots), xs, strict=True):
        filled(slot, x.shape).copy_(x)
    arrived = _launch(_ALL_GATHER, move, as_bytes(rows), as_bytes(own))
    return arrived.then(lambda: wholes if in_order else _unpack(move, rows, wholes))


def _reduce_scatter(move: Move, xs: Sequence[Tensor]) -> Pending:
    rows, slots = _packed(move, xs), _slot_shapes(move, [x.shape for x in xs])
    total, parts = rows.new_empty(rows.shape[1]), [blank.shape for blank in move.results(xs)]

    def finish() -> list[Tensor]:
        if move.mean:
            total.div_(move.mesh.size)
        # A view would keep the whole bucket alive.
        return [
            x.to(move.dtype, copy=x.numel() < len(total), memory_format=torch.contiguous_format)
            for x in map(filled, _slots(total, slots), parts)
        ]

    return _launch(_REDUCE_SCATTER, move, _as_reals(total), _as_reals(rows)).then(finish)


def _as_reals(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _all_to_all(move: Move, xs: Sequence[Tensor]) -> Pending:
    rows, results = _packed(move, xs), [x.new_empty(x.shape) for x in xs]
    in_order = _is_in_order(move, [x.shape for x in xs]) and rows.numel() == xs[0].numel()
    boxes = results[0] if in_order else torch.empty_like(rows)
    arrived = _launch(dist.all_to_all_single, move, as_bytes(boxes), as_bytes(rows))
    return arrived.then(lambda: results if in_order else _unpack(move, boxes, results))


KINDS = {"all_gather": _all_gather, "reduce_scatter": _reduce_scatter, "all_to_all": _all_to_all}
