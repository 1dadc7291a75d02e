"""Making a mesh out of the processes of a `torch.distributed` job."""

import contextlib
import itertools
import math
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from fshard.core.agree import agree
from fshard.core.errors import FshardError
from fshard.core.mesh import Axes, Job, Mesh, checked_axes, members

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
        _keep_heap_pages()
    if size > 1:
        with _new_threads_wait_their_turn():
            _connect(job)
    world = dist.group.WORLD
    _made[:] = [(job.whole, world), *(entry for entry in _made if entry[1] is world)]
    return job.whole


def live_meshes() -> list[Mesh]:
    """The meshes made under the present default process group, newest first."""
    return [mesh for mesh, world in _made if world is dist.group.WORLD]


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


def join(device: torch.device, rendezvous: str | None = None) -> None:
    """Starts the default process group, from the variables that `torchrun` and `launch` set."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=rendezvous,
        store=None if rendezvous else _fresh_store(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _fresh_store() -> dist.Store:
    """torchrun's store, under a prefix that is new: after a restart it still has the old addresses.

    Its count of restarts would not do, since each host keeps its own. Rank 0 draws the prefix.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    token = secrets.token_hex(8)
    if rank:
        store.set(f"fshard/asks/{rank}", token)
        prefix = store.get(f"fshard/answer/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + store.timeout.total_seconds()
    while late := [peer for peer in range(1, size) if not store.check([f"{token}/heard/{peer}"])]:
        if time.monotonic() > deadline:
            raise FshardError(f"Rank {late[0]} did not join the job. Look at its output.")
        for peer in late:  # The question found here may be an earlier attempt's.
            store.set(f"fshard/answer/{store.get(f'fshard/asks/{peer}').decode()}", token)
        time.sleep(0.01)
    return dist.PrefixStore(token, store)


def _keep_heap_pages() -> None:
    """Allocates and frees one large block, without touching it.

    glibc returns spare heap to the system beyond twice the largest block that it has freed. With
    only small tensors, every step would give its buffers back and fault them in again.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started within inherit Linux's batch policy, so that waking preempts no one.

    Gloo's thread spins on a lock that a sender holds. With every core busy, it would otherwise
    preempt that very sender, and spin until its time slice ends.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _connect(job: Job) -> None:
    job.control = dist.new_group(backend="gloo", timeout=job.timeout)
    facts = [("the mesh", f"{dict(job.axes)} on {job.device.type}")]
    agree(job.whole, facts, "Pass the same arguments to make_mesh on every rank.")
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
