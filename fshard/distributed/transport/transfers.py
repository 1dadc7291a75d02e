"""Copies between a mesh's device and where shards are offloaded.

On a GPU they run on side streams, and waiting for one only orders the streams. The host must call
`synchronize` before it reads what was stored or overwrites what was fetched. That blocks it, so a
step does so a few times in all, and not for each shard.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.distributed.connections import PendingTransfers, connections
from fshard.distributed.transport.base import Work

STAGED_BYTES = 256 * 2**20
"""How much may pass through pinned memory, on its way to or from disk, before the host waits."""


def synchronize(meshes: Iterable[Mesh]) -> None:
    """Blocks until the host may touch the memory of every transfer that has been waited for."""
    for net in map(connections, meshes):
        if net.transfers.done is not None:
            net.transfers.done.synchronize()
            for result, staged in net.transfers.writes:
                host_memory.release(result.copy_(staged))
            net.transfers = PendingTransfers()


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """Begins a fetch to the device, or a store to where the layout is offloaded."""
    places = [at.offloaded_to(None) if comm.kind == "fetch" else at for at in comm.layouts]
    # Allocated first, so that a full disk shows before anything that follows has run.
    results = [
        host_memory.allocate(x, place, for_download=x.is_cuda)
        for x, place in zip(xs, places, strict=True)
    ]
    if comm.kind == "fetch":
        host_memory.read_ahead(*xs)
    pairs = list(zip(results, xs, strict=True))
    crossing = [(result, x) for result, x in pairs if result.is_cpu != x.is_cpu]

    def finish() -> list[Tensor]:
        for result, x in pairs:
            if result.is_cpu == x.is_cpu:
                host_memory.release(result.copy_(x), x)
        return results

    return _copy_async(comm, crossing).then(finish) if crossing else Work(finish)


@functools.cache
def _side_stream(device: torch.device, kind: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copy_async(comm: CommOp, pairs: Sequence[tuple[Tensor, Tensor]]) -> Work:
    """Copies between the host and a GPU. Each pair is a destination and its source."""
    device, copies, writes, staged_bytes = comm.mesh.device, [], [], 0
    for result, x in pairs:
        on_host = x if x.is_cpu else result
        if on_host.numel() and not on_host.is_pinned():  # Else the copy itself would block.
            staged = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
            staged_bytes += staged.nbytes
            if x.is_cpu:
                x = staged.copy_(x)
                host_memory.release(on_host)
            else:
                writes.append((result, staged))
                result = staged
        copies.append((result, x))

    def finish() -> list[Tensor]:
        pending = connections(comm.mesh).transfers
        pending.done = torch.cuda.current_stream(device).record_event()
        pending.writes += writes
        pending.staged_bytes += staged_bytes
        if pending.staged_bytes > STAGED_BYTES:
            synchronize([comm.mesh])
        return []

    return copy_aside(device, comm.kind, copies).then(finish)


def copy_aside(device: torch.device, kind: str, pairs: list[tuple[Tensor, Tensor]]) -> Work:
    """Copies each source to its destination on the side stream of a `kind` of transfer.

    The GPU's tensors belong to the current stream. The side stream starts after it and is awaited
    by it, and the tensors live until then, so no block is reused while a copy is in flight.
    """
    side = _side_stream(device, kind)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        for result, x in pairs:
            result.copy_(x, non_blocking=True)
    done = side.record_event()

    def finish() -> list[Tensor]:
        torch.cuda.current_stream(device).wait_event(done)
        pairs.clear()
        return []

    return Work(finish)
