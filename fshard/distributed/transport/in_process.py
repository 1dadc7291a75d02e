"""The all-reduce of ranks that share a process. Their other collectives go as `p2p` sends them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.control_plane import translate_peer_errors
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport import c10d
from fshard.distributed.transport.base import Work
from fshard.utils import torch_compat
from fshard.utils.tensors import summable

T = TypeVar("T")

scratch_bytes = c10d.scratch_bytes


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    in_process = connections(comm.mesh).port is not None
    return in_process and comm.kind == "all_reduce" and comm.mesh.size > 1


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    flat = torch.cat([x.reshape(-1) for x in xs]).to(summable(comm.dtype))
    connections(comm.mesh).lose_step()
    arrivals = share(comm.mesh, [flat])

    def finish() -> list[Tensor]:
        boxes = arrivals()
        if len(boxes[0]) == 1:  # Whoever comes first adds up for all, in the order of the ranks.
            combine = torch.maximum if comm.maximum else torch.add
            boxes[0].append(functools.reduce(combine, [box[0] for box in boxes]))
        pieces = boxes[0][1].split([x.numel() for x in xs])
        sums = [piece.view(x.shape).clone() for piece, x in zip(pieces, xs, strict=True)]
        if comm.mean:
            torch_compat.foreach_div_(sums, comm.divisors)
        return [x.to(comm.dtype) for x in sums]

    return Work(finish)


def share(mesh: Mesh, value: T) -> Callable[[], list[T]]:
    """Hands `value` itself to each rank of `mesh`. The function waits for the values of all."""
    net, port = connections(mesh), process_group(mesh)
    for peer in range(mesh.size):
        port.post(peer, value)
    incoming = [port.expect(peer) for peer in range(mesh.size)]

    def wait_for(peer: int) -> Any:
        with translate_peer_errors(net, mesh.members[peer]):
            return incoming[peer].wait(net.timeout)

    return lambda: [wait_for(peer) for peer in range(mesh.size)]
