"""The transport through shared memory, for a job whose ranks all compute on one host's CPU.

Loopback TCP takes several times as long as a copy, on the very cores that should be computing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.control_plane import translate_peer_errors
from fshard.distributed.connections import connections
from fshard.distributed.shm import Arena, Topic
from fshard.distributed.transport import p2p
from fshard.distributed.transport.base import Work
from fshard.distributed.transport.p2p import ByPeer
from fshard.utils import torch_compat

MOST_BYTES = 64 * 2**20
"""A larger collective goes over sockets, since an arena keeps the most memory that it has used."""


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    usual = comm.kind in ("all_gather", "reduce_scatter") and connections(comm.mesh).shm is not None
    return usual and scratch_bytes(comm, operands) <= MOST_BYTES


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    return p2p.start(comm, xs, send)


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    """At most. The bound must be the same on every rank, whatever its own shards."""
    return sum(comm.sizes(operands))


def send(mesh: Mesh, sends: ByPeer, like: ByPeer, read: Callable[[ByPeer], object]) -> Work:
    """Sends `sends[peer]` to each peer. Waiting shows `read` what each has sent back.

    That has the shapes of `like[peer]`, and is valid only during the call.
    """
    net, ranks = connections(mesh), mesh.members
    assert net.shm is not None
    (arenas, channel), seconds = net.shm, net.timeout.total_seconds()
    readers: dict[int, list[int]] = {}
    for peer, tensors in sends.items():
        readers.setdefault(id(tensors), []).append(peer)
    turns = {}
    net.lose_step()
    for peers in readers.values():
        offset = _write(arenas[net.rank], sends[peers[0]], [ranks[peer] for peer in peers])
        for peer in peers:
            with translate_peer_errors(net, ranks[peer]):
                turns[peer] = channel.send(ranks[peer], Topic.OFFSET, offset, seconds)

    def finish() -> list[Tensor]:
        offsets = {}
        for peer, turn in turns.items():
            with translate_peer_errors(net, ranks[peer]):
                offsets[peer] = channel.take(ranks[peer], turn, seconds)
        try:
            read({p: _views(arenas[ranks[p]], at, like[p]) for p, at in offsets.items()})
        finally:
            for peer, at in offsets.items():
                arenas[ranks[peer]].release(at, net.rank)
        return []

    return Work(finish)


def _write(arena: Arena, tensors: Sequence[Tensor], readers: Sequence[int]) -> int:
    offset = arena.allocate(sum([x.nbytes for x in tensors]), readers)
    # The arena is a wire, like a socket. A dispatch mode would take it for the program's memory.
    with torch_compat.no_dispatch_modes():
        torch_compat.foreach_copy_(_views(arena, offset, tensors), tensors)
    return offset


def _views(arena: Arena, offset: int, like: Sequence[Tensor]) -> Sequence[Tensor]:
    counts = [x.numel() for x in like]
    if not any(counts):
        return [torch.empty_like(x) for x in like]
    flat = torch.frombuffer(arena.memory, dtype=like[0].dtype, count=sum(counts), offset=offset)
    views: Sequence[Tensor] = torch_compat.unflatten_tensors(flat, like)
    # torch gives every empty tensor the shape (0,).
    return views if all(counts) else [v.view(x.shape) for v, x in zip(views, like, strict=True)]
