"""The process groups that carry a mesh's data, each made when it is first needed."""

import torch
import torch.distributed as dist

from fshard.core.mesh import Mesh, coordinates
from fshard.distributed import cpu_tuning
from fshard.distributed.control_plane import answering

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def process_group(mesh: Mesh, device: str | None = None) -> dist.ProcessGroup:
    """The group of `mesh` for tensors on a type of `device`, which is by default its own.

    Making one takes every rank of the job, so the first call must come just after they agree.
    """
    key = mesh.members, device or mesh.device.type
    if key not in mesh.job.groups:
        with answering(mesh.job, None), cpu_tuning.new_threads_wait_their_turn():
            mesh.job.groups[key] = _new_group(mesh, key[1])
    return mesh.job.groups[key]


def _new_group(mesh: Mesh, device: str) -> dist.ProcessGroup:
    job, lines = mesh.job, dict[tuple[int, ...], list[int]]()
    for rank in range(job.size):
        others = (at for name, at in coordinates(job.axes, rank).items() if name not in mesh.names)
        lines.setdefault(tuple(others), []).append(rank)
    # torch needs every rank to create every group, in the same order.
    made = {
        tuple(ranks): dist.new_group(ranks, timeout=job.timeout, backend=BACKENDS[device])
        for ranks in lines.values()
    }
    group: dist.ProcessGroup = made[mesh.members]
    if device == "cuda":  # NCCL needs all ranks in a group's first call. A ppermute may lack some.
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=group)
    return group
