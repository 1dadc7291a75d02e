"""Starts a `CommOp` on real tensors, by the first transport that carries it."""

import re
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport import c10d, in_process, p2p, shared_memory, transfers
from fshard.distributed.transport.base import Transport, Work
from fshard.distributed.transport.halves import Halves
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, listing

TRANSPORTS: tuple[Transport, ...] = (
    Halves(c10d, shared_memory, p2p),
    in_process,
    c10d,
    shared_memory,
    p2p,
)
_AS_PLANNED: tuple[Transport, ...] = (Halves(c10d, p2p), c10d, p2p)
"""Shared memory is left out, so that a plan is the same wherever its CPU ranks run."""


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """Starts `comm`. The operands must not change until the result has been waited for."""
    if not torch_compat.profiler_enabled():
        return _start(comm, xs)
    leaves = "" if comm.is_explicit else listing((layout.path for layout in comm.layouts), 3)
    # In an exported trace, a quote breaks the JSON, and a name beyond ASCII becomes "unknown".
    leaves = re.sub(r"[^\w .,/-]", "_", leaves, flags=re.ASCII)
    with record_function(f"fshard::{comm.kind} start {leaves}".rstrip()):
        pending = _start(comm, xs)

    def finish() -> list[Tensor]:
        with record_function(f"fshard::{comm.kind} wait {leaves}".rstrip()):
            return pending.wait()

    return Work(finish)


def _start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    if comm.is_transfer:
        return transfers.start(comm, xs)
    net, transport = connections(comm.mesh), next(t for t in TRANSPORTS if t.carries(comm, xs))
    started = net.collectives_started
    work = transport.start(comm, xs)
    # The launch is complete, so this undoes its `lose_step`. A rank that was out of step stays so.
    net.collectives_started = started + 1 if started >= 0 else started
    epoch = net.epoch

    def finish() -> list[Tensor]:
        if net.epoch != epoch:
            raise FshardError("This collective began in a step that has since failed.")
        return work.wait()

    return Work(finish)


def drain_with_zeros(
    mesh: Mesh, error: BaseException, remaining: Iterable[tuple[CommOp, Sequence[Any]]]
) -> None:
    """On GPUs, runs the collectives that the other ranks expect from one that `error` has stopped.

    NCCL's peers block until every rank joins, and cannot be told to give up. An operand that this
    rank no longer has is given as anything with a shape, a dtype and a device, and sent as zeros.
    On CPUs this does nothing, since a failed rank hangs up instead.
    """

    def tensor(x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else torch.zeros(x.shape, dtype=x.dtype, device=x.device)

    net = connections(mesh)
    if net.device == "cpu" or net.size == 1 or not net.in_step:
        return
    if isinstance(error, torch.OutOfMemoryError):
        traceback.clear_frames(error.__traceback__)
    try:
        for comm, operands in remaining:
            start(comm, list(map(tensor, operands))).wait()
    except Exception:  # After a device-side assert, every call raises.
        net.lose_step()


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    """The memory that `comm` holds in flight, beyond its operands and results."""
    return 0 if comm.is_transfer else _planned(comm, operands).scratch_bytes(comm, operands)


def padding_bytes(comm: CommOp, operands: Sequence[Any]) -> list[int]:
    """For an all-gather or a reduce-scatter, what each result takes beyond its elements."""
    pads = not comm.ordered and not all(x.is_even for x in comm.layouts)
    if pads and _planned(comm, operands) is c10d:
        return c10d.padding_bytes(comm, operands)
    return [0] * len(comm.layouts)


def sent_dtype(comm: CommOp, operands: Sequence[Any]) -> torch.dtype:
    """The dtype in which `comm` travels."""
    return c10d.sent_dtype(comm) if _planned(comm, operands) is c10d else comm.dtype


def _planned(comm: CommOp, operands: Sequence[Any]) -> Transport:
    return next(t for t in _AS_PLANNED if t.carries(comm, operands))


def connect(meshes: Iterable[Mesh]) -> None:
    """Makes the process groups of `meshes`. Call it just after the ranks agree."""
    for mesh in meshes:
        if mesh.size > 1:
            process_group(mesh)
