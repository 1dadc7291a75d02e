"""Merges neighbouring collectives of small tensors. Only the order and sizes of weights decide."""

from collections.abc import Callable, Sequence

from fshard.core.comm_op import buckets, merged
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, is_comm, rearranged
from fshard.plan.schedule import Schedule


def bucket_gathers(program: Program, schedule: Schedule) -> Program:
    """A bucket of gathers stands where its first weight is needed, within one pass."""
    ops, flow = program.ops, Flow(program)

    def fits(bucket: Sequence[int], i: int) -> bool:
        in_time = ops[i].phase == ops[bucket[0]].phase and flow.ready(ops[i], i) <= bucket[0]
        return in_time and not flow.is_written(ops[i].outs[0])

    return _merge(program, _buckets(ops, "all_gather", schedule.bucket_bytes, fits), min)


def bucket_reductions(program: Program, schedule: Schedule, kind: str) -> Program:
    """A bucket of reductions or stores stands where its last gradient exists."""
    ops, flow = program.ops, Flow(program)
    deadlines: dict[int, int] = {}

    def fits(bucket: Sequence[int], i: int) -> bool:
        own = flow.deadline(ops[bucket[-1]], bucket[-1]) or len(ops)
        deadlines[bucket[0]] = min(own, deadlines.get(bucket[0], own))
        return i < deadlines[bucket[0]]

    return _merge(program, _buckets(ops, kind, schedule.bucket_bytes, fits), max)


def _buckets(
    ops: Sequence[Op], kind: str, most: float, fits: Callable[[Sequence[int], int], bool]
) -> list[list[int]]:
    comms = ((i, op) for i, op in enumerate(ops) if is_comm(op, kind))
    sized = ((i, op.comm, op.comm_bytes) for i, op in comms)
    return buckets((entry for entry in sized if entry[2] < most), most, fits)


def _merge(program: Program, groups: list[list[int]], pick: Callable[[list[int]], int]) -> Program:
    before = {}
    for bucket in groups:
        members = [program.ops[i] for i in bucket]
        reads = (v for op in members for v in op.reads)
        outs = (v for op in members for v in op.outs)
        comm = merged([op.comm for op in members])
        before[pick(bucket)] = [program.ops[pick(bucket)].sibling(comm, reads, outs)]
    return program.running(rearranged(program.ops, before, (i for b in groups for i in b)))
