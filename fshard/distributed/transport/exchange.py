"""Asynchronous point-to-point exchange of lists of tensors. Every rank takes part."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fshard.core import Mesh
from fshard.distributed.connections import connections
from fshard.distributed.control_plane import translate_peer_errors
from fshard.distributed.groups import process_group
from fshard.distributed.transport.base import Work, waiting
from fshard.utils import as_bytes, torch_compat

ByPeer = Mapping[int, Sequence[Tensor]]


def direct_bytes(mesh: Mesh) -> float:
    """A tensor this large travels alone, uncopied. Smaller ones cost less to pack than to send.

    On GPUs each peer gets one message.
    """
    return 256 * 2**10 if mesh.device.type == "cpu" else math.inf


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
