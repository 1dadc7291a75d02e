"""Carries out collectives: at once, in buckets and after agreement; or by recording them."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Fingerprint, buckets, default_bucket_bytes, merged
from fshard.core.context import TensorMeta, recorder
from fshard.distributed import transport
from fshard.distributed.agreement.consistency import agree, on_any_rank, progress, tick
from fshard.distributed.agreement.failure import job_wide
from fshard.distributed.transport import transfers
from fshard.utils import deferred, torch_compat

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."

adjoint_of: ContextVar[tuple[Fingerprint, ...]] = ContextVar("fshard.adjoint_of", default=())
"""In backward, which collective of forward is being undone. Two may look alike."""
operand_tracked: ContextVar[list[bool] | None] = ContextVar("fshard.tracked", default=None)
"""Whether this rank differentiates a plain operand. Agreement appends whether any rank does."""

CommCall = tuple[CommOp, Sequence[Tensor]]


def run_or_trace(comms: Sequence[CommOp | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own collective, if it has one."""
    calls = {i: (comm, [xs[i]]) for i, comm in enumerate(comms) if comm is not None}
    active = recorder.get()
    if active is None:
        done = _agree_and_run(calls)
        return [done[i][0] if i in done else x for i, x in enumerate(xs)]
    results = list(xs)
    # The planner buckets those of weights.
    groups = [[i] for i, (comm, _) in calls.items() if not comm.is_explicit]
    for group in groups + _buckets({i: call for i, call in calls.items() if call[0].is_explicit}):
        comm, operands = _merged(calls, group)
        for i, y in zip(group, active.call(comm, operands, comm.results(operands)), strict=True):
            results[i] = y
    return results


def run_or_trace_one(
    comm: CommOp, xs: Sequence[Tensor], results: Sequence[TensorMeta]
) -> list[Tensor]:
    """One collective of several operands, whose shapes do not tell those of its `results`."""
    active = recorder.get()
    return _agree_and_run({0: (comm, xs)})[0] if active is None else active.call(comm, xs, results)


def _buckets(calls: Mapping[int, CommCall]) -> list[list[int]]:
    """Plain tensors count as empty: their sizes may differ between ranks, and buckets must not."""
    sized = [
        (i, comm, 0 if comm.has_plain_operands else sum(comm.sizes(xs)))
        for i, (comm, xs) in calls.items()
    ]
    return buckets(sized, default_bucket_bytes(entry[1:] for entry in sized))


def _merged(calls: Mapping[int, CommCall], bucket: Sequence[int]) -> CommCall:
    if len(bucket) == 1:
        return calls[bucket[0]]
    return merged([calls[i][0] for i in bucket]), [x for i in bucket for x in calls[i][1]]


def _agree_and_run(calls: Mapping[int, CommCall]) -> dict[int, list[Tensor]]:
    collectives = [(comm, xs) for comm, xs in calls.values() if not comm.is_transfer]
    meshes = list(dict.fromkeys(comm.mesh.world.full_mesh for comm, _ in collectives))
    stepped = []
    with job_wide(meshes):
        for mesh in meshes:
            ours = [(comm, xs) for comm, xs in collectives if comm.mesh.world is mesh.world]
            reduces = any(not comm.is_explicit and comm.kind != "all_gather" for comm, _ in ours)
            if reduces:
                deferred.read_checks()
            claims = [claim for comm, xs in ours for claim in comm.fingerprints(xs)]
            claims = [progress(mesh), *claims, *adjoint_of.get()]
            if (flags := operand_tracked.get()) is None:
                agree(mesh, claims, REMEDY)
            else:
                flags.append(on_any_rank(mesh, "an operand's gradient", flags[0], claims, REMEDY))
            if reduces:
                tick(mesh)
                stepped.append(mesh)
        transport.connect(comm.mesh for comm, _ in collectives)
        done = _run(calls)
        for mesh in stepped:
            if mesh.device.type != "cpu":  # Else ranks would apply gradients that another lacks.
                agree(mesh, [("the end of a reduction", "")], REMEDY)
    return done


def _run(calls: Mapping[int, CommCall]) -> dict[int, list[Tensor]]:
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
        remaining = deque(_buckets(calls))
        results: dict[int, list[Tensor]] = {}
        try:
            while remaining:
                work = transport.start(*_merged(calls, remaining[0]))
                results.update(_by_call(calls, remaining.popleft(), work.wait()))
        except BaseException as error:
            results.clear()
            rest = [_merged(calls, bucket) for bucket in remaining]
            if rest := [(comm, xs) for comm, xs in rest if not comm.is_transfer]:
                transport.drain_with_zeros(rest[0][0].mesh, error, rest)
            raise
        transfers.synchronize({comm.mesh for comm, _ in calls.values() if comm.is_transfer})
    return results


def _by_call(
    calls: Mapping[int, CommCall], bucket: Sequence[int], results: Sequence[Tensor]
) -> dict[int, list[Tensor]]:
    rest = iter(results)
    return {i: [next(rest) for _ in calls[i][1]] for i in bucket}
