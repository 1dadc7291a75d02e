"""Starts a `CommOp` on real tensors. Results are always fresh and contiguous.

Gloo's own all-gather and reduce-scatter go through full-size temporaries, and the latter sends
twice the bytes that it needs to. There we exchange the pieces point to point, through shared
memory if the ranks have it.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh, World
from fshard.core.summation import summable
from fshard.distributed import transfers
from fshard.distributed.consistency import Fingerprint
from fshard.distributed.groups import process_group
from fshard.distributed.transport import c10d, shared_memory
from fshard.distributed.transport.p2p import DIRECT_BYTES, ByPeer, Work, exchange, waiting
from fshard.utils import torch_compat
from fshard.utils.errors import listing


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """Begins `comm`. The operands must not change until the result has been called."""
    if not torch_compat.profiler_enabled():
        return _start(comm, xs)
    leaves = "" if comm.is_plain else listing((layout.path for layout in comm.layouts), 3)
    # In an exported trace, a quote breaks the JSON, and a name beyond ASCII becomes "unknown".
    leaves = re.sub(r"[^\w .,/-]", "_", leaves, flags=re.ASCII)
    with record_function(f"fshard::{comm.kind} start {leaves}".rstrip()):
        pending = _start(comm, xs)

    def finish() -> list[Tensor]:
        with record_function(f"fshard::{comm.kind} wait {leaves}".rstrip()):
            return pending.wait()

    return Work(finish)


def _start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    if comm.is_transfer:
        return transfers.start(comm, xs)
    natively = c10d.carries(comm)
    if not natively:  # Packing casts as it copies.
        xs = [x if x.dtype == comm.dtype else x.to(comm.dtype) for x in xs]
    world = comm.mesh.world
    begun, world.begun = world.begun, -1 - world.rank
    try:
        pending = (c10d.KINDS if natively else _KINDS)[comm.kind](comm, xs)
    except RuntimeError:  # torch could not make a buffer, so nothing has been sent.
        world.begun = begun
        raise
    world.begun = begun + 1
    return pending


def connect(meshes: Iterable[Mesh]) -> None:
    """Makes the process groups of `meshes`. Call it just after the ranks agree."""
    for mesh in meshes:
        if mesh.size > 1:
            process_group(mesh)


def progress(world: World) -> Fingerprint:
    """Ranks that were interrupted at different points would pair off the wrong messages."""
    subject = "the count of collectives begun (if a step was interrupted, restart the job)"
    return subject, str(world.begun)


def _parts(comm: CommOp, fulls: Sequence[Tensor]) -> dict[int, Sequence[Tensor]]:
    """For each rank, views of what it holds of each full tensor."""
    ranks = comm.mesh.size
    columns = [
        x.chunk(ranks, at.placements[0][1])
        if at.is_even
        else [at.local_view(x, i) for i in range(ranks)]
        for at, x in zip(comm.layouts, fulls, strict=True)
    ]
    return dict(enumerate(zip(*columns, strict=True)))


def _all_gather(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh = comm.mesh
    fulls = [x.new_empty(shape) for x, shape in zip(xs, comm.global_shapes(xs), strict=True)]
    parts = _parts(comm, fulls)
    own = parts.pop(mesh.rank)

    def place(arrivals: ByPeer) -> None:
        for peer, tensors in arrivals.items():
            torch_compat.foreach_copy_(parts[peer], tensors)

    if shared_memory.carries(mesh, fulls):
        arrived = shared_memory.send(mesh, dict.fromkeys(parts, xs), parts, place)
    else:
        arrived = exchange(mesh, dict.fromkeys(parts, xs), parts)
    torch_compat.foreach_copy_(own, xs)
    return arrived.then(lambda: fulls)


def _reduce_scatter(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, parts = comm.mesh, _parts(comm, xs)
    own = parts.pop(mesh.rank)
    if not parts:
        return Work.ready([x.clone(memory_format=torch.contiguous_format) for x in own])
    results = [x.new_empty(x.shape) for x in own]

    def total(arrivals: ByPeer) -> list[Tensor]:
        first, *others = arrivals.values()
        wide = summable(comm.dtype)
        if narrow := wide != comm.dtype:
            sums = [x.to(wide) for x in first]
            for terms in (own, *others):
                for out, x in zip(sums, terms, strict=True):
                    out.add_(x.to(wide))
        else:
            sums = results
            for theirs, ours, out in zip(first, own, sums, strict=True):
                torch.add(theirs, ours, out=out)
            for terms in others:
                torch_compat.foreach_add_(sums, terms)
        if comm.mean:
            torch_compat.foreach_div_(sums, mesh.size)
        if narrow:
            torch_compat.foreach_copy_(results, sums)
        return results

    if shared_memory.carries(mesh, xs):
        return shared_memory.send(mesh, parts, dict.fromkeys(parts, own), total).then(
            lambda: results
        )
    boxes = {
        peer: [x.new_empty(x.shape) for x in own] if i else results for i, peer in enumerate(parts)
    }
    return exchange(mesh, parts, boxes).then(lambda: total(boxes))


def _all_reduce(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh = comm.mesh
    flat = torch.cat([x.reshape(-1) for x in xs]).to(summable(comm.dtype))
    works = []
    if mesh.size > 1 and flat.numel():
        works = [(None, dist.all_reduce(flat, group=process_group(mesh), async_op=True))]

    def total() -> list[Tensor]:
        pieces = (flat.div_(mesh.size) if comm.mean else flat).split([x.numel() for x in xs])
        return [p.view(x.shape).to(comm.dtype, copy=True) for p, x in zip(pieces, xs, strict=True)]

    return waiting(mesh, works).then(total)


def _all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, results = comm.mesh, [x.new_empty(x.shape) for x in xs]
    sends, boxes = _parts(comm, xs), _parts(comm, results)
    torch_compat.foreach_copy_(boxes.pop(mesh.rank), sends.pop(mesh.rank))
    return exchange(mesh, sends, boxes).then(lambda: results)


def _ppermute(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, results = comm.mesh, [x.new_zeros(x.shape) for x in xs]
    sends = {to: xs for source, to in comm.pairs if source == mesh.rank}
    boxes = {source: results for source, to in comm.pairs if to == mesh.rank}
    if mesh.rank in sends:
        torch_compat.foreach_copy_(boxes.pop(mesh.rank), sends.pop(mesh.rank))
    return exchange(mesh, sends, boxes).then(lambda: results)


_KINDS: dict[str, Callable[[CommOp, Sequence[Tensor]], Work]] = {
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
}


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    """About how much memory `comm` holds while in flight, beyond its operands and results.

    On the CPU that is over sockets, so that a plan is the same wherever its ranks run.
    """
    ranks, sizes = comm.mesh.size, comm.sizes(operands)
    if comm.is_transfer or (ranks == 1 and comm.kind != "all_reduce"):
        return 0
    if comm.kind == "all_reduce":
        return sum(math.prod(x.shape) for x in operands) * summable(comm.dtype).itemsize
    if c10d.carries(comm):
        return c10d.scratch_bytes(comm, operands)
    casts = sum(n // ranks for n, x in zip(sizes, operands, strict=True) if x.dtype != comm.dtype)
    small = [n for n in sizes if n // ranks < DIRECT_BYTES]
    copies = sum(small) if len(small) > 1 else 0
    if comm.kind == "all_gather":
        return casts + copies
    if comm.kind != "reduce_scatter":
        return 2 * copies * (ranks - 1) // ranks
    # The other peers' terms, and the wide sum of narrow ones with one widened term.
    wide = summable(comm.dtype)
    parts = ranks - 2 + (0 if wide == comm.dtype else 2 * wide.itemsize // comm.dtype.itemsize)
    return (sum(sizes) * parts + 2 * copies * (ranks - 1)) // ranks
