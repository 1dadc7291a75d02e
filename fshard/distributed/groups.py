"""The process groups that carry a mesh's data, each made when it is first needed."""

from typing import Any

import torch
import torch.distributed as dist

from fshard.core import Mesh, coordinates
from fshard.distributed import cpu_tuning
from fshard.distributed.connections import connections
from fshard.distributed.control_plane import translate_peer_errors

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def process_group(mesh: Mesh, device: str | None = None) -> Any:
    """The group of `mesh` for tensors on a type of `device`, which is by default its own.

    Making one takes every rank of the job, so the first call must come just after they agree.
    """
    net, key = connections(mesh), (mesh.members, device or mesh.device.type)
    if key not in net.groups:
        with translate_peer_errors(net, None), cpu_tuning.sched_batch():
            net.groups[key] = _new_group(mesh, key[1])
    return net.groups[key]


def _new_group(mesh: Mesh, device: str) -> Any:
    world, lines = mesh.world, dict[tuple[int, ...], list[int]]()
    for rank in range(world.size):
        line = (at for name, at in coordinates(world.axes, rank).items() if name not in mesh.names)
        lines.setdefault(tuple(line), []).append(rank)
    # torch needs every rank to create every group, in the same order.
    options: Any = {"timeout": connections(mesh).timeout, "backend": BACKENDS[device]}
    made = {tuple(ranks): dist.new_group(ranks, **options) for ranks in lines.values()}
    group = made[mesh.members]
    if device == "cuda":  # NCCL needs all ranks in a group's first call. A ppermute may lack some.
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=group)
    return group
