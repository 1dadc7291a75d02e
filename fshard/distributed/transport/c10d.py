"""The transport by the backend's own collectives: best on NCCL, and for any all-reduce.

They take one buffer, with a row for each rank. Packing a whole bucket so would copy every weight
and gradient once more, and sending each tensor alone would pay a ring's latency for every bias. So
a large tensor that is in rows already travels alone, where it lies, and the rest are packed. All
of a bucket's messages go in one launch. Only shapes and layouts decide which is which, since
strides and dtypes may differ between ranks.
"""

import functools
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllreduceCoalescedOptions, ReduceScatterOptions

from fshard.core import packing
from fshard.core.comm_op import LATENCY_BYTES, CommOp
from fshard.core.packing import ALIGNMENT, Slot
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport.base import Work, waiting
from fshard.utils import torch_compat
from fshard.utils.tensors import as_bytes, summable

_FEW_HOPS = 32
"""Packing is not worth its kernels where it would save no more hops of a ring than this."""
_TOGETHER = {
    "all_gather": ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    "reduce_scatter": ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    "all_reduce": ("allreduce_coalesced",),
}
"""A process group's method that sends several messages. torch 2.13 renamed two, and those below."""
_ALONE: dict[str, Any] = {
    "all_gather": getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor,
    "reduce_scatter": getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor,
    "all_reduce": dist.all_reduce,
    "all_to_all": dist.all_to_all_single,
}


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    on_gpus = comm.mesh.device.type != "cpu" and comm.mesh.size > 1
    return comm.kind == "all_reduce" or (on_gpus and comm.kind in _KINDS)


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    return (_terms if comm.ordered else _KINDS[comm.kind])(comm, xs)


def is_summed_by_owner(comm: CommOp) -> bool:
    """Whether a reduction's terms go straight to the rank that sums them, and not around a ring.

    NCCL's ring adds in the dtype that it sends, so 16-bit floats must travel it as float32. Going
    straight halves their bytes. But between hosts of GPUs it would cost more than it saves, since a
    ring adds up a host's terms before they cross the network.
    """
    mesh, hosts = comm.mesh, connections(comm.mesh).hosts
    if comm.ordered or comm.dtype not in (torch.bfloat16, torch.float16):
        return comm.ordered
    return mesh.device.type == "cpu" or all(
        hosts[i] == hosts[mesh.world.rank] for i in mesh.members
    )


def sent_dtype(comm: CommOp) -> torch.dtype:
    scatters_by_ring = comm.kind == "reduce_scatter" and not is_summed_by_owner(comm)
    return summable(comm.dtype) if scatters_by_ring or comm.kind == "all_reduce" else comm.dtype


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    dtype, ranks = sent_dtype(comm), comm.mesh.size
    if comm.is_ragged:
        return 0
    if comm.kind == "all_reduce":
        uncopied = comm.mesh.device.type != "cpu" and dtype == comm.dtype
        return 0 if uncopied else sum(math.prod(x.shape) for x in operands) * dtype.itemsize
    slots, alone, packed = _messages(comm, operands)
    count = ranks * packing.width([slots[i] for i in packed], dtype)
    if comm.kind != "all_gather":
        copied = (slots[i] for i in alone if slots[i].padding or operands[i].dtype != dtype)
        count += ranks * sum(slot.numel for slot in copied)
    nbytes = count * dtype.itemsize
    if comm.ordered:  # Where the terms arrive, unless that is in the results.
        copied = (s for i, s in enumerate(slots) if i in packed or s.own != s.shape)
        return nbytes + ranks * sum(slot.numel for slot in copied) * dtype.itemsize
    if comm.kind == "reduce_scatter" and is_summed_by_owner(comm):  # The terms, and their sums.
        nbytes += sum(s.numel for s in slots) * (ranks * dtype.itemsize + torch.float32.itemsize)
    return nbytes * (2 if comm.kind == "all_to_all" else 1)


def padding_bytes(comm: CommOp, operands: Sequence[Any]) -> list[int]:
    """If shards are uneven, a gather's or a reduction's results keep the room of even ones."""
    slots = map(Slot.of, comm.layouts, comm.global_shapes(operands))
    if comm.kind == "all_gather":
        return [s.padding * math.prod(s.full[1:]) * comm.dtype.itemsize for s in slots]
    return [(s.numel - math.prod(s.own)) * comm.dtype.itemsize for s in slots]


def _messages(comm: CommOp, operands: Sequence[Any]) -> tuple[list[Slot], list[int], list[int]]:
    """Each tensor's slot, the places of those that travel alone, and those of the others."""
    slots = list(map(Slot.of, comm.layouts, comm.global_shapes(operands)))
    itemsize = sent_dtype(comm).itemsize

    def is_large(slot: Slot) -> bool:
        nbytes = slot.numel * itemsize
        return nbytes >= LATENCY_BYTES and not nbytes % ALIGNMENT and comm.kind != "all_to_all"

    packed = [i for i, slot in enumerate(slots) if not (slot.is_leading and is_large(slot))]
    hops = (len(packed) - 1) * comm.mesh.size
    by_owner = comm.kind == "reduce_scatter" and is_summed_by_owner(comm)
    few = not hops if comm.kind == "all_to_all" or by_owner else hops <= _FEW_HOPS
    if few and all(slots[i].is_leading for i in packed):
        packed = []
    return slots, sorted({*range(len(slots))}.difference(packed)), packed


def _launch(comm: CommOp, *buffers: Sequence[Tensor], how: Any = None) -> Work:
    """`buffers` are the messages' results, and then their operands unless those are the same."""
    group, columns = process_group(comm.mesh), [[x for x in xs if x.numel()] for xs in buffers]
    if len(columns[0]) > 1:
        send = next(getattr(group, name) for name in _TOGETHER[comm.kind] if hasattr(group, name))
        calls = [(*columns, *([] if how is None else [_options(comm, how)]))]
    else:
        reducing = {} if how is None else {"op": how}
        send = functools.partial(_ALONE[comm.kind], group=group, async_op=True, **reducing)
        calls = list(zip(*columns, strict=True))
    connections(comm.mesh).lose_step()
    return waiting(comm.mesh, [(None, send(*arguments)) for arguments in calls], buffers)


def _options(comm: CommOp, how: Any) -> Any:
    whole = comm.kind == "all_reduce"
    options = AllreduceCoalescedOptions() if whole else ReduceScatterOptions()
    options.reduceOp = how
    return options


def _all_gather(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    (slots, alone, packed), rank = _messages(comm, xs), comm.mesh.rank
    fulls = [x.new_empty(s.padded_shape, dtype=comm.dtype) for x, s in zip(xs, slots, strict=True)]
    buffers = [fulls[i] for i in alone]
    sent = [fulls[i].narrow(0, rank * slots[i].shape[0], slots[i].shape[0]) for i in alone]
    own, small = list(sent), [slots[i] for i in packed]
    if packed:
        rows = fulls[0].new_empty(comm.mesh.size, packing.width(small, comm.dtype))
        buffers.append(rows.view(-1))
        sent.append(rows[rank])
        own += packing.cut(sent[-1], small)
    shards = [xs[i] for i in alone + packed]
    packing.copy_all(list(map(packing.filled, own, (x.shape for x in shards))), shards)

    def finish() -> list[Tensor]:
        if packed:
            packing.unpack(rows, small, [fulls[i] for i in packed])
        return list(map(Slot.unpadded, slots, fulls))

    if comm.dtype not in packing.USUAL:
        buffers, sent = list(map(as_bytes, buffers)), list(map(as_bytes, sent))
    return _launch(comm, buffers, sent).then(finish)


def _reduce_scatter(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    (slots, alone, packed), dtype = _messages(comm, xs), sent_dtype(comm)
    sent = packing.in_rows([xs[i] for i in alone], [slots[i] for i in alone], dtype)
    wide = summable(comm.dtype)
    totals = [xs[i].new_empty(slots[i].shape, dtype=wide) for i in alone]
    sums, small = list(totals), [slots[i] for i in packed]
    if packed:
        sent.append(packing.pack([xs[i] for i in packed], small, dtype).view(-1))
        totals.append(sent[-1].new_empty(packing.width(small, dtype), dtype=wide))
        sums = _in_order(sums + packing.cut(totals[-1], small), alone + packed)
    if is_summed_by_owner(comm):
        how, summing = dist.ReduceOp.SUM, _sum_by_owner(comm, totals, sent)
    else:
        how = _operation(comm)
        summing = _launch(comm, _as_reals(totals), _as_reals(sent), how=how)

    def finish() -> list[Tensor]:
        _divide(comm, sums, how)
        parts = map(packing.filled, sums, (slot.own for slot in slots))
        return [packing.separate(x, comm.dtype) for x in parts]

    return summing.then(finish)


def _sum_by_owner(comm: CommOp, totals: Sequence[Tensor], sent: Sequence[Tensor]) -> Work:
    """Fills each of `totals` with the sum of this rank's row in every rank's `sent`."""
    terms, arriving = _send_to_owners(comm, sent)

    def finish() -> list[Tensor]:
        for total, box in zip(totals, terms, strict=True):
            torch.sum(box.view(comm.mesh.size, *total.shape), 0, dtype=total.dtype, out=total)
        return []

    return arriving.then(finish)


def _terms(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """An ordered reduce-scatter."""
    (slots, alone, packed), ranks = _messages(comm, xs), comm.mesh.size
    sent = packing.in_rows([xs[i] for i in alone], [slots[i] for i in alone], comm.dtype)
    small = [slots[i] for i in packed]
    if packed:
        sent.append(packing.pack([xs[i] for i in packed], small, comm.dtype))
    boxes, arriving = _send_to_owners(comm, sent)

    def finish() -> list[Tensor]:
        rows = [box.view(ranks, *slots[i].shape) for box, i in zip(boxes, alone, strict=False)]
        rows = _in_order(rows + (packing.cut(boxes[-1], small) if packed else []), alone + packed)
        parts = map(packing.filled, rows, ((ranks, *slot.own) for slot in slots))
        return [packing.separate(x, comm.dtype) for x in parts]

    return arriving.then(finish)


def _send_to_owners(comm: CommOp, sent: Sequence[Tensor]) -> tuple[list[Tensor], Work]:
    """For each of `sent`, a tensor in which this rank's row of every rank's will arrive."""
    group, boxes = process_group(comm.mesh), list(map(torch.empty_like, sent))
    connections(comm.mesh).lose_step()
    works = [
        (None, dist.all_to_all_single(as_bytes(box), as_bytes(rows), group=group, async_op=True))
        for box, rows in zip(boxes, sent, strict=True)
        if rows.numel()
    ]
    return boxes, waiting(comm.mesh, works, sent)


def _in_order(xs: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    return [xs[i] for i in sorted(range(len(xs)), key=places.__getitem__)]


def _operation(comm: CommOp) -> Any:
    """NCCL's mean scales each term first. That gives the sum's own bits only for a power of two."""
    ranks = comm.mesh.size
    exact = comm.mesh.device.type != "cpu" and ranks > 1 and not ranks & (ranks - 1)
    if comm.mean and exact and comm.dtype.is_floating_point and set(comm.divisors) == {ranks}:
        return dist.ReduceOp.AVG
    return dist.ReduceOp.MAX if comm.maximum else dist.ReduceOp.SUM


def _divide(comm: CommOp, sums: list[Tensor], how: Any) -> None:
    if comm.mean and how != dist.ReduceOp.AVG:
        torch_compat.foreach_div_(sums, comm.divisors)


def _as_reals(xs: list[Tensor]) -> list[Tensor]:
    return list(map(torch.view_as_real, xs)) if xs[0].is_complex() else xs


def _all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    (slots, _, packed), results = _messages(comm, xs), [x.new_empty(x.shape) for x in xs]
    if packed:
        boxes = torch.empty_like(rows := packing.pack(xs, slots, comm.dtype))
    else:
        (boxes,), (rows,) = results, packing.in_rows(xs, slots, comm.dtype)

    def finish() -> list[Tensor]:
        if packed:
            packing.unpack(boxes, slots, results)
        return results

    return _launch(comm, [as_bytes(boxes)], [as_bytes(rows)]).then(finish)


def _ragged_all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    (x, counts), mesh, dim = xs, comm.mesh, comm.layouts[0].placements[0][1]
    rows = x.movedim(dim, 0).resolve_conj().resolve_neg().contiguous()  # `vmap` adds leading dims.
    sent, received = counts.tolist()
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    width = math.prod(rows.shape[1:]) * rows.itemsize
    sizes = [n * width for n in received], [n * width for n in sent]
    buffers, group = (as_bytes(arrived), as_bytes(rows)), process_group(mesh)
    connections(mesh).lose_step()
    work = dist.all_to_all_single(*buffers, *sizes, group=group, async_op=True)

    def finish() -> list[Tensor]:
        return [packing.separate(arrived.movedim(0, dim), comm.dtype), counts.flip(0)]

    return waiting(mesh, [(None, work)], buffers).then(finish)


def _all_reduce(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, dtype, how = comm.mesh, summable(comm.dtype), _operation(comm)
    on_cpu = mesh.device.type == "cpu"
    large = math.inf if on_cpu else LATENCY_BYTES * mesh.size
    messages = [[i] for i, x in enumerate(xs) if x.nbytes >= large]
    messages += filter(None, [[i for i, x in enumerate(xs) if x.nbytes < large]])
    flats = [torch.cat([xs[i].reshape(-1) for i in places]).to(dtype) for places in messages]
    ordered = comm.maximum and dtype.is_floating_point
    if ordered:
        sent = [_reorder_negatives(x.masked_fill_(x.isnan(), math.nan)) for x in flats]
    else:
        sent = _as_reals(flats)

    def total() -> list[Tensor]:
        for flat in flats if ordered else ():
            _reorder_negatives(flat)
        counts = ([xs[i].numel() for i in places] for places in messages)
        pieces = [piece for flat, n in zip(flats, counts, strict=True) for piece in flat.split(n)]
        pieces = _in_order(pieces, list(chain(*messages)))
        sums = [piece.view(x.shape) for piece, x in zip(pieces, xs, strict=True)]
        _divide(comm, sums, how)
        if not on_cpu:
            return [packing.separate(x, comm.dtype) for x in sums]
        sums = [x.to(comm.dtype, copy=True) for x in sums]
        flats[0].untyped_storage().resize_(0)  # Gloo's thread would free it when next scheduled.
        return sums

    if mesh.size == 1:
        return Work(total)
    return _launch(comm, sent, how=how).then(total)


def _reorder_negatives(x: Tensor) -> Tensor:
    """Rewrites floats in place as integers of the same order, with NaN last; or turns those back.

    A backend's maximum of floats keeps or drops a NaN by the order in which ranks meet.
    """
    bits = x.view(torch.int64 if x.itemsize == 8 else torch.int32)
    return bits.copy_(torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits))


_KINDS = {
    f.__name__[1:]: f
    for f in (_all_gather, _reduce_scatter, _all_reduce, _all_to_all, _ragged_all_to_all)
}
