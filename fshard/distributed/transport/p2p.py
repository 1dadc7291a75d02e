"""The transport that sends each rank's shard straight to each other rank.

Gloo's own all-gather and reduce-scatter go through full-size temporaries, and the latter sends
twice the bytes that it needs to.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import CommOp, Mesh, summable
from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.distributed.transport import exchange
from fshard.distributed.transport.base import Work
from fshard.distributed.transport.exchange import ByPeer
from fshard.utils import torch_compat

Lend = Callable[[Mesh, ByPeer, ByPeer, Callable[[ByPeer], object]], Work]
"""An exchange that needs no buffers to receive into, as `shared_memory.send` is."""


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    return comm.kind != "all_reduce"


def start(comm: CommOp, xs: Sequence[Tensor], lend: Lend | None = None) -> Work:
    if comm.mesh.size == 1 and comm.kind != "ppermute":
        return Work.ready(_copies(comm, xs))
    xs = [x if x.dtype == comm.dtype else x.to(comm.dtype) for x in xs]
    if comm.kind in ("all_gather", "reduce_scatter"):
        return (_all_gather if comm.kind == "all_gather" else _reduce_scatter)(comm, xs, lend)
    return (_all_to_all if comm.kind == "all_to_all" else _ppermute)(comm, xs)


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    ranks, sizes = comm.mesh.size, comm.sizes(operands)
    if ranks == 1:
        return 0
    casts = sum(n // ranks for n, x in zip(sizes, operands, strict=True) if x.dtype != comm.dtype)
    small = [n for n in sizes if n // ranks < exchange.direct_bytes(comm.mesh)]
    copies = sum(small) if len(small) > 1 else 0
    if comm.kind == "all_gather":
        return casts + copies
    if comm.kind != "reduce_scatter":
        return 2 * copies * (ranks - 1) // ranks
    # The other peers' terms, and the wide sum of narrow ones with one widened term.
    wide = summable(comm.dtype)
    parts = ranks - 2 + (0 if wide == comm.dtype else 2 * wide.itemsize // comm.dtype.itemsize)
    return (sum(sizes) * parts + 2 * copies * (ranks - 1)) // ranks


def _copies(comm: CommOp, xs: Sequence[Tensor]) -> list[Tensor]:
    """The results on one rank."""
    copies = [with_huge_pages(x.new_empty(x.shape, dtype=comm.dtype)) for x in xs]
    for copy, x in zip(copies, xs, strict=True):
        copy.copy_(x)
    if comm.mean and max(comm.divisors) > 1:
        torch_compat.foreach_div_(copies, comm.divisors)
    return copies


def _parts(comm: CommOp, fulls: Sequence[Tensor]) -> dict[int, Sequence[Tensor]]:
    """For each rank, views of what it holds of each full tensor."""
    n = comm.mesh.size
    columns = [
        x.chunk(n, at.placements[0][1]) if at.is_even else [at.local_view(x, i) for i in range(n)]
        for at, x in zip(comm.layouts, fulls, strict=True)
    ]
    return dict(enumerate(zip(*columns, strict=True)))


def _all_gather(comm: CommOp, xs: Sequence[Tensor], lend: Lend | None) -> Work:
    mesh = comm.mesh
    fulls = list(map(with_huge_pages, map(Tensor.new_empty, xs, comm.global_shapes(xs))))
    parts = _parts(comm, fulls)
    own = parts.pop(mesh.rank)

    def place(arrivals: ByPeer) -> None:
        for peer, tensors in arrivals.items():
            torch_compat.foreach_copy_(parts[peer], tensors)

    sends = dict.fromkeys(parts, xs)
    arrived = lend(mesh, sends, parts, place) if lend else exchange.exchange(mesh, sends, parts)
    torch_compat.foreach_copy_(own, xs)
    return arrived.then(lambda: fulls)


def _reduce_scatter(comm: CommOp, xs: Sequence[Tensor], lend: Lend | None) -> Work:
    mesh, parts = comm.mesh, _parts(comm, xs)
    own = parts.pop(mesh.rank)
    results = [with_huge_pages(x.new_empty(x.shape)) for x in own]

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
            torch_compat.foreach_div_(sums, comm.divisors)
        if narrow:
            torch_compat.foreach_copy_(results, sums)
        return results

    if lend:
        return lend(mesh, parts, dict.fromkeys(parts, own), total).then(lambda: results)
    terms = {p: [x.new_empty(x.shape) for x in own] if i else results for i, p in enumerate(parts)}
    return exchange.exchange(mesh, parts, terms).then(lambda: total(terms))


def _all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, results = comm.mesh, [x.new_empty(x.shape) for x in xs]
    sends, receives = _parts(comm, xs), _parts(comm, results)
    torch_compat.foreach_copy_(receives.pop(mesh.rank), sends.pop(mesh.rank))
    return exchange.exchange(mesh, sends, receives).then(lambda: results)


def _ppermute(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, results = comm.mesh, [x.new_zeros(x.shape) for x in xs]
    sends = {to: xs for source, to in comm.pairs if source == mesh.rank}
    receives = {source: results for source, to in comm.pairs if to == mesh.rank}
    if mesh.rank in sends:
        torch_compat.foreach_copy_(receives.pop(mesh.rank), sends.pop(mesh.rank))
    return exchange.exchange(mesh, sends, receives).then(lambda: results)
