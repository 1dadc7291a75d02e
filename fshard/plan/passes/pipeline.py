"""The passes, in order: from a recorded program to a verified one."""

import dataclasses
from collections.abc import Collection

from fshard.core.comm_op import Move, default_bucket_bytes
from fshard.plan.experimental import checked
from fshard.plan.ir.graph import Program, Value, split
from fshard.plan.ir.verify import verify
from fshard.plan.passes.bucketing import bucket_gathers, bucket_outward
from fshard.plan.passes.defer_host_work import defer_host_work
from fshard.plan.passes.donation import donate
from fshard.plan.passes.fold_casts import narrow
from fshard.plan.passes.hoist_grads import OUTWARD, hoist_feeders, hoist_followers
from fshard.plan.passes.insert_frees import free
from fshard.plan.passes.insert_h2d import stage
from fshard.plan.passes.overlap import prefetch
from fshard.plan.passes.place_gathers import place_gathers
from fshard.plan.passes.place_reductions import overlap, place_reductions
from fshard.plan.passes.remat import recompute
from fshard.plan.passes.simplify import prune, simplify
from fshard.plan.schedule import DefaultBytes, Schedule


def arrange(program: Program, schedule: Schedule, donated: Collection[Value] = ()) -> Program:
    program = prune(simplify(program))
    program = _arrange_subroutines(program, schedule)
    program = prune(narrow(recompute(program)))
    schedule = _with_bucket_bytes(schedule, program)
    program = place_reductions(hoist_feeders(program))

    program = bucket_gathers(place_gathers(program, schedule), schedule.bucket_bytes)
    program = prefetch(program, "all_gather", schedule)
    program = prefetch(stage(program), "fetch", schedule)

    for number, kind in enumerate(OUTWARD):
        if any(isinstance(op.target, Move) and op.target.kind == kind for op in program.ops):
            program = overlap(bucket_outward(program, kind, schedule.bucket_bytes), kind)
            program = hoist_followers(program, OUTWARD[number + 1 :])

    program = _split_the_rest(program)
    for rewrite in schedule.passes:
        program = checked(rewrite, program)
    program = free(defer_host_work(donate(program, donated)))
    verify(program)
    return program


def _with_bucket_bytes(schedule: Schedule, program: Program) -> Schedule:
    if not isinstance(schedule.bucket_bytes, DefaultBytes):
        return schedule
    moves = (op for op in program.ops if isinstance(op.target, Move) and not op.target.is_transfer)
    sized = ((op.target, sum(op.target.sizes(op.reads))) for op in moves)
    return dataclasses.replace(schedule, bucket_bytes=default_bucket_bytes(sized))


def _arrange_subroutines(program: Program, schedule: Schedule) -> Program:
    routines = dict.fromkeys(op.target for op in program.ops if isinstance(op.target, Program))
    done = {routine: arrange(routine, schedule) for routine in routines}
    return program.running(
        op._replace(target=done[op.target]) if isinstance(op.target, Program) else op
        for op in program.ops
    )


def _split_the_rest(program: Program) -> Program:
    """Collectives on plain tensors happen where they were written."""
    return program.running(
        part for op in program.ops for part in (split(op) if isinstance(op.target, Move) else (op,))
    )
