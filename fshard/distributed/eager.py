"""Carries out collectives: at once, in buckets and after agreement; or by recording them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.core import recorder
from fshard.core.comm_op import CommOp, buckets, default_bucket_bytes, merged
from fshard.distributed import transport
from fshard.distributed.consistency import agree, progress
from fshard.distributed.transport import transfers
from fshard.utils import torch_compat

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."


def run_or_trace(comms: Sequence[CommOp | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own collective, if it has one."""
    results = list(xs)
    todo = {i: comm for i, comm in enumerate(comms) if comm is not None}
    active = recorder.get()
    if active is not None:
        for i, comm in todo.items():
            (results[i],) = active.call(comm, [xs[i]], comm.results([xs[i]]))
        return results

    collectives = [(i, comm) for i, comm in todo.items() if not comm.is_transfer]
    for world in dict.fromkeys(comm.mesh.world for _, comm in collectives):
        ours = [(i, comm) for i, comm in collectives if comm.mesh.world is world]
        claims = [claim for i, comm in ours for claim in comm.fingerprints([xs[i]])]
        agree(world.full_mesh, [progress(world.full_mesh), *claims], REMEDY)
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
        transport.connect(comm.mesh for _, comm in collectives)
        sized = [(i, comm, sum(comm.sizes([xs[i]]))) for i, comm in todo.items()]
        for bucket in buckets(sized, default_bucket_bytes(entry[1:] for entry in sized)):
            work = transport.start(merged([todo[i] for i in bucket]), [xs[i] for i in bucket])
            for i, result in zip(bucket, work.wait(), strict=True):
                results[i] = result
        if len(collectives) < len(todo):
            transfers.settle()
    return results
