"""The transport for exchanges in which each pair of ranks has a piece of its own size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.layout import common
from fshard.distributed.transport.base import Work
from fshard.distributed.transport.p2p import exchange
from fshard.utils import torch_compat

Pieces = dict[int, Sequence[Tensor]]


def carries(comm: CommOp, operands: Sequence[Any]) -> bool:
    return comm.kind in ("ragged_all_to_all", "reshard")


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    results, sends, receives = (_reshard if comm.kind == "reshard" else _ragged)(comm, xs)
    torch_compat.foreach_copy_(receives.pop(comm.mesh.rank), sends.pop(comm.mesh.rank))
    return exchange(comm.mesh, sends, receives).then(lambda: results)


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    """A piece that is strided is packed by its sender, and unpacked by its receiver."""
    return 2 * sum(x.nbytes for x in operands) if comm.kind == "reshard" else 0


def _ragged(comm: CommOp, xs: Sequence[Tensor]) -> tuple[list[Tensor], Pieces, Pieces]:
    (x, counts), dim = xs, comm.layouts[0].placements[0][1]
    sent, received = counts.tolist()
    shape = list(x.shape)
    shape[dim] = sum(received)
    rows = x.new_empty(shape)

    def pieces(whole: Tensor, sizes: list[int]) -> Pieces:
        return {peer: [piece] for peer, piece in enumerate(whole.split_with_sizes(sizes, dim))}

    return [rows, counts.flip(0)], pieces(x, sent), pieces(rows, received)


def _reshard(comm: CommOp, xs: Sequence[Tensor]) -> tuple[list[Tensor], Pieces, Pieces]:
    results = [x.new_empty(meta.shape) for x, meta in zip(xs, comm.results(xs), strict=True)]
    fulls, own = comm.global_shapes(xs), comm.mesh.world.rank

    def pieces(shards: Sequence[Tensor], ours: Any, theirs: Any) -> Pieces:
        rows = list(zip(shards, fulls, ours, theirs, strict=True))
        return {
            peer: [x[common(full, a, own, b, rank)] for x, full, a, b in rows]
            for peer, rank in enumerate(comm.mesh.members)
        }

    sends = pieces(xs, comm.layouts, comm.targets)
    return results, sends, pieces(results, comm.targets, comm.layouts)
