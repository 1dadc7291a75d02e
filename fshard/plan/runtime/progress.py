"""How far one run of a plan has come, and what a GPU rank owes the others if it fails.

On CPUs a failed rank hangs up, and the others stop at their next wait. With NCCL they would not:
their hosts run ahead, and their streams wait for ever. So there a failed rank goes on with the
collectives, on zeros, as far as the next agreement. One comes before the first write to an
argument, so that nothing computed from those zeros is kept.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fshard.core import CommOp, Mesh
from fshard.distributed import agree, transport
from fshard.distributed.eager import REMEDY
from fshard.distributed.transport.base import Work
from fshard.plan.ir.graph import Op


class Progress:
    """`stops` are the counts of `starts` at which the ranks of `mesh` agree to go on."""

    def __init__(self, mesh: Mesh | None, starts: Sequence[Op], stops: Collection[int]) -> None:
        self._mesh, self._starts, self._stops = mesh, starts, set(stops)
        self._started = 0
        self.written: set[str] = set()
        """The kinds of input that may have been written."""

    def start(self, comm: CommOp, xs: Sequence[Tensor], *, unsure: bool) -> Work:
        self._stop()
        if unsure:
            agree(comm.mesh, list(comm.fingerprints(xs)), REMEDY)
        work = transport.start(comm, xs)
        self._started += 1
        return work

    def before_writing(self, kind: str) -> None:
        self._stop()
        self.written.add(kind)

    def finish(self) -> None:
        self._stop()
        if self._mesh is not None:
            agree(self._mesh, [("the end of a plan", "")], REMEDY)

    def stand_in(self) -> None:
        for op in self._starts[self._started :]:
            unsure = op.comm.is_ragged or any(v.symbolic for v in op.reads)
            if self._started in self._stops or unsure:
                return
            zeros = [torch.zeros(v.shape, dtype=v.dtype, device=v.device) for v in op.reads]
            transport.start(op.comm, zeros).wait()
            self._started += 1

    def _stop(self) -> None:
        if self._started in self._stops and self._mesh is not None:
            agree(self._mesh, [("the first write of a plan", "")], REMEDY)
            self._stops.remove(self._started)
