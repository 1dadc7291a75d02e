"""Copies between a mesh's device and where shards are offloaded.

On a GPU they run on side streams, and waiting for one only orders the streams. The host must call
`synchronize` before it reads what was stored or overwrites what was fetched. That blocks it, so a
step settles a few times in all, and not for each shard.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.distributed import host_memory
from fshard.distributed.transport.base import Work

STAGED_BYTES = 256 * 2**20
"""How much may pass through pinned memory, on its way to or from disk, before the host settles."""


@dataclass
class _Unsettled:
    """The transfers that a stream has waited for, and the host has not."""

    after: torch.cuda.Event | None = None
    staged_bytes: int = 0
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Shards on disk, each with the pinned memory in which its values arrive."""


_unsettled = _Unsettled()


def synchronize() -> None:
    """Blocks until the host may touch the memory of every transfer that has been waited for."""
    if _unsettled.after is not None:
        _unsettled.after.synchronize()
    for result, staged in _unsettled.writes:
        host_memory.release(result.copy_(staged))
    _unsettled.after, _unsettled.staged_bytes, _unsettled.writes = None, 0, []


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

    return _cross(comm, crossing).then(finish) if crossing else Work(finish)


@functools.cache
def _side_stream(device: torch.device, kind: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _cross(comm: CommOp, pairs: Sequence[tuple[Tensor, Tensor]]) -> Work:
    device, copies, writes, staged_bytes = comm.mesh.device, [], [], 0
    for result, x in pairs:
        outside = x if x.is_cpu else result
        if outside.numel() and not outside.is_pinned():  # Else the copy itself would block.
            staged = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
            staged_bytes += staged.nbytes
            if x.is_cpu:
                x = staged.copy_(x)
                host_memory.release(outside)
            else:
                writes.append((result, staged))
                result = staged
        copies.append((result, x))

    # The results belong to the current stream. The side stream starts after it and is awaited by
    # it, and the operands live until then, so no block is reused while a copy is in flight.
    side = _side_stream(device, comm.kind)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        for result, x in copies:
            result.copy_(x, non_blocking=True)
    done = side.record_event()

    def finish() -> list[Tensor]:
        current = torch.cuda.current_stream(device)
        current.wait_event(done)
        copies.clear()
        _unsettled.after = current.record_event()
        _unsettled.writes += writes
        _unsettled.staged_bytes += staged_bytes
        if _unsettled.staged_bytes > STAGED_BYTES:
            synchronize()
        return []

    return Work(finish)
