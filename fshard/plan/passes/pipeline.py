"""The passes, in order: from a recorded program to a verified one."""

import dataclasses
from collections.abc import Collection

from fshard.core.comm_op import CommOp, default_bucket_bytes
from fshard.plan.experimental import checked
from fshard.plan.ir.graph import Program, Value, split
from fshard.plan.ir.verify import verify
from fshard.plan.passes.bucketing import bucket_gathers, bucket_reductions
from fshard.plan.passes.defer_host_work import defer_host_work
from fshard.plan.passes.donation import donate
from fshard.plan.passes.fold_casts import fold_casts
from fshard.plan.passes.hoist_grads import GRAD_COMMS, hoist_consumers, hoist_producers
from fshard.plan.passes.insert_frees import free
from fshard.plan.passes.insert_h2d import insert_h2d
from fshard.plan.passes.overlap import prefetch
from fshard.plan.passes.place_gathers import place_gathers
from fshard.plan.passes.place_reductions import overlap, place_reductions
from fshard.plan.passes.remat import recompute
from fshard.plan.passes.simplify import eliminate_dead_code, simplify
from fshard.plan.schedule import DefaultBytes, Schedule


def run_passes(program: Program, schedule: Schedule, donated: Collection[Value] = ()) -> Program:
    program = eliminate_dead_code(simplify(program))
    program = _schedule_subgraphs(program, schedule)
    program = eliminate_dead_code(fold_casts(recompute(program)))
    schedule = _with_bucket_bytes(schedule, program)
    program = place_reductions(hoist_producers(program))

    program = bucket_gathers(place_gathers(program, schedule), schedule.bucket_bytes)
    program = prefetch(program, "all_gather", schedule)
    program = prefetch(insert_h2d(program), "fetch", schedule)

    for number, kind in enumerate(GRAD_COMMS):
        if any(isinstance(op.target, CommOp) and op.target.kind == kind for op in program.ops):
            program = overlap(bucket_reductions(program, kind, schedule.bucket_bytes), kind)
            program = hoist_consumers(program, GRAD_COMMS[number + 1 :])

    program = _split_remaining(program)
    for rewrite in schedule.passes:
        program = checked(rewrite, program)
    program = free(defer_host_work(donate(program, donated)))
    verify(program)
    return program


def _with_bucket_bytes(schedule: Schedule, program: Program) -> Schedule:
    if not isinstance(schedule.bucket_bytes, DefaultBytes):
        return schedule
    comms = (
        op for op in program.ops if isinstance(op.target, CommOp) and not op.target.is_transfer
    )
    sized = ((op.target, sum(op.target.sizes(op.reads))) for op in comms)
    return dataclasses.replace(schedule, bucket_bytes=default_bucket_bytes(sized))


def _schedule_subgraphs(program: Program, schedule: Schedule) -> Program:
    subgraphs = dict.fromkeys(op.target for op in program.ops if isinstance(op.target, Program))
    done = {subgraph: run_passes(subgraph, schedule) for subgraph in subgraphs}
    return program.running(
        op._replace(target=done[op.target]) if isinstance(op.target, Program) else op
        for op in program.ops
    )


def _split_remaining(program: Program) -> Program:
    """Collectives on plain tensors happen where they were written."""
    return program.running(
        part
        for op in program.ops
        for part in (split(op) if isinstance(op.target, CommOp) else (op,))
    )
