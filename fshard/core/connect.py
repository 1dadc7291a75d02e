"""Making a mesh out of the processes of a `torch.distributed` job."""

import atexit
import itertools
import math
import os
import sys
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from fshard.core import host
from fshard.core.agree import agree
from fshard.core.errors import FshardError
from fshard.core.mesh import Axes, Job, Mesh, checked_axes, members
from fshard.core.neighbours import find_neighbours
from fshard.core.rendezvous import join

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

    It uses the default process group if there is one, joins `torchrun`'s job if one is set, and is
    otherwise a world of one. The default is one axis, `shard`, over all ranks. `timeout` is how
    many seconds a rank waits for another: ten minutes unless given.
    """
    if timeout is not None and not timeout > 0:
        raise FshardError(f"timeout is {timeout!r}. Pass a positive number of seconds.")
    place = choose_device(device)
    if not dist.is_initialized() and under_torchrun():
        join(place)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    job = Job(fitted_axes(axes, size), rank, place, abstract=False)
    if timeout is not None:
        job.timeout = timedelta(seconds=timeout)
    if place.type == "cpu":
        host.keep_heap_pages()
    if size > 1:
        with host.new_threads_wait_their_turn():
            _connect(job)
    world = dist.group.WORLD
    _made[:] = [(job.whole, world), *(entry for entry in _made if entry[1] is world)]
    return job.whole


def live_meshes() -> list[Mesh]:
    """The meshes made under the present default process group, newest first."""
    return [mesh for mesh, world in _made if world is dist.group.WORLD]


@atexit.register
def _end_gloo_threads() -> None:
    """A gloo thread that lets go of its last tensor as Python shuts down aborts the process.

    Dropping a group joins its threads. After an error they may be stuck, and are left.
    """
    for job in (mesh.job for mesh in live_meshes()):
        if job.size > 1 and job.process == os.getpid() and not hasattr(sys, "last_value"):
            for group in [job.control, *job.groups.values()]:
                if dist.get_backend(group) == "gloo":
                    dist.destroy_process_group(group)
            job.control = None
            job.groups.clear()


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def fitted_axes(axes: Mapping[str, int] | None, size: int) -> Axes:
    found = checked_axes({"shard": size} if axes is None else axes)
    needed = math.prod(length for _, length in found)
    if needed != size:
        raise FshardError(
            f"The mesh {dict(found)} needs {needed} ranks, but the job has {size}. "
            f"Make the sizes multiply to {size}, or start {needed} ranks."
        )
    return found


def choose_device(device: torch.device | str | None) -> torch.device:
    """The device asked for; else this rank's GPU, if there is one for each rank on the host."""
    local_rank = os.environ.get("LOCAL_RANK")
    if device is None:
        enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        usable = not dist.is_initialized() or "nccl" in dist.get_backend_config()
        device = "cuda" if enough and usable else "cpu"
    place = torch.device(device)
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda" or not torch.cuda.is_available():
        raise FshardError(
            f'The device "{place}" cannot be used here. Pass "cpu", or "cuda" where there is a GPU.'
        )
    if place.index is None:
        place = torch.device("cuda", int(local_rank or torch.cuda.current_device()))
    torch.cuda.set_device(place)
    return place


def _connect(job: Job) -> None:
    job.control = dist.new_group(backend="gloo", timeout=job.timeout)
    facts = [("the mesh", f"{dict(job.axes)} on {job.device.type}")]
    agree(job.whole, facts, "Pass the same arguments to make_mesh on every rank.")
    if job.device.type == "cpu":
        job.neighbours = find_neighbours(job.whole)
    names = [name for name, size in job.axes if size > 1]
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    for count in range(1, len(names) + 1):
        for chosen in itertools.combinations(names, count):
            # torch needs every rank to create every group, in the same order.
            lines = {members(job.axes, frozenset(chosen), rank) for rank in range(job.size)}
            for ranks in sorted(lines):
                group = dist.new_group(list(ranks), timeout=job.timeout, backend=backend)
                if job.rank in ranks:
                    job.groups[ranks] = group
