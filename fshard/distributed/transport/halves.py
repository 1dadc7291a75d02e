"""An all-reduce of 16-bit floats, as its two halves: a reduce-scatter and then an all-gather.

A backend's all-reduce adds in the dtype that it sends, so to sum in float32 it must send float32.
In the halves only 16 bits travel, since each rank sums its own part in between.

The catch is that the first half is waited for at once, so only the second overlaps computation.
Put off until the wait, the second could start in a different order on each rank.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fshard.core import packing
from fshard.core.comm_op import CommOp
from fshard.core.context import TensorMeta
from fshard.core.layout import make_layout
from fshard.distributed.transport import c10d
from fshard.distributed.transport.base import Transport, Work


class Halves:
    """The transport. Each half goes by the first of `others` that carries it."""

    def __init__(self, *others: Transport) -> None:
        self._others = others

    def carries(self, comm: CommOp, operands: Sequence[Any]) -> bool:
        if comm.kind != "all_reduce" or comm.maximum or comm.mesh.size == 1:
            return False
        divides_alike = not comm.mean or set(comm.divisors) == {comm.mesh.size}
        return divides_alike and c10d.is_summed_by_owner(comm)

    def start(self, comm: CommOp, xs: Sequence[Tensor]) -> Work:
        scatter, gather = _halves(comm, xs)
        flats = [x.reshape(-1) for x in xs]
        parts = self._carrier(scatter, flats).start(scatter, flats).wait()
        gathering = self._carrier(gather, parts).start(gather, parts)

        def finish() -> list[Tensor]:
            pairs = zip(gathering.wait(), xs, strict=True)
            return [packing.separate(total.view(x.shape), comm.dtype) for total, x in pairs]

        return Work(finish)

    def scratch_bytes(self, comm: CommOp, operands: Sequence[Any]) -> int:
        scatter, gather = _halves(comm, operands)
        flats = [TensorMeta((math.prod(x.shape),), x.dtype, comm.mesh.device) for x in operands]
        parts = scatter.results(flats)
        first = self._carrier(scatter, flats).scratch_bytes(scatter, flats)
        second = self._carrier(gather, parts).scratch_bytes(gather, parts)
        return max(first, second) + sum(x.shape[0] for x in parts) * comm.dtype.itemsize

    def _carrier(self, half: CommOp, operands: Sequence[Any]) -> Transport:
        return next(other for other in self._others if other.carries(half, operands))


def _halves(comm: CommOp, operands: Sequence[Any]) -> tuple[CommOp, CommOp]:
    """The two collectives, on flattened operands."""
    mesh, dims = comm.mesh, dict.fromkeys(comm.mesh.names, 0)
    layouts = tuple(make_layout(mesh, "", [math.prod(x.shape)], dims) for x in operands)
    scatter = CommOp("reduce_scatter", mesh, layouts, comm.dtype, comm.mean)
    return scatter, CommOp("all_gather", mesh, layouts, comm.dtype)
