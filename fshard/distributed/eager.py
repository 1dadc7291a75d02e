"""Carries out collectives: at once, in buckets and after agreement; or by recording them."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from fshard.core import Fingerprint, recorder
from fshard.core.comm_op import CommOp, buckets, default_bucket_bytes, merged
from fshard.distributed import transport
from fshard.distributed.consistency import agree, progress, tick
from fshard.distributed.failure import job_wide
from fshard.distributed.transport import transfers
from fshard.distributed.transport.base import Work
from fshard.utils import torch_compat

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."

adjoint_of: ContextVar[tuple[Fingerprint, ...]] = ContextVar("fshard.adjoint_of", default=())
"""In backward, which collective of forward is being undone. Two may look alike."""


def run_or_trace(comms: Sequence[CommOp | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own collective, if it has one."""
    todo = {i: comm for i, comm in enumerate(comms) if comm is not None}
    active = recorder.get()
    if active is not None:
        results = list(xs)
        for i, comm in todo.items():
            (results[i],) = active.call(comm, [xs[i]], comm.results([xs[i]]))
        return results

    collectives = {i: comm for i, comm in todo.items() if not comm.is_transfer}
    meshes = list(dict.fromkeys(comm.mesh.world.full_mesh for comm in collectives.values()))
    stepped = []
    with job_wide(meshes):
        for mesh in meshes:
            ours = {i: comm for i, comm in collectives.items() if comm.mesh.world is mesh.world}
            claims = [claim for i, comm in ours.items() for claim in comm.fingerprints([xs[i]])]
            agree(mesh, [progress(mesh), *claims, *adjoint_of.get()], REMEDY)
            if any(not comm.is_plain and comm.kind != "all_gather" for comm in ours.values()):
                tick(mesh)
                stepped.append(mesh)
        transport.connect(comm.mesh for comm in collectives.values())
        done = _run(todo, xs)
        for mesh in stepped:
            if mesh.device.type != "cpu":  # Else ranks would apply gradients that another lacks.
                agree(mesh, [("the end of a reduction", "")], REMEDY)
    return [done.get(i, x) for i, x in enumerate(xs)]


def _run(todo: Mapping[int, CommOp], xs: Sequence[Tensor]) -> dict[int, Tensor]:
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
        sized = [(i, comm, sum(comm.sizes([xs[i]]))) for i, comm in todo.items()]
        owed = deque(buckets(sized, default_bucket_bytes(entry[1:] for entry in sized)))

        def start(bucket: Sequence[int]) -> Work:
            return transport.start(merged([todo[i] for i in bucket]), [xs[i] for i in bucket])

        def make_good() -> None:
            for bucket in owed:
                if not todo[bucket[0]].is_transfer:
                    start(bucket).wait()

        results: dict[int, Tensor] = {}
        try:
            while owed:
                work = start(owed[0])
                results.update(zip(owed.popleft(), work.wait(), strict=True))
        except BaseException as error:
            results.clear()
            if owed:
                transport.catch_up(todo[owed[0][0]].mesh, error, make_good)
            raise
        if any(comm.is_transfer for comm in todo.values()):
            transfers.settle()
    return results
