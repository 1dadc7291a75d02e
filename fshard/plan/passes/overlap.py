"""Splits each collective into a start and a wait, with computation in between."""

import bisect
from collections import defaultdict

from fshard.core import CommOp
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, is_comm, rearranged, split
from fshard.plan.passes.overlap_plain import start_early, wait_late
from fshard.plan.schedule import Schedule

_NEVER_SMALL = 2**25


def prefetch(program: Program, schedule: Schedule, kind: str) -> Program:
    """Starts each collective of `kind` when the one `schedule.prefetch` before it has arrived.

    A bucket under an eighth of the limit is not counted: a norm's weight between two large
    matrices would otherwise be all that is fetched ahead.
    """
    ops, flow = list(program.ops), Flow(program)
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    before: dict[int, list[Op]] = defaultdict(list)
    counted: list[int] = []
    earliest = 0
    for number, i in enumerate(places):
        op = ops[i]
        behind = len(counted) - schedule.prefetch
        after = number if not schedule.prefetch else counted[int(behind)] if behind >= 0 else 0
        # Only ever beside a wait: other positions differ between ranks.
        earliest = max(earliest, after, bisect.bisect_left(places, flow.ready(op, i)))
        start, ops[i] = split(op)
        before[min(places[earliest] + 1, i)].append(start)
        if 8 * op.comm_bytes >= min(schedule.bucket_bytes, _NEVER_SMALL):
            counted.append(number)
    return program.running(rearranged(ops, before))


def overlap(program: Program, kind: str) -> Program:
    """Lets each collective of `kind` run until the next one starts, or until its result is needed.

    If nothing is computed before the next, it runs until the one after. So at most two are in
    flight, which bounds the full gradients that are held. Where gradients go on to be stored,
    none is left in flight past its pass: a full disk must show before any parameter is updated.
    """
    ops, flow, end = list(program.ops), Flow(program), len(program.ops) - 1
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    later = [*places, end, end]
    stores = kind != "store" and any(is_comm(op, "store") for op in ops)
    turns = [i for i in range(1, end) if stores and ops[i].phase != ops[i - 1].phase] + [end]
    before: dict[int, list[Op]] = defaultdict(list)
    for number, i in enumerate(places):
        idle = not any(op.call is not None and op.base is None for op in ops[i : later[number + 1]])
        limit = min(later[number + 1 + idle], turns[bisect.bisect_right(turns, i)])
        deadline = min(flow.deadline(ops[i], i) or limit, limit)
        ops[i], wait = split(ops[i])
        before[deadline].append(wait)
    return program.running(rearranged(ops, before))


def split_plain(program: Program) -> Program:
    """Starts each collective on plain tensors when its operands exist, and waits at first use."""
    if not any(isinstance(op.target, CommOp) for op in program.ops):
        return program
    return start_early(wait_late(program))
