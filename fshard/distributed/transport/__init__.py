"""Starts a `CommOp` on real tensors, by the first transport that carries it."""

import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.transport import all_to_all, c10d, p2p, shared_memory, transfers
from fshard.distributed.transport.base import Transport, Work
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, listing

TRANSPORTS: tuple[Transport, ...] = (all_to_all, c10d, shared_memory, p2p)


def start(comm: CommOp, xs: Sequence[Tensor]) -> Work:
    """Begins `comm`. The operands must not change until the result has been called."""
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
    begun = net.collectives_started
    work = transport.start(comm, xs)
    net.collectives_started, epoch = begun + (begun >= 0), net.epoch

    def finish() -> list[Tensor]:
        if net.epoch != epoch:
            raise FshardError("This collective began in a step that has since failed.")
        return work.wait()

    return Work(finish)


def catch_up(mesh: Mesh, error: BaseException, owed: Callable[[], object]) -> None:
    """On GPUs, has a rank that failed with `error` start the collectives that the others have.

    A CPU rank hangs up instead. NCCL cannot be told, so the others' streams would wait for ever.
    """
    net = connections(mesh)
    if net.device == "cpu" or net.size == 1 or not net.in_step:
        return
    if isinstance(error, torch.OutOfMemoryError):
        traceback.clear_frames(error.__traceback__)
    try:
        owed()
    except Exception:  # After a device-side assert, every call raises.
        net.lose_step()


def scratch_bytes(comm: CommOp, operands: Sequence[Any]) -> int:
    """Shared memory is left out, so that a plan is the same wherever its CPU ranks run."""
    transport = next(t for t in TRANSPORTS if t is not shared_memory and t.carries(comm, operands))
    return 0 if comm.is_transfer else transport.scratch_bytes(comm, operands)


def connect(meshes: Iterable[Mesh]) -> None:
    """Makes the process groups of `meshes`. Call it just after the ranks agree."""
    for mesh in meshes:
        if mesh.size > 1:
            process_group(mesh)
