"""Carries out collectives: at once, in buckets and after agreement; or by recording them."""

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
from fshard.utils import torch_compat

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."

adjoint_of: ContextVar[tuple[Fingerprint, ...]] = ContextVar("fshard.adjoint_of", default=())
"""In backward, which collective of forward is being undone. Two may look alike."""


def run_or_trace(comms: Sequence[CommOp | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own collective, if it has one."""
    results = list(xs)
    todo = {i: comm for i, comm in enumerate(comms) if comm is not None}
    active = recorder.get()
    if active is not None:
        for i, comm in todo.items():
            (results[i],) = active.call(comm, [xs[i]], comm.results([xs[i]]))
        return results

    collectives = {i: comm for i, comm in todo.items() if not comm.is_transfer}
    meshes = list(dict.fromkeys(comm.mesh.world.full_mesh for comm in collectives.values()))
    with job_wide(meshes):
        for mesh in meshes:
            ours = {i: comm for i, comm in collectives.items() if comm.mesh.world is mesh.world}
            claims = [claim for i, comm in ours.items() for claim in comm.fingerprints([xs[i]])]
            agree(mesh, [progress(mesh), *claims, *adjoint_of.get()], REMEDY)
            if any(not comm.is_plain and comm.kind != "all_gather" for comm in ours.values()):
                tick(mesh)
        transport.connect(comm.mesh for comm in collectives.values())
        _run(todo, results)
    return results


def _run(todo: Mapping[int, CommOp], xs: list[Tensor]) -> None:
    """Replaces each of `xs` that has a collective with its result."""
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
        sized = [(i, comm, sum(comm.sizes([xs[i]]))) for i, comm in todo.items()]
        for bucket in buckets(sized, default_bucket_bytes(entry[1:] for entry in sized)):
            work = transport.start(merged([todo[i] for i in bucket]), [xs[i] for i in bucket])
            for i, result in zip(bucket, work.wait(), strict=True):
                xs[i] = result
        if any(comm.is_transfer for comm in todo.values()):
            transfers.settle()
