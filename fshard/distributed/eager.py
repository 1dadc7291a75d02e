"""Runs collectives now, in buckets and after the ranks have agreed. Under `jit`, records them."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from fshard.core.comm_op import CommOp, Fingerprint, buckets, default_bucket_bytes, merged
from fshard.core.context import TensorMeta, recorder
from fshard.core.mesh import Mesh
from fshard.distributed import transport
from fshard.distributed.agreement.consistency import agree, progress, tick
from fshard.distributed.agreement.failure import job_wide
from fshard.distributed.transport import transfers
from fshard.utils import torch_compat
from fshard.utils.tensors import untracked

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."

CommCall = tuple[CommOp, Sequence[Tensor]]
Agreement = Callable[[Mesh, list[Fingerprint]], None]
"""The round that comes before some collectives. A caller may have more to settle in it."""


def usual_agreement(mesh: Mesh, fingerprints: list[Fingerprint]) -> None:
    agree(mesh, fingerprints, REMEDY)


def run_or_trace(
    comms: Sequence[CommOp | None], xs: Sequence[Tensor], agreement: Agreement = usual_agreement
) -> list[Tensor]:
    """Applies to each tensor its own collective, if it has one."""
    calls = {i: (comm, [xs[i]]) for i, comm in enumerate(comms) if comm is not None}
    active = recorder.get()
    if active is None:
        done = _agree_and_run(calls, agreement)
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
    comm: CommOp, xs: Sequence[Tensor], results: Sequence[TensorMeta], agreement: Agreement
) -> list[Tensor]:
    """One collective of several operands, whose shapes do not tell those of its `results`."""
    if (active := recorder.get()) is not None:
        return active.call(comm, xs, results)
    return _agree_and_run({0: (comm, xs)}, agreement)[0]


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


def _agree_and_run(calls: Mapping[int, CommCall], agreement: Agreement) -> dict[int, list[Tensor]]:
    collectives = [(comm, xs) for comm, xs in calls.values() if not comm.is_transfer]
    meshes = list(dict.fromkeys(comm.mesh.world.full_mesh for comm, _ in collectives))
    reducing = []
    with job_wide(meshes):
        for mesh in meshes:
            ours = [(comm, xs) for comm, xs in collectives if comm.mesh.world is mesh.world]
            fingerprints = [x for comm, xs in ours for x in comm.fingerprints(xs)]
            agreement(mesh, [progress(mesh), *fingerprints])
            if any(not comm.is_explicit and comm.kind != "all_gather" for comm, _ in ours):
                tick(mesh)
                reducing.append(mesh)
        transport.connect(comm.mesh for comm, _ in collectives)
        done = _run(calls)
        for mesh in reducing:
            if mesh.device.type != "cpu":  # A rank that has just failed has added zeros.
                agree(mesh, [("the end of a reduction", "")], REMEDY)
    return done


def _run(calls: Mapping[int, CommCall]) -> dict[int, list[Tensor]]:
    with untracked(), torch_compat.no_autocast():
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
    """The results of a bucket, split among its calls."""
    rest = iter(results)
    return {i: [next(rest) for _ in calls[i][1]] for i in bucket}
