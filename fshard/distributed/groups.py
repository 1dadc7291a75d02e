"""The process groups that carry a mesh's data, each made when it is first needed."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fshard.core.mesh import Mesh, coordinates
from fshard.distributed import cpu_tuning
from fshard.distributed.agreement.control_plane import translate_peer_errors, unanimous
from fshard.distributed.connections import Connections, connections
from fshard.distributed.forks import opening_connections

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_UNUSED_TAG, _MOMENT = 1, timedelta(milliseconds=1)


def process_group(mesh: Mesh, device: str | None = None) -> Any:
    """The group of `mesh` for tensors on a type of `device`, which is by default its own.

    Making one takes every rank of the job, so the first call must come just after they agree.
    """
    net, key = connections(mesh), (mesh.members, device or mesh.device.type)
    if key not in net.groups:

        def make() -> None:
            with translate_peer_errors(net, None):
                port = net.port
                net.groups[key] = port.another(mesh.members) if port else _new_group(mesh, key[1])
            if net.device == "cpu":  # No rank may hang up on one that is still connecting.
                net.mismatch_details_pending = not unanimous(net, b"connected")

        # An interrupt must not leave the others waiting. NCCL needs this thread's current device.
        net.rounds.submit(make).result() if key[1] == "cpu" else make()
    return net.groups[key]


def hang_up(net: Connections) -> bool:
    """Makes every wait for this rank's data fail. On GPUs it cannot, and returns false."""
    if net.device != "cpu":
        return False
    net.epoch += 1
    net.lose_step()
    if net.shm is not None:
        net.shm.pipes.hang_up()
    for (members, _), group in net.groups.items():
        if net.port is not None:
            group.close()
            continue
        for peer in (i for i, rank in enumerate(members) if rank != net.rank):
            with contextlib.suppress(RuntimeError):  # gloo closes a group when a wait times out.
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(_MOMENT)
    return True


def reconnect(net: Connections) -> None:
    """Starts afresh, after any rank has hung up. Call it when all are in one round."""
    net.shm, shm = None, net.shm  # The pipes are kept, so this must not hang up on them.
    hang_up(net)
    destroy(net)
    net.shm, net.collectives_started = shm, 0
    if shm is not None:
        shm.arenas[net.rank].clear()
        shm.pipes.restart()


def destroy(net: Connections) -> None:
    if net.port is not None:
        net.groups.clear()
    while net.groups:
        with contextlib.suppress(ValueError):  # It went with the default group.
            dist.destroy_process_group(net.groups.pop(next(iter(net.groups))))


def _new_group(mesh: Mesh, device: str) -> Any:
    world, lines = mesh.world, dict[tuple[int, ...], list[int]]()
    for rank in range(world.size):
        line = (at for name, at in coordinates(world.axes, rank).items() if name not in mesh.names)
        lines.setdefault(tuple(line), []).append(rank)
    # torch needs every rank to create every group, in the same order.
    options: Any = {"timeout": connections(mesh).timeout, "backend": BACKENDS[device]}
    with cpu_tuning.sched_batch(), opening_connections():
        made = {tuple(ranks): dist.new_group(ranks, **options) for ranks in lines.values()}
        group = made[mesh.members]
        if device == "cuda":  # NCCL connects at the first call, and blocks the host until all join.
            dist.all_reduce(torch.zeros(1, device=mesh.device), group=group)
    return group
