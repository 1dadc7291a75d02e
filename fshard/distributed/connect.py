"""Making a mesh out of the processes of a `torch.distributed` job."""

import atexit
import math
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from fshard.core.mesh import Axes, Mesh, World, checked_axes
from fshard.distributed import control_plane, cpu_tuning
from fshard.distributed.connections import by_world, connections
from fshard.distributed.consistency import agree
from fshard.distributed.devices import proposed_device, settled_device
from fshard.distributed.launchers import Task, current_task
from fshard.distributed.rendezvous import fresh_store, start_default_group
from fshard.distributed.shm.discovery import find_shm_peers
from fshard.utils import FshardError, torch_compat

# Each mesh with the default group that it was made under. Weak references would not do: ranks
# collect their garbage at different times, and would then see different lists.
_made: list[tuple[Mesh, object]] = []


def make_mesh(
    axes: Mapping[str, int] | None = None,
    *,
    device: torch.device | str | None = None,
    timeout: float | None = None,
) -> Mesh:
    """Names the axes of the running job. Every rank must call this.

    It uses the default process group if there is one, joins the job of `torchrun` or `srun` if one
    is set, and is otherwise a world of one.

    Args:
        axes: Each axis's name and size. The default is one axis, "shard", over all ranks.
        device: Where this rank computes. The default is a GPU, if each rank can have its own.
        timeout: How many seconds a rank waits for another. The default is 600.

    Returns:
        This rank's view of the mesh.

    Example:
        >>> hybrid = fshard.make_mesh({"replicate": 1, "shard": mesh.size}, device=mesh.device)
        >>> hybrid["replicate"].size
        1
    """
    if dist.is_initialized():
        task = Task(dist.get_rank(), dist.get_world_size(), "torch.distributed")
        return join(task, torch_compat.default_store(), axes, device, timeout)
    if launched := current_task():
        return join(launched, fresh_store(launched), axes, device, timeout)
    return join(Task(0, 1, "none"), None, axes, device, timeout)


def join(
    task: Task,
    store: Any,
    axes: Mapping[str, int] | None,
    device: torch.device | str | None,
    timeout: float | None,
) -> Mesh:
    """`make_mesh` for ranks that meet at `store`. It starts the default group if there is none."""
    if timeout is not None and not timeout > 0:
        raise FshardError(f"timeout is {timeout!r}. Pass a positive number of seconds.")
    world = World(fitted_axes(axes, task.size), task.rank, proposed_device(device), abstract=False)
    if timeout is not None:
        connections(world.full_mesh).timeout = timedelta(seconds=timeout)
    if world.size > 1:
        world = _connected(world.full_mesh, store, insist=device is not None)
    if world.device.type == "cpu":
        cpu_tuning.tune_malloc()
    else:
        torch.cuda.set_device(world.device)
        # Each thread numbers its own autograd nodes, so with a device's thread in play, ranks
        # would run the collectives of a higher derivative in different orders.
        torch.autograd.set_multithreading_enabled(False)
    if store is not None and not dist.is_initialized():
        start_default_group(store, task, world.device)
    default = dist.group.WORLD
    _made[:] = [(world.full_mesh, default), *(entry for entry in _made if entry[1] is default)]
    return world.full_mesh


def live_meshes() -> list[Mesh]:
    """The meshes made under the present default process group, newest first."""
    return [mesh for mesh, default in _made if default is dist.group.WORLD]


@atexit.register
def _end_gloo_threads() -> None:
    """A gloo thread that lets go of its last tensor as Python shuts down aborts the process.

    Dropping a group joins its threads. After an error they may be stuck, and are left.
    """
    for net in map(connections, live_meshes()):
        if net.process == os.getpid() and not hasattr(sys, "last_value"):
            for group in net.groups.values():
                if dist.get_backend(group) == "gloo":
                    dist.destroy_process_group(group)
            net.links.clear()
            net.groups.clear()


def fitted_axes(axes: Mapping[str, int] | None, size: int) -> Axes:
    found = checked_axes({"shard": size} if axes is None else axes)
    needed = math.prod(length for _, length in found)
    if needed != size:
        raise FshardError(
            f"The mesh {dict(found)} needs {needed} ranks, but the job has {size}. "
            f"Make the sizes multiply to {size}, or start {needed} ranks."
        )
    return found


def _connected(mesh: Mesh, store: Any, *, insist: bool) -> World:
    """The world of `mesh`, linked up, on the device that its ranks settle on."""
    net = connections(mesh)
    serial, timeout = store.add(f"fshard/meshes/{net.rank}", 1), net.timeout
    if not dist.is_initialized():  # New processes take different times to start.
        net.timeout = max(timeout, store.timeout)
    with cpu_tuning.sched_batch():
        control_plane.connect(net, PrefixStore(f"fshard/links/{serial}", store))
    claim = "the mesh", f"{dict(mesh.axes)} on {mesh.device.type}"
    agree(mesh, [claim], "Pass the same arguments to make_mesh on every rank.")
    device = settled_device(mesh, insist=insist) if mesh.device.type == "cuda" else mesh.device
    net.timeout, net.shm = timeout, find_shm_peers(mesh) if device.type == "cpu" else None
    by_world[world := World(mesh.axes, mesh.rank, device, abstract=False)] = net
    return world
