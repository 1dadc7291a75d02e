"""Making a mesh out of the processes of a `torch.distributed` job."""

import atexit
import gc
import math
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from fshard.core.mesh import Axes, Mesh, World, checked_axes
from fshard.distributed import cpu_tuning, groups
from fshard.distributed.agreement import control_plane
from fshard.distributed.agreement.consistency import agree, all_gather_json
from fshard.distributed.connections import Connections, by_world, connections
from fshard.distributed.forks import opening_connections
from fshard.distributed.in_process.mail import Port
from fshard.distributed.in_process.turns import Rank, current_rank
from fshard.distributed.job.devices import proposed_device, require_cpu, settled_device
from fshard.distributed.job.environment import Task, current_task
from fshard.distributed.job.rendezvous import fresh_store, start_default_group
from fshard.distributed.job.same_host import find_shm_peers
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError


@dataclass(frozen=True, eq=False)
class _Made:
    """A world, the default group that it was made under, and its connections, which outlive it."""

    world: "weakref.ref[World]"
    default: object
    net: Connections


_made: list[_Made] = []
"""Process groups must be closed by all ranks together, so no garbage collector may do it."""
_started_on_gpus: list[object] = []
"""The default group, if it has NCCL and is ours to close."""
_newest: dict[tuple[Axes, str], tuple[Mesh, object]] = {}
"""The newest mesh of each shape and type of device, with its default group, for a `save` that is
given none. They are kept alive, since ranks would collect them at different times."""
_LONGEST_SECONDS = 365 * 86400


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
    if (rank := current_rank()) is not None:
        require_cpu(device)
        return _join_in_process(rank, axes, timeout)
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
    _check_timeout(timeout)
    world = World(fitted_axes(axes, task.size), task.rank, proposed_device(device), abstract=False)
    if timeout is not None:
        connections(world.full_mesh).timeout = timedelta(seconds=min(timeout, _LONGEST_SECONDS))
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
        with opening_connections():
            start_default_group(store, task, world.device)
        _started_on_gpus[:] = [dist.group.WORLD] if world.device.type != "cpu" else []
    default, kind = dist.group.WORLD, (world.axes, world.device.type)
    replaces = _newest.pop(kind, (None, None))[1] is default
    _newest[kind] = world.full_mesh, default
    _made[:] = [made for made in _made if made.default is default]
    if world.size > 1:
        if replaces:
            _close_unused(world.full_mesh)
        _made.append(_Made(weakref.ref(world), default, connections(world.full_mesh)))
    return world.full_mesh


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise FshardError(f"timeout is {timeout!r}. Pass a positive number of seconds.")


def _join_in_process(rank: Rank, axes: Mapping[str, int] | None, timeout: float | None) -> Mesh:
    """Ranks that take turns are never late, so the timeout goes unused."""
    _check_timeout(timeout)
    world = World(fitted_axes(axes, rank.size), rank.number, torch.device("cpu"), abstract=False)
    port = Port(rank, next(rank.serials), range(rank.size))
    control_plane.connect_in_process(connections(world.full_mesh), port)
    rank.worlds.add(world)
    _agree_on_form(world.full_mesh)
    rank.newest.pop(world.axes, None)
    rank.newest[world.axes] = world.full_mesh
    return world.full_mesh


def _agree_on_form(mesh: Mesh) -> None:
    form = "the mesh", f"{dict(mesh.axes)} on {mesh.device.type}"
    agree(mesh, [form], "Pass the same arguments to make_mesh on every rank.")


def live_meshes() -> list[Mesh]:
    """The newest mesh of each shape under the present default process group, newest first."""
    if (rank := current_rank()) is not None:
        return list(reversed(rank.newest.values()))
    for kind in [kind for kind, (_, default) in _newest.items() if default is not dist.group.WORLD]:
        del _newest[kind]
    return [mesh for mesh, _ in reversed(_newest.values())]


def _close_unused(mesh: Mesh) -> None:
    """Closes the connections of each world that every rank has dropped."""
    gc.collect()
    dropped = all_gather_json(mesh, [made.world() is None for made in _made])
    for made, *votes in zip(list(_made), *dropped, strict=False):
        if all(votes):
            _made.remove(made)
            groups.destroy(made.net)


def side_mesh(mesh: Mesh) -> Mesh:
    """The same ranks with connections of their own, for another thread. All ranks call this."""
    net = connections(mesh)
    if net.side is None:
        side = World(
            mesh.world.axes, mesh.world.rank, torch.device("cpu"), abstract=False
        ).full_mesh
        connections(side).timeout = net.timeout
        if net.port is not None:
            control_plane.connect_in_process(connections(side), net.port.another(side.members))
        elif side.size > 1:
            _link(side, PrefixStore("side", net.store))
        net.side = side
    return net.side


def _link(mesh: Mesh, store: Any) -> None:
    connections(mesh).store = store
    with cpu_tuning.sched_batch(), opening_connections():
        control_plane.connect(connections(mesh), store)


@atexit.register
def _close_groups() -> None:
    """A gloo thread that lets go of its last tensor as Python shuts down aborts the process, and
    an NCCL group that is left open aborts its communicator, with a warning.

    Closing a group waits for its work. After an error that may never end, so they are left.
    """
    ours = [made for made in _made if made.default is dist.group.WORLD]
    if hasattr(sys, "last_value") or any(made.net.process != os.getpid() for made in ours):
        return
    for net in (made.net for made in ours):
        net.side = None
        net.rounds.stop()
        net.waits.stop()
        net.links.clear()  # First, so that a rank that is waiting for this one learns of its end.
    sound = all(made.net.in_step and made.net.lost is None for made in ours)
    for made in ours:
        if sound or made.net.device == "cpu":
            groups.destroy(made.net)
    if sound and dist.group.WORLD in _started_on_gpus:
        dist.destroy_process_group()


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
    _link(mesh, PrefixStore(f"fshard/links/{serial}", store))
    _agree_on_form(mesh)
    device = settled_device(mesh, insist=insist) if mesh.device.type == "cuda" else mesh.device
    with opening_connections():
        net.shm = find_shm_peers(mesh) if device.type == "cpu" else None
    net.timeout, net.device = timeout, device.type
    del by_world[mesh.world]
    by_world[world := World(mesh.axes, mesh.rank, device, abstract=False)] = net
    return world
