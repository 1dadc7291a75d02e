"""The transport that sends each rank's shard straight to each other rank.

Gloo's own all-gather and reduce-scatter go through full-size temporaries, and the latter sends
twice the bytes that it needs to. `ppermute` and `reshard` come this way on any backend.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.core import packing
from fshard.core.comm_op import CommOp
from fshard.core.layout import overlap
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.control_plane import translate_peer_errors
from fshard.distributed.connections import connections
from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.distributed.groups import process_group
from fshard.distributed.transport.base import Work, waiting
from fshard.utils import torch_compat
from fshard.utils.tensors import as_bytes, summable

ByPeer = Mapping[int, Sequence[Tensor]]
Lend = Callable[[Mesh, ByPeer, ByPeer, Callable[[ByPeer], object]], Work]
"""An exchange that lets the receiver read the sender's memory, as `shared_memory.send` does."""


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    return comm.kind != "all_reduce"


def start(comm: CommOp, xs: Sequence[Tensor], lend: Lend | None = None) -> Work:
    if comm.kind == "reshard" or comm.is_ragged:
        return (_ragged if comm.is_ragged else _reshard)(comm, xs)
    if comm.mesh.size == 1 and comm.kind != "ppermute":
        return Work.ready(_copies(comm, xs))
    xs = [x if x.dtype == comm.dtype else x.to(comm.dtype) for x in xs]
    if comm.ordered:
        return _terms(comm, xs, lend)
    if comm.kind in ("all_gather", "reduce_scatter"):
        return (_all_gather if comm.kind == "all_gather" else _reduce_scatter)(comm, xs, lend)
    return (_all_to_all if comm.kind == "all_to_all" else _ppermute)(comm, xs)


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    if comm.is_ragged:
        return 0
    if comm.kind == "reshard":  # A strided piece is packed by its sender, and by its receiver.
        return 2 * sum(x.nbytes for x in operands)
    ranks, sizes = comm.mesh.size, comm.sizes(operands)
    if ranks == 1:
        return 0
    casts = sum(n // ranks for n, x in zip(sizes, operands, strict=True) if x.dtype != comm.dtype)
    small = [n for n in sizes if n // ranks < direct_bytes(comm.mesh)]
    copies = sum(small) if len(small) > 1 else 0
    if comm.kind == "all_gather":
        return casts + copies
    if comm.kind != "reduce_scatter" or comm.ordered:
        return 2 * copies * (ranks - 1) // ranks
    # The other peers' terms, and the wide sum of narrow ones with one widened term.
    wide = summable(comm.dtype)
    parts = ranks - 2 + (0 if wide == comm.dtype else 2 * wide.itemsize // comm.dtype.itemsize)
    return (sum(sizes) * parts + 2 * copies * (ranks - 1)) // ranks


def _copies(comm: CommOp, xs: Sequence[Tensor]) -> list[Tensor]:
    """The results on one rank."""
    xs = [x[None] for x in xs] if comm.ordered else xs
    copies = [with_huge_pages(x.new_empty(x.shape, dtype=comm.dtype)) for x in xs]
    packing.copy_all(copies, xs)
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
    fulls = list(map(with_huge_pages, map(Tensor.new_empty, xs, comm.global_shapes(xs))))
    sends = dict.fromkeys(range(comm.mesh.size), xs)
    return _deliver(comm.mesh, sends, _parts(comm, fulls), lend).then(lambda: fulls)


def _terms(comm: CommOp, xs: Sequence[Tensor], lend: Lend | None) -> Work:
    results = [with_huge_pages(xs[0].new_empty(meta.shape)) for meta in comm.results(xs)]
    rows = {peer: [x[peer] for x in results] for peer in range(comm.mesh.size)}
    return _deliver(comm.mesh, _parts(comm, xs), rows, lend).then(lambda: results)


def _deliver(mesh: Mesh, sends: ByPeer, receives: ByPeer, lend: Lend | None) -> Work:
    """`exchange` with every rank, this one included, or else by `lend`."""
    sends, receives = dict(sends), dict(receives)
    own = receives.pop(mesh.rank), sends.pop(mesh.rank)

    def place(arrivals: ByPeer) -> None:
        for peer, tensors in arrivals.items():
            torch_compat.foreach_copy_(receives[peer], tensors)

    arrived = lend(mesh, sends, receives, place) if lend else exchange(mesh, sends, receives)
    torch_compat.foreach_copy_(*own)
    return arrived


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
    return exchange(mesh, parts, terms).then(lambda: total(terms))


def _all_to_all(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    results = [x.new_empty(x.shape) for x in xs]
    return _permute(comm.mesh, _parts(comm, xs), _parts(comm, results), results)


def _ppermute(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    mesh, results = comm.mesh, [x.new_zeros(x.shape) for x in xs]
    sends = {to: xs for source, to in comm.pairs if source == mesh.rank}
    receives = {source: results for source, to in comm.pairs if to == mesh.rank}
    return _permute(mesh, sends, receives, results)


def _ragged(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """Gloo's own `all_to_all_single` takes about twice as long."""
    (x, counts), dim = xs, comm.layouts[0].placements[0][1]
    sent, received = counts.tolist()
    shape = list(x.shape)
    shape[dim] = sum(received)
    rows = x.new_empty(shape)

    def pieces(whole: Tensor, sizes: list[int]) -> ByPeer:
        return {peer: [piece] for peer, piece in enumerate(whole.split_with_sizes(sizes, dim))}

    return _permute(comm.mesh, pieces(x, sent), pieces(rows, received), [rows, counts.flip(0)])


def _reshard(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    results = [x.new_empty(meta.shape) for x, meta in zip(xs, comm.results(xs), strict=True)]
    fulls, own = comm.global_shapes(xs), comm.mesh.world.rank

    def pieces(shards: Sequence[Tensor], ours: Any, theirs: Any) -> ByPeer:
        rows = list(zip(shards, fulls, ours, theirs, strict=True))
        return {
            peer: [x[overlap(full, a, own, b, rank)] for x, full, a, b in rows]
            for peer, rank in enumerate(comm.mesh.members)
        }

    sends = pieces(xs, comm.layouts, comm.targets)
    return _permute(comm.mesh, sends, pieces(results, comm.targets, comm.layouts), results)


def _permute(mesh: Mesh, sends: ByPeer, receives: ByPeer, results: list[Tensor]) -> Work:
    """`exchange`, where a rank may send to itself. `receives` are views of `results`."""
    sends, receives = dict(sends), dict(receives)
    if mesh.rank in sends:
        torch_compat.foreach_copy_(receives.pop(mesh.rank), sends.pop(mesh.rank))
    return exchange(mesh, sends, receives).then(lambda: results)


def exchange(mesh: Mesh, sends: ByPeer, receives: ByPeer) -> Work:
    """Sends `sends[peer]` to each peer, and fills `receives[peer]` with what it sends back.

    All tensors have one dtype, and may be strided. Both sides must agree on their sizes.
    """
    unpack: list[tuple[Tensor, Sequence[Tensor]]] = []
    incoming, outgoing, packed = [], [], {}
    for peer, tensors in receives.items():
        for members in _messages(mesh, tensors):
            buffer = members[0]
            if len(members) > 1 or not buffer.is_contiguous():
                buffer = buffer.new_empty(sum(x.numel() for x in members))
                unpack.append((buffer, members))
            incoming.append((peer, buffer))
    for peer, tensors in sends.items():
        if id(tensors) not in packed:
            packed[id(tensors)] = [_pack(members) for members in _messages(mesh, tensors)]
        outgoing += [(peer, buffer) for buffer in packed[id(tensors)]]

    def finish() -> list[Tensor]:
        outgoing.clear()
        for buffer, members in unpack:
            pieces = buffer.split_with_sizes([x.numel() for x in members])
            shaped = [piece.view(x.shape) for piece, x in zip(pieces, members, strict=True)]
            torch_compat.foreach_copy_(members, shaped)
        return []

    return waiting(mesh, _post(mesh, incoming, outgoing)).then(finish)


def direct_bytes(mesh: Mesh) -> float:
    """A tensor this large travels alone, uncopied. Smaller ones cost less to pack than to send.

    On GPUs each peer gets one message.
    """
    return 256 * 2**10 if mesh.device.type == "cpu" else math.inf


def _messages(mesh: Mesh, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    small = [x for x in tensors if 0 < x.nbytes < direct_bytes(mesh)]
    return [[x] for x in tensors if x.nbytes >= direct_bytes(mesh)] + ([small] if small else [])


def _pack(members: Sequence[Tensor]) -> Tensor:
    if len(members) == 1:
        return members[0].resolve_conj().resolve_neg().contiguous()
    return torch.cat([x.reshape(-1) for x in members])


def _post(
    mesh: Mesh, incoming: Sequence[tuple[int, Tensor]], outgoing: Sequence[tuple[int, Tensor]]
) -> list[tuple[int | None, Any]]:
    connections(mesh).lose_step()
    if mesh.device.type == "cuda" and mesh.size > 1:
        # The buffers of NCCL's sends and receives cannot be reused until the GPU has caught up
        # with the host. Those of a collective can, as soon as it has been waited for.
        nothing = torch.empty(0, dtype=torch.uint8, device=mesh.device)
        boxes, pieces = (
            [as_bytes(by_peer.get(peer, nothing)) for peer in range(mesh.size)]
            for by_peer in (dict(incoming), dict(outgoing))
        )
        return [(None, dist.all_to_all(boxes, pieces, process_group(mesh), async_op=True))]
    works: list[tuple[int | None, Any]] = []
    for act, messages in (("recv", incoming), ("send", outgoing)):
        for peer, x in messages:
            with translate_peer_errors(connections(mesh), mesh.members[peer]):
                works.append((peer, getattr(process_group(mesh), act)([as_bytes(x)], peer, 0)))
    return works
